#include "kernels/cuda/device.cuh"
#include "kernels/storage_steps.h"

namespace torchpq {
namespace cuda {
namespace {

__device__ void increment(int64_t* count) {
  atomicAdd(reinterpret_cast<unsigned long long*>(count), 1ULL);
}

__global__ void map_ids_kernel(const __grid_constant__ MapIds args) {
  for (int64_t row = grid_thread(); row < args.rows; row += grid_threads()) {
    steps::enter(args.map, args.held[row], row);
  }
}

__global__ void find_ids_kernel(const __grid_constant__ FindIds args) {
  for (int64_t item = grid_thread(); item < args.count; item += grid_threads()) {
    if (const int miss = steps::find_id(args, item); miss >= 0) increment(args.misses + miss);
  }
}

// A warp a row. At most one lane finds its list.
__global__ void lists_of_kernel(const __grid_constant__ ListsOf args) {
  for (int64_t item = grid_thread() / kWarp; item < args.count; item += grid_threads() / kWarp) {
    const auto own = static_cast<unsigned>(steps::list_of(args, item, lane_id(), kWarp));
    const unsigned list = __reduce_max_sync(kAllLanes, own);
    if (lane_id() == 0) args.found[item] = list;
  }
}

// A warp a key.
__global__ void sort_few_kernel(const __grid_constant__ SortFew args) {
  for (int64_t item = grid_thread() / kWarp; item < args.count; item += grid_threads() / kWarp) {
    const int64_t place = sum_over_lanes(steps::keys_before(args, item, lane_id(), kWarp), kWarp);
    if (lane_id() == 0) steps::put_key(args, item, place);
  }
}

__global__ void place_rows_kernel(const __grid_constant__ PlaceRows args) {
  for (int64_t item = grid_thread(); item < args.count; item += grid_threads()) {
    if (steps::place_row(args, item)) increment(args.overflows);
  }
}

__global__ void vacate_rows_kernel(const __grid_constant__ VacateRows args) {
  for (int64_t item = grid_thread(); item < args.count; item += grid_threads()) {
    steps::vacate_row(args, item);
  }
}

// As many columns as travel in the arguments of one launch.
struct ColumnGroup {
  static constexpr int kMost = 16;

  ColumnWrite columns[kMost];
  int count;
};

template <class Word>
__device__ void write_words(const ColumnWrite& write, int64_t item, int64_t row, int lane,
                            int lanes) {
  const int64_t words = write.bytes / static_cast<int64_t>(sizeof(Word));
  Word* column = reinterpret_cast<Word*>(write.column);
  const Word* values = reinterpret_cast<const Word*>(write.values);
  for (int64_t word = lane; word < words; word += lanes) {
    column[row * words + word] = values == nullptr ? Word{0} : values[item * words + word];
  }
}

// `lanes` threads a row, a power of two. The first of them also sees to the id.
__global__ void write_rows_kernel(const __grid_constant__ WriteRows args,
                                  const __grid_constant__ ColumnGroup group, int lanes) {
  const int lane = static_cast<int>(threadIdx.x) % lanes;
  for (int64_t item = grid_thread() / lanes; item < args.count; item += grid_threads() / lanes) {
    const int64_t row = args.targets[item];
    if (!steps::is_within(row, args.rows)) continue;
    for (int number = 0; number < group.count; ++number) {
      const ColumnWrite& write = group.columns[number];
      const uintptr_t offsets = reinterpret_cast<uintptr_t>(write.column) |
                                reinterpret_cast<uintptr_t>(write.values) | write.bytes;
      if (offsets % sizeof(uint32_t) == 0) {
        write_words<uint32_t>(write, item, row, lane, lanes);
      } else {
        write_words<uint8_t>(write, item, row, lane, lanes);
      }
    }
    if (lane == 0) steps::write_id(args, item);
  }
}

void copy_ends(CudaContext& context, const int64_t* ends, int64_t lists, int64_t* new_ends) {
  check(cudaMemcpyAsync(new_ends, ends, lists * sizeof(int64_t), cudaMemcpyDeviceToDevice,
                        context.stream()));
}

}  // namespace
}  // namespace cuda

void map_ids(CudaContext& context, const MapIds& args) {
  cuda::launch(context, cuda::map_ids_kernel, cuda::thread_each(args.rows), args);
}

void find_ids(CudaContext& context, const FindIds& args) {
  cuda::zero(context, args.misses, 2 * sizeof(int64_t));
  if (args.count == 0) return;
  cuda::launch(context, cuda::find_ids_kernel, cuda::thread_each(args.count), args);
}

void lists_of(CudaContext& context, const ListsOf& args) {
  cuda::narrow_size(args.lists, "the number of lists");
  cuda::launch(context, cuda::lists_of_kernel, cuda::thread_each(args.count * cuda::kWarp), args);
}

void sort_few(CudaContext& context, const SortFew& args) {
  cuda::launch(context, cuda::sort_few_kernel, cuda::thread_each(args.count * cuda::kWarp), args);
}

void place_rows(CudaContext& context, const PlaceRows& args) {
  cuda::copy_ends(context, args.ends, args.lists, args.new_ends);
  cuda::zero(context, args.overflows, sizeof(int64_t));
  if (args.count == 0) return;
  cuda::launch(context, cuda::place_rows_kernel, cuda::thread_each(args.count), args);
}

void vacate_rows(CudaContext& context, const VacateRows& args) {
  cuda::copy_ends(context, args.ends, args.lists, args.new_ends);
  if (args.count == 0) return;
  cuda::launch(context, cuda::vacate_rows_kernel, cuda::thread_each(args.count), args);
}

// A launch after the first finds the ids written, and leaves them.
void write_rows(CudaContext& context, const WriteRows& args) {
  int64_t done = 0;
  do {
    cuda::ColumnGroup group{};
    int64_t widest = 0;
    for (; group.count < cuda::ColumnGroup::kMost && done < args.column_count; ++done) {
      group.columns[group.count++] = args.columns[done];
      widest = std::max(widest, args.columns[done].bytes);
    }
    const int lanes = cuda::power_of_two(widest / 4, 1, cuda::kWarp);
    cuda::launch(context, cuda::write_rows_kernel, cuda::thread_each(args.count * lanes), args,
                 group, lanes);
  } while (done < args.column_count);
}

}  // namespace torchpq
