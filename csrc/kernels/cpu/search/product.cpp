#include "kernels/cpu/search/product.h"

#include <optional>
#include <vector>

#include "kernels/cpu/search/cosine.h"
#include "kernels/cpu/search/far_groups.h"
#include "kernels/cpu/search/patience.h"

namespace torchpq::TORCHPQ_SET {
namespace {

constexpr Width kNarrowest = kHasDotInt8 ? Width::kInt8 : Width::kInt16;

double cycles_per_product(int64_t dim, Width width) {
  return static_cast<double>(dim * bytes_of(width)) / 64;
}

template <Width width>
I32 dot(I32 sum, I32 query, I32 row) {
  if constexpr (width == Width::kInt8) {
    return dot_int8(sum, query, row);
  } else {
    return dot_int16(sum, query, row);
  }
}

int64_t tile_capacity(int64_t dim) { return tile_rows_for(dim * bytes_of(kNarrowest)); }

// What a query needs to know of a tile. Lengths are in units of the grid.
struct TileFacts {
  Grid grid;
  float levels;
  double slop;    // the most that float32 moves a vector on its way to the grid
  double length;  // of the longest rounded row
  double offset;  // at least the length of any offset that the scorer adds to a row, unscaled
};

// A query rounded for one tile, and the limit that this puts on the estimates of its rows.
class RoundedQuery {
 public:
  RoundedQuery(const VectorSearch& search, Scorer& scorer)
      : search_(search), exact_(search, scorer), bytes_(2 * search.dim + kVectorBytes) {}

  const ListQuery& exact() const { return exact_; }

  template <Width width>
  QueryWords set(const Scan& scan, uint32_t query, const TileFacts& tile) {
    exact_.set(scan, query);
    const int64_t dim = search_.dim;
    const bool l2 = search_.metric == Metric::kL2;
    const Box& box = *tile.grid.box;
    const auto centred = [&, vector = exact_.vector(), centre = box.centre.data()](int64_t i) {
      return l2 ? load<F32>(vector + i) - load<F32>(centre + i) : load<F32>(vector + i);
    };
    F32 extent{};
    for (int64_t i = 0; i < dim; i += kLanes) extent = greater(magnitude(centred(i)), extent);
    const float scale = scale_for(reduce(extent, greater), tile.levels);

    F32 errors{};
    F32 squares{};
    F32 rounded_squares{};
    uint8_t* bytes = bytes_.data();
    for (int64_t i = 0; i < dim; i += kLanes) {
      const F32 values = centred(i) * scale;
      const F32 rounded = round_within(values, tile.levels);
      errors = add_term<Metric::kL2>(errors, values, rounded);
      squares = multiply_add(values, values, squares);
      rounded_squares = multiply_add(rounded, rounded, rounded_squares);
      // dot_int8 takes the query unsigned; the tile's starting sums take the offset back.
      store_rounded(bytes + i * bytes_of(width),
                    to_int(rounded) + (width == Width::kInt8 ? 128 : 0), width);
    }
    scale_ = scale;
    error_ = std::sqrt(reduce(errors, plus)) * (1 + sum_error(dim)) + tile.slop;
    square_ = reduce(squares, plus);
    rounded_square_ = reduce(rounded_squares, plus);
    if (!l2) {
      centre_score_ = score_of<Metric::kIp>(exact_.vector(), box.centre.data(), dim);
      magnitude_ = weighted_magnitude(exact_.vector(), box.reach.data(), dim) +
                   2 * tile.offset * std::sqrt(square_) / scale;
    }

    // An estimate is |row|^2 - 2 * query . row for l2, and -query . row for ip.
    ratio_ = l2 ? static_cast<double>(tile.grid.scale) / scale : 1;
    if (!(ratio_ < 0x1p60)) ratio_ = kNan;
    const float factor = std::isnan(ratio_) ? 0 : static_cast<float>(l2 ? -2 * ratio_ : -1);
    return {reinterpret_cast<const int32_t*>(bytes), factor};
  }

