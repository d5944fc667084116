// The mixer of causal attention with RoPE, over all earlier positions or a window of them. Its state is their
// keys and values, also behind the window, so that a sequence can be rewound or copied at any length.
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

  // One token's queries and keys, as projected.
  struct Heads {
    float *queries, *keys;
    const float* rotation;
  };

  void add_gradient_cost();
  KeyValues cached(Pages pages) const { return {pages, head_size_, float16_cache_}; }
  // Makes a key-value head's key, and the queries that share it, as attention takes them.
  void prepare(const Variant& variant, Heads heads, Index head, float* scratch) const;
  // A key-value head's queries count through its group, token by token.
  Query query(Grid queries, Grid out, Index head, Index index, Index position) const;

  const Index heads_, cache_heads_, head_size_;
  const Index group_;   // how many query heads share a key-value head
  const Index window_;  // a query sees this many positions, its own included
  const bool float16_cache_;
  const Rope rope_;
  const Linear query_, key_, value_, output_;
  std::optional<Norm> query_norm_, key_norm_;  // over each head
  std::vector<float> key_offset_;              // taken from every key as it is cached; may be empty
};

}  // namespace peerd
