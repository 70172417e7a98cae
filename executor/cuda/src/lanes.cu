// Kernels that combine or order the elements of lanes. The order of every sum follows from the shapes.

// The threads of a block that share a lane: `members` of them, `spacing` apart. Both are powers of two.
// Every thread of the block must take part in `combine` and `scan`, even if it has no lane.
struct Team {
    i64 members, spacing;

    DEVICE int member() const { return threadIdx.x / u32(spacing) % u32(members); }

    DEVICE i64 lane() const {
        u32 within = threadIdx.x / u32(spacing * members) * u32(spacing) + threadIdx.x % u32(spacing);
        return i64(blockIdx.x) * (BLOCK / u32(members)) + within;
    }

    // What the thread holds whose number differs in one bit.
    template <class T> DEVICE T exchange(T value, int bit) const {
        if (bit < WARP) return __shfl_xor_sync(0xffffffffu, value, bit);
        __shared__ T values[BLOCK];
        values[threadIdx.x] = value;
        __syncthreads();
        T other = values[threadIdx.x ^ bit];
        __syncthreads();
        return other;
    }

    // Gives every member the same bits.
    template <class T, class F> DEVICE T combine(T value, F function) const {
        for (int bit = spacing; bit < spacing * members; bit *= 2) {
            T other = exchange(value, bit);
            value = threadIdx.x & bit ? function(other, value) : function(value, other);
        }
        return value;
    }

    template <class T> DEVICE T sum(T value) const { return combine(value, [](T a, T b) { return op_add(a, b); }); }
    template <class T> DEVICE T min(T value) const { return combine(value, [](T a, T b) { return least(a, b); }); }
    template <class T> DEVICE T max(T value) const { return combine(value, [](T a, T b) { return greatest(a, b); }); }

    // The sum of the earlier members' values. `value` becomes the sum of all.
    template <class T> DEVICE T scan(T& value) const {
        T before = 0;
        for (int bit = spacing; bit < spacing * members; bit *= 2) {
            T other = exchange(value, bit);
            if (threadIdx.x & bit) before = op_add(other, before);
            value = op_add(value, other);
        }
        return before;
    }
};

// A thread's lane of a dense [outer, length, inner] tensor. Beyond the last lane, it has no elements.
struct Lane {
    i64 number, start, length, step;
    DEVICE i64 operator[](i64 index) const { return start + index * step; }
};

template <class A> DEVICE Lane own_lane(const A& a) {
    i64 number = a.team.lane();
    return {number, number / a.inner * a.length * a.inner + number % a.inner, number < a.lanes ? a.length : 0, a.inner};
}

#define EACH_OWN(index, length) for (i64 index = a.team.member(); index < (length); index += a.team.members)

// Lane `part * outputs + output` combines up to `span` of the `length` elements that belong to an output.
KERNEL reduce(const A& a) {
    using Total = typename A::Total;
    i64 lane = a.team.lane(), first = lane / a.outputs * a.span;
    i64 length = lane < a.lanes ? least(a.span, a.length - first) : 0, start = a.kept(lane % a.outputs)[0];
    Total total = a.identity();
    EACH_OWN(index, length) total = a.combine(total, Total(widen(a.x[start + a.reduced(first + index)[0]])));
    total = a.team.combine(total, [&](Total x, Total y) { return a.combine(x, y); });
    if (a.divisor != 1) total = a.divisor == 0 && !is_float<Total> ? Total(0) : total / Total(a.divisor);
    if (lane < a.lanes && a.team.member() == 0) store(a.y[lane], total);
}

KERNEL softmax(const A& a) {
    using T = typename A::T;
    Lane lane = own_lane(a);
    T largest = lowest<T>(), rest = 0, ties = 0;
    EACH_OWN(index, lane.length) largest = greatest(largest, widen(a.x[lane[index]]));
    largest = a.team.max(largest);
    // A largest score's own term is 1. Leaving one out of the sum keeps the digits of a logarithm near 0.
    EACH_OWN(index, lane.length) {
        T below = a.x[lane[index]] - largest;
        if (below == 0) ties += 1;
        else rest += exp(below);
    }
    rest = a.team.sum(rest);
    rest += a.team.sum(ties) - 1;
    T logarithm = log1p(rest);
    EACH_OWN(index, lane.length) {
        T below = a.x[lane[index]] - largest;
        a.y[lane[index]] = a.log ? below - logarithm : exp(below) / (1 + rest);
    }
}

