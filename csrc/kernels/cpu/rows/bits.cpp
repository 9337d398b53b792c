// Rows of binary codes. Their distances are exact, so nothing is rescored.
#include "kernels/cpu/filter/tenants.h"
#include "kernels/cpu/search/word_tile.h"

namespace torchpq::TORCHPQ_SET {
namespace {

struct BitSearch : Bits {
  const uint8_t* queries;
  int64_t rows;
};

I32 add_differences(I32 sum, I32 a, I32 b) { return sum + count_bits(a ^ b); }

// Takes rows as they lie in memory, which suits few queries. `Meter` gives the distances of up to
// kLanes rows, one to a lane.
template <class Meter>
class RowScanner final : public Scanner {
 public:
  explicit RowScanner(const BitSearch& args) : args_(args), meter_(args) {}

  static Cycles cycles(const BitSearch& args) {
    if (!Meter::serves(args.bytes)) return kNever;
    const auto bytes = static_cast<double>(args.bytes);
    return {.once = 0,
            .per_row = bytes / 16,
            .per_query = 50,
            .per_pair = 0.5 + 4 * bytes / kVectorBytes};
  }

  void run(const Scan& scan, Leaders& leaders) override {
    for_each_tile(scan, tile_rows_for(args_.bytes), [&](Rows rows) {
      for (const uint32_t query : scan.queries) {
        meter_.set_query(args_.queries + (scan.first_query + query) * args_.bytes);
        leaders.offer(query, keys_below(leaders.bar(query), rows));
      }
    });
  }

 private:
  [[gnu::flatten]] std::span<Key> keys_below(Key bar, Rows rows) {
    int64_t kept = 0;
    for (int64_t first = 0; first < std::ssize(rows); first += kLanes) {
      const int64_t count = std::min(kLanes, std::ssize(rows) - first);
      const I32 distances = meter_.distances(rows.subspan(first, count));
      LaneSet near = at_most(to_float(distances), splat(static_cast<float>(key_cost(bar))));
      for (near &= kAllLanes >> (kLanes - count); near != 0; near &= near - 1) {
        const int i = std::countr_zero(near);
        keys_[kept] = make_key(distances[i], rows[first + i]);
        kept += keys_[kept] < bar;
      }
    }
    return std::span(keys_).first(kept);
  }

  const BitSearch& args_;
  Meter meter_;
  std::array<Key, kTileRows> keys_;
};

// For rows of a vector or more. A row's last vector ends with it, so may overlap the one before.
class WideMeter {
 public:
  static bool serves(int64_t bytes) { return bytes >= kVectorBytes; }

  explicit WideMeter(const BitSearch& args) : codes_(args.codes), bytes_(args.bytes) {
    std::memset(&unread_, 0, round_up(bytes_, kVectorBytes) - bytes_);
  }

  void set_query(const uint8_t* query) { query_ = query; }

  I32 distances(Rows rows) const {
    return reduce_each([&](size_t i) { return i < rows.size() ? lanes_of(rows[i]) : I32{}; }, plus);
  }

 private:
  I32 lanes_of(uint32_t row) const {
    const uint8_t* code = codes_ + row * bytes_;
    const int64_t last = bytes_ - kVectorBytes;
    stream_ahead(code + last);
    I32 sums = count_bits((load<I32>(query_ + last) ^ load<I32>(code + last)) & unread_);
    for (int64_t i = 0; i < last; i += kVectorBytes) {
      stream_ahead(code + i);
      sums = add_differences(sums, load<I32>(query_ + i), load<I32>(code + i));
    }
    return sums;
  }

  I32 unread_ = ~I32{};  // the bytes of the last vector that no other covers
  const uint8_t* codes_;
  int64_t bytes_;
  const uint8_t* query_ = nullptr;
};

// For rows of whole words that lie two or more to a vector.
class NarrowMeter {
 public:
  static bool serves(int64_t bytes) {
    return bytes >= 4 && bytes < kVectorBytes && kVectorBytes % bytes == 0;
  }

  explicit NarrowMeter(const BitSearch& args)
      : words_(args.bytes / 4), blocks_(args.codes, args.rows, args.bytes) {}

  void set_query(const uint8_t* query) {
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      query_[lane] = load<int32_t>(query + 4 * (lane & (words_ - 1)));
    }
  }

  I32 distances(Rows rows) {
    const uint8_t* codes = blocks_.block(rows);
    const auto lanes_of = [&](int64_t vector) {
      stream_ahead(codes + vector * kVectorBytes);
      return count_bits(query_ ^ load<I32>(codes + vector * kVectorBytes));
    };
    I32 sums{};
    unrolled<std::countr_zero(uint64_t{kLanes})>([&](auto power) {
      if (words_ == 1 << power) sums = reduce_each<1 << power>(lanes_of, plus);
    });
    return sums;
  }

