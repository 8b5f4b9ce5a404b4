#include "updates.h"

#include <cmath>

#include "threads.h"

namespace linstack {
namespace {

constexpr double kValueCost = 1.5;     // Cycles.
constexpr Index kWorthCutting = 8192;  // A smaller parameter goes to one thread as a whole.

}  // namespace

UpdateCall::UpdateCall(PyObject* rule, PyObject* rate, PyObject* settings, PyObject* parameters)
    : rule_(to_index(rule) == 0 ? Update::Rule::kAdamW : Update::Rule::kSgd),
      rate_(PyFloat_AsDouble(rate)) {
  char* bytes;
  Py_ssize_t size;
  if (PyErr_Occurred() || PyBytes_AsStringAndSize(settings, &bytes, &size) != 0)
    throw PythonError{};
  settings_.resize(size / sizeof(Settings));
  std::copy_n(bytes, settings_.size() * sizeof(Settings),
              reinterpret_cast<char*>(settings_.data()));
  const Py_ssize_t count = PyTuple_Size(parameters);
  if (count < 0) throw PythonError{};
  for (Py_ssize_t at = 0; at < count; ++at)
    parameters_.push_back(read_parameter(item(parameters, at)));
}

UpdateCall::Parameter UpdateCall::read_parameter(PyObject* entry) const {
  const Range members{to_index(item(entry, 0)), to_index(item(entry, 1))};
  const auto flat = [&](const char* name, int at) {
    return Tensor(name, item(entry, at), dlpack::kFloat32, Tensor::kFlat);
  };
  const Tensor values = flat("a parameter", 2), gradient = flat("a gradient", 3);
  const Tensor mean = flat("an optimizer's state", 4),
               mean_square = flat("an optimizer's state", 5);
  const Tensor step = flat("the count of steps", 6);
  const Index count = values.count();
  if (members.begin < 0 || members.end <= members.begin ||
      members.end > static_cast<Index>(settings_.size()) || count % members.size())
    values.fail("have an equal part for each member, got " + std::to_string(count) + " values");
  if (!values || !gradient || (rule_ == Update::Rule::kAdamW && !(mean && mean_square && step)))
    values.fail("come with its gradient and its state, got None");
  return {count,
          members,
          values.dense_floats({count}),
          gradient.dense_floats({count}),
          mean.dense_floats({count}),
          mean_square.dense_floats({count}),
          step.dense_floats({1})};
}

Update UpdateCall::update_of(const Parameter& parameter, Index member, Range values) const {
  const auto from = [&](float* start) { return start ? start + values.begin : nullptr; };
  const Settings& own = settings_[member];
  double rate = rate_ * own.rate_factor, decay = own.decay, root_correction = 1;
  if (rule_ == Update::Rule::kAdamW) {
    decay = 1 - rate * decay;
    rate /= 1 - std::pow(own.beta1, *parameter.step);
    root_correction = 1 / std::sqrt(1 - std::pow(own.beta2, *parameter.step));
  }
  return {rule_,
          values.size(),
          from(parameter.values),
          from(parameter.mean),
          from(parameter.mean_square),
          from(parameter.gradient),
          static_cast<float>(rate),
          static_cast<float>(decay),
          static_cast<float>(own.beta1),
          static_cast<float>(1 - own.beta1),
          static_cast<float>(own.beta2),
          static_cast<float>(1 - own.beta2),
          static_cast<float>(root_correction),
          static_cast<float>(own.eps)};
}

// Each thread takes the same part of every large parameter. That has the members which it has just
// trained, and which may still be in its cache.
void UpdateCall::run(const Kernels& kernels) const {
  double total = 0;
  for (const Parameter& parameter : parameters_) {
    total += parameter.count;
    if (parameter.step) ++*parameter.step;
  }
  const Index parts = threads_for(kValueCost * total), count = parameters_.size();
  run_tasks(parts, parts, [&](Index part, void*) {
    for (Index at = 0; at < count; ++at) {
      const Parameter& parameter = parameters_[at];
      const bool is_cut = parameter.count >= kWorthCutting;
      if (!is_cut && at * parts / count != part) continue;
      Range left = is_cut ? piece(parameter.count, part, parts, 16) : Range{0, parameter.count};
      const Index each = parameter.count / parameter.members.size();
      while (left.size() > 0) {
        const Index row = left.begin / each, end = std::min((row + 1) * each, left.end);
        kernels.update(update_of(parameter, parameter.members.begin + row, {left.begin, end}));
        left.begin = end;
      }
    }
  });
}

}  // namespace linstack
