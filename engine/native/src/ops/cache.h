// One sequence's state for a range of blocks, in pages. Each part has a stretch of every page, and lays it
// out. A page is its own mapping, so it goes back to the operating system when it is dropped.
#pragma once

#include <vector>

#include "base/mapping.h"

namespace peerd {

struct Adapter;

class Cache {
 public:
  // `bytes` is what these blocks' parts take of a position's state, counted through all the span's parts.
  Cache(Range blocks, Range bytes, const Adapter* adapter)
      : blocks_(blocks), bytes_(bytes), adapter_(adapter) {}

  Range blocks() const { return blocks_; }
  // What its sequence is computed with, if any. It belongs to the model.
  const Adapter* adapter() const { return adapter_; }
  Index length() const { return length_; }
  // Of the part whose state begins at `offset`, counted like `bytes`.
  Pages state(Index offset) const { return {pages_.data(), (offset - bytes_.first) * kPagePositions}; }
  Index page_bytes() const { return (bytes_.end - bytes_.first) * kPagePositions; }

  // Takes the pages for `length` positions. If memory runs out, what the cache holds is unchanged.
  void reserve(Index length);
  // Gives back the pages past `length`. New positions must be stored before they are read.
  void resize(Index length);
  void copy_prefix(const Cache& source, Index length);

 private:
  Range blocks_, bytes_;
  const Adapter* adapter_;
  Index length_ = 0;
  std::vector<Mapping<std::byte>> pages_;
};

}  // namespace peerd
