//! Fast Fourier transforms of any length, by `rustfft` and `realfft`.
//!
//! Threads share the signals. Each is copied into its thread's room, where it is windowed, filled up with zeros and
//! transformed, so the frames of a short-time transform never exist all at once. Where the signal or the result is real, a
//! transform of half the work is used.

use std::sync::Arc;

use num_complex::Complex;
use oarlock_ir::DType;
use realfft::{ComplexToReal, RealFftPlanner, RealToComplex};
use rustfft::{Fft, FftDirection, FftNum, FftPlanner};

use super::rooms::Rooms;
use super::strided::Strided;
use super::typed::series::Real;
use super::walk::share;
use crate::reference::fourier::{Signals, WINDOW};
use crate::{Call, Error, Kernel, Machine, Request};

/// The library makes tables of about the transform's length while a kernel is prepared, which is before any memory limit
/// is checked. A longer transform is left to the reference kernel, which has no tables.
const MOST_LENGTH: usize = 1 << 27;

pub fn prepare(machine: &Machine, request: &Request<'_>) -> Option<Box<dyn Kernel>> {
    let signals = Signals::new(request).ok()?;
    match signals.dtype {
        _ if signals.length > MOST_LENGTH => None,
        DType::F64 => Some(Box::new(Fourier::<f64>::new(machine, signals))),
        _ => Some(Box::new(Fourier::<f32>::new(machine, signals))),
    }
}

enum Method<T> {
    FromReals(Arc<dyn RealToComplex<T>>),
    ToReals(Arc<dyn ComplexToReal<T>>),
    Complex(Arc<dyn Fft<T>>),
}

struct Fourier<T> {
    signals: Signals,
    method: Method<T>,
    /// Multiplies the results of an inverse.
    scale: T,
    lift: T,
    chunks: usize,
    rooms: Rooms<3>,
}

/// One thread's scratch space.
struct Room<'a, T> {
    /// The real signal, if there is one.
    reals: &'a mut [T],
    /// The spectrum, or the signal and then its transform. Only the half is here if the other side is real.
    numbers: &'a mut [Complex<T>],
    /// The library's own.
    spare: &'a mut [Complex<T>],
}

impl<T: FftNum + Real> Fourier<T> {
    fn new(machine: &Machine, signals: Signals) -> Self {
        let length = signals.length;
        let method = if signals.gives_reals() {
            Method::ToReals(RealFftPlanner::new().plan_fft_inverse(length))
        } else if signals.inverse {
            Method::Complex(FftPlanner::new().plan_fft(length, FftDirection::Inverse))
        } else if signals.parts == 1 {
            Method::FromReals(RealFftPlanner::new().plan_fft_forward(length))
        } else {
            Method::Complex(FftPlanner::new().plan_fft(length, FftDirection::Forward))
        };
        let half = length / 2 + 1;
        let elements = match &method {
            Method::FromReals(fft) => [length, 2 * half, 2 * fft.get_scratch_len()],
            Method::ToReals(fft) => [length, 2 * half, 2 * fft.get_scratch_len()],
            Method::Complex(fft) => [0, 2 * length, 2 * fft.get_inplace_scratch_len()],
        };
        // A transform takes about a nanosecond for each number at each of its levels.
        let nanoseconds = signals.count().saturating_mul(length * (length.ilog2() as usize + 1));
        let chunks = machine.chunks(signals.count(), nanoseconds);
        let rooms = Rooms::new(machine, chunks, elements.map(|count| count * size_of::<T>() / size_of::<f32>()));
        Self { signals, method, scale: T::of(1.0 / length as f64), lift: T::of(signals.lift()), chunks, rooms }
    }

    /// Copies the signal that starts `x` into `reals`.
    fn load_reals(&self, x: &[T], window: Option<&[T]>, reals: &mut [T]) {
        let (used, rest) = reals.split_at_mut(self.signals.used());
        match self.signals.inner {
            1 => used.copy_from_slice(&x[..used.len()]),
            step => used.iter_mut().zip(x.iter().step_by(step)).for_each(|(slot, &sample)| *slot = sample),
        }
        for (sample, &weight) in used.iter_mut().zip(window.unwrap_or_default()) {
            *sample = *sample * weight;
        }
        rest.fill(T::ZERO);
    }

