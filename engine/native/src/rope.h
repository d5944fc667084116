// Rotary position embedding.
#pragma once

#include <cmath>
#include <vector>

#include "common.h"

namespace peerd {

// Writes a cosine for each frequency, then a sine for each. They come from series, since libraries differ
// in the last bit. The angle is rounded to float32 first, as transformers rounds it.
inline void rotation_at(Index position, const std::vector<float>& frequencies, float scale, float* rotation) {
  constexpr double kTurn = 6.283185307179586;
  const Index pairs = frequencies.size();
  for (Index i = 0; i < pairs; ++i) {
    const double angle = float(position) * frequencies[i];
    const double x = angle - kTurn * std::floor(angle / kTurn + 0.5);
    double cosine = 1, sine = 1;
#pragma GCC unroll 12
    for (int n = 24; n > 0; n -= 2) {
      cosine = 1 - cosine * (x * x * (1.0 / (n * (n - 1))));
      sine = 1 - sine * (x * x * (1.0 / (n * (n + 1))));
    }
    rotation[i] = float(cosine) * scale;
    rotation[pairs + i] = float(sine * x) * scale;
  }
}

// Turns each dimension in the first half of a head with its partner in the second.
inline void rotate(float* head, const float* rotation, Index pairs) {
  for (Index i = 0; i < pairs; ++i) {
    const float first = head[i], second = head[pairs + i], cosine = rotation[i], sine = rotation[pairs + i];
    head[i] = first * cosine - second * sine;
    head[pairs + i] = second * cosine + first * sine;
  }
}

}  // namespace peerd
