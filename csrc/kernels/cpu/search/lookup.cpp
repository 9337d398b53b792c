#include "kernels/cpu/search/lookup.h"

#include "kernels/cpu/codes.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// A query's cost for each codeword, less the least of its sub-quantizer, in bytes.
class ByteTable {
 public:
  ByteTable(const Codebook& book, const CodewordLanes& codewords)
      : book_(book),
        codewords_(codewords),
        costs_(book.m * codewords.vectors()),
        least_(book.m),
        bytes_(book.m * stride()) {}

  int64_t stride() const { return codewords_.vectors() * kLanes; }
  const uint8_t* bytes() const { return bytes_.data(); }

  [[gnu::flatten]] void set(Metric metric, const float* query) {
    const float sign = metric == Metric::kL2 ? 1 : -1;
    F32 spreads{};
    floor_ = 0;
    for (int64_t sub = 0; sub < book_.m; ++sub) {
      F32* costs = &costs_[sub * codewords_.vectors()];
      F32 low = splat(kInfinity);
      F32 high = splat(-kInfinity);
      codewords_.score(metric, sub, query + sub * book_.dsub, [&](int64_t vector, F32 scores) {
        costs[vector] = scores * sign;
        low = lesser(scores * sign, low);
        high = greater(scores * sign, high);
      });
      least_[sub] = reduce(low, lesser);
      floor_ += least_[sub];
      spreads = greater(high - least_[sub], spreads);
    }
    spread_ = reduce(spreads, greater);
    span_ = kNan;
  }

  // Whether any row at all can cost at most `ceiling`.
  bool admits(double ceiling) const { return !(ceiling < floor_); }

  // Makes the bytes tell apart the costs that matter under `ceiling`, unless they still do. A cost
  // beyond their span rules a row out by itself.
  void focus(double ceiling) {
    const auto span =
        static_cast<float>(std::clamp(lesser(ceiling - floor_, spread_), 0x1p-100, 0x1p127));
    if (span > 0.7F * span_ && span <= span_) return;
    span_ = span;
    scale_ = 254 / span;
    const int64_t vectors = codewords_.vectors();
    const F32* costs = costs_.data();
    uint8_t* to = bytes_.data();
    const F32 scale = splat(scale_);
    for (int64_t sub = 0; sub < book_.m; ++sub) {
      const F32 least = splat(least_[sub]);
      for (int64_t vector = 0; vector < vectors; ++vector, to += kLanes) {
        const I32 levels = to_int(lesser((*costs++ - least) * scale, splat(255.0F)));
        store(to, to_bytes(levels));
      }
    }
  }

  // The largest sum of bytes of a row that costs at most `ceiling`.
  double limit(double ceiling) const { return (ceiling - floor_) * scale_ * (1 + 0x1p-21); }

 private:
  const Codebook& book_;
  const CodewordLanes& codewords_;
  Buffer<F32> costs_;      // (m, vectors)
  Buffer<float> least_;    // (m)
  Buffer<uint8_t> bytes_;  // (m, stride)
  double floor_ = 0;       // the sum of least_
  double spread_ = 0;      // the most that a cost exceeds its least
  float span_ = kNan;
  float scale_ = 0;
};

// Each further bit doubles the lookups in a vector. Beyond this many, scalar loads are faster.
constexpr int kMaxShuffledBits = kLookupBits > 0 ? kLookupBits + 3 : 0;

// Up to 8 bits of each row, from the transposed bytes of a block.
U8 bits_at(const U8* columns, uint64_t first, auto bits) {
  const U8* column = columns + first / 8;
  const uint64_t shift = first % 8;
  U8 codes = std::bit_cast<U8>(std::bit_cast<U16>(column[0]) >> shift);
  if (shift + bits > 8) {
    const auto own = static_cast<uint8_t>(0xff >> shift);
    const U8 next = std::bit_cast<U8>(std::bit_cast<U16>(column[1]) << (8 - shift));
    codes = (codes & own) | (next & static_cast<uint8_t>(~own));
  }
  const auto wanted = static_cast<uint8_t>((1 << bits) - 1);
  return codes & wanted;
}

