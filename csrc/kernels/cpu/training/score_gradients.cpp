#include <optional>

#include "kernels/cpu/buffer.h"
#include "kernels/cpu/codes.h"
#include "kernels/cpu/decoder.h"
#include "kernels/cpu/scalar_rows.h"
#include "kernels/cpu/threads.h"
#include "kernels/gradients.h"

namespace torchpq::TORCHPQ_SET {
namespace {

const uint8_t* codes_of(const Winners& winners, int64_t winner) {
  return static_cast<const uint8_t*>(winners.rows.data) + winner * winners.format.bytes();
}

// One thread's query and winner, as floats.
class Pair {
 public:
  explicit Pair(const Winners& winners)
      : winners_(winners), query_(winners.dim), vector_(winners.dim) {
    if (winners.kind != Winners::Kind::kProductCodes) return;
    decoder_.emplace(Entries{reinterpret_cast<const uint8_t*>(winners.codebook.data),
                             winners.format, winners.codebook.dsub * int64_t{sizeof(float)}});
  }

  // Calls body(winner, slope) with each winner of `query` that is worth anything in vector().
  template <class Body>
  void for_each_winner(int64_t query, const Body& body) {
    copy_floats(winners_.queries, query * winners_.dim, winners_.dim, query_.data());
    for (int64_t winner = query * winners_.k; winner < (query + 1) * winners_.k; ++winner) {
      if (winners_.worth(winner) == 0) continue;
      read(winner);
      body(winner, slope(winners_.worth(winner)));
    }
  }

  const float* query() const { return query_.data(); }
  const float* vector() const { return vector_.data(); }

 private:
  void read(int64_t winner) {
    const float scale = winners_.scale(winner);
    if (decoder_) {
      (*decoder_)(codes_of(winners_, winner), vector_.data());
      if (winners_.centroids != nullptr) place(winner, vector(), 1);
    } else if (winners_.kind == Winners::Kind::kFloats) {
      with_type(winners_.rows,
                [&](const auto* rows) { place(winner, rows + winner * winners_.dim, scale); });
    } else if (winners_.format.bits == 8) {
      place(winner, ScalarRow<8>{codes_of(winners_, winner), scale}, 1);
    } else {
      place(winner, ScalarRow<4>{codes_of(winners_, winner), scale}, 1);
    }
  }

  template <class Row>
  void place(int64_t winner, Row row, float scale) {
    const int64_t centroid = winners_.list(winner) * winners_.dim;
    for_each_vector(winners_.dim, [&](int64_t i, auto lanes) {
      F32 values = load_floats(row + i, lanes) * scale;
      if (winners_.centroids != nullptr)
        values += load_floats(winners_.centroids + centroid + i, lanes);
      store(&vector_[i], values);
    });
  }

  Slope slope(float worth) const {
    if (winners_.metric != Metric::kCosine) return Slope::of_plain(winners_.metric, worth);
    const auto products =
        scores_of<Metric::kIp>(vector(), std::array{query(), vector()}, winners_.dim);
    return Slope::of_cosine(worth, products[0], std::sqrt(products[1]));
  }

