//! Rules of the operations that read an image at computed positions, or put windows back into one.

use super::contraction::check_window;
use super::{
    Result, dims_of_rank, product, require_dtype, require_number, require_wide_float, size_error, sizes, type_error,
};
use crate::geometry::Sweep;
use crate::types::{Dims, unify};
use crate::{DType, Fact, RoiAlign, Type, Window};

pub fn grid_sample(x: &Fact, grid: &Fact) -> Result<Type> {
    require_wide_float(x)?;
    require_wide_float(grid)?;
    let misfit = || {
        let wanted = "[batch, channels, spatial..] and [batch, points.., axes] with 1 to 3 axes";
        size_error!("the image is {} and the grid {}, where {wanted} are needed", x.ty(), grid.ty())
    };
    let Some(rank) = unify(x.ty().rank(), grid.ty().rank()).ok_or_else(misfit)? else {
        return Ok(Type::unranked(x.dtype()));
    };
    if !(3..=5).contains(&rank) {
        return Err(misfit());
    }
    let unknown = &[None; 5][..rank];
    let image = x.dims().unwrap_or(unknown);
    let points = grid.dims().unwrap_or(unknown);
    let batch = unify(image[0], points[0]).ok_or_else(misfit)?;
    unify(points[rank - 1], Some(rank - 2)).ok_or_else(misfit)?;
    Ok(Type::new(x.dtype(), [batch, image[1]].into_iter().chain(points[1..rank - 1].iter().copied())))
}

pub fn roi_align(align: &RoiAlign, operands: &[&Fact]) -> Result<Type> {
    let x = operands[0];
    let regions = operands[1];
    let images = operands[2];
    require_wide_float(x)?;
    require_dtype(regions, x.dtype())?;
    require_dtype(images, DType::I64)?;
    if align.samples.is_some_and(|samples| !(1..=RoiAlign::MOST_SAMPLES).contains(&samples)) {
        return Err(type_error!("a bin takes 1 to {} samples along each axis", RoiAlign::MOST_SAMPLES));
    }
    let [_, channels, _, _] = dims_of_rank(x, "[batch, channels, height, width]")?;
    let [count, edges] = dims_of_rank(regions, "[regions, 4]")?;
    let [numbered] = dims_of_rank(images, "[regions]")?;
    let misfit = || {
        size_error!(
            "the regions are {} and their images {}, where [n, 4] and [n] are needed",
            regions.ty(),
            images.ty()
        )
    };
    unify(edges, Some(4)).ok_or_else(misfit)?;
    let count = unify(count, numbered).ok_or_else(misfit)?;
    Ok(Type::new(x.dtype(), [count, channels, Some(align.bins[0]), Some(align.bins[1])]))
}

pub fn fold(window: &Window, operands: &[&Fact]) -> Result<Type> {
    let columns = operands[0];
    require_number(columns)?;
    check_window(window, &[])?;
    if window.channels_last {
        return Err(type_error!("a fold gives channels first"));
    }
    let axes = window.strides.len();
    let per_axis = |list: &Fact| match sizes(list)? {
        None => Ok(Dims::from_elem(None, axes)),
        Some(list) if list.len() == axes => Ok(list),
        Some(_) => Err(size_error!("an operand is {}, where a size for each of {axes} axes is needed", list.ty())),
    };
    let image = per_axis(operands[1])?;
    let taps = per_axis(operands[2])?;
    let mut windows = Dims::new();
    for axis in 0..axes {
        let sweep = image[axis].zip(taps[axis]).map(|(size, taps)| Sweep::of_fold(window, axis, size, taps));
        windows.push(sweep.transpose()?.map(|sweep| sweep.output));
    }

    let [batch, rows, given] = dims_of_rank(columns, "[batch, channels * taps, windows]")?;
    if let Some(wanted) = product(&windows)
        && given.is_some_and(|given| given != wanted)
    {
        return Err(size_error!("the columns are {}, but the image has {wanted} windows", columns.ty()));
    }
    let channels = match rows.zip(product(&taps)) {
        Some((rows, taps)) if taps > 0 && rows.is_multiple_of(taps) => Some(rows / taps),
        Some((_, taps)) => return Err(size_error!("the columns are {}, but a window has {taps} taps", columns.ty())),
        None => None,
    };
    Ok(Type::new(columns.dtype(), [batch, channels].into_iter().chain(image)))
}
