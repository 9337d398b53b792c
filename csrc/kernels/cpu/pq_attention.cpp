// A task decodes its tokens a tile at a time, and passes each tile by all its rows of queries. The
// tasks follow from the sizes alone, so the bits do not depend on the threads.
#include <cfloat>
#include <stdexcept>

#include "kernels/attention.h"
#include "kernels/cpu/buffer.h"
#include "kernels/cpu/decoder.h"
#include "kernels/cpu/floats.h"
#include "kernels/cpu/simd/exponential.h"
#include "kernels/cpu/threads.h"

namespace torchpq::TORCHPQ_SET {
namespace {

constexpr int64_t kTileTokens = 32;
constexpr int64_t kTaskRows = 128;
constexpr int64_t kLeastSplitTokens = 512;
constexpr int64_t kWantedTasks = 128;
constexpr int64_t kMostVectorsAtOnce = 4;

// Of a softmax in progress: the largest logit, and the sum of e**(logit - top).
struct Mass {
  float top = -FLT_MAX;
  float total = 0;
};

// One head's keys or values, decoded. Rows are padded with zeros to whole runs of vectors.
class Tile {
 public:
  explicit Tile(const CodedTokens& side)
      : side_(side),
        vectors_(round_up(ceil_div(side.dim(), kLanes), kMostVectorsAtOnce)),
        data_(kTileTokens * vectors_) {
    std::fill_n(data_.data(), kTileTokens * vectors_, F32{});
  }

  Decoder decoder(int64_t head) const {
    const auto* book = static_cast<const float*>(side_.codebooks.data);
    return Decoder({reinterpret_cast<const uint8_t*>(book + head * side_.codebook_size()),
                    side_.format, side_.dsub * int64_t{sizeof(float)}});
  }

  void decode(const Decoder& decoder, int64_t first, int64_t count) {
    for (int64_t token = 0; token < count; ++token) {
      decoder(side_.codes + (first + token) * side_.format.bytes(), &data_[token * vectors_]);
    }
  }

  int64_t vectors() const { return vectors_; }
  const F32* operator[](int64_t token) const { return &data_[token * vectors_]; }

 private:
  const CodedTokens& side_;
  int64_t vectors_;
  Buffer<F32> data_;
};

// Takes rows in teams of kTeam, which share each load of a key or value. In a vector of logits or
// weights, lane i is of token i / kTeam and of row i % kTeam.
template <int64_t kTeam>
class Attender {
 public:
  explicit Attender(const PqAttention& args)
      : args_(args),
        keys_(args.keys),
        values_(args.values),
        room_(round_up(std::min(args.rows, kTaskRows), kTeam)),
        queries_(room_ * keys_.vectors()),
        sums_(room_ * values_.vectors()),
        tops_(room_ / kTeam),
        totals_(room_ / kTeam) {}

  // `stream` counts the heads of all sequences.
  void attend(int64_t stream, Range rows, Range tokens) {
    start(stream * args_.rows + rows.begin, rows.size());
    const Decoder key_decoder = keys_.decoder(stream % args_.heads);
    const Decoder value_decoder = values_.decoder(stream % args_.heads);
    for (int64_t first = tokens.begin; first < tokens.end; first += kTileTokens) {
      const int64_t count = std::min(kTileTokens, tokens.end - first);
      keys_.decode(key_decoder, stream * args_.tokens + first, count);
      values_.decode(value_decoder, stream * args_.tokens + first, count);
      for (int64_t team = 0; team * kTeam < rows.size(); ++team) {
        score(team, count);
        add_values(team, count, weigh(team));
      }
    }
  }

  const float* sums(int64_t row) const {
    return reinterpret_cast<const float*>(&sums_[row * values_.vectors()]);
  }

  Mass mass(int64_t row) const {
    return {tops_[row / kTeam][row % kTeam], over_tokens(totals_[row / kTeam], plus)[row % kTeam]};
  }

 private:
  static constexpr int64_t kTokensInVector = kLanes / kTeam;

