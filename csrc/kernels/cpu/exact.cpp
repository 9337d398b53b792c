// Every CPU kernel in its plainest form.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/adc_scan.h"
#include "kernels/adc_table.h"
#include "kernels/argmax.h"
#include "kernels/build_info.h"
#include "kernels/centroid_means.h"
#include "kernels/hamming_topk.h"
#include "kernels/ivfpq_search.h"
#include "kernels/knn.h"
#include "kernels/l2norm.h"
#include "kernels/lsh_encode.h"
#include "kernels/pack_codes.h"
#include "kernels/pq_decode.h"
#include "kernels/pq_encode.h"
#include "kernels/pq_search.h"
#include "kernels/unpack_codes.h"

namespace torchpq {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

double element(Floats x, int64_t at) {
  if (x.dtype == Dtype::kFloat32) return static_cast<const float*>(x.data)[at];
  if (x.dtype == Dtype::kFloat64) return static_cast<const double*>(x.data)[at];
  const uint32_t bits = static_cast<const uint16_t*>(x.data)[at];
  if (x.dtype == Dtype::kBfloat16) return std::bit_cast<float>(bits << 16);
  const uint32_t magnitude = (bits & 0x7fff) << 13;
  const float value = magnitude >= 0x0f800000 ? std::bit_cast<float>(magnitude | 0x7f800000)
                                              : std::bit_cast<float>(magnitude) * 0x1p112F;
  return bits & 0x8000 ? -value : value;
}

std::vector<float> row_of(Floats x, int64_t row, int64_t width) {
  std::vector<float> values(width);
  for (int64_t i = 0; i < width; ++i) values[i] = static_cast<float>(element(x, row * width + i));
  return values;
}

uint32_t read_code(const uint8_t* row, int64_t index, int bits) {
  if (bits == 8) return row[index];
  const int64_t first = index * bits;
  uint64_t word = 0;
  std::memcpy(&word, row + first / 8, (first % 8 + bits + 7) / 8);
  return (word >> first % 8) & ((uint64_t{1} << bits) - 1);
}

void add_code(uint8_t* row, int64_t index, int bits, uint64_t code) {
  row += index * bits / 8;
  for (code <<= index * bits % 8; code != 0; code >>= 8) *row++ |= code;
}

float score(const float* a, const float* b, int64_t width, Metric metric) {
  float sum = 0;
  if (metric == Metric::kL2) {
    for (int64_t i = 0; i < width; ++i) sum += (a[i] - b[i]) * (a[i] - b[i]);
  } else {
    for (int64_t i = 0; i < width; ++i) sum += a[i] * b[i];
  }
  return sum;
}

template <class Body>
void for_each(CpuContext& context, int64_t count, const Body& body) {
  context.parallel_for(count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

// `scan(query, offer)` calls offer(row, score) for each candidate.
template <class Score, class Scan>
void select(CpuContext& context, const TopK<Score>& top, Metric metric, bool sorted, Scan scan) {
  const Score sign = metric == Metric::kL2 ? 1 : -1;
  const Score worst = std::is_same_v<Score, float> ? kInfinity : double{INT32_MAX};
  for_each(context, top.queries, [&](int64_t query) {
    std::vector<std::pair<Score, int64_t>> found;
    scan(query, [&](int64_t row, Score value) {
      if (!std::isnan(value) && (!top.mask || top.mask[row])) found.emplace_back(sign * value, row);
    });
    const int64_t kept = std::min<int64_t>(top.k, std::ssize(found));
    std::partial_sort(found.begin(), found.begin() + kept, found.end());
    found.resize(kept);
    if (!sorted) std::ranges::sort(found, {}, &std::pair<Score, int64_t>::second);
    for (int64_t i = 0; i < top.k; ++i) {
      top.scores[query * top.k + i] = sign * (i < kept ? found[i].first : worst);
      top.indices[query * top.k + i] = i < kept ? found[i].second : -1;
    }
  });
}

void fill_table(const float* query, const Codebook& book, Metric metric, float* table) {
  for (int64_t i = 0; i < book.m * book.ksub; ++i) {
    table[i] =
        score(query + i / book.ksub * book.dsub, book.data + i * book.dsub, book.dsub, metric);
  }
}

template <class Offer>
void scan_rows(const PqSearch& args, const float* query, float base, int64_t begin, int64_t end,
               Offer offer) {
  const Codebook& book = args.codebook;
  std::vector<float> table(book.m * book.ksub);
  fill_table(query, book, args.metric, table.data());
  for (int64_t row = begin; row < end; ++row) {
    const uint8_t* codes = args.codes + row * args.format.bytes();
    float sum = base;
    for (int64_t sub = 0; sub < book.m; ++sub) {
      sum += table[sub * book.ksub + read_code(codes, sub, args.format.bits)];
    }
    offer(row, sum);
  }
}

}  // namespace

std::vector<std::string> instruction_sets() { return {"portable"}; }
std::string instruction_set() { return "portable"; }
void use_instruction_set(const std::string& name) {
  if (name != "portable") throw std::invalid_argument("unknown instruction set " + name);
}

void adc_table(CpuContext& context, const AdcTable& args) {
  const Codebook& book = args.codebook;
  for_each(context, args.count, [&](int64_t i) {
    fill_table(args.queries + i * book.dim(), book, args.metric,
               args.table + i * book.m * book.ksub);
  });
}

void adc_scan(CpuContext& context, const AdcScan& args) {
  const auto [m, bits] = args.format;
  for_each(context, args.batches * args.queries, [&](int64_t i) {
    const int64_t batch = i / args.queries;
    const auto table =
        row_of(args.table, args.table_of[batch] * args.queries + i % args.queries, m << bits);
    for (int64_t row = 0; row < args.rows; ++row) {
      const uint8_t* codes =
          args.codes + (args.codes_of[batch] * args.rows + row) * args.format.bytes();
      float sum = 0;
      for (int64_t sub = 0; sub < m; ++sub)
        sum += table[(sub << bits) + read_code(codes, sub, bits)];
      args.scores[i * args.rows + row] = sum;
    }
  });
}

void argmax(CpuContext& context, const Argmax& args) {
  for_each(context, args.rows, [&](int64_t row) {
    const auto at = [&](int64_t i) { return element(args.x, row * args.width + i); };
    int64_t best = 0;
    for (int64_t i = 1; i < args.width && !std::isnan(at(best)); ++i) {
      if (!(at(i) <= at(best))) best = i;
    }
    args.indices[row] = best;
  });
}

void l2norm(CpuContext& context, const L2norm& args) {
  for_each(context, args.rows, [&](int64_t row) {
    long double sum = 0;
    for (int64_t i = 0; i < args.width; ++i) {
      const long double value = element(args.x, row * args.width + i);
      sum += value * value;
    }
    if (!args.squared) sum = std::sqrt(sum);
    if (args.x.dtype == Dtype::kFloat64) {
      static_cast<double*>(args.norms)[row] = static_cast<double>(sum);
    } else {
      static_cast<float*>(args.norms)[row] = static_cast<float>(sum);
    }
  });
}

void lsh_encode(CpuContext& context, const LshEncode& args) {
  const int64_t bytes = ceil_div<int64_t>(args.width, 8);
  for_each(context, args.rows, [&](int64_t row) {
    uint8_t* codes = args.codes + row * bytes;
    std::fill_n(codes, bytes, 0);
    for (int64_t i = 0; i < args.width; ++i) {
      if (element(args.x, row * args.width + i) > 0) codes[i / 8] |= 0x80 >> i % 8;
    }
  });
}

void centroid_means(CpuContext& context, const CentroidMeans& args) {
  for_each(context, args.m, [&](int64_t sub) {
    std::vector<double> sums(args.k * args.dsub), totals(args.k);
    for (int64_t at = sub; at < args.rows * args.m; at += args.m) {
      const int64_t label = args.labels[at];
      if (label < 0 || label >= args.k) continue;
      const double weight = args.weights ? args.weights[at] : 1;
      totals[label] += weight;
      for (int64_t i = 0; i < args.dsub; ++i) {
        sums[label * args.dsub + i] += weight * element(args.x, at * args.dsub + i);
      }
    }
    for (int64_t i = 0; i < args.k * args.dsub; ++i) {
      const double total = totals[i / args.dsub];
      args.totals[sub * args.k + i / args.dsub] = static_cast<float>(total);
      args.means[sub * args.k * args.dsub + i] = total > 0 ? sums[i] / total : 0;
    }
  });
}

void pack_codes(CpuContext& context, const PackCodes& args) {
  const auto [m, bits] = args.format;
  for_each(context, args.rows, [&](int64_t row) {
    uint8_t* codes = args.codes + row * args.format.bytes();
    std::fill_n(codes, args.format.bytes(), 0);
    for (int64_t sub = 0; sub < m; ++sub) {
      const int64_t index = args.indices[row * m + sub];
      if (index >> bits != 0) {
        throw std::runtime_error("torchpq::pack_codes: indices must be 0 to " +
                                 std::to_string((1 << bits) - 1) + ", got " +
                                 std::to_string(index));
      }
      add_code(codes, sub, bits, index);
    }
  });
}

void unpack_codes(CpuContext& context, const UnpackCodes& args) {
  const auto [m, bits] = args.format;
  for_each(context, args.rows, [&](int64_t row) {
    for (int64_t sub = 0; sub < m; ++sub) {
      args.indices[row * m + sub] = read_code(args.codes + row * args.format.bytes(), sub, bits);
    }
  });
}

void pq_decode(CpuContext& context, const PqDecode& args) {
  const auto [m, bits] = args.format;
  const int64_t size = args.codeword_bytes;
  for_each(context, args.rows, [&](int64_t row) {
    for (int64_t sub = 0; sub < m; ++sub) {
      const int64_t code = read_code(args.codes + row * args.format.bytes(), sub, bits);
      std::memcpy(args.decoded + (row * m + sub) * size,
                  args.codebook + ((sub << bits) + code) * size, size);
    }
  });
}

void pq_encode(CpuContext& context, const PqEncode& args) {
  const Codebook& book = args.codebook;
  for_each(context, args.rows, [&](int64_t row) {
    const auto x = row_of(args.x, row, book.dim());
    uint8_t* codes = args.codes + row * args.format.bytes();
    std::fill_n(codes, args.format.bytes(), 0);
    for (int64_t sub = 0; sub < book.m; ++sub) {
      float least = kInfinity;
      int64_t best = -1;
      for (int64_t code = 0; code < book.ksub; ++code) {
        const float distance =
            score(&x[sub * book.dsub], book.data + (sub * book.ksub + code) * book.dsub, book.dsub,
                  Metric::kL2);
        if (distance < least || (best < 0 && distance == least)) least = distance, best = code;
      }
      add_code(codes, sub, args.format.bits, std::max<int64_t>(best, 0));
    }
  });
}

void knn(CpuContext& context, const Knn& args) {
  select(context, args.top, args.metric, true, [&](int64_t query, auto offer) {
    for (int64_t row = 0; row < args.top.rows; ++row) {
      const auto point = row_of(args.points, row, args.dim);
      offer(row, score(args.queries + query * args.dim, point.data(), args.dim, args.metric));
    }
  });
}

void pq_search(CpuContext& context, const PqSearch& args) {
  select(context, args.top, args.metric, true, [&](int64_t query, auto offer) {
    scan_rows(args, args.queries + query * args.codebook.dim(), 0, 0, args.top.rows, offer);
  });
}

void ivfpq_search(CpuContext& context, const IvfpqSearch& args) {
  const PqSearch& search = args.search;
  const int64_t dim = search.codebook.dim();
  for (int64_t list = 0; list < args.lists; ++list) {
    const int64_t start = args.list_starts[list], end = args.list_ends[list];
    if (start < 0 || start > end || end > search.top.rows) {
      throw std::runtime_error(
          "torchpq::ivfpq_search: list_starts and list_ends must satisfy 0 <= start <= end <= " +
          std::to_string(search.top.rows) + ", got " + std::to_string(start) + " and " +
          std::to_string(end) + " for list " + std::to_string(list));
    }
  }
  select(context, search.top, search.metric, true, [&](int64_t query, auto offer) {
    std::vector<bool> seen(args.lists);
    for (int64_t probe = 0; probe < args.nprobe; ++probe) {
      const int64_t list = args.probes[query * args.nprobe + probe];
      if (list < -1 || list >= args.lists) {
        throw std::runtime_error("torchpq::ivfpq_search: probes must be -1 to " +
                                 std::to_string(args.lists - 1) + ", got " + std::to_string(list));
      }
      if (list == -1 || seen[list]) continue;
      seen[list] = true;
      const float* centroid = args.centroids + list * dim;
      auto residual = row_of({search.queries, Dtype::kFloat32}, query, dim);
      float base = 0;
      if (search.metric == Metric::kL2) {
        for (int64_t i = 0; i < dim; ++i) residual[i] -= centroid[i];
      } else {
        base = score(residual.data(), centroid, dim, Metric::kIp);
      }
      scan_rows(search, residual.data(), base, args.list_starts[list], args.list_ends[list], offer);
    }
  });
}

void hamming_topk(CpuContext& context, const HammingTopk& args) {
  select(context, args.top, Metric::kL2, args.sorted, [&](int64_t query, auto offer) {
    for (int64_t row = 0; row < args.top.rows; ++row) {
      int32_t distance = 0;
      for (int64_t i = 0; i < args.bytes; ++i) {
        distance += std::popcount<uint8_t>(args.queries[query * args.bytes + i] ^
                                           args.codes[row * args.bytes + i]);
      }
      offer(row, distance);
    }
  });
}

}  // namespace torchpq
