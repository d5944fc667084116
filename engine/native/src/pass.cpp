#include "pass.h"

#include "rope.h"

namespace peerd {
namespace {

// With this many tasks for each thread, a phase ends evenly.
constexpr Index kEnoughTasks = 8;
// Room for attention's partial results. Only the rows in use take memory.
constexpr Index kPartialRows = 8192;

}  // namespace

Pass::Buffer::Buffer(Index rows, Index columns)
    : View{nullptr, round_up(columns, kPanelRows) + kLanes}, memory(rows * stride) {
  data = memory.data();
}

Pass::Inputs::Inputs(const Span& span, const Variant& variant, Index columns)
    : Buffer(kPassTokens, columns), columns(columns), encoded(span, variant, columns) {}

Pass::Pass(const Span& span, const Variant& variant, Pool& pool)
    : span_(span),
      shape_(span.shape),
      variant_(variant),
      pool_(pool),
      residual_(kPassTokens, shape_.width),
      rotations_(kPassTokens, shape_.head_size),
      queries_(kPassTokens, shape_.heads * shape_.head_size),
      keys_(kPassTokens, shape_.cache_heads * shape_.head_size),
      values_(kPassTokens, shape_.cache_heads * shape_.head_size),
      partials_(kPartialRows, Attention::partial_floats(shape_.head_size)),
      normed_(span, variant, shape_.width),
      attended_(span, variant, shape_.heads * shape_.head_size),
      expanded_(span, variant, shape_.inner),
      scratch_(pool.threads(),
               std::max(kPassTokens * kPanelRows, Attention::scratch_floats(shape_.head_size))),
      adapters_(variant, pool) {
  ranges_.reserve(kPassTokens * shape_.heads / shape_.cache_heads);  // so that running cannot fail
}

void Pass::run_blocks(Index first_block, Index end_block, const Token* tokens, Index count) {
  tokens_ = tokens;
  count_ = count;
  plan_attention();
  adapters_.clear();
  for (Index token = 0; token < count; ++token) adapters_.assign(token, tokens[token].cache->adapter());
  for_each_token([&](Index token) {
    load_token(token, tokens[token].hidden);
    rotation_at(tokens[token].position, shape_.frequencies, shape_.rotation_scale, rotations_[token]);
  });
  for (Index index = first_block; index < end_block; ++index) {
    const Block& block = span_.blocks[index];
    normalize(block.attention_norm);
    adapters_.reduce(block.query, normed_);
    expect({block.output.matrix.get()});
    project_attention(block);
    rotate_and_store(index);
    attend(index);
    if (attended_.encoded.needed()) for_each_token([&](Index token) { attended_.encode(token); });
    adapters_.reduce(block.output, attended_);
    expect({block.gate.matrix.get()});
    add_to_residual(block.output, attended_);
    normalize(block.mlp_norm);
    adapters_.reduce(block.gate, normed_);
    expect({block.down.matrix.get()});
    expand(block);
    adapters_.reduce(block.down, expanded_);
    if (index + 1 < end_block) {
      const Block& next = span_.blocks[index + 1];
      expect({next.query.matrix.get(), next.key.matrix.get(), next.value.matrix.get()});
    }
    add_to_residual(block.down, expanded_);
  }
  for_each_token([&](Index token) { std::copy_n(residual_[token], shape_.width, tokens[token].hidden); });
}

void Pass::run_head(const float* hidden, Index count, float* logits) {
  count_ = count;
  for_each_token([&](Index token) { load_token(token, hidden + token * shape_.width); });
  normalize(span_.final_norm);
  const Matrix& head = *span_.head;
  pool_.run(head.panels(), [&](Index panel, Index thread) {
    // The caller's rows have no room for the last panel's padding.
    const View out = panel_scratch(thread);
    normed_.encoded.multiply(head, panel, normed_, count_, out, Write::kReplace);
    const Index first = panel * kPanelRows, columns = std::min(kPanelRows, head.rows() - first);
    for (Index token = 0; token < count_; ++token) {
      std::copy_n(out[token], columns, logits + token * head.rows() + first);
    }
  });
}

template <typename Task>
void Pass::for_each_token(const Task& task) {
  constexpr Index kTokensPerTask = 4;
  pool_.run(divide_up(count_, kTokensPerTask), [&](Index index, Index) {
    const Index end = std::min(count_, (index + 1) * kTokensPerTask);
    for (Index token = index * kTokensPerTask; token < end; ++token) task(token);
  });
}

void Pass::load_token(Index token, const float* hidden) {
  float* padding = std::copy_n(hidden, shape_.width, residual_[token]);
  // An earlier token that was not finite has left NaN there.
  std::fill(padding, residual_[token + 1], 0.0f);
}

void Pass::plan_attention() {
  const Index group = shape_.heads / shape_.cache_heads;
  ranges_.clear();
  most_chunks_ = most_queries_ = 0;
  for (Index first = 0, end = 0; first < count_; first = end) {
    while (end < count_ && tokens_[end].cache == tokens_[first].cache) ++end;
    most_chunks_ = std::max(most_chunks_, tokens_[end - 1].position / kChunkPositions + 1);
    most_queries_ = std::max(most_queries_, std::min((end - first) * group, kMostQueries));
    for (Index query = first * group; query < end * group; query += kMostQueries) {
      ranges_.push_back({query, std::min(query + kMostQueries, end * group)});
    }
  }
}

void Pass::apply(const Linear& linear, Index panel, const Inputs& in, View out, Write write) const {
  in.encoded.multiply(*linear.matrix, panel, in, count_, out, write);
  adapters_.add(linear, panel, out);
  if (linear.bias.empty()) return;
  const Index first = panel * kPanelRows, columns = std::min(kPanelRows, linear.matrix->rows() - first);
  for (Index token = 0; token < count_; ++token) {
    for (Index i = 0; i < columns; ++i) out[token][i] += linear.bias[first + i];
  }
}

// Tells each thread which panel it starts with in the product after the coming one.
void Pass::expect(std::initializer_list<const Matrix*> matrices) {
  Index total = 0, before = 0, thread = 0;
  for (const Matrix* matrix : matrices) total += matrix->panels();
  for (const Matrix* matrix : matrices) {
    for (; pool_.first_task(total, thread) < before + matrix->panels(); ++thread) {
      pool_.expect(thread, matrix->panel(pool_.first_task(total, thread) - before), matrix->stream_bytes());
    }
    before += matrix->panels();
  }
}

void Pass::normalize(const std::vector<float>& weight) {
  for_each_token([&](Index token) {
    variant_.normalize(residual_[token], weight.data(), shape_.width, shape_.epsilon, normed_[token]);
    normed_.encode(token);
  });
}

void Pass::project_attention(const Block& block) {
  const Index query_panels = block.query.matrix->panels(), key_panels = block.key.matrix->panels();
  const auto project = [&](const Linear& linear, Index panel, View out) {
    apply(linear, panel, normed_, out.from_column(panel * kPanelRows), Write::kReplace);
  };
  pool_.run(query_panels + 2 * key_panels, [&](Index panel, Index) {
    if (panel < query_panels) return project(block.query, panel, queries_);
    panel -= query_panels;
    if (panel < key_panels) return project(block.key, panel, keys_);
    project(block.value, panel - key_panels, values_);
  });
}

// Normalises a query or a key, if the block has a norm for it, and turns it to its token's position.
void Pass::prepare_head(float* head, const std::vector<float>& norm, Index token, Index thread) const {
  const Index size = shape_.head_size;
  if (!norm.empty()) {
    float* padded = scratch_[thread];
    std::fill(std::copy_n(head, size, padded), padded + norm.size(), 0.0f);
    variant_.normalize(padded, norm.data(), size, shape_.epsilon, padded);
    std::copy_n(padded, size, head);
  }
  rotate(head, rotations_[token], size / 2);
}

void Pass::rotate_and_store(Index index) {
  const Block& block = span_.blocks[index];
  const Index size = shape_.head_size, group = shape_.heads / shape_.cache_heads;
  // By head, because the keys of neighbouring tokens share cache lines.
  pool_.run(shape_.cache_heads, [&](Index head, Index thread) {
    for (Index token = 0; token < count_; ++token) {
      for (Index query = head * group; query < (head + 1) * group; ++query) {
        prepare_head(queries_[token] + query * size, block.query_norm, token, thread);
      }
      float* key = keys_[token] + head * size;
      prepare_head(key, block.key_norm, token, thread);
      if (!block.key_offset.empty()) {
        for (Index i = 0; i < size; ++i) key[i] -= block.key_offset[head * size + i];
      }
      tokens_[token].cache->store(index, head, tokens_[token].position, key, values_[token] + head * size);
    }
  });
}

Attention Pass::attention_task(Index block, Index index, Index thread, Query* queries) const {
  const Index size = shape_.head_size, group = shape_.heads / shape_.cache_heads;
  const Index head = index / ranges_.size();
  const auto [first, end] = ranges_[index % ranges_.size()];
  for (Index query = first; query < end; ++query) {
    const Index token = query / group, column = (head * group + query % group) * size;
    const Index length = tokens_[token].position + 1;
    queries[query - first] = {queries_[token] + column, attended_[token] + column,
                              std::max<Index>(0, length - span_.blocks[block].window), length};
  }
  return {tokens_[first / group].cache, block, head, size, queries, end - first, scratch_[thread]};
}

void Pass::attend(Index block) {
  // The windows of a task's queries overlap, and the first may begin anywhere in a chunk.
  const Index window_chunks = divide_up(span_.blocks[block].window + kMostQueries, kChunkPositions) + 1;
  const Index chunks = std::min(most_chunks_, window_chunks);
  const Index tasks = shape_.cache_heads * ranges_.size(), task_rows = chunks * most_queries_;
  // A few long tasks would leave threads idle, so they are shared out by chunks.
  const bool by_chunks =
      chunks > 1 && tasks < kEnoughTasks * (pool_.threads() - 1) && tasks * task_rows <= kPartialRows;
  if (by_chunks) {
    pool_.run(tasks * chunks, [&](Index index, Index thread) {
      Query queries[kMostQueries];
      const Index task = index / chunks;
      variant_.attend_chunk(attention_task(block, task, thread, queries), index % chunks,
                            partials_.from_row(task * task_rows));
    });
  }
  pool_.run(tasks, [&](Index task, Index thread) {
    Query queries[kMostQueries];
    const Attention attention = attention_task(block, task, thread, queries);
    by_chunks ? variant_.merge_chunks(attention, partials_.from_row(task * task_rows))
              : variant_.attend(attention);
  });
}

void Pass::expand(const Block& block) {
  pool_.run(block.gate.matrix->panels(), [&](Index panel, Index thread) {
    const Index first = panel * kPanelRows;
    const View gate = expanded_.from_column(first), up = panel_scratch(thread);
    apply(block.gate, panel, normed_, gate, Write::kReplace);
    apply(block.up, panel, normed_, up, Write::kReplace);
    variant_.activate(gate, up, count_);
    static_assert(kPanelRows == kGroupColumns, "a panel of results is a group of the next inputs");
    for (Index token = 0; token < count_; ++token) {
      expanded_.encoded.encode(token, expanded_[token], first, std::min(first + kPanelRows, shape_.inner));
    }
  });
}

void Pass::add_to_residual(const Linear& linear, const Inputs& in) {
  pool_.run(linear.matrix->panels(), [&](Index panel, Index) {
    apply(linear, panel, in, residual_.from_column(panel * kPanelRows), Write::kAdd);
  });
}

View Pass::panel_scratch(Index thread) const { return {scratch_[thread], kPanelRows}; }

}  // namespace peerd
