#include "ops/inputs.h"

namespace peerd {

Encoder::Encoder(const Variant& variant, unsigned forms, Index columns)
    : variant_(variant),
      forms_(forms),
      grouped_(input_groups(columns)),
      gained_memory_(gained_floats(columns) * kPassTokens),
      subblock_memory_(subblocked_floats(columns) * kPassTokens),
      gained_{gained_memory_.data(), gained_floats(columns)},
      subblocks_{subblock_memory_.data(), subblocked_floats(columns)} {}

void Encoder::encode(Index token, float* values, Range columns) const {
  const Index first = columns.first, padded = round_up(columns.end, kGroupColumns);
  std::fill(values + columns.end, values + padded, 0.0f);
  if (forms_ & kGrouped) {
    InputGroup* out = grouped_.data() + input_groups(first) + token;
    variant_.quantize_inputs(values + first, (padded - first) / kGroupColumns, out);
  }
  if (forms_ & kSubblocked) {
    variant_.quantize_subblocks(values + first, padded - first, subblocks_[token] + subblock_floats(first));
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
  if (form == kSubblocked) {
    std::memcpy(memory_[row], from.subblocks[token], subblock_floats(reader.columns) * sizeof(float));
    return;
  }
  for (Index group = 0; group < reader.matrix->groups(); ++group) {
    groups()[group * rows_ + row] = from.grouped[group * from.group_stride + token];
  }
}

void Gathered::encode(const Variant& variant, const Linear& reader, float* values, Index row,
                      Range columns) const {
  std::fill(values + (columns.end - columns.first), values + kGroupColumns, 0.0f);
  const InputForm form = reader.matrix->format().input;
  if (form == kGrouped) {
    return variant.quantize_inputs(values, 1, groups() + columns.first / kGroupColumns * rows_ + row);
  }
  if (form == kSubblocked) {
    return variant.quantize_subblocks(values, kGroupColumns, memory_[row] + subblock_floats(columns.first));
  }
  const float gain = form == kGained ? kCodeGain : 1.0f;
  std::transform(values, values + kGroupColumns, memory_[row] + columns.first,
                 [&](float value) { return value * gain; });
}

void Panel::fetch_start() const {
  const Matrix& matrix = *linear.matrix;
  prefetch(matrix.scales(index), kNearBytes / 3);
  for (Index at = 0; at < kNearBytes; at += kLineBytes) {
    for (Index tile = 0; tile < kPanelTiles; ++tile)
      prefetch(matrix.panel(index) + tile * matrix.stream_bytes() + at);
  }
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
