// Reading packed codes of any width at any alignment.
#pragma once

#include "kernels/cuda/device.cuh"

namespace torchpq::cuda {

// A byte array seen as aligned 32-bit words. Its first and last word may reach outside it, so
// open() puts those together from bytes.
class Words {
 public:
  Words(const uint8_t* data, int64_t bytes)
      : begin_(static_cast<int>(reinterpret_cast<uintptr_t>(data) % 4)),
        end_(begin_ + bytes),
        inner_(std::max<int64_t>((end_ - 1) / 4 - 1, 0)),
        base_(data - begin_) {}

  __device__ void open() {
    first_ = from_bytes(0);
    last_ = from_bytes(inner_ + 1);
  }

  // 32 bits from any position. Those past the end of the array are arbitrary.
  __device__ uint32_t window(int64_t bit) const {
    bit += 8 * begin_;
    return __funnelshift_r(word(bit >> 5), word((bit >> 5) + 1), static_cast<uint32_t>(bit));
  }

 private:
  __device__ uint32_t word(int64_t index) const {
    const bool inner = static_cast<uint64_t>(index - 1) < static_cast<uint64_t>(inner_);
    return inner        ? __ldg(reinterpret_cast<const uint32_t*>(base_) + index)
           : index == 0 ? first_
                        : last_;
  }

  __device__ uint32_t from_bytes(int64_t index) const {
    uint32_t word = 0;
    for (int i = 0; i < 4; ++i) {
      if (4 * index + i >= begin_ && 4 * index + i < end_)
        word |= uint32_t{base_[4 * index + i]} << 8 * i;
    }
    return word;
  }

  int begin_;  // bytes from base_
  int64_t end_;
  int64_t inner_;  // how many words lie between the first and the last
  const uint8_t* base_;
  uint32_t first_ = 0, last_ = 0;
};

// Rows of product-quantization codes. A kernel calls open() on its copy first.
struct Codes {
  const uint8_t* data;
  Words words;
  int m;
  int bits;
  int bytes;
  bool in_vectors;  // rows are whole, aligned uint4s

  Codes(const uint8_t* codes, int64_t rows, CodeFormat format)
      : data(codes),
        words(codes, rows * format.bytes()),
        m(narrow_size(format.m, "M")),
        bits(format.bits),
        bytes(static_cast<int>(format.bytes())),
        in_vectors(bytes % 16 == 0 && aligned(codes, 16)) {}

  // Whole bytes in whole vectors are never read as words.
  __device__ void open() {
    if (bits != 8 || !in_vectors) words.open();
  }

  __device__ int64_t start_of(uint32_t row) const {
    return uint64_t{row} * static_cast<uint32_t>(bytes);
  }

  __device__ uint32_t at(int64_t row, int sub) const {
    if (bits == 8) return data[row * bytes + sub];
    return from_words(row, sub);
  }

  // found[i] = at(row(i), sub(i)), with all loads in flight at once.
  template <int kCount, class Row, class Sub>
  __device__ void gather(uint32_t (&found)[kCount], const Row& row, const Sub& sub) const {
    if (bits == 8) {
      for (int i = 0; i < kCount; ++i)
        found[i] =
            __ldg(data + sub(i) + static_cast<uint64_t>(row(i)) * static_cast<uint32_t>(bytes));
    } else {
      for (int i = 0; i < kCount; ++i) found[i] = from_words(row(i), sub(i));
    }
  }

  // The sum of entry(sub << bits | code) over a row's codes, in order.
  template <class Index = int, class Entry>
  __device__ float sum_of_entries(int64_t row, const Entry& entry) const {
    if (in_vectors && bits == 8) return sum_from_vectors<8, Index>(row, entry);
    if (in_vectors && bits == 4 && m == 2 * bytes) return sum_from_vectors<4, Index>(row, entry);
    const int per_window = 32 / bits;
    const uint32_t low_bits = (1u << bits) - 1;
    float sum = 0;
    for (int first = 0; first < m; first += per_window) {
      uint32_t window = words.window(row * bytes * 8 + int64_t{first} * bits);
      const int last = min(m, first + per_window);
#pragma unroll 4
      for (int sub = first; sub < last; ++sub, window >>= bits) {
        sum += entry((Index{sub} << bits) + static_cast<int>(window & low_bits));
      }
    }
    return sum;
  }

 private:
  __device__ uint32_t from_words(int64_t row, int sub) const {
    return words.window(row * bytes * 8 + int64_t{sub} * bits) & ((1u << bits) - 1);
  }

  template <int kBits, class Index, class Entry>
  __device__ float sum_from_vectors(int64_t row, const Entry& entry) const {
    constexpr int kPerWord = 32 / kBits, kEntries = 1 << kBits;
    const auto* vectors = reinterpret_cast<const uint4*>(data + row * bytes);
    float sum = 0;
#pragma unroll 2
    for (int i = 0; i < bytes / 16; ++i) {
      const uint4 vector = __ldg(vectors + i);
      const uint32_t parts[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int j = 0; j < 4 * kPerWord; ++j) {
        const int code = parts[j / kPerWord] >> j % kPerWord * kBits & (kEntries - 1);
        sum += entry((Index{i} * 4 * kPerWord + j) * kEntries + code);
      }
    }
    return sum;
  }
};

}  // namespace torchpq::cuda
