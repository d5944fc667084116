#include "parts/attention.h"

namespace peerd {
namespace {

// With this many tasks for each thread, a phase ends evenly.
constexpr Index kEnoughTasks = 8;
// Room for partial results. Only the rows in use take memory.
constexpr Index kPartialRows = 8192;

// Qwen2's keys have biases in the hundreds, beside which float16 would round away what tells keys apart.
// Moving all keys alike changes no softmax, so the bias is taken out again where RoPE turns it slowly.
std::vector<float> slow_share(std::vector<float> bias, const Rope& rope, Index head_size) {
  constexpr float kSlowFrequency = 1.0f / 1024;
  for (std::size_t i = 0; i < bias.size(); ++i) {
    const Index dimension = i % head_size;
    if (dimension >= 2 * rope.pairs()) continue;
    bias[i] *= rope.frequencies[dimension % rope.pairs()] < kSlowFrequency ? rope.scale : 0;
  }
  return bias;
}

}  // namespace

// The part's phases in one pass.
class Attention::Forward {
 public:
  Forward(const Attention& part, Arena& arena)
      : part_(part),
        room_(part.room_in(arena)),
        ranges_(arena.array<Range>(kPassTokens * divide_up(part.group_, kMostQueries))),
        partials_(arena.grid(kPartialRows, AttentionTask::partial_floats(part.head_size_))) {}

  void run(Pass& pass) {
    const Grid rotations = pass.rotations(part_.rope_);
    pass.prepare(part_.stacks[0], pass.normed, &part_.stacks[1]);
    part_.with_terms(room_, [&](Terms terms) { pass.project(terms); });
    rotate_and_store(pass, rotations);
    plan(pass);
    attend(pass);
    pass.encode_inner(part_.output_.columns);
    pass.add_output(part_.stacks[1]);
  }

 private:
  // By head, because the keys of neighbouring tokens share cache lines.
  void rotate_and_store(Pass& pass, Grid rotations) const {
    const Vectors vectors = part_.vectors(room_);
    pass.pool.run(part_.cache_heads_, [&](Index head, Index thread) {
      const Index column = head * part_.head_size_;
      for (Index token = 0; token < pass.count(); ++token) {
        part_.prepare(pass.variant, vectors, token, pass.token(token).position, rotations[token], head,
                      pass.scratch(thread));
        part_.cached(pass.state(token))
            .store(head, pass.token(token).position, vectors.keys[token] + column,
                   vectors.values[token] + column);
      }
    });
  }

  // Cuts each sequence's queries into ranges, which are the same for every key-value head.
  void plan(const Pass& pass) {
    const Index group = part_.group_;
    for (Index first = 0, end = 0; first < pass.count(); first = end) {
      while (end < pass.count() && pass.token(end).cache == pass.token(first).cache) ++end;
      most_chunks_ = std::max(most_chunks_, pass.token(end - 1).position / kChunkPositions + 1);
      most_queries_ = std::max(most_queries_, std::min((end - first) * group, kMostQueries));
      for (Index query = first * group; query < end * group; query += kMostQueries) {
        ranges_[range_count_++] = {query, std::min(query + kMostQueries, end * group)};
      }
    }
  }

  void attend(Pass& pass) const {
    // The windows of a task's queries overlap, and the first may begin anywhere in a chunk.
    const Index chunks = std::min(most_chunks_, divide_up(part_.window_ + kMostQueries, kChunkPositions) + 1);
    const Index tasks = part_.cache_heads_ * range_count_, task_rows = chunks * most_queries_;
    // A few long tasks would leave threads idle, so they are shared out by chunks.
    const bool by_chunks =
        chunks > 1 && tasks < kEnoughTasks * (pass.pool.threads() - 1) && tasks * task_rows <= kPartialRows;
    if (by_chunks) {
      pass.pool.run(tasks * chunks, [&](Index index, Index thread) {
        Query queries[kMostQueries];
        pass.variant.attend_chunk(task(pass, index / chunks, thread, queries), index % chunks,
                                  partials_.from_row(index / chunks * task_rows));
      });
    }
    pass.pool.run(tasks, [&](Index index, Index thread) {
      Query queries[kMostQueries];
      const AttentionTask whole = task(pass, index, thread, queries);
      by_chunks ? pass.variant.merge_chunks(whole, partials_.from_row(index * task_rows))
                : pass.variant.attend(whole);
      if (part_.gated_) gate(whole);
    });
  }

  void gate(const AttentionTask& task) const {
    const Index size = part_.head_size_;
    for (const Query& query : Array<const Query>{task.queries, task.count}) {
      for (Index i = 0; i < size; ++i) query.out[i] *= query.vector[size + i];
    }
  }

  AttentionTask task(const Pass& pass, Index index, Index thread, Query* queries) const {
    const Index head = index / range_count_;
    const auto [first, end] = ranges_[index % range_count_];
    for (Index i = first; i < end; ++i) {
      queries[i - first] =
          part_.query(room_.queries, pass.inner, head, i, pass.token(i / part_.group_).position);
    }
    return {part_.cached(pass.state(first / part_.group_)),
            head,
            queries,
            end - first,
            part_.score_scale_,
            pass.scratch(thread)};
  }

