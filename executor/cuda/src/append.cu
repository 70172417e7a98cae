// Writes new rows into a cache. The walk's tensors are the result, the new rows, the positions, and then whatever else a
// kernel needs. Where the rows go follows `geometry::Appending`.

template <class A> DEVICE i64 first_row(const A& a, i64 entry) {
    i64 position = a.positions[entry];
    return !a.ends ? position : position > a.rows ? position - a.rows : 0;
}

template <class A> DEVICE bool fits(const A& a, i64 start) {
    return start >= 0 && start <= a.held && start + a.rows <= a.length;
}

// Whichever thread gets here first, the position that it reports is the one at which the CPU's kernel stops.
template <class A> DEVICE void report_first_position(const A& a) {
    i64 entry = 0;
    while (fits(a, first_row(a, entry))) entry++;
    i64 start = first_row(a, entry);
    if (!claim_flag(a, start > a.held ? Fault::gap : Fault::overflow)) return;
    a.flag[2] = u64(start);
    a.flag[3] = start > a.held ? a.held : a.rows;
    a.flag[4] = a.length;
}

// A thread for each element of the new rows. The old ones are in the result already.
KERNEL append_in_place(const A& a) {
    i64 position = thread_number();
    if (position >= a.count) return;
    auto at = a.walk(position);
    i64 start = first_row(a, at[2]);
    if (!fits(a, start)) return report_first_position(a);
    a.y[at[0] + start * a.result_step] = a.x[at[1]];
}

// A thread for each element of the result. Tensor 3 is the cache, and tensor 4 counts rows.
KERNEL append(const A& a) {
    i64 position = thread_number();
    if (position >= a.count) return;
    auto at = a.walk(position);
    i64 start = first_row(a, at[2]), row = at[4];
    a.y[at[0]] = 0;
    if (!fits(a, start)) return report_first_position(a);
    if (row >= start && row < start + a.rows) a.y[at[0]] = a.x[at[1] + (row - start) * a.row_step];
    else if (row < start || (row < a.held && !a.ends)) a.y[at[0]] = a.cache[at[3]];
}
