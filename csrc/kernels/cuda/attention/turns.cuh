// A block of two warpgroups attends to panels. They take turns on the tensor cores: while one
// multiplies, the other weighs its logits. Turn i multiplies the queries with the keys of tile i,
// and the weights of tile i - 1 with its values.
#pragma once

#include "kernels/cuda/attention/panels.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace torchpq::cuda {

constexpr int kGroupRows = 64;
constexpr int kThreads = 2 * kWarpgroup;
constexpr int kSharedChunks = (224 << 10) / sizeof(uint4);

// Keys and values are both padded to kWidth. Sizes are in chunks of 16 bytes.
template <class Element, int kWidth>
struct Shape {
  using T = Element;
  static constexpr Operands kOperands = kOperandsOf<T>;
  static constexpr int kParts = kPartsOf<T>, kChunks = kWidth / kChunk;
  // Where shared memory holds the rows of only one warpgroup, each takes half of the values.
  static constexpr bool kSharesRows = kParts > 1 && kWidth > 128;
  static constexpr int kRows = kSharesRows ? kGroupRows : 2 * kGroupRows;
  static constexpr int kGroupChunks = kSharesRows ? kChunks / 2 : kChunks;
  static constexpr int kTile = (kParts > 1 ? 32 : 128) / (kWidth > 128 ? 2 : 1);
  static constexpr int kQueries = kParts * kChunks * kRows, kSide = kParts * kChunks * kTile;
  static constexpr int kStages = std::min((kSharedChunks - kQueries) / (2 * kSide), 4);
  static_assert(kStages >= 2);

  // A thread's softmax for rows g and g + 8 of its warp, which it carries from round to round.
  struct State {
    Mass masses[2];
    float sums[kGroupChunks * kChunk / 2];
  };
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The stages in shared memory, which the copy engine fills with what each turn needs.
template <class S>
class Ring {
 public:
  // A barrier must follow.
  __device__ Ring(const uint4* panels, int tiles) : panels_(panels), tiles_(tiles) {
    if (threadIdx.x != 0) return;
    for (int stage = 0; stage < S::kStages; ++stage)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(signal(stage)) : "memory");
    publish_tile();
    for (int turn = 0; turn < S::kStages; ++turn) send_for(turn);
  }

  // By one thread. The values of a tile lie right before the keys of the next.
  __device__ void send_for(int turn) const {
    if (turn > tiles_ || tiles_ == 0) return;
    const int skipped = turn == 0 ? S::kSide : 0;
    const int bytes = (turn == 0 || turn == tiles_ ? 1 : 2) * S::kSide * sizeof(uint4);
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(16 * (values(turn) + skipped)),
        "l"(panels_ + (2 * turn - 1) * S::kSide + skipped), "r"(bytes), "r"(signal(turn))
        : "memory");
  }

  __device__ static void await(int turn) {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; "
        "@!p bra again;}" ::"r"(signal(turn)),
        "r"(turn / S::kStages % 2)
        : "memory");
  }

  // Addresses in units of 16 bytes.
  __device__ static uint32_t queries() { return shared_address(dynamic_shared<uint4>()) / 16; }
  __device__ static uint32_t values(int turn) {
    return queries() + S::kQueries + turn % S::kStages * 2 * S::kSide;
  }
  __device__ static uint32_t keys(int turn) { return values(turn) + S::kSide; }

 private:
  __device__ static uint32_t signal(int turn) {
    __shared__ uint64_t signals[S::kStages];
    return shared_address(signals + turn % S::kStages);
  }

  const uint4* panels_;
  int tiles_;
};

// Calls body for the products of parts that float32 can see, the smallest first.
template <int kParts, class Body>
__device__ void for_part_pairs(const Body& body) {
#pragma unroll
  for (int order = kParts - 1; order >= 0; --order) {
#pragma unroll
    for (int left = 0; left <= order; ++left) body(left, order - left);
  }
}

template <class S>
class Warpgroup {
 public:
  __device__ Warpgroup(typename S::State& state, float scale)
      : state_(state), scale_(scale), number_(uniform(threadIdx.x / kWarpgroup)) {}

  __device__ void attend(const Ring<S>& ring, int tokens) {
    const int tiles = ceil_div(tokens, S::kTile);
    if (number_ == 1) pass_turn();
    take_turn(0);
    multiply_keys(0);
    pass_turn();
    await_products<0>(logits_);
    weigh(tokens);
    carry_weights();
#pragma unroll 1
    for (int turn = 1; turn < tiles; ++turn) {
      take_turn(turn);
      multiply_keys(turn);
      multiply_values(turn);
      pass_turn();
      // The first warpgroup has begun this turn, so both are done with the one before.
      if (threadIdx.x == kWarpgroup) ring.send_for(turn - 1 + S::kStages);
      await_products<1>(logits_);
      weigh(tokens - turn * S::kTile);
      await_values();
      carry_weights();
    }
    take_turn(tiles);
    multiply_values(tiles);
    if (number_ == 0) pass_turn();
    await_values();
  }

