// bfloat16 weights in twelve bits each, with no loss. Nearly all of a row's exponents lie close together, so
// four bits and a scale for the row give them. The few other weights are listed apart.
#pragma once

#include <cstdint>
#include <vector>

#include "common.h"

namespace peerd {

// A code is a bfloat16 whose four highest exponent bits are zero: a weight divided by a power of two.
constexpr std::uint32_t kCodeBits = 0x87ff;
// A code is so small that its products would underflow. It gives its weight times this and the row's scale,
// and products put this factor on their inputs.
constexpr float kCodeGain = 0x1p64f;

// A bundle is three words of two codes each. The bits that those leave free give two more codes.
constexpr Index kBundleColumns = 8, kBundleWords = 3;

// A macro, since it also serves registers of words, for which a shared function could not be compiled.
// Each word's free bits land on their own third of the two codes. What
// else lands there is not masked out, because the encoder has allowed for it.
#define PEERD_LAST_CODES(a, b, c) ((a) >> 4 ^ (b) >> 8 ^ ((c) >> 12 | (c) << 20))

// A weight that no code gives. Its code is zero.
struct Stray {
  std::int32_t column;
  std::uint16_t row;  // within its panel
  std::uint16_t value;
};

struct Bundle {
  std::uint32_t words[kBundleWords];

  static Bundle of(const std::uint16_t* codes);
  std::uint16_t code(Index column) const;
};

// Fills `codes`, appends the row's strays, and returns its scale as a bfloat16.
std::uint16_t encode_row(const std::byte* values, Index columns, std::uint16_t row_in_panel,
                         std::uint16_t* codes, std::vector<Stray>& strays);

}  // namespace peerd