  const Attention& part_;
  const Vectors room_;
  Range* const ranges_;
  const Grid partials_;
  Index range_count_ = 0;
  Index most_chunks_ = 0, most_queries_ = 0;  // of any one range
};

Attention::Attention(Recipe& recipe)
    : Part(recipe),
      heads_(recipe.size("heads")),
      cache_heads_(recipe.size("cache_heads")),
      head_size_(recipe.size("head_size")),
      group_(heads_ / cache_heads_),
      window_(recipe.size("window")),
      float16_cache_(recipe.flag("float16_cache")),
      gated_(recipe.flag("gated")),
      fused_(recipe.flag("fused")),
      keys_as_values_(recipe.flag("keys_as_values")),
      query_stride_(gated_ ? 2 * head_size_ : head_size_),
      query_columns_(heads_ * query_stride_),
      key_columns_(cache_heads_ * head_size_),
      score_scale_(recipe.number("score_scale")),
      query_scales_(recipe.numbers("query_scales")),
      scale_period_(recipe.size("scale_period")),
      rope_{recipe.numbers("frequencies"), recipe.number("rotation_scale")},
      query_(recipe.linear("query", query_columns_ + (fused_ ? 2 * key_columns_ : 0), width(),
                           recipe.flag("input_bias"))),
      key_(fused_ ? Linear{} : recipe.linear("key", key_columns_, width(), recipe.flag("input_bias"))),
      value_(fused_ || keys_as_values_ ? Linear{}
                                       : recipe.linear("value", key_columns_, width(),
                                                       recipe.flag("input_bias"), Recipe::kSensitive)),
      output_(recipe.linear("output", width(), heads_ * head_size_, recipe.flag("output_bias"))) {
  require(heads_ % cache_heads_ == 0, "query heads must divide evenly among key-value heads");
  require(rope_.pairs() * 2 <= head_size_, "a head has fewer pairs than there are frequencies");
  require(!query_scales_.empty(), "queries need a scale");
  require(!(fused_ && keys_as_values_), "a fused layer gives values of its own");
  if (recipe.flag("sinks")) sinks_ = recipe.vector("sink_scores", heads_);
  if (recipe.flag("value_norm")) {
    value_norm_ = {head_size_, norm.epsilon, std::vector<float>(head_size_, 1)};
    value_norm_->weights.resize(Recipe::vector_floats(head_size_));
  }
  if (recipe.flag("head_norms")) {
    query_norm_ = recipe.norm("query_norm", head_size_);
    key_norm_ = recipe.norm("key_norm", head_size_);
  } else if (sinks_.empty()) {  // a sink would not move with the keys
    key_offset_ = slow_share(key_.bias, rope_, head_size_);
  }
  with_terms({}, [&](Terms terms) {
    for (const Term& term : terms) opening.push_back(&term.linear);
  });
  stacks = {opening, {&output_}};
  cost.state_bytes = cache_heads_ * cached({}).head_bytes();
  cost.window = window_;
  cost.operations = width() * (query_.rows + key_.rows + value_.rows + output_.columns);
  cost.operations_per_position = 2 * output_.columns;
  cost.pass_floats = Arena::floats_for(kPassTokens, [&](Arena& arena) { Forward(*this, arena); });
  cost.scratch_floats = AttentionTask::scratch_floats(head_size_);
  cost.rotation_floats = 2 * rope_.pairs();
  add_gradient_cost();
}

void Attention::forward(Pass& pass) const {
  Arena arena = pass.arena();
  Forward(*this, arena).run(pass);
}

Attention::Vectors Attention::room_in(Arena& arena) const {
  return {arena.grid(query_.rows), arena.grid(key_.rows), arena.grid(key_.rows)};
}

Attention::Vectors Attention::vectors(Vectors room) const {
  if (!fused_) return room;
  const Grid keys = room.queries.from_column(query_columns_);
  return {room.queries, keys, keys.from_column(key_columns_)};
}

void Attention::prepare(const Variant& variant, Vectors vectors, Index token, Index position,
                        const float* rotation, Index head, float* scratch) const {
  const auto normalize = [&](float* vector, const std::optional<Norm>& head_norm) {
    if (!head_norm) return;
    head_norm->apply(variant, head_norm->padded(vector, scratch), scratch);
    std::copy_n(scratch, head_size_, vector);
  };
  for (Index index = head * group_; index < (head + 1) * group_; ++index) {
    float* query = vectors.queries[token] + index * query_stride_;
    normalize(query, query_norm_);
    rotate(query, rotation, rope_.pairs());
    scale_query(query, position);
    if (gated_) variant.sigmoid(query + head_size_, head_size_);
  }
  const Index first = head * head_size_;
  float *key = vectors.keys[token] + first, *value = vectors.values[token] + first;
  if (keys_as_values_) std::copy_n(key, head_size_, value);
  normalize(value, value_norm_);
  normalize(key, key_norm_);
  rotate(key, rotation, rope_.pairs());
  if (key_offset_.empty()) return;
  for (Index i = 0; i < head_size_; ++i) key[i] -= key_offset_[first + i];
}

void Attention::scale_query(float* query, Index position) const {
  const float scale = query_scales_[std::min<Index>(position / scale_period_, query_scales_.size() - 1)];
  for (Index i = 0; scale != 1 && i < head_size_; ++i) query[i] *= scale;
}

Query Attention::query(Grid queries, Grid out, Index head, Index index, Index position) const {
  const Index token = index / group_, own = head * group_ + index % group_;
  return {queries[token] + own * query_stride_, out[token] + own * head_size_,
          std::max<Index>(0, position + 1 - window_), position + 1, sink(own)};
}

std::unique_ptr<const Part> make_attention(Recipe& recipe) { return std::make_unique<Attention>(recipe); }

}  // namespace peerd
