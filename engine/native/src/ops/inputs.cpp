#include "ops/inputs.h"

namespace peerd {

Encoder::Encoder(const Variant& variant, unsigned forms, Index columns)
    : variant_(variant),
      forms_(forms),
      grouped_(input_groups(columns)),
      gained_memory_(gained_floats(columns) * kPassTokens),
      gained_{gained_memory_.data(), gained_floats(columns)} {}

void Encoder::encode(Index token, float* values, Range columns) const {
  const Index first = columns.first, padded = round_up(columns.end, kGroupColumns);
  std::fill(values + columns.end, values + padded, 0.0f);
  if (forms_ & kGrouped) {
    InputGroup* out = grouped_.data() + input_groups(first) + token;
    variant_.quantize_inputs(values + first, (padded - first) / kGroupColumns, out);
  }
  if (forms_ & kGained) {
    std::transform(values + first, values + padded, gained_[token] + first,
                   [](float value) { return value * kCodeGain; });
  }
}

void Encoder::multiply(const Linear& linear, Index panel, Grid plain, Index tokens, Grid out,
                       Write write) const {
  const Matrix& matrix = *linear.matrix;
  variant_.of(matrix).multiply(matrix, panel, {plain, gained_, grouped_.data()}, tokens, out, write);
}

}  // namespace peerd
