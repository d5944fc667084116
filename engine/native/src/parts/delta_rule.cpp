#include "parts/delta_rule.h"

namespace peerd {
namespace {

// A decay below e to this power counts as zero. It would round away, and subnormal numbers are slow.
constexpr double kLeastLogDecay = -30;

// These two are series, since libraries differ in the last bit.
double exponential(double x) {
  constexpr double kLn2 = 0.6931471805599453;
  if (std::isnan(x)) return x;
  x = std::clamp(x, -80.0, 80.0);
  const double twos = std::floor(x / kLn2 + 0.5), rest = x - twos * kLn2;
  double sum = 1;
#pragma GCC unroll 9
  for (int n = 9; n > 0; --n) sum = 1 + sum * (rest * (1.0 / n));
  return sum * float_of((127 + int(twos)) << 23);
}

// log(1 + x), for x from 0 to 1.
double logarithm_past_one(double x) {
  const double ratio = x / (2 + x);
  double sum = 0;
#pragma GCC unroll 9
  for (int n = 17; n > 0; n -= 2) sum = 1.0 / n + sum * (ratio * ratio);
  return 2 * ratio * sum;
}

std::vector<float> decay_rates(Recipe& recipe, Index heads) {
  const bool negated = recipe.flag("negated_rates");
  std::vector<float> values = recipe.vector(negated ? "negated_decay_rate" : "log_decay_rate", heads);
  for (float& value : values) value = negated ? -value : exponential(value);
  return values;
}

std::vector<float> by_tap(const std::vector<float>& by_channel, Index taps) {
  const Index size = by_channel.size();
  std::vector<float> filters(size);
  for (Index i = 0; i < size; ++i) filters[i % taps * (size / taps) + i / taps] = by_channel[i];
  return filters;
}

// Divides a vector by its length and multiplies it by `scale`, as an RMS norm.
Norm length_norm(Index size, float scale) {
  constexpr float kEpsilon = 1e-6f;
  Norm norm{size, kEpsilon / size, std::vector<float>(size, scale / std::sqrt(float(size)))};
  norm.weights.resize(Recipe::vector_floats(size));
  return norm;
}

// It takes no offset, whatever the model's other norms do.
Norm plain_norm(Recipe& recipe, const std::string& role, Index size) {
  Norm norm{size, recipe.number("epsilon"), recipe.vector(role + ".weight", size)};
  norm.weights.resize(Recipe::vector_floats(size));
  return norm;
}

}  // namespace

// The part's phases in one pass.
class DeltaRule::Forward {
 public:
  // A task's memory, with a row for each position that it computes.
  struct Scratch {
    static constexpr Index kRows = kUnsettledPositions + kPassTokens;

    Scratch(const DeltaRule& part, Arena& arena)
        : queries(arena.grid(part.key_room_)),
          keys(arena.grid(part.key_room_)),
          values(arena.grid(part.value_room_)),
          gates(arena.array<Gates>(kRows)),
          strip(arena.array<float>(part.strip_floats())),
          spare(arena.array<float>(2 * part.value_room_)) {}

    const Grid queries, keys, values;  // results take the place of values
    Gates* const gates;
    float *const strip, *const spare;
  };

  // The state holds the projections of this many last positions, in a ring behind the matrices.
  static Index ring_rows(const DeltaRule& part) { return kUnsettledPositions + part.taps_ - 1; }

  Forward(const DeltaRule& part, Arena& arena)
      : part_(part),
        projected_(arena.grid(part.projected_columns())),
        gate_(arena.grid(part.gate_.rows)),
        sequences_(arena.array<Range>(kPassTokens)) {}

  void run(Pass& pass) const {
    pass.prepare(part_.stacks[0], pass.normed, &part_.stacks[1]);
    pass.project({{part_.input_, projected_},
                  {part_.gate_, gate_},
                  {part_.decay_, projected_.from_column(part_.decay_column())},
                  {part_.strength_, projected_.from_column(part_.strength_column())}});
    Index count = 0;
    for (Index first = 0, end = 0; first < pass.count(); first = end) {
      while (end < pass.count() && pass.token(end).cache == pass.token(first).cache) ++end;
      sequences_[count++] = {first, end};
    }
    pass.pool.run(part_.key_heads_ * count, [&](Index task, Index thread) {
      run_head(pass, sequences_[task % count], task / count, pass.scratch(thread));
    });
    pass.encode_inner(part_.output_.columns);
    pass.add_output(part_.stacks[1]);
  }

