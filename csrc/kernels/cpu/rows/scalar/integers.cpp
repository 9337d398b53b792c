#include "kernels/cpu/rows/scalar/integers.h"

#include "kernels/cpu/rows/scalar/byte_query.h"
#include "kernels/cpu/search/far_groups.h"
#include "kernels/cpu/search/patience.h"

namespace torchpq::TORCHPQ_SET {
namespace {

inline I32 dot(I32 sum, I32 query, I32 row) { return dot_int8(sum, row, query); }

// A query as the rows of one list see it. Its estimates are at most the costs themselves.
template <bool cosine>
struct TileQuery : ByteQuery {
  F32 estimate(I32 products, F32 row_bias, int64_t vector) const {
    const RowTerms& rows = terms[vector];
    const F32 least = cost(products, row_bias, rows);
    if constexpr (cosine) return cosine_estimate(least, rows.inverse);
    // A query that is too long to bound rules nothing out.
    return std::isnan(bias) ? row_bias * 0 + kLowestEstimate : least;
  }

  const RowTerms* terms;
};

// The queries that a thread has rounded. They are kept for later lists and tiles, if they serve
// those and if all fit. Otherwise there is room for one group.
template <int bits>
class ByteQueries {
 public:
  ByteQueries(const IntegerMethod& method, const CodeWords<bits>& layout)
      : search_(method.search),
        layout_(layout),
        stride_(round_up(layout.padded_dim(), kVectorBytes)),
        keeps_all_((search_.metric != Metric::kL2 || method.args.lists.flat()) &&
                   method.args.count * (stride_ + kCacheLine) <= 16 << 20),
        slots_(keeps_all_ ? method.args.count : kGroupQueries),
        bytes_(std::ssize(slots_) * stride_) {}

  void fetch(int64_t query) const {
    if (keeps_all_) {
      prefetch(&slots_[query], sizeof(Slot));
      prefetch(&bytes_[query * stride_], std::min<int64_t>(stride_, 512));
    } else {
      prefetch(search_.query(query), std::min<int64_t>(4 * search_.dim, 512));
    }
  }

  // `place` is the query's in its group.
  const ByteQuery& get(int64_t list, int64_t query, int64_t place) {
    const bool l2 = search_.metric == Metric::kL2;
    const float* centroid = l2 ? search_.centroid(list) : nullptr;
    const int64_t index = keeps_all_ ? query : place;
    Slot& slot = slots_[index];
    if (slot.query == query && slot.centroid == centroid) return slot.rounded;
    slot.query = query;
    slot.centroid = centroid;
    const auto values = [centroid, from = search_.query(query)](int64_t i, auto lanes) {
      const F32 own = load_floats(from + i, lanes);
      return centroid == nullptr ? own : own - load_floats(centroid + i, lanes);
    };
    slot.rounded.set(layout_, search_.dim, l2, values, &bytes_[index * stride_]);
    return slot.rounded;
  }

 private:
  struct Slot {
    int64_t query = -1;
    const float* centroid = nullptr;
    ByteQuery rounded{};
  };

  const VectorSearch& search_;
  const CodeWords<bits>& layout_;
  int64_t stride_;
  bool keeps_all_;
  std::vector<Slot> slots_;
  Buffer<uint8_t> bytes_;  // (slots, stride)
};

// A lone query is multiplied as the rows stream by. For more, the rows are kept in a tile.
template <int bits, bool cosine>
class IntegerScanner final : public Scanner {
 public:
  explicit IntegerScanner(const IntegerMethod& method)
      : method_(method),
        search_(method.search),
        stored_(method.stored),
        layout_(search_.dim),
        tile_rows_(tile_rows_for(layout_.padded_dim())),
        blocks_(stored_.codes, method.args.lists.rows, stored_.format.bytes()),
        queries_(method, layout_),
        centroid_bytes_(layout_.padded_dim()),
        scorer_(method.vectors.scorer()),
        exact_(search_, *scorer_) {}

