// One sequence's keys and values for a range of blocks, in pages.
#pragma once

#include <vector>

#include "matrix.h"

namespace peerd {

struct Adapter;

// One key-value head's part of a page.
struct HeadPage {
  std::byte* keys;    // [head_size][kPagePositions], so that a lane of the scores is a position
  std::byte* values;  // [kPagePositions][value_size], so that a lane of the result is a dimension
  // Only with float16: the power of two by which each position's vector was divided to fit its range.
  float *key_factors, *value_factors;
};

class Cache {
 public:
  Cache(Format format, Index first_block, Index end_block, Index heads, Index head_size,
        const Adapter* adapter = nullptr);

  Format format() const { return format_; }
  Index number_bytes() const { return format_ == Format::kFloat16 ? 2 : 4; }
  Index first_block() const { return first_block_; }
  Index end_block() const { return end_block_; }
  // What its sequence is computed with, if any. It belongs to the model.
  const Adapter* adapter() const { return adapter_; }
  Index length() const { return length_; }
  Index value_size() const { return round_up(head_size_, kLanes); }

  // Takes the pages for `length` positions. If memory runs out, what the cache holds is unchanged.
  void reserve(Index length);
  // Gives back the pages past `length`. New positions must be stored before they are read.
  void resize(Index length);
  void copy_prefix(const Cache& source, Index length);
  void store(Index block, Index head, Index position, const float* key, const float* value);

  HeadPage head_page(Index block, Index head, Index page) const {
    std::byte* keys = pages_[page].data() + ((block - first_block_) * heads_ + head) * head_bytes();
    std::byte* values = keys + head_size_ * kPagePositions * number_bytes();
    if (format_ != Format::kFloat16) return {keys, values, nullptr, nullptr};
    float* factors = reinterpret_cast<float*>(values + value_size() * kPagePositions * number_bytes());
    return {keys, values, factors, factors + kPagePositions};
  }

 private:
  Index head_bytes() const {
    const Index factor_bytes = format_ == Format::kFloat16 ? 2 * sizeof(float) : 0;
    return ((head_size_ + value_size()) * number_bytes() + factor_bytes) * kPagePositions;
  }
  Index page_bytes() const { return (end_block_ - first_block_) * heads_ * head_bytes(); }

  Format format_;
  Index first_block_, end_block_, heads_, head_size_;
  const Adapter* adapter_;
  Index length_ = 0;
  std::vector<Mapping<std::byte>> pages_;
};

}  // namespace peerd
