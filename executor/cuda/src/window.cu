// Convolutions and pools, with a thread for each element of the result. Tensor 0 of the walk is the input's image,
// tensor 1 counts the channel, and the rest count the coordinates along the AXES spatial axes.

// As `geometry::Sweep`, with the input's stride along the axis.
struct Sweep {
    i64 input, taps, stride, dilation, before, after, step;

    // How many taps of an output lie before `end`, which is counted from the start of the padding.
    DEVICE i64 taps_before(i64 output, i64 end) const {
        i64 room = greatest(end - output * stride, 0ll);
        return least(dilation == 1 ? room : (room + dilation - 1) / dilation, taps);
    }
};

// Calls `visit` with the input's offset and the row-major number of each tap that reaches an output.
template <int AXIS, class A, class At, class F>
DEVICE void each_tap(const A& a, const At& at, i64 offset, u64 tap, F visit) {
    if constexpr (AXIS == A::AXES) {
        visit(offset, i64(tap));
    } else {
        const Sweep& sweep = a.sweeps[AXIS];
        i64 output = at[2 + AXIS];
        i64 first = A::TRANSPOSED ? 0 : sweep.taps_before(output, sweep.before);
        i64 end = A::TRANSPOSED ? sweep.taps : sweep.taps_before(output, sweep.before + sweep.input);
        for (i64 own = first; own < end; own++) {
            i64 input = output * sweep.stride + own * sweep.dilation - sweep.before;
            if constexpr (A::TRANSPOSED) {
                i64 distance = output + sweep.before - own * sweep.dilation;
                if (distance < 0) break;
                input = distance / sweep.stride;
                if (input * sweep.stride != distance || input >= sweep.input) continue;
            }
            each_tap<AXIS + 1>(a, at, offset + input * sweep.step, tap * sweep.taps + own, visit);
        }
    }
}

KERNEL conv(const A& a) {
    i64 position = thread_number();
    if (position >= a.count) return;
    auto at = a.walk(position);
    i64 group = at[1] / a.outputs;
    i64 filter = group * a.group_step + (at[1] - group * a.outputs) * a.output_step;
    typename A::T sum = 0;
    each_tap<0>(a, at, at[0] + group * a.inputs * a.channel_step, 0, [&](i64 offset, i64 tap) {
        for (i64 input = 0; input < a.inputs; input++) {
            auto weight = widen(a.weights[filter + input * a.input_step + tap]);
            sum = fma(widen(a.x[offset + input * a.channel_step]), weight, sum);
        }
    });
    a.y[position] = a.finish(sum, position);
}

// Writes rows of the matrix of patches, from element `first` on. Here the walk goes on to count each axis's tap.
KERNEL unfold(const A& a) {
    i64 position = thread_number();
    if (position >= a.count) return;
    auto at = a.walk(a.first + position);
    i64 offset = at[0] + at[1] * a.channel_step;
    bool is_inside = true;
    UNROLL for (int axis = 0; axis < A::AXES; axis++) {
        const Sweep& sweep = a.sweeps[axis];
        i64 input = at[2 + axis] * sweep.stride + at[2 + A::AXES + axis] * sweep.dilation - sweep.before;
        is_inside = is_inside && input >= 0 && input < sweep.input;
        offset += input * sweep.step;
    }
    a.y[position] = is_inside ? widen(a.x[offset]) : 0;
}

// Ends a transposed convolution. Its input holds, for each pixel and channel, what every tap adds.
KERNEL fold(const A& a) {
    i64 position = thread_number();
    if (position >= a.count) return;
    auto at = a.walk(position);
    f32 sum = 0;
    each_tap<0>(a, at, at[0] + at[1] * a.channel_step, 0, [&](i64 offset, i64 tap) { sum += a.x[offset + tap]; });
    a.y[position] = a.finish(sum, position);
}

KERNEL max_pool(const A& a) {
    i64 position = thread_number();
    if (position >= a.count) return;
    auto at = a.walk(position);
    auto largest = lowest<typename A::T>();
    each_tap<0>(a, at, at[0] + at[1] * a.channel_step, 0, [&](i64 offset, i64) {
        largest = greatest(largest, typename A::T(a.x[offset]));
    });
    a.y[position] = largest;
}

KERNEL average_pool(const A& a) {
    i64 position = thread_number();
    if (position >= a.count) return;
    auto at = a.walk(position);
    f64 sum = 0, count = 0;
    each_tap<0>(a, at, at[0] + at[1] * a.channel_step, 0, [&](i64 offset, i64) {
        sum += a.x[offset];
        count += 1;
    });
    if (a.counts_padding) {
        count = 1;
        UNROLL for (int axis = 0; axis < A::AXES; axis++) {
            const Sweep& sweep = a.sweeps[axis];
            count *= sweep.taps_before(at[2 + axis], sweep.before + sweep.input + sweep.after);
        }
    }
    store(a.y[position], sum / count);
}

// The input is dense, with channels first, so an offset is a position.
KERNEL arg_max_pool(const A& a) {
    i64 position = thread_number();
    if (position >= a.count) return;
    auto at = a.walk(position);
    i64 plane = at[0] + at[1] * a.channel_step, best = -1;
    typename A::T largest = 0;
    each_tap<0>(a, at, plane, 0, [&](i64 offset, i64) {
        typename A::T value = a.x[offset];
        if (best < 0 || value > largest || (value != value && largest == largest)) {
            best = offset;
            largest = value;
        }
    });
    if (best < 0) {
        claim_flag(a, Fault::empty_window);
        best = 0;
    } else if (a.column_major) {
        i64 rest = best - plane, pixel = 0;
        UNROLL for (int axis = A::AXES - 1; axis >= 0; axis--) {
            pixel = pixel * a.sweeps[axis].input + rest % a.sweeps[axis].input;
            rest /= a.sweeps[axis].input;
        }
        best = plane + pixel;
    }
    a.y[position] = best;
}
