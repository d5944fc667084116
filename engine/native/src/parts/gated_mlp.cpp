// The feed-forward down(silu(gate(x)) * up(x)).
#include "parts/part.h"

namespace peerd {
namespace {

class GatedMlp final : public Part {
 public:
  explicit GatedMlp(Recipe& recipe)
      : Part(recipe),
        inner_(recipe.size("inner")),
        gate_(recipe.linear("gate", inner_, width(), recipe.flag("bias"))),
        up_(recipe.linear("up", inner_, width(), recipe.flag("bias"))),
        down_(recipe.linear("down", width(), inner_, recipe.flag("bias"))) {
    stacks = {{&gate_, &up_}, {&down_}};
    opening = {&gate_};
    cost.operations = 3 * width() * inner_;
    cost.record_floats = Arena::floats_for(1, [&](Arena& arena) { record_in(arena); });
    cost.tape_floats = Grid::stride_for(inner_);
  }

  void forward(Pass& pass) const override {
    pass.prepare(stacks[0], pass.normed, &stacks[1]);
    pass.pool.run(gate_.panels(), [&](Index panel, Index thread) {
      const Range columns{panel * kPanelRows, std::min((panel + 1) * kPanelRows, inner_)};
      const Grid gate = pass.inner.from_column(columns.first), up{pass.scratch(thread), kPanelRows};
      pass.apply(gate_, panel, pass.normed, gate, Write::kReplace);
      pass.apply(up_, panel, pass.normed, up, Write::kReplace);
      pass.variant.activate(gate, up, pass.count());
      static_assert(kPanelRows == kGroupColumns, "a panel of results is a group of the next inputs");
      for (Index token = 0; token < pass.count(); ++token) pass.inner.encode(token, columns);
    });
    pass.add_output(stacks[1]);
  }

  void record(Tape& tape, Arenas arenas) const override {
    const Record record = record_in(arenas.record);
    tape.multiply(tape.normed, {{gate_, record.gate}, {up_, record.up}}, Write::kReplace);
  }

  void add_output(Tape& tape, Arenas arenas, Grid hidden) const override {
    const Record record = record_in(arenas.record);
    const Grid inner = arenas.tape.grid(inner_);
    tape.for_each_row([&](Index row, Index) {
      std::copy_n(record.gate[row], round_up(inner_, kPanelRows), inner[row]);
      for (Index column = 0; column < inner_; column += kPanelRows) {
        tape.variant.activate({inner[row] + column, 0}, {record.up[row] + column, 0}, 1);
      }
    });
    tape.multiply(inner, {{down_, hidden}}, Write::kAdd);
  }

  // The first stage turns the record into its gradients.
  void back(Tape& tape, Arenas arenas, Index stage) const override {
    const Record record = record_in(arenas.record);
    if (stage == 1) return tape.multiply_back({{gate_, record.gate}, {up_, record.up}}, tape.normed);
    const Grid inner = arenas.tape.grid(inner_);
    tape.multiply_back({{down_, tape.residual}}, inner);
    tape.for_each_row([&](Index row, Index) {
      tape.variant.activation_gradient(record.gate[row], record.up[row], inner[row], inner_);
    });
  }

  Index back_stages() const override { return 2; }

 private:
  struct Record {
    Grid gate, up;
  };
  Record record_in(Arena& arena) const { return {arena.grid(inner_), arena.grid(inner_)}; }

  const Index inner_;
  const Linear gate_, up_, down_;
};

}  // namespace

std::unique_ptr<const Part> make_gated_mlp(Recipe& recipe) { return std::make_unique<GatedMlp>(recipe); }

}  // namespace peerd