// The entries that the rows of a block name in the table of one sub-quantizer.
U8 entries_of(const U8* columns, uint64_t sub, auto bits, const uint8_t* table) {
  if (bits <= kLookupBits) {
    return lookup(table, bits == 8 ? columns[sub] : bits_at(columns, sub * bits, bits), bits);
  }
  const int page_bits = std::max<int>(bits - kLookupBits, 0);
  const U8 low = bits_at(columns, sub * bits, Constant<kLookupBits>{});
  const U8 pages = bits_at(columns, sub * bits + kLookupBits, page_bits);
  U8 entries = lookup(table, low, kLookupBits);
  for (int page = 1; page < 1 << page_bits; ++page) {
    const U8 own = lookup(table + (page << kLookupBits), low, kLookupBits);
    entries = pages == static_cast<uint8_t>(page) ? own : entries;
  }
  return entries;
}

class LookupScanner final : public Scanner {
 public:
  LookupScanner(const VectorSearch& search, const PqSearch& args, const CodewordLanes& codewords,
                const float* reach)
      : search_(search),
        format_(args.format),
        reach_(reach),
        scorer_(search.points.scorer()),
        query_(search, *scorer_),
        table_(args.codebook, codewords),
        blocks_(args.codes, args.top.rows, format_.bytes()),
        columns_(round_up(format_.bytes(), kPartBytes)) {}

  void run(const Scan& scan, Leaders& leaders) override {
    for (const uint32_t query : scan.queries) {
      set_query(scan, query);
      const auto ceiling = [&] { return query_.ceiling(leaders, magnitude_); };
      for_each_tile(scan, kTileRows, [&](Rows rows) {
        if (!table_.admits(ceiling())) return;
        table_.focus(ceiling());
        estimate(rows);
        query_.settle(rows, estimates_, leaders, [&] { return table_.limit(ceiling()); });
      });
    }
  }

 private:
  void set_query(const Scan& scan, uint32_t query) {
    query_.set(scan, query);
    // An inner product's table serves every list.
    const bool l2 = search_.metric == Metric::kL2;
    const std::pair<int64_t, int64_t> owner(scan.first_query + query, l2 ? scan.list : 0);
    if (std::exchange(table_owner_, owner) == owner) return;
    table_.set(search_.metric, query_.vector());
    if (!l2) magnitude_ = weighted_magnitude(query_.vector(), reach_, search_.dim);
  }

  void estimate(Rows rows) {
    const int64_t count = std::ssize(rows);
    for (int64_t first = 0; first < count; first += kBlockRows) {
      const uint8_t* block = blocks_.block(rows.subspan(first));
      F32* sums = &estimates_.of[first / kLanes];
      with_constant<4, 8>(format_.bits, [&](auto bits) {
        if constexpr (kLookupBits > 0) {
          if (bits <= kMaxShuffledBits) return sum_by_shuffles(block, bits, sums);
        }
        sum_one_by_one(block, bits, sums);
      });
    }
    for (int64_t row = count; row % kBlockRows != 0; ++row)
      estimates_.of[row / kLanes][row % kLanes] = kNan;
    F32 least = splat(kInfinity);
    for (int64_t i = 0; i < ceil_div(count, kLanes); ++i) least = lesser(estimates_.of[i], least);
    estimates_.least = least;
  }

