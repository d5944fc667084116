// The module's functions for gradients.
#pragma once

// clang-format off
#include "glue.h"  // Python.h must come first
#include "backward.h"
// clang-format on

namespace peerd::python {

// Keeps alive the model whose weights and threads it borrows.
struct OwnedBackward {
  std::shared_ptr<Model> owner;
  std::unique_ptr<Backward> backward;
};

inline PyObject* backward_bytes(PyObject* arguments) {
  PyObject* capsule;
  parse(arguments, "O", &capsule);
  Backward::Bytes bytes;
  unwrap<Model>(capsule)->lend([&](const Model::Parts& parts) { bytes = Backward::bytes(parts); });
  return Py_BuildValue("nnn", bytes.record, bytes.token, bytes.fixed);
}

inline PyObject* new_backward(PyObject* arguments) {
  PyObject *capsule, *tuple;
  parse(arguments, "OO", &capsule, &tuple);
  std::vector<Index> lengths;
  for (PyObject* length : items(tuple)) {
    lengths.push_back(PyNumber_AsSsize_t(length, nullptr));
    if (PyErr_Occurred()) throw Raised();
  }
  const auto owned = std::make_shared<OwnedBackward>(OwnedBackward{unwrap<Model>(capsule), nullptr});
  Py_XDECREF(without_gil([&] {
    owned->owner->lend(
        [&](const Model::Parts& parts) { owned->backward = std::make_unique<Backward>(parts, lengths); });
  }));
  return wrap(owned);
}

inline PyObject* run_stage(PyObject* arguments) {
  PyObject *capsule, *record_array, *hidden_array;
  int stage;
  Index block, first, end;
  parse(arguments, "OinOOnn", &capsule, &stage, &block, &record_array, &hidden_array, &first, &end);
  const OwnedBackward& owned = *unwrap<OwnedBackward>(capsule);
  const Buffer record(record_array, PyBUF_WRITABLE), hidden(hidden_array, PyBUF_WRITABLE);
  return without_gil([&] {
    owned.owner->lend([&](const Model::Parts&) {
      owned.backward->run(Stage(stage), block, record.floats(), hidden.floats(), first, end);
    });
  });
}

}  // namespace peerd::python
