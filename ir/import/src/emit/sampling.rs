//! Reads an image at computed positions.

use oarlock_ir::{DType, Interpolation, Op, Outside, Sampling, ValueId};

use super::Emitter;
use crate::error::{Result, invalid};

/// Sampling with a padding mode by the name that every format has taken from PyTorch.
pub fn sampling(interpolation: Interpolation, padding_mode: Option<&str>, align_corners: bool) -> Sampling {
    let outside = match padding_mode {
        Some("border") => Outside::Border,
        Some("reflection") => Outside::Reflection,
        _ => Outside::Zeros,
    };
    let mut sampling = Sampling::new(interpolation, outside);
    sampling.align_corners = align_corners;
    sampling
}

impl Emitter {
    /// The grid of an image of shape `size` under a batch of affine maps.
    pub fn affine_grid(&self, theta: ValueId, size: ValueId, align_corners: bool) -> Result<ValueId> {
        let axes @ (2 | 3) = self.known_last_size(size)? as i64 - 2 else {
            return Err(invalid!("its size is {}, where 4 or 5 elements are needed", self.ty(size)));
        };
        self.widened(theta, |theta| {
            // Each column of the matrices, as `[batch, 1.., coordinates]`.
            let column = |number| {
                self.unsqueeze(self.gather(theta, self.scalar(DType::I64, number)?, 2)?, &Vec::from_iter(1..=axes))
            };
            let mut grid = column(axes)?;
            for from_back in 0..axes {
                let count = self.gather(size, self.list(&[-1 - from_back]), 0)?;
                let steps = self.cast(self.iota(count)?, self.dtype(theta))?;
                let count = self.cast(count, self.dtype(theta))?;
                let shares = if align_corners {
                    self.div(steps, self.max(self.sub(count, 1.0)?, 1.0)?)?
                } else {
                    self.div(self.add(steps, 0.5)?, count)?
                };
                let coordinates =
                    self.with_unit_axes(self.sub(self.mul(shares, 2.0)?, 1.0)?, from_back as usize + 1)?;
                grid = self.add(grid, self.mul(coordinates, column(from_back)?)?)?;
            }
            Ok(grid)
        })
    }

    /// Samples an image of any number type.
    pub fn grid_sample(&self, input: ValueId, grid: ValueId, sampling: Sampling) -> Result<ValueId> {
        let pixels = self.widen(input)?;
        let pixels = if self.dtype(pixels) == DType::F32 { pixels } else { self.cast(pixels, DType::F64)? };
        self.cast(self.apply(Op::GridSample(sampling), &[pixels, self.widen(grid)?])?, self.dtype(input))
    }
}
