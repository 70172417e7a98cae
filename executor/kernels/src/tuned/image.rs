//! The geometry that convolutions and pools share, and the transposes that let them take channels first.

use std::ops::Range;

use oarlock_ir::geometry::Sweep;

use super::copy::densify;
use super::walk::{Rectangle, share_matrix};
use crate::sequence::{Port, Sequence};
use crate::{Kernel, Layout, Machine};

/// One number for each of an image's two directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Planar {
    pub down: usize,
    pub across: usize,
}

impl Planar {
    /// The numbers of one or two spatial axes. One axis counts as a single row.
    pub fn of_axes(values: &[usize]) -> Option<Self> {
        match *values {
            [across] => Some(Self { down: 1, across }),
            [down, across] => Some(Self { down, across }),
            _ => None,
        }
    }

    #[inline]
    pub fn area(self) -> usize {
        self.down * self.across
    }
}

/// Images with channels last. One spatial axis counts as a single row, and with three, each slice of a volume is an image.
#[derive(Clone, Copy, Debug)]
pub struct Image {
    /// The images of the result.
    pub batch: usize,
    /// The first of three spatial axes. With fewer, it changes nothing, and an image has the same number on both sides.
    pub slices: Sweep,
    pub rows: Sweep,
    pub columns: Sweep,
    /// The channels of the input.
    pub inputs: usize,
    /// The channels of the result.
    pub outputs: usize,
}

/// Consecutive pixels in one row of the result.
pub struct Span {
    /// Which image of the batch.
    pub number: usize,
    pub row: usize,
    pub columns: Range<usize>,
}

/// A depthwise convolution takes this many pixels at a time, so spans are cut at multiples of it.
pub const SPAN_UNIT: usize = 8;

impl Image {
    /// `sweep(axis, length)` gives each of up to three spatial axes.
    pub fn new(input: &Layout, result: &Layout, sweep: impl Fn(usize, usize) -> Option<Sweep>) -> Option<Self> {
        let [slices, rows, columns] = match input.shape[..] {
            [_, width, _] => [Sweep::UNIT, Sweep::UNIT, sweep(0, width)?],
            [_, height, width, _] => [Sweep::UNIT, sweep(0, height)?, sweep(1, width)?],
            [_, depth, height, width, _] => [sweep(0, depth)?, sweep(1, height)?, sweep(2, width)?],
            _ => return None,
        };
        Some(Self {
            batch: input.shape[0] * slices.output,
            slices,
            rows,
            columns,
            inputs: *input.shape.last()?,
            outputs: *result.shape.last()?,
        })
    }

    /// The taps of a window.
    pub fn taps(&self) -> usize {
        self.slices.taps.saturating_mul(self.rows.taps).saturating_mul(self.columns.taps)
    }

    /// The image of the input that one of the result reads through a tap along the slices, unless that is padding.
    #[inline]
    pub fn source_image(&self, number: usize, tap: usize) -> Option<usize> {
        let slice = self.slices.source(number % self.slices.output, tap)?;
        Some(number / self.slices.output * self.slices.input + slice)
    }

    /// The pixels from one tap along the slices to the next.
    #[inline]
    pub fn slice_step(&self) -> usize {
        self.slices.dilation.wrapping_mul(self.rows.input * self.columns.input)
    }

    /// The pixels of all results of the batch.
    pub fn output_pixels(&self) -> usize {
        self.batch * self.rows.output * self.columns.output
    }

    /// The pixels of the result that a chunk takes. Under a large window a row comes in several spans, so that a run can
    /// halt between them.
    #[inline]
    pub fn spans(&self, chunk: usize, chunks: usize) -> impl Iterator<Item = Span> {
        /// About a millisecond of work.
        const MOST_TERMS: usize = 1 << 22;
        let height = self.rows.output;
        let Rectangle { rows, columns } = share_matrix(self.batch * height, self.columns.output, chunk, chunks);
        let terms = self.taps().saturating_mul(self.inputs);
        let width = MOST_TERMS.div_ceil(terms.max(1)).next_multiple_of(SPAN_UNIT);
        let end = columns.end;
        rows.flat_map(move |line| {
            let span =
                move |first| Span { number: line / height, row: line % height, columns: first..end.min(first + width) };
            columns.clone().step_by(width).map(span)
        })
    }

    /// The number of a pixel of the result.
    #[inline]
    pub fn output_pixel(&self, number: usize, row: usize, column: usize) -> usize {
        (number * self.rows.output + row) * self.columns.output + column
    }

    /// Where a pixel of the input starts. `number` counts the input's images.
    #[inline]
    pub fn input_offset(&self, number: usize, row: usize, column: usize) -> usize {
        ((number * self.rows.input + row) * self.columns.input + column) * self.inputs
    }

    /// Where the input starts that one tap of a result's pixel reads, unless that is padding.
    #[inline(always)]
    pub fn tap_offset(&self, number: usize, pixel: Planar, tap: Planar) -> Option<usize> {
        let row = self.rows.source(pixel.down, tap.down)?;
        let column = self.columns.source(pixel.across, tap.across)?;
        Some(self.input_offset(number, row, column))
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
    let taps_before = |end: usize| {
        let distance = end.saturating_sub(start);
        let taps = if sweep.dilation == 1 { distance } else { distance.div_ceil(sweep.dilation) };
        taps.min(sweep.taps)
    };
    taps_before(sweep.before)..taps_before(sweep.before + sweep.input)
}

/// How many taps of an output fall inside the input or its padding.
#[inline]
pub fn padded_taps(sweep: Sweep, output: usize) -> usize {
    taps_inside(&Sweep { input: sweep.before + sweep.input + sweep.after, before: 0, ..sweep }, output).len()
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
    let moved_input = Layout::dense(input.dtype, &rotated(input, 1).shape);
    let moved_result = Layout::dense(result.dtype, &rotated(result, 1).shape);
    let kernel = prepare(&moved_input, &moved_result)?;

    let mut sequence = Sequence::default();
    let before = sequence.temporary(&moved_input);
    let after = sequence.temporary(&moved_result);
    sequence.push(densify(machine, &rotated(input, 1)), [Port::Input(0)], before);
    sequence.push(kernel, [before].into_iter().chain((1..operands).map(Port::Input)), after);
    sequence.push(densify(machine, &rotated(&moved_result, result.rank() - 2)), [after], Port::Output);
    Some(Box::new(sequence))
}
