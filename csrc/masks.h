// Draws and applies the masks of torch's own dropout, which src/linstack/_backends/masks.py
// documents.
#pragma once

#include "generator.h"
#include "tensor.h"

namespace linstack {

inline void expect_rate(double p) {
  if (!(p >= 0 && p < 1))
    throw std::runtime_error("expected p in [0, 1), got " + std::to_string(p));
}

// The bits of a mask for so many values. It needs the GIL.
inline std::uint8_t* bits_of(PyObject* object, double values) {
  const Tensor mask("a mask", object, dlpack::kUint8);
  if (!(values > 0 && values <= kMostElements)) mask.fail("be for 1 to 2^48 values");
  const Index bytes = ceil_div(static_cast<Index>(values), 8) + kMaskPadding;
  mask.expect_shape({bytes});
  return mask.dense({bytes}).as<std::uint8_t>();
}

void draw_mask(const Kernels& kernels, TorchGenerator& generator, double p, Index values,
               std::uint8_t* bits);

// y = x with the dropout, for vectors.
void drop(const Kernels& kernels, const Tensor& x, double p, const std::uint8_t* bits,
          const Tensor& y);

}  // namespace linstack
