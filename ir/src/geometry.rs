//! The index arithmetic behind the shape rules: which elements a slice, a window or a resize reads.
//!
//! A back end's kernels must agree with the rules on it, so they should call these functions rather than work it out again.

use crate::rules::size_error;
use crate::{Aspect, Conv, Fact, Overhang, Padding, Pool, Reduce, Resize, RuleError, Window};

type Result<T> = std::result::Result<T, RuleError>;

/// Resolves an axis that may count from the back.
pub fn axis(axis: i64, rank: usize) -> Result<usize> {
    index(axis, rank).ok_or_else(|| size_error!("axis {axis} is out of range for rank {rank}"))
}

/// Resolves an index that may count from the end, if it is in range.
#[inline]
pub fn index(index: i64, length: usize) -> Option<usize> {
    let resolved = if index < 0 { index + length as i64 } else { index };
    usize::try_from(resolved).ok().filter(|&resolved| resolved < length)
}

/// Resolves distinct axes. With none given, they are the first `default` ones.
pub fn axes(given: Option<&[i64]>, default: usize, rank: usize) -> Result<Vec<usize>> {
    let Some(given) = given else {
        return (0..default as i64).map(|position| axis(position, rank)).collect();
    };
    let mut resolved = Vec::with_capacity(given.len().min(rank));
    for &one in given {
        let one = axis(one, rank)?;
        if resolved.contains(&one) {
            return Err(size_error!("axis {one} is named twice"));
        }
        resolved.push(one);
    }
    Ok(resolved)
}

/// The elements of an optional operand: `Some(None)` if it is absent, and `None` if they are not known.
pub(crate) fn optional_ints(operand: Option<&&Fact>) -> Option<Option<Vec<i64>>> {
    operand.map_or(Some(None), |fact| fact.ints().map(Some))
}

/// Resolves axes, of which one that is named twice counts once.
pub(crate) fn axis_set(given: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut resolved = Vec::new();
    for &one in given {
        let one = axis(one, rank)?;
        if !resolved.contains(&one) {
            resolved.push(one);
        }
    }
    Ok(resolved)
}

/// The axes that a reduction combines, given its `axes` operand.
pub fn reduced_axes(reduce: &Reduce, given: Option<&[i64]>, rank: usize) -> Result<Vec<usize>> {
    match given.unwrap_or_default() {
        [] if reduce.empty_means_all => Ok((0..rank).collect()),
        given => axis_set(given, rank),
    }
}

/// The padding before and after every axis, given a pad's `pads` and `axes` operands.
pub fn pads(pads: &[i64], given: Option<&[i64]>, rank: usize) -> Result<Vec<[i64; 2]>> {
    let axes = axes(given, rank, rank)?;
    if pads.len() != 2 * axes.len() {
        return Err(size_error!("{} pads were given for {} axes, which need two each", pads.len(), axes.len()));
    }
    let mut all = vec![[0, 0]; rank];
    for (position, &axis) in axes.iter().enumerate() {
        all[axis] = [pads[position], pads[axes.len() + position]];
    }
    Ok(all)
}

/// The elements that a slice takes from one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The first one.
    pub start: usize,
    /// How many.
    pub length: usize,
    /// The distance from each to the next.
    pub step: isize,
}

impl Span {
    /// Clamps a slice to an axis of this size.
    pub fn new(size: usize, start: i64, end: i64, step: i64) -> Result<Self> {
        if step == 0 {
            return Err(size_error!("a slice's step is 0"));
        }
        let size = size as i64;
        let resolve = |position: i64| if position < 0 { position + size } else { position };
        let (start, distance) = if step > 0 || size == 0 {
            let start = resolve(start).clamp(0, size);
            (start, resolve(end).clamp(0, size) - start)
        } else {
            let start = resolve(start).clamp(0, size - 1);
            (start, start - resolve(end).clamp(-1, size - 1))
        };
        let length = (distance.max(0) as u64).div_ceil(step.unsigned_abs()) as usize;
        Ok(Self { start: start as usize, length, step: if length > 1 { step as isize } else { 1 } })
    }
}

/// The axes that a slice cuts, each with its start, end and step where those are known. `None` if the axes are not.
#[allow(clippy::type_complexity)]
pub fn slice_axes(operands: &[&Fact], rank: usize) -> Result<Option<Vec<(usize, Option<[i64; 3]>)>>> {
    let Some(count) = operands[1].ty().element_count() else { return Ok(None) };
    let Some(given) = optional_ints(operands.get(3)) else { return Ok(None) };
    if operands[2..].iter().any(|fact| fact.ty().element_count().is_some_and(|other| other != count)) {
        return Err(size_error!("a slice's starts, ends, axes and steps differ in length"));
    }
    let element = |operand: usize, position: usize| match operands.get(operand) {
        Some(fact) => Some(fact.elements()?[position]?.to_i64()),
        None => Some(1),
    };
    let bounds = |position| Some([element(1, position)?, element(2, position)?, element(4, position)?]);
    let axes = axes(given.as_deref(), count, rank)?;
    Ok(Some(axes.into_iter().enumerate().map(|(position, axis)| (axis, bounds(position))).collect()))
}

