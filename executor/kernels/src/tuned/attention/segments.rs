//! Attention within spans, for a few queries and any number of keys.
//!
//! The keys are cut into *segments* at multiples of a fixed size. A task takes one segment of one group of heads, so its keys and
//! values come from memory once for all of those. It leaves a *partial* for each query: the largest score, the total of the weights
//! relative to that, and the sum of the values by those weights. Each query's partials are then merged in order.
//!
//! So threads can share a single long cache, and still no choice of tasks changes a result's bits. Only segments that some query
//! sees are tasks, and how far they are split among threads is decided in each run, from the spans.

use std::ops::Range;

use oarlock_ir::SpanAttention;

use super::in_place::{NOTHING_NEXT, mix_values, score_keys};
use super::spanned::{KEYS, QueryRows, Spans, VALUES, cap_scores, counted_from, hull, overlap, sink_weight};
use crate::tuned::math;
use crate::tuned::matrix::{Matrix, MatrixMut};
use crate::tuned::rooms::Rooms;
use crate::tuned::simd::{LINE_FLOATS, tiered};
use crate::tuned::softmax::{Softmax, exponentiate, score};
use crate::tuned::walk::share;
use crate::{Bytes, Call, Error, Kernel, Machine};

/// The keys in a segment. With heads of 64, its keys and values fill the first-level cache, and its partials are a few hundredths
/// of that.
const SEGMENT_KEYS: usize = 64;
/// The most heads whose scores are held at once.
const MOST_ROWS: usize = 12;
/// About how many elements one core reads from memory in a nanosecond, and how many of a partial it merges.
const ELEMENTS_A_NANOSECOND: usize = 5;
/// The arithmetic of this many queries takes about as long as reading their keys and values.
const MEMORY_BOUND_ROWS: usize = 6;

// A partial starts with these two numbers, and the sum follows.
const LARGEST: usize = 0;
const TOTAL: usize = 1;
const SUM: usize = 2;

struct Segmented {
    machine: Machine,
    spans: Spans,
    groups: usize,
    /// The segments of all the keys.
    segments: usize,
    /// The elements of a task's partials. They lie query by query and then head by head, and end on a cache line.
    task_floats: usize,
    /// Each thread's widened keys and values. They come before the partials in the scratch space.
    rooms: Rooms<2>,
}

pub fn prepare(machine: &Machine, spans: Spans) -> Box<dyn Kernel> {
    Box::new(Segmented {
        machine: *machine,
        groups: spans.heads.count() / spans.group_heads,
        segments: spans.keys.div_ceil(SEGMENT_KEYS),
        task_floats: (spans.queries * spans.group_heads * (SUM + spans.width)).next_multiple_of(LINE_FLOATS),
        rooms: Rooms::new(machine, usize::MAX, spans.widening_rooms(SEGMENT_KEYS)),
        spans,
    })
}

/// The segments in which some keys lie.
fn segments_of(keys: &Range<usize>) -> Range<usize> {
    if keys.is_empty() { 0..0 } else { keys.start / SEGMENT_KEYS..keys.end.div_ceil(SEGMENT_KEYS) }
}

tiered!(
    /// Turns some queries' products with some keys into weights, and starts their partials. A key that a query does not see gets a
    /// weight of 0.
    ///
    /// # Safety
    /// The scores and the partials must be this thread's, with a row for each of the queries. The scores have a column for each key.
    unsafe fn weigh(
        s: S,
        attention: SpanAttention,
        rows: QueryRows,
        keys: Range<usize>,
        scores: MatrixMut,
        partials: MatrixMut,
    ) {
        for row in 0..scores.rows {
            // SAFETY: this is one of the queries, and its row of the scores.
            let (span, weights) =
                unsafe { (rows.span(row), std::slice::from_raw_parts_mut(scores.element(row, 0), keys.len())) };
            let seen = overlap(&span, &keys);
            if seen.is_empty() {
                weights.fill(0.0);
                continue;
            }
            let own = counted_from(keys.start, &seen);
            if own.len() < weights.len() {
                weights[..own.start].fill(0.0);
                weights[own.end..].fill(0.0);
            }
            let own = &mut weights[own];
            let scale = cap_scores(s, attention, own);
            let softmax = Softmax { scale, mask: rows.mask.at(row, seen.start), log: false, zero_nan: false };
            let start = own.as_mut_ptr();
            // SAFETY: these are the row's own scores, and the mask at the same keys.
            let largest = unsafe { score(s, Matrix::new(start, 0), &softmax, 0, start, seen.len()) };
            // If every score is minus infinity, every weight is 0.
            let total = exponentiate(s, own, if largest == f32::NEG_INFINITY { 0.0 } else { largest }, false);
            // SAFETY: the query has a partial.
            unsafe {
                *partials.element(row, LARGEST) = largest;
                *partials.element(row, TOTAL) = total;
            }
        }
    }
);

