//! Attention in which each query sees one span of the keys: what its two kernels share.
//!
//! Many queries go in [bands](super::bands) over packed keys and values. A few, as in a step of generation, would not repay the
//! packing, and read the keys in place, in [segments](super::segments). Neither visits a key that no query sees, and no result's
//! bits depend on how many such keys there are. So the keys may be a cache with room to spare.

use std::ops::Range;

use oarlock_ir::{DType, SpanAttention};

use super::{bands, broadcast_strides, segments};
use crate::tuned::matrix::Matrix;
use crate::tuned::product::Strides;
use crate::tuned::product::floats::matmul::Matrices;
use crate::tuned::simd::Simd;
use crate::tuned::walk::Axes;
use crate::tuned::{convert, math};
use crate::{Bytes, Kernel, Machine, Request};

// The positions of the operands.
pub const QUERIES: usize = 0;
pub const KEYS: usize = 1;
pub const VALUES: usize = 2;
const SPANS: usize = 3;
pub const MASK: usize = 4;
const SINKS: usize = 5;
const OPERANDS: usize = 6;

/// The most queries of one head that read keys and values in place.
const MOST_SEGMENTED_QUERIES: usize = 4;

/// The operation, and the shapes and strides of its operands.
pub struct Spans {
    pub attention: SpanAttention,
    /// The batch and the heads, with each operand's strides.
    pub heads: Axes<OPERANDS>,
    /// How many neighbouring heads share their keys and values. They are a *group*.
    pub group_heads: usize,
    /// Each operand's strides within one head.
    pub strides: [Strides; OPERANDS],
    pub queries: usize,
    pub keys: usize,
    /// The type of the keys and the values.
    cache_type: DType,
    /// The elements of a key.
    pub depth: usize,
    /// The elements of a value.
    pub width: usize,
}

pub fn prepare(machine: &Machine, request: &Request<'_>, attention: SpanAttention) -> Box<dyn Kernel> {
    let result = Matrices::new(&request.results[0]);
    let operands: Vec<_> = request.operands.iter().map(|operand| Matrices::new(operand.layout)).collect();
    let batch_strides: Vec<_> =
        operands.iter().map(|operand| operand.batch.broadcast_strides(result.batch.rank())).collect();
    let heads: Axes<OPERANDS> = Axes::over(&result.batch.shape, &batch_strides);
    let group_heads = match heads.0.last() {
        Some(axis) if axis.strides[KEYS] == 0 && axis.strides[VALUES] == 0 => axis.length,
        _ => 1,
    };
    let spans = Spans {
        attention,
        heads,
        group_heads,
        strides: std::array::from_fn(|index| broadcast_strides(operands.get(index))),
        queries: result.rows,
        keys: operands[VALUES].rows,
        cache_type: request.operands[KEYS].layout.dtype,
        depth: operands[QUERIES].columns,
        width: result.columns,
    };
    let has_contiguous_rows = spans.strides[KEYS].row == 1 && spans.strides[VALUES].column == 1;
    if spans.queries <= MOST_SEGMENTED_QUERIES && has_contiguous_rows {
        segments::prepare(machine, spans)
    } else {
        bands::prepare(machine, spans)
    }
}

/// What belongs to each of some queries that lie evenly apart, as the rows of matrices.
#[derive(Clone, Copy)]
pub struct QueryRows {
    pub queries: Matrix,
    pub mask: Matrix,
    sinks: Matrix,
    spans: *const i64,
    span_stride: usize,
    keys: usize,
}

/// Some keys or values in `f32`, a row for each.
pub struct CacheRows {
    pub start: *const f32,
    pub strides: Strides,
}

impl Spans {
    /// Whether keys and values have to be widened before they are used.
    pub fn has_halves(&self) -> bool {
        self.cache_type != DType::F32
    }

    /// The `f32` in which so many keys, and as many values, are widened.
    pub fn widening_rooms(&self, keys: usize) -> [usize; 2] {
        [self.depth, self.width].map(|length| if self.has_halves() { keys.saturating_mul(length) } else { 0 })
    }

    /// Some of a group's [`KEYS`] or [`VALUES`]: where they lie, or widened into the room.
    ///
    /// # Safety
    /// The inputs must be those of a call, which has these keys. The room must be this thread's, and be
    /// [large enough](Self::widening_rooms).
    pub unsafe fn cache_rows(
        &self,
        inputs: &[Bytes],
        operand: usize,
        group: usize,
        keys: Range<usize>,
        room: Bytes,
    ) -> CacheRows {
        let own = self.strides[operand];
        let (strides, length) = match operand {
            KEYS => (Strides { row: own.column, column: own.row }, self.depth),
            _ => (own, self.width),
        };
        let first = self.heads.offsets(group * self.group_heads)[operand] as usize + keys.start * strides.row;
        if !self.has_halves() {
            return CacheRows { start: inputs[operand].pointer::<f32>().wrapping_add(first), strides };
        }
        // SAFETY: the room is this thread's, and has a row for each of the keys.
        let widened = unsafe { room.elements_mut::<f32>(0..keys.len() * length) };
        let piece = match strides {
            Strides { row, column: 1 } if row == length => widened.len(),
            Strides { column: 1, .. } => length,
            _ => 1,
        };
        for (number, floats) in widened.chunks_mut(piece.max(1)).enumerate() {
            let element = number * piece;
            let offset = first + element / length * strides.row + element % length * strides.column;
            // SAFETY: a piece is contiguous, and lies within these keys.
            let halves =
                unsafe { std::slice::from_raw_parts(inputs[operand].pointer::<u16>().add(offset), floats.len()) };
            convert::widen(halves, self.cache_type, floats);
        }
        CacheRows { start: room.pointer(), strides: Strides { row: length, column: 1 } }
    }

