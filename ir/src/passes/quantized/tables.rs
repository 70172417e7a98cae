//! Replaces any function from a byte to a byte by a table of its 256 results.
//!
//! A quantised activation is several element-wise steps, often with further quantisations between them. The table comes from
//! running those very instructions on every byte, so it gives just what they would.

use indexmap::IndexMap;
use slotmap::SecondaryMap;
use smallvec::{SmallVec, smallvec};

use crate::passes::Evaluator;
use crate::passes::rewrite::{Result, Rewriter, Rule};
use crate::program::Values;
use crate::{Constant, Instruction, Op, Program, ValueId};

/// No activation is spelled in a longer chain of steps.
const MOST_STEPS: usize = 24;

/// Says that each element of a value follows from the same element of one tensor of bytes.
#[derive(Clone, Copy)]
struct Origin {
    bytes: ValueId,
    /// The longest chain of instructions between the two.
    steps: usize,
}

pub struct Tables<'a> {
    evaluator: &'a Evaluator<'a>,
    origins: SecondaryMap<ValueId, Origin>,
}

fn single_constant(program: &Program, value: ValueId) -> Option<&Constant> {
    program.constant(value).filter(|constant| constant.shape().is_empty())
}

impl<'a> Tables<'a> {
    pub fn new(evaluator: &'a Evaluator<'a>) -> Self {
        Self { evaluator, origins: SecondaryMap::new() }
    }

    fn origin(&self, program: &Program, instruction: &Instruction) -> Option<Origin> {
        if !instruction.op.is_elementwise() {
            return None;
        }
        let of_operand = |&value: &ValueId| {
            let own = program.ty(value).dtype().is_byte().then_some(Origin { bytes: value, steps: 0 });
            self.origins.get(value).copied().or(own)
        };
        let tensors = instruction.operands.iter().filter(|&&operand| single_constant(program, operand).is_none());
        let origins = tensors.map(of_operand).collect::<Option<SmallVec<[Origin; 3]>>>()?;
        let steps = origins.iter().map(|origin| origin.steps + 1).max()?;
        let bytes = origins[0].bytes;
        (steps <= MOST_STEPS && origins.iter().all(|origin| origin.bytes == bytes)).then_some(Origin { bytes, steps })
    }

    /// A value for every byte of its origin. `known` holds the origin's own, and gains those on the way.
    fn evaluate(&self, program: &Program, value: ValueId, known: &mut IndexMap<ValueId, Constant>) -> Option<Constant> {
        if let Some(constant) = known.get(&value).or(single_constant(program, value)) {
            return Some(constant.clone());
        }
        let instruction = program.producer(value)?;
        let operands = instruction.operands.iter().map(|&operand| self.evaluate(program, operand, known));
        let result = (self.evaluator)(&instruction.op, &operands.collect::<Option<Vec<_>>>()?)?.pop()?;
        known.insert(value, result.clone());
        Some(result)
    }
}

impl Rule for Tables<'_> {
    fn rewrite(&mut self, rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<Values>> {
        let program = rewriter.old;
        let Some(origin) = self.origin(program, instruction) else { return Ok(None) };
        let result = instruction.results[0];
        self.origins.insert(result, origin);
        if instruction.op != Op::Quantize {
            return Ok(None);
        }
        // A negative index counts from the end, so in this order the table suits `i8` too.
        let every: [u8; 256] = std::array::from_fn(|byte| byte as u8);
        let every = Constant::from_bytes(program.ty(origin.bytes).dtype(), &[every.len()], &every)?;
        let mut known = IndexMap::from([(origin.bytes, every)]);
        let Some(table) = self.evaluate(program, result, &mut known) else { return Ok(None) };

        // The steps that compute name it better than the conversions round them.
        let mut steps = Vec::from_iter(known.keys().skip(1).filter_map(|&value| program.producer(value)));
        steps.sort_by_key(|step| matches!(step.op, Op::Quantize | Op::Dequantize));
        rewriter.credit(steps);
        let table = rewriter.builder.constant(table);
        Ok(Some(smallvec![rewriter.builder.apply(Op::Gather { axis: 0 }, &[table, rewriter.map(origin.bytes)?])?]))
    }
}
