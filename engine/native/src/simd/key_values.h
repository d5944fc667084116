// How attention lays out one sequence's keys and values: as tiles, so that it multiplies them like weights.
#pragma once

#include "base/mapping.h"

namespace peerd {

// One key-value head's share of a page.
struct HeadPage {
  std::byte* keys;    // [head_size][kPagePositions], so that a lane of the scores is a position
  std::byte* values;  // [kPagePositions][value_size], so that a lane of the result is a dimension
  // Only with float16: the power of two by which each position's vector was divided to fit its range.
  float *key_factors, *value_factors;
};

struct KeyValues {
  Pages pages;
  Index head_size;
  bool float16;

  Index number_bytes() const { return float16 ? 2 : 4; }
  Index value_size() const { return round_up(head_size, kLanes); }
  // Of one head at one position.
  Index head_bytes() const {
    return (head_size + value_size()) * number_bytes() + (float16 ? 2 * sizeof(float) : 0);
  }

  HeadPage head_page(Index head, Index page) const {
    std::byte* keys = pages[page] + head * head_bytes() * kPagePositions;
    std::byte* values = keys + head_size * kPagePositions * number_bytes();
    if (!float16) return {keys, values, nullptr, nullptr};
    float* factors = reinterpret_cast<float*>(values + value_size() * kPagePositions * number_bytes());
    return {keys, values, factors, factors + kPagePositions};
  }

  void store(Index head, Index position, const float* key, const float* value) const;
};

}  // namespace peerd
