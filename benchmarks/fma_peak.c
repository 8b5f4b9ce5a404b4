/* Multiply-adds and nothing else, on the widest vectors that the compiler's target has. */
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#if defined(__aarch64__)
#define CHAINS 24
#else
#define CHAINS 12
#endif

typedef float Vector __attribute__((vector_size(4 * LANES)));
volatile float unknown = 0.5f;

/* Returns the number of floating-point operations done. */
double spin(long steps) {
  const Vector factor = unknown - (Vector){0}, addend = unknown - (Vector){0};
  Vector sums[CHAINS];
  for (int chain = 0; chain < CHAINS; ++chain) sums[chain] = factor * (float)chain;
  for (long step = 0; step < steps; ++step)
    for (int chain = 0; chain < CHAINS; ++chain) sums[chain] = sums[chain] * factor + addend;
  Vector total = {0};
  for (int chain = 0; chain < CHAINS; ++chain) total += sums[chain];
  float sum = 0;
  for (int lane = 0; lane < LANES; ++lane) sum += total[lane];
  return sum > 0 ? 2.0 * LANES * CHAINS * steps : 0;
}
