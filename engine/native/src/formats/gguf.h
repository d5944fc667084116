// GGUF's quantised types. In all of them a weight is
//   step * scale * (level - zero) + offset,
// where a block of columns shares the step, and a part of that block the scale and the offset. The kernel
// keeps those very numbers, and only moves their bits, so that one set of routines reads every type.
#pragma once

#include <cstdint>

#include "formats/quantized.h"

namespace peerd {

// A block is one subblock, or a superblock whose parts have scales.
constexpr Index kSubblockColumns = 32, kSuperblockColumns = 256;
// A quad is the kLaneColumns bytes of one lane.
constexpr Index kSubblockQuads = kSubblockColumns / kLaneColumns;

// In a tile, a block is lines of factors, then lines of codes. The factors are its scales, then its minimums.
// Both are packed alike: each byte of a lane continues in the next line, and takes one number from each quad.
// The steps are the matrix's scales.
struct GgufType {
  Index columns, bytes;  // of a block in the file
  int code_bits;
  int zero;                              // 0 if the type has minimums instead
  int top;                               // the highest level
  const std::uint8_t* levels = nullptr;  // of the codes, unless each is its own
  Index scale_columns = kSubblockColumns;
  int factor_bits = 0, scale_zero = 0;

  // An offset is then a second step, times the negated minimum if there are factors.
  constexpr bool has_minimums() const { return zero == 0; }
  constexpr Index steps() const { return 1 + has_minimums(); }
  constexpr Index scales() const { return columns / scale_columns; }
  constexpr Index factor_lines() const { return steps() * scales() * factor_bits / 32; }
  constexpr Index lines() const { return factor_lines() + columns * code_bits / 32; }
};

inline constexpr std::uint8_t kIq4Levels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                                129, 141, 153, 166, 181, 197, 217, 241};
// Twice MXFP4's values. Its step is a bfloat16, and is halved.
inline constexpr std::uint8_t kMxLevels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// clang-format off
inline constexpr GgufType
    kQ4_0  { 32,  18, 4,   8,  15},
    kQ4_1  { 32,  20, 4,   0,  15},
    kQ5_0  { 32,  22, 5,  16,  31},
    kQ5_1  { 32,  24, 5,   0,  31},
    kQ8_0  { 32,  34, 8, 128, 255},
    kIq4Nl { 32,  18, 4, 128, 241, kIq4Levels},
    kMxfp4 { 32,  17, 4,  12,  24, kMxLevels},
    kQ2K   {256,  84, 2,   0,   3, nullptr,    16, 4},
    kQ3K   {256, 110, 3,   4,   7, nullptr,    16, 6,  32},
    kQ4K   {256, 144, 4,   0,  15, nullptr,    32, 6},
    kQ5K   {256, 176, 5,   0,  31, nullptr,    32, 6},
    kQ6K   {256, 210, 6,  32,  63, nullptr,    16, 8, 128},
    kIq4Xs {256, 136, 4, 128, 241, kIq4Levels, 32, 8,  32};
// clang-format on

#define PEERD_GGUF_TYPES(EACH)                                                                             \
  EACH("Q4_0", kQ4_0)                                                                                      \
  EACH("Q4_1", kQ4_1)                                                                                      \
  EACH("Q5_0", kQ5_0) EACH("Q5_1", kQ5_1) EACH("Q8_0", kQ8_0) EACH("IQ4_NL", kIq4Nl) EACH("MXFP4", kMxfp4) \
      EACH("Q2_K", kQ2K) EACH("Q3_K", kQ3K) EACH("Q4_K", kQ4K) EACH("Q5_K", kQ5K) EACH("Q6_K", kQ6K)       \
          EACH("IQ4_XS", kIq4Xs)

// One token's subblock of inputs.
struct InputSubblock {
  std::int8_t values[kSubblockColumns];
  float scale;
  float sums[3];            // of the rounded inputs: all of them, then each half
  std::int32_t correction;  // -kInt8Bias times the sum of the values
};

// Rows of them lie in grids. This is the floats that the whole subblocks before a column take.
constexpr Index subblock_floats(Index column) {
  return column / kSubblockColumns * Index{sizeof(InputSubblock) / sizeof(float)};
}

}  // namespace peerd
