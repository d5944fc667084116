// The variant for x86 processors with AVX-512.
#ifdef __x86_64__
#include <immintrin.h>

#include "../variant.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx2,fma,f16c")
#endif

namespace peerd::avx512 {

using Floats = float __attribute__((vector_size(64)));
using Bits = std::uint32_t __attribute__((vector_size(64)));
constexpr Index kAccumulators = 24;
constexpr Index kMostRows = 8;

// Given the intrinsic, GCC moves each sum to another register and ends up spilling some.
inline Floats fused(Floats a, Floats b, Floats c) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

inline Floats load_float16(const std::byte* source) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source)));
}

#include "operations.h"

}  // namespace peerd::avx512

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const peerd::Variant peerd::kAvx512 = avx512::variant_named("avx512");
#endif
