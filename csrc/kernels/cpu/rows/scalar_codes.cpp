// Rows that are stored as scalar codes.
#include "kernels/cpu/filter/tenants.h"
#include "kernels/cpu/rows/scalar/integers.h"
#include "kernels/cpu/scalar_rows.h"
#include "kernels/cpu/search/plain_scorer.h"

namespace torchpq::TORCHPQ_SET {

// In this namespace, so that with_rows is found by its argument.
struct StoredScalars : ScalarCodes {};

namespace {

class ScalarVectors final : public Vectors {
 public:
  explicit ScalarVectors(const ScalarCodes& stored) : stored_{stored} {}

  double cycles_per_row() const override { return static_cast<double>(stored_.format.m) / 8; }

  std::unique_ptr<Scorer> scorer() const override {
    return std::make_unique<PlainScorer<StoredScalars>>(stored_, stored_.format.m);
  }

 private:
  StoredScalars stored_;
};

}  // namespace

void search(const CpuContext& context, const Search& args, const ScalarCodes& rows) {
  if (search_by_tenant(TORCHPQ_SET::search, context, args, rows, 4 * rows.format.m)) return;
  const ScalarVectors vectors(rows);
  const VectorSearch search(args, rows.format.m, rows.format.m);
  ExactMethod exact(search, vectors);
  IntegerMethod integers(search, vectors, rows, args);
  drive(context, args, {rows.codes, rows.format.bytes(), search.dim, rows.scales},
        std::array<Method*, 2>{&exact, &integers});
}

}  // namespace torchpq::TORCHPQ_SET
