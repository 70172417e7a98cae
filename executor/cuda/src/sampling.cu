// Reads images at computed positions, and puts windows back into them. Positions are worked out in the type of the grid
// or the regions, with the same steps as in the reference kernels.

// In the order of `Outside::ALL`.
enum Outside { outside_zeros, outside_border, outside_reflection };

// An element along one axis that a sample mixes in. Its index is -1 if it is a zero beyond the image.
struct Neighbour { i64 index; f64 weight; };

template <class A> DEVICE i64 resolve_outside(const A& a, i64 wanted, i64 length) {
    if (wanted >= 0 && wanted < length) return wanted;
    if (length == 0 || a.outside == outside_zeros) return -1;
    if (a.outside == outside_border) return wanted < 0 ? 0 : length - 1;
    i64 repeated_edge = !a.align_corners, period = greatest(2 * (length - 1 + repeated_edge), 1ll);
    i64 phase = (wanted % period + period) % period;
    return least(phase, period - repeated_edge - phase);
}

template <class A, class G> DEVICE void find_neighbours(const A& a, G coordinate, i64 length, Neighbour* neighbours) {
    constexpr f64 FAR = 1e15, CUBIC = -0.75;
    G share = (coordinate + G(1)) * G(0.5);
    f64 position = a.align_corners ? share * G(length - 1) : share * G(length) - G(0.5);
    position = least(greatest(position, -FAR), FAR);
    f64 whole = position != position ? 0 : A::WIDTH == 1 ? rint(position) : floor(position);
    i64 first = i64(whole) - (A::WIDTH == 4);
    UNROLL for (int tap = 0; tap < A::WIDTH; tap++) {
        f64 distance = fabs(position - f64(first + tap)), weight = 1;
        if (A::WIDTH == 2) weight = 1 - distance;
        if (A::WIDTH == 4 && (tap == 1 || tap == 2)) weight = ((CUBIC + 2) * distance - (CUBIC + 3)) * distance * distance + 1;
        if (A::WIDTH == 4 && (tap == 0 || tap == 3)) weight = CUBIC * (distance - 1) * (2 - distance) * (2 - distance);
        neighbours[tap] = {resolve_outside(a, first + tap, length), weight};
    }
}

// Mixes the neighbours along this axis and the later ones. An offset of -1 is beyond the image.
template <int AXIS, class A> DEVICE f64 mix_neighbours(const A& a, const Neighbour* neighbours, i64 offset) {
    if constexpr (AXIS == A::AXES) {
        return offset < 0 ? 0 : f64(a.x[offset]);
    } else {
        f64 sum = 0;
        UNROLL for (int tap = 0; tap < A::WIDTH; tap++) {
            Neighbour own = neighbours[AXIS * A::WIDTH + tap];
            i64 inner = offset < 0 || own.index < 0 ? -1 : offset * a.lengths[AXIS] + own.index;
            sum += own.weight * mix_neighbours<AXIS + 1>(a, neighbours, inner);
        }
        return sum;
    }
}

KERNEL grid_sample(const A& a) {
    i64 position = thread_number();
    if (position >= a.count) return;
    i64 plane = position / a.points, point = plane / a.channels * a.points + position % a.points;
    Neighbour neighbours[A::AXES * A::WIDTH];
    UNROLL for (int axis = 0; axis < A::AXES; axis++) {
        find_neighbours(a, a.grid[(point + 1) * A::AXES - 1 - axis], a.lengths[axis], neighbours + axis * A::WIDTH);
    }
    store(a.y[position], mix_neighbours<0>(a, neighbours, plane));
}

// Where the samples of one bin lie along one axis.
template <class T> struct Bin {
    T start, size;
    i64 samples, length;

    // Whether a sample lies in the image. If so, it gets its two neighbours.
    DEVICE bool find(i64 sample, Neighbour* neighbours) const {
        f64 position = start + (T(sample) + T(0.5)) * size / T(samples);
        if (length == 0 || !(position >= -1 && position <= f64(length))) return false;
        position = least(greatest(position, 0.0), f64(length - 1));
        i64 below = i64(position);
        neighbours[0] = {below, 1 - (position - f64(below))};
        neighbours[1] = {least(below + 1, length - 1), position - f64(below)};
        return true;
    }
};

