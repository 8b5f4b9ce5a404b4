// SIMD vectors. Intrinsics stand only where the compilers have no plain way to say it.

#define LINSTACK_ALWAYS __attribute__((always_inline))
#define LINSTACK_INLINE inline LINSTACK_ALWAYS
// Goes before each short loop of fixed length. An array of vectors stays in registers only if all
// the loops over it are unrolled, and whether a compiler does that unasked depends on its settings.
#define LINSTACK_UNROLL _Pragma("GCC unroll 16")

constexpr int kLanes = LINSTACK_LANES;

typedef float Vector __attribute__((vector_size(4 * kLanes)));
typedef float Oct __attribute__((vector_size(32)));
typedef float Quad __attribute__((vector_size(16)));
typedef std::int32_t Integers __attribute__((vector_size(sizeof(Vector))));
typedef std::uint32_t Words __attribute__((vector_size(sizeof(Vector))));

template <class V>
struct __attribute__((packed, may_alias)) Unaligned {
  V value;
};

template <class V = Vector>
LINSTACK_INLINE V load(const float* source) {
  return reinterpret_cast<const Unaligned<V>*>(source)->value;
}

template <class V>
LINSTACK_INLINE void store(float* target, V value) {
  reinterpret_cast<Unaligned<V>*>(target)->value = value;
}

// Subtracting zero keeps every value, -0 too, and compiles to nothing.
LINSTACK_INLINE Vector splat(float value) { return value - Vector{}; }

#ifdef LINSTACK_X86_INTRINSICS
LINSTACK_INLINE __m256i first_of_eight(Index count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)),
                            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
#endif

// The first `count` lanes, then zeros. Memory past them is not touched.
template <class V = Vector>
LINSTACK_INLINE V load_first(const float* source, Index count) {
#ifdef LINSTACK_X86_INTRINSICS
  if constexpr (sizeof(V) == 32) {
    return _mm256_maskload_ps(source, first_of_eight(count));
  } else {
    return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1u << count) - 1), source);
  }
#else
  V value{};
  std::memcpy(&value, source, count * sizeof(float));
  return value;
#endif
}

LINSTACK_INLINE void store_first(float* target, Vector value, Index count) {
#if defined(LINSTACK_X86_INTRINSICS) && LINSTACK_LANES == 8
  _mm256_maskstore_ps(target, first_of_eight(count), value);
#elif defined(LINSTACK_X86_INTRINSICS)
  _mm512_mask_storeu_ps(target, static_cast<__mmask16>((1u << count) - 1), value);
#else
  std::memcpy(target, &value, count * sizeof(float));
#endif
}

constexpr float kLaneNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

LINSTACK_INLINE Words bit_of_each_lane() {
  return (Words{} + 1) << Words(__builtin_convertvector(load(kLaneNumbers), Integers));
}

// A bit for each lane in which a comparison holds.
LINSTACK_INLINE std::uint32_t bits_of_lanes(Integers holds) {
#if defined(LINSTACK_X86_INTRINSICS) && LINSTACK_LANES == 8
  return _mm256_movemask_ps(__m256(holds));
#elif defined(LINSTACK_X86_INTRINSICS)
  return _mm512_test_epi32_mask(__m512i(holds), __m512i(holds));
#else
  const Words bits = Words(holds) & bit_of_each_lane();
  std::uint32_t all = 0;
  LINSTACK_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) all += bits[lane];
  return all;
#endif
}

// Loop bodies are written once over these two: a whole vector, and the end of a row.
struct Whole {
  LINSTACK_INLINE Vector get(const float* source) const { return load(source); }
  LINSTACK_INLINE void put(float* target, Vector value) const { store(target, value); }
  LINSTACK_INLINE Vector only(Vector value) const { return value; }
};

struct Partial {
  Index count;
  LINSTACK_INLINE Vector get(const float* source) const { return load_first(source, count); }
  LINSTACK_INLINE void put(float* target, Vector value) const { store_first(target, value, count); }
  // `value`, with zeros in the lanes past the end.
  LINSTACK_INLINE Vector only(Vector value) const {
    return load(kLaneNumbers) < static_cast<float>(count) ? value : Vector{};
  }
};

template <class Body>
LINSTACK_INLINE void for_each_vector(Index size, Body body) {
  Index at = 0;
  for (; at + kLanes <= size; at += kLanes) body(at, Whole{});
  if (at < size) body(at, Partial{size - at});
}

// The same, but for whole vectors the body takes `Count` at a time: body(at, count, part).
template <int Count, class Body>
LINSTACK_INLINE void for_each_bundle(Index size, Body body) {
  Index at = 0;
  for (; at + Count * kLanes <= size; at += Count * kLanes)
    body(at, std::integral_constant<int, Count>{}, Whole{});
  for_each_vector(size - at, [&](Index offset, auto part) LINSTACK_ALWAYS {
    body(at + offset, std::integral_constant<int, 1>{}, part);
  });
}

