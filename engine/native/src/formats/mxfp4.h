// MXFP4, as gpt-oss is published: each 32 weights are four bits each, times a power of two. They stay so.
#pragma once

#include <cstdint>

#include "formats/quantized.h"

namespace peerd {

constexpr Index kMxColumns = 32, kMxLineColumns = 2 * kLaneColumns, kMxLines = kMxColumns / kMxLineColumns;
// As they are given to `pack`: a biased exponent, then two codes to a byte, the earlier in its low half.
constexpr Index kMxStoredBytes = 1 + kMxColumns / 2;

inline constexpr float kMxValues[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};

// As a bfloat16. The least is subnormal, and the largest stands for NaN.
constexpr std::uint16_t mx_scale(std::uint8_t exponent) {
  return exponent << 7 | (exponent % 255 ? 0 : 0x40);
}

// Where a column's code lies in its lane of a line. It is where int4 and GGUF's types have it.
constexpr int mx_shift(Index column) { return column % kLaneColumns * 8 + column / kLaneColumns * 4; }

}  // namespace peerd
