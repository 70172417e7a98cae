// The products that cuBLASLt does not take, with a thread for each element of the result.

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
