// The forward and the backward pass of a chain. Neither needs the GIL.
#pragma once

#include "chain_call.h"

namespace linstack {

void forward(const Kernels& kernels, const ChainCall& call, const Tensor& y);

// It fills dx, unless that is None, and the gradients that `call` wants.
void backward(const Kernels& kernels, const ChainCall& call, const Tensor& dy, const Tensor& dx);

}  // namespace linstack
