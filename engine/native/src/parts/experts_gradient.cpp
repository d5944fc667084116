// A mixture of experts on the tape. Each expert in turn gathers its rows, multiplies them, and scatters them.
#include "parts/experts.h"

namespace peerd {
namespace {

float dot(const float* a, const float* b, Index size) { return std::inner_product(a, a + size, b, 0.0f); }

}  // namespace

struct Experts::Record {
  Record(const Experts& part, Arena& arena)
      : place_columns(round_up(part.inner_, kPanelRows)),
        scores(part.scores_in(arena)),
        gate(arena.grid(part.chooser_.chosen * place_columns + part.shared_inner_)),
        up(arena.grid(part.chooser_.chosen * place_columns + part.shared_inner_)) {}

  Index place_columns;  // `gate` and `up` hold a token's choices side by side
  Scores scores;        // softened
  Grid gate, up;
};

// The routing of a stage's rows, and room for one expert's share of them.
class Experts::Stage {
 public:
  struct Room {
    Room(const Experts& part, Arena& arena)
        : wide(arena.grid(part.width())),
          gate(arena.grid(std::max(part.inner_, part.shared_inner_))),
          up(arena.grid(std::max(part.inner_, part.shared_inner_))),
          inner(arena.grid(std::max(part.inner_, part.shared_inner_))),
          slopes(arena.grid(part.places())) {}

    Grid wide, gate, up, inner;
    Grid slopes;  // the gradient of each choice's weight
  };
  // One token's use of one expert.
  struct Use {
    Index gathered, row, place;
    float weight;
    float *gate, *up;  // in the record
  };

  // The record's scores must be there.
  Stage(const Experts& part, Tape& tape, Arenas arenas)
      : record(part, arenas.record),
        room(part, arenas.tape),
        part_(part),
        tape_(tape),
        rows_(tape.rows),
        memory_(Arena::floats_for(0, [&](Arena& arena) { part.routing_in(arena, count()); })),
        arena_(memory_.data(), 0),
        routing_(part.routing_in(arena_, count())) {
    tape.for_each_row([&](Index row, Index) { part.choose(record.scores, row, choices(row)); });
    routing_.group();
  }

  Choice* choices(Index row) const { return routing_.choices(row - rows_.first); }

  // Meanwhile the tape's rows are the gathered ones.
  template <typename Task>
  void for_each_expert(const Task& task) {
    for (const Routing::Group& group : routing_.groups()) {
      tape_.rows = {0, group.count};
      members_ = routing_.members(group);
      task(part_.mlps_[group.expert]);
    }
    tape_.rows = rows_;
  }

  // A phase, over the tokens of the expert whose turn it is.
  template <typename Task>
  void for_each_use(const Task& task) {
    tape_.for_each_row([&](Index gathered, Index) {
      const Routing::Member& member = members_[gathered];
      const Index row = rows_.first + member.token, column = member.place * record.place_columns;
      task(Use{gathered, row, member.place, member.weight, record.gate[row] + column,
               record.up[row] + column});
    });
  }

  void gather(Grid from, const Use& use) const {
    std::copy_n(from[use.row], round_up(part_.width(), kPanelRows), room.wide[use.gathered]);
  }
  void scatter(const Use& use, float weight, Grid to) const {
    tape_.variant.experts.add_weighted(room.wide[use.gathered], weight, part_.width(), to[use.row]);
  }
  // Into `room.gate`.
  void activate(const Mlp& mlp, const Use& use) const {
    float* out = room.gate[use.gathered];
    std::copy_n(use.gate, mlp.gate.panels() * kPanelRows, out);
    for (Index column = 0; column < mlp.gate.rows; column += kPanelRows) {
      part_.activate(tape_.variant, {out + column, 0}, {use.up + column, 0}, 1);
    }
  }

  const Record record;
  const Room room;

 private:
  Index count() const { return rows_.end - rows_.first; }

