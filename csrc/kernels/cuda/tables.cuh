// ADC tables: the score of a query against every codeword, in two layouts. A whole block builds
// one, and for ip the query must have no centroid.
#pragma once

#include "kernels/cuda/codes.cuh"
#include "kernels/cuda/scoring.cuh"

namespace torchpq::cuda {

// The layout (m, ksub).
class PlainTable {
 public:
  static constexpr int kPerLane = 8, kRun = kPerLane * kWarp;
  static constexpr int kShortCodeword = 16;  // that one lane reads well by itself

  PlainTable(const Codebook& book, const float* queries, const float* centroids)
      : codebook_(book.data),
        entries_(book.m * book.ksub),
        bits_(std::countr_zero<uint64_t>(book.ksub)),
        dsub_(static_cast<int>(book.dsub)),
        fours_(in_fours(book.data, dsub_) && in_fours(queries, dsub_) &&
               in_fours(centroids, dsub_)) {}

  __host__ __device__ int64_t entries() const { return entries_; }

  // Entries [begin, end), where `begin` is a multiple of kRun.
  __device__ void build(const Query& query, int64_t begin, int64_t end, float* table) const {
    with_width(fours_, [&](auto width) {
      if (bits_ < 6 || dsub_ > kShortCodeword)
        return build_by_entry<width>(query, begin, end, table);
      with_metric(query.metric,
                  [&](auto metric) { build_by_run<width, metric>(query, begin, end, table); });
    });
  }

  __device__ void build(const Query& query, float* table) const {
    build(query, 0, entries_, table);
  }

  __device__ static float look_up(const float* table, const Codes& codes, int64_t row) {
    return codes.sum_of_entries(row, [&](int entry) { return table[entry]; });
  }

 protected:
  const float* codebook_;
  int64_t entries_;
  int bits_;
  int dsub_;
  bool fours_;

 private:
  template <int kWidth>
  __device__ void build_by_entry(const Query& query, int64_t begin, int64_t end,
                                 float* table) const {
    const int lanes = dsub_ > 128 ? kWarp : dsub_ > 64 ? 8 : dsub_ > kShortCodeword ? 4 : 1;
    for (int64_t first = begin; first < end; first += shift_down(blockDim.x, lanes)) {
      const int64_t own = first + shift_down(threadIdx.x, lanes), entry = min(own, end - 1);
      const int dim = static_cast<int>(entry >> bits_) * dsub_;
      const float score =
          score_row<kWidth>(query, codebook_ + entry * dsub_ - dim, dim, dim + dsub_, lanes);
      if (own < end && (threadIdx.x & (lanes - 1)) == 0) table[entry] = score;
    }
  }

  // A warp takes a run of codewords of one sub-quantizer.
  template <int kWidth, Metric kMetric>
  __device__ void build_by_run(const Query& query, int64_t begin, int64_t end, float* table) const {
    const int run = min(1 << bits_, kRun);
    for (int64_t first = begin + warp_id() * run; first < end; first += blockDim.x / kWarp * run) {
      const float* own = codebook_ + (first + lane_id()) * dsub_;
      float sums[kPerLane] = {};
      score_codewords<kWidth, kMetric>(
          query, static_cast<int>(first >> bits_) * dsub_, dsub_,
          [&](int i) { return own + (i * kWarp & (run - 1)) * dsub_; }, sums);
      for (int i = 0; i < kPerLane; ++i) {
        if (i * kWarp < run) table[first + i * kWarp + lane_id()] = sums[i];
      }
    }
  }
};

// The layout (m / 32, 256, 32), in shared memory, gives each sub-quantizer its own bank. Lanes l
// and l + 16 share their two rows: each reads 16 of every 32 codes of both, so that a load takes
// whole sectors. A lane takes its sub-quantizers in the order j ^ l, so lookups never conflict. A
// pairwise sum is the same in every such order, so equal rows still get equal bits.
class BankedTable : PlainTable {
 public:
  using PlainTable::entries;
  using PlainTable::PlainTable;

