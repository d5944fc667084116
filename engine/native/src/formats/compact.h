// bfloat16 weights in twelve bits each, with no loss. Nearly all of a row's exponents lie close together, so
// four bits and a scale for the row give them. The few other weights are listed apart, at 8 bytes each: about
// 1 in 7,000 in SmolLM2. With over 6% of them, a matrix would be larger than in 16 bits, and slower.
#pragma once

#include <cstdint>

#include "base/common.h"

namespace peerd {

// A code is a bfloat16 whose four highest exponent bits are zero: a weight divided by a power of two.
constexpr std::uint32_t kCodeBits = 0x87ff;
// A code is so small that its products would underflow. It gives its weight times this and the row's scale,
// and products put this factor on their inputs. So an input of 2^64 or more fails as not finite.
constexpr float kCodeGain = 0x1p64f;

// A bundle is three words of two codes each. The bits that those leave free give two more codes.
constexpr Index kBundleColumns = 8, kBundleWords = 3;

// A macro, since it also serves registers of words, for which a shared function could not be compiled.
// Each word's free bits land on their own third of the two codes. What else lands there is not masked
// out, because the encoder has allowed for it.
#define PEERD_LAST_CODES(a, b, c) ((a) >> 4 ^ (b) >> 8 ^ ((c) >> 12 | (c) << 20))

// A weight that no code gives. Its code is zero.
struct Stray {
  std::int32_t column;
  std::uint16_t row;  // within its panel
  std::uint16_t value;
};

}  // namespace peerd
