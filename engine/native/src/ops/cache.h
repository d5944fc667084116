// One sequence's state for a range of blocks. What parts keep for each position lies in pages: each part has
// a stretch of every page, and lays it out. A page is its own mapping, so it goes back to the operating
// system when it is dropped.
//
// A cache that forgets pages behind a window, or has a recurrent state, can itself go back only a little way.
// Beyond that it goes back to a snapshot, and its owner computes the positions between again.
#pragma once

#include <memory>
#include <vector>

#include "base/mapping.h"

namespace peerd {

struct Adapter;

// A recurrent state leaves this many of a step's last positions unsettled, so that guesses can be taken back.
constexpr Index kUnsettledPositions = 16;

// What a part keeps of a sequence.
struct StateNeeds {
  Index position_bytes, window, recurrent_bytes;
};

// Parts that look back no further than `window` hold at most `pages` pages, as far as steps and snapshots
// let.
struct Forgetting {
  Index window = 0, pages = 0;
};

class Cache {
 public:
  // Parts are numbered from `first_part`.
  Cache(Range blocks, Index first_part, const std::vector<StateNeeds>& parts, Forgetting forgetting,
        const Adapter* adapter);

  Range blocks() const { return blocks_; }
  // What its sequence is computed with, if any. It belongs to the model.
  const Adapter* adapter() const { return adapter_; }
  Index length() const { return length_; }
  // Forgotten pages read as zeros.
  Pages state(Index part) const;
  float* recurrent(Index part) const;
  // For some of the running step's positions: how many the recurrent state sums up before them, and after.
  Range settling(Range positions) const;

  // Whether a step can begin there without a snapshot.
  bool continues_at(Index position) const;
  // Takes the memory for a step. If that runs out, the step can still be taken later.
  void reserve(Range step);
  // New positions must be stored before they are read.
  void begin(Range step);
  // These two keep the most positions, up to `length`, after which a step can begin.
  void truncate(Index length);
  void copy_prefix(const Cache& source, Index length);
  // Drops all other snapshots, and takes one now if the cache's length is among these.
  void keep_snapshots(const std::vector<Index>& lengths);

 private:
  using Memory = Mapping<std::byte>;

  struct Place {
    bool windowed;
    Index position_offset, recurrent_offset;
  };

  // It also keeps the pages of its window from being forgotten. Copies of a cache share its memory.
  struct Snapshot {
    Index length, settled;
    std::shared_ptr<const Memory> recurrent;
  };

  // The pages that a step at `position` reads, if it is windowed.
  Range window_before(Index position) const;
  const Snapshot* snapshot_within(Index length) const;
  void forget_pages(Range step);
  void restore(const Snapshot* snapshot);
  void drop_snapshots_past(Index length);
  // To no more than is reserved.
  void resize(Index length);

  Range blocks_;
  Index first_part_;
  Forgetting forgetting_;
  const Adapter* adapter_;
  std::vector<Place> places_;
  Index page_bytes_ = 0, windowed_page_bytes_ = 0, recurrent_bytes_ = 0;

  Index length_ = 0;
  std::vector<Memory> pages_, windowed_pages_;
  std::vector<bool> forgotten_;  // of each windowed page
  Memory recurrent_{0};
  Index settled_ = 0;
  Index step_start_ = 0, settled_before_step_ = 0;
  std::vector<Snapshot> snapshots_;  // shortest first, and none longer than the cache
};

}  // namespace peerd
