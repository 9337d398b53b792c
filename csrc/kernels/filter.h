// Which rows a query may find, beyond the mask that all queries share.
#pragma once

#include <cstdint>
#include <span>

namespace torchpq {

// Saved scripts hold these numbers.
enum class Test : uint8_t {
  kEqual,
  kNotEqual,
  kLess,
  kAtMost,
  kGreater,
  kAtLeast,
  kIn,
  kNotIn,
  kHasAll,  // these three take int64 alone
  kHasAny,
  kHasNone,
};

// A row passes if `column[row] test value`. Floats compare as in IEEE 754, also within a set.
struct Condition {
  const void* column;  // (rows)
  const void* values;  // (queries, width), or (width) if shared. In any order, perhaps repeated.
  int64_t width;       // 1, but for kIn and kNotIn, where it may be 0
  Test test;
  bool is_float;  // float32, or else int64
  bool is_shared;
};

constexpr int kMostConditions = 64;

// The lists that a query probes when its search widens: the shortest run of its best lists, of at
// least nprobe, in which as many rows pass as its best nprobe lists hold, and no fewer than `k`
// plus its entries of `exclusion` that are not negative. Rows count as passing if they pass the
// mask and the conditions. Without such a run it probes all lists.
struct Filter {
  std::span<const Condition> conditions;  // in host memory
  Condition exclusion{};                  // kNotIn on the ids; none if its width is 0
  int64_t first_query = 0;                // the row of `values` that query 0 of the search takes
  // The search widens if this is set. Its Lists then have no probes, and `nprobe` is the least.
  const float* centroids = nullptr;  // (lists, dim), to rank the lists by
};

}  // namespace torchpq
