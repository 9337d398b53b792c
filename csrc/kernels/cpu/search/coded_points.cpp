#include "kernels/cpu/search/coded_points.h"

#include <vector>

#include "kernels/cpu/codes.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// Adds the terms of one codeword to sums that are as wide as it is, or else to a whole vector.
template <Metric metric, class Sum>
Sum add_codeword(Sum sum, const float* x, const float* word, auto dsub) {
  if constexpr (std::is_same_v<Sum, F32>) {
    for_each_vector(dsub, [&](int64_t i, auto lanes) {
      sum = add_term<metric>(sum, load_floats(x + i, lanes), load_floats(word + i, lanes));
    });
    return sum;
  } else {
    const Sum a = load<Sum>(x);
    const Sum b = load<Sum>(word);
    return sum + (metric == Metric::kL2 ? (a - b) * (a - b) : a * b);
  }
}

template <class Dsub>
auto zero_sum(Dsub /*dsub*/) {
  if constexpr (std::is_integral_v<Dsub>) {
    return F32{};
  } else if constexpr (Dsub::value == 1) {
    return 0.0F;
  } else {
    return Vector<float, std::min(Dsub::value, kLanes)>{};
  }
}

template <Metric metric, class Bits, class Dsub>
[[gnu::flatten]] void score_codes(const PqSearch& args, Bits bits, Dsub dsub, const float* query,
                                  Rows rows, float* scores) {
  const int64_t m = args.format.m;
  const int64_t bytes = args.format.bytes();
  const uint8_t* scored = nullptr;
  for (const uint32_t row : rows) {
    const uint8_t* codes = args.codes + row * bytes;
    // No bound can rule out copies of the row that sets the bar, and they come one after another.
    if (scored != nullptr && scored[0] == codes[0] && std::memcmp(scored, codes, bytes) == 0) {
      scores[0] = scores[-1];
      ++scores;
      continue;
    }
    scored = codes;
    const auto add = [&](auto sum, int64_t sub) {
      const int64_t word = (sub << bits) + read_code(codes, sub, bits);
      return add_codeword<metric>(sum, query + sub * dsub, args.codebook.data + word * dsub, dsub);
    };
    // Two sums, so that neither waits for its last addition.
    auto even = zero_sum(dsub);
    auto odd = even;
    for (int64_t pair = 0; pair < m / 2; ++pair) {
      even = add(even, 2 * pair);
      odd = add(odd, 2 * pair + 1);
    }
    if (m % 2 != 0) even = add(even, m - 1);
    *scores++ = reduce(even + odd, plus);
  }
}

CodeFormat entry_format(CodeFormat format) {
  return 8 % format.bits == 0 ? CodeFormat{format.bytes(), 8} : format;
}

void enclose_codewords(const CpuContext& context, const Codebook& book, Box& box) {
  std::vector<float> low(round_up(book.dim(), kLanes));
  std::vector<float> high(low.size());
  for_each_item(context, book.dim(), 2 * book.ksub, [&](int64_t i) {
    const float* values = book.data + i / book.dsub * book.ksub * book.dsub + i % book.dsub;
    float least = kInfinity;
    float most = -kInfinity;
    for (int64_t code = 0; code < book.ksub; ++code) {
      least = lesser(values[code * book.dsub], least);
      most = greater(values[code * book.dsub], most);
    }
    low[i] = least;
    high[i] = most;
  });
  box.enclose(low.data(), high.data());
}

// Rounds the codewords of one sub-quantizer and returns the largest squared error among them.
template <class Int>
float round_codewords(const Codebook& book, int64_t sub, const Grid& grid, float levels, Int* to) {
  const float* values = book.data + sub * book.ksub * book.dsub;
  const float* centre = &grid.box->centre[sub * book.dsub];
  float worst = 0;
  for (int64_t code = 0; code < book.ksub; ++code) {
    float error = 0;
    for (int64_t i = 0; i < book.dsub; ++i) {
      const float value = (*values++ - centre[i]) * grid.scale;
      const float rounded = std::rint(lesser(greater(value, -levels), levels));
      error += (value - rounded) * (value - rounded);
      *to++ = static_cast<Int>(rounded);
    }
    worst = greater(error, worst);
  }
  return worst;
}

