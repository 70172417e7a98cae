// All the steps of a recurrent layer in one launch. A block has one batch entry in one direction, and keeps its states in
// the results. In each step its warps share the rows of the weights, and then its threads share the hidden units.

// The numbers are the positions in the IR's `Cell::ALL`.
enum Cell { tanh_cell, relu_cell, gru, gru_reset_before, lstm };

DEVICE f32 logistic(f32 x) { return 1 / (1 + exp(-x)); }

// Some rows of weights * state + bias. The whole block may write the state before, and read the rows afterwards.
DEVICE void recall(f32* recalled, const f32* weights, const f32* bias, const f32* state, i64 hidden, i64 first, i64 end) {
    int lane = threadIdx.x % WARP;
    __syncthreads();
    for (i64 row = first + threadIdx.x / WARP; row < end; row += BLOCK / WARP) {
        f32 sum = 0;
        for (i64 unit = lane; unit < hidden; unit += WARP) sum = fma(weights[row * hidden + unit], state[unit], sum);
        UNROLL for (int bit = 1; bit < WARP; bit *= 2) sum += __shfl_xor_sync(0xffffffffu, sum, bit);
        if (lane == 0) recalled[row] = sum + bias[row];
    }
    __syncthreads();
}

KERNEL recurrent(const A& a) {
    constexpr int CELL = A::CELL;
    i64 sequence = blockIdx.x, direction = sequence / a.batch, entry = sequence % a.batch;
    i64 hidden = a.hidden, columns = A::GATES * hidden;
    const f32* weights = a.weights + direction * columns * hidden;
    const f32* bias = a.bias + direction * columns;
    f32* state = a.state + sequence * hidden;
    f32* memory = a.memory + sequence * hidden;
    f32* recalled = a.rooms + sequence * (columns + hidden);
    f32* reset_state = recalled + columns;
    i64 length = a.has_lengths ? i64(a.lengths[entry]) : a.steps;

    for (i64 unit = threadIdx.x; unit < hidden; unit += BLOCK) {
        state[unit] = a.first_state[sequence * hidden + unit];
        if constexpr (CELL == lstm) memory[unit] = a.first_memory[sequence * hidden + unit];
    }
    for (i64 turn = 0; turn < a.steps; turn++) {
        i64 step = a.is_backward || direction == 1 ? a.steps - 1 - turn : turn;
        i64 row = (step * a.batch + entry) * a.directions + direction;
        const f32* inputs = a.inputs + row * columns;
        f32* output = a.outputs + row * hidden;
        if (step >= length) {
            for (i64 unit = threadIdx.x; unit < hidden; unit += BLOCK) output[unit] = 0;
            continue;
        }

        recall(recalled, weights, bias, state, hidden, 0, CELL == gru_reset_before ? 2 * hidden : columns);
        if constexpr (CELL == gru_reset_before) {
            for (i64 unit = threadIdx.x; unit < hidden; unit += BLOCK) {
                reset_state[unit] = logistic(inputs[hidden + unit] + recalled[hidden + unit]) * state[unit];
            }
            recall(recalled, weights, bias, reset_state, hidden, 2 * hidden, columns);
        }
        for (i64 unit = threadIdx.x; unit < hidden; unit += BLOCK) {
            f32 sums[A::GATES];
            UNROLL for (int gate = 0; gate < A::GATES; gate++) {
                sums[gate] = inputs[gate * hidden + unit] + recalled[gate * hidden + unit];
            }
            if constexpr (CELL == tanh_cell) {
                state[unit] = tanh(sums[0]);
            } else if constexpr (CELL == relu_cell) {
                state[unit] = greatest(sums[0], 0.0f);
            } else if constexpr (CELL == lstm) {
                memory[unit] = logistic(sums[2]) * memory[unit] + logistic(sums[0]) * tanh(sums[3]);
                state[unit] = logistic(sums[1]) * tanh(memory[unit]);
            } else {
                f32 update = logistic(sums[0]), reset = CELL == gru ? logistic(sums[1]) : 1;
                f32 candidate = tanh(inputs[2 * hidden + unit] + reset * recalled[2 * hidden + unit]);
                state[unit] = (1 - update) * candidate + update * state[unit];
            }
            output[unit] = state[unit];
        }
    }
}
