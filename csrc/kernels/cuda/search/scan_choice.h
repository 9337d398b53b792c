// Tests hold each scan against the reference at every size, not only where it would be chosen.
#pragma once

#include <cstdint>

#pragma GCC visibility push(default)
namespace torchpq::cuda {

enum class ScanChoice : uint8_t { kFastest, kExact, kBoundedWherePossible };

ScanChoice scan_choice();
void choose_scan(ScanChoice choice);  // for the whole process

}  // namespace torchpq::cuda
#pragma GCC visibility pop
