//! Brings a block's rows of the left-hand side into the form that the tiles read: unsigned, with whole steps of depth, and
//! widened if the instructions want that. Rows that already have it are read where they lie.

use std::ops::Range;

use super::instructions::{GROUP_BYTES, STEP};
use super::weights::Weights;
use crate::Tier;
use crate::tuned::image::Image;
use crate::tuned::quantize::Quantizer;
use crate::tuned::simd::tiered;

/// What the rows are.
#[derive(Clone, Copy)]
pub enum RowSource {
    /// They follow one another in memory.
    Matrix,
    /// They follow one another in memory as `f32`, and are quantised on the way.
    Floats,
    /// Each is the window of one pixel of the result, over so many channels. Its padding holds the zero point.
    Windows { image: Image, channels: usize },
}

pub struct Rows {
    tier: Tier,
    source: RowSource,
    depth: usize,
    /// The depth, rounded up to whole steps. The padding meets weights of zero.
    padded: usize,
    /// The bytes that the instructions want for an element.
    width: usize,
    /// XORed into the elements and their zero points, this makes them unsigned.
    pub flip: u8,
}

/// One product's left-hand side in one run.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    /// From the product's first element on.
    pub bytes: &'a [u8],
    /// The zero point as it is given, for padding.
    pub zero: u8,
    /// Only [floats](RowSource::Floats) have one.
    pub quantizer: Option<Quantizer>,
}

/// A thread's own space for a block's rows.
pub struct RowAreas<'a> {
    pub gathered: &'a mut [u8],
    pub converted: &'a mut [u8],
}

tiered!(
    /// Copies bytes with `flip` XORed in, each to one byte or two.
    unsafe fn convert(_s: S, bytes: &[u8], flip: u8, to: &mut [u8]) {
        if to.len() == bytes.len() {
            for (slot, &byte) in to.iter_mut().zip(bytes) {
                *slot = byte ^ flip;
            }
        } else {
            for (slot, &byte) in to.as_chunks_mut::<2>().0.iter_mut().zip(bytes) {
                *slot = u16::from(byte ^ flip).to_ne_bytes();
            }
        }
    }
);

tiered!(
    /// The sum of some bytes, and so of the elements that they hold, whether or not those are widened.
    unsafe fn sum(_s: S, bytes: &[u8]) -> i32 {
        bytes.iter().fold(0_i32, |sum, &byte| sum.wrapping_add(byte.into()))
    }
);

impl Rows {
    pub fn new(tier: Tier, source: RowSource, weights: &Weights, flip: u8) -> Self {
        let width = GROUP_BYTES / weights.instructions.geometry().group;
        Self { tier, source, depth: weights.depth, padded: weights.steps() * STEP, width, flip }
    }

    /// The distance between rows that are ready.
    pub fn row_bytes(&self) -> usize {
        self.padded * self.width
    }

    fn is_gathered(&self) -> bool {
        !matches!(self.source, RowSource::Matrix) || self.padded != self.depth
    }

    fn is_converted(&self) -> bool {
        self.flip != 0 || self.width > 1
    }

    /// The bytes of each of the [`RowAreas`] for so many rows, in order.
    pub fn area_bytes(&self, rows: usize) -> [usize; 2] {
        let gathered = if self.is_gathered() { rows * self.padded } else { 0 };
        let converted = if self.is_converted() { rows * self.row_bytes() } else { 0 };
        [gathered, converted]
    }

    /// Makes some rows of a product ready.
    pub fn prepare<'a>(&self, left: Left<'a>, rows: Range<usize>, areas: RowAreas<'a>) -> &'a [u8] {
        let Left { bytes: input, zero, quantizer } = left;
        let length = rows.len() * self.padded;
        let bytes = if self.is_gathered() {
            let gathered = &mut areas.gathered[..length];
            if self.padded != self.depth {
                // Any bytes would do, but a memory checker would then take the sums for undefined.
                for row in gathered.chunks_exact_mut(self.padded) {
                    row[self.padded - STEP..].fill(0);
                }
            }
            match &self.source {
                RowSource::Matrix => {
                    let sources = input[rows.start * self.depth..].chunks_exact(self.depth);
                    for (row, source) in gathered.chunks_exact_mut(self.padded).zip(sources) {
                        row[..self.depth].copy_from_slice(source);
                    }
                }
                RowSource::Floats => {
                    let quantizer = quantizer.expect("floats come with a scale");
                    let floats = &bytemuck::cast_slice(input)[rows.start * self.depth..rows.end * self.depth];
                    // Rows with no padding between them go as one.
                    let together = if self.padded == self.depth { rows.len() } else { 1 };
                    for (to, from) in
                        gathered.chunks_mut(together * self.padded).zip(floats.chunks(together * self.depth))
                    {
                        quantizer.quantize(self.tier, from, to);
                    }
                }
                &RowSource::Windows { ref image, channels } => {
                    Windows { image, input, channels, row_bytes: self.padded, zero }.gather(rows, gathered);
                }
            }
            gathered
        } else {
            &input[rows.start * self.padded..][..length]
        };
        if !self.is_converted() {
            return bytes;
        }
        let converted = &mut areas.converted[..length * self.width];
        // SAFETY: the tier is a machine's.
        unsafe { convert(self.tier, bytes, self.flip, converted) };
        converted
    }

