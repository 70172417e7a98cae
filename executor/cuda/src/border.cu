// Pads and resizes. Tensor 0 of the walk is the input, along the axes that do not change. The others count the
// result's coordinates along those that do.

// In the order of `PadMode::ALL`.
enum PadMode { pad_constant, pad_reflect, pad_edge, pad_wrap };

struct Margins { i64 before, kept, stride; };

KERNEL pad(const A& a) {
    i64 position = thread_number();
    if (position >= a.count) return;
    auto at = a.walk(position);
    i64 offset = at[0];
    bool is_filled = false;
    UNROLL for (int axis = 0; axis < A::AXES; axis++) {
        i64 index = at[1 + axis] - a.axes[axis].before, kept = a.axes[axis].kept;
        if (index < 0 || index >= kept) {
            if (a.mode == pad_constant || kept == 0) {
                is_filled = true;
            } else if (a.mode == pad_edge || kept == 1) {
                index = index < 0 ? 0 : kept - 1;
            } else {
                i64 period = a.mode == pad_wrap ? kept : 2 * (kept - 1);
                index = (index % period + period) % period;
                if (index >= kept) index = period - index;
            }
        }
        offset += index * a.axes[axis].stride;
    }
    a.y[position] = is_filled ? *a.value : a.x[offset];
}

// Each in the order of its `ALL`.
enum Interpolation { nearest, linear, cubic };
enum Rounding { prefer_floor, prefer_ceil, to_floor, to_ceil };
enum Coordinates { half_pixel, symmetric, pytorch_half_pixel, align_corners, asymmetric, half_pixel_for_nn, crop };

struct Stretch {
    f64 input, output, scale, start, end;
    // What distances are multiplied by, which widens the filter when it is below 1.
    f64 narrowing;
    i64 taps, stride;

    DEVICE f64 unscale(f64 position) const {
        if (scale == output / input) return position * input / output;
        // As in the reference kernel, what `float` cannot tell from a whole or a half is exactly that.
        f64 exact = position / scale, nearest_half = rint(2 * exact) / 2;
        return (float)nearest_half == (float)exact ? nearest_half : exact;
    }

    // Where in the input a position of the result lies.
    DEVICE f64 source(i64 coordinates, f64 index) const {
        if (output == 1 && (coordinates == pytorch_half_pixel || coordinates == align_corners)) return 0;
        switch (coordinates) {
        case symmetric: return (input - unscale(output)) / 2 + unscale(index + 0.5) - 0.5;
        case align_corners: return index * (input - 1) / (output - 1);
        case asymmetric: return unscale(index);
        case half_pixel_for_nn: return unscale(index + 0.5);
        case crop:
            if (output == 1) return (start + end) * (input - 1) / 2;
            return index * (end - start) * (input - 1) / (output - 1) + start * (input - 1);
        default: return unscale(index + 0.5) - 0.5;
        }
    }

    // The offset of the element that is closest to a whole position.
    DEVICE i64 offset(f64 position) const { return (position > 0 ? i64(least(position, input - 1)) : 0) * stride; }
};

template <class A> DEVICE f64 filter_weight(const A& a, f64 distance) {
    f64 x = fabs(distance), c = a.cubic_coefficient;
    if (a.interpolation == linear) return x >= 1 ? 0 : 1 - x;
    return x >= 2 ? 0 : x <= 1 ? ((c + 2) * x - (c + 3)) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * c;
}

// Mixes the neighbours along this axis and the later ones. One with no weight is not read, in case it is infinite.
template <int AXIS, class A> DEVICE f64 mix(const A& a, const f64* centers, i64 offset) {
    if constexpr (AXIS == A::AXES) {
        return f64(widen(a.x[offset]));
    } else {
        const Stretch& axis = a.axes[AXIS];
        f64 sum = 0, total = 0;
        for (i64 tap = 0; tap < axis.taps; tap++) {
            f64 neighbour = floor(centers[AXIS]) + f64(tap + 1) - f64(axis.taps / 2);
            if (a.exclude_outside && !(neighbour >= 0 && neighbour < axis.input)) continue;
            f64 weight = filter_weight(a, (neighbour - centers[AXIS]) * axis.narrowing);
            if (weight != 0) sum += weight * mix<AXIS + 1>(a, centers, offset + axis.offset(neighbour));
            total += weight;
        }
        return sum / total;
    }
}

DEVICE f64 round_position(i64 rounding, f64 position) {
    if (rounding == prefer_floor) return ceil(position - 0.5);
    if (rounding == prefer_ceil) return floor(position + 0.5 + 1e-6); // The reference kernel's TIE_TOLERANCE.
    return rounding == to_floor ? floor(position) : ceil(position);
}

KERNEL resize(const A& a) {
    i64 position = thread_number();
    if (position >= a.count) return;
    auto at = a.walk(position);
    f64 centers[A::AXES];
    i64 closest = at[0];
    UNROLL for (int axis = 0; axis < A::AXES; axis++) {
        f64 center = centers[axis] = a.axes[axis].source(a.coordinates, f64(at[1 + axis]));
        if (a.coordinates == crop && !(center >= 0 && center <= a.axes[axis].input - 1)) {
            return store(a.y[position], a.extrapolation);
        }
        closest += a.axes[axis].offset(round_position(a.rounding, center));
    }
    if (a.interpolation == nearest) {
        a.y[position] = a.x[closest];
    } else {
        f64 value = mix<0>(a, centers, at[0]);
        store(a.y[position], a.rounds ? rint(value) : value);
    }
}
