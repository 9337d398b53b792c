#include <vector>

#include "kernels/codec.h"
#include "kernels/cuda/encode/nearest_codeword.cuh"
#include "kernels/cuda/encode/streamed_codewords.cuh"
#include "kernels/cuda/pack.cuh"
#include "kernels/search.h"

namespace torchpq {
namespace cuda {
namespace {

constexpr int64_t kTileBytes = kScratchLimit / 8;  // of each buffer here; a search needs the rest

// Returns false if the sub-codebook is too wide or too large for this instantiation.
template <int kChunks>
bool try_nearest_codeword(CudaContext& context, Floats x, int64_t rows, const Codebook& book,
                          Labels labels) {
  const Device device = Device::current();
  const int64_t shared_bytes = NearestCodeword<kChunks>::shared_bytes(book);
  if (book.dsub > NearestCodeword<kChunks>::kMostDims || shared_bytes > device.block_shared_bytes)
    return false;
  bool fours = false;
  with_elements(x, [&](const auto* data) { fours = in_fours(data, book.dsub); });
  // Long blocks repay narrowing the codewords; short ones finish together.
  const int64_t share = ceil_div<int64_t>(rows * book.m, 16 * device.processors);
  const int64_t block_rows = round_up<int64_t>(std::min<int64_t>(share, 8192), Encoding::kThreads);
  launch(context, nearest_codeword_kernel<kChunks>,
         {book.m * ceil_div(rows, block_rows), Encoding::kThreads, shared_bytes},
         Encoding{x, rows, book, labels, block_rows, fours, Rounding(8 * kChunks)});
  return true;
}

bool is_read_in_place(Floats x, const Codebook& book) {
  return book.m == 1 && x.dtype == Dtype::kFloat32;
}

__global__ void gather_sub_vectors_kernel(Floats x, int64_t rows, Codebook book, int64_t sub,
                                          float* gathered) {
  for (int64_t i = grid_thread(); i < rows * book.dsub; i += grid_threads()) {
    gathered[i] = load_float(x, (i / book.dsub * book.m + sub) * book.dsub + i % book.dsub);
  }
}

__global__ void scatter_labels_kernel(const int64_t* nearest, int64_t rows, int64_t m, int64_t sub,
                                      Labels labels) {
  const int64_t row = grid_thread();
  if (row < rows) labels.set(row * m + sub, static_cast<uint32_t>(max(nearest[row], int64_t{0})));
}

// Hands the same memory out again after rewind(), so that a loop of kernels needs that of one.
class ReusedScratch final : public CudaContext {
 public:
  explicit ReusedScratch(CudaContext& context) : context_(context) {}
  CUstream_st* stream() const override { return context_.stream(); }
  void rewind() { next_ = 0; }

 private:
  void* allocate(int64_t bytes) override {
    if (next_ == blocks_.size()) blocks_.emplace_back();
    Block& block = blocks_[next_++];
    if (block.bytes < bytes) block = {context_.scratch<char>(bytes), bytes};
    return block.data;
  }

  struct Block {
    void* data = nullptr;
    int64_t bytes = 0;
  };

  CudaContext& context_;
  std::vector<Block> blocks_;
  size_t next_ = 0;
};

void search_codewords(CudaContext& context, const Assignment& job) {
  const TopK top{1, context.scratch<float>(job.rows), context.scratch<int64_t>(job.rows)};
  search(context, {job.x, job.rows, Metric::kL2, {job.count}, top},
         Points{{job.codewords, Dtype::kFloat32}, job.dim});
  launch(context, scatter_labels_kernel, thread_each(job.rows), top.indices, job.rows, job.m,
         job.sub, job.labels);
}

// Wide or large sub-codebooks take their turns.
void assign_each(ReusedScratch& context, Floats x, int64_t rows, const Codebook& book,
                 Labels labels) {
  const Device device = Device::current();
  for (int64_t sub = 0; sub < book.m; ++sub) {
    context.rewind();
    const auto* own = static_cast<const float*>(x.data);
    if (!is_read_in_place(x, book)) {
      float* gathered = context.scratch<float>(rows * book.dsub);
      launch(context, gather_sub_vectors_kernel, thread_each(rows * book.dsub), x, rows, book, sub,
             gathered);
      own = gathered;
    }
    const float* codewords = book.data + sub * book.ksub * book.dsub;
    const Assignment job{own, rows, codewords, book.ksub, book.dsub, labels, book.m, sub};
    if (suits_streaming(device, job))
      stream_codewords(context, device, job);
    else
      search_codewords(context, job);
  }
}

template <int... kChunks>
bool try_each_width(CudaContext& context, Floats x, int64_t rows, const Codebook& book,
                    Labels labels) {
  return (try_nearest_codeword<kChunks>(context, x, rows, book, labels) || ...);
}

void encode(CudaContext& context, const PqEncode& args) {
  const Codebook& book = args.codebook;
  const bool packs = args.format.bits != 8 && args.format.bits != 32;
  constexpr int64_t kRowWords = 8;  // the most that finding a row's codeword takes
  const int64_t gathered = is_read_in_place(args.x, book) ? 0 : book.dsub;
  const int64_t most_rows =
      std::max<int64_t>(kTileBytes / (4 * std::max(book.m, gathered + kRowWords)), 1);
  const int64_t tile_rows = ceil_div(args.rows, ceil_div(args.rows, most_rows));
  int32_t* unpacked = packs ? context.scratch<int32_t>(tile_rows * book.m) : nullptr;
  ReusedScratch reused(context);
  for (int64_t first = 0; first < args.rows; first += tile_rows) {
    const int64_t rows = std::min(tile_rows, args.rows - first);
    Floats x = args.x;
    with_elements(args.x, [&](const auto* data) { x.data = data + first * book.dim(); });
    uint8_t* codes = args.codes + first * args.format.bytes();
    const Labels labels{packs ? static_cast<void*>(unpacked) : codes, args.format.bits == 8};
    if (!try_each_width<1, 2, 3, 5, 9>(context, x, rows, book, labels))
      assign_each(reused, x, rows, book, labels);
    if (packs) pack(context, unpacked, rows, args.format, codes);
  }
}

}  // namespace
}  // namespace cuda

void pq_encode(CudaContext& context, const PqEncode& args) { cuda::encode(context, args); }

}  // namespace torchpq
