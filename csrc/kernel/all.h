// The kernels, compiled once for each instruction set inside an anonymous namespace.
// The including file defines LINSTACK_LANES, kTileVectors, kBlockColumns and kListedCost.
// With LINSTACK_MULTIPLIES_PAIRS, products round their factors to bfloat16 and multiply pairs.
// Each file builds on those above it.

// clang-format off
#include "vector.h"
#include "bfloat16.h"
#include "exp.h"
#include "blocks.h"
#include "pack.h"
#include "tile.h"
#include "loops.h"
#include "tiny.h"
#include "weights.h"
#include "sparse_operands.h"
#include "lists.h"
#include "tables.h"
#include "sparse_costs.h"
#include "sparse.h"
#include "product.h"
#include "outer_product.h"
#include "sparse_tasks.h"
#include "storage.h"
#include "reduction.h"
#include "strips.h"
#include "activations.h"
#include "dropout.h"
#include "gates.h"
#include "twister.h"
#include "row_steps.h"
#include "update.h"
// clang-format on

constexpr Kernels kernels_named(const char* name) {
  return {name,           kLanes,         kTileColumns,
          kBlockColumns,  product_task,   outer_product_task,
          reduction_task, row_steps_task, draw_mask_task,
          drop_task,      update_task};
}
