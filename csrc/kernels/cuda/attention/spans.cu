#include "kernels/cuda/attention/spans.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kMostMergingWarps = 16;

struct Partial {
  Mass mass;
  float sum;

  __device__ void add(Partial other) {
    const float top = fmaxf(mass.top, other.mass.top);
    const float own = exp2f(mass.top - top), theirs = exp2f(other.mass.top - top);
    mass = {top, fmaf(mass.total, own, other.mass.total * theirs)};
    sum = fmaf(sum, own, other.sum * theirs);
  }
};

__global__ void __launch_bounds__(kWarp* kMostMergingWarps)
    merge_splits_kernel(const __grid_constant__ Splits splits, int slabs) {
  splits.merge_row(blockIdx.x / slabs, blockIdx.x % slabs * kWarp);
}

}  // namespace

__device__ void Splits::merge_row(int64_t row, int first) const {
  Partial* of_thread = dynamic_shared<Partial>();
  const int warps = blockDim.x / kWarp, channel = min(first + lane_id(), dim_ - 1);
  Partial merged{Mass::none(), 0};
#pragma unroll 8
  for (int split = warp_id(); split < count_; split += warps) {
    merged.add({masses_[row * count_ + split], sums_[(row * count_ + split) * dim_ + channel]});
  }
  of_thread[threadIdx.x] = merged;
  __syncthreads();
  if (warp_id() > 0 || first + lane_id() >= dim_) return;
  for (int warp = 1; warp < warps; ++warp) merged.add(of_thread[warp * kWarp + lane_id()]);
  finish(row, channel, merged.mass, merged.sum);
}

Splits::Splits(CudaContext& context, const PqAttention& args, int64_t count)
    : count_(static_cast<int>(count)),
      dim_(narrow_size(args.values.dim(), "the values' width")),
      rows_(args.batch * args.heads * args.rows),
      output_{args.output, args.queries.dtype},
      lse_(args.lse) {
  tally("splits", count);
  if (count == 1) return;
  sums_ = context.scratch<float>(rows_ * count * dim_);
  masses_ = context.scratch<Mass>(rows_ * count);
}

// There are splits only where there are few rows, so the grid holds them all.
void Splits::merge(CudaContext& context) const {
  if (count_ == 1) return;
  const int slabs = ceil_div(dim_, kWarp);
  const int threads = kWarp * std::min(ceil_div(count_, 4), kMostMergingWarps);
  launch(context, merge_splits_kernel, {rows_ * slabs, threads, threads * int64_t{sizeof(Partial)}},
         *this, slabs);
}

}  // namespace torchpq::cuda
