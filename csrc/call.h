// Reads a Spec and its Operands, which src/linstack/_op/spec.py documents.
#pragma once

#include <vector>

#include "problem.h"
#include "tensor.h"

namespace linstack {

enum class Fold { kNone, kSum, kLogsumexp };

struct Gradients {
  const Tensor x, weight, r, s, bias;

  explicit Gradients(PyObject* gradients)
      : x("the gradient of x", LINSTACK_ATTRIBUTE(gradients, x).get()),
        weight("the gradient of weight", LINSTACK_ATTRIBUTE(gradients, weight).get()),
        r("the gradient of r", LINSTACK_ATTRIBUTE(gradients, r).get()),
        s("the gradient of s", LINSTACK_ATTRIBUTE(gradients, s).get()),
        bias("the gradient of bias", LINSTACK_ATTRIBUTE(gradients, bias).get()) {}
};

// The constructor needs the GIL, and nothing else does.
class Call {
 public:
  const Tensor x_tensor;
  Fold fold;
  Grouping grouping;
  Index inputs, outputs;
  Rows x;
  Weights weights;
  const float *r, *s, *bias;
  bool has_scales;  // The address of an empty r or s may be null.

  Call(PyObject* spec, PyObject* operands) : x_tensor("x", LINSTACK_ATTRIBUTE(operands, x).get()) {
    read_fold(LINSTACK_ATTRIBUTE(spec, epilogue).get());
    read_grouping(spec, LINSTACK_ATTRIBUTE(operands, routing).get());
    read_weights(Tensor("weight", LINSTACK_ATTRIBUTE(operands, weight).get()));
    x = rows_of(x_tensor, inputs);
    const Tensor r_tensor("r", LINSTACK_ATTRIBUTE(operands, r).get());
    const Tensor s_tensor("s", LINSTACK_ATTRIBUTE(operands, s).get());
    has_scales = r_tensor || s_tensor;
    if (has_scales && !(r_tensor && s_tensor && weights.shared))
      r_tensor.fail("come with s and a shared weight");
    r = vectors_of(r_tensor, inputs);
    s = vectors_of(s_tensor, outputs);
    bias = vectors_of(Tensor("bias", LINSTACK_ATTRIBUTE(operands, bias).get()), outputs);
  }

  bool is_stacked() const { return x_tensor.rank == 3; }

  // A tensor that has the rows of x.
  Rows rows_of(const Tensor& tensor, Index columns) const {
    if (!tensor) return {};
    float* data = static_cast<float*>(tensor.data);
    const Index* strides = tensor.strides;
    if (!is_stacked()) {
      tensor.expect_shape({x_tensor.sizes[0], columns});
      return {data, grouping.run * strides[0], strides[0], columns > 1 ? strides[1] : 1};
    }
    const bool shared = tensor.sizes[1] == 1;
    tensor.expect_shape({x_tensor.sizes[0], shared ? 1 : grouping.groups, columns});
    return {data, shared ? 0 : strides[1], strides[0], columns > 1 ? strides[2] : 1};
  }

  // A contiguous matrix of this size for each of the weights.
  float* matrices_of(const Tensor& tensor, Index rows, Index columns) const {
    return weights.shared ? tensor.dense({rows, columns})
                          : tensor.dense({grouping.groups, rows, columns});
  }

 private:
  void read_fold(PyObject* epilogue) {
    const Owned name = LINSTACK_ATTRIBUTE(epilogue, fold);
    const auto is = [&](const char* text) {
      return PyUnicode_Check(name.get()) && PyUnicode_CompareWithASCIIString(name.get(), text) == 0;
    };
    fold = is("sum") ? Fold::kSum : is("logsumexp") ? Fold::kLogsumexp : Fold::kNone;
  }

  void read_grouping(PyObject* spec, PyObject* routing) {
    const Index groups = to_index(LINSTACK_ATTRIBUTE(spec, groups).get());
    const Index run = to_index(LINSTACK_ATTRIBUTE(spec, run).get());
    if (!x_tensor) x_tensor.fail("be a tensor, got None");
    if (groups < 1) throw std::runtime_error("expected groups, got " + std::to_string(groups));
    const Index rows = x_tensor.sizes[0];
    if (is_stacked() && static_cast<double>(rows) * groups > kMostElements)
      x_tensor.fail("make at most 2^48 rows, got " + std::to_string(rows) + " in each of " +
                    std::to_string(groups) + " groups");
    grouping = is_stacked() ? Grouping{groups, rows, rows * groups, nullptr, nullptr}
                            : Grouping{groups, run, rows, nullptr, nullptr};
    if (routing != Py_None) {
      sort_rows(Tensor("index", LINSTACK_ATTRIBUTE(routing, index).get(), dlpack::kInt64));
    } else if (grouping.total > 2 * groups * grouping.run) {
      x_tensor.fail("have at most " + std::to_string(2 * groups * run) + " rows, got " +
                    std::to_string(rows));
    }
  }

  // A stable counting sort of the rows by their group.
  void sort_rows(const Tensor& index) {
    const Index rows = x_tensor.sizes[0], groups = grouping.groups;
    x_tensor.expect_shape({rows, x_tensor.sizes[1]});
    index.expect_shape({rows});
    const auto* values = static_cast<const Index*>(index.data);
    starts_.assign(groups + 2, 0);
    for (Index row = 0; row < rows; ++row) {
      const Index group = values[row * index.strides[0]];
      if (group < 0 || group >= groups)
        index.fail("lie below " + std::to_string(groups) + ", got " + std::to_string(group));
      ++starts_[group + 2];
    }
    Index empty_groups = 0, most_rows = 0, total = 0;
    for (Index group = 0; group < groups; ++group) {
      const Index count = starts_[group + 2];
      empty_groups += count == 0;
      most_rows = std::max(most_rows, count);
      starts_[group + 2] = total += count;
    }
    grouping.empty_groups = empty_groups;
    grouping.most_rows = most_rows;
    order_.resize(rows);
    for (Index row = 0; row < rows; ++row)
      order_[starts_[values[row * index.strides[0]] + 1]++] = row;
    grouping.order = order_.data();
    grouping.starts = starts_.data();
  }

  void read_weights(const Tensor& weight) {
    const int last = std::max(weight.rank, 2) - 1;
    outputs = weight.sizes[last - 1];
    inputs = weight.sizes[last];
    const bool shared = weight.rank != 3;
    shared ? weight.expect_shape({outputs, inputs})
           : weight.expect_shape({grouping.groups, outputs, inputs});
    weights = {static_cast<float*>(weight.data), shared ? 0 : weight.strides[0],
               weight.strides[last - 1], weight.strides[last], shared};
  }

  // A contiguous row for each group.
  const float* vectors_of(const Tensor& tensor, Index width) {
    if (tensor) tensor.expect_shape({grouping.groups, width});
    return tensor.dense_or_copied(copies_);
  }

  std::vector<Index> order_, starts_;
  std::vector<std::vector<float>> copies_;
};

}  // namespace linstack
