// The way back keeps no matrices. One sweep from the last position carries the matrices' gradient, and a
// second from the first computes the matrices again.
#include "parts/delta_rule.h"

namespace peerd {
namespace {

double sum_of_products(const float* one, const float* other, Index size) {
  double sum = 0;
  for (Index i = 0; i < size; ++i) sum += double(one[i]) * other[i];
  return sum;
}

}  // namespace

// The part's stages on a tape. In grids of heads, each head is padded to whole panels.
class DeltaRule::Gradient {
 public:
  struct Record {
    Grid projected, gate, errors, results;
  };
  static Record record_in(Arena& arena, const DeltaRule& part) {
    const Index values = part.value_heads_ * part.value_room_;
    return {arena.grid(part.projected_columns()), arena.grid(part.gate_.rows), arena.grid(values),
            arena.grid(values)};
  }

  // All but `inner`, the last layer's input, are gradients. Those of queries, keys and values go back to
  // before the activation once they are whole.
  struct Buffers {
    Grid inner, results, queries, keys, values, projected;
    Grid log_decays;
  };
  static Buffers buffers_in(Arena& arena, const DeltaRule& part) {
    const Index keys = part.key_heads_ * part.key_room_, values = part.value_heads_ * part.value_room_;
    return {arena.grid(part.gate_.rows),
            arena.grid(values),
            arena.grid(keys),
            arena.grid(keys),
            arena.grid(values),
            arena.grid(part.projected_columns()),
            arena.grid(part.value_heads_)};
  }

  struct Scratch {
    float *query, *key, *value, *first, *second;
  };
  static Scratch scratch_in(Arena& arena, const DeltaRule& part) {
    const auto vector = [&] { return arena.array<float>(2 * std::max(part.key_room_, part.value_room_)); };
    return {vector(), vector(), vector(), vector(), vector()};
  }

  Gradient(const DeltaRule& part, Tape& tape, Arenas arenas)
      : part_(part),
        tape_(tape),
        variant_(tape.variant),
        record_(record_in(arenas.record, part)),
        buffers_(buffers_in(arenas.tape, part)) {}

  void record() {
    const Grid projected = record_.projected;
    tape_.multiply(tape_.normed,
                   {{part_.input_, projected},
                    {part_.gate_, record_.gate},
                    {part_.decay_, projected.from_column(part_.decay_column())},
                    {part_.strength_, projected.from_column(part_.strength_column())}},
                   Write::kReplace);
    sweep(kForward, [&](const Visit& at) {
      for_each_strip(at, [&](float* strip, Index column, const Step& step) {
        part_.advance(variant_, strip, strip, step, value_head(record_.errors, at) + column,
                      value_head(record_.results, at) + column);
      });
    });
  }

  void add_output(Grid hidden) {
    tape_.for_each_row([&](Index row, Index thread) {
      for (Index head = 0; head < part_.value_heads_; ++head) {
        part_.finish(variant_, record_.results[row] + head * part_.value_room_, record_.gate[row], head,
                     buffers_.inner[row], tape_.scratch(thread));
      }
    });
    tape_.multiply(buffers_.inner, {{part_.output_, hidden}}, Write::kAdd);
  }

  // It turns the record's gate into its gradient.
  void output_back() {
    const Index size = part_.value_size_, room = part_.value_room_;
    tape_.multiply_back({{part_.output_, tape_.residual}}, buffers_.inner);
    tape_.for_each_row([&](Index row, Index thread) {
      const Scratch scratch = scratch_of(thread);
      for (const Grid grid : {buffers_.results, buffers_.queries, buffers_.keys, buffers_.projected}) {
        std::fill(grid[row], grid[row + 1], 0.0f);
      }
      for (Index head = 0; head < part_.value_heads_; ++head) {
        const float* result = record_.results[row] + head * room;
        float *gate = record_.gate[row] + head * size, *gradient = buffers_.results[row] + head * room;
        part_.result_norm_.apply(variant_, result, gradient);
        variant_.activation_gradient(
            part_.result_norm_.padded(gate, scratch.first), gradient,
            part_.result_norm_.padded(buffers_.inner[row] + head * size, scratch.second),
            Recipe::vector_floats(size));
        std::copy_n(scratch.first, size, gate);
        part_.result_norm_.back(variant_, result, gradient);
      }
    });
  }