/// One spatial axis of a convolution or a pool.
///
/// Tap `t` of output `o` reads input `o * stride + t * dilation - before`. When transposed, tap `t` of input `i`
/// adds to output `i * stride + t * dilation - before`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sweep {
    /// The input's length.
    pub input: usize,
    /// The result's length.
    pub output: usize,
    /// How many elements a window reads.
    pub taps: usize,
    /// The distance from one window to the next.
    pub stride: usize,
    /// The distance from one tap to the next.
    pub dilation: usize,
    /// The padding before the input.
    pub before: usize,
    /// The padding after the input. A pool's last window may reach beyond it.
    pub after: usize,
}

impl Sweep {
    /// An axis of length 1 that changes nothing.
    pub const UNIT: Self = Self { input: 1, output: 1, taps: 1, stride: 1, dilation: 1, before: 0, after: 0 };

    /// The input that a tap of an output reads, unless it falls in the padding.
    #[inline]
    pub fn source(&self, output: usize, tap: usize) -> Option<usize> {
        (output * self.stride + tap * self.dilation).checked_sub(self.before).filter(|&input| input < self.input)
    }

    /// Spatial axis number `axis` of a pool.
    pub fn of_pool(pool: &Pool, axis: usize, input: usize) -> Result<Self> {
        let sweep = Self::forward(&pool.window, axis, input, pool.taps[axis], pool.ceil)?;
        Ok(if pool.window.overhang == Overhang::Padded && !pool.ceil { sweep.with_whole_windows() } else { sweep })
    }

    /// Spatial axis number `axis` of a fold. Its *input* is the image that is made, and its *outputs* are the windows.
    pub fn of_fold(window: &Window, axis: usize, size: usize, taps: usize) -> Result<Self> {
        Self::forward(window, axis, size, taps, false)
    }

    /// Spatial axis number `axis` of a convolution.
    pub fn of_conv(conv: &Conv, axis: usize, input: usize, taps: usize) -> Result<Self> {
        let Some(transposition) = &conv.transposition else {
            // Kernels may count on each of a convolution's windows lying within the padding.
            return Ok(Self::forward(&conv.window, axis, input, taps, false)?.with_whole_windows());
        };
        let window = &conv.window;
        let extra = transposition.output_padding.get(axis).copied().unwrap_or(0);
        let stride = window.strides[axis];
        let dilation = window.dilations[axis];
        let full = (input as i128 - 1) * stride as i128 + reach(taps, dilation)? + extra as i128;
        let (output, before) = match (transposition.output_sizes.get(axis), &window.padding) {
            (None, Padding::Explicit(pads)) => (full - (pads[axis][0] + pads[axis][1]) as i128, pads[axis][0] as i128),
            (size, padding) => {
                let output = size.map_or(input as i128 * stride as i128, |&size| size as i128);
                let total = (full - output).max(0);
                (output, if *padding == Padding::SameUpper { total / 2 } else { total - total / 2 })
            }
        };
        if output < 0 {
            return Err(size_error!("the padding of spatial axis {axis} is more than its {full} elements"));
        }
        let after = (full - output - before).max(0);
        Ok(Self {
            input,
            output: narrow(output)?,
            taps,
            stride,
            dilation,
            before: narrow(before)?,
            after: narrow(after)?,
        })
    }

    fn forward(window: &Window, axis: usize, input: usize, taps: usize, ceil: bool) -> Result<Self> {
        let stride = window.strides[axis];
        let dilation = window.dilations[axis];
        let reach = narrow(reach(taps, dilation)?)?;
        let Padding::Explicit(pads) = &window.padding else {
            let output = input.div_ceil(stride);
            let total = (output.saturating_sub(1) * stride + reach).saturating_sub(input);
            let before = if window.padding == Padding::SameUpper { total / 2 } else { total - total / 2 };
            return Ok(Self { input, output, taps, stride, dilation, before, after: total - before });
        };
        let [before, after] = pads[axis];
        let padded = input + before + after;
        let slack = if ceil { stride - 1 } else { 0 };
        let output = match (padded + slack).checked_sub(reach) {
            Some(room) if ceil && room / stride * stride >= input + before => room / stride,
            Some(room) => room / stride + 1,
            None => match (reach - padded) / stride {
                missing_strides @ (0 | 1) if window.overhang != Overhang::Refused => 1 - missing_strides,
                _ => {
                    return Err(size_error!(
                        "a window of {reach} does not fit spatial axis {axis}, which has {padded} elements with its padding"
                    ));
                }
            },
        };
        Ok(Self { input, output, taps, stride, dilation, before, after })
    }

    /// Adds whatever padding the first window lacks at its end.
    fn with_whole_windows(self) -> Self {
        let reach = (self.taps - 1) * self.dilation + 1;
        Self { after: self.after.max(reach.saturating_sub(self.before + self.input)), ..self }
    }
}

