// What a part is made from: settings and tensors, by name. It checks each, and notes the tensors asked for.
#pragma once

#include <map>
#include <string>

#include "ops/join.h"

namespace peerd {

// A tensor that a part takes.
struct TensorSlot {
  std::string role;     // such as "query.weight"
  Index rows, columns;  // a vector has no columns
  bool sensitive;       // its rounding errors cost the most for its size
  bool exact = false;   // it is never rounded
};

struct Recipe {
  enum Sensitivity { kRobust, kSensitive, kExact };

  // A vector's memory is whole lanes.
  static Index vector_floats(Index size) { return round_up(size, kLanes); }

  const std::vector<float>& numbers(const std::string& name) const;
  float number(const std::string& name) const;
  Index size(const std::string& name) const;
  bool flag(const std::string& name) const { return number(name) != 0; }

  std::vector<float> vector(const std::string& role, Index size);
  // Its weights are the tensor's plus the setting "norm_offset".
  Norm norm(const std::string& role, Index size);
  Join join();
  Linear linear(const std::string& role, Index rows, Index columns, bool biased, Sensitivity = kRobust);

  std::string kind;
  std::map<std::string, std::vector<float>> vectors;  // and settings: a float holds any size exactly
  std::map<std::string, SharedMatrix> matrices;
  // If so it has no tensors, and the part can only say what it needs.
  bool hollow = false;
  std::vector<TensorSlot> slots;
};

}  // namespace peerd
