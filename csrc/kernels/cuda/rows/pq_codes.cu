// Rows that are stored as product-quantization codes.
#include <tuple>

#include "kernels/cuda/search/cosine.cuh"
#include "kernels/cuda/search/driver.cuh"
#include "kernels/cuda/search/float_bound.cuh"
#include "kernels/cuda/tables.cuh"

namespace torchpq::cuda {

// Gathers each row's codewords from the codebook: for scattered rows, and for tables that do not
// fit.
struct CodewordScorer : Scorer {
  static constexpr int kResidentBlocks = 1;

  FloatQueries queries;
  const float* codebook;
  Codes codes;
  uint32_t dsub;
  Divider by_dsub;
  bool fours;
  int lanes;

  CodewordScorer(const FloatQueries& queries, const Codebook& book, const Codes& codes)
      : queries(queries),
        codebook(book.data),
        codes(codes),
        dsub(static_cast<uint32_t>(book.dsub)),
        by_dsub(dsub),
        fours(queries.in_fours() && in_fours(book.data, dsub)),
        lanes(lanes_for_row(queries.dim, fours)) {}

  __device__ void open() { codes.open(); }

  __device__ Grade grade(int64_t query, int list, uint32_t row, int rows) const {
    constexpr int kPieces = QueryPart<1>::kPieces;
    prefetch_line(codes.data + int64_t{row} * codes.bytes);
    return grade_rows(queries, query, rows, lanes, fours, [&](const auto& part) {
      uint32_t subs[kPieces];
      const float* in_first_codeword[kPieces];
      for (int i = 0; i < kPieces; ++i) {
        subs[i] = by_dsub.divide(part.dims[i]);
        in_first_codeword[i] =
            codebook + (uint64_t{subs[i] * dsub} << codes.bits) + (part.dims[i] - subs[i] * dsub);
      }
      return [=, this, &part](int holder) {
        const uint32_t own = __shfl_sync(kAllLanes, row, holder);
        uint32_t found[kPieces];
        codes.gather(found, [&](int) { return own; }, [&](int i) { return subs[i]; });
        const float* centroid = queries.at(query, __shfl_sync(kAllLanes, list, holder)).centroid;
        return part.score(centroid, queries.metric, [&](int i) {
          return reinterpret_cast<const float*>(
              reinterpret_cast<const char*>(in_first_codeword[i]) +
              uint64_t{found[i]} * (4 * dsub));
        });
      };
    });
  }
};

// Looks codes up in an ADC table in shared memory. For l2 each list has its own table; for ip the
// lists share one, and the centroid's product is added.
template <class Table>
struct TableScorer : Scorer {
  FloatQueries queries;
  Table table;
  Codes codes;
  float centroid_score = 0;
  int first_entry;  // in shared memory. open() sets it, so that the compiler sees a constant.

  TableScorer(const FloatQueries& queries, const Codebook& book, const Codes& codes)
      : queries(queries), table(book, queries.values, queries.centroids), codes(codes) {}

  __host__ __device__ int shared_bytes() const {
    return round_up<int>(table.entries() * sizeof(float), 16);
  }

  __device__ void open() { codes.open(), first_entry = 0; }
  __device__ void use_shared_from(int byte) { first_entry = byte / sizeof(float); }
  __device__ float* entries() const { return dynamic_shared<float>() + first_entry; }

  // No further than the L2 cache: L1 barely holds the codebook.
  __device__ void send_for(uint32_t row) const { prefetch_to_l2(codes.data + codes.start_of(row)); }
  __device__ void prefetch(RowRange rows) const {
    const int64_t byte = rows.begin * codes.bytes + 128 * threadIdx.x;
    if (byte < rows.end * codes.bytes) prefetch_to_l2(codes.data + byte);
  }

  __device__ __forceinline__ void enter(int64_t query, int list, bool new_query) {
    Query own = queries.at(query, list);
    if (queries.metric == Metric::kIp && own.centroid) {
      const float* centroid = own.centroid;
      own.centroid = nullptr;
      centroid_score = score_row<1>(own, centroid, 0, queries.dim, kWarp);
      if (!new_query) return;
    }
    table.build(own, entries());
    __syncthreads();
  }

