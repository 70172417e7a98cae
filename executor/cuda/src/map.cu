// Kernels that give each element a thread, and need nothing but its position.

// Tensor 0 of the walk is the result, and `value` reads the others.
KERNEL map(const A& a) {
    i64 position = thread_number();
    if (position >= a.count) return;
    auto at = a.walk(position);
    store(a.y[at[0]], a.value(at));
}

KERNEL range(const A& a) {
    i64 position = thread_number();
    if (position < a.count) store(a.y[position], op_add(a.start, op_mul(a.step, decltype(a.step)(position))));
}

KERNEL rotate_pairs(const A& a) {
    i64 position = thread_number();
    if (position >= a.count) return;
    i64 column = position % a.width;
    auto at = a.rows(position / a.width);
    auto x = a.x + at[0];
    f32 value = x[column];
    if (column < 2 * a.pairs) {
        bool is_second = a.interleaved ? column % 2 == 1 : column >= a.pairs;
        i64 pair = a.interleaved ? column / 2 : column % a.pairs;
        i64 distance = a.interleaved ? 1 : a.pairs;
        f32 partner = is_second ? f32(x[column - distance]) : -f32(x[column + distance]);
        value = f32(a.cosines[at[1] + pair]) * value + f32(a.sines[at[2] + pair]) * partner;
    }
    a.y[position] = value;
}

DEVICE u64 split_mix(u64 key, u64 counter) {
    u64 bits = key + (counter + 1) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebull;
    return bits ^ (bits >> 31);
}

DEVICE f32 share(u64 bits) { return f32(bits >> 40) / 16777216.0f; }

// The functions are computed in f64 and rounded, to come as close as can be to the host's.
KERNEL random_values(const A& a) {
    i64 position = thread_number();
    if (position >= a.count) return;
    u64 bits = split_mix(split_mix(split_mix(a.seed, 0), a.stream), a.normal ? position / 2 : position);
    f32 value = share(bits);
    if (a.normal) {
        f64 angle = 6.2831855f * share(bits << 24);
        value = sqrt(-2.0f * f32(log(f64(1.0f - value)))) * f32(position % 2 ? sin(angle) : cos(angle));
    }
    a.y[position] = value;
}

KERNEL shape(const A& a) {
    if (thread_number() < a.count) a.y[thread_number()] = a.sizes[thread_number()];
}
