// Scores any rows that can be read as floats with no table. with_rows(stored, body) must call
// body(row_at), where row_at(row) is something that load_floats takes.
#pragma once

#include "kernels/cpu/search/exact.h"

namespace torchpq::TORCHPQ_SET {

template <class Stored>
class PlainScorer final : public Scorer {
 public:
  PlainScorer(const Stored& stored, int64_t dim) : stored_(stored), dim_(dim) {}

  void score(Target target, Rows rows, float* scores) override {
    with_any_metric(target.metric, [&](auto metric) {
      with_rows(stored_, [&, dim = dim_](const auto& row_at) {
        for (const uint32_t row : rows) {
          *scores++ = scores_for<metric()>(target, std::array{row_at(row)}, dim)[0];
        }
      });
    });
  }

  void read(uint32_t row, float* to) const override {
    with_rows(stored_, [&](const auto& row_at) {
      for_each_vector(dim_, [&, from = row_at(row)](int64_t i, auto lanes) {
        store(to + i, load_floats(from + i, lanes));
      });
    });
  }

 private:
  const Stored& stored_;
  int64_t dim_;
};

}  // namespace torchpq::TORCHPQ_SET