  __device__ Grade grade(int64_t, int, uint32_t row, int) const {
    return queries.grade(centroid_score + Table::look_up(entries(), codes, row));
  }
};

// Codes of 1, 2 or 4 bits are read a byte at a time, as indices into the product of their
// codebooks. Codewords are padded to a power of two or a multiple of 8, and the table to whole
// steps.
struct NarrowLayout {
  int merged;  // sub-quantizers to one code
  int bits;
  int count;  // of codes in a row
  Padding padding;

  NarrowLayout(const Codebook& book, const Codes& codes)
      : merged(8 % codes.bits == 0 ? 8 / codes.bits : 1),
        bits(codes.bits * merged),
        count(ceil_div(codes.m, merged)),
        padding(static_cast<int>(book.dim()), static_cast<int>(book.dsub) * merged,
                padded_width(codes, static_cast<int>(book.dsub) * merged)) {}

  // Halves to one gather.
  int piece() const { return std::min(padding.padded_width, 8); }
  int64_t table_bytes() const { return padding.steps() * kStepBytes << bits; }

  // Whether the codes of a chunk of such pieces are one aligned load.
  bool in_bytes(const Codes& codes, int piece) const {
    return bits == 8 && codes.bytes % (8 / piece) == 0 && aligned(codes.data, 8 / piece);
  }

 private:
  // Otherwise they must lie within 32 bits.
  int padded_width(const Codes& codes, int width) const {
    if (width == 1 && in_bytes(codes, 1)) return 1;
    return width <= 2 && bits <= 8 ? 2 : width <= 4 ? 4 : round_up(width, 8);
  }
};

// A thread a half. They fill whole blocks: a step has 32, for each of at least 8 codewords.
__global__ void narrow_codebook_kernel(const __grid_constant__ Codebook book,
                                       const __grid_constant__ NarrowLayout layout,
                                       const __grid_constant__ Frame frame, int piece,
                                       __half* table) {
  const float scale = frame.find_scale();
  const int blocks = gridDim.x / frame.centres, zone = blockIdx.x / blocks;
  const int index = blockIdx.x % blocks * blockDim.x + threadIdx.x, entry = index / piece;
  const int position = (entry >> layout.bits) * piece + index % piece,
            dim = frame.padding.source(position);
  float value = 0;
  if (dim >= 0) {
    const int dsub = static_cast<int>(book.dsub), sub = dim / dsub;
    const int code = entry >> sub % layout.merged * (layout.bits / layout.merged) & (book.ksub - 1);
    value = (book.data[(sub * book.ksub + code) * dsub + dim % dsub] -
             frame.centre_of(zone)[position]) *
            scale;
  }
  table[grid_thread()] = __float2half_rn(value);
}

// An unsigned type of this size.
template <int kBytes>
using Bytes =
    std::tuple_element_t<std::countr_zero<unsigned>(kBytes),
                         std::tuple<uint8_t, uint16_t, uint32_t, unsigned long long, uint4>>;

// Decodes codes for the tensor cores. Each centre of the frame has a table (pieces a row, 2^bits,
// piece).
class CodeRows {
 public:
  // Launches the kernel that makes the table: the codebook in the frame, as float16.
  CodeRows(CudaContext& context, const Codebook& book, const Codes& codes,
           const NarrowLayout& layout, const Frame& frame)
      : codes_(codes),
        bits_(layout.bits),
        count_(layout.count),
        piece_(layout.piece()),
        by_pieces_(layout.padding.padded_width / piece_),
        in_bytes_(layout.in_bytes(codes, piece_)),
        table_chunks_(static_cast<int>(layout.table_bytes() / 16)),
        is_zoned_(frame.centres > 1) {
    const int64_t halves = frame.centres * layout.table_bytes() / sizeof(__half);
    auto* tables = context.scratch<__half>(halves);
    table_ = tables_ = reinterpret_cast<const uint4*>(tables);
    launch(context, narrow_codebook_kernel, thread_each(halves), book, layout, frame, piece_,
           tables);
  }

  __device__ void open() { codes_.open(); }

