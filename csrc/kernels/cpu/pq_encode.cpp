#include <optional>
#include <span>

#include "kernels/codec.h"
#include "kernels/cpu/codes.h"
#include "kernels/cpu/encode/shortcut.h"
#include "kernels/cpu/rows/points.h"
#include "kernels/cpu/simd/transpose.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// The sub-quantizers of a slab fill whole bytes of codes, so slabs can be written independently.
constexpr int64_t kSubsPerByte = 8;

uint8_t* codes_at(const PqEncode& args, int64_t row, int64_t sub) {
  return args.codes + row * args.format.bytes() + sub * args.format.bits / 8;
}

// One thread's memory for encoding slabs: some sub-quantizers of up to kRows rows, one to a lane.
class SlabEncoder {
 public:
  static constexpr int64_t kRows = 256;

  SlabEncoder(const PqEncode& args, int64_t subs, const std::optional<Shortcut>& shortcut)
      : args_(args),
        shortcut_(shortcut),
        width_(round_up(subs * args.codebook.dsub, kLanes)),
        rows_(kLanes * width_),
        columns_(kVectors * width_),
        doubts_(args.codebook.dsub),
        labels_(subs * kVectors) {}

  void encode(Range rows, Range subs) {
    const Codebook& book = args_.codebook;
    const int64_t vectors = ceil_div(rows.size(), kLanes);
    load_columns(rows, subs.begin * book.dsub, subs.size() * book.dsub);
    for (int64_t i = 0; i < subs.size(); ++i) {
      label(subs.begin + i, {&columns_[i * book.dsub], width_}, vectors, &labels_[i * kVectors]);
    }
    for (int64_t i = 0; i < rows.size(); ++i) {
      const I32* labels = &labels_[i / kLanes];
      write_codes(codes_at(args_, rows.begin + i, subs.begin), {subs.size(), args_.format.bits},
                  [=](int64_t sub) { return labels[sub * kVectors][i % kLanes]; });
    }
  }

 private:
  static constexpr int64_t kVectors = kRows / kLanes;

  // Lanes beyond the last row repeat it.
  void load_columns(Range rows, int64_t first, int64_t count) {
    for (int64_t vector = 0; vector * kLanes < rows.size(); ++vector) {
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        const int64_t row = std::min(rows.begin + vector * kLanes + lane, rows.end - 1);
        copy_floats(args_.x, row * args_.codebook.dim() + first, count, &rows_[lane * width_]);
      }
      transpose_words(rows_.data(), 4 * width_, count, &columns_[vector * width_], 1);
    }
  }

  void label(int64_t sub, Columns x, int64_t vectors, I32* labels) {
    std::array<uint32_t, kRows + kLanes> doubtful_rows;
    uint32_t* end = doubtful_rows.data();
    int64_t first = 0;
    for (; first + kRowVectors <= vectors; first += kRowVectors) {
      std::array<LaneSet, kRowVectors> doubtful;
      doubtful.fill(kAllLanes);
      if (shortcut_) shortcut_->nearest(sub, x.from(first), labels + first, doubtful.data());
      int64_t doubts = 0;
      for (const LaneSet lanes : doubtful) doubts += std::popcount(lanes);
      if (2 * doubts > kRowVectors * kLanes) {
        nearest_exactly<kRowVectors>(args_.codebook, sub, x.from(first), labels + first);
        continue;
      }
      for (int64_t v = 0; v < kRowVectors; ++v) {
        end = append_lanes(end, lane_numbers() + static_cast<uint32_t>((first + v) * kLanes),
                           doubtful[v]);
      }
    }
    for (; first < vectors; ++first) {
      nearest_exactly<1>(args_.codebook, sub, x.from(first), labels + first);
    }
    settle_doubts(sub, x, {doubtful_rows.data(), end}, labels);
  }

  // Gathers scattered rows into full vectors, and labels those exactly.
  void settle_doubts(int64_t sub, Columns x, std::span<const uint32_t> rows, I32* labels) {
    while (!rows.empty()) {
      const int64_t count = std::min(kLanes, std::ssize(rows));
      for (int64_t i = 0; i < args_.codebook.dsub; ++i) {
        doubts_[i] = F32{};
        for (int64_t lane = 0; lane < count; ++lane) {
          doubts_[i][lane] = x.data[rows[lane] / kLanes * x.stride + i][rows[lane] % kLanes];
        }
      }
      I32 settled;
      nearest_exactly<1>(args_.codebook, sub, {doubts_.data(), 0}, &settled);
      for (int64_t lane = 0; lane < count; ++lane) {
        labels[rows[lane] / kLanes][rows[lane] % kLanes] = settled[lane];
      }
      rows = rows.subspan(count);
    }
  }

  const PqEncode& args_;
  const std::optional<Shortcut>& shortcut_;
  int64_t width_;
  Buffer<float> rows_;   // (kLanes, width)
  Buffer<F32> columns_;  // (kVectors, width)
  Buffer<F32> doubts_;   // (dsub)
  Buffer<I32> labels_;   // (subs, kVectors)
};