template <class A> DEVICE auto find_bin(const A& a, i64 region, int axis, i64 number) {
    using T = typename A::Number;
    T shift = a.half_pixel ? 0.5 : 0;
    T start = a.regions[4 * region + 1 - axis] * T(a.scale) - shift;
    T extent = a.regions[4 * region + 3 - axis] * T(a.scale) - shift - start;
    if (!a.half_pixel && extent < 1) extent = 1;
    T size = extent / T(a.bins[axis]);
    i64 samples = a.samples > 0 ? a.samples : size > 0 ? i64(least(ceil(f64(size)), f64(A::MOST_SAMPLES))) : 0;
    return Bin<T>{start + T(number) * size, size, samples, a.lengths[axis]};
}

// Whichever thread gets here first, the number that it reports is the one at which the CPU's kernel stops.
template <class A> DEVICE void report_first_image(const A& a) {
    if (!claim_flag(a, Fault::signed_index)) return;
    i64 region = 0;
    while (a.images[region] >= 0 && a.images[region] < a.batch) region++;
    a.flag[2] = u64(a.images[region]);
    a.flag[3] = 0;
    a.flag[4] = a.batch;
}

KERNEL roi_align(const A& a) {
    i64 position = thread_number();
    if (position >= a.count) return;
    i64 line = position / a.bins[1], pooled = line / a.bins[0], region = pooled / a.channels, image = a.images[region];
    a.y[position] = 0;
    if (image < 0 || image >= a.batch) return report_first_image(a);
    auto plane = a.x + (image * a.channels + pooled % a.channels) * a.lengths[0] * a.lengths[1];
    auto down = find_bin(a, region, 0, line % a.bins[0]), across = find_bin(a, region, 1, position % a.bins[1]);
    i64 samples = down.samples * across.samples;
    f64 sum = 0, largest = lowest<f64>();
    for (i64 sample = 0; sample < samples; sample++) {
        Neighbour rows[2], columns[2];
        if (!down.find(sample / across.samples, rows) || !across.find(sample % across.samples, columns)) {
            largest = greatest(largest, 0.0);
            continue;
        }
        UNROLL for (int corner = 0; corner < 4; corner++) {
            Neighbour row = rows[corner / 2], column = columns[corner % 2];
            f64 term = row.weight * column.weight * f64(plane[row.index * a.lengths[1] + column.index]);
            if (row.weight != 0 && column.weight != 0) sum += term;
            largest = greatest(largest, term);
        }
    }
    if (samples > 0) store(a.y[position], a.largest ? largest : sum / f64(samples));
}

struct Folded { i64 length, windows, taps, stride, dilation, before; };

// Each element looks, for each tap, for the one window that puts that tap on it.
KERNEL fold(const A& a) {
    i64 position = thread_number();
    if (position >= a.count) return;
    using Total = typename A::Total;
    Total sum = 0;
    for (i64 tap = 0; tap < a.taps; tap++) {
        i64 element = position % a.area, outer_tap = tap, window = 0, stride = 1;
        bool lands = true;
        UNROLL for (int axis = A::AXES - 1; axis >= 0; axis--) {
            const Folded& own = a.axes[axis];
            i64 start = element % own.length + own.before - outer_tap % own.taps * own.dilation;
            lands = lands && start >= 0 && start % own.stride == 0 && start / own.stride < own.windows;
            window += lands ? start / own.stride * stride : 0;
            stride *= own.windows;
            element /= own.length;
            outer_tap /= own.taps;
        }
        if (lands) sum += Total(a.x[(position / a.area * a.taps + tap) * a.windows + window]);
    }
    store(a.y[position], sum);
}
