// How a part's output joins the hidden states: (hidden + norm(output) * output_scale) * sum_scale.
#pragma once

#include <optional>

#include "ops/weights.h"

namespace peerd {

struct Join {
  std::optional<Norm> norm;
  float output_scale, sum_scale;

  // If so the part adds straight to the hidden states. If not it adds to zeros, and `apply` follows.
  bool plain() const { return !norm && output_scale == 1 && sum_scale == 1; }

  // Turns one token's output into its new hidden state.
  void apply(const Variant& variant, const float* hidden, float* output, Index width) const {
    if (norm) norm->apply(variant, output, output);
    for (Index i = 0; i < width; ++i) output[i] = (hidden[i] + output[i] * output_scale) * sum_scale;
  }
};

}  // namespace peerd
