//! Reads images at computed positions.

use oarlock_ir::{DType, Interpolation, Outside, RoiAlign, Sampling};

use super::number::{Source, Target, Wide};
use super::{Prepared, kernel, out_of_range};
use crate::{Error, Request};

/// An element along one axis that a sample mixes in.
#[derive(Clone, Copy)]
pub struct Neighbour {
    /// `None` if it is a zero beyond the image.
    pub index: Option<usize>,
    pub weight: f64,
}

/// Rounds each step of a computation as a float type would. For one step, that gives just what the type's own arithmetic does.
#[derive(Clone, Copy)]
struct Precision(DType);

impl Precision {
    #[inline(always)]
    fn round(self, number: f64) -> f64 {
        if self.0 == DType::F32 { f64::from(number as f32) } else { number }
    }
}

/// How a grid's coordinates lead to the elements of an image.
#[derive(Clone, Copy)]
pub struct Sampler {
    sampling: Sampling,
    /// The grid's, since which element is the nearest depends on it.
    precision: Precision,
}

impl Sampler {
    pub fn new(request: &Request<'_>, sampling: Sampling) -> Self {
        Self { sampling, precision: Precision(request.operands[1].layout.dtype) }
    }

    /// How many neighbours are mixed along each axis.
    pub fn width(&self) -> usize {
        match self.sampling.interpolation {
            Interpolation::Nearest => 1,
            Interpolation::Cubic => 4,
            _ => 2,
        }
    }

    /// Fills in the [`width`](Self::width) neighbours of a coordinate along an axis of this length.
    #[inline(always)]
    pub fn neighbours(&self, coordinate: f64, length: usize, neighbours: &mut [Neighbour]) {
        /// Far outside, every position is like any other. A limit keeps infinities from becoming NaN.
        const FAR: f64 = 1e15;
        const CUBIC: f64 = -0.75;
        let round = |number| self.precision.round(number);
        let share = round(coordinate + 1.0) * 0.5;
        let size = length as i64 as f64;
        let position = if self.sampling.align_corners { share * (size - 1.0) } else { round(share * size) - 0.5 };
        let position = round(position).clamp(-FAR, FAR);
        let below = position as i64 - i64::from((position as i64 as f64) > position);
        let fraction = position - below as f64;
        let rest = 1.0 - fraction;
        let near = |distance: f64| ((CUBIC + 2.0) * distance - (CUBIC + 3.0)) * distance * distance + 1.0;
        let far = |beyond: f64, left: f64| CUBIC * beyond * left * left;
        let (first, weights) = match neighbours.len() {
            1 => (below + i64::from(fraction > 0.5 || (fraction == 0.5 && below % 2 != 0)), [1.0; 4]),
            2 => (below, [rest, fraction, 0.0, 0.0]),
            _ => (below - 1, [far(fraction, rest), near(fraction), near(rest), far(rest, fraction)]),
        };
        for (offset, neighbour) in neighbours.iter_mut().enumerate() {
            *neighbour = Neighbour { index: self.resolve(first + offset as i64, length), weight: weights[offset] };
        }
    }

    /// The element that stands for a position, which may lie beyond the image.
    #[inline(always)]
    fn resolve(&self, wanted: i64, length: usize) -> Option<usize> {
        let last = length as i64 - 1;
        match self.sampling.outside {
            _ if (0..=last).contains(&wanted) => Some(wanted as usize),
            _ if length == 0 => None,
            Outside::Border => Some(wanted.clamp(0, last) as usize),
            Outside::Reflection => {
                let repeated_edge = i64::from(!self.sampling.align_corners);
                let period = (2 * (last + repeated_edge)).max(1);
                let phase = wanted.rem_euclid(period);
                Some(phase.min(period - repeated_edge - phase) as usize)
            }
            _ => None,
        }
    }
}

/// Mixes the neighbours along some axes, each of which has a length and its neighbours, from the element at `offset` on.
fn mix(source: Source<'_>, axes: &[(usize, &[Neighbour])], offset: Option<usize>) -> f64 {
    let [(length, neighbours), later @ ..] = axes else { return offset.map_or(0.0, |offset| source.get(offset)) };
    let inner = |index: Option<usize>| Some(offset? * length + index?);
    neighbours.iter().map(|neighbour| neighbour.weight * mix(source, later, inner(neighbour.index))).sum()
}

pub fn grid_sample(request: &Request<'_>, sampling: Sampling) -> Prepared {
    let sampler = Sampler::new(request, sampling);
    let x = request.operands[0].layout.clone();
    let grid_type = request.operands[1].layout.dtype;
    let points: usize = request.results[0].shape[2..].iter().product();
    kernel(0, move |call| {
        let source = Source::new(call, 0, x.dtype);
        let grid = Source::new(call, 1, grid_type);
        let mut target = Target::new(call, 0, x.dtype);
        let channels = x.shape[1];
        let lengths = &x.shape[2..];
        for number in 0..x.shape[0] * points {
            let mut neighbours = [[Neighbour { index: None, weight: 0.0 }; 4]; 3];
            let mut axes = [(0, &[][..]); 3];
            for (axis, (neighbours, &length)) in neighbours.iter_mut().zip(lengths).enumerate() {
                let neighbours = &mut neighbours[..sampler.width()];
                sampler.neighbours(grid.get((number + 1) * lengths.len() - 1 - axis), length, neighbours);
                axes[axis] = (length, neighbours);
            }
            for plane in (0..channels).map(|channel| number / points * channels + channel) {
                target.set(plane * points + number % points, mix(source, &axes[..lengths.len()], Some(plane)));
            }
        }
        Ok(())
    })
}