  template <class Bits>
  [[gnu::flatten]] void sum_by_shuffles(const uint8_t* block, Bits bits, F32* sums) {
    const int64_t bytes = format_.bytes();
    U8* columns = columns_.data();
    for (int64_t byte = 0; byte < bytes; byte += kPartBytes) {
      transpose_bytes(block + byte, bytes, columns + byte);
    }
    const int64_t stride = table_.stride();
    const uint8_t* table = table_.bytes();
    std::array<U32, 4> totals{};
    constexpr int64_t kSubsPer16Bits = 256;
    for (int64_t first = 0; first < format_.m; first += kSubsPer16Bits) {
      const int64_t end = std::min(format_.m, first + kSubsPer16Bits);
      // Even and odd bytes are summed together as 16-bit numbers, and told apart afterwards.
      U16 both{};
      U16 odd{};
      const auto add = [&](int64_t sub) {
        stream_ahead(block + sub * bits * (kBlockRows / 8));
        const U16 entries =
            std::bit_cast<U16>(entries_of(columns, sub, bits, table + sub * stride));
        both += entries;
        odd += entries >> 8;
      };
      for (int64_t pair = first / 2; pair < end / 2; ++pair) {
        add(2 * pair);
        add(2 * pair + 1);
      }
      if (end % 2 != 0) add(end - 1);
      const U32 even_sums = std::bit_cast<U32>(both - (odd << 8));
      const U32 odd_sums = std::bit_cast<U32>(odd);
      totals[0] += even_sums & 0xffff;
      totals[1] += odd_sums & 0xffff;
      totals[2] += even_sums >> 16;
      totals[3] += odd_sums >> 16;
    }
    unrolled<4>([&](auto i) { sums[i] = to_float(std::bit_cast<I32>(totals[i])); });
  }

  template <class Bits>
  [[gnu::flatten]] void sum_one_by_one(const uint8_t* block, Bits bits, F32* sums) const {
    const uint8_t* table = table_.bytes();
    const int64_t stride = std::max(int64_t{1} << bits, kLanes);  // the table's, as a constant
    for (int64_t first = 0; first < kBlockRows; first += kRowsAtOnce) {
      const auto totals =
          sum_entries<uint32_t>(block, format_, bits, first, kBlockRows,
                                [=](auto sub, auto code) { return (table + sub * stride)[code]; });
      unrolled<kRowsAtOnce>([&](auto i) {
        sums[first / kLanes][first % kLanes + i] = static_cast<float>(totals[i]);
      });
    }
  }

  const VectorSearch& search_;
  CodeFormat format_;
  const float* reach_;
  std::unique_ptr<Scorer> scorer_;
  ListQuery query_;
  double magnitude_ = 0;
  ByteTable table_;
  std::pair<int64_t, int64_t> table_owner_{-1, -1};  // query and list
  ByteBlocks blocks_;
  Buffer<U8> columns_;
  Estimates estimates_;
};

}  // namespace

Cycles LookupMethod::cycles() const {
  constexpr int64_t kMaxTableEntries = 1 << 20;
  const Codebook& book = args_.codebook;
  if (book.dim() > kMaxBoundedDim || book.m * book.ksub > kMaxTableEntries) return kNever;
  const auto m = static_cast<double>(book.m);
  const int bits = args_.format.bits;
  const auto vectors = static_cast<double>(ceil_div(book.ksub, kLanes));
  const bool aligned = bits == 4 || bits == 8;
  const double shuffles = (aligned ? 6 : 10) + std::ldexp(4, bits - kLookupBits);
  const double scalar = aligned ? 1 : 2;
  const double per_code = bits <= kMaxShuffledBits ? shuffles / kVectorBytes : scalar;
  const double values = vectors * static_cast<double>(book.dim());
  return {.once = 10 * values,
          .per_row = 0,
          .per_query = 300 + 2 * values + m * (15 + 3 * vectors),
          .per_pair = 0.5 + m * per_code};
}

void LookupMethod::prepare(const CpuContext& context) {
  const Codebook& book = args_.codebook;
  codewords_ = CodewordLanes(context, book);
  if (search_.metric == Metric::kL2) return;
  reach_ = Buffer<float>(book.dim());
  std::fill_n(&reach_[book.dim()], kLanes, 0);
  for (int64_t i = 0; i < book.dim(); ++i) {
    F32 reach{};
    for (int64_t vector = 0; vector < codewords_.vectors(); ++vector) {
      reach = greater(magnitude(codewords_.values(i / book.dsub, vector, i % book.dsub)), reach);
    }
    reach_[i] = reduce(reach, greater);
  }
}

std::unique_ptr<Scanner> LookupMethod::scanner() const {
  return std::make_unique<LookupScanner>(search_, args_, codewords_, reach_.data());
}

}  // namespace torchpq::TORCHPQ_SET
