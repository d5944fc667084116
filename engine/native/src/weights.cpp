#include "weights.h"

#include "arithmetic.h"

namespace peerd {
namespace {

void prepare_norm(std::vector<float>& norm, Index size) {
  require(Index(norm.size()) == size, "a norm has the wrong size");
  norm.resize(round_up(size, kLanes));
}

// Qwen2's keys have biases in the hundreds, beside which float16 would round away what tells keys apart.
// Moving all keys alike changes no softmax, so the bias is taken out again where RoPE turns it slowly.
std::vector<float> key_offset(const Block& block, const Shape& shape) {
  constexpr float kSlowFrequency = 1.0f / 1024;
  if (!block.key_norm.empty()) return {};
  std::vector<float> offset = block.key.bias;
  for (std::size_t i = 0; i < offset.size(); ++i) {
    offset[i] *= shape.frequencies[i % shape.frequencies.size()] < kSlowFrequency ? shape.rotation_scale : 0;
  }
  return offset;
}

}  // namespace

bool Span::has_compact() const {
  for (const Block& block : blocks) {
    for (const Linear* linear :
         {&block.query, &block.key, &block.value, &block.output, &block.gate, &block.up, &block.down}) {
      if (linear->matrix->format() == Format::kBFloat16) return true;
    }
  }
  return head && head->format() == Format::kBFloat16;
}

Span prepared(Span span) {
  const DefaultArithmetic arithmetic;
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
  const auto require_linear = [&](const Linear& linear, Index rows, Index columns) {
    require_shape(linear.matrix, rows, columns);
    require(linear.bias.empty() || Index(linear.bias.size()) == rows, "a bias has the wrong size");
  };
  for (Block& block : span.blocks) {
    require_size(block.window);
    if (!block.query_norm.empty()) prepare_norm(block.query_norm, shape.head_size);
    if (!block.key_norm.empty()) prepare_norm(block.key_norm, shape.head_size);
    prepare_norm(block.attention_norm, shape.width);
    prepare_norm(block.mlp_norm, shape.width);
    require_linear(block.query, shape.heads * shape.head_size, shape.width);
    require_linear(block.key, shape.cache_heads * shape.head_size, shape.width);
    require_linear(block.value, shape.cache_heads * shape.head_size, shape.width);
    require_linear(block.output, shape.width, shape.heads * shape.head_size);
    require_linear(block.gate, shape.inner, shape.width);
    require_linear(block.up, shape.inner, shape.width);
    require_linear(block.down, shape.width, shape.inner);
    block.key_offset = key_offset(block, shape);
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
