// The mixer of causal attention with RoPE, over all earlier positions or a window of them. Its state is their
// keys and values. Those behind the window may be read, but weigh nothing, so the cache may forget them.
#pragma once

#include <optional>

#include "parts/part.h"

namespace peerd {

class Attention final : public Part {
 public:
  explicit Attention(Recipe& recipe);

  void forward(Pass& pass) const override;
  void record(Tape& tape, Arenas arenas) const override;
  void add_output(Tape& tape, Arenas arenas, Grid hidden) const override;
  void back(Tape& tape, Arenas arenas, Index stage) const override;
  Index back_stages() const override { return 4; }

 private:
  class Forward;   // in attention.cpp
  class Gradient;  // in attention_gradient.cpp

  // Each has a row for each token.
  struct Vectors {
    Grid queries, keys, values;
  };

  // Room for the layers' results. `vectors` finds the keys and values there.
  Vectors room_in(Arena& arena) const;
  Vectors vectors(Vectors room) const;
  template <typename Use>
  void with_terms(Vectors room, const Use& use) const {
    const Term query{query_, room.queries}, key{key_, room.keys}, value{value_, room.values};
    fused_ ? use(Terms{query}) : keys_as_values_ ? use(Terms{query, key}) : use(Terms{query, key, value});
  }

  void add_gradient_cost();
  KeyValues cached(Pages pages) const { return {pages, head_size_, float16_cache_}; }
  // Makes a key-value head of one token, and the queries that share it, as attention takes them. Their gates
  // become factors.
  void prepare(const Variant& variant, Vectors vectors, Index token, Index position, const float* rotation,
               Index head, float* scratch) const;
  // It is its own way back.
  void scale_query(float* query, Index position) const;
  float sink(Index head) const { return sinks_.empty() ? -INFINITY : sinks_[head]; }
  // A key-value head's queries count through its group, token by token.
  Query query(Grid queries, Grid out, Index head, Index index, Index position) const;

  const Index heads_, cache_heads_, head_size_;
  const Index group_;   // how many query heads share a key-value head
  const Index window_;  // a query sees this many positions, its own included
  const bool float16_cache_;
  const bool gated_;           // if so a gate for its output follows each query, in the same layer
  const bool fused_;           // if so `query_` has the rows of `key_` and `value_` too, after its own
  const bool keys_as_values_;  // if so `key_` gives the values too
  const Index query_stride_;   // from head to head
  const Index query_columns_, key_columns_;
  const float score_scale_;
  const std::vector<float> query_scales_;  // by position
  const Index scale_period_;
  const Rope rope_;
  const Linear query_, key_, value_, output_;
  std::optional<Norm> query_norm_, key_norm_, value_norm_;  // over each head
  std::vector<float> sinks_;                                // a score for each head; may be empty
  std::vector<float> key_offset_;  // taken from every key as it is cached; may be empty
};

}  // namespace peerd