    /// Copies the signal that starts `x` into `numbers`.
    fn load_numbers(&self, x: &[T], window: Option<&[T]>, numbers: &mut [Complex<T>]) {
        let Signals { parts, inner, .. } = self.signals;
        let (used, rest) = numbers.split_at_mut(self.signals.used());
        for (slot, number) in used.iter_mut().zip(x.chunks(inner * parts)) {
            *slot = Complex::new(number[0], if parts == 2 { number[1] } else { T::ZERO });
        }
        for (number, &weight) in used.iter_mut().zip(window.unwrap_or_default()) {
            *number = number.scale(weight);
        }
        rest.fill(Complex::new(T::ZERO, T::ZERO));
    }

    /// Makes the real bins of a real signal's spectrum exactly real, and [lifts](Signals::lift) the negative ones.
    fn settle_real_bins(&self, spectrum: &mut [Complex<T>], is_real: bool) {
        for bin in self.signals.real_bins() {
            let number = &mut spectrum[bin];
            if is_real {
                number.im = T::ZERO;
            }
            if number.re < T::ZERO {
                number.im = number.im + number.re * self.lift;
            }
        }
    }

    /// Transforms the signal that starts `x`, and writes each element of the result to `y`.
    fn transform(&self, x: &[T], window: Option<&[T]>, room: &mut Room<'_, T>, y: &mut Strided) {
        const SIZED: &str = "the room was sized for the transform";
        let Signals { length, bins, inverse, .. } = self.signals;
        match &self.method {
            Method::FromReals(fft) => {
                let reals = &mut room.reals[..length];
                let half = &mut room.numbers[..length / 2 + 1];
                self.load_reals(x, window, reals);
                fft.process_with_scratch(reals, half, room.spare).expect(SIZED);
                self.settle_real_bins(half, true);
                y.write(0, half);
                // The other bins are the conjugates of their mirror images.
                let mirrored = &mut half[1..][..bins - (length / 2 + 1)];
                mirrored.reverse();
                mirrored.iter_mut().for_each(|number| *number = number.conj());
                y.write(length / 2 + 1, mirrored);
            }
            Method::ToReals(fft) => {
                let reals = &mut room.reals[..length];
                let half = &mut room.numbers[..length / 2 + 1];
                self.load_numbers(x, window, half);
                self.signals.real_bins().for_each(|bin| half[bin].im = T::ZERO);
                fft.process_with_scratch(half, reals, room.spare).expect(SIZED);
                reals.iter_mut().for_each(|sample| *sample = *sample * self.scale);
                y.write(0, reals);
            }
            Method::Complex(fft) => {
                let numbers = &mut room.numbers[..length];
                self.load_numbers(x, window, numbers);
                let is_real = numbers.iter().all(|number| number.im.is_zero());
                fft.process_with_scratch(numbers, room.spare);
                if inverse {
                    numbers.iter_mut().for_each(|number| *number = number.scale(self.scale));
                } else {
                    self.settle_real_bins(numbers, is_real);
                }
                y.write(0, &numbers[..bins]);
            }
        }
    }
}

impl<T: FftNum + Real> Kernel for Fourier<T> {
    fn scratch(&self) -> usize {
        self.rooms.bytes()
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let signals = &self.signals;
        let x = call.input::<T>(0);
        let window = signals.has_window.then(|| call.input::<T>(WINDOW));
        let Call { outputs, scratch, halt, .. } = *call;
        call.crew.parallel_for(self.chunks, |chunk, member| {
            let [reals, numbers, spare] = self.rooms.areas(scratch, member);
            // SAFETY: the areas are disjoint parts of the scratch space, which only this member of the team uses.
            let mut room = unsafe {
                Room { reals: reals.as_slice_mut(), numbers: numbers.as_slice_mut(), spare: spare.as_slice_mut() }
            };
            for signal in halt.cut(share(signals.count(), chunk, self.chunks)) {
                // An operand with no samples has nothing at any offset.
                let samples = x.get(signals.source(signal)..).unwrap_or_default();
                let start = signals.target(signal) * size_of::<T>();
                // SAFETY: each signal is in one chunk, and no two signals share an element of the result.
                let mut y = unsafe { Strided::new(outputs[0], start, signals.inner) };
                self.transform(samples, window, &mut room, &mut y);
            }
        });
        Ok(())
    }
}
