// Tells whether some of Python's containers still hold the objects that they held.
//
// An Ensemble asks this of every module of every member at each call. Python would touch each
// object to count a reference, which takes ten times as long when they are not in the cache.
#pragma once

#include <Python.h>

namespace linstack {

// The second tuple has each container, followed by its items or, for a dict, its values.
inline PyObject* still_holds(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 2 || !PyTuple_Check(arguments[0]) || !PyTuple_Check(arguments[1])) {
    PyErr_SetString(PyExc_TypeError, "expected a tuple of containers and a tuple of their items");
    return nullptr;
  }
  PyObject *containers = arguments[0], *expected = arguments[1];
  const Py_ssize_t length = PyTuple_Size(expected);
  constexpr Py_ssize_t kAhead = 24;
  Py_ssize_t next = 0;
  const auto is_next = [&](PyObject* item) {
    return next < length && PyTuple_GetItem(expected, next++) == item;
  };
  for (Py_ssize_t at = 0, end = PyTuple_Size(containers); at < end; ++at) {
    if (at + kAhead < end) __builtin_prefetch(PyTuple_GetItem(containers, at + kAhead));
    PyObject *container = PyTuple_GetItem(containers, at), *item = nullptr;
    bool is_same = is_next(container);
    if (PyDict_Check(container)) {
      Py_ssize_t position = 0;
      while (is_same && PyDict_Next(container, &position, nullptr, &item)) is_same = is_next(item);
    } else {
      PyObject* iterator = PyObject_GetIter(container);
      while (iterator && is_same && (item = PyIter_Next(iterator))) {
        is_same = is_next(item);
        Py_DecRef(item);
      }
      Py_DecRef(iterator);
      if (PyErr_Occurred()) return nullptr;
    }
    if (!is_same) return PyBool_FromLong(0);
  }
  return PyBool_FromLong(next == length);
}

}  // namespace linstack
