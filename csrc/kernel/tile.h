// The register tile, and the two sweeps that move it across a block of columns.

template <int Rows, int Vectors>
struct Tile {
  Vector sums[Rows][Vectors];

  // Calls visit(sum, row, column) for each vector of the tile.
  template <class Visit>
  LINSTACK_INLINE void for_each(Visit visit) {
    LINSTACK_UNROLL
    for (int row = 0; row < Rows; ++row) {
      LINSTACK_UNROLL
      for (int v = 0; v < Vectors; ++v) visit(sums[row][v], row, v * kLanes);
    }
  }

  // Adds the outer product of one column of the panel and one row of the block.
  template <bool kArePairs, class Storage, class Part>
  LINSTACK_INLINE void add(const float* const (&left)[Rows], Index at, const Storage* right,
                           Part part) {
    Vector values[Vectors];
    LINSTACK_UNROLL
    for (int v = 0; v < Vectors; ++v) values[v] = get(part, right + v * kLanes);
    LINSTACK_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Vector factor = splat_element<kArePairs>(left[row] + at);
      LINSTACK_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sums[row][v] = multiply_add<kArePairs>(factor, values[v], sums[row][v]);
    }
  }

  // Row by row, because two rows may add into one target.
  template <class Part>
  LINSTACK_INLINE void finish(const Sink* sinks, Index column, Part last) const {
    LINSTACK_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Sink sink = sinks[row];
      LINSTACK_UNROLL
      for (int v = 0; v < Vectors - 1; ++v) sink.put(column + v * kLanes, sums[row][v], Whole{});
      sink.put(column + (Vectors - 1) * kLanes, sums[row][Vectors - 1], last);
    }
  }
};

// Rows that the caller will read or write right after a sweep, at the sweep's columns.
struct Upcoming {
  int count;
  const float* rows[2 * kTileRows];
};

template <int Rows, int Vectors, int Step, bool kArePairs, class Part>
__attribute__((noinline)) void packed_tiles(const Panel& panel, const Packed& block, Range columns,
                                            Part last, const Upcoming& upcoming,
                                            Lookahead& lookahead) {
  constexpr Index width = Vectors * kLanes;
  const float* left[Rows];
  LINSTACK_UNROLL
  for (int row = 0; row < Rows; ++row)
    left[row] = Step == 1 ? panel.rows[row] : panel.rows[0] + row;
  const float** line = lookahead.next;
  const float** const last_line = lookahead.end;

  for (Index column = columns.begin; column < columns.end; column += width) {
    for (int row = 0; row < upcoming.count; ++row) {
      LINSTACK_UNROLL
      for (Index at = 0; at < width; at += kLine)
        __builtin_prefetch(upcoming.rows[row] + column + at + kLine - 1);
    }
    Tile<Rows, Vectors> tile;
    tile.for_each([&](Vector& sum, int, Index) { sum = Vector{}; });
    const float* right = block.strip(column);
    const float* const unrolled_end = right + block.depth / 4 * 4 * width;
    const float* const end = right + block.depth * width;
    Index at = 0;
    while (right != unrolled_end) {
      __builtin_prefetch(*line, 0, 2);
      line += line < last_line;
      LINSTACK_UNROLL
      for (int j = 0; j < 4; ++j)
        tile.template add<kArePairs>(left, at + j * Step, right + j * width, Whole{});
      at += 4 * Step;
      right += 4 * width;
    }
    for (; right != end; at += Step, right += width)
      tile.template add<kArePairs>(left, at, right, Whole{});
    tile.finish(panel.sinks, column, last);
  }
  lookahead.next = line;
}

