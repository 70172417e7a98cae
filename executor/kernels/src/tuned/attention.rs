//! Attention, a block of queries at a time: only that block's scores are ever stored.

use oarlock_ir::Attention;

use super::chain::{Source, Target};
use super::gemm::{Block, Gemm, even_part};
use super::matmul::split_matrix;
use super::panels::Panels;
use super::rows::{Softening, fold_row, soften};
use super::simd::{Simd, tiered};
use super::tiles::Rows;
use super::walk::{Axes, share, share_by};
use crate::halt::Halt;
use crate::{Call, Error, Kernel, Machine, Request, Tier};

struct Fused {
    tier: Tier,
    attention: Attention,
    /// The strides of the queries, the keys, the values and the mask.
    heads: Axes<4>,
    /// Down and across each of those matrices.
    strides: [[usize; 2]; 4],
    queries: usize,
    scores: Gemm,
    mix: Gemm,
    /// Whether keys and values are read in place, as there are too few queries to repay packing them.
    direct: bool,
    block_rows: usize,
    /// The parts into which each head's queries are split.
    parts: usize,
    chunks: usize,
    threads: usize,
}

pub fn prepare(machine: &Machine, request: &Request<'_>, attention: Attention) -> Box<dyn Kernel> {
    let (batch, [(queries, _), _]) = split_matrix(&request.results[0], true);
    let matrices: smallvec::SmallVec<[_; 4]> =
        request.operands.iter().map(|operand| split_matrix(operand.layout, true)).collect();
    let batch_strides: smallvec::SmallVec<[_; 4]> =
        matrices.iter().map(|(own, _)| own.broadcast_strides(batch.rank())).collect();
    let heads = Axes::over(
        &batch.shape,
        &batch_strides.iter().map(|strides| &strides[..]).collect::<smallvec::SmallVec<[_; 4]>>(),
    );
    let stride = |(length, stride): (usize, usize)| if length == 1 { 0 } else { stride };
    let strides: [[usize; 2]; 4] =
        std::array::from_fn(|index| matrices.get(index).map_or([0; 2], |(_, axes)| axes.map(stride)));
    let (depth, [(keys, _), (width, _)]) = (matrices[0].1[1].0, matrices[2].1);

    let block_rows = (machine.caches[0] / 8 / keys.max(1)).clamp(12, 48) / 6 * 6;
    let wanted = machine.chunks(
        usize::MAX,
        (heads.count() * queries.max(8)).saturating_mul(keys.saturating_mul(depth + width + 16)) / 50,
    );
    let parts =
        if heads.count() >= 2 * machine.threads { 1 } else { wanted.div_ceil(heads.count()).min(queries.div_ceil(24)) };
    Box::new(Fused {
        tier: machine.tier,
        attention,
        chunks: wanted.min(heads.count() * parts),
        heads,
        strides,
        queries,
        scores: Gemm::plain(machine, Panels::new(machine.tier, depth, keys), block_rows),
        mix: Gemm::plain(machine, Panels::new(machine.tier, keys, width), block_rows),
        direct: queries <= 2 && strides[1][0] == 1 && strides[2][1] == 1,
        block_rows,
        parts,
        threads: machine.threads,
    })
}

tiered!(
    /// One query's products with keys that are each contiguous.
    unsafe fn score_keys(s: S, query: *const f32, keys: Source, depth: usize, scores: *mut f32, count: usize) {
        for key in 0..count {
            // SAFETY: the caller gives a query and `count` keys of `depth` elements, and room for the scores.
            unsafe {
                let products = fold_row(
                    s,
                    depth,
                    0.0,
                    #[inline(always)]
                    |column, count| {
                        s.mul(s.load_some(query.add(column), count), s.load_some(keys.from(key, column).start, count))
                    },
                    #[inline(always)]
                    |a, b| s.add(a, b),
                );
                *scores.add(key) = s.sum(products);
            }
        }
    }
);

tiered!(
    /// The sum of values that are each contiguous, by their weights.
    unsafe fn mix_values(s: S, weights: *const f32, values: Source, count: usize, result: *mut f32, width: usize) {
        let wide = width / (4 * S::LANES) * (4 * S::LANES);
        // SAFETY: the caller gives `count` weights and values of `width` elements, and room for the result.
        unsafe {
            for column in (0..wide).step_by(4 * S::LANES) {
                mix_vectors::<S, 4>(s, weights, values.from(0, column), count, result.add(column), S::LANES);
            }
            for column in (wide..width).step_by(S::LANES) {
                mix_vectors::<S, 1>(
                    s,
                    weights,
                    values.from(0, column),
                    count,
                    result.add(column),
                    S::LANES.min(width - column),
                );
            }
        }
    }
);

#[inline(always)]
unsafe fn mix_vectors<S: Simd, const VECTORS: usize>(
    s: S,
    weights: *const f32,
    values: Source,
    count: usize,
    result: *mut f32,
    lanes: usize,
) {
    let mut sums = [s.splat(0.0); VECTORS];
    // SAFETY: as in `mix_values`.
    unsafe {
        for index in 0..count {
            let (weight, value) = (s.splat(*weights.add(index)), values.from(index, 0).start);
            for (vector, sum) in sums.iter_mut().enumerate() {
                *sum = s.mul_add(weight, s.load_some(value.add(vector * S::LANES), lanes), *sum);
            }
        }
        for (vector, &sum) in sums.iter().enumerate() {
            s.store_some(result.add(vector * S::LANES), lanes, sum);
        }
    }
}

