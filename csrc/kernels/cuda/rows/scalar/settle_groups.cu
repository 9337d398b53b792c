// The exact top k of each query, from the groups that its bounds do not rule out.
#include "kernels/cuda/rows/scalar/integer_scan.cuh"
#include "kernels/cuda/search/scaled_scorer.cuh"
#include "kernels/cuda/search/selection.cuh"

namespace torchpq::cuda {
namespace {

struct Group {
  int first;  // a position; until it is located, its place among the query's bounds
  int last;
  int list;
};

constexpr int most_groups(const IntegerPlan& plan) {
  return std::max(plan.step_groups, plan.later_groups);
}

// One query, by a whole block. Shared memory holds a Selection, the leading keys, groups, and
// under conditions a list of their rows that pass.
class Settling {
 public:
  __device__ explicit Settling(const IntegerBatch& batch)
      : batch_(batch),
        nprobe_(batch.problem.lists.probes_of(blockIdx.x)),
        k_(static_cast<int>(batch.problem.results.k)),
        firsts_(batch.first_bounds + blockIdx.x * (batch.problem.lists.nprobe + 1)),
        bounds_(batch.bounds + firsts_[0]),
        count_(firsts_[nprobe_] - firsts_[0]) {}

  // Returns false if the query is left to the exact scan.
  template <class Scorer>
  __device__ bool run(const Scorer& scorer) {
    for (int probe = 16 * threadIdx.x; probe < nprobe_;
         probe += 16 * blockDim.x) {  // for located()
      prefetch_line(firsts_ + probe);
      if (!batch_.problem.lists.flat())
        prefetch_line(batch_.problem.lists.probes + blockIdx.x * batch_.problem.lists.nprobe +
                      probe);
    }
    if (batch_.problem.has_gathered(blockIdx.x)) return true;
    if (firsts_[0] < 0) return false;
    const IntegerPlan& plan = batch_.plan;
    Key unscored = 0;  // groups with lower keys are scored
    Grade threshold = kNoGrade;
    int found = 0;
#pragma unroll 1
    for (int step = 0; unscored != kNoKey && grade_of(unscored) <= threshold; ++step) {
      const bool may_step = step <= plan.steps_on;
      int chosen =
          step == 0 || (may_step && found < k_) ? INT32_MAX : choose_all(unscored, threshold);
      if (chosen == 0) break;
      if (!may_step && chosen > plan.later_groups) return false;
      if (may_step && chosen > plan.step_groups) {
        chosen = choose_best(step == 0 ? first_groups() : plan.step_groups, unscored, threshold);
      } else {
        unscored = kNoKey;
      }
      found = score(scorer, chosen, found, threshold);
      threshold = min(found == k_ ? grade_of(leaders()[k_ - 1]) : kNoGrade, kNoGrade - 1);
    }
    batch_.problem.results.write(query(), 0, k_, {leaders(), found});
    return true;
  }

  __device__ int64_t query() const { return batch_.first_query + blockIdx.x; }

 private:
  __device__ Key* leaders() const {
    return reinterpret_cast<Key*>(dynamic_shared<char>() +
                                  Selection::shared_bytes(batch_.plan.step_groups, blockDim.x));
  }
  __device__ Group* groups() const { return reinterpret_cast<Group*>(leaders() + k_); }

  __device__ uint16_t* passing() const {
    return reinterpret_cast<uint16_t*>(groups() + most_groups(batch_.plan));
  }

  // Where a query's own conditions have widened its search, that tells how few rows pass.
  __device__ int first_groups() const {
    const int64_t usual = max(batch_.problem.lists.usual_probes(), int64_t{1});
    const int64_t wanted = batch_.plan.first_groups * max(2 * nprobe_ - usual, usual) / usual;
    return static_cast<int>(min(wanted, int64_t{batch_.plan.step_groups}));
  }

  // Both note unscored groups whose bounds are within the threshold, and count them.
  __device__ int choose_best(int most, Key& unscored, Grade threshold) const {
    Selection selection(dynamic_shared<char>(), most, unscored, threshold);
    const auto bound_at = [&](int i, int) {
      const int ahead = i + 2 * Selection::kPerThread * blockDim.x;
      if (ahead < count_ && lane_id() % 8 == 0) prefetch_to_l2(bounds_ + ahead);
      return bounds_[i];
    };
    selection.offer<Selection::kPerThread>(count_, nullptr, bound_at, [](int i) { return i; });
    const SortedKeys best = selection.finish();
    for (int i = threadIdx.x; i < best.count; i += blockDim.x)
      groups()[i].first = row_of(best.keys[i]);
    unscored = best.count == most ? best.keys[most - 1] + 1 : kNoKey;
    return best.count;
  }

