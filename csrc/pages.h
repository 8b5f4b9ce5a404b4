// What we ask of the system's memory, to spare page faults.
#pragma once

#include <cstdlib>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "problem.h"

namespace linstack {

// Page faults can take a third of the time that it takes to fill a large fresh tensor.
inline void ask_for_huge_pages([[maybe_unused]] Address data, [[maybe_unused]] Index numbers) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const auto start = reinterpret_cast<std::uintptr_t>(data.as<char>());
  const std::uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage;
  const std::uintptr_t last = (start + numbers * data.number_size()) / kHugePage * kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

// glibc gives free memory back to the system once there is twice as much of it as the largest block
// that it has unmapped, up to 32 MiB. A small model's training step often frees just more than
// that, and faulting the pages in again can take half of the next step. So we free one such block,
// untouched, as any program does that drops a large tensor. A user's own `mallopt` still holds.
inline void keep_pages_between_steps() {
#ifdef __GLIBC__
  [[maybe_unused]] static const bool is_done = [] {
    void* volatile block = std::malloc(31 << 20);
    std::free(block);
    return true;
  }();
#endif
}

}  // namespace linstack
