//! Changes of resolution, as ONNX's reference implementation computes them, one axis at a time.

use oarlock_ir::geometry::{self, Stretch};
use oarlock_ir::{Coordinates, Interpolation, Resize, Rounding};
use smallvec::SmallVec;

use super::copy::{fill, pick};
use super::number::{Source, Target};
use super::walk::Lanes;
use super::{Prepared, kernel, unknown};
use crate::{Error, Layout, Request};

/// How far short of a half a position may fall and still be rounded up. It is ONNX Runtime's, and covers small positions
/// that a scale such as 1.2 leaves further off than [`snap`] mends.
const TIE_TOLERANCE: f64 = 1e-6;

/// An axis that changes.
#[derive(Clone, Copy)]
pub struct Axis {
    pub number: usize,
    pub stretch: Stretch,
    coordinates: Coordinates,
}

/// A position that is a whole or a half as far as `f32` can tell, as exactly that.
///
/// A scale such as 1/3 is stored as a little more, so 3 divided by it falls just short of 9, and would pick element 8.
/// Exporters count on ONNX Runtime, which divides in `f32`.
fn snap(position: f64) -> f64 {
    let half = (2.0 * position).round() / 2.0;
    if half as f32 == position as f32 { half } else { position }
}

impl Axis {
    /// Where in the input a position of the result lies.
    #[deny(clippy::wildcard_enum_match_arm)]
    fn source(&self, index: usize) -> f64 {
        let Stretch { scale, region: [start, end], .. } = self.stretch;
        let index = index as f64;
        let input = self.stretch.input as f64;
        let output = self.stretch.output as f64;
        // A rounded ratio of sizes could leave a whole position just short of itself, and pick its neighbour.
        let unscale =
            |position: f64| if scale == output / input { position * input / output } else { snap(position / scale) };
        match self.coordinates {
            Coordinates::PytorchHalfPixel | Coordinates::AlignCorners if output == 1.0 => 0.0,
            Coordinates::HalfPixel | Coordinates::PytorchHalfPixel => unscale(index + 0.5) - 0.5,
            Coordinates::HalfPixelSymmetric => (input - unscale(output)) / 2.0 + unscale(index + 0.5) - 0.5,
            Coordinates::AlignCorners => index * (input - 1.0) / (output - 1.0),
            Coordinates::Asymmetric => unscale(index),
            Coordinates::TfHalfPixelForNn => unscale(index + 0.5),
            Coordinates::TfCropAndResize if output == 1.0 => (start + end) * (input - 1.0) / 2.0,
            Coordinates::TfCropAndResize => {
                index * (end - start) * (input - 1.0) / (output - 1.0) + start * (input - 1.0)
            }
            _ => unreachable!("every mapping is listed"),
        }
    }

    /// The element of the input that a nearest resize picks for each position of the result.
    pub fn nearest(self, rounding: Rounding) -> Result<impl Iterator<Item = usize>, Error> {
        let round: fn(f64) -> f64 = match rounding {
            Rounding::PreferFloor => |position| (position - 0.5).ceil(),
            Rounding::PreferCeil => |position| (position + 0.5 + TIE_TOLERANCE).floor(),
            Rounding::Floor => f64::floor,
            Rounding::Ceil => f64::ceil,
            _ => return Err(unknown(rounding.name())),
        };
        Ok((0..self.stretch.output).map(move |index| self.clamp(round(self.source(index)))))
    }

    /// The element of the input that is closest to a whole position.
    fn clamp(&self, position: f64) -> usize {
        (position as usize).min(self.stretch.input - 1)
    }
}

/// The axes that a resize changes, in order.
pub fn changed_axes(request: &Request<'_>, resize: &Resize) -> Result<Vec<Axis>, Error> {
    let facts: SmallVec<[_; 3]> = request.operands.iter().map(|operand| operand.fact).collect();
    let stretches = geometry::stretches(resize, &facts)?.into_iter().enumerate();
    Ok(stretches
        .filter_map(|(number, stretch)| Some(Axis { number, stretch: stretch?, coordinates: resize.coordinates }))
        .filter(|axis| axis.stretch.scale != 1.0 || axis.stretch.region != [0.0, 1.0])
        .collect())
}

