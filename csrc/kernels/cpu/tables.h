// Scores a query against every codeword.
#pragma once

#include "kernels/cpu/buffer.h"
#include "kernels/cpu/floats.h"
#include "kernels/cpu/threads.h"

namespace torchpq::TORCHPQ_SET {

// A copy of a codebook with one codeword in each lane. A small one repeats to fill a vector.
class CodewordLanes {
 public:
  CodewordLanes() = default;
  CodewordLanes(const CpuContext& context, const Codebook& book);

  // Vectors in the table of one sub-quantizer.
  int64_t vectors() const { return vectors_; }

  // Dimension `i` of the codewords in one of those vectors.
  F32 values(int64_t sub, int64_t vector, int64_t i) const {
    return lanes_[(sub * vectors_ + vector) * dsub_ + i];
  }

  // Calls emit(vector, scores) for each vector of the table of `sub`, whose part of the query is x.
  template <class Emit>
  void score(Metric metric, int64_t sub, const float* x, const Emit& emit) const {
    with_metric(metric, [&](auto known_metric) {
      with_constant<2, 4, 8>(dsub_, [&](auto dsub) {
        const F32* lanes = &lanes_[sub * vectors_ * dsub];
        for (int64_t vector = 0, end = vectors_; vector < end; ++vector) {
          F32 sum{};
          for (int64_t i = 0; i < dsub; ++i) {
            sum = add_term<known_metric()>(sum, splat(x[i]), *lanes++);
          }
          emit(vector, sum);
        }
      });
    });
  }

 private:
  int64_t dsub_ = 0;
  int64_t vectors_ = 0;
  Buffer<F32> lanes_;  // (m, vectors, dsub)
};

}  // namespace torchpq::TORCHPQ_SET