  __device__ const uint4* table_of(int list) const {
    return tables_ + (is_zoned_ ? list * table_chunks_ : 0);
  }
  __device__ void decode_from(const uint4* table) { table_ = table; }

  __device__ void enter(int list, uint4* memory, bool is_new) {
    const uint4* own = table_of(list);
    table_ = memory != nullptr ? memory : own;
    if (memory == nullptr || !is_new) return;
    for (int i = threadIdx.x; i < table_chunks_; i += blockDim.x) memory[i] = own[i];
  }

  __device__ void prefetch(int row) const { prefetch_line(codes_.data + codes_.start_of(row)); }

  template <class Body>
  __device__ __forceinline__ void with_decoder(const Body& body) const {
    if (piece_ == 1) return body(Decoder<1, true>{*this});
    if (in_bytes_) return with_piece<true>(body);
    with_piece<false>(body);
  }

 private:
  // kBytes: a chunk's codes are one aligned load.
  template <int kPiece, bool kBytes>
  struct Decoder {
    static constexpr int kPerChunk = 8 / kPiece;
    using Gathered = Bytes<2 * kPiece>;
    using Packed = Bytes<std::max(kPerChunk, 4)>;

    const CodeRows& rows;

    // Past the last code any will do: the table is zero there.
    __device__ Packed fetch(int row, int chunk) const {
      const int64_t start = rows.codes_.start_of(row);
      const int first = kPiece == 8 ? rows.by_pieces_.divide(chunk) : kPerChunk * chunk;
      if (!kBytes)
        return rows.codes_.words.window(8 * start + min(first, rows.count_ - 1) * rows.bits_);
      const uint32_t offset = min(first, rows.count_ - kPerChunk);
      return __ldg(reinterpret_cast<const Bytes<kPerChunk>*>(rows.codes_.data + offset + start));
    }

    __device__ uint4 decode(Packed packed, int chunk) const {
      const auto* table = reinterpret_cast<const Gathered*>(rows.table_);
      union {
        uint4 whole;
        Gathered pieces[kPerChunk];
      } decoded;
#pragma unroll
      for (int i = 0; i < kPerChunk; ++i) {
        if constexpr (kBytes) {
          // One instruction puts the code in the low byte of its entry.
          const uint32_t entry =
              __byte_perm(packed >> i / 4 * 32, kPerChunk * chunk << 8, 0x7650 + i % 4);
          decoded.pieces[i] = (table + entry)[i << 8];
        } else {
          const uint32_t code = packed >> i * rows.bits_ & ((1 << rows.bits_) - 1);
          decoded.pieces[i] = table[((kPerChunk * chunk + i) << rows.bits_) + code];
        }
      }
      return decoded.whole;
    }
  };

  template <bool kBytes, class Body>
  __device__ __forceinline__ void with_piece(const Body& body) const {
    if (piece_ == 2) return body(Decoder<2, kBytes>{*this});
    if (piece_ == 4) return body(Decoder<4, kBytes>{*this});
    body(Decoder<8, kBytes>{*this});
  }

  Codes codes_;
  int bits_;
  int count_;
  int piece_;
  Divider by_pieces_;
  bool in_bytes_;
  int table_chunks_;
  bool is_zoned_;
  const uint4* tables_;
  const uint4* table_;  // the item's
};

struct CodeKind {
  const Job& job;
  FloatQueries queries;
  std::optional<FloatQueries> origin;
  Codebook book;
  Codes codes;
  NarrowLayout layout;
  bool banked;
  bool by_table;
  RowCosts costs;
  double rival_cycles;