pub fn prepare(request: &Request<'_>, resize: &Resize) -> Prepared {
    let axes = changed_axes(request, resize)?;
    match Filter::of(resize) {
        Some(filter) => interpolate(request, resize, axes, filter),
        None if resize.interpolation == Interpolation::Nearest => nearest(request, resize, axes),
        None => Err(unknown(resize.interpolation.name())),
    }
}

/// Overwrites the parts of a cropped result that lie outside the input.
fn extrapolate(target: &mut [u8], result: &Layout, axes: &[Axis], value: f32) {
    let element = &mut [0; 8][..result.dtype.size()];
    Target { dtype: result.dtype, bytes: element }.set(0, f64::from(value));
    for axis in axes.iter().filter(|axis| axis.coordinates == Coordinates::TfCropAndResize) {
        let inside = 0.0..=(axis.stretch.input - 1) as f64;
        let slice = result.strides[axis.number] * element.len();
        for index in (0..axis.stretch.output).filter(|&index| !inside.contains(&axis.source(index))) {
            for part in target.chunks_exact_mut(slice).skip(index).step_by(axis.stretch.output) {
                fill(part, element);
            }
        }
    }
}

fn nearest(request: &Request<'_>, resize: &Resize, axes: Vec<Axis>) -> Prepared {
    let rounding = resize.rounding;
    let x = request.operands[0].layout;
    let result = request.results[0].clone();
    let value = resize.extrapolation;
    let levels: Vec<Level> = (axes.iter())
        .map(|&Axis { number, stretch: Stretch { input, output, .. }, .. }| {
            let [source_slice, target_slice] = [x, &result].map(|layout| layout.strides[number] * x.dtype.size());
            Level { input, output, source_slice, target_slice }
        })
        .collect();
    kernel(levels.iter().map(|level| level.output).sum(), move |call| {
        let tables = call.scratch::<usize>();
        let target = call.output::<u8>(0);
        let mut entries = tables.iter_mut();
        for axis in &axes {
            axis.nearest(rounding)?.zip(&mut entries).for_each(|(pick, entry)| *entry = pick);
        }
        pick_levels(target, call.input(0), &levels, tables);
        extrapolate(target, &result, &axes, value);
        Ok(())
    })
}

/// An axis of a nearest resize, with the bytes in a slice across it.
struct Level {
    input: usize,
    output: usize,
    source_slice: usize,
    target_slice: usize,
}

/// `tables` holds, for each level in turn, the slice of the input that each slice of the result repeats.
fn pick_levels(target: &mut [u8], source: &[u8], levels: &[Level], tables: &[usize]) {
    let Some((&Level { input, output, source_slice, target_slice: slice }, inner)) = levels.split_first() else {
        return target.copy_from_slice(source);
    };
    let (table, tables) = tables.split_at(output);
    for (target, source) in target.chunks_exact_mut(output * slice).zip(source.chunks_exact(input * source_slice)) {
        if inner.is_empty() {
            pick(target, source, slice, table.iter().copied());
            continue;
        }
        for (index, &picked) in table.iter().enumerate() {
            if index > 0 && table[index - 1] == picked {
                target.copy_within((index - 1) * slice..index * slice, index * slice);
            } else {
                let source = &source[picked * source_slice..][..source_slice];
                pick_levels(&mut target[index * slice..][..slice], source, inner, tables);
            }
        }
    }
}

/// How neighbours are weighted by their distance.
#[derive(Clone, Copy)]
pub struct Filter {
    radius: f64,
    /// The coefficient, unless the filter is linear.
    cubic: Option<f64>,
    antialias: bool,
}

impl Filter {
    /// The filter of a linear or a cubic resize.
    pub fn of(resize: &Resize) -> Option<Self> {
        let antialias = resize.antialias;
        match resize.interpolation {
            Interpolation::Linear => Some(Self { radius: 1.0, cubic: None, antialias }),
            Interpolation::Cubic => Some(Self { radius: 2.0, cubic: Some(resize.cubic_coefficient.into()), antialias }),
            _ => None,
        }
    }

    /// What distances are multiplied by, which widens the filter when it is below 1.
    fn narrowing(self, axis: &Axis) -> f64 {
        if self.antialias { axis.stretch.scale.min(1.0) } else { 1.0 }
    }

