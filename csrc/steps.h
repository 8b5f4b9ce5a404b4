// The steps of a chain, as plain data. src/linstack/_op/reference.py defines what each computes.
#pragma once

#include "problem.h"

namespace linstack {

// In the order of `StepKind` in src/linstack/_op/description.py.
enum class Kind {
  kProduct,
  kTransposedProduct,
  kScale,
  kShift,
  kNorm,
  kMaskedDropout,
  kSeededDropout,
  kRelu,
  kLeakyRelu,
  kElu,
  kGelu,
  kTanhGelu,
  kSilu,
  kMish,
  kTanh,
  kRamp,
  kCount
};

// The finaliser of the SplitMix64 generator.
constexpr std::uint64_t mixed(std::uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}
constexpr std::uint64_t kGoldenStep = 0x9e3779b97f4a7c15;

// As in torch, a dropped value is multiplied by zero, which keeps a NaN.
inline float survivors_factor(double p) { return 1.f / static_cast<float>(1 - p); }

struct Step {
  Kind kind;
  // A dropout's p, a norm's eps, or the one option of an activation. That of a product is 1 if its
  // factors may be rounded to bfloat16.
  double number;
  Index inputs, outputs;
  bool shared;  // All groups have the same parameter.
  Weights weights;
  const float* vectors;      // Those of a scale, a shift or a ramp. They are contiguous.
  const std::uint8_t* mask;  // A masked dropout has these bits, and a seeded one a key.
  std::uint64_t key;
  Index row_spacing, group_spacing;  // Both kinds number the rows by these.
  Address gradient;  // Of the parameter. It is contiguous, or null if nobody wants it.

  bool is_product() const { return kind <= Kind::kTransposedProduct; }
  Index vector_at(Index group) const { return shared ? 0 : group * outputs; }
};

// Some rows of each of some groups.
struct Block {
  Range groups, rows;
};

// The rows of a block. Its first group is segment 0.
inline Rows from(Rows rows, Index group, Index row) {
  if (rows.data) rows.data += group * rows.segment_stride + row * rows.row_stride;
  return rows;
}

// A thread's scratch holds a few rows for each step between two products.
constexpr int kMostRowSteps = 8;
constexpr Index kWidestRow = 8192;

// Steps that treat each row by itself: y = steps(x). Given dy, it also computes dx, and adds each
// parameter's gradient to its `sums`. Whatever is null is left out. y may be x if there is no dy,
// and dx may be dy. The rows of y and dx are contiguous.
struct RowSteps {
  const Step* steps;
  int count;
  Index width;
  Block block;
  Rows x, y, dy, dx;
  double* const* sums;
};

}  // namespace linstack
