// Lets tests steer a search and see the paths that it took, for the whole process.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <string>

#pragma GCC visibility push(default)
namespace torchpq {

// Tests hold each CUDA scan against the reference at every size, not only where it would be chosen.
enum class ScanChoice : uint8_t { kFastest, kExact, kBoundedWherePossible, kIntegerWherePossible };
ScanChoice scan_choice();
void choose_scan(ScanChoice choice);

// Between these two, kernels count what they do. A CUDA search then waits for the GPU, and a CPU
// search keeps to the method of that name, if it has one that can serve.
void start_counting(const std::string& cpu_method);
std::map<std::string, int64_t> stop_counting();

}  // namespace torchpq
#pragma GCC visibility pop

namespace torchpq {

inline std::atomic<bool> is_counting = false;
bool is_preferred(const char* cpu_method);
void add_to_tally(const char* name, int64_t amount);

// docs/testing.md lists the names.
inline void tally(const char* name, int64_t amount = 1) {
  if (is_counting.load(std::memory_order_relaxed)) [[unlikely]]
    add_to_tally(name, amount);
}

}  // namespace torchpq
