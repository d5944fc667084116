// The mixer of the gated delta rule. Each value head has a matrix S, and each token in turn does
//   S = decay * S,   S += key * strength * (value - key . S),   result = query . S.
// Queries, keys and values come from a short causal convolution, and results go through a gated norm.
// Prompts take the very same steps as single tokens, so chunks change no bit.
//
// A sequence's state is the matrices at a settled position, and the projections of the few positions round
// that. The next step settles those of them that it follows, so a rejected guess costs nothing.
#pragma once

#include "parts/part.h"

namespace peerd {

class DeltaRule final : public Part {
 public:
  explicit DeltaRule(Recipe& recipe);

  void forward(Pass& pass) const override;
  void record(Tape& tape, Arenas arenas) const override;
  void add_output(Tape& tape, Arenas arenas, Grid hidden) const override;
  void back(Tape& tape, Arenas arenas, Index stage) const override;
  Index back_stages() const override { return 5; }

 private:
  class Forward;   // in delta_rule.cpp
  class Gradient;  // in delta_rule_gradient.cpp

  static constexpr Index kMostTaps = 8;

  // The projections that a token's convolution reads, its own last. Those before position 0 are null.
  using Taps = std::array<const float*, kMostTaps>;

  struct Gates {
    float decay, strength;
    float decay_slope;  // of its logarithm, by its projection
  };

  // One token's inputs to one strip of a head's matrix.
  struct Step {
    const float *query, *key, *value;
    Gates gates;
  };

  // A token's projections are the convolution's channels, then those for decays, then those for strengths.
  Index decay_column() const { return round_up(input_.rows, kPanelRows); }
  Index strength_column() const { return decay_column() + round_up(value_heads_, kPanelRows); }
  Index projected_columns() const { return strength_column() + value_heads_; }
  Range query_channels(Index head) const { return {head * key_size_, (head + 1) * key_size_}; }
  Range key_channels(Index head) const { return query_channels(key_heads_ + head); }
  Range value_channels(Index head) const {
    const Index first = 2 * key_heads_ * key_size_ + head * value_size_;
    return {first, first + value_size_};
  }

  // Value heads take the key heads in runs, or if they are tiled, in turn.
  Index value_head_of(Index key_head, Index member) const {
    return tiled_ ? member * key_heads_ + key_head : key_head * group_ + member;
  }
  Index key_head_of(Index head) const { return tiled_ ? head % key_heads_ : head / group_; }

  // A head's matrix lies in strips of kPanelRows columns, each of which fits the nearest cache.
  Index strip_floats() const { return key_size_ * kPanelRows; }
  Index head_floats() const { return key_size_ * value_room_; }

  template <typename RowAt>
  Taps taps_at(Index position, const RowAt& row_at) const {
    Taps taps{};
    for (Index back = 0; back < taps_ && back <= position; ++back)
      taps[taps_ - 1 - back] = row_at(position - back);
    return taps;
  }

  // The vectors that these take and give are padded with zeros to whole panels.
  void convolve(const Taps& taps, Range channels, float* out) const;
  // The convolution, then SiLU.
  void mix(const Variant& variant, const Taps& taps, Range channels, float* out) const;
  Gates gates(const float* projected, Index head) const;
  // Leaves in `error` what the value differed by from the one that its key recalled.
  void advance(const Variant& variant, const float* from, float* to, const Step& step, float* error,
               float* result) const;
  // Takes a head's result through the gated norm, into its columns of `out`. It needs two padded vectors.
  void finish(const Variant& variant, const float* result, const float* gate, Index head, float* out,
              float* scratch) const;
  void add_gradient_cost();

  const Index key_heads_, value_heads_, key_size_, value_size_;
  const Index group_;                  // how many value heads share a key head
  const Index key_room_, value_room_;  // sizes, padded
  const Index taps_;
  const bool tiled_;
  const Linear input_, gate_, decay_, strength_, output_;
  const std::vector<float> filters_;  // [tap][channel]
  const std::vector<float> decay_rates_, decay_biases_;
  const Norm query_norm_, key_norm_, result_norm_;
};

}  // namespace peerd
