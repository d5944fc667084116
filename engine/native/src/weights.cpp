#include "weights.h"

namespace peerd {
namespace {

void prepare_norm(std::vector<float>& norm, Index size) {
  require(Index(norm.size()) == size, "a norm has the wrong size");
  norm.resize(round_up(size, kLanes));
}

}  // namespace

Span prepared(Span span) {
  const Shape& shape = span.shape;
  for (Index size : {shape.width, shape.inner, shape.heads, shape.cache_heads, shape.head_size}) {
    require_size(size);
  }
  require(shape.heads % shape.cache_heads == 0, "query heads must divide evenly among key-value heads");
  require(Index(shape.frequencies.size()) * 2 == shape.head_size, "a head needs a frequency for each pair");
  require(!span.blocks.empty(), "a span needs a block");
  require(span.cache_format == Format::kFloat32 || span.cache_format == Format::kFloat16,
          "the cache must be float32 or float16");
  const auto require_shape = [&](const SharedMatrix& matrix, Index rows, Index columns) {
    require(matrix && matrix->rows() == rows && matrix->columns() == columns, "a matrix has the wrong shape");
    require(matrix->quantized() == span.quantized(), "only some of the matrices are quantised");
  };
  for (Block& block : span.blocks) {
    prepare_norm(block.attention_norm, shape.width);
    prepare_norm(block.mlp_norm, shape.width);
    require_shape(block.query, shape.heads * shape.head_size, shape.width);
    require_shape(block.key, shape.cache_heads * shape.head_size, shape.width);
    require_shape(block.value, shape.cache_heads * shape.head_size, shape.width);
    require_shape(block.output, shape.width, shape.heads * shape.head_size);
    require_shape(block.gate, shape.inner, shape.width);
    require_shape(block.up, shape.inner, shape.width);
    require_shape(block.down, shape.width, shape.inner);
  }
  if (span.embedding) {
    require_shape(span.embedding, span.embedding->rows(), shape.width);
    require(span.embedding->format() != Format::kInt4, "an embedding cannot be int4");
  }
  if (span.head) {
    require_shape(span.head, span.head->rows(), shape.width);
    prepare_norm(span.final_norm, shape.width);
  }
  return span;
}

}  // namespace peerd
