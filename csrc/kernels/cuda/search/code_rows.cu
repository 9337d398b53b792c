#include "kernels/cuda/search/code_rows.cuh"

namespace torchpq::cuda {
namespace {

// A thread a half. They fill whole blocks: a step has 32, for each of at least 8 codewords.
__global__ void narrow_codebook_kernel(const __grid_constant__ Codebook book,
                                       const __grid_constant__ NarrowLayout layout,
                                       const __grid_constant__ Frame frame, int piece,
                                       __half* table) {
  const float scale = frame.find_scale();
  const int index = static_cast<int>(grid_thread()), entry = index / piece;
  const int position = (entry >> layout.bits) * piece + index % piece,
            dim = frame.padding.source(position);
  float value = 0;
  if (dim >= 0) {
    const int dsub = static_cast<int>(book.dsub), sub = dim / dsub;
    const int code = entry >> sub % layout.merged * (layout.bits / layout.merged) & (book.ksub - 1);
    value =
        (book.data[(sub * book.ksub + code) * dsub + dim % dsub] - frame.centre[position]) * scale;
  }
  table[index] = __float2half_rn(value);
}

}  // namespace

CodeRows::CodeRows(CudaContext& context, const Codebook& book, const Codes& codes,
                   const NarrowLayout& layout, const Frame& frame)
    : codes_(codes),
      bits_(layout.bits),
      count_(layout.count),
      piece_(layout.piece()),
      by_pieces_(layout.padding.padded_width / piece_),
      in_bytes_(layout.in_bytes(codes, piece_)),
      table_chunks_(static_cast<int>(layout.table_bytes() / 16)) {
  const int64_t halves = layout.table_bytes() / sizeof(__half);
  auto* table = context.scratch<__half>(halves);
  table_ = reinterpret_cast<const uint4*>(table);
  launch(context, narrow_codebook_kernel, thread_each(halves), book, layout, frame, piece_, table);
}

}  // namespace torchpq::cuda
