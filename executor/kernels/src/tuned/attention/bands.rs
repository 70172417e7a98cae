//! Attention within spans, for many queries. Its scratch space does not grow with the number of queries or keys.
//!
//! The keys go by in *blocks*, and the softmax is a running one. Each query keeps its largest score so far, the total of
//! its weights relative to that, and in the result the sum of the values by those weights. When a block has a larger
//! score, the total and the sum *decay* by the exponential of the difference. At the end the sum is divided by the total.
//!
//! A *band* is a few queries of one head, which go through the products together. In each block it takes only the keys from
//! the first that one of its queries sees to the last, so causal attention does half the work, and a window only its own.
//! A *task* is some bands of the heads that share their keys and values. It packs each block once for all of them.
//!
//! Blocks and bands start at multiples of fixed sizes, so no choice of tasks changes a result's bits.

use std::ops::Range;

use oarlock_ir::SpanAttention;
use smallvec::SmallVec;

use super::spanned::{KEYS, Spans, VALUES, cap_scores, counted_from, hull, overlap, sink_weight};
use super::{SOFTMAX_COST, pack};
use crate::halt::Halt;
use crate::tuned::math;
use crate::tuned::matrix::{Matrix, MatrixMut};
use crate::tuned::product::floats::{FloatOperands, Floats, TILE_ROWS};
use crate::tuned::product::{Block, MEMORY_BOUND_ROWS, Panels, Strides, nanoseconds};
use crate::tuned::rooms::Rooms;
use crate::tuned::simd::{LINE_FLOATS, tiered};
use crate::tuned::softmax::{Softmax, exponentiate, score};
use crate::tuned::walk::share;
use crate::{Bytes, Call, Error, Kernel, Machine, Tier};

/// The keys in a block. With heads of 128, its keys and values take half of a small second-level cache.
const BLOCK_KEYS: usize = 256;
/// The queries in a band. Its scores for one block then fit the first-level cache.
const BAND_ROWS: usize = 4 * TILE_ROWS;
/// The distance between the rows of a band's scores. The extra line keeps them out of each other's sets in the cache.
const SCORES_STRIDE: usize = BLOCK_KEYS + LINE_FLOATS;
/// With this many bands, packing a block is a few hundredths of the work on it.
const MOST_TASK_BANDS: usize = 16;
/// Spans make tasks unequal, so there may be this many times as many chunks as equal work would be given.
const FINER_CHUNKS: usize = 4;

struct Banded {
    tier: Tier,
    spans: Spans,
    /// The layouts of a whole block of keys, and of values.
    key_panels: Panels,
    value_panels: Panels,
    /// The bands of one group, and the tasks into which they are cut.
    group_bands: usize,
    group_tasks: usize,
    chunks: usize,
    /// Each thread's packed keys, packed values, scores, sums of one block's values, and widened keys and values.
    rooms: Rooms<6>,
}

pub fn prepare(machine: &Machine, spans: Spans) -> Box<dyn Kernel> {
    let Spans { ref heads, group_heads, queries, keys, depth, width, .. } = spans;
    let key_panels = Panels::new(machine.tier, depth, BLOCK_KEYS);
    let value_panels = Panels::new(machine.tier, BLOCK_KEYS, width);

    let query_cost = keys.saturating_mul(key_panels.depth + value_panels.columns + SOFTMAX_COST);
    let cost = (heads.count() * queries.max(MEMORY_BOUND_ROWS)).saturating_mul(query_cost);
    let wanted = machine.chunks(usize::MAX, nanoseconds(cost));
    let groups = heads.count() / group_heads;
    let group_bands = queries.div_ceil(BAND_ROWS) * group_heads;
    let group_tasks = wanted.div_ceil(groups).clamp(group_bands.div_ceil(MOST_TASK_BANDS), group_bands);
    let chunks = if wanted == 1 { 1 } else { (groups * group_tasks).min(FINER_CHUNKS * wanted) };

    let band_rows = queries.min(BAND_ROWS);
    let [wide_keys, wide_values] = spans.widening_rooms(BLOCK_KEYS);
    let areas =
        [key_panels.size(), value_panels.size(), band_rows * SCORES_STRIDE, band_rows * width, wide_keys, wide_values];
    Box::new(Banded {
        tier: machine.tier,
        spans,
        key_panels,
        value_panels,
        group_bands,
        group_tasks,
        chunks,
        rooms: Rooms::new(machine, chunks, areas),
    })
}

/// Where one query's softmax stands.
#[derive(Clone, Default)]
struct Query {
    span: Range<usize>,
    largest: f32,
    total: f32,
    /// What the latest block has multiplied the earlier weights by.
    decay: f32,
}

struct Band {
    /// Its rows of the queries, of the mask and of the result.
    queries: Matrix,
    mask: Matrix,
    result: MatrixMut,
    /// Only as many are used as the result has rows.
    states: [Query; BAND_ROWS],
    /// The hull of its queries' spans.
    seen: Range<usize>,
}

