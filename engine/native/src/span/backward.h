// Takes whole sequences through one block at a time, forward and back, in stages short enough to let other
// calls run between. Each stage must be done for all rows, first to last, before the next begins.
#pragma once

#include "span/span.h"

namespace peerd {

class Backward {
 public:
  // The stages before kOutput fill the record, and those from kBack on use it up.
  enum Stage { kRecordMixer, kRecordFeedForward, kOutput, kBack };

  // A block's record takes `record` bytes for each token. The rest is what one of these objects takes.
  struct Bytes {
    Index record, token, fixed;
  };

  static Bytes bytes(const Span& span, Index threads);
  static Index stages(const Span& span, Index block);

  Backward(const Span& span, Processor processor, const std::vector<Index>& lengths);

  // `hidden` has all rows: the first stage reads the block's input there and kOutput writes its output, kBack
  // reads the output's gradient and the last stage writes the input's.
  void run(Index stage, Index block, Array<float> record, Array<float> hidden, Range rows);

 private:
  // A part, with its input in the record and its own memory.
  struct Placed {
    const Part& part;
    Grid input;
    Arenas arenas;
  };

  void record(const Placed& placed);
  void add_output(const Placed& placed, Grid out);
  void back(const Placed& placed, Index stage);
  void join_back(const Placed& placed);
  void load(const float* hidden, Grid to);
  void store(float* hidden);

  const Span& span_;
  Tape tape_;
  // Apart, because one stage ends the feed-forward's way back and begins the mixer's.
  Mapping<float> mixer_memory_, feed_forward_memory_;
  // The gradient that goes round a part whose join is not plain.
  Mapping<float> aside_memory_;
  const Grid aside_;
};

}  // namespace peerd
