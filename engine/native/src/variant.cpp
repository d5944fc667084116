#include "variant.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace peerd {

std::vector<const Variant*> runnable_variants() {
  std::vector<const Variant*> variants;
#ifdef __x86_64__
  // Older clangs cannot name F16C in __builtin_cpu_supports.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f")) variants.push_back(&kAvx512);
  if (avx2) variants.push_back(&kAvx2);
#endif
  variants.push_back(&kPortable);
  return variants;
}

}  // namespace peerd
