// The two kinds of weights that parts are made of: norms and linear layers.
#pragma once

#include <string>
#include <vector>

#include "simd/variant.h"

namespace peerd {

// RMS norm. The arrays that it takes are padded with zeros to whole lanes, as its weights are.
struct Norm {
  Index size;
  float epsilon;
  std::vector<float> weights;

  // Copies a vector to where it can be padded.
  float* padded(const float* vector, float* room) const {
    std::fill(std::copy_n(vector, size, room), room + weights.size(), 0.0f);
    return room;
  }
  void apply(const Variant& variant, const float* in, float* out) const {
    variant.normalize(in, weights.data(), size, epsilon, out);
  }
  // Turns the gradient of its output into that of `in`.
  void back(const Variant& variant, const float* in, float* gradient) const {
    variant.norm_gradient(in, weights.data(), size, epsilon, gradient);
  }
};

struct Linear {
  std::string role;  // in its part
  Index rows, columns;
  SharedMatrix matrix;
  std::vector<float> bias;  // may be empty

  Index panels() const { return divide_up(rows, kPanelRows); }

  // `out` holds the panel's results.
  void add_bias(Index panel, Grid out, Index tokens) const {
    const Index first = panel * kPanelRows, count = std::min(kPanelRows, rows - first);
    for (Index token = 0; !bias.empty() && token < tokens; ++token) {
      for (Index i = 0; i < count; ++i) out[token][i] += bias[first + i];
    }
  }
};

// The layers that read one input.
using Stack = std::vector<const Linear*>;

// A layer, with the place of its results or of their gradients.
struct Term {
  const Linear& linear;
  Grid grid;
};
using Terms = std::initializer_list<Term>;

inline Index count_panels(Terms terms) {
  Index panels = 0;
  for (const Term& term : terms) panels += term.linear.panels();
  return panels;
}

// Finds a panel that is counted through all the terms: its term, and its number there.
inline std::pair<const Term&, Index> find_panel(Terms terms, Index panel) {
  const Term* term = terms.begin();
  for (; panel >= term->linear.panels(); ++term) panel -= term->linear.panels();
  return {*term, panel};
}

}  // namespace peerd
