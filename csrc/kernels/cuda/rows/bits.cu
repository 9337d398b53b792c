// Rows of binary codes.
#include "kernels/cuda/rows/bits/stored_distances.cuh"
#include "kernels/cuda/search/driver.cuh"

namespace torchpq::cuda {

__device__ inline int count_differences(uint4 a, uint4 b) {
  return __popc(a.x ^ b.x) + __popc(a.y ^ b.y) + __popc(a.z ^ b.z) + __popc(a.w ^ b.w);
}

template <int kAlignment>
struct HammingScorer : Scorer {
  ByteRows queries;
  ByteRows codes;
  int lanes;

  HammingScorer(const ByteRows& queries, const ByteRows& codes)
      : queries(queries),
        codes(codes),
        lanes(power_of_two(ceil_div(codes.chunks(), 2), 1, kWarp)) {}

  __device__ void open() {
    if (kAlignment == 1) queries.open(), codes.open();
  }

  __device__ Grade grade(int64_t query, int, uint32_t row, int rows) const {
    int total = 0;
#pragma unroll 1
    for (int first = 0; first < codes.chunks(); first += 2 * lanes) {
      const int chunk = first + (threadIdx.x & (lanes - 1));
      const uint4 front = queries.chunk<kAlignment>(query, chunk),
                  back = queries.chunk<kAlignment>(query, chunk + lanes);
      const auto share = [&](uint32_t of) {
        return count_differences(codes.chunk<kAlignment>(of, chunk), front) +
               count_differences(codes.chunk<kAlignment>(of, chunk + lanes), back);
      };
      if (lanes == 1) return share(row);
      total += share_rows(rows, lanes, [&](int holder) {
        return sum_over_lanes(share(__shfl_sync(kAllLanes, row, holder)), lanes);
      });
    }
    return total;
  }
};

// For the tensor cores. A step is 256 bits and their complement, for queries too, so that
// the popcount of the AND counts the bits that agree.
struct BinaryRows {
  static constexpr int kStepBits = 256;

  ByteRows codes;

  template <int kAlignment>
  struct Decoder {
    const ByteRows& codes;

    __device__ uint4 fetch(int64_t row, int chunk) const {
      return codes.chunk<kAlignment>(row, chunk / 4 * 2 + chunk % 2);
    }

    __device__ static uint4 decode(uint4 bits, int chunk) {
      const uint32_t flip = chunk & 2 ? ~0u : 0;
      return {bits.x ^ flip, bits.y ^ flip, bits.z ^ flip, bits.w ^ flip};
    }
  };

  __device__ void open() { codes.open(); }
  __device__ void enter(int, uint4*, bool) {}
  __device__ void prefetch(int row) const { prefetch_line(codes.row(row)); }

  template <class Body>
  __device__ void with_decoder(const Body& body) const {
    with_alignment(codes.alignment(), [&](auto alignment) { body(Decoder<alignment>{codes}); });
  }
};

// The Bound of product_pass.cuh. Merit is the count of bits that agree, so nothing is rounded. A
// start is the count that is needed, and the terms, as signed bytes, take it off.
struct HammingBound {
  using Sum = int;
  static constexpr Operands kOperands = Operands::kBits, kTermOperands = Operands::kInt8Terms;
  static constexpr int kNoMerit = -1;
  static constexpr uint32_t kHopelessStart = 4 * 127 * 128;  // above padded_bits

  uint32_t padded_bits;

  HammingBound for_pass(const Workspace&, bool) const { return *this; }
  __device__ static float squares(uint4) { return 0; }
  __device__ static void weigh(auto&, const uint4*) {}

  // Weights of -1 and -128. The third word takes kHopelessStart off a row that is not real.
  __device__ static uint4 row_term(float, int, bool real) {
    return {0x80ff, 0x80808080, real ? 0 : 0x80808080, 0};
  }

  __device__ static uint4 query_term(Entry entry) {
    const uint32_t start = entry.start;
    return {start % 128 | start / 128 % 4 << 8, start / 512 * 0x01010101, 0x7f7f7f7f, 0};
  }