    /// How many neighbours each position of the result has.
    pub fn taps(self, axis: &Axis) -> usize {
        ((self.radius / self.narrowing(axis)).ceil() as usize).saturating_mul(2)
    }

    fn weight(self, distance: f64) -> f64 {
        let x = distance.abs();
        match self.cubic {
            _ if x >= self.radius => 0.0,
            None => 1.0 - x,
            Some(a) if x <= 1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
            Some(a) => (((x - 5.0) * x + 8.0) * x - 4.0) * a,
        }
    }

    /// Fills `table` with the element and the weight of every tap of every position of the result.
    pub fn tabulate(self, axis: &Axis, exclude_outside: bool, table: &mut [[f64; 2]]) {
        let taps = self.taps(axis);
        let inside = 0.0..axis.stretch.input as f64;
        for (index, row) in table.chunks_exact_mut(taps).enumerate() {
            let center = axis.source(index);
            for (tap, entry) in row.iter_mut().enumerate() {
                let neighbour = center.floor() + (tap + 1) as f64 - (taps / 2) as f64;
                let excluded = exclude_outside && !inside.contains(&neighbour);
                let weight = if excluded { 0.0 } else { self.weight((neighbour - center) * self.narrowing(axis)) };
                *entry = [axis.clamp(neighbour) as f64, weight];
            }
            let total: f64 = row.iter().map(|[_, weight]| weight).sum();
            row.iter_mut().for_each(|[_, weight]| *weight /= total);
        }
    }
}

fn interpolate(request: &Request<'_>, resize: &Resize, mut axes: Vec<Axis>, filter: Filter) -> Prepared {
    let x = request.operands[0].layout;
    let result = request.results[0].clone();
    let &Resize { exclude_outside, extrapolation, .. } = resize;
    let dtype = x.dtype;
    let count = x.count();
    // Shrinking first keeps every stage within the larger of input and result. Inner axes are slower, so go early.
    axes.sort_by_key(|axis| (axis.stretch.output > axis.stretch.input, std::cmp::Reverse(axis.number)));
    let mut shape = x.shape.clone();
    let room = count.max(result.count());
    let stages: Vec<Lanes> = (axes.iter())
        .map(|axis| {
            let lanes = Lanes::new(&shape, axis.number);
            shape[axis.number] = axis.stretch.output;
            lanes
        })
        .collect();
    let entries = axes.iter().map(|axis| filter.taps(axis).saturating_mul(axis.stretch.output)).max().unwrap_or(0);
    kernel(entries.saturating_add(room).saturating_mul(2), move |call| {
        let (mut current, rest) = call.scratch::<f64>().split_at_mut(room);
        let (mut next, table) = rest.split_at_mut(room);
        Source::new(call, 0, dtype).load(0, 1, &mut current[..count]);
        for (axis, &lanes) in axes.iter().zip(&stages) {
            let table = &mut table.as_chunks_mut::<2>().0[..filter.taps(axis) * axis.stretch.output];
            filter.tabulate(axis, exclude_outside, table);
            mix(next, current, lanes, table, filter.taps(axis));
            std::mem::swap(&mut current, &mut next);
        }
        let values = &mut current[..result.count()];
        let mut target = Target::new(call, 0, dtype);
        if dtype.is_integer() {
            values.iter_mut().for_each(|value| *value = value.round_ties_even());
        }
        target.store(0, 1, values);
        extrapolate(target.bytes, &result, &axes, extrapolation);
        Ok(())
    })
}

/// Resizes one axis. A neighbour with no weight is not read, so that an infinity there does not spread.
fn mix(target: &mut [f64], source: &[f64], Lanes { outer, length, inner }: Lanes, table: &[[f64; 2]], taps: usize) {
    let mut slices = target.chunks_exact_mut(inner);
    for source in source.chunks_exact(length * inner).take(outer) {
        for (row, sums) in table.chunks_exact(taps).zip(&mut slices) {
            let weighted = row.iter().filter(|[_, weight]| *weight != 0.0);
            if let [only] = sums {
                *only = weighted.map(|&[element, weight]| source[element as usize] * weight).sum();
                continue;
            }
            sums.fill(0.0);
            for &[element, weight] in weighted {
                let values = &source[element as usize * inner..];
                sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value * weight);
            }
        }
    }
}