template <class Int>
RoundedCodebook round_codebook(const CpuContext& context, const PqSearch& args, const Box& box) {
  const Codebook& book = args.codebook;
  const float levels = levels_for(Width{sizeof(Int)}, book.dim());
  const CodeFormat format = entry_format(args.format);
  const int64_t joined = format.bits / args.format.bits;
  const int64_t entries = int64_t{1} << format.bits;
  const int64_t word_bytes = book.dsub * int64_t{sizeof(Int)};
  RoundedCodebook rounded{{&box, scale_for(box.extent, levels), 0},
                          format,
                          joined * word_bytes,
                          Buffer<uint8_t>(format.m * entries * joined * word_bytes)};

  std::vector<float> errors(book.m);
  for_each_range(context, format.m, 4 * entries * joined * book.dsub, [&](Range own) {
    std::vector<Int> words(book.ksub * book.dsub);
    for (int64_t sub = own.begin * joined; sub < own.end * joined; ++sub) {
      if (sub < book.m) {
        errors[sub] = round_codewords(book, sub, rounded.grid, levels, words.data());
      } else {
        std::ranges::fill(words, 0);  // for the padding bits of the last byte
      }
      auto* to =
          reinterpret_cast<Int*>(&rounded.entries[sub / joined * entries * rounded.entry_bytes]);
      if (joined == 1) {
        std::ranges::copy(words, to);
        continue;
      }
      for (int64_t entry = 0; entry < entries; ++entry) {
        const int64_t code = entry >> sub % joined * args.format.bits & (book.ksub - 1);
        std::copy_n(&words[code * book.dsub], book.dsub,
                    to + (entry * joined + sub % joined) * book.dsub);
      }
    }
  });
  rounded.grid.error = std::sqrt(std::accumulate(errors.begin(), errors.end(), 0.0F));
  return rounded;
}

class CodeRounder final : public Rounder {
 public:
  CodeRounder(const uint8_t* codes, const RoundedCodebook& book)
      : codes_(codes),
        book_(book),
        row_bytes_(book.format.m * book.entry_bytes),
        stride_(round_up(row_bytes_, kPartBytes) + kPartBytes),
        block_(kBlockRows * stride_) {
    std::fill_n(block_.data(), kBlockRows * stride_, 0);
  }

  Grid fill(Rows rows, WordTile& tile) override {
    for (int64_t first = 0; first < std::ssize(rows); first += kBlockRows) {
      const Rows block = rows.subspan(first, std::min(kBlockRows, std::ssize(rows) - first));
      with_constant<8>(book_.format.bits, [&](auto bits) {
        with_constant<1, 2, 4, 8, 16>(book_.entry_bytes,
                                      [&](auto size) { decode(block, bits, size); });
      });
      tile.set_block(first, block_.data(), stride_);
    }
    return book_.grid;
  }

 private:
  template <class Bits, class Size>
  void decode(Rows rows, Bits bits, Size size) {
    const int64_t m = book_.format.m;
    const int64_t bytes = book_.format.bytes();
    uint8_t* to = block_.data();
    for (const uint32_t row : rows) {
      const uint8_t* codes = codes_ + row * bytes;
      const uint8_t* entries = book_.entries.data();
      __builtin_prefetch(codes + 16 * bytes);
#pragma GCC unroll 8
      for (int64_t sub = 0; sub < m; ++sub, entries += size << bits) {
        const uint8_t* entry = entries + read_code(codes, sub, bits) * size;
        if constexpr (std::is_integral_v<Size>) {
          // In whole parts; what runs over is overwritten by the next entry, or cleared below.
          for (int64_t i = 0; i < size; i += kPartBytes) {
            std::memcpy(to + sub * size + i, entry + i, kPartBytes);
          }
        } else {
          std::memcpy(to + sub * size, entry, size);
        }
      }
      store(to + row_bytes_, int32_t{0});
      to += stride_;
    }
  }

  const uint8_t* codes_;
  const RoundedCodebook& book_;
  int64_t row_bytes_;
  int64_t stride_;
  Buffer<uint8_t> block_;  // (kBlockRows, stride)
};

}  // namespace

void CodedPoints::score(Metric metric, const float* query, Rows rows, float* scores) const {
  with_metric(metric, [&](auto known_metric) {
    with_constant<4, 8>(args_.format.bits, [&](auto bits) {
      with_constant<1, 2, 4, 8>(args_.codebook.dsub, [&](auto dsub) {
        score_codes<known_metric()>(args_, bits, dsub, query, rows, scores);
      });
    });
  });
}

double CodedPoints::cycles_per_score() const {
  return 20 +
         static_cast<double>(args_.format.m) * (2 + static_cast<double>(args_.codebook.dsub) / 4);
}

Cycles CodedPoints::rounding_cycles() const {
  const CodeFormat format = entry_format(args_.format);
  const auto dim = static_cast<double>(args_.codebook.dim());
  const double values = std::ldexp(dim, format.bits);
  if (3 * values > kScratchLimit / 4.0) return kNever;
  const double per_row = static_cast<double>(format.m) * (format.bits == 8 ? 1 : 4) + dim / 8;
  return {.once = 10 * values, .per_row = per_row, .per_query = 0, .per_pair = 0};
}

void CodedPoints::prepare_rounding(const CpuContext& context) {
  enclose_codewords(context, args_.codebook, box_);
  if (kHasDotInt8) narrow_ = round_codebook<int8_t>(context, args_, box_);
  wide_ = round_codebook<int16_t>(context, args_, box_);
}

std::unique_ptr<Rounder> CodedPoints::rounder(Width width) const {
  return std::make_unique<CodeRounder>(args_.codes, width == Width::kInt8 ? narrow_ : wide_);
}

}  // namespace torchpq::TORCHPQ_SET
