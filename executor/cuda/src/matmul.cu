// What products need beside cuBLASLt.

// For those that it does not take, with a thread for each element of the result.
KERNEL matmul(const A& a) {
    using Total = typename A::Total;
    i64 position = thread_number();
    if (position >= a.count) return;
    auto at = a.walk(position);
    Total total = 0;
    for (i64 step = 0; step < a.depth; step++) {
        Total left = widen(a.left[at[0] + step * a.left_step]), right = widen(a.right[at[1] + step * a.right_step]);
        total = op_add(total, op_mul(left, right));
    }
    store(a.y[position], total);
}

// Writes the weights that codes stand for, one column after another. A run's scale and zero point are `[runs, columns]`.
KERNEL decode(const A& a) {
    i64 position = thread_number();
    if (position >= a.count) return;
    constexpr int PER_BYTE = 8 / A::BITS;
    i64 column = position / a.depth, step = position % a.depth;
    int byte = a.codes[column * a.column_bytes + step / PER_BYTE];
    int code = (byte >> (step % PER_BYTE * A::BITS)) % (1 << A::BITS);
    i64 run = step / a.run * a.columns + column;
    a.y[position] = (f32(code) - f32(a.zeros[a.has_one_zero ? 0 : run])) * f32(a.scales[run]);
}
