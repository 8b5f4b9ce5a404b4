// Copies that put operands of any strides into the order in which the tile reads them.

// The row with unit stride, times `scale` if there is one: the row itself, or a copy in `buffer`.
LINSTACK_INLINE const float* contiguous(const float* row, Index stride, Index size,
                                        const float* scale, float* buffer) {
  if (stride != 1 && size > 1) {
    if (stride == 0) {
      const Vector value = splat(*row);
      for (Index at = 0; at < size; at += kLanes) store(buffer + at, value);
    } else {
      for (Index at = 0; at < size; ++at) buffer[at] = row[at * stride];
    }
    row = buffer;
  }
  if (!scale) return row;
  for_each_vector(size, [&](Index at, auto part) {
    store(buffer + at, part.get(row + at) * part.get(scale + at));
  });
  return buffer;
}

// A block cut into strips of one tile's width, each stored row after row. The last strip is only
// as many vectors wide as it needs to be.
struct Packed {
  float* data;
  Index depth, columns;

  // The extra line keeps the strips out of each other's cache sets.
  Index strip_stride() const { return depth * kTileColumns + kLine; }
  float* strip(Index column) const { return data + column / kTileColumns * strip_stride(); }
  Index strip_width(Index column) const {
    return std::min(kTileColumns, round_up(columns - column / kTileColumns * kTileColumns, kLanes));
  }
};

// Packs row k of the block.
LINSTACK_INLINE void pack_row(const Packed& block, Index k, const float* row) {
  const Index columns = block.columns, stride = block.strip_stride();
  float* strip = block.data;
  Index column = 0;
  for (; column + kTileColumns <= columns; column += kTileColumns, strip += stride) {
    LINSTACK_UNROLL
    for (Index at = 0; at < kTileColumns; at += kLanes)
      store(strip + k * kTileColumns + at, load(row + column + at));
  }
  float* edge = strip + k * round_up(columns - column, kLanes);
  for_each_vector(columns - column,
                  [&](Index at, auto part) { store(edge + at, part.get(row + column + at)); });
}

// Packs a block whose columns are contiguous in memory, `stride` apart.
inline void pack_columns(const Packed& block, const float* source, Index stride) {
  const Index depth = block.depth;
  for (Index column = 0; column < block.columns; column += kLanes) {
    const float*
        sources[kLanes];  // lanes past the edge repeat the last column and are never stored
    LINSTACK_UNROLL
    for (int lane = 0; lane < kLanes; ++lane)
      sources[lane] = source + std::min(column + lane, block.columns - 1) * stride;
    const Index width = block.strip_width(column);
    float* target = block.strip(column) + column % kTileColumns;
    Index k = 0;
    for (; k + 4 <= depth; k += 4) {
      if (k % kLine == 0) {
        LINSTACK_UNROLL
        for (int lane = 0; lane < kLanes; ++lane)
          __builtin_prefetch(sources[lane] + kLanes * stride + k, 0, 2);
      }
      Vector quads[4];
      LINSTACK_UNROLL
      for (int j = 0; j < 4; ++j) quads[j] = load_quads(sources + j, k);
      transpose_quads(quads);
      LINSTACK_UNROLL
      for (int j = 0; j < 4; ++j) store(target + (k + j) * width, quads[j]);
    }
    for (; k < depth; ++k) {
      LINSTACK_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) target[k * width + lane] = sources[lane][k];
    }
  }
}

// The columns of a matrix as panels: six at a time, each row padded to eight floats.
struct ColumnPanels {
  static constexpr Index kStep = 8, kCount = 16, kColumns = kCount * kTileRows;
  static constexpr Index kStride = kBlockDepth * kStep + kLine;
  alignas(64) float data[kCount * kStride];

  float& at(Index k, Index column) {
    return data[column / kTileRows * kStride + k * kStep + column % kTileRows];
  }

  LINSTACK_INLINE void pack_row(Index k, const float* row, Index columns) {
    float* target = data + k * kStep;
    Index column = 0;
    for (; column + kStep <= columns; column += kTileRows, target += kStride)
      store(target, load<Oct>(row + column));
    for (; column < columns; column += kTileRows, target += kStride)
      store(target, load_first<Oct>(row + column, columns - column));
  }

  // Adds the sum of each column to `sums`.
  void add_column_sums(Index depth, Index columns, double* sums) {
    for (Index column = 0; column < columns; column += kTileRows) {
      const float* panel = &at(0, column);
      Oct partial[4] = {};
      Index k = 0;
      for (; k + 4 <= depth; k += 4) {
        LINSTACK_UNROLL
        for (int j = 0; j < 4; ++j) partial[j] += load<Oct>(panel + (k + j) * kStep);
      }
      for (; k < depth; ++k) partial[0] += load<Oct>(panel + k * kStep);
      const Oct sum = (partial[0] + partial[1]) + (partial[2] + partial[3]);
      for (Index lane = 0; lane < std::min<Index>(kTileRows, columns - column); ++lane)
        sums[column + lane] += sum[lane];
    }
  }
};