  // The most that the estimate of a row can be if the row is to reach the bar. With r the query and
  // y a row, r' and y' their roundings, and C the ceiling on the cost, all in the grid's units:
  //
  //   l2  |y'|^2 - 2 r'.y'  <=  (R + e)^2 - |r'|^2    (near: by the triangle inequality)
  //                         <=  R^2 - |r|^2 + 2 e Y   (far: by Cauchy-Schwarz), R = sqrt(C) + E
  //   ip  -r'.y'            <=  C + r.centre + |r| E + e Y
  //
  // Each term is widened by its own float32 rounding.
  double limit(const Leaders& leaders, const TileFacts& tile) const {
    const double rounding = sum_error(search_.dim);
    const double ceiling = exact_.ceiling(leaders, magnitude_);  // C, unscaled
    const auto [row_error, error, length, longest] = sizes(tile);
    if (search_.metric == Metric::kIp) {
      const double centred = ceiling + centre_score_ + magnitude_ * rounding;
      return centred * scale_ * tile.grid.scale + product_error(tile);
    }
    const double radius = std::sqrt(ceiling) * tile.grid.scale + row_error;  // R
    const double shrunk = ratio_ * ratio_ * (1 - rounding);
    const double near = (radius + error) * (radius + error) - shrunk * rounded_square_;
    const double far = radius * radius - shrunk * square_ + 2 * error * longest;
    return std::min(near, far) + (longest + 2 * length) * longest * 0x1p-21;
  }

  // No row of the tile has a lower estimate, by r'.y' <= |r'| Y.
  double least_estimate(const TileFacts& tile) const {
    return (search_.metric == Metric::kL2 ? -2 : -1) * sizes(tile).length * tile.length;
  }

  // The limit for ip, solved for the row's cost.
  LowerBound product_cost(const TileFacts& tile) const {
    const double unit = 1 / (scale_ * tile.grid.scale);
    const double centring = centre_score_ + magnitude_ * sum_error(search_.dim);
    return {unit, -(product_error(tile) * unit + centring + exact_.allowance(magnitude_))};
  }

 private:
  struct Sizes {
    double row_error;  // E >= |y - y'|
    double error;      // e >= |r - r'|
    double length;     // >= |r|, |r'|
    double longest;    // Y >= |y'|
  };

  Sizes sizes(const TileFacts& tile) const {
    const double widened = 1 + sum_error(search_.dim);
    const double error = ratio_ * error_;
    return {tile.grid.error * widened + tile.slop, error,
            ratio_ * std::sqrt(square_) * widened + error, tile.length};
  }

  // |r| E + e Y, and the rounding of an estimate on its way to a LowerBound's value.
  double product_error(const TileFacts& tile) const {
    const auto [row_error, error, length, longest] = sizes(tile);
    return length * row_error + (error + length * 0x1p-20) * longest;
  }

  const VectorSearch& search_;
  ListQuery exact_;
  Buffer<uint8_t> bytes_;
  double scale_ = 0;
  double ratio_ = 0;  // the query's unit in the grid's; 1 for ip
  // In the query's unit:
  double error_ = 0;
  double square_ = 0;
  double rounded_square_ = 0;
  // For ip, unscaled:
  double centre_score_ = 0;
  double magnitude_ = 0;
};

template <Width width>
class Multiplier {
 public:
  Multiplier(const VectorSearch& search, std::unique_ptr<Rounder> rounder, Scorer& scorer)
      : search_(search),
        scorer_(scorer),
        rounder_(std::move(rounder)),
        tile_(search.dim * bytes_of(width), tile_capacity(search.dim)) {
    for (int64_t i = 0; i < kGroupQueries; ++i) group_.emplace_back(search, scorer);
    facts_.levels = levels_for(width, search.dim);
    facts_.slop = facts_.levels * std::sqrt(static_cast<double>(search.dim)) * 0x1p-22;
  }

