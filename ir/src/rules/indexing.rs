//! Rules of the operations that copy, look up or generate elements by position.

use super::{
    Result, require, require_dtype, require_float, require_integer, require_number, require_single, size_error, sizes,
    type_error, unify,
};
use crate::geometry::{self, optional_ints};
use crate::types::{Dims, dims_text};
use crate::{Dim, Fact, Interpolation, PadMode, Reduction, Resize, Scalar, Type};

fn same_rank(x: &Fact) -> Type {
    super::typed(x.dtype(), x.dims().map(|dims| dims.iter().map(|_| None).collect()))
}

/// A part with no length along the axis is skipped, whatever its other sizes are. So only a part that is sure to have some
/// length tells the result's other sizes. Without one, they are known only where all parts agree.
pub fn concat(parts: &[&Fact], axis: i64) -> Result<Type> {
    let dtype = parts[0].dtype();
    parts.iter().try_for_each(|part| require_dtype(part, dtype))?;
    let Some(first) = parts.iter().find_map(|part| part.dims()) else { return Ok(Type::unranked(dtype)) };
    let axis = geometry::axis(axis, first.len())?;
    let mismatch = |ours: &[Dim], theirs: &[Dim]| {
        size_error!("shapes {} and {} cannot be joined on axis {axis}", dims_text(ours), dims_text(theirs))
    };
    let unknown: Dims = first.iter().map(|_| None).collect();
    let shapes = || parts.iter().map(|part| part.dims().unwrap_or(&unknown));
    if let Some(other) = shapes().find(|shape| shape.len() != first.len()) {
        return Err(mismatch(first, other));
    }
    let length = shapes().try_fold(0_usize, |total, shape| Some(total.saturating_add(shape[axis]?)));
    let leader = shapes().find(|shape| shape[axis] > Some(0));
    let mut dims = Dims::from(leader.unwrap_or(first));
    for shape in shapes() {
        for position in (0..dims.len()).filter(|&position| position != axis) {
            match leader {
                Some(leader) if shape[axis] > Some(0) => {
                    dims[position] = unify(dims[position], shape[position]).ok_or_else(|| mismatch(leader, shape))?;
                }
                None if length.is_none() && dims[position] != shape[position] => dims[position] = None,
                _ => {}
            }
        }
    }
    dims[axis] = length;
    Ok(Type::new(dtype, dims))
}

pub fn append(operands: &[&Fact], axis: i64) -> Result<Type> {
    let [cache, rows, positions, length] = [0, 1, 2, 3].map(|position| operands[position]);
    require_dtype(rows, cache.dtype())?;
    require_dtype(positions, crate::DType::I64)?;
    let least_length = super::single_size(length)?;
    let Some(held) = cache.dims() else { return Ok(Type::unranked(cache.dtype())) };
    let axis = geometry::axis(axis, held.len())?;

    let mut dims = Dims::from(held);
    if let Some(new) = rows.dims() {
        let mismatch =
            || size_error!("rows of {} do not fit a cache of {} on axis {axis}", dims_text(new), dims_text(held));
        if new.len() != held.len() {
            return Err(mismatch());
        }
        for other in (0..dims.len()).filter(|&other| other != axis) {
            dims[other] = unify(held[other], new[other]).ok_or_else(mismatch)?;
        }
    }
    let entries = if axis == 0 { Some(1) } else { dims[0] };
    let count = positions.ty().element_count();
    if positions.ty().rank() > Some(1) || (count != Some(1) && unify(count, entries).is_none()) {
        return Err(size_error!("the positions are {}, which do not fit a cache of {}", positions.ty(), cache.ty()));
    }
    dims[axis] = held[axis].zip(least_length).map(|(held, least)| held.max(least));
    Ok(Type::new(cache.dtype(), dims))
}

pub fn tile(x: &Fact, repeats: &Fact) -> Result<Type> {
    let Some(repeats) = sizes(repeats)? else { return Ok(same_rank(x)) };
    let Some(dims) = x.dims() else { return Ok(same_rank(x)) };
    if dims.len() != repeats.len() {
        return Err(size_error!("{} repeats were given for shape {}", repeats.len(), dims_text(dims)));
    }
    Ok(Type::new(x.dtype(), dims.iter().zip(repeats).map(|(size, times)| Some((*size)?.saturating_mul(times?)))))
}

pub fn pad(operands: &[&Fact], mode: PadMode) -> Result<Type> {
    let x = operands[0];
    require_dtype(operands[2], x.dtype())?;
    require_single(operands[2])?;
    let Some(dims) = x.dims() else { return Ok(same_rank(x)) };
    let Some(axes) = optional_ints(operands.get(3)) else { return Ok(same_rank(x)) };
    let Some(pads) = operands[1].ints() else {
        let Some(axes) = axes else { return Ok(same_rank(x)) };
        let padded = geometry::axes(Some(&axes), 0, dims.len())?;
        return Ok(Type::new(
            x.dtype(),
            (0..dims.len()).map(|axis| if padded.contains(&axis) { None } else { dims[axis] }),
        ));
    };
    let padded = |(axis, (dim, [before, after])): (usize, (&Dim, [i64; 2]))| {
        let Some(size) = *dim else { return Ok(None) };
        let kept = size as i128 + i128::from(before.min(0)) + i128::from(after.min(0));
        let total = size as i128 + i128::from(before) + i128::from(after);
        if total < 0 || (mode != PadMode::Constant && kept <= 0 && total > 0) {
            return Err(size_error!("cannot pad axis {axis} of {} by {before} and {after}", dims_text(dims)));
        }
        Ok(Some(usize::try_from(total).unwrap_or(usize::MAX)))
    };
    let pads = geometry::pads(&pads, axes.as_deref(), dims.len())?;
    Ok(Type::new(x.dtype(), dims.iter().zip(pads).enumerate().map(padded).collect::<Result<Dims>>()?))
}

