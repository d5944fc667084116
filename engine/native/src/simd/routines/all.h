// The body of every variant, included inside its namespace. The variant first defines:
//   Floats, Bits     one register, as floats and as unsigned integers
//   kAccumulators    the registers that a product may fill with sums
//   kMostRows        the tokens that it may take at once
//   kIntegerAccumulators, kMostIntegerRows   the same for quantised products
//   fused            a * b + c, rounded once
//   load_float16, load_bfloat16              a register of widened values
//   low_bytes        the low byte of each lane, packed
//   look_up          each byte, below 16, replaced by that entry of a table
//   pick             the entries of a table of 16 floats that the low four bits of each lane name
//   dot_seven_bits   adds to each lane the products of its four bytes: weights below 128 by signed inputs
//   dot, kDotBias    the same for int8's biased weights, and how much of the bias stays in the products
//   keep_in_register stops the compiler from moving a sum, or from adding its terms in another order
// and either includes products/whole_sums.h, or defines what that does.

// clang-format off
#include "lanes.h"
#include "simd/products/multiply.h"
#include "simd/products/multiply_compact.h"
#include "simd/products/multiply_quantized.h"
#include "simd/products/quantize.h"
#include "simd/products/unpack.h"
#include "simd/products/mxfp4.h"
#include "simd/products/gguf.h"
#include "simd/products/multiply_gguf.h"
#include "simd/products/format_routines.h"
#include "elementwise.h"
#include "experts.h"
#include "attention.h"
#include "simd/products/multiply_transposed.h"
#include "gradients.h"
#include "strips.h"
// clang-format on

constexpr Variant make_variant(const char* name) {
  Variant variant{name,
                  {},
                  quantize_inputs,
                  normalize,
                  activate,
                  activate_gelu,
                  sigmoid,
                  attend,
                  attend_chunk,
                  merge_chunks,
                  multiply_transposed,
                  norm_gradient,
                  activation_gradient,
                  gelu_gradient,
                  query_gradients,
                  add_key_gradients};
  variant.quantize_subblocks = quantize_subblocks;
  variant.experts = kExpertRoutines;
  for (Index i = 0; i < kFormatCount; ++i) variant.formats[i] = kFormatRoutines[i];
  variant.strips = {read_strip, write_strip, add_strip_products};
  return variant;
}
