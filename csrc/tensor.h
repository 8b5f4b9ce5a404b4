// Reads torch tensors through their Python attributes, so that nothing links against libtorch.
// The Python side has already checked the user's call. The checks here are the last line of
// defence, for example against a parameter that was swapped between forward and backward.
#pragma once

#include <Python.h>

#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <string>

#include "problem.h"

namespace linstack {

// Only an expanded tensor can have more. Below this, no index or estimate overflows.
constexpr double kMostElements = Index{1} << 48;

struct PythonError {};  // the exception is already set

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

inline Owned owned(PyObject* object) {
  if (!object) throw PythonError{};
  return Owned(object);
}

inline Owned call(PyObject* object, PyObject* method) {
  return owned(PyObject_CallMethodObjArgs(object, method, nullptr));
}

inline Index to_index(PyObject* number) {
  if (!number) throw PythonError{};
  const Index value = PyLong_AsLongLong(number);
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

inline std::string describe(const Index* sizes, std::size_t rank) {
  std::string text = "(";
  for (std::size_t dim = 0; dim < rank; ++dim)
    text += (dim ? ", " : "") + std::to_string(sizes[dim]);
  return text + ")";
}

// Interned once, when the module is attached to torch.
struct TorchNames {
  PyObject *dtype, *is_cpu, *shape, *stride, *data_ptr, *storage_offset;
  PyObject *float32, *int64;
};
inline TorchNames torch_names{};

// A CPU tensor of rank 1 to 3, or None.
struct Tensor {
  const char* name;
  void* data = nullptr;
  int rank = 0;
  Index sizes[3] = {}, strides[3] = {};

  Tensor(const char* tensor_name, PyObject* tensor, PyObject* dtype = torch_names.float32)
      : name(tensor_name) {
    if (tensor == Py_None) return;
    const TorchNames& names = torch_names;
    if (owned(PyObject_GetAttr(tensor, names.dtype)).get() != dtype ||
        owned(PyObject_GetAttr(tensor, names.is_cpu)).get() != Py_True) {
      PyErr_Format(PyExc_RuntimeError, "expected %s to be %S on cpu, got %S on %S", name, dtype,
                   owned(PyObject_GetAttr(tensor, names.dtype)).get(),
                   owned(PyObject_GetAttrString(tensor, "device")).get());
      throw PythonError{};
    }
    const Owned shape = owned(PyObject_GetAttr(tensor, names.shape));
    const Owned stride = call(tensor, names.stride);
    const Py_ssize_t dims = PyTuple_Size(shape.get());
    if (dims < 1 || dims > 3) fail("have 1 to 3 dimensions, got " + std::to_string(dims));
    rank = static_cast<int>(dims);
    double elements = 1;
    for (int dim = 0; dim < rank; ++dim) {
      sizes[dim] = to_index(PyTuple_GetItem(shape.get(), dim));
      strides[dim] = to_index(PyTuple_GetItem(stride.get(), dim));
      elements *= std::max<Index>(sizes[dim], 1);
    }
    if (elements > kMostElements)
      fail("have at most 2^48 elements, got shape " + describe(sizes, rank));
    data = PyLong_AsVoidPtr(call(tensor, names.data_ptr).get());
    if (PyErr_Occurred()) throw PythonError{};
    // A tensor whose storage was freed reports its bare offset as its address.
    const auto address = reinterpret_cast<std::uintptr_t>(data);
    if (address < (std::uintptr_t{1} << 40) && count() > 0) {
      const Index offset = to_index(call(tensor, names.storage_offset).get());
      const std::size_t bytes = dtype == names.int64 ? sizeof(Index) : sizeof(float);
      if (address == 0 || address == offset * bytes) fail("hold data, but its storage is empty");
    }
  }

  explicit operator bool() const { return rank > 0; }

  Index count() const {
    Index product = rank > 0;
    for (int dim = 0; dim < rank; ++dim) product *= sizes[dim];
    return product;
  }

  [[noreturn]] void fail(const std::string& wish) const {
    throw std::runtime_error(std::string("expected ") + name + " to " + wish);
  }

  void expect_shape(std::initializer_list<Index> shape) const {
    if (!std::equal(shape.begin(), shape.end(), sizes, sizes + rank))
      fail("have shape " + describe(shape.begin(), shape.size()) + ", got " +
           describe(sizes, rank));
  }

  bool is_dense() const {
    for (Index dim = rank - 1, stride = 1; dim >= 0 && count() > 0; stride *= sizes[dim--])
      if (sizes[dim] > 1 && strides[dim] != stride) return false;
    return true;
  }

  // The data of a contiguous tensor of this shape; null for None.
  float* dense(std::initializer_list<Index> shape) const {
    if (!*this) return nullptr;
    expect_shape(shape);
    if (!is_dense()) fail("be contiguous, got strides " + describe(strides, rank));
    return static_cast<float*>(data);
  }
};

}  // namespace linstack
