//! Rules of the operations of classical models: decision trees, and the probabilities of support vector machines.

use super::{Result, require, require_dtype, size_error, type_error, unify};
use crate::{DType, Dim, Fact, Reduction, Type};

/// The lengths of the axes of an operand that must have `RANK` of them.
fn axes<const RANK: usize>(operand: &Fact, what: &str) -> Result<[Dim; RANK]> {
    let Some(dims) = operand.dims() else { return Ok([None; RANK]) };
    dims.try_into().map_err(|_| size_error!("{what} are {}, where a rank of {RANK} is needed", operand.ty()))
}

pub fn trees(operands: &[&Fact], reduction: Reduction, targets: usize) -> Result<Type> {
    let &[x, nodes, roots, weights, offsets] = operands else { unreachable!("the operands have been counted") };
    if !matches!(reduction, Reduction::Sum | Reduction::Min | Reduction::Max) {
        return Err(type_error!("trees cannot be combined by their {}", reduction.name()));
    }
    require(x, matches!(x.dtype(), DType::F32 | DType::F64), "f32 or f64")?;
    require_dtype(nodes, if x.dtype() == DType::F32 { DType::U32 } else { DType::U64 })?;
    require_dtype(roots, DType::U32)?;
    require_dtype(weights, x.dtype())?;
    require_dtype(offsets, DType::U32)?;

    let [rows, _] = axes(x, "the features")?;
    let [_, words] = axes(nodes, "the nodes")?;
    let [leaves, width] = axes(weights, "the weights")?;
    let [placed_leaves] = axes(offsets, "the offsets")?;
    axes::<1>(roots, "the roots")?;
    if unify(words, Some(4)).is_none() {
        return Err(size_error!("the nodes are {}, where each needs 4 words", nodes.ty()));
    }
    if unify(leaves, placed_leaves).is_none() || width.is_some_and(|width| width > targets) {
        return Err(size_error!("weights {} do not fit offsets {} and {targets} targets", weights.ty(), offsets.ty()));
    }
    Ok(Type::new(x.dtype(), [rows, Some(targets)]))
}

pub fn couple(x: &Fact, classes: usize) -> Result<Type> {
    require_dtype(x, DType::F32)?;
    let pairs = classes.checked_mul(classes.saturating_sub(1)).filter(|&ordered| ordered > 0);
    let pairs = pairs.ok_or_else(|| type_error!("{classes} is not a number of classes to couple"))? / 2;
    let [rows, given] = axes(x, "the probabilities")?;
    if unify(given, Some(pairs)).is_none() {
        return Err(size_error!("the probabilities are {}, but {classes} classes make {pairs} pairs", x.ty()));
    }
    Ok(Type::new(DType::F32, [rows, Some(classes)]))
}