  // Combines the lanes of each row, and leaves the result in all of them.
  template <int step = kTeam, class Combine>
  static F32 over_tokens(F32 x, Combine combine) {
    if constexpr (step == kLanes) {
      return x;
    } else {
      const F32 partners = shuffle<[](int lane) { return lane ^ step; }>(x, x);
      return over_tokens<2 * step>(combine(x, partners), combine);
    }
  }

  void start(int64_t first_row, int64_t rows) {
    std::fill_n(queries_.data(), room_ * keys_.vectors(), F32{});
    std::fill_n(sums_.data(), room_ * values_.vectors(), F32{});
    std::fill_n(tops_.data(), room_ / kTeam, splat(Mass{}.top));
    std::fill_n(totals_.data(), room_ / kTeam, F32{});
    const int64_t dim = args_.keys.dim();
    for (int64_t row = 0; row < rows; ++row) {
      copy_floats(args_.queries, (first_row + row) * dim, dim,
                  reinterpret_cast<float*>(&queries_[row * keys_.vectors()]));
    }
  }

  [[gnu::flatten]] void score(int64_t team, int64_t count) {
    const int64_t stride = keys_.vectors();
    const int64_t vectors = ceil_div(args_.keys.dim(), kLanes);
    const F32* queries = &queries_[team * kTeam * stride];
    for (int64_t first = 0; first < kTileTokens; first += kTokensInVector) {
      const F32* keys = keys_[first];
      std::array<F32, kLanes> dots{};
      for (int64_t i = 0; i < vectors; ++i) {
        unrolled<kLanes>([&](auto lane) {
          dots[lane] = multiply_add(queries[lane % kTeam * stride + i],
                                    keys[lane / kTeam * stride + i], dots[lane]);
        });
      }
      const F32 logits = reduce_each([&](int64_t lane) { return dots[lane]; }, plus) * args_.scale;
      const I32 tokens =
          std::bit_cast<I32>(lane_numbers()) / int32_t{kTeam} + static_cast<int32_t>(first);
      weights_[first / kTokensInVector] =
          tokens < static_cast<int32_t>(count) ? logits : splat(-kInfinity);
    }
  }

  // Turns logits into weights, and returns by how much the earlier tokens' sums must shrink.
  F32 weigh(int64_t team) {
    F32 top = tops_[team];
    for (const F32 logits : weights_) top = greater(logits, top);
    top = over_tokens(top, greater);
    const F32 shrink = exponential(std::exchange(tops_[team], top) - top);
    F32 total{};
    for (F32& weights : weights_) total += weights = exponential(weights - top);
    totals_[team] = multiply_add(totals_[team], shrink, total);
    return shrink;
  }

  [[gnu::flatten]] void add_values(int64_t team, int64_t count, F32 shrink) {
    constexpr int64_t kRun = std::min(kMostVectorsAtOnce, kRegisters / 2 / kTeam);
    const int64_t stride = values_.vectors();
    const auto* weights = reinterpret_cast<const float*>(weights_.data());
    for (int64_t first = 0; first * kLanes < args_.values.dim(); first += kRun) {
      std::array<F32, kTeam * kRun> parts{};
      for (int64_t token = 0; token < count; ++token) {
        unrolled<kTeam * kRun>([&](auto i) {
          parts[i] = multiply_add(splat(weights[token * kTeam + i / kRun]),
                                  values_[token][first + i % kRun], parts[i]);
        });
      }
      unrolled<kTeam * kRun>([&](auto i) {
        F32& sum = sums_[(team * kTeam + i / kRun) * stride + first + i % kRun];
        sum = multiply_add(sum, splat(shrink[i / kRun]), parts[i]);
      });
    }
  }

