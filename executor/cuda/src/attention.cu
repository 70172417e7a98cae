// Attention in one pass over the keys, with a running softmax, so that the scores never reach memory.
//
// A block of WARPS warps takes ROWS queries and TILE columns of the values. Each warp has OWN of the queries. Each of
// its threads has two keys of a tile while scoring, and two columns while mixing the values. It visits only the keys from
// the first that any of its queries sees to the last.

constexpr int WARPS = 4, OWN = 4, ROWS = WARPS * OWN, TILE = 2 * WARP;

struct Strides { i64 down, across; };
struct Span { i64 first, end; };

// Copies the corner of a matrix to the LINES lines of a tile, with zeros beyond its `lines` and their `length`.
// Neighbouring threads follow a line, and all loads are issued before the first store.
template <int LINES, int LENGTH, int BETWEEN, int ALONG, class T>
DEVICE void load_lines(f32* tile, const T* matrix, i64 between, i64 along, i64 lines, i64 length) {
    constexpr int AT_ONCE = WARPS * WARP / LENGTH;
    int line = threadIdx.x / LENGTH, place = threadIdx.x % LENGTH;
    int left = place < length ? int(least(lines, i64(LINES))) - line : 0;
    matrix += line * between + place * along;
    tile += line * BETWEEN + place * ALONG;
    f32 held[LINES / AT_ONCE];
    UNROLL for (int turn = 0; turn < LINES / AT_ONCE; turn++, matrix += AT_ONCE * between) {
        held[turn] = turn * AT_ONCE < left ? f32(*matrix) : 0;
    }
    UNROLL for (int turn = 0; turn < LINES / AT_ONCE; turn++) tile[turn * AT_ONCE * BETWEEN] = held[turn];
}

// Loads a tile along the matrix's shorter stride.
template <int HEIGHT, int PITCH, class T>
DEVICE void load_tile(f32 (&tile)[HEIGHT][PITCH], const T* matrix, Strides strides, i64 rows, i64 columns) {
    auto [down, across] = strides;
    if (down < across) load_lines<TILE, HEIGHT, 1, PITCH>(&tile[0][0], matrix, across, down, columns, rows);
    else load_lines<HEIGHT, TILE, PITCH, 1>(&tile[0][0], matrix, down, across, rows, columns);
}

// Adds to a thread's part of left * right. Both hold zeros beyond `depth`.
DEVICE void multiply_tiles(f32 (&sums)[OWN][2], const f32 (&left)[ROWS][TILE], const f32 (&right)[TILE][TILE + 1],
                           i64 depth) {
    int first = threadIdx.x / WARP * OWN, lane = threadIdx.x % WARP, end = least(depth, i64(TILE));
    for (int start = 0; start < end; start += 8) {
        UNROLL for (int step = 0; step < 8; step++) {
            UNROLL for (int row = 0; row < OWN; row++) {
                UNROLL for (int half = 0; half < 2; half++) {
                    f32 x = left[first + row][start + step], y = right[start + step][lane + half * WARP];
                    sums[row][half] = fma(x, y, sums[row][half]);
                }
            }
        }
    }
}

// The keys that a query sees. `offset` is that of its matrix in the spans.
template <class A> DEVICE Span span_of(const A& a, i64 offset, i64 query) {
    if (query >= a.rows) return {0, 0};
    if (!a.has_spans) return {0, a.positions};
    auto bounds = a.spans + offset + query * a.strides[4].down;
    return {greatest(i64(bounds[0]), i64(0)), least(i64(bounds[a.strides[4].across]), a.positions)};
}

