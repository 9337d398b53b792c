#include "kernels/cpu/filter/listed_scan.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// Listed rows lie anywhere in memory, so this many are fetched ahead.
constexpr int64_t kRowsAtOnce = 8;

}  // namespace

ListedScan::ListedScan(const CpuContext& context, const Search& args, RowMemory memory,
                       std::span<Method* const> methods)
    : memory_(memory),
      method_(*std::ranges::find_if(methods, &Method::serves)),
      queries_(static_cast<double>(args.count)) {
  method_->make_ready(context);
  const Cycles own = method_->cycles();
  const double fetching = 30 + static_cast<double>(memory.row_bytes) / 4;
  cycles_per_row_ = fetching + own.per_row + own.per_pair + own.per_query / 4;
  if (is_preferred("listed")) return;
  for (const Method* method : methods) {
    if (!method->serves()) continue;
    scans_.push_back(method->cycles());
    if (is_preferred(method->name())) cycles_per_row_ = kForever;
  }
}

// Where few rows pass, most queries probe the list, and they share the work for each row.
int64_t ListedScan::most_rows(int64_t scanned, double testing) const {
  const auto all = static_cast<double>(scanned);
  double rows = all;
  for (const Cycles& scan : scans_) {
    const double fixed = scan.per_query + all * scan.per_row / queries_;
    rows = std::min(rows, (fixed + all * scan.per_pair) / cycles_per_row_);
    if (queries_ >= kQueriesToChoose && scan.per_chosen_row < cycles_per_row_) {
      rows = std::min(rows, (fixed + all * testing) / (cycles_per_row_ - scan.per_chosen_row));
    }
  }
  return static_cast<int64_t>(rows);
}

double ListedScan::cycles_by_list(double rows, double pairs, double visits) const {
  constexpr double kRouting = 500;  // to count, sort and plan a visit, and to start on its rows
  double least = kForever;
  for (const Cycles& scan : scans_) {
    least = std::min(least, std::min(rows, pairs) * scan.per_row + visits * scan.per_query +
                                pairs * scan.per_pair);
  }
  return least + visits * kRouting;
}

void ListedScan::run(Workspace& workspace, int64_t first_query, uint32_t query,
                     const Passing& passing, Leaders& leaders) const {
  std::vector<uint32_t>& rows = workspace.rows;
  rows.clear();
  for (const Passing::Part& part : passing.parts) {
    if (part.first == Passing::kNotListed) continue;
    const auto first = passing.rows.begin() + part.first;
    rows.insert(rows.end(), first, first + part.count);
  }
  if (rows.empty()) return;
  tally("listed", std::ssize(rows));
  if (!workspace.scanner) workspace.scanner = method_->scanner();

  Scan scan{};
  scan.first_query = first_query;
  scan.queries = {&query, 1};
  int64_t done = 0;
  int64_t fetched = 0;
  for (const Passing::Part& part : passing.parts) {
    if (part.first == Passing::kNotListed) continue;
    scan.list = part.list;
    for (const int64_t end = done + part.count; done < end;) {
      scan.listed = std::span(rows).subspan(done, std::min(kRowsAtOnce, end - done));
      done += std::ssize(scan.listed);
      for (; fetched < std::min(done + kRowsAtOnce, std::ssize(rows)); ++fetched) {
        memory_.fetch(rows[fetched]);
      }
      workspace.scanner->run(scan, leaders);
    }
  }
}

}  // namespace torchpq::TORCHPQ_SET
