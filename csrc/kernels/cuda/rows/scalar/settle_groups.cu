// The exact top k of each query, from the groups that its bounds do not rule out.
#include "kernels/cuda/rows/scalar/integer_scan.cuh"
#include "kernels/cuda/search/scaled_scorer.cuh"
#include "kernels/cuda/search/selection.cuh"

namespace torchpq::cuda {
namespace {

struct Group {
  int first_row;  // until it is located, its place among the query's bounds
  int last_row;
  int list;
};

constexpr int most_groups(const IntegerPlan& plan) {
  return std::max(plan.first_groups, plan.later_groups);
}

// One query, by a whole block. Shared memory holds a Selection, the leading keys, and groups.
class Settling {
 public:
  __device__ explicit Settling(const IntegerBatch& batch)
      : batch_(batch),
        nprobe_(static_cast<int>(batch.problem.lists.nprobe)),
        k_(static_cast<int>(batch.problem.results.k)),
        firsts_(batch.first_bounds + blockIdx.x * (nprobe_ + 1)),
        bounds_(batch.bounds + firsts_[0]),
        count_(firsts_[nprobe_] - firsts_[0]) {}

  // Returns false if the query is left to the exact scan.
  template <class Scorer>
  __device__ bool run(const Scorer& scorer) {
    for (int probe = 16 * threadIdx.x; probe < nprobe_; probe += 16 * blockDim.x) {  // for located()
      prefetch_line(firsts_ + probe);
      if (!batch_.problem.lists.flat())
        prefetch_line(batch_.problem.lists.probes + blockIdx.x * nprobe_ + probe);
    }
    if (firsts_[0] < 0) return false;
    Selection of_groups(dynamic_shared<char>(), batch_.plan.first_groups);
    of_groups.offer<Selection::kPerThread>(
        count_, nullptr, [&](int i, int) { return bounds_[i]; }, [](int i) { return i; });
    const SortedKeys first = of_groups.finish();
    for (int i = threadIdx.x; i < first.count; i += blockDim.x)
      groups()[i].first_row = row_of(first.keys[i]);

    Key last_scored = first.at(batch_.plan.first_groups - 1);
    Grade threshold = kNoGrade;
    SortedKeys best{};
#pragma unroll 1
    for (int chosen = first.count; chosen > 0; last_scored = kNoKey) {
      best = score(scorer, chosen, best, threshold);
      threshold = min(grade_of(best.at(k_ - 1)), kNoGrade - 1);
      chosen = grade_of(last_scored) <= threshold ? choose(last_scored, threshold) : 0;
      if (chosen > batch_.plan.later_groups) return false;
    }
    batch_.problem.results.write(query(), 0, k_, best);
    return true;
  }

  __device__ int64_t query() const { return batch_.first_query + blockIdx.x; }

 private:
  __device__ Key* leaders() const {
    return reinterpret_cast<Key*>(dynamic_shared<char>() +
                                  Selection::shared_bytes(batch_.plan.first_groups, blockDim.x));
  }
  __device__ Group* groups() const { return reinterpret_cast<Group*>(leaders() + k_); }

  // Notes the groups after `last_scored` whose bounds are within the threshold, and counts them.
  __device__ int choose(Key last_scored, Grade threshold) const {
    constexpr int kTogether = 8;
    __shared__ int chosen;
    if (threadIdx.x == 0) chosen = 0;
    __syncthreads();
    for (int first = threadIdx.x; first < count_; first += kTogether * blockDim.x) {
      Grade own[kTogether];
      for (int j = 0; j < kTogether; ++j)
        own[j] = first + j * blockDim.x < count_ ? bounds_[first + j * blockDim.x] : kNoGrade;
      for (int j = 0; j < kTogether; ++j) {
        const int i = first + j * blockDim.x;
        if (own[j] > threshold || make_key(own[j], i) <= last_scored) continue;
        const int place = atomicAdd(&chosen, 1);
        if (place < batch_.plan.later_groups) groups()[place].first_row = i;
      }
    }
    __syncthreads();
    return chosen;
  }