  void run(const Scan& scan, Leaders& leaders) override {
    const bool may_hand_over = FarGroups::repay_parting(scan);
    if (may_hand_over && scan.list == coarse_list_) return hand_over(scan, leaders);
    set_centroid(scan.list);
    Tiles tiles(scan, tile_rows_);
    for (Rows rows = tiles.next(); !rows.empty(); rows = tiles.next()) {
      if (scan.queries.size() == 1) {
        stream(scan, rows, query_for(scan, 0, 0));
        settle(scan, scan.queries[0], rows, estimates_[0], leaders);
        continue;
      }
      const int64_t wasted = scan_tile(scan, rows, leaders);
      if (!may_hand_over || !has_lost_patience(std::ssize(rows), std::ssize(scan.queries), wasted))
        continue;
      coarse_list_ = scan.list;
      Scan rest = scan;
      rest.rows.begin = rows.back() / scan.step + 1;
      return hand_over(rest, leaders);
    }
  }

 private:
  using Query = TileQuery<cosine>;

  // The error of a rounded query grows with the lengths of both vectors, so rows far from their
  // centroid need grids of their own.
  void hand_over(const Scan& scan, Leaders& leaders) {
    tally("handed_over");
    if (!finer_) finer_ = method_.finer.scanner();
    finer_->run(scan, leaders);
  }

  // Wider integers cost a third more, even where the prices say less.
  bool has_lost_patience(int64_t rows, int64_t queries, int64_t wasted) {
    const double own = method_.cycles().of(rows, queries);
    return patience_.runs_out(static_cast<double>(wasted) * cycles_per_score(search_.dim),
                              std::max(method_.finer.cycles().of(rows, queries) - own, own / 3));
  }

  // This and the next return how many rows were scored in vain.
  int64_t scan_tile(const Scan& scan, Rows rows, Leaders& leaders) {
    fill(scan, rows);
    chosen_.set_tile(scan, rows, leaders, kQueriesToChoose);
    int64_t wasted = 0;
    for_each_group(scan, [&](auto group, auto next_group) {
      for (const uint32_t next : next_group) {
        leaders.prefetch_bar(next);
        queries_.fetch(scan.first_query + next);
      }
      wasted += multiply(scan, rows, group, leaders);
    });
    return wasted;
  }

  int64_t multiply(const Scan& scan, Rows rows, std::span<const uint32_t> group, Leaders& leaders) {
    int64_t wasted = 0;
    std::array<Query, kGroupQueries> own;
    std::array<uint32_t, kGroupQueries> taking_all;
    int64_t count = 0;
    for (const uint32_t& query : group) {
      const int64_t index = &query - scan.queries.data();
      if (!chosen_.choose(query, std::ssize(rows) / kChosenPrice)) {
        own[count] = query_for(scan, index, count);
        taking_all[count++] = query;
      } else if (!chosen_.rows().empty()) {
        multiply_chosen(query_for(scan, index, count));
        wasted += settle(scan, query, chosen_.rows(), estimates_[0], leaders);
      }
    }
    tile_->multiply<dot>(std::span(own.data(), count), estimates_.data());
    for (int64_t i = 0; i < count; ++i) {
      wasted += settle(scan, taking_all[i], rows, estimates_[i], leaders);
    }
    return wasted;
  }

  void multiply_chosen(Query query) {
    std::array<RowTerms, kTileRows / kChosenPrice / kLanes> terms;
    for (int64_t vector = 0; vector * kLanes < std::ssize(chosen_.rows()); ++vector) {
      const auto gather = [&](const F32& first) {
        return chosen_.gather(&first, vector, sizeof(RowTerms) / sizeof(F32));
      };
      terms[vector] = {gather(terms_[0].scale), gather(terms_[0].length),
                       cosine ? gather(terms_[0].inverse) : F32{}};
    }
    query.terms = terms.data();
    tile_->multiply_chosen<dot>(query, chosen_, estimates_[0]);
  }

  void set_centroid(int64_t list) {
    const float* centroid = search_.centroid(list);
    if (centroid == nullptr || search_.metric == Metric::kL2) return;
    centroid_length_ =
        std::sqrt(score_of<Metric::kIp>(centroid, centroid, search_.dim)) + kShortest;
    if constexpr (cosine) {
      const auto values = [=](int64_t i, auto lanes) { return -load_floats(centroid + i, lanes); };
      opposite_.set(layout_, search_.dim, true, values, centroid_bytes_.data());
    }
  }

