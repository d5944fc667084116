// Safe access to Python's objects from C++.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <memory>
#include <string_view>
#include <typeinfo>
#include <vector>

#include "base/common.h"

namespace peerd::python {

// Thrown when Python's error is already set.
struct Raised {};

template <typename... Targets>
void parse(PyObject* tuple, const char* format, Targets*... targets) {
  require(PyTuple_Check(tuple), "expected a tuple");
  if (!PyArg_ParseTuple(tuple, format, targets...)) throw Raised();
}

// Borrowed from a tuple, which no other thread can change while the GIL is released.
inline std::vector<PyObject*> items(PyObject* tuple) {
  require(PyTuple_Check(tuple), "expected a tuple");
  std::vector<PyObject*> result(PyTuple_Size(tuple));
  for (std::size_t i = 0; i < result.size(); ++i) result[i] = PyTuple_GetItem(tuple, i);
  return result;
}

// A huge number is clipped, to be refused like any other that is out of range.
inline std::vector<Index> indices(PyObject* tuple) {
  std::vector<Index> result;
  for (PyObject* item : items(tuple)) {
    result.push_back(PyNumber_AsSsize_t(item, nullptr));
    if (PyErr_Occurred()) throw Raised();
  }
  return result;
}

// A new list of the new references that `convert` gives, or null with Python's error set.
template <typename Items, typename Convert>
PyObject* list_of(const Items& items, const Convert& convert) {
  PyObject* list = PyList_New(items.size());
  for (std::size_t i = 0; list && i < items.size(); ++i) {
    PyObject* item = convert(items[i]);
    if (!item || PyList_SetItem(list, i, item) < 0) Py_CLEAR(list);
  }
  return list;
}

// A C++ object travels in a capsule that is named after its type and shares its ownership.
template <typename T>
std::shared_ptr<T>& unwrap(PyObject* capsule) {
  void* pointer = PyCapsule_GetPointer(capsule, typeid(T).name());
  if (!pointer) throw Raised();
  return *static_cast<std::shared_ptr<T>*>(pointer);
}

template <typename T>
PyObject* wrap(std::shared_ptr<T> object) {
  auto owner = std::make_unique<std::shared_ptr<T>>(std::move(object));
  PyObject* capsule =
      PyCapsule_New(owner.get(), typeid(T).name(), [](PyObject* self) { delete &unwrap<T>(self); });
  if (capsule) owner.release();
  return capsule;
}

// Holds a contiguous array in place.
class Buffer {
 public:
  explicit Buffer(PyObject* object, int flags = 0) {
    if (PyObject_GetBuffer(object, &buffer_, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0) throw Raised();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&buffer_); }

  Array<std::byte> bytes() const { return {static_cast<std::byte*>(buffer_.buf), buffer_.len}; }

  Array<float> floats() const {
    require(buffer_.format && std::string_view(buffer_.format) == "f",
            "expected an aligned array of float32");
    return {static_cast<float*>(buffer_.buf), buffer_.len / Index{sizeof(float)}};
  }

 private:
  Py_buffer buffer_;
};

template <typename Task>
PyObject* without_gil(const Task& task) {
  {
    const std::unique_ptr<PyThreadState, decltype(&PyEval_RestoreThread)> released(PyEval_SaveThread(),
                                                                                   PyEval_RestoreThread);
    task();
  }
  return Py_BuildValue("");
}

// Turns C++ exceptions into Python's.
template <PyObject* (*kFunction)(PyObject*)>
PyObject* exported(PyObject*, PyObject* arguments) {
  try {
    return kFunction(arguments);
  } catch (const Raised&) {
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

}  // namespace peerd::python
