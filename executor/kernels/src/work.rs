//! How much an operation has to do, for schedules and profiles.

use oarlock_ir::Op;
use smallvec::SmallVec;

use crate::{Layout, Operand, Request};

/// A plain kernel does this many in under a second, and a tuned one is not slowed by looking at the clock.
const LONG_OPERATIONS: u64 = 1 << 26;

/// Arithmetic and memory traffic, by the operation's definition rather than by any kernel's method.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    /// Multiplications and additions, or one for each element of anything else.
    pub operations: u64,
    /// Bytes read and written, each once.
    pub bytes: u64,
    /// Whether there is so much to do that a deadline or a cancellation should reach into it.
    pub is_long: bool,
}

fn bytes_of(layout: &Layout) -> u64 {
    layout.extent().min(layout.count() * layout.dtype.size()) as u64
}

impl Work {
    /// A copy of a tensor.
    pub fn of_copy(layout: &Layout) -> Self {
        Self { bytes: 2 * bytes_of(layout), ..Self::default() }
    }

    /// So many element-wise operations in one kernel, which reads these inputs.
    pub fn of_blend(operations: usize, inputs: &[&Layout], result: &Layout) -> Self {
        let operations = (operations as u64).saturating_mul(result.count() as u64);
        let bytes = inputs.iter().copied().map(bytes_of).fold(bytes_of(result), u64::saturating_add);
        Self { operations, bytes, is_long: operations >= LONG_OPERATIONS }
    }

    /// An operation.
    pub fn of(request: &Request<'_>) -> Self {
        let Request { op, operands, results } = *request;
        let count = results.first().map_or(0, Layout::count) as u64;
        let shapes: SmallVec<[&[usize]; 4]> = operands.iter().map(|operand| &operand.layout.shape[..]).collect();
        let operations = op.operation_count(&shapes, results.first().map_or(&[0], |result| &result.shape));
        let written: u64 = results.iter().map(bytes_of).fold(0, u64::saturating_add);
        if op.reads_only_what_it_picks() {
            return Self { bytes: 2 * written, ..Self::default() };
        }
        // A transposed convolution may try every tap on every result, though its stride leaves few that count.
        let tries = match op {
            Op::Conv(_) => count.saturating_mul(operands[1].layout.shape[2..].iter().product::<usize>() as u64),
            _ => 0,
        };
        let read = |(position, operand): (usize, &Operand<'_>)| match (op, &operand.layout.shape[..]) {
            // At most one expert is read for each row of the result.
            (Op::MatMulExperts { .. }, &[experts @ (1..), _, _, ..]) if position > 0 => {
                let rows = results[0].shape[0] * results[0].shape[1];
                bytes_of(operand.layout) / experts as u64 * rows.min(experts) as u64
            }
            _ => bytes_of(operand.layout),
        };
        Self {
            operations,
            bytes: operands.iter().enumerate().map(read).fold(written, u64::saturating_add),
            is_long: operations.max(tries) >= LONG_OPERATIONS,
        }
    }

    /// A rough time on one thread. Only ratios matter, and it never depends on a measurement.
    pub fn nanoseconds(self) -> u64 {
        20 + self.operations / 100 + self.bytes / 40
    }
}
