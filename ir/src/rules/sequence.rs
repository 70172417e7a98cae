//! Rules of the operations on sequences. A sequence's type has what all its items have in common, but not its length.

use smallvec::smallvec;

use super::text::any_width;
use super::{
    Facts, Result, require, require_dtype, require_integer, require_single, require_tensor, size_error, type_error,
};
use crate::types::Dims;
use crate::{DType, Fact, SequenceOp, Type, geometry};

pub fn infer(op: SequenceOp, x: &[&Fact]) -> Result<Facts> {
    let item = || require(x[0], x[0].ty().is_sequence(), "a sequence").map(|()| x[0].ty().item());
    let ty = match op {
        SequenceOp::New(dtype) => x.iter().try_fold(Type::empty_sequence(dtype), |so_far, x| with_item(&so_far, x))?,
        SequenceOp::Length => item().map(|_| Type::fixed(DType::I64, &[]))?,
        SequenceOp::At => require_position(x[1]).and(item())?,
        SequenceOp::Insert | SequenceOp::Write => {
            item()?;
            let longer = with_item(x[0].ty(), x[1])?;
            x[2..].iter().copied().try_for_each(require_position)?;
            longer
        }
        SequenceOp::Erase => require_position(x[1]).and(item()).map(|_| x[0].ty().clone())?,
        SequenceOp::Split { axis } => split(x[0], x.get(1).copied(), axis)?,
        SequenceOp::Concat { axis, new_axis } => concat(&item()?, axis, new_axis)?,
        SequenceOp::Pack => {
            let dtype = item()?.dtype();
            let elements = Type::new(dtype, vec![None; 1 + usize::from(dtype == DType::PackedChar)]);
            return Ok(smallvec![elements.into(), Type::new(DType::I64, [None, None]).into()]);
        }
        SequenceOp::Unpack { rank } => {
            x.iter().copied().try_for_each(require_tensor)?;
            require_dtype(x[1], DType::I64)?;
            if rank > Some(Type::MAX_RANK) {
                return Err(type_error!("the rank of the items is over the limit of {}", Type::MAX_RANK));
            }
            Type::sequence_of(any_width(x[0].dtype(), rank.map(|rank| smallvec![None; rank])))
        }
    };
    Ok(smallvec![ty.into()])
}

fn require_position(position: &Fact) -> Result<()> {
    require_integer(position)?;
    require_single(position)
}

/// The type of a sequence that may hold `x` too.
fn with_item(sequence: &Type, x: &Fact) -> Result<Type> {
    require_tensor(x)?;
    if x.dtype() != sequence.dtype() {
        return Err(type_error!("a sequence of {} cannot hold {}", sequence.dtype(), x.ty()));
    }
    Ok(sequence.join(&Type::sequence_of(x.ty().clone())))
}

/// One of so many axes, which is not the width of packed strings.
fn own_axis(dtype: DType, axis: i64, rank: usize) -> Result<usize> {
    let found = geometry::axis(axis, rank)?;
    if dtype == DType::PackedChar && found + 1 == rank {
        return Err(size_error!("axis {axis} runs along the bytes of the strings"));
    }
    Ok(found)
}

fn split(x: &Fact, lengths: Option<&Fact>, axis: i64) -> Result<Type> {
    require_tensor(x)?;
    if let Some(lengths) = lengths {
        require_tensor(lengths)?;
        require_integer(lengths)?;
        if lengths.ty().rank() > Some(1) {
            return Err(size_error!("{} is neither a length nor a list of them", lengths.ty()));
        }
    }
    let mut dims = x.dims().map(Dims::from);
    if let Some(dims) = &mut dims {
        let axis = own_axis(x.dtype(), axis, dims.len())?;
        match lengths {
            Some(lengths) => dims[axis] = (lengths.scalar().map(crate::Scalar::to_i64) == Some(1)).then_some(1),
            None => _ = dims.remove(axis),
        }
    }
    Ok(Type::sequence_of(any_width(x.dtype(), dims)))
}

fn concat(item: &Type, axis: i64, new_axis: bool) -> Result<Type> {
    let mut dims = item.dims().map(Dims::from);
    if let Some(dims) = &mut dims {
        let axis = own_axis(item.dtype(), axis, dims.len() + usize::from(new_axis))?;
        if new_axis { dims.insert(axis, None) } else { dims[axis] = None }
    }
    Ok(any_width(item.dtype(), dims))
}