  const Experts& part_;
  Tape& tape_;
  const Range rows_;
  std::vector<float> memory_;
  Arena arena_;
  Routing routing_;
  const Routing::Member* members_ = nullptr;
};

void Experts::count_gradient_memory() {
  cost.record_floats = Arena::floats_for(1, [&](Arena& arena) { Record(*this, arena); });
  cost.tape_floats = Arena::floats_for(1, [&](Arena& arena) { Stage::Room(*this, arena); });
}

void Experts::record(Tape& tape, Arenas arenas) const {
  Arena arena = arenas.record;
  const Scores scores = Record(*this, arena).scores;
  tape.multiply(tape.normed, {{router_, scores.routed}}, Write::kReplace);
  if (shares()) tape.multiply(tape.normed, {{shared_router_, scores.shared}}, Write::kReplace);
  tape.for_each_row([&](Index row, Index) { soften(tape.variant, scores, row); });

  Stage stage(*this, tape, arenas);
  const Stage::Room& room = stage.room;
  stage.for_each_expert([&](const Mlp& mlp) {
    stage.for_each_use([&](const Stage::Use& use) { stage.gather(tape.normed, use); });
    tape.multiply(room.wide, {{mlp.gate, room.gate}, {mlp.up, room.up}}, Write::kReplace);
    stage.for_each_use([&](const Stage::Use& use) {
      std::copy_n(room.gate[use.gathered], mlp.gate.panels() * kPanelRows, use.gate);
      std::copy_n(room.up[use.gathered], mlp.up.panels() * kPanelRows, use.up);
    });
  });
}

void Experts::add_output(Tape& tape, Arenas arenas, Grid hidden) const {
  Stage stage(*this, tape, arenas);
  stage.for_each_expert([&](const Mlp& mlp) {
    stage.for_each_use([&](const Stage::Use& use) { stage.activate(mlp, use); });
    tape.multiply(stage.room.gate, {{mlp.down, stage.room.wide}}, Write::kReplace);
    stage.for_each_use([&](const Stage::Use& use) { stage.scatter(use, use.weight, hidden); });
  });
}

void Experts::back(Tape& tape, Arenas arenas, Index) const {
  Stage stage(*this, tape, arenas);
  const Stage::Room& room = stage.room;
  const Scores scores = stage.record.scores;
  tape.for_each_row([&](Index row, Index) { std::fill(tape.normed[row], tape.normed[row + 1], 0.0f); });
  stage.for_each_expert([&](const Mlp& mlp) {
    const Index inner = mlp.gate.rows;
    stage.for_each_use([&](const Stage::Use& use) { stage.gather(tape.residual, use); });
    tape.multiply_back({{mlp.down, room.wide}}, room.inner);
    stage.for_each_use([&](const Stage::Use& use) {
      float *gate = room.gate[use.gathered], *up = room.up[use.gathered],
            *gradient = room.inner[use.gathered];
      stage.activate(mlp, use);
      const float biased = dot(mlp.down.bias.data(), tape.residual[use.row], mlp.down.bias.size());
      room.slopes[use.row][use.place] = dot(gate, gradient, inner) + biased;
      std::copy_n(use.gate, inner, gate);
      std::copy_n(use.up, inner, up);
      if (clamping_.limit) return tape.variant.experts.clamped_gradient(gate, up, gradient, inner, clamping_);
      tape.variant.activation_gradient(gate, up, gradient, inner);
    });
    tape.multiply_back({{mlp.gate, room.gate}, {mlp.up, room.up}}, room.wide);
    stage.for_each_use([&](const Stage::Use& use) { stage.scatter(use, use.weight, tape.normed); });
  });

  tape.for_each_row([&](Index row, Index) {
    chooser_.back(scores.routed[row], stage.choices(row), room.slopes[row]);
    if (shares()) *scores.shared[row] *= (1.0f - *scores.shared[row]) * room.slopes[row][chooser_.chosen];
  });
  if (shares()) {
    tape.multiply_back({{router_, scores.routed}, {shared_router_, scores.shared}}, room.wide);
  } else {
    tape.multiply_back({{router_, scores.routed}}, room.wide);
  }
  tape.for_each_row([&](Index row, Index) {
    tape.variant.experts.add_weighted(room.wide[row], 1.0f, width(), tape.normed[row]);
  });
}

}  // namespace peerd