KERNEL attention(const A& a) {
    __shared__ __align__(16) f32 queries[ROWS][TILE];
    __shared__ __align__(16) f32 weights[ROWS][TILE];
    __shared__ f32 keys[TILE][TILE + 1];
    __shared__ f32 values[TILE][TILE + 1];

    i64 bands = (a.rows + ROWS - 1) / ROWS, strips = (a.width + TILE - 1) / TILE, block = blockIdx.x;
    i64 top = block % bands * ROWS, left = block / bands % strips * TILE, matrix = block / bands / strips;
    auto at = a.batch(matrix);
    const Strides q = a.strides[0], k = a.strides[1], v = a.strides[2], m = a.strides[3];
    int first = threadIdx.x / WARP * OWN, lane = threadIdx.x % WARP;

    Span visited = {a.positions, 0};
    for (int row = 0; row < ROWS; row++) {
        Span span = span_of(a, at[4], top + row);
        if (span.first < span.end) visited = {least(visited.first, span.first), greatest(visited.end, span.end)};
    }

    Span spans[OWN];
    f32 largest[OWN], totals[OWN] = {}, mixed[OWN][2] = {};
    UNROLL for (int row = 0; row < OWN; row++) {
        i64 query = top + first + row;
        spans[row] = span_of(a, at[4], query);
        largest[row] = a.has_sinks && query < a.rows ? f32(a.sinks[at[5] + query * a.strides[5].down]) : lowest<f32>();
        // A sink is the first score, which one thread of the warp counts.
        if (lane == 0 && largest[row] != lowest<f32>()) totals[row] = exp(largest[row] - largest[row]);
    }
    for (i64 key = visited.first; key < visited.end; key += TILE) {
        f32 scores[OWN][2] = {};
        for (i64 step = 0; step == 0 || step < a.depth; step += TILE) {
            i64 depth = a.depth - step;
            __syncthreads();
            if (key == visited.first || a.depth > TILE) {
                load_tile(queries, a.queries + at[0] + top * q.down + step * q.across, q, a.rows - top, depth);
            }
            load_tile(keys, a.keys + at[1] + step * k.down + key * k.across, k, depth, visited.end - key);
            if (step == 0) {
                auto corner = a.values + at[2] + key * v.down + left * v.across;
                load_tile(values, corner, v, visited.end - key, a.width - left);
            }
            __syncthreads();
            multiply_tiles(scores, queries, keys, depth);
        }

        UNROLL for (int row = 0; row < OWN; row++) {
            f32 peak = largest[row];
            UNROLL for (int half = 0; half < 2; half++) {
                i64 query = top + first + row, position = key + lane + half * WARP;
                bool is_inside = spans[row].first <= position && position < spans[row].end;
                f32 mask = a.has_mask && is_inside ? f32(a.mask[at[3] + query * m.down + position * m.across]) : 0;
                f32 product = scores[row][half];
                f32 score = a.has_cap ? fma(tanh(product * a.scale / a.cap), a.cap, mask) : fma(product, a.scale, mask);
                scores[row][half] = is_inside ? score : lowest<f32>();
                peak = fmax(peak, scores[row][half]);
            }
            UNROLL for (int bit = 1; bit < WARP; bit *= 2) peak = fmax(peak, __shfl_xor_sync(0xffffffffu, peak, bit));
            // While every key so far is masked out, every weight is 0.
            f32 base = peak == lowest<f32>() ? 0 : peak, decay = exp(largest[row] - base);
            largest[row] = peak;
            totals[row] *= decay;
            UNROLL for (int half = 0; half < 2; half++) {
                totals[row] += weights[first + row][lane + half * WARP] = exp(scores[row][half] - base);
                mixed[row][half] *= decay;
            }
        }
        __syncthreads();
        multiply_tiles(mixed, weights, values, visited.end - key);
    }

    UNROLL for (int row = 0; row < OWN; row++) {
        f32 total = totals[row];
        UNROLL for (int bit = 1; bit < WARP; bit *= 2) total += __shfl_xor_sync(0xffffffffu, total, bit);
        bool is_zero = a.positions == 0 || (a.zero_nan && !(total > 0)) || (a.has_spans && total == 0);
        UNROLL for (int half = 0; half < 2; half++) {
            i64 query = top + first + row, column = left + lane + half * WARP;
            if (query < a.rows && column < a.width) {
                a.y[(matrix * a.rows + query) * a.width + column] = is_zero ? 0 : mixed[row][half] / total;
            }
        }
    }
}
