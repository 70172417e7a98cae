//! Pads and resizes.

use oarlock_ir::{Coordinates, Interpolation, PadMode, Resize, Rounding, geometry};
use oarlock_kernels::{Error, Request, Sizes};

use crate::map;
use crate::plan::{Plan, Tensor};
use crate::source::{File, Source, counter};

/// The number of a variant, which the kernels' enums repeat.
pub fn number<T: PartialEq>(all: &[T], variant: T) -> usize {
    all.iter().take_while(|other| **other != variant).count()
}

/// A kernel that walks the result, and counts its coordinates along the axes that change.
fn source(kernel: &'static str, changed: &[usize], x: &Tensor, y: &Tensor) -> Source {
    let unchanged = (0..).zip(&x.strides).map(|(axis, &stride)| if changed.contains(&axis) { 0 } else { stride });
    let counters = changed.iter().map(|&axis| counter(x.rank(), axis));
    let strides: Vec<Sizes> = [unchanged.collect()].into_iter().chain(counters).collect();
    let source = Source::new(File::Border, kernel).constant("AXES", changed.len());
    source.reads("x", x).writes("y", y).walk("walk", &y.shape, &strides)
}

pub fn pad(
    plan: &mut Plan<'_>,
    request: &Request<'_>,
    mode: PadMode,
    inputs: &[Tensor],
    y: &Tensor,
) -> Result<(), Error> {
    let ints = |operand: usize| request.operands.get(operand).and_then(|operand| operand.fact.ints());
    let mut x = inputs[0].bits();
    let pads = geometry::pads(&ints(1).unwrap_or_default(), ints(3).as_deref(), x.rank())?;
    let changed: Vec<_> = (0..x.rank()).filter(|&axis| pads[axis] != [0, 0]).collect();
    let mut margins = Vec::new();
    for &axis in &changed {
        let [start, end] = pads[axis].map(|pad| pad.min(0).unsigned_abs() as usize);
        let stride = x.strides[axis];
        let kept = x.shape[axis].saturating_sub(start).saturating_sub(end);
        margins.push([pads[axis][0].max(0) as u64, kept as u64, stride as u64]);
        x = x.skip(start.wrapping_mul(stride));
    }
    let source = source("pad", &changed, &x, &y.bits()).reads("value", &inputs[2].bits());
    plan.for_each(y.count(), source.array("Margins", "axes", margins).size("mode", number(PadMode::ALL, mode)))
}

pub fn resize(
    plan: &mut Plan<'_>,
    request: &Request<'_>,
    resize: &Resize,
    x: &Tensor,
    y: &Tensor,
) -> Result<(), Error> {
    let facts: Vec<_> = request.operands.iter().map(|operand| operand.fact).collect();
    let stretches = geometry::stretches(resize, &facts)?.into_iter().enumerate();
    let (changed, stretches): (Vec<_>, Vec<_>) = stretches
        .filter_map(|(axis, stretch)| Some((axis, stretch?)))
        .filter(|(_, stretch)| stretch.scale != 1.0 || stretch.region != [0.0, 1.0])
        .unzip();
    if changed.is_empty() {
        return map::copy(plan, x, y);
    }
    let radius = if resize.interpolation == Interpolation::Cubic { 2.0 } else { 1.0 };
    let axes = changed.iter().zip(&stretches).map(|(&axis, stretch)| {
        let narrowing = if resize.antialias { stretch.scale.min(1.0) } else { 1.0 };
        let [start, end] = stretch.region;
        let taps = ((radius / narrowing).ceil() as u64).saturating_mul(2);
        let floats = [stretch.input as f64, stretch.output as f64, stretch.scale, start, end, narrowing];
        let [input, output, scale, start, end, narrowing] = floats.map(f64::to_bits);
        [input, output, scale, start, end, narrowing, taps, x.strides[axis] as u64]
    });
    let source = (source("resize", &changed, x, y).array("Stretch", "axes", axes))
        .size("interpolation", number(Interpolation::ALL, resize.interpolation))
        .size("rounding", number(Rounding::ALL, resize.rounding))
        .size("coordinates", number(Coordinates::ALL, resize.coordinates))
        .double("cubic_coefficient", resize.cubic_coefficient.into())
        .double("extrapolation", resize.extrapolation.into())
        .truth("exclude_outside", resize.exclude_outside)
        .truth("rounds", y.dtype.is_integer());
    plan.for_each(y.count(), source)
}
