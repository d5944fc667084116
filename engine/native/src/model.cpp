#include "model.h"

#include <set>

#include "arithmetic.h"

namespace peerd {
namespace {

// The size of the next pass, such that the last is not left with a few tokens.
Index next_pass(Index remaining) { return divide_up(remaining, divide_up(remaining, kPassTokens)); }

}  // namespace

Model::Model(Span span, const Variant& variant, Index threads)
    : span_(prepared(std::move(span))), variant_(variant), pool_(threads), pass_(span_, variant, pool_) {}

Index Model::add_adapter(const std::vector<Stack>& stacks) {
  adapters_.emplace_back(span_, stacks);
  return adapters_.size();
}

Cache Model::new_cache(Index first_block, Index end_block, Index adapter) const {
  require(0 <= first_block && first_block < end_block && end_block <= Index(span_.blocks.size()),
          "the blocks are not a part of the span");
  require(0 <= adapter && adapter <= Index(adapters_.size()), "the model has no such adapter");
  return Cache(span_.cache_format, first_block, end_block, span_.shape.cache_heads, span_.shape.head_size,
               adapter ? &adapters_[adapter - 1] : nullptr);
}

void Model::copy_prefix(const Cache& source, Cache& target, Index length) {
  const std::lock_guard turn(turn_);
  target.copy_prefix(source, length);
}

void Model::truncate(Cache& cache, Index length) {
  const std::lock_guard turn(turn_);
  require(length >= 0, "the length is negative");
  cache.resize(std::min(length, cache.length()));
}

void Model::embed(const std::vector<Index>& ids, Array<float> hidden) const {
  require(span_.embedding != nullptr, "the span does not start the model");
  require(hidden.size == Index(ids.size()) * span_.shape.width, "the hidden states do not match the ids");
  const DefaultArithmetic arithmetic;
  for (std::size_t row = 0; row < ids.size(); ++row) {
    require(0 <= ids[row] && ids[row] < span_.embedding->rows(), "a token id is outside the vocabulary");
    span_.embedding->read_row(ids[row], hidden.data + row * span_.shape.width, variant_);
  }
}

void Model::check(const std::vector<Sequence>& batch, Index floats) const {
  std::set<const Cache*> seen;
  Index rows = 0;
  for (const auto& [cache, position, count] : batch) {
    require(seen.insert(cache).second, "a cache appears twice in the batch");
    require(0 <= position && position <= cache->length(),
            "a position is negative or leaves a gap in the cache");
    require(0 <= count && count <= kLargestSize - position, "a sequence's length is out of range");
    rows += count;
  }
  require(floats % span_.shape.width == 0 && floats / span_.shape.width == rows,
          "the hidden states do not match the batch");
}

void Model::forward(const std::vector<Sequence>& batch, Array<float> hidden) {
  const std::lock_guard turn(turn_);
  check(batch, hidden.size);

  // All that can run out of memory comes before any cache changes.
  std::set<Index> boundaries;
  std::vector<Token> tokens, active;
  for (const auto& [cache, position, count] : batch) {
    cache->reserve(position + count);
    boundaries.insert({cache->first_block(), cache->end_block()});
    for (Index i = 0; i < count; ++i) {
      tokens.push_back({cache, position + i, hidden.data + tokens.size() * span_.shape.width});
    }
  }
  active.reserve(tokens.size());
  for (const auto& [cache, position, count] : batch) cache->resize(position + count);

  // Legs may differ in their blocks. Between two boundaries, the same legs share each read of the weights.
  const DefaultArithmetic arithmetic;
  const Pool::Busy busy(pool_);
  Index first = 0;
  for (const Index end : boundaries) {
    active.clear();
    for (const Token& token : tokens) {
      if (token.cache->first_block() < end && end <= token.cache->end_block()) active.push_back(token);
    }
    run_blocks(first, end, active);
    first = end;
  }
}

void Model::run_blocks(Index first_block, Index end_block, const std::vector<Token>& tokens) {
  for (Index done = 0, total = tokens.size(); done < total;) {
    const Index count = next_pass(total - done);
    pass_.run_blocks(first_block, end_block, &tokens[done], count);
    done += count;
  }
}

void Model::logits(Array<const float> hidden, Array<float> out) {
  const std::lock_guard turn(turn_);
  require(span_.head != nullptr, "the span does not end the model");
  const Index width = span_.shape.width, vocabulary = span_.head->rows(), total = hidden.size / width;
  require(hidden.size == total * width && out.size == total * vocabulary, "the logits do not match the rows");
  const DefaultArithmetic arithmetic;
  const Pool::Busy busy(pool_);
  for (Index done = 0; done < total;) {
    const Index count = next_pass(total - done);
    pass_.run_head(hidden.data + done * width, count, out.data + done * vocabulary);
    done += count;
  }
}

}  // namespace peerd
