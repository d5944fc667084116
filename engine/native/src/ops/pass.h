// What parts compute with on the way forward: up to kPassTokens tokens, their buffers, and the phases of
// parallel tasks that all parts use. It trusts its arguments, and nothing in it can fail once it is made.
#pragma once

#include "ops/adapter.h"
#include "ops/cache.h"
#include "ops/inputs.h"
#include "ops/join.h"
#include "ops/needs.h"
#include "ops/rope.h"

namespace peerd {

struct Token {
  Cache* cache;
  Index position;
  float* hidden;  // read before the blocks, written after them
};

// What a layer multiplies: a row for each token, and those rows encoded.
struct Inputs : Grid {
  Inputs(const Variant& variant, unsigned forms, Index columns);
  void encode(Index token, Range columns) const { encoder.encode(token, (*this)[token], columns); }
  Operand operand() const { return encoder.operand(*this); }

  Mapping<float> memory;
  Encoder encoder;
};

class Pass : public Processor {
 public:
  Pass(Processor processor, const Needs& needs);

  // The tokens of one cache must be adjacent, at consecutive positions.
  void begin(Array<const Token> tokens);
  // Readies it for the part with this norm and this number in the span. `next` is the next part's opening.
  void enter(const Norm& norm, Index part, const Stack* next);
  // These surround a part whose join is not plain.
  void set_aside();
  void join(const Join& join);
  void end();
  void run_head(const Norm& norm, const Linear& head, const float* hidden, Index count, float* logits);

  // The rest is for the part that is running.
  Index count() const { return tokens_.size; }
  const Token& token(Index index) const { return tokens_.data[index]; }
  Pages state(Index index) const { return token(index).cache->state(part_); }
  float* recurrent(Index index) const { return token(index).cache->recurrent(part_); }
  Arena arena() const { return {arena_.data(), kPassTokens}; }
  // It has room for a panel of results too.
  float* scratch(Index thread) const { return scratch_.data() + thread * scratch_floats_; }
  Grid rotations(const Rope& rope);

  // Comes before the products of `stack`. While threads wait, they then fetch the weights of `next`.
  void prepare(const Stack& stack, const Inputs& in, const Stack* next);
  // One panel of a layer, with its adapters and its bias.
  void apply(const Linear& linear, Index panel, const Inputs& in, Grid out, Write write) const;
  // A phase that applies whole layers to `normed`.
  void project(Terms terms);
  // A phase that encodes the first columns of `inner`.
  void encode_inner(Index columns);
  // Ends the part: adds the product of `inner` and a stack's one layer to the hidden states.
  void add_output(const Stack& stack);

  // For a part that adds its output to the hidden states itself. They have room for whole panels.
  Grid residual() const { return residual_; }
  // While threads wait, they fetch the first weights of a phase over this layer, or of the next part.
  void expect(const Linear& linear);
  void expect_next() {
    if (next_) expect(*next_);
  }

  const Inputs normed;  // the part's input
  const Inputs inner;   // the input of its last layer

 private:
  template <typename Task>
  void for_each_token(const Task& task) {
    pool.run({0, count()}, 4, [&](Index token, Index) { task(token); });
  }
  void load(Index token, const float* hidden);
  void normalize(const Norm& norm);
  void expect(const Stack& stack);

  const Index width_, scratch_floats_;
  Mapping<float> residual_memory_, aside_memory_, rotation_memory_, arena_, scratch_;
  const Grid residual_, aside_;
  Rotations rotations_;
  AdapterPass adapters_;
  Array<const Token> tokens_{};
  Index part_ = 0;
  const Stack* next_ = nullptr;
};

}  // namespace peerd
