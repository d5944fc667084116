#include "ops/inputs.h"

namespace peerd {

Encoder::Encoder(const Variant& variant, unsigned forms, Index columns)
    : variant_(variant),
      forms_(forms),
      grouped_(input_groups(columns)),
      unrotated_(unrotated_groups(columns)),
      gained_memory_(gained_floats(columns) * kPassTokens),
      gained_{gained_memory_.data(), gained_floats(columns)} {}

void Encoder::encode(Index token, float* values, Range columns) const {
  const Index first = columns.first, padded = round_up(columns.end, kGroupColumns);
  std::fill(values + columns.end, values + padded, 0.0f);
  if (forms_ & kGrouped) {
    InputGroup* out = grouped_.data() + input_groups(first) + token;
    variant_.quantize_inputs(values + first, (padded - first) / kGroupColumns, out);
  }
  if (forms_ & kUnrotated) {
    InputGroup* out = unrotated_.data() + unrotated_groups(first) + token;
    variant_.quantize_unrotated(values + first, (padded - first) / kMxColumns, out, kPassTokens);
  }
  if (forms_ & kGained) {
    std::transform(values + first, values + padded, gained_[token] + first,
                   [](float value) { return value * kCodeGain; });
  }
}

void Encoder::multiply(const Linear& linear, Index panel, Grid plain, Index tokens, Grid out,
                       Write write) const {
  const Matrix& matrix = *linear.matrix;
  variant_.of(matrix).multiply(matrix, panel, operand(plain), tokens, out, write);
}

bool Gathered::alike(const Linear& one, const Linear& other) {
  return one.matrix->format().input == other.matrix->format().input;
}

void Gathered::copy(const Linear& reader, const Operand& from, Index token, Index row) const {
  const InputForm form = reader.matrix->format().input;
  if (form == kPlain || form == kGained) {
    std::copy_n((form == kGained ? from.gained : from.plain)[token], round_up(reader.columns, kGroupColumns),
                memory_[row]);
    return;
  }
  const InputGroup* source = form == kGrouped ? from.grouped : from.unrotated;
  const Index count = divide_up(reader.columns, reader.matrix->format().columns);
  for (Index group = 0; group < count; ++group) {
    groups()[group * rows_ + row] = source[group * from.group_stride + token];
  }
}

void Gathered::encode(const Variant& variant, const Linear& reader, float* values, Index row,
                      Range columns) const {
  std::fill(values + (columns.end - columns.first), values + kGroupColumns, 0.0f);
  const InputForm form = reader.matrix->format().input;
  if (form == kGrouped) {
    return variant.quantize_inputs(values, 1, groups() + columns.first / kGroupColumns * rows_ + row);
  }
  if (form == kUnrotated) {
    return variant.quantize_unrotated(values, kGroupColumns / kMxColumns,
                                      groups() + columns.first / kMxColumns * rows_ + row, rows_);
  }
  const float gain = form == kGained ? kCodeGain : 1.0f;
  std::transform(values, values + kGroupColumns, memory_[row] + columns.first,
                 [&](float value) { return value * gain; });
}

void multiply(const Variant& variant, Panel panel, const Operand& in, Index rows, Grid out) {
  const Matrix& matrix = *panel.linear.matrix;
  variant.of(matrix).multiply(matrix, panel.index, in, rows, out, Write::kReplace);
  panel.linear.add_bias(panel.index, out, rows);
}

void multiply(const Variant& variant, Panel panel, Operand in, Index rows, Grid out, Panel next) {
  in.next = next.linear.matrix->panel(next.index);
  multiply(variant, panel, in, rows, out);
}

}  // namespace peerd
