#include "span/model.h"

#include <set>

namespace peerd {

Model::Model(Span span, const Variant& variant, Index threads)
    : span_(std::move(span)), variant_(variant), pool_(threads), pass_({variant, pool_}, span_.needs) {}

Index Model::add_adapter(const std::vector<Factors>& factors) {
  std::vector<Stack> stacks;
  for (const auto& part : span_.parts) stacks.insert(stacks.end(), part->stacks.begin(), part->stacks.end());
  require(factors.size() == stacks.size(), "each stack needs its factors");
  Adapter adapter;
  for (std::size_t i = 0; i < stacks.size(); ++i) adapter.add(stacks[i], factors[i]);
  adapters_.push_back(std::move(adapter));
  return adapters_.size();
}

Cache Model::new_cache(Range blocks, Index adapter, Forgetting forgetting) const {
  require(0 <= blocks.first && blocks.first < blocks.end && blocks.end <= span_.blocks(),
          "the blocks are not a part of the span");
  require(0 <= adapter && adapter <= Index(adapters_.size()), "the model has no such adapter");
  require(0 <= forgetting.window && forgetting.window < kLargestSize, "the window is out of range");
  return Cache(blocks, blocks.first * kBlockParts, span_.states(blocks), forgetting,
               adapter ? &adapters_[adapter - 1] : nullptr);
}

Index Model::copy_prefix(const Cache& source, Cache& target, Index length) {
  const std::lock_guard turn(turn_);
  target.copy_prefix(source, length);
  return target.length();
}

Index Model::truncate(Cache& cache, Index length) {
  const std::lock_guard turn(turn_);
  require(length >= 0, "the length is negative");
  cache.truncate(length);
  return cache.length();
}

void Model::keep_snapshots(Cache& cache, const std::vector<Index>& lengths) {
  const std::lock_guard turn(turn_);
  cache.keep_snapshots(lengths);
}

void Model::embed(const std::vector<Index>& ids, Array<float> hidden) const {
  require(span_.embedding.has_value(), "the span does not start the model");
  require(hidden.size == Index(ids.size()) * span_.width, "the hidden states do not match the ids");
  const DefaultArithmetic arithmetic;
  const Matrix& table = *span_.embedding->matrix;
  for (std::size_t row = 0; row < ids.size(); ++row) {
    require(0 <= ids[row] && ids[row] < span_.embedding->rows, "a token id is outside the vocabulary");
    table.read_row(ids[row], hidden.data + row * span_.width, variant_.of(table));
  }
  if (span_.scales.embedding == 1) return;  // even that product would change the bits of a NaN
  for (float& value : hidden) value *= span_.scales.embedding;
}

void Model::check(const std::vector<Sequence>& batch, Index floats) const {
  std::set<const Cache*> seen;
  Index rows = 0;
  for (const auto& [cache, position, count] : batch) {
    require(seen.insert(cache).second, "a cache appears twice in the batch");
    require(0 <= position && position <= cache->length(),
            "a position is negative or leaves a gap in the cache");
    require(cache->continues_at(position), "the cache must first be truncated, to go back that far");
    require(0 <= count && count <= kLargestSize - position, "a sequence's length is out of range");
    rows += count;
  }
  require(floats % span_.width == 0 && floats / span_.width == rows,
          "the hidden states do not match the batch");
}

void Model::forward(const std::vector<Sequence>& batch, Array<float> hidden) {
  const std::lock_guard turn(turn_);
  check(batch, hidden.size);

  // All that can run out of memory comes before any cache changes.
  std::set<Index> boundaries;
  std::vector<Token> tokens, active;
  for (const auto& [cache, position, count] : batch) {
    cache->reserve({position, position + count});
    boundaries.insert({cache->blocks().first, cache->blocks().end});
    for (Index i = 0; i < count; ++i) {
      tokens.push_back({cache, position + i, hidden.data + tokens.size() * span_.width});
    }
  }
  active.reserve(tokens.size());
  for (const auto& [cache, position, count] : batch) cache->begin({position, position + count});

  // Legs may differ in their blocks. Between two boundaries, the same legs share each read of the weights.
  const DefaultArithmetic arithmetic;
  const Pool::Busy busy(pool_);
  Index first = 0;
  for (const Index end : boundaries) {
    active.clear();
    for (const Token& token : tokens) {
      if (token.cache->blocks().first < end && end <= token.cache->blocks().end) active.push_back(token);
    }
    run_blocks({first, end}, active);
    first = end;
  }
}

void Model::run_blocks(Range blocks, const std::vector<Token>& tokens) {
  const Index end = blocks.end * kBlockParts;
  for (Index done = 0, total = tokens.size(), count; done < total; done += count) {
    count = next_pass(total - done);
    pass_.begin({&tokens[done], count});
    for (Index index = blocks.first * kBlockParts; index < end; ++index) {
      const Part& part = *span_.parts[index];
      const Stack* next = index + 1 < end ? &span_.parts[index + 1]->opening : nullptr;
      pass_.enter(part.norm, index, next);
      if (!part.join.plain()) pass_.set_aside();
      part.forward(pass_);
      if (!part.join.plain()) pass_.join(part.join);
    }
    pass_.end();
  }
}

void Model::logits(Array<const float> hidden, Array<float> out) {
  const std::lock_guard turn(turn_);
  require(span_.head.has_value(), "the span does not end the model");
  const Index width = span_.width, vocabulary = span_.head->rows, total = hidden.size / width;
  require(hidden.size == total * width && out.size == total * vocabulary, "the logits do not match the rows");
  const DefaultArithmetic arithmetic;
  const Pool::Busy busy(pool_);
  for (Index done = 0; done < total;) {
    const Index count = next_pass(total - done);
    pass_.run_head(*span_.final_norm, *span_.head, hidden.data + done * width, count,
                   out.data + done * vocabulary);
    done += count;
  }
  scale_logits(out);
}

void Model::scale_logits(Array<float> logits) {
  constexpr Index kTaskLogits = 4096;
  const float divisor = span_.scales.logit_divisor, cap = span_.scales.logit_cap;
  if ((divisor == 1 && !cap) || !logits.size) return;
  pool_.run(divide_up(logits.size, kTaskLogits), [&](Index task, Index) {
    const Array<float> some{logits.data + task * kTaskLogits,
                            std::min(kTaskLogits, logits.size - task * kTaskLogits)};
    for (float& logit : some) logit /= divisor;
    if (!cap) return;
    // tanh(x) = 2 * sigmoid(2 * x) - 1
    for (float& logit : some) logit *= 2 / cap;
    variant_.sigmoid(some.data, some.size);
    for (float& logit : some) logit = (2 * logit - 1) * cap;
  });
}

}  // namespace peerd
