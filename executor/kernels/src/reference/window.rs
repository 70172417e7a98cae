//! Convolutions and pools, over any number of spatial axes and in either layout.

use oarlock_ir::geometry::Sweep;
use oarlock_ir::{Conv, Pool, PoolKind, Reduction, Type, Window};

use super::generate::advance;
use super::number::{Source, Target, Wide};
use super::{Prepared, kernel, unknown};
use crate::halt::Halt;
use crate::{Error, Layout, Request, Sizes};

/// A batch of images, with the spatial axes counted as one run of pixels.
struct Images {
    batch: usize,
    channels: usize,
    spatial: Sizes,
    pixels: usize,
    channel_stride: usize,
    pixel_stride: usize,
}

impl Images {
    fn new(layout: &Layout, window: &Window) -> Self {
        let mut spatial = Sizes::from(&layout.shape[1..]);
        let channels = spatial.remove(if window.channels_last { spatial.len() - 1 } else { 0 });
        let pixels = spatial.iter().product();
        let channel_stride = if window.channels_last { 1 } else { pixels };
        let pixel_stride = if window.channels_last { channels } else { 1 };
        Self { batch: layout.shape[0], channels, spatial, pixels, channel_stride, pixel_stride }
    }

    /// Where a pixel's first channel lies.
    fn offset(&self, image: usize, pixel: usize) -> usize {
        image * self.channels * self.pixels + pixel * self.pixel_stride
    }

