//! Rules of the operations that only rearrange or pick from their operand.

use super::{Facts, Result, broadcast, entries, product, size_error, sizes, to_size, type_error, typed};
use crate::geometry::{self, Span};
use crate::types::{Dims, dims_text};
use crate::{Dim, Fact, Type};

/// Each entry of `shape` is a size, a 0 that copies a size of `x`, a -1 to infer, or not known yet. The inferred size is the
/// product of the sizes of `x` over that of the others. Copied sizes are in both, and are left out of both where they would
/// keep the quotient from being known: `[?, 6]` reshaped to `[0, -1, 2]` is `[?, 3, 2]`.
pub fn reshape(x: &Fact, shape: &Fact, allow_zero: bool) -> Result<Type> {
    let Some(entries) = entries(shape)? else { return Ok(Type::unranked(x.dtype())) };
    let mismatch = || {
        let wanted: Vec<_> = entries.iter().map(|entry| entry.map_or("?".into(), |size| size.to_string())).collect();
        size_error!("cannot reshape {} to [{}]", x.ty().shape_text(), wanted.join(", "))
    };
    let mut dims = Dims::new();
    let mut inferred = None;
    // The sizes of `x` that are not copied to the result. A copied one cancels out if it is unknown, or if it is zero
    // and would hide the size to infer.
    let mut remaining: Option<Dims> = x.dims().map(Into::into);
    let mut placed = Dims::new();
    for (axis, &entry) in entries.iter().enumerate() {
        let dim = match entry {
            Some(-1) if inferred.replace(axis).is_some() => return Err(mismatch()),
            Some(-1) => {
                dims.push(None);
                continue;
            }
            Some(0) if !allow_zero => match (x.dims().map(|dims| dims.get(axis)), &mut remaining) {
                (Some(None), _) => return Err(mismatch()),
                (Some(Some(&copied)), Some(remaining))
                    if copied.is_none_or(|size| size == 0 && entries.contains(&Some(-1))) =>
                {
                    remaining[axis] = Some(1);
                    dims.push(copied);
                    continue;
                }
                (copied, _) => copied.flatten().copied().flatten(),
            },
            entry => to_size(entry).map_err(|_| mismatch())?,
        };
        dims.push(dim);
        placed.push(dim);
    }
    let all_known = x.ty().element_count().is_some();
    match (remaining.as_deref().and_then(product), product(&placed), inferred) {
        (Some(total), Some(placed), Some(axis)) if placed > 0 && total % placed == 0 => {
            dims[axis] = Some(total / placed)
        }
        // Any size would fit beside an empty axis. As in ONNX Runtime, it is the one that fits the other axes.
        (Some(0), Some(0), Some(axis)) if all_known => {
            let without_zeros =
                |dims: &[Dim]| dims.iter().flatten().fold(1_usize, |all, &size| all.saturating_mul(size.max(1)));
            let total = without_zeros(remaining.as_deref().unwrap_or_default());
            if !total.is_multiple_of(without_zeros(&placed)) {
                return Err(mismatch());
            }
            dims[axis] = Some(total / without_zeros(&placed));
        }
        (Some(total), Some(placed), None) if total == placed => {}
        (Some(_), Some(_), _) if all_known => return Err(mismatch()),
        _ => {}
    }
    Ok(Type::new(x.dtype(), dims))
}

pub fn flatten(x: &Fact, axis: i64) -> Result<Type> {
    let Some(dims) = x.dims() else { return Ok(Type::new(x.dtype(), [None, None])) };
    let axis = if axis == dims.len() as i64 { dims.len() } else { geometry::axis(axis, dims.len())? };
    Ok(Type::new(x.dtype(), [product(&dims[..axis]), product(&dims[axis..])]))
}

pub fn squeeze(x: &Fact, axes: Option<&Fact>) -> Result<Type> {
    let Some(dims) = x.dims() else { return Ok(x.ty().clone()) };
    let dropped = match axes.map(Fact::ints) {
        None if !dims.contains(&None) => (0..dims.len()).filter(|&axis| dims[axis] == Some(1)).collect(),
        Some(Some(axes)) => geometry::axis_set(&axes, dims.len())?,
        _ => return Ok(Type::unranked(x.dtype())),
    };
    if let Some(axis) = dropped.iter().find(|&&axis| dims[axis].is_some_and(|size| size != 1)) {
        return Err(size_error!("cannot squeeze axis {axis} of {}, as its length is not 1", dims_text(dims)));
    }
    Ok(Type::new(x.dtype(), (0..dims.len()).filter(|axis| !dropped.contains(axis)).map(|axis| dims[axis])))
}

