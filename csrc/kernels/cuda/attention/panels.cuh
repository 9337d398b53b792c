// Where a head has many rows, its tokens are decoded once for all of them, into panels that a block
// copies to shared memory as they are. A round takes some streams, which are heads of sequences,
// and some of their tokens. That bounds the scratch.
//
// Tensor cores have no float32, so such a value is three bfloat16 parts that add up to it.
#pragma once

#include "kernels/cuda/attention/sides.cuh"
#include "kernels/cuda/attention/teams.cuh"

namespace torchpq::cuda {

template <class T>
constexpr int kPartsOf = sizeof(T) == sizeof(float) ? 3 : 1;

// A panel is the keys of a tile of tokens and then their values, each (parts, chunks, tile) of 16
// bytes. Tokens past the range's end repeat its last, and channels past the last are zero.
struct Round {
  uint4* panels;  // (streams, tiles)
  int chunks;
  int tile;
  int tiles;
  int64_t first_stream;
  int64_t done;  // tokens of each range

  // Its tokens of the round's `stream`-th stream. Their count may be negative.
  __device__ Span span(const PqAttention& args, int stream) const {
    const int64_t among_all = first_stream + stream;
    const Span whole = Span::of(args, among_all / args.heads, among_all % args.heads);
    return {whole.first + done, min(whole.count - done, int64_t{tiles} * tile)};
  }
};

// Two values as a word of each part.
template <class T>
__device__ void split_pair(float low, float high, uint32_t (&words)[kPartsOf<T>]) {
  for (uint32_t& word : words) {
    word = packed<kOperandsOf<T>>(low, high);
    if (kPartsOf<T> > 1)
      low -= __uint_as_float(word << 16), high -= __uint_as_float(word & ~0xffff);
  }
}

// The parts lie `stride` apart.
template <class T>
__device__ void store_chunk(Piece<T, kChunk> chunk, uint4* to, int stride) {
  if constexpr (kPartsOf<T> == 1) {
    *to = as_words(chunk);
  } else {
    uint32_t words[4][kPartsOf<T>];
    for (int i = 0; i < 4; ++i) split_pair<T>(chunk[2 * i], chunk[2 * i + 1], words[i]);
    for (int part = 0; part < kPartsOf<T>; ++part)
      to[part * stride] = {words[0][part], words[1][part], words[2][part], words[3][part]};
  }
}

constexpr int kDecodedTokens = 32, kDecodingWarps = 8;  // in a block

// A lane for each token, so that a warp gathers from one sub-quantizer's codewords.
template <class T>
__global__ void __launch_bounds__(kDecodingWarps* kWarp)
    decode_panels_kernel(const __grid_constant__ PqAttention args, Side<T> keys, Side<T> values,
                         const __grid_constant__ Round round, int piece) {
  const int blocks = round.tiles * round.tile / kDecodedTokens, stream = blockIdx.x / (2 * blocks);
  const int side_number = blockIdx.x / blocks % 2;
  const int own = blockIdx.x % blocks * kDecodedTokens + lane_id(), tile = own / round.tile;
  const Span span = round.span(args, stream);
  if (tile * round.tile >= span.count) return;
  Side<T> side = side_number == 0 ? keys : values;
  side.codes.open();
  const T* codebook = side.codebook_of((round.first_stream + stream) % args.heads);
  const int64_t token = span.first + min(int64_t{own}, span.count - 1);
  const int part = round.chunks * round.tile;
  uint4* to = round.panels + own % round.tile +
              ((int64_t{stream} * round.tiles + tile) * 2 + side_number) * kPartsOf<T> * part;
  with_size<1, 2, 4>(piece, [&](auto width) {
    for (int first = 2 * warp_id(); first < round.chunks; first += 2 * kDecodingWarps) {
      Piece<T, kChunk> chunks[2];
#pragma unroll
      for (int i = 0; i < 2; ++i)
        chunks[i] = side.template decode<width>(codebook, token, (first + i) * kChunk);
      for (int i = 0; i < 2; ++i) store_chunk(chunks[i], to + (first + i) * round.tile, part);
    }
  });
}

}  // namespace torchpq::cuda