  // For the scan's query `index`, which has that place in its group.
  Query query_for(const Scan& scan, int64_t index, int64_t place) {
    const int64_t own = scan.first_query + scan.queries[index];
    Query query{queries_.get(scan.list, own, place), terms_.data()};
    if (search_.metric == Metric::kL2) return query;
    const float* centroid = search_.centroid(scan.list);
    float base = scan.probe_scores != nullptr ? scan.probe_scores[index] : kNan;
    if (std::isnan(base)) {
      base = search_.centroids != nullptr
                 ? score_of<Metric::kIp>(search_.query(own), centroid, search_.dim)
                 : 0;
    }
    const auto error = static_cast<float>(2 * sum_error(search_.dim)) * centroid_length_;
    query.bias = centroid_length_ < kLongest ? -base - error * query.length : kNan;
    return query;
  }

  int64_t settle(const Scan& scan, uint32_t query, Rows rows, const Estimates& estimates,
                 Leaders& leaders) {
    // Mostly no row has a chance, and the float32 query is then not even read.
    if (reduce(estimates.least, lesser) >
        std::max<double>(cost_of_bar(leaders, query), kLowestEstimate))
      return 0;
    exact_.set(scan, query);
    return exact_.settle(rows, estimates, leaders);
  }

  [[gnu::flatten, gnu::noinline]] void stream(const Scan& scan, Rows rows, const Query query) {
    Estimates& estimates = estimates_[0];
    F32 least = splat(kInfinity);
    const int64_t vectors = for_each_vector_of(scan, rows, [&](int64_t vector, const auto& read) {
      std::array<I32, 2> sums{};
      const F32 bias = read([&](int64_t index, I32 word, auto turn) {
        sums[turn] = dot(sums[turn], splat(query.words[index]), word);
      });
      estimates.of[vector] = query.estimate(sums[0] + sums[1], bias, vector);
      least = lesser(estimates.of[vector], least);
    });
    estimates.least = least;
    std::fill(estimates.of.begin() + vectors,
              estimates.of.begin() + round_up(vectors, kBlockRows / kLanes), splat(kNan));
  }

  [[gnu::flatten, gnu::noinline]] void fill(const Scan& scan, Rows rows) {
    if (!tile_) tile_ = std::make_unique<WordTile>(layout_.padded_dim(), tile_rows_);
    std::array<F32, kTileRows / kLanes> biases;
    const int64_t vectors = for_each_vector_of(scan, rows, [&](int64_t vector, const auto& read) {
      I32* words = &tile_->at(vector, 0);
      biases[vector] = read(
          [&](int64_t index, I32 word, auto /*turn*/) { words[index * kPanelVectors] = word; });
    });
    tile_->finish(std::ssize(rows), [&](int64_t vector) {
      if (vector >= vectors) terms_[vector] = {F32{}, F32{}, splat(kNan)};
      return std::pair(I32{}, vector < vectors ? biases[vector] : F32{});
    });
  }

  // Calls body(vector, read) for each kLanes rows, and returns how many times. read(use) passes
  // their words to `use`, sets their terms and returns their bias.
  template <class Body>
  int64_t for_each_vector_of(const Scan& scan, Rows rows, const Body& body) {
    const int64_t bytes = stored_.format.bytes();
    const int64_t count = std::ssize(rows);
    const int64_t lead = round_up(ceil_div<int64_t>(4096, bytes), kLanes);
    const uint8_t* block = nullptr;
    for (int64_t first = 0; first < count; first += kLanes, block += kLanes * bytes) {
      if (first % kBlockRows == 0) block = blocks_.block(rows.subspan(first));
      // Lists are short, so the fetching runs on into the next.
      const int64_t beyond = rows[first] + lead - scan.rows.end;
      const int64_t ahead = are_scattered(rows) ? -1
                            : beyond < 0        ? rows[first] + lead
                                                : scan.next_row + beyond / kLanes * kLanes;
      __builtin_prefetch(stored_.scales + ahead + kLanes - 1);
      body(first / kLanes, [&](const auto& use) {
        std::array<I32, 2> sums{};
        const I32 squares =
            layout_.read(block, ahead < 0 ? block : stored_.codes + ahead * bytes,
                         [&](int64_t index, I32 word, auto turn) {
                           if (cosine)
                             sums[turn] = dot(sums[turn], splat(opposite_.words[index]), word);
                           use(index, word, turn);
                         });
        return set_terms(rows, first / kLanes, squares, sums[0] + sums[1]);
      });
    }
    return ceil_div(count, kLanes);
  }

