// The ops that move a VectorQuantizer's codewords.
#include <torch/csrc/stable/ops.h>

#include "kernels/codec.h"
#include "kernels/quantizer.h"
#include "ops/backends.h"
#include "ops/shapes.h"

namespace torchpq::ops {
namespace {

using Maybe = std::optional<Tensor>;

// Reads the arguments that have an entry for each codeword, as the first one has.
class EachCodeword {
 public:
  EachCodeword(Call& call, const char* name, const Tensor& first, int64_t dims)
      : call_(call), codewords_(sizes_in(call, name, first, dims)) {}

  const Codewords& codewords() const { return codewords_; }

  Shape shape(const Shape& tail = {}) const {
    Shape all{codewords_.stages, codewords_.groups, codewords_.size};
    all.insert(all.end(), tail.begin(), tail.end());
    return all;
  }

  const Tensor& checked(const char* name, const Tensor& tensor, const Shape& tail = {}) const {
    return shaped(call_, name, tensor, tail.empty() ? "[S, G, C]" : "[S, G, C, _]", shape(tail));
  }

  const float* floats(const char* name, const Tensor& tensor, const Shape& tail = {}) const {
    return call_.float32(name, checked(name, tensor, tail));
  }

  const bool* flags(const char* name, const Tensor& tensor) const {
    call_.check(tensor.scalar_type() == ScalarType::Bool, name, " must be bool, got ",
                Described{tensor});
    return static_cast<const bool*>(call_.dense(name, checked(name, tensor), ScalarType::Bool));
  }

 private:
  static Codewords sizes_in(const Call& call, const char* name, const Tensor& first, int64_t dims) {
    call.check(first.dim() == dims && first.numel() > 0, name, " must have ", dims,
               " dimensions, none empty, got ", Described{first});
    return {first.size(0), first.size(1), first.size(2)};
  }

