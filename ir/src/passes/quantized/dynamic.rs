//! Moves a dynamic quantisation into the one product that reads its bytes. Only the search for the range stays before it.

use slotmap::SecondaryMap;
use smallvec::smallvec;

use crate::passes::rewrite::{Result, Rewriter, Rule};
use crate::program::Values;
use crate::{Instruction, Op, Program, ValueId};

pub struct IntoProducts {
    /// The bytes that a product takes as its left-hand side, with their own zero point.
    multiplied: SecondaryMap<ValueId, ()>,
}

/// The dynamic quantisation whose bytes and zero point are the left-hand side of a product.
fn left_side<'a>(program: &'a Program, product: &Instruction) -> Option<&'a Instruction> {
    let (Op::MatMulInteger { epilogue: None }, &[bytes, _, zero, _]) = (&product.op, &product.operands[..]) else {
        return None;
    };
    let source = program.producer(bytes).filter(|source| source.op == Op::DynamicQuantize)?;
    (source.results[0] == bytes && source.results[2] == zero).then_some(source)
}

impl IntoProducts {
    pub fn new(program: &Program) -> Self {
        let sources = program.instructions().filter_map(|product| left_side(program, product));
        Self { multiplied: sources.map(|source| (source.results[0], ())).collect() }
    }
}

impl Rule for IntoProducts {
    fn rewrite(&mut self, rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<Values>> {
        if instruction.op == Op::DynamicQuantize {
            let bytes = instruction.results[0];
            if !self.multiplied.contains_key(bytes) || rewriter.reads(bytes) != 1 {
                return Ok(None);
            }
            // The `quantize` is left unused, unless the product turns out to be in another region.
            let x = rewriter.map(instruction.operands[0])?;
            let range: Values = rewriter.builder.push(Op::QuantizationRange, &[x], &[])?.into();
            let levels = rewriter.builder.apply(Op::Quantize, &[x, range[0], range[1]])?;
            return Ok(Some(smallvec![levels, range[0], range[1]]));
        }
        let Some(source) = left_side(rewriter.old, instruction) else { return Ok(None) };
        if rewriter.absorbable(source.results[0]).is_none() {
            return Ok(None);
        }
        let mut operands = rewriter.operands(instruction)?;
        operands[0] = rewriter.map(source.operands[0])?;
        operands.push(rewriter.map(source.results[1])?);
        rewriter.credit([instruction, source]);
        Ok(Some(smallvec![rewriter.builder.apply(Op::MatMulQuantizing { epilogue: None }, &operands)?]))
    }
}
