#include "kernels/cuda/search/scan_choice.h"

#include <atomic>

namespace torchpq::cuda {
namespace {
std::atomic<ScanChoice> chosen = ScanChoice::kFastest;
}

ScanChoice scan_choice() { return chosen; }
void choose_scan(ScanChoice choice) { chosen = choice; }

}  // namespace torchpq::cuda