  Call& call_;
  Codewords codewords_;
};

constexpr int64_t kCandidates = FindRevivals::kCandidates;

// Returns next_idle, is_dead, candidates, candidate_errors and has_rows.
template <class Backend>
auto _find_revivals(const Tensor& hits, const Tensor& idle, const Tensor& errors,
                    const Tensor& ends, const Tensor& calls, const Maybe& places, double patience)
    -> std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> {
  Call call("_find_revivals", "hits", hits);
  const EachCodeword each(call, "hits", hits, 3);
  const Codewords& codewords = each.codewords();
  call.check_dims("errors", errors, 3, "[U, N, G]");
  call.check_width("errors", errors, codewords.groups, "the G of hits");
  const int64_t rows = errors.size(1);
  const auto integers = [&](const char* name, const Tensor& tensor, const char* layout,
                            const Shape& shape) {
    return call.int64(name, shaped(call, name, tensor, layout, shape));
  };
  const auto results = std::tuple{call.empty(each.shape(), ScalarType::Float),
                                  call.empty(each.shape(), ScalarType::Bool),
                                  call.empty(each.shape({kCandidates}), ScalarType::Long),
                                  call.empty(each.shape({kCandidates}), ScalarType::Float),
                                  call.empty({codewords.stages}, ScalarType::Float)};
  const auto& [next_idle, is_dead, candidates, candidate_errors, has_rows] = results;
  run<Backend>(call, find_revivals,
               FindRevivals{codewords,
                            {integers("ends", ends, "[N]", {rows}), rows, errors.size(0),
                             places ? integers("places", *places, "[S, 2]", {codewords.stages, 2})
                                    : nullptr},
                            each.floats("hits", hits),
                            each.floats("idle", idle),
                            call.float32("errors", errors),
                            integers("calls", calls, "[1]", {1}),
                            static_cast<float>(patience),
                            output_data<float>(next_idle),
                            output_data<bool>(is_dead),
                            output_data<int64_t>(candidates),
                            output_data<float>(candidate_errors),
                            output_data<float>(has_rows)});
  return results;
}

TORCHPQ_REGISTER(_find_revivals,
                 "(Tensor hits, Tensor idle, Tensor errors, Tensor ends, Tensor calls, Tensor? "
                 "places, float patience) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")

template <class Backend>
Tensor _aim_codewords(const Tensor& means, const Tensor& is_dead, const Tensor& candidates,
                      const Tensor& candidate_errors, const Tensor& inputs) {
  Call call("_aim_codewords", "means", means);
  const EachCodeword each(call, "means", means, 4);
  const int64_t dsub = means.size(3);
  call.check_dims("inputs", inputs, 3, "[U, N, G * d]");
  call.check_width("inputs", inputs, means.size(1) * dsub, "the G * d of means");
  Tensor targets = call.empty(shape_of(means), ScalarType::Float);
  run<Backend>(
      call, aim_codewords,
      AimCodewords{each.codewords(), dsub, call.float32("means", means),
                   each.flags("is_dead", is_dead),
                   call.int64("candidates", each.checked("candidates", candidates, {kCandidates})),
                   each.floats("candidate_errors", candidate_errors, {kCandidates}),
                   call.float32("inputs", inputs), inputs.size(0), inputs.size(1),
                   output_data<float>(targets)});
  return targets;
}

TORCHPQ_REGISTER(
    _aim_codewords,
    "(Tensor means, Tensor is_dead, Tensor candidates, Tensor candidate_errors, Tensor "
    "inputs) -> Tensor")

// Returns the next values, counts and idle.
template <class Backend>
auto _move_codewords(const Tensor& values, const Tensor& targets, const Tensor& counts,
                     const Tensor& hits, const Tensor& idle, const Tensor& is_dead,
                     const Tensor& has_rows, double weight, bool follows, bool is_cosine)
    -> std::tuple<Tensor, Tensor, Tensor> {
  Call call("_move_codewords", "values", values);
  const EachCodeword each(call, "values", values, 4);
  const int64_t dsub = values.size(3);
  const Tensor next_values = call.empty(shape_of(values), ScalarType::Float);
  const Tensor next_counts = call.empty(each.shape(), ScalarType::Float);
  const Tensor next_idle = call.empty(each.shape(), ScalarType::Float);
  run<Backend>(
      call, move_codewords,
      MoveCodewords{
          each.codewords(), dsub, call.float32("values", values),
          each.floats("targets", targets, {dsub}), each.floats("counts", counts),
          each.floats("hits", hits), each.floats("idle", idle), each.flags("is_dead", is_dead),
          call.float32("has_rows", shaped(call, "has_rows", has_rows, "[S]", {values.size(0)})),
          static_cast<float>(weight), follows, is_cosine, output_data<float>(next_values),
          output_data<float>(next_counts), output_data<float>(next_idle)});
  return {next_values, next_counts, next_idle};
}

TORCHPQ_REGISTER(
    _move_codewords,
    "(Tensor values, Tensor targets, Tensor counts, Tensor hits, Tensor idle, Tensor "
    "is_dead, Tensor has_rows, float weight, bool follows, bool is_cosine) -> (Tensor, "
    "Tensor, Tensor)")

// Its values, counts, idle and calls.
using Learned = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// The whole update of a process that learns alone: the means of each codeword's rows, and then the
// three ops above. `next` is dense, and may be `learned`.
template <class Backend>
void follow_rows(Call& call, const Learned& learned, const Learned& next, const Tensor& inputs,
                 const Tensor& clusters, const Tensor& errors, const Tensor& ends, double patience,
                 double weight, bool follows, bool is_cosine) {
  const auto& [values, counts, idle, calls] = learned;
  const EachCodeword each(call, "values", values, 4);
  const Codewords& codewords = each.codewords();
  const auto& [stages, groups, size] = codewords;
  call.check_dims("ends", ends, 1, "[N]");
  const int64_t rows = ends.size(0);
  const int64_t dsub = values.size(3);
  const Shape slices{stages, rows, groups};
  const float* seen = call.float32(
      "inputs", shaped(call, "inputs", inputs, "[S, N, G * d]", {stages, rows, groups * dsub}));

  const Tensor means = call.empty({groups, stages, size, dsub}, ScalarType::Float);
  const Tensor totals = call.empty({groups, stages, size}, ScalarType::Float);
  run<Backend>(
      call, centroid_means,
      CentroidMeans{{seen, Dtype::kFloat32},
                    stages * rows,
                    groups,
                    dsub,
                    stages * size,
                    call.int32("clusters", shaped(call, "clusters", clusters, "[S, N, G]", slices)),
                    nullptr,
                    output_data<float>(means),
                    output_data<float>(totals)});
  const bool is_by_stage = groups == 1 || stages == 1;
  const auto by_stage = [&](const Tensor& by_group) -> const float* {
    if (is_by_stage) return output_data<float>(by_group);
    return call.float32("values", torch::stable::transpose(by_group, 0, 1));
  };
  const float* hits = by_stage(totals);

  const auto& [next_values, next_counts, next_idle, next_calls] = next;
  const int64_t count = codewords.count();
  const FindRevivals revivals{
      codewords,
      {call.int64("ends", ends), rows, stages, nullptr},
      hits,
      each.floats("idle", idle),
      call.float32("errors", shaped(call, "errors", errors, "[S, N, G]", slices)),
      call.int64("calls", shaped(call, "calls", calls, "[1]", {1})),
      static_cast<float>(patience),
      call.scratch<float>(count),
      call.scratch<bool>(count),
      call.scratch<int64_t>(count * kCandidates),
      call.scratch<float>(count * kCandidates),
      call.scratch<float>(stages)};
  run<Backend>(call, find_revivals, revivals);
  auto* targets = call.scratch<float>(count * dsub);
  run<Backend>(call, aim_codewords,
               AimCodewords{codewords, dsub, by_stage(means), revivals.is_dead, revivals.candidates,
                            revivals.candidate_errors, seen, stages, rows, targets});
  run<Backend>(call, move_codewords,
               MoveCodewords{codewords, dsub, call.float32("values", values), targets,
                             each.floats("counts", counts), hits, revivals.next_idle,
                             revivals.is_dead, revivals.has_rows, static_cast<float>(weight),
                             follows, is_cosine, output_data<float>(next_values),
                             output_data<float>(next_counts), output_data<float>(next_idle),
                             revivals.calls, output_data<int64_t>(next_calls)});
}

template <class Backend>
Learned _follow_rows(const Tensor& values, const Tensor& counts, const Tensor& idle,
                     const Tensor& calls, const Tensor& inputs, const Tensor& clusters,
                     const Tensor& errors, const Tensor& ends, double patience, double weight,
                     bool follows, bool is_cosine) {
  Call call("_follow_rows", "values", values);
  const Shape each = EachCodeword(call, "values", values, 4).shape();
  Learned next{call.empty(shape_of(values), ScalarType::Float), call.empty(each, ScalarType::Float),
               call.empty(each, ScalarType::Float), call.empty({1}, ScalarType::Long)};
  follow_rows<Backend>(call, {values, counts, idle, calls}, next, inputs, clusters, errors, ends,
                       patience, weight, follows, is_cosine);
  return next;
}

TORCHPQ_REGISTER(
    _follow_rows,
    "(Tensor values, Tensor counts, Tensor idle, Tensor calls, Tensor inputs, Tensor "
    "clusters, Tensor errors, Tensor ends, float patience, float weight, bool follows, "
    "bool is_cosine) -> (Tensor, Tensor, Tensor, Tensor)")

// A step on a GPU waits for the host, and four copies would be a tenth of it.
template <class Backend>
void _follow_rows_in_place(const Tensor& values, const Tensor& counts, const Tensor& idle,
                           const Tensor& calls, const Tensor& inputs, const Tensor& clusters,
                           const Tensor& errors, const Tensor& ends, double patience, double weight,
                           bool follows, bool is_cosine) {
  Call call("_follow_rows_in_place", "values", values);
  for (const auto& [name, tensor] :
       {std::pair{"values", &values}, {"counts", &counts}, {"idle", &idle}}) {
    call.check(tensor->scalar_type() == ScalarType::Float, name, " must be float32, got ",
               Described{*tensor});
    call.in_place(name, *tensor);
  }
  call.check(calls.scalar_type() == ScalarType::Long, "calls must be int64, got ",
             Described{calls});
  const Learned learned{values, counts, idle, calls};
  follow_rows<Backend>(call, learned, learned, inputs, clusters, errors, ends, patience, weight,
                       follows, is_cosine);
}

TORCHPQ_REGISTER(
    _follow_rows_in_place,
    "(Tensor(a!) values, Tensor(b!) counts, Tensor(c!) idle, Tensor(d!) calls, Tensor inputs, "
    "Tensor clusters, Tensor errors, Tensor ends, float patience, float weight, bool follows, "
    "bool is_cosine) -> ()")

}  // namespace
}  // namespace torchpq::ops
