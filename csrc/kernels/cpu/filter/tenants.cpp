#include "kernels/cpu/filter/tenants.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/cpu/filter/postings.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// Each search tests the column anew.
constexpr int64_t kFewestQueries = 8;

// So many repay that whatever their rows, and would be too much for the one thread of a posted
// group.
constexpr int64_t kManyQueries = 64;

int64_t value_bytes(const Condition& condition) { return condition.is_float ? 4 : 8; }

// A search of some queries, with its own copies of what they bring and get.
class Excerpt {
 public:
  Excerpt(const Search& whole, int64_t query_bytes, std::span<const int64_t> queries)
      : whole_(whole),
        queries_(queries),
        conditions_(whole.filter.conditions.begin(), whole.filter.conditions.end()),
        part_(whole) {
    part_.count = std::ssize(queries);
    part_.queries = gathered(static_cast<const char*>(whole.queries), query_bytes);
    part_.lists.probes = gathered(whole.lists.probes, whole.lists.nprobe);
    part_.lists.probe_scores = gathered(whole.lists.probe_scores, whole.lists.nprobe);
    for (Condition& condition : conditions_) gather_values(condition);
    gather_values(part_.filter.exclusion);
    part_.filter.conditions = conditions_;
    part_.filter.first_query = 0;
    TopK& top = part_.top;
    top.thresholds = gathered(top.thresholds, 1);
    top.counts = room_like(top.counts, 1);
    top.scores = room_like(static_cast<uint32_t*>(top.scores), top.k);
    top.indices = room_like(top.indices, top.k);
    top.ids = room_like(top.ids, top.k);
  }

  void share(size_t condition) { conditions_[condition].is_shared = true; }

  void run(const std::function<void(const Search&)>& search) const {
    search(part_);
    const TopK &from = part_.top, &to = whole_.top;
    scatter(from.counts, to.counts, 1);
    scatter(static_cast<uint32_t*>(from.scores), static_cast<uint32_t*>(to.scores), to.k);
    scatter(from.indices, to.indices, to.k);
    scatter(from.ids, to.ids, to.k);
  }

 private:
  template <class T>
  T* room_like(const T* all, int64_t width) {
    if (all == nullptr) return nullptr;
    return reinterpret_cast<T*>(held_.emplace_back(part_.count * width * sizeof(T)).data());
  }

  template <class T>
  const T* gathered(const T* all, int64_t width) {
    T* own = room_like(all, width);
    for (int64_t i = 0; all != nullptr && i < part_.count; ++i) {
      std::copy_n(all + queries_[i] * width, width, own + i * width);
    }
    return own;
  }

  void gather_values(Condition& condition) {
    if (condition.is_shared || condition.width == 0) return;
    const int64_t bytes = condition.width * value_bytes(condition);
    const auto* values = static_cast<const char*>(condition.values);
    condition.values = gathered(values + whole_.filter.first_query * bytes, bytes);
  }

  template <class T>
  void scatter(const T* own, T* all, int64_t width) const {
    for (int64_t i = 0; all != nullptr && i < part_.count; ++i) {
      std::copy_n(own + i * width, width, all + queries_[i] * width);
    }
  }

  const Search& whole_;
  std::span<const int64_t> queries_;
  std::vector<Condition> conditions_;
  Search part_;
  std::vector<Buffer<char>> held_;
};

// The bits of each query's value with the query, sorted.
std::vector<std::pair<uint64_t, int64_t>> by_value(const Search& args, const Condition& condition) {
  std::vector<std::pair<uint64_t, int64_t>> pairs(args.count);
  const int64_t bytes = value_bytes(condition);
  const char* values = static_cast<const char*>(condition.values) + args.filter.first_query * bytes;
  for (int64_t query = 0; query < args.count; ++query) {
    std::memcpy(&pairs[query].first, values + query * bytes, bytes);
    pairs[query].second = query;
  }
  std::ranges::sort(pairs);
  return pairs;
}

// Knows the tenants that are better left to the batch: they have so few rows that their searches
// would test the whole column, which its postings do once for all.
class SmallTenants {
 public:
  SmallTenants(const Search& args, const Condition& condition, int64_t tenants) {
    const auto is_own = [](const Condition& other) { return !other.is_shared; };
    const int64_t rows = args.lists.rows;
    if (args.filter.centroids == nullptr || !Postings::can_serve(condition, rows) ||
        std::ranges::count_if(args.filter.conditions, is_own) > 1 || tenants < kFewestToPost ||
        !Postings::are_cheap_for(args.lists, args.count)) {
      return;
    }
    const int64_t bytes = value_bytes(condition);
    const int64_t step = rows / kSampled + 1;
    for (int64_t row = 0; row < rows; row += step) {
      std::memcpy(&sample_.emplace_back(), static_cast<const char*>(condition.column) + row * bytes,
                  bytes);
    }
    std::ranges::sort(sample_);
    // Above a sixteenth, the postings might find a census quicker.
    most_ = std::min(
        std::ssize(sample_) * 4 * args.lists.nprobe / std::max<int64_t>(args.lists.count, 1),
        std::ssize(sample_) / 16);
  }

  bool has(uint64_t value) const {
    return std::ssize(std::ranges::equal_range(sample_, value)) < most_;
  }

 private:
  static constexpr int64_t kSampled = 2048;
  static constexpr int64_t kFewestToPost = 16;

  std::vector<uint64_t> sample_;  // of the bits in the column, sorted
  int64_t most_ = 0;
};

}  // namespace

bool split_by_tenant(const Search& args, int64_t query_bytes,
                     const std::function<void(const Search&)>& search) {
  if (args.count < kFewestQueries) return false;
  for (size_t index = 0; index < args.filter.conditions.size(); ++index) {
    const Condition& condition = args.filter.conditions[index];
    if (condition.is_shared || condition.test != Test::kEqual) continue;
    const auto pairs = by_value(args, condition);
    int64_t tenants = 1;
    for (size_t i = 1; i < pairs.size(); ++i) tenants += pairs[i].first != pairs[i - 1].first;
    const SmallTenants small(args, condition, tenants);
    std::vector<int64_t> tenant, others;
    for (size_t i = 0; i < pairs.size(); ++i) {
      tenant.push_back(pairs[i].second);
      if (i + 1 < pairs.size() && pairs[i + 1].first == pairs[i].first) continue;
      if (std::ssize(tenant) < (small.has(pairs[i].first) ? kManyQueries : kFewestQueries)) {
        others.insert(others.end(), tenant.begin(), tenant.end());
      } else {
        tally("tenants");
        Excerpt excerpt(args, query_bytes, tenant);
        excerpt.share(index);
        excerpt.run(search);
      }
      tenant.clear();
    }
    if (std::ssize(others) == args.count) continue;
    if (!others.empty()) Excerpt(args, query_bytes, others).run(search);
    return true;
  }
  return false;
}

}  // namespace torchpq::TORCHPQ_SET
