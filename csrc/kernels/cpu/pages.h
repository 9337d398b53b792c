// A large array often comes fresh from the system, and faulting it in can take as long as the
// search that uses it.
#pragma once

#include <sys/mman.h>

#include <memory>
#include <span>

#include "kernels/cpu/threads.h"

namespace torchpq::TORCHPQ_SET {

constexpr int64_t kHugePage = 2 << 20;

// Returns the whole huge pages within the array.
template <class T>
std::span<uint8_t> prefer_huge_pages(T* array, int64_t count) {
  void* first = array;
  size_t room = count * sizeof(T);
  if (room < 2 * kHugePage) return {};
  std::align(kHugePage, kHugePage, first, room);
  const std::span pages(static_cast<uint8_t*>(first), room / kHugePage * kHugePage);
  madvise(pages.data(), pages.size(), MADV_HUGEPAGE);
  return pages;
}

// For an uninitialised array that all threads are about to write. If they met at a fresh huge page,
// each would clear one of its own, and all but one of those would be thrown away.
template <class T>
void fault_in(const CpuContext& context, T* array, int64_t count) {
  const std::span<uint8_t> pages = prefer_huge_pages(array, count);
  for_each_item(context, std::ssize(pages) / kHugePage, kHugePage / 8,
                [&](int64_t page) { pages[page * kHugePage] = 0; });
}

}  // namespace torchpq::TORCHPQ_SET
