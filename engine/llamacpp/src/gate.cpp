// Makes llama.cpp compute only a stretch of its graph. It is the scheduler's callback, which is asked about
// every node before that is computed. There are thousands for each token, too many for Python.
//
// Nodes that depend on the tokens are skipped up to the entry, which gets our rows in place of its own
// values, and again after the exit, whose values we take. Nodes that depend only on positions or caches are
// shared among blocks, so they always run.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

namespace {

// ggml_tensor, as the pinned version's ggml.h lays it out.
struct Tensor {
  int32_t type;
  void* buffer;
  int64_t lengths[4];
  size_t strides[4];
  int32_t op;
  int32_t op_params[16];
  int32_t flags;
  Tensor* sources[10];
  Tensor* view_source;
  size_t view_offset;
  void* data;
  char name[64];
};

constexpr int32_t kFloat32 = 0, kInt32 = 26;
constexpr int32_t kCompute = 16;  // GGML_TENSOR_FLAG_COMPUTE

// Our own flags stay on the nodes, since llama.cpp may reuse a graph or build another in the same memory.
constexpr int32_t kSkipped = 1 << 29;  // we took kCompute away
constexpr int32_t kStale = 1 << 30;    // what reads it is skipped

// The scheduler cuts long names short when it copies a node.
constexpr size_t kNamePrefix = 40;

using Write = void (*)(Tensor*, const void*, size_t offset, size_t size);
using Read = void (*)(const Tensor*, void*, size_t offset, size_t size);

}  // namespace

struct Gate {
  Write write;
  Read read;
  std::string entry = {};  // empty to begin with the tokens
  std::string exit = {};   // empty to take nothing
  bool stops = false;      // at the exit
  float* rows = nullptr;
  size_t bytes = 0;
  int entered = 0, left = 0;
  bool failed = false;
  std::unordered_set<std::string> stale_names = {};

  bool looks_up_tokens(const Tensor& node) const {
    return node.sources[1] && node.sources[1]->type == kInt32 &&
           !std::strcmp(node.sources[0]->name, "token_embd.weight");
  }

  // Across devices a node reads a copy, named DEVICE#SOURCE#NUMBER, with no pointer to its original.
  bool is_stale(const Tensor& source) const {
    if (source.flags & kStale) return true;
    if (source.sources[0] || stale_names.empty()) return false;
    std::string_view name = source.name;
    const size_t start = name.find('#');
    if (start == name.npos) return false;
    name.remove_prefix(start + 1);
    return stale_names.count(std::string(name.substr(0, name.find('#')).substr(0, kNamePrefix)));
  }

  bool is_skipped(const Tensor& node) const {
    if (!entry.empty() && looks_up_tokens(node)) return true;
    for (const Tensor* source : node.sources) {
      if (source && is_stale(*source)) return true;
    }
    return false;
  }

  void note(Tensor& node, bool stale) {
    if (stale) node.flags |= kStale;
    if (!stale && stale_names.empty()) return;
    std::string name(std::string_view(node.name).substr(0, kNamePrefix));
    if (stale) {
      stale_names.insert(std::move(name));
    } else {
      stale_names.erase(name);
    }
  }

  // The scheduler reads which experts were chosen, and aborts on rubbish.
  static bool holds_stale_indices(const Tensor& node) {
    return (node.flags & kSkipped) && node.type == kInt32 && !node.view_source;
  }

  // Returns whether we must see the node once its turn has passed.
  bool before(Tensor& node) {
    if (node.flags & kSkipped) node.flags |= kCompute;
    node.flags &= ~(kSkipped | kStale);
    if (!(node.flags & kCompute)) return false;

    const bool skipped = is_skipped(node), is_entry = entry == node.name, is_exit = exit == node.name;
    if (skipped) node.flags ^= kCompute | kSkipped;
    if (is_exit && skipped) failed = true;  // something passes between blocks besides the hidden state
    note(node, (skipped && !is_entry) || (is_exit && stops));
    return is_entry || is_exit || holds_stale_indices(node);
  }

  void after(Tensor& node) {
    const size_t size = node.strides[3] * node.lengths[3];
    if (holds_stale_indices(node)) {
      write(&node, std::vector<char>(size).data(), 0, size);
    } else if (node.type != kFloat32 || size != bytes) {
      failed = true;
    } else if (entry == node.name) {
      write(&node, rows, 0, size);
      ++entered;
    } else {
      read(&node, rows, 0, size);
      ++left;
    }
  }
};

extern "C" {

// Takes ggml_backend_tensor_set and ggml_backend_tensor_get.
Gate* gate_new(Write write, Read read) { return new Gate{write, read}; }

void gate_free(Gate* gate) { delete gate; }

// For the next batch. The exit's values replace the entry's in `rows`.
void gate_open(Gate* gate, const char* entry, const char* exit, bool stops, float* rows, size_t bytes) {
  *gate = Gate{gate->write, gate->read, entry, exit, stops, rows, bytes};
}

// Whether the batch went through each of the two exactly once, and whole.
bool gate_passed(const Gate* gate) {
  return !gate->failed && gate->entered == !gate->entry.empty() && gate->left == !gate->exit.empty();
}

// A ggml_backend_sched_eval_callback.
bool gate_callback(Tensor* node, bool asks, Gate* gate) {
  if (asks) return gate->before(*node);
  gate->after(*node);
  return true;
}
}