  // Returns the bias, which is NaN past the last row.
  F32 set_terms(Rows rows, int64_t vector, I32 squares, I32 with_opposite) {
    const F32 scale = scales_of(rows.subspan(vector * kLanes));
    const F32 length = magnitude(scale) * square_root(to_float(squares));
    const I32 bounded = length < kLongest;
    const F32 square = length * length * square_shrinkage(search_.dim);
    const F32 lowest = splat(kLowestEstimate);
    RowTerms& terms = terms_[vector];
    terms.scale = bounded ? scale : F32{};
    terms.length = bounded ? length + kShortest : F32{};
    if constexpr (cosine) {
      const F32 whole = opposite_.cost(with_opposite, bounded ? square : lowest, terms);
      terms.inverse = real_rows(inverse_length(whole), vector, std::ssize(rows));
    }
    const F32 bias = search_.metric == Metric::kL2 ? square : F32{};
    return real_rows(bounded ? bias : lowest, vector, std::ssize(rows));
  }

  // Of the first kLanes rows.
  F32 scales_of(Rows rows) const {
    const int64_t count = std::min(std::ssize(rows), kLanes);
    if (rows[count - 1] - rows[0] == count - 1) return load_floats(stored_.scales + rows[0], count);
    F32 scales{};
    for (int64_t i = 0; i < count; ++i) scales[i] = stored_.scales[rows[i]];
    return scales;
  }

  const IntegerMethod& method_;
  const VectorSearch& search_;
  const ScalarCodes& stored_;
  CodeWords<bits> layout_;
  int64_t tile_rows_;
  ByteBlocks blocks_;
  ByteQueries<bits> queries_;
  float centroid_length_ = 0;
  ByteQuery opposite_{};  // the negated centroid: its l2 cost is the squared length of a cosine
  Buffer<uint8_t> centroid_bytes_;
  std::unique_ptr<Scorer> scorer_;
  ListQuery exact_;
  std::unique_ptr<WordTile> tile_;
  ChosenRows chosen_;
  std::array<RowTerms, kTileRows / kLanes> terms_;
  std::array<Estimates, kGroupQueries> estimates_;
  Patience patience_;
  int64_t coarse_list_ = -1;  // the last that was handed over
  std::unique_ptr<Scanner> finer_;
};

template <int bits>
std::unique_ptr<Scanner> scanner_for(const IntegerMethod& method) {
  if (method.search.metric == Metric::kCosine) {
    return std::make_unique<IntegerScanner<bits, true>>(method);
  }
  return std::make_unique<IntegerScanner<bits, false>>(method);
}

}  // namespace

Cycles IntegerMethod::cycles() const {
  if (search.dim > kMaxBoundedDim) return kNever;
  const auto dim = static_cast<double>(search.dim);
  const double per_pair = 0.3 + dim / (kHasDotInt8 ? 100 : kVectorBytes);
  return {.once = 2000,
          .per_row = 4 + dim / 10,
          .per_query = 150 + (search.metric == Metric::kL2 ? dim : 0),
          .per_pair = per_pair,
          .per_chosen_row = kChosenPrice * per_pair};
}

std::unique_ptr<Scanner> IntegerMethod::scanner() const {
  return stored.format.bits == 8 ? scanner_for<8>(*this) : scanner_for<4>(*this);
}

}  // namespace torchpq::TORCHPQ_SET
