#include "kernels/cuda/filter/filter.cuh"
#include "kernels/cuda/rows/bits/stored_distances.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kThreads = 1024, kPerThread = 8, kRound = kThreads * kPerThread;
constexpr int kMostSegments = 16, kMostBytes = 1024;
constexpr int64_t kMostDistances = 1 << 24;  // that the L2 cache holds

using Distances = Piece<uint16_t, kPerThread>;

// A block has one segment of one query's rows.
struct Counting {
  StoredDistances stored;
  TopK top;
  int segments;
  int length;  // of a segment
  int bins;
  int* histograms;  // (queries, segments, bins)

  __device__ int64_t query() const { return blockIdx.x / segments; }
  __device__ int segment() const { return blockIdx.x % segments; }

  // Calls body(first row, their distances) for each round, in all threads.
  template <class Body>
  __device__ void for_each_round(const Body& body) const {
    const int end = min((segment() + 1) * length, static_cast<int>(stored.stride));
    const auto load = [&](int row) {
      Distances own;
      for (uint16_t& distance : own.values) distance = StoredDistances::kNone;
      if (row < end) own = load_piece<kPerThread>(stored.distances + query() * stored.stride + row);
      return own;
    };
    const int own = kPerThread * threadIdx.x;
    Distances next = load(segment() * length + own);
    for (int first = segment() * length; first < end; first += kRound) {
      const Distances now = next;
      next = load(first + kRound + own);
      body(first + own, now);
    }
  }
};

__global__ void __launch_bounds__(kThreads)
    count_distances_kernel(const __grid_constant__ Counting job) {
  int* bins = dynamic_shared<int>();
  for (int i = threadIdx.x; i < job.bins; i += kThreads) bins[i] = 0;
  __syncthreads();
  job.for_each_round([&](int, const Distances& own) {
    for (const int distance : own.values) {
      if (distance != StoredDistances::kNone) atomicAdd(&bins[distance], 1);
    }
  });
  __syncthreads();
  for (int i = threadIdx.x; i < job.bins; i += kThreads)
    job.histograms[int64_t{blockIdx.x} * job.bins + i] = bins[i];
}

// The k-th distance. All nearer rows are results, and so are the first of those that tie.
struct Cut {
  int distance;  // past the last bin if there are fewer than k rows
  int nearer;
  int earlier_nearer, earlier_ties;  // in the segments before this one
};

// Two counts, which one prefix sum adds up at once.
__device__ int64_t paired(int high, int low) { return int64_t{high} << 32 | low; }
__device__ int high_of(int64_t pair) { return static_cast<int>(pair >> 32); }
__device__ int low_of(int64_t pair) { return static_cast<int>(pair); }

__device__ Cut find_cut(const Counting& job) {
  __shared__ Cut cut;
  const int* histograms = job.histograms + job.query() * job.segments * job.bins;
  int64_t before = 0;
  for (int bin = threadIdx.x; bin - threadIdx.x < job.bins; bin += kThreads) {
    int all = 0, earlier = 0;
#pragma unroll
    for (int segment = 0; segment < kMostSegments; ++segment) {
      const bool exists = segment < job.segments && bin < job.bins;
      const int count = exists ? histograms[segment * job.bins + bin] : 0;
      all += count, earlier += segment < job.segment() ? count : 0;
    }
    const BlockSums sums = sum_through_thread(paired(all, earlier));
    const int64_t nearer = before + sums.through - paired(all, earlier);
    if (high_of(nearer) < job.top.k && high_of(nearer) + all >= job.top.k)
      cut = {bin, high_of(nearer), low_of(nearer), earlier};
    before += sums.total;
    if (high_of(before) >= job.top.k) {
      __syncthreads();
      return cut;
    }
  }
  return {job.bins, high_of(before), low_of(before), 0};
}

__global__ void __launch_bounds__(kThreads)
    write_nearest_kernel(const __grid_constant__ Counting job) {
  const Cut cut = find_cut(job);
  const int64_t k = job.top.k, room_for_ties = k - cut.nearer;
  int32_t* scores = static_cast<int32_t*>(job.top.scores) + job.query() * k;
  int64_t* indices = job.top.indices + job.query() * k;
  int64_t before = paired(cut.earlier_nearer, cut.earlier_ties);
  job.for_each_round([&](int row, const Distances& own) {
    const auto count_of = [&](int distance) {
      return paired(distance < cut.distance, distance == cut.distance);
    };
    int64_t count = 0;
    for (const int distance : own.values) count += count_of(distance);
    const BlockSums sums = sum_through_thread(count);
    int64_t seen = before + sums.through - count;
    before += sums.total;
    if (count == 0) return;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int distance = own.values[i];
      if (distance < cut.distance || (distance == cut.distance && low_of(seen) < room_for_ties)) {
        const int64_t place = high_of(seen) + min(int64_t{low_of(seen)}, room_for_ties);
        scores[place] = distance, indices[place] = row + i;
      }
      seen += count_of(distance);
    }
  });
  if (cut.distance < job.bins || job.segment() > 0) return;
  for (int64_t place = cut.nearer + threadIdx.x; place < k; place += kThreads)
    scores[place] = INT32_MAX, indices[place] = -1;
}

}  // namespace

// A short search is quicker in the exact scan's one launch, unless its results are long to sort.
bool suits_counting(const Search& args, const Bits& rows) {
  constexpr int64_t kFewestRows = 4096;
  return !args.top.sorted && args.top.counts == nullptr && args.top.ids == nullptr &&
         !is_filtered(args.filter) && scan_choice() == ScanChoice::kFastest &&
         rows.bytes <= kMostBytes && args.lists.rows >= kFewestRows &&
         args.count <= kMostDistances / args.lists.rows;
}

void select_by_counting(CudaContext& context, const Search& args, const Bits& rows) {
  tally("by_counting");
  const StoredDistances stored = store_distances(
      context, {static_cast<const uint8_t*>(args.queries), args.count, rows.bytes}, args.count,
      {rows.codes, args.lists.rows, rows.bytes}, args.lists.rows, args.top.mask);
  const int64_t wanted =
      std::clamp<int64_t>(Device::current().processors / args.count, 1, kMostSegments);
  const auto length = static_cast<int>(round_up<int64_t>(ceil_div(stored.stride, wanted), kRound));
  const int segments = ceil_div(static_cast<int>(stored.stride), length);
  const int bins = static_cast<int>(8 * rows.bytes + 1);
  const int64_t blocks = args.count * segments;
  const Counting job{stored, args.top, segments, length, bins, context.scratch<int>(blocks * bins)};
  launch(context, count_distances_kernel, {blocks, kThreads, bins * int64_t{sizeof(int)}}, job);
  launch(context, write_nearest_kernel, {blocks, kThreads}, job);
}

}  // namespace torchpq::cuda
