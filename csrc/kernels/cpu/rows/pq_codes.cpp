// Rows that are stored as product-quantization codes.
#include "kernels/cpu/filter/tenants.h"
#include "kernels/cpu/rows/pq/lookup.h"
#include "kernels/cpu/rows/pq/rounded_codebook.h"
#include "kernels/cpu/rows/pq/strays.h"
#include "kernels/cpu/search/product.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// Four at a time, so that their sums overlap.
template <Metric metric>
[[gnu::flatten]] void score_each(Target target, std::span<const float* const> vectors, int64_t dim,
                                 float* scores) {
  for (; vectors.size() >= 4; vectors = vectors.subspan(4), scores += 4) {
    store(scores, scores_for<metric>(
                      target, std::array{vectors[0], vectors[1], vectors[2], vectors[3]}, dim));
  }
  for (const float* vector : vectors) {
    *scores++ = scores_for<metric>(target, std::array{vector}, dim)[0];
  }
}

// Decodes rows and scores them as plain vectors. A row that one query wants, others often want too,
// so where a tile has several queries its decoded rows are kept, as far as L2 has room.
class CodeScorer final : public Scorer {
 public:
  explicit CodeScorer(const PqCodes& stored)
      : codes_(stored.codes),
        bytes_(stored.format.bytes()),
        dim_(stored.codebook.dim()),
        stride_(round_up(dim_, kLanes)),
        decode_({reinterpret_cast<const uint8_t*>(stored.codebook.data), stored.format,
                 4 * stored.codebook.dsub}),
        rows_at_once_(std::clamp<int64_t>((8 << 10) / (4 * stride_), 1, kMaxRowsAtOnce)),
        capacity_(std::min((512 << 10) / (4 * stride_), kTileRows)),
        decoded_((rows_at_once_ + capacity_) * stride_) {}

  void start_tile(int64_t queries) override {
    kept_ = 0;
    room_ = queries > 1 ? capacity_ : 0;
  }

  // A few rows are decoded before any is scored, as a wide load would wait for narrow stores.
  void score(Target target, Rows rows, float* scores) override {
    const RowMemory memory{codes_, bytes_, dim_};
    std::array<const float*, kMaxRowsAtOnce> vectors;
    for (int64_t first = 0; first < std::ssize(rows); first += rows_at_once_) {
      const int64_t count = std::min(rows_at_once_, std::ssize(rows) - first);
      for (int64_t i = 0; i < count; ++i) {
        const uint32_t row = rows[first + i];
        vectors[i] = find(row);
        if (vectors[i] != nullptr) continue;
        // No bound can rule out copies of the row that sets the bar, and they come together.
        const bool copy = i > 0 && memory.are_copies(row, rows[first + i - 1]);
        vectors[i] = copy ? vectors[i - 1] : decode(row, i);
      }
      with_any_metric(target.metric, [&](auto known) {
        score_each<known()>(target, std::span(vectors).first(count), dim_, scores + first);
      });
    }
  }

  void read(uint32_t row, float* to) const override { decode_(codes_ + row * bytes_, to); }

 private:
  static constexpr int64_t kMaxRowsAtOnce = 16;

  float* kept_vector(int64_t slot) const { return &decoded_[(rows_at_once_ + slot) * stride_]; }

  const float* find(uint32_t row) const {
    const int64_t slot = slot_of_[row % kTileRows];
    return slot < kept_ && row_in_[slot] == row ? kept_vector(slot) : nullptr;
  }

  const float* decode(uint32_t row, int64_t spare_slot) {
    float* to = &decoded_[spare_slot * stride_];
    if (kept_ < room_) {
      slot_of_[row % kTileRows] = kept_;
      row_in_[kept_] = row;
      to = kept_vector(kept_++);
    }
    read(row, to);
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
  CodeRounder(const PqCodes& stored, std::shared_ptr<const RoundedCodebook> book)
      : Rounder(book->row_bytes()), stored_(stored), book_(std::move(book)) {}

  Grid fill(Rows rows, WordTile& tile) override {
    const Decoder decode = book_->decoder();
    const int64_t bytes = stored_.format.bytes();
    set_rows(rows, tile, [&, codes = stored_.codes](uint32_t row, uint8_t* to) {
      __builtin_prefetch(codes + (row + int64_t{16}) * bytes);
      decode(codes + row * bytes, to);
    });
    return book_->grid();
  }

 private:
  const PqCodes& stored_;
  std::shared_ptr<const RoundedCodebook> book_;
};

class CodedVectors final : public RoundableVectors {
 public:
  explicit CodedVectors(const PqCodes& stored) : stored_(stored) {}

  double cycles_per_row() const override {
    return Decoder::cycles_per_row(stored_.format, 4 * stored_.codebook.dsub);
  }

  std::unique_ptr<Scorer> scorer() const override { return std::make_unique<CodeScorer>(stored_); }

  Cycles rounding_cycles() const override {
    return RoundedCodebook::cycles(stored_.codebook, stored_.format);
  }

  void prepare_rounding(const CpuContext& context) override {
    strays_ = std::make_unique<Strays>(context, stored_);
    if (kHasDotInt8) narrow_ = rounded(context, Width::kInt8);
    wide_ = rounded(context, Width::kInt16);
  }

  bool has_strays() const override { return !strays_->empty(); }
  bool is_stray(uint32_t row) const override { return strays_->in_row(row); }

  std::unique_ptr<Rounder> rounder(Width width) const override {
    return std::make_unique<CodeRounder>(stored_, (width == Width::kInt8 ? narrow_ : wide_)->get());
  }

 private:
  using Rounded = FromCodebook<RoundedCodebook>;

  std::unique_ptr<Rounded> rounded(const CpuContext& context, Width width) const {
    const Codebook book = strays_->tamed();
    const int64_t values = RoundedCodebook::values(book, stored_.format);
    auto made = std::make_unique<Rounded>(values, book, stored_.format, width);
    made->prepare(context);
    return made;
  }

  const PqCodes& stored_;
  std::unique_ptr<Strays> strays_;
  std::unique_ptr<Rounded> narrow_;
  std::unique_ptr<Rounded> wide_;
};

}  // namespace

void search(const CpuContext& context, const Search& args, const PqCodes& rows) {
  if (search_by_tenant(TORCHPQ_SET::search, context, args, rows, 4 * rows.codebook.dim())) return;
  CodedVectors vectors(rows);
  const VectorSearch search(args, rows.codebook.dim(), rows.codebook.dim());
  ExactMethod exact(search, vectors);
  const bool one_table = args.metric == Metric::kIp && args.count == 1;
  LookupMethod lookup(search, vectors, rows, args.lists.rows,
                      one_table ? std::max<int64_t>(args.lists.nprobe / context.threads(), 1) : 1);
  ProductMethod product(search, vectors);
  drive(context, args, {rows.codes, rows.format.bytes(), search.dim},
        std::array<Method*, 3>{&exact, &lookup, &product}, &vectors);
}

}  // namespace torchpq::TORCHPQ_SET
