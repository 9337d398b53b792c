// Vectors that lie in a few groups far apart have no one centre that keeps their bits when they are
// rounded. Each group is then a zone, centred on one of its vectors, its leader. Most data is one
// zone, and has no leader.
#pragma once

#include "kernels/cuda/scoring.cuh"

namespace torchpq::cuda {

struct Zones {
  static constexpr int kMost = 4;

  struct Leaders {
    int count;
    const float* vectors[kMost];
    float apart[kMost][kMost];  // at least their distances

    // By a whole warp.
    __device__ int nearest(const float* x, int dim) const {
      int best = 0;
      float least = INFINITY;
      for (int zone = 0; zone < count && count > 1; ++zone) {
        const float distance =
            score_row<1>({x, nullptr, Metric::kL2}, vectors[zone], 0, dim, kWarp);
        if (distance < least) best = zone, least = distance;
      }
      return best;
    }
  };

  Leaders* leaders = nullptr;    // null if none were looked for
  uint8_t* of_vector = nullptr;  // each one's zone

  __device__ bool are_several() const { return leaders != nullptr && leaders->count > 1; }

  __device__ const float* leader(int zone) const {
    return are_several() && zone < leaders->count ? leaders->vectors[zone] : nullptr;
  }
};

// Judges by a sample, so a small group may be missed.
Zones find_zones(CudaContext& context, const float* vectors, int64_t count, int dim);

}  // namespace torchpq::cuda
