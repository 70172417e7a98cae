// Gathers and scatters. A lookup is DEPTH indices in a row, each along one axis of the data.

struct Indexed { i64 axis, length, stride; };

// The index from the start, or -1 if it is out of range.
template <class I> DEVICE i64 resolve(I given, i64 length) {
    i64 index = i64(widen(given));
    if (index < 0 && !is_same<I, u64>) index += length;
    return index >= 0 && index < length ? index : -1;
}

// Whichever thread gets here first, the index that it reports is the one at which the CPU's kernel stops.
template <class A> DEVICE void report_first_index(const A& a) {
    if (!claim_flag(a, is_same<decltype(widen(*a.indices)), u64> ? Fault::unsigned_index : Fault::signed_index)) return;
    UNROLL for (int depth = 0; depth < A::DEPTH; depth++) {
        for (i64 lookup = 0; lookup < a.lookups; lookup++) {
            auto given = a.indices[lookup * A::DEPTH + depth];
            if (resolve(given, a.indexed[depth].length) >= 0) continue;
            a.flag[2] = u64(widen(given));
            a.flag[3] = a.indexed[depth].axis;
            a.flag[4] = a.indexed[depth].length;
            return;
        }
    }
}

// Where in the data a position of the walk leads, or -1. The walk's tensors are the data and the indices.
template <class A> DEVICE i64 look_up(const A& a, i64 position) {
    auto at = a.walk(position);
    i64 offset = at[0];
    bool is_inside = true;
    UNROLL for (int depth = 0; depth < A::DEPTH; depth++) {
        i64 index = resolve(a.indices[at[1] + depth], a.indexed[depth].length);
        is_inside = is_inside && index >= 0;
        offset += index * a.indexed[depth].stride;
    }
    if (!is_inside) report_first_index(a);
    return is_inside ? offset : -1;
}

KERNEL gather(const A& a) {
    i64 position = thread_number();
    if (position >= a.count) return;
    i64 offset = look_up(a, position);
    a.y[position] = offset < 0 ? 0 : a.x[offset];
}

// Notes which run of the data each lookup goes to. For each run, `bounds` starts as two zeros, and gets the distance
// of its first lookup from the end, and one more than its last.
KERNEL scatter_plan(const A& a) {
    i64 lookup = thread_number();
    if (lookup >= a.lookups) return;
    i64 offset = look_up(a, lookup), run = offset < 0 ? -1 : offset / a.run;
    a.runs[lookup] = run;
    if (run < 0) return;
    atomicMax(&a.bounds[2 * run], u64(a.lookups - lookup));
    atomicMax(&a.bounds[2 * run + 1], u64(lookup + 1));
}

// Each element takes its own updates in order, so the result does not depend on how threads are scheduled.
KERNEL scatter(const A& a) {
    i64 position = thread_number();
    if (position >= a.count) return;
    i64 run = position / a.run, within = position - run * a.run, end = a.bounds[2 * run + 1];
    auto value = a.x[position];
    if constexpr (A::COMBINES) {
        for (i64 lookup = a.lookups - a.bounds[2 * run]; lookup < end; lookup++) {
            if (a.runs[lookup] == run) store(value, a.combine(widen(value), widen(a.updates[lookup * a.run + within])));
        }
    } else if (end > 0) {
        value = a.updates[(end - 1) * a.run + within];
    }
    a.y[position] = value;
}
