//! Convolutions and pools. Chooses between a product, cuDNN and a direct kernel.

use oarlock_ir::geometry::Sweep;
use oarlock_ir::{Conv, DType, Pool, PoolKind, RuleError, Window};
use oarlock_kernels::{Error, Fallback, Sizes};

use crate::dnn::{Convolution, Problem};
use crate::epilogue::{Epilogue, with_finish};
use crate::map;
use crate::matmul::{in_f32, matrices, multiply, of_one_type};
use crate::plan::{Plan, Tensor};
use crate::source::{File, Source, counter, widened};

/// The most elements that a lowering to a product keeps in scratch space at once.
const MOST_LOWERED: usize = if cfg!(test) { 16 << 10 } else { 16 << 20 };

/// A convolution's or a pool's tensors, with at least two spatial axes.
struct Images {
    /// The input and the result, each with its axes in the order batch, channels, space.
    x: Tensor,
    y: Tensor,
    sweeps: Vec<Sweep>,
    channels_last: bool,
}

/// From the order batch, channels, space to batch, space, channels.
fn channels_last(images: &Tensor) -> Tensor {
    images.along(images.axes().take(1).chain(images.axes().skip(2)).chain(images.axes().skip(1).take(1)))
}

/// The other way.
fn channels_first(images: &Tensor) -> Tensor {
    let rest = images.axes().take(images.rank() - 1).skip(1);
    images.along(images.axes().take(1).chain(images.axes().last()).chain(rest))
}

impl Images {
    fn new(
        window: &Window,
        x: &Tensor,
        y: &Tensor,
        sweep: impl Fn(usize, usize) -> Result<Sweep, RuleError>,
    ) -> Result<Self, Error> {
        let [mut x, mut y] =
            [x, y].map(|images| if window.channels_last { channels_first(images) } else { images.clone() });
        let mut sweeps =
            (0..).zip(&x.shape[2..]).map(|(axis, &size)| sweep(axis, size)).collect::<Result<Vec<_>, _>>()?;
        if sweeps.len() == 1 {
            sweeps.insert(0, Sweep::UNIT);
            for images in [&mut x, &mut y] {
                images.layout.shape.insert(2, 1);
                images.layout.strides.insert(2, 0);
            }
        }
        Ok(Self { x, y, sweeps, channels_last: window.channels_last })
    }

    /// A kernel that reads `x` and walks `shape`, whose axis 0 is the batch. It counts the `counted` axes.
    fn source(
        &self,
        kernel: &'static str,
        x: &Tensor,
        shape: &[usize],
        counted: impl Iterator<Item = usize>,
    ) -> Source {
        let image = counter(shape.len(), 0).into_iter().map(|one| one * x.strides[0]).collect();
        let strides: Vec<Sizes> = [image].into_iter().chain(counted.map(|axis| counter(shape.len(), axis))).collect();
        let sweeps = self.sweeps.iter().zip(&x.strides[2..]).map(|(sweep, &step)| {
            [sweep.input, sweep.taps, sweep.stride, sweep.dilation, sweep.before, sweep.after, step]
                .map(|size| size as u64)
        });
        (Source::new(File::Window, kernel).constant("AXES", self.sweeps.len()).alias("T", widened(x.dtype)))
            .reads("x", x)
            .size("channel_step", x.strides[1])
            .array("Sweep", "sweeps", sweeps)
            .walk("walk", shape, &strides)
    }

    /// A kernel with a thread for each element of the result, in the order of its memory.
    fn each_output(&self, kernel: &'static str, x: &Tensor, transposed: bool) -> Source {
        let last = self.y.rank() - 1;
        let source = if self.channels_last {
            self.source(kernel, x, &channels_last(&self.y).shape, [last].into_iter().chain(1..last))
        } else {
            self.source(kernel, x, &self.y.shape, 1..last + 1)
        };
        source.constant("TRANSPOSED", transposed.into()).writes("y", &self.y)
    }