    /// The queries of one head.
    pub fn rows(&self, inputs: &[Bytes], head: usize) -> QueryRows {
        self.rows_by(inputs, head, 0, self.strides.map(|strides| strides.row))
    }

    /// One query of each head of a group.
    pub fn rows_across_heads(&self, inputs: &[Bytes], group: usize, query: usize) -> QueryRows {
        let steps = self.heads.inner_strides().map(|stride| if self.group_heads > 1 { stride as usize } else { 0 });
        self.rows_by(inputs, group * self.group_heads, query, steps)
    }

    /// From one query of one head on, with these distances between the rows of each operand.
    fn rows_by(&self, inputs: &[Bytes], head: usize, query: usize, steps: [usize; OPERANDS]) -> QueryRows {
        const NO_SINKS: Matrix = Matrix { start: &f32::NEG_INFINITY, ..Matrix::ZEROS };
        let offsets = self.heads.offsets(head);
        let first = |operand: usize| offsets[operand] as usize + query * self.strides[operand].row;
        let matrix = |operand: usize| {
            let start = inputs.get(operand)?.pointer::<f32>().wrapping_add(first(operand));
            Some(Matrix { start, row_stride: steps[operand], repeats: self.strides[operand].column == 0 })
        };
        QueryRows {
            queries: matrix(QUERIES).expect("attention has queries"),
            mask: matrix(MASK).unwrap_or(Matrix::ZEROS),
            sinks: matrix(SINKS).unwrap_or(NO_SINKS),
            spans: inputs[SPANS].pointer::<i64>().wrapping_add(first(SPANS)),
            span_stride: steps[SPANS],
            keys: self.keys,
        }
    }
}

impl QueryRows {
    /// The rows from this one on.
    pub fn from(self, row: usize) -> Self {
        Self {
            queries: self.queries.at(row, 0),
            mask: self.mask.at(row, 0),
            sinks: self.sinks.at(row, 0),
            spans: self.spans.wrapping_add(row * self.span_stride),
            ..self
        }
    }

    /// The keys that a query sees.
    ///
    /// # Safety
    /// The row must be one of a call's queries.
    #[inline]
    pub unsafe fn span(&self, row: usize) -> Range<usize> {
        // SAFETY: the spans are dense and broadcast to the queries, so this one has a pair of numbers.
        let span = unsafe { self.spans.add(row * self.span_stride).cast::<[i64; 2]>().read() };
        let [first, end] = span.map(|bound| bound.clamp(0, self.keys as i64) as usize);
        first..end
    }

    /// A query's sink, which is minus infinity if it has none.
    ///
    /// # Safety
    /// The row must be one of a call's queries.
    #[inline]
    pub unsafe fn sink(&self, row: usize) -> f32 {
        // SAFETY: the sinks broadcast to the queries, so this one has a number.
        unsafe { *self.sinks.at(row, 0).start }
    }
}

/// The weight of a sink, relative to itself.
pub fn sink_weight(sink: f32) -> f32 {
    match sink {
        f32::NEG_INFINITY => 0.0,
        _ if sink.is_finite() => 1.0,
        _ => f32::NAN,
    }
}

/// The keys that are in both ranges.
#[inline]
pub fn overlap(first: &Range<usize>, second: &Range<usize>) -> Range<usize> {
    first.start.max(second.start)..first.end.min(second.end)
}

/// The shortest range that covers all these.
pub fn hull(ranges: impl Iterator<Item = Range<usize>>) -> Range<usize> {
    let used = ranges.filter(|range| !range.is_empty());
    used.reduce(|hull, range| hull.start.min(range.start)..hull.end.max(range.end)).unwrap_or_default()
}

/// The positions of some keys among those from `first` on.
#[inline]
pub fn counted_from(first: usize, keys: &Range<usize>) -> Range<usize> {
    keys.start - first..keys.end - first
}

/// Applies the cap, if there is one, to products of a query and keys. It returns what they must then be multiplied by.
#[inline(always)]
pub fn cap_scores<S: Simd>(s: S, attention: SpanAttention, products: &mut [f32]) -> f32 {
    let Some(cap) = attention.cap else { return attention.scale };
    for vector in products.chunks_mut(S::LANES) {
        // SAFETY: the chunk has this many lanes, which are at most a vector.
        let products = unsafe { s.load_some(vector.as_ptr(), vector.len()) };
        let capped = math::tanh(s, s.mul(products, s.splat(attention.scale / cap)));
        // SAFETY: these are the lanes that were just loaded.
        unsafe { s.store_some(vector.as_mut_ptr(), vector.len(), capped) };
    }
    cap
}
