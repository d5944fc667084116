// Asking for memory before it is needed.
#pragma once

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "base/common.h"

namespace peerd {

// Fetching this far ahead hides the memory's latency.
constexpr Index kNearBytes = 1536;

// The second-level cache can usually wait for more lines at once than the first: with that one, Zen 4 decodes
// a fifth slower. Zen 5's first can wait for as many, and small batches are then a sixth faster.
inline const bool kFetchIntoFirstLevel = [] {
#ifdef __x86_64__
  constexpr unsigned kZen5Family = 26;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (eax >> 8 & 0xf) + (eax >> 20 & 0xff) >= kZen5Family;
#else
  return false;
#endif
}();

// Unless this is inlined early, GCC finds that it has no effect and drops the call.
[[gnu::always_inline]] inline void prefetch(const void* start, Index bytes = kLineBytes) {
  const auto* lines = static_cast<const std::byte*>(start);
  if (kFetchIntoFirstLevel) {
    for (Index i = 0; i < bytes; i += kLineBytes) __builtin_prefetch(lines + i, 0, 3);
  } else {
    for (Index i = 0; i < bytes; i += kLineBytes) __builtin_prefetch(lines + i, 0, 2);
  }
}

}  // namespace peerd
