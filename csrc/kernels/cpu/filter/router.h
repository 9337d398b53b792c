// Decides which lists each query of a filtered search scans: it widens by the rule in filter.h,
// leaves out the lists in which nothing passes, and itself scores those in which little does.
#pragma once

#include "kernels/cpu/filter/pool.h"
#include "kernels/cpu/filter/postings.h"

namespace torchpq::TORCHPQ_SET {

class Router {
 public:
  static bool is_needed(const Search& args);
  static int64_t bytes_per_query(const Search& args);

  // Whether a batch may make a pass over all rows, which threads should then not repeat.
  static bool may_post(const Search& args);

  // `leaders` are reset, and hold the batch's own tests. Without `vectors` no rows are pooled.
  Router(const CpuContext& context, const Search& args, const Vectors* vectors,
         const SharedRows& shared, const ListedScan& listed, Range batch, Leaders& leaders);

  // What is left to scan.
  Lists lists() const;

 private:
  using Queries = std::vector<uint32_t>;

  struct Ranking {
    Buffer<int64_t> lists;
    Buffer<float> scores;
  };

  struct Probe {
    uint32_t list;
    float score;
  };

  // One thread's working memory.
  struct Workspace {
    ListedScan::Workspace listed;
    std::vector<Passing> passing;
  };

  Ranking best_lists(const Queries& queries, int64_t width) const;
  Queries walk_best_lists(Queries queries);
  void set_need(uint32_t query, const int64_t* best);
  int64_t walk(uint32_t query, std::span<const int64_t> best, const float* scores,
               Workspace& workspace);
  void post_if_cheaper_than(double queries);
  void search_all_lists(const Queries& queries);
  bool may_pool();
  bool pool_shared_rows(const Queries& queries);
  void take_posted(const Queries& queries);
  void take(uint32_t query, const Passing& passing, Workspace& workspace);

  const CpuContext& context_;
  const Search& args_;
  const Vectors* vectors_;
  int64_t dim_;
  Range batch_;
  Leaders& leaders_;
  Census census_;
  ListOrder order_;
  std::optional<Postings> postings_;
  std::unique_ptr<Pool> pool_;
  std::vector<uint8_t> is_posted_;           // for each query
  std::vector<int64_t> needs_;               // how many rows must pass for each query
  std::vector<std::vector<Probe>> to_scan_;  // each query's lists
  int64_t nprobe_ = 0;
  Ranking probes_;  // (queries, nprobe): the same, padded
};

}  // namespace torchpq::TORCHPQ_SET
