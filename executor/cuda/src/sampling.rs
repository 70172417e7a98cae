//! Reads images at computed positions, and puts windows back into them. Each element of a result has a thread.

use oarlock_ir::{DType, Interpolation, Outside, RoiAlign, Sampling, Window};
use oarlock_kernels::reference::fold_sweeps;
use oarlock_kernels::{Error, Request};

use crate::border::number;
use crate::plan::{Plan, Tensor};
use crate::source::{File, Source};

pub fn grid_sample(plan: &mut Plan<'_>, sampling: Sampling, inputs: &[Tensor], y: &Tensor) -> Result<(), Error> {
    let x = &inputs[0];
    let lengths = &x.shape[2..];
    let width = match sampling.interpolation {
        Interpolation::Nearest => 1,
        Interpolation::Cubic => 4,
        _ => 2,
    };
    let source = Source::new(File::Sampling, "grid_sample")
        .constant("AXES", lengths.len())
        .constant("WIDTH", width)
        .reads("x", x)
        .reads("grid", &inputs[1])
        .writes("y", y)
        .array("i64", "lengths", lengths.iter().map(|&length| [length as u64]))
        .size("channels", x.shape[1])
        .size("points", y.shape[2..].iter().product())
        .size("outside", number(Outside::ALL, sampling.outside))
        .truth("align_corners", sampling.align_corners);
    plan.for_each(y.count(), source)
}

pub fn roi_align(plan: &mut Plan<'_>, align: &RoiAlign, inputs: &[Tensor], y: &Tensor) -> Result<(), Error> {
    let x = &inputs[0];
    let source = Source::new(File::Sampling, "roi_align")
        .alias("Number", x.dtype)
        .constant("MOST_SAMPLES", RoiAlign::MOST_SAMPLES)
        .reads("x", x)
        .reads("regions", &inputs[1])
        .reads("images", &inputs[2])
        .writes("y", y)
        .size("batch", x.shape[0])
        .size("channels", x.shape[1])
        .array("i64", "lengths", x.shape[2..].iter().map(|&length| [length as u64]))
        .array("i64", "bins", align.bins.map(|bins| [bins as u64]))
        .size("samples", align.samples.unwrap_or(0))
        .float("scale", align.scale)
        .truth("half_pixel", align.half_pixel)
        .truth("largest", align.largest)
        .flag();
    plan.for_each(y.count(), source)
}

pub fn fold(plan: &mut Plan<'_>, request: &Request<'_>, window: &Window, x: &Tensor, y: &Tensor) -> Result<(), Error> {
    let sweeps = fold_sweeps(request, window)?;
    let axes = sweeps.iter().map(|sweep| {
        [sweep.input, sweep.output, sweep.taps, sweep.stride, sweep.dilation, sweep.before].map(|size| size as u64)
    });
    let source = Source::new(File::Sampling, "fold")
        .constant("AXES", sweeps.len())
        // Integers are summed without a sign, so that they wrap.
        .alias("Total", if x.dtype.is_float() { DType::F64 } else { DType::U64 })
        .reads("x", x)
        .writes("y", y)
        .array("Folded", "axes", axes)
        .size("area", y.shape[2..].iter().product())
        .size("taps", sweeps.iter().map(|sweep| sweep.taps).product())
        .size("windows", x.shape[2]);
    plan.for_each(y.count(), source)
}
