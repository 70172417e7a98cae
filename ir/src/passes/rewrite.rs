//! The frame that every pass works in: it reads one program and builds another, so types are inferred afresh.

use slotmap::SecondaryMap;

use crate::program::Values;
use crate::{Builder, Constant, Effects, Error, Fact, Input, Instruction, Op, Program, RegionId, Type, ValueId};

pub type Result<T> = std::result::Result<T, Error>;

/// What a pass does to each live instruction.
pub trait Rule {
    /// Builds whatever replaces an instruction of the old program and returns its results, or `None` to keep it.
    fn rewrite(&mut self, rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<Values>>;

    /// The new program's value for an input of the old.
    fn input(&mut self, builder: &mut Builder, input: &Input, ty: &Type) -> ValueId {
        builder.add_input(input.name.clone(), ty.clone(), input.default.clone())
    }

    /// Called before the instructions of a branch or a loop's body.
    fn enter_region(&mut self) {}

    /// Called after them. Values that were built since are no longer in scope.
    fn leave_region(&mut self) {}
}

/// A rule that replaces single results, and keeps no state.
pub struct Each<F>(pub F);

impl<F: FnMut(&mut Rewriter<'_>, &Instruction) -> Result<Option<ValueId>>> Rule for Each<F> {
    fn rewrite(&mut self, rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<Values>> {
        Ok(self.0(rewriter, instruction)?.map(|value| smallvec::smallvec![value]))
    }
}

pub struct Rewriter<'a> {
    pub old: &'a Program,
    pub builder: Builder,
    reads: SecondaryMap<ValueId, usize>,
    mapped: SecondaryMap<ValueId, ValueId>,
    /// For each old result, the region that defines it.
    homes: SecondaryMap<ValueId, RegionId>,
    region: RegionId,
}

/// Copies the live instructions of a program through a rule. What the rule leaves unused goes in the next pass.
pub fn rewrite(old: &Program, rule: &mut impl Rule) -> Result<Program> {
    let mapped = SecondaryMap::with_capacity(old.values.len());
    let homes = SecondaryMap::with_capacity(old.values.len());
    let mut rewriter =
        Rewriter { old, builder: Builder::new(), reads: old.count_reads(), mapped, homes, region: old.root };
    for input in old.inputs() {
        rewriter.builder.set_sources([]);
        let value = rule.input(&mut rewriter.builder, input, old.ty(input.value));
        rewriter.mapped.insert(input.value, value);
    }
    rewriter.copy_instructions(old.root, rule)?;
    for output in old.outputs() {
        rewriter.builder.output(&*output.name, rewriter.mapped[output.value]);
    }
    rewriter.builder.finish_trusted()
}

impl<'a> Rewriter<'a> {
    /// The new value of an old one.
    pub fn map(&self, value: ValueId) -> ValueId {
        self.mapped[value]
    }

    /// The new values of an old instruction's operands.
    pub fn operands(&self, instruction: &Instruction) -> Values {
        instruction.operands.iter().map(|&value| self.mapped[value]).collect()
    }

    /// The new program so far.
    pub fn new_program(&self) -> &Program {
        self.builder.program()
    }

    /// How many times an old value's elements are read.
    pub fn reads(&self, value: ValueId) -> usize {
        self.reads.get(value).copied().unwrap_or(0)
    }

    /// Whether the current region defines an old value. Work is never moved into another, which may repeat it.
    pub fn is_local(&self, value: ValueId) -> bool {
        self.homes.get(value) == Some(&self.region)
    }

    /// The producer of an old value that is local and read only once, so that its reader may absorb it.
    pub fn absorbable(&self, value: ValueId) -> Option<&'a Instruction> {
        if self.reads(value) == 1 && self.is_local(value) { self.old.producer(value) } else { None }
    }