  static bool suits(const Codebook& book, const Codes& codes) {
    return codes.bits == 8 && codes.m % kWarp == 0 && codes.in_vectors &&
           book.dsub <= kShortCodeword;
  }

  __device__ __forceinline__ void build(const Query& query, float* table) const {
    // With a constant length, the codewords' offsets are part of the instructions.
    if (fours_ && dsub_ == 4 && query.metric == Metric::kL2)
      return build<4, Metric::kL2>(query, 4, table);
    with_width(fours_, [&](auto width) {
      with_metric(query.metric, [&](auto metric) { build<width, metric>(query, dsub_, table); });
    });
  }

  // By a whole warp.
  __device__ static float look_up(const float* table, const Codes& codes, uint32_t row) {
    constexpr int kHalf = kWarp / 2;
    const int lane = lane_id();
    const auto half_of = [&](int holder) {
      const uint8_t* whole = codes.data + codes.start_of(__shfl_sync(kAllLanes, row, holder));
      return reinterpret_cast<const uint4*>(whole) + lane / kHalf;
    };
    const uint4* halves[] = {half_of(lane % kHalf), half_of(lane | kHalf)};
    float total = 0;
#pragma unroll 1
    for (int block = 0; block < codes.m / kWarp; ++block) {
      const uint32_t own_bank = shared_address(table + block * kCodes * kWarp + lane);
      const auto sum_of = [&](uint4 v) {
        if (lane & 8) v = {v.z, v.w, v.x, v.y};
        if (lane & 4) v = {v.y, v.x, v.w, v.z};
        const uint32_t words[] = {v.x, v.y, v.z, v.w};
        // One dot product picks a code from its word and turns it into an address.
        return pairwise_sum<kHalf>(0, [&](int j) {
          const uint32_t address =
              __dp4a(words[j / 4], 128u << (j ^ lane) % 4 * 8, own_bank ^ j * 4);
          return *static_cast<const float*>(__cvta_shared_to_generic(address));
        });
      };
      const uint4 of_low = load_past_l1(halves[0] + 2 * block),
                  of_high = load_past_l1(halves[1] + 2 * block);
      const float low = sum_of(of_low), high = sum_of(of_high);
      total += (lane < kHalf ? low : high) +
               __shfl_xor_sync(kAllLanes, lane < kHalf ? high : low, kHalf);
    }
    return total;
  }

 private:
  static constexpr int kCodes = 256;

  template <int kCount, class Entry>
  __device__ static float pairwise_sum(int first, const Entry& entry) {
    if constexpr (kCount == 1)
      return entry(first);
    else
      return pairwise_sum<kCount / 2>(first, entry) +
             pairwise_sum<kCount / 2>(first + kCount / 2, entry);
  }

  // A warp takes 8 sub-quantizers by 32 codes: fewer would crowd the banks, more would split
  // sectors.
  template <int kWidth, Metric kMetric>
  __device__ __forceinline__ void build(const Query& query, int dsub, float* table) const {
#pragma unroll 1
    for (int unit = warp_id(); unit < static_cast<int>(entries_) / kRun;
         unit += blockDim.x / kWarp) {
      const int sub = unit / 8 * 8 + lane_id() / 4, first = unit % 8 * kWarp + lane_id() % 4;
      // Neighbours start in different halves of their cache lines, which are different banks.
      const int skew = sub & 1 ? 4 : 0;
      const float* own = codebook_ + static_cast<uint32_t>((sub * kCodes + first) * dsub);
      const float* codewords[] = {own + static_cast<uint32_t>(skew * dsub),
                                  own + static_cast<uint32_t>((4 - skew) * dsub)};
      float sums[kPerLane] = {};
      score_codewords<kWidth, kMetric>(
          query, sub * dsub, dsub,
          [&](int i) {
            return codewords[i % 2] + uint64_t{i / 2 * 8u} * static_cast<uint32_t>(dsub);
          },
          sums);
      float* entries = table + (sub / kWarp * kCodes + first) * kWarp + sub % kWarp;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i)
        entries[(i / 2 * 8 + (i % 2 ? 4 - skew : skew)) * kWarp] = sums[i];
    }
  }
};

}  // namespace torchpq::cuda
