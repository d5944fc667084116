// A span's weights: its parts in order, and the model's ends if it has them. Blocks count from its first.
#pragma once

#include <optional>

#include "parts/part.h"

namespace peerd {

// A block's parts are its mixer, then its feed-forward.
constexpr Index kBlockParts = 2;

struct Span {
  Span(Recipe ends, std::vector<Recipe> recipes);

  Index blocks() const { return parts.size() / kBlockParts; }
  std::vector<StateNeeds> states(Range blocks) const;

  Index width;
  std::vector<std::unique_ptr<const Part>> parts;
  std::optional<Linear> embedding, head;  // they may share a matrix
  std::optional<Norm> final_norm;
  struct {
    float embedding, logit_divisor, logit_cap;  // a cap of zero is none
  } scales;
  Needs needs{};
};

}  // namespace peerd