    /// The sum of one of the rows that are ready.
    pub fn sum(&self, ready: &[u8], row: usize) -> i32 {
        // SAFETY: the tier is a machine's.
        unsafe { sum(self.tier, &ready[row * self.row_bytes()..][..self.depth * self.width]) }
    }
}

struct Windows<'a> {
    image: &'a Image,
    input: &'a [u8],
    channels: usize,
    row_bytes: usize,
    zero: u8,
}

impl Windows<'_> {
    /// Copies the windows of some pixels, one to each row of `to`.
    fn gather(&self, mut pixels: Range<usize>, mut to: &mut [u8]) {
        let Image { slices, rows, columns, .. } = *self.image;
        let line_bytes = columns.taps * self.channels;
        while !pixels.is_empty() {
            let first = pixels.start % columns.output;
            let row = pixels.start / columns.output % rows.output;
            let number = pixels.start / columns.output / rows.output;
            let span = first..columns.output.min(first + pixels.len());
            for slice in 0..slices.taps {
                let source = self.image.source_image(number, slice);
                for tap in 0..rows.taps {
                    let line = source.zip(rows.source(row, tap));
                    let start = line.map(|(source, row)| self.image.input_offset(source, row, 0));
                    self.gather_line(start, span.clone(), &mut to[(slice * rows.taps + tap) * line_bytes..]);
                }
            }
            pixels.start += span.len();
            to = &mut to[span.len() * self.row_bytes..];
        }
    }

    /// Copies one line of taps for some neighbouring pixels. With no `start` in the input, the whole line is padding.
    fn gather_line(&self, start: Option<usize>, pixels: Range<usize>, to: &mut [u8]) {
        let Image { columns, inputs, .. } = *self.image;
        let line_bytes = columns.taps * self.channels;
        let is_contiguous = columns.dilation == 1 && self.channels == inputs;
        let Some(start) = start else {
            return to
                .chunks_mut(self.row_bytes)
                .take(pixels.len())
                .for_each(|window| window[..line_bytes].fill(self.zero));
        };
        // The last line is cut short if the input starts at a later group's channels.
        let line = &self.input[start..self.input.len().min(start + columns.input * inputs)];
        let step = columns.stride * inputs;
        let mut first = (pixels.start * step).wrapping_sub(columns.before * inputs);
        let mut slot = 0;
        for pixel in pixels {
            let window = &mut to[slot..][..line_bytes];
            match line.get(first..).and_then(|rest| rest.get(..line_bytes)) {
                Some(taps) if is_contiguous => copy_short(taps, window),
                _ => self.gather_taps(line, pixel, window),
            }
            first = first.wrapping_add(step);
            slot += self.row_bytes;
        }
    }

    /// Copies one pixel's taps from a line of the input, one by one.
    #[inline(never)]
    fn gather_taps(&self, line: &[u8], pixel: usize, window: &mut [u8]) {
        for (tap, to) in window.chunks_mut(self.channels).enumerate() {
            match self.image.columns.source(pixel, tap) {
                Some(column) => copy_short(&line[column * self.image.inputs..], to),
                None => to.fill(self.zero),
            }
        }
    }
}

/// Fills `to` from the start of `from`. A few bytes are two moves that may overlap, which is much quicker than a call.
#[inline(always)]
fn copy_short(from: &[u8], to: &mut [u8]) {
    #[inline(always)]
    fn both_ends<const BYTES: usize>(from: &[u8], to: &mut [u8]) {
        let last = to.len() - BYTES;
        to[..BYTES].copy_from_slice(&from[..BYTES]);
        to[last..].copy_from_slice(&from[last..]);
    }
    let from = &from[..to.len()];
    match to.len() {
        4..8 => both_ends::<4>(from, to),
        8..16 => both_ends::<8>(from, to),
        16..=32 => both_ends::<16>(from, to),
        33..=64 => both_ends::<32>(from, to),
        65..=128 => both_ends::<64>(from, to),
        _ => to.copy_from_slice(from),
    }
}
