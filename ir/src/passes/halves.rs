//! Does the arithmetic of 16-bit floats in `f32`, where the other passes and the tuned kernels work.

use slotmap::SecondaryMap;

use super::rewrite::{Result, Rewriter, Rule};
use crate::program::Values;
use crate::{BinaryOp, DType, Instruction, Op, UnaryOp, ValueId};

/// Whether a slightly other operand gives only a slightly other result. Anything else must see the rounded value.
fn is_smooth(op: &Op) -> bool {
    match op {
        Op::Unary(op) => {
            !matches!(op, UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Round | UnaryOp::Sign | UnaryOp::IsNan)
        }
        Op::Binary(op) => !op.is_comparison() && !matches!(op, BinaryOp::Rem | BinaryOp::Mod),
        Op::Reduce(_) | Op::Softmax { .. } | Op::Normalize(_) | Op::MatMul { .. } | Op::Conv(_) | Op::Pool(_) => true,
        _ => false,
    }
}

/// For each half of the new program that this pass has rounded: the value before that.
#[derive(Default)]
pub struct Widen(SecondaryMap<ValueId, ValueId>);

impl Rule for Widen {
    fn rewrite(&mut self, rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<Values>> {
        let old = rewriter.old;
        let op = &instruction.op;
        let mut operands = rewriter.operands(instruction)?;
        let dtype = |value: &ValueId| old.ty(*value).dtype();
        let wide = operands.first().and_then(|&first| self.0.get(first).copied());
        let gives_half = instruction.results.first().is_some_and(|result| dtype(result).is_half());
        match (op, wide) {
            (Op::Shape | Op::Cast(DType::F32), Some(wide)) => {
                return Ok(Some(rewriter.builder.push(op.clone(), &[wide], &[])?.into()));
            }
            (_, Some(_)) if op.is_view() => {}
            (Op::Select, _) if operands.iter().any(|&operand| self.0.contains_key(operand)) => {}
            (Op::Concat { .. }, _) if operands.iter().all(|&operand| self.0.contains_key(operand)) => {}
            _ if gives_half && is_smooth(op) => {}
            _ => return Ok(None),
        }
        for (position, (operand, original)) in operands.iter_mut().zip(&instruction.operands).enumerate() {
            let is_weights = position == 1
                && old.constant(*original).is_some_and(|weights| match op {
                    Op::MatMul { .. } => weights.shape().len() == 2,
                    other => matches!(other, Op::Conv(_)),
                });
            if dtype(original).is_half() && !is_weights {
                let known = self.0.get(*operand).copied();
                *operand = known.map_or_else(|| rewriter.builder.apply(Op::Cast(DType::F32), &[*operand]), Ok)?;
            }
        }
        let mut results: Values = rewriter.builder.push(op.clone(), &operands, &[])?.into();
        for (result, original) in results.iter_mut().zip(&instruction.results) {
            rewriter.builder.set_half_type(*result, Some(dtype(original)));
            let rounded = rewriter.builder.apply(Op::Cast(dtype(original)), &[*result])?;
            self.0.insert(rounded, std::mem::replace(result, rounded));
        }
        Ok(Some(results))
    }
}
