// The kernels, compiled once for each instruction set inside an anonymous namespace.
// The including file defines LINSTACK_LANES, kTileVectors and kBlockColumns.
// Each file builds on those above it.

// clang-format off
#include "vector.h"
#include "narrow.h"
#include "exp.h"
#include "blocks.h"
#include "pack.h"
#include "tile.h"
#include "loops.h"
#include "tiny.h"
#include "product.h"
#include "outer_product.h"
#include "reduction.h"
#include "strips.h"
#include "activations.h"
#include "dropout.h"
#include "row_steps.h"
// clang-format on

constexpr Kernels kernels_named(const char* name) {
  return {name,           kLanes,        kTileColumns,
          kBlockColumns,  product_task,  outer_product_task,
          reduction_task, row_steps_task};
}
