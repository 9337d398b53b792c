#include "kernels/cpu/tables.h"

#include "kernels/cpu/simd/transpose.h"

namespace torchpq::TORCHPQ_SET {

CodewordLanes::CodewordLanes(const CpuContext& context, const Codebook& book)
    : dsub_(book.dsub), vectors_(ceil_div(book.ksub, kLanes)), lanes_(book.dim() * vectors_) {
  const int64_t whole = book.ksub >= kLanes ? dsub_ / 4 * 4 : 0;
  for_each_item(context, book.m * vectors_, 4 * dsub_, [&](int64_t item) {
    const float* words = book.data + item * std::min(book.ksub, kLanes) * dsub_;
    F32* to = &lanes_[item * dsub_];
    transpose_words(words, 4 * dsub_, whole, to, 1);
    for (int64_t i = whole; i < dsub_; ++i) {
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        to[i][lane] = words[(lane & (book.ksub - 1)) * dsub_ + i];
      }
    }
  });
}

}  // namespace torchpq::TORCHPQ_SET
