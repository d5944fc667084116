#include "adapter.h"

namespace peerd {
namespace {

constexpr Index kStacksPerBlock = 4;
// A stack often has one panel, so threads share a prompt by runs of tokens.
constexpr Index kRunTokens = 24;
constexpr Index kReducedStride = kMostRanks + kLanes;

void add_stack(Adapter& adapter, const Stack& stack, const std::vector<const Linear*>& linears) {
  if (!stack.down) return;
  require(stack.ups.size() == linears.size(), "a stack has the wrong number of layers");
  require(stack.down->format() == Format::kFloat32, "an adapter must be float32");
  Index ranks = 0;
  for (std::size_t i = 0; i < linears.size(); ++i) {
    const SharedMatrix &up = stack.ups[i], &base = linears[i]->matrix;
    if (!up) continue;
    require(up->format() == Format::kFloat32, "an adapter must be float32");
    require(up->rows() == base->rows() && stack.down->columns() == base->columns(),
            "an adapter's matrix has the wrong shape");
    adapter.ups[linears[i]] = {up, ranks};
    ranks += up->columns();
  }
  require(ranks == stack.down->rows() && ranks <= kMostRanks, "an adapter's ranks are out of range");
  adapter.downs[linears.front()] = stack.down;
}

}  // namespace

Adapter::Adapter(const Span& span, const std::vector<Stack>& stacks) {
  require(stacks.size() == kStacksPerBlock * span.blocks.size(), "each block needs four stacks");
  const Stack* stack = stacks.data();
  for (const Block& block : span.blocks) {
    add_stack(*this, *stack++, {&block.query, &block.key, &block.value});
    add_stack(*this, *stack++, {&block.output});
    add_stack(*this, *stack++, {&block.gate, &block.up});
    add_stack(*this, *stack++, {&block.down});
  }
}

AdapterPass::AdapterPass(const Variant& variant, Pool& pool)
    : variant_(variant),
      pool_(pool),
      memory_(kPassTokens * kReducedStride),
      reduced_{memory_.data(), kReducedStride} {
  runs_.reserve(kPassTokens);  // so that running cannot fail
}

void AdapterPass::assign(Index token, const Adapter* adapter) {
  if (!adapter) return;
  Run* last = runs_.empty() ? nullptr : &runs_.back();
  if (last && last->adapter == adapter && last->first + last->count == token && last->count < kRunTokens) {
    ++last->count;
  } else {
    runs_.push_back({adapter, token, 1});
  }
}

void AdapterPass::reduce(const Linear& first, View in) {
  const auto down_of = [&](const Run& run) {
    const auto found = run.adapter->downs.find(&first);
    return found == run.adapter->downs.end() ? nullptr : found->second.get();
  };
  Index panels = 0;
  for (const Run& run : runs_) {
    if (const Matrix* down = down_of(run)) panels = std::max(panels, down->panels());
  }
  if (!panels) return;
  pool_.run(runs_.size() * panels, [&](Index task, Index) {
    const Run& run = runs_[task / panels];
    const Index panel = task % panels;
    if (const Matrix* down = down_of(run); down && panel < down->panels()) {
      const View out = reduced_.from_row(run.first).from_column(panel * kPanelRows);
      variant_.multiply(*down, panel, in.from_row(run.first), run.count, out, Write::kReplace);
    }
  });
}

void AdapterPass::add(const Linear& linear, Index panel, View out) const {
  for (const Run& run : runs_) {
    const auto found = run.adapter->ups.find(&linear);
    if (found == run.adapter->ups.end()) continue;
    const View in = reduced_.from_row(run.first).from_column(found->second.first_rank);
    variant_.multiply(*found->second.matrix, panel, in, run.count, out.from_row(run.first), Write::kAdd);
  }
}

}  // namespace peerd
