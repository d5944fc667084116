// The quantised formats. Weights and inputs are cut into groups of columns, and each group is rotated by
// the same orthogonal matrix. That leaves products as they were, but spreads every outlier over its group.
#pragma once

#include <array>
#include <cstdint>

#include "base/common.h"

namespace peerd {

constexpr Index kGroupColumns = 64;
// One lane of an integer product takes this many columns at a time.
constexpr Index kLaneColumns = 4;

// The rotation flips these signs, so that a common offset spreads too, then applies Hadamard's matrix.
// The factors include the 1 / sqrt(kGroupColumns) that keeps lengths.
inline constexpr std::array<float, kGroupColumns> kRotationFactors = [] {
  constexpr std::uint64_t kFlips = 0x9e3779b97f4a7c15;
  std::array<float, kGroupColumns> factors{};
  for (Index i = 0; i < kGroupColumns; ++i) factors[i] = kFlips >> i & 1 ? -0.125f : 0.125f;
  return factors;
}();

// x86 multiplies unsigned bytes by signed ones, so weights carry a bias that products take out again.
constexpr int kInt8Bias = 128, kInt4Bias = 64;

// The biased values of int4's codes, fitted to normally distributed groups whose largest member is made
// negative. They have seven bits, so that AVX2 can add two products without saturating.
inline constexpr std::uint8_t kInt4Levels[16] = {0,  16, 27, 35, 43, 50,  56,  62,
                                                 67, 73, 79, 86, 92, 100, 109, 120};

// One token's group of inputs.
struct InputGroup {
  std::int8_t values[kGroupColumns];
  float scale;
  std::int32_t correction;  // -kInt4Bias times the sum of the values
};

// One row's group of weights.
struct WeightGroup {
  std::uint8_t codes[kGroupColumns];  // biased values for int8, indices of levels for int4
  std::uint16_t scale;                // bfloat16, which unlike float16 has the range of any weight
};

}  // namespace peerd
