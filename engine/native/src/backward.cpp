#include "backward.h"

#include "rope.h"

namespace peerd {
namespace {

Index scratch_floats(const Shape& shape) {
  return std::max(Attention::scratch_floats(shape.head_size), HeadAttention::scratch_floats(shape.head_size));
}

Index widest_input(const Shape& shape) {
  return std::max({shape.width, shape.inner, shape.heads * shape.head_size});
}

template <typename Place>
std::vector<Place> places_of(const std::vector<Index>& lengths) {
  std::vector<Place> places;
  for (const Index length : lengths) {
    const Index start = places.size();
    places.resize(require_size(start + require_size(length)), {start, length});
  }
  require(!places.empty(), "there are no sequences");
  return places;
}

}  // namespace

View Backward::Layout::take(Index columns) {
  const View view{memory ? memory + used * rows : nullptr, round_up(columns, kPanelRows) + kLanes};
  used += view.stride;
  return view;
}

Backward::Record Backward::Record::in(Layout& layout, const Shape& shape) {
  const Index queries = shape.heads * shape.head_size, keys = shape.cache_heads * shape.head_size;
  return {layout.take(shape.width), layout.take(queries),    layout.take(keys),
          layout.take(keys),        layout.take(queries),    layout.take(shape.width),
          layout.take(shape.inner), layout.take(shape.inner)};
}

Backward::Working Backward::Working::in(Layout& layout, const Shape& shape) {
  const Index queries = shape.heads * shape.head_size, keys = shape.cache_heads * shape.head_size;
  return {layout.take(shape.width), layout.take(shape.width),    layout.take(shape.inner),
          layout.take(queries),     layout.take(keys),           layout.take(shape.head_size),
          layout.take(queries),     layout.take(queries),        layout.take(keys),
          layout.take(keys),        layout.take(3 * shape.heads)};
}

Backward::Bytes Backward::bytes(const Model::Parts& model) {
  constexpr Index kFloat = sizeof(float);
  const Shape& shape = model.span.shape;
  Layout record{nullptr, 0}, working{nullptr, 0};
  Record::in(record, shape);
  Working::in(working, shape);
  const Index cached = shape.cache_heads * 2 * (round_up(shape.head_size, kLanes) + 1);
  // Counted for each token, since a short batch touches only its own rows.
  const Index gained = model.span.has_compact() ? EncodedInputs::gained_floats(widest_input(shape)) : 0;
  const Index groups = model.span.quantized() ? EncodedInputs::quantized_bytes(widest_input(shape)) : 0;
  return {record.used * kFloat, (working.used + cached + gained) * kFloat + Index{sizeof(Place)},
          model.pool.threads() * scratch_floats(shape) * kFloat + groups};
}

Backward::Backward(const Model::Parts& model, const std::vector<Index>& lengths)
    : span_(model.span),
      shape_(span_.shape),
      variant_(model.variant),
      pool_(model.pool),
      places_(places_of<Place>(lengths)),
      rows_(places_.size()),
      memory_(rows_ * bytes(model).token / sizeof(float)),
      scratch_(pool_.threads() * scratch_floats(shape_)),
      inputs_(span_, variant_, widest_input(shape_)),
      cache_(span_.cache_format, 0, 1, shape_.cache_heads, shape_.head_size) {
  Layout layout{memory_.data(), rows_};
  work_ = Working::in(layout, shape_);
  cache_.reserve(*std::max_element(lengths.begin(), lengths.end()));
  end_ = rows_;
  for_each_row([&](Index row, Index) {
    rotation_at(row - places_[row].start, shape_.frequencies, shape_.rotation_scale, work_.rotations[row]);
  });
}

void Backward::run(Stage stage, Index block, Array<float> record, Array<float> hidden, Index first,
                   Index end) {
  Layout measure{nullptr, 0}, layout{record.data, rows_};
  Record::in(measure, shape_);
  require(0 <= block && block < Index(span_.blocks.size()), "the block is not a part of the span");
  require(0 <= first && first < end && end <= rows_, "the rows lie outside the sequences");
  require(record.size == rows_ * measure.used, "the record does not match the sequences");
  require(hidden.size == rows_ * shape_.width, "the hidden states do not match the sequences");
  block_ = &span_.blocks[block];
  record_ = Record::in(layout, shape_);
  first_ = first;
  end_ = end;
  switch (stage) {
    case Stage::kAttend:
      return attend(hidden.data);
    case Stage::kExpand:
      return expand();
    case Stage::kOutput:
      return output(hidden.data);
    case Stage::kDownBack:
      return down_back(hidden.data);
    case Stage::kExpandBack:
      return expand_back();
    case Stage::kQueriesBack:
      return queries_back();
    case Stage::kKeysBack:
      return keys_back();
    case Stage::kInputBack:
      return input_back(hidden.data);
  }
  require(false, "unknown stage");
}

void Backward::attend(const float* hidden) {
  const Block& block = *block_;
  for_each_row([&](Index row, Index) {
    load(hidden, row, record_.input);
    variant_.normalize(record_.input[row], block.attention_norm.data(), shape_.width, shape_.epsilon,
                       work_.normed[row]);
  });
  multiply(work_.normed,
           {{block.query, record_.queries}, {block.key, record_.keys}, {block.value, record_.values}},
           Write::kReplace);
  for_each_row([&](Index row, Index thread) { prepare_heads(row, thread); });
  for (Index first = first_, end; first < end_; first = end) {
    end = std::min(end_, places_[first].start + places_[first].length);
    attend_within(first, end);
  }
}

// The rows are of one sequence, whose earlier rows are in the cache.
void Backward::attend_within(Index first, Index end) {
  const Index size = shape_.head_size, group = shape_.heads / shape_.cache_heads;
  const Index start = places_[first].start, ranges = divide_up((end - first) * group, kMostQueries);
  pool_.run(shape_.cache_heads, [&](Index head, Index) {
    for (Index row = first; row < end; ++row) {
      cache_.store(0, head, row - start, work_.keys[row] + head * size, record_.values[row] + head * size);
    }
  });
  pool_.run(shape_.cache_heads * ranges, [&](Index task, Index thread) {
    const Index head = task / ranges, from = first * group + task % ranges * kMostQueries;
    const Index count = std::min(kMostQueries, end * group - from);
    Query queries[kMostQueries];
    for (Index i = 0; i < count; ++i) {
      const Index row = (from + i) / group, column = (head * group + (from + i) % group) * size;
      const Index length = row - start + 1;
      queries[i] = {work_.queries[row] + column, record_.attended[row] + column,
                    std::max<Index>(0, length - block_->window), length};
    }
    variant_.attend({&cache_, 0, head, size, queries, count, scratch(thread)});
  });
}

void Backward::expand() {
  const Block& block = *block_;
  for_each_row(
      [&](Index row, Index) { std::copy_n(record_.input[row], record_.input.stride, record_.middle[row]); });
  multiply(record_.attended, {{block.output, record_.middle}}, Write::kAdd);
  for_each_row([&](Index row, Index) {
    variant_.normalize(record_.middle[row], block.mlp_norm.data(), shape_.width, shape_.epsilon,
                       work_.normed[row]);
  });
  multiply(work_.normed, {{block.gate, record_.gate}, {block.up, record_.up}}, Write::kReplace);
}

void Backward::output(float* hidden) {
  for_each_row([&](Index row, Index) {
    std::copy_n(record_.middle[row], record_.middle.stride, work_.residual[row]);
    std::copy_n(record_.gate[row], round_up(shape_.inner, kPanelRows), work_.expanded[row]);
    for (Index column = 0; column < shape_.inner; column += kPanelRows) {
      variant_.activate({work_.expanded[row] + column, 0}, {record_.up[row] + column, 0}, 1);
    }
  });
  multiply(work_.expanded, {{block_->down, work_.residual}}, Write::kAdd);
  for_each_row(
      [&](Index row, Index) { std::copy_n(work_.residual[row], shape_.width, hidden + row * shape_.width); });
}

// On the way back, `residual` and `normed` hold gradients, and so do the record's `gate` and `up`.
void Backward::down_back(const float* hidden) {
  for_each_row([&](Index row, Index) { load(hidden, row, work_.residual); });
  multiply_back({{block_->down, work_.residual}}, work_.expanded);
  for_each_row([&](Index row, Index) {
    variant_.activation_gradient(record_.gate[row], record_.up[row], work_.expanded[row], shape_.inner);
  });
}

void Backward::expand_back() {
  const Block& block = *block_;
  multiply_back({{block.gate, record_.gate}, {block.up, record_.up}}, work_.normed);
  for_each_row([&](Index row, Index thread) {
    norm_back(record_.middle, block.mlp_norm, row);
    prepare_heads(row, thread);
    std::fill_n(work_.key_gradient[row], work_.key_gradient.stride, 0.0f);
    std::fill_n(work_.value_gradient[row], work_.value_gradient.stride, 0.0f);
  });
  multiply_back({{block.output, work_.residual}}, work_.attended_gradient);
}

void Backward::queries_back() {
  for_each_page(shape_.heads, [&](Index head, Index row, Index thread) {
    variant_.query_gradients(head_attention(head, places_[row], thread), row - places_[row].start,
                             work_.query_gradient.from_row(row).from_column(head * shape_.head_size));
  });
}

void Backward::keys_back() {
  const Index group = shape_.heads / shape_.cache_heads;
  for_each_page(shape_.cache_heads, [&](Index head, Index row, Index thread) {
    const View keys = work_.key_gradient.from_row(row).from_column(head * shape_.head_size);
    const View values = work_.value_gradient.from_row(row).from_column(head * shape_.head_size);
    for (Index query = head * group; query < (head + 1) * group; ++query) {
      variant_.add_key_gradients(head_attention(query, places_[row], thread), row - places_[row].start, keys,
                                 values);
    }
  });
}

void Backward::input_back(float* hidden) {
  const Block& block = *block_;
  const Index size = shape_.head_size;
  for_each_row([&](Index row, Index thread) {
    for (Index at = 0; at < shape_.heads * size; at += size) {
      head_back(record_.queries[row] + at, block.query_norm, row, thread, work_.query_gradient[row] + at);
    }
    for (Index at = 0; at < shape_.cache_heads * size; at += size) {
      head_back(record_.keys[row] + at, block.key_norm, row, thread, work_.key_gradient[row] + at);
    }
  });
  multiply_back({{block.query, work_.query_gradient},
                 {block.key, work_.key_gradient},
                 {block.value, work_.value_gradient}},
                work_.normed);
  for_each_row([&](Index row, Index) {
    norm_back(record_.input, block.attention_norm, row);
    std::copy_n(work_.residual[row], shape_.width, hidden + row * shape_.width);
  });
}

template <typename Task>
void Backward::for_each_row(const Task& task) {
  constexpr Index kRowsPerTask = 8;
  pool_.run(divide_up(end_ - first_, kRowsPerTask), [&](Index index, Index thread) {
    const Index first = first_ + index * kRowsPerTask;
    for (Index row = first; row < std::min(end_, first + kRowsPerTask); ++row) task(row, thread);
  });
}

// Takes each head through the pages of positions that begin within the stage's rows.
template <typename Task>
void Backward::for_each_page(Index heads, const Task& task) {
  std::vector<Index> pages;
  for (Index row = first_; row < end_; ++row) {
    if ((row - places_[row].start) % kPagePositions == 0) pages.push_back(row);
  }
  if (pages.empty()) return;
  pool_.run(heads * pages.size(), [&](Index index, Index thread) {
    task(index / pages.size(), pages[index % pages.size()], thread);
  });
}

// A task takes a group of columns for all the rows, so that it unpacks its weights once. The groups that
// do not go round all threads are shared out by rows.
template <typename Task>
void Backward::for_each_group(Index columns, const Task& task) {
  const Index groups = divide_up(columns, kGroupColumns), count = end_ - first_;
  const Index spare = groups % pool_.threads(), whole = groups - spare;
  if (whole) pool_.run(whole, [&](Index group, Index) { task(group, first_, count); });
  if (!spare) return;
  const Index shares = std::min(pool_.threads() / spare, count);
  pool_.run(spare * shares, [&](Index index, Index) {
    const Index share = index % shares, first = count * share / shares;
    task(whole + index / shares, first_ + first, count * (share + 1) / shares - first);
  });
}

void Backward::load(const float* hidden, Index row, View rows) const {
  std::fill(std::copy_n(hidden + row * shape_.width, shape_.width, rows[row]), rows[row + 1], 0.0f);
}

void Backward::multiply(View in, std::initializer_list<Term> outputs, Write write) {
  const Index columns = outputs.begin()->linear.matrix->columns();
  Index panels = 0;
  for (const Term& term : outputs) panels += term.linear.matrix->panels();
  for (Index first = first_, count; first < end_; first += count) {
    count = divide_up(end_ - first, divide_up(end_ - first, kPassTokens));
    if (inputs_.needed()) {
      pool_.run(count, [&](Index token, Index) { inputs_.encode(token, in[first + token], 0, columns); });
    }
    pool_.run(panels, [&](Index panel, Index) {
      const Term* term = outputs.begin();
      for (; panel >= term->linear.matrix->panels(); ++term) panel -= term->linear.matrix->panels();
      const Matrix& matrix = *term->linear.matrix;
      const Index column = panel * kPanelRows;
      const View out = term->rows.from_row(first).from_column(column);
      inputs_.multiply(matrix, panel, in.from_row(first), count, out, write);
      const std::vector<float>& bias = term->linear.bias;
      for (Index token = 0; !bias.empty() && token < count; ++token) {
        for (Index i = 0; i < std::min(kPanelRows, matrix.rows() - column); ++i) {
          out[token][i] += bias[column + i];
        }
      }
    });
  }
}

// The gradient of the input that these matrices share.
void Backward::multiply_back(std::initializer_list<Term> gradients, View out) {
  for_each_group(gradients.begin()->linear.matrix->columns(), [&](Index group, Index first, Index count) {
    for (const Term& term : gradients) {
      variant_.multiply_transposed(*term.linear.matrix, group, term.rows.from_row(first), count,
                                   out.from_row(first).from_column(group * kGroupColumns),
                                   &term == gradients.begin() ? Write::kReplace : Write::kAdd);
    }
  });
}

void Backward::norm_back(View in, const std::vector<float>& norm, Index row) const {
  float *gradient = work_.normed[row], *residual = work_.residual[row];
  variant_.norm_gradient(in[row], norm.data(), shape_.width, shape_.epsilon, gradient);
  for (Index i = 0; i < shape_.width; ++i) residual[i] += gradient[i];
}

// Makes a row's queries and keys as attention takes them.
void Backward::prepare_heads(Index row, Index thread) const {
  const Block& block = *block_;
  const Index size = shape_.head_size;
  float *queries = work_.queries[row], *keys = work_.keys[row];
  std::copy_n(record_.queries[row], shape_.heads * size, queries);
  std::copy_n(record_.keys[row], shape_.cache_heads * size, keys);
  for (Index i = 0; i < shape_.heads; ++i) prepare_head(queries + i * size, block.query_norm, row, thread);
  for (Index i = 0; i < shape_.cache_heads; ++i) prepare_head(keys + i * size, block.key_norm, row, thread);
  for (std::size_t i = 0; i < block.key_offset.size(); ++i) keys[i] -= block.key_offset[i];
}

void Backward::prepare_head(float* head, const std::vector<float>& norm, Index row, Index thread) const {
  const Index size = shape_.head_size;
  if (!norm.empty()) {
    float* padded = scratch(thread);
    std::fill(std::copy_n(head, size, padded), padded + norm.size(), 0.0f);
    variant_.normalize(padded, norm.data(), size, shape_.epsilon, padded);
    std::copy_n(padded, size, head);
  }
  rotate(head, work_.rotations[row], size / 2);
}

void Backward::head_back(const float* head, const std::vector<float>& norm, Index row, Index thread,
                         float* gradient) const {
  const Index size = shape_.head_size, pairs = size / 2;
  const float* rotation = work_.rotations[row];
  for (Index i = 0; i < pairs; ++i) {
    const float first = gradient[i], second = gradient[pairs + i];
    gradient[i] = first * rotation[i] + second * rotation[pairs + i];
    gradient[pairs + i] = second * rotation[i] - first * rotation[pairs + i];
  }
  if (norm.empty()) return;
  float *padded = scratch(thread), *padded_gradient = padded + norm.size();
  std::fill(std::copy_n(head, size, padded), padded + norm.size(), 0.0f);
  std::fill(std::copy_n(gradient, size, padded_gradient), padded_gradient + norm.size(), 0.0f);
  variant_.norm_gradient(padded, norm.data(), size, shape_.epsilon, padded_gradient);
  std::copy_n(padded_gradient, size, gradient);
}

HeadAttention Backward::head_attention(Index head, Place place, Index thread) const {
  const Index size = shape_.head_size, shared = head / (shape_.heads / shape_.cache_heads);
  const auto of = [&](View rows, Index index) {
    return rows.from_row(place.start).from_column(index * size);
  };
  // These lie [head][term][row], so that a register holds those of several queries.
  float* terms = work_.softmaxes.data + 3 * head * rows_ + place.start;
  return {of(work_.queries, head),
          of(work_.keys, shared),
          of(record_.values, shared),
          of(record_.attended, head),
          of(work_.attended_gradient, head),
          terms,
          terms + rows_,
          terms + 2 * rows_,
          place.length,
          block_->window,
          size,
          scratch(thread)};
}

float* Backward::scratch(Index thread) const { return scratch_.data() + thread * scratch_floats(shape_); }

}  // namespace peerd