 private:
  static constexpr int kSteps = S::kTile / 16, kSums = S::kGroupChunks * kChunk / 2;

  __device__ void take_turn(int turn) const {
    Ring<S>::await(turn);
    asm volatile("bar.sync %0, %1;" ::"r"(1 + number_), "n"(kThreads) : "memory");
  }
  __device__ void pass_turn() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - number_), "n"(kThreads) : "memory");
  }

  __device__ void multiply_keys(int turn) {
    const uint32_t queries = Ring<S>::queries() + number_ * kGroupRows % S::kRows,
                   keys = Ring<S>::keys(turn);
    begin_products();
    for_part_pairs<S::kParts>([&](int left, int right) {
#pragma unroll
      for (int chunk = 0; chunk < S::kChunks; chunk += 2) {
        wgmma_of_tiles<S::kOperands>(
            logits_, describe(queries + (left * S::kChunks + chunk) * S::kRows, S::kRows, 8),
            describe(keys + (right * S::kChunks + chunk) * S::kTile, S::kTile, 8),
            chunk > 0 || right < S::kParts - 1);
      }
    });
    commit_products();
  }

  // Tensor cores cut their sums off, and over a long range float32 would show that.
  __device__ auto& growing_sums() {
    if constexpr (S::kParts == 1)
      return state_.sums;
    else
      return tile_sums_;
  }

  __device__ void multiply_values(int turn) {
    const uint32_t own = Ring<S>::values(turn) + number_ * S::kGroupChunks % S::kChunks * S::kTile;
    begin_products();
    for_part_pairs<S::kParts>([&](int left, int right) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint32_t values = own + right * S::kChunks * S::kTile + 16 * step;
        wgmma_transposed<S::kOperands>(growing_sums(), weights_[left][step],
                                       describe(values, 8, S::kTile),
                                       S::kParts == 1 || step > 0 || right < S::kParts - 1);
      }
    });
    commit_products();
  }

  __device__ void await_values() {
    await_products<0>(growing_sums());
    if constexpr (S::kParts > 1) {
      for (int i = 0; i < kSums; ++i) state_.sums[i] += tile_sums_[i];
    }
  }

  // Turns the logits into weights, while the sums are still being added to.
  __device__ void weigh(int tokens) {
    for (float& logit : logits_) logit *= scale_;
    if (tokens < S::kTile) {
#pragma unroll
      for (int i = 0; i < S::kTile / 2; ++i) {
        if (i / 4 * 8 + 2 * (lane_id() % 4) + i % 2 >= tokens) logits_[i] = -INFINITY;
      }
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      Mass& mass = state_.masses[h];
      float top = mass.top, totals[2] = {};
#pragma unroll
      for (int i = 2 * h; i < S::kTile / 2; i += 4)
        top = fmaxf(top, fmaxf(logits_[i], logits_[i + 1]));
      top = max_over_lanes<4>(top);
#pragma unroll
      for (int i = 2 * h; i < S::kTile / 2; i += 4) {
        for (int e = 0; e < 2; ++e)
          totals[e] += logits_[i + e] = flushed_exp2(logits_[i + e] - top);
      }
      shrinks_[h] = flushed_exp2(mass.top - top);
      mass = {top, fmaf(mass.total, shrinks_[h], totals[0] + totals[1])};
    }
  }

  // Readies the weights and the sums for the next turn.
  __device__ void carry_weights() {
    if (__any_sync(kAllLanes, shrinks_[0] != 1 || shrinks_[1] != 1)) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) state_.sums[i] *= shrinks_[i / 2 % 2];
    }
    for (float& sum : state_.sums) pin(sum);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t words[4][S::kParts];
      for (int i = 0; i < 4; ++i) {
        split_pair<typename S::T>(logits_[8 * step + 2 * i], logits_[8 * step + 2 * i + 1],
                                  words[i]);
      }
      for (int part = 0; part < S::kParts; ++part)
        pin(weights_[part][step] = {words[0][part], words[1][part], words[2][part],
                                    words[3][part]});
    }
  }

  typename S::State& state_;
  float scale_;
  int number_;
  float logits_[S::kTile / 2];
  float shrinks_[2];
  uint4 weights_[S::kParts][kSteps];
  float tile_sums_[kSums];
};

#endif

}  // namespace torchpq::cuda
