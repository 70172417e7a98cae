//! Rules of the Fourier transforms.

use super::{Result, dims_of_rank, require_dtype, require_single, require_wide_float, single_size, size_error};
use crate::types::{Dims, unify};
use crate::{Dim, Fact, Type, geometry};

fn require_signal(x: &Fact) -> Result<()> {
    require_wide_float(x)?;
    match x.dims() {
        None | Some([_, .., None | Some(1 | 2)]) => Ok(()),
        Some(_) => Err(size_error!("the signal is {}, where a last axis of its 1 or 2 parts is needed", x.ty())),
    }
}

fn bins(length: Dim, one_sided: bool) -> Dim {
    length.map(|length| if one_sided && length > 0 { length / 2 + 1 } else { length })
}

pub fn transform(operands: &[&Fact], inverse: bool, one_sided: bool) -> Result<Type> {
    let x = operands[0];
    require_signal(x)?;
    require_single(operands[1])?;
    let length = single_size(operands[2])?;
    let Some(mut dims) = x.dims().map(Dims::from) else { return Ok(Type::unranked(x.dtype())) };
    let last = dims.len() - 1;
    match operands[1].scalar() {
        Some(axis) => {
            let axis = geometry::axis(axis.to_i64(), dims.len())?;
            if axis == last {
                return Err(size_error!("axis {axis} of {} holds the parts of numbers, and not a signal", x.ty()));
            }
            dims[axis] = bins(length, one_sided && !inverse);
        }
        None => dims.fill(None),
    }
    dims[last] = Some(if inverse && one_sided { 1 } else { 2 });
    Ok(Type::new(x.dtype(), dims))
}

pub fn short_time(operands: &[&Fact], one_sided: bool) -> Result<Type> {
    let x = operands[0];
    require_signal(x)?;
    let [batch, samples, _] = dims_of_rank(x, "[batch, samples, parts]")?;
    let step = single_size(operands[1])?;
    if step == Some(0) {
        return Err(size_error!("frames cannot be 0 samples apart"));
    }
    let mut length = single_size(operands[2])?;
    if let Some(window) = operands.get(3) {
        require_dtype(window, x.dtype())?;
        let [weights] = dims_of_rank(window, "a window with one axis")?;
        let misfit = || size_error!("the window is {}, but a frame has {} samples", window.ty(), length.unwrap_or(0));
        length = unify(length, weights).ok_or_else(misfit)?;
    }
    let frames = match (samples, length, step) {
        (Some(samples), Some(length), Some(step)) => {
            Some(samples.checked_sub(length).map_or(0, |rest| rest / step + 1))
        }
        _ => None,
    };
    Ok(Type::new(x.dtype(), [batch, frames, bins(length, one_sided), Some(2)]))
}