fn reach(taps: usize, dilation: usize) -> Result<i128> {
    if taps == 0 {
        return Err(size_error!("the window is empty"));
    }
    Ok((taps as i128 - 1) * dilation as i128 + 1)
}

fn narrow(size: i128) -> Result<usize> {
    usize::try_from(size)
        .ok()
        .filter(|&size| size <= crate::rules::MAX_ELEMENTS)
        .ok_or_else(|| size_error!("an axis of {size} elements needs more memory than can be addressed"))
}

/// One axis of a resize.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stretch {
    /// The input's length.
    pub input: usize,
    /// The result's length.
    pub output: usize,
    /// The ratio by which positions map. It need not be `output / input`.
    pub scale: f64,
    /// The part of the input that is cropped to, as shares of its length.
    pub region: [f64; 2],
}

/// For each axis, how a resize changes it: `None` where it does not, or where that is not known yet.
///
/// `operands` are the resize's own; the input's rank must be known.
pub fn stretches(resize: &Resize, operands: &[&Fact]) -> Result<Vec<Option<Stretch>>> {
    let dims = operands[0].dims().unwrap_or_default();
    let axes = axes(resize.axes.as_deref(), dims.len(), dims.len())?;
    let target = operands[1];
    let by_scales = target.dtype().is_float();
    if let Some(count) = target.ty().element_count().filter(|&count| count != axes.len()) {
        return Err(size_error!("{count} scales or sizes were given for {} axes", axes.len()));
    }
    let region = if resize.coordinates == crate::Coordinates::TfCropAndResize { operands.get(2) } else { None };
    if region.and_then(|region| region.ty().element_count()).is_some_and(|count| count != 2 * axes.len()) {
        return Err(size_error!("the region to crop needs a start and an end for each of {} axes", axes.len()));
    }
    let number = |fact: &Fact, position: usize| Some(fact.elements()?[position]?.to_f64());
    let ratio = |position: usize| Some(number(target, position)? / dims[axes[position]]? as f64);
    let common_ratio =
        |pick: fn(f64, f64) -> f64| (0..axes.len()).try_fold(f64::NAN, |best, at| Some(pick(best, ratio(at)?)));
    // One axis's stretch, if enough is known.
    let stretch = |position: usize| {
        let input = dims[axes[position]]?;
        let wanted = number(target, position)?;
        let region = match region {
            Some(region) => [number(region, position)?, number(region, axes.len() + position)?],
            None => [0.0, 1.0],
        };
        let scale = match resize.aspect {
            _ if by_scales => wanted,
            Aspect::Stretch => ratio(position)?,
            Aspect::NotLarger => common_ratio(f64::min)?,
            Aspect::NotSmaller => common_ratio(f64::max)?,
        };
        let output = if scale == 1.0 {
            input as f64
        } else if by_scales {
            // In the scales' own precision: 0.7 is stored as a little less, and 10 times it must still make 7.
            f64::from(input as f32 * scale as f32).floor()
        } else if resize.aspect == Aspect::Stretch {
            wanted
        } else {
            (scale * input as f64 + 0.5).floor()
        };
        if output.is_nan() || output < 0.0 || (by_scales && scale <= 0.0) || (input == 0 && output > 0.0) {
            let axis = axes[position];
            return Some(Err(size_error!(
                "axis {axis}, of {input} elements, cannot be resized by {scale} to {output}"
            )));
        }
        Some(narrow(output as i128).map(|output| Stretch { input, output, scale, region }))
    };
    let mut all = vec![None; dims.len()];
    for (position, &axis) in axes.iter().enumerate() {
        all[axis] = stretch(position).transpose()?;
    }
    // Scales that change no size move no element either, in ONNX Runtime, PyTorch and Paddle alike.
    if region.is_none() && axes.iter().all(|&axis| all[axis].is_some_and(|own: Stretch| own.output == own.input)) {
        all.iter_mut().flatten().for_each(|stretch| stretch.scale = 1.0);
    }
    Ok(all)
}

/// The lengths of one [`append`](crate::Op::Append) along its axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Appending {
    /// The length of the cache.
    pub held: usize,
    /// The number of new rows.
    pub rows: usize,
    /// The length of the result.
    pub length: usize,
    /// Whether positions say where the rows end, rather than where they start.
    pub ends: bool,
}

impl Appending {
    /// The rows of the result that are zeros, given those that are written.
    pub fn cleared(self, written: &std::ops::Range<usize>) -> std::ops::Range<usize> {
        let first = if self.ends { written.end } else { written.end.max(self.held) };
        first..self.length
    }

    /// The rows of the result that are written, for one of the positions.
    pub fn written(self, position: i64) -> Result<std::ops::Range<usize>> {
        let Self { held, rows, length, ends } = self;
        let start = if ends { position.saturating_sub(rows as i64).max(0) } else { position };
        match usize::try_from(start) {
            Ok(start) if start > held => Err(size_error!("new rows start at {start}, but the cache holds only {held}")),
            Ok(start) if start + rows <= length => Ok(start..start + rows),
            _ => Err(size_error!("{rows} rows from position {start} on are out of range for a cache of {length}")),
        }
    }
}