  // Of the last tile's grid.
  float extent() const { return facts_.grid.box->extent; }

  void set_tile(Rows rows) {
    if (!std::ranges::equal(rows, filled_)) fill(rows);
  }

  // `rows` are the tile's. Returns how many were scored in vain.
  int64_t run(const Scan& scan, Rows rows, std::span<const uint32_t> queries,
              const TileLengths& lengths, ChosenRows& chosen, Leaders& leaders) {
    std::array<QueryWords, kGroupQueries> words;
    size_t count = 0;  // of the queries that take all rows
    int64_t wasted = 0;
    for (const uint32_t query : queries) {
      const bool chooses = chosen.choose(query, std::ssize(rows) / kChosenPrice);
      if (chooses && chosen.rows().empty()) continue;
      words[count] = group_[count].template set<width>(scan, query, facts_);
      if (search_.metric != Metric::kCosine) {
        limits_[count] = group_[count].limit(leaders, facts_);
        if (limits_[count] < group_[count].least_estimate(facts_)) {
          tally("out_of_reach");
          continue;
        }
      }
      if (!chooses) {
        ++count;
        continue;
      }
      tile_.multiply_chosen<dot<width>>(words[count], chosen, estimates_[count]);
      if (search_.metric == Metric::kCosine) chosen_lengths_.set(lengths, chosen);
      wasted += settle(count, chosen.rows(), chosen_lengths_, leaders);
    }
    tile_.multiply<dot<width>>(std::span(words.data(), count), estimates_.data());
    for (size_t i = 0; i < count; ++i) wasted += settle(i, rows, lengths, leaders);
    return wasted;
  }

 private:
  int64_t settle(size_t place, Rows rows, const TileLengths& lengths, Leaders& leaders) {
    const RoundedQuery& query = group_[place];
    Estimates& estimates = estimates_[place];
    if (search_.metric != Metric::kCosine) {
      if (at_most(estimates.least, splat(rounded_up(limits_[place]))) == 0) return 0;
      return query.exact().settle(rows, estimates, leaders,
                                  [&] { return query.limit(leaders, facts_); });
    }
    lengths.divide(estimates, query.product_cost(facts_));
    return query.exact().settle(rows, estimates, leaders);
  }

  // Adding an offset to a row rounds it, as taking that from the query does for the score.
  void allow_for_offsets(Rows rows) {
    const double root = std::sqrt(static_cast<double>(search_.dim));
    facts_.offset = root * scorer_.largest_offset(rows);
    if (facts_.offset == 0) return;
    const float* reach = facts_.grid.box->reach.data();
    const double longest = root * *std::max_element(reach, reach + search_.dim);
    facts_.grid.error +=
        static_cast<float>((facts_.offset + longest) * 0x1p-22 * facts_.grid.scale);
  }

  void fill(Rows rows) {
    filled_.assign(rows.begin(), rows.end());
    facts_.grid = rounder_->fill(rows, tile_);
    allow_for_offsets(rows);
    I32 longest{};
    tile_.finish(std::ssize(rows), [&](int64_t vector) {
      const I32 offset = splat(width == Width::kInt8 ? static_cast<int32_t>(0x80808080) : 0);
      const I32* words = &tile_.at(vector, 0);
      I32 offsets{};
      I32 squares{};
      for (int64_t word = 0; word < tile_.words(); ++word, words += kPanelVectors) {
        if (width == Width::kInt8) offsets = dot<width>(offsets, offset, *words);
        squares = dot<width>(squares, *words ^ offset, *words);
      }
      squares -= offsets;
      longest = greater(squares, longest);
      return std::pair(-offsets, search_.metric == Metric::kL2 ? to_float(squares) : F32{});
    });
    facts_.length = std::sqrt(static_cast<double>(reduce(longest, greater)));
  }

