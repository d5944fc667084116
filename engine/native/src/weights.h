// The shape and the weights of a span.
#pragma once

#include <memory>
#include <vector>

#include "matrix.h"

namespace peerd {

struct Shape {
  Index width, inner, heads, cache_heads, head_size;
  float epsilon;
  std::vector<float> frequencies;  // RoPE's, one for each pair of a head's dimensions
};

using SharedMatrix = std::shared_ptr<const Matrix>;

struct Block {
  std::vector<float> attention_norm, mlp_norm;
  SharedMatrix query, key, value, output, gate, up, down;
};

struct Span {
  Shape shape;
  std::vector<Block> blocks;
  SharedMatrix embedding;  // only at the model's start
  SharedMatrix head;       // only at its end, like final_norm; it may be the embedding
  std::vector<float> final_norm;
  Format cache_format;

  // Either all its matrices are, or none.
  bool quantized() const { return blocks.front().query->quantized(); }
};

// Checks every size against the shape, and pads the norms to whole lanes.
Span prepared(Span span);

}  // namespace peerd