    fn taps(&self) -> usize {
        self.sweeps.iter().map(|sweep| sweep.taps).product()
    }

    /// Finishes `y` from the bare result, which is in the order batch, channels, space.
    fn finish(
        &self,
        plan: &mut Plan<'_>,
        bare: &Tensor,
        epilogue: Option<Epilogue<'_>>,
        y: &Tensor,
    ) -> Result<(), Error> {
        let bare = if self.channels_last { channels_last(bare) } else { bare.clone() };
        let bare = bare.reshaped(&y.shape).expect("the shapes differ only by an axis of length 1");
        match epilogue {
            Some(epilogue) => epilogue.apply(plan, &bare, y),
            None => map::copy(plan, &bare, y),
        }
    }
}

/// `y` is dense, and the epilogue does not enlarge it.
pub fn conv(
    plan: &mut Plan<'_>,
    conv: &Conv,
    x: &Tensor,
    weights: &Tensor,
    epilogue: Option<Epilogue<'_>>,
    y: &Tensor,
) -> Result<(), Error> {
    let images =
        Images::new(&conv.window, x, y, |axis, size| Sweep::of_conv(conv, axis, size, weights.shape[2 + axis]))?;
    let batch = images.x.shape[0];
    let channels = [images.x.shape[1], images.y.shape[1]];
    let taps = images.taps();
    let [inputs, outputs] = channels.map(|count| count / conv.groups);
    let transposed = conv.transposition.is_some();

    // A depthwise convolution is bound by memory, so the direct kernel, which has its epilogue in it, does best.
    if widened(x.dtype) == DType::F32 && x.count() > 0 && (conv.groups == 1 || inputs > 1) {
        if taps > 1 && !transposed {
            // cuDNN gives its result in the type of its operands, and one that is wanted in `f32` must not be rounded.
            let dtype = if x.dtype == weights.dtype && x.dtype == y.dtype { x.dtype } else { DType::F32 };
            let problem = Problem { dtype, batch, channels, groups: conv.groups, sweeps: &images.sweeps };
            if let Some(library) = Convolution::new(plan.gpu, &problem) {
                // Even a dense input is copied, so that cuDNN's choices cannot follow its alignment.
                let x = map::convert(plan, &images.x, dtype)?;
                let [x, weights] = if dtype.is_half() { [x, weights.clone()] } else { in_f32(plan, &x, weights)? };
                let bare = plan.temporary(dtype, &images.y.shape)?;
                library.push(plan, &x, &weights, &bare)?;
                return images.finish(plan, &bare, epilogue, y);
            }
            plan.fallbacks.push(Fallback::ConvolutionWithoutCudnn);
        }
        if conv.groups == 1 && !transposed {
            return unfold_and_multiply(plan, &images, weights, epilogue, y);
        }
        if conv.groups == 1 && (x.count() / inputs).saturating_mul(outputs * taps) <= MOST_LOWERED.max(4 * y.count()) {
            return multiply_and_fold(plan, &images, weights, epilogue, y);
        }
    }
    let input_step = if transposed { outputs * taps } else { taps };
    let output_step = if transposed { taps } else { inputs * taps };
    let source = (images.each_output("conv", &images.x, transposed).reads("weights", weights))
        .size("inputs", inputs)
        .size("outputs", outputs)
        .size("group_step", inputs * outputs * taps)
        .size("input_step", input_step)
        .size("output_step", output_step);
    plan.for_each(y.count(), with_finish(source, epilogue, y)?)
}