// panel x block, into the panel's sinks. `Step` is the panel's; above 1, its rows are interleaved.
template <int Step, bool kArePairs>
void sweep_packed(const Panel& panel, const Packed& block, const Upcoming& upcoming,
                  Lookahead& lookahead) {
  const Index whole = block.columns / kTileColumns * kTileColumns, rest = block.columns - whole;
  with_constant<kTileRows>(panel.count, [&](auto rows) {
    constexpr int kRows = decltype(rows)::value;
    if (whole)
      packed_tiles<kRows, kTileVectors, Step, kArePairs>(panel, block, {0, whole}, Whole{},
                                                         upcoming, lookahead);
    if (!rest) return;
    with_constant<kTileVectors>(ceil_div(rest, kLanes), [&](auto vectors) {
      packed_tiles<kRows, decltype(vectors)::value, Step, kArePairs>(
          panel, block, {whole, block.columns}, Partial{(rest - 1) % kLanes + 1}, upcoming,
          lookahead);
    });
  });
}

// A block that is read where it lies, because too few rows use it to repay packing.
struct InPlace {
  // So few rows at a time that the processor can follow each as a stream.
  static constexpr Index kBand = 8;
  Index depth, columns;
  const void* rows[kBlockDepth + 2 * kBand];
  alignas(64) float carried[kTileRows][kMaxColumns];

  // Call once the rows are set: the sweep prefetches two bands ahead.
  void seal(Index new_depth, Index new_columns) {
    depth = new_depth;
    columns = new_columns;
    std::fill_n(rows + depth, 2 * kBand, rows[depth - 1]);
  }
};

// Covers as many whole tiles from `column` on as fit, and returns the column after them.
template <class Storage, int Rows, int Vectors, class Part>
LINSTACK_INLINE Index in_place_tiles(const Panel& panel, InPlace& block, Range band, Index column,
                                     Index end, Part part) {
  constexpr Index width = Vectors * kLanes;
  const float* left[Rows];
  LINSTACK_UNROLL
  for (int row = 0; row < Rows; ++row) left[row] = panel.rows[row];
  const Index step = panel.step;
  for (; column + width <= end; column += width) {
    Tile<Rows, Vectors> tile;
    if (band.begin == 0) {
      tile.for_each([&](Vector& sum, int, Index) { sum = Vector{}; });
    } else {
      tile.for_each(
          [&](Vector& sum, int row, Index at) { sum = load(block.carried[row] + column + at); });
    }
    for (Index k = band.begin; k < band.end; ++k) {
      const auto row = [&](Index at) {
        return static_cast<const Storage*>(block.rows[at]) + column;
      };
      LINSTACK_UNROLL
      for (Index at = 0; at < width; at += 64 / sizeof(Storage))
        __builtin_prefetch(row(k + 2 * InPlace::kBand) + at, 0, 2);
      tile.template add<false>(left, k * step, row(k), part);
    }
    if (band.end == block.depth) {
      tile.finish(panel.sinks, column, part);
    } else {
      tile.for_each(
          [&](Vector& sum, int row, Index at) { store(block.carried[row] + column + at, sum); });
    }
  }
  return column;
}

template <class Storage, int Rows>
__attribute__((noinline)) void in_place_bands(const Panel& panel, InPlace& block) {
  constexpr int kVectors = Rows == 1 ? 8 : Rows == 2 ? 4 : kTileVectors;
  const Index columns = block.columns;
  const Index height = columns > 2 * kLine ? InPlace::kBand : block.depth;
  for (Index k = 0; k < block.depth; k += height) {
    const Range band{k, std::min(k + height, block.depth)};
    Index column = in_place_tiles<Storage, Rows, kVectors>(panel, block, band, 0, columns, Whole{});
    column = in_place_tiles<Storage, Rows, 1>(panel, block, band, column, columns, Whole{});
    if (column < columns)
      in_place_tiles<Storage, Rows, 1>(panel, block, band, column, column + kLanes,
                                       Partial{columns - column});
  }
}

template <class Storage>
void sweep_in_place(const Panel& panel, InPlace& block) {
  with_constant<kTileRows>(panel.count, [&](auto rows) {
    in_place_bands<Storage, decltype(rows)::value>(panel, block);
  });
}
