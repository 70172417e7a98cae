//! Turns a product or a convolution of two dequantised tensors into a product of their integers, which is then scaled.
//! A convolution of bytes in `f64`, which is how an importer asks for exact sums, becomes one too.

use super::layout::{to_first, to_last};
use super::rewrite::{Result, Rewriter};
use crate::{BinaryOp, Constant, Conv, DType, Instruction, Op, PadMode, Padding, Program, ValueId};

/// Beyond this many terms, a sum of products of bytes may not fit `i32`.
const MOST_DEPTH: usize = 1 << 15;

/// `(integers - zero) * scale`, in `f32`, or `integers - zero` in `f64`.
#[derive(Clone, Copy)]
struct Dequantized {
    integers: ValueId,
    zero: Option<ValueId>,
    scale: Option<ValueId>,
}

/// A [`Dequantized`] tensor in the new program, with the zero point and the scale each as a number or a vector.
struct Integers {
    bytes: ValueId,
    zero: ValueId,
    scale: Option<ValueId>,
}

fn operands_of(program: &Program, value: ValueId, op: Op) -> Option<&[ValueId]> {
    program.producer(value).filter(|producer| producer.op == op).map(Instruction::operands)
}

fn bytes_under(program: &Program, value: ValueId) -> Option<ValueId> {
    let bytes = operands_of(program, value, Op::Cast(program.ty(value).dtype()))?[0];
    matches!(program.ty(bytes).dtype(), DType::U8 | DType::I8).then_some(bytes)
}

impl Dequantized {
    fn of(program: &Program, value: ValueId) -> Option<Self> {
        let (steps, scale) = match (program.ty(value).dtype(), operands_of(program, value, Op::Binary(BinaryOp::Mul))) {
            (DType::F32, Some(&[steps, scale])) => (steps, Some(scale)),
            (DType::F64, _) => (value, None),
            _ => return None,
        };
        let (cast, zero) = match operands_of(program, steps, Op::Binary(BinaryOp::Sub)) {
            Some(operands) => (operands[0], Some(operands[1])),
            None => (steps, None),
        };
        let integers = bytes_under(program, cast)?;
        if let Some(zero) = zero {
            // It must be a byte of the same kind, under whatever shape.
            let reshaped =
                |&value: &ValueId| Some(program.producer(value).filter(|view| view.op.keeps_order())?.operands[0]);
            let bytes =
                std::iter::successors(Some(zero), reshaped).take(4).find_map(|value| bytes_under(program, value))?;
            if program.ty(bytes).dtype() != program.ty(integers).dtype() {
                return None;
            }
        }
        Some(Self { integers, zero, scale })
    }

    /// Whether its scale and zero point have one element, or one for each position along `axis`.
    fn varies_only_along(&self, program: &Program, axis: Option<usize>) -> bool {
        let Some(dims) = program.ty(self.integers).dims() else { return false };
        self.zero.into_iter().chain(self.scale).all(|parameter| {
            let Some(shape) = program.ty(parameter).shape().filter(|shape| shape.len() <= dims.len()) else {
                return false;
            };
            let mut sizes = shape.iter().zip(dims.len() - shape.len()..);
            sizes.all(|(&size, at)| size == 1 || (Some(at) == axis && dims[at] == Some(size)))
        })
    }

    fn build(&self, rewriter: &mut Rewriter<'_>) -> Result<Integers> {
        let old = rewriter.old;
        let dtype = rewriter.old.ty(self.integers).dtype();
        let mut flat = |value: ValueId| {
            let count = old.ty(value).element_count().filter(|&count| count != 1);
            let value = rewriter.map(value)?;
            let shape = rewriter.ints(count);
            rewriter.builder.apply(Op::Reshape { allow_zero: true }, &[value, shape])
        };
        let scale = self.scale.map(&mut flat).transpose()?;
        let zero = self.zero.map(&mut flat).transpose()?;
        let zero = zero.unwrap_or_else(|| rewriter.builder.constant(Constant::scalar(0.0_f32)));
        Ok(Integers {
            bytes: rewriter.map(self.integers)?,
            zero: rewriter.builder.apply(Op::Cast(dtype), &[zero])?,
            scale,
        })
    }
}

/// With no scales, it stays `i32`.
fn scaled_product(rewriter: &mut Rewriter<'_>, x: Integers, weights: Integers) -> Result<ValueId> {
    let builder = &mut rewriter.builder;
    let sums = builder.apply(Op::MatMulInteger { epilogue: None }, &[x.bytes, weights.bytes, x.zero, weights.zero])?;
    let Some((x_scale, scale)) = x.scale.zip(weights.scale) else { return Ok(sums) };
    let sums = builder.apply(Op::Cast(DType::F32), &[sums])?;
    let scale = builder.binary(BinaryOp::Mul, x_scale, scale)?;
    builder.binary(BinaryOp::Mul, sums, scale)
}

fn transposed(rewriter: &mut Rewriter<'_>, x: ValueId, order: impl IntoIterator<Item = usize>) -> Result<ValueId> {
    rewriter.builder.apply(Op::Transpose { permutation: Some(order.into_iter().collect()) }, &[x])
}

