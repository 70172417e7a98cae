//! Copies rows out of a batch's tensors, and joins those of its results.

use std::ops::Range;

use oarlock_ir::Type;

use super::rows::Rows;
use crate::{Error, Tensor, TensorView};

/// The same type with another length along one axis.
pub(super) fn with_rows(ty: &Type, axis: usize, rows: usize) -> Type {
    let dims = ty.dims().unwrap_or_default().iter().enumerate();
    Type::new(ty.dtype(), dims.map(|(other, &dim)| if other == axis { Some(rows) } else { dim }))
}

/// The rows of each of `count` micro-batches. The first ones have one more if need be.
pub(super) fn shares(rows: usize, count: usize) -> impl Iterator<Item = Range<usize>> {
    let start = move |part: usize| part * (rows / count) + part.min(rows % count);
    (0..count).map(move |part| start(part)..start(part + 1))
}

pub(super) fn take_rows(tensor: &TensorView<'_>, axis: usize, rows: Range<usize>) -> Result<Tensor, Error> {
    let mut shape = tensor.shape().to_vec();
    let all = std::mem::replace(&mut shape[axis], rows.len());
    let row = shape[axis + 1..].iter().product::<usize>() * tensor.dtype().size();
    Tensor::filled(tensor.dtype(), &shape, |bytes| {
        let blocks =
            bytes.chunks_exact_mut((rows.len() * row).max(1)).zip(tensor.bytes().chunks_exact((all * row).max(1)));
        blocks.for_each(|(target, source)| target.copy_from_slice(&source[rows.start * row..rows.end * row]));
    })
}

/// `parts` are one output of each micro-batch, in order.
pub(super) fn join(parts: &[&Tensor], Rows { axis, outer, .. }: Rows) -> Result<Tensor, Error> {
    let mut shape = parts[0].shape().to_vec();
    shape[axis] = parts.iter().map(|part| part.shape()[axis]).sum();
    let blocks = shape[..axis].iter().product::<usize>() * outer;
    Tensor::filled(parts[0].dtype(), &shape, |mut rest| {
        for block in (0..blocks).take_while(|_| !parts[0].bytes().is_empty()) {
            for bytes in parts.iter().map(|part| part.bytes()) {
                let length = bytes.len() / blocks;
                let (target, later) = std::mem::take(&mut rest).split_at_mut(length);
                target.copy_from_slice(&bytes[block * length..][..length]);
                rest = later;
            }
        }
    })
}
