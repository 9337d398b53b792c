// Loops here take codewords a run at a time, so that they vectorise however short a codeword is.
#include "kernels/cpu/rows/pq/rounded_codebook.h"

#include <vector>

namespace torchpq::TORCHPQ_SET {
namespace {

// Codes of 1, 2 or 4 bits are looked up a byte at a time, so for them an entry joins the codewords
// of several sub-quantizers.
CodeFormat entry_format(CodeFormat format) {
  return 8 % format.bits == 0 ? CodeFormat{format.bytes(), 8} : format;
}

int64_t run_codewords(const Codebook& book) { return std::min(book.ksub, kLanes); }

// Rounds the codewords of one sub-quantizer after another.
template <class Int>
class CodewordRounder {
 public:
  CodewordRounder(const Codebook& book, const Grid& grid, float levels)
      : book_(book),
        grid_(grid),
        levels_(levels),
        run_(run_codewords(book) * book.dsub),
        centres_(run_),
        squares_(run_),
        words_(book.ksub * book.dsub) {}

  const Int* words() const { return words_.data(); }

  // Returns the largest squared error of a codeword.
  float round(int64_t sub) {
    const int64_t count = book_.ksub * book_.dsub;
    const float* values = book_.data + sub * count;
    for (int64_t i = 0; i < run_; i += book_.dsub) {
      for (int64_t j = 0; j < book_.dsub; ++j) {
        centres_[i + j] = grid_.box->centre[sub * book_.dsub + j];
      }
    }
    F32 worst{};
    for (int64_t first = 0; first < count; first += run_) {
      for_each_vector(run_, [&](int64_t i, auto lanes) {
        const F32 exact =
            (load_floats(values + first + i, lanes) - load_floats(&centres_[i], lanes)) *
            grid_.scale;
        const F32 rounded = round_within(exact, levels_);
        store(&squares_[i], (exact - rounded) * (exact - rounded));
        store_rounded(reinterpret_cast<uint8_t*>(&words_[first + i]), to_int(rounded),
                      Width{sizeof(Int)});
      });
      worst = greater(errors_of_run(), worst);
    }
    return reduce(worst, greater);
  }

 private:
  F32 errors_of_run() const {
    F32 errors{};
    with_constant<1, 2, 4, 8>(book_.ksub < kLanes ? 0 : book_.dsub, [&]<class Dsub>(Dsub) {
      if constexpr (std::is_integral_v<Dsub>) {
        for (int64_t word = 0; word < run_codewords(book_); ++word) {
          const float* own = &squares_[word * book_.dsub];
          errors[word] = std::accumulate(own, own + book_.dsub, 0.0F);
        }
      } else {
        const auto vector_of = [&](int64_t i) { return load<F32>(&squares_[i * kLanes]); };
        errors = reduce_each<Dsub::value>(vector_of, plus);
      }
    });
    return errors;
  }

  const Codebook& book_;
  Grid grid_;
  float levels_;
  int64_t run_;  // in values
  Buffer<float> centres_;
  Buffer<float> squares_;
  Buffer<Int> words_;  // (ksub, dsub)
};

}  // namespace

Box box_around(const CpuContext& context, const Codebook& book) {
  std::vector<float> low(round_up(book.dim(), kLanes));
  std::vector<float> high(low.size());
  std::fill_n(low.begin(), book.dim(), kInfinity);
  std::fill_n(high.begin(), book.dim(), -kInfinity);
  const int64_t count = book.ksub * book.dsub;
  const int64_t run = run_codewords(book) * book.dsub;
  for_each_item(context, book.m, count, [&](int64_t sub) {
    int64_t dim = 0;
    for_each_vector(run, [&](int64_t i, auto lanes) {
      F32 least = splat(kInfinity);
      F32 most = splat(-kInfinity);
      for (int64_t first = 0; first < count; first += run) {
        const F32 values = load_floats(book.data + sub * count + first + i, lanes);
        least = lesser(values, least);
        most = greater(values, most);
      }
      for (int64_t lane = 0; lane < lanes; ++lane, dim = dim + 1 < book.dsub ? dim + 1 : 0) {
        const int64_t at = sub * book.dsub + dim;
        low[at] = lesser(least[lane], low[at]);
        high[at] = greater(most[lane], high[at]);
      }
    });
  });
  Box box(book.dim());
  box.enclose(low.data(), high.data());
  return box;
}

int64_t RoundedCodebook::values(const Codebook& book, CodeFormat format) {
  return book.dim() << entry_format(format).bits;
}

Cycles RoundedCodebook::cycles(const Codebook& book, CodeFormat format) {
  const auto count = static_cast<double>(values(book, format));
  if (3 * count > kScratchLimit / 4.0) return kNever;
  const auto [entries, bits] = entry_format(format);
  const auto per_row = static_cast<double>(entries * (bits == 8 ? 8 : 16) + book.dim()) / 8;
  return {.once = 10 * count, .per_row = per_row, .per_query = 0, .per_pair = 0};
}

RoundedCodebook::RoundedCodebook(const CpuContext& context, const Codebook& book, CodeFormat format,
                                 Width width)
    : box_(box_around(context, book)),
      levels_(levels_for(width, book.dim())),
      scale_(scale_for(box_.extent, levels_)),
      format_(entry_format(format)),
      entry_bytes_(format_.bits / format.bits * book.dsub * bytes_of(width)),
      bytes_((format_.m * entry_bytes_) << format_.bits) {
  if (width == Width::kInt8) {
    fill<int8_t>(context, book, format.bits);
  } else {
    fill<int16_t>(context, book, format.bits);
  }
}

template <class Int>
void RoundedCodebook::fill(const CpuContext& context, const Codebook& book, int code_bits) {
  const int64_t joined = format_.bits / code_bits;
  const int64_t entries = int64_t{1} << format_.bits;
  // The padding bits of a row's last byte name zeros.
  if (format_.m * joined > book.m) {
    std::fill_n(&bytes_[(format_.m - 1) * entries * entry_bytes_], entries * entry_bytes_, 0);
  }
  std::vector<float> errors(book.m);
  for_each_range(context, format_.m, entries * joined * book.dsub, [&](Range own) {
    CodewordRounder<Int> codewords(book, grid(), levels_);
    for (int64_t sub = own.begin * joined; sub < std::min(own.end * joined, book.m); ++sub) {
      errors[sub] = codewords.round(sub);
      const Int* words = codewords.words();
      auto* to = reinterpret_cast<Int*>(&bytes_[sub / joined * entries * entry_bytes_]);
      if (joined == 1) {
        std::copy_n(words, entries * book.dsub, to);
        continue;
      }
      const int64_t place = sub % joined;
      with_constant<1, 2, 4, 8>(book.dsub, [=, last_code = book.ksub - 1](auto dsub) {
        for (int64_t entry = 0; entry < entries; ++entry) {
          std::memcpy(to + (entry * joined + place) * dsub,
                      words + (entry >> place * code_bits & last_code) * dsub, dsub * sizeof(Int));
        }
      });
    }
  });
  error_ = std::sqrt(std::accumulate(errors.begin(), errors.end(), 0.0F));
}

}  // namespace torchpq::TORCHPQ_SET
