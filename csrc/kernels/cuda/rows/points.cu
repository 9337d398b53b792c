// Rows that are stored as they are.
#include "kernels/cuda/rows/point_tiles.cuh"
#include "kernels/cuda/search/cosine.cuh"
#include "kernels/cuda/search/driver.cuh"
#include "kernels/cuda/search/float_bound.cuh"
#include "kernels/cuda/search/stored_grades.cuh"

namespace torchpq::cuda {

template <class T>
struct PointScorer : Scorer {
  FloatQueries queries;
  const T* points;
  bool fours;
  int lanes;
  bool is_cached;

  PointScorer(const FloatQueries& queries, const T* points, bool is_cached)
      : queries(queries),
        points(points),
        fours(queries.in_fours() && in_fours(points, queries.dim)),
        lanes(lanes_for_row(queries.dim, fours)),
        is_cached(is_cached) {}

  __device__ Grade grade(int64_t query, int, uint32_t row, int rows) const {
    if (!is_cached && lane_id() < rows)
      prefetch_row(points + uint64_t{row} * queries.dim, queries.dim * sizeof(T));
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
  __device__ void enter(int list, uint4*, bool) { narrowing_.enter(list); }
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
  std::optional<FloatQueries> origin;
  Floats points;
  Padding padding;
  bool is_cached;  // whether the L2 cache holds all rows
  bool stores;
  bool is_tiled;  // if it stores
  RowCosts costs;
  double rival_cycles;

  PointKind(const Job& job, const Search& args, const Points& rows)
      : job(job),
        queries(args, rows.dim),
        origin(origin_for(job.context, queries)),
        points(rows.values),
        padding(queries.dim, queries.dim, queries.dim) {
    const int64_t bytes = rows.dim * (points.dtype == Dtype::kFloat32 ? 4 : 2);
    const double from_cache = 1 + (bytes + 2 * rows.dim) / 64.0;
    is_cached = args.lists.rows * bytes <= 32 << 20;
    const double row = is_cached ? from_cache : from_cache + bytes / 10.0;
    costs = {.exact_row = row,
             .rescore_row = 2 * from_cache,
             .decode_row = from_cache + row,
             .steps = padding.steps(),
             .vector_per_pair = queries.vector_per_pair(job.problem.lists)};
    if (origin) costs = for_cosine(costs);
    stores = StoredGrades::suits(job.problem, costs);
    is_tiled = suits_tiles(queries, points, job.problem.queries, args.lists.rows);
    const double cached_row = is_tiled ? round_up(queries.dim, 128) * kTiledCycles
                                       : (origin ? 2 : 1) * (1 + rows.dim / 24.0);
    rival_cycles = stores ? StoredGrades::cycles(job.device, job.problem, costs, cached_row)
                          : exact_scan_cycles(job.problem, costs);
  }

  StoredGrades stored_grades() const {
    const StoredGrades stored = StoredGrades::allocate(job);
    if (is_tiled)
      grade_in_tiles(job.context, queries, static_cast<int>(job.problem.queries), points,
                     stored.rows, stored.grades);
    else
      with_direct_scorer([&](const auto& scorer) { store_grades(job, scorer, stored); });
    return stored;
  }

  void with_scorer(bool is_alone, const auto& body) const {
    if (is_alone && stores) return body(StoredGrades::kCosts, stored_grades());
    with_direct_scorer([&](const auto& scorer) { body(costs, scorer); });
  }

  void with_estimates(const BoundedPlan& plan, const auto& body) const {
    const Lists& lists = job.problem.lists;
    NarrowedQueries narrowed(job, plan, queries, {points, lists.rows, queries.dim}, padding);
    const int64_t centre_values = lists.count * narrowed.frame.positions;
    if (lists.count > 1 && centre_values <= kScratchLimit / 64 &&
        affords(plan.cycles, centre_values))
      narrowed.frame = centred_on_lists(job.context, narrowed.frame, points, lists);
    with_elements(points, [&](const auto* data) {
      if (origin) narrowed.lengths = measure_rows(job, PointScorer(*origin, data, is_cached));
    });
    with_direct_scorer(
        [&](const auto& scorer) { body(narrowed, PointRows(points, narrowed.frame), scorer); });
  }

  void with_direct_scorer(const auto& body) const {
    with_elements(points, [&](const auto* data) {
      with_any_metric(
          queries, origin, [&](const auto& of) { return PointScorer(of, data, is_cached); }, body);
    });
  }
};

const Grade* grade_all(CudaContext& context, const Search& args, const Points& rows) {
  const Job job{context, Device::current(), unfiltered_problem(args)};
  return PointKind(job, args, rows).stored_grades().grades;
}

}  // namespace torchpq::cuda

void torchpq::search(CudaContext& context, const Search& args, const Points& rows) {
  cuda::drive<cuda::PointKind>(context, args, rows, rows.dim);
}
