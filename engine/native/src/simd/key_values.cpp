#include "simd/key_values.h"

#include "base/halves.h"

namespace peerd {
namespace {

// Stores a vector's numbers `stride` apart, and returns the power of two by which it had to divide them.
float store_float16(const float* vector, Index size, std::uint16_t* target, Index stride) {
  constexpr std::int32_t kOne = 127, kLargestExponent = kOne + 14;  // leaves room for rounding up
  std::int32_t exponent = kLargestExponent;
  for (Index i = 0; i < size; ++i)
    exponent = std::max<std::int32_t>(exponent, bits_of(vector[i]) >> 23 & 0xff);
  const std::int32_t excess = exponent - kLargestExponent;
  const float inverse = float_of((kOne - excess) << 23);
  for (Index i = 0; i < size; ++i) target[i * stride] = narrow_float16(vector[i] * inverse);
  return float_of((kOne + excess) << 23);
}

}  // namespace

void KeyValues::store(Index head, Index position, const float* key, const float* value) const {
  const HeadPage page = head_page(head, position / kPagePositions);
  const Index slot = position % kPagePositions;
  if (float16) {
    auto *keys = reinterpret_cast<std::uint16_t*>(page.keys),
         *values = reinterpret_cast<std::uint16_t*>(page.values);
    page.key_factors[slot] = store_float16(key, head_size, keys + slot, kPagePositions);
    page.value_factors[slot] = store_float16(value, head_size, values + slot * value_size(), 1);
    return;
  }
  float* column = reinterpret_cast<float*>(page.keys) + slot;
  for (Index i = 0; i < head_size; ++i) column[i * kPagePositions] = key[i];
  std::copy_n(value, head_size, reinterpret_cast<float*>(page.values) + slot * value_size());
}

}  // namespace peerd
