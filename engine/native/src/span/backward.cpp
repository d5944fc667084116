#include "span/backward.h"

namespace peerd {
namespace {

enum Side { kMixer, kFeedForward };

const Part& part_of(const Span& span, Index block, Side side) {
  require(0 <= block && block < span.blocks(), "the block is not a part of the span");
  return *span.parts[block * kBlockParts + side];
}

// For each token, in the block that needs the most.
Index most(const Span& span, Side side, Index Cost::*floats) {
  Index result = 0;
  for (Index block = 0; block < span.blocks(); ++block) {
    result = std::max(result, part_of(span, block, side).cost.*floats);
  }
  return result;
}

// A part's record follows its input.
Index record_floats(const Span& span, Side side) {
  return Grid::stride_for(span.width) + most(span, side, &Cost::record_floats);
}

Index aside_floats(const Span& span) {
  const auto plain = [](const auto& part) { return part->join.plain(); };
  return std::all_of(span.parts.begin(), span.parts.end(), plain) ? 0 : Grid::stride_for(span.width);
}

}  // namespace

Backward::Bytes Backward::bytes(const Span& span, Index threads) {
  constexpr Index kFloat = sizeof(float);
  const Tape::Bytes tape = Tape::bytes(span.needs, threads);
  const Index own = most(span, kMixer, &Cost::tape_floats) + most(span, kFeedForward, &Cost::tape_floats);
  return {(record_floats(span, kMixer) + record_floats(span, kFeedForward)) * kFloat,
          tape.token + (own + aside_floats(span)) * kFloat, tape.fixed};
}

Index Backward::stages(const Span& span, Index block) {
  return kBack + part_of(span, block, kFeedForward).back_stages() +
         part_of(span, block, kMixer).back_stages() - 1;
}

Backward::Backward(const Span& span, Processor processor, const std::vector<Index>& lengths)
    : span_(span),
      tape_(processor, span.needs, lengths),
      mixer_memory_(tape_.count() * most(span, kMixer, &Cost::tape_floats)),
      feed_forward_memory_(tape_.count() * most(span, kFeedForward, &Cost::tape_floats)),
      aside_memory_(tape_.count() * aside_floats(span)),
      aside_{aside_memory_.data(), aside_floats(span)} {}

void Backward::run(Index stage, Index block, Array<float> records, Array<float> hidden, Range rows) {
  const Index count = tape_.count(), last = stages(span_, block) - 1;
  const Index mixer_floats = count * record_floats(span_, kMixer);
  require(0 <= stage && stage <= last, "unknown stage");
  require(0 <= rows.first && rows.first < rows.end && rows.end <= count,
          "the rows lie outside the sequences");
  require(records.size == mixer_floats + count * record_floats(span_, kFeedForward),
          "the record does not match the sequences");
  require(hidden.size == count * span_.width, "the hidden states do not match the sequences");
  tape_.rows = rows;
  const auto place = [&](Side side, float* memory, const Mapping<float>& own) {
    Arena arena(memory, count);
    return Placed{part_of(span_, block, side), arena.grid(span_.width), {arena, {own.data(), count}}};
  };
  const Placed mixer = place(kMixer, records.data, mixer_memory_);
  const Placed feed_forward = place(kFeedForward, records.data + mixer_floats, feed_forward_memory_);

  if (stage == kRecordMixer) {
    load(hidden.data, mixer.input);
    record(mixer);
  } else if (stage == kRecordFeedForward) {
    add_output(mixer, feed_forward.input);
    record(feed_forward);
  } else if (stage == kOutput) {
    add_output(feed_forward, tape_.residual);
    store(hidden.data);
  } else {
    const Index shared = kBack + feed_forward.part.back_stages() - 1;
    if (stage == kBack) load(hidden.data, tape_.residual);
    if (stage <= shared) back(feed_forward, stage - kBack);
    if (stage >= shared) back(mixer, stage - shared);
    if (stage == last) store(hidden.data);
  }
}

void Backward::record(const Placed& placed) {
  tape_.for_each_row(
      [&](Index row, Index) { placed.part.norm.apply(tape_.variant, placed.input[row], tape_.normed[row]); });
  placed.part.record(tape_, placed.arenas);
}

void Backward::add_output(const Placed& placed, Grid out) {
  const Join& join = placed.part.join;
  tape_.for_each_row([&](Index row, Index) {
    join.plain() ? std::copy_n(placed.input[row], out.stride, out[row])
                 : std::fill_n(out[row], out.stride, 0.0f);
  });
  placed.part.add_output(tape_, placed.arenas, out);
  if (join.plain()) return;
  tape_.for_each_row(
      [&](Index row, Index) { join.apply(tape_.variant, placed.input[row], out[row], span_.width); });
}

// Leaves the gradient of the part's own output in the residual. A norm needs that output, which is computed
// again: a record lacks the feed-forward's.
void Backward::join_back(const Placed& placed) {
  const Join& join = placed.part.join;
  const Index padded = Recipe::vector_floats(span_.width);
  tape_.for_each_row([&](Index row, Index) {
    for (Index i = 0; i < padded; ++i) aside_[row][i] = tape_.residual[row][i] * join.sum_scale;
    std::fill(tape_.residual[row], tape_.residual[row + 1], 0.0f);
  });
  if (join.norm) placed.part.add_output(tape_, placed.arenas, tape_.residual);
  tape_.for_each_row([&](Index row, Index) {
    float* gradient = tape_.normed[row];
    for (Index i = 0; i < padded; ++i) gradient[i] = aside_[row][i] * join.output_scale;
    if (join.norm) join.norm->back(tape_.variant, tape_.residual[row], gradient);
    std::copy_n(gradient, span_.width, tape_.residual[row]);
  });
}

void Backward::back(const Placed& placed, Index stage) {
  const bool plain = placed.part.join.plain();
  if (stage == 0 && !plain) join_back(placed);
  placed.part.back(tape_, placed.arenas, stage);
  if (stage + 1 < placed.part.back_stages()) return;
  tape_.for_each_row([&](Index row, Index) {
    float *gradient = tape_.normed[row], *residual = tape_.residual[row];
    placed.part.norm.back(tape_.variant, placed.input[row], gradient);
    const float* around = plain ? residual : aside_[row];
    for (Index i = 0; i < span_.width; ++i) residual[i] = around[i] + gradient[i];
  });
}

void Backward::load(const float* hidden, Grid to) {
  tape_.for_each_row([&](Index row, Index) {
    std::fill(std::copy_n(hidden + row * span_.width, span_.width, to[row]), to[row + 1], 0.0f);
  });
}

void Backward::store(float* hidden) {
  tape_.for_each_row(
      [&](Index row, Index) { std::copy_n(tape_.residual[row], span_.width, hidden + row * span_.width); });
}

}  // namespace peerd
