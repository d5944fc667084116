// Conversions between float32 and the two 16-bit formats.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace peerd {

template <typename T>
T read(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

inline std::uint32_t bits_of(float value) { return read<std::uint32_t>(&value); }
inline float float_of(std::uint32_t bits) { return read<float>(&bits); }

inline float widen_bfloat16(std::uint16_t half) { return float_of(std::uint32_t{half} << 16); }

inline float widen_float16(std::uint16_t half) {
  float magnitude = float_of((half & 0x7fffu) << 13) * 0x1p112f;
  if ((half & 0x7c00) == 0x7c00) magnitude = half & 0x3ff ? NAN : INFINITY;
  return half & 0x8000 ? -magnitude : magnitude;
}

// Rounds to nearest even. From 2^16 on it gives NaN. Masks stand for branches, so that loops vectorise.
inline std::uint16_t narrow_float16(float value) {
  const std::int32_t magnitude = bits_of(value) & 0x7fffffff;
  const std::int32_t normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const std::int32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
  const std::int32_t small = -(magnitude < (113 << 23)), large = -(magnitude >= (143 << 23));
  return (((small & subnormal) | (~small & normal) | large) & 0x7fff) | (bits_of(value) >> 16 & 0x8000);
}

}  // namespace peerd