    /// Makes what is built next come from the nodes of these instructions, the first of which names it.
    pub fn credit<'b>(&mut self, instructions: impl IntoIterator<Item = &'b Instruction>) {
        self.builder.set_sources([]);
        self.builder.add_sources(instructions.into_iter().flat_map(Instruction::sources));
    }

    pub fn number(&mut self, value: f32) -> ValueId {
        self.builder.constant(Constant::scalar(value))
    }

    pub fn ints(&mut self, values: impl IntoIterator<Item = usize>) -> ValueId {
        self.builder.constant(Constant::vector(&values.into_iter().map(|value| value as i64).collect::<Vec<_>>()))
    }

    fn copy_instructions(&mut self, region: RegionId, rule: &mut impl Rule) -> Result<()> {
        let old = self.old;
        let outer = std::mem::replace(&mut self.region, region);
        for instruction in old.region(region).instructions.iter().map(|&id| old.instruction(id)) {
            if !instruction.effects.contains(Effects::ORDERED)
                && !instruction.results.iter().any(|&value| self.reads.contains_key(value))
            {
                continue;
            }
            self.builder.set_sources(instruction.sources.iter().cloned());
            let replaced = match &instruction.op {
                Op::If => self.inline_known_branch(instruction, rule)?,
                Op::Loop => None,
                _ => rule.rewrite(self, instruction)?,
            };
            let results = replaced.map_or_else(|| self.copy(instruction, rule), Ok)?;
            self.mapped.extend(instruction.results.iter().copied().zip(results));
            self.homes.extend(instruction.results.iter().map(|&value| (value, region)));
        }
        self.region = outer;
        Ok(())
    }

    fn inline_known_branch(&mut self, instruction: &Instruction, rule: &mut impl Rule) -> Result<Option<Values>> {
        let Some(condition) = self.new_program().fact(self.map(instruction.operands[0])).scalar() else {
            return Ok(None);
        };
        let taken = instruction.regions[usize::from(condition.to_i64() == 0)];
        self.copy_instructions(taken, rule)?;
        Ok(Some(self.old.region(taken).results.iter().map(|&value| self.map(value)).collect()))
    }

    fn copy(&mut self, instruction: &Instruction, rule: &mut impl Rule) -> Result<Values> {
        let old = self.old;
        let operands = self.operands(instruction);
        let mut regions = smallvec::SmallVec::<[RegionId; 2]>::new();
        for &id in &instruction.regions {
            let types = if instruction.op == Op::Loop { self.loop_parameters(id, &operands[2..]) } else { Vec::new() };
            let parameters = self.builder.begin_region(types)?;
            self.mapped.extend(old.region(id).parameters.iter().copied().zip(parameters));
            rule.enter_region();
            self.copy_instructions(id, rule)?;
            rule.leave_region();
            let results: Values = old.region(id).results.iter().map(|&value| self.map(value)).collect();
            regions.push(self.builder.end_region(&results)?);
        }
        self.builder.set_sources(instruction.sources.iter().cloned());
        Ok(self.builder.push(instruction.op.clone(), &operands, &regions)?.into())
    }

    /// The narrowest types that hold on every trip: those of the initial values, widened until the body keeps them.
    fn loop_parameters(&self, body: RegionId, initial: &[ValueId]) -> Vec<Type> {
        const MOST_ROUNDS: usize = 8;
        let old = self.old;
        let new = self.new_program();
        let parameters = &old.region(body).parameters;
        let captures: Vec<(ValueId, Fact)> = old
            .captures(body)
            .into_iter()
            .filter_map(|value| Some((value, new.fact(*self.mapped.get(value)?).clone())))
            .collect();
        let own = [Type::fixed(crate::DType::I64, &[]), Type::fixed(crate::DType::Bool, &[])];
        let mut types: Vec<Type> = own.into_iter().chain(initial.iter().map(|&value| new.ty(value).clone())).collect();
        for _ in 0..MOST_ROUNDS {
            let given = parameters.iter().copied().zip(types.iter().cloned().map(Fact::from));
            let yielded = old.infer_region(body, given.chain(captures.iter().cloned()));
            if types[2..].iter().zip(&yielded[1..]).all(|(ty, next)| ty.covers(next.ty())) {
                return types;
            }
            types[2..].iter_mut().zip(&yielded[1..]).for_each(|(ty, next)| *ty = ty.join(next.ty()));
        }
        types[2..].iter_mut().for_each(|ty| *ty = Type::unranked(ty.dtype()));
        types
    }
}