  // In the last probe whose bounds start at or before the group's.
  __device__ Group located(int place) const {
    const int bound = firsts_[0] + place;
    int probe = 0;
    for (int stride = 1 << (31 - __clz(nprobe_)); stride > 0; stride /= 2) {
      if (probe + stride < nprobe_ && firsts_[probe + stride] <= bound) probe += stride;
    }
    const Lists& lists = batch_.problem.lists;
    const int list = lists.probed(blockIdx.x * nprobe_ + probe);
    const RowRange rows = lists.rows_of(list);
    return {static_cast<int>(rows.begin) + (bound - firsts_[probe]) * kGroupRows,
            static_cast<int>(rows.end) - 1, list};
  }

  // The best k of the `earlier` keys and the rows of the first `chosen` groups.
  template <class Scorer>
  __device__ SortedKeys score(const Scorer& scorer, int chosen, SortedKeys earlier,
                              Grade threshold) const {
    for (int i = threadIdx.x; i < chosen; i += blockDim.x) groups()[i] = located(groups()[i].first_row);
    for (int i = threadIdx.x; i < earlier.count; i += blockDim.x) leaders()[i] = earlier.keys[i];
    if (threadIdx.x == 0) atomicAdd(batch_.rescored, chosen);
    Selection selection(dynamic_shared<char>(), k_, 0, threshold);
    const int rows = chosen * kGroupRows;
    const auto row_at = [&](int i) {
      return i < rows ? groups()[i / kGroupRows].first_row + i % kGroupRows
                      : row_of(leaders()[i - rows]);
    };
    const auto grade_at = [&](int i, int lanes) {
      const Group group = groups()[min(i, rows - 1) / kGroupRows];
      const int row = group.first_row + i % kGroupRows;
      const Grade grade = scorer.grade(query(), group.list, min(row, group.last_row),
                                       min(lanes, rows - uniform(i)));
      if (i >= rows) return grade_of(leaders()[i - rows]);
      return row <= group.last_row && batch_.problem.allows(row) ? grade : kNoGrade;
    };
    selection.offer(rows + earlier.count, nullptr, grade_at, row_at);
    return selection.finish();
  }

  const IntegerBatch& batch_;
  int nprobe_;
  int k_;
  const int* firsts_;
  const Grade* bounds_;
  int count_;
};

template <int kBits>
__global__ void __launch_bounds__(kMostRescoreThreads)
    settle_groups_kernel(const __grid_constant__ IntegerBatch batch,
                         const __grid_constant__ ScaledScorer<kBits> scorer) {
  Settling settling(batch);
  if (!settling.run(scorer) && threadIdx.x == 0) batch.unsettled.append(settling.query());
}

}  // namespace

int64_t settling_shared_bytes(const IntegerPlan& plan, int k, int threads) {
  return Selection::shared_bytes(plan.first_groups, threads) + k * sizeof(Key) +
         most_groups(plan) * sizeof(Group);
}

// Small blocks waste least, but few queries need large ones to fill the device.
void settle_groups(const Job& job, const IntegerBatch& batch, const ScalarCodes& stored) {
  const int k = static_cast<int>(batch.problem.results.k);
  const int64_t queries = batch.problem.queries;
  const int64_t to_fill = kMostRescoreThreads * job.device.processors / queries;
  const int threads = power_of_two(std::max<int64_t>(2 * k, to_fill), 64, kMostRescoreThreads);
  with_bits(stored.format.bits, [&](auto bits) {
    launch(job.context, settle_groups_kernel<bits>,
           {queries, threads, settling_shared_bytes(batch.plan, k, threads)}, batch,
           {batch.queries, stored});
  });
}

}  // namespace torchpq::cuda
