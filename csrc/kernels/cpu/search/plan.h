// Cuts the search of a batch of queries into tasks.
#pragma once

#include <vector>

#include "kernels/cpu/search/driver.h"

namespace torchpq::TORCHPQ_SET {

struct Task {
  int64_t method;
  int64_t list;
  Range rows;
  int64_t passing;  // of those rows, for all queries; before any split
  std::span<const uint32_t> queries;
};

class Plan {
 public:
  Plan(const CpuContext& context, const Lists& lists, const SharedRows& shared, int64_t step,
       int64_t queries, int64_t k, std::span<Method* const> methods);

  const std::vector<Task>& tasks() const { return tasks_; }
  int64_t threads() const { return threads_; }

  // Of each of the task's queries, or null if the lists came with none.
  const float* probe_scores(const Task& task) const {
    return scores_.data() == nullptr ? nullptr : &scores_[task.queries.data() - queries_.data()];
  }

 private:
  // A list that has rows, and the queries that scan it together.
  struct Group {
    Task task;
    double mean_rank;  // its place among the probes of those queries
    double cycles;
  };

  void group_by_list(const CpuContext& context, const Lists& lists, int64_t queries, int64_t early);
  void count_passing(const CpuContext& context, const SharedRows& shared, int64_t step);
  double choose_methods(std::span<Method* const> methods);
  int64_t teams_for(const Group& group, double share) const;
  void split(const Task& whole, double share);

  Buffer<uint32_t> queries_;  // list after list
  Buffer<float> scores_;      // likewise
  std::vector<Cycles> methods_;
  std::vector<Group> groups_;
  std::vector<Task> tasks_;
  int64_t threads_ = 1;
};

}  // namespace torchpq::TORCHPQ_SET
