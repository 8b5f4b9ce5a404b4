#include "isa.h"

#ifdef LINSTACK_HAS_X86_TILES
LINSTACK_BEGIN_TARGET("avx512bw,avx512f,avx2,fma")
#define LINSTACK_LANES 16
namespace linstack {
namespace {
constexpr int kTileVectors = 4;       // 6 x 64: 24 of the 32 registers accumulate
constexpr Index kBlockColumns = 512;  // a packed block is 512 KiB
constexpr double kListedCost = 2;
#include "kernel/all.h"
}  // namespace
}  // namespace linstack
LINSTACK_END_TARGET

const linstack::Kernels linstack::kAvx512 = kernels_named("avx512");
#endif
