//! Rotary embeddings: turns pairs of elements in each row, in plain loops that the compiler vectorises.

use super::simd::tiered;
use super::walk::{Axes, share};
use crate::{Call, Error, Kernel, Machine, Request, Tier};

struct Rotate {
    tier: Tier,
    interleaved: bool,
    /// The rows, with the strides of each operand.
    rows: Axes<3>,
    width: usize,
    pairs: usize,
    chunks: usize,
}

/// Each row of operand 0 is contiguous, and the tables are dense.
pub fn prepare(machine: &Machine, request: &Request<'_>, interleaved: bool) -> Box<dyn Kernel> {
    const ELEMENTS_A_NANOSECOND: usize = 4;
    let result = &request.results[0];
    let (&width, outer) = result.shape.split_last().expect("the rule demands an axis");
    let strides = [0, 1, 2].map(|operand| request.operands[operand].layout.broadcast_strides(result.rank()));
    let rows = Axes::over(outer, &strides);
    let table = request.operands[1].layout;
    let chunks = machine.chunks(rows.count(), result.count() / ELEMENTS_A_NANOSECOND);
    Box::new(Rotate { tier: machine.tier, interleaved, rows, width, pairs: table.shape[table.rank() - 1], chunks })
}

tiered!(
    /// Turns the row that starts each slice. The tables' slices are just its pairs, and `turned` is just the row.
    ///
    /// # Safety
    /// The tier must be a machine's.
    unsafe fn turn(_s: S, interleaved: bool, x: &[f32], cosines: &[f32], sines: &[f32], turned: &mut [f32]) {
        let pairs = cosines.len();
        let angles = cosines.iter().zip(sines);
        let (turned, kept) = turned.split_at_mut(2 * pairs);
        if !kept.is_empty() {
            kept.copy_from_slice(&x[2 * pairs..][..kept.len()]);
        }
        if interleaved {
            let both = turned.as_chunks_mut::<2>().0.iter_mut().zip(x.as_chunks::<2>().0);
            for ((turned, &[first, second]), (cosine, sine)) in both.zip(angles) {
                *turned = [cosine * first - sine * second, sine * first + cosine * second];
            }
        } else {
            let (firsts, seconds) = turned.split_at_mut(pairs);
            let both = firsts.iter_mut().zip(seconds).zip(x.iter().zip(&x[pairs..]));
            for (((real, imaginary), (first, second)), (cosine, sine)) in both.zip(angles) {
                *real = cosine * first - sine * second;
                *imaginary = sine * first + cosine * second;
            }
        }
    }
);

impl Kernel for Rotate {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Call { inputs, outputs, .. } = *call;
        let steps = self.rows.inner_strides();
        call.crew.parallel_for(self.chunks, |chunk, _| {
            let rows = share(self.rows.count(), chunk, self.chunks);
            let mut row = rows.start;
            self.rows.for_each_run(rows, |offsets, count| {
                for index in 0..count as isize {
                    let operand = |operand: usize, length: usize| {
                        let start =
                            inputs[operand].pointer::<f32>().wrapping_offset(offsets[operand] + index * steps[operand]);
                        // SAFETY: this is a whole row of the operand, which nothing writes meanwhile.
                        unsafe { std::slice::from_raw_parts(start, length) }
                    };
                    let [x, cosines, sines] = [operand(0, self.width), operand(1, self.pairs), operand(2, self.pairs)];
                    // SAFETY: no other chunk has this row of the result, and the tier is a machine's.
                    unsafe {
                        let turned = outputs[0].elements_mut(row * self.width..(row + 1) * self.width);
                        turn(self.tier, self.interleaved, x, cosines, sines, turned);
                    }
                    row += 1;
                }
            });
        });
        Ok(())
    }
}