  const Winners& winners_;
  Buffer<float> query_;
  Buffer<float> vector_;
  std::optional<Decoder> decoder_;
};

int64_t cycles_per_query(const Winners& winners) { return (winners.k + 1) * (20 + winners.dim); }

Buffer<Slope> cosine_slopes(const CpuContext& context, const Winners& winners) {
  Buffer<Slope> slopes(winners.size());
  std::fill_n(slopes.data(), winners.size(), Slope{});
  for_each_range(context, winners.count, cycles_per_query(winners), [&](Range own) {
    Pair pair(winners);
    for (int64_t query = own.begin; query < own.end; ++query) {
      pair.for_each_winner(query, [&](int64_t winner, Slope slope) { slopes[winner] = slope; });
    }
  });
  return slopes;
}

// Adds what the winners of some queries give to the codewords of some sub-quantizers.
template <Metric metric, class Dsub>
void add_slab(const Winners& winners, const Slope* slopes, Range queries, Range subs, Dsub dsub,
              float* __restrict sums) {
  const Buffer<float> query(subs.size() * dsub);
  const Buffer<float> zeros(subs.size() * dsub);
  std::fill_n(zeros.data(), subs.size() * dsub, 0.F);
  const int bits = winners.format.bits;
  const int64_t bytes = winners.format.bytes();
  const int64_t first = subs.begin * dsub;
  for (int64_t at = queries.begin; at < queries.end; ++at) {
    copy_floats(winners.queries, at * winners.dim + first, subs.size() * dsub, query.data());
    for (int64_t winner = at * winners.k; winner < (at + 1) * winners.k; ++winner) {
      const Slope slope = metric == Metric::kCosine
                              ? slopes[winner]
                              : Slope::of_plain(metric, winners.worth(winner));
      if (slope.first == 0) continue;
      const uint8_t* codes = codes_of(winners, winner);
      const float* centroid = winners.centroids == nullptr
                                  ? zeros.data()
                                  : winners.centroids + winners.list(winner) * winners.dim + first;
      for (int64_t own = 0; own < subs.size(); ++own) {
        const int64_t sub = subs.begin + own;
        const auto code = static_cast<int64_t>(
            bits == 8 ? codes[sub] : bits_from(codes, bytes, sub * bits) & ((1U << bits) - 1));
        const int64_t entry = ((sub << bits) + code) * dsub;
        for (int64_t i = 0; i < dsub; ++i) {
          const float value = centroid[own * dsub + i] + winners.codebook.data[entry + i];
          sums[entry + i] += slope.by_winner(metric, query[own * dsub + i], value);
        }
      }
    }
  }
}

}  // namespace

void query_gradients(const CpuContext& context, const QueryGradients& args) {
  const Winners& winners = args.winners;
  for_each_range(context, winners.count, cycles_per_query(winners), [&](Range own) {
    Pair pair(winners);
    const Buffer<F32> sums(ceil_div(winners.dim, kLanes));
    for (int64_t query = own.begin; query < own.end; ++query) {
      std::fill_n(sums.data(), ceil_div(winners.dim, kLanes), F32{});
      pair.for_each_winner(query, [&](int64_t /*winner*/, Slope slope) {
        for_each_vector(winners.dim, [&](int64_t i, auto lanes) {
          sums[i / kLanes] += slope.by_query(winners.metric, load<F32>(pair.query() + i),
                                             load_floats(pair.vector() + i, lanes));
        });
      });
      std::memcpy(args.gradients + query * winners.dim, sums.data(), winners.dim * sizeof(float));
    }
  });
}

// A task owns a slab of sub-quantizers, whose sums stay in cache, for a share of the queries. Each
// share has a table of sums to itself, and the sizes alone decide the shares.
void codebook_gradients(const CpuContext& context, const CodebookGradients& args) {
  constexpr int64_t kSlabChannels = 32;
  constexpr int64_t kWantedTasks = 32;
  const Winners& winners = args.winners;
  const Codebook& book = winners.codebook;
  const int64_t size = book.dim() * book.ksub;
  const int64_t slabs = std::min(book.m, ceil_div(book.dim(), kSlabChannels));
  const int64_t shares = std::max<int64_t>(
      std::min({winners.size() / (16 * book.ksub), winners.count, kWantedTasks / slabs}), 1);
  const Buffer<float> others((shares - 1) * size);
  const Buffer<Slope> slopes =
      winners.metric == Metric::kCosine ? cosine_slopes(context, winners) : Buffer<Slope>();
  tally("shares", shares);

  const int64_t cycles = (winners.size() / shares + book.ksub) * ceil_div(book.dim(), slabs);
  for_each_item(context, shares * slabs, cycles, [&](int64_t task) {
    const Range queries = Range{0, winners.count}.part(task / slabs, shares);
    const Range subs = Range{0, book.m}.part(task % slabs, slabs);
    float* sums = task < slabs ? args.gradients : &others[(task / slabs - 1) * size];
    std::fill_n(sums + subs.begin * book.ksub * book.dsub, subs.size() * book.ksub * book.dsub,
                0.F);
    with_constant<2, 4, 8>(book.dsub, [&](auto dsub) {
      const auto add = winners.metric == Metric::kIp   ? add_slab<Metric::kIp, decltype(dsub)>
                       : winners.metric == Metric::kL2 ? add_slab<Metric::kL2, decltype(dsub)>
                                                       : add_slab<Metric::kCosine, decltype(dsub)>;
      add(winners, slopes.data(), queries, subs, dsub, sums);
    });
  });
  for_each_range(context, size, shares - 1, [&](Range own) {
    for (int64_t share = 0; share + 1 < shares; ++share) {
      for (int64_t i = own.begin; i < own.end; ++i) args.gradients[i] += others[share * size + i];
    }
  });
}

}  // namespace torchpq::TORCHPQ_SET