  // Here a head's matrix is the gradient of the real one.
  void writes_back() {
    sweep(kBackward, [&](const Visit& at) {
      const Gates gates = at.step.gates;
      const float *errors = value_head(record_.errors, at), *gradient = value_head(buffers_.results, at);
      float *value_gradient = value_head(buffers_.values, at), *vector = at.scratch.first;
      for_each_strip(at, [&](float* strip, Index column, const Step& step) {
        float* of_change = value_gradient + column;
        variant_.strips.write(strip, strip, 1, step.query, gradient + column, step.key, part_.key_size_,
                              of_change);
        scale(errors + column, gates.strength, vector);
        variant_.strips.add_products(strip, vector, part_.key_size_, key_head(buffers_.keys, at));
        scale(of_change, -gates.strength * gates.decay, vector);
        variant_.strips.write(strip, strip, gates.decay, step.key, vector, step.key, part_.key_size_,
                              at.scratch.second);
      });
      const Index size = part_.value_size_;
      float* projected = buffers_.projected[at.row] + at.head;
      projected[part_.strength_column()] =
          sum_of_products(value_gradient, errors, size) * gates.strength * (1 - gates.strength);
      for (Index i = 0; i < part_.value_room_; ++i) value_gradient[i] *= gates.strength;

      // Scaling the matrix here does what scaling it one position later does, but for this result and value.
      const bool last = at.row + 1 == tape_.sequence(at.row).end;
      const double log_decay = (last ? 0 : buffers_.log_decays[at.row + 1][at.head]) +
                               sum_of_products(gradient, value_head(record_.results, at), size) -
                               sum_of_products(value_gradient, at.step.value, size);
      // Where nothing is left to scale, the sum holds only rounding errors.
      const float exact = gates.decay == 0 || tape_.position(at.row) == 0 ? 0 : log_decay;
      buffers_.log_decays[at.row][at.head] = exact;
      projected[part_.decay_column()] = exact * gates.decay_slope;
    });
  }

  void reads_back() {
    sweep(kForward, [&](const Visit& at) {
      for_each_strip(at, [&](float* strip, Index column, const Step& step) {
        scale(value_head(buffers_.values, at) + column, -step.gates.decay, at.scratch.first);
        variant_.strips.add_products(strip, at.scratch.first, part_.key_size_, key_head(buffers_.keys, at));
        part_.advance(variant_, strip, strip, step, at.scratch.first, at.scratch.second);
        variant_.strips.add_products(strip, value_head(buffers_.results, at) + column, part_.key_size_,
                                     key_head(buffers_.queries, at));
      });
    });
  }

  void mixing_back() {
    tape_.for_each_row([&](Index row, Index thread) {
      const Scratch scratch = scratch_of(thread);
      const Taps taps = taps_of(row);
      for_each_head([&](Range channels, const Norm* norm, Grid gradients) {
        const Index padded = Recipe::vector_floats(channels.end - channels.first);
        if (norm) {
          part_.mix(variant_, taps, channels, scratch.first);
          norm->back(variant_, scratch.first, gradients[row]);
        }
        part_.convolve(taps, channels, scratch.first);
        std::fill_n(scratch.second, padded, 1.0f);
        variant_.activation_gradient(scratch.first, scratch.second, gradients[row], padded);
        std::copy_n(scratch.first, padded, gradients[row]);
      });
    });
  }

  void input_back() {
    const Grid projected = buffers_.projected;
    tape_.for_each_row([&](Index row, Index) {
      const Index readers = std::min(part_.taps_, tape_.sequence(row).end - row);
      for_each_head([&](Range channels, const Norm*, Grid gradients) {
        for (Index ahead = 0; ahead < readers; ++ahead) {
          const float* filter = &part_.filters_[(part_.taps_ - 1 - ahead) * part_.input_.rows];
          for (Index i = channels.first; i < channels.end; ++i) {
            projected[row][i] += filter[i] * gradients[row + ahead][i - channels.first];
          }
        }
      });
    });
    tape_.multiply_back({{part_.input_, projected},
                         {part_.gate_, record_.gate},
                         {part_.decay_, projected.from_column(part_.decay_column())},
                         {part_.strength_, projected.from_column(part_.strength_column())}},
                        tape_.normed);
  }

 private:
  enum Direction { kForward, kBackward };

  // A row, at one value head.
  struct Visit {
    Index row, head;
    float* matrix;
    Step step;
    Scratch scratch;
  };

  static void scale(const float* in, float factor, float* out) {
    for (Index i = 0; i < kPanelRows; ++i) out[i] = in[i] * factor;
  }