  __device__ uint32_t start(float4, Grade threshold) const {
    return padded_bits - min(threshold, padded_bits);
  }

  __device__ Grade sample_grade(int merit) const { return padded_bits - merit; }
  __device__ static Grade threshold(float4, Grade sampled) { return sampled; }
};

// A thread a chunk.
__global__ void prepare_queries_kernel(ByteRows queries, int64_t first_query, int64_t count,
                                       const __grid_constant__ Workspace workspace) {
  const int index = static_cast<int>(grid_thread()), chunks = 4 * workspace.plan.steps;
  const int query = index / chunks, chunk = index % chunks;
  if (query >= count) return;
  queries.open();
  const BinaryRows::Decoder<1> decoder{queries};
  const uint4 bits = decoder.decode(decoder.fetch(first_query + query, chunk), chunk);
  const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
  for (int i = 0; i < 4; ++i) workspace.store_word(query, chunk / 4, chunk % 4 * 4 + i, words[i]);
  if (chunk == 0) workspace.enter_pair(query, {query, 0}, {});
}

// The Operand of driver.cuh.
struct BinaryQueries {
  ByteRows codes;
  int64_t steps;

  HammingBound bound() const { return {static_cast<uint32_t>(steps * BinaryRows::kStepBits)}; }

  static Problem in_zones(const Problem& problem) { return problem; }

  void prepare(CudaContext& context, const Problem& batch, int64_t first_query,
               const Workspace& workspace) const {
    launch(context, prepare_queries_kernel, thread_each(batch.queries * 4 * steps), codes,
           first_query, batch.queries, workspace);
  }
};

struct BitKind {
  const Job& job;
  ByteRows queries;
  ByteRows codes;
  int64_t stored_rows;
  bool stores;
  RowCosts costs;
  double rival_cycles;

  BitKind(const Job& job, const Search& args, const Bits& rows)
      : job(job),
        queries(static_cast<const uint8_t*>(args.queries), args.count, rows.bytes),
        codes(rows.codes, args.lists.rows, rows.bytes),
        stored_rows(args.lists.rows) {
    const int64_t steps = ceil_div<int64_t>(8 * rows.bytes, BinaryRows::kStepBits);
    const double row = 0.3 + codes.chunks() * 0.5;
    costs = {.exact_row = row, .rescore_row = row + 2, .decode_row = row + 2, .steps = steps};
    // From Blackwell on, a product of bits compiles to eight products of bytes.
    if (job.device.generation >= 10) costs.step_price = 8;
    const double streaming = exact_scan_cycles(job.problem, costs);
    const double storing =
        StoredDistances::cycles(job.device, job.problem, codes.chunks(), costs.step_price);
    const bool is_bounded = steps * BinaryRows::kStepBits < HammingBound::kHopelessStart;
    stores = storing < streaming;
    rival_cycles = is_bounded ? std::min(streaming, storing) : 0;
  }

  void with_direct_scorer(const auto& body) const {
    with_alignment(std::min(queries.alignment(), codes.alignment()),
                   [&](auto alignment) { body(HammingScorer<alignment>(queries, codes)); });
  }

  void with_scorer(bool is_alone, const auto& body) const {
    if (!is_alone || !stores)
      return with_direct_scorer([&](const auto& scorer) { body(costs, scorer); });
    body(StoredDistances::kCosts,
         store_distances(job.context, queries, job.problem.queries, codes, stored_rows, nullptr));
  }

  void with_estimates(const BoundedPlan&, const auto& body) const {
    with_direct_scorer([&](const auto& scorer) {
      body(BinaryQueries{queries, costs.steps}, BinaryRows{codes}, scorer);
    });
  }
};

}  // namespace torchpq::cuda

void torchpq::search(CudaContext& context, const Search& args, const Bits& rows) {
  if (cuda::suits_counting(args, rows)) return cuda::select_by_counting(context, args, rows);
  cuda::drive<cuda::BitKind>(context, args, rows, rows.bytes);
}
