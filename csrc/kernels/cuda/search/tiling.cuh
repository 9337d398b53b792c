// How each kind of pass fills shared memory and cuts its work into items, and what it then costs.
#pragma once

#include <cmath>

#include "kernels/cuda/search/plan.cuh"

namespace torchpq::cuda {

// Each tile of rows reads all of its queries from the L2 cache, so tiles are as large as fits.
// Where two blocks fit a multiprocessor, one decodes while the other multiplies.
inline std::optional<RowTiles> fit_row_tiles(const Device& device, const RowCosts& costs) {
  const int64_t row_bytes = costs.steps * kStepBytes + 16;
  for (const int rows : {kMostTileRows, 192, 128, 64, 32, 16}) {
    if (rows * row_bytes > device.block_shared_bytes) continue;
    const int bytes = static_cast<int>(rows * row_bytes);
    const bool paired = 2 * bytes + kStaticSharedBytes <= device.block_shared_bytes;
    return RowTiles{rows, kWarpgroup * (paired ? 1 : 2), device.processors * (paired ? 2 : 1),
                    bytes};
  }
  return std::nullopt;
}

// A sample of short lists waits for memory, which more warps hide.
inline RowTiles lightened(const Device& device, RowTiles tiles) {
  const int rows = std::min(tiles.rows, kMostLightRows),
            bytes = tiles.shared_bytes / tiles.rows * rows;
  const int blocks = 3 * bytes + 2 * kStaticSharedBytes <= device.block_shared_bytes ? 3 : 1;
  return {rows, 3 / blocks * kWarpgroup, blocks * device.processors, bytes, true};
}

// A table that the L1 cache holds beside a tile of rows gains nothing.
inline QueryTiles fit_sliced_tiles(const Device& device, const RowCosts& costs) {
  if (2 * costs.table_bytes <= device.block_shared_bytes) return {};
  const int64_t slice = costs.table_bytes / costs.steps * kSliceSteps;
  for (const int capacity : {kMostSlicedQueries, kQueryGranule}) {
    const int64_t bytes = kHitQueueBytes + capacity * (costs.steps * kStepBytes + 16 + sizeof(int));
    if (bytes + 2 * slice > device.block_shared_bytes) continue;
    return {capacity, device.processors, static_cast<int>(bytes),
            static_cast<int>(bytes + 2 * slice), static_cast<int>(slice)};
  }
  return {};
}

// The table moves to shared memory if that leaves room for two products of queries. One that stays
// behind needs the L1 cache, which is what shared memory leaves.
inline QueryTiles fit_query_tiles(const Device& device, const RowCosts& costs) {
  if (costs.steps > kStageSteps) return fit_sliced_tiles(device, costs);
  constexpr int kFewestQueries = 2 * kQueriesAtOnce;
  const int query_bytes = static_cast<int>(costs.steps * kStepBytes + 16 + sizeof(int));
  const int64_t fitting =
      (device.block_shared_bytes - kHitQueueBytes - costs.table_bytes) / query_bytes;
  const int capacity =
      static_cast<int>(std::clamp<int64_t>(fitting, kFewestQueries, kMostTileQueries)) /
      kQueryGranule * kQueryGranule;
  const int bytes = kHitQueueBytes + capacity * query_bytes;
  if (fitting < kFewestQueries) return {capacity, device.processors, 0, bytes};
  return {capacity, device.processors, bytes, bytes + static_cast<int>(costs.table_bytes)};
}

// A batch of queries, as if probes fell evenly on equal lists.
struct Workload {
  double lists;  // that are probed
  double list_pairs;
  double list_rows;

  Workload(const Lists& all, int64_t queries) : list_rows(all.mean_rows()) {
    const auto nprobe = static_cast<double>(all.usual_probes());
    lists = all.count * (1 - std::pow(1 - nprobe / all.count, queries));
    list_pairs = queries * nprobe / lists;
  }

  double cycles(const RowTiles& tiles, const RowCosts& costs, int shift) const {
    constexpr double kItemCycles = 2500, kTileCycles = 300, kBytesPerCycle = 24;
    const double rows = std::ldexp(list_rows, -shift), count = std::ceil(rows / tiles.rows);
    const double pairs = std::ceil(list_pairs / kOperandVectors) * kOperandVectors;
    const double multiplying = pairs * (rows * (costs.step_price * costs.steps + 1) / 56 +
                                        count * kTileCycles / kOperandVectors);
    const double reading = list_pairs * count * costs.steps * kStepBytes / kBytesPerCycle;
    return lists * (kItemCycles + rows * costs.decode_row + std::max(multiplying, reading));
  }

  double cycles(const QueryTiles& tiles, const RowCosts& costs) const {
    constexpr double kItemCycles = 4000;
    const double parts = std::ceil(list_pairs / tiles.capacity);
    const double share = tiles.slice_bytes > 0 ? 0.4 : tiles.table_offset > 0 ? 0.8 : 1;
    const double slicing = tiles.slice_bytes > 0 ? costs.table_bytes / 32.0 : 0;
    const double decoding =
        std::max(list_rows * costs.decode_row * share, std::ceil(list_rows / kSweepRows) * slicing);
    const double multiplying = (list_pairs + kQueryGranule / 2) * list_rows *
                               (2 * costs.step_price * costs.steps + 1) / 128;
    return lists * (parts * (kItemCycles + decoding) + multiplying);
  }

  // Enough items for the blocks to finish together, and more where lists differ in length, but each
  // with enough pairs to repay decoding, unless blocks would be idle.
  Pass pass(const RowTiles& tiles, int shift) const {
    const double count = std::ceil(std::ldexp(list_rows, -shift) / tiles.rows);
    const double block_pairs = lists * count * list_pairs / tiles.blocks;
    const double share = block_pairs / (lists > 1 ? 24 : 6);
    const double fewest = lists > 1 ? 512 : std::min(512.0, 1 + block_pairs);
    const int granule = tiles.threads / kWarpgroup * kOperandVectors;
    const int pairs = round_up(static_cast<int>(std::clamp<double>(share, fewest, 4096)), granule);
    const double item_tiles =
        std::clamp(share / std::min<double>(pairs, 2 * list_pairs), 1.0, 16.0);
    return {shift, static_cast<int>(item_tiles) * tiles.rows, pairs, tiles.rows, granule};
  }

  // Long items repay loading their queries, and short ones let the blocks finish together. Those of
  // a single list are alike, so each block gets equally many, with fewer queries if need be.
  Pass pass(const QueryTiles& tiles) const {
    const int granule =
        tiles.slice_bytes > 0 ? kSweepRows : kQueryTileThreads / kWarpgroup * kOperandVectors;
    constexpr double kShortest = 1 << 10, kLongest = 1 << 14;
    const double share = lists * list_rows * std::ceil(list_pairs / tiles.capacity) / tiles.blocks;
    const double height = lists > 1 ? std::max(share / 32, std::min(share, kShortest))
                                    : share / std::ceil(share / kLongest);
    const int rows = round_up(static_cast<int>(std::min(height + 1, kLongest)), granule);
    const double block_pairs = list_pairs * std::ceil(list_rows / rows) / tiles.blocks + 8;
    const int pairs = lists > 1 || block_pairs > tiles.capacity
                          ? tiles.capacity
                          : round_up(static_cast<int>(block_pairs), kQueryGranule);
    return {0, rows, pairs, granule, kQueryGranule};
  }
};

}  // namespace torchpq::cuda
