//! Depthwise convolution of bytes, with channels last: a vector of channels for a *run* of pixels at a time.
//!
//! Each channel has its own weights, so the instructions that add groups of products would have nothing to add. Instead both
//! sides become `f32` less their zero points, in which a window's sum is still exact.
//!
//! The pixels that a run reads are listed once, for all channels. Padding is listed as a pixel of zero points, so the
//! loops have no edges.

use std::ops::Range;

use oarlock_ir::DType;
use oarlock_ir::geometry::Sweep;

use super::epilogue::IntegerEpilogue;
use super::stage::{BAND, SPARE_ROWS, STAGE_FLOATS, STAGED_ROWS, Stage, stage_in};
use crate::tuned::image::{Image, reach};
use crate::tuned::levels::{Numbers, unsigned_flip};
use crate::tuned::rooms::Rooms;
use crate::tuned::simd::{LINE_BYTES, Simd, tiered};
use crate::tuned::walk::{Rectangle, share_by};
use crate::{Bytes, Call, Error, Kernel, Machine, Request, Tier};

/// The pixels of a run: their sums and a row of up to five taps fit sixteen registers.
const RUN: usize = SPARE_ROWS;
/// The runs that are staged together.
const RUNS: usize = STAGED_ROWS / RUN;
/// As a window's width and stride, this stands for whatever the image says.
const ANY: usize = 0;
/// So many products of 255 and 255 add up to less than 2²⁴.
const MOST_TAPS: usize = 256;

/// The layout of the weights: the bytes as they are, in the order `[tap, channel]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Filters {
    taps: usize,
    channels: usize,
    /// XORed into the weights and their zero points, this makes them unsigned.
    flip: u8,
}

impl Filters {
    /// The layout, unless there are too many taps, or too few channels to fill a vector.
    pub(super) fn new(tier: Tier, dtype: DType, taps: usize, channels: usize) -> Option<Self> {
        (taps <= MOST_TAPS && channels >= tier.lanes()).then_some(Self { taps, channels, flip: unsigned_flip(dtype) })
    }

    pub(super) fn bytes(&self) -> usize {
        self.taps * self.channels
    }

    pub(super) fn pack(&self, weights: &[u8], target: &mut [u8]) {
        for (tap, line) in target.chunks_exact_mut(self.channels).enumerate() {
            for (slot, &weight) in line.iter_mut().zip(weights[tap..].iter().step_by(self.taps)) {
                *slot = weight;
            }
        }
    }
}

tiered!(
    /// Writes packed weights less their zero points, of which there is one or one for each channel.
    unsafe fn center(_s: S, filters: &Filters, weights: &[u8], zeros: &[u8], to: &mut [f32]) {
        let unsigned = |byte: u8| i32::from(byte ^ filters.flip);
        if let &[zero] = zeros {
            for (slot, &weight) in to.iter_mut().zip(weights) {
                *slot = (unsigned(weight) - unsigned(zero)) as f32;
            }
            return;
        }
        for (line, weights) in to.chunks_exact_mut(filters.channels).zip(weights.chunks_exact(filters.channels)) {
            for ((slot, &weight), &zero) in line.iter_mut().zip(weights).zip(zeros) {
                *slot = (unsigned(weight) - unsigned(zero)) as f32;
            }
        }
    }
);

/// The start of a pixel of the input, or of the pixel of zero points.
type Pixel = *const u8;

/// What all runs of one call read.
struct Sources<'a> {
    weights: &'a [f32],
    channels: usize,
    numbers: Numbers,
}

/// Some runs, whose results follow one another.
struct Runs<'a> {
    /// For each run and each line of the window, the pixels that it reads. With [`ANY`] window they go tap by tap, and else
    /// each comes once.
    pixels: &'a [Pixel],
    /// Each run's first row in the stage.
    staged: [usize; RUNS],
    count: usize,
    /// The results of all of them.
    length: usize,
}

type ConvolveRuns = unsafe fn(Tier, &Sources<'_>, &Runs<'_>, Range<usize>, &mut Stage);

struct Depthwise {
    tier: Tier,
    image: Image,
    filters: Filters,
    input_type: DType,
    convolve_runs: ConvolveRuns,
    /// The columns that a run lists for each line, counted from its first.
    listed_columns: Vec<usize>,
    epilogue: IntegerEpilogue,
    /// Each thread's stage, and its list of pixels.
    rooms: Rooms<2>,
    chunks: usize,
}

