// Rows that are stored as they are.
#include "kernels/cuda/search/driver.cuh"
#include "kernels/cuda/search/float_bound.cuh"

namespace torchpq::cuda {

template <class T>
struct PointScorer : Scorer {
  FloatQueries queries;
  const T* points;
  bool fours;
  int lanes;

  PointScorer(const FloatQueries& queries, const T* points)
      : queries(queries),
        points(points),
        fours(queries.in_fours() && in_fours(points, queries.dim)),
        lanes(lanes_for_row(queries.dim, fours)) {}

  __device__ Grade grade(int64_t query, int, uint32_t row, int rows) const {
    return grade_rows(queries, query, rows, lanes, fours, [&](const auto& part) {
      return [&](int holder) {
        const T* point = points + uint64_t{__shfl_sync(kAllLanes, row, holder)} *
                                      static_cast<uint32_t>(queries.dim);
        return part.score(nullptr, queries.metric,
                          [&](int i) { return point + static_cast<uint32_t>(part.dims[i]); });
      };
    });
  }
};

// Narrows points for the tensor cores.
class PointRows {
 public:
  PointRows(Floats points, const Frame& frame)
      : points_(points), dim_(frame.padding.dim), narrowing_(frame) {
    with_elements(points, [&](const auto* data) { fours_ = in_fours(data, dim_); });
  }

  __device__ void open() { narrowing_.open(); }
  __device__ void share_table(uint4*) {}
  __device__ void prefetch(int) const {}

  template <class Body>
  __device__ void with_decoder(const Body& body) const {
    with_elements(points_, [&]<class T>(const T* points) {
      with_width(fours_, [&](auto width) { body(Decoder<T, width == 4>{*this, points}); });
    });
  }

 private:
  template <class T, bool kFours>
  struct Decoder {
    struct Fetched {
      Four<T> front, back;
    };

    const PointRows& rows;
    const T* points;

    __device__ Fetched fetch(int row, int chunk) const {
      const T* point = points + int64_t{row} * rows.dim_;
      return {load_four(point, 8 * chunk, rows.dim_, kFours),
              load_four(point, 8 * chunk + 4, rows.dim_, kFours)};
    }

    __device__ uint4 decode(Fetched fetched, int chunk) const {
      return rows.narrowing_.chunk(fetched.front, fetched.back, chunk);
    }
  };

  Floats points_;
  int dim_;
  bool fours_;
  Narrowing narrowing_;
};

struct PointKind {
  const Job& job;
  FloatQueries queries;
  Floats points;
  Padding padding;
  RowCosts costs;
  double rival_cycles;

  PointKind(const Job& job, const Search& args, const Points& rows)
      : job(job),
        queries(args, rows.dim),
        points(rows.values),
        padding(queries.dim, queries.dim, queries.dim) {
    const double row = 1 + rows.dim * (points.dtype == Dtype::kFloat32 ? 6 : 4) / 64.0;
    costs = {.exact_row = row,
             .rescore_row = 2 * row,
             .decode_row = 2 * row,
             .steps = padding.steps(),
             .vector_per_pair = queries.vector_per_pair(job.problem.lists)};
    rival_cycles = exact_scan_cycles(job.problem, costs);
  }

  void with_scorer(bool, const auto& body) const {
    with_elements(points, [&](const auto* data) { body(costs, PointScorer(queries, data)); });
  }

  void with_estimates(const BoundedPlan&, const auto& body) const {
    const Sample sample{points, job.problem.lists.rows, queries.dim};
    const Frame frame = measure_frame(job.context, sample, padding);
    with_scorer(false, [&](const RowCosts&, const auto& scorer) {
      body(NarrowedQueries{queries, frame}, PointRows(points, frame), scorer);
    });
  }
};

}  // namespace torchpq::cuda

void torchpq::search(CudaContext& context, const Search& args, const Points& rows) {
  cuda::drive<cuda::PointKind>(context, args, rows);
}
