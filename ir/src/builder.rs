//! Makes a program one instruction at a time, typing each as it is added.

use indexmap::IndexSet;
use slotmap::SlotMap;
use smallvec::SmallVec;

use crate::program::{Sources, Value, Values, describe};
use crate::rules::{self, Facts};
use crate::{
    BinaryOp, Constant, Error, Fact, Input, Instruction, InstructionId, Op, Output, Program, Region, RegionId,
    RuleError, Source, Type, UnaryOp, ValueId,
};

/// Makes a [`Program`].
///
/// ```
/// use oarlock_ir::{BinaryOp, Builder, Constant, DType, Type};
///
/// let mut builder = Builder::new();
/// let x = builder.input("x", Type::new(DType::F32, [None, Some(3)]));
/// let offsets = builder.constant(Constant::vector(&[1.0_f32, 2.0, 3.0]));
/// let y = builder.binary(BinaryOp::Add, x, offsets)?;
/// builder.output("y", y);
/// assert_eq!(builder.finish()?.ty(y).to_string(), "f32[?, 3]");
/// # Ok::<(), oarlock_ir::Error>(())
/// ```
#[derive(Debug)]
pub struct Builder {
    program: Program,
    /// The regions that were begun and not ended, innermost last. The root is not among them.
    open: Vec<RegionId>,
    /// Every region but the root, in the order in which they were begun.
    begun: Vec<RegionId>,
    sources: Sources,
    /// How many operands the instructions have, all together.
    operands: usize,
}

/// A state of a [`Builder`] that it can [go back to](Builder::roll_back).
#[derive(Clone, Copy, Debug)]
pub struct Checkpoint {
    /// The region into which instructions went.
    region: RegionId,
    /// How many instructions that region had.
    instructions: usize,
    open_regions: usize,
    begun_regions: usize,
}

impl Default for Builder {
    fn default() -> Self {
        Self::new()
    }
}

impl Builder {
    /// Starts an empty program.
    pub fn new() -> Self {
        let mut regions = SlotMap::with_key();
        let root = regions.insert(Region::default());
        let values = SlotMap::with_key();
        let instructions = SlotMap::with_key();
        let program = Program { values, instructions, regions, root, inputs: Vec::new(), outputs: Vec::new() };
        Self { program, open: Vec::new(), begun: Vec::new(), sources: Sources::new(), operands: 0 }
    }

    /// The program so far, in which to look up types and constants.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Names the nodes that the instructions added from now on come from.
    pub fn set_sources(&mut self, sources: impl IntoIterator<Item = Source>) {
        self.sources = sources.into_iter().collect();
    }

    /// Adds an input.
    pub fn input(&mut self, name: impl Into<String>, ty: Type) -> ValueId {
        self.add_input(name.into(), ty, None)
    }

    /// Adds an input that need not be given.
    pub fn input_with_default(&mut self, name: impl Into<String>, ty: Type, default: Constant) -> ValueId {
        self.add_input(name.into(), ty, Some(default))
    }

    pub(crate) fn add_input(&mut self, name: String, ty: Type, default: Option<Constant>) -> ValueId {
        let value = self.add_parameter(self.program.root, ty);
        self.program.inputs.push(Input { name, value, default });
        value
    }

    fn add_parameter(&mut self, region: RegionId, ty: Type) -> ValueId {
        let value = self.program.values.insert(Value { fact: ty.into(), producer: None });
        self.program.regions[region].parameters.push(value);
        value
    }

    /// Adds an output.
    pub fn output(&mut self, name: impl Into<String>, value: ValueId) {
        self.program.regions[self.program.root].results.push(value);
        self.program.outputs.push(Output { name: name.into(), value });
    }

    /// Adds a constant.
    pub fn constant(&mut self, constant: Constant) -> ValueId {
        let facts = smallvec::smallvec![constant.fact()];
        self.append(Op::Constant(constant), &[], &[], facts)[0]
    }

    /// Adds a function of one value.
    pub fn unary(&mut self, op: UnaryOp, x: ValueId) -> Result<ValueId, Error> {
        self.apply(Op::Unary(op), &[x])
    }

    /// Adds a function of two values.
    pub fn binary(&mut self, op: BinaryOp, a: ValueId, b: ValueId) -> Result<ValueId, Error> {
        self.apply(Op::Binary(op), &[a, b])
    }

    /// Adds an instruction that has one result and no regions.
    pub fn apply(&mut self, op: Op, operands: &[ValueId]) -> Result<ValueId, Error> {
        let name = op.name();
        match *self.push(op, operands, &[])? {
            [only] => Ok(only),
            ref results => Err(Error::Malformed(format!("{name} has {} results, not one", results.len()))),
        }
    }

