#include "parts/attention.h"

namespace peerd {

// The part's stages on a tape.
class Attention::Gradient {
 public:
  // What the way back needs: the layers' results, and attention's before any gate.
  struct Record {
    Vectors projected;
    Grid attended;
  };
  static Record record_in(Arena& arena, const Attention& part) {
    return {part.room_in(arena), arena.grid(part.output_.columns)};
  }

  struct Buffers {
    Vectors prepared, gradients;
    Grid attended, softmaxes;  // the first has the last layer's input, or its gradient
  };
  static Buffers buffers_in(Arena& arena, const Attention& part) {
    return {part.room_in(arena), part.room_in(arena), arena.grid(part.output_.columns),
            arena.grid(3 * part.heads_)};
  }

  Gradient(const Attention& part, Tape& tape, Arenas arenas)
      : part_(part),
        size_(part.head_size_),
        tape_(tape),
        rotations_(tape.rotations(part.rope_)),
        record_(record_in(arenas.record, part)),
        buffers_(buffers_in(arenas.tape, part)),
        projected_(part.vectors(record_.projected)),
        prepared_(part.vectors(buffers_.prepared)),
        gradients_(part.vectors(buffers_.gradients)) {}

  void record() {
    part_.with_terms(projected_, [&](Terms terms) { tape_.multiply(tape_.normed, terms, Write::kReplace); });
    tape_.for_each_row([&](Index row, Index thread) { prepare_heads(row, thread); });
    for (Index first = tape_.rows.first, end; first < tape_.rows.end; first = end) {
      end = std::min(tape_.rows.end, tape_.sequence(first).end);
      attend(first, end);
    }
  }

  void add_output(Grid hidden) {
    if (part_.gated_) {
      for_each_head([&](Index row, Index head) {
        float* gated = head_of(buffers_.attended, row, head).data;
        std::copy_n(gate_of(projected_, row, head), size_, gated);
        tape_.variant.sigmoid(gated, size_);
        for (Index i = 0; i < size_; ++i) gated[i] *= head_of(record_.attended, row, head).data[i];
      });
    }
    tape_.multiply(part_.gated_ ? buffers_.attended : record_.attended, {{part_.output_, hidden}},
                   Write::kAdd);
  }

  void output_back() {
    tape_.for_each_row([&](Index row, Index thread) {
      prepare_heads(row, thread);
      std::fill_n(gradients_.keys[row], part_.key_columns_, 0.0f);
      std::fill_n(gradients_.values[row], part_.key_columns_, 0.0f);
    });
    tape_.multiply_back({{part_.output_, tape_.residual}}, buffers_.attended);
    if (!part_.gated_) return;
    for_each_head([&](Index row, Index head) {
      const float *factor = gate_of(prepared_, row, head),
                  *attended = head_of(record_.attended, row, head).data;
      float *gradient = head_of(buffers_.attended, row, head).data, *gate = gate_of(gradients_, row, head);
      for (Index i = 0; i < size_; ++i) {
        gradient[i] *= factor[i];
        gate[i] = gradient[i] * attended[i] * (1 - factor[i]);
      }
    });
  }

  void queries_back() {
    for_each_page(part_.heads_, [&](Index head, Index row, Index thread) {
      tape_.variant.query_gradients(head_attention(head, row, thread), tape_.position(row),
                                    query_of(gradients_, row, head));
    });
  }

  void keys_back() {
    for_each_page(part_.cache_heads_, [&](Index head, Index row, Index thread) {
      for (Index query = head * part_.group_; query < (head + 1) * part_.group_; ++query) {
        tape_.variant.add_key_gradients(head_attention(query, row, thread), tape_.position(row),
                                        head_of(gradients_.keys, row, head),
                                        head_of(gradients_.values, row, head));
      }
    });
  }

  void input_back() {
    tape_.for_each_row([&](Index row, Index thread) { heads_back(row, tape_.scratch(thread)); });
    part_.with_terms(gradients_, [&](Terms terms) { tape_.multiply_back(terms, tape_.normed); });
  }

 private:
  Grid head_of(Grid grid, Index row, Index head) const {
    return grid.from_row(row).from_column(head * size_);
  }
  Grid query_of(Vectors vectors, Index row, Index head) const {
    return vectors.queries.from_row(row).from_column(head * part_.query_stride_);
  }
  float* gate_of(Vectors vectors, Index row, Index head) const {
    return query_of(vectors, row, head).data + size_;
  }

  template <typename Task>
  void for_each_head(const Task& task) {
    tape_.for_each_row([&](Index row, Index) {
      for (Index head = 0; head < part_.heads_; ++head) task(row, head);
    });
  }

  void prepare_heads(Index row, Index thread) const {
    std::copy_n(projected_.queries[row], part_.query_columns_, prepared_.queries[row]);
    std::copy_n(projected_.keys[row], part_.key_columns_, prepared_.keys[row]);
    std::copy_n(projected_.values[row], part_.key_columns_, prepared_.values[row]);
    for (Index head = 0; head < part_.cache_heads_; ++head) {
      part_.prepare(tape_.variant, prepared_, row, tape_.position(row), rotations_[row], head,
                    tape_.scratch(thread));
    }
  }