    /// Calls `visit` with the image, the offset and the coordinates of every pixel.
    fn each_pixel(
        &self,
        halt: Halt<'_>,
        mut visit: impl FnMut(usize, usize, &[usize]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let position = &mut [0; Type::MAX_RANK][..self.spatial.len()];
        for image in halt.cut(0..self.batch) {
            for pixel in halt.cut(0..self.pixels) {
                visit(image, self.offset(image, pixel), position)?;
                advance(position, &self.spatial);
            }
        }
        Ok(())
    }
}

/// How many taps of an output lie before `end`, which is counted from the start of the padding.
fn taps_before(sweep: &Sweep, output: usize, end: usize) -> usize {
    end.saturating_sub(output * sweep.stride).div_ceil(sweep.dilation).min(sweep.taps)
}

/// The input whose tap adds to an output of a transposed convolution, if there is one.
fn transposed_source(sweep: &Sweep, output: usize, tap: usize) -> Option<usize> {
    let distance = (output + sweep.before).checked_sub(tap * sweep.dilation)?;
    let input = distance / sweep.stride;
    (distance.is_multiple_of(sweep.stride) && input < sweep.input).then_some(input)
}

/// Calls `visit` with the row-major numbers of the input pixel and the tap, for each tap that reaches an output.
fn each_tap(
    sweeps: &[Sweep],
    position: &[usize],
    transposed: bool,
    [pixel, tap]: [usize; 2],
    visit: &mut dyn FnMut(usize, usize),
) {
    let (Some((sweep, sweeps)), Some((&output, position))) = (sweeps.split_first(), position.split_first()) else {
        return visit(pixel, tap);
    };
    let taps = if transposed {
        0..sweep.taps
    } else {
        taps_before(sweep, output, sweep.before)..taps_before(sweep, output, sweep.before + sweep.input)
    };
    for own in taps {
        let input = if transposed { transposed_source(sweep, output, own) } else { sweep.source(output, own) };
        if let Some(input) = input {
            // A pool does not use the tap's number, and its window may be too large to count.
            let inner = [pixel * sweep.input + input, tap.wrapping_mul(sweep.taps).wrapping_add(own)];
            each_tap(sweeps, position, transposed, inner, visit);
        }
    }
}

/// `conv`, or `conv_integer` if there are zero points. `f64` holds every sum of integers exactly.
pub fn conv(request: &Request<'_>, conv: &Conv) -> Prepared {
    let x = request.operands[0].layout;
    let weights = request.operands[1].layout;
    let from = Images::new(x, &conv.window);
    let to = Images::new(&request.results[0], &conv.window);
    let sweep = |(axis, &size): (usize, &usize)| Sweep::of_conv(conv, axis, size, weights.shape[axis + 2]);
    let sweeps = from.spatial.iter().enumerate().map(sweep).collect::<Result<Vec<_>, _>>()?;
    let dtype = x.dtype;
    let transposed = conv.transposition.is_some();
    let weight_count = weights.count();
    let inputs = from.channels / conv.groups;
    let outputs = to.channels / conv.groups;
    let taps = weights.strides[1];
    let input_stride = if transposed { outputs * taps } else { taps };
    let output_stride = if transposed { taps } else { inputs * taps };
    let groups = conv.groups;
    let weight_type = weights.dtype;
    let result_type = request.results[0].dtype;
    let has_zeros = request.op.sums_integers();
    kernel(weight_count + from.channels + to.channels, move |call| {
        let source = Source::new(call, 0, dtype);
        let mut target = Target::new(call, 0, result_type);
        let (weights, rest) = call.scratch::<f64>().split_at_mut(weight_count);
        let (values, sums) = rest[..from.channels + to.channels].split_at_mut(from.channels);
        Source::new(call, 1, weight_type).load(0, 1, weights);
        let mut zero = 0.0;
        if has_zeros {
            zero = Source::new(call, 2, dtype).get(0);
            let zeros = Source::new(call, 3, weight_type);
            for (index, weight) in weights.iter_mut().enumerate() {
                *weight -= zeros.get::<f64>(index / output_stride % zeros.count());
            }
        }
        to.each_pixel(call.halt, |image, offset, position| {
            sums.fill(0.0);
            let mut add_tap = |pixel, tap| {
                source.load(from.offset(image, pixel), from.channel_stride, values);
                for group in 0..groups {
                    let weights = &weights[group * inputs * outputs * taps + tap..];
                    for (output, sum) in sums[group * outputs..][..outputs].iter_mut().enumerate() {
                        for (input, value) in values[group * inputs..][..inputs].iter().enumerate() {
                            *sum += (value - zero) * weights[output * output_stride + input * input_stride];
                        }
                    }
                }
            };
            if weight_count > 0 {
                each_tap(&sweeps, position, transposed, [0, 0], &mut add_tap);
            }
            if has_zeros {
                sums.iter_mut().for_each(|sum| *sum = f64::from(*sum as i64 as i32));
            }
            target.store(offset, to.channel_stride, sums);
            Ok(())
        })
    })
}

pub fn pool<W: Wide>(request: &Request<'_>, pool: &Pool) -> Prepared {
    let x = request.operands[0].layout;
    let from = Images::new(x, &pool.window);
    let to = Images::new(&request.results[0], &pool.window);
    let sweep = |(axis, &size): (usize, &usize)| Sweep::of_pool(pool, axis, size);
    let sweeps = from.spatial.iter().enumerate().map(sweep).collect::<Result<Vec<_>, _>>()?;
    let dtype = x.dtype;
    let kind = pool.kind;
    let channels = from.channels;
    let reduction = match kind {
        PoolKind::Max => Reduction::Max,
        PoolKind::Average | PoolKind::PaddedAverage => Reduction::Mean,
        PoolKind::ArgMax | PoolKind::ArgMaxColumnMajor => return positions::<W>(request, kind, [from, to], sweeps),
        _ => return Err(unknown(kind.name())),
    };
    let identity = W::identity(reduction, dtype);
    kernel(2 * channels, move |call| {
        let source = Source::new(call, 0, dtype);
        let mut target = Target::new(call, 0, dtype);
        let (values, totals) = call.scratch::<W>()[..2 * channels].split_at_mut(channels);
        to.each_pixel(call.halt, |image, offset, position| {
            let mut count = 0;
            totals.fill(identity);
            each_tap(&sweeps, position, false, [0, 0], &mut |pixel, _| {
                source.load(from.offset(image, pixel), from.channel_stride, values);
                totals.iter_mut().zip(&*values).for_each(|(total, &value)| *total = total.combine(reduction, value));
                count += 1;
            });
            if kind == PoolKind::PaddedAverage {
                let padded = |(sweep, &output): (&Sweep, _)| {
                    taps_before(sweep, output, sweep.before + sweep.input + sweep.after)
                };
                count = sweeps.iter().zip(position).map(padded).fold(1, usize::saturating_mul);
            }
            if reduction == Reduction::Mean {
                totals.iter_mut().for_each(|total| *total = total.mean(count));
            }
            target.store(offset, to.channel_stride, totals);
            Ok(())
        })
    })
}

fn positions<W: Wide>(request: &Request<'_>, kind: PoolKind, [from, to]: [Images; 2], sweeps: Vec<Sweep>) -> Prepared {
    let dtype = request.operands[0].layout.dtype;
    kernel(0, move |call| {
        let source = Source::new(call, 0, dtype);
        let target = call.output::<i64>(0);
        to.each_pixel(call.halt, |image, offset, position| {
            for channel in 0..from.channels {
                let plane = from.offset(image, 0) + channel * from.pixels;
                let mut best = None;
                each_tap(&sweeps, position, false, [0, 0], &mut |pixel, _| {
                    let value: W = source.get(plane + pixel);
                    if best.is_none_or(|(largest, _): (W, _)| value > largest || (value.is_nan() && !largest.is_nan()))
                    {
                        best = Some((value, pixel));
                    }
                });
                let (_, mut pixel) = best.ok_or_else(|| Error("a window holds nothing but padding".into()))?;
                if kind == PoolKind::ArgMaxColumnMajor {
                    let reorder = |(rest, sum): (usize, usize), &size: &usize| (rest / size, sum * size + rest % size);
                    (_, pixel) = from.spatial.iter().rev().fold((pixel, 0), reorder);
                }
                target[offset + channel * to.pixels] = (plane + pixel) as i64;
            }
            Ok(())
        })
    })
}
