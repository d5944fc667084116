#include "parts/recipe.h"

namespace peerd {
namespace {

template <typename Value>
const Value& entry(const std::map<std::string, Value>& entries, const std::string& name) {
  const auto found = entries.find(name);
  require(found != entries.end(), (name + " is missing").c_str());
  return found->second;
}

}  // namespace

const std::vector<float>& Recipe::numbers(const std::string& name) const { return entry(vectors, name); }

float Recipe::number(const std::string& name) const {
  require(numbers(name).size() == 1, (name + " is not one number").c_str());
  return numbers(name).front();
}

Index Recipe::size(const std::string& name) const {
  const float value = number(name);
  require(1 <= value && value <= kLargestSize, (name + " is out of range").c_str());
  return value;
}

Norm Recipe::norm(const std::string& role, Index size) {
  Norm norm{size, number("epsilon"), vector(role + ".weight", size)};
  if (const float offset = number("norm_offset")) {
    for (float& weight : norm.weights) weight += offset;
  }
  if (!hollow) norm.weights.resize(vector_floats(size));
  return norm;
}

Join Recipe::join() {
  Join join{{}, number("output_scale"), 1};
  if (flag("output_norm")) join.norm = norm("output_norm", size("width"));
  if (flag("scales_sum")) {
    for (const float scale : vector("sum_scale", 1)) join.sum_scale = scale;
  }
  return join;
}

Linear Recipe::linear(const std::string& role, Index rows, Index columns, bool biased,
                      Sensitivity sensitivity) {
  const std::string name = role + ".weight";
  slots.push_back(
      {name, require_size(rows), require_size(columns), sensitivity == kSensitive, sensitivity == kExact});
  const SharedMatrix matrix = hollow ? nullptr : entry(matrices, name);
  require(hollow || (matrix->rows() == rows && matrix->columns() == columns),
          (name + " has the wrong shape").c_str());
  return {role, rows, columns, matrix, biased ? vector(role + ".bias", rows) : std::vector<float>()};
}

std::vector<float> Recipe::vector(const std::string& role, Index size) {
  slots.push_back({role, size, 0, false});
  if (hollow) return {};
  require(Index(numbers(role).size()) == size, (role + " has the wrong size").c_str());
  return numbers(role);
}

}  // namespace peerd
