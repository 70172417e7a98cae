//! Evenly spaced numbers.

use oarlock_ir::{DType, Scalar};

use super::Width;
use super::number::Number;
use crate::tuned::walk::{SHARED_ELEMENTS, share_by};
use crate::{Call, Error, Kernel, Machine, Request};

struct Counted<F> {
    width: Width,
    /// Gives an element from its number.
    element: F,
    count: usize,
    chunks: usize,
}

/// The range, unless only the reference kernel can do it.
pub fn prepare(machine: &Machine, request: &Request<'_>) -> Option<Box<dyn Kernel>> {
    fn boxed<T: Number>(
        machine: &Machine,
        count: usize,
        element: impl Fn(usize) -> T + Send + Sync + 'static,
    ) -> Box<dyn Kernel> {
        const ELEMENTS_A_NANOSECOND: usize = 4;
        let chunks = machine.chunks(count.div_ceil(SHARED_ELEMENTS), count / ELEMENTS_A_NANOSECOND);
        Box::new(Counted { width: Width::new(machine.tier.lanes()), element, count, chunks })
    }
    let result = &request.results[0];
    // Vectors convert only 32-bit integers to floats.
    let count = result.count();
    i32::try_from(count).ok()?;
    let start = request.operands[0].fact.scalar()?;
    let step = request.operands[2].fact.scalar()?;
    let [first, distance] = [start, step].map(Scalar::to_f64);
    let float = move |number: usize| first + distance * f64::from(number as i32);
    Some(match (result.dtype, start, step) {
        (DType::I64, Scalar::Int(start), Scalar::Int(step)) => {
            boxed(machine, count, move |number| start.plus(step.times(number as i64)))
        }
        (DType::I32, Scalar::Int(start), Scalar::Int(step)) => {
            boxed(machine, count, move |number| (start as i32).plus((step as i32).times(number as i32)))
        }
        (DType::F32, ..) => boxed(machine, count, move |number| float(number) as f32),
        (DType::F64, ..) => boxed(machine, count, float),
        _ => return None,
    })
}

impl<T: Number, F: Fn(usize) -> T + Send + Sync> Kernel for Counted<F> {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let output = call.outputs[0];
        call.crew.parallel_for(self.chunks, |chunk, _| {
            let numbers = share_by(self.count, SHARED_ELEMENTS, chunk, self.chunks);
            // SAFETY: each chunk has its own part of the result.
            let results = unsafe { output.elements_mut::<T>(numbers.clone()) };
            self.width.run(
                #[inline(always)]
                || {
                    for (result, number) in results.iter_mut().zip(numbers) {
                        *result = (self.element)(number);
                    }
                },
            );
        });
        Ok(())
    }
}
