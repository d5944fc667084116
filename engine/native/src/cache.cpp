#include "cache.h"

#include <algorithm>

#include "halves.h"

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

Cache::Cache(Format format, Index first_block, Index end_block, Index heads, Index head_size,
             const Adapter* adapter)
    : format_(format),
      first_block_(first_block),
      end_block_(end_block),
      heads_(heads),
      head_size_(head_size),
      adapter_(adapter) {}

void Cache::reserve(Index length) {
  while (Index(pages_.size()) * kPagePositions < length) {
    pages_.emplace_back(page_bytes()).prefer_huge_pages();
  }
}

void Cache::resize(Index length) {
  reserve(length);
  while (Index(pages_.size()) > divide_up(length, kPagePositions)) pages_.pop_back();
  length_ = length;
}

void Cache::copy_prefix(const Cache& source, Index length) {
  require(&source != this, "a cache cannot be copied to itself");
  require(source.first_block_ == first_block_ && source.end_block_ == end_block_,
          "the two caches are for different blocks");
  require(source.adapter_ == adapter_, "the two caches are for different adapters");
  require(0 <= length && length <= source.length_, "the prefix is longer than its source, or negative");
  resize(length);
  for (std::size_t page = 0; page < pages_.size(); ++page) {
    std::copy_n(source.pages_[page].data(), page_bytes(), pages_[page].data());
  }
}

void Cache::store(Index block, Index head, Index position, const float* key, const float* value) {
  const HeadPage page = head_page(block, head, position / kPagePositions);
  const Index slot = position % kPagePositions;
  if (format_ == Format::kFloat16) {
    auto *keys = reinterpret_cast<std::uint16_t*>(page.keys),
         *values = reinterpret_cast<std::uint16_t*>(page.values);
    page.key_factors[slot] = store_float16(key, head_size_, keys + slot, kPagePositions);
    page.value_factors[slot] = store_float16(value, head_size_, values + slot * value_size(), 1);
    return;
  }
  float* column = reinterpret_cast<float*>(page.keys) + slot;
  for (Index i = 0; i < head_size_; ++i) column[i * kPagePositions] = key[i];
  std::copy_n(value, head_size_, reinterpret_cast<float*>(page.values) + slot * value_size());
}

}  // namespace peerd
