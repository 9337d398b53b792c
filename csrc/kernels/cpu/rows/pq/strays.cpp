#include "kernels/cpu/rows/pq/strays.h"

#include "kernels/cpu/codes.h"
#include "kernels/cpu/rows/pq/rounded_codebook.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// Where most codewords lie, from a few of them. A wrong guess costs only time.
struct Bulk {
  explicit Bulk(const Codebook& book) : centre(book.dim()) {
    constexpr int64_t kSample = 9;
    for (int64_t dim = 0; dim < book.dim(); ++dim) {
      const float* first = book.data + dim / book.dsub * book.ksub * book.dsub + dim % book.dsub;
      std::array<float, kSample> values;
      for (int64_t i = 0; i < kSample; ++i) {
        const float value = first[i * book.ksub / kSample * book.dsub];
        values[i] = std::isfinite(value) ? value : 0;
      }
      std::ranges::sort(values);
      centre[dim] = values[kSample / 2];
      spread = std::max(spread, values[kSample * 3 / 4] - values[kSample / 4]);
    }
  }

  std::vector<float> centre;
  float spread = 0;  // the widest range between the quartiles of a dimension
};

// Beyond this many spreads, int16 has fewer levels left for the bulk than int8 otherwise has.
constexpr float kStraySpreads = 64;

// If more than one codeword in so many is far out, they are the data and no accident.
constexpr int64_t kCodewordsPerStray = 8;

}  // namespace

Strays::Strays(const CpuContext& context, const PqCodes& stored) : stored_(stored) {
  const Codebook& book = stored.codebook;
  const Bulk bulk(book);
  const float reach = kStraySpreads * bulk.spread;
  if (2 * box_around(context, book).extent <= reach) return;

  is_stray_.resize(book.m * book.ksub);
  tamed_.assign(book.data, book.data + book.ksub * book.dim());
  int64_t count = 0;
  for (int64_t sub = 0; sub < book.m; ++sub) {
    const std::span centre(&bulk.centre[sub * book.dsub], book.dsub);
    const int64_t earlier = count;
    for (int64_t word = sub * book.ksub; word < (sub + 1) * book.ksub; ++word) {
      const std::span values(&tamed_[word * book.dsub], book.dsub);
      const auto is_near = [&](float value, float middle) {
        return std::abs(value - middle) <= reach;
      };
      if (std::ranges::equal(values, centre, is_near)) continue;
      std::ranges::copy(centre, values.begin());
      is_stray_[word] = true;
      ++count;
    }
    if (count > earlier) subs_.push_back(sub);
  }
  if (count * kCodewordsPerStray > book.m * book.ksub) subs_.clear();
}

bool Strays::in_row(uint32_t row) const {
  const int64_t bytes = stored_.format.bytes();
  const int64_t ksub = stored_.codebook.ksub;
  const uint8_t* codes = stored_.codes + row * bytes;
  return std::ranges::any_of(subs_, [&](int64_t sub) {
    const uint64_t code = bits_from(codes, bytes, sub * stored_.format.bits) & (ksub - 1);
    return is_stray_[sub * ksub + code];
  });
}

Codebook Strays::tamed() const {
  Codebook book = stored_.codebook;
  if (!empty()) book.data = tamed_.data();
  return book;
}

}  // namespace torchpq::TORCHPQ_SET