  // The rows are of one sequence, whose earlier rows are in the state.
  void attend(Index first, Index end) {
    const Index group = part_.group_, ranges = divide_up((end - first) * group, kMostQueries);
    const KeyValues cached = part_.cached(tape_.state(first));
    tape_.pool.run(part_.cache_heads_, [&](Index head, Index) {
      for (Index row = first; row < end; ++row) {
        cached.store(head, tape_.position(row), prepared_.keys[row] + head * size_,
                     prepared_.values[row] + head * size_);
      }
    });
    tape_.pool.run(part_.cache_heads_ * ranges, [&](Index task, Index thread) {
      const Index head = task / ranges, from = first * group + task % ranges * kMostQueries;
      const Index count = std::min(kMostQueries, end * group - from);
      Query queries[kMostQueries];
      for (Index i = from; i < from + count; ++i) {
        queries[i - from] =
            part_.query(prepared_.queries, record_.attended, head, i, tape_.position(i / group));
      }
      tape_.variant.attend({cached, head, queries, count, part_.score_scale_, tape_.scratch(thread)});
    });
  }

  // Takes each head through the pages of positions that begin within the stage's rows.
  template <typename Task>
  void for_each_page(Index heads, const Task& task) {
    std::vector<Index> pages;
    for (Index row = tape_.rows.first; row < tape_.rows.end; ++row) {
      if (tape_.position(row) % kPagePositions == 0) pages.push_back(row);
    }
    if (pages.empty()) return;
    tape_.pool.run(heads * pages.size(), [&](Index index, Index thread) {
      task(index / pages.size(), pages[index % pages.size()], thread);
    });
  }

  // For the sequence that has `row`.
  HeadAttention head_attention(Index head, Index row, Index thread) const {
    const auto [first, end] = tape_.sequence(row);
    const Index shared = head / part_.group_, rows = tape_.count();
    // These lie [head][term][row], so that a register holds those of several queries.
    float* terms = buffers_.softmaxes.data + 3 * head * rows + first;
    return {query_of(prepared_, first, head),
            head_of(prepared_.keys, first, shared),
            head_of(prepared_.values, first, shared),
            head_of(record_.attended, first, head),
            head_of(buffers_.attended, first, head),
            terms,
            terms + rows,
            terms + 2 * rows,
            end - first,
            part_.window_,
            size_,
            part_.score_scale_,
            part_.sink(head),
            tape_.scratch(thread)};
  }

  // Takes a row's gradients back through `prepare`.
  void heads_back(Index row, float* scratch) const {
    const auto norm_back = [&](const std::optional<Norm>& norm, Grid projected, float* gradient) {
      if (!norm) return;
      float* in = norm->padded(projected.data, scratch);
      float* padded = norm->padded(gradient, in + norm->weights.size());
      norm->back(tape_.variant, in, padded);
      std::copy_n(padded, size_, gradient);
    };
    for (Index head = 0; head < part_.heads_; ++head) {
      float* query = query_of(gradients_, row, head).data;
      part_.scale_query(query, tape_.position(row));
      rotate_gradient(query, rotations_[row], part_.rope_.pairs());
      norm_back(part_.query_norm_, query_of(projected_, row, head), query);
    }
    const Grid values = part_.keys_as_values_ ? projected_.keys : projected_.values;
    for (Index head = 0; head < part_.cache_heads_; ++head) {
      float *key = head_of(gradients_.keys, row, head).data,
            *value = head_of(gradients_.values, row, head).data;
      rotate_gradient(key, rotations_[row], part_.rope_.pairs());
      norm_back(part_.key_norm_, head_of(projected_.keys, row, head), key);
      norm_back(part_.value_norm_, head_of(values, row, head), value);
      for (Index i = 0; part_.keys_as_values_ && i < size_; ++i) key[i] += value[i];
    }
  }

  const Attention& part_;
  const Index size_;  // of a head
  Tape& tape_;
  const Grid rotations_;
  const Record record_;
  const Buffers buffers_;
  const Vectors projected_, prepared_, gradients_;
};

void Attention::add_gradient_cost() {
  cost.scratch_floats = std::max(cost.scratch_floats, HeadAttention::scratch_floats(head_size_));
  cost.record_floats = Arena::floats_for(1, [&](Arena& arena) { Gradient::record_in(arena, *this); });
  cost.tape_floats = Arena::floats_for(1, [&](Arena& arena) { Gradient::buffers_in(arena, *this); });
}

void Attention::record(Tape& tape, Arenas arenas) const { Gradient(*this, tape, arenas).record(); }

void Attention::add_output(Tape& tape, Arenas arenas, Grid hidden) const {
  Gradient(*this, tape, arenas).add_output(hidden);
}

void Attention::back(Tape& tape, Arenas arenas, Index stage) const {
  constexpr std::array kStages{&Gradient::output_back, &Gradient::queries_back, &Gradient::keys_back,
                               &Gradient::input_back};
  Gradient gradient(*this, tape, arenas);
  (gradient.*kStages[stage])();
}

}  // namespace peerd