  const VectorSearch& search_;
  const Scorer& scorer_;
  std::unique_ptr<Rounder> rounder_;
  TileFacts facts_{};
  std::vector<RoundedQuery> group_;
  WordTile tile_;
  std::vector<uint32_t> filled_;  // the rows in `tile_`
  TileLengths chosen_lengths_;
  std::array<Estimates, kGroupQueries> estimates_;
  std::array<double, kGroupQueries> limits_;  // as of before the product; they only fall
};

// Scores the rows of a tile that lie off the grid.
class StrayScanner {
 public:
  StrayScanner(const VectorSearch& search, const RoundableVectors& vectors)
      : vectors_(vectors), exact_(ExactMethod(search, vectors).scanner()) {}

  // Returns the other rows.
  Rows run(Scan scan, Rows rows, Leaders& leaders) {
    const auto [end_of_strays, end_of_others] =
        std::partition_copy(rows.begin(), rows.end(), strays_.begin(), others_.begin(),
                            [&](uint32_t row) { return vectors_.is_stray(row); });
    scan.listed = {strays_.begin(), end_of_strays};
    if (scan.listed.empty()) return rows;
    tally("strays", std::ssize(scan.listed));
    exact_->run(scan, leaders);
    return {others_.begin(), end_of_others};
  }

 private:
  const RoundableVectors& vectors_;
  std::unique_ptr<Scanner> exact_;
  std::array<uint32_t, kTileRows> strays_;
  std::array<uint32_t, kTileRows> others_;
};

// Starts with the narrowest integers, on whole tiles. If they rule out too little, it parts tiles
// for as long as they hold far groups. Otherwise it widens the integers for good, as for a few huge
// channels or many near ties.
class ProductScanner final : public Scanner {
 public:
  ProductScanner(const VectorSearch& search, const RoundableVectors& vectors)
      : search_(search),
        vectors_(vectors),
        scorer_(vectors.scorer()),
        opposite_(search.dim),
        groups_(*scorer_, search.dim, tile_capacity(search.dim)),
        whole_(search, vectors.rounder(kNarrowest), *scorer_) {
    if (vectors.has_strays()) strays_ = std::make_unique<StrayScanner>(search, vectors);
  }

  void run(const Scan& scan, Leaders& leaders) override {
    for_each_tile(scan, tile_capacity(search_.dim), [&](Rows rows) {
      if (strays_) rows = strays_->run(scan, rows, leaders);
      if (rows.empty()) return;
      const int64_t groups = ceil_div(std::ssize(scan.queries), kGroupQueries);
      for (int64_t done = 0; done < groups;) {
        if (multiply_parts(scan, rows, done, leaders)) return;
        done = multiply(whole_, scan, rows, done, leaders);
      }
    });
  }

 private:
  struct Multipliers {
    Multipliers(const VectorSearch& search, std::unique_ptr<Rounder> rounder, Scorer& scorer)
        : narrow(search, std::move(rounder), scorer) {}

    Multiplier<kNarrowest> narrow;
    std::optional<Multiplier<Width::kInt16>> wide;
  };

  // False if the tile is to stay whole.
  bool multiply_parts(const Scan& scan, Rows rows, int64_t done, Leaders& leaders) {
    if (!parted_ || !FarGroups::repay_parting(scan)) return false;
    const std::span<const Rows> parts = groups_.part(rows);
    if (parts.empty()) {
      parted_.reset();
      patience_ = {};  // What the parts saved says nothing of whole tiles.
      return false;
    }
    tally("parts", std::ssize(parts));
    for (const Rows part : parts) multiply(*parted_, scan, part, done, leaders);
    return true;
  }

