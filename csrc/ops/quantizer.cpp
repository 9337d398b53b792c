// The ops that quantize a VectorQuantizer's rows.
#include "kernels/quantizer.h"

#include "kernels/codec.h"
#include "kernels/rowwise.h"
#include "ops/backends.h"
#include "ops/shapes.h"

namespace torchpq::ops {
namespace {

using Maybe = std::optional<Tensor>;

// Returns quantized, indices, clusters, errors, inputs, slope and is_usable, as in FinishStage.
// `inputs` is what each stage saw. With kept = 1 it is only the last stage's, to save memory.
template <class Backend>
auto _quantize_stages(const Tensor& x, const Tensor& codebooks, const Maybe& mask, bool is_cosine,
                      int64_t kept)
    -> std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> {
  Call call("_quantize_stages", "x", x);
  call.check_dims("x", x, 2, "[N, G * d]");
  call.check(codebooks.dim() == 4 && codebooks.numel() > 0 &&
                 codebooks.size(0) * codebooks.size(2) <= INT32_MAX,
             "codebooks must have shape [S, G, C, d] with 1 <= S * C < 2**31, got ",
             Described{codebooks});
  const int64_t stages = codebooks.size(0);
  const int64_t rows = x.size(0);
  Codebook book{call.float32("codebooks", codebooks), codebooks.size(1), codebooks.size(2),
                codebooks.size(3)};
  const int64_t dim = book.dim();
  call.check_width("x", x, dim, "the codebooks' G * d");
  call.check(kept == 1 || kept == stages, "kept must be 1 or ", stages, ", got ", kept);
  const Floats values = call.floats("x", x);
  const bool* allowed = call.mask(mask, rows);

  const auto results = std::tuple{call.empty({rows, dim}, ScalarType::Float),
                                  call.empty({rows, stages * book.m}, ScalarType::Long),
                                  call.empty({stages, rows, book.m}, ScalarType::Int),
                                  call.empty({stages, rows, book.m}, ScalarType::Float),
                                  call.empty({kept, rows, dim}, ScalarType::Float),
                                  call.empty({rows, dim}, ScalarType::Float),
                                  call.empty({rows}, ScalarType::Bool)};
  if (rows == 0) return results;
  const auto& [quantized, indices, clusters, errors, inputs, slope, is_usable] = results;
  float* all_seen = output_data<float>(inputs);
  const auto seen_by = [&](int64_t stage) { return all_seen + stage % kept * rows * dim; };
  auto* apart = is_cosine ? call.scratch<float>(rows * dim) : nullptr;
  const auto left_for = [&](int64_t stage) { return is_cosine ? apart : seen_by(stage); };
  auto* squares = call.scratch<float>(rows);
  auto* labels = call.scratch<int32_t>(rows * book.m);

  const StartStages start{values,     rows, dim, allowed, squares, output_data<bool>(is_usable),
                          left_for(0)};
  run<Backend>(call, l2norm, L2norm{values, rows, dim, true, squares});
  run<Backend>(call, start_stages, start);
  for (int64_t stage = 0; stage < stages; ++stage, book.data += book.ksub * dim) {
    float* seen = seen_by(stage);
    if (is_cosine) run<Backend>(call, normalize, Normalize{apart, rows * book.m, book.dsub, seen});
    run<Backend>(
        call, pq_encode,
        PqEncode{
            {seen, Dtype::kFloat32}, rows, book, {book.m, 32}, reinterpret_cast<uint8_t*>(labels)});
    run<Backend>(call, finish_stage,
                 FinishStage{start, stage, stages, book, labels, seen, left_for(stage),
                             stage + 1 < stages ? left_for(stage + 1) : nullptr,
                             output_data<float>(quantized), output_data<float>(slope),
                             output_data<int64_t>(indices),
                             output_data<int32_t>(clusters) + stage * rows * book.m,
                             output_data<float>(errors) + stage * rows * book.m});
  }
  return results;
}

TORCHPQ_REGISTER(_quantize_stages,
                 "(Tensor x, Tensor codebooks, Tensor? mask, bool is_cosine, int kept) -> (Tensor, "
                 "Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)")

// Returns ends, loss and rate.
template <class Backend>
auto _summarize_stages(const Tensor& errors, const Tensor& is_usable, int64_t dim, double weight)
    -> std::tuple<Tensor, Tensor, Tensor> {
  Call call("_summarize_stages", "errors", errors);
  call.check(errors.dim() == 3 && errors.size(0) >= 1,
             "errors must have shape [S, N, G] with S >= 1, got ", Described{errors});
  call.check(dim >= 1 && dim <= INT32_MAX, "dim must be 1 to ", INT32_MAX, ", got ", dim);
  call.check(is_usable.scalar_type() == ScalarType::Bool, "is_usable must be bool, got ",
             Described{is_usable});
  const int64_t rows = errors.size(1);
  const void* flags = call.dense("is_usable", shaped(call, "is_usable", is_usable, "[N]", {rows}),
                                 ScalarType::Bool);
  const auto results =
      std::tuple{call.empty({rows}, ScalarType::Long), call.empty({}, ScalarType::Float),
                 call.empty({}, ScalarType::Float)};
  const auto& [ends, loss, rate] = results;
  run<Backend>(call, summarize_stages,
               SummarizeStages{call.float32("errors", errors), errors.numel(),
                               static_cast<const bool*>(flags), rows, errors.size(0) * dim,
                               static_cast<float>(weight), output_data<int64_t>(ends),
                               output_data<float>(loss), output_data<float>(rate)});
  return results;
}

TORCHPQ_REGISTER(
    _summarize_stages,
    "(Tensor errors, Tensor is_usable, int dim, float weight) -> (Tensor, Tensor, Tensor)")

}  // namespace
}  // namespace torchpq::ops
