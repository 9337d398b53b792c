#include "kernels/cpu/search/exact.h"

#include "kernels/cpu/filter/chosen_rows.h"

namespace torchpq::TORCHPQ_SET {

void ListQuery::set(int64_t list, int64_t first_query, uint32_t query) {
  const int64_t dim = search_.dim;
  const float* from = search_.query(first_query + query);
  const float* centroid = search_.centroid(list);
  const bool subtract = centroid != nullptr && search_.metric == Metric::kL2;
  float* to = vector_.data();
  for_each_vector(dim, [&](int64_t i, auto lanes) {
    const F32 values = load_floats(from + i, lanes);
    store(to + i, subtract ? values - load_floats(centroid + i, lanes) : values);
  });
  query_ = query;
  centroid_ = centroid;
  if (search_.metric == Metric::kL2 || search_.centroids == nullptr) return;
  const float product = score_of<Metric::kIp>(from, centroid, dim);
  const bool is_ip = search_.metric == Metric::kIp;
  base_ = is_ip ? product : 0;
  // A cosine sums the centroid's terms along with the row's.
  const double size = is_ip ? std::abs(product) : weighted_magnitude(to, centroid, dim);
  centroid_term_ = size < 0x1p125 ? product + size * (is_ip ? 0x1p-23 : sum_error(dim)) : kNan;
}

double ListQuery::ceiling(const Leaders& leaders, double magnitude) const {
  const double worst = cost_of_bar(leaders, query_);
  if (worst > 0x1p126) return kNan;
  if (search_.metric != Metric::kL2) return worst + allowance(magnitude);
  return (worst + underflow_error(search_.dim)) * (1 + sum_error(search_.dim));
}

double ListQuery::allowance(double magnitude) const {
  // A partial sum that overflows could give any row the best score.
  if (!(magnitude < 0x1p125)) return kNan;
  return centroid_term_ + magnitude * (sum_error(search_.dim) + 0x1p-23) +
         underflow_error(search_.dim);
}

void ListQuery::score(Rows rows, float* scores) const {
  scorer_.score({search_.metric, vector(), centroid_, query_}, rows, scores);
  if (search_.metric != Metric::kIp) return;
  for (size_t i = 0; i < rows.size(); ++i) scores[i] += base_;
}

int64_t ListQuery::settle(Rows rows, Leaders& leaders) const {
  std::array<float, kTileRows> scores;
  std::array<Key, kTileRows> keys;
  tally("rescored", std::ssize(rows));
  score(rows, scores.data());
  const Key bar = leaders.bar(query_);
  int64_t kept = 0;
  int64_t wasted = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    // Subtracting from zero gives both zeros one key.
    const float cost = search_.metric == Metric::kL2 ? scores[i] : 0 - scores[i];
    const Key key = make_key(ordered_bits(cost), rows[i]);
    keys[kept] = key;
    kept += static_cast<int>(key < bar) & static_cast<int>(!std::isnan(cost));
    wasted += key_cost(key) > key_cost(bar);
  }
  leaders.offer(query_, std::span(keys.data(), kept));
  // Before there is a bar all rows are kept, but good estimates admit only a few times k.
  return wasted + (leaders.only_count() ? 0 : std::max<int64_t>(kept - 3 * leaders.k(), 0));
}

float weighted_magnitude(const float* a, const float* b, int64_t dim) {
  F32 sum{};
  for_each_vector(dim, [&](int64_t i, auto lanes) {
    sum = multiply_add(magnitude(load<F32>(a + i)), magnitude(load_floats(b + i, lanes)), sum);
  });
  return reduce(sum, plus);
}

namespace {

class ExactScanner final : public Scanner {
 public:
  ExactScanner(const VectorSearch& search, const Vectors& vectors)
      : tile_rows_(std::min<int64_t>(tile_rows_for(4 * search.dim), 256)),
        scorer_(vectors.scorer()),
        query_(search, *scorer_) {}

  void run(const Scan& scan, Leaders& leaders) override {
    for_each_tile(scan, tile_rows_, [&](Rows rows) {
      scorer_->start_tile(std::ssize(scan.queries));
      chosen_.set_tile(scan, rows, leaders, 1);
      for (const uint32_t query : scan.queries) {
        const Rows own = chosen_.choose(query, kTileRows) ? chosen_.rows() : rows;
        if (own.empty()) continue;
        query_.set(scan, query);
        query_.settle(own, leaders);
      }
    });
  }

 private:
  int64_t tile_rows_;
  ChosenRows chosen_;
  std::unique_ptr<Scorer> scorer_;
  ListQuery query_;
};

}  // namespace

Cycles ExactMethod::cycles() const {
  return {.once = 0,
          .per_row = vectors_.cycles_per_row(),
          .per_query = 100,
          .per_pair = cycles_per_score(search_.dim),
          .per_chosen_row = cycles_per_score(search_.dim)};
}

std::unique_ptr<Scanner> ExactMethod::scanner() const {
  return std::make_unique<ExactScanner>(search_, vectors_);
}

}  // namespace torchpq::TORCHPQ_SET
