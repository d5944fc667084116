// The feed-forward down(activation(gate(x)) * up(x)), with SiLU or GELU.
#include "parts/part.h"

namespace peerd {
namespace {

class GatedMlp final : public Part {
 public:
  explicit GatedMlp(Recipe& recipe)
      : Part(recipe),
        inner_(recipe.size("inner")),
        fused_(recipe.flag("fused")),
        gelu_(recipe.flag("gelu")),
        gate_(recipe.linear("gate", fused_ ? 2 * inner_ : inner_, width(), recipe.flag("bias"))),
        up_(fused_ ? Linear{} : recipe.linear("up", inner_, width(), recipe.flag("bias"))),
        down_(recipe.linear("down", width(), inner_, recipe.flag("bias"))) {
    require(!fused_ || inner_ % kPanelRows == 0, "a fused layer's halves must be whole panels");
    stacks = {fused_ ? Stack{&gate_} : Stack{&gate_, &up_}, {&down_}};
    opening = {&gate_};
    cost.operations = 3 * width() * inner_;
    cost.record_floats = Arena::floats_for(1, [&](Arena& arena) { record_in(arena); });
    cost.tape_floats = Grid::stride_for(inner_);
  }

  void forward(Pass& pass) const override {
    pass.prepare(stacks[0], pass.normed, &stacks[1]);
    const Index panels = divide_up(inner_, kPanelRows);
    pass.pool.run(panels, [&](Index panel, Index thread) {
      const Range columns{panel * kPanelRows, std::min((panel + 1) * kPanelRows, inner_)};
      const Grid gate = pass.inner.from_column(columns.first), up{pass.scratch(thread), kPanelRows};
      pass.apply(gate_, panel, pass.normed, gate, Write::kReplace);
      pass.apply(fused_ ? gate_ : up_, fused_ ? panels + panel : panel, pass.normed, up, Write::kReplace);
      activate(pass.variant, gate, up, pass.count());
      static_assert(kPanelRows == kGroupColumns, "a panel of results is a group of the next inputs");
      for (Index token = 0; token < pass.count(); ++token) pass.inner.encode(token, columns);
    });
    pass.add_output(stacks[1]);
  }

  void record(Tape& tape, Arenas arenas) const override {
    const Record record = record_in(arenas.record);
    with_terms(record, [&](Terms terms) { tape.multiply(tape.normed, terms, Write::kReplace); });
  }

  void add_output(Tape& tape, Arenas arenas, Grid hidden) const override {
    const Record record = record_in(arenas.record);
    const Grid inner = arenas.tape.grid(inner_);
    tape.for_each_row([&](Index row, Index) {
      std::copy_n(record.gate[row], round_up(inner_, kPanelRows), inner[row]);
      for (Index column = 0; column < inner_; column += kPanelRows) {
        activate(tape.variant, {inner[row] + column, 0}, {up(record, row) + column, 0}, 1);
      }
    });
    tape.multiply(inner, {{down_, hidden}}, Write::kAdd);
  }

  // The first stage turns the record into its gradients.
  void back(Tape& tape, Arenas arenas, Index stage) const override {
    const Record record = record_in(arenas.record);
    if (stage == 1) return with_terms(record, [&](Terms terms) { tape.multiply_back(terms, tape.normed); });
    const Grid inner = arenas.tape.grid(inner_);
    tape.multiply_back({{down_, tape.residual}}, inner);
    const auto activation_back = gelu_ ? tape.variant.gelu_gradient : tape.variant.activation_gradient;
    tape.for_each_row(
        [&](Index row, Index) { activation_back(record.gate[row], up(record, row), inner[row], inner_); });
  }

  Index back_stages() const override { return 2; }

 private:
  struct Record {
    Grid gate, up;
  };
  Record record_in(Arena& arena) const { return {arena.grid(gate_.rows), arena.grid(up_.rows)}; }
  float* up(Record record, Index row) const { return fused_ ? record.gate[row] + inner_ : record.up[row]; }
  template <typename Use>
  void with_terms(Record record, const Use& use) const {
    fused_ ? use(Terms{{gate_, record.gate}}) : use(Terms{{gate_, record.gate}, {up_, record.up}});
  }
  void activate(const Variant& variant, Grid gate, Grid up, Index rows) const {
    (gelu_ ? variant.activate_gelu : variant.activate)(gate, up, rows);
  }

  const Index inner_;
  const bool fused_;  // if so `gate_` has the rows of `up_` too, after its own
  const bool gelu_;
  const Linear gate_, up_, down_;
};

}  // namespace

std::unique_ptr<const Part> make_gated_mlp(Recipe& recipe) { return std::make_unique<GatedMlp>(recipe); }

}  // namespace peerd
