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
  float rotation_scale;            // of RoPE's sines and cosines
};

using SharedMatrix = std::shared_ptr<const Matrix>;

struct Linear {
  SharedMatrix matrix;
  std::vector<float> bias;  // may be empty
};

struct Block {
  Index window;  // a query sees this many positions, its own included
  std::vector<float> attention_norm, mlp_norm;
  std::vector<float> query_norm, key_norm;  // over each head; may be empty
  Linear query, key, value, output, gate, up, down;
  std::vector<float> key_offset = {};  // taken from every key as it is cached; `prepared` sets it
};

struct Span {
  Shape shape;
  std::vector<Block> blocks;
  SharedMatrix embedding;  // only at the model's start
  SharedMatrix head;       // only at its end, like final_norm; it may be the embedding
  std::vector<float> final_norm;
  Format cache_format;

  // Either all its matrices are, or none.
  bool quantized() const { return blocks.front().query.matrix->quantized(); }
  // Whether any of those that multiply is bfloat16. A checkpoint may mix its types.
  bool has_compact() const;
};

// Checks every size against the shape, pads the norms to whole lanes, and chooses the keys' offsets.
Span prepared(Span span);

}  // namespace peerd
