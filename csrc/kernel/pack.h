// Copies that put operands of any strides into the order in which the tile reads them.

// The row as floats with unit stride, times `scale` if there is one: the row itself, or a copy in
// `buffer`.
LINSTACK_INLINE const float* contiguous(Address source, Index stride, Index size,
                                        const float* scale, float* buffer) {
  const float* row = buffer;
  if (stride == 1 || size <= 1) {
    if (source.is_bfloat16()) {
      for_each_vector(size, [&](Index at, auto part) LINSTACK_ALWAYS {
        store(buffer + at, get(part, source.as<Bfloat>() + at));
      });
    } else {
      row = source.floats();
    }
  } else if (stride == 0) {
    const Vector value = splat(source.value());
    for (Index at = 0; at < size; at += kLanes) store(buffer + at, value);
  } else if (source.is_bfloat16()) {
    for (Index at = 0; at < size; ++at)
      buffer[at] = linstack::widened(source.as<Bfloat>()[at * stride]);
  } else {
    for (Index at = 0; at < size; ++at) buffer[at] = source.floats()[at * stride];
  }
  if (!scale) return row;
  for_each_vector(size, [&](Index at, auto part) {
    store(buffer + at, part.get(row + at) * part.get(scale + at));
  });
  return buffer;
}

// Whether a row can be read as pairs where it lies.
inline bool lies_in_pairs(Address source, Index stride, Index size) {
  return source.is_bfloat16() && stride == 1 && size % 2 == 0;
}

// The same as `contiguous`, but each two neighbours make a pair. An odd last one is paired with 0.
LINSTACK_INLINE const float* in_pairs(Address source, Index stride, Index size, const float* scale,
                                      float* buffer) {
  if (!scale && lies_in_pairs(source, stride, size)) return source.floats();
  const float* row = contiguous(source, stride, size, scale, buffer);
  for_each_vector(size, [&](Index at, auto part) LINSTACK_ALWAYS {
    put(Whole{}, reinterpret_cast<Bfloat*>(buffer) + at, part.get(row + at));
  });
  return buffer;
}

// Pairs each number of one contiguous row with that of another, or with 0 if there is no other.
// `buffer` may be the first row.
LINSTACK_INLINE const float* interleaved(Address first, Address second, Index size, float* buffer) {
  if (!second) second = {kZeros.values, first.number_size()};
  if (first.is_bfloat16()) {
    for_each_vector(size, [&](Index at, auto part) LINSTACK_ALWAYS {
      store(buffer + at, paired(Words(get(part, first.as<Bfloat>() + at)),
                                Words(get(part, second.as<Bfloat>() + at))));
    });
  } else {
    for_each_vector(size, [&](Index at, auto part) LINSTACK_ALWAYS {
      store(buffer + at, paired(rounded(part.get(first.floats() + at)),
                                rounded(part.get(second.floats() + at))));
    });
  }
  return buffer;
}

// A row that `interleaved` can read: the row itself in either storage, or floats in `buffer`.
LINSTACK_INLINE Address adjacent(Address source, Index stride, Index size, const float* scale,
                                 float* buffer) {
  return stride == 1 && !scale ? source : contiguous(source, stride, size, scale, buffer);
}

// A block cut into strips of one tile's width, each stored row after row. The last strip is only
// as many vectors wide as it needs to be.
struct Packed {
  float* data;
  Index depth, columns;

  // The extra line keeps the strips out of each other's cache sets.
  Index strip_stride() const { return depth * kTileColumns + kLine; }
  float* strip(Index column) const { return data + column / kTileColumns * strip_stride(); }
  float* top_of(Index column) const { return strip(column) + column % kTileColumns; }
  Index stride_at(Index column) const {
    return std::min(kTileColumns, round_up(columns - column / kTileColumns * kTileColumns, kLanes));
  }
};

// A block that is stored row after row, each padded to whole vectors.
struct Flat {
  float* data;
  Index depth, columns, stride;

  float* operator[](Index k) const { return data + k * stride; }
  float* top_of(Index column) const { return data + column; }
  Index stride_at(Index) const { return stride; }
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

// Packs a block whose columns are contiguous in memory. `source_of(column, lane)` gives a column's
// floats or pairs, and the next lanes' columns begin `ahead` bytes later. With `kSplits` it gives
// pairs, and each becomes two rows of floats.
template <bool kSplits, class Block, class SourceOf>
LINSTACK_INLINE void pack_columns(const Block block, Index ahead, SourceOf source_of) {
  const Index depth = kSplits ? block.depth / 2 : block.depth;
  for (Index column = 0; column < block.columns; column += kLanes) {
    const float*
        sources[kLanes];  // lanes past the edge repeat the last column and are never stored
    for (int lane = 0; lane < kLanes; ++lane)
      sources[lane] =
          column + lane < block.columns ? source_of(column + lane, lane) : sources[lane - 1];
    const Index width = block.stride_at(column);
    float* target = block.top_of(column);
    const auto put_row = [&](Index k, Vector row) LINSTACK_ALWAYS {
      if constexpr (kSplits) {
        store(target + 2 * k * width, first_of(row));
        store(target + (2 * k + 1) * width, second_of(row));
      } else {
        store(target + k * width, row);
      }
    };
    Index k = 0;
    for (; k + 4 <= depth; k += 4) {
      if (k % kLine == 0) {
        LINSTACK_UNROLL
        for (int lane = 0; lane < kLanes; ++lane)
          __builtin_prefetch(reinterpret_cast<const char*>(sources[lane] + k) + ahead, 0, 2);
      }
      Vector quads[4];
      LINSTACK_UNROLL
      for (int j = 0; j < 4; ++j) quads[j] = load_quads(sources + j, k);
      transpose_quads(quads);
      LINSTACK_UNROLL
      for (int j = 0; j < 4; ++j) put_row(k + j, quads[j]);
    }
    for (; k < depth; ++k) {
      Words row;
      LINSTACK_UNROLL
      for (int lane = 0; lane < kLanes; ++lane)
        row[lane] = load_bits<std::uint32_t>(sources[lane] + k);
      put_row(k, Vector(row));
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
  template <bool kArePairs>
  void add_column_sums(Index depth, Index columns, double* sums) {
    typedef std::uint32_t Bits __attribute__((vector_size(sizeof(Oct))));
    for (Index column = 0; column < columns; column += kTileRows) {
      const float* panel = &at(0, column);
      const auto row = [&](Index k) LINSTACK_ALWAYS {
        const Oct both = load<Oct>(panel + k * kStep);
        return kArePairs ? Oct(Bits(both) << 16) + Oct(Bits(both) & 0xffff0000) : both;
      };
      Oct partial[4] = {};
      Index k = 0;
      for (; k + 4 <= depth; k += 4) {
        LINSTACK_UNROLL
        for (int j = 0; j < 4; ++j) partial[j] += row(k + j);
      }
      for (; k < depth; ++k) partial[0] += row(k);
      const Oct sum = (partial[0] + partial[1]) + (partial[2] + partial[3]);
      for (Index lane = 0; lane < std::min<Index>(kTileRows, columns - column); ++lane)
        sums[column + lane] += sum[lane];
    }
  }
};
