// A tile of rows made of 4-byte words, one row to a lane, and its product with a few queries.
#pragma once

#include "kernels/cpu/search/sieve.h"

namespace torchpq::TORCHPQ_SET {

// The product keeps kGroupQueries by kPanelVectors sums in registers.
constexpr int64_t kPanelVectors = kRegisters / 8;
constexpr int64_t kPanelRows = kPanelVectors * kLanes;
constexpr int64_t kGroupQueries = kRegisters == 32 ? 6 : 4;

// A query as the product takes it.
struct QueryWords {
  F32 estimate(I32 sums, F32 bias, int64_t /*vector*/) const {
    return multiply_add(to_float(sums), splat(scale), bias);
  }

  const int32_t* words;
  float scale;
};

// Calls body(group, next group) for the scan's queries, kGroupQueries at a time.
template <class Body>
void for_each_group(const Scan& scan, const Body& body) {
  const int64_t count = std::ssize(scan.queries);
  const int64_t groups = ceil_div(count, kGroupQueries);
  const auto group = [&](int64_t index) {
    const int64_t first = (scan.turn + index) % groups * kGroupQueries;
    return scan.queries.subspan(first, std::min(kGroupQueries, count - first));
  };
  for (int64_t index = 0; index < groups; ++index) body(group(index), group(index + 1));
}

class WordTile {
 public:
  WordTile(int64_t row_bytes, int64_t capacity)
      : words_(ceil_div<int64_t>(row_bytes, 4)),
        stored_words_(round_up<int64_t>(words_, 4)),
        data_(capacity / kLanes * stored_words_) {}

  int64_t words() const { return words_; }

  // One word of the kLanes rows from row `vector * kLanes` on.
  I32& at(int64_t vector, int64_t word) const {
    return data_[(vector / kPanelVectors * stored_words_ + word) * kPanelVectors +
                 vector % kPanelVectors];
  }

  // Takes kBlockRows rows, `stride` bytes apart and readable in whole 16-byte parts.
  void set_block(int64_t first_row, const uint8_t* rows, int64_t stride) {
    for (int64_t row = 0; row < kBlockRows; row += kLanes) {
      transpose_words(rows + row * stride, stride, words_, &at((first_row + row) / kLanes, 0),
                      kPanelVectors);
    }
  }

  // Declares how many rows are set. terms_of(vector) gives their `start` and `bias` in multiply().
  template <class TermsOf>
  void finish(int64_t rows, const TermsOf& terms_of) {
    panels_ = round_up(rows, kBlockRows) / kPanelRows;
    for (int64_t vector = 0; vector < panels_ * kPanelVectors; ++vector) {
      const auto [start, bias] = terms_of(vector);
      starts_[vector] = start;
      biases_[vector] = real_rows(bias, vector, rows);
    }
  }

  // Runs a sum from `start` through sum = step(sum, query's word, row's word), and lets the query,
  // which is like QueryWords, make an estimate of it.
  template <auto step, int64_t count = kGroupQueries, class Query>
  void multiply(std::span<Query> queries, Estimates* estimates) const {
    if (std::ssize(queries) == count) {
      multiply_group<step, count>(queries.data(), estimates);
    } else if constexpr (count > 1) {
      multiply<step, count - 1>(queries, estimates);
    }
  }

 private:
  template <auto step, int64_t count, class Query>
  [[gnu::flatten, gnu::noinline]] void multiply_group(const Query* queries,
                                                      Estimates* estimates) const {
    unrolled<count>([&](auto q) { estimates[q].least = splat(kInfinity); });
    for (int64_t first = 0; first < panels_ * kPanelVectors; first += kPanelVectors) {
      I32 sums[count][kPanelVectors];
      unrolled<count>([&](auto q) {
        unrolled<kPanelVectors>([&](auto v) { sums[q][v] = starts_[first + v]; });
      });
      const I32* panel = &data_[first * stored_words_];
      int64_t word = 0;
      do {
        unrolled<count>([&](auto q) {
          const I32 query = splat(queries[q].words[word]);
          unrolled<kPanelVectors>([&](auto v) { sums[q][v] = step(sums[q][v], query, panel[v]); });
        });
        panel += kPanelVectors;
      } while (++word < words_);
      unrolled<count>([&](auto q) {
        const Query query = queries[q];
        F32 least = estimates[q].least;
        unrolled<kPanelVectors>([&](auto v) {
          const F32 estimate = query.estimate(sums[q][v], biases_[first + v], first + v);
          estimates[q].of[first + v] = estimate;
          least = lesser(estimate, least);
        });
        estimates[q].least = least;
      });
    }
  }

  int64_t words_;
  int64_t stored_words_;

  int64_t panels_ = 0;
  Buffer<I32> data_;  // (panels, stored words, kPanelVectors)
  std::array<I32, kTileRows / kLanes> starts_;
  std::array<F32, kTileRows / kLanes> biases_;
};

}  // namespace torchpq::TORCHPQ_SET
