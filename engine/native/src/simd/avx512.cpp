// The variant for x86 processors with AVX-512.
#ifdef __x86_64__
#include <immintrin.h>

#include "simd/variant.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx512bw,avx2,fma,f16c")
#endif

namespace peerd::avx512 {

using Floats = float __attribute__((vector_size(64)));
using Bits = std::uint32_t __attribute__((vector_size(64)));
constexpr Index kAccumulators = 24;
constexpr Index kMostRows = 8;
constexpr Index kIntegerAccumulators = 24;
constexpr Index kMostIntegerRows = 6;
constexpr int kDotBias = kInt8Bias;

// Given the intrinsic, GCC moves each sum to another register and ends up spilling some.
inline Floats fused(Floats a, Floats b, Floats c) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

inline Floats load_float16(const std::byte* source) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source)));
}

inline Floats load_bfloat16(const std::byte* source) {
  const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source));
  return Floats(Bits(_mm512_maskz_cvtepu16_epi32(0xffff, halves)) << 16);
}

inline __m128i low_bytes(Bits values) { return _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(values)); }

inline Bits look_up(const std::uint8_t* table, Bits indices) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return Bits(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, entries), __m512i(indices)));
}

inline Floats pick(const float* table, Bits indices) {
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(indices), _mm512_loadu_ps(table));
}

// VNNI is not among this file's targets, so that the rest also runs on processors without it.
inline Bits dot(Bits sums, Bits weights, Bits inputs) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
  return sums;
}

inline Bits dot_seven_bits(Bits sums, Bits weights, Bits inputs) { return dot(sums, weights, inputs); }

inline void keep_in_register(Bits&) {}

// clang-format off
#include "simd/products/whole_sums.h"
#include "simd/routines/all.h"
// clang-format on

}  // namespace peerd::avx512

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const peerd::Variant peerd::kAvx512Vnni = avx512::make_variant("avx512vnni");
#endif