pub fn gather(data: &Fact, indices: &Fact, axis: i64) -> Result<Type> {
    require_integer(indices)?;
    let Some(dims) = data.dims() else { return Ok(Type::unranked(data.dtype())) };
    let Some(picked) = indices.dims() else { return Ok(Type::unranked(data.dtype())) };
    let axis = geometry::axis(axis, dims.len())?;
    Ok(Type::new(data.dtype(), dims[..axis].iter().chain(picked).chain(&dims[axis + 1..]).copied()))
}

pub fn gather_elements(data: &Fact, indices: &Fact, axis: i64) -> Result<Type> {
    require_integer(indices)?;
    if let (Some(dims), Some(picked)) = (data.dims(), indices.dims()) {
        let axis = geometry::axis(axis, dims.len())?;
        let too_long =
            |other: usize| other != axis && dims[other].zip(picked[other]).is_some_and(|(has, wants)| wants > has);
        if dims.len() != picked.len() || (0..dims.len()).any(too_long) {
            return Err(size_error!(
                "indices of shape {} do not fit data of shape {}",
                dims_text(picked),
                dims_text(dims)
            ));
        }
    }
    Ok(indices.ty().with_dtype(data.dtype()))
}

pub fn gather_nd(data: &Fact, indices: &Fact, batch_axes: usize) -> Result<Type> {
    require_integer(indices)?;
    let Some(dims) = data.dims() else { return Ok(Type::unranked(data.dtype())) };
    let Some(picked) = indices.dims() else { return Ok(Type::unranked(data.dtype())) };
    let mismatch =
        || size_error!("indices of shape {} do not fit data of shape {}", dims_text(picked), dims_text(dims));
    let (depth, outer) = picked.split_last().filter(|(_, outer)| outer.len() >= batch_axes).ok_or_else(mismatch)?;
    let Some(depth) = depth else { return Ok(Type::unranked(data.dtype())) };
    let inner = dims.get(batch_axes + depth..).ok_or_else(mismatch)?;
    if (0..batch_axes).any(|axis| unify(dims[axis], outer[axis]).is_none()) {
        return Err(mismatch());
    }
    Ok(Type::new(data.dtype(), outer.iter().chain(inner).copied()))
}

/// A scatter's updates have the type that the matching gather would give.
pub fn scatter(operands: &[&Fact], gathered: &Type, reduction: Option<Reduction>) -> Result<Type> {
    let data = operands[0];
    let updates = operands[2];
    require_dtype(updates, data.dtype())?;
    if reduction == Some(Reduction::Mean) {
        return Err(type_error!("a scatter cannot take a mean"));
    }
    if let (Some(wanted), Some(given)) = (gathered.dims(), updates.dims())
        && (wanted.len() != given.len() || wanted.iter().zip(given).any(|(a, b)| unify(*a, *b).is_none()))
    {
        return Err(size_error!(
            "the updates have shape {}, but the indices ask for {}",
            dims_text(given),
            dims_text(wanted)
        ));
    }
    Ok(data.ty().clone())
}

pub fn range(bounds: &[&Fact]) -> Result<Type> {
    let dtype = bounds[0].dtype();
    require_number(bounds[0])?;
    bounds.iter().try_for_each(|bound| require_dtype(bound, dtype))?;
    bounds.iter().try_for_each(|bound| require_single(bound))?;
    let [Some(start), Some(limit), Some(step)] = [0, 1, 2].map(|position| bounds[position].scalar()) else {
        return Ok(Type::new(dtype, [None]));
    };
    let count = match (start, limit, step) {
        (Scalar::Int(start), Scalar::Int(limit), Scalar::Int(step)) if step != 0 => {
            let distance = (i128::from(limit) - i128::from(start)) * i128::from(step.signum());
            (distance.max(0) as u128).div_ceil(step.unsigned_abs().into()) as f64
        }
        _ => ((limit.to_f64() - start.to_f64()) / step.to_f64()).ceil(),
    };
    if !count.is_finite() {
        return Err(size_error!(
            "a range from {} to {} by {} has no end",
            start.to_f64(),
            limit.to_f64(),
            step.to_f64()
        ));
    }
    Ok(Type::fixed(dtype, &[count as usize]))
}

pub fn resize(resize: &Resize, operands: &[&Fact]) -> Result<Type> {
    let x = operands[0];
    if resize.interpolation != Interpolation::Nearest {
        require_number(x)?;
    }
    require(operands[1], operands[1].dtype().is_float() || operands[1].dtype().is_integer(), "a number type")?;
    operands.get(2).map_or(Ok(()), |region| require_float(region))?;
    let Some(dims) = x.dims() else { return Ok(x.ty().clone()) };
    let resized = geometry::axes(resize.axes.as_deref(), dims.len(), dims.len())?;
    let stretches = geometry::stretches(resize, operands)?;
    let length = |axis: usize| if resized.contains(&axis) { Some(stretches[axis]?.output) } else { dims[axis] };
    Ok(Type::new(x.dtype(), (0..dims.len()).map(length)))
}
