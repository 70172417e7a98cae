//! Element-wise operations and formulas on `f32`, over broadcast and strided operands.

use oarlock_ir::{Formula, Op, Term, UnaryOp};
use smallvec::SmallVec;

use super::chain::{Chain, Source, Target};
use super::loops;
use super::walk::{Axes, Axis, share_matrix};
use crate::{Call, Error, Kernel, Machine, Request, Sizes, Tier};

/// The inputs, then the result.
const TENSORS: usize = Formula::MAX_INPUTS + 1;

struct Elementwise {
    tier: Tier,
    chain: Chain,
    rows: Axes<TENSORS>,
    columns: Axis<TENSORS>,
    chunks: usize,
}

/// A function on a dense operand that is too small to share, where a vector version is missing or would not pay.
struct Scalar(UnaryOp);

/// Below how many elements a function is quicker one at a time.
fn scalar_limit(op: UnaryOp) -> usize {
    match op {
        // Setting up a chain costs as much as several of the library's calls.
        UnaryOp::Sin | UnaryOp::Cos => 8,
        _ if loops::is_vectorized(op) => 0,
        _ => 256,
    }
}

pub fn prepare(machine: &Machine, request: &Request<'_>) -> Box<dyn Kernel> {
    let result = &request.results[0];
    let chain = match request.op {
        &Op::Unary(op) if result.count() < scalar_limit(op) && request.operands[0].layout.is_dense() => {
            return Box::new(Scalar(op));
        }
        &Op::Unary(op) => Chain::new(&[Term::Input(0), Term::Unary(op, 0)]),
        &Op::Binary(op) => Chain::new(&[Term::Input(0), Term::Input(1), Term::Binary(op, 0, 1)]),
        Op::Formula(formula) => Chain::new(formula.terms()),
        _ => unreachable!("the operation is element-wise on floats"),
    };
    let inputs: SmallVec<[Sizes; 3]> =
        request.operands.iter().map(|operand| operand.layout.broadcast_strides(result.rank())).collect();
    let strides: SmallVec<[&[usize]; TENSORS]> =
        inputs.iter().chain([&result.strides]).map(|strides| &strides[..]).collect();
    let mut rows = Axes::over(&result.shape, &strides);
    let chunks = machine.chunks(result.count(), result.count() / 1000 * (chain.cost() + 50 * strides.len()));
    Box::new(Elementwise { tier: machine.tier, chain, columns: rows.pop(), rows, chunks })
}

impl Kernel for Elementwise {
    fn works_in_place(&self, _: usize) -> bool {
        true
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let (inputs, output, row_strides) = (call.inputs, call.outputs[0], self.rows.inner_strides());
        call.crew.parallel_for(self.chunks, |chunk, _| {
            let (positions, span) = share_matrix(self.rows.count(), self.columns.length, chunk, self.chunks);
            self.rows.for_each_run(positions, |offsets, rows| {
                let mut sources = [Source::NONE; Formula::MAX_INPUTS];
                for (index, (source, input)) in sources.iter_mut().zip(inputs).enumerate() {
                    let (start, repeats) =
                        (input.pointer::<f32>().wrapping_offset(offsets[index]), self.columns.strides[index] == 0);
                    *source = Source { start, row_stride: row_strides[index] as usize, repeats }.from(0, span.start);
                }
                let start = output.pointer::<f32>().wrapping_offset(offsets[inputs.len()]).wrapping_add(span.start);
                let target = Target { start, row_stride: self.columns.length, rows, columns: span.len() };
                // SAFETY: the block lies within every layout, and no other chunk writes it.
                unsafe { self.chain.run(self.tier, &sources, target) }
            });
        });
        Ok(())
    }
}

impl Kernel for Scalar {
    fn works_in_place(&self, _: usize) -> bool {
        true
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let (from, to) = (call.inputs[0].pointer::<f32>(), call.outputs[0].pointer::<f32>());
        for index in 0..call.outputs[0].length / 4 {
            // SAFETY: both are dense and of one size.
            unsafe { *to.add(index) = loops::scalar(self.0, *from.add(index)) }
        }
        Ok(())
    }
}
