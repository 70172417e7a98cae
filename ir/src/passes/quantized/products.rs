//! Turns a product or a convolution of two dequantised tensors into one of their integers, whose sums are then scaled.

use super::Dequantized;
use crate::passes::matching::number;
use crate::passes::rewrite::{Result, Rewriter};
use crate::{BinaryOp, Conv, DType, Instruction, Op, Program, ValueId};

/// Beyond this many terms, a sum of products of bytes may not fit `i32`.
const MOST_DEPTH: usize = 1 << 15;

impl Dequantized {
    /// Whether its scale and zero point have one element, or one for each position along `axis`.
    fn varies_only_along(&self, program: &Program, axis: Option<usize>) -> bool {
        [self.scale, self.zero].into_iter().all(|parameter| {
            let Some(shape) = program.ty(parameter).shape() else { return false };
            let dims = program.ty(self.bytes).dims().unwrap_or_default();
            let Some(first_axis) = dims.len().checked_sub(shape.len()) else { return false };
            let mut sizes = shape.iter().zip(first_axis..);
            sizes.all(|(&size, at)| size == 1 || (Some(at) == axis && dims[at] == Some(size)))
        })
    }

    /// Its parts in the new program. The zero point is a number or a vector, and so is the scale, but for some axes of
    /// length 1 after a vector's own.
    fn flattened(&self, rewriter: &mut Rewriter<'_>, later_axes: usize) -> Result<Self> {
        let mut flat = |value: ValueId, later_axes: usize| {
            let ty = rewriter.old.ty(value);
            let value = rewriter.map(value)?;
            let shape = match ty.element_count() {
                _ if ty.rank() == Some(0) => return Ok(value),
                None | Some(1) => rewriter.ints([]),
                Some(count) => rewriter.ints([count].into_iter().chain(std::iter::repeat_n(1, later_axes))),
            };
            rewriter.builder.apply(Op::Reshape { allow_zero: true }, &[value, shape])
        };
        Ok(Self { scale: flat(self.scale, later_axes)?, zero: flat(self.zero, 0)?, bytes: rewriter.map(self.bytes)? })
    }

    /// Whether it is a softmax along its last axis, in steps so coarse that no row's levels add up to more than
    /// [`MOST_DEPTH`] bytes could. A share gains at most as much again by rounding.
    fn has_light_rows(&self, program: &Program) -> bool {
        let Some(quantize) = program.producer(self.bytes).filter(|producer| producer.op == Op::Quantize) else {
            return false;
        };
        let is_last =
            |axis: i64| axis == -1 || program.ty(self.bytes).rank().is_some_and(|rank| rank as i64 == axis + 1);
        let is_softmax = |shares: &Instruction| matches!(shares.op, Op::Softmax { axis, log: false } if is_last(axis));
        let zero_point = |zero| program.fact(zero).scalar();
        program.producer(quantize.operands[0]).is_some_and(is_softmax)
            && zero_point(self.zero).is_some_and(|zero| zero_point(quantize.operands[2]) == Some(zero))
            && number(program, quantize.operands[1]).is_some_and(|scale| scale * (MOST_DEPTH * 255) as f64 >= 2.0)
    }
}

pub fn rewrite(rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<ValueId>> {
    match (&instruction.op, &instruction.operands[..]) {
        (Op::MatMul { epilogue: None }, &[a, b]) => product(rewriter, a, b),
        (Op::Conv(conv), &[x, weights]) if conv.epilogue.is_none() && conv.transposition.is_none() => {
            convolution(rewriter, conv, x, weights)
        }
        _ => Ok(None),
    }
}

fn scaled_sums(rewriter: &mut Rewriter<'_>, op: Op, x: Dequantized, weights: Dequantized) -> Result<ValueId> {
    let builder = &mut rewriter.builder;
    let sums = builder.apply(op, &[x.bytes, weights.bytes, x.zero, weights.zero])?;
    let sums = builder.apply(Op::Cast(DType::F32), &[sums])?;
    let scale = builder.binary(BinaryOp::Mul, x.scale, weights.scale)?;
    builder.binary(BinaryOp::Mul, sums, scale)
}

/// The weights have a scale for all of them, or for each output.
fn convolution(rewriter: &mut Rewriter<'_>, conv: &Conv, x: ValueId, weights: ValueId) -> Result<Option<ValueId>> {
    let program = rewriter.old;
    let Some((x, weights)) = Dequantized::of(program, x).zip(Dequantized::of(program, weights)) else {
        return Ok(None);
    };
    let depth = program.ty(weights.bytes).shape().map(|shape| shape.iter().skip(1).product::<usize>());
    let fits = depth.is_some_and(|depth| depth <= MOST_DEPTH)
        && x.varies_only_along(program, None)
        && weights.varies_only_along(program, Some(0));
    if !fits {
        return Ok(None);
    }
    let axes_after_channels = if conv.window.channels_last { 0 } else { conv.window.strides.len() };
    let x = x.flattened(rewriter, 0)?;
    let weights = weights.flattened(rewriter, axes_after_channels)?;
    scaled_sums(rewriter, Op::ConvInteger(Box::new(conv.clone())), x, weights).map(Some)
}

/// The right-hand side has a scale for all of it, or for each column. If it is one matrix, it may be stored transposed.
fn product(rewriter: &mut Rewriter<'_>, a: ValueId, b: ValueId) -> Result<Option<ValueId>> {
    let program = rewriter.old;
    let Some(rank @ 2..) = program.ty(b).rank() else { return Ok(None) };
    let transpose = program.producer(b).filter(|view| match &view.op {
        Op::Transpose { permutation } => rank == 2 && permutation.as_ref().is_none_or(|order| order[..] == [1, 0]),
        _ => false,
    });
    let stored = transpose.map_or(b, |view| view.operands[0]);
    let Some((x, weights)) = Dequantized::of(program, a).zip(Dequantized::of(program, stored)) else { return Ok(None) };
    let size_from_back = |value: ValueId, axis: usize| *program.ty(value).dims()?.iter().rev().nth(axis)?;
    let depth = size_from_back(b, 1).or(size_from_back(a, 0));
    let fits = (depth.is_some_and(|depth| depth <= MOST_DEPTH) || x.has_light_rows(program))
        && x.varies_only_along(program, None)
        && weights.varies_only_along(program, Some(if transpose.is_some() { 0 } else { rank - 1 }));
    if !fits {
        return Ok(None);
    }
    let x = x.flattened(rewriter, 0)?;
    let mut weights = weights.flattened(rewriter, 0)?;
    if let Some(view) = transpose {
        weights.bytes = rewriter.builder.apply(view.op.clone(), &[weights.bytes])?;
    }
    scaled_sums(rewriter, Op::MatMulInteger { epilogue: None }, x, weights).map(Some)
}
