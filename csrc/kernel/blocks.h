// Block sizes, and the small records that the kernels pass around.
//
// Every product here is (a panel of up to six rows) x (a block of columns). The panel stays in L1
// while the block streams from L2. Rows are named by pointers, so gathering and scaling them is
// nearly free, and results are written in memory order.

constexpr int kTileRows = 6;
constexpr Index kTileColumns = kTileVectors * kLanes;
constexpr Index kBlockDepth = 256;
constexpr Index kLine = 16;          // floats in a cache line
constexpr Index kMaxColumns = 1024;  // of any block, packed or not
constexpr Index kPackedFloats = (kBlockDepth + 1) * (kBlockColumns + kLine);

// The size of each of the fewest near-equal blocks of at most `limit` that cover `size`.
inline Index even_block(Index size, Index limit, Index granule) {
  return size <= limit ? limit : round_up(ceil_div(size, ceil_div(size, limit)), granule);
}

// Sets part of a contiguous matrix to zero.
template <class Number>
void clear(Number* matrix, Index width, Range rows, Range columns) {
  if (columns.size() == width) {
    std::memset(matrix + rows.begin * width, 0, rows.size() * width * sizeof(Number));
  } else {
    for (Index row = rows.begin; row < rows.end; ++row)
      std::fill_n(matrix + row * width + columns.begin, columns.size(), Number{0});
  }
}

struct alignas(64) Constant {
  float values[kMaxColumns];
};

template <std::size_t... At>
constexpr Constant filled(float value, std::index_sequence<At...>) {
  return {{(static_cast<void>(At), value)...}};
}

constexpr Constant kOnes = filled(1, std::make_index_sequence<kMaxColumns>{});
constexpr Constant kZeros{};

// Where a row of results goes: target = result * scale + addend. An absent scale or addend points
// at a constant, which keeps branches out of the tile.
struct Sink {
  float* target;
  const float* scale;
  const float* addend;

  template <class Part>
  LINSTACK_INLINE void put(Index at, Vector result, Part part) const {
    part.put(target + at, result * part.get(scale + at) + part.get(addend + at));
  }

  LINSTACK_INLINE void put_all(Index first, const float* results, Index size) const {
    const Sink sink = *this;  // a copy, which the stores cannot alias
    for_each_vector(size, [&](Index at, auto part) LINSTACK_ALWAYS {
      sink.put(first + at, part.get(results + at), part);
    });
  }
};

LINSTACK_INLINE Sink overwrite(float* target) { return {target, kOnes.values, kZeros.values}; }

// The left side of a product: element (row, k) is rows[row][k * step].
struct Panel {
  int count;
  Index step;
  const float* rows[kTileRows];
  Sink sinks[kTileRows];
};

// Cache lines that later work will need. The tile asks for one every few steps, so that memory
// is read while the arithmetic runs.
struct Lookahead {
  static constexpr Index kCapacity = 6144;
  const float** next;
  const float** end;
  const float* lines[kCapacity + 1];

  void clear() {
    next = end = lines;
    *end = kZeros.values;
  }

  void add(Address row, Index size) {
    const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(row.as<char>());
    const std::uintptr_t stop = start + size * row.number_size();
    if (end - lines + size / kLine + 2 > kCapacity) return;
    const float** last = end;
    for (std::uintptr_t line = start & ~std::uintptr_t{63}; line < stop; line += 64)
      *last++ = reinterpret_cast<const float*>(line);
    *last = kZeros.values;
    end = last;
  }

  // Asks at once for the lines that a sweep with this many requests would not reach.
  void shorten_to(Index requests) {
    for (; end - next > requests; ++next) __builtin_prefetch(*next);
  }
};

// Calls body(std::integral_constant<int, count>) for a count from 1 to Max.
template <int Max, class Body>
LINSTACK_INLINE void with_constant(Index count, Body body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, body);
  }
  body(std::integral_constant<int, Max>{});
}