pub fn prepare(
    machine: &Machine,
    request: &Request<'_>,
    image: Image,
    filters: Filters,
    epilogue: IntegerEpilogue,
) -> Box<dyn Kernel> {
    /// Loading, finishing and storing a result take about as long as this many taps.
    const TAPS_OF_OVERHEAD: usize = 8;
    const TAPS_A_NANOSECOND: usize = 40;
    let Sweep { taps, stride, dilation, .. } = image.columns;
    let sliding: Option<ConvolveRuns> = match (taps, stride, dilation) {
        (3, 1, 1) => Some(convolve_runs::<3, 1>),
        (3, 2, 1) => Some(convolve_runs::<3, 2>),
        (5, 1, 1) => Some(convolve_runs::<5, 1>),
        _ => None,
    };
    let listed_columns: Vec<usize> = match sliding {
        Some(_) => (0..reach(&image.columns, RUN)).collect(),
        None => (0..taps * RUN).map(|index| index % RUN * stride + index / RUN * dilation).collect(),
    };
    let listed_bytes = RUNS * filters.taps / taps * listed_columns.len() * size_of::<Pixel>();
    let terms = (image.output_pixels() * image.outputs).saturating_mul(filters.taps + TAPS_OF_OVERHEAD);
    let chunks = machine.chunks(image.output_pixels().div_ceil(RUN), terms / TAPS_A_NANOSECOND);
    Box::new(Depthwise {
        tier: machine.tier,
        image,
        filters,
        input_type: request.operands[0].layout.dtype,
        convolve_runs: sliding.unwrap_or(convolve_runs::<ANY, ANY>),
        listed_columns,
        epilogue,
        rooms: Rooms::new(machine, chunks, [STAGE_FLOATS, listed_bytes / size_of::<f32>()]),
        chunks,
    })
}

/// Adds one line of taps to a run's sums, for one vector of channels. With [`ANY`] window, it adds one tap.
///
/// # Safety
/// `pixels` and `weights` must be those of that line or tap, and have a whole vector from `channel` on.
#[inline(always)]
unsafe fn add_line<S: Simd, const TAPS: usize, const STRIDE: usize>(
    s: S,
    sources: &Sources<'_>,
    pixels: *const Pixel,
    weights: *const f32,
    channel: usize,
    sums: &mut [S::Vector; RUN],
) {
    macro_rules! centered {
        ($column:expr) => {
            // SAFETY: this is used only for columns that are listed, and each pixel has these channels.
            unsafe { sources.numbers.load(s, (*pixels.add($column)).add(channel)) }
        };
    }
    if TAPS == ANY {
        // SAFETY: the tap has weights for these channels.
        let weight = unsafe { s.load(weights.add(channel)) };
        for (pixel, sum) in sums.iter_mut().enumerate() {
            *sum = s.mul_add(centered!(pixel), weight, *sum);
        }
        return;
    }
    let mut taps = [s.splat(0.0); TAPS];
    for (tap, weight) in taps.iter_mut().enumerate() {
        // SAFETY: each tap has weights for these channels.
        *weight = unsafe { s.load(weights.add(tap * sources.channels + channel)) };
    }
    // Spelled out, because the sums stay in registers only if every index is a constant.
    macro_rules! columns {
        ($($column:literal)*) => {$(
            if $column < (RUN - 1) * STRIDE + TAPS {
                let value = centered!($column);
                for (pixel, sum) in sums.iter_mut().enumerate() {
                    if let Some(&weight) = taps.get(usize::wrapping_sub($column, pixel * STRIDE)) {
                        *sum = s.mul_add(value, weight, *sum);
                    }
                }
            }
        )*};
    }
    columns!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16);
}

tiered!(
    /// Stages the sums of some runs, for at least a vector and at most a band of channels.
    ///
    /// # Safety
    /// The runs must have been listed for this kind of window, and their pixels must have these channels.
    unsafe fn convolve_runs<const TAPS: usize, const STRIDE: usize>(
        s: S,
        sources: &Sources<'_>,
        runs: &Runs<'_>,
        band: Range<usize>,
        stage: &mut Stage,
    ) {
        let listed = if TAPS == ANY { RUN } else { (RUN - 1) * STRIDE + TAPS };
        let weight_step = TAPS.max(1) * sources.channels;
        let lines = sources.weights.len() / weight_step;
        for run in 0..runs.count {
            let pixels = runs.pixels[run * lines * listed..].as_ptr();
            let staged = &mut stage[runs.staged[run]..][..RUN];
            for channel in band.clone().step_by(S::LANES) {
                // The last vector overlaps the one before it.
                let channel = channel.min(band.end - S::LANES);
                let mut sums = [s.splat(0.0); RUN];
                for line in 0..lines {
                    // SAFETY: the run lists every line of the weights, and the vector lies within the band.
                    unsafe {
                        let weights = sources.weights.as_ptr().add(line * weight_step);
                        add_line::<S, TAPS, STRIDE>(s, sources, pixels.add(line * listed), weights, channel, &mut sums);
                    }
                }
                for (line, &sum) in staged.iter_mut().zip(&sums) {
                    // SAFETY: the vector lies within the band, which is no wider than a line of the stage.
                    unsafe { s.store(line.as_mut_ptr().add(channel - band.start).cast(), s.to_integers(sum)) };
                }
            }
        }
    }
);

