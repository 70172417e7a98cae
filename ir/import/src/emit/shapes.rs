//! Short ways for a lowering to rearrange values and to compute with shapes. Most work whether or not a rank is known.

use oarlock_ir::{DType, Op, PadMode, Type, ValueId, geometry};

use super::{Emitter, Operand};
use crate::error::{Result, invalid, unsupported};

/// An axis counted from the front.
pub fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    geometry::axis(axis, rank).map_err(|cause| invalid!("{cause}"))
}

/// What a lowering may need to know of a value's type.
#[derive(Clone, Copy)]
pub enum Question {
    Rank,
    /// The length of the last axis.
    LastSize,
}

impl Question {
    pub fn answer(self, ty: &Type) -> Option<usize> {
        match self {
            Self::Rank => ty.rank(),
            Self::LastSize => *ty.dims()?.last()?,
        }
    }
}

/// A question that a value's type leaves open.
#[derive(Clone, Copy)]
pub struct Unknown {
    pub question: Question,
    pub value: ValueId,
}

impl Emitter {
    /// The rank, for a lowering that cannot do without it. If it is not known, the ONNX importer tries again with each.
    pub fn known_rank(&self, x: ValueId) -> Result<usize> {
        self.ask(Question::Rank, x)
            .ok_or_else(|| unsupported!("an operand whose rank is not known until the model runs"))
    }

    /// The length of a short last axis, for a lowering that cannot do without it. If it is not known, the ONNX importer
    /// tries again with each.
    pub fn known_last_size(&self, x: ValueId) -> Result<usize> {
        if self.known_rank(x)? == 0 {
            return Err(invalid!("an operand is {}, where at least one axis is needed", self.ty(x)));
        }
        let lack = || unsupported!("an operand whose last size is not known until the model runs");
        self.ask(Question::LastSize, x).ok_or_else(lack)
    }

    fn ask(&self, question: Question, value: ValueId) -> Option<usize> {
        let answer = question.answer(&self.ty(value));
        if answer.is_none() {
            self.unknown.set(Some(Unknown { question, value }));
        }
        answer
    }

    /// An axis counted from the front, which takes the rank only if it is given from the back.
    pub fn known_axis(&self, x: ValueId, axis: i64) -> Result<usize> {
        let rank = if axis < 0 { self.known_rank(x)? } else { self.ty(x).rank().unwrap_or(Type::MAX_RANK) };
        resolve_axis(axis, rank)
    }

    /// The value of an integer with one element, if it is known.
    pub fn known_integer(&self, x: ValueId) -> Option<i64> {
        if self.dtype(x).has_fractions() { None } else { Some(self.fact(x).scalar()?.to_i64()) }
    }

    /// The length of an axis, if it is known.
    pub fn known_dim(&self, x: ValueId, axis: usize) -> Option<usize> {
        *self.ty(x).dims()?.get(axis)?
    }

    pub fn shape(&self, x: ValueId) -> Result<ValueId> {
        self.apply(Op::Shape, &[x])
    }

    /// The lengths of a range of axes, which is clamped as a slice is.
    pub fn dims(&self, x: ValueId, start: i64, end: i64) -> Result<ValueId> {
        self.slice(self.shape(x)?, 0, start, end)
    }

    /// The length of an axis, as a vector of one element.
    pub fn dim(&self, x: ValueId, axis: i64) -> Result<ValueId> {
        self.gather(self.shape(x)?, self.list(&[axis]), 0)
    }

    /// The numbers of the axes of `x` from `first` on.
    pub fn axes_from(&self, x: ValueId, first: i64) -> Result<ValueId> {
        let all = match self.ty(x).rank() {
            Some(rank) => {
                let first = if first < 0 { self.known_axis(x, first)? as i64 } else { first };
                return Ok(self.list(&Vec::from_iter(first..rank as i64)));
            }
            // A slice of a constant, unlike a range, is shape arithmetic, and so costs nothing in a run.
            None => self.list(&Vec::from_iter(0..Type::MAX_RANK as i64)),
        };
        self.slice(self.slice(all, 0, 0, self.shape(self.shape(x)?)?)?, 0, first, i64::MAX)
    }