/// Multiplies a matrix that has each output pixel's patch as a row by the weights, which need no rearranging.
fn unfold_and_multiply(
    plan: &mut Plan<'_>,
    images: &Images,
    weights: &Tensor,
    epilogue: Option<Epilogue<'_>>,
    y: &Tensor,
) -> Result<(), Error> {
    let [x, weights] = &of_one_type(plan, &images.x, weights)?;
    let outputs = images.y.shape[1];
    let axes = images.sweeps.len();
    let pixels = y.count() / outputs;
    let depth = x.shape[1] * images.taps();
    let weights = weights.along([(1, 0), (depth, 1), (outputs, depth)]);
    let is_pointwise = images.sweeps.iter().all(|sweep| sweep.taps == 1 && sweep.before + sweep.after == 0);
    let band = if is_pointwise { pixels } else { (MOST_LOWERED / depth).clamp(1, pixels) };
    let is_direct = images.channels_last && band == pixels;
    let bare = if is_direct { y.clone() } else { plan.temporary(DType::F32, &channels_last(&images.y).shape)? };
    let fused = if is_direct { epilogue } else { None };
    if is_pointwise {
        let read = images.sweeps.iter().zip(&x.strides[2..]).map(|(sweep, step)| (sweep.output, sweep.stride * step));
        let patches = matrices(plan, &channels_last(&x.along(x.axes().take(2).chain(read))), [1, pixels, depth])?;
        multiply(plan, &patches, &weights, fused, &bare)?;
    } else {
        let mut shape = channels_last(&images.y).shape.clone();
        shape[1 + axes] = x.shape[1];
        shape.extend(images.sweeps.iter().map(|sweep| sweep.taps));
        let room = plan.temporary(x.dtype, &[band, depth])?;
        for first in (0..pixels).step_by(band) {
            let rows = band.min(pixels - first);
            let counted = [1 + axes].into_iter().chain(1..1 + axes);
            let source = images.source("unfold", x, &shape, counted.chain(2 + axes..shape.len()));
            plan.for_each(rows * depth, source.writes("y", &room).size("first", first * depth))?;
            let part = bare.along([(rows, outputs), (outputs, 1)]).skip(first * outputs);
            let patches = room.along([(1, 0), (rows, depth), (depth, 1)]);
            multiply(plan, &patches, &weights, fused, if is_direct { y } else { &part })?;
        }
    }
    if is_direct { Ok(()) } else { images.finish(plan, &channels_first(&bare), epilogue, y) }
}

/// A transposed convolution: one product gives what each input pixel adds through each tap, and then those are summed.
fn multiply_and_fold(
    plan: &mut Plan<'_>,
    images: &Images,
    weights: &Tensor,
    epilogue: Option<Epilogue<'_>>,
    y: &Tensor,
) -> Result<(), Error> {
    let [x, weights] = of_one_type(plan, &channels_last(&images.x), weights)?;
    let inputs = images.x.shape[1];
    let outputs = images.y.shape[1];
    let rows = matrices(plan, &x, [1, x.count() / inputs, inputs])?;
    let weights = weights.reshaped(&[1, inputs, outputs * images.taps()]).expect("the weights are dense");
    let shares = plan.temporary(DType::F32, &[&x.shape[..x.rank() - 1], &[outputs, images.taps()]].concat())?;
    multiply(plan, &rows, &weights, None, &shares)?;
    let source = images.each_output("fold", &channels_first(&shares.along(shares.axes().take(x.rank()))), true);
    plan.for_each(y.count(), with_finish(source, epilogue, y)?)
}

pub fn pool(plan: &mut Plan<'_>, pool: &Pool, x: &Tensor, y: &Tensor) -> Result<(), Error> {
    let images = Images::new(&pool.window, x, y, |axis, size| Sweep::of_pool(pool, axis, size))?;
    let kernel = |name| images.each_output(name, &images.x, false);
    let source = match pool.kind {
        PoolKind::Max => kernel("max_pool"),
        PoolKind::Average | PoolKind::PaddedAverage => {
            kernel("average_pool").truth("counts_padding", pool.kind == PoolKind::PaddedAverage)
        }
        PoolKind::ArgMax | PoolKind::ArgMaxColumnMajor => {
            kernel("arg_max_pool").truth("column_major", pool.kind == PoolKind::ArgMaxColumnMajor).flag()
        }
        _ => return Err(Error(format!("{} has no CUDA kernel", pool.kind.name()))),
    };
    plan.for_each(y.count(), source)
}