impl Depthwise {
    /// Lists as many runs from the start of some results as a stage holds. `padding` is the pixel of zero points.
    fn list_runs<'a>(&self, results: Range<usize>, input: &[u8], padding: Pixel, list: &'a mut [Pixel]) -> Runs<'a> {
        let Image { slices, rows, columns, inputs: channels, .. } = self.image;
        let mut lines = list.chunks_exact_mut(self.listed_columns.len());
        let mut runs = Runs { pixels: &[], staged: [0; RUNS], count: 0, length: 0 };
        let mut column = results.start % columns.output;
        let mut row = results.start / columns.output % rows.output;
        let mut number = results.start / columns.output / rows.output;
        while runs.count < RUNS && runs.length < results.len() {
            let first = (column * columns.stride).wrapping_sub(columns.before);
            for slice in 0..slices.taps {
                let source = if slices == Sweep::UNIT { Some(number) } else { self.image.source_image(number, slice) };
                for (tap, pixels) in (0..rows.taps).zip(&mut lines) {
                    let Some((source, row)) = source.zip(rows.source(row, tap)) else {
                        pixels.fill(padding);
                        continue;
                    };
                    let line = input.as_ptr().wrapping_add(self.image.input_offset(source, row, 0));
                    for (pixel, &offset) in pixels.iter_mut().zip(&self.listed_columns) {
                        let column = first.wrapping_add(offset);
                        *pixel = if column < columns.input { line.wrapping_add(column * channels) } else { padding };
                    }
                }
            }
            let length = RUN.min(columns.output - column).min(results.len() - runs.length);
            runs.staged[runs.count] = runs.length;
            runs.count += 1;
            runs.length += length;
            column += length;
            if column == columns.output {
                column = 0;
                row += 1;
            }
            if row == rows.output {
                row = 0;
                number += 1;
            }
        }
        Runs { pixels: list, ..runs }
    }

    /// The bytes of the centred weights, of the pixel of zero points, and of the rooms.
    fn area_bytes(&self) -> [usize; 3] {
        [self.filters.bytes() * size_of::<f32>(), self.filters.channels, self.rooms.bytes()]
            .map(|bytes| bytes.next_multiple_of(LINE_BYTES))
    }
}

/// The list of pixels in an area of a room.
///
/// # Safety
/// Nothing else may use the area during `'a`.
unsafe fn list_in<'a>(area: Bytes) -> &'a mut [Pixel] {
    // SAFETY: the area is initialised and starts on a cache line, and any bits are a raw pointer.
    unsafe { std::slice::from_raw_parts_mut(area.pointer(), area.length / size_of::<Pixel>()) }
}

impl Kernel for Depthwise {
    fn scratch(&self) -> usize {
        self.area_bytes().iter().sum()
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Call { inputs, outputs, scratch, halt, .. } = *call;
        let Image { columns, outputs: channels, .. } = self.image;
        let input = call.input::<u8>(0);
        let zero = call.input::<u8>(2)[0];
        let [weights, padding, rooms] = scratch.split(self.area_bytes());
        // SAFETY: the scratch space is the call's own, and no other thread has started.
        let weights = unsafe { weights.elements_mut(0..self.filters.bytes()) };
        // SAFETY: this is another area of that space.
        unsafe { padding.as_slice_mut() }.fill(zero);
        // SAFETY: the tier is a machine's.
        unsafe { center(self.tier, &self.filters, call.input(1), call.input(3), weights) };
        let sources = Sources { weights, channels, numbers: Numbers::less_byte(self.input_type, zero) };
        // A short row is not cut, since that would leave a run part empty.
        let unit = if columns.output < STAGED_ROWS { columns.output } else { RUN };
        call.crew.parallel_for(self.chunks, |chunk, member| {
            let [stage, list] = self.rooms.areas(rooms, member);
            // SAFETY: each member has its own room.
            let stage = unsafe { stage_in(stage) };
            if !channels.is_multiple_of(self.tier.lanes()) {
                // The epilogue converts whole vectors, and Valgrind cannot tell that it drops the lanes past the last channel.
                stage.fill([0; BAND]);
            }
            let mut results = share_by(self.image.output_pixels(), unit, chunk, self.chunks);
            while !results.is_empty() && !halt.is_due() {
                // SAFETY: each member has its own room, and the last turn's list is no longer in use.
                let runs = self.list_runs(results.clone(), input, padding.pointer(), unsafe { list_in(list) });
                for first in (0..channels).step_by(BAND) {
                    // A last band that would not fill a vector overlaps the one before it.
                    let band = first.min(channels - self.tier.lanes())..channels.min(first + BAND);
                    // SAFETY: the runs were listed for this kernel, and the band lies within the image.
                    unsafe { (self.convolve_runs)(self.tier, &sources, &runs, band.clone(), stage) };
                    let part = Rectangle { rows: results.start..results.start + runs.length, columns: band };
                    // SAFETY: the stage holds this part's sums, and no other chunk has these results.
                    unsafe { self.epilogue.finish(inputs, stage, outputs[0], &part) };
                }
                results.start += runs.length;
            }
        });
        Ok(())
    }
}
