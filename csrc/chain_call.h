// Reads a chain and its tensors, which src/linstack/_backends/cpu_chain.py documents.
#pragma once

#include <vector>

#include "masks.h"
#include "steps.h"
#include "tensor.h"

namespace linstack {

// The rows that only the kernel sees start on a cache line, unless they are shorter than one.
inline Index padded(Index width) { return width < 16 ? width : round_up(width, 16); }

// A product, and the steps from there to the next. The first stage has only those before any.
struct Stage {
  int first, count;  // The steps after the product, which is step `first - 1`.
  Index width;
  Rows kept;  // The product's result, if the backward pass needs it.
};

// Whatever takes a Python object needs the GIL, and nothing else does.
class ChainCall {
 public:
  Index rows, groups;
  Rows x;
  std::vector<Step> steps;
  std::vector<Stage> stages;
  bool may_round = false;  // Whether the factors of its products may be rounded to bfloat16.

  // `result` is y or its gradient. It says how many groups there are, as x may have one for all.
  ChainCall(PyObject* codes, PyObject* x_object, PyObject* tensors, const Tensor& result) {
    const Tensor x_tensor = Tensor("x", x_object).grouped();
    if (x_tensor.rank != 3 || !x_tensor.count())
      x_tensor.fail("have 2 or 3 dimensions, none empty");
    if (result.rank != 3 || !result.count()) result.fail("have 2 or 3 dimensions, none empty");
    rows = x_tensor.sizes[0];
    groups = result.sizes[1];
    Index width = x_tensor.sizes[2];
    x_tensor.expect_shape({rows, x_tensor.sizes[1] == 1 ? 1 : groups, width});
    x = {x_tensor.data, x_tensor.sizes[1] == 1 ? 0 : x_tensor.strides[1], x_tensor.strides[0],
         width > 1 ? x_tensor.strides[2] : 1};

    const Py_ssize_t count = PyTuple_Size(codes);
    if (count < 0) throw PythonError{};
    if (count == 0) throw std::runtime_error("expected at least one step, got none");
    steps.reserve(count);
    stages.push_back({0, 0, width, {}});
    for (int at = 0; at < count; ++at) {
      const Step& step = steps.emplace_back(read_step(item(codes, at), item(tensors, at), width));
      width = step.outputs;
      if (step.is_product()) {
        may_round |= step.number == 1;
        stages.push_back({at + 1, 0, width, {}});
      } else if (++stages.back().count > kMostRowSteps || width > kWidestRow) {
        throw std::runtime_error("the kernel does not compute so many or so wide steps in a row");
      }
    }
  }

  // Shares out the memory for the results of the products that `flags` names.
  void keep(PyObject* flags, const Tensor& kept) {
    double floats = 0;
    for (std::size_t at = 1; at < stages.size(); ++at) {
      if (item(flags, at - 1) != Py_True) continue;
      const Index stride = padded(stages[at].width), start = static_cast<Index>(floats);
      floats += static_cast<double>(rows) * groups * stride;
      if (floats > kept.count()) kept.fail("have room for the products, got fewer elements");
      stages[at].kept = {kept.dense_floats({kept.sizes[0]}) + start, rows * stride, stride, 1};
    }
  }

  // A (rows, groups, width) tensor.
  Rows rows_of(const Tensor& tensor, Index width) const {
    if (!tensor) return {};
    tensor.expect_shape({rows, groups, width});
    return {tensor.data, tensor.strides[1], tensor.strides[0], width > 1 ? tensor.strides[2] : 1};
  }

  // Takes a tensor or None for the gradient of each step's parameter.
  void want(PyObject* gradients) {
    for (std::size_t at = 0; at < steps.size(); ++at) {
      Step& step = steps[at];
      const Tensor gradient("a parameter's gradient", item(gradients, at));
      if (!gradient) continue;
      if (step.is_product()) {
        const bool is_transposed = step.kind == Kind::kTransposedProduct;
        const Index height = is_transposed ? step.inputs : step.outputs;
        const Index width = is_transposed ? step.outputs : step.inputs;
        step.gradient =
            step.shared ? gradient.dense({height, width}) : gradient.dense({groups, height, width});
      } else {
        if (step.kind != Kind::kScale && step.kind != Kind::kShift)
          gradient.fail("be None for a step without a parameter");
        step.gradient =
            step.shared ? gradient.dense({step.outputs}) : gradient.dense({groups, step.outputs});
      }
    }
  }

 private:
  Step read_step(PyObject* code, PyObject* tensor, Index width) {
    const Index kind = to_index(item(code, 0));
    if (kind < 0 || kind >= static_cast<Index>(Kind::kCount))
      throw std::runtime_error("expected a kind of step, got " + std::to_string(kind));
    Step step{};
    step.kind = static_cast<Kind>(kind);
    step.number = PyFloat_AsDouble(item(code, 1));
    if (PyErr_Occurred()) throw PythonError{};
    step.inputs = step.outputs = width;
    if (step.is_product()) {
      read_weights(step, Tensor("a weight", tensor));
    } else if (step.kind == Kind::kScale || step.kind == Kind::kShift) {
      read_vectors(step, Tensor("a scale or a shift", tensor));
    } else if (step.kind == Kind::kRamp) {
      const Tensor ramps("a ramp's tensor", tensor);
      ramps.expect_shape({groups, 4, width});
      step.vectors = ramps.dense_floats({groups, 4, width});
    } else if (step.kind == Kind::kMaskedDropout || step.kind == Kind::kSeededDropout) {
      read_dropout(step, tensor, item(code, 2) == Py_True);
    }
    return step;
  }

  void read_dropout(Step& step, PyObject* tensor, bool is_by_group) const {
    expect_rate(step.number);
    step.row_spacing = is_by_group ? 1 : groups;
    step.group_spacing = is_by_group ? rows : 1;
    if (step.kind == Kind::kMaskedDropout) {
      step.mask = bits_of(tensor, static_cast<double>(rows) * groups * step.outputs);
    } else {
      const Tensor seed("a seed", tensor, dlpack::kInt64);
      seed.expect_shape({1});
      step.key = mixed(*seed.data.as<std::uint64_t>());
    }
  }

  void read_weights(Step& step, const Tensor& given) const {
    const Tensor weight = step.kind == Kind::kProduct ? given : given.transposed();
    const int last = std::max(weight.rank, 2) - 1;
    step.outputs = weight.sizes[last - 1];
    step.shared = weight.rank != 3;
    step.shared ? weight.expect_shape({step.outputs, step.inputs})
                : weight.expect_shape({groups, step.outputs, step.inputs});
    if (step.outputs == 0) weight.fail("have outputs, got none");
    step.weights = {weight.data, step.shared ? 0 : weight.strides[0], weight.strides[last - 1],
                    weight.strides[last], step.shared};
  }

  void read_vectors(Step& step, const Tensor& tensor) {
    step.shared = tensor.rank != 2;
    step.shared ? tensor.expect_shape({step.outputs}) : tensor.expect_shape({groups, step.outputs});
    step.vectors = tensor.dense_or_copied(copies_);
  }

  std::vector<std::vector<float>> copies_;
};

}  // namespace linstack
