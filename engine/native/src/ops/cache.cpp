#include "ops/cache.h"

namespace peerd {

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
  require(source.blocks_.first == blocks_.first && source.blocks_.end == blocks_.end,
          "the two caches are for different blocks");
  require(source.adapter_ == adapter_, "the two caches are for different adapters");
  require(0 <= length && length <= source.length_, "the prefix is longer than its source, or negative");
  resize(length);
  for (std::size_t page = 0; page < pages_.size(); ++page) {
    std::copy_n(source.pages_[page].data(), page_bytes(), pages_[page].data());
  }
}

}  // namespace peerd
