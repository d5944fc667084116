// One sequence's keys and values for a range of blocks, in pages.
#pragma once

#include <vector>

#include "mapping.h"

namespace peerd {

// For each block and key-value head in turn, a page holds
//   keys    [head_size][kPagePositions]   so that a lane of the scores is a position,
//   values  [kPagePositions][value_size]  so that a lane of the result is a dimension.
class Cache {
 public:
  Cache(Index first_block, Index end_block, Index heads, Index head_size);

  Index first_block() const { return first_block_; }
  Index end_block() const { return end_block_; }
  Index length() const { return length_; }
  Index value_size() const { return round_up(head_size_, kLanes); }

  // Takes the pages for `length` positions. If memory runs out, what the cache holds is unchanged.
  void reserve(Index length);
  // Gives back the pages past `length`. New positions must be stored before they are read.
  void resize(Index length);
  void copy_prefix(const Cache& source, Index length);
  void store(Index block, Index head, Index position, const float* key, const float* value);

  float* keys(Index block, Index head, Index page) const {
    return pages_[page].data() + ((block - first_block_) * heads_ + head) * head_floats();
  }
  float* values(Index block, Index head, Index page) const {
    return keys(block, head, page) + head_size_ * kPagePositions;
  }

 private:
  Index head_floats() const { return (head_size_ + value_size()) * kPagePositions; }
  Index page_floats() const { return (end_block_ - first_block_) * heads_ * head_floats(); }

  Index first_block_, end_block_, heads_, head_size_;
  Index length_ = 0;
  std::vector<Mapping<float>> pages_;
};

}  // namespace peerd
