//! Attention, in one kernel.

use oarlock_ir::Attention;
use oarlock_kernels::Error;

use crate::plan::{Plan, Tensor};
use crate::source::{File, Source};

/// A block's threads, queries and columns, as in attention.cu.
const THREADS: usize = 128;
const ROWS: usize = 16;
const TILE: usize = 64;

pub fn prepare(plan: &mut Plan<'_>, attention: Attention, inputs: &[Tensor], y: &Tensor) -> Result<(), Error> {
    let operands = [&inputs[0], &inputs[1], &inputs[2], inputs.get(3).unwrap_or(&inputs[0])];
    let (batch, matrix) = y.shape.split_at(y.rank() - 2);
    let strides = operands.map(|operand| operand.broadcast_strides(y.rank()));
    let within = strides.iter().map(|strides| [strides[batch.len()] as u64, strides[batch.len() + 1] as u64]);
    let mut source = Source::new(File::Attention, "attention").writes("y", y);
    for (name, operand) in ["queries", "keys", "values", "mask"].into_iter().zip(operands) {
        source = source.reads(name, operand);
    }
    // A mask may broadcast the scores, so their sizes come from the result and the values.
    let source = (source.walk("batch", batch, &strides).array("Strides", "strides", within))
        .size("rows", matrix[0])
        .size("width", matrix[1])
        .size("depth", inputs[0].shape[inputs[0].rank() - 1])
        .size("positions", inputs[2].shape[inputs[2].rank() - 2])
        .truth("has_mask", inputs.len() > 3)
        .truth("zero_nan", attention.zero_nan)
        .float("scale", attention.scale);
    plan.launch(batch.iter().product::<usize>() * matrix[0].div_ceil(ROWS) * matrix[1].div_ceil(TILE), THREADS, source)
}
