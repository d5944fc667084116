// MXFP4, as gpt-oss is published: each 32 weights are four bits each, times a power of two. They stay so.
#pragma once

#include <array>
#include <cstdint>

#include "formats/quantized.h"

namespace peerd {

constexpr Index kMxColumns = 32, kMxLineColumns = 2 * kLaneColumns, kMxLines = kMxColumns / kMxLineColumns;
// As they are given to `pack`: a biased exponent, then two codes to a byte, the earlier in its low half.
constexpr Index kMxStoredBytes = 1 + kMxColumns / 2;

inline constexpr float kMxValues[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};

// For integer products: twice those values, biased like int4's.
inline constexpr std::array<std::uint8_t, 16> kMxLevels = [] {
  std::array<std::uint8_t, 16> levels{};
  for (Index code = 0; code < 16; ++code) levels[code] = kInt4Bias + int(2 * kMxValues[code]);
  return levels;
}();

// Where a column's code lies in its lane of a line. It is where int4 has it.
constexpr int mx_shift(Index column) { return column % kLaneColumns * 8 + column / kLaneColumns * 4; }

}  // namespace peerd
