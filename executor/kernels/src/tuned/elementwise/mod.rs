//! Element-wise operations and formulas on `f32`, over broadcast and strided operands.

pub mod bytes;
pub mod chain;
mod linear;
mod loops;

use oarlock_ir::{Formula, Op, Term, UnaryOp};
use smallvec::SmallVec;

use chain::Chain;

use super::matrix::{Matrix, MatrixMut};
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

/// The kernel of a unary or binary operation, or a formula.
pub fn prepare(machine: &Machine, request: &Request<'_>) -> Box<dyn Kernel> {
    /// About how long an element takes to come from the second-level cache, or to go there.
    const PICOSECONDS_A_TENSOR: usize = 50;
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
    let mut strides: SmallVec<[Sizes; 4]> =
        request.operands.iter().map(|operand| operand.layout.broadcast_strides(result.rank())).collect();
    strides.push(result.strides.clone());
    let mut rows = Axes::over(&result.shape, &strides);
    let picoseconds = chain.picoseconds() + PICOSECONDS_A_TENSOR * strides.len();
    let chunks = machine.chunks(result.count(), result.count() / 1000 * picoseconds);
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
        let Call { inputs, outputs, .. } = *call;
        let row_strides = self.rows.inner_strides();
        call.crew.parallel_for(self.chunks, |chunk, _| {
            let part = share_matrix(self.rows.count(), self.columns.length, chunk, self.chunks);
            self.rows.for_each_run(part.rows, |offsets, rows| {
                let mut sources = [Matrix::ZEROS; Formula::MAX_INPUTS];
                for (index, (source, input)) in sources.iter_mut().zip(inputs).enumerate() {
                    let whole = Matrix {
                        start: input.pointer::<f32>().wrapping_offset(offsets[index]),
                        row_stride: row_strides[index] as usize,
                        repeats: self.columns.strides[index] == 0,
                    };
                    *source = whole.at(0, part.columns.start);
                }
                let start = outputs[0].pointer::<f32>().wrapping_offset(offsets[inputs.len()]);
                let target = MatrixMut::dense(start, rows, self.columns.length).only_columns(part.columns.clone());
                // SAFETY: these rows and columns lie within every layout, and no other chunk writes them.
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
        let from = call.inputs[0].pointer::<f32>();
        let to = call.outputs[0].pointer::<f32>();
        for index in 0..call.outputs[0].length / size_of::<f32>() {
            // SAFETY: both are dense and of one size.
            unsafe { *to.add(index) = loops::scalar(self.0, *from.add(index)) }
        }
        Ok(())
    }
}