 private:
  // One sequence's tokens, through a key head and its value heads.
  void run_head(const Pass& pass, Range tokens, Index key_head, float* memory) const {
    const Variant& variant = pass.variant;
    const Token& token = pass.token(tokens.first);
    const Range fresh{token.position, token.position + tokens.end - tokens.first};
    const Range settling = token.cache->settling(fresh);
    const Index rows = fresh.end - settling.first, token_of_position = tokens.first - fresh.first;
    float* const matrices = pass.recurrent(tokens.first);
    const Grid ring{matrices + part_.value_heads_ * part_.head_floats(), projected_.stride};
    const auto projected_at = [&](Index position) {
      return position < fresh.first ? ring[position % ring_rows(part_)]
                                    : projected_[position + token_of_position];
    };
    const auto remember = [&](Range columns) {
      for (Index at = std::max(fresh.first, fresh.end - ring_rows(part_)); at < fresh.end; ++at) {
        std::copy(projected_at(at) + columns.first, projected_at(at) + columns.end,
                  ring[at % ring_rows(part_)] + columns.first);
      }
    };
    Arena arena(memory, Scratch::kRows);
    const Scratch scratch(part_, arena);

    for (Index row = 0; row < rows; ++row) {
      const Taps taps = part_.taps_at(settling.first + row, projected_at);
      part_.mix(variant, taps, part_.query_channels(key_head), scratch.queries[row]);
      part_.query_norm_.apply(variant, scratch.queries[row], scratch.queries[row]);
      part_.mix(variant, taps, part_.key_channels(key_head), scratch.keys[row]);
      part_.key_norm_.apply(variant, scratch.keys[row], scratch.keys[row]);
    }
    remember(part_.query_channels(key_head));
    remember(part_.key_channels(key_head));

    for (Index member = 0; member < part_.group_; ++member) {
      const Index head = part_.value_head_of(key_head, member);
      for (Index row = 0; row < rows; ++row) {
        const Index position = settling.first + row;
        part_.mix(variant, part_.taps_at(position, projected_at), part_.value_channels(head),
                  scratch.values[row]);
        scratch.gates[row] = part_.gates(projected_at(position), head);
      }
      remember(part_.value_channels(head));
      for (const Index column : {part_.decay_column(), part_.strength_column()}) {
        remember({column + head, column + head + 1});
      }
      recur(variant, matrices + head * part_.head_floats(), scratch, rows, settling.end - settling.first);
      for (Index position = fresh.first; position < fresh.end; ++position) {
        const Index index = position + token_of_position;
        part_.finish(variant, scratch.values[position - settling.first], gate_[index], head,
                     pass.inner[index], scratch.spare);
      }
    }
  }

  // Only the first `settled` rows change the matrix. The rest work on a copy.
  void recur(const Variant& variant, float* matrix, const Scratch& scratch, Index rows, Index settled) const {
    for (Index column = 0; column < part_.value_room_; column += kPanelRows) {
      float* strip = matrix + column * part_.key_size_;
      for (Index row = 0; row < rows; ++row) {
        float *next = row < settled ? strip : scratch.strip, *value = scratch.values[row] + column;
        part_.advance(variant, strip, next,
                      {scratch.queries[row], scratch.keys[row], value, scratch.gates[row]}, scratch.spare,
                      value);
        strip = next;
      }
    }
  }

