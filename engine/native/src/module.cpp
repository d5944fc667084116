// The functions of peerd.engine.native._kernel. Their signatures are in _kernel.pyi.
#include "backward_glue.h"
#include "glue.h"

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

std::vector<float> copy_floats(PyObject* array) {
  const Buffer buffer(array);
  const Array<float> floats = buffer.floats();
  return {floats.data, floats.data + floats.size};
}

std::vector<float> floats_or_none(PyObject* object) {
  return object == Py_None ? std::vector<float>() : copy_floats(object);
}

SharedMatrix matrix_or_none(PyObject* object) { return object == Py_None ? nullptr : unwrap<Matrix>(object); }

Shape parse_shape(PyObject* tuple) {
  Shape shape;
  PyObject* frequencies;
  parse(tuple, "nnnnnfOf", &shape.width, &shape.inner, &shape.heads, &shape.cache_heads, &shape.head_size,
        &shape.epsilon, &frequencies, &shape.rotation_scale);
  shape.frequencies = copy_floats(frequencies);
  return shape;
}

Linear parse_linear(PyObject* tuple) {
  PyObject *matrix, *bias;
  parse(tuple, "OO", &matrix, &bias);
  return {unwrap<Matrix>(matrix), floats_or_none(bias)};
}

Block parse_block(PyObject* tuple) {
  Index window;
  PyObject *attention_norm, *mlp_norm, *query_norm, *key_norm;
  PyObject *query, *key, *value, *output, *gate, *up, *down;
  parse(tuple, "nOOOOOOOOOOO", &window, &attention_norm, &mlp_norm, &query_norm, &key_norm, &query, &key,
        &value, &output, &gate, &up, &down);
  return {window,
          copy_floats(attention_norm),
          copy_floats(mlp_norm),
          floats_or_none(query_norm),
          floats_or_none(key_norm),
          parse_linear(query),
          parse_linear(key),
          parse_linear(value),
          parse_linear(output),
          parse_linear(gate),
          parse_linear(up),
          parse_linear(down)};
}

PyObject* variants(PyObject*) {
  const std::vector<const Variant*> runnable = runnable_variants();
  PyObject* names = PyList_New(runnable.size());
  for (std::size_t i = 0; names && i < runnable.size(); ++i) {
    PyObject* name = PyUnicode_FromString(runnable[i]->name);
    if (!name || PyList_SetItem(names, i, name) < 0) Py_CLEAR(names);
  }
  return names;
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
  const Format source = format_named(dtype);
  const Variant& variant = variant_named(name);
  Matrix& matrix = *unwrap<Matrix>(capsule);
  const Buffer values(rows);
  return without_gil([&] { matrix.pack(first, source, values.bytes().data, values.bytes().size, variant); });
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
  PyObject *shape, *blocks, *embedding, *head, *final_norm;
  const char *cache_dtype, *variant;
  Index threads;
  parse(arguments, "OOOOOssn", &shape, &blocks, &embedding, &head, &final_norm, &cache_dtype, &variant,
        &threads);
  Span span{parse_shape(shape),   {}, matrix_or_none(embedding),
            matrix_or_none(head), {}, format_named(cache_dtype)};
  for (PyObject* block : items(blocks)) span.blocks.push_back(parse_block(block));
  if (span.head) span.final_norm = copy_floats(final_norm);
  return wrap(std::make_shared<Model>(std::move(span), variant_named(variant), threads));
}

PyObject* add_adapter(PyObject* arguments) {
  PyObject *capsule, *tuple;
  parse(arguments, "OO", &capsule, &tuple);
  std::vector<Stack> stacks;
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
  parse(arguments, "Onn|n", &capsule, &first, &end, &adapter);
  const std::shared_ptr<Model>& model = unwrap<Model>(capsule);
  return wrap(std::make_shared<OwnedCache>(OwnedCache{model, model->new_cache(first, end, adapter)}));
}

PyObject* copy_prefix(PyObject* arguments) {
  PyObject *capsule, *from, *to;
  Index length;
  parse(arguments, "OOOn", &capsule, &from, &to, &length);
  Model& model = *unwrap<Model>(capsule);
  Cache &source = cache_of(capsule, from), &target = cache_of(capsule, to);
  return without_gil([&] { model.copy_prefix(source, target, length); });
}

PyObject* truncate(PyObject* arguments) {
  PyObject *capsule, *state;
  Index length;
  parse(arguments, "OOn", &capsule, &state, &length);
  Model& model = *unwrap<Model>(capsule);
  Cache& cache = cache_of(capsule, state);
  return without_gil([&] { model.truncate(cache, length); });
}

PyObject* embed(PyObject* arguments) {
  PyObject *capsule, *tuple, *array;
  parse(arguments, "OOO", &capsule, &tuple, &array);
  std::vector<Index> ids;
  for (PyObject* id : items(tuple)) {
    ids.push_back(PyNumber_AsSsize_t(id, nullptr));  // a huge id is clipped, then refused like any other
    if (PyErr_Occurred()) throw Raised();
  }
  const Buffer hidden(array, PyBUF_WRITABLE);
  unwrap<Model>(capsule)->embed(ids, hidden.floats());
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

PyMethodDef functions[] = {
    {"variants", exported<variants>, METH_NOARGS, nullptr},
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
    {"embed", exported<embed>, METH_VARARGS, nullptr},
    {"forward", exported<forward>, METH_VARARGS, nullptr},
    {"logits", exported<logits>, METH_VARARGS, nullptr},
    {"backward_bytes", exported<backward_bytes>, METH_VARARGS, nullptr},
    {"new_backward", exported<new_backward>, METH_VARARGS, nullptr},
    {"run_stage", exported<run_stage>, METH_VARARGS, nullptr},
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_kernel", nullptr, 0, functions, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace peerd::python

PyMODINIT_FUNC PyInit__kernel() { return PyModuleDef_Init(&peerd::python::definition); }
