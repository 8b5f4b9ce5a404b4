// Reads a layer's Op and its Operands, which _op/description.py and _backends/operands.py document.
#pragma once

#include <vector>

#include "problem.h"
#include "sorted_rows.h"
#include "tensor.h"

namespace linstack {

enum class Reduce { kNone, kSum, kLogsumexp };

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
  Reduce reduce;
  Grouping grouping;
  Index inputs, outputs;
  Rows x;
  Weights weights;
  const float *r, *s, *bias;
  bool has_scales;  // The address of an empty r or s may be null.
  bool may_round;   // Whether the factors of a product may be rounded to bfloat16.

  Call(PyObject* op, PyObject* operands) : x_tensor("x", LINSTACK_ATTRIBUTE(operands, x).get()) {
    read_reduce(op);
    read_grouping(op, LINSTACK_ATTRIBUTE(operands, routing).get());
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
    may_round = x.data.is_bfloat16() || weights.data.is_bfloat16() ||
                LINSTACK_ATTRIBUTE(op, result_dtype).get() != Py_None;
  }

  bool is_stacked() const { return x_tensor.rank == 3; }

  // A tensor that has the rows of x.
  Rows rows_of(const Tensor& tensor, Index columns) const {
    if (!tensor) return {};
    const Address data = tensor.data;
    const Index* strides = tensor.strides;
    if (!is_stacked()) {
      tensor.expect_shape({x_tensor.sizes[0], columns});
      const Index column_stride = columns > 1 ? strides[1] : 1;
      if (cycle_) return {data, strides[0], cycle_ * strides[0], column_stride};
      return {data, grouping.run * strides[0], strides[0], column_stride};
    }
    const bool shared = tensor.sizes[1] == 1;
    tensor.expect_shape({x_tensor.sizes[0], shared ? 1 : grouping.groups, columns});
    return {data, shared ? 0 : strides[1], strides[0], columns > 1 ? strides[2] : 1};
  }

  // A contiguous matrix of this size for each of the weights.
  Address matrices_of(const Tensor& tensor, Index rows, Index columns) const {
    return weights.shared ? tensor.dense({rows, columns})
                          : tensor.dense({grouping.groups, rows, columns});
  }

 private:
  void read_reduce(PyObject* op) {
    const Owned name = LINSTACK_ATTRIBUTE(op, reduce);
    const auto is = [&](const char* text) {
      return PyUnicode_Check(name.get()) && PyUnicode_CompareWithASCIIString(name.get(), text) == 0;
    };
    reduce = is("sum") ? Reduce::kSum : is("logsumexp") ? Reduce::kLogsumexp : Reduce::kNone;
  }

  void read_grouping(PyObject* op, PyObject* routing) {
    const Index groups = to_index(LINSTACK_ATTRIBUTE(op, groups).get());
    const Index run = to_index(LINSTACK_ATTRIBUTE(op, block_rows).get());
    if (!x_tensor) x_tensor.fail("be a tensor, got None");
    if (groups < 1) throw std::runtime_error("expected groups, got " + std::to_string(groups));
    const Index rows = x_tensor.sizes[0];
    if (is_stacked() && static_cast<double>(rows) * groups > kMostElements)
      x_tensor.fail("make at most 2^48 rows, got " + std::to_string(rows) + " in each of " +
                    std::to_string(groups) + " groups");
    grouping = is_stacked() ? Grouping{groups, rows, rows * groups, nullptr, nullptr}
                            : Grouping{groups, run, rows, nullptr, nullptr};
    if (routing != Py_None) {
      read_routing(routing, LINSTACK_ATTRIBUTE(op, ignores).get() == Py_True);
    } else if (grouping.total > 2 * groups * grouping.run) {
      x_tensor.fail("have at most " + std::to_string(2 * groups * run) + " rows, got " +
                    std::to_string(rows));
    }
  }

  // Where an entry of the index has several rows, those are a segment.
  void read_routing(PyObject* routing, bool ignores) {
    const Tensor index("index", LINSTACK_ATTRIBUTE(routing, index).get(), dlpack::kInt64);
    const Index rows = x_tensor.sizes[0], entries = index.sizes[0], run = grouping.run;
    x_tensor.expect_shape({rows, x_tensor.sizes[1]});
    const bool fits = run == 1 ? entries > 0 && rows > 0 && rows % entries == 0
                               : run > 1 && rows % run == 0 && rows / run == entries;
    index.expect_shape({fits && reduce == Reduce::kNone ? entries : rows});
    const SortedRows& sorted = sort_.of(routing, index, grouping.groups, ignores);
    grouping.run = entries == rows ? 0 : rows / entries;
    cycle_ = run == 1 && grouping.run ? entries : 0;
    grouping.empty_groups = sorted.empty_groups;
    grouping.most_rows = sorted.most_entries * std::max<Index>(grouping.run, 1);
    grouping.order = sorted.order.data();
    grouping.starts = sorted.starts.data();
  }

  void read_weights(const Tensor& weight) {
    const int last = std::max(weight.rank, 2) - 1;
    outputs = weight.sizes[last - 1];
    inputs = weight.sizes[last];
    const bool shared = weight.rank != 3;
    shared ? weight.expect_shape({outputs, inputs})
           : weight.expect_shape({grouping.groups, outputs, inputs});
    weights = {weight.data, shared ? 0 : weight.strides[0], weight.strides[last - 1],
               weight.strides[last], shared};
  }

  // A contiguous row for each group.
  const float* vectors_of(const Tensor& tensor, Index width) {
    if (tensor) tensor.expect_shape({grouping.groups, width});
    return tensor.dense_or_copied(copies_);
  }

  SharedSort sort_;
  Index cycle_ = 0;  // If this is set, the index repeats after as many rows.
  std::vector<std::vector<float>> copies_;
};

}  // namespace linstack
