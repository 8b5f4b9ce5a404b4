// Packs a block of weights in either storage and of any strides, as floats or as pairs.

// Part of one weight matrix.
struct WeightBlock {
  Address matrix;
  Range outputs, inputs;

  Address corner(const Weights& weights) const {
    return matrix + (outputs.begin * weights.output_stride + inputs.begin * weights.input_stride);
  }

  // The weights from one input to all outputs of the block.
  const float* row(const Weights& weights, Index k, float* buffer) const {
    return contiguous(corner(weights) + k * weights.input_stride, weights.output_stride,
                      outputs.size(), nullptr, buffer);
  }
};

struct WeightScratch {
  alignas(64) float packed[kPackedFloats];
  alignas(64) float columns[kLanes][2 * kBlockDepth + kLine];
  alignas(64) float rows[2][kMaxColumns];
};

// The weights from input k and the next to all outputs of the block.
inline const float* row_of_pairs(const Weights& weights, const WeightBlock& block, Index k,
                                 WeightScratch& scratch) {
  const Index size = block.outputs.size();
  const auto row = [&](Index at) {
    return adjacent(block.corner(weights) + (k + at) * weights.input_stride, weights.output_stride,
                    size, nullptr, scratch.rows[at]);
  };
  return interleaved(row(0), k + 1 < block.inputs.size() ? row(1) : nullptr, size, scratch.rows[0]);
}

inline Packed packed_weights(const Weights& weights, const WeightBlock& block,
                             WeightScratch& scratch) {
  const Index depth = block.inputs.size(), stride = weights.output_stride;
  const Packed packed{scratch.packed, kMultipliesPairs ? ceil_div(depth, 2) : depth,
                      block.outputs.size()};
  if (weights.input_stride != 1) {
    for (Index k = 0; k < packed.depth; ++k)
      pack_row(packed, k,
               kMultipliesPairs ? row_of_pairs(weights, block, 2 * k, scratch)
                                : block.row(weights, k, scratch.rows[0]));
    return packed;
  }
  const Address first = block.corner(weights);
  const Index ahead = kLanes * stride * first.number_size();
  const auto in_place = [&](Index column, int) { return (first + column * stride).floats(); };
  const auto converted = [&](Index column, int lane) {
    const Address source = first + column * stride;
    return kMultipliesPairs ? in_pairs(source, 1, depth, nullptr, scratch.columns[lane])
                            : contiguous(source, 1, depth, nullptr, scratch.columns[lane]);
  };
  if (lies_in_pairs(first, 1, depth)) {
    pack_columns<!kMultipliesPairs>(packed, ahead, in_place);
  } else if (kMultipliesPairs || first.is_bfloat16()) {
    pack_columns<false>(packed, 0, converted);
  } else {
    pack_columns<false>(packed, ahead, in_place);
  }
  return packed;
}
