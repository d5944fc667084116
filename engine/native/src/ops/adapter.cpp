#include "ops/adapter.h"

namespace peerd {
namespace {

// A stack often has one panel, so threads share a prompt by runs of tokens.
constexpr Index kLongestRun = 24;
constexpr Index kReducedStride = kMostRanks + kLanes;

bool is_float32(const Matrix& matrix) { return matrix.format().name == "float32"; }

}  // namespace

void Adapter::add(const Stack& stack, const Factors& factors) {
  if (!factors.down) return;
  require(factors.ups.size() == stack.size(), "a stack has the wrong number of layers");
  require(is_float32(*factors.down), "an adapter must be float32");
  Index ranks = 0;
  for (std::size_t i = 0; i < stack.size(); ++i) {
    const SharedMatrix& up = factors.ups[i];
    if (!up) continue;
    require(is_float32(*up), "an adapter must be float32");
    require(up->rows() == stack[i]->rows && factors.down->columns() == stack[i]->columns,
            "an adapter's matrix has the wrong shape");
    ups[stack[i]] = {up, ranks};
    ranks += up->columns();
  }
  require(ranks == factors.down->rows() && ranks <= kMostRanks, "an adapter's ranks are out of range");
  downs[stack.front()] = factors.down;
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
  if (last && last->adapter == adapter && last->first + last->count == token && last->count < kLongestRun) {
    ++last->count;
  } else {
    runs_.push_back({adapter, token, 1});
  }
}

void AdapterPass::reduce(const Linear& first, Grid in) {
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
      multiply(*down, panel, in, run, reduced_.from_column(panel * kPanelRows), Write::kReplace);
    }
  });
}

void AdapterPass::add(const Linear& linear, Index panel, Grid out) const {
  for (const Run& run : runs_) {
    const auto found = run.adapter->ups.find(&linear);
    if (found == run.adapter->ups.end()) continue;
    multiply(*found->second.matrix, panel, reduced_.from_column(found->second.first_rank), run, out,
             Write::kAdd);
  }
}

void AdapterPass::multiply(const Matrix& matrix, Index panel, Grid in, const Run& run, Grid out,
                           Write write) const {
  variant_.of(matrix).multiply(matrix, panel, {in.from_row(run.first)}, run.count, out.from_row(run.first),
                               write);
}

}  // namespace peerd
