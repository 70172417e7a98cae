//! Softmax and normalisation of `f64`, a contiguous row at a time.

use oarlock_ir::{Normalize, UnaryOp, geometry};

use super::number::Number;
use super::reduce::fold_line;
use super::{Width, series};
use crate::tuned::image::channels_first;
use crate::tuned::walk::share;
use crate::{Call, Error, Kernel, Layout, Machine};

#[derive(Clone, Copy)]
enum Function {
    Softmax { log: bool },
    Normalize { center: bool, epsilon: f64 },
}

struct AlongRows {
    width: Width,
    function: Function,
    rows: usize,
    columns: usize,
    chunks: usize,
}

/// The softmax along an axis. Any but the innermost is transposed there and back.
pub fn softmax(machine: &Machine, x: &Layout, axis: usize, log: bool) -> Option<Box<dyn Kernel>> {
    let length = x.shape[axis];
    let inner: usize = x.shape[axis + 1..].iter().product();
    let kernel = along_rows(machine, x, length, Function::Softmax { log });
    if inner == 1 {
        return Some(kernel);
    }
    let image = Layout::dense(x.dtype, &[x.count() / (length * inner), length, inner]);
    channels_first(machine, &image, &image, 1, |_, _| Some(kernel))
}

pub fn normalize(machine: &Machine, x: &Layout, normalize: &Normalize) -> Option<Box<dyn Kernel>> {
    let columns = x.shape[geometry::axis(normalize.axis, x.rank()).ok()?..].iter().product();
    let function = Function::Normalize { center: normalize.center, epsilon: normalize.epsilon.into() };
    Some(along_rows(machine, x, columns, function))
}

fn along_rows(machine: &Machine, x: &Layout, columns: usize, function: Function) -> Box<dyn Kernel> {
    let rows = x.count() / columns;
    // An element takes a nanosecond or more.
    let chunks = machine.chunks(rows, x.count());
    Box::new(AlongRows { width: Width::new(machine.tier.lanes()), function, rows, columns, chunks })
}

#[inline(always)]
fn write_softmax(width: Width, row: &[f64], log: bool, results: &mut [f64]) {
    let exponentiate = series::on_doubles(UnaryOp::Exp).expect("it is one of the series");
    let largest = fold_line(row, f64::LEAST, f64::greatest);
    results.iter_mut().zip(row).for_each(|(result, x)| *result = x - largest);
    exponentiate(width, results);
    // The largest score's own term is 1. Leaving it out of the sum keeps the digits of a logarithm near 0.
    if log && let Some(one) = results.iter_mut().find(|term| **term == 1.0) {
        *one = 0.0;
    }
    let sum = fold_line(results, 0.0, f64::plus);
    if log {
        let logarithm = sum.ln_1p();
        results.iter_mut().zip(row).for_each(|(result, x)| *result = x - largest - logarithm);
    } else {
        results.iter_mut().for_each(|result| *result /= sum);
    }
}

#[inline(always)]
fn write_normalized(row: &[f64], center: bool, epsilon: f64, results: &mut [f64]) {
    let mean = |values: &[f64]| fold_line(values, 0.0, f64::plus) / values.len() as f64;
    let estimate = if center { mean(row) } else { 0.0 };
    results.iter_mut().zip(row).for_each(|(result, x)| *result = x - estimate);
    // This is the rounding error of the estimate. With it taken out, a flat row becomes exactly 0.
    let correction = if center { mean(results) } else { 0.0 };
    results.iter_mut().for_each(|result| *result = (*result - correction) * (*result - correction));
    let factor = (mean(results) + epsilon).sqrt().recip();
    results.iter_mut().zip(row).for_each(|(result, x)| *result = (x - estimate - correction) * factor);
}

impl Kernel for AlongRows {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let x = call.input::<f64>(0);
        let output = call.outputs[0];
        call.crew.parallel_for(self.chunks, |chunk, _| {
            for row in share(self.rows, chunk, self.chunks) {
                let elements = row * self.columns..(row + 1) * self.columns;
                // SAFETY: each chunk has its own rows of the result.
                let results = unsafe { output.elements_mut(elements.clone()) };
                self.width.run(
                    #[inline(always)]
                    || match self.function {
                        Function::Softmax { log } => write_softmax(self.width, &x[elements], log, results),
                        Function::Normalize { center, epsilon } => {
                            write_normalized(&x[elements], center, epsilon, results);
                        }
                    },
                );
            }
        });
        Ok(())
    }
}
