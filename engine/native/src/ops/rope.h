// Rotary position embedding.
#pragma once

#include <cmath>
#include <vector>

#include "base/grid.h"
#include "base/pool.h"

namespace peerd {

struct Rope {
  std::vector<float> frequencies;  // one for each pair among a head's first dimensions
  float scale;                     // of the sines and cosines

  Index pairs() const { return frequencies.size(); }
  bool operator==(const Rope& other) const {
    return scale == other.scale && frequencies == other.frequencies;
  }
};

// Writes a cosine for each frequency, then a sine for each. They come from series, since libraries differ
// in the last bit. The angle is rounded to float32 first, as transformers rounds it.
inline void rotation_at(Index position, const Rope& rope, float* rotation) {
  constexpr double kTurn = 6.283185307179586;
  const Index pairs = rope.pairs();
  for (Index i = 0; i < pairs; ++i) {
    const double angle = float(position) * rope.frequencies[i];
    const double x = angle - kTurn * std::floor(angle / kTurn + 0.5);
    double cosine = 1, sine = 1;
#pragma GCC unroll 12
    for (int n = 24; n > 0; n -= 2) {
      cosine = 1 - cosine * (x * x * (1.0 / (n * (n - 1))));
      sine = 1 - sine * (x * x * (1.0 / (n * (n + 1))));
    }
    rotation[i] = float(cosine) * rope.scale;
    rotation[pairs + i] = float(sine * x) * rope.scale;
  }
}

// Turns each dimension among a head's first `pairs` with its partner among the next.
inline void rotate(float* head, const float* rotation, Index pairs) {
  for (Index i = 0; i < pairs; ++i) {
    const float first = head[i], second = head[pairs + i], cosine = rotation[i], sine = rotation[pairs + i];
    head[i] = first * cosine - second * sine;
    head[pairs + i] = second * cosine + first * sine;
  }
}

inline void rotate_gradient(float* gradient, const float* rotation, Index pairs) {
  for (Index i = 0; i < pairs; ++i) {
    const float first = gradient[i], second = gradient[pairs + i];
    gradient[i] = first * rotation[i] + second * rotation[pairs + i];
    gradient[pairs + i] = second * rotation[i] - first * rotation[pairs + i];
  }
}

// The rotations of some tokens. Parts that follow each other with the same RoPE share them.
class Rotations {
 public:
  explicit Rotations(Grid grid) : grid_(grid) {}

  void forget() { rope_ = nullptr; }

  template <typename PositionOf>
  Grid of(const Rope& rope, Pool& pool, Index tokens, const PositionOf& position_of) {
    if (rope_ && *rope_ == rope) return grid_;
    rope_ = &rope;
    pool.run({0, tokens}, 4,
             [&](Index token, Index) { rotation_at(position_of(token), rope, grid_[token]); });
    return grid_;
  }

 private:
  Grid grid_;
  const Rope* rope_ = nullptr;
};

}  // namespace peerd
