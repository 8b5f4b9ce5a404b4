// Sums up some modules as bytes, under which Python remembers how to run them.
// src/linstack/_accelerate/repeats.py documents it. Python would take longer to look at a small
// model than torch takes to run it.
#pragma once

#include <algorithm>
#include <vector>

#include "tensor.h"

namespace linstack {

class ModuleKey {
 public:
  // Thrown where a value may matter in a way that the bytes cannot hold.
  struct Unfit {};

  ModuleKey(PyObject* classes, PyObject* tensor_types)
      : classes_(classes), tensor_types_(tensor_types) {
    words_.reserve(256);
  }

  // Adds nothing and returns false if the module can be no part of a run.
  bool add_module(PyObject* module, int depth = 0) {
    const Owned address = owned(PyLong_FromVoidPtr(Py_TYPE(module)));
    PyObject* const entry = PyDict_GetItem(classes_, address.get());
    if (!entry || !are_in_place(item(entry, 0))) return false;
    const std::size_t words = words_.size(), tensors = tensors_.size();
    if (depth == 0) largest_ = 0;
    add(kModule, reinterpret_cast<std::intptr_t>(entry));
    add_dict(owned(PyObject_GenericGetDict(module, nullptr)).get(), depth, false);
    if (depth > 0 || largest_ <= to_index(item(entry, 1))) return true;
    words_.resize(words), tensors_.resize(tensors);
    return false;
  }

  // The key of the modules, that of x, a tuple with the modules' tensors and then None, and the
  // number of modules.
  PyObject* result(PyObject* x, Py_ssize_t modules) {
    const Owned key = take_bytes();
    const dlpack::Tensor view = add_shape(x);
    words_.insert(words_.end(), view.strides, view.strides + view.rank);
    const Owned input_key = take_bytes();
    tensors_.push_back(held(Py_None));
    const Owned tensors = owned(PyTuple_New(tensors_.size()));
    for (std::size_t at = 0; at < tensors_.size(); ++at)
      PyTuple_SetItem(tensors.get(), at, tensors_[at].release());
    return PyTuple_Pack(4, key.get(), input_key.get(), tensors.get(),
                        owned(PyLong_FromSsize_t(modules)).get());
  }

 private:
  enum Tag { kModule, kName, kEnd, kNone, kFlag, kInteger, kReal, kText, kItems, kTensor, kOther };
  static constexpr int kDeepest = 6, kMostItems = 64;

  static Owned held(PyObject* object) {
    Py_IncRef(object);
    return Owned(object);
  }

