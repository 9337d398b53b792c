// Scores a query's passing rows one by one, where they are too few to repay a scan of their list.
#pragma once

#include "kernels/cpu/search/driver.h"
#include "kernels/cpu/simd/vector.h"

namespace torchpq::TORCHPQ_SET {

// The rows that pass for one query, but for its exclusion, in the lists that have any.
struct Passing {
  static constexpr int64_t kNotListed = -1;

  struct Part {
    int64_t list;
    int64_t count;
    int64_t first;       // its place in `rows`, or kNotListed if the list is to be scanned
    float score = kNan;  // of the list's centroid, if it was ranked
  };

  void clear() {
    parts.clear();
    rows.clear();
    total = 0;
  }

  std::vector<Part> parts;
  std::vector<uint32_t> rows;
  int64_t total = 0;
};

class ListedScan {
 public:
  // One thread's working memory, made when it is first needed.
  struct Workspace {
    std::unique_ptr<Scanner> scanner;
    std::vector<uint32_t> rows;
  };

  ListedScan(const CpuContext& context, const Search& args, RowMemory memory,
             std::span<Method* const> methods);

  // The most rows worth listing, of a list whose scan would take in `scanned`, and spend
  // `testing` cycles on the conditions of each.
  int64_t most_rows(int64_t scanned, double testing) const;

  // What it takes to visit lists so many times for so many pairs of a query and a row, which draw
  // on `rows` rows, by listing or scanning them.
  double cycles_by_list(double rows, double pairs, double visits) const;

  const RowMemory& memory() const { return memory_; }

  // Offers the rows of the parts that are listed.
  void run(Workspace& workspace, int64_t first_query, uint32_t query, const Passing& passing,
           Leaders& leaders) const;

 private:
  RowMemory memory_;
  Method* method_;
  std::vector<Cycles> scans_;
  double queries_;
  double cycles_per_row_;
};

}  // namespace torchpq::TORCHPQ_SET