    /// A vector reshaped so that it broadcasts along one axis of `x`.
    pub fn along(&self, vector: ValueId, x: ValueId, axis: i64) -> Result<ValueId> {
        let later = match (usize::try_from(axis), self.ty(x).rank()) {
            (Err(_), None) => axis.unsigned_abs().min(Type::MAX_RANK as u64) as usize - 1,
            (_, Some(rank)) => rank - self.known_axis(x, axis)? - 1,
            (Ok(_), None) => {
                let ones = self.clamp(self.dims(x, axis.saturating_add(1), i64::MAX)?, 1_i64, 1_i64)?;
                return self.reshape(vector, self.concat(&[self.list(&[-1]), ones], 0)?);
            }
        };
        self.with_unit_axes(vector, later)
    }

    /// A vector with this many axes of length 1 after its own.
    pub fn with_unit_axes(&self, vector: ValueId, count: usize) -> Result<ValueId> {
        let shape: Vec<i64> = std::iter::once(-1).chain(std::iter::repeat_n(1, count)).collect();
        self.reshape(vector, self.list(&shape))
    }

    /// A tensor of one element without its axes.
    pub fn single(&self, x: ValueId) -> Result<ValueId> {
        if self.ty(x).rank() == Some(0) { Ok(x) } else { self.reshape(x, self.list(&[])) }
    }

    /// Reshapes, with a size of 0 meaning 0.
    pub fn reshape(&self, x: ValueId, shape: ValueId) -> Result<ValueId> {
        self.apply(Op::Reshape { allow_zero: true }, &[x, shape])
    }

    /// Reshapes to the vectors of sizes in `parts`, joined.
    pub fn reshape_to(&self, x: ValueId, parts: &[ValueId]) -> Result<ValueId> {
        self.reshape(x, self.concat(parts, 0)?)
    }

    /// All the elements as a vector.
    pub fn flat(&self, x: ValueId) -> Result<ValueId> {
        self.reshape(x, self.list(&[-1]))
    }

    pub fn reshape_like(&self, x: ValueId, model: ValueId) -> Result<ValueId> {
        self.reshape(x, self.shape(model)?)
    }

    pub fn unsqueeze(&self, x: ValueId, axes: &[i64]) -> Result<ValueId> {
        self.apply(Op::Unsqueeze, &[x, self.list(axes)])
    }

    pub fn squeeze(&self, x: ValueId, axes: &[i64]) -> Result<ValueId> {
        self.apply(Op::Squeeze, &[x, self.list(axes)])
    }

    pub fn transpose(&self, x: ValueId, permutation: &[usize]) -> Result<ValueId> {
        self.apply(Op::Transpose { permutation: Some(permutation.into()) }, &[x])
    }

    /// `x` with this rank in its type. Any other is an error, at the latest when the model runs.
    pub fn with_rank(&self, x: ValueId, rank: usize) -> Result<ValueId> {
        if self.ty(x).rank() == Some(rank) {
            Ok(x)
        } else if self.dtype(x) == DType::PackedChar {
            self.reshape(x, self.reshape(self.shape(x)?, self.list(&[rank as i64]))?)
        } else {
            self.transpose(x, &Vec::from_iter(0..rank))
        }
    }

    /// Swaps the last two axes. A vector stays as it is.
    pub fn transpose_matrices(&self, x: ValueId) -> Result<ValueId> {
        match self.known_rank(x)? {
            rank @ 2.. => self.transpose(x, &Vec::from_iter((0..rank - 2).chain([rank - 1, rank - 2]))),
            _ => Ok(x),
        }
    }

    /// The slices across an axis, as the rows of a matrix.
    pub fn slices_as_rows(&self, x: ValueId, axis: usize) -> Result<ValueId> {
        let others = (0..self.known_rank(x)?).filter(|&other| other != axis);
        self.apply(Op::Flatten { axis: 1 }, &[self.transpose(x, &Vec::from_iter([axis].into_iter().chain(others)))?])
    }

    /// Applies a function that takes and gives channels first to images that have them last. Where channels are better
    /// last, the passes cancel the transposes.
    pub fn via_channels_first(&self, x: ValueId, function: impl FnOnce(ValueId) -> Result<ValueId>) -> Result<ValueId> {
        let rank @ 3.. = self.known_rank(x)? else { return function(x) };
        let y = function(self.transpose(x, &Vec::from_iter([0, rank - 1].into_iter().chain(1..rank - 1)))?)?;
        self.transpose(y, &Vec::from_iter([0].into_iter().chain(2..rank).chain([1])))
    }

    pub fn expand(&self, x: ValueId, shape: ValueId) -> Result<ValueId> {
        self.apply(Op::Expand, &[x, shape])
    }

