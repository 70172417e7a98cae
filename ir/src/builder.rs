//! Makes a program one instruction at a time, typing each as it is added.

use smallvec::SmallVec;

use crate::program::{Sources, Value, describe, distinct_sources};
use crate::rules::{self, Facts};
use crate::{
    BinaryOp, Constant, Effects, Error, Fact, Input, Instruction, InstructionId, Op, Output, Program, Region, RegionId,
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
    sources: Sources,
    /// Set if it builds for [`Editor::insert`](crate::Editor::insert), and not at the end of the root.
    insertion: Option<Insertion>,
}

/// Instructions that are on their way into the middle of a program.
#[derive(Debug)]
struct Insertion {
    /// Those that are in no new region, in order.
    instructions: Vec<InstructionId>,
    /// How many regions lie around the one that they will go into.
    depth: usize,
    /// How many slots for instructions the program had before.
    instruction_slots: usize,
    /// How many slots for regions it had.
    region_slots: usize,
    /// How many inputs it had.
    inputs: usize,
    /// How many outputs it had.
    outputs: usize,
}

/// What a builder has made for an editor.
pub(crate) struct Inserted {
    /// The instructions that are in no new region, in order.
    pub instructions: Vec<InstructionId>,
    pub regions: Vec<RegionId>,
}

/// A state of a [`Builder`] that it can [go back to](Builder::roll_back).
#[derive(Clone, Copy, Debug)]
pub struct Checkpoint {
    /// The innermost open region, or else the root.
    region: RegionId,
    /// How many instructions had gone into it.
    instructions: usize,
    open_regions: usize,
    instruction_slots: usize,
    region_slots: usize,
}

impl Default for Builder {
    fn default() -> Self {
        Self::new()
    }
}

impl Builder {
    /// Starts an empty program.
    pub fn new() -> Self {
        Self { program: Program::empty(), open: Vec::new(), sources: Sources::new(), insertion: None }
    }

    /// A builder whose instructions get no place in the program. They are for a region that has `depth` others around it.
    pub(crate) fn inserting(program: Program, depth: usize, sources: Sources) -> Self {
        let insertion = Insertion {
            instructions: Vec::new(),
            depth,
            instruction_slots: program.instructions.slot_count(),
            region_slots: program.regions.slot_count(),
            inputs: program.inputs.len(),
            outputs: program.outputs.len(),
        };
        Self { program, open: Vec::new(), sources, insertion: Some(insertion) }
    }

    /// What an [inserting](Self::inserting) builder has made, unless it has done more than an insertion may.
    pub(crate) fn inserted(&self) -> Result<Inserted, Error> {
        self.check_ended()?;
        let insertion = self.insertion.as_ref().expect("only an editor asks");
        if (insertion.inputs, insertion.outputs) != (self.program.inputs.len(), self.program.outputs.len()) {
            return Err(Error::Edit("an insertion cannot add inputs or outputs".into()));
        }
        let regions = self.program.regions.ids_from(insertion.region_slots);
        Ok(Inserted { instructions: insertion.instructions.clone(), regions })
    }

    /// Gives back the program of an [inserting](Self::inserting) builder, with the inputs and outputs that it came with.
    pub(crate) fn take_program(&mut self) -> Program {
        let mut program = std::mem::replace(&mut self.program, Program::placeholder());
        let insertion = self.insertion.as_ref().expect("only an editor asks");
        let root = &mut program.regions[program.root];
        root.parameters.drain(insertion.inputs..).for_each(|input| _ = program.values.remove(input));
        root.results.truncate(insertion.outputs);
        program.inputs.truncate(insertion.inputs);
        program.outputs.truncate(insertion.outputs);
        program
    }

    /// How many regions lie around the one into which instructions go.
    fn depth(&self) -> usize {
        self.open.len() + self.insertion.as_ref().map_or(0, |insertion| insertion.depth)
    }

    /// The list into which instructions go.
    fn current_list(&mut self) -> &mut Vec<InstructionId> {
        match (self.open.last(), &mut self.insertion) {
            (None, Some(insertion)) => &mut insertion.instructions,
            (open, _) => self.program.regions[*open.unwrap_or(&self.program.root)].instructions.list(),
        }
    }

