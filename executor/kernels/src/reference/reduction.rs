//! Operations that combine or order elements along axes.

use oarlock_ir::{DType, Normalize, Reduce, Reduction, geometry};

use super::copy::pick;
use super::number::{BLOCK, Source, Target, Wide, blocks};
use super::walk::{Lanes, Walk};
use super::{Prepared, ints, kernel};
use crate::{Error, Layout, Request};

pub fn reduce<W: Wide>(request: &Request<'_>, reduce: &Reduce) -> Prepared {
    let x = request.operands[0].layout;
    let reduction = reduce.reduction;
    let mut kept = x.shape.clone();
    let mut combined = 1;
    for axis in geometry::reduced_axes(reduce, ints(request, 1).as_deref(), x.rank())? {
        combined *= std::mem::replace(&mut kept[axis], 1);
    }
    let dtype = x.dtype;
    let count = request.results[0].count();
    let walk = Walk::broadcast(&x.shape, [x, &Layout::dense(dtype, &kept)]);
    let identity = W::identity(reduction, dtype);
    kernel(count, move |call| {
        let source = Source::new(call, 0, dtype);
        let totals = &mut call.scratch::<W>()[..count];
        let mut block = [W::ZERO; BLOCK];
        totals.fill(identity);
        for row in walk.rows() {
            for (start, length) in blocks(walk.length) {
                let [from, to] = walk.along(row, start);
                let block = &mut block[..length];
                source.load(from, 1, block);
                if walk.steps[1] == 0 {
                    totals[to] = block.iter().fold(totals[to], |total, &value| total.combine(reduction, value));
                } else {
                    let pairs = totals[to..].iter_mut().zip(block);
                    pairs.for_each(|(total, value)| *total = total.combine(reduction, *value));
                }
            }
        }
        if reduction == Reduction::Mean {
            totals.iter_mut().for_each(|total| *total = total.mean(combined));
        }
        Target::new(call, 0, dtype).store(0, 1, totals);
        Ok(())
    })
}

fn lanes(request: &Request<'_>, axis: i64) -> Result<Lanes, Error> {
    let shape = &request.operands[0].layout.shape;
    Ok(Lanes::new(shape, geometry::axis(axis, shape.len())?))
}

/// A kernel that widens one lane at a time, and lets `change` turn it into the result's.
fn map_lanes<W: Wide>(dtype: DType, lanes: Lanes, change: impl Fn(&mut [W]) + Send + Sync + 'static) -> Prepared {
    kernel(lanes.length, move |call| {
        let source = Source::new(call, 0, dtype);
        let mut target = Target::new(call, 0, dtype);
        let lane = &mut call.scratch::<W>()[..lanes.length];
        for start in lanes.starts() {
            source.load(start, lanes.inner, lane);
            change(lane);
            target.store(start, lanes.inner, lane);
        }
        Ok(())
    })
}

pub fn cum_sum<W: Wide>(request: &Request<'_>, exclusive: bool, reverse: bool) -> Prepared {
    let axis = request.operands[1].fact.scalar().ok_or_else(|| super::unknown("a sum along an unknown axis"))?;
    map_lanes(request.results[0].dtype, lanes(request, axis.to_i64())?, move |lane: &mut [W]| {
        let add = |before: W, value: &mut W| {
            let after = before.plus(*value);
            *value = if exclusive { before } else { after };
            after
        };
        let _total = if reverse { lane.iter_mut().rfold(W::ZERO, add) } else { lane.iter_mut().fold(W::ZERO, add) };
    })
}

/// Turns scores into shares of 1, or into the logarithms of those.
pub fn softmax_lane(lane: &mut [f64], log: bool) {
    let largest = lane.iter().copied().fold(f64::NEG_INFINITY, Wide::greatest);
    // The largest score's own term is 1. Leaving it out of the sum keeps the digits of a logarithm near 0.
    let place = lane.iter().position(|&value| value == largest && value.is_finite());
    let others = lane.iter().enumerate().filter(|&(index, _)| Some(index) != place);
    let rest: f64 = others.map(|(_, value)| (value - largest).exp()).sum();
    for value in lane {
        *value = if log { *value - largest - rest.ln_1p() } else { (*value - largest).exp() / (1.0 + rest) };
    }
}

pub fn softmax(request: &Request<'_>, axis: i64, log: bool) -> Prepared {
    map_lanes(request.results[0].dtype, lanes(request, axis)?, move |lane| softmax_lane(lane, log))
}

pub fn normalize(request: &Request<'_>, normalize: &Normalize) -> Prepared {
    let Lanes { outer, length, inner } = lanes(request, normalize.axis)?;
    let Normalize { center, epsilon, .. } = *normalize;
    map_lanes(request.results[0].dtype, Lanes { outer, length: length * inner, inner: 1 }, move |lane: &mut [f64]| {
        // The second round takes out the rounding error of the first one's mean, so that a flat lane becomes exactly 0.
        for _ in 0..if center { 2 } else { 0 } {
            let mean = lane.iter().sum::<f64>().mean(lane.len());
            lane.iter_mut().for_each(|value| *value -= mean);
        }
        let variance = lane.iter().map(|value| value * value).sum::<f64>().mean(lane.len());
        let deviation = (variance + f64::from(epsilon)).sqrt();
        lane.iter_mut().for_each(|value| *value /= deviation);
    })
}

