#include "ops/pass.h"

namespace peerd {

Inputs::Inputs(const Variant& variant, unsigned forms, Index columns)
    : Grid{nullptr, stride_for(columns)}, memory(kPassTokens * stride), encoder(variant, forms, columns) {
  data = memory.data();
}

Pass::Pass(Processor processor, const Needs& needs)
    : Processor(processor),
      normed(variant, needs.input_forms, needs.width),
      inner(variant, needs.input_forms, needs.widest_input),
      width_(needs.width),
      scratch_floats_(Grid::stride_for(
          std::max({kPassTokens * kPanelRows, needs.scratch_floats, needs.pass_scratch_floats}))),
      residual_memory_(kPassTokens * Grid::stride_for(width_)),
      aside_memory_(kPassTokens * Grid::stride_for(width_)),
      rotation_memory_(kPassTokens * Grid::stride_for(needs.rotation_floats)),
      arena_(needs.pass_floats),
      scratch_(pool.threads() * scratch_floats_),
      residual_{residual_memory_.data(), Grid::stride_for(width_)},
      aside_{aside_memory_.data(), residual_.stride},
      rotations_({rotation_memory_.data(), Grid::stride_for(needs.rotation_floats)}),
      adapters_(variant, pool) {}

void Pass::begin(Array<const Token> tokens) {
  tokens_ = tokens;
  rotations_.forget();
  adapters_.clear();
  for (Index index = 0; index < count(); ++index) adapters_.assign(index, token(index).cache->adapter());
  for_each_token([&](Index index) { load(index, token(index).hidden); });
}

void Pass::enter(const Norm& norm, Index part, const Stack* next) {
  part_ = part;
  next_ = next;
  normalize(norm);
}

void Pass::set_aside() {
  for_each_token([&](Index token) {
    std::copy_n(residual_[token], width_, aside_[token]);
    std::fill_n(residual_[token], width_, 0.0f);
  });
}

void Pass::join(const Join& join) {
  for_each_token([&](Index token) { join.apply(variant, aside_[token], residual_[token], width_); });
}

void Pass::end() {
  for_each_token([&](Index index) { std::copy_n(residual_[index], width_, token(index).hidden); });
}

void Pass::run_head(const Norm& norm, const Linear& head, const float* hidden, Index count, float* logits) {
  tokens_ = {nullptr, count};
  for_each_token([&](Index token) { load(token, hidden + token * width_); });
  normalize(norm);
  pool.run(head.panels(), [&](Index panel, Index thread) {
    // The caller's rows have no room for the last panel's padding.
    const Grid out{scratch(thread), kPanelRows};
    normed.encoder.multiply(head, panel, normed, count, out, Write::kReplace);
    const Index first = panel * kPanelRows, columns = std::min(kPanelRows, head.rows - first);
    for (Index token = 0; token < count; ++token) {
      std::copy_n(out[token], columns, logits + token * head.rows + first);
    }
  });
}

Grid Pass::rotations(const Rope& rope) {
  return rotations_.of(rope, pool, count(), [&](Index index) { return token(index).position; });
}

void Pass::prepare(const Stack& stack, const Inputs& in, const Stack* next) {
  adapters_.reduce(*stack.front(), in);
  if (next) expect(*next);
}

void Pass::apply(const Linear& linear, Index panel, const Inputs& in, Grid out, Write write) const {
  in.encoder.multiply(linear, panel, in, count(), out, write);
  adapters_.add(linear, panel, out);
  linear.add_bias(panel, out, count());
}

void Pass::project(Terms terms) {
  pool.run(count_panels(terms), [&](Index index, Index) {
    const auto [term, panel] = find_panel(terms, index);
    apply(term.linear, panel, normed, term.grid.from_column(panel * kPanelRows), Write::kReplace);
  });
}

void Pass::encode_inner(Index columns) {
  if (inner.encoder.needed()) for_each_token([&](Index token) { inner.encode(token, {0, columns}); });
}

void Pass::add_output(const Stack& stack) {
  prepare(stack, inner, next_);
  pool.run(stack.front()->panels(), [&](Index panel, Index) {
    apply(*stack.front(), panel, inner, residual_.from_column(panel * kPanelRows), Write::kAdd);
  });
}

void Pass::load(Index token, const float* hidden) {
  float* padding = std::copy_n(hidden, width_, residual_[token]);
  // An earlier token that was not finite has left NaN there.
  std::fill(padding, residual_[token + 1], 0.0f);
}

void Pass::normalize(const Norm& norm) {
  for_each_token([&](Index token) {
    norm.apply(variant, residual_[token], normed[token]);
    normed.encode(token, {0, width_});
  });
}

void Pass::expect(const Linear& linear) {
  const Matrix& matrix = *linear.matrix;
  for (Index thread = 0; pool.first_task(matrix.panels(), thread) < matrix.panels(); ++thread) {
    pool.expect(thread, matrix.panel(pool.first_task(matrix.panels(), thread)), matrix.stream_bytes());
  }
}

// Tells each thread which panel it starts with in the phase that goes through these layers.
void Pass::expect(const Stack& stack) {
  Index total = 0, before = 0, thread = 0;
  for (const Linear* linear : stack) total += linear->panels();
  for (const Linear* linear : stack) {
    const Matrix& matrix = *linear->matrix;
    for (; pool.first_task(total, thread) < before + matrix.panels(); ++thread) {
      pool.expect(thread, matrix.panel(pool.first_task(total, thread) - before), matrix.stream_bytes());
    }
    before += matrix.panels();
  }
}

}  // namespace peerd
