#include "kernels/cpu/search/plan.h"

#include <array>
#include <numeric>
#include <utility>

namespace torchpq::TORCHPQ_SET {

namespace {

// For a large k it pays to scan each query's first few lists ahead of all others, though those
// lists are then read twice. Returns how many.
int64_t early_probes(const Lists& lists, int64_t k) {
  constexpr int64_t kMinK = 32;
  if (k < kMinK || lists.nprobe < 4) return 0;
  const int64_t rows = std::transform_reduce(lists.ends, lists.ends + lists.count, lists.starts,
                                             int64_t{1}, std::plus{}, std::minus{});
  const int64_t list_rows = ceil_div(rows, lists.count + 1);
  const int64_t early = std::min(ceil_div(4 * k, list_rows), lists.nprobe / 4);
  return early * list_rows < k ? 0 : early;  // fewer than k rows would set no bar
}

}  // namespace

Plan::Plan(const CpuContext& context, const Lists& lists, const SharedRows& shared, int64_t step,
           int64_t queries, int64_t k, std::span<Method* const> methods)
    : queries_(queries * lists.nprobe) {
  if (lists.probe_scores != nullptr) scores_ = Buffer<float>(queries * lists.nprobe);
  group_by_list(context, lists, queries, early_probes(lists, k));
  if (!shared.are_all()) count_passing(context, shared, step);
  const double cycles = choose_methods(methods);
  threads_ = threads_for(context, cycles);

  // Probes tend to come nearest first, and the nearest rows rule out the most others.
  std::ranges::sort(groups_, {}, &Group::mean_rank);
  const double share =
      threads_ == 1 ? cycles : cycles / static_cast<double>(threads_ * kSharesPerThread);
  for (const Group& group : groups_) {
    const Range all{0, std::ssize(group.task.queries)};
    const int64_t teams = teams_for(group, share);
    for (int64_t team = 0; team < teams; ++team) {
      const Range own = all.part(team, teams);
      Task task = group.task;
      task.queries = task.queries.subspan(own.begin, own.size());
      split(task, share);
    }
  }
}

// A counting sort, in which each thread counts and then places its own part of the queries.
void Plan::group_by_list(const CpuContext& context, const Lists& lists, int64_t queries,
                         int64_t early) {
  const auto add_group = [&](int64_t list, int64_t begin, int64_t end, double mean_rank) {
    const Range rows = rows_of(lists, list);
    if (rows.size() == 0) return;
    groups_.push_back(
        {{0, list, rows, rows.size(), {&queries_[begin], &queries_[end]}}, mean_rank, 0});
  };
  if (lists.nprobe == 0) return;
  tally("early_probes", early);
  if (lists.probes == nullptr) {
    std::iota(queries_.data(), &queries_[queries], 0);
    add_group(0, 0, queries, 0);
    return;
  }

  struct Tally {
    uint32_t count = 0;  // once counted, where the part's next query goes
    float ranks = 0;
  };
  struct ListTally {
    std::array<Tally, 2> rounds;  // early probes, then the others
    uint32_t last_visit = 0;      // finds a query's repeated probes
  };
  const int64_t pairs = queries * lists.nprobe;
  const int64_t parts = std::clamp<int64_t>(pairs / (2 * lists.count + 4096), 1, context.threads());
  std::vector<ListTally> tallies(parts * lists.count);
  const auto for_each_pair = [&](int64_t pass, const auto& body) {
    for_each_item(context, parts, 5 * pairs / parts, [&](int64_t part) {
      const Range own = Range{0, queries}.part(part, parts);
      for (int64_t query = own.begin; query < own.end; ++query) {
        const auto visit = static_cast<uint32_t>(2 * query + pass);
        for (int64_t rank = 0; rank < lists.nprobe; ++rank) {
          const int64_t list = lists.probes[query * lists.nprobe + rank];
          if (list < 0) continue;
          ListTally& tally = tallies[part * lists.count + list];
          if (std::exchange(tally.last_visit, visit) == visit) continue;
          body(tally.rounds[rank < early ? 0 : 1], query, rank);
        }
      }
    });
  };

  for_each_pair(1, [](Tally& tally, int64_t /*query*/, int64_t rank) {
    ++tally.count;
    tally.ranks += static_cast<float>(rank);
  });
  uint32_t end = 0;
  for (int round = early > 0 ? 0 : 1; round < 2; ++round) {
    for (int64_t list = 0; list < lists.count; ++list) {
      const uint32_t begin = end;
      double ranks = 0;
      for (int64_t part = 0; part < parts; ++part) {
        Tally& tally = tallies[part * lists.count + list].rounds[round];
        end += std::exchange(tally.count, end);
        ranks += tally.ranks;
      }
      if (end > begin) add_group(list, begin, end, ranks / (end - begin));
    }
  }
  for_each_pair(2, [&](Tally& tally, int64_t query, int64_t rank) {
    if (lists.probe_scores != nullptr) {
      scores_[tally.count] = lists.probe_scores[query * lists.nprobe + rank];
    }
    queries_[tally.count++] = static_cast<uint32_t>(query);
  });
}

void Plan::count_passing(const CpuContext& context, const SharedRows& shared, int64_t step) {
  int64_t rows = 0;
  for (const Group& group : groups_) rows += group.task.rows.size();
  const int64_t groups = std::ssize(groups_);
  for_each_item(context, groups, rows / (groups + 1), [&](int64_t index) {
    Task& task = groups_[index].task;
    task.passing = ceil_div(shared.count({task.rows.begin * step, task.rows.end * step}), step);
  });
  std::erase_if(groups_, [](const Group& group) { return group.task.passing == 0; });
}

// A method is taken up only if what it saves on all lists repays its preparation.
double Plan::choose_methods(std::span<Method* const> methods) {
  double total = kForever;
  for (Group& group : groups_) group.cycles = kForever;
  for (int64_t method = 0; method < std::ssize(methods); ++method) {
    const Cycles& own = methods_.emplace_back(methods[method]->cycles());
    const auto cycles_of = [&](const Group& group) {
      return own.of(group.task.passing, std::ssize(group.task.queries));
    };
    double with_it = 0;
    for (const Group& group : groups_) with_it += std::min(group.cycles, cycles_of(group));
    if (with_it + (methods[method]->ready() ? 0 : own.once) >= total) continue;
    total = with_it;
    for (Group& group : groups_) {
      if (cycles_of(group) >= group.cycles) continue;
      group.task.method = method;
      group.cycles = cycles_of(group);
    }
  }
  return total;
}

// Each team repeats the work for every row, and each thread that joins a team the work for its
// queries. The two are balanced.
int64_t Plan::teams_for(const Group& group, double share) const {
  const Cycles& method = methods_[group.task.method];
  if (method.team_size == 0) return 1;
  const int64_t queries = std::ssize(group.task.queries);
  const double threads = std::min(static_cast<double>(threads_), group.cycles / share);
  const double balanced =
      std::sqrt(threads * method.of(0, queries) / method.of(group.task.passing, 0));
  const int64_t fewest = ceil_div(queries, method.team_size);
  return threads <= 1 ? fewest : std::clamp<int64_t>(std::llround(balanced), fewest, queries);
}

// Cuts a task into some of about `share` cycles. The rows are cut first, as a cut through the
// queries repeats the work for each row. A team stays whole.
void Plan::split(const Task& whole, double share) {
  const Cycles& method = methods_[whole.method];
  const Range queries{0, std::ssize(whole.queries)};
  const double cycles = method.of(whole.passing, queries.size());
  const auto wanted = static_cast<int64_t>(std::ceil(cycles / share));
  const int64_t row_parts = std::min(ceil_div(whole.passing, kTileRows), wanted);
  const double repeated = method.of(whole.passing, 0);
  const double useful_parts = std::min<double>(
      static_cast<double>(queries.size()),
      std::max(static_cast<double>(ceil_div(threads_, row_parts)), cycles / (8 * repeated + 1)));
  const int64_t most_query_parts = method.team_size > 0 ? 1 : static_cast<int64_t>(useful_parts);
  const int64_t query_parts = std::min(ceil_div(wanted, row_parts), most_query_parts);
  for (int64_t row_part = 0; row_part < row_parts; ++row_part) {
    for (int64_t query_part = 0; query_part < query_parts; ++query_part) {
      const Range own = queries.part(query_part, query_parts);
      tasks_.push_back({whole.method, whole.list, whole.rows.part(row_part, row_parts),
                        whole.passing, whole.queries.subspan(own.begin, own.size())});
    }
  }
}

}  // namespace torchpq::TORCHPQ_SET
