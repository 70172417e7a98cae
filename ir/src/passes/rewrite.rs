//! The frame of the passes that read one program and build another, in which types are inferred afresh.

use slotmap::SecondaryMap;

use crate::program::Values;
use crate::{Builder, Constant, Error, Fact, Input, Instruction, Op, Program, RegionId, Type, ValueId};

pub type Result<T> = std::result::Result<T, Error>;

/// What a [`rewrite`] does to each live instruction.
pub trait Rule {
    /// Builds whatever replaces an instruction of the old program, and returns a value of the new program for each of its
    /// results. `None` keeps the instruction. An `if` or a `loop` is not offered, but all that is in its regions is.
    fn rewrite(&mut self, rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<Values>>;

    /// The new program's value for an input of the old. By default it is the same input.
    fn input(&mut self, builder: &mut Builder, input: &Input, ty: &Type) -> ValueId {
        builder.add_input(input.name.clone(), ty.clone(), input.default.clone())
    }

    /// Called before the instructions of a branch or a loop's body, which is `region` of the old program.
    fn enter_region(&mut self, _rewriter: &Rewriter<'_>, _region: RegionId) {}

    /// Called after the instructions of a branch or a loop's body. Values that were built in it are no longer in scope.
    fn leave_region(&mut self) {}
}

/// A rule that replaces single results, and takes no notice of regions.
pub(super) struct Each<F>(pub F);

impl<F: FnMut(&mut Rewriter<'_>, &Instruction) -> Result<Option<ValueId>>> Rule for Each<F> {
    fn rewrite(&mut self, rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<Values>> {
        Ok(self.0(rewriter, instruction)?.map(|value| smallvec::smallvec![value]))
    }
}

/// What a [`Rule`] works with. The two programs have ids of their own, and [`map`](Self::map) leads from the old to the new.
#[derive(Debug)]
pub struct Rewriter<'a> {
    /// The program that is read.
    pub old: &'a Program,
    /// Makes the new program. What it adds comes from the nodes of the instruction in hand, unless others are
    /// [credited](Self::credit).
    pub builder: Builder,
    reads: SecondaryMap<ValueId, usize>,
    mapped: SecondaryMap<ValueId, ValueId>,
    /// For each old result, the region that defines it.
    homes: SecondaryMap<ValueId, RegionId>,
    /// The new values that replace an old one. They are listed only if some old ones have half types.
    replacements: SecondaryMap<ValueId, ()>,
    region: RegionId,
}

/// Copies the live instructions of a program through a rule, in order, and verifies the outcome. What the rule leaves
/// unused goes in the next pass.
pub fn rewrite(old: &Program, rule: &mut impl Rule) -> Result<Program> {
    copy_program(old, rule)?.finish()
}

/// Does a [`rewrite`] with a closure, which replaces an instruction that has one result or returns `None` to keep it.
///
/// ```
/// use oarlock_ir::passes::{self, Matcher};
/// use oarlock_ir::{Program, UnaryOp};
///
/// let program = Program::parse("oarlock 1\ninput %x: f32[4]\n%n = neg %x\n%y = abs %n\noutput %y")?;
/// let rewritten = passes::rewrite_each(&program, |rewriter, instruction| {
///     let mut matcher = Matcher::new(rewriter.old);
///     let negated = instruction.results().first().and_then(|&y| matcher.unary(UnaryOp::Abs, y));
///     let Some(x) = negated.and_then(|negated| matcher.unary(UnaryOp::Neg, negated)) else { return Ok(None) };
///     rewriter.credit(matcher.seen().iter().copied());
///     rewriter.builder.unary(UnaryOp::Abs, rewriter.map(x)?).map(Some)
/// })?;
/// assert_eq!(passes::remove_dead_code(&rewritten)?.instructions().len(), 1);
/// # Ok::<(), oarlock_ir::Error>(())
/// ```
pub fn rewrite_each(
    old: &Program,
    rule: impl FnMut(&mut Rewriter<'_>, &Instruction) -> Result<Option<ValueId>>,
) -> Result<Program> {
    rewrite(old, &mut Each(rule))
}

/// Does a [`rewrite`] for one of this crate's rules, whose outcome is verified only in debug builds.
pub(super) fn rewrite_trusted(old: &Program, rule: &mut impl Rule) -> Result<Program> {
    copy_program(old, rule)?.finish_trusted()
}

fn copy_program(old: &Program, rule: &mut impl Rule) -> Result<Builder> {
    let mapped = SecondaryMap::with_capacity(old.values.len());
    let homes = SecondaryMap::with_capacity(old.values.len());
    let mut rewriter = Rewriter {
        old,
        builder: Builder::new(),
        reads: old.count_reads(),
        mapped,
        homes,
        replacements: SecondaryMap::new(),
        region: old.root,
    };
    for input in old.inputs() {
        rewriter.builder.set_sources([]);
        let value = rule.input(&mut rewriter.builder, input, old.ty(input.value));
        rewriter.new_program().check(value, format_args!("what replaces input {:?}", input.name))?;
        rewriter.mapped.insert(input.value, value);
    }
    rewriter.copy_instructions(old.root, rule)?;
    for output in old.outputs() {
        rewriter.builder.output(&*output.name, rewriter.map(output.value)?);
    }
    Ok(rewriter.builder)
}

impl<'a> Rewriter<'a> {
    /// The new value of an old one, which must be live and come before the instruction in hand.
    pub fn map(&self, value: ValueId) -> Result<ValueId> {
        if let Some(&new) = self.mapped.get(value) {
            return Ok(new);
        }
        self.old.check(value, "the value to map")?;
        Err(Error::Malformed("the value to map is dead, or the rewrite has not reached it yet".into()))
    }

    /// The new values of an old instruction's operands.
    pub fn operands(&self, instruction: &Instruction) -> Result<Values> {
        self.map_all(&instruction.operands)
    }

    /// The new values of several old ones.
    pub fn map_all(&self, values: &[ValueId]) -> Result<Values> {
        let mut mapped = Values::with_capacity(values.len());
        for &value in values {
            mapped.push(self.map(value)?);
        }
        Ok(mapped)
    }

    /// The new program so far.
    pub fn new_program(&self) -> &Program {
        self.builder.program()
    }

    /// How many times an old value's elements are read.
    ///
    /// # Panics
    /// If the value is not the old program's.
    pub fn reads(&self, value: ValueId) -> usize {
        assert!(self.old.contains(value), "{value:?} does not belong to the old program");
        self.reads.get(value).copied().unwrap_or(0)
    }

    /// Whether the current region defines an old value. Work is never moved into another, which may repeat it.
    ///
    /// # Panics
    /// If the value is not the old program's.
    pub fn is_local(&self, value: ValueId) -> bool {
        assert!(self.old.contains(value), "{value:?} does not belong to the old program");
        self.homes.get(value) == Some(&self.region)
    }

    /// The producer of an old value that is local, read only once and free of effects, so that its reader may absorb it.
    pub fn absorbable(&self, value: ValueId) -> Option<&'a Instruction> {
        let producer = self.old.producer(value).filter(|producer| producer.effects.is_empty())?;
        (self.reads(value) == 1 && self.is_local(value)).then_some(producer)
    }

    /// Makes what is built next come from the nodes of these instructions, the first of which names it.
    pub fn credit<'b>(&mut self, instructions: impl IntoIterator<Item = &'b Instruction>) {
        self.builder.set_sources([]);
        self.builder.add_sources(instructions.into_iter().flat_map(Instruction::sources));
    }

    /// Adds an `f32` constant with no axes.
    pub fn number(&mut self, value: f32) -> ValueId {
        self.builder.constant(Constant::scalar(value))
    }

    /// Adds a vector of `i64`, such as a shape or a list of axes.
    pub fn ints(&mut self, values: impl IntoIterator<Item = usize>) -> ValueId {
        self.builder.constant(Constant::vector(&values.into_iter().map(|value| value as i64).collect::<Vec<_>>()))
    }

    fn copy_instructions(&mut self, region: RegionId, rule: &mut impl Rule) -> Result<()> {
        let old = self.old;
        let outer = std::mem::replace(&mut self.region, region);
        for instruction in old.region(region).instructions().iter().map(|&id| old.instruction(id)) {
            if !instruction.effects.must_run()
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
            self.check_replacement(instruction, &results)?;
            self.carry_half_types(instruction, &results);
            self.mapped.extend(instruction.results.iter().copied().zip(results));
            self.homes.extend(instruction.results.iter().map(|&value| (value, region)));
        }
        self.region = outer;
        Ok(())
    }

    /// Gives the values that replace an instruction's results the [half types](Program::half_type) of those. So it does for what
    /// they are new views of, since a later pass may cancel a view. A value that comes to stand for arithmetic which the model
    /// does in `f32` loses its own.
    fn carry_half_types(&mut self, instruction: &Instruction, results: &[ValueId]) {
        if self.old.half_types.is_empty() {
            return;
        }
        let computes = !instruction.op.is_view() && !matches!(instruction.op, Op::Cast(_));
        for (&old, &new) in instruction.results.iter().zip(results) {
            let half_type = self.old.half_type(old);
            if half_type.is_none() {
                if self.replacements.insert(new, ()).is_some() && computes {
                    self.builder.set_half_type(new, None);
                }
                continue;
            }
            let mut next = Some(new);
            while let Some(value) = next.filter(|&value| self.replacements.insert(value, ()).is_none()) {
                self.builder.set_half_type(value, half_type);
                next = self.new_program().producer(value).filter(|view| view.op.is_view()).map(|view| view.operands[0]);
            }
        }
    }

    fn check_replacement(&self, instruction: &Instruction, results: &[ValueId]) -> Result<()> {
        let node = std::fmt::from_fn(|f| f.write_str(&instruction.describe()));
        let count = instruction.results.len();
        if results.len() != count {
            return Err(Error::Malformed(format!("{node} has {count} results, but {} replace them", results.len())));
        }
        results.iter().try_for_each(|&value| self.new_program().check(value, format_args!("what replaces {node}")))
    }

    fn inline_known_branch(&mut self, instruction: &Instruction, rule: &mut impl Rule) -> Result<Option<Values>> {
        let Some(condition) = self.new_program().fact(self.map(instruction.operands[0])?).scalar() else {
            return Ok(None);
        };
        let taken = instruction.regions[usize::from(condition.to_i64() == 0)];
        self.copy_instructions(taken, rule)?;
        self.map_all(&self.old.region(taken).results).map(Some)
    }

    fn copy(&mut self, instruction: &Instruction, rule: &mut impl Rule) -> Result<Values> {
        let old = self.old;
        let operands = self.operands(instruction)?;
        let mut regions = smallvec::SmallVec::<[RegionId; 2]>::new();
        for &id in &instruction.regions {
            let types = if instruction.op == Op::Loop { self.loop_parameters(id, &operands[2..]) } else { Vec::new() };
            let parameters = self.builder.begin_region(types)?;
            self.mapped.extend(old.region(id).parameters.iter().copied().zip(parameters));
            rule.enter_region(self, id);
            self.copy_instructions(id, rule)?;
            rule.leave_region();
            let results = self.map_all(&old.region(id).results)?;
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
        types[2..].iter_mut().for_each(|ty| *ty = ty.without_shape());
        types
    }
}
