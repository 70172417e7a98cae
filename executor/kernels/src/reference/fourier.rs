//! Fourier transforms, as the sums that define them.

use std::f64::consts::TAU;

use num_complex::Complex64;
use oarlock_ir::{DType, Op, geometry};

use super::number::{Source, Target};
use super::{Prepared, kernel, unknown};
use crate::{Error, Request};

/// The position of a short-time transform's window among its operands.
pub const WINDOW: usize = 3;

/// What a request transforms. The operand is `[outer, samples, inner, parts]`, and the result is
/// `[outer, frames, bins, inner, result_parts]`. Each choice of `outer`, `frames` and `inner` is one *signal*.
#[derive(Clone, Copy)]
pub struct Signals {
    pub dtype: DType,
    pub inverse: bool,
    pub one_sided: bool,
    pub has_window: bool,
    /// The length of the transform.
    pub length: usize,
    pub parts: usize,
    pub bins: usize,
    pub result_parts: usize,
    pub inner: usize,
    outer: usize,
    samples: usize,
    frames: usize,
    step: usize,
}

impl Signals {
    pub fn new(request: &Request<'_>) -> Result<Self, Error> {
        let x = request.operands[0].layout;
        let result = &request.results[0].shape;
        let size = |operand: usize| match request.operands[operand].fact.scalar() {
            Some(size) => Ok(size.to_i64()),
            None => Err(unknown("a transform of an unknown size")),
        };
        let whole = |axis: usize, inverse, one_sided| -> Result<Self, Error> {
            let last = x.rank() - 1;
            Ok(Self {
                dtype: x.dtype,
                inverse,
                one_sided,
                has_window: request.operands.len() > WINDOW,
                length: size(2)? as usize,
                parts: x.shape[last],
                bins: result[axis],
                result_parts: result[result.len() - 1],
                inner: x.shape[axis + 1..last].iter().product(),
                outer: x.shape[..axis].iter().product(),
                samples: x.shape[axis],
                frames: 1,
                step: 0,
            })
        };
        match *request.op {
            Op::Fourier { inverse, one_sided } => whole(geometry::axis(size(1)?, x.rank())?, inverse, one_sided),
            Op::ShortTimeFourier { one_sided } => {
                Ok(Self { frames: result[1], bins: result[2], step: size(1)? as usize, ..whole(1, false, one_sided)? })
            }
            _ => unreachable!("{} is no Fourier transform", request.op.name()),
        }
    }

    pub fn count(&self) -> usize {
        self.outer * self.frames * self.inner
    }

    /// Whether a one-sided spectrum is turned back into its real signal.
    pub fn gives_reals(&self) -> bool {
        self.inverse && self.one_sided
    }

    /// How many numbers of each signal are read. Any others count as zeros.
    pub fn used(&self) -> usize {
        self.samples.min(if self.gives_reals() { self.length / 2 + 1 } else { self.length })
    }

    /// The element of the operand at which a signal starts. Its numbers are `inner * parts` elements apart.
    pub fn source(&self, signal: usize) -> usize {
        let row = signal / self.inner;
        let sample = row / self.frames * self.samples + row % self.frames * self.step;
        (sample * self.inner + signal % self.inner) * self.parts
    }

    /// The element of the result at which a signal's transform starts. Its numbers are `inner * result_parts` apart.
    pub fn target(&self, signal: usize) -> usize {
        (signal / self.inner * self.bins * self.inner + signal % self.inner) * self.result_parts
    }

    /// The bins that are their own mirror images: the first, and the middle one of an even length.
    pub fn real_bins(&self) -> impl Iterator<Item = usize> + use<> {
        std::iter::once(0).chain(self.length.is_multiple_of(2).then_some(self.length / 2))
    }

    /// What a negative real part of a [real bin](Self::real_bins) is multiplied by, and then added to the imaginary part.
    ///
    /// Such a bin lies on the cut of the phase, where IEEE's `atan2` and PyTorch give +π. ONNX has no `atan2`, and exporters
    /// spell it with a test of `imaginary > 0`, which gives -π there. Models were trained on +π. The step is far below the
    /// transform's own rounding error, so nothing else can tell.
    pub fn lift(&self) -> f64 {
        -(0.5_f64.powi(if self.dtype == DType::F64 { 70 } else { 40 }))
    }
}

/// The point on the unit circle at so many `length`-ths of a turn. It is exact at each quarter turn.
fn root_of_unity(turns: usize, length: usize) -> Complex64 {
    if !(4 * turns).is_multiple_of(length) {
        return Complex64::cis(TAU * turns as f64 / length as f64);
    }
    Complex64::I.powu((4 * turns / length) as u32)
}

pub fn prepare(request: &Request<'_>) -> Prepared {
    let signals = Signals::new(request)?;
    let Signals { dtype, length, inner, parts, result_parts, .. } = signals;
    kernel(0, move |call| {
        let source = Source::new(call, 0, dtype);
        let window = signals.has_window.then(|| Source::new(call, WINDOW, dtype));
        let mut target = Target::new(call, 0, dtype);
        let number = |signal: usize, sample: usize| {
            let start = signals.source(signal) + sample * inner * parts;
            let imaginary = if parts == 2 { source.get(start + 1) } else { 0.0 };
            Complex64::new(source.get(start), imaginary) * window.map_or(1.0, |window| window.get::<f64>(sample))
        };
        for signal in 0..signals.count() {
            for bin in call.halt.cut(0..signals.bins) {
                let sum = transform(&signals, bin, |sample| number(signal, sample));
                let start = signals.target(signal) + bin * inner * result_parts;
                let sum = if signals.inverse { sum / length as f64 } else { sum };
                target.store(start, 1, &[sum.re, sum.im][..result_parts]);
            }
        }
        Ok(())
    })
}

/// One number of the transform of a signal, before an inverse is divided by the length.
fn transform(signals: &Signals, bin: usize, number: impl Fn(usize) -> Complex64) -> Complex64 {
    let is_real_bin = |bin| signals.real_bins().any(|real| real == bin);
    let mut sum = Complex64::ZERO;
    let mut turns = 0;
    for sample in 0..signals.used() {
        let root = root_of_unity(turns, signals.length);
        let root = if signals.inverse { root } else { root.conj() };
        sum += match signals.gives_reals() {
            false => number(sample) * root,
            true if is_real_bin(sample) => number(sample).re * root,
            // The bin's mirror image, which a one-sided spectrum leaves out, adds the same real part.
            true => 2.0 * number(sample) * root,
        };
        turns = (turns + bin) % signals.length;
    }
    if !signals.inverse && is_real_bin(bin) && sum.re < 0.0 {
        sum.im += sum.re * signals.lift();
    }
    sum
}
