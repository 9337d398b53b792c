#include "kernels/cpu/rows/pq/lookup.h"

#include <limits>
#include <optional>
#include <vector>

#include "kernels/cpu/codes.h"
#include "kernels/cpu/rows/pq/byte_table.h"
#include "kernels/cpu/rows/pq/rounded_codebook.h"

namespace torchpq::TORCHPQ_SET {

struct TableSource {
  TableSource(const CpuContext& context, const Codebook& book, Metric metric)
      : codewords(context, book) {
    if (metric != Metric::kL2) box = box_around(context, book);
  }

  CodewordLanes codewords;
  std::optional<Box> box;
};

namespace {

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

void prefetch_page(const uint8_t* from) {
  for (int64_t byte = 0; byte < 4096; byte += kCacheLine) __builtin_prefetch(from + byte, 0, 2);
}

// As many queries as have room for their tables in the L2 cache.
int64_t team_size(const Codebook& book) {
  constexpr int64_t kTeamEntries = 1 << 17;
  return std::clamp<int64_t>(kTeamEntries / (book.m * book.ksub), 1, 8);
}

// A scan's queries are one team. The first that needs a tile transposes it for the others.
class LookupScanner final : public Scanner {
 public:
  LookupScanner(const VectorSearch& search, const Vectors& vectors, const PqCodes& stored,
                int64_t rows, std::shared_ptr<const TableSource> source)
      : search_(search),
        book_(stored.codebook),
        codes_(stored.codes),
        format_(stored.format),
        source_(std::move(source)),
        scorer_(vectors.scorer()),
        tile_rows_(tile_rows_for(format_.bytes())),
        block_columns_(round_up(format_.bytes(), kPartBytes)),
        blocks_(stored.codes, rows, format_.bytes()),
        columns_(tile_rows_ / kBlockRows * block_columns_) {}

  void run(const Scan& scan, Leaders& leaders) override {
    const std::span<Member> team = form_team(scan);
    // stream_ahead never reaches the first page of a list, which may be all of it.
    prefetch_page(codes_ + scan.next_row * format_.bytes());
    tally("teams", team.size() > 1 ? 1 : 0);
    for_each_tile(scan, tile_rows_, [&](Rows rows) {
      if (search_.metric == Metric::kCosine) return scan_by_cosine(scan.list, rows, team, leaders);
      Columns columns = team.size() > 1 ? Columns::kToKeep : Columns::kFleeting;
      for (Member& member : team) {
        const auto ceiling = [&] { return member.query.ceiling(leaders, member.magnitude); };
        if (!member.table.admits(ceiling())) continue;
        member.table.focus(ceiling());
        estimate(member.table, rows, std::exchange(columns, Columns::kKept));
        member.query.settle(rows, estimates_, leaders,
                            [&] { return member.table.limit(ceiling()); });
      }
    });
  }

 private:
  struct Member {
    ListQuery query;
    ByteTable table;
    std::pair<int64_t, int64_t> table_owner{-1, -1};  // query and list
    double magnitude = 0;
  };

  // A lone query reuses the room of one block, which stays in the L1 cache.
  enum class Columns : uint8_t { kFleeting, kToKeep, kKept };

  // The lengths come from one more table, which the team shares.
  void scan_by_cosine(int64_t list, Rows rows, std::span<Member> team, Leaders& leaders) {
    constexpr double kNoCeiling = std::numeric_limits<double>::infinity();
    ByteTable& squares = squares_ ? *squares_ : squares_.emplace(book_, source_->codewords);
    if (std::exchange(squares_list_, list) != list) {
      const Buffer<float> opposite(search_.dim);
      search_.negate_centroid(list, opposite.data());
      squares.set(Metric::kL2, opposite.data());
      squares.focus(kNoCeiling);
    }
    estimate(squares, rows, Columns::kToKeep);
    const LowerBound square =
        squares.cost(1 - sum_error(search_.dim), underflow_error(search_.dim));
    lengths_.set(std::ssize(rows), [&](int64_t vector) { return square(estimates_.of[vector]); });
    for (Member& member : team) {
      member.table.focus(kNoCeiling);
      estimate(member.table, rows, Columns::kKept);
      lengths_.divide(estimates_, member.table.cost(1, member.query.allowance(member.magnitude)));
      member.query.settle(rows, estimates_, leaders);
    }
  }

  std::span<Member> form_team(const Scan& scan) {
    while (members_.size() < scan.queries.size()) {
      members_.push_back({{search_, *scorer_}, {book_, source_->codewords}});
    }
    for (size_t i = 0; i < scan.queries.size(); ++i) {
      Member& member = members_[i];
      const uint32_t query = scan.queries[i];
      member.query.set(scan, query);
      // An inner product's table serves every list.
      const std::pair<int64_t, int64_t> owner(scan.first_query + query,
                                              search_.metric == Metric::kL2 ? scan.list : 0);
      if (std::exchange(member.table_owner, owner) == owner) continue;
      member.table.set(search_.metric, member.query.vector());
      if (const auto& box = source_->box) {
        member.magnitude = weighted_magnitude(member.query.vector(), box->reach.data(), box->dim);
      }
    }
    return std::span(members_).first(scan.queries.size());
  }

