//! The geometry that convolutions and pools share, and the transposes that let them take channels first.

use std::ops::Range;

use oarlock_ir::geometry::Sweep;

use super::copy::densify;
use super::walk::share_matrix;
use crate::sequence::{Port, Sequence};
use crate::{Kernel, Layout, Machine};

/// Images with channels last. One spatial axis counts as a single row.
#[derive(Clone, Copy, Debug)]
pub struct Image {
    pub batch: usize,
    pub rows: Sweep,
    pub columns: Sweep,
    /// The channels of the input, and of the result.
    pub inputs: usize,
    pub outputs: usize,
}

impl Image {
    /// `sweep(axis, length)` gives each of the one or two spatial axes.
    pub fn new(input: &Layout, result: &Layout, sweep: impl Fn(usize, usize) -> Option<Sweep>) -> Option<Self> {
        let (rows, columns) = match input.shape[..] {
            [_, width, _] => (Sweep::UNIT, sweep(0, width)?),
            [_, height, width, _] => (sweep(0, height)?, sweep(1, width)?),
            _ => return None,
        };
        Some(Self {
            batch: input.shape[0],
            rows,
            columns,
            inputs: *input.shape.last()?,
            outputs: *result.shape.last()?,
        })
    }

    pub fn output_pixels(&self) -> usize {
        self.batch * self.rows.output * self.columns.output
    }

    /// The lines of the result that a chunk takes, each with a span of its columns. Under a large window a line comes in
    /// several spans, so that a run can halt between them.
    #[inline]
    pub fn pieces(&self, chunk: usize, chunks: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        const TERMS: usize = 1 << 22;
        let (lines, Range { start, end }) =
            share_matrix(self.batch * self.rows.output, self.columns.output, chunk, chunks);
        let terms = self.rows.taps.saturating_mul(self.columns.taps).saturating_mul(self.inputs);
        // A depthwise convolution takes 8 pixels at a time.
        let width = TERMS.div_ceil(terms.max(1)).next_multiple_of(8);
        lines.flat_map(move |line| (start..end).step_by(width).map(move |first| (line, first..end.min(first + width))))
    }

    /// The number of a pixel of the result.
    #[inline]
    pub fn output_pixel(&self, image: usize, row: usize, column: usize) -> usize {
        (image * self.rows.output + row) * self.columns.output + column
    }

    /// Where a pixel of the input starts.
    #[inline]
    pub fn input_offset(&self, image: usize, row: usize, column: usize) -> usize {
        ((image * self.rows.input + row) * self.columns.input + column) * self.inputs
    }
}

/// The inputs, padding included, that a run of `count` outputs reads from first to last.
pub fn reach(sweep: &Sweep, count: usize) -> usize {
    ((count - 1).saturating_mul(sweep.stride)).saturating_add((sweep.taps - 1) * sweep.dilation + 1)
}

/// The taps of an output that fall inside the input.
#[inline]
pub fn taps_inside(sweep: &Sweep, output: usize) -> Range<usize> {
    let start = output * sweep.stride;
    let count = |distance: usize| {
        if sweep.dilation == 1 { distance } else { distance.div_ceil(sweep.dilation) }.min(sweep.taps)
    };
    count(sweep.before.saturating_sub(start))..count((sweep.before + sweep.input).saturating_sub(start))
}

/// Wraps a kernel for channels last, which `prepare` makes from the input's and the result's layouts there.
pub fn channels_first(
    machine: &Machine,
    input: &Layout,
    result: &Layout,
    operands: usize,
    prepare: impl FnOnce(&Layout, &Layout) -> Option<Box<dyn Kernel>>,
) -> Option<Box<dyn Kernel>> {
    let rotated = |layout: &Layout, by: usize| {
        let mut view = layout.clone();
        view.shape[1..].rotate_left(by);
        view.strides[1..].rotate_left(by);
        view
    };
    let dense = |layout: &Layout| Layout::dense(layout.dtype, &layout.shape);
    let (moved_input, moved_result) = (dense(&rotated(input, 1)), dense(&rotated(result, 1)));
    let mut sequence = Sequence::default();
    let (before, after) = (sequence.temporary(&moved_input), sequence.temporary(&moved_result));
    sequence.push(densify(machine, &rotated(input, 1)), [Port::Input(0)], before);
    sequence.push(
        prepare(&moved_input, &moved_result)?,
        [before].into_iter().chain((1..operands).map(Port::Input)),
        after,
    );
    sequence.push(densify(machine, &rotated(&moved_result, result.rank() - 2)), [after], Port::Output);
    Some(Box::new(sequence))
}