    /// The program so far, in which to look up types and constants.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Gives a value a [half type](Program::half_type) or none. Only an `f32` gets one, and only one of 16 bits.
    pub fn set_half_type(&mut self, value: ValueId, half_type: Option<crate::DType>) {
        let is_wide = self.program.contains(value) && self.program.ty(value).dtype() == crate::DType::F32;
        match half_type {
            Some(dtype) if is_wide && dtype.is_half() => self.program.half_types.insert(value, dtype),
            _ => self.program.half_types.remove(value),
        };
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
        let value = self.program.values.insert(self.program.stamp(), Value { fact: ty.into(), producer: None });
        self.program.regions[region].parameters.push(value);
        value
    }

    /// Adds an output. If the value is not this program's, [`finish`](Self::finish) fails.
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
    pub fn apply(&mut self, op: impl Into<Op>, operands: &[ValueId]) -> Result<ValueId, Error> {
        let op = op.into();
        let facts = self.type_new(&op, operands, &[])?;
        if facts.len() != 1 {
            return Err(Error::Malformed(format!("{} has {} results, not one", op.label(), facts.len())));
        }
        Ok(self.append(op, operands, &[], facts)[0])
    }

    /// Adds any instruction, and returns its results.
    ///
    /// Sizes that do not fit are an error in the root region. In another, which may never run, they are left for
    /// the run to report, and the results have no known shape.
    pub fn push(&mut self, op: impl Into<Op>, operands: &[ValueId], regions: &[RegionId]) -> Result<&[ValueId], Error> {
        let op = op.into();
        let facts = self.type_new(&op, operands, regions)?;
        Ok(self.append(op, operands, regions, facts))
    }

    /// The facts of the results of an instruction, if it can be added.
    fn type_new(&self, op: &Op, operands: &[ValueId], regions: &[RegionId]) -> Result<Facts, Error> {
        self.program.check_operands(op, operands)?;
        for (position, &region) in regions.iter().enumerate() {
            self.program.check(region, format_args!("region {position} of {}", op.label()))?;
        }
        if self.program.instructions.len() >= Program::MAX_INSTRUCTIONS {
            let limit = Program::MAX_INSTRUCTIONS;
            return Err(Error::Malformed(format!("the program has more than the limit of {limit} instructions")));
        }
        type_results(&self.program, op, operands, regions, self.depth() == 0)
            .map_err(|cause| Error::Rule { node: describe(op, &self.sources), cause })
    }

    fn append(&mut self, op: Op, operands: &[ValueId], regions: &[RegionId], facts: Facts) -> &[ValueId] {
        let program = &mut self.program;
        let stamp = program.stamp();
        let id = program.instructions.next_id(stamp);
        let effects = effects_of(program, &op, regions);
        let results = facts.into_iter().map(|fact| program.values.insert(stamp, Value { fact, producer: Some(id) }));
        let instruction = Instruction {
            op,
            operands: operands.into(),
            results: results.collect(),
            regions: regions.into(),
            sources: self.sources.clone(),
            effects,
        };
        program.instructions.insert(stamp, instruction);
        program.operand_count += operands.len();
        self.current_list().push(id);
        &self.program.instructions[id].results
    }

    /// Starts a region, into which instructions go until it is ended, and returns its parameters.
    pub fn begin_region(&mut self, parameters: impl IntoIterator<Item = Type>) -> Result<Vec<ValueId>, Error> {
        if self.depth() >= Program::MAX_NESTING {
            return Err(Error::Malformed(format!("branches and loops nest more than {} deep", Program::MAX_NESTING)));
        }
        let region = self.program.regions.insert(self.program.stamp(), Region::default());
        self.open.push(region);
        Ok(parameters.into_iter().map(|ty| self.add_parameter(region, ty)).collect())
    }

    /// Ends the innermost region, which yields `results`. Give it to an `if` or a `loop` next.
    pub fn end_region(&mut self, results: &[ValueId]) -> Result<RegionId, Error> {
        for (position, &value) in results.iter().enumerate() {
            self.program.check(value, format_args!("result {position} of a region"))?;
        }
        let region = self.open.pop().ok_or_else(|| Error::Malformed("no region was begun".into()))?;
        self.program.regions[region].results = results.into();
        Ok(region)
    }