tiered!(
    /// Turns a band's products with some keys into weights, and brings its queries' states up to date. A key that a query
    /// does not see gets a weight of 0.
    ///
    /// # Safety
    /// The scores must be this thread's, with a row for each of the band's and a column for each of the keys, at which
    /// the band's mask must be readable.
    unsafe fn weigh(s: S, attention: SpanAttention, band: &mut Band, keys: Range<usize>, scores: MatrixMut) {
        // SAFETY: the row is one of the scores', and is used through one slice at a time.
        let row_of = |row: usize| unsafe { std::slice::from_raw_parts_mut(scores.element(row, 0), scores.columns) };
        let states = &mut band.states[..scores.rows];
        // All rows take the first pass before any takes the second, so that the latencies of their maxima overlap.
        let mut peaks = [f32::NEG_INFINITY; BAND_ROWS];
        for (row, (query, peak)) in states.iter().zip(&mut peaks).enumerate() {
            let seen = overlap(&query.span, &keys);
            if seen.is_empty() {
                continue;
            }
            let own = &mut row_of(row)[counted_from(keys.start, &seen)];
            let scale = cap_scores(s, attention, own);
            let softmax = Softmax { scale, mask: band.mask.at(row, seen.start), log: false, zero_nan: false };
            let start = own.as_mut_ptr();
            // SAFETY: these are the row's own scores, and the mask at the same keys.
            *peak = unsafe { score(s, Matrix::new(start, 0), &softmax, 0, start, seen.len()) };
        }
        for (row, (query, peak)) in states.iter_mut().zip(peaks).enumerate() {
            let weights = row_of(row);
            let seen = overlap(&query.span, &keys);
            if seen.is_empty() {
                weights.fill(0.0);
                continue;
            }
            let own = counted_from(keys.start, &seen);
            if own.len() < weights.len() {
                weights[..own.start].fill(0.0);
                weights[own.end..].fill(0.0);
            }
            let largest = query.largest.max(peak);
            // While every score so far is minus infinity, every weight is 0.
            let base = if largest == f32::NEG_INFINITY { 0.0 } else { largest };
            query.decay = s.lanes(math::exp_flushed(s, s.splat(query.largest - base)))[0];
            query.largest = largest;
            query.total = query.total * query.decay + exponentiate(s, &mut weights[own], base, false);
        }
    }
);

tiered!(
    /// Lets the band's results decay, and adds the sums of the values of some keys, for the queries that see any of those.
    ///
    /// # Safety
    /// The band's results must be this thread's, and `sums` a matrix of their size.
    unsafe fn accumulate(s: S, band: &Band, keys: Range<usize>, sums: Matrix) {
        let result = band.result;
        for (row, query) in band.states[..result.rows].iter().enumerate() {
            if overlap(&query.span, &keys).is_empty() {
                continue;
            }
            for column in (0..result.columns).step_by(S::LANES) {
                let lanes = S::LANES.min(result.columns - column);
                let to = result.element(row, column);
                // SAFETY: so many lanes are left of this row, in the results and in the sums.
                unsafe {
                    let sum = s.mul_add(s.load_some(to, lanes), s.splat(query.decay), sums.load(s, row, column, lanes));
                    s.store_some(to, lanes, sum);
                }
            }
        }
    }
);

/// Some keys within one block, and their values.
struct KeyBlock {
    keys: Range<usize>,
    /// The layouts in which they are packed.
    key_panels: Panels,
    value_panels: Panels,
}

impl Banded {
    /// A band of one group, with its results set to zero. Bands that follow each other have the same queries in
    /// different heads, and so see the same keys.
    ///
    /// # Safety
    /// The ranges must be those of a call, and the band this thread's.
    unsafe fn begin_band(&self, inputs: &[Bytes], output: Bytes, group: usize, number: usize) -> Band {
        let head = group * self.spans.group_heads + number % self.spans.group_heads;
        let first_row = number / self.spans.group_heads * BAND_ROWS;
        let rows = BAND_ROWS.min(self.spans.queries - first_row);
        let rows_of_head = self.spans.rows(inputs, head).from(first_row);

        let mut states: [Query; BAND_ROWS] = Default::default();
        for (row, query) in states[..rows].iter_mut().enumerate() {
            // SAFETY: this is one of the head's queries.
            (query.span, query.largest) = unsafe { (rows_of_head.span(row), rows_of_head.sink(row)) };
            query.total = sink_weight(query.largest);
        }

        let width = self.value_panels.columns;
        let first = (head * self.spans.queries + first_row) * width;
        // SAFETY: these are the band's rows of the result, which are this thread's.
        let result = unsafe { output.elements_mut::<f32>(first..first + rows * width) };
        result.fill(0.0);
        Band {
            queries: rows_of_head.queries,
            mask: rows_of_head.mask,
            result: MatrixMut::dense(result.as_mut_ptr(), rows, width),
            seen: hull(states.iter().map(|query| query.span.clone())),
            states,
        }
    }