// Four floats from each of rows[0], rows[4], rows[8] and so on, side by side.
LINSTACK_INLINE Vector load_quads(const float* const* rows, Index at) {
#if defined(LINSTACK_X86_INTRINSICS) && LINSTACK_LANES == 8
  return _mm256_insertf128_ps(_mm256_castps128_ps256(load<Quad>(rows[0] + at)),
                              load<Quad>(rows[4] + at), 1);
#elif defined(LINSTACK_X86_INTRINSICS)
  __m512 quads = _mm512_castps128_ps512(load<Quad>(rows[0] + at));
  quads = _mm512_insertf32x4(quads, load<Quad>(rows[4] + at), 1);
  quads = _mm512_insertf32x4(quads, load<Quad>(rows[8] + at), 2);
  return _mm512_insertf32x4(quads, load<Quad>(rows[12] + at), 3);
#else
  float lanes[kLanes];
  LINSTACK_UNROLL
  for (int lane = 0; lane < kLanes; lane += 4) store(lanes + lane, load<Quad>(rows[lane] + at));
  return load(lanes);
#endif
}

LINSTACK_INLINE Vector load_into_each_quad(const float* source) {
#if defined(LINSTACK_X86_INTRINSICS) && LINSTACK_LANES == 8
  return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(source));
#elif defined(LINSTACK_X86_INTRINSICS)
  return _mm512_maskz_broadcast_f32x4(0xffff, load<Quad>(source));
#else
  const float* rows[kLanes];
  std::fill_n(rows, kLanes, source);
  return load_quads(rows, 0);
#endif
}

// Keeps the compiler from adding the parts of an address anew in each load, which costs Intel's
// processors a second operation.
LINSTACK_INLINE const float* in_a_register(const float* address) {
  asm("" : "+r"(address));
  return address;
}

// Makes the compiler finish these sums here. GCC would otherwise gather the additions of each sum,
// which wait for each other, and keep the other sums waiting behind them.
template <int Count>
LINSTACK_INLINE void in_this_order([[maybe_unused]] Vector (&sums)[Count]) {
#ifdef LINSTACK_X86_INTRINSICS
  LINSTACK_UNROLL
  for (int at = 0; at < Count; ++at) asm volatile("" : "+v"(sums[at]));
#endif
}

// Within each quad, picks four of the eight floats of a (0 to 3) and b (4 to 7).
template <int... Picks>
struct QuadShuffle {
  static constexpr int kPicks[4] = {Picks...};

  template <int... Lane>
  static LINSTACK_INLINE Vector apply(Vector a, Vector b, std::integer_sequence<int, Lane...>) {
#define LINSTACK_SOURCE (Lane / 4 * 4 + kPicks[Lane % 4] % 4 + kPicks[Lane % 4] / 4 * kLanes)
#ifdef __clang__
    return __builtin_shufflevector(a, b, LINSTACK_SOURCE...);
#else
    typedef int Sources __attribute__((vector_size(sizeof(Vector))));
    return __builtin_shuffle(a, b, Sources{LINSTACK_SOURCE...});
#endif
#undef LINSTACK_SOURCE
  }
};

template <int... Picks>
LINSTACK_INLINE Vector shuffle(Vector a, Vector b) {
  return QuadShuffle<Picks...>::apply(a, b, std::make_integer_sequence<int, kLanes>{});
}

// Transposes the 4 x 4 block that the four vectors hold in each quad.
LINSTACK_INLINE void transpose_quads(Vector (&v)[4]) {
  const Vector low01 = shuffle<0, 4, 1, 5>(v[0], v[1]), high01 = shuffle<2, 6, 3, 7>(v[0], v[1]);
  const Vector low23 = shuffle<0, 4, 1, 5>(v[2], v[3]), high23 = shuffle<2, 6, 3, 7>(v[2], v[3]);
  v[0] = shuffle<0, 1, 4, 5>(low01, low23);
  v[1] = shuffle<2, 3, 6, 7>(low01, low23);
  v[2] = shuffle<0, 1, 4, 5>(high01, high23);
  v[3] = shuffle<2, 3, 6, 7>(high01, high23);
}

LINSTACK_INLINE Vector square_roots(Vector values) {
#if defined(LINSTACK_X86_INTRINSICS) && LINSTACK_LANES == 8
  return _mm256_sqrt_ps(values);
#elif defined(LINSTACK_X86_INTRINSICS)
  return _mm512_maskz_sqrt_ps(0xffff, values);
#elif defined(__aarch64__) && LINSTACK_LANES == 4
  return Vector(vsqrtq_f32(float32x4_t(values)));
#else
  LINSTACK_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = __builtin_sqrtf(values[lane]);
  return values;
#endif
}

LINSTACK_INLINE Quad sum_quads(Vector value) {
  Quad sum = {value[0], value[1], value[2], value[3]};
  LINSTACK_UNROLL
  for (int at = 4; at < kLanes; at += 4)
    sum += Quad{value[at], value[at + 1], value[at + 2], value[at + 3]};
  return sum;
}

LINSTACK_INLINE float sum_lanes(Vector value) {
  const Quad sum = sum_quads(value);
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

LINSTACK_INLINE Quad sum_lanes_of_four(Vector a, Vector b, Vector c, Vector d) {
  const Vector ab = shuffle<0, 4, 1, 5>(a, b) + shuffle<2, 6, 3, 7>(a, b);
  const Vector cd = shuffle<0, 4, 1, 5>(c, d) + shuffle<2, 6, 3, 7>(c, d);
  return sum_quads(shuffle<0, 1, 4, 5>(ab, cd) + shuffle<2, 3, 6, 7>(ab, cd));
}
