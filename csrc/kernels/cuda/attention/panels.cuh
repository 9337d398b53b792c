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

constexpr int kDecodingThreads = 256, kDecodedTokens = 4 * kDecodingThreads;  // of a block

// A panel is the keys of a tile of tokens and then their values, each (parts, chunks, tile) of 16
// bytes. Tokens past the range's end repeat its last, and channels past the last are zero.
struct Round {
  uint4* panels;  // (streams, tiles)
  int chunks;
  int tile;  // a power of two
  int tiles;
  int64_t first_stream;
  int64_t done;  // tokens of each range

  constexpr int stretches() const { return ceil_div(tiles * tile, kDecodedTokens); }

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

// A block takes two chunks of many tokens, so that their codewords stay in its L1 cache.
template <class T>
__global__ void __launch_bounds__(kDecodingThreads)
    decode_panels_kernel(const __grid_constant__ PqAttention args, Side<T> keys, Side<T> values,
                         const __grid_constant__ Round round, int piece) {
  const int side_number = 2 * (blockIdx.x % round.chunks) / round.chunks,
            chunk = 2 * (blockIdx.x % round.chunks) % round.chunks;
  const int stream = blockIdx.x / round.chunks / round.stretches(),
            first = blockIdx.x / round.chunks % round.stretches() * kDecodedTokens;
  const Span span = round.span(args, stream);
  if (first >= span.count) return;
  const int count = static_cast<int>(span.count), part = round.chunks * round.tile;
  Side<T> side = side_number == 0 ? keys : values;
  side.codes.open();
  const T* codebook = side.codebook_of((round.first_stream + stream) % args.heads);
  with_size<1, 2, 4>(piece, [&](auto width) {
    const int end = min(first + kDecodedTokens, round_up(count, round.tile));
#pragma unroll 1
    for (int own = first + threadIdx.x; own < end; own += kDecodingThreads) {
      const int64_t token = span.first + min(own, count - 1),
                    panel = int64_t{stream} * round.tiles + shift_down(own, round.tile);
      uint4* to = round.panels + (2 * panel + side_number) * kPartsOf<T> * part +
                  (chunk * round.tile + (own & (round.tile - 1)));
      const auto front = side.template decode<width>(codebook, token, chunk * kChunk),
                 back = side.template decode<width>(codebook, token, (chunk + 1) * kChunk);
      store_chunk(front, to, part), store_chunk(back, to + round.tile, part);
    }
  });
}

}  // namespace torchpq::cuda
