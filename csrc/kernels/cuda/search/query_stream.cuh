// Narrowed queries, read from memory straight into the registers of tile_product.cuh.
#pragma once

#include "kernels/cuda/search/tile_product.cuh"
#include "kernels/cuda/search/workspace.cuh"

namespace torchpq::cuda {

// The two queries of each lane in its warpgroup's tiles, read kStageSteps steps at a time and one
// such stage ahead. Places past the item's end repeat its last.
class QueryStream {
 public:
  __device__ QueryStream(const Workspace& workspace, const Item& item)
      : workspace_(workspace),
        last_(item.end_pair - 1),
        place_(item.first_pair + warp_id() * 16 + lane_id() / 4) {
    load_entries(0);
    load_entries(1);
    for (int h = 0; h < 2; ++h) prefetch_line(workspace_.entries + place(h, 2));
    load_stage(0, 0);
  }

  __device__ bool done() const {
    return place_ - static_cast<int>(threadIdx.x % kWarpgroup / kWarp * 16 + lane_id() / 4) > last_;
  }
  __device__ bool real(int h) const { return place_ + 8 * h <= last_; }
  __device__ int place(int h, int ahead = 0) const {
    return min(place_ + ahead * stride() + 8 * h, last_);
  }
  __device__ Entry entry(int h) const { return entries_[0][h]; }

  // The operands of steps [step, step + kStageSteps) of this tile, two a step.
  __device__ void take(int step, Stage& operands) {
    for (int i = 0; i < kStageSteps; ++i) set_step(operands + 2 * i, stage_[0][i], stage_[1][i]);
    const bool wraps = step + kStageSteps >= workspace_.plan.steps;
    load_stage(wraps, wraps ? 0 : step + kStageSteps);
  }

  // After the products, as registers are short until then.
  __device__ void look_ahead() {
    load_entries(2);
    for (int h = 0; h < 2; ++h) prefetch_line(workspace_.entries + place(h, 3));
  }

  __device__ void end_tile() {
    place_ += stride();
    for (int h = 0; h < 2; ++h) entries_[0][h] = entries_[1][h], entries_[1][h] = entries_[2][h];
  }

 private:
  __device__ static int stride() { return blockDim.x / kWarpgroup * kOperandVectors; }

  __device__ void load_entries(int ahead) {
    for (int h = 0; h < 2; ++h) entries_[ahead][h] = workspace_.entries[place(h, ahead)];
  }

  __device__ void load_stage(bool ahead, int step) {
    const int steps = workspace_.plan.steps;
    for (int h = 0; h < 2; ++h) {
      const int query = ahead ? entries_[1][h].query : entries_[0][h].query;
      const int vector = workspace_.plan.vector_per_pair ? place(h, ahead) : query;
      const uint4* source = workspace_.chunks_of(vector) + (4 * step + lane_id() % 4);
      for (int i = 0; i < kStageSteps; ++i) {
        if (step + i < steps) stage_[h][i] = load_past_l1(source + 4 * i);
      }
    }
  }

  const Workspace& workspace_;
  int last_;
  int place_;
  Entry entries_[3][2];
  uint4 stage_[2][kStageSteps] = {};
};

}  // namespace torchpq::cuda