/// Loads elements as keys that are ordered as they are, or the other way if `descending`. NaN gets `nan`.
fn load_keys(source: Source<'_>, start: usize, step: usize, keys: &mut [u64], descending: bool, nan: u64) {
    const SIGN: u64 = 1 << 63;
    let reverse = if descending { u64::MAX } else { 0 };
    if source.dtype.is_float() {
        source.load::<f64>(start, step, bytemuck::cast_slice_mut(keys));
        for key in keys {
            // Adding zero makes the two zeros one.
            let value = f64::from_bits(*key) + 0.0;
            let ordered = value.to_bits() ^ if value < 0.0 { u64::MAX } else { SIGN };
            *key = if value.is_nan() { nan } else { ordered ^ reverse };
        }
    } else {
        source.load::<i64>(start, step, bytemuck::cast_slice_mut(keys));
        let flip = if source.dtype == DType::U64 { reverse } else { reverse ^ SIGN };
        keys.iter_mut().for_each(|key| *key ^= flip);
    }
}

pub fn arg_reduce(request: &Request<'_>, axis: i64, largest: bool, last: bool) -> Prepared {
    let lanes = lanes(request, axis)?;
    let dtype = request.operands[0].layout.dtype;
    kernel(0, move |call| {
        let source = Source::new(call, 0, dtype);
        let mut keys = [0; BLOCK];
        for (position, lane) in call.output::<i64>(0).iter_mut().zip(lanes.starts()) {
            let mut best = (u64::MAX, 0);
            for (start, length) in blocks(lanes.length) {
                load_keys(source, lane + start * lanes.inner, lanes.inner, &mut keys[..length], largest, u64::MIN);
                for (&key, index) in keys[..length].iter().zip(start..) {
                    if key < best.0 || (last && key == best.0) {
                        best = (key, index);
                    }
                }
            }
            *position = best.1 as i64;
        }
        Ok(())
    })
}

pub fn top_k(request: &Request<'_>, axis: i64, largest: bool) -> Prepared {
    let lanes = lanes(request, axis)?;
    let dtype = request.operands[0].layout.dtype;
    let shape = &request.results[0].shape;
    let kept = Lanes::new(shape, geometry::axis(axis, shape.len())?);
    let width = dtype.size();
    let nan = if largest { u64::MIN } else { u64::MAX };
    let length = lanes.length;
    kernel(3 * length, move |call| {
        let source = Source::new(call, 0, dtype);
        let values = call.output::<u8>(0);
        let positions = call.output::<i64>(1);
        let (keys, entries) = call.scratch::<u64>()[..3 * length].split_at_mut(length);
        let entries = entries.as_chunks_mut::<2>().0;
        for (from, to) in lanes.starts().zip(kept.starts()) {
            load_keys(source, from, lanes.inner, keys, largest, nan);
            entries.iter_mut().zip(keys.iter().zip(0..)).for_each(|(entry, (&key, index))| *entry = [key, index]);
            entries.select_nth_unstable(kept.length - 1);
            entries[..kept.length].sort_unstable();
            for (place, &[_, index]) in entries[..kept.length].iter().enumerate() {
                let from = from + index as usize * lanes.inner;
                let to = to + place * lanes.inner;
                pick(&mut values[to * width..][..width], source.bytes, width, std::iter::once(from));
                positions[to] = index as i64;
            }
        }
        Ok(())
    })
}

/// All in `f32`, as ONNX defines it. An input with no range gets a scale of 1, and NaN becomes 0.
pub fn dynamic_quantize() -> Prepared {
    kernel(0, |call| {
        let x = call.input::<f32>(0);
        let Quantization { scale, zero } = Quantization::covering(x);
        for (level, value) in call.output::<u8>(0).iter_mut().zip(x) {
            *level = ((value / scale).round_ties_even() + f32::from(zero)) as u8;
        }
        call.output(1)[0] = scale;
        call.output(2)[0] = zero;
        Ok(())
    })
}

pub fn quantization_range() -> Prepared {
    kernel(0, |call| {
        let Quantization { scale, zero } = Quantization::covering(call.input(0));
        call.output(0)[0] = scale;
        call.output(1)[0] = zero;
        Ok(())
    })
}

/// A level stands for `(level - zero) * scale`.
#[derive(Clone, Copy)]
pub struct Quantization {
    pub scale: f32,
    pub zero: u8,
}

impl Quantization {
    /// Spreads the 256 levels over these numbers and 0.
    pub fn covering(numbers: &[f32]) -> Self {
        let low = numbers.iter().copied().fold(0.0, f32::min);
        let high = numbers.iter().copied().fold(0.0, f32::max);
        let scale = if low == high { 1.0 } else { (high - low) / 255.0 };
        Self { scale, zero: (-low / scale).round_ties_even() as u8 }
    }
}
