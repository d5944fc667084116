// The body of every variant, included inside its namespace. The variant first defines:
//   Floats, Bits   one register, as floats and as unsigned integers
//   kAccumulators  the registers that a product may fill with sums
//   kMostRows      the tokens that it may take at once
//   fused          a * b + c, rounded once
//   load_float16   a register of widened values

// clang-format off
#include "lanes.h"
#include "multiply.h"
#include "elementwise.h"
#include "attention.h"
// clang-format on

constexpr Variant variant_named(const char* name) { return {name, multiply, normalize, activate, attend}; }