pub fn unsqueeze(x: &Fact, axes: &Fact) -> Result<Type> {
    let Some(count) = entries(axes)?.map(|entries| entries.len()) else { return Ok(Type::unranked(x.dtype())) };
    let Some(dims) = x.dims() else { return Ok(Type::unranked(x.dtype())) };
    let rank = dims.len() + count;
    let Some(axes) = axes.ints() else { return Ok(Type::new(x.dtype(), vec![None; rank])) };
    let added = geometry::axes(Some(&axes), 0, rank)?;
    let mut rest = dims.iter();
    Ok(Type::new(x.dtype(), (0..rank).map(|axis| if added.contains(&axis) { Some(1) } else { *rest.next()? })))
}

pub fn transpose(x: &Fact, permutation: Option<&[usize]>) -> Result<Type> {
    let Some(permutation) = permutation else {
        return Ok(typed(x.dtype(), x.dims().map(|dims| dims.iter().rev().copied().collect())));
    };
    if permutation.len() > Type::MAX_RANK || (0..permutation.len()).any(|axis| !permutation.contains(&axis)) {
        return Err(type_error!("{permutation:?} is not an order of up to {} axes", Type::MAX_RANK));
    }
    if x.ty().rank().is_some_and(|rank| rank != permutation.len()) {
        return Err(size_error!("{permutation:?} is not an order of the axes of {}", x.ty().shape_text()));
    }
    Ok(Type::new(x.dtype(), permutation.iter().map(|&axis| x.dims()?[axis])))
}

pub fn slice(operands: &[&Fact]) -> Result<Type> {
    let x = operands[0];
    let Some(mut dims) = x.dims().map(Dims::from) else { return Ok(x.ty().clone()) };
    let Some(cuts) = geometry::slice_axes(operands, dims.len())? else {
        return Ok(Type::new(x.dtype(), vec![None; dims.len()]));
    };
    for (axis, bounds) in cuts {
        dims[axis] = match (dims[axis], bounds) {
            (Some(size), Some([start, end, step])) => Some(Span::new(size, start, end, step)?.length),
            _ => None,
        };
    }
    Ok(Type::new(x.dtype(), dims))
}

pub fn expand(x: &Fact, shape: &Fact) -> Result<Type> {
    Ok(typed(x.dtype(), broadcast(x.dims(), sizes(shape)?.as_deref())?))
}

pub fn split(x: &Fact, sizes: Option<&Fact>, axis: i64, parts: usize) -> Result<Facts> {
    const MOST_PARTS: usize = 1 << 16;
    if !(1..=MOST_PARTS).contains(&parts) {
        return Err(type_error!("a split has from 1 to {MOST_PARTS} parts, not {parts}"));
    }
    let Some(dims) = x.dims() else { return Ok(smallvec::smallvec![x.ty().clone().into(); parts]) };
    let axis = geometry::axis(axis, dims.len())?;
    let lengths: Vec<Dim> = match sizes.map(Fact::ints) {
        Some(Some(sizes)) => {
            let total: i128 = sizes.iter().map(|&size| i128::from(size)).sum();
            if sizes.len() != parts || dims[axis].is_some_and(|size| size as i128 != total) {
                return Err(size_error!(
                    "cannot split axis {axis} of {} into {parts} parts of {sizes:?}",
                    dims_text(dims)
                ));
            }
            sizes.into_iter().map(|size| to_size(Some(size))).collect::<Result<_>>()?
        }
        Some(None) => vec![None; parts],
        None => {
            let length =
                |size: usize, part: usize| size.div_ceil(parts).min(size.saturating_sub(part * size.div_ceil(parts)));
            (0..parts).map(|part| dims[axis].map(|size| length(size, part))).collect()
        }
    };
    let part =
        |length| Type::new(x.dtype(), (0..dims.len()).map(|other| if other == axis { length } else { dims[other] }));
    Ok(lengths.into_iter().map(|length| part(length).into()).collect())
}
