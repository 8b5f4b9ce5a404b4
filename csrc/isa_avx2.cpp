#include "isa.h"

#ifdef LINSTACK_HAS_X86_TILES
LINSTACK_BEGIN_TARGET("avx2,fma")
#define LINSTACK_LANES 8
namespace linstack {
namespace {
constexpr int kTileVectors = 2;       // 6 x 16: 12 of the 16 registers accumulate
constexpr Index kBlockColumns = 256;  // a packed block is 256 KiB
constexpr double kListedCost = 1.2;
#include "kernel/all.h"
}  // namespace
}  // namespace linstack
LINSTACK_END_TARGET

const linstack::Kernels linstack::kAvx2 = kernels_named("avx2");
#endif
