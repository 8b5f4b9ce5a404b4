// One loop for the steps that most often lie between two products. Each of them may be left out:
//
//   y = dropout(relu(x * scale + shift)) * last_scale
//
// They are so cheap that the backward pass repeats them in registers.

struct Gate {
  Affine first;
  bool has_relu;
  const Step* dropout;  // It has a mask.
  Index number;         // That of the first row, as in `drop_by_seed`.
  Affine last;          // It has no shift.
};

// A gate on a few rows, with its choices as constants.
template <int Rows, int Choices>
struct GatedRows {
  static constexpr int kRows = Rows;
  static constexpr bool kHasScales = Choices & 1, kHasRelu = Choices & 2, kDrops = Choices & 4;
  static constexpr bool kReadsX = kHasScales || kHasRelu;
  MaskedRow masks[Rows];

  LINSTACK_INLINE GatedRows(const Gate& gate, Index first, Index width) {
    if constexpr (kDrops) {
      const Step& step = *gate.dropout;
      LINSTACK_UNROLL
      for (int row = 0; row < Rows; ++row)
        masks[row] = {step.mask, (gate.number + (first + row) * step.row_spacing) * width,
                      survivors_factor(step.number)};
    }
  }

  static LINSTACK_INLINE Vector scaled(Vector x, Vector scale) {
    return kHasScales ? x * scale : x;
  }
  static LINSTACK_INLINE Vector relu(Vector x) { return kHasRelu ? (x < 0.f ? Vector{} : x) : x; }
  static LINSTACK_INLINE Vector through_relu(Vector gradient, Vector x) {
    return kHasRelu ? (x <= 0.f ? Vector{} : gradient) : gradient;
  }
  LINSTACK_INLINE Vector factors(int row, Index at) const {
    return kDrops ? masks[row].factors(at) : splat(1);
  }
};

template <int Choices, class Body>
LINSTACK_INLINE void for_gated_rows(const Area& area, const Gate& gate, Body body) {
  Index row = 0;
  for (; row + 4 <= area.rows; row += 4) body(row, GatedRows<4, Choices>(gate, row, area.width));
  for (; row < area.rows; ++row) body(row, GatedRows<1, Choices>(gate, row, area.width));
}

// Calls body(first row, GatedRows) for all rows of the area.
template <class Body>
LINSTACK_INLINE void for_gated_rows(const Area& area, const Gate& gate, Body body) {
  const bool has_scales = gate.first.scale || gate.last.scale;
  const int choices = has_scales + 2 * gate.has_relu + 4 * !!gate.dropout;
  with_constant<8>(choices + 1, [&](auto constant) LINSTACK_ALWAYS {
    for_gated_rows<decltype(constant)::value - 1>(area, gate, body);
  });
}

__attribute__((noinline)) void gate_forward(Area area, Strip y, Strip x, Gate gate) {
  for_gated_rows(area, gate, [&](Index first, auto rows) LINSTACK_ALWAYS {
    using Gated = decltype(rows);
    area.along<Gated::kRows>(first, [&](Index at, auto part) LINSTACK_ALWAYS {
      const Vector scale = gate.first.scale_at(at, part), shift = gate.first.shift_at(at, part);
      const Vector last_scale = gate.last.scale_at(at, part);
      LINSTACK_UNROLL
      for (int row = 0; row < Gated::kRows; ++row) {
        const Vector shifted = Gated::scaled(part.get(x[first + row] + at), scale) + shift;
        const Vector gated = Gated::relu(shifted) * rows.factors(row, at);
        part.put(y[first + row] + at, Gated::scaled(gated, last_scale));
      }
    });
  });
}

// If there is a y, it gets the forward result. x is read only for that, a scale or a ReLU.
__attribute__((noinline)) void gate_backward(Area area, Strip dx, Strip dy, Strip x, Strip y,
                                             Gate gate) {
  for_gated_rows(area, gate, [&](Index first, auto rows) LINSTACK_ALWAYS {
    using Gated = decltype(rows);
    area.along<Gated::kRows>(first, [&](Index at, auto part) LINSTACK_ALWAYS {
      const Vector scale = gate.first.scale_at(at, part), shift = gate.first.shift_at(at, part);
      const Vector last_scale = gate.last.scale_at(at, part);
      Vector for_scale{}, for_shift{}, for_last_scale{};
      LINSTACK_UNROLL
      for (int row = 0; row < Gated::kRows; ++row) {
        const Vector input = Gated::kReadsX || y.data ? part.get(x[first + row] + at) : Vector{};
        const Vector shifted = Gated::scaled(input, scale) + shift, factors = rows.factors(row, at);
        const Vector gated = Gated::relu(shifted) * factors, above = part.get(dy[first + row] + at);
        const Vector gradient =
            Gated::through_relu(Gated::scaled(above, last_scale) * factors, shifted);
        for_shift += gradient;
        if constexpr (Gated::kHasScales)
          for_scale += gradient * input, for_last_scale += above * gated;
        if (y.data) part.put(y[first + row] + at, Gated::scaled(gated, last_scale));
        part.put(dx[first + row] + at, Gated::scaled(gradient, scale));
      }
      gate.first.add(at, for_scale, for_shift);
      if constexpr (Gated::kHasScales) gate.last.add(at, for_last_scale, Vector{});
    });
  });
}