    /// Marks the present state, so that what is added from now on can be taken back.
    pub fn checkpoint(&self) -> Checkpoint {
        let region = self.open.last().copied().unwrap_or(self.program.root);
        let instructions = match &self.insertion {
            Some(insertion) if self.open.is_empty() => insertion.instructions.len(),
            _ => self.program.region(region).instructions().len(),
        };
        Checkpoint {
            region,
            instructions,
            open_regions: self.open.len(),
            instruction_slots: self.program.instructions.slot_count(),
            region_slots: self.program.regions.slot_count(),
        }
    }

    /// Removes the instructions and regions that were added since a checkpoint. Inputs and outputs stay.
    ///
    /// # Panics
    /// If the checkpoint is another builder's, or the region in which it was made has been ended. It may also if the builder
    /// has gone back further already.
    pub fn roll_back(&mut self, checkpoint: Checkpoint) {
        self.open.truncate(checkpoint.open_regions);
        let region = self.open.last().copied().unwrap_or(self.program.root);
        let is_older = |insertion: &Insertion| checkpoint.instruction_slots < insertion.instruction_slots;
        let is_own = region == checkpoint.region && !self.insertion.as_ref().is_some_and(is_older);
        assert!(is_own, "the checkpoint is another builder's, or its region has been ended");
        self.current_list().truncate(checkpoint.instructions);

        let program = &mut self.program;
        for id in program.instructions.ids_from(checkpoint.instruction_slots) {
            program.remove_instruction(id);
        }
        for id in program.regions.ids_from(checkpoint.region_slots) {
            program.remove_region(id);
        }
        program.instructions.trim(checkpoint.instruction_slots);
        program.regions.trim(checkpoint.region_slots);
        program.values.trim(0);
        program.renew_stamp();
    }

    fn check_ended(&self) -> Result<(), Error> {
        if self.open.is_empty() { Ok(()) } else { Err(Error::Malformed("a region was begun and not ended".into())) }
    }

    /// Returns the program, once it has passed the [verifier](crate::verify).
    pub fn finish(self) -> Result<Program, Error> {
        self.check_ended()?;
        for output in &self.program.outputs {
            self.program.check(output.value, format_args!("the value of output {:?}", output.name))?;
        }
        crate::verify(&self.program).map_err(|faults| Error::Malformed(faults.to_string()))?;
        Ok(self.program)
    }

    /// For this crate's passes, which are trusted outside debug builds.
    pub(crate) fn finish_trusted(self) -> Result<Program, Error> {
        if cfg!(debug_assertions) { self.finish() } else { Ok(self.program) }
    }

    /// Adds nodes to those that the next instructions come from, leaving out any that are there already.
    pub(crate) fn add_sources<'a>(&mut self, sources: impl IntoIterator<Item = &'a Source>) {
        self.sources = distinct_sources(self.sources.drain(..).chain(sources.into_iter().cloned()));
    }
}

/// The effects of an operation and of everything in its regions.
pub(crate) fn effects_of(program: &Program, op: &Op, regions: &[RegionId]) -> Effects {
    let inner = regions.iter().flat_map(|&region| program.region(region).instructions());
    inner.fold(op.effects(), |effects, &id| effects | program.instruction(id).effects)
}

/// The facts of an instruction's results. Unless it is certain to run, a size fault only makes them vague.
pub(crate) fn type_results(
    program: &Program,
    op: &Op,
    operands: &[ValueId],
    regions: &[RegionId],
    certain_to_run: bool,
) -> Result<Facts, RuleError> {
    // The rules count on sizes within the limits, and no rule has seen the type of a parameter.
    for &parameter in operands.iter().filter(|&&value| program.producer_id(value).is_none()) {
        rules::check_limits(program.ty(parameter))?;
    }
    let infer = |facts: &[&Fact]| match op {
        Op::If | Op::Loop => rules::infer_control(program, op, facts, regions),
        _ if regions.is_empty() => rules::infer_inline(op, facts),
        _ => Err(RuleError::Type(format!("{} has no regions", op.name()))),
    };
    let facts: SmallVec<[&Fact; 4]> = operands.iter().map(|&value| program.fact(value)).collect();
    match infer(&facts) {
        Err(fault @ RuleError::Size(_)) if !certain_to_run => {
            let vague: Vec<Fact> = facts.iter().map(|fact| fact.ty().without_shape().into()).collect();
            // A user's rule may refuse unknown ranks, and its first error is the one that tells what is wrong.
            infer(&vague.iter().collect::<Vec<_>>()).map_err(|vague_fault| match vague_fault {
                RuleError::Size(_) => fault,
                other => other,
            })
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
