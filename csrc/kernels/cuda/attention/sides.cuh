// Keys or values of any shape, with codewords that come through the caches.
#pragma once

#include "kernels/cuda/attention/spans.cuh"
#include "kernels/cuda/codes.cuh"

namespace torchpq::cuda {

constexpr int kChunk = 8;  // channels in 16 bytes of half precision

template <class T>
__global__ void convert_kernel(Floats from, int64_t count, T* to) {
  for (int64_t i = grid_thread(); i < count; i += grid_threads()) to[i] = T(load_float(from, i));
}

// In place if they are of that type and can be read in Fours.
template <class T>
const T* as_elements(CudaContext& context, Floats x, int64_t count) {
  bool is_same = false;
  with_elements(x, [&]<class Own>(const Own*) { is_same = std::is_same_v<Own, T>; });
  if (is_same && aligned(x.data, sizeof(Four<T>))) return static_cast<const T*>(x.data);
  T* copy = context.scratch<T>(count);
  launch(context, convert_kernel<T>, thread_each(count), x, count, copy);
  return copy;
}

// The channels to a gather: 1, 2 or 4.
inline int piece_for(const PqAttention& args) {
  const int64_t dsubs = args.keys.dsub | args.values.dsub | 4;
  return static_cast<int>(dsubs & -dsubs);
}

// Whether Side::decode can index a head's codebook.
inline bool fits_sides(const PqAttention& args) {
  return std::max(args.keys.codebook_size(), args.values.codebook_size()) <= INT32_MAX;
}

template <class T>
__device__ uint4 as_words(Piece<T, kChunk> halves) {
  return reinterpret_cast<const uint4&>(halves);
}

template <class T>
struct Side {
  Codes codes;
  const T* codebooks;
  int dim;
  int dsub;
  Divider by_dsub;

  Side(CudaContext& context, const PqAttention& args, const CodedTokens& side)
      : codes(side.codes, args.batch * args.heads * args.tokens, side.format),
        codebooks(as_elements<T>(context, side.codebooks, args.heads * side.codebook_size())),
        dim(narrow_size(side.dim(), "M * dsub")),
        dsub(static_cast<int>(side.dsub)),
        by_dsub(side.dsub) {}

  __device__ const T* codebook_of(int64_t head) const {
    return codebooks + (head * dim << codes.bits);
  }

  __device__ const T* codeword(int64_t head, int64_t token, int sub) const {
    return codebook_of(head) + ((int64_t{sub} << codes.bits) + codes.at(token, sub)) * dsub;
  }

  // Channels [first, first + kChunk) of a token, with zeros past the last.
  template <int kPiece>
  __device__ Piece<T, kChunk> decode(const T* codebook, int64_t token, int first) const {
    constexpr int kPieces = kChunk / kPiece;
    using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, float>;
    const auto channel = [&](int i) { return min(first + i * kPiece, dim - kPiece); };
    const auto sub = [&](int i) { return by_dsub.divide(channel(i)); };
    uint32_t found[kPieces];
    codes.gather(found, [&](int) { return token; }, sub);
    union {
      Piece<Bits, kChunk> whole;
      Piece<Bits, kPiece> pieces[kPieces];
    } chunk;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const uint32_t codeword = (sub(i) << codes.bits) + found[i];
      chunk.pieces[i] = load_piece<kPiece>(reinterpret_cast<const Bits*>(codebook) +
                                           ((codeword - sub(i)) * dsub + channel(i)));
      if (first + i * kPiece >= dim) chunk.pieces[i] = {};
    }
    return reinterpret_cast<const Piece<T, kChunk>&>(chunk.whole);
  }
};

}  // namespace torchpq::cuda
