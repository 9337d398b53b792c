#include "kernels/hamming_topk.h"

#include "kernels/cpu/search/word_tile.h"

namespace torchpq::TORCHPQ_SET {
namespace {

I32 add_differences(I32 sum, I32 a, I32 b) { return sum + count_bits(a ^ b); }

// Takes rows as they lie in memory, which suits few queries and wide codes.
class RowScanner final : public Scanner {
 public:
  explicit RowScanner(const HammingTopk& args) : args_(args) {}

  static Cycles cycles(const HammingTopk& args) {
    const double per_pair = 8 + static_cast<double>(args.bytes) / 16;
    return {.once = 0, .per_row = 0, .per_query = 50, .per_pair = per_pair};
  }

  void run(const Scan& scan, Leaders& leaders) override {
    for_each_tile(scan, tile_rows_for(args_.bytes), [&](Rows rows) {
      for (const uint32_t query : scan.queries) {
        const uint8_t* bits = args_.queries + (scan.first_query + query) * args_.bytes;
        const Key bar = leaders.bar(query);
        int64_t kept = 0;
        for (const uint32_t row : rows) {
          keys_[kept] = make_key(distance(bits, args_.codes + row * args_.bytes), row);
          kept += keys_[kept] < bar;
        }
        leaders.offer(query, std::span(keys_.data(), kept));
      }
    });
  }

 private:
  uint32_t distance(const uint8_t* a, const uint8_t* b) const {
    int64_t i = 0;
    I32 sums{};
    for (; i + kVectorBytes <= args_.bytes; i += kVectorBytes) {
      sums = add_differences(sums, load<I32>(a + i), load<I32>(b + i));
    }
    uint32_t sum = reduce(sums, plus);
    for (; i + 8 <= args_.bytes; i += 8) {
      sum += std::popcount(load<uint64_t>(a + i) ^ load<uint64_t>(b + i));
    }
    for (; i < args_.bytes; ++i) sum += std::popcount<uint8_t>(a[i] ^ b[i]);
    return sum;
  }

  const HammingTopk& args_;
  std::array<Key, kTileRows> keys_;
};

// Transposes a tile once for all its queries. Its estimates are the distances themselves.
class LaneScanner final : public Scanner {
 public:
  explicit LaneScanner(const HammingTopk& args)
      : args_(args),
        blocks_(args.codes, args.top.rows, args.bytes),
        tile_(args.bytes),
        query_words_(kGroupQueries * tile_.words()) {}

  static Cycles cycles(const HammingTopk& args) {
    constexpr int64_t kMaxBytes = 1 << 14;
    if (args.bytes > kMaxBytes) return kNever;
    const auto bytes = static_cast<double>(args.bytes);
    return {
        .once = 2000, .per_row = 1 + bytes / 16, .per_query = 100, .per_pair = 0.2 + bytes / 40};
  }

  void run(const Scan& scan, Leaders& leaders) override {
    for_each_tile(scan, tile_.capacity(), [&](Rows rows) {
      fill(rows);
      for (size_t first = 0; first < scan.queries.size(); first += kGroupQueries) {
        const size_t count = std::min<size_t>(kGroupQueries, scan.queries.size() - first);
        measure(scan.first_query, scan.queries.subspan(first, count));
        for (size_t i = 0; i < count; ++i) {
          offer(scan.queries[first + i], rows, distances_[i], leaders);
        }
      }
    });
  }

 private:
  void fill(Rows rows) {
    for (int64_t first = 0; first < std::ssize(rows); first += kBlockRows) {
      tile_.set_block(first, blocks_.block(rows.subspan(first)), args_.bytes);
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
    sieve(distances, std::ssize(rows), leaders.k(), limit, [&](std::span<const uint32_t> places) {
      for (size_t i = 0; i < places.size(); ++i) {
        keys_[i] = make_key(static_cast<uint32_t>(distances.at(places[i])), rows[places[i]]);
      }
      leaders.offer(query, std::span(keys_.data(), places.size()));
    });
  }

  const HammingTopk& args_;
  ByteBlocks blocks_;
  WordTile tile_;
  Buffer<int32_t> query_words_;
  std::array<Estimates, kGroupQueries> distances_;
  std::array<Key, kTileRows> keys_;
};

template <class OwnScanner>
class HammingMethod final : public Method {
 public:
  explicit HammingMethod(const HammingTopk& args) : args_(args) {}
  Cycles cycles() const override { return OwnScanner::cycles(args_); }
  std::unique_ptr<Scanner> scanner() const override { return std::make_unique<OwnScanner>(args_); }

 private:
  const HammingTopk& args_;
};

}  // namespace

void hamming_topk(CpuContext& context, const HammingTopk& args) {
  HammingMethod<RowScanner> by_rows(args);
  HammingMethod<LaneScanner> by_lanes(args);
  search(context, args.top, all_rows(args.top.rows), std::array<Method*, 2>{&by_rows, &by_lanes},
         Metric::kL2, args.sorted);
}

}  // namespace torchpq::TORCHPQ_SET