    /// Adds any instruction, and returns its results.
    ///
    /// Sizes that do not fit are an error in the root region. In another, which may never run, they are left for
    /// the run to report, and the results have no known shape.
    pub fn push(&mut self, op: Op, operands: &[ValueId], regions: &[RegionId]) -> Result<&[ValueId], Error> {
        let known = operands.iter().all(|&value| self.program.values.contains_key(value))
            && regions.iter().all(|&region| self.program.regions.contains_key(region));
        if !known {
            return Err(Error::Malformed(format!("{} uses a value or region of another program", op.name())));
        }
        if self.program.instructions.len() >= Program::MAX_INSTRUCTIONS {
            let limit = Program::MAX_INSTRUCTIONS;
            return Err(Error::Malformed(format!("the program has more than the limit of {limit} instructions")));
        }
        if self.operands + operands.len() > Program::MAX_OPERANDS {
            let limit = Program::MAX_OPERANDS;
            return Err(Error::Malformed(format!("the program has more than the limit of {limit} operands")));
        }
        // The rules count on sizes within the limits, and no rule has seen the type of a parameter.
        let mut parameters = operands.iter().filter(|&&value| self.program.producer(value).is_none());
        let checked = parameters.try_for_each(|&value| rules::check_limits(self.program.ty(value)));
        match checked.and_then(|()| type_results(&self.program, &op, operands, regions, self.open.is_empty())) {
            Ok(facts) => Ok(self.append(op, operands, regions, facts)),
            Err(cause) => Err(Error::Rule { node: describe(&op, &self.sources), cause }),
        }
    }

    fn append(&mut self, op: Op, operands: &[ValueId], regions: &[RegionId], facts: Facts) -> &[ValueId] {
        self.operands += operands.len();
        let Program { values, instructions, regions: all_regions, root, .. } = &mut self.program;
        let inner = regions.iter().flat_map(|&region| &all_regions[region].instructions);
        let effects = inner.fold(op.effects(), |effects, &id| effects | instructions[id].effects);
        let id = instructions.insert_with_key(|id: InstructionId| Instruction {
            op,
            operands: operands.into(),
            results: facts
                .into_iter()
                .map(|fact| values.insert(Value { fact, producer: Some(id) }))
                .collect::<Values>(),
            regions: regions.into(),
            sources: self.sources.clone(),
            effects,
        });
        all_regions[*self.open.last().unwrap_or(root)].instructions.push(id);
        &instructions[id].results
    }

    /// Starts a region, into which instructions go until it is ended, and returns its parameters.
    pub fn begin_region(&mut self, parameters: impl IntoIterator<Item = Type>) -> Result<Vec<ValueId>, Error> {
        if self.open.len() >= Program::MAX_NESTING {
            return Err(Error::Malformed(format!("branches and loops nest more than {} deep", Program::MAX_NESTING)));
        }
        let region = self.program.regions.insert(Region::default());
        self.open.push(region);
        self.begun.push(region);
        Ok(parameters.into_iter().map(|ty| self.add_parameter(region, ty)).collect())
    }

    /// Ends the innermost region, which yields `results`. Give it to an `if` or a `loop` next.
    pub fn end_region(&mut self, results: &[ValueId]) -> Result<RegionId, Error> {
        if !results.iter().all(|&value| self.program.values.contains_key(value)) {
            return Err(Error::Malformed("a region yields a value of another program".into()));
        }
        let region = self.open.pop().ok_or_else(|| Error::Malformed("no region was begun".into()))?;
        self.program.regions[region].results = results.into();
        Ok(region)
    }

    /// Marks the present state, so that what is added from now on can be taken back.
    pub fn checkpoint(&self) -> Checkpoint {
        let region = self.open.last().copied().unwrap_or(self.program.root);
        let instructions = self.program.regions[region].instructions.len();
        Checkpoint { region, instructions, open_regions: self.open.len(), begun_regions: self.begun.len() }
    }

    /// Removes the instructions and regions that were added since a checkpoint. Inputs and outputs stay.
    ///
    /// # Panics
    /// It may, if the region in which the checkpoint was made has been ended, or the builder has gone back further already.
    pub fn roll_back(&mut self, checkpoint: Checkpoint) {
        let program = &mut self.program;
        let mut instructions = program.regions[checkpoint.region].instructions.split_off(checkpoint.instructions);
        let mut values = Vec::new();
        self.open.truncate(checkpoint.open_regions);
        // A slotmap fills the slot that was freed last first. Freeing from the highest down keeps it in order of addition.
        for id in self.begun.drain(checkpoint.begun_regions..).rev() {
            let region = program.regions.remove(id).unwrap_or_default();
            instructions.extend(region.instructions);
            values.extend(region.parameters);
        }
        instructions.sort_unstable();
        for instruction in instructions.into_iter().rev().filter_map(|id| program.instructions.remove(id)) {
            self.operands -= instruction.operands.len();
            values.extend(instruction.results);
        }
        values.sort_unstable();
        for value in values.into_iter().rev() {
            program.values.remove(value);
        }
    }

