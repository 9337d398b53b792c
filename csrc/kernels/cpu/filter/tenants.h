// Many queries that ask by `==` for one value, as those of one tenant do, are searched apart from
// the others. They then share that condition, so only its rows are read for them. No two such
// searches read the same row. Where a search widens, many small tenants stay together (postings.h).
#pragma once

#include <functional>

#include "kernels/search.h"

namespace torchpq::TORCHPQ_SET {

// Calls `search` on parts of `args` that together answer it, and returns true. Or finds no tenant
// with enough queries, and returns false.
bool split_by_tenant(const Search& args, int64_t query_bytes,
                     const std::function<void(const Search&)>& search);

// The same with the search of a kind of row, which starts with this call.
template <class Rows>
bool search_by_tenant(void (*search)(const CpuContext&, const Search&, const Rows&),
                      const CpuContext& context, const Search& args, const Rows& rows,
                      int64_t query_bytes) {
  return !args.filter.conditions.empty() &&
         split_by_tenant(args, query_bytes,
                         [&](const Search& part) { search(context, part, rows); });
}

}  // namespace torchpq::TORCHPQ_SET
