#include "kernels/cpu/search/coded_points.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// Four at a time, so that their sums overlap.
template <Metric metric>
[[gnu::flatten]] void score_each(const float* query, std::span<const float* const> vectors,
                                 int64_t dim, float* scores) {
  for (; vectors.size() >= 4; vectors = vectors.subspan(4), scores += 4) {
    store(scores, scores_of<metric>(
                      query, std::array{vectors[0], vectors[1], vectors[2], vectors[3]}, dim));
  }
  for (const float* vector : vectors) *scores++ = score_of<metric>(query, vector, dim);
}

// Decodes rows and scores them as plain vectors. A row that one query wants, others often want too,
// so where a tile has several queries its decoded rows are kept, as far as L2 has room.
class CodeScorer final : public Scorer {
 public:
  explicit CodeScorer(const PqSearch& args)
      : codes_(args.codes),
        bytes_(args.format.bytes()),
        dim_(args.codebook.dim()),
        stride_(round_up(dim_, kLanes)),
        decode_({reinterpret_cast<const uint8_t*>(args.codebook.data), args.format,
                 4 * args.codebook.dsub}),
        rows_at_once_(std::clamp<int64_t>((8 << 10) / (4 * stride_), 1, kMaxRowsAtOnce)),
        capacity_(std::min((512 << 10) / (4 * stride_), kTileRows)),
        decoded_((rows_at_once_ + capacity_) * stride_) {}

  void start_tile(int64_t queries) override {
    kept_ = 0;
    room_ = queries > 1 ? capacity_ : 0;
  }

  // A few rows are decoded before any is scored, as a wide load would wait for narrow stores.
  void score(Metric metric, const float* query, Rows rows, float* scores) override {
    std::array<const float*, kMaxRowsAtOnce> vectors;
    for (int64_t first = 0; first < std::ssize(rows); first += rows_at_once_) {
      const int64_t count = std::min(rows_at_once_, std::ssize(rows) - first);
      for (int64_t i = 0; i < count; ++i) {
        const uint32_t row = rows[first + i];
        vectors[i] = find(row);
        if (vectors[i] != nullptr) continue;
        // No bound can rule out copies of the row that sets the bar, and they come together.
        const bool copy = i > 0 && same_codes(row, rows[first + i - 1]);
        vectors[i] = copy ? vectors[i - 1] : decode(row, i);
      }
      with_metric(metric, [&](auto known) {
        score_each<known()>(query, std::span(vectors).first(count), dim_, scores + first);
      });
    }
  }

 private:
  static constexpr int64_t kMaxRowsAtOnce = 16;

  float* kept_vector(int64_t slot) const { return &decoded_[(rows_at_once_ + slot) * stride_]; }

  const float* find(uint32_t row) const {
    const int64_t slot = slot_of_[row % kTileRows];
    return slot < kept_ && row_in_[slot] == row ? kept_vector(slot) : nullptr;
  }

  bool same_codes(uint32_t a, uint32_t b) const {
    return codes_[a * bytes_] == codes_[b * bytes_] &&
           std::memcmp(codes_ + a * bytes_, codes_ + b * bytes_, bytes_) == 0;
  }

  const float* decode(uint32_t row, int64_t spare_slot) {
    float* to = &decoded_[spare_slot * stride_];
    if (kept_ < room_) {
      slot_of_[row % kTileRows] = kept_;
      row_in_[kept_] = row;
      to = kept_vector(kept_++);
    }
    decode_(codes_ + row * bytes_, to);
    return to;
  }

  const uint8_t* codes_;
  int64_t bytes_;
  int64_t dim_;
  int64_t stride_;
  Decoder decode_;
  int64_t rows_at_once_;
  int64_t capacity_;
  int64_t room_ = 0;
  int64_t kept_ = 0;
  Buffer<float> decoded_;  // (rows_at_once + capacity, stride): spare slots, then those that keep
  std::array<uint16_t, kTileRows> slot_of_{};  // a hint, which row_in_ confirms
  std::array<uint32_t, kTileRows> row_in_;
};

class CodeRounder final : public Rounder {
 public:
  CodeRounder(const uint8_t* codes, std::shared_ptr<const RoundedCodebook> book)
      : codes_(codes),
        book_(std::move(book)),
        decode_(book_->entries()),
        stride_(round_up(book_->entries().format.m * book_->entries().bytes, kPartBytes)),
        block_(kBlockRows * stride_) {
    std::fill_n(block_.data(), kBlockRows * stride_, 0);
  }

  Grid fill(Rows rows, WordTile& tile) override {
    const int64_t bytes = book_->entries().format.bytes();
    for (int64_t first = 0; first < std::ssize(rows); first += kBlockRows) {
      for (int64_t i = 0; i < std::min(kBlockRows, std::ssize(rows) - first); ++i) {
        const uint8_t* codes = codes_ + rows[first + i] * bytes;
        __builtin_prefetch(codes + 16 * bytes);
        decode_(codes, &block_[i * stride_]);
      }
      tile.set_block(first, block_.data(), stride_);
    }
    return book_->grid();
  }

 private:
  const uint8_t* codes_;
  std::shared_ptr<const RoundedCodebook> book_;
  Decoder decode_;
  int64_t stride_;
  Buffer<uint8_t> block_;  // (kBlockRows, stride)
};

int64_t rounded_values(const PqSearch& args) {
  return args.codebook.dim() << RoundedCodebook::entry_format(args.format).bits;
}

}  // namespace

CodedPoints::CodedPoints(const PqSearch& args)
    : args_(args),
      narrow_(rounded_values(args), args.codebook, args.format, Width::kInt8),
      wide_(rounded_values(args), args.codebook, args.format, Width::kInt16) {}

double CodedPoints::cycles_per_row() const {
  return Decoder::cycles_per_row(args_.format, 4 * args_.codebook.dsub);
}

std::unique_ptr<Scorer> CodedPoints::scorer() const { return std::make_unique<CodeScorer>(args_); }

Cycles CodedPoints::rounding_cycles() const {
  const CodeFormat format = RoundedCodebook::entry_format(args_.format);
  const auto dim = static_cast<double>(args_.codebook.dim());
  const auto values = static_cast<double>(rounded_values(args_));
  if (3 * values > kScratchLimit / 4.0) return kNever;
  const double per_row = static_cast<double>(format.m) * (format.bits == 8 ? 1 : 2) + dim / 8;
  return {.once = 10 * values, .per_row = per_row, .per_query = 0, .per_pair = 0};
}

void CodedPoints::prepare_rounding(const CpuContext& context) {
  if (kHasDotInt8) narrow_.prepare(context);
  wide_.prepare(context);
}

std::unique_ptr<Rounder> CodedPoints::rounder(Width width) const {
  return std::make_unique<CodeRounder>(args_.codes,
                                       (width == Width::kInt8 ? narrow_ : wide_).get());
}

}  // namespace torchpq::TORCHPQ_SET