    /// Returns the program, once it has passed the [verifier](crate::verify).
    pub fn finish(self) -> Result<Program, Error> {
        if !self.open.is_empty() {
            return Err(Error::Malformed("a region was begun and not ended".into()));
        }
        crate::verify(&self.program).map_err(|faults| Error::Malformed(faults.to_string()))?;
        Ok(self.program)
    }

    /// For passes, which are trusted outside debug builds.
    pub(crate) fn finish_trusted(self) -> Result<Program, Error> {
        if cfg!(debug_assertions) { self.finish() } else { Ok(self.program) }
    }

    /// Adds nodes to those that the next instructions come from, leaving out any that are there already.
    pub(crate) fn add_sources<'a>(&mut self, sources: impl IntoIterator<Item = &'a Source>) {
        let all: IndexSet<_> = self.sources.drain(..).chain(sources.into_iter().cloned()).collect();
        self.sources = all.into_iter().take(Instruction::MOST_SOURCES).collect();
    }
}

/// The facts of an instruction's results. Unless it is certain to run, a size fault only makes them vague.
pub(crate) fn type_results(
    program: &Program,
    op: &Op,
    operands: &[ValueId],
    regions: &[RegionId],
    certain_to_run: bool,
) -> Result<Facts, RuleError> {
    let infer = |facts: &[&Fact]| match op {
        Op::If | Op::Loop => rules::infer_control(program, op, facts, regions),
        _ if regions.is_empty() => rules::infer_inline(op, facts),
        _ => Err(RuleError::Type(format!("{} has no regions", op.name()))),
    };
    let facts: SmallVec<[&Fact; 4]> = operands.iter().map(|&value| program.fact(value)).collect();
    match infer(&facts) {
        Err(RuleError::Size(_)) if !certain_to_run => {
            let vague: Vec<Fact> = facts.iter().map(|fact| Type::unranked(fact.dtype()).into()).collect();
            infer(&vague.iter().collect::<Vec<_>>())
        }
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    #[test]
    fn one_instruction_past_the_limit_is_refused() {
        let mut builder = Builder::new();
        let x = builder.input("x", Type::fixed(DType::F32, &[1]));
        for _ in 0..Program::MAX_INSTRUCTIONS {
            builder.binary(BinaryOp::Add, x, x).unwrap();
        }
        let failure = builder.binary(BinaryOp::Add, x, x).unwrap_err().to_string();
        assert_eq!(failure, "the program has more than the limit of 1024 instructions");
    }

    #[test]
    fn rolling_back_leaves_no_trace_and_keeps_the_order_of_instructions() {
        let mut builder = Builder::new();
        let x = builder.input("x", Type::fixed(DType::F32, &[1]));
        let kept = builder.unary(UnaryOp::Neg, x).unwrap();
        let checkpoint = builder.checkpoint();
        builder.begin_region([Type::fixed(DType::F32, &[])]).unwrap();
        let ended = builder.unary(UnaryOp::Abs, kept).unwrap();
        builder.end_region(&[ended]).unwrap();
        let dropped = builder.unary(UnaryOp::Abs, kept).unwrap();
        builder.begin_region([]).unwrap();
        builder.unary(UnaryOp::Abs, dropped).unwrap();
        builder.roll_back(checkpoint);

        assert!(builder.unary(UnaryOp::Abs, dropped).is_err());
        let sine = builder.unary(UnaryOp::Sin, kept).unwrap();
        builder.unary(UnaryOp::Cos, sine).unwrap();
        let program = builder.finish().unwrap();
        assert!(program.instructions().map(|instruction| instruction.op().name()).eq(["neg", "sin", "cos"]));
    }

    #[test]
    fn one_operand_past_the_limit_is_refused() {
        let mut builder = Builder::new();
        let x = builder.input("x", Type::fixed(DType::F32, &[1]));
        builder.apply(Op::Concat { axis: 0 }, &[x; Program::MAX_OPERANDS]).unwrap();
        assert!(builder.unary(UnaryOp::Neg, x).unwrap_err().to_string().contains("limit of 4096 operands"));
    }

    #[test]
    fn no_rule_is_given_a_type_beyond_the_limits() {
        let mut builder = Builder::new();
        let wide = builder.input("wide", Type::fixed(DType::Char, &[usize::MAX]));
        assert!(builder.apply(Op::Text(crate::Text::Upper), &[wide]).unwrap_err().to_string().contains("addressed"));

        let deep = builder.input("deep", Type::fixed(DType::F32, &[1; Type::MAX_RANK]));
        let counters = [DType::I64, DType::Bool].map(|dtype| Type::fixed(dtype, &[]));
        let limits = counters.clone().map(|ty| builder.input(ty.to_string(), ty));
        builder.begin_region(counters).unwrap();
        let body = builder.end_region(&[limits[1], deep]).unwrap();
        assert!(builder.push(Op::Loop, &limits, &[body]).unwrap_err().to_string().contains("a rank of 33"));
    }
}
