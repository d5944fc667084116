// What parts compute gradients with: whole sequences, whose rows lie one after another, their buffers, and
// the phases of parallel tasks that all parts use. Products give the very bits that a pass gives.
#pragma once

#include "ops/cache.h"
#include "ops/inputs.h"
#include "ops/needs.h"
#include "ops/rope.h"

namespace peerd {

class Tape : public Processor {
 public:
  struct Bytes {
    Index token, fixed;
  };
  // What one of these takes, for each token and besides.
  static Bytes bytes(const Needs& needs, Index threads);

  Tape(Processor processor, const Needs& needs, const std::vector<Index>& lengths);

  Index count() const { return sequences_.size(); }
  // The rows of the sequence that has this row.
  Range sequence(Index row) const { return sequences_[row]; }
  Index position(Index row) const { return row - sequence(row).first; }
  // Of the one sequence that is going forward. It is cleared if `row` begins that.
  Pages state(Index row) const;
  // Room for one recurrent state, which lasts from call to call.
  float* recurrent() const { return cache_.recurrent(0); }
  float* scratch(Index thread) const { return scratch_.data() + thread * scratch_floats_; }
  Grid rotations(const Rope& rope);

  // These are phases, and take only the stage's rows.
  template <typename Task>
  void for_each_row(const Task& task) {
    pool.run(rows, 8, task);
  }
  void multiply(Grid in, Terms outputs, Write write);
  // The gradient of the input that these layers share. It passes straight through any rounding.
  void multiply_back(Terms gradients, Grid out);

  Range rows{};   // of the stage that is running
  Grid residual;  // on the way back: the gradient of the part's output
  Grid normed;    // the part's input, and on the way back its gradient

 private:
  template <typename Task>
  void for_each_group(Index columns, const Task& task);

  const std::vector<Range> sequences_;  // one for each row
  const Index scratch_floats_;
  Mapping<float> memory_, scratch_;
  Encoder encoder_;
  const Index page_bytes_;
  Cache cache_;
  Rotations rotations_{Grid{}};
};

}  // namespace peerd
