// Which experts each token goes to and with what weight, and the tokens that each expert gets.
#pragma once

#include <numeric>

#include "simd/variant.h"

namespace peerd {

struct Choice {
  Index expert;
  float weight;
};

// A softmax over a token's scores, of which the largest are kept.
struct Chooser {
  Index experts, chosen;
  bool normalized;  // the softmax is over the chosen alone

  // Turns scores into odds: the terms of the softmax. It may overwrite the rest of the last lanes.
  void soften(const Variant& variant, float* scores) const {
    const float peak = *std::max_element(scores, scores + experts);
    for (Index i = 0; i < experts; ++i) scores[i] -= peak;
    variant.experts.exponentials(scores, experts);
  }

  // The likeliest comes first, and of equals the earlier. Bits are compared, so that NaN is chosen and shows.
  void choose(const float* odds, Choice* choices) const {
    const auto likelier = [&](Index expert, Index place) {
      return bits_of(odds[expert]) > bits_of(choices[place].weight);
    };
    for (Index expert = 0; expert < experts; ++expert) {
      if (expert >= chosen && !likelier(expert, chosen - 1)) continue;
      Index place = std::min(expert, chosen - 1);
      for (; place > 0 && likelier(expert, place - 1); --place) choices[place] = choices[place - 1];
      choices[place] = {expert, odds[expert]};
    }
    const float sum = total(odds, choices);
    for (Index place = 0; place < chosen; ++place) choices[place].weight /= sum;
  }

  // Turns the odds into the gradient of the scores. `slopes` is that of the choices' weights.
  void back(float* odds, const Choice* choices, const float* slopes) const {
    const float sum = total(odds, choices);
    float mean = 0;
    for (Index place = 0; place < chosen; ++place) mean += choices[place].weight * slopes[place];
    for (Index i = 0; i < experts; ++i) odds[i] = normalized ? 0.0f : odds[i] / sum * -mean;
    for (Index place = 0; place < chosen; ++place) {
      odds[choices[place].expert] = choices[place].weight * (slopes[place] - mean);
    }
  }

 private:
  float total(const float* odds, const Choice* choices) const {
    if (!normalized) return std::accumulate(odds, odds + experts, 0.0f);
    float sum = 0;
    for (Index place = 0; place < chosen; ++place) sum += odds[choices[place].expert];
    return sum;
  }
};

// The choices of some tokens, which have `places` each, and the same choices by expert.
class Routing {
 public:
  struct Member {
    Index token, place;
    float weight;
  };
  // An expert that has tokens. They ascend, and are those from `first` on among all groups' members.
  struct Group {
    Index expert, first, count;
  };

  Routing(Arena& arena, Index tokens, Index places, Index experts)
      : tokens_(tokens),
        places_(places),
        experts_(experts),
        choices_(arena.array<Choice>(tokens * places)),
        members_(arena.array<Member>(tokens * places)),
        cursors_(arena.array<Index>(experts)),
        groups_{arena.array<Group>(experts), 0} {}

  Choice* choices(Index token) const { return choices_ + token * places_; }

  // Once all the choices are there.
  void group() {
    std::fill_n(cursors_, experts_, 0);
    for (Index i = 0; i < tokens_ * places_; ++i) ++cursors_[choices_[i].expert];
    for (Index expert = 0, first = 0; expert < experts_; ++expert) {
      const Index count = std::exchange(cursors_[expert], first);
      if (count) groups_.data[groups_.size++] = {expert, first, count};
      first += count;
    }
    for (Index token = 0; token < tokens_; ++token) {
      for (Index place = 0; place < places_; ++place) {
        const Choice& choice = choices(token)[place];
        members_[cursors_[choice.expert]++] = {token, place, choice.weight};
      }
    }
  }

  // In the order of their experts, which is the order in which a token's results are added.
  Array<const Group> groups() const { return {groups_.data, groups_.size}; }
  const Member* members(const Group& group) const { return members_ + group.first; }

 private:
  Index tokens_, places_, experts_;
  Choice* choices_;
  Member* members_;
  Index* cursors_;
  Array<Group> groups_;
};

}  // namespace peerd
