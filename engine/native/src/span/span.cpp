#include "span/span.h"

#include "base/arithmetic.h"

namespace peerd {
namespace {

void raise_to(Index& most, Index value) { most = std::max(most, value); }

void provide_for(const Linear& linear, Needs& needs) {
  raise_to(needs.widest_input, linear.columns);
  needs.input_forms |= linear.matrix->format().input;
}

void provide_for(const Part& part, Needs& needs) {
  for (const Stack& stack : part.stacks) {
    for (const Linear* linear : stack) provide_for(*linear, needs);
  }
  for (const Linear* linear : part.unadapted) provide_for(*linear, needs);
  raise_to(needs.pass_scratch_floats, part.cost.pass_scratch_floats);
  raise_to(needs.state_bytes, part.cost.state_bytes);
  raise_to(needs.recurrent_bytes, part.cost.recurrent_bytes);
  raise_to(needs.pass_floats, part.cost.pass_floats);
  raise_to(needs.scratch_floats, part.cost.scratch_floats);
  raise_to(needs.rotation_floats, part.cost.rotation_floats);
}

}  // namespace

Span::Span(Recipe ends, std::vector<Recipe> recipes) : width(ends.size("width")) {
  const DefaultArithmetic arithmetic;
  require(!recipes.empty() && recipes.size() % kBlockParts == 0, "a span needs whole blocks");
  needs.width = width;
  for (Recipe& recipe : recipes) {
    const Part& part = *parts.emplace_back(make_part(recipe));
    require(part.norm.size == width, "a part has the wrong width");
    provide_for(part, needs);
  }
  scales = {ends.number("embedding_scale"), ends.number("logit_divisor"), ends.number("logit_cap")};
  const Index vocabulary = ends.size("vocabulary");
  if (ends.matrices.count("embedding.weight")) embedding = ends.linear("embedding", vocabulary, width, false);
  if (ends.matrices.count("head.weight")) {
    head = ends.linear("head", vocabulary, width, false);
    final_norm = ends.norm("final_norm", width);
    provide_for(*head, needs);
  }
}

std::vector<StateNeeds> Span::states(Range blocks) const {
  std::vector<StateNeeds> states;
  for (Index index = blocks.first * kBlockParts; index < blocks.end * kBlockParts; ++index) {
    const Cost& cost = parts[index]->cost;
    states.push_back({cost.state_bytes, cost.window, cost.recurrent_bytes});
  }
  return states;
}

}  // namespace peerd