impl Fused {
    /// The elements of one thread's packed keys, packed values and scores.
    fn areas(&self) -> [usize; 3] {
        let packed = |gemm: &Gemm| if self.direct { 0 } else { gemm.panels.size() };
        let scores = self.block_rows.min(self.queries) * self.scores.panels.columns.next_multiple_of(16);
        [packed(&self.scores), packed(&self.mix), scores].map(|size| size.min(usize::MAX >> 8).next_multiple_of(16))
    }

    /// # Safety
    /// The operands must be one head's matrices, `scratch` this thread's, and these rows of `output` this thread's.
    unsafe fn attend(
        &self,
        [queries, keys, values, mask]: [*const f32; 4],
        rows: std::ops::Range<usize>,
        scratch: *mut f32,
        output: *mut f32,
        halt: Halt<'_>,
    ) {
        let (areas, [query_strides, key_strides, value_strides, mask_strides]) = (self.areas(), self.strides);
        let (Panels { depth, columns: count, .. }, width) = (self.scores.panels, self.mix.panels.columns);
        let (step, row_stride) =
            (even_part(rows.len(), self.block_rows).next_multiple_of(6), count.next_multiple_of(16));
        // SAFETY: passed on to the caller.
        unsafe {
            let (packed_keys, packed_values, start) =
                (scratch, scratch.add(areas[0]), scratch.add(areas[0] + areas[1]));
            if !self.direct {
                self.scores.panels.pack(keys, key_strides, 0..depth, 0..self.scores.panels.count(), packed_keys);
                self.mix.panels.pack(values, value_strides, 0..count, 0..self.mix.panels.count(), packed_values);
            }
            for row in halt.cut(rows.clone().step_by(step)) {
                let scores = Target { start, row_stride, rows: step.min(rows.end - row), columns: count };
                let result =
                    Target { start: output.add(row * width), row_stride: width, rows: scores.rows, columns: width };
                let queries = queries.wrapping_add(row * query_strides[0]);
                let multiply = |gemm: &Gemm, left, stride, right, target| {
                    gemm.multiply(&Block {
                        left,
                        rows: Rows::Strided(stride),
                        right,
                        panels: 0..gemm.panels.count(),
                        target,
                        epilogue: None,
                    });
                };
                let matrix = |start, row_stride| Source { start, row_stride, repeats: false };
                if self.direct {
                    for index in 0..scores.rows {
                        let query = queries.wrapping_add(index * query_strides[0]);
                        score_keys(
                            self.tier,
                            query,
                            matrix(keys, key_strides[1]),
                            depth,
                            start.add(index * row_stride),
                            count,
                        );
                    }
                } else {
                    multiply(&self.scores, queries, query_strides[0], packed_keys, scores);
                }
                let mask =
                    Source { start: mask, row_stride: mask_strides[0], repeats: mask_strides[1] == 0 }.from(row, 0);
                let Attention { scale, zero_nan, .. } = self.attention;
                soften(self.tier, scores.as_source(), &Softening { scale, mask, log: false, zero_nan }, scores);
                if self.direct {
                    for index in 0..scores.rows {
                        mix_values(
                            self.tier,
                            start.add(index * row_stride),
                            matrix(values, value_strides[0]),
                            count,
                            result.start.add(index * width),
                            width,
                        );
                    }
                } else {
                    multiply(&self.mix, start, row_stride, packed_values, result);
                }
            }
        }
    }
}

impl Kernel for Fused {
    fn scratch(&self) -> usize {
        self.areas().iter().sum::<usize>().saturating_mul(4 * if self.chunks > 1 { self.threads } else { 1 })
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let (inputs, output, scratch, halt) = (call.inputs, call.outputs[0], call.scratch, call.halt);
        let area = self.areas().iter().sum::<usize>();
        call.crew.parallel_for(self.chunks, |chunk, member| {
            let scratch = scratch.pointer::<f32>().wrapping_add(if self.chunks > 1 { member * area } else { 0 });
            for task in halt.cut(share(self.heads.count() * self.parts, chunk, self.chunks)) {
                let (head, part) = (task / self.parts, task % self.parts);
                let offsets = self.heads.locate(head).0;
                let operand = |index: usize| {
                    inputs
                        .get(index)
                        .map_or(Source::NONE.start, |input| input.pointer::<f32>().wrapping_offset(offsets[index]))
                };
                let output = output.pointer::<f32>().wrapping_add(head * self.queries * self.mix.panels.columns);
                // SAFETY: the offsets are within the operands, and no other task has this part of this head.
                unsafe {
                    self.attend(
                        std::array::from_fn(operand),
                        share_by(self.queries, 6, part, self.parts),
                        scratch,
                        output,
                        halt,
                    )
                }
            }
        });
        Ok(())
    }
}
