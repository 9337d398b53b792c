// Rows that are stored as scalar codes.
#include "kernels/codec.h"
#include "kernels/cuda/rows/scalar/integer_scan.cuh"
#include "kernels/cuda/search/cosine.cuh"
#include "kernels/cuda/search/driver.cuh"
#include "kernels/cuda/search/float_bound.cuh"
#include "kernels/cuda/search/scaled_scorer.cuh"

namespace torchpq::cuda {

// Narrows the codes' values for the bounded scan, which serves a large k and very wide rows.
class ScalarRows {
 public:
  ScalarRows(const ScalarCodes& stored, const Frame& frame)
      : stored_(stored),
        dim_(frame.padding.dim),
        bytes_(static_cast<uint32_t>(stored.format.bytes())),
        in_words_(whole_words<8>(stored)),
        narrowing_(frame) {}

  __device__ void open() { narrowing_.open(); }
  __device__ void enter(int list, uint4*, bool) { narrowing_.enter(list); }
  __device__ void prefetch(int row) const { prefetch_row(codes_of(row), bytes_); }

  template <class Body>
  __device__ void with_decoder(const Body& body) const {
    with_bits(stored_.format.bits, [&](auto bits) {
      if (in_words_) return body(Decoder<bits, true>{*this});
      body(Decoder<bits, false>{*this});
    });
  }

 private:
  // A chunk is eight values, and so kBits bytes. Past the row's end they are zero.
  template <int kBits, bool kInWords>
  struct Decoder {
    using Word = std::conditional_t<kBits == 8, unsigned long long, uint32_t>;
    struct Fetched {
      Word word;
      float scale;
    };

    const ScalarRows& rows;

    __device__ Fetched fetch(int row, int chunk) const {
      const uint8_t* codes = rows.codes_of(row) + kBits * chunk;
      const int left = rows.dim_ - 8 * chunk;
      Word word = 0;
      if (kInWords) {
        if (left > 0) word = __ldg(reinterpret_cast<const Word*>(codes));
      } else {
        for (int i = 0; i < kBits; ++i) {
          if (8 * i / kBits < left) word |= Word{__ldg(codes + i)} << 8 * i;
        }
        if (left > 0 && left < 8) word &= (Word{1} << kBits * left) - 1;
      }
      return {word, __ldg(rows.stored_.scales + row)};
    }

    __device__ uint4 decode(Fetched fetched, int chunk) const {
      Four<float> fours[2];
      for (int i = 0; i < 8; ++i) {
        const auto word = static_cast<uint32_t>(fetched.word >> i / 4 * 4 * kBits);
        fours[i / 4].values[i % 4] = scalar_value<kBits>(word, i % 4, fetched.scale);
      }
      return rows.narrowing_.chunk(fours[0], fours[1], chunk);
    }
  };

  __device__ const uint8_t* codes_of(uint32_t row) const {
    return stored_.codes + uint64_t{row} * bytes_;
  }

  ScalarCodes stored_;
  int dim_;
  uint32_t bytes_;
  bool in_words_;
  Narrowing narrowing_;
};

struct ScalarKind {
  const Job& job;
  FloatQueries queries;
  ScalarCodes stored;
  Padding padding;
  RowCosts costs;
  std::optional<IntegerPlan> integers;
  double rival_cycles;

  ScalarKind(const Job& job, const Search& args, const ScalarCodes& rows)
      : job(job),
        queries(args, rows.format.m),
        stored(rows),
        padding(queries.dim, queries.dim, queries.dim) {
    const double row = 6 + queries.dim / 11.0;
    costs = {.exact_row = row,
             .exact_list = 100,
             .rescore_row = 2 * row,
             .decode_row = 3 * row,
             .steps = padding.steps(),
             .vector_per_pair = queries.vector_per_pair(job.problem.lists),
             .measure_row = queries.is_cosine ? row : 0};
    rival_cycles = exact_scan_cycles(job.problem, costs);
    integers = plan_integer_scan(job, rows.format, costs, rival_cycles);
    if (integers) rival_cycles = integers->cycles;
  }

  QueryList own_scan() const {
    return integers ? integer_scan(job, *integers, queries, stored) : QueryList{};
  }

  void with_direct_scorer(const auto& body) const {
    with_bits(stored.format.bits,
              [&](auto bits) { body(ScaledScorer<bits, true>(queries, stored)); });
  }

  void with_scorer(bool, const auto& body) const {
    with_bits(stored.format.bits,
              [&](auto bits) { body(costs, ScaledScorer<bits>(queries, stored)); });
  }

  void with_estimates(const BoundedPlan& plan, const auto& body) const {
    constexpr int64_t kSampled = 256;
    const int64_t rows = job.problem.lists.rows, count = std::min(rows, kSampled);
    float* sample = job.context.scratch<float>(count * queries.dim);
    sq_decode(job.context, {stored, count, rows / count, sample});
    NarrowedQueries narrowed(job, plan, queries, {{sample, Dtype::kFloat32}, count, queries.dim},
                             padding);
    const auto origin = origin_for(job.context, queries);
    with_bits(stored.format.bits, [&](auto bits) {
      if (origin) narrowed.lengths = measure_rows(job, ScaledScorer<bits>(*origin, stored));
      body(narrowed, ScalarRows(stored, narrowed.frame), ScaledScorer<bits, true>(queries, stored));
    });
  }
};

}  // namespace torchpq::cuda

void torchpq::search(CudaContext& context, const Search& args, const ScalarCodes& rows) {
  cuda::drive<cuda::ScalarKind>(context, args, rows, rows.format.m);
}
