// What the bounded scan's passes over the tensor cores share. The sample pass records good
// estimates; the full pass emits the rows that may reach a query's threshold.
//
// Rows describes one kind of row:
//   void open()                  once a thread
//   void enter(list, memory, is_new)  by a whole block, for each item. Unless `memory` is null,
//                                the table of decoding is to lie there after the next barrier.
//                                It does already, unless the item's zone is new to the block.
//   void prefetch(int row)
//   void with_decoder(body)      calls body(decoder), which has two stages so that loads overlap:
//     auto fetch(int row, int chunk)
//     uint4 decode(fetched, int chunk)
//
// A Bound turns products into "merit", where higher is better. A row and a query each have one more
// chunk, their term, and the product of those starts the sum.
//   Sum, kOperands, kTermOperands           the types of the products
//   Bound for_pass(workspace, sample)       on the host
//   float squares(uint4 chunk)              a chunk's part of a row's squared length
//   uint4 row_term(squares, row, real)
//   uint4 query_term(entry)
//   void weigh(sums, row terms of the tile) turns the sample pass's sums into merits
//   uint32_t start(float4 terms, threshold) from which the merit of every row within the threshold
//                                           is at least 0, or NaN
//   Grade sample_grade(merit)               lower for a higher merit. In the sample pass, pairs
//                                           start so that a query's merits compare across lists.
//   Grade threshold(terms, sample_grade)    not below the exact grade of such a row of the pair
//   kHopelessStart                          from which no merit reaches 0
//   kNoMerit                                at least the merit of rows that are not real
#pragma once

#include "kernels/cuda/search/tile_product.cuh"
#include "kernels/cuda/search/workspace.cuh"

namespace torchpq::cuda {

struct ProductPass {
  Problem problem;
  Workspace workspace;
  bool sample;
};

// The operand for the terms of a lane's two vectors. Its second chunk is zero.
__device__ inline uint4 term_operand(uint4 upper, uint4 lower) {
  const auto own_word = [t = lane_id() % 4](uint4 term) {
    return t == 0 ? term.x : t == 1 ? term.y : t == 2 ? term.z : term.w;
  };
  uint4 operand{own_word(upper), own_word(lower), 0, 0};
  pin(operand);
  return operand;
}

// Adds the products of a stage's first `steps` steps, after those of open(). The compiler overlaps
// wgmmas only if no branch lies between them.
template <class Bound, class Sums, class Open>
__device__ void multiply_stage(Sums& sums, const Stage& operands, int steps, TileChunks chunks,
                               const Open& open) {
  with_size<1, 2, 3, kStageSteps>(steps, [&](auto count) {
    begin_products();
    open();
#pragma unroll
    for (int i = 0; i < 2 * count; ++i)
      multiply<Bound::kOperands>(sums, operands[i], chunks.skip(2 * i));
    finish_products(sums);
  });
}

// A tile holds the terms of its vectors first, and then their steps.
template <class Bound, class Sums>
__device__ void multiply_first_stage(Sums& sums, uint4 terms, const Stage& operands, int steps,
                                     TileChunks tile) {
  multiply_stage<Bound>(sums, operands, steps, tile.skip(1), [&] {
    multiply<Bound::kTermOperands>(sums, terms, {tile.start, 0});
    // PTX orders products that share sums only if their shapes are equal: k32 and k256 are not.
    if constexpr (Bound::kOperands == Operands::kBits) begin_products();
  });
}

template <class Bound, class Sums>
__device__ void multiply_later_stage(Sums& sums, const Stage& operands, int step, int steps,
                                     TileChunks tile) {
  multiply_stage<Bound>(sums, operands, steps - step, tile.skip(1 + 4 * step), [] {});
}

// A bit for each vector of a tile of which a lane has sums.
using TileMask = uint64_t;

__device__ inline int index_of_bit(int bit, int t) { return bit / 2 * 8 + 2 * t + bit % 2; }

// Where the merit with the lane's vector h is at least 0, or NaN.
template <class Sum, int kSums>
__device__ TileMask hits_of(const Sum (&sums)[kSums], int h) {
  uint32_t misses[2] = {~0u, ~0u};
#pragma unroll
  for (int bit = kSums / 2 - 1; bit >= 0; --bit)
    misses[bit / 32] = push_sign(misses[bit / 32], sums[bit / 2 * 4 + 2 * h + bit % 2]);
  return ~(TileMask{misses[1]} << 32 | misses[0]);
}

}  // namespace torchpq::cuda