 private:
  I32 query_{};  // repeated
  int64_t words_;
  ByteBlocks blocks_;
};

// Transposes a tile once for all its queries. Its estimates are the distances themselves.
class LaneScanner final : public Scanner {
 public:
  explicit LaneScanner(const BitSearch& args)
      : args_(args),
        blocks_(args.codes, args.rows, args.bytes),
        tile_(args.bytes, tile_rows_for(args.bytes)),
        query_words_(kGroupQueries * tile_.words()) {}

  static Cycles cycles(const BitSearch& args) {
    constexpr int64_t kMaxBytes = 1 << 14;
    if (args.bytes > kMaxBytes) return kNever;
    const auto bytes = static_cast<double>(args.bytes);
    return {.once = 2000, .per_row = 1 + bytes / 5, .per_query = 100, .per_pair = 0.2 + bytes / 40};
  }

  void run(const Scan& scan, Leaders& leaders) override {
    for_each_tile(scan, tile_rows_for(args_.bytes), [&](Rows rows) {
      fill(rows);
      for_each_group(scan, [&](auto group, auto /*next_group*/) {
        measure(scan.first_query, group);
        for (size_t i = 0; i < group.size(); ++i) offer(group[i], rows, distances_[i], leaders);
      });
    });
  }

 private:
  void fill(Rows rows) {
    for (int64_t first = 0; first < std::ssize(rows); first += kBlockRows) {
      const uint8_t* block = blocks_.block(rows.subspan(first));
      prefetch(block + 2 * kBlockRows * args_.bytes, kBlockRows * args_.bytes);
      tile_.set_block(first, block, args_.bytes);
    }
    const auto own_bytes = static_cast<int32_t>(~0U >> 8 * (4 * tile_.words() - args_.bytes));
    tile_.finish(std::ssize(rows), [&](int64_t vector) {
      tile_.at(vector, tile_.words() - 1) &= own_bytes;
      return std::pair(I32{}, F32{});
    });
  }

  void measure(int64_t first_query, std::span<const uint32_t> queries) {
    std::array<QueryWords, kGroupQueries> group;
    for (int64_t i = 0; i < std::ssize(queries); ++i) {
      int32_t* words = &query_words_[i * tile_.words()];
      words[tile_.words() - 1] = 0;
      std::memcpy(words, args_.queries + (first_query + queries[i]) * args_.bytes, args_.bytes);
      group[i] = {words, 1};
    }
    tile_.multiply<add_differences>(std::span(group.data(), queries.size()), distances_.data());
  }

  void offer(uint32_t query, Rows rows, const Estimates& distances, Leaders& leaders) {
    // Rows after the bar's own lose a tie with it.
    const auto limit = [&] {
      const Key bar = leaders.bar(query);
      return static_cast<float>(key_cost(bar)) - (key_row(bar) < rows.front() ? 1.0F : 0.0F);
    };
    sieve(distances, std::ssize(rows), leaders, limit, [&](std::span<const uint32_t> places) {
      for (size_t i = 0; i < places.size(); ++i) {
        keys_[i] = make_key(static_cast<uint32_t>(distances.at(places[i])), rows[places[i]]);
      }
      leaders.offer(query, std::span(keys_.data(), places.size()));
    });
  }

  const BitSearch& args_;
  ByteBlocks blocks_;
  WordTile tile_;
  Buffer<int32_t> query_words_;
  std::array<Estimates, kGroupQueries> distances_;
  std::array<Key, kTileRows> keys_;
};

template <class OwnScanner>
class HammingMethod final : public Method {
 public:
  HammingMethod(const BitSearch& args, const char* name) : args_(args), name_(name) {}
  const char* name() const override { return name_; }
  Cycles cycles() const override { return OwnScanner::cycles(args_); }
  std::unique_ptr<Scanner> scanner() const override { return std::make_unique<OwnScanner>(args_); }

 private:
  const BitSearch& args_;
  const char* name_;
};

}  // namespace

void search(const CpuContext& context, const Search& args, const Bits& rows) {
  if (search_by_tenant(TORCHPQ_SET::search, context, args, rows, rows.bytes)) return;
  const BitSearch search{rows, static_cast<const uint8_t*>(args.queries), args.lists.rows};
  HammingMethod<RowScanner<WideMeter>> wide(search, "wide_bits");
  HammingMethod<RowScanner<NarrowMeter>> narrow(search, "narrow_bits");
  HammingMethod<LaneScanner> in_lanes(search, "bits_in_lanes");
  drive(context, args, {rows.codes, rows.bytes, 0},
        std::array<Method*, 3>{&wide, &narrow, &in_lanes});
}

}  // namespace torchpq::TORCHPQ_SET
