// The forward and the backward pass of a call, as jobs for the scheduler. Neither needs the GIL.
#pragma once

#include "call.h"

namespace linstack {

void forward(const Kernels& kernels, const Call& call, const Tensor& y);

// Only the backward pass of a logsumexp gets y.
void backward(const Kernels& kernels, const Call& call, const Tensor& y, const Tensor& dy,
              const Gradients& into);

}  // namespace linstack
