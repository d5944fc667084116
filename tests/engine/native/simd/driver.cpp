// Runs the kernel without Python, for processors that are only emulated.
// Usage: driver VARIANT [back] < job > results. test_arm.py writes the job, in the order read here.
#include <iostream>
#include <string>

#include "span/backward.h"
#include "span/model.h"

using namespace peerd;

namespace {

// Each array is preceded by its length in bytes.
template <typename T>
std::vector<T> next_array() {
  std::int64_t bytes = 0;
  std::cin.read(reinterpret_cast<char*>(&bytes), sizeof bytes);
  std::vector<T> array(bytes / sizeof(T));
  std::cin.read(reinterpret_cast<char*>(array.data()), bytes);
  return array;
}

std::string next_name() {
  const std::vector<char> name = next_array<char>();
  return {name.begin(), name.end()};
}

SharedMatrix next_matrix(const Format& source, const Variant& variant) {
  const Format& format = format_named(next_name());
  const std::vector<Index> shape = next_array<Index>();
  const std::vector<std::byte> values = next_array<std::byte>();
  const auto matrix = std::make_shared<Matrix>(format, shape[0], shape[1]);
  matrix->pack(0, source, {values.data(), Index(values.size())}, variant.of(*matrix));
  return matrix;
}

// Only a matrix has a dtype.
Recipe next_recipe(const Variant& variant) {
  Recipe recipe;
  recipe.kind = next_name();
  for (std::string name; !(name = next_name()).empty();) {
    if (const std::string dtype = next_name(); dtype.empty()) {
      recipe.vectors[name] = next_array<float>();
    } else {
      recipe.matrices[name] = next_matrix(format_named(dtype), variant);
    }
  }
  return recipe;
}

Span next_span(const Variant& variant) {
  std::vector<Recipe> parts(next_array<Index>()[0]);
  const Recipe ends = next_recipe(variant);
  for (Recipe& part : parts) part = next_recipe(variant);
  return Span(ends, parts);
}

// Through the first block and back, with its output as the gradient.
void print_gradient(const Span& span, Processor processor, std::vector<float> hidden, Index count) {
  Backward backward(span, processor, {count});
  std::vector<float> record(count * Backward::bytes(span, 1).record / sizeof(float));
  for (Index stage = 0; stage < Backward::stages(span, 0); ++stage) {
    backward.run(stage, 0, {record.data(), Index(record.size())}, {hidden.data(), Index(hidden.size())},
                 {0, count});
  }
  std::cout.write(reinterpret_cast<const char*>(hidden.data()), hidden.size() * sizeof(float));
}

}  // namespace

int main(int, char** arguments) try {
  const Variant& variant = variant_named(arguments[1]);
  Model model(next_span(variant), variant, 2);
  const Span& span = model.span();
  Cache cache = model.new_cache({0, span.blocks()});
  for (std::vector<Index> ids; !(ids = next_array<Index>()).empty();) {
    const Index count = ids.size();
    std::vector<float> hidden(count * span.width), logits(count * span.head->rows);
    model.embed(ids, {hidden.data(), Index(hidden.size())});
    if (arguments[2])
      model.lend([&](Processor processor) { print_gradient(span, processor, hidden, count); });
    if (arguments[2]) continue;
    model.forward({{&cache, cache.length(), count}}, {hidden.data(), Index(hidden.size())});
    model.logits({hidden.data(), Index(hidden.size())}, {logits.data(), Index(logits.size())});
    std::cout.write(reinterpret_cast<const char*>(logits.data()), logits.size() * sizeof(float));
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