  const PqAttention& args_;
  Tile keys_;
  Tile values_;
  int64_t room_;  // rows
  Buffer<F32> queries_;
  Buffer<F32> sums_;
  Buffer<F32> tops_;  // these two have one vector for each team
  Buffer<F32> totals_;
  std::array<F32, kTileTokens / kTokensInVector> weights_{};
};

// Writes a row's result from those of its splits, whose sums lie end to end.
void merge(const PqAttention& args, int64_t row, const Mass* masses, const float* sums,
           int64_t splits) {
  const int64_t dim = args.values.dim();
  float* output = static_cast<float*>(args.output) + row * dim;
  Mass all;
  for (int64_t split = 0; split < splits; ++split) all.top = greater(masses[split].top, all.top);
  std::fill_n(output, dim, 0.F);
  for (int64_t split = 0; split < splits; ++split) {
    const float share = std::exp(masses[split].top - all.top);
    all.total += share * masses[split].total;
    for (int64_t i = 0; i < dim; ++i) output[i] += share * sums[split * dim + i];
  }
  args.lse[row] = all.top + std::log(all.total);
  if (all.total == 0) return;
  for (int64_t i = 0; i < dim; ++i) output[i] /= all.total;
}

// Returns the longest.
int64_t check_ranges(const PqAttention& args) {
  int64_t longest = 0;
  for (int64_t sequence = 0; sequence < args.batch; ++sequence) {
    const Range range{args.starts[sequence], args.ends[sequence]};
    if (range.begin < 0 || range.begin > range.end || range.end > args.tokens) {
      throw std::runtime_error(
          "torchpq::pq_attention: starts and ends must have 0 <= start <= end <= " +
          std::to_string(args.tokens) + ", got " + std::to_string(range.begin) + " and " +
          std::to_string(range.end));
    }
    longest = std::max(longest, range.size());
  }
  return longest;
}

template <int64_t kTeam>
void attend(const CpuContext& context, const PqAttention& args) {
  const int64_t longest = check_ranges(args);
  const int64_t dim = args.values.dim();
  const int64_t bands = ceil_div(args.rows, kTaskRows);
  const int64_t tasks = args.batch * args.heads * bands;
  const int64_t all_rows = args.batch * args.heads * args.rows;
  const int64_t splits = attention_splits(longest, kLeastSplitTokens, tasks, kWantedTasks);
  const Buffer<Mass> masses(splits > 1 ? all_rows * splits : 0);
  const Buffer<float> sums(splits > 1 ? all_rows * splits * dim : 0);
  tally("splits", splits);

  const int64_t token_cycles = (args.keys.dim() + dim) * (tasks * 2 + all_rows) / kLanes + 1;
  const int64_t threads =
      threads_for(context, static_cast<double>(longest + 1) * static_cast<double>(token_cycles));
  run_workers(context, threads, tasks * splits, [&](Queue& queue) {
    Attender<kTeam> attender(args);
    for (int64_t item = 0; queue.take(item);) {
      const int64_t stream = item / splits / bands;
      const int64_t split = item % splits;
      const int64_t first = item / splits % bands * kTaskRows;
      const Range rows{first, std::min(first + kTaskRows, args.rows)};
      const Range tokens{args.starts[stream / args.heads], args.ends[stream / args.heads]};
      attender.attend(stream, rows, tokens.part(split, splits));
      for (int64_t own = 0; own < rows.size(); ++own) {
        const int64_t row = stream * args.rows + first + own;
        const Mass mass = attender.mass(own);
        if (splits == 1) {
          merge(args, row, &mass, attender.sums(own), 1);
        } else {
          masses[row * splits + split] = mass;
          std::copy_n(attender.sums(own), dim, &sums[(row * splits + split) * dim]);
        }
      }
    }
  });
  if (splits == 1) return;
  for_each_item(context, all_rows, splits * (20 + dim / kLanes), [&](int64_t row) {
    merge(args, row, &masses[row * splits], &sums[row * splits * dim], splits);
  });
}

}  // namespace

void pq_attention(const CpuContext& context, const PqAttention& args) {
  if (args.rows == 1) return attend<1>(context, args);
  if (args.rows == 2) return attend<2>(context, args);
  attend<4>(context, args);
}

}  // namespace torchpq::TORCHPQ_SET