  __device__ int choose_all(Key unscored, Grade threshold) const {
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
        if (own[j] > threshold || make_key(own[j], i) < unscored) continue;
        const int place = atomicAdd(&chosen, 1);
        if (place < most_groups(batch_.plan)) groups()[place].first = i;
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
    const int list = lists.probed(blockIdx.x * lists.nprobe + probe);
    const RowRange rows = lists.rows_of(list);
    const int first = static_cast<int>(rows.begin) + (bound - firsts_[probe]) * kGroupRows;
    return {first, static_cast<int>(rows.end) - 1, list};
  }

  // Of the chosen groups' rows. Those past a list's end repeat its last.
  __device__ uint32_t row_at(int i) const {
    const Group& group = groups()[i / kGroupRows];
    return batch_.problem.lists.row_at(min(group.first + i % kGroupRows, group.last));
  }

  __device__ bool is_real(int i) const {
    const Group& group = groups()[i / kGroupRows];
    return group.first + i % kGroupRows <= group.last && batch_.problem.allows(row_at(i));
  }

  // Lists those that pass, and counts them.
  __device__ int sift(int rows) const {
    __shared__ int count;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < rows; i += blockDim.x) {
      if (is_real(i) && batch_.problem.passes(blockIdx.x, row_at(i)))
        passing()[atomicAdd(&count, 1)] = i;
    }
    __syncthreads();
    return count;
  }

  // Makes the best k of the `earlier` leaders and the `chosen` groups' rows the leaders, and counts
  // them.
  template <class Scorer>
  __device__ int score(const Scorer& scorer, int chosen, int earlier, Grade threshold) const {
    for (int i = threadIdx.x; i < chosen; i += blockDim.x) groups()[i] = located(groups()[i].first);
    const bool sifts = batch_.problem.conditions.count > 0;
    const int rows = sifts ? sift(chosen * kGroupRows) : chosen * kGroupRows;
    if (rows == 0) return earlier;
    if (threadIdx.x == 0) atomicAdd(batch_.rescored, rows);
    Selection selection(dynamic_shared<char>(), k_, 0, threshold);
    const auto place_of = [&](int i) { return sifts ? passing()[i] : i; };
    const auto grade_at = [&](int i, int lanes) {
      const int place = place_of(min(i, rows - 1));
      const Grade grade = scorer.grade(query(), groups()[place / kGroupRows].list, row_at(place),
                                       min(lanes, rows - uniform(i)));
      if (i >= rows) return grade_of(leaders()[i - rows]);
      return is_real(place) ? grade : kNoGrade;
    };
    selection.offer(rows + earlier, nullptr, grade_at, [&](int i) {
      return i < rows ? row_at(place_of(i)) : row_of(leaders()[i - rows]);
    });
    const SortedKeys best = selection.finish();
    for (int i = threadIdx.x; i < best.count; i += blockDim.x) leaders()[i] = best.keys[i];
    __syncthreads();
    return best.count;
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
  return Selection::shared_bytes(plan.step_groups, threads) + k * sizeof(Key) +
         most_groups(plan) *
             (sizeof(Group) + (plan.steps_on > 0 ? kGroupRows * sizeof(uint16_t) : 0));
}

// Small blocks waste least, but few queries need large ones to fill the device.
void settle_groups(const Job& job, const IntegerBatch& batch, const ScalarCodes& stored) {
  const int k = static_cast<int>(batch.problem.results.k);
  const int64_t queries = batch.problem.queries;
  const int64_t to_fill = kMostRescoreThreads * job.device.processors / queries;
  const int threads = power_of_two(std::max<int64_t>({2 * k, batch.plan.step_groups / 2, to_fill}),
                                   64, kMostRescoreThreads);
  with_bits(stored.format.bits, [&](auto bits) {
    launch(job.context, settle_groups_kernel<bits>,
           {queries, threads, settling_shared_bytes(batch.plan, k, threads)}, batch,
           {batch.queries, stored});
  });
}

}  // namespace torchpq::cuda
