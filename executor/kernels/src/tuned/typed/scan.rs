//! Cumulative sums. Those of `f32` are kept in `f64`, so that a long line loses no small terms.

use std::marker::PhantomData;

use oarlock_ir::DType;

use super::Width;
use super::lines::{Bundle, Lines, MOST_ABREAST};
use super::number::Number;
use crate::{Bytes, Call, Error, Kernel, Layout, Machine};

/// Whether a sum leaves out its own element, and whether it runs from the end.
#[derive(Clone, Copy)]
pub struct Direction {
    pub exclusive: bool,
    pub reverse: bool,
}

/// An element, and the type that holds its running sums.
trait Summand: Number {
    type Sum: Number + From<Self>;

    fn from_sum(sum: Self::Sum) -> Self;
}

macro_rules! summands {
    ($($element:ty: $sum:ty),*) => {$(
        impl Summand for $element {
            type Sum = $sum;

            #[inline(always)]
            fn from_sum(sum: $sum) -> Self {
                sum as Self
            }
        }
    )*};
}
summands!(f32: f64, f64: f64, i32: i32, i64: i64);

struct Scan<T> {
    width: Width,
    lines: Lines,
    direction: Direction,
    element: PhantomData<T>,
}

pub fn prepare(machine: &Machine, x: &Layout, axis: usize, direction: Direction) -> Option<Box<dyn Kernel>> {
    let width = Width::new(machine.tier.lanes());
    let lines = Lines::new(machine, &x.shape, axis..axis + 1);
    Some(match x.dtype {
        DType::F32 => Box::new(Scan::<f32> { width, lines, direction, element: PhantomData }),
        DType::F64 => Box::new(Scan::<f64> { width, lines, direction, element: PhantomData }),
        DType::I32 => Box::new(Scan::<i32> { width, lines, direction, element: PhantomData }),
        DType::I64 => Box::new(Scan::<i64> { width, lines, direction, element: PhantomData }),
        _ => return None,
    })
}

impl<T: Summand> Scan<T> {
    /// Adds an element to a running sum, and gives the result at its position.
    #[inline(always)]
    fn step(&self, sum: &mut T::Sum, element: T) -> T {
        let before = *sum;
        *sum = before.plus(element.into());
        T::from_sum(if self.direction.exclusive { before } else { *sum })
    }

    fn scan_line(&self, line: &[T], results: &mut [T]) {
        let mut sum = T::Sum::ZERO;
        let pairs = results.iter_mut().zip(line);
        let write = |(result, &element): (&mut T, &T)| *result = self.step(&mut sum, element);
        if self.direction.reverse { pairs.rev().for_each(write) } else { pairs.for_each(write) }
    }

    /// # Safety
    /// Nothing else may use the bundle's elements of `output`.
    #[inline(always)]
    unsafe fn scan_abreast(&self, x: &[T], bundle: &Bundle, output: Bytes) {
        let mut sums = [T::Sum::ZERO; MOST_ABREAST];
        for step in 0..self.lines.length {
            let position = if self.direction.reverse { self.lines.length - 1 - step } else { step };
            let row = self.lines.row(bundle, position);
            // SAFETY: the row is of the caller's bundle.
            let results: &mut [T] = unsafe { output.elements_mut(row.clone()) };
            for ((result, &element), sum) in results.iter_mut().zip(&x[row]).zip(&mut sums) {
                *result = self.step(sum, element);
            }
        }
    }
}

impl<T: Summand> Kernel for Scan<T> {
    fn chunks(&self) -> usize {
        self.lines.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let x = call.input::<T>(0);
        let output = call.outputs[0];
        self.lines.for_each(call.crew, &|bundle| {
            if self.lines.inner == 1 {
                let line = self.lines.contiguous(&bundle);
                // SAFETY: each bundle has its own elements of the result.
                return self.scan_line(&x[line.clone()], unsafe { output.elements_mut(line) });
            }
            self.width.run(
                #[inline(always)]
                // SAFETY: each bundle has its own elements of the result.
                || unsafe { self.scan_abreast(x, &bundle, output) },
            );
        });
        Ok(())
    }
}
