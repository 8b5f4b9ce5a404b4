// Which instruction sets this build holds, and which of them this processor runs.
#pragma once

#include <cstring>
#include <limits>
#include <utility>
#include <vector>

#include "problem.h"
#include "steps.h"

// LINSTACK_PORTABLE compiles every tile shape as plain C++, so that any machine can test them all.
#if defined(LINSTACK_PORTABLE)
#define LINSTACK_HAS_X86_TILES
#define LINSTACK_HAS_PAIRED_TILE
#define LINSTACK_HAS_NEON_TILE
#elif defined(__x86_64__)
#if defined(__clang__) || __GNUC__ >= 11
#define LINSTACK_HAS_PAIRED_TILE
#endif
#define LINSTACK_HAS_X86_TILES
#define LINSTACK_X86_INTRINSICS
#include <immintrin.h>
#elif defined(__aarch64__)
#define LINSTACK_HAS_NEON_TILE
#endif

#ifdef __aarch64__
#include <arm_neon.h>
#endif

// Code between these two may use the named features. All library headers are included above, so
// none of their shared inline functions is compiled for a processor that the user may not have.
#define LINSTACK_PRAGMA(text) _Pragma(#text)
#if !defined(LINSTACK_X86_INTRINSICS)
#define LINSTACK_BEGIN_TARGET(features)
#define LINSTACK_END_TARGET
#elif defined(__clang__)
#define LINSTACK_BEGIN_TARGET(features) \
  LINSTACK_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define LINSTACK_END_TARGET LINSTACK_PRAGMA(clang attribute pop)
#else
#define LINSTACK_BEGIN_TARGET(features) \
  LINSTACK_PRAGMA(GCC push_options) LINSTACK_PRAGMA(GCC target(features))
#define LINSTACK_END_TARGET LINSTACK_PRAGMA(GCC pop_options)
#endif

namespace linstack {

extern const Kernels kAvx512, kAvx512InPairs, kAvx2, kNeon;

// Widest first.
inline std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#if defined(LINSTACK_PORTABLE)
  usable = {&kAvx512, &kAvx2, &kNeon};
#elif defined(LINSTACK_HAS_X86_TILES)
  __builtin_cpu_init();  // this may run before the compiler's own library has initialised itself
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"))
      usable.push_back(&kAvx512);
    usable.push_back(&kAvx2);
  }
#elif defined(LINSTACK_HAS_NEON_TILE)
  usable.push_back(&kNeon);
#endif
  return usable;
}

// What takes the place of usable `kernels` in a call that may round its factors to bfloat16.
inline const Kernels& for_bfloat16(const Kernels& kernels) {
#if defined(LINSTACK_PORTABLE)
  if (&kernels == &kAvx512) return kAvx512InPairs;
#elif defined(LINSTACK_HAS_PAIRED_TILE)
  if (&kernels == &kAvx512 && __builtin_cpu_supports("avx512bf16")) return kAvx512InPairs;
#endif
  return kernels;
}

}  // namespace linstack