    /// Takes the keys of a block that a band sees into its softmax and its results.
    ///
    /// # Safety
    /// The block must be of the band's group, and be packed in the room. The band and the room must be this thread's.
    unsafe fn attend(&self, band: &mut Band, block: &KeyBlock, room: [Bytes; 6]) {
        let keys = overlap(&band.seen, &block.keys);
        if keys.is_empty() {
            return;
        }
        let [packed_keys, packed_values, scores, sums, ..] = room;
        let within = counted_from(block.keys.start, &keys);
        let rows = band.result.rows;
        let block_scores = MatrixMut::dense(scores.pointer(), rows, SCORES_STRIDE).only_columns(0..block.keys.len());
        let scores = block_scores.only_columns(within.clone());
        let sums = MatrixMut::dense(sums.pointer(), rows, band.result.columns);

        let Panels { depth, width, .. } = block.key_panels;
        let panels = within.start / width..within.end.div_ceil(width);
        let floats = Floats::over_depth(self.tier, block.key_panels, 0..depth);
        let operands = FloatOperands::strided(band.queries.start, band.queries.row_stride, packed_keys.pointer());
        // SAFETY: the panels are among those that were packed, and the room has a score for each of their keys.
        unsafe { Block { panels, target: block_scores, epilogue: None }.multiply(&floats, &operands) };

        // SAFETY: the scores of these keys have just been written, and the mask broadcasts to all keys.
        unsafe { weigh(self.tier, self.spans.attention, band, keys.clone(), scores) };

        let panels = 0..block.value_panels.count();
        let floats = Floats::over_depth(self.tier, block.value_panels, within);
        let operands = FloatOperands::strided(block_scores.start, SCORES_STRIDE, packed_values.pointer());
        // SAFETY: the depth covers only keys that have a weight and a packed value, and the room has the sums.
        unsafe { Block { panels, target: sums, epilogue: None }.multiply(&floats, &operands) };
        // SAFETY: the sums have just been written, and the band is this thread's.
        unsafe { accumulate(self.tier, band, keys, sums.as_input()) };
    }

    /// # Safety
    /// The ranges must be those of a call, and the task and the room this thread's.
    unsafe fn run_task(&self, task: usize, inputs: &[Bytes], output: Bytes, room: [Bytes; 6], halt: Halt<'_>) {
        let group = task / self.group_tasks;
        let mut bands = SmallVec::<[Band; MOST_TASK_BANDS]>::new();
        for number in share(self.group_bands, task % self.group_tasks, self.group_tasks) {
            // SAFETY: each band is in one task.
            bands.push(unsafe { self.begin_band(inputs, output, group, number) });
        }

        let seen = hull(bands.iter().map(|band| band.seen.clone()));
        for number in halt.cut(seen.start / BLOCK_KEYS..seen.end.div_ceil(BLOCK_KEYS)) {
            let keys = overlap(&seen, &(number * BLOCK_KEYS..(number + 1) * BLOCK_KEYS));
            let block = KeyBlock {
                key_panels: Panels { columns: keys.len(), ..self.key_panels },
                value_panels: Panels { depth: keys.len(), ..self.value_panels },
                keys,
            };
            let [packed_keys, packed_values, _, _, wide_keys, wide_values] = room;
            // SAFETY: spans are clamped to the keys, and the room has areas for a whole block of each operand.
            unsafe {
                let keys = self.spans.cache_rows(inputs, KEYS, group, block.keys.clone(), wide_keys);
                let as_columns = Strides { row: keys.strides.column, column: keys.strides.row };
                pack(&block.key_panels, keys.start, as_columns, packed_keys);
                let values = self.spans.cache_rows(inputs, VALUES, group, block.keys.clone(), wide_values);
                pack(&block.value_panels, values.start, values.strides, packed_values);
            }
            for band in &mut bands {
                // SAFETY: the block is of this task's group, and has been packed.
                unsafe { self.attend(band, &block, room) };
            }
        }

        for Band { result, states, .. } in &bands {
            for (row, query) in states[..result.rows].iter().enumerate() {
                // SAFETY: this is one of the band's rows of the result.
                let sums = unsafe { std::slice::from_raw_parts_mut(result.element(row, 0), result.columns) };
                if query.total == 0.0 {
                    sums.fill(0.0);
                } else {
                    let factor = query.total.recip();
                    sums.iter_mut().for_each(|sum| *sum *= factor);
                }
            }
        }
    }
}

impl Kernel for Banded {
    fn scratch(&self) -> usize {
        self.rooms.bytes()
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Call { inputs, outputs, scratch, halt, .. } = *call;
        let tasks = self.spans.heads.count() / self.spans.group_heads * self.group_tasks;
        call.crew.parallel_for(self.chunks, |chunk, member| {
            let room = self.rooms.areas(scratch, member);
            for task in halt.cut(share(tasks, chunk, self.chunks)) {
                // SAFETY: these are the call's ranges. Each task is in one chunk, and each member has its own room.
                unsafe { self.run_task(task, inputs, outputs[0], room, halt) }
            }
        });
        Ok(())
    }
}
