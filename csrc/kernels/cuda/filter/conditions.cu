#include "kernels/cuda/filter/conditions.cuh"

namespace torchpq::cuda {
namespace {

constexpr int kLongestUnhashed = 12;
constexpr int kHashingThreads = 1024;

struct RowTests {
  RowTest each[kMostConditions + 1];  // and the exclusion
};

// The arguments of a launch are the one way to the device that a CUDA graph keeps a copy of.
__global__ void store_tests_kernel(const __grid_constant__ RowTests tests, RowTest* stored) {
  stored[threadIdx.x] = tests.each[threadIdx.x];
}

template <class T>
__device__ void insert(const RowTest& test, const T* set, int place, int* table) {
  const T value = set[place];
  if (value != value) return;  // NaN equals nothing, and many would make one long run
  for (uint32_t slot = test.first_slot(value);; slot = test.next_slot(slot)) {
    const int earlier = atomicCAS(table + slot, 0, place + 1);
    if (earlier == 0 || set[earlier - 1] == value) return;
  }
}

// `parts` blocks share a set. With none, a block builds its whole table in shared memory.
__global__ void __launch_bounds__(kHashingThreads)
    hash_sets_kernel(const __grid_constant__ RowTest test, int parts) {
  const int blocks = max(parts, 1), set = blockIdx.x / blocks, size = 1 << test.slot_bits;
  int* stored = test.slots + (int64_t{set} << test.slot_bits);
  const auto insert_all = [&](int* table) {
    for (int place = blockIdx.x % blocks * blockDim.x + threadIdx.x; place < test.width;
         place += blocks * blockDim.x) {
      if (test.is_float)
        insert(test, test.values_of<float>(set), place, table);
      else
        insert(test, test.values_of<int64_t>(set), place, table);
    }
  };
  if (parts > 0) return insert_all(stored);
  int4* table = dynamic_shared<int4>();
  for (int i = threadIdx.x; i < size / 4; i += blockDim.x) table[i] = {};
  __syncthreads();
  insert_all(dynamic_shared<int>());
  __syncthreads();
  for (int i = threadIdx.x; i < size / 4; i += blockDim.x)
    reinterpret_cast<int4*>(stored)[i] = table[i];
}

RowTest hashed(CudaContext& context, const Condition& condition, int64_t sets) {
  const int64_t bytes = table_bytes(condition);
  if (bytes == 0) return {condition, nullptr, 0};
  const uint64_t size = bytes / sizeof(int);
  const RowTest test{condition, context.scratch<int>(sets * size), std::countr_zero(size)};
  const int threads = power_of_two(condition.width / 2, kWarp, kHashingThreads);
  if (bytes <= Device::current().block_shared_bytes / 3) {
    tally("sets_hashed_by_block", sets);
    launch(context, hash_sets_kernel, {sets, threads, bytes}, test, 0);
  } else {
    const int parts = ceil_div(static_cast<int>(condition.width), threads);
    tally("sets_hashed_by_grid", sets);
    zero(context, test.slots, sets * bytes);
    launch(context, hash_sets_kernel, {sets * parts, threads}, test, parts);
  }
  return test;
}

}  // namespace

int64_t table_bytes(const Condition& condition) {
  if (condition.width <= kLongestUnhashed) return 0;
  return sizeof(int) *
         std::bit_ceil<uint64_t>(narrow_size(2 * condition.width, "twice a set's size"));
}

Conditions prepare_conditions(CudaContext& context, std::span<const Condition> conditions,
                              int64_t queries) {
  const int count = static_cast<int>(conditions.size());
  if (count == 0) return {};
  RowTests tests{};
  for (int i = 0; i < count; ++i)
    tests.each[i] = hashed(context, conditions[i], conditions[i].is_shared ? 1 : queries);
  RowTest* stored = context.scratch<RowTest>(count);
  launch(context, store_tests_kernel, {1, count}, tests, stored);
  return {stored, count};
}

}  // namespace torchpq::cuda
