//! A `matmul_integer` or a `matmul_quantizing` as a batch of products.

use oarlock_ir::DType;

use super::blocks::{self, Batch, Offsets};
use super::epilogue::IntegerEpilogue;
use super::rows::RowSource;
use super::weights::{Source, Weights};
use crate::sequence::{Port, Sequence};
use crate::tuned::quantize;
use crate::tuned::walk::{Axes, Axis};
use crate::{Kernel, Layout, Machine, Request};

/// The layout of a right-hand side of this shape. A vector is one column.
pub fn layout(machine: &Machine, dtype: DType, shape: &[usize]) -> Option<Weights> {
    let sizes = match *shape {
        [] => return None,
        [depth] => [1, depth, 1],
        [ref batch @ .., depth, columns] => [batch.iter().product(), depth, columns],
    };
    Weights::new(machine, dtype, Source::Rows, sizes)
}

/// The product, unless its epilogue has to run apart.
pub fn prepare(machine: &Machine, request: &Request<'_>, weights: Weights) -> Option<Box<dyn Kernel>> {
    let [left, right, left_zeros] = [0, 1, 2].map(|operand| request.operands[operand].layout);
    let result = &request.results[0];
    let epilogue = match (right.rank(), request.op.epilogue()) {
        (2.., _) => IntegerEpilogue::new(machine.tier, request, &result.shape),
        (_, None) => IntegerEpilogue::new(machine.tier, request, &[result.count(), 1]),
        (_, Some(_)) => return None,
    };
    let on_bytes = batch(request, &weights, RowSource::Matrix);
    if left.dtype != DType::F32 {
        return Some(blocks::prepare(machine, request, on_bytes, weights, epilogue));
    }
    if on_bytes.grid(machine, &weights).panel_parts == 1 {
        return Some(blocks::prepare(machine, request, batch(request, &weights, RowSource::Floats), weights, epilogue));
    }

    // Every task that takes other columns would quantise the same rows again, so that is done once before them.
    let mut sequence = Sequence::default();
    let levels = sequence.temporary_bytes(left.count());
    sequence.push(
        quantize::with_given_scale(machine, left.count(), left_zeros.dtype),
        [0, 4, 2].map(Port::Input),
        levels,
    );
    let ports = [levels].into_iter().chain((1..request.operands.len()).map(Port::Input));
    sequence.push(blocks::prepare(machine, request, on_bytes, weights, epilogue), ports, Port::Output);
    Some(Box::new(sequence))
}

fn batch(request: &Request<'_>, weights: &Weights, source: RowSource) -> Batch {
    let [left, right, left_zeros, right_zeros] = [0, 1, 2, 3].map(|operand| request.operands[operand].layout);
    let result = &request.results[0];
    let element_bytes = if matches!(source, RowSource::Floats) { size_of::<f32>() } else { 1 };
    let rank = left.rank().max(right.rank()).max(2);
    let rows = if left.rank() > 1 { left.shape[left.rank() - 2] } else { 1 };
    let mut shape = result.shape[..rank - 2].to_vec();
    shape.extend([rows, weights.columns]);

    // A vector of zero points has one for each row.
    let per_row = Layout::dense(left_zeros.dtype, &[left_zeros.count(), 1]);
    let left_zeros = if left_zeros.rank() == 1 { &per_row } else { left_zeros }.broadcast_strides(rank);
    let right_zeros = right_zeros.broadcast_strides(rank);
    let left = left.broadcast_strides(rank);
    let right = right.broadcast_strides(rank);
    let result_rows = Layout::dense(result.dtype, &shape[..rank - 1]).strides;
    let axis = |axis: usize| {
        let is_batch = axis + 2 < rank;
        let strides = Offsets {
            left: left[axis] * element_bytes,
            right: if is_batch { right[axis] / (weights.depth * weights.columns) } else { 0 },
            left_zero: left_zeros[axis],
            right_zero: if is_batch { right_zeros[axis] } else { 0 },
            result_row: result_rows[axis],
            result_column: 0,
        };
        Axis { length: shape[axis], strides: strides.to_array() }
    };
    // Products that share their right-hand side merge with the rows into one taller product.
    let mut products = Axes::new((0..rank - 1).map(axis));
    let rows = if Offsets::from_array(products.inner_strides()).right == 0 { products.pop() } else { Axis::UNIT };
    Batch {
        products,
        source,
        rows: rows.length,
        left_zero_stride: Offsets::from_array(rows.strides).left_zero,
        right_zero_stride: right_zeros[rank - 1],
    }
}
