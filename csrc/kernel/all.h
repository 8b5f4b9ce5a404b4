// The kernels, compiled once for each instruction set inside an anonymous namespace.
// The including file defines LINSTACK_LANES, kTileVectors and kBlockColumns.

// clang-format off: each file builds on those above it
#include "vector.h"
#include "blocks.h"
#include "pack.h"
#include "tile.h"
#include "loops.h"
#include "product.h"
#include "outer_product.h"
// clang-format on

constexpr Kernels kernels_named(const char* name) {
  return {name, kLanes, kTileColumns, kBlockColumns, product_task, outer_product_task};
}
