#include "cache.h"

#include <algorithm>

namespace peerd {

Cache::Cache(Index first_block, Index end_block, Index heads, Index head_size)
    : first_block_(first_block), end_block_(end_block), heads_(heads), head_size_(head_size) {}

void Cache::reserve(Index length) {
  while (Index(pages_.size()) * kPagePositions < length) {
    pages_.emplace_back(page_floats()).prefer_huge_pages();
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
  require(0 <= length && length <= source.length_, "the prefix is longer than its source, or negative");
  resize(length);
  for (std::size_t page = 0; page < pages_.size(); ++page) {
    std::copy_n(source.pages_[page].data(), page_floats(), pages_[page].data());
  }
}

void Cache::store(Index block, Index head, Index position, const float* key, const float* value) {
  const Index page = position / kPagePositions, slot = position % kPagePositions;
  float* column = keys(block, head, page) + slot;
  for (Index i = 0; i < head_size_; ++i) column[i * kPagePositions] = key[i];
  std::copy_n(value, head_size_, values(block, head, page) + slot * value_size());
}

}  // namespace peerd