tiered!(
    /// Merges a query's sink and its partials, which are the rows of a matrix, into its result.
    ///
    /// # Safety
    /// So many partials must be readable, each with a sum as long as the result.
    unsafe fn merge(s: S, sink: f32, partials: Matrix, count: usize, result: &mut [f32]) {
        let length = SUM + result.len();
        // SAFETY: this is one of the partials.
        let partial = |index: usize| unsafe { std::slice::from_raw_parts(partials.at(index, 0).start, length) };
        let largest = (0..count).fold(sink, |largest, index| largest.max(partial(index)[LARGEST]));
        let base = if largest == f32::NEG_INFINITY { 0.0 } else { largest };
        let mut total = sink_weight(sink) * s.lanes(math::exp_flushed(s, s.splat(sink - base)))[0];
        result.fill(0.0);
        for index in 0..count {
            let partial = partial(index);
            let factor = s.lanes(math::exp_flushed(s, s.splat(partial[LARGEST] - base)))[0];
            total += partial[TOTAL] * factor;
            result.iter_mut().zip(&partial[SUM..]).for_each(|(sum, part)| *sum += part * factor);
        }
        if total == 0.0 {
            result.fill(0.0);
        } else {
            let factor = total.recip();
            result.iter_mut().for_each(|sum| *sum *= factor);
        }
    }
);

impl Segmented {
    /// Into how many chunks to split so many segments of every group.
    fn task_chunks(&self, segments: usize) -> usize {
        let Spans { queries, group_heads, depth, width, .. } = self.spans;
        let tasks = self.groups.saturating_mul(segments);
        let elements = tasks.saturating_mul(SEGMENT_KEYS * (depth + width));
        let passes = (queries * group_heads).div_ceil(MEMORY_BOUND_ROWS);
        self.machine.chunks(tasks, elements.saturating_mul(passes) / ELEMENTS_A_NANOSECOND)
    }

    /// Where one task's partials for one query start, at the group's first head.
    fn partials(&self, scratch: Bytes, group: usize, segment: usize, query: usize) -> *mut f32 {
        let task = group * self.segments + segment;
        let within = query * self.spans.group_heads * (SUM + self.spans.width);
        scratch.pointer::<f32>().wrapping_byte_add(self.rooms.bytes()).wrapping_add(task * self.task_floats + within)
    }

    /// The keys that any query of a group sees.
    ///
    /// # Safety
    /// The inputs must be those of a call.
    unsafe fn seen(&self, inputs: &[Bytes], group: usize) -> Range<usize> {
        hull((0..self.spans.queries).flat_map(|query| {
            let rows = self.spans.rows_across_heads(inputs, group, query);
            // SAFETY: this is one of the group's heads.
            (0..self.spans.group_heads).map(move |head| unsafe { rows.span(head) })
        }))
    }

