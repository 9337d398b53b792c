// The checks that the ops on codes share.
#pragma once

#include <bit>

#include "ops/call.h"

namespace torchpq::ops {

constexpr int64_t kMaxBits = 16;

inline CodeFormat code_format(const Call& call, int64_t m, int64_t bits) {
  call.check(bits >= 1 && bits <= kMaxBits, "bits must be 1 to 16, got ", bits);
  call.check(m >= 1 && m <= INT32_MAX, "m must be 1 to 2**31 - 1, got ", m);
  return {m, static_cast<int>(bits)};
}

// The format of codes that index dimensions `m_dim` and `m_dim + 1` of a codebook or table.
inline CodeFormat code_format(const Call& call, const char* name, const Tensor& tensor,
                              int64_t m_dim) {
  const int64_t m = tensor.size(m_dim);
  const auto ksub = static_cast<uint64_t>(tensor.size(m_dim + 1));
  call.check(m >= 1 && std::has_single_bit(ksub) && ksub >= 2 && ksub <= (1 << kMaxBits), name,
             " must have M >= 1 and K = 2**bits with bits 1 to 16, got ", Described{tensor});
  return code_format(call, m, std::countr_zero(ksub));
}

inline CodeFormat codebook_format(const Call& call, const Tensor& codebook) {
  call.check_dims("codebook", codebook, 3, "[M, K, dsub]");
  call.check(codebook.size(2) >= 1, "codebook must have dsub >= 1, got ", Described{codebook});
  return code_format(call, "codebook", codebook, 0);
}

// Also checks that `vectors` are as wide as the codebook.
inline Codebook codebook_for(Call& call, const Tensor& codebook, const char* name,
                             const Tensor& vectors) {
  const Codebook book{call.float32("codebook", codebook), codebook.size(0), codebook.size(1),
                      codebook.size(2)};
  call.check_width(name, vectors, book.dim(), "the codebook's M * dsub");
  return book;
}

inline const uint8_t* codes_in(Call& call, const Tensor& codes, CodeFormat format) {
  call.check_width("codes", codes, format.bytes(), "ceil(M * bits / 8) bytes");
  return call.bytes("codes", codes);
}

inline CodeFormat scalar_format(const Call& call, int64_t dim, int64_t bits) {
  call.check(bits == 4 || bits == 8, "bits must be 4 or 8, got ", bits);
  call.check(dim >= 1 && dim <= INT32_MAX, "dim must be 1 to 2**31 - 1, got ", dim);
  return {dim, static_cast<int>(bits)};
}

inline ScalarCodes scalar_codes(Call& call, const Tensor& codes, const Tensor& scales,
                                CodeFormat format) {
  call.check_width("codes", codes, format.bytes(), "ceil(dim * bits / 8) bytes");
  call.check(shape_of(scales) == with_last(codes, {}),
             "scales must have one entry for each row of codes, ", Described{codes}, ", got ",
             Described{scales});
  return {call.bytes("codes", codes), call.float32("scales", scales), format};
}

}  // namespace torchpq::ops
