// An optimizer's step on many parameters, as src/linstack/_backends/updates.py documents it.
#pragma once

#include <vector>

#include "tensor.h"

namespace linstack {

// The constructor needs the GIL, and nothing else does. It changes no tensor.
class UpdateCall {
 public:
  UpdateCall(PyObject* rule, PyObject* rate, PyObject* settings, PyObject* parameters);

  void run(const Kernels& kernels) const;

 private:
  struct Settings {
    double rate_factor, decay, beta1, beta2, eps;
  };

  struct Parameter {
    Index count;
    Range members;  // Each has an equal part of the values, in order.
    float *values, *gradient, *mean, *mean_square, *step;
  };

  Parameter read_parameter(PyObject* entry) const;
  Update update_of(const Parameter& parameter, Index member, Range values) const;

  Update::Rule rule_;
  double rate_;
  std::vector<Settings> settings_;
  std::vector<Parameter> parameters_;
};

}  // namespace linstack
