// The variant for any processor, on the compiler's generic 128-bit vectors.
#include "simd/variant.h"

namespace peerd::portable {

using Floats = float __attribute__((vector_size(16)));
using Bits = std::uint32_t __attribute__((vector_size(16)));
constexpr Index kAccumulators = 16;
constexpr Index kMostRows = 4;
constexpr Index kIntegerAccumulators = 8;
constexpr Index kMostIntegerRows = 2;
constexpr int kDotBias = 0;

#if defined(__FP_FAST_FMAF) || defined(__FMA__) || defined(__aarch64__)
inline Floats fused(Floats a, Floats b, Floats c) {
  Floats result;
  for (int lane = 0; lane < 4; ++lane) result[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return result;
}
#else
[[gnu::noinline]] Floats fused_by_library(Floats a, Floats b, Floats c) {
  for (int lane = 0; lane < 4; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
}

// Without the instruction, the library's fma is very slow. In doubles the product is exact, and rounding
// the sum twice can only go wrong if the first rounding lands halfway between two floats or among the
// subnormal ones. Only those rare cases go to the library.
inline Floats fused(Floats a, Floats b, Floats c) {
  using Doubles = double __attribute__((vector_size(32)));
  using Words = std::uint64_t __attribute__((vector_size(32)));
  const Doubles sum = __builtin_convertvector(a, Doubles) * __builtin_convertvector(b, Doubles) +
                      __builtin_convertvector(c, Doubles);
  const Floats result = __builtin_convertvector(sum, Floats);
  const Bits dropped = __builtin_convertvector(Words(sum), Bits) & 0x1fffffff;
  const auto doubtful = (dropped == 0x10000000) | ((Bits(result) & 0x7fffffff) - 1 < 0x00800000);
  std::uint64_t halves[2];
  std::memcpy(halves, &doubtful, sizeof halves);
  return halves[0] | halves[1] ? fused_by_library(a, b, c) : result;
}
#endif

inline Bits load_halves(const std::byte* source) {
  using Halves = std::uint16_t __attribute__((vector_size(8)));
  return __builtin_convertvector(read<Halves>(source), Bits);
}

inline Floats load_bfloat16(const std::byte* source) { return Floats(load_halves(source) << 16); }

inline Floats load_float16(const std::byte* source) {
  const Bits bits = load_halves(source);
  // The product moves the exponent to float32's bias, for subnormal values too.
  const Bits magnitude = Bits(Floats((bits & 0x7fff) << 13) * 0x1p112f);
  const Bits not_finite = Bits((bits & 0x7c00) == 0x7c00) & 0x7f800000;
  return Floats(magnitude | not_finite | (bits & 0x8000) << 16);
}

inline auto low_bytes(Bits values) {
  using LowBytes = std::uint8_t __attribute__((vector_size(4)));
  return __builtin_convertvector(values, LowBytes);
}

inline Bits look_up(const std::uint8_t* table, Bits indices) {
  using Bytes = std::uint8_t __attribute__((vector_size(16)));
  Bytes bytes = Bytes(indices);
  for (int i = 0; i < 16; ++i) bytes[i] = table[bytes[i]];
  return Bits(bytes);
}

inline Floats pick(const float* table, Bits indices) {
  return Floats{table[indices[0] & 15], table[indices[1] & 15], table[indices[2] & 15],
                table[indices[3] & 15]};
}

// Two products of signed bytes fit in 16 bits, which every vector unit can multiply.
inline Bits dot_seven_bits(Bits sums, Bits weights, Bits inputs) {
  using Shorts = std::int16_t __attribute__((vector_size(16)));
  using Ints = std::int32_t __attribute__((vector_size(16)));
  const Shorts even = (Shorts(weights << 8 & 0xff00ff00) >> 8) * (Shorts(inputs << 8 & 0xff00ff00) >> 8);
  const Bits pairs = Bits(even + (Shorts(weights) >> 8) * (Shorts(inputs) >> 8));
  return sums + Bits((Ints(pairs << 16) >> 16) + (Ints(pairs) >> 16));
}

inline Bits dot(Bits sums, Bits weights, Bits inputs) {
  return dot_seven_bits(sums, weights ^ 0x80808080, inputs);
}

inline void keep_in_register(Bits&) {}

// clang-format off
#include "simd/products/whole_sums.h"
#include "simd/routines/all.h"
// clang-format on

}  // namespace peerd::portable

const peerd::Variant peerd::kPortable = portable::make_variant("portable");
