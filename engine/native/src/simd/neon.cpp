// The variant for ARM processors with the dot product instructions.
#ifdef __aarch64__
#include <arm_neon.h>

#include "simd/variant.h"

namespace peerd::neon {

using Floats = float __attribute__((vector_size(16)));
using Bits = std::uint32_t __attribute__((vector_size(16)));
constexpr Index kAccumulators = 20, kMostRows = 5;
constexpr Index kIntegerAccumulators = 20, kMostIntegerRows = 5;
constexpr int kDotBias = 0;

inline Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

inline uint16x4_t load_halves(const std::byte* source) {
  return vld1_u16(reinterpret_cast<const std::uint16_t*>(source));
}

inline Floats load_float16(const std::byte* source) {
  return vcvt_f32_f16(vreinterpret_f16_u16(load_halves(source)));
}

inline Floats load_bfloat16(const std::byte* source) { return Floats(vshll_n_u16(load_halves(source), 16)); }

inline uint8x8_t low_bytes(Bits values) {
  const uint16x4_t halves = vmovn_u32(values);
  return vmovn_u16(vcombine_u16(halves, halves));
}

inline Bits look_up(const std::uint8_t* table, Bits indices) {
  return Bits(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
}

inline Floats pick(const float* table, Bits indices) {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(table);
  const uint8x16x4_t entries{
      {vld1q_u8(bytes), vld1q_u8(bytes + 16), vld1q_u8(bytes + 32), vld1q_u8(bytes + 48)}};
  return Floats(vqtbl4q_u8(entries, uint8x16_t((indices & 15) * 0x04040404 + 0x03020100)));
}

// Compilers disagree on how to turn the intrinsic on for a single file.
inline Bits dot_seven_bits(Bits sums, Bits weights, Bits inputs) {
  asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(weights), "w"(inputs));
  return sums;
}

inline Bits dot(Bits sums, Bits weights, Bits inputs) {
  return dot_seven_bits(sums, weights ^ 0x80808080, inputs);
}

inline void keep_in_register(Bits&) {}

// clang-format off
#include "simd/products/whole_sums.h"
#include "simd/routines/all.h"
// clang-format on

}  // namespace peerd::neon

const peerd::Variant peerd::kNeon = neon::make_variant("neon");
#endif