  void estimate(const ByteTable& table, Rows rows, Columns state) {
    const int64_t count = std::ssize(rows);
    for (int64_t first = 0; first < count; first += kBlockRows) {
      F32* sums = &estimates_.of[first / kLanes];
      with_constant<4, 8>(format_.bits, [&](auto bits) {
        if constexpr (kLookupBits > 0) {
          if (bits <= kMaxShuffledBits) {
            U8* columns =
                &columns_[state == Columns::kFleeting ? 0 : first / kBlockRows * block_columns_];
            const uint8_t* read = state == Columns::kKept ? reinterpret_cast<uint8_t*>(columns)
                                                          : transpose(rows.subspan(first), columns);
            return sum_by_shuffles(table, columns, read, bits, sums);
          }
        }
        sum_one_by_one(table, blocks_.block(rows.subspan(first)), bits, sums);
      });
    }
    for (int64_t row = count; row % kBlockRows != 0; ++row)
      estimates_.of[row / kLanes][row % kLanes] = kNan;
    F32 least = splat(kInfinity);
    for (int64_t i = 0; i < ceil_div(count, kLanes); ++i) least = lesser(estimates_.of[i], least);
    estimates_.least = least;
  }

  // Returns the block that it read.
  const uint8_t* transpose(Rows rows, U8* columns) {
    const int64_t bytes = format_.bytes();
    const uint8_t* block = blocks_.block(rows);
    for (int64_t byte = 0; byte < bytes; byte += kPartBytes) {
      transpose_bytes(block + byte, bytes, columns + byte);
    }
    return block;
  }

  // Meanwhile fetches what follows the block at `read`.
  template <class Bits>
  [[gnu::flatten]] void sum_by_shuffles(const ByteTable& byte_table, const U8* columns,
                                        const uint8_t* read, Bits bits, F32* sums) const {
    const int64_t stride = byte_table.stride();
    const uint8_t* table = byte_table.bytes();
    std::array<U32, 4> totals{};
    constexpr int64_t kSubsPer16Bits = 256;
    for (int64_t first = 0; first < format_.m; first += kSubsPer16Bits) {
      const int64_t end = std::min(format_.m, first + kSubsPer16Bits);
      // Even and odd bytes are summed together as 16-bit numbers, and told apart afterwards.
      U16 both{};
      U16 odd{};
      const auto add = [&](int64_t sub) {
        stream_ahead(read + sub * bits * (kBlockRows / 8));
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
  [[gnu::flatten]] void sum_one_by_one(const ByteTable& byte_table, const uint8_t* block, Bits bits,
                                       F32* sums) const {
    const uint8_t* table = byte_table.bytes();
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
  const Codebook& book_;
  const uint8_t* codes_;
  CodeFormat format_;
  std::shared_ptr<const TableSource> source_;
  std::unique_ptr<Scorer> scorer_;
  std::vector<Member> members_;  // they keep their tables from scan to scan
  int64_t tile_rows_;
  int64_t block_columns_;
  ByteBlocks blocks_;
  Buffer<U8> columns_;  // (blocks of a tile, block_columns)
  Estimates estimates_;
  // For the cosine:
  std::optional<ByteTable> squares_;
  int64_t squares_list_ = -1;
  TileLengths lengths_;
};

}  // namespace

LookupMethod::LookupMethod(const VectorSearch& search, const Vectors& vectors,
                           const PqCodes& stored, int64_t rows, int64_t lists_per_table)
    : search_(search),
      vectors_(vectors),
      stored_(stored),
      rows_(rows),
      lists_per_table_(lists_per_table),
      source_(stored.codebook.dim() * stored.codebook.ksub, stored.codebook, search.metric) {}

Cycles LookupMethod::cycles() const {
  constexpr int64_t kMaxTableEntries = 1 << 20;
  const Codebook& book = stored_.codebook;
  if (book.dim() > kMaxBoundedDim || book.m * book.ksub > kMaxTableEntries) return kNever;
  const auto m = static_cast<double>(book.m);
  const int bits = stored_.format.bits;
  const auto vectors = static_cast<double>(ceil_div(book.ksub, kLanes));
  const bool aligned = bits == 4 || bits == 8;
  const double shuffles = (aligned ? 3 : 7) + std::ldexp(4, bits - kLookupBits);
  const double scalar = aligned ? 0.7 : 2;
  const double per_code = bits <= kMaxShuffledBits ? shuffles / kVectorBytes : scalar;
  const double values = vectors * static_cast<double>(book.dim());
  const double table = 3 * values + m * (15 + 3 * vectors);
  const double lengths = search_.metric == Metric::kCosine ? m * per_code : 0;
  const double per_row = static_cast<double>(stored_.format.bytes()) / 10 + lengths;
  const int64_t team = team_size(book);
  return {.once = 10 * values,
          .per_row = per_row,
          .per_query = 1000 + table / static_cast<double>(lists_per_table_),
          .per_pair = 0.5 + m * per_code + per_row / static_cast<double>(team),
          .team_size = team};
}

std::unique_ptr<Scanner> LookupMethod::scanner() const {
  return std::make_unique<LookupScanner>(search_, vectors_, stored_, rows_, source_.get());
}

}  // namespace torchpq::TORCHPQ_SET
