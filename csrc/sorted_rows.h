// Sorts routed rows by their group, once for all the passes that share a Routing.
#pragma once

#include <vector>

#include "tensor.h"

namespace linstack {

// A stable counting sort of the entries of an index. Those that equal `groups` come last.
struct SortedRows {
  std::vector<Index> order, starts;
  Index groups, empty_groups = 0, most_entries = 0;

  SortedRows(const Tensor& index, Index group_count, bool ignores)
      : order(index.sizes[0]), starts(group_count + 3), groups(group_count) {
    const Index* values = index.data.as<Index>();
    const Index entries = index.sizes[0], stride = index.strides[0];
    for (Index at = 0; at < entries; ++at) {
      const Index group = values[at * stride];
      if (group < 0 || group >= groups + ignores)
        index.fail("lie below " + std::to_string(groups) + ", got " + std::to_string(group));
      ++starts[group + 2];
    }
    for (Index group = 0, total = 0; group < groups; ++group) {
      const Index count = starts[group + 2];
      empty_groups += count == 0;
      most_entries = std::max(most_entries, count);
      starts[group + 2] = total += count;
    }
    for (Index at = 0; at < entries; ++at) order[starts[values[at * stride] + 1]++] = at;
  }
};

// The sort that a Routing holds in a capsule. The first call makes it. It needs the GIL.
class SharedSort {
 public:
  const SortedRows& of(PyObject* routing, const Tensor& index, Index groups, bool ignores) {
    capsule_ = LINSTACK_ATTRIBUTE(routing, sorted_rows);
    if (!PyCapsule_IsValid(capsule_.get(), kName) || sorted()->groups != groups ||
        static_cast<Index>(sorted()->order.size()) != index.sizes[0]) {
      auto made = std::make_unique<SortedRows>(index, groups, ignores);
      capsule_ = owned(PyCapsule_New(made.get(), kName, [](PyObject* capsule) {
        delete static_cast<SortedRows*>(PyCapsule_GetPointer(capsule, kName));
      }));
      made.release();
      static PyObject* const name = owned(PyUnicode_InternFromString("sorted_rows")).release();
      if (PyObject_SetAttr(routing, name, capsule_.get())) throw PythonError{};
    }
    return *sorted();
  }

 private:
  static constexpr const char* kName = "linstack.sorted_rows";
  SortedRows* sorted() const {
    return static_cast<SortedRows*>(PyCapsule_GetPointer(capsule_.get(), kName));
  }

  Owned capsule_;
};

}  // namespace linstack
