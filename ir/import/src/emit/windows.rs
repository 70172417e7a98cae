//! Where the taps of a window lie, and convolutions that move them about.

use oarlock_ir::{DType, Interpolation, Outside, Padding, Reduction, Sampling, ValueId, Window};

use super::Emitter;
use crate::error::{Result, invalid};

/// How a window moves along one spatial axis.
pub struct Steps {
    pub stride: i64,
    pub dilation: i64,
    /// The padding at each end.
    pub before: i64,
    pub after: i64,
}

/// The steps of a window whose pads are given.
pub fn steps(window: &Window, axis: usize) -> Result<Steps> {
    /// Below this, sums and products of a few of the numbers do not overflow.
    const LIMIT: usize = 1 << 30;
    let Padding::Explicit(pads) = &window.padding else { return Err(invalid!("its pads are not given")) };
    let misfit = || invalid!("it needs a stride and a dilation, each in range, for each axis");
    let stride = window.strides[axis];
    let dilation = *window.dilations.get(axis).ok_or_else(misfit)?;
    let [before, after] = pads[axis];
    if stride == 0 || stride.max(dilation).max(before).max(after) >= LIMIT {
        return Err(misfit());
    }
    Ok(Steps { stride: stride as i64, dilation: dilation as i64, before: before as i64, after: after as i64 })
}

/// How a deformable convolution moves and weighs its taps.
#[derive(Clone, Copy)]
pub struct Deformation {
    /// `[batch, groups * taps * axes, windows..]`.
    pub offsets: ValueId,
    /// `[batch, groups * taps, windows..]`.
    pub mask: Option<ValueId>,
    /// The number of groups of channels that have their own offsets.
    pub groups: i64,
}

impl Emitter {
    /// Where each tap of each window lies along one of `axes` spatial axes, padding included. The result broadcasts to
    /// `[taps.., windows..]`.
    fn reach(&self, [axis, axes]: [usize; 2], window: &Window, taps: ValueId, windows: ValueId) -> Result<ValueId> {
        let Steps { stride, dilation, .. } = steps(window, axis)?;
        let spread = |count, step: i64, later| self.with_unit_axes(self.mul(self.iota(count)?, step)?, later);
        self.add(spread(taps, dilation, 2 * axes - axis - 1)?, spread(windows, stride, axes - axis - 1)?)
    }

    /// Samples every tap of every window over 1 to 3 axes, and multiplies by the weights. `x` is [widened](Self::widen).
    pub fn deformable_conv(
        &self,
        x: ValueId,
        weights: ValueId,
        window: &Window,
        groups: i64,
        deformation: Deformation,
    ) -> Result<ValueId> {
        let axes = window.strides.len();
        let weights = self.widen(weights)?;
        let batch = self.dim(x, 0)?;
        let any = self.list(&[-1]);
        let taps = self.dims(weights, 2, i64::MAX)?;
        let windows = self.dims(deformation.offsets, 2, i64::MAX)?;
        let images = self.mul(batch, deformation.groups)?;
        // Positions are in `f64`, so that mapping them to the range of a grid and back costs no digits.
        let offsets = self.reshape_to(
            self.cast(deformation.offsets, DType::F64)?,
            &[images, taps, self.list(&[axes as i64]), windows],
        )?;
        let coordinate = |axis: usize| {
            let number = axis as i64;
            let before = steps(window, axis)?.before;
            let own = |sizes| self.slice(sizes, 0, number, number + 1);
            let regular = self.sub(self.reach([axis, axes], window, own(taps)?, own(windows)?)?, before)?;
            let offset = self.gather(offsets, self.scalar(DType::I64, number)?, axes as i64 + 1)?;
            let doubled = self.add(self.mul(self.add(self.cast(regular, DType::F64)?, offset)?, 2.0)?, 1.0)?;
            self.unsqueeze(self.sub(self.div(doubled, self.cast(self.dim(x, number + 2)?, DType::F64)?)?, 1.0)?, &[-1])
        };
        let grid = self.concat(&(0..axes).rev().map(coordinate).collect::<Result<Vec<_>>>()?, -1)?;
        let spatial = (0..axes as i64).map(|axis| self.dim(x, axis + 2)).collect::<Result<Vec<_>>>()?;
        let planes = self.reshape_to(x, &[&[images, any], &spatial[..]].concat())?;
        let sampling = Sampling::new(Interpolation::Linear, Outside::Zeros);
        // A grid has as many axes of points as its image has spatial ones, so all points go along the first.
        let points = self.reduce(Reduction::Product, self.concat(&[taps, windows], 0)?, self.list(&[0]), true)?;
        let grid =
            self.reshape_to(grid, &[images, points, self.list(&vec![1; axes - 1]), self.list(&[axes as i64])])?;
        let sampled = self.grid_sample(planes, grid, sampling)?;
        let mut sampled = self.reshape_to(sampled, &[self.dims(planes, 0, 2)?, taps, windows])?;
        if let Some(mask) = deformation.mask {
            sampled =
                self.mul(sampled, self.reshape_to(self.widen(mask)?, &[images, self.list(&[1]), taps, windows])?)?;
        }
        let outputs = self.dim(weights, 0)?;
        let groups = self.list(&[groups]);
        let matrices = self.reshape_to(weights, &[groups, self.div(outputs, groups)?, any])?;
        let columns = self.reshape_to(sampled, &[batch, groups, self.dim(matrices, 2)?, any])?;
        self.reshape_to(self.matmul(matrices, columns)?, &[batch, outputs, windows])
    }
}