  CodeKind(const Job& job, const Search& args, const PqCodes& rows)
      : job(job),
        queries(args, rows.codebook.dim()),
        origin(origin_for(job.context, queries)),
        book(rows.codebook),
        codes(rows.codes, args.lists.rows, rows.format),
        layout(book, codes),
        banked(BankedTable::suits(book, codes)) {
    RowCosts direct = codeword_costs(), tabled = with_table(direct);
    if (origin) direct = for_cosine(direct), tabled = for_cosine(tabled);
    const int64_t table_bytes =
        tabled.adc_bytes + ExactScan::shared_bytes(job.problem, ExactScan::kSmallestRound);
    by_table = table_bytes <= job.device.block_shared_bytes &&
               exact_scan_cycles(job.problem, tabled) < exact_scan_cycles(job.problem, direct);
    costs = by_table ? tabled : direct;
    rival_cycles =
        layout.table_bytes() <= kScratchLimit / 4 ? exact_scan_cycles(job.problem, costs) : 0;
    // Each list that a query's own conditions add costs the exact scan a table. How many they add,
    // only the device will know.
    if (job.problem.lists.is_widened() && job.problem.conditions.count > 0) rival_cycles *= 4;
  }

  void with_scorer(bool, const auto& body) const {
    with_maker(by_table, [&](const auto& scorer_of) {
      with_any_metric(queries, origin, scorer_of, [&](const auto& scorer) { body(costs, scorer); });
    });
  }

  void with_direct_scorer(const auto& body) const {
    with_any_metric(
        queries, origin, [&](const auto& of) { return CodewordScorer(of, book, codes); }, body);
  }

  void with_estimates(const BoundedPlan& plan, const auto& body) const {
    const Sample sample{{book.data, Dtype::kFloat32}, book.ksub, static_cast<int>(book.dsub)};
    NarrowedQueries narrowed(job, plan, queries, sample, layout.padding, layout.table_bytes());
    const CodeRows rows(job.context, book, codes, layout, narrowed.frame);
    with_maker(by_table, [&](const auto& scorer_of) {
      if (origin) narrowed.lengths = measure_rows(job, scorer_of(*origin));
    });
    with_maker(plan.rescoring.by_table, [&](const auto& scorer_of) {
      with_any_metric(queries, origin, scorer_of,
                      [&](const auto& scorer) { body(narrowed, rows, scorer); });
    });
  }

 private:
  // Calls body with a function from queries to their scorer.
  void with_maker(bool has_table, const auto& body) const {
    if (!has_table) return body([&](const auto& of) { return CodewordScorer(of, book, codes); });
    if (banked)
      return body([&](const auto& of) { return TableScorer<BankedTable>(of, book, codes); });
    body([&](const auto& of) { return TableScorer<PlainTable>(of, book, codes); });
  }

  RowCosts codeword_costs() const {
    const int64_t steps = layout.padding.steps();
    const double row = 4 + book.m / 2.0 + book.dim() * (book.dsub % 4 == 0 ? 0.25 : 0.6);
    // A table beyond the L1 cache is slow to decode from. With lists that evens out, as the exact
    // scan's price ignores that the long ones are probed most.
    const bool is_slow =
        job.problem.lists.flat() && layout.table_bytes() > job.device.block_shared_bytes;
    return {.exact_row = row,
            .exact_list = 100,
            .rescore_row = row,
            .decode_row = 2 + (is_slow ? 7.0 : 3.0) * steps,
            .steps = steps,
            .vector_per_pair = queries.vector_per_pair(job.problem.lists),
            .table_bytes = layout.table_bytes()};
  }

  RowCosts with_table(RowCosts costs) const {
    costs.adc_bytes = round_up<int64_t>(book.m * book.ksub * sizeof(float), 16);
    const double table = book.ksub * book.dim() / 12.0;
    costs.adc_cycles = table;
    costs.exact_row = 0.5 + book.m * (banked || book.ksub <= kWarp ? 0.06 : 0.125);
    costs.exact_list = 800 + table / (queries.metric == Metric::kL2 || origin
                                          ? 1
                                          : std::max<int64_t>(job.problem.lists.usual_probes(), 1));
    // A large table leaves little room for other blocks and for the L1 cache.
    if (3 * costs.adc_bytes > job.device.block_shared_bytes) {
      costs.exact_row *= 1.5;
      costs.exact_list *= 1.5;
    }
    return costs;
  }
};

}  // namespace torchpq::cuda

void torchpq::search(CudaContext& context, const Search& args, const PqCodes& rows) {
  cuda::drive<cuda::CodeKind>(context, args, rows, rows.codebook.dim());
}
