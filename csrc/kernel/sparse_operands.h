// What the two ways to skip zeros have in common: how they read a factor, and where their sums go.
//
// Both multiply a left factor of up to 256 rows, which has the zeros, by one panel of the right
// factor at a time. The panel is so small that it stays in L1, and the sums are carried from one
// panel to the next one below it.

constexpr Index kSparseRows = 256;
constexpr Index kPanelFloats = 6144;
// Panels are cut at multiples of this many columns. Eight units keep two multipliers busy.
constexpr Index kUnit = std::max(kLanes, 8);
constexpr int kUnitVectors = kUnit / kLanes, kFewestUnits = 8, kMostUnits = 12;

// Numbers that lie evenly spaced in memory. They are multiplied by a scale, if there is one.
struct Line {
  Address start;
  const float* scale;
};

// One factor of a product, line by line as it lies in memory.
struct Factor {
  bool runs_along_depth;  // If not, there is a line for each step of the depth.
  Index stride;           // Within a line.
  const Line* lines;      // If this is null, they lie `spacing` apart from `first` on.
  Address first;
  Index spacing;
  Index skipped = 0;  // So many numbers of each line come before the factor.

  LINSTACK_INLINE Address at(Index line, Index position) const {
    return (lines ? lines[line].start : first + line * spacing) + (skipped + position) * stride;
  }

  LINSTACK_INLINE const float* read(Index line, Range part, float* buffer) const {
    const float* scale = lines ? lines[line].scale : nullptr;
    return contiguous(at(line, part.begin), stride, part.size(),
                      scale ? scale + skipped + part.begin : nullptr, buffer);
  }
};

struct LineBuffers {
  alignas(64) float lines[kLanes][kBlockDepth + kLine];
};

// Makes each of some lines, from `first` on, a column of `block`.
__attribute__((noinline)) void pack_lines_as_columns(const Factor factor, Index first, Range part,
                                                     Flat block, Index ahead,
                                                     LineBuffers& buffers) {
  pack_columns<false>(block, ahead, [&](Index column, int lane) LINSTACK_ALWAYS {
    return factor.read(first + column, part, buffers.lines[lane]);
  });
}

// Copies part of a right factor into `panel`.
__attribute__((noinline)) void pack_panel(const Factor right, Range depth, Range columns,
                                          Flat panel, LineBuffers& buffers) {
  if (right.runs_along_depth) {
    pack_lines_as_columns(right, columns.begin, depth, panel, 0, buffers);
  } else {
    for (Index k = 0; k < panel.depth; ++k) {
      const float* line = right.read(depth.begin + k, columns, buffers.lines[0]);
      for_each_vector(panel.columns, [&](Index at, auto part) LINSTACK_ALWAYS {
        store(panel[k] + at, part.get(line + at));
      });
    }
  }
  for (Index at = round_up(panel.columns, kLanes); at < panel.stride; at += kLanes)
    for (Index k = 0; k < panel.depth; ++k) store(panel[k] + at, Vector{});
}

// Finds the largest magnitude among some vectors, or a NaN if there is one.
class Largest {
 public:
  LINSTACK_INLINE Vector note(Vector values) {
    const Integers bits = Integers(values) & 0x7fffffff;
    bits_ = bits > bits_ ? bits : bits_;
    return values;
  }

  LINSTACK_INLINE float magnitude() const {
    std::int32_t bits = 0;
    LINSTACK_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) bits = std::max(bits, bits_[lane]);
    return load_bits<float>(&bits);
  }

 private:
  Integers bits_{};
};

inline bool is_finite(Flat panel) {
  Largest largest;
  LINSTACK_UNROLL
  for (Index at = 0; at < panel.depth * panel.stride; at += kLanes)
    largest.note(load(panel.data + at));
  return largest.magnitude() < kInfinity;
}

// Where one sweep over the rows takes its sums from, and where it leaves them.
struct Sums {
  float* carried;     // A row for each row of the left factor, as wide as the sweep.
  bool is_first;      // The sums start at zero.
  const Sink* sinks;  // If this is set, they end in these and not in `carried`.
  Index column;       // Of the sinks.
};

// Calls add(row, sums) for each row. Loads limit a sweep, so this loop has few and no branches.
template <int Vectors, int kRequests, bool kToSinks, class Add>
__attribute__((noinline)) void sweep_rows(Index rows, const Sums into, Lookahead& lookahead,
                                          Add add) {
  constexpr Index width = Vectors * kLanes;
  lookahead.shorten_to(rows * kRequests);
  const float* const* line = lookahead.next;
  const float* const* const last_line = lookahead.end;
  const float* from = into.is_first ? kZeros.values : into.carried;
  const Index from_stride = into.is_first ? 0 : width;
  for (Index row = 0; row < rows; ++row, from += from_stride) {
    Vector sums[Vectors];
    LINSTACK_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[v] = load(from + v * kLanes);
    if (line < last_line) {
      LINSTACK_UNROLL
      for (int request = 0; request < kRequests; ++request, line += line < last_line)
        __builtin_prefetch(*line, 0, 2);
    }
    if constexpr (kToSinks) {
      const float* later = into.sinks[std::min(row + 4, rows - 1)].target + into.column;
      LINSTACK_UNROLL
      for (Index at = 0; at < width; at += kLine) __builtin_prefetch(later + at);
    }
    add(row, sums);
    if constexpr (kToSinks) {
      const Sink sink = into.sinks[row];
      LINSTACK_UNROLL
      for (int v = 0; v < Vectors; ++v) sink.put(into.column + v * kLanes, sums[v], Whole{});
    } else {
      LINSTACK_UNROLL
      for (int v = 0; v < Vectors; ++v) store(into.carried + row * width + v * kLanes, sums[v]);
    }
  }
}
