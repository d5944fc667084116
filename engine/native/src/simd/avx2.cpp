// The variant for x86 processors with AVX2.
#ifdef __x86_64__
#include <immintrin.h>

#include "../variant.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

namespace peerd::avx2 {

using Floats = float __attribute__((vector_size(32)));
using Bits = std::uint32_t __attribute__((vector_size(32)));
constexpr Index kAccumulators = 12;
constexpr Index kMostRows = 6;

// Given the intrinsic, GCC moves each sum to another register and ends up spilling some.
inline Floats fused(Floats a, Floats b, Floats c) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

inline Floats load_float16(const std::byte* source) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
}

#include "operations.h"

}  // namespace peerd::avx2

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const peerd::Variant peerd::kAvx2 = avx2::variant_named("avx2");
#endif
