// The variant for x86 processors with AVX2.
#ifdef __x86_64__
#include <immintrin.h>

#include "simd/variant.h"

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
constexpr Index kIntegerAccumulators = 8;
constexpr Index kMostIntegerRows = 4;
constexpr int kDotBias = 0;

// Given the intrinsic, GCC moves each sum to another register and ends up spilling some.
inline Floats fused(Floats a, Floats b, Floats c) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

inline Floats load_float16(const std::byte* source) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
}

inline Floats load_bfloat16(const std::byte* source) {
  return Floats(Bits(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)))) << 16);
}

inline __m128i low_bytes(Bits values) {
  const __m256i halves = _mm256_shuffle_epi8(__m256i(values), _mm256_set1_epi32(0x0c080400));
  return _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
}

inline Bits look_up(const std::uint8_t* table, Bits indices) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return Bits(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), __m256i(indices)));
}

inline Floats pick(const float* table, Bits indices) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(table), __m256i(indices)),
                          _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), __m256i(indices)),
                          Floats(indices << 28));
}

inline Bits dot_seven_bits(Bits sums, Bits weights, Bits inputs) {
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(weights), __m256i(inputs));
  // Pinned like the fused multiply-add.
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
  return sums;
}

// Moving the weights' signs to the inputs leaves seven bits.
inline Bits dot(Bits sums, Bits weights, Bits inputs) {
  const __m256i values = __m256i(weights ^ 0x80808080);
  return dot_seven_bits(sums, Bits(_mm256_abs_epi8(values)), Bits(_mm256_sign_epi8(__m256i(inputs), values)));
}

inline void keep_in_register(Bits& sums) { asm("" : "+x"(sums)); }

// See products/whole_sums.h. Sums stay in pairs of 16 bits, which saves a multiplication for each quad.
constexpr Index kSmallDotLimit = INT16_MAX / 2;
constexpr std::uint32_t kSmallOne = 0x10001;
inline Bits dot_small(Bits sums, Bits weights, Bits inputs) {
  return Bits(_mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(__m256i(weights), __m256i(inputs))));
}
// `pattern` names a byte of the lane for each of its bytes, or 0x80 for zero.
inline __m256i shuffle_lanes(Bits lanes, std::uint32_t pattern) {
  return _mm256_shuffle_epi8(__m256i(lanes), __m256i(Bits{0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101 + pattern));
}
inline Bits byte_of(Bits quad, Index byte) { return Bits(shuffle_lanes(quad, 0x80808000 + byte)); }
inline Bits small_factor(Bits quad, Index byte, int zero) {
  return Bits(_mm256_sub_epi16(shuffle_lanes(quad, 0x80008000 + byte * kSmallOne), _mm256_set1_epi16(zero)));
}
inline Bits scale_small(Bits sums, Bits factor) {
  return Bits(_mm256_madd_epi16(__m256i(sums), __m256i(factor)));
}

#include "simd/routines/all.h"

}  // namespace peerd::avx2

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const peerd::Variant peerd::kAvx2 = avx2::make_variant("avx2");
#endif