  Owned take_bytes() {
    Owned bytes = owned(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words_.data()),
                                                  words_.size() * sizeof(Index)));
    words_.clear();
    return bytes;
  }

  // Whether each (owner, name, object) still holds. An owner may be a dict of globals.
  static bool are_in_place(PyObject* places) {
    for (Py_ssize_t at = 0, end = PyTuple_Size(places); at < end; ++at) {
      PyObject *const place = item(places, at), *owner = item(place, 0), *name = item(place, 1);
      const Owned found(PyDict_Check(owner) ? PyObject_GetItem(owner, name)
                                            : PyObject_GetAttr(owner, name));
      if (!found) PyErr_Clear();
      if (found.get() != item(place, 2)) return false;
    }
    return true;
  }

  bool is_plain_tensor(PyObject* value) const {
    PyObject* const type = reinterpret_cast<PyObject*>(Py_TYPE(value));
    return type == item(tensor_types_, 0) || type == item(tensor_types_, 1);
  }

  void add(Tag tag, Index word = 0) { words_.push_back(tag), words_.push_back(word); }

  // An empty table counts as none. Most of a module's attributes are such.
  void add_dict(PyObject* dict, int depth, bool is_a_table) {
    if (depth > kDeepest || PyDict_Size(dict) > kMostItems) throw Unfit{};
    Py_ssize_t position = 0;
    for (PyObject *name, *value; PyDict_Next(dict, &position, &name, &value);) {
      if (PyDict_Check(value) && PyDict_Size(value) == 0) continue;
      if (!PyUnicode_CheckExact(name) && !PyLong_CheckExact(name)) throw Unfit{};
      add(kName, PyObject_Hash(name));
      add_value(held(value).get(), depth + 1, is_a_table);
    }
    add(kEnd);
  }

  void add_value(PyObject* value, int depth, bool is_in_a_table) {
    if (value == Py_None) return add(kNone);
    if (PyBool_Check(value)) return add(kFlag, value == Py_True);
    if (PyLong_CheckExact(value)) {
      int overflows;
      add(kInteger, PyLong_AsLongLongAndOverflow(value, &overflows));
      if (overflows) throw Unfit{};
    } else if (PyUnicode_CheckExact(value)) {
      add(kText, PyObject_Hash(value));
    } else if (PyDict_Check(value)) {
      add(kItems, -1);
      add_dict(value, depth, true);
    } else if (is_in_a_table && is_plain_tensor(value)) {
      add_tensor(value);
    } else if (PyFloat_Check(value)) {
      const double number = PyFloat_AsDouble(value);
      add(kReal);
      std::memcpy(&words_.back(), &number, sizeof number);
    } else if (PyTuple_Check(value)) {
      const Py_ssize_t size = PyTuple_Size(value);
      if (depth > kDeepest || size > kMostItems) throw Unfit{};
      add(kItems, size);
      for (Py_ssize_t at = 0; at < size; ++at) add_value(item(value, at), depth + 1, false);
    } else if (PyNumber_Check(value) || PyList_Check(value) || PyUnicode_Check(value)) {
      throw Unfit{};
    } else if (!(is_in_a_table && add_module(value, depth))) {
      add(kOther);
    }
  }

  void add_tensor(PyObject* tensor) {
    // Two places with one tensor differ from two with equal ones.
    const auto is_same = [&](const Owned& other) { return other.get() == tensor; };
    add(kTensor, std::find_if(tensors_.begin(), tensors_.end(), is_same) - tensors_.begin());
    tensors_.push_back(held(tensor));
    const dlpack::Tensor view = add_shape(tensor);
    double count = 1;
    for (int dim = 0; dim < view.rank; ++dim) count *= view.sizes[dim];
    largest_ = std::max(largest_, count);
  }

  dlpack::Tensor add_shape(PyObject* tensor) {
    static PyObject* const is_neg = owned(PyUnicode_InternFromString("is_neg")).release();
    if (owned(PyObject_CallMethodObjArgs(tensor, is_neg, nullptr)).get() != Py_False) throw Unfit{};
    dlpack::Tensor view;
    if (torch_tensors->view(tensor, &view) != 0) {
      PyErr_Clear();
      throw Unfit{};
    }
    if (view.device_type != dlpack::kCpu) throw Unfit{};
    words_.push_back(view.rank << 16 | view.type.code << 8 | view.type.bits);
    words_.insert(words_.end(), view.sizes, view.sizes + view.rank);
    return view;
  }

  PyObject *const classes_, *const tensor_types_;
  std::vector<Index> words_;
  std::vector<Owned> tensors_;
  double largest_ = 0;  // The size of the current module's largest tensor.
};

// Takes the table of classes, the two plain types of tensors, a list of modules, and the input.
inline PyObject* module_key(PyObject* const* args) {
  if (!PyDict_Check(args[0]) || !PyList_Check(args[2]))
    throw std::runtime_error("expected a dict of classes and a list of modules");
  constexpr Py_ssize_t kLongestRun = 48;
  try {
    ModuleKey key(args[0], args[1]);
    Py_ssize_t count = 0;
    while (count < std::min(PyList_Size(args[2]), kLongestRun) &&
           key.add_module(PyList_GetItem(args[2], count)))
      ++count;
    return key.result(args[3], count);
  } catch (const ModuleKey::Unfit&) {
    return none();
  }
}

}  // namespace linstack
