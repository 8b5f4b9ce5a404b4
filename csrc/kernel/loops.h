// Loops for the shapes that the tile fits badly: few rows, few outputs, or few inputs.

// Dot products of `Rows` rows with `Columns` (1 or 4) columns, all contiguous along the depth.
// In pairs, the rows hold pairs, the columns are read as such, and the depth counts pairs.
template <int Rows, int Columns, bool kInPairs, class Storage>
LINSTACK_INLINE void dots(const float* const* rows, const Sink* sinks, const Storage* columns,
                          Index stride, Index column, Index depth) {
  Vector sums[Rows][Columns] = {};
  const Storage* first = columns + column * stride;
  for_each_vector(depth, [&](Index k, auto part) LINSTACK_ALWAYS {
    Vector left[Rows];
    LINSTACK_UNROLL
    for (int row = 0; row < Rows; ++row) left[row] = part.get(rows[row] + k);
    LINSTACK_UNROLL
    for (int c = 0; c < Columns; ++c) {
      const Storage* source = first + c * stride + (kInPairs ? 2 * k : k);
      if constexpr (Columns > 1) __builtin_prefetch(source + Columns * stride);
      const Vector right =
          kInPairs ? part.get(reinterpret_cast<const float*>(source)) : get(part, source);
      LINSTACK_UNROLL
      for (int row = 0; row < Rows; ++row)
        sums[row][c] = multiply_add<kInPairs>(left[row], right, sums[row][c]);
    }
  });
  LINSTACK_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const Sink& sink = sinks[row];
    const Vector* sum = sums[row];
    if constexpr (Columns == 1) {
      sink.target[column] = sum_lanes(sum[0]) * sink.scale[column] + sink.addend[column];
    } else {
      const Quad result = sum_lanes_of_four(sum[0], sum[1], sum[2], sum[3]);
      store(sink.target + column,
            result * load<Quad>(sink.scale + column) + load<Quad>(sink.addend + column));
    }
  }
}

template <int Rows, bool kInPairs, class Storage>
__attribute__((noinline)) void dot_rows(const Panel& panel, const Storage* columns, Index stride,
                                        Index count, Index depth) {
  // 3 x 4 sums fill 16 registers, and 5 x 4 fill 32.
  constexpr int kUpper = Rows > (kTileVectors > 2 ? 5 : 3) ? (Rows + 1) / 2 : Rows;
  Index column = 0;
  for (; column + 4 <= count; column += 4) {
    dots<kUpper, 4, kInPairs>(panel.rows, panel.sinks, columns, stride, column, depth);
    if constexpr (Rows > kUpper)
      dots<Rows - kUpper, 4, kInPairs>(panel.rows + kUpper, panel.sinks + kUpper, columns, stride,
                                       column, depth);
  }
  for (; column < count; ++column)
    dots<Rows, 1, kInPairs>(panel.rows, panel.sinks, columns, stride, column, depth);
}

// panel x `count` contiguous columns that lie `stride` apart, into the panel's sinks.
template <bool kInPairs, class Storage>
void sweep_dots(const Panel& panel, const Storage* columns, Index stride, Index count,
                Index depth) {
  with_constant<kTileRows>(panel.count, [&](auto rows) {
    dot_rows<decltype(rows)::value, kInPairs>(panel, columns, stride, count, depth);
  });
}

constexpr int kShallowDepth = 4;

// Evenly spaced rows with one input scale, one output scale and evenly spaced addends.
struct ShallowRows {
  Index count;
  const float* x;
  Index x_stride, x_column_stride;
  const float* input_scale;
  Sink sink;
  Index target_stride, addend_stride;
};

// rows x weights, for a depth so small that the time goes into writing the result.
template <int Depth>
__attribute__((noinline)) void shallow_rows(const ShallowRows& given, const float* const* weights,
                                            Index columns) {
  const ShallowRows rows = given;  // a copy, which the stores below cannot alias
  const float* right[Depth];
  float scales[Depth];
  LINSTACK_UNROLL
  for (int k = 0; k < Depth; ++k) right[k] = weights[k], scales[k] = rows.input_scale[k];

  if (columns < 4) {  // a vector would be mostly padding
    for (Index column = 0; column < columns; ++column) {
      float factors[Depth];
      LINSTACK_UNROLL
      for (int k = 0; k < Depth; ++k) factors[k] = right[k][column];
      const float scale = rows.sink.scale[column];
      for (Index row = 0; row < rows.count; ++row) {
        float sum = 0;
        LINSTACK_UNROLL
        for (int k = 0; k < Depth; ++k)
          sum += rows.x[row * rows.x_stride + k * rows.x_column_stride] * scales[k] * factors[k];
        rows.sink.target[row * rows.target_stride + column] =
            sum * scale + rows.sink.addend[row * rows.addend_stride + column];
      }
    }
    return;
  }
  for (Index row = 0; row < rows.count; ++row) {
    Vector left[Depth];
    LINSTACK_UNROLL
    for (int k = 0; k < Depth; ++k)
      left[k] = splat(rows.x[row * rows.x_stride + k * rows.x_column_stride] * scales[k]);
    const Sink sink{rows.sink.target + row * rows.target_stride, rows.sink.scale,
                    rows.sink.addend + row * rows.addend_stride};
    for_each_vector(columns, [&](Index at, auto part) LINSTACK_ALWAYS {
      __builtin_prefetch(sink.target + 4 * rows.target_stride + at, 1);
      Vector sum = left[0] * part.get(right[0] + at);
      LINSTACK_UNROLL
      for (int k = 1; k < Depth; ++k) sum += left[k] * part.get(right[k] + at);
      sink.put(at, sum, part);
    });
  }
}
