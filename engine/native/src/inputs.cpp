#include "inputs.h"

namespace peerd {

EncodedInputs::EncodedInputs(const Span& span, const Variant& variant, Index columns)
    : variant_(variant),
      quantized_(span.quantized()),
      compact_(span.has_compact()),
      groups_(groups_in(columns) * kPassTokens),
      gained_memory_(gained_floats(columns) * kPassTokens),
      gained_{gained_memory_.data(), gained_floats(columns)} {}

void EncodedInputs::encode(Index token, float* values, Index first, Index end) const {
  const Index padded = round_up(end, kGroupColumns);
  std::fill(values + end, values + padded, 0.0f);
  if (quantized_) {
    InputGroup* out = groups_.data() + groups_in(first) * kPassTokens + token;
    variant_.quantize_inputs(values + first, groups_in(end - first), out);
  } else if (compact_) {
    std::transform(values + first, values + padded, gained_[token] + first,
                   [](float value) { return value * kCodeGain; });
  }
}

void EncodedInputs::multiply(const Matrix& matrix, Index panel, View plain, Index rows, View out,
                             Write write) const {
  if (quantized_) {
    variant_.multiply_quantized(matrix, panel, groups_.data(), rows, out, write);
  } else if (matrix.format() == Format::kBFloat16) {
    variant_.multiply_compact(matrix, panel, gained_, rows, out, write);
  } else {
    variant_.multiply(matrix, panel, plain, rows, out, write);
  }
}

}  // namespace peerd