    /// # Safety
    /// The ranges must be those of a call, in which no other thread has this segment of this group, or these rooms.
    unsafe fn run_task(&self, inputs: &[Bytes], scratch: Bytes, wide: [Bytes; 2], group: usize, segment: usize) {
        let Spans { attention, group_heads, depth, width, .. } = self.spans;
        let tier = self.machine.tier;
        // SAFETY: the caller vouches for the inputs.
        let own =
            overlap(&unsafe { self.seen(inputs, group) }, &(segment * SEGMENT_KEYS..(segment + 1) * SEGMENT_KEYS));
        if own.is_empty() {
            return;
        }
        let [own_keys, own_values] = [(KEYS, wide[0]), (VALUES, wide[1])].map(|(operand, room)| {
            // SAFETY: spans are clamped to the keys, and each room holds a whole segment.
            let rows = unsafe { self.spans.cache_rows(inputs, operand, group, own.clone(), room) };
            Matrix::new(rows.start, rows.strides.row)
        });
        let next_keys = if self.spans.has_halves() { NOTHING_NEXT } else { own_keys.at(own.len(), 0) };
        let mut room = std::mem::MaybeUninit::<[[f32; SEGMENT_KEYS]; MOST_ROWS]>::uninit();

        for query in 0..self.spans.queries {
            for head in (0..group_heads).step_by(MOST_ROWS) {
                let count = MOST_ROWS.min(group_heads - head);
                let rows = self.spans.rows_across_heads(inputs, group, query).from(head);
                // SAFETY: these are heads of the group.
                let seen = hull((0..count).map(|row| unsafe { rows.span(row) }));
                let keys = overlap(&seen, &own);
                if keys.is_empty() {
                    continue;
                }
                let values = own_values.at(keys.start - own.start, 0);
                let scores =
                    MatrixMut::dense(room.as_mut_ptr().cast(), count, SEGMENT_KEYS).only_columns(0..keys.len());
                let first_partial = self.partials(scratch, group, segment, query).wrapping_add(head * (SUM + width));
                let partials = MatrixMut::dense(first_partial, count, SUM + width);
                // SAFETY: spans are clamped to the keys, the room has a score for each of these, and the partials are this task's.
                unsafe {
                    score_keys(tier, rows.queries, own_keys.at(keys.start - own.start, 0), depth, scores, values);
                    weigh(tier, attention, rows, keys.clone(), scores, partials);
                    mix_values(tier, scores, values, partials.only_columns(SUM..SUM + width), next_keys);
                }
            }
        }
    }

    /// # Safety
    /// The ranges must be those of a call whose tasks are done, and no other thread may have this group.
    unsafe fn merge_group(&self, inputs: &[Bytes], scratch: Bytes, output: Bytes, group: usize) {
        let Spans { queries, group_heads, width, .. } = self.spans;
        for query in 0..queries {
            let rows = self.spans.rows_across_heads(inputs, group, query);
            for head in 0..group_heads {
                let first = ((group * group_heads + head) * queries + query) * width;
                // SAFETY: this is one of the group's queries and its result. Each segment that it sees has left it a partial.
                unsafe {
                    let segments = segments_of(&rows.span(head));
                    let start = self.partials(scratch, group, segments.start, query).wrapping_add(head * (SUM + width));
                    let result = output.elements_mut(first..first + width);
                    merge(
                        self.machine.tier,
                        rows.sink(head),
                        Matrix::new(start, self.task_floats),
                        segments.len(),
                        result,
                    );
                }
            }
        }
    }
}

impl Kernel for Segmented {
    fn scratch(&self) -> usize {
        let tasks = self.groups.saturating_mul(self.segments);
        tasks.saturating_mul(self.task_floats * size_of::<f32>()).saturating_add(self.rooms.bytes())
    }

    fn chunks(&self) -> usize {
        self.task_chunks(self.segments)
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Call { inputs, outputs, scratch, halt, .. } = *call;
        // SAFETY: these are the call's inputs.
        let segments = segments_of(&hull((0..self.groups).map(|group| unsafe { self.seen(inputs, group) })));
        let tasks = self.groups * segments.len();
        let chunks = self.task_chunks(segments.len());
        call.crew.parallel_for(chunks, |chunk, member| {
            let wide = self.rooms.areas(scratch, member);
            for task in halt.cut(share(tasks, chunk, chunks)) {
                // SAFETY: these are the call's ranges. Each task is in one chunk, and each member has its own rooms.
                unsafe {
                    self.run_task(inputs, scratch, wide, task / segments.len(), segments.start + task % segments.len())
                }
            }
        });

        let chunks = self.machine.chunks(self.groups, tasks * self.task_floats / ELEMENTS_A_NANOSECOND);
        call.crew.parallel_for(chunks, |chunk, _| {
            for group in share(self.groups, chunk, chunks) {
                // SAFETY: these are the call's ranges, and each group is in one chunk.
                unsafe { self.merge_group(inputs, scratch, outputs[0], group) }
            }
        });
        Ok(())
    }
}
