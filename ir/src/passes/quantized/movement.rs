//! Moves, picks and joins the bytes of dequantised tensors, rather than their floats.
//!
//! A `dequantize` sinks past each such operation. Where it then meets a `quantize` with the same parameters, both go.

use smallvec::smallvec;

use super::{Dequantized, Uniform};
use crate::passes::matching::number;
use crate::passes::rewrite::{Result, Rewriter, Rule};
use crate::program::Values;
use crate::{Coordinates, Instruction, Interpolation, Op, PadMode, Padding, Pool, PoolKind, Program, ValueId};

pub struct OnBytes;

/// Whether every window holds an element. The maximum of none is minus infinity, which no byte stands for.
fn has_no_empty_window(pool: &Pool) -> bool {
    let is_dilated = pool.window.dilations.iter().any(|&dilation| dilation > 1);
    match &pool.window.padding {
        Padding::Explicit(pads) => {
            let is_covered =
                |(pads, &taps): (&[usize; 2], &usize)| pads[0].max(pads[1]) < if is_dilated { 1 } else { taps };
            pads.iter().zip(&pool.taps).all(is_covered)
        }
        Padding::SameUpper | Padding::SameLower => !is_dilated,
    }
}

/// Whether each element of the results is one of operand 0, picked by its position or its order. Padding must be with 0.
fn only_picks(program: &Program, op: &Op, operands: &[ValueId]) -> bool {
    match op {
        // Dequantising is cheaper before a value grows.
        Op::Expand => false,
        Op::Gather { .. } => true,
        Op::Pad(mode) => *mode != PadMode::Constant || number(program, operands[2]) == Some(0.0),
        Op::Pool(pool) => pool.kind == PoolKind::Max && has_no_empty_window(pool),
        Op::Resize(resize) => {
            resize.interpolation == Interpolation::Nearest && resize.coordinates != Coordinates::TfCropAndResize
        }
        op => op.is_view(),
    }
}

/// `quantize x, scale, zero` in the new program, or the bytes behind `x` if it would give those back.
fn quantize(rewriter: &mut Rewriter<'_>, x: ValueId, scale: ValueId, zero: ValueId) -> Result<ValueId> {
    let program = rewriter.new_program();
    if let Some(source) = Dequantized::of(program, x)
        && let Some(parameters) = source.uniform(program)
        && Uniform::of(program, scale, zero) == Some(parameters)
        && program.ty(zero).dtype() == program.ty(source.zero).dtype()
    {
        return Ok(source.bytes);
    }
    rewriter.builder.apply(Op::Quantize, &[x, scale, zero])
}

/// The parts of a concatenation are quantised one by one, and then joined as bytes.
fn rewrite_quantize(rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<ValueId> {
    let [x, scale, zero] = rewriter.operands(instruction)?[..] else { unreachable!("it has three operands") };
    let joined = rewriter.absorbable(instruction.operands[0]).filter(|joined| matches!(joined.op, Op::Concat { .. }));
    let Some(joined) = joined.filter(|_| Uniform::of(rewriter.new_program(), scale, zero).is_some()) else {
        return quantize(rewriter, x, scale, zero);
    };
    let mut parts = rewriter.operands(joined)?;
    for part in &mut parts {
        *part = quantize(rewriter, *part, scale, zero)?;
    }
    rewriter.credit([joined]);
    rewriter.builder.apply(joined.op.clone(), &parts)
}

impl Rule for OnBytes {
    fn rewrite(&mut self, rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<Values>> {
        if instruction.op == Op::Quantize {
            return Ok(Some(smallvec![rewrite_quantize(rewriter, instruction)?]));
        }
        let program = rewriter.new_program();
        let mut operands = rewriter.operands(instruction)?;
        let Some(source) = operands.first().and_then(|&x| Dequantized::of(program, x)) else { return Ok(None) };
        if source.uniform(program).is_none() || !only_picks(program, &instruction.op, &operands) {
            return Ok(None);
        }
        operands[0] = source.bytes;
        if matches!(instruction.op, Op::Pad(_)) {
            operands[2] = source.zero;
        }
        let picked: Values = rewriter.builder.push(instruction.op.clone(), &operands, &[])?.into();
        let restore = |bytes| rewriter.builder.apply(Op::Dequantize, &[bytes, source.scale, source.zero]);
        picked.into_iter().map(restore).collect::<Result<_>>().map(Some)
    }
}
