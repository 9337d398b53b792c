#include "kernels/plans.h"

#include <mutex>
#include <utility>

namespace torchpq {
namespace {

std::atomic<ScanChoice> chosen = ScanChoice::kFastest;
std::mutex lock;
std::string preferred;
std::map<std::string, int64_t> counts;

}  // namespace

ScanChoice scan_choice() { return chosen; }
void choose_scan(ScanChoice choice) { chosen = choice; }

void start_counting(const std::string& cpu_method) {
  const std::scoped_lock held(lock);
  preferred = cpu_method;
  is_counting = true;
}

std::map<std::string, int64_t> stop_counting() {
  is_counting = false;
  const std::scoped_lock held(lock);
  return std::exchange(counts, {});
}

bool is_preferred(const char* cpu_method) {
  if (!is_counting) return false;
  const std::scoped_lock held(lock);
  return preferred == cpu_method;
}

void add_to_tally(const char* name, int64_t amount) {
  const std::scoped_lock held(lock);
  if (amount > 0) counts[name] += amount;
}

}  // namespace torchpq
