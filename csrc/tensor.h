// Reads torch tensors through DLPack's C interface, so that nothing links against libtorch.
// The Python side has already checked the user's call. The checks here are the last line of
// defence, for example against a parameter that was swapped between forward and backward.
#pragma once

#include <Python.h>

#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "dlpack.h"
#include "problem.h"

namespace linstack {

// Only an expanded tensor can have more. Below this, no index or estimate overflows.
constexpr double kMostElements = Index{1} << 48;

// Thrown when Python's own exception is already set.
struct PythonError {};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

inline Owned owned(PyObject* object) {
  if (!object) throw PythonError{};
  return Owned(object);
}

// The attribute of a name that is made once, at its first use.
#define LINSTACK_ATTRIBUTE(object, name)                                                  \
  owned(PyObject_GetAttr(object, [] {                                                     \
    static PyObject* const interned = owned(PyUnicode_InternFromString(#name)).release(); \
    return interned;                                                                      \
  }()))

// The headers of Python 3.12 define Py_RETURN_NONE without the reference that 3.11 needs.
inline PyObject* none() {
  Py_IncRef(Py_None);
  return Py_None;
}

inline PyObject* item(PyObject* tuple, std::size_t at) {
  PyObject* found = PyTuple_GetItem(tuple, static_cast<Py_ssize_t>(at));
  if (!found) throw PythonError{};
  return found;
}

inline Index to_index(PyObject* number) {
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

// Set when the module is attached to torch.
inline const dlpack::Exchange* torch_tensors = nullptr;

// A CPU tensor of rank 1 to 3, or None. Unless told its type, it is float32 or bfloat16.
// The caller keeps the Python object alive.
struct Tensor {
  const char* name;
  Address data = nullptr;
  int rank = 0;
  Index sizes[3] = {}, strides[3] = {};

  // A flat one is read as a vector. It may have any rank, and must be contiguous.
  enum Reading { kAsItIs, kFlat };

  Tensor(const char* tensor_name, PyObject* tensor, dlpack::Type type = dlpack::kFloat32,
         Reading reading = kAsItIs)
      : name(tensor_name) {
    if (tensor == Py_None) return;
    dlpack::Tensor view;
    if (torch_tensors->view(tensor, &view) != 0) throw PythonError{};
    const bool is_number = type.code == dlpack::kFloat32.code;
    if (is_number && view.type.code == dlpack::kBfloat16.code) type = dlpack::kBfloat16;
    if (view.type.code != type.code || view.type.bits != type.bits ||
        view.device_type != dlpack::kCpu) {
      PyErr_Format(PyExc_RuntimeError, "expected %s to be torch.%s on cpu, got %S on %S", name,
                   is_number                          ? "bfloat16 or torch.float32"
                   : type.code == dlpack::kUint8.code ? "uint8"
                                                      : "int64",
                   LINSTACK_ATTRIBUTE(tensor, dtype).get(),
                   LINSTACK_ATTRIBUTE(tensor, device).get());
      throw PythonError{};
    }
    reading == kFlat ? read_as_a_vector(view) : read_sizes(view);
    const auto address = reinterpret_cast<std::uintptr_t>(view.data) + view.byte_offset;
    data = {reinterpret_cast<void*>(address), type.bits / 8};
    // A tensor whose storage was freed reports its bare offset as its address.
    if (address < (std::uintptr_t{1} << 40) && count() > 0) {
      const Owned offset =
          owned(PyObject_CallNoArgs(LINSTACK_ATTRIBUTE(tensor, storage_offset).get()));
      if (address == 0 ||
          address == static_cast<std::uintptr_t>(to_index(offset.get())) * type.bits / 8)
        fail("hold data, but its storage is empty");
    }
  }

  explicit operator bool() const { return rank > 0; }

  Index count() const {
    Index product = rank > 0;
    for (int dim = 0; dim < rank; ++dim) product *= sizes[dim];
    return product;
  }

  Tensor transposed() const {
    Tensor swapped = *this;
    if (rank < 2) return swapped;
    std::swap(swapped.sizes[rank - 1], swapped.sizes[rank - 2]);
    std::swap(swapped.strides[rank - 1], swapped.strides[rank - 2]);
    return swapped;
  }

  // (rows, C) as (rows, 1, C). Any other tensor stays as it is.
  Tensor grouped() const {
    Tensor wider = *this;
    if (rank != 2) return wider;
    wider.rank = 3;
    wider.sizes[2] = sizes[1], wider.strides[2] = strides[1];
    wider.sizes[1] = 1, wider.strides[1] = 0;
    return wider;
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

  // The data of a tensor that must be contiguous and have this shape, or null for None.
  Address dense(std::initializer_list<Index> shape) const {
    if (!*this) return nullptr;
    expect_shape(shape);
    if (!is_dense()) fail("be contiguous, got strides " + describe(strides, rank));
    return data;
  }

  float* dense_floats(std::initializer_list<Index> shape) const {
    if (data.is_bfloat16()) fail("be torch.float32, got torch.bfloat16");
    return dense(shape).floats();
  }

  // The data of one or more vectors, as contiguous floats. They are small, so if they are strided
  // or bfloat16 we add a copy to `copies`.
  const float* dense_or_copied(std::vector<std::vector<float>>& copies) const {
    if (is_dense() && !data.is_bfloat16()) return data.floats();
    float* copy = copies.emplace_back(count()).data();
    const Index width = sizes[rank - 1], step = strides[rank - 1];
    for (Index row = 0; row * width < count(); ++row) {
      const Address source = data + row * strides[0];
      if (data.is_bfloat16() && step == 1) {  // A compiler can turn this loop into vectors.
        for (Index at = 0; at < width; ++at) *copy++ = widened(source.as<Bfloat>()[at]);
      } else {
        for (Index at = 0; at < width; ++at) *copy++ = (source + at * step).value();
      }
    }
    return copy - count();
  }

 private:
  void read_sizes(const dlpack::Tensor& view) {
    if (view.rank < 1 || view.rank > 3)
      fail("have 1 to 3 dimensions, got " + std::to_string(view.rank));
    rank = view.rank;
    double elements = 1;
    for (int dim = 0; dim < rank; ++dim) {
      sizes[dim] = view.sizes[dim];
      strides[dim] = view.strides[dim];
      elements *= std::max<Index>(sizes[dim], 1);
    }
    if (elements > kMostElements)
      fail("have at most 2^48 elements, got shape " + describe(sizes, rank));
  }

  void read_as_a_vector(const dlpack::Tensor& view) {
    rank = sizes[0] = strides[0] = 1;
    if (std::count(view.sizes, view.sizes + view.rank, 0)) sizes[0] = 0;
    for (int dim = view.rank - 1; dim >= 0 && sizes[0] > 0; sizes[0] *= view.sizes[dim--])
      if (view.sizes[dim] > 1 && view.strides[dim] != sizes[0])
        fail("be contiguous, got strides " + describe(view.strides, view.rank));
  }
};

}  // namespace linstack
