// The functions of peerd.engine.native._kernel. Their signatures are in _kernel.pyi.
#include "python/glue.h"  // Python.h must come first
#include "span/backward.h"
#include "span/model.h"

namespace peerd::python {
namespace {

// A cache remembers its model, whose shape it has and whose turns guard it.
struct OwnedCache {
  std::weak_ptr<Model> owner;
  Cache cache;
};

Cache& cache_of(PyObject* model, PyObject* capsule) {
  OwnedCache& owned = *unwrap<OwnedCache>(capsule);
  require(owned.owner.lock() == unwrap<Model>(model), "the cache belongs to another model");
  return owned.cache;
}

// Keeps alive the model whose weights and threads it borrows.
struct OwnedBackward {
  std::shared_ptr<Model> owner;
  std::unique_ptr<Backward> backward;
};

SharedMatrix matrix_or_none(PyObject* object) { return object == Py_None ? nullptr : unwrap<Matrix>(object); }

Recipe parse_recipe(PyObject* tuple) {
  const char *kind, *name;
  PyObject *entries, *value;
  parse(tuple, "sO", &kind, &entries);
  Recipe recipe;
  recipe.kind = kind;
  for (PyObject* entry : items(entries)) {
    parse(entry, "sO", &name, &value);
    if (PyCapsule_CheckExact(value)) {
      recipe.matrices[name] = unwrap<Matrix>(value);
    } else {
      const Buffer buffer(value);
      recipe.vectors[name].assign(buffer.floats().begin(), buffer.floats().end());
    }
  }
  return recipe;
}

PyObject* variants(PyObject*) {
  return list_of(runnable_variants(),
                 [](const Variant* variant) { return PyUnicode_FromString(variant->name); });
}

PyObject* stored_formats(PyObject*) {
  std::vector<std::string_view> names;
  for (const Format& format : kFormats) {
    if (format.value_bytes) names.push_back(format.name);
  }
  return list_of(names,
                 [](std::string_view name) { return PyUnicode_FromStringAndSize(name.data(), name.size()); });
}

PyObject* page_positions(PyObject*) { return PyLong_FromSsize_t(kPagePositions); }

PyObject* vector_bytes(PyObject* arguments) {
  Index size;
  parse(arguments, "n", &size);
  return PyLong_FromSsize_t(Recipe::vector_floats(require_size(size)) * sizeof(float));
}

PyObject* matrix_bytes(PyObject* arguments) {
  Index rows, columns;
  const char* dtype;
  parse(arguments, "nns", &rows, &columns, &dtype);
  return PyLong_FromSsize_t(Tiling(format_named(dtype), rows, columns).packed_bytes());
}

PyObject* describe_part(PyObject* arguments) {
  PyObject* tuple;
  parse(arguments, "O", &tuple);
  Recipe recipe = parse_recipe(tuple);
  recipe.hollow = true;
  const std::unique_ptr<const Part> part = make_part(recipe);
  PyObject* slots = list_of(recipe.slots, [](const TensorSlot& slot) {
    return Py_BuildValue("snnNN", slot.role.c_str(), slot.rows, slot.columns, PyBool_FromLong(slot.sensitive),
                         PyBool_FromLong(slot.exact));
  });
  PyObject* stacks = list_of(part->stacks, [](const Stack& stack) {
    return list_of(stack, [](const Linear* linear) {
      return Py_BuildValue("snn", linear->role.c_str(), linear->rows, linear->columns);
    });
  });
  const Cost& cost = part->cost;
  return Py_BuildValue("NNnnnnn", slots, stacks, cost.state_bytes, cost.window, cost.recurrent_bytes,
                       cost.operations, cost.operations_per_position);
}

PyObject* new_matrix(PyObject* arguments) {
  const char* dtype;
  Index rows, columns;
  parse(arguments, "snn", &dtype, &rows, &columns);
  return wrap(std::make_shared<Matrix>(format_named(dtype), rows, columns));
}

PyObject* pack(PyObject* arguments) {
  PyObject *capsule, *rows;
  Index first;
  const char *dtype, *name;
  parse(arguments, "OnsOs", &capsule, &first, &dtype, &rows, &name);
  const Format& source = format_named(dtype);
  const Variant& variant = variant_named(name);
  Matrix& matrix = *unwrap<Matrix>(capsule);
  const Buffer values(rows);
  return without_gil([&] {
    matrix.pack(first, source, {values.bytes().data, values.bytes().size}, variant.of(matrix));
  });
}

PyObject* packed_bytes(PyObject* arguments) {
  PyObject* capsule;
  parse(arguments, "O", &capsule);
  return PyLong_FromSsize_t(unwrap<Matrix>(capsule)->packed_bytes());
}

PyObject* read_packed(PyObject* arguments) {
  PyObject *capsule, *array;
  Index offset;
  parse(arguments, "OnO", &capsule, &offset, &array);
  const Buffer out(array, PyBUF_WRITABLE);
  const std::byte* source = unwrap<Matrix>(capsule)->packed(offset, out.bytes().size);
  return without_gil([&] { std::copy_n(source, out.bytes().size, out.bytes().data); });
}

PyObject* write_packed(PyObject* arguments) {
  PyObject *capsule, *array;
  Index offset;
  parse(arguments, "OnO", &capsule, &offset, &array);
  const Buffer in(array);
  std::byte* target = unwrap<Matrix>(capsule)->packed(offset, in.bytes().size);
  return without_gil([&] { std::copy_n(in.bytes().data, in.bytes().size, target); });
}

PyObject* new_model(PyObject* arguments) {
  PyObject *ends, *parts;
  const char* variant;
  Index threads;
  parse(arguments, "OOsn", &ends, &parts, &variant, &threads);
  std::vector<Recipe> recipes;
  for (PyObject* part : items(parts)) recipes.push_back(parse_recipe(part));
  Span span(parse_recipe(ends), std::move(recipes));
  return wrap(std::make_shared<Model>(std::move(span), variant_named(variant), threads));
}

PyObject* add_adapter(PyObject* arguments) {
  PyObject *capsule, *tuple;
  parse(arguments, "OO", &capsule, &tuple);
  std::vector<Factors> stacks;
  for (PyObject* stack : items(tuple)) {
    PyObject *down, *ups;
    parse(stack, "OO", &down, &ups);
    stacks.push_back({matrix_or_none(down), {}});
    for (PyObject* up : items(ups)) stacks.back().ups.push_back(matrix_or_none(up));
  }
  return PyLong_FromSsize_t(unwrap<Model>(capsule)->add_adapter(stacks));
}

PyObject* new_cache(PyObject* arguments) {
  PyObject* capsule;
  Index first, end, adapter = 0;
  Forgetting forgetting;
  parse(arguments, "Onn|nnn", &capsule, &first, &end, &adapter, &forgetting.window, &forgetting.pages);
  const std::shared_ptr<Model>& model = unwrap<Model>(capsule);
  return wrap(
      std::make_shared<OwnedCache>(OwnedCache{model, model->new_cache({first, end}, adapter, forgetting)}));
}

PyObject* copy_prefix(PyObject* arguments) {
  PyObject *capsule, *from, *to;
  Index length;
  parse(arguments, "OOOn", &capsule, &from, &to, &length);
  Model& model = *unwrap<Model>(capsule);
  Cache &source = cache_of(capsule, from), &target = cache_of(capsule, to);
  Py_XDECREF(without_gil([&] { length = model.copy_prefix(source, target, length); }));
  return PyLong_FromSsize_t(length);
}

PyObject* truncate(PyObject* arguments) {
  PyObject *capsule, *state;
  Index length;
  parse(arguments, "OOn", &capsule, &state, &length);
  Model& model = *unwrap<Model>(capsule);
  Cache& cache = cache_of(capsule, state);
  Py_XDECREF(without_gil([&] { length = model.truncate(cache, length); }));
  return PyLong_FromSsize_t(length);
}

PyObject* keep_snapshots(PyObject* arguments) {
  PyObject *capsule, *state, *tuple;
  parse(arguments, "OOO", &capsule, &state, &tuple);
  Model& model = *unwrap<Model>(capsule);
  Cache& cache = cache_of(capsule, state);
  const std::vector<Index> lengths = indices(tuple);
  return without_gil([&] { model.keep_snapshots(cache, lengths); });
}

PyObject* embed(PyObject* arguments) {
  PyObject *capsule, *tuple, *array;
  parse(arguments, "OOO", &capsule, &tuple, &array);
  const Buffer hidden(array, PyBUF_WRITABLE);
  unwrap<Model>(capsule)->embed(indices(tuple), hidden.floats());
  return Py_BuildValue("");
}

PyObject* forward(PyObject* arguments) {
  PyObject *capsule, *tuple, *array;
  parse(arguments, "OOO", &capsule, &tuple, &array);
  Model& model = *unwrap<Model>(capsule);
  std::vector<Sequence> batch;
  for (PyObject* sequence : items(tuple)) {
    PyObject* state;
    Index position, count;
    parse(sequence, "Onn", &state, &position, &count);
    batch.push_back({&cache_of(capsule, state), position, count});
  }
  const Buffer hidden(array, PyBUF_WRITABLE);
  return without_gil([&] { model.forward(batch, hidden.floats()); });
}

PyObject* logits(PyObject* arguments) {
  PyObject *capsule, *from, *to;
  parse(arguments, "OOO", &capsule, &from, &to);
  Model& model = *unwrap<Model>(capsule);
  const Buffer hidden(from), out(to, PyBUF_WRITABLE);
  return without_gil([&] { model.logits({hidden.floats().data, hidden.floats().size}, out.floats()); });
}

PyObject* backward_bytes(PyObject* arguments) {
  PyObject* capsule;
  parse(arguments, "O", &capsule);
  const Model& model = *unwrap<Model>(capsule);
  const Backward::Bytes bytes = Backward::bytes(model.span(), model.threads());
  return Py_BuildValue("nnn", bytes.record, bytes.token, bytes.fixed);
}

PyObject* backward_stages(PyObject* arguments) {
  PyObject* capsule;
  Index block;
  parse(arguments, "On", &capsule, &block);
  const Index end = Backward::stages(unwrap<Model>(capsule)->span(), block);
  return Py_BuildValue("iin", Backward::kOutput, Backward::kBack, end);
}

PyObject* new_backward(PyObject* arguments) {
  PyObject *capsule, *tuple;
  parse(arguments, "OO", &capsule, &tuple);
  const std::vector<Index> lengths = indices(tuple);
  const auto owned = std::make_shared<OwnedBackward>(OwnedBackward{unwrap<Model>(capsule), nullptr});
  Py_XDECREF(without_gil([&] {
    owned->owner->lend([&](Processor processor) {
      owned->backward = std::make_unique<Backward>(owned->owner->span(), processor, lengths);
    });
  }));
  return wrap(owned);
}

PyObject* run_stage(PyObject* arguments) {
  PyObject *capsule, *record_array, *hidden_array;
  Index stage, block;
  Range rows;
  parse(arguments, "OnnOOnn", &capsule, &stage, &block, &record_array, &hidden_array, &rows.first, &rows.end);
  const OwnedBackward& owned = *unwrap<OwnedBackward>(capsule);
  const Buffer record(record_array, PyBUF_WRITABLE), hidden(hidden_array, PyBUF_WRITABLE);
  return without_gil([&] {
    owned.owner->lend(
        [&](Processor) { owned.backward->run(stage, block, record.floats(), hidden.floats(), rows); });
  });
}

PyMethodDef functions[] = {
    {"variants", exported<variants>, METH_NOARGS, nullptr},
    {"stored_formats", exported<stored_formats>, METH_NOARGS, nullptr},
    {"page_positions", exported<page_positions>, METH_NOARGS, nullptr},
    {"vector_bytes", exported<vector_bytes>, METH_VARARGS, nullptr},
    {"matrix_bytes", exported<matrix_bytes>, METH_VARARGS, nullptr},
    {"describe_part", exported<describe_part>, METH_VARARGS, nullptr},
    {"new_matrix", exported<new_matrix>, METH_VARARGS, nullptr},
    {"pack", exported<pack>, METH_VARARGS, nullptr},
    {"packed_bytes", exported<packed_bytes>, METH_VARARGS, nullptr},
    {"read_packed", exported<read_packed>, METH_VARARGS, nullptr},
    {"write_packed", exported<write_packed>, METH_VARARGS, nullptr},
    {"new_model", exported<new_model>, METH_VARARGS, nullptr},
    {"add_adapter", exported<add_adapter>, METH_VARARGS, nullptr},
    {"new_cache", exported<new_cache>, METH_VARARGS, nullptr},
    {"copy_prefix", exported<copy_prefix>, METH_VARARGS, nullptr},
    {"truncate", exported<truncate>, METH_VARARGS, nullptr},
    {"keep_snapshots", exported<keep_snapshots>, METH_VARARGS, nullptr},
    {"embed", exported<embed>, METH_VARARGS, nullptr},
    {"forward", exported<forward>, METH_VARARGS, nullptr},
    {"logits", exported<logits>, METH_VARARGS, nullptr},
    {"backward_bytes", exported<backward_bytes>, METH_VARARGS, nullptr},
    {"backward_stages", exported<backward_stages>, METH_VARARGS, nullptr},
    {"new_backward", exported<new_backward>, METH_VARARGS, nullptr},
    {"run_stage", exported<run_stage>, METH_VARARGS, nullptr},
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_kernel", nullptr, 0, functions, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace peerd::python

PyMODINIT_FUNC PyInit__kernel() { return PyModuleDef_Init(&peerd::python::definition); }
