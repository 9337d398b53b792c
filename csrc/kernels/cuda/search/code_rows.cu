#include "kernels/cuda/search/code_rows.cuh"

namespace torchpq::cuda {
namespace {

enum class CodeAccess { kBytesSharedTable, kBytesGlobalTable, kAnyBits };

// product_scan.cuh describes the interface. The table is (pieces a row, 2^bits, kPiece).
template <int kPiece, CodeAccess kAccess>
class CodeRows {
  static constexpr int kPerChunk = 8 / kPiece;
  static constexpr bool kBytes = kAccess != CodeAccess::kAnyBits;
  using Piece =
      std::conditional_t<kPiece == 8, uint4, std::conditional_t<kPiece == 4, uint2, uint32_t>>;
  using ChunkCodes =
      std::conditional_t<kPiece == 8, uint8_t, std::conditional_t<kPiece == 4, uint16_t, uint32_t>>;

 public:
  using Fetched = std::conditional_t<kBytes, uint32_t, Words::Window>;

  static bool can_read_bytes(const Codes& codes, const NarrowLayout& layout) {
    return layout.bits == 8 && codes.bytes % kPerChunk == 0 && aligned(codes.data, kPerChunk);
  }

  CodeRows(const Codes& codes, const NarrowLayout& layout, const __half* table, bool in_shared)
      : codes_(codes),
        bits_(layout.bits),
        count_(layout.codes),
        by_pieces_(layout.padding.padded_width / kPiece),
        shared_vectors_(in_shared ? static_cast<int>(layout.table_bytes() / sizeof(uint4)) : 0),
        table_(reinterpret_cast<const Piece*>(table)) {}

  __device__ void open(void* shared) {
    if constexpr (!kBytes) codes_.open();

    for (int i = threadIdx.x; i < shared_vectors_; i += blockDim.x) {
      __pipeline_memcpy_async(static_cast<uint4*>(shared) + i,
                              reinterpret_cast<const uint4*>(table_) + i, sizeof(uint4));
    }
    __pipeline_commit();
    __pipeline_wait_prior(0);
    if (kAccess == CodeAccess::kBytesSharedTable || (!kBytes && shared_vectors_ > 0))
      table_ = static_cast<const Piece*>(shared);
  }

  // Past the last code any will do: the table is zero there.
  __device__ Fetched fetch(uint32_t row, int chunk) const {
    const int64_t start = int64_t{row} * static_cast<uint32_t>(codes_.bytes);
    if constexpr (kBytes) {
      const uint8_t* column = codes_.data + min(first_code(chunk), count_ - kPerChunk);
      return __ldg(reinterpret_cast<const ChunkCodes*>(column + start));
    } else {
      return codes_.words.window(8 * start + min(first_code(chunk), count_ - 1) * bits_);
    }
  }

  __device__ uint4 decode(Fetched fetched, int chunk) const {
    const int bits = kBytes ? 8 : bits_;
    uint32_t packed;
    if constexpr (kBytes)
      packed = fetched;
    else
      packed = fetched.bits();
    union {
      uint4 whole;
      Piece pieces[kPerChunk];
    } decoded;
#pragma unroll
    for (int i = 0; i < kPerChunk; ++i) {
      const int code = packed >> i * bits & ((1 << bits) - 1);
      const Piece* source = table_ + ((kPerChunk * chunk + i) << bits) + code;
      decoded.pieces[i] = kAccess == CodeAccess::kBytesGlobalTable ? __ldg(source) : *source;
    }
    return decoded.whole;
  }

 private:
  __device__ int first_code(int chunk) const {
    return kPiece == 8 ? by_pieces_.divide(chunk) : kPerChunk * chunk;
  }

  Codes codes_;
  int bits_;
  int count_;
  Divider by_pieces_;
  int shared_vectors_;
  const Piece* table_;
};

template <int kPiece>
void scan_pieces(CudaContext& context, const ProductScan& scan, const Codes& codes,
                 const NarrowLayout& layout, const __half* table, const FloatBound& bound) {
  using AnyBits = CodeRows<kPiece, CodeAccess::kAnyBits>;
  using SharedTable = CodeRows<kPiece, CodeAccess::kBytesSharedTable>;
  using GlobalTable = CodeRows<kPiece, CodeAccess::kBytesGlobalTable>;
  const bool in_shared = scan.workspace.plan.table_in_shared;
  if (!AnyBits::can_read_bytes(codes, layout)) {
    scan_products(context, scan, AnyBits(codes, layout, table, in_shared), bound);
  } else if (in_shared) {
    scan_products(context, scan, SharedTable(codes, layout, table, in_shared), bound);
  } else {
    scan_products(context, scan, GlobalTable(codes, layout, table, in_shared), bound);
  }
}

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

const __half* narrow_codebook(CudaContext& context, const Codebook& book,
                              const NarrowLayout& layout, const Frame& frame) {
  const int64_t halves = layout.table_bytes() / sizeof(__half);
  __half* table = context.scratch<__half>(halves);
  launch(context, narrow_codebook_kernel, thread_each(halves), book, layout, frame, layout.piece(),
         table);
  return table;
}

void scan_code_products(CudaContext& context, const ProductScan& scan, const Codes& codes,
                        const NarrowLayout& layout, const __half* table, const FloatBound& bound) {
  switch (layout.piece()) {
    case 2:
      return scan_pieces<2>(context, scan, codes, layout, table, bound);
    case 4:
      return scan_pieces<4>(context, scan, codes, layout, table, bound);
    default:
      return scan_pieces<8>(context, scan, codes, layout, table, bound);
  }
}

}  // namespace torchpq::cuda
