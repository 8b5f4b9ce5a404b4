// One step of AdamW or SGD, in one pass over memory.

LINSTACK_INLINE void update_by_adamw(const Update u) {
  for_each_vector(u.count, [&](Index at, auto part) LINSTACK_ALWAYS {
    const Vector gradient = part.get(u.gradient + at);
    const Vector mean = u.beta1 * part.get(u.mean + at) + u.one_less_beta1 * gradient;
    const Vector mean_square =
        u.beta2 * part.get(u.mean_square + at) + u.one_less_beta2 * gradient * gradient;
    const Vector change = u.rate * mean / (square_roots(mean_square) * u.root_correction + u.eps);
    part.put(u.mean + at, mean);
    part.put(u.mean_square + at, mean_square);
    part.put(u.values + at, u.decay * part.get(u.values + at) - change);
  });
}

LINSTACK_INLINE void update_by_sgd(const Update u) {
  for_each_vector(u.count, [&](Index at, auto part) LINSTACK_ALWAYS {
    const Vector values = part.get(u.values + at);
    Vector direction = part.get(u.gradient + at) + u.decay * values;
    if (u.mean) part.put(u.mean + at, direction += u.beta1 * part.get(u.mean + at));
    part.put(u.values + at, values - u.rate * direction);
  });
}

void update_task(const Update& update) {
  update.rule == Update::Rule::kAdamW ? update_by_adamw(update) : update_by_sgd(update);
}
