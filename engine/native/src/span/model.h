// A loaded span. Each method checks its arguments before it changes anything, and calls take turns.
#pragma once

#include <deque>
#include <mutex>

#include "base/arithmetic.h"
#include "span/span.h"

namespace peerd {

// `count` tokens, which replace all that the cache held from `position` on.
struct Sequence {
  Cache* cache;
  Index position, count;
};

class Model {
 public:
  Model(Span span, const Variant& variant, Index threads);

  // Adapters are numbered from 1, and 0 is none. Not while another thread makes a cache.
  // It takes the factors of each stack of each part, in order.
  Index add_adapter(const std::vector<Factors>& factors);
  Cache new_cache(Range blocks, Index adapter = 0, Forgetting forgetting = {}) const;
  // These two return the length that the cache is left with, which may be a snapshot's.
  Index copy_prefix(const Cache& source, Cache& target, Index length);
  Index truncate(Cache& cache, Index length);
  void keep_snapshots(Cache& cache, const std::vector<Index>& lengths);

  void embed(const std::vector<Index>& ids, Array<float> hidden) const;
  // Each sequence goes through its own cache's blocks, at its own position.
  // `hidden` holds each sequence's rows in turn. They are replaced by those after its cache's last block.
  void forward(const std::vector<Sequence>& batch, Array<float> hidden);
  void logits(Array<const float> hidden, Array<float> out);

  const Span& span() const { return span_; }
  Index threads() const { return pool_.threads(); }

  // Lends the threads to `task`, for one turn.
  template <typename Task>
  void lend(const Task& task) {
    const std::lock_guard turn(turn_);
    const DefaultArithmetic arithmetic;
    const Pool::Busy busy(pool_);
    task(Processor{variant_, pool_});
  }

 private:
  void check(const std::vector<Sequence>& batch, Index floats) const;
  void run_blocks(Range blocks, const std::vector<Token>& tokens);
  void scale_logits(Array<float> logits);

  const Span span_;
  std::deque<Adapter> adapters_;
  const Variant& variant_;
  Pool pool_;
  Pass pass_;
  std::mutex turn_;
};

}  // namespace peerd
