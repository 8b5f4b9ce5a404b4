#include "isa.h"

#ifdef LINSTACK_HAS_NEON_TILE
#define LINSTACK_LANES 4
namespace linstack {
namespace {
constexpr int kTileVectors = 4;       // 6 x 16: 24 of the 32 registers accumulate
constexpr Index kBlockColumns = 256;  // a packed block is 256 KiB
constexpr double kListedCost = 2;
#include "kernel/all.h"
}  // namespace
}  // namespace linstack

const linstack::Kernels linstack::kNeon = kernels_named("neon");
#endif
