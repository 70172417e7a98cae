//! Rules of the operations that combine elements along axes.

use smallvec::smallvec;

use super::{
    Facts, Result, require_dtype, require_float, require_number, require_single, single_size, size_error, typed,
};
use crate::geometry::{self, optional_ints};
use crate::types::{Dims, dims_text};
use crate::{DType, Dim, Fact, Reduce, Reduction, Type};

fn collapse(dims: &[Dim], axes: &[usize], keep: bool) -> Dims {
    let length = |axis| if axes.contains(&axis) { keep.then_some(Some(1)) } else { Some(dims[axis]) };
    (0..dims.len()).filter_map(length).collect()
}

pub fn reduce(reduce: &Reduce, operands: &[&Fact]) -> Result<Type> {
    let x = operands[0];
    if !matches!(reduce.reduction, Reduction::Min | Reduction::Max) {
        require_number(x)?;
    }
    let dims = match (x.dims(), optional_ints(operands.get(1))) {
        (Some(dims), Some(axes)) => {
            Some(collapse(dims, &geometry::reduced_axes(reduce, axes.as_deref(), dims.len())?, reduce.keep_axes))
        }
        (Some(dims), None) if reduce.keep_axes => Some(smallvec![None; dims.len()]),
        (None, Some(None)) if reduce.empty_means_all && !reduce.keep_axes => Some(Dims::new()),
        _ => None,
    };
    Ok(typed(x.dtype(), dims))
}

pub fn arg_reduce(x: &Fact, axis: i64, keep_axis: bool) -> Result<Type> {
    require_number(x)?;
    let Some(dims) = x.dims() else { return Ok(Type::unranked(DType::I64)) };
    let axis = geometry::axis(axis, dims.len())?;
    let result = collapse(dims, &[axis], keep_axis);
    // If the result may be empty too, no extreme need be found.
    if dims[axis] == Some(0) && result.iter().all(|&size| size > Some(0)) {
        return Err(size_error!("axis {axis} of {} is empty, so it has no extreme", dims_text(dims)));
    }
    Ok(Type::new(DType::I64, result))
}

pub fn cum_sum(x: &Fact, axis: &Fact) -> Result<Type> {
    require_number(x)?;
    require_single(axis)?;
    if let (Some(rank), Some(axis)) = (x.ty().rank(), axis.scalar()) {
        geometry::axis(axis.to_i64(), rank)?;
    }
    Ok(x.ty().clone())
}

pub fn top_k(x: &Fact, k: &Fact, axis: i64) -> Result<Facts> {
    require_number(x)?;
    let count = single_size(k)?;
    let mut dims = x.dims().map(Dims::from);
    if let Some(dims) = &mut dims {
        let axis = geometry::axis(axis, dims.len())?;
        if let Some((count, _)) = count.zip(dims[axis]).filter(|(count, size)| count > size) {
            return Err(size_error!("cannot take the top {count} along axis {axis} of {}", dims_text(dims)));
        }
        dims[axis] = count;
    }
    Ok(smallvec![typed(x.dtype(), dims.clone()).into(), typed(DType::I64, dims).into()])
}

/// Softmax and normalisation.
pub fn along_axis(x: &Fact, axis: i64) -> Result<Type> {
    require_float(x)?;
    x.ty().rank().map(|rank| geometry::axis(axis, rank)).transpose()?;
    Ok(x.ty().clone())
}

pub fn dynamic_quantize(x: &Fact) -> Result<Facts> {
    require_dtype(x, DType::F32)?;
    let types = [x.ty().with_dtype(DType::U8), Type::fixed(DType::F32, &[]), Type::fixed(DType::U8, &[])];
    Ok(types.into_iter().map(Fact::from).collect())
}