void encode_in_lanes(const CpuContext& context, const PqEncode& args) {
  constexpr int64_t kSlabWidth = 128;
  const Codebook& book = args.codebook;
  std::optional<Shortcut> shortcut;
  if (Shortcut::pays(book, args.rows)) shortcut.emplace(context, book);
  tally("shortcut", shortcut ? 1 : 0);

  const int64_t subs = std::min(book.m, round_up(ceil_div(kSlabWidth, book.dsub), kSubsPerByte));
  const int64_t across = ceil_div(book.m, subs);
  const int64_t threads =
      threads_for(context, static_cast<double>(args.rows + kLanes) *
                               static_cast<double>(book.dim() * book.ksub) / kLanes);
  const int64_t rows =
      std::min(SlabEncoder::kRows, round_up(ceil_div(args.rows, threads), kRowVectors * kLanes));
  run_workers(context, threads, ceil_div(args.rows, rows) * across, [&](Queue& queue) {
    SlabEncoder encoder(args, subs, shortcut);
    for (int64_t slab = 0; queue.take(slab);) {
      const int64_t row = slab / across * rows;
      const int64_t sub = slab % across * subs;
      encoder.encode({row, std::min(row + rows, args.rows)}, {sub, std::min(sub + subs, book.m)});
    }
  });
}

// For rows too few to fill the lanes or to repay a search. nearest(sub, x) gives a code.
template <class Nearest>
void encode_one_by_one(const PqEncode& args, const Nearest& nearest) {
  const Codebook& book = args.codebook;
  const Buffer<float> x(round_up(book.dim(), kLanes));
  tally("one_by_one", args.rows);
  for (int64_t row = 0; row < args.rows; ++row) {
    copy_floats(args.x, row * book.dim(), book.dim(), x.data());
    write_codes(codes_at(args, row, 0), args.format,
                [&](int64_t sub) { return nearest(book, sub, &x[sub * book.dsub]); });
  }
}

// The search's exact scores and its answer, without the cost of setting it up.
int32_t nearest_of_wide(const Codebook& book, int64_t sub, const float* x) {
  constexpr int64_t kAtOnce = 4;
  const float* words = book.data + sub * book.ksub * book.dsub;
  uint32_t least = std::bit_cast<uint32_t>(kInfinity) + 1;  // as in nearest_exactly
  int64_t best = 0;
  for (int64_t first = 0; first < book.ksub; first += kAtOnce) {
    std::array<const float*, kAtOnce> rows;  // the last may repeat, but cannot win again
    unrolled<kAtOnce>(
        [&](auto i) { rows[i] = words + std::min(first + i, book.ksub - 1) * book.dsub; });
    const auto distances = scores_of<Metric::kL2>(x, rows, book.dsub);
    unrolled<kAtOnce>([&](auto i) {
      if (const auto bits = std::bit_cast<uint32_t>(distances[i]); bits < least) {
        least = bits;
        best = first + i;
      }
    });
  }
  return static_cast<int32_t>(best);
}

// Searches each sub-quantizer's codewords for the one nearest neighbour.
void encode_by_search(const CpuContext& context, const PqEncode& args) {
  const Codebook& book = args.codebook;
  const int64_t dim = book.dim();
  const int64_t batch = std::min(args.rows, std::clamp<int64_t>((1 << 23) / dim, 1, 1 << 15));
  const bool convert = args.x.dtype != Dtype::kFloat32;
  const int64_t stride = convert ? round_up(dim, kLanes) : dim;
  const Buffer<float> converted(convert ? batch * stride : 0);
  const Buffer<float> distances(batch);
  const Buffer<int64_t> labels(book.m * batch);
  for (int64_t first = 0; first < args.rows; first += batch) {
    const int64_t rows = std::min(batch, args.rows - first);
    if (convert) {
      for_each_item(context, rows, dim / 4, [&](int64_t i) {
        copy_floats(args.x, (first + i) * dim, dim, &converted[i * stride]);
      });
    }
    const float* x =
        convert ? converted.data() : static_cast<const float*>(args.x.data) + first * dim;
    for (int64_t sub = 0; sub < book.m; ++sub) {
      const Floats codewords{book.data + sub * book.ksub * book.dsub, Dtype::kFloat32};
      const TopK top{1, distances.data(), &labels[sub * batch]};
      search_strided(context, {x + sub * book.dsub, rows, Metric::kL2, {book.ksub}, top},
                     {codewords, book.dsub}, stride);
    }
    for_each_item(context, rows, 4 * book.m, [&](int64_t i) {
      write_codes(codes_at(args, first + i, 0), args.format,
                  [&](int64_t sub) { return std::max<int64_t>(labels[sub * batch + i], 0); });
    });
  }
}

}  // namespace

// The sums rest on the codebook alone, so a row's code does not depend on its batch.
void pq_encode(const CpuContext& context, const PqEncode& args) {
  const Codebook& book = args.codebook;
  const bool is_small = book.ksub * book.dim() <= 1 << 18;  // or else it is worth threads
  if (book.dsub > Shortcut::kMaxDsub || (book.dsub >= 32 && book.dsub * book.ksub > 1 << 14)) {
    if (is_small && args.rows == 1) return encode_one_by_one(args, nearest_of_wide);
    return encode_by_search(context, args);
  }
  if (!is_small || args.rows > kLanes / 4 || book.ksub % kLanes != 0) {
    return encode_in_lanes(context, args);
  }
  with_constant<1, 2, 4, 8, 16>(book.dsub, [&]<class Width>(Width /*dsub*/) {
    if constexpr (std::is_integral_v<Width>) {
      encode_in_lanes(context, args);
    } else {
      encode_one_by_one(args, nearest_to_one<Width::value>);
    }
  });
}

}  // namespace torchpq::TORCHPQ_SET
