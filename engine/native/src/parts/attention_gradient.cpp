#include "parts/attention.h"

namespace peerd {

// The part's stages on a tape.
class Attention::Gradient {
 public:
  // What the way back needs. Queries and keys are as projected, before norms and RoPE.
  struct Record {
    Grid queries, keys, values, attended;
  };
  static Record record_in(Arena& arena, const Attention& part) {
    const Index queries = part.query_.rows, keys = part.key_.rows;
    return {arena.grid(queries), arena.grid(keys), arena.grid(keys), arena.grid(queries)};
  }

  // Here queries and keys are as attention takes them.
  struct Buffers {
    Grid queries, keys, attended_gradient, query_gradient, key_gradient, value_gradient, softmaxes;
  };
  static Buffers buffers_in(Arena& arena, const Attention& part) {
    const Index queries = part.query_.rows, keys = part.key_.rows;
    return {arena.grid(queries), arena.grid(keys), arena.grid(queries),        arena.grid(queries),
            arena.grid(keys),    arena.grid(keys), arena.grid(3 * part.heads_)};
  }

  Gradient(const Attention& part, Tape& tape, Arenas arenas)
      : part_(part),
        size_(part.head_size_),
        tape_(tape),
        rotations_(tape.rotations(part.rope_)),
        record_(record_in(arenas.record, part)),
        buffers_(buffers_in(arenas.tape, part)) {}

  void record() {
    tape_.multiply(
        tape_.normed,
        {{part_.query_, record_.queries}, {part_.key_, record_.keys}, {part_.value_, record_.values}},
        Write::kReplace);
    tape_.for_each_row([&](Index row, Index thread) { prepare_heads(row, thread); });
    for (Index first = tape_.rows.first, end; first < tape_.rows.end; first = end) {
      end = std::min(tape_.rows.end, tape_.sequence(first).end);
      attend(first, end);
    }
  }

  void output_back() {
    tape_.for_each_row([&](Index row, Index thread) {
      prepare_heads(row, thread);
      std::fill(buffers_.key_gradient[row], buffers_.key_gradient[row + 1], 0.0f);
      std::fill(buffers_.value_gradient[row], buffers_.value_gradient[row + 1], 0.0f);
    });
    tape_.multiply_back({{part_.output_, tape_.residual}}, buffers_.attended_gradient);
  }

  void queries_back() {
    for_each_page(part_.heads_, [&](Index head, Index row, Index thread) {
      tape_.variant.query_gradients(head_attention(head, row, thread), tape_.position(row),
                                    head_of(buffers_.query_gradient, row, head));
    });
  }

  void keys_back() {
    for_each_page(part_.cache_heads_, [&](Index head, Index row, Index thread) {
      for (Index query = head * part_.group_; query < (head + 1) * part_.group_; ++query) {
        tape_.variant.add_key_gradients(head_attention(query, row, thread), tape_.position(row),
                                        head_of(buffers_.key_gradient, row, head),
                                        head_of(buffers_.value_gradient, row, head));
      }
    });
  }

  void input_back() {
    tape_.for_each_row([&](Index row, Index thread) {
      heads_back(part_.heads_, part_.query_norm_, record_.queries, buffers_.query_gradient, row, thread);
      heads_back(part_.cache_heads_, part_.key_norm_, record_.keys, buffers_.key_gradient, row, thread);
    });
    tape_.multiply_back({{part_.query_, buffers_.query_gradient},
                         {part_.key_, buffers_.key_gradient},
                         {part_.value_, buffers_.value_gradient}},
                        tape_.normed);
  }

 private:
  Grid head_of(Grid grid, Index row, Index head) const {
    return grid.from_row(row).from_column(head * size_);
  }

  void prepare_heads(Index row, Index thread) const {
    const Heads heads{buffers_.queries[row], buffers_.keys[row], rotations_[row]};
    std::copy_n(record_.queries[row], part_.query_.rows, heads.queries);
    std::copy_n(record_.keys[row], part_.key_.rows, heads.keys);
    for (Index head = 0; head < part_.cache_heads_; ++head) {
      part_.prepare(tape_.variant, heads, head, tape_.scratch(thread));
    }
  }

  // The rows are of one sequence, whose earlier rows are in the state.
  void attend(Index first, Index end) {
    const Index group = part_.group_, ranges = divide_up((end - first) * group, kMostQueries);
    const KeyValues cached = part_.cached(tape_.state(first));
    tape_.pool.run(part_.cache_heads_, [&](Index head, Index) {
      for (Index row = first; row < end; ++row) {
        cached.store(head, tape_.position(row), buffers_.keys[row] + head * size_,
                     record_.values[row] + head * size_);
      }
    });
    tape_.pool.run(part_.cache_heads_ * ranges, [&](Index task, Index thread) {
      const Index head = task / ranges, from = first * group + task % ranges * kMostQueries;
      const Index count = std::min(kMostQueries, end * group - from);
      Query queries[kMostQueries];
      for (Index i = from; i < from + count; ++i) {
        queries[i - from] =
            part_.query(buffers_.queries, record_.attended, head, i, tape_.position(i / group));
      }
      tape_.variant.attend({cached, head, queries, count, tape_.scratch(thread)});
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
    return {head_of(buffers_.queries, first, head),
            head_of(buffers_.keys, first, shared),
            head_of(record_.values, first, shared),
            head_of(record_.attended, first, head),
            head_of(buffers_.attended_gradient, first, head),
            terms,
            terms + rows,
            terms + 2 * rows,
            end - first,
            part_.window_,
            size_,
            tape_.scratch(thread)};
  }

  // Takes the gradients of a row's queries or keys back through RoPE and their norm.
  void heads_back(Index heads, const std::optional<Norm>& norm, Grid projected, Grid gradients, Index row,
                  Index thread) const {
    for (Index column = 0; column < heads * size_; column += size_) {
      float* gradient = gradients[row] + column;
      rotate_gradient(gradient, rotations_[row], part_.rope_.pairs());
      if (!norm) continue;
      float* in = norm->padded(projected[row] + column, tape_.scratch(thread));
      float* padded = norm->padded(gradient, in + norm->weights.size());
      norm->back(tape_.variant, in, padded);
      std::copy_n(padded, size_, gradient);
    }
  }

  const Attention& part_;
  const Index size_;  // of a head
  Tape& tape_;
  const Grid rotations_;
  const Record record_;
  const Buffers buffers_;
};

void Attention::add_gradient_cost() {
  cost.scratch_floats = std::max(cost.scratch_floats, HeadAttention::scratch_floats(head_size_));
  cost.record_floats = Arena::floats_for(1, [&](Arena& arena) { Gradient::record_in(arena, *this); });
  cost.tape_floats = Arena::floats_for(1, [&](Arena& arena) { Gradient::buffers_in(arena, *this); });
}

void Attention::record(Tape& tape, Arenas arenas) const { Gradient(*this, tape, arenas).record(); }

void Attention::add_output(Tape& tape, Arenas arenas, Grid hidden) const {
  tape.multiply(Gradient::record_in(arenas.record, *this).attended, {{output_, hidden}}, Write::kAdd);
}

void Attention::back(Tape& tape, Arenas arenas, Index stage) const {
  constexpr std::array kStages{&Gradient::output_back, &Gradient::queries_back, &Gradient::keys_back,
                               &Gradient::input_back};
  Gradient gradient(*this, tape, arenas);
  (gradient.*kStages[stage])();
}

}  // namespace peerd