KERNEL normalize(const A& a) {
    using T = typename A::T;
    Lane lane = own_lane(a);
    // The mean of the distances from a first estimate corrects its rounding, which leaves exactly 0 in a flat lane.
    f64 estimate = 0, correction = 0, squares = 0;
    if (a.center) {
        EACH_OWN(index, lane.length) estimate += a.x[lane[index]];
        estimate = a.team.sum(estimate) / a.length;
    }
    EACH_OWN(index, lane.length) {
        f64 distance = a.x[lane[index]] - estimate;
        correction += distance;
        squares = fma(distance, distance, squares);
    }
    correction = a.center ? a.team.sum(correction) / a.length : 0;
    f64 variance = a.team.sum(squares) / a.length - correction * correction;
    f64 factor = 1 / sqrt((variance < 0 ? 0 : variance) + f64(a.epsilon));
    EACH_OWN(index, lane.length) {
        a.y[lane[index]] = a.finish(T((a.x[lane[index]] - estimate - correction) * factor), lane[index]);
    }
}

// Each member takes a stretch of the lane.
KERNEL cum_sum(const A& a) {
    using Total = typename A::Total;
    Lane lane = own_lane(a);
    i64 span = (a.length + a.team.members - 1) / a.team.members;
    i64 first = a.team.member() * span, end = least(first + span, lane.length);
    auto at = [&](i64 index) { return lane[a.reverse ? a.length - 1 - index : index]; };
    Total total = 0;
    for (i64 index = first; index < end; index++) total = op_add(total, Total(widen(a.x[at(index)])));
    Total before = a.team.scan(total);
    for (i64 index = first; index < end; index++) {
        Total after = op_add(before, Total(widen(a.x[at(index)])));
        store(a.y[at(index)], a.exclusive ? before : after);
        before = after;
    }
}

// One block, with the whole tensor as its lane. The walk's tensors count the coordinates.
KERNEL non_zero(const A& a) {
    i64 span = (a.length + BLOCK - 1) / BLOCK, first = threadIdx.x * span, end = least(first + span, a.length);
    i64 found = 0;
    for (i64 index = first; index < end; index++) found += widen(a.x[index]) != 0;
    i64 column = a.team.scan(found);
    for (i64 index = first; index < end && column < a.columns; index++) {
        if (widen(a.x[index]) == 0) continue;
        auto at = a.walk(index);
        UNROLL for (int axis = 0; axis < A::RANK; axis++) a.y[axis * a.columns + column] = at[axis];
        column++;
    }
    if (found == a.columns) return;
    for (column = found + threadIdx.x; column < a.columns; column += BLOCK) {
        for (int axis = 0; axis < A::RANK; axis++) a.y[axis * a.columns + column] = 0;
    }
    if (claim_flag(a, Fault::count)) {
        a.flag[2] = found;
        a.flag[3] = a.columns;
    }
}

// A number that is ordered as the element is, or the other way if `descending`.
template <class T> DEVICE u64 order_key(T element, bool descending, u64 for_nan) {
    const u64 sign = 1ull << 63, reverse = descending ? ~0ull : 0;
    auto x = widen(element);
    if constexpr (is_float<decltype(x)>) {
        u64 bits = x == 0 ? 0 : __double_as_longlong(f64(x));
        return x != x ? for_nan : bits ^ (x < 0 ? ~0ull : sign) ^ reverse;
    } else {
        return u64(x) ^ (is_same<T, u64> ? 0 : sign) ^ reverse;
    }
}

KERNEL arg_reduce(const A& a) {
    Lane lane = own_lane(a);
    auto from_preferred_end = [&](i64 index) { return a.last ? a.length - 1 - index : index; };
    u64 best = ~0ull;
    i64 place = a.length;
    EACH_OWN(index, lane.length) {
        u64 key = order_key(a.x[lane[from_preferred_end(index)]], a.largest, 0);
        if (key < best || place == a.length) {
            best = key;
            place = index;
        }
    }
    bool holds_best = a.team.min(best) == best;
    place = a.team.min(holds_best ? place : a.length);
    if (lane.length > 0 && a.team.member() == 0) a.y[lane.number] = from_preferred_end(place);
}

// Each element counts those that come before it, and gives up at `kept`. It looks outwards from itself, so in a lane
// that is already in order, either way round, it gives up as soon as it can.
KERNEL top_k(const A& a) {
    i64 position = thread_number();
    if (position >= a.count) return;
    i64 own = position / a.inner % a.length, rank = 0;
    auto key_at = [&](i64 distance) {
        return order_key(a.x[position + distance * a.inner], a.largest, a.largest ? 0 : ~0ull);
    };
    u64 key = key_at(0);
    for (i64 distance = 1; distance <= greatest(own, a.length - 1 - own); distance++) {
        rank += distance <= own && key_at(-distance) <= key;
        rank += own + distance < a.length && key_at(distance) < key;
        if (rank >= a.kept) return;
    }
    i64 target = (position / (a.inner * a.length) * a.kept + rank) * a.inner + position % a.inner;
    a.y[target] = a.x[position];
    a.places[target] = own;
}
