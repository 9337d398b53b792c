// A tile of rows made of 4-byte words, one row to a lane, and its product with a few queries.
#pragma once

#include "kernels/cpu/filter/chosen_rows.h"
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

// A chosen row costs this many times as much as one in a product with all.
constexpr int64_t kChosenPrice = 4;

class WordTile {
 public:
  WordTile(int64_t row_bytes, int64_t capacity)
      : words_(ceil_div<int64_t>(row_bytes, 4)),
        stored_words_(round_up<int64_t>(words_, 4)),
        capacity_(capacity),
        data_(capacity / kLanes * stored_words_ + kLanes * kPanelVectors) {}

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
    has_rows_ = false;
    is_tiny_ = rows <= kLanes;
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
    if (std::ssize(queries) == count && is_tiny_) {
      multiply_group<step, count, 1>(queries.data(), estimates);
    } else if (std::ssize(queries) == count) {
      multiply_group<step, count, kPanelVectors>(queries.data(), estimates);
    } else if constexpr (count > 1) {
      multiply<step, count - 1>(queries, estimates);
    }
  }

  // The same for one query and its chosen rows, whose estimates come side by side. `step` must add
  // nothing for a row's word of zero, and the query's words be readable in whole vectors.
  template <auto step, class Query>
  [[gnu::flatten, gnu::noinline]] void multiply_chosen(const Query query, const ChosenRows& chosen,
                                                       Estimates& estimates) {
    if (!has_rows_) lay_out_rows();
    const int64_t count = std::ssize(chosen.places());
    const int64_t vectors = ceil_div(count, kLanes);
    const int64_t row_vectors = ceil_div(words_, kLanes);
    F32 least = splat(kInfinity);
    for (int64_t vector = 0; vector < vectors; ++vector) {
      const uint32_t* places = chosen.places().data() + vector * kLanes;
      I32 sums[kLanes];
      unrolled<kLanes>([&](auto i) { sums[i] = I32{}; });
      for (int64_t part = 0; part < row_vectors; ++part) {
        const I32 words = load<I32>(query.words + part * kLanes);
        const I32* rows = &rows_[part];
        unrolled<kLanes>(
            [&](auto i) { sums[i] = step(sums[i], words, rows[places[i] * row_vectors]); });
      }
      const I32 totals = reduce_each([&](int64_t i) { return sums[i]; }, plus) +
                         chosen.gather(starts_.data(), vector);
      const F32 estimate = query.estimate(totals, chosen.gather(biases_.data(), vector), vector);
      estimates.of[vector] = real_rows(estimate, vector, count);
      least = lesser(estimates.of[vector], least);
    }
    estimates.least = least;
    std::fill(estimates.of.begin() + vectors,
              estimates.of.begin() + round_up(vectors, kBlockRows / kLanes), splat(kNan));
  }

 private:
  // Transposes the tile back.
  [[gnu::noinline]] void lay_out_rows() {
    const int64_t row_vectors = ceil_div(words_, kLanes);
    if (rows_.data() == nullptr) rows_ = Buffer<I32>(capacity_ * row_vectors);
    const I32 is_real = lane_numbers() < static_cast<uint32_t>(words_ - (row_vectors - 1) * kLanes);
    for (int64_t vector = 0; vector < panels_ * kPanelVectors; ++vector) {
      I32* rows = &rows_[vector * kLanes * row_vectors];
      for (int64_t part = 0; part < row_vectors; ++part) {
        transpose_words(&at(vector, part * kLanes), kPanelVectors * kVectorBytes, kLanes,
                        rows + part, row_vectors);
      }
      for (int64_t row = 1; row <= kLanes; ++row) rows[row * row_vectors - 1] &= is_real;
    }
    has_rows_ = true;
  }

  // With fewer `vectors` than a panel has, for a tile of no more.
  template <auto step, int64_t count, int64_t vectors, class Query>
  [[gnu::flatten, gnu::noinline]] void multiply_group(const Query* queries,
                                                      Estimates* estimates) const {
    unrolled<count>([&](auto q) { estimates[q].least = splat(kInfinity); });
    if constexpr (vectors < kPanelVectors) {
      unrolled<count>(
          [&](auto q) { std::fill_n(estimates[q].of.begin(), kBlockRows / kLanes, splat(kNan)); });
    }
    const int64_t end = vectors < kPanelVectors ? vectors : panels_ * kPanelVectors;
    for (int64_t first = 0; first < end; first += kPanelVectors) {
      I32 sums[count][vectors];
      unrolled<count>(
          [&](auto q) { unrolled<vectors>([&](auto v) { sums[q][v] = starts_[first + v]; }); });
      const I32* panel = &data_[first * stored_words_];
      int64_t word = 0;
      do {
        unrolled<count>([&](auto q) {
          const I32 query = splat(queries[q].words[word]);
          unrolled<vectors>([&](auto v) { sums[q][v] = step(sums[q][v], query, panel[v]); });
        });
        panel += kPanelVectors;
      } while (++word < words_);
      unrolled<count>([&](auto q) {
        const Query query = queries[q];
        F32 least = estimates[q].least;
        unrolled<vectors>([&](auto v) {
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
  int64_t capacity_;

  int64_t panels_ = 0;
  bool is_tiny_ = false;
  Buffer<I32> data_;  // (panels, stored words, kPanelVectors), and what lay_out_rows reads on
  Buffer<I32> rows_;  // (rows, words in whole vectors), once a query has chosen rows
  bool has_rows_ = false;
  std::array<I32, kTileRows / kLanes> starts_;
  std::array<F32, kTileRows / kLanes> biases_;
};

}  // namespace torchpq::TORCHPQ_SET