  const DeltaRule& part_;
  const Grid projected_, gate_;
  Range* const sequences_;
};

DeltaRule::DeltaRule(Recipe& recipe)
    : Part(recipe),
      key_heads_(recipe.size("key_heads")),
      value_heads_(recipe.size("value_heads")),
      key_size_(recipe.size("key_size")),
      value_size_(recipe.size("value_size")),
      group_(value_heads_ / key_heads_),
      key_room_(round_up(key_size_, kPanelRows)),
      value_room_(round_up(value_size_, kPanelRows)),
      taps_(recipe.size("taps")),
      tiled_(recipe.flag("tiled")),
      input_(recipe.linear("input", 2 * key_heads_ * key_size_ + value_heads_ * value_size_, width(), false)),
      gate_(recipe.linear("gate", value_heads_ * value_size_, width(), false)),
      decay_(recipe.linear("decay", value_heads_, width(), false, Recipe::kSensitive)),
      strength_(recipe.linear("strength", value_heads_, width(), false, Recipe::kSensitive)),
      output_(recipe.linear("output", width(), gate_.rows, false)),
      filters_(by_tap(recipe.vector("convolution.weight", input_.rows * taps_), taps_)),
      decay_rates_(decay_rates(recipe, value_heads_)),
      decay_biases_(recipe.vector("decay_bias", value_heads_)),
      query_norm_(length_norm(key_size_, 1 / std::sqrt(float(key_size_)))),
      key_norm_(length_norm(key_size_, 1)),
      result_norm_(plain_norm(recipe, "result_norm", value_size_)) {
  require(value_heads_ % key_heads_ == 0, "value heads must divide evenly among key heads");
  require(taps_ <= kMostTaps, "the convolution is too long");
  stacks = {{&input_, &gate_, &decay_, &strength_}, {&output_}};
  opening = stacks[0];
  const Index ring_floats = Forward::ring_rows(*this) * Grid::stride_for(projected_columns());
  cost.recurrent_bytes = (value_heads_ * head_floats() + ring_floats) * sizeof(float);
  cost.operations =
      width() * (input_.rows + 2 * gate_.rows + 2 * value_heads_) + 4 * value_heads_ * head_floats();
  cost.pass_floats = Arena::floats_for(kPassTokens, [&](Arena& arena) { Forward(*this, arena); });
  cost.scratch_floats =
      Arena::floats_for(Forward::Scratch::kRows, [&](Arena& arena) { Forward::Scratch(*this, arena); });
  add_gradient_cost();
}

void DeltaRule::forward(Pass& pass) const {
  Arena arena = pass.arena();
  Forward(*this, arena).run(pass);
}

void DeltaRule::convolve(const Taps& taps, Range channels, float* __restrict out) const {
  const Index size = channels.end - channels.first;
  std::fill_n(out, round_up(size, kPanelRows), 0.0f);
  for (Index tap = 0; tap < taps_; ++tap) {
    if (!taps[tap]) continue;
    const float *in = taps[tap] + channels.first, *filter = &filters_[tap * input_.rows + channels.first];
    for (Index i = 0; i < size; ++i) out[i] += filter[i] * in[i];
  }
}

void DeltaRule::mix(const Variant& variant, const Taps& taps, Range channels, float* out) const {
  float ones[kPanelRows];
  std::fill_n(ones, kPanelRows, 1.0f);
  convolve(taps, channels, out);
  variant.activate({out, kPanelRows}, {ones, 0}, divide_up(channels.end - channels.first, kPanelRows));
}

DeltaRule::Gates DeltaRule::gates(const float* projected, Index head) const {
  const double time = projected[decay_column() + head] + decay_biases_[head];
  const double small = exponential(-std::abs(time)), rate = decay_rates_[head];
  const double log_decay = -rate * (std::max(time, 0.0) + logarithm_past_one(small));
  const float strength = 1 / (1 + exponential(-projected[strength_column() + head]));
  if (log_decay < kLeastLogDecay) return {0, strength, 0};
  return {float(exponential(log_decay)), strength, float(-rate * (time < 0 ? small : 1) / (1 + small))};
}

void DeltaRule::advance(const Variant& variant, const float* from, float* to, const Step& step, float* error,
                        float* result) const {
  const Gates gates = step.gates;
  alignas(kLineBytes) float change[kPanelRows];
  variant.strips.read(from, step.key, key_size_, change);
  for (Index i = 0; i < kPanelRows; ++i) {
    error[i] = step.value[i] - gates.decay * change[i];
    change[i] = gates.strength * error[i];
  }
  variant.strips.write(from, to, gates.decay, step.key, change, step.query, key_size_, result);
}

void DeltaRule::finish(const Variant& variant, const float* result, const float* gate, Index head, float* out,
                       float* scratch) const {
  float *gated = scratch, *normed = scratch + value_room_;
  std::fill_n(scratch, 2 * value_room_, 0.0f);
  std::copy_n(gate + head * value_size_, value_size_, gated);
  result_norm_.apply(variant, result, normed);
  variant.activate({gated, kPanelRows}, {normed, kPanelRows}, value_room_ / kPanelRows);
  std::copy_n(gated, value_size_, out + head * value_size_);
}

std::unique_ptr<const Part> make_delta_rule(Recipe& recipe) { return std::make_unique<DeltaRule>(recipe); }

}  // namespace peerd