  // Skips the first `done` groups of queries, and stops early if the tile is to be parted. Returns
  // how many groups are done then.
  int64_t multiply(Multipliers& by, const Scan& scan, Rows rows, int64_t done, Leaders& leaders) {
    if (search_.metric == Metric::kCosine) measure(scan.list, rows);
    scorer_->start_tile(std::ssize(scan.queries));
    chosen_.set_tile(scan, rows, leaders, kQueriesToChoose);
    by.wide ? by.wide->set_tile(rows) : by.narrow.set_tile(rows);
    const bool is_whole = &by == &whole_;
    const bool may_part = is_whole && FarGroups::repay_parting(scan);
    int64_t turn = 0;
    for_each_group(scan, [&](auto group, auto next_group) {
      if (turn++ < done || (may_part && parted_)) return;
      ++done;
      for (const uint32_t next : next_group) {
        leaders.prefetch_bar(next);
        prefetch(search_.query(scan.first_query + next), std::min<int64_t>(4 * search_.dim, 512));
      }
      const int64_t wasted = by.wide ? by.wide->run(scan, rows, group, lengths_, chosen_, leaders)
                                     : by.narrow.run(scan, rows, group, lengths_, chosen_, leaders);
      if (!has_lost_patience(std::ssize(group) * std::ssize(rows), wasted)) return;
      if (may_part && holds_far_groups(rows)) {
        parted_ = std::make_unique<Multipliers>(search_, groups_.rounder(kNarrowest), *scorer_);
      } else if (kHasDotInt8 && !by.wide) {
        tally("widened");
        constexpr Width kWide = Width::kInt16;
        by.wide.emplace(search_, is_whole ? vectors_.rounder(kWide) : groups_.rounder(kWide),
                        *scorer_);
        by.wide->set_tile(rows);
      }
    });
    return done;
  }

  bool holds_far_groups(Rows rows) {
    if (whole_.wide) return groups_.are_in(rows, whole_.wide->extent(), 1);
    const float gain = levels_for(Width::kInt16, search_.dim) / levels_for(kNarrowest, search_.dim);
    return groups_.are_in(rows, whole_.narrow.extent(), gain);
  }

  void measure(int64_t list, Rows rows) {
    std::array<float, kTileRows> squares;
    search_.negate_centroid(list, opposite_.data());
    scorer_->start_tile(1);
    scorer_->score({Metric::kL2, opposite_.data(), nullptr}, rows, squares.data());
    const int64_t count = std::ssize(rows);
    lengths_.set(count, [&](int64_t vector) {
      return load_floats(&squares[vector * kLanes], count - vector * kLanes);
    });
  }

  // Wider products would cost as much again as the narrow ones.
  bool has_lost_patience(int64_t pairs, int64_t wasted) {
    const double per_score = cycles_per_score(search_.dim) + vectors_.cycles_per_row() / 4;
    return patience_.runs_out(
        static_cast<double>(wasted) * per_score,
        static_cast<double>(pairs) * cycles_per_product(search_.dim, Width::kInt8));
  }

  const VectorSearch& search_;
  const RoundableVectors& vectors_;
  std::unique_ptr<Scorer> scorer_;
  Buffer<float> opposite_;
  TileLengths lengths_;  // for the cosine
  ChosenRows chosen_;
  std::unique_ptr<StrayScanner> strays_;
  FarGroups groups_;
  Patience patience_;
  Multipliers whole_;
  std::unique_ptr<Multipliers> parted_;
};

}  // namespace

Cycles ProductMethod::cycles() const {
  if (search_.dim > kMaxBoundedDim) return kNever;
  Cycles cycles = vectors_.rounding_cycles();
  if (search_.metric == Metric::kCosine) {
    cycles.per_row += vectors_.cycles_per_row() + cycles_per_score(search_.dim);
  }
  cycles.per_query = 300 + static_cast<double>(search_.dim);
  cycles.per_pair = 0.3 + cycles_per_product(search_.dim, kNarrowest);
  cycles.per_chosen_row = kChosenPrice * cycles.per_pair;
  return cycles;
}

std::unique_ptr<Scanner> ProductMethod::scanner() const {
  return std::make_unique<ProductScanner>(search_, vectors_);
}

}  // namespace torchpq::TORCHPQ_SET
