// Reads the operands of a primitive. Its first two arguments, the groups and x, fix their shapes.
#pragma once

#include <numeric>
#include <vector>

#include "problem.h"
#include "tensor.h"

namespace linstack {

class Call {
 public:
  Grouping grouping{};
  const Tensor x;

  explicit Call(PyObject* const* args) : x("x", args[1]) {
    const Index groups = to_index(PyTuple_GetItem(args[0], 0));
    const Index run = to_index(PyTuple_GetItem(args[0], 1));
    PyObject* index = PyTuple_GetItem(args[0], 2);
    if (!index) throw PythonError{};
    if (!x) x.fail("be a tensor, got None");
    if (groups < 1) throw std::runtime_error("expected groups, got " + std::to_string(groups));
    const Index rows = x.sizes[0];
    if (x.rank == 3 && static_cast<double>(rows) * groups > kMostElements)
      x.fail("make at most 2^48 rows, got " + std::to_string(rows) + " in each of " +
             std::to_string(groups) + " groups");
    grouping = x.rank == 3 ? Grouping{groups, rows, rows * groups, nullptr, nullptr}
                           : Grouping{groups, run, rows, nullptr, nullptr};
    if (index != Py_None) {
      sort_rows(Tensor("index", index, torch_names.int64));
    } else if (grouping.total > 2 * groups * grouping.run) {
      x.fail("have at most " + std::to_string(2 * groups * run) + " rows, got " +
             std::to_string(rows));
    }
  }

  // A tensor with the rows of x.
  Rows rows_of(const Tensor& tensor, Index columns) const {
    if (!tensor) return {};
    float* data = static_cast<float*>(tensor.data);
    const Index* strides = tensor.strides;
    if (x.rank != 3) {
      tensor.expect_shape({x.sizes[0], columns});
      return {data, grouping.run * strides[0], strides[0], columns > 1 ? strides[1] : 1};
    }
    const bool shared = tensor.sizes[1] == 1;
    tensor.expect_shape({x.sizes[0], shared ? 1 : grouping.groups, columns});
    return {data, shared ? 0 : strides[1], strides[0], columns > 1 ? strides[2] : 1};
  }

  // The weight's last two sizes are returned in `outputs` and `inputs`.
  Weights weights_of(const Tensor& weight, Index& outputs, Index& inputs) const {
    const int last = std::max(weight.rank, 2) - 1;
    outputs = weight.sizes[last - 1];
    inputs = weight.sizes[last];
    const bool shared = weight.rank != 3;
    shared ? weight.expect_shape({outputs, inputs})
           : weight.expect_shape({grouping.groups, outputs, inputs});
    return {static_cast<float*>(weight.data), shared ? 0 : weight.strides[0],
            weight.strides[last - 1], weight.strides[last], shared};
  }

  // A row for each group, contiguous. It is small enough to copy in the rare case that it is not.
  const float* vectors_of(const Tensor& tensor, Index width) {
    if (!tensor || tensor.is_dense()) return tensor.dense({grouping.groups, width});
    tensor.expect_shape({grouping.groups, width});
    const float* source = static_cast<const float*>(tensor.data);
    float* copy = copies_.emplace_back(tensor.count()).data();
    for (Index at = 0; at < tensor.count(); ++at)
      copy[at] = source[at / width * tensor.strides[0] + at % width * tensor.strides[1]];
    return copy;
  }

  float* weight_grad_of(const Tensor& grad, const Weights& weights, Index outputs,
                        Index inputs) const {
    return weights.shared ? grad.dense({outputs, inputs})
                          : grad.dense({grouping.groups, outputs, inputs});
  }

 private:
  // A stable counting sort of the rows by their group.
  void sort_rows(const Tensor& index) {
    const Index rows = x.sizes[0], groups = grouping.groups;
    x.expect_shape({rows, x.sizes[1]});
    index.expect_shape({rows});
    const auto* values = static_cast<const Index*>(index.data);
    starts_.assign(groups + 2, 0);
    for (Index row = 0; row < rows; ++row) {
      const Index group = values[row * index.strides[0]];
      if (group < 0 || group >= groups)
        index.fail("lie below " + std::to_string(groups) + ", got " + std::to_string(group));
      ++starts_[group + 2];
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    order_.resize(rows);
    for (Index row = 0; row < rows; ++row)
      order_[starts_[values[row * index.strides[0]] + 1]++] = row;
    grouping.order = order_.data();
    grouping.starts = starts_.data();
  }

  std::vector<Index> order_, starts_;
  std::vector<std::vector<float>> copies_;
};

}  // namespace linstack