/// Where the samples of one region lie along one axis.
#[derive(Clone, Copy)]
pub struct Span {
    /// The samples of each bin.
    pub samples: usize,
    start: f64,
    bin_size: f64,
    length: usize,
    /// The regions', since the number of samples and which of them are outside depend on it.
    precision: Precision,
}

impl Span {
    /// The spans down and across a region, in an image of this height and width.
    pub fn of_region(align: &RoiAlign, regions: Source<'_>, region: usize, sizes: [usize; 2]) -> [Self; 2] {
        let precision = Precision(regions.dtype);
        let round = |number| precision.round(number);
        let shift = if align.half_pixel { 0.5 } else { 0.0 };
        let edge = |side: usize| round(round(regions.get::<f64>(4 * region + side) * f64::from(align.scale)) - shift);
        [0, 1].map(|axis| {
            let start = edge(1 - axis);
            let extent = round(edge(3 - axis) - start);
            let extent = if !align.half_pixel && extent < 1.0 { 1.0 } else { extent };
            let bin_size = round(extent / align.bins[axis] as f64);
            let samples = align.samples.unwrap_or((bin_size.ceil() as usize).min(RoiAlign::MOST_SAMPLES));
            Self { samples, start, bin_size, length: sizes[axis], precision }
        })
    }

    /// The two neighbours of a sample, each as an index and a weight. `None` if it lies outside the image.
    #[inline]
    pub fn neighbours(&self, bin: usize, sample: usize) -> Option<[(usize, f64); 2]> {
        let round = |number| self.precision.round(number);
        let within = round(round((sample as f64 + 0.5) * self.bin_size) / self.samples as f64);
        let position = round(round(self.start + round(bin as f64 * self.bin_size)) + within);
        let last = self.length.checked_sub(1)?;
        if !(-1.0..=self.length as f64).contains(&position) {
            return None;
        }
        let position = position.clamp(0.0, last as f64);
        let below = position as usize;
        let fraction = position - below as f64;
        Some([(below, 1.0 - fraction), (last.min(below + 1), fraction)])
    }
}

/// Fails at the first number that is not one of an image of the batch.
pub fn check_images(images: &[i64], batch: usize) -> Result<(), Error> {
    let stray = images.iter().find(|image| !(0..batch as i64).contains(image));
    stray.map_or(Ok(()), |&image| Err(out_of_range(DType::I64, image, 0, batch)))
}

pub fn roi_align(request: &Request<'_>, align: &RoiAlign) -> Prepared {
    let x = request.operands[0].layout;
    let dtype = x.dtype;
    let [batch, channels, height, width] = x.shape[..] else { unreachable!("an image has 4 axes") };
    let align = align.clone();
    kernel(0, move |call| {
        let source = Source::new(call, 0, dtype);
        let images = call.input::<i64>(2);
        check_images(images, batch)?;
        let mut target = Target::new(call, 0, dtype);
        let bins = align.bins[0] * align.bins[1];
        for number in call.halt.cut(0..images.len() * channels * bins) {
            let region = number / bins / channels;
            let plane = images[region] as usize * channels + number / bins % channels;
            let spans = Span::of_region(&align, Source::new(call, 1, dtype), region, [height, width]);
            let bin = [number % bins / align.bins[1], number % align.bins[1]];
            let pixel = |row, column| source.get((plane * height + row) * width + column);
            target.set(number, pool(spans, bin, align.largest, pixel));
        }
        Ok(())
    })
}

/// One bin of one channel of a region.
fn pool([down, across]: [Span; 2], bin: [usize; 2], largest: bool, pixel: impl Fn(usize, usize) -> f64) -> f64 {
    let samples = down.samples * across.samples;
    let mut sum = 0.0;
    let mut greatest = f64::NEG_INFINITY;
    for sample in 0..samples {
        let rows = down.neighbours(bin[0], sample / across.samples);
        let Some((rows, columns)) = rows.zip(across.neighbours(bin[1], sample % across.samples)) else {
            greatest = greatest.greatest(0.0);
            continue;
        };
        for (row, row_weight) in rows {
            for (column, weight) in columns {
                let term = row_weight * weight * pixel(row, column);
                sum += if row_weight == 0.0 || weight == 0.0 { 0.0 } else { term };
                greatest = greatest.greatest(term);
            }
        }
    }
    match samples {
        0 => 0.0,
        _ if largest => greatest,
        _ => sum / samples as f64,
    }
}
