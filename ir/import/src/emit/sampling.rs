//! Reads an image at computed positions.

use oarlock_ir::{DType, Interpolation, Op, UnaryOp, ValueId};

use super::Emitter;
use crate::error::{Result, invalid, unsupported};

/// How an image is read between and beyond its elements.
#[derive(Clone, Copy)]
pub struct Sampling {
    pub interpolation: Interpolation,
    pub outside: Outside,
    /// Whether -1 and 1 are the centres of the outermost elements, rather than their outer edges.
    pub align_corners: bool,
}

/// What lies beyond an image.
#[derive(Clone, Copy, PartialEq)]
pub enum Outside {
    Zeros,
    Border,
    Reflection,
}

impl Outside {
    /// By the name that every format has taken from PyTorch.
    pub fn named(name: Option<&str>) -> Self {
        match name {
            Some("border") => Self::Border,
            Some("reflection") => Self::Reflection,
            _ => Self::Zeros,
        }
    }
}

/// One neighbour of every sampled position, over one axis or over several.
#[derive(Clone, Copy)]
struct Tap {
    index: ValueId,
    weight: ValueId,
    inside: ValueId,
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

    /// The weights of the neighbours from `floor(position) + first` on, with that `first`.
    fn filter(&self, fraction: ValueId, interpolation: Interpolation) -> Result<(i64, Vec<ValueId>)> {
        let rest = self.sub(1.0, fraction)?;
        if interpolation != Interpolation::Cubic {
            return Ok((0, vec![rest, fraction]));
        }
        const A: f64 = -0.75;
        let near = |t| self.add(self.mul(self.mul(self.sub(self.mul(t, A + 2.0)?, A + 3.0)?, t)?, t)?, 1.0);
        let far = |t, rest| self.mul(self.mul(self.mul(t, A)?, rest)?, rest);
        Ok((-1, vec![far(fraction, rest)?, near(fraction)?, near(rest)?, far(rest, fraction)?]))
    }

    /// The neighbours along an axis of this length, for coordinates from -1 to 1.
    fn taps(&self, coordinates: ValueId, length: ValueId, sampling: Sampling) -> Result<Vec<Tap>> {
        let corners = sampling.align_corners;
        let dtype = self.dtype(coordinates);
        let last = self.sub(length, 1_i64)?;
        let shares = self.mul(self.add(coordinates, 1.0)?, 0.5)?;
        let positions = if corners {
            self.mul(shares, self.cast(last, dtype)?)?
        } else {
            self.sub(self.mul(shares, self.cast(length, dtype)?)?, 0.5)?
        };
        // Far outside, every position is like any other; this keeps infinities from becoming NaN.
        let positions = self.clamp(positions, -1e15, 1e15)?;
        let nearest = sampling.interpolation == Interpolation::Nearest;
        let base = self.unary(if nearest { UnaryOp::Round } else { UnaryOp::Floor }, positions)?;
        let (first, weights) = if nearest {
            (0, vec![self.scalar(dtype, 1.0)?])
        } else {
            self.filter(self.sub(positions, base)?, sampling.interpolation)?
        };
        let tap = |(offset, weight): (i64, ValueId)| {
            let wanted = self.add(self.cast(base, DType::I64)?, offset)?;
            let index = if sampling.outside == Outside::Reflection {
                let period = self.max(self.mul(if corners { last } else { length }, 2_i64)?, 1_i64)?;
                let phase = self.modulo(wanted, period)?;
                self.min(phase, self.sub(self.sub(period, i64::from(!corners))?, phase)?)?
            } else {
                self.clamp(wanted, 0_i64, last)?
            };
            Ok(Tap { index, weight, inside: self.equal(index, wanted)? })
        };
        (first..).zip(weights).map(tap).collect()
    }

    pub fn grid_sample(&self, input: ValueId, grid: ValueId, sampling: Sampling) -> Result<ValueId> {
        let grid = self.widen(grid)?;
        let axes = self.known_rank(input).or_else(|_| self.known_rank(grid))? as i64 - 2;
        if !(1..=3).contains(&axes) {
            return Err(unsupported!("sampling over {axes} axes"));
        }
        let points = self.apply(Op::Reshape { allow_zero: false }, &[grid, self.list(&[0, 1, -1, axes])])?;
        let mut neighbours = Vec::new();
        for axis in 0..axes {
            // The grid lists the last axis first.
            let length = self.dim(input, axis + 2)?;
            let coordinate = self.scalar(DType::I64, axes - 1 - axis)?;
            let along = self.taps(self.gather(points, coordinate, 3)?, length, sampling)?;
            let combine = |(outer, inner): (&Tap, &Tap)| {
                let index = self.add(self.mul(outer.index, length)?, inner.index)?;
                Ok(Tap {
                    index,
                    weight: self.mul(outer.weight, inner.weight)?,
                    inside: self.and(outer.inside, inner.inside)?,
                })
            };
            let pairs = neighbours.iter().flat_map(|outer| along.iter().map(move |inner| (outer, inner)));
            neighbours = if axis == 0 { along.clone() } else { pairs.map(combine).collect::<Result<_>>()? };
        }
        let dtype =
            if matches!(self.dtype(input), DType::F32 | DType::F16 | DType::BF16) { DType::F32 } else { DType::F64 };
        let pixels =
            self.apply(Op::Reshape { allow_zero: false }, &[self.cast(input, dtype)?, self.list(&[0, 0, -1])])?;
        let planes = self.concat(&[self.dims(input, 0, 2)?, self.list(&[1])], 0)?;
        let mut sum = self.scalar(dtype, 0.0)?;
        for Tap { index, weight, inside } in neighbours {
            let mut values = self.apply(Op::GatherElements { axis: 2 }, &[pixels, self.expand(index, planes)?])?;
            if sampling.outside == Outside::Zeros {
                values = self.select(inside, values, 0.0)?;
            }
            sum = self.add(sum, self.mul(values, self.cast(weight, dtype)?)?)?;
        }
        self.cast(self.reshape_to(sum, &[self.dims(input, 0, 2)?, self.dims(grid, 1, -1)?])?, self.dtype(input))
    }
}
