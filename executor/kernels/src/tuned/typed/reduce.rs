//! Sums, means, products, extremes, and the positions of extremes.

use std::marker::PhantomData;
use std::ops::Range;

use oarlock_ir::{DType, Reduction};

use super::Width;
use super::lines::{Bundle, Lines, MOST_ABREAST};
use super::number::{Number, signed, with_number};
use crate::{Call, Error, Kernel, Layout, Machine};

/// A contiguous line is spread over so many running values, which fill several vectors of any type but bytes.
const SPREAD: usize = 32;

/// Combines the elements of a contiguous line, in an order that its length fixes.
#[inline(always)]
pub fn fold_line<T: Number>(line: &[T], identity: T, combine: impl Fn(T, T) -> T) -> T {
    let (body, tail) = line.as_chunks::<SPREAD>();
    let mut total = identity;
    if !body.is_empty() {
        let mut totals = [identity; SPREAD];
        for elements in body {
            for (total, &element) in totals.iter_mut().zip(elements) {
                *total = combine(*total, element);
            }
        }
        total = totals.into_iter().fold(total, &combine);
    }
    tail.iter().copied().fold(total, combine)
}

struct Fold<T, F> {
    width: Width,
    lines: Lines,
    identity: T,
    combine: F,
    /// Whether each total is then divided by the length of its line.
    is_mean: bool,
}

/// The reduction of a tensor that is not empty over some adjacent axes, unless only the reference kernel can do it.
pub fn reduce_lines(
    machine: &Machine,
    x: &Layout,
    axes: Range<usize>,
    reduction: Reduction,
) -> Option<Box<dyn Kernel>> {
    fn fold<T: Number>(
        machine: &Machine,
        lines: Lines,
        identity: T,
        combine: impl Fn(T, T) -> T + Send + Sync + 'static,
    ) -> Option<Box<dyn Kernel>> {
        Some(Box::new(Fold { width: Width::new(machine.tier.lanes()), lines, identity, combine, is_mean: false }))
    }
    fn sum<T: Number>(machine: &Machine, lines: Lines, is_mean: bool) -> Option<Box<dyn Kernel>> {
        let width = Width::new(machine.tier.lanes());
        Some(Box::new(Fold { width, lines, identity: T::ZERO, combine: T::plus, is_mean }))
    }
    let lines = Lines::new(machine, &x.shape, axes);
    match (reduction, x.dtype) {
        (Reduction::Max, DType::Bool) => fold(machine, lines, 0, |any: u8, x| any | u8::from(x != 0)),
        (Reduction::Min, DType::Bool) => fold(machine, lines, 1, |all: u8, x| all & u8::from(x != 0)),
        (Reduction::Sum, dtype) => {
            with_number!(signed(dtype), T => sum::<T>(machine, lines, false), F64 f64, I8 i8, I16 i16, I32 i32, I64 i64)
        }
        (Reduction::Mean, dtype) => with_number!(dtype, T => sum::<T>(machine, lines, true), F64 f64, I64 i64),
        (Reduction::Product, dtype) => {
            with_number!(signed(dtype), T => fold(machine, lines, T::of_count(1), T::times), F64 f64, I64 i64)
        }
        (Reduction::Min, dtype) => with_number!(dtype, T => fold(machine, lines, T::GREATEST, T::least)),
        (Reduction::Max, dtype) => with_number!(dtype, T => fold(machine, lines, T::LEAST, T::greatest)),
        _ => None,
    }
}

impl<T: Number, F: Fn(T, T) -> T + Send + Sync> Fold<T, F> {
    #[inline(always)]
    fn fold(&self, x: &[T], bundle: &Bundle, totals: &mut [T]) {
        if self.lines.inner == 1 {
            totals[0] = fold_line(&x[self.lines.contiguous(bundle)], self.identity, &self.combine);
            return;
        }
        totals.fill(self.identity);
        for position in 0..self.lines.length {
            for (total, &element) in totals.iter_mut().zip(&x[self.lines.row(bundle, position)]) {
                *total = (self.combine)(*total, element);
            }
        }
    }
}