  Scratch scratch_of(Index thread) const {
    Arena arena(tape_.scratch(thread), 1);
    return scratch_in(arena, part_);
  }
  float* value_head(Grid grid, const Visit& at) const { return grid[at.row] + at.head * part_.value_room_; }
  float* key_head(Grid grid, const Visit& at) const {
    return grid[at.row] + part_.key_head_of(at.head) * part_.key_room_;
  }
  Taps taps_of(Index row) const {
    const Index first = tape_.sequence(row).first;
    return part_.taps_at(row - first, [&](Index position) { return record_.projected[first + position]; });
  }

  // A phase that visits the stage's rows in order, with matrices that begin each sequence at zero. Stages
  // come first row to last, so one that goes backward takes the rows that lie as far from the other end.
  template <typename Task>
  void sweep(Direction direction, const Task& task) {
    tape_.pool.run(part_.key_heads_, [&](Index key_head, Index thread) {
      const Scratch scratch = scratch_of(thread);
      for (Index index = tape_.rows.first; index < tape_.rows.end; ++index) {
        const Index row = direction == kForward ? index : tape_.count() - 1 - index;
        const Range sequence = tape_.sequence(row);
        const bool begins = row == (direction == kForward ? sequence.first : sequence.end - 1);
        const Taps taps = taps_of(row);
        part_.mix(variant_, taps, part_.query_channels(key_head), scratch.query);
        part_.query_norm_.apply(variant_, scratch.query, scratch.query);
        part_.mix(variant_, taps, part_.key_channels(key_head), scratch.key);
        part_.key_norm_.apply(variant_, scratch.key, scratch.key);
        for (Index member = 0; member < part_.group_; ++member) {
          const Index head = part_.value_head_of(key_head, member);
          float* matrix = tape_.recurrent() + head * part_.head_floats();
          if (begins) std::fill_n(matrix, part_.head_floats(), 0.0f);
          part_.mix(variant_, taps, part_.value_channels(head), scratch.value);
          const Step step{scratch.query, scratch.key, scratch.value,
                          part_.gates(record_.projected[row], head)};
          task(Visit{row, head, matrix, step, scratch});
        }
      }
    });
  }

  template <typename Task>
  void for_each_strip(const Visit& at, const Task& task) const {
    Step step = at.step;
    for (Index column = 0; column < part_.value_room_; column += kPanelRows, step.value += kPanelRows) {
      task(at.matrix + column * part_.key_size_, column, step);
    }
  }

  // Of queries, keys and values: its channels, its norm if it has one, and its gradients.
  template <typename Task>
  void for_each_head(const Task& task) const {
    for (Index head = 0; head < part_.key_heads_; ++head) {
      const Index column = head * part_.key_room_;
      task(part_.query_channels(head), &part_.query_norm_, buffers_.queries.from_column(column));
      task(part_.key_channels(head), &part_.key_norm_, buffers_.keys.from_column(column));
    }
    for (Index head = 0; head < part_.value_heads_; ++head) {
      task(part_.value_channels(head), nullptr, buffers_.values.from_column(head * part_.value_room_));
    }
  }

  const DeltaRule& part_;
  Tape& tape_;
  const Variant& variant_;
  const Record record_;
  const Buffers buffers_;
};

void DeltaRule::add_gradient_cost() {
  const Index scratch = Arena::floats_for(1, [&](Arena& arena) { Gradient::scratch_in(arena, *this); });
  cost.scratch_floats = std::max(cost.scratch_floats, scratch);
  cost.record_floats = Arena::floats_for(1, [&](Arena& arena) { Gradient::record_in(arena, *this); });
  cost.tape_floats = Arena::floats_for(1, [&](Arena& arena) { Gradient::buffers_in(arena, *this); });
}

void DeltaRule::record(Tape& tape, Arenas arenas) const { Gradient(*this, tape, arenas).record(); }

void DeltaRule::add_output(Tape& tape, Arenas arenas, Grid hidden) const {
  Gradient(*this, tape, arenas).add_output(hidden);
}

void DeltaRule::back(Tape& tape, Arenas arenas, Index stage) const {
  constexpr std::array kStages{&Gradient::output_back, &Gradient::writes_back, &Gradient::reads_back,
                               &Gradient::mixing_back, &Gradient::input_back};
  Gradient gradient(*this, tape, arenas);
  (gradient.*kStages[stage])();
}

}  // namespace peerd
