// bfloat16 in vectors: widened to floats, or in pairs.
//
// A pair is two neighbours along a product's depth. It takes the room of one float, so packed
// blocks and tiles hold pairs just as they hold floats, for twice the depth.

#ifdef LINSTACK_MULTIPLIES_PAIRS
constexpr bool kMultipliesPairs = true;
#else
constexpr bool kMultipliesPairs = false;
#endif

typedef std::uint16_t Halves __attribute__((vector_size(sizeof(Vector) / 2)));

template <class V>
LINSTACK_INLINE V load_bits(const void* source) {
  return reinterpret_cast<const Unaligned<V>*>(source)->value;
}

LINSTACK_INLINE Vector widened(Halves halves) {
#if defined(LINSTACK_X86_INTRINSICS) && LINSTACK_LANES == 8
  return Vector(Words(_mm256_cvtepu16_epi32(__m128i(halves))) << 16);
#elif defined(LINSTACK_X86_INTRINSICS)
  return Vector(Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(halves))) << 16);
#else
  return Vector(__builtin_convertvector(halves, Words) << 16);
#endif
}

#if defined(LINSTACK_X86_INTRINSICS) && defined(LINSTACK_MULTIPLIES_PAIRS)
// This instruction rounds as the code below does, except that a subnormal number becomes zero.
LINSTACK_INLINE Halves to_bfloat16(Vector value) { return Halves(_mm512_cvtneps_pbh(value)); }
LINSTACK_INLINE Words rounded(Vector value) { return Words(widened(to_bfloat16(value))); }
#else
// The upper half of each word is the nearest bfloat16. The lower half is of no use.
LINSTACK_INLINE Words rounded(Vector value) {
  const Words bits = Words(value);
  return value == value ? bits + 0x7fff + (bits >> 16 & 1) : Words{} + 0x7fc00000;
}

LINSTACK_INLINE Halves to_bfloat16(Vector value) {
  return __builtin_convertvector(rounded(value) >> 16, Halves);
}
#endif

// These extend `Whole` and `Partial` to either storage.
template <class Part>
LINSTACK_INLINE Vector get(Part part, const float* source) {
  return part.get(source);
}

LINSTACK_INLINE Vector get(Whole, const Bfloat* source) {
  return widened(load_bits<Halves>(source));
}

// Only AVX-512 has masks for 16-bit lanes. Elsewhere an odd last number goes by itself.
LINSTACK_INLINE Vector get(Partial part, const Bfloat* source) {
#if defined(LINSTACK_X86_INTRINSICS) && LINSTACK_LANES == 16
  const __m512i halves = _mm512_maskz_loadu_epi16((1u << part.count) - 1, source);
  return widened(load_bits<Halves>(&halves));
#else
  const Oct pairs = load_first<Oct>(reinterpret_cast<const float*>(source), part.count / 2);
  const Vector last = splat(linstack::widened(source[part.count - 1]));
  const Vector others = widened(load_bits<Halves>(&pairs));
  return load(kLaneNumbers) == static_cast<float>(part.count - 1) ? last : others;
#endif
}

LINSTACK_INLINE void put(Whole, Bfloat* target, Vector value) {
  reinterpret_cast<Unaligned<Halves>*>(target)->value = to_bfloat16(value);
}

LINSTACK_INLINE void put(Partial part, Bfloat* target, Vector value) {
  const Halves halves = to_bfloat16(value);
#if defined(LINSTACK_X86_INTRINSICS) && LINSTACK_LANES == 16
  _mm512_mask_storeu_epi16(target, (1u << part.count) - 1, _mm512_castsi256_si512(__m256i(halves)));
#else
  Vector pairs{};
  std::memcpy(&pairs, &halves, sizeof halves);
  store_first(reinterpret_cast<float*>(target), pairs, part.count / 2);
  target[part.count - 1].bits = halves[part.count - 1];
#endif
}

// These take the storage from the address.
template <class Part, class Pointer>
LINSTACK_INLINE Vector get_at(Part part, Pointer source) {
  return source.is_bfloat16() ? get(part, Address(source).as<Bfloat>()) : part.get(source.floats());
}

template <class Part, class Pointer>
LINSTACK_INLINE void put_at(Part part, Pointer target, Vector value) {
  target.is_bfloat16() ? put(part, Address(target).as<Bfloat>(), value)
                       : part.put(target.floats(), value);
}

LINSTACK_INLINE void round_row(Address target, const float* row, Index size) {
  for_each_vector(size, [&](Index at, auto part) LINSTACK_ALWAYS {
    put(part, target.as<Bfloat>() + at, part.get(row + at));
  });
}

LINSTACK_INLINE Vector first_of(Vector pairs) { return Vector(Words(pairs) << 16); }
LINSTACK_INLINE Vector second_of(Vector pairs) { return Vector(Words(pairs) & 0xffff0000); }

// Both must hold bfloat16 numbers in the upper halves of their words.
LINSTACK_INLINE Vector paired(Words first, Words second) {
  return Vector(first >> 16 | (second & 0xffff0000));
}

// The element at `source` in every lane. No arithmetic touches it, because it may be a pair.
template <bool kIsPair>
LINSTACK_INLINE Vector splat_element(const float* source) {
  if constexpr (kIsPair) return Vector(Words{} + load_bits<std::uint32_t>(source));
  return splat(*source);
}

template <bool kArePairs>
LINSTACK_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
  if constexpr (!kArePairs) return sum + a * b;
#if defined(LINSTACK_X86_INTRINSICS) && defined(LINSTACK_MULTIPLIES_PAIRS)
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#else
  // The order is that of vdpbf16ps. It also takes subnormal numbers for zero, and this does not.
  return (sum + second_of(a) * second_of(b)) + first_of(a) * first_of(b);
#endif
}
