#include "isa.h"

#ifdef LINSTACK_HAS_PAIRED_TILE
LINSTACK_BEGIN_TARGET("avx512bf16,avx512bw,avx512f,avx2,fma")
#define LINSTACK_LANES 16
#define LINSTACK_MULTIPLIES_PAIRS
namespace linstack {
namespace {
constexpr int kTileVectors = 4;
constexpr Index kBlockColumns = 512;
constexpr double kListedCost = 2;
#include "kernel/all.h"
}  // namespace
}  // namespace linstack
LINSTACK_END_TARGET

const linstack::Kernels linstack::kAvx512InPairs = kernels_named("avx512");
#endif
