//! How much an operation has to do, for schedules and profiles.

use oarlock_ir::Op;

use crate::{Layout, Request};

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

    /// An operation.
    pub fn of(request: &Request<'_>) -> Self {
        let Request { op, operands, results } = *request;
        let count = results.first().map_or(0, Layout::count) as u64;
        let last = |operand: usize| operands[operand].layout.shape.last().map_or(1, |&size| size as u64);
        let operations = match op {
            Op::MatMul { .. } | Op::MatMulInteger { .. } | Op::MatMul4Bit { .. } => count.saturating_mul(2 * last(0)),
            Op::Attention(_) => {
                (count / last(2).max(1)).saturating_mul(last(1)).saturating_mul(2 * (last(0) + last(2)))
            }
            Op::Conv(conv) => {
                let visited = if conv.transposition.is_some() { operands[0].layout.count() as u64 } else { count };
                visited.saturating_mul(2 * operands[1].layout.shape[1..].iter().product::<usize>() as u64)
            }
            Op::Pool(pool) => pool.taps.iter().fold(count, |total, &taps| total.saturating_mul(taps as u64)),
            _ => operands.first().map_or(0, |operand| operand.layout.count() as u64).max(count),
        };
        let written: u64 = results.iter().map(bytes_of).fold(0, u64::saturating_add);
        if matches!(op, Op::Gather { .. } | Op::GatherElements { .. } | Op::GatherNd { .. }) {
            return Self { bytes: 2 * written, ..Self::default() };
        }
        // A transposed convolution may try every tap on every result, though its stride leaves few that count.
        let tries = match op {
            Op::Conv(_) => count.saturating_mul(operands[1].layout.shape[2..].iter().product::<usize>() as u64),
            _ => 0,
        };
        Self {
            operations,
            bytes: operands.iter().map(|operand| bytes_of(operand.layout)).fold(written, u64::saturating_add),
            is_long: operations.max(tries) >= LONG_OPERATIONS,
        }
    }

    /// A rough time on one thread. Only ratios matter, and it never depends on a measurement.
    pub fn nanoseconds(self) -> u64 {
        20 + self.operations / 100 + self.bytes / 40
    }
}