impl<T: Number, F: Fn(T, T) -> T + Send + Sync> Kernel for Fold<T, F> {
    fn chunks(&self) -> usize {
        self.lines.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let x = call.input::<T>(0);
        let output = call.outputs[0];
        self.lines.for_each(call.crew, &|bundle| {
            // SAFETY: each bundle has its own part of the result.
            let totals = unsafe { output.elements_mut(self.lines.reduced(&bundle)) };
            self.width.run(
                #[inline(always)]
                || self.fold(x, &bundle, totals),
            );
            if self.is_mean {
                totals.iter_mut().for_each(|total| *total = total.over(T::of_count(self.lines.length)));
            }
        });
        Ok(())
    }
}

/// Finds the first or the `last` extreme of each line. NaN is the most extreme.
struct Extremes<T, const LARGEST: bool> {
    width: Width,
    lines: Lines,
    last: bool,
    element: PhantomData<T>,
}

pub fn find_extremes(machine: &Machine, x: &Layout, axis: usize, largest: bool, last: bool) -> Option<Box<dyn Kernel>> {
    let width = Width::new(machine.tier.lanes());
    let lines = Lines::new(machine, &x.shape, axis..axis + 1);
    with_number!(x.dtype, T => Some(if largest {
        Box::new(Extremes::<T, true> { width, lines, last, element: PhantomData }) as Box<dyn Kernel>
    } else {
        Box::new(Extremes::<T, false> { width, lines, last, element: PhantomData })
    }), F32 f32, F64 f64, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16)
}

impl<T: Number, const LARGEST: bool> Extremes<T, LARGEST> {
    const MILDEST: T = if LARGEST { T::LEAST } else { T::GREATEST };

    #[inline(always)]
    fn beats(element: T, best: T) -> bool {
        (if LARGEST { element > best } else { element < best }) | (element.is_nan() & !best.is_nan())
    }

    /// Finds the extreme first, with vectors, and then looks for it.
    #[inline(always)]
    fn find_in_line(&self, line: &[T]) -> usize {
        let extreme = fold_line(line, Self::MILDEST, |a, b| if LARGEST { a.greatest(b) } else { a.least(b) });
        let is_extreme = |&element: &T| (element == extreme) | element.is_nan();
        let holds_one = |part: &[T]| part.iter().fold(false, |found, element| found | is_extreme(element));
        let mut parts = line.chunks(SPREAD);
        let part = if self.last { parts.rposition(holds_one) } else { parts.position(holds_one) };
        let start = SPREAD * part.expect("the extreme is one of the elements");
        let mut elements = line[start..line.len().min(start + SPREAD)].iter();
        let within = if self.last { elements.rposition(is_extreme) } else { elements.position(is_extreme) };
        start + within.expect("the part holds the extreme")
    }

    /// Goes through the rows from the end that wins ties, so that only a better element replaces one.
    #[inline(always)]
    fn find_abreast(&self, x: &[T], bundle: &Bundle, positions: &mut [i64]) {
        let length = self.lines.length;
        let position_at = |step: usize| if self.last { length - 1 - step } else { step };
        let mut best = [Self::MILDEST; MOST_ABREAST];
        positions.fill(position_at(0) as i64);
        for position in (0..length).map(position_at) {
            let row = &x[self.lines.row(bundle, position)];
            for ((best, place), &element) in best.iter_mut().zip(&mut *positions).zip(row) {
                let beats = Self::beats(element, *best);
                *best = std::hint::select_unpredictable(beats, element, *best);
                *place = std::hint::select_unpredictable(beats, position as i64, *place);
            }
        }
    }
}

impl<T: Number, const LARGEST: bool> Kernel for Extremes<T, LARGEST> {
    fn chunks(&self) -> usize {
        self.lines.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let x = call.input::<T>(0);
        let output = call.outputs[0];
        self.lines.for_each(call.crew, &|bundle| {
            // SAFETY: each bundle has its own part of the result.
            let positions: &mut [i64] = unsafe { output.elements_mut(self.lines.reduced(&bundle)) };
            self.width.run(
                #[inline(always)]
                || {
                    if self.lines.inner == 1 {
                        positions[0] = self.find_in_line(&x[self.lines.contiguous(&bundle)]) as i64;
                    } else {
                        self.find_abreast(x, &bundle, positions);
                    }
                },
            );
        });
        Ok(())
    }
}