pub fn rewrite(rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<ValueId>> {
    match (&instruction.op, &instruction.operands[..]) {
        (Op::MatMul { epilogue: None }, &[a, b]) => product(rewriter, a, b),
        (Op::Conv(conv), &[x, weights]) => convolution(rewriter, conv, x, weights),
        (Op::Cast(DType::I32), &[sums]) => {
            let program = rewriter.new_program();
            let widened = operands_of(program, rewriter.map(sums)?, Op::Cast(DType::F64)).map(|operands| operands[0]);
            Ok(widened.filter(|&integers| program.ty(integers).dtype() == DType::I32))
        }
        _ => Ok(None),
    }
}

/// Each output pixel's taps are laid side by side, as bytes with channels last, and multiplied by the weights.
fn convolution(rewriter: &mut Rewriter<'_>, conv: &Conv, x: ValueId, weights: ValueId) -> Result<Option<ValueId>> {
    /// With fewer channels or more taps, copying the taps costs more than integers save over `f32`.
    const LEAST_CHANNELS: usize = 16;
    const MOST_TAPS: usize = 49;
    let program = rewriter.old;
    let window = &conv.window;
    let axes = conv.window.strides.len();
    let find = || {
        let (Padding::Explicit(pads), shape) = (&window.padding, program.ty(weights).shape()?) else { return None };
        let x = Dequantized::of(program, x)?;
        let weights = Dequantized::of(program, weights)?;
        let taps: usize = shape.get(2..)?.iter().product();
        // An image that is smaller than the window is an error, which slices would hide.
        let holds_window = |axis: usize| {
            let size = program.ty(x.integers).dims().and_then(|dims| *dims.get(axis + 2)?).unwrap_or(1);
            size + pads[axis][0] + pads[axis][1] > shape[axis + 2].saturating_sub(1) * window.dilations[axis]
        };
        let fits = shape.len() == axes + 2
            && (0..axes).all(holds_window)
            && *conv == Conv::new(window.clone())
            && !window.channels_last
            && shape[1] >= if x.scale.is_some() { LEAST_CHANNELS } else { 1 }
            && (1..=MOST_TAPS).contains(&taps)
            && shape[1] * taps <= MOST_DEPTH
            && program.ty(x.integers).rank() == Some(axes + 2)
            && x.varies_only_along(program, None)
            && weights.varies_only_along(program, Some(0));
        fits.then_some((x, weights, pads, shape, taps))
    };
    let Some((x, weights, pads, shape, taps)) = find() else { return Ok(None) };
    let mut x = x.build(rewriter)?;
    let mut weights = weights.build(rewriter)?;
    let spatial = rewriter.ints(1..=axes);
    let steps = rewriter.ints(window.strides.iter().copied());
    let mut image = transposed(rewriter, x.bytes, to_last(axes + 2))?;
    if pads.iter().any(|&pad| pad != [0, 0]) {
        let amounts = rewriter.ints((0..2).flat_map(|end| pads.iter().map(move |pad| pad[end])));
        image = rewriter.builder.apply(Op::Pad(PadMode::Constant), &[image, amounts, x.zero, spatial])?;
    }
    let mut parts = Vec::with_capacity(taps);
    for tap in 0..taps {
        let mut starts = Vec::new();
        let mut ends = Vec::new();
        for (axis, (&count, &dilation)) in shape[2..].iter().zip(&window.dilations).enumerate() {
            let position = tap / shape[axis + 3..].iter().product::<usize>() % count;
            starts.push(position * dilation);
            ends.push(if position + 1 == count { i64::MAX } else { -(((count - 1 - position) * dilation) as i64) });
        }
        let starts = rewriter.ints(starts);
        let ends = rewriter.builder.constant(Constant::vector(&ends));
        parts.push(rewriter.builder.apply(Op::Slice, &[image, starts, ends, spatial, steps])?);
    }
    x.bytes = if let [only] = parts[..] { only } else { rewriter.builder.apply(Op::Concat { axis: -1 }, &parts)? };
    let by_tap = transposed(rewriter, weights.bytes, (2..axes + 2).chain([1, 0]))?;
    let matrix = rewriter.ints([shape[1] * taps, shape[0]]);
    weights.bytes = rewriter.builder.apply(Op::Reshape { allow_zero: true }, &[by_tap, matrix])?;
    let result = scaled_product(rewriter, x, weights)?;
    let result = transposed(rewriter, result, to_first(axes + 2))?;
    match rewriter.new_program().ty(result).dtype() {
        DType::I32 => rewriter.builder.apply(Op::Cast(DType::F64), &[result]).map(Some),
        _ => Ok(Some(result)),
    }
}

/// The weights are a matrix, with a scale for all of it or for each column. They may be stored transposed.
fn product(rewriter: &mut Rewriter<'_>, a: ValueId, b: ValueId) -> Result<Option<ValueId>> {
    let program = rewriter.old;
    let find = || {
        let &[Some(1..=MOST_DEPTH), Some(_)] = program.ty(b).dims()? else { return None };
        let transpose = program.producer(b).filter(|view| match &view.op {
            Op::Transpose { permutation } => permutation.as_ref().is_none_or(|order| order[..] == [1, 0]),
            _ => false,
        });
        let x = Dequantized::of(program, a)?;
        let weights = Dequantized::of(program, transpose.map_or(b, |view| view.operands[0]))?;
        let fits = x.scale.is_some()
            && program.ty(x.integers).rank() >= Some(2)
            && x.varies_only_along(program, None)
            && weights.varies_only_along(program, Some(usize::from(transpose.is_none())));
        fits.then_some((x, weights, transpose.is_some()))
    };
    let Some((x, weights, is_transposed)) = find() else { return Ok(None) };
    let x = x.build(rewriter)?;
    let mut weights = weights.build(rewriter)?;
    if is_transposed {
        weights.bytes = transposed(rewriter, weights.bytes, [1, 0])?;
    }
    scaled_product(rewriter, x, weights).map(Some)
}
