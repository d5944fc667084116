#include "simd/variant.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace peerd {

#ifdef __x86_64__
// The first processors with AVX-512 lack its integer dot product.
static const Variant& avx512_without_vnni() {
  static const Variant variant = [] {
    Variant mixed = kAvx512Vnni;
    mixed.name = "avx512";
    for (Index i = 0; i < kFormatCount; ++i) {
      if (kFormats[i].input & (kGrouped | kSubblocked)) mixed.formats[i].multiply = kAvx2.formats[i].multiply;
    }
    return mixed;
  }();
  return variant;
}
#endif

std::vector<const Variant*> runnable_variants() {
  std::vector<const Variant*> variants;
#ifdef __x86_64__
  // Older clangs cannot name F16C in __builtin_cpu_supports.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
  if (avx512 && __builtin_cpu_supports("avx512vnni")) variants.push_back(&kAvx512Vnni);
  if (avx512) variants.push_back(&avx512_without_vnni());
  if (avx2) variants.push_back(&kAvx2);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) variants.push_back(&kNeon);
#elif defined(__aarch64__) && defined(__APPLE__)
  variants.push_back(&kNeon);
#endif
  variants.push_back(&kPortable);
  return variants;
}

const Variant& variant_named(std::string_view name) {
  static const std::vector<const Variant*> runnable = runnable_variants();  // slow in a virtual machine
  for (const Variant* variant : runnable) {
    if (variant->name == name) return *variant;
  }
  throw std::invalid_argument("this processor cannot run that variant");
}

}  // namespace peerd