    /// A tensor that holds one number throughout.
    pub fn filled(&self, dtype: DType, number: impl Into<Operand>, shape: ValueId) -> Result<ValueId> {
        self.expand(self.scalar(dtype, number)?, shape)
    }

    pub fn concat(&self, parts: &[ValueId], axis: i64) -> Result<ValueId> {
        self.apply(Op::Concat { axis }, parts)
    }

    pub fn gather(&self, data: ValueId, indices: ValueId, axis: i64) -> Result<ValueId> {
        self.apply(Op::Gather { axis }, &[data, indices])
    }

    pub fn split<const PARTS: usize>(&self, x: ValueId, axis: i64) -> Result<[ValueId; PARTS]> {
        let parts = self.push(Op::Split { axis, parts: PARTS }, &[x], &[])?;
        Ok(std::array::from_fn(|part| parts[part]))
    }

    /// Slices one axis. A bound that is a value is a vector of one element.
    pub fn slice(&self, x: ValueId, axis: i64, start: impl Into<Operand>, end: impl Into<Operand>) -> Result<ValueId> {
        let bound = |bound| match bound {
            Operand::Value(value) => value,
            Operand::Number(number) => self.list(&[number.to_i64()]),
        };
        self.apply(Op::Slice, &[x, bound(start.into()), bound(end.into()), self.list(&[axis])])
    }

    /// Lengthens an axis at its end by `count`, which is a vector of one element.
    pub fn pad_end(&self, x: ValueId, axis: i64, count: ValueId, fill: impl Into<Operand>) -> Result<ValueId> {
        let pads = self.concat(&[self.list(&[0]), count], 0)?;
        self.apply(Op::Pad(PadMode::Constant), &[x, pads, self.scalar(self.dtype(x), fill)?, self.list(&[axis])])
    }

    pub fn reverse(&self, x: ValueId, axis: i64) -> Result<ValueId> {
        self.apply(Op::Slice, &[x, self.list(&[-1]), self.list(&[i64::MIN]), self.list(&[axis]), self.list(&[-1])])
    }

    /// The `i64` numbers from 0 up to a count, which has one element.
    pub fn iota(&self, count: ValueId) -> Result<ValueId> {
        let count = self.single(self.cast(count, DType::I64)?)?;
        self.apply(Op::Range, &[self.scalar(DType::I64, 0_i64)?, count, self.scalar(DType::I64, 1_i64)?])
    }

    /// The positions along an axis of `x`, shaped to broadcast against it.
    pub fn positions(&self, x: ValueId, axis: i64) -> Result<ValueId> {
        self.along(self.iota(self.dim(x, axis)?)?, x, axis)
    }

    fn image_dims(&self, x: ValueId) -> Result<[ValueId; 4]> {
        Ok([self.dim(x, 0)?, self.dim(x, 1)?, self.dim(x, 2)?, self.dims(x, 3, i64::MAX)?])
    }

    fn block_size(&self, size: i64) -> Result<ValueId> {
        if (1..=0xffff).contains(&size) { Ok(self.list(&[size])) } else { Err(invalid!("{size} is not a block size")) }
    }

    /// Spreads the depth of images over square blocks. The channels that stay are its outer or its inner part.
    pub fn depth_to_space(&self, x: ValueId, block: i64, channels_outer: bool) -> Result<ValueId> {
        let [batch, depth, height, width] = self.image_dims(x)?;
        let block = self.block_size(block)?;
        let channels = self.div(depth, self.mul(block, block)?)?;
        let (parts, order) = if channels_outer {
            ([batch, channels, block, block, height, width], [0, 1, 4, 2, 5, 3])
        } else {
            ([batch, block, block, channels, height, width], [0, 3, 4, 1, 5, 2])
        };
        let moved = self.transpose(self.reshape_to(x, &parts)?, &order)?;
        self.reshape_to(moved, &[batch, channels, self.mul(height, block)?, self.mul(width, block)?])
    }

    /// Undoes [`depth_to_space`](Self::depth_to_space).
    pub fn space_to_depth(&self, x: ValueId, block: i64, channels_outer: bool) -> Result<ValueId> {
        let [batch, channels, height, width] = self.image_dims(x)?;
        let block = self.block_size(block)?;
        let rows = self.div(height, block)?;
        let columns = self.div(width, block)?;
        let order = if channels_outer { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
        let moved = self.transpose(self.reshape_to(x, &[batch, channels, rows, block, columns, block])?, &order)?;
        self.reshape_to(moved, &[batch, self.mul(channels, self.mul(block, block)?)?, rows, columns])
    }
}
