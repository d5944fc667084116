// Runs the kernel without Python, for processors that are only emulated.
// Usage: driver VARIANT CACHE_DTYPE [back] < job > results. test_arm.py writes the job, in the order read
// here.
#include <iostream>
#include <string>

#include "backward.h"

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

Format next_format() {
  const std::vector<char> name = next_array<char>();
  return format_named({name.data(), name.size()});
}

SharedMatrix next_matrix(const Variant& variant) {
  const Format source = next_format(), format = next_format();
  const std::vector<Index> shape = next_array<Index>();
  const std::vector<std::byte> values = next_array<std::byte>();
  const auto matrix = std::make_shared<Matrix>(format, shape[0], shape[1]);
  matrix->pack(0, source, values.data(), values.size(), variant);
  return matrix;
}

Span next_span(const Variant& variant, Format cache_format) {
  const std::vector<Index> sizes = next_array<Index>();
  const auto matrix = [&] { return next_matrix(variant); };
  const auto floats = next_array<float>;
  const auto linear = [&] { return Linear{matrix(), floats()}; };
  Span span{{sizes[1], sizes[2], sizes[3], sizes[4], sizes[5], floats()[0], floats(), floats()[0]},
            {},
            matrix(),
            matrix(),
            floats(),
            cache_format};
  for (Index block = 0; block < sizes[0]; ++block) {
    span.blocks.push_back({next_array<Index>()[0], floats(), floats(), floats(), floats(), linear(), linear(),
                           linear(), linear(), linear(), linear(), linear()});
  }
  return span;
}

// Through the first block and back, with its output as the gradient.
void print_gradient(const Model::Parts& model, std::vector<float> hidden, Index count) {
  Backward backward(model, {count});
  std::vector<float> record(count * Backward::bytes(model).record / sizeof(float));
  for (int stage = 0; stage <= int(Stage::kInputBack); ++stage) {
    backward.run(Stage(stage), 0, {record.data(), Index(record.size())},
                 {hidden.data(), Index(hidden.size())}, 0, count);
  }
  std::cout.write(reinterpret_cast<const char*>(hidden.data()), hidden.size() * sizeof(float));
}

}  // namespace

int main(int, char** arguments) try {
  const Variant& variant = variant_named(arguments[1]);
  const Span span = next_span(variant, format_named(arguments[2]));
  Model model(span, variant, 2);
  Cache cache = model.new_cache(0, span.blocks.size());
  for (std::vector<Index> ids; !(ids = next_array<Index>()).empty();) {
    const Index count = ids.size();
    std::vector<float> hidden(count * span.shape.width), logits(count * span.head->rows());
    model.embed(ids, {hidden.data(), Index(hidden.size())});
    if (arguments[3]) model.lend([&](const Model::Parts& parts) { print_gradient(parts, hidden, count); });
    if (arguments[3]) continue;
    model.forward({{&cache, cache.length(), count}}, {hidden.data(), Index(hidden.size())});
    model.logits({hidden.data(), Index(hidden.size())}, {logits.data(), Index(logits.size())});
    std::cout.write(reinterpret_cast<const char*>(logits.data()), logits.size() * sizeof(float));
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
