//! Copies rows out of a batch's tensors, and joins those of its results.

use std::ops::Range;

use oarlock_ir::Type;

use super::rows::Rows;
use crate::{Error, Tensor, TensorView};

/// A type with another length along one axis.
pub(super) fn with_rows(ty: &Type, axis: usize, rows: usize) -> Type {
    let dims = ty.dims().unwrap_or_default().iter().enumerate();
    Type::new(ty.dtype(), dims.map(|(other, &dim)| if other == axis { Some(rows) } else { dim }))
}

/// The rows of each of `count` micro-batches. The first ones have one more if need be.
pub(super) fn shares(rows: usize, count: usize) -> impl Iterator<Item = Range<usize>> {
    let start = move |part: usize| part * (rows / count) + part.min(rows % count);
    (0..count).map(move |part| start(part)..start(part + 1))
}

/// A copy of some of a tensor's rows along one axis. They are one run of bytes for each index of the axes before that.
pub(super) fn take_rows(tensor: &TensorView<'_>, axis: usize, rows: Range<usize>) -> Result<Tensor, Error> {
    let mut shape = tensor.shape().to_vec();
    let all_rows = std::mem::replace(&mut shape[axis], rows.len());
    let row_bytes = shape[axis + 1..].iter().product::<usize>() * tensor.dtype().size();
    Tensor::filled(tensor.dtype(), &shape, |bytes| {
        if bytes.is_empty() {
            return;
        }
        let sources = tensor.bytes().chunks_exact(all_rows * row_bytes);
        for (target, source) in bytes.chunks_exact_mut(rows.len() * row_bytes).zip(sources) {
            target.copy_from_slice(&source[rows.start * row_bytes..rows.end * row_bytes]);
        }
    })
}

/// Joins one output of each micro-batch, in order. Each is the same number of runs of bytes, which are interleaved.
pub(super) fn join(parts: &[&Tensor], rows: Rows) -> Result<Tensor, Error> {
    let mut shape = parts[0].shape().to_vec();
    shape[rows.axis] = parts.iter().map(|part| part.shape()[rows.axis]).sum();
    let runs = shape[..rows.axis].iter().product::<usize>() * rows.outer;
    Tensor::filled(parts[0].dtype(), &shape, |bytes| {
        if bytes.is_empty() {
            return;
        }
        let mut written = 0;
        for run in 0..runs {
            for part in parts {
                let length = part.bytes().len() / runs;
                bytes[written..][..length].copy_from_slice(&part.bytes()[run * length..][..length]);
                written += length;
            }
        }
    })
}
