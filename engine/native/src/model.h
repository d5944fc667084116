// A loaded span. Each method checks its arguments before it changes anything, and calls take turns.
// Blocks count from the span's first.
#pragma once

#include <deque>
#include <mutex>

#include "arithmetic.h"
#include "pass.h"

namespace peerd {

// An array that belongs to the caller.
template <typename T>
struct Array {
  T* data;
  Index size;
};

// `count` tokens, which replace all that the cache held from `position` on.
struct Sequence {
  Cache* cache;
  Index position, count;
};

class Model {
 public:
  Model(Span span, const Variant& variant, Index threads);

  // Adapters are numbered from 1, and 0 is none. Not while another thread makes a cache.
  Index add_adapter(const std::vector<Stack>& stacks);
  Cache new_cache(Index first_block, Index end_block, Index adapter = 0) const;
  void copy_prefix(const Cache& source, Cache& target, Index length);
  void truncate(Cache& cache, Index length);

  void embed(const std::vector<Index>& ids, Array<float> hidden) const;
  // `hidden` holds each sequence's rows in turn. They are replaced by those after its cache's last block.
  void forward(const std::vector<Sequence>& batch, Array<float> hidden);
  void logits(Array<const float> hidden, Array<float> out);

  struct Parts {
    const Span& span;
    const Variant& variant;
    Pool& pool;
  };

  // Lends the weights and the threads to other work, for one turn.
  template <typename Work>
  void lend(const Work& work) {
    const std::lock_guard turn(turn_);
    const DefaultArithmetic arithmetic;
    const Pool::Busy busy(pool_);
    work(Parts{span_, variant_, pool_});
  }

 private:
  void check(const std::vector<Sequence>& batch, Index floats) const;
  void run_blocks(Index first_block, Index end_block, const std::vector<Token>& tokens);

  const Span span_;
  std::deque<Adapter> adapters_;
  const Variant& variant_;
  Pool pool_;
  Pass pass_;
  std::mutex turn_;
};

}  // namespace peerd
