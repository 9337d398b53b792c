#include "kernels/cpu/encode/shortcut.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// Rounded values are stored times 4. Products are then multiples of 16, which leaves the low bits
// of a sum to carry the codeword's place in its group.
constexpr int32_t kSpacing = 4;
constexpr int32_t kGroup = kSpacing * kSpacing;

// Lengths on the grid, within which values fit int16 and half a squared distance fits int32.
constexpr float kCodewordRadius = 4096;
constexpr float kRowRadius = 8000;

struct Race {
  I32 best = splat(INT32_MAX);
  I32 second = splat(INT32_MAX);
  I32 group{};  // the first codeword of the group that `best` is in
};

// Enters |codeword|^2 / 2 - x . codeword of every codeword. Layout of x: (pairs, kRowVectors).
template <class Pairs>
[[gnu::flatten]] void run_races(const int32_t* words, int64_t ksub, Pairs pairs, const I32* x,
                                Race* results) {
  Race races[kRowVectors];
  for (int32_t first = 0; first < ksub; first += kGroup) {
    I32 before[kRowVectors];
    unrolled<kRowVectors>([&](auto v) { before[v] = races[v].best; });
    for (int64_t left = std::min<int64_t>(kGroup, ksub - first); left > 0; --left) {
      I32 sums[kRowVectors];
      unrolled<kRowVectors>([&](auto v) { sums[v] = splat(words[0]); });
      for (int64_t pair = 0; pair < pairs; ++pair) {
        unrolled<kRowVectors>([&](auto v) {
          sums[v] = dot_int16(sums[v], x[pair * kRowVectors + v], splat(words[1 + pair]));
        });
      }
      words += 1 + pairs;
      unrolled<kRowVectors>([&](auto v) {
        races[v].second = lesser(races[v].second, greater(races[v].best, sums[v]));
        races[v].best = lesser(races[v].best, sums[v]);
      });
    }
    unrolled<kRowVectors>([&](auto v) {
      races[v].group = races[v].best == before[v] ? races[v].group : splat(first);
    });
  }
  unrolled<kRowVectors>([&](auto v) { results[v] = races[v]; });
}

}  // namespace

bool Shortcut::pays(const Codebook& book, int64_t rows) {
  return book.dsub >= 2 && book.dsub <= kMaxDsub && book.ksub * book.dsub >= 128 &&
         book.ksub >= 16 && book.ksub * book.dim() * 4 <= kScratchLimit / 2 && rows >= 256;
}

Shortcut::Shortcut(const CpuContext& context, const Codebook& book)
    : book_(book),
      pairs_(ceil_div<int64_t>(book.dsub, 2)),
      grids_(book.m),
      centres_(book.dim()),
      words_(book.m * book.ksub * (1 + pairs_)) {
  for_each_item(context, book.m, 10 * book.ksub * book.dsub,
                [&](int64_t sub) { grids_[sub] = round_codewords(sub); });
}

Shortcut::Grid Shortcut::round_codewords(int64_t sub) {
  const auto [data, m, ksub, dsub] = book_;
  const float* values = data + sub * ksub * dsub;
  float* centre = &centres_[sub * dsub];
  int32_t* words = &words_[sub * ksub * (1 + pairs_)];
  std::fill_n(words, ksub * (1 + pairs_), 0);

  for (int64_t code = 0; code < ksub; ++code) {
    for (int64_t i = 0; i < dsub; ++i)
      centre[i] += values[code * dsub + i] / static_cast<float>(ksub);
  }
  float square = 0;
  for (int64_t code = 0; code < ksub; ++code) {
    square = greater(score_of<Metric::kL2>(centre, values + code * dsub, dsub), square);
  }
  // Beyond these sizes float32 distances vanish or overflow, and tie. A NaN leaves `square` 0.
  if (square < 1e-24F || square > 1e30F) return {0, kNan};
  const float scale = kCodewordRadius / std::sqrt(square);

  float worst = 0;
  for (int64_t code = 0; code < ksub; ++code, words += 1 + pairs_) {
    float error = 0;
    int32_t rounded_square = 0;
    for (int64_t i = 0; i < dsub; ++i) {
      const float value = (*values++ - centre[i]) * scale;
      const float rounded = std::rint(value);
      error += (value - rounded) * (value - rounded);
      const int32_t spaced = kSpacing * static_cast<int32_t>(rounded);
      rounded_square += spaced * spaced;
      words[1 + i / 2] |= (-spaced & 0xffff) << i % 2 * 16;
    }
    words[0] = rounded_square / 2 / kGroup * kGroup + static_cast<int32_t>(code % kGroup);
    worst = std::max(worst, error);
  }
  return {scale, std::sqrt(worst)};
}

void Shortcut::nearest(int64_t sub, Columns x, I32* labels, LaneSet* doubtful) const {
  const int64_t dsub = book_.dsub;
  const Grid grid = grids_[sub];
  I32 rounded[kMaxDsub / 2 * kRowVectors];
  F32 errors[kRowVectors];
  LaneSet in_reach[kRowVectors];
  I32 squares[kRowVectors];
  for (int64_t v = 0; v < kRowVectors; ++v) {
    F32 error{};
    F32 square{};
    const auto round = [&](int64_t i) {
      const F32 values = (x.at(v, i) - centres_[sub * dsub + i]) * grid.scale;
      const F32 whole = round_within(values, kRowRadius);
      error = add_term<Metric::kL2>(error, values, whole);
      square = multiply_add(values, values, square);
      return to_int(whole) * kSpacing;
    };
    for (int64_t pair = 0; pair < pairs_; ++pair) {
      const I32 low = round(2 * pair) & 0xffff;
      rounded[pair * kRowVectors + v] = 2 * pair + 1 < dsub ? low | round(2 * pair + 1) << 16 : low;
    }
    errors[v] = square_root(error);
    in_reach[v] = at_most(square, splat(kRowRadius * kRowRadius));
    // Rows out of reach stay in doubt. As zeros they overflow nothing meanwhile.
    squares[v] = I32{};
    for (int64_t pair = 0; pair < pairs_; ++pair) {
      I32& word = rounded[pair * kRowVectors + v];
      word &= square <= kRowRadius * kRowRadius;
      squares[v] = dot_int16(squares[v], word, word);
    }
  }

  Race races[kRowVectors];
  with_constant<1, 2, 4>(pairs_, [&](auto pairs) {
    run_races(&words_[sub * book_.ksub * (1 + pairs)], book_.ksub, pairs, rounded, races);
  });

  // Covers every float32 rounding, in lengths of at most kCodewordRadius + kRowRadius.
  const float slop = static_cast<float>(dsub + 32) * 0x1p-23F * (kCodewordRadius + kRowRadius);
  for (int64_t v = 0; v < kRowVectors; ++v) {
    const auto distance = [&](I32 sum) {
      return square_root(to_float(greater((squares[v] >> 1) + sum, I32{})) * (2.0F / kGroup));
    };
    const F32 lead = distance(races[v].second - kGroup) - distance(races[v].best + kGroup);
    labels[v] = races[v].group + (races[v].best & (kGroup - 1));
    doubtful[v] = kAllLanes & ~(in_reach[v] & at_most(2 * (errors[v] + grid.error) + slop, lead));
  }
}

}  // namespace torchpq::TORCHPQ_SET
