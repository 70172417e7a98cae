//! A program: values and instructions in arenas, and the regions that put the instructions in order.

use std::fmt;
use std::sync::Arc;

use indexmap::IndexSet;
use slotmap::SecondaryMap;
use smallvec::SmallVec;

use crate::arena::{Arena, Stamp};
use crate::sequence::Sequence;
use crate::{Constant, DType, Effects, Error, Fact, Op, Type};

slotmap::new_key_type! {
    /// A tensor or a sequence that is defined once: a region's parameter, or an instruction's result.
    pub struct ValueId;
    /// An instruction of a program.
    pub struct InstructionId;
    /// A region of a program.
    pub struct RegionId;
}

/// A [`ValueId`], an [`InstructionId`] or a [`RegionId`].
pub trait Id: sealed::Sealed {}

mod sealed {
    pub trait Sealed: slotmap::Key {
        fn is_in(self, program: &super::Program) -> bool;
    }
}

macro_rules! ids {
    ($($id:ty: $arena:ident),*) => {$(
        impl Id for $id {}
        impl sealed::Sealed for $id {
            fn is_in(self, program: &Program) -> bool {
                program.$arena.get(self).is_some()
            }
        }
    )*};
}
ids!(ValueId: values, InstructionId: instructions, RegionId: regions);

/// A node of the model that a program was made from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source(Arc<(Box<str>, Box<str>)>);

impl Source {
    /// A node with this name and operator.
    pub fn new(name: &str, operator: &str) -> Self {
        Self(Arc::new((name.into(), operator.into())))
    }

    /// The node's name.
    pub fn name(&self) -> &str {
        &self.0.0
    }

    /// The node's operator, in the model's own terms.
    pub fn operator(&self) -> &str {
        &self.0.1
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} ({})", self.name(), self.operator().escape_debug())
    }
}

pub(crate) type Sources = SmallVec<[Source; 1]>;

/// A short list of values. Make one with `collect`, or with `into` from a slice or a `Vec`.
pub type Values = SmallVec<[ValueId; 2]>;

/// The first of these nodes, without repeats, that an instruction has room for.
pub(crate) fn distinct_sources(sources: impl IntoIterator<Item = Source>) -> Sources {
    IndexSet::<Source>::from_iter(sources).into_iter().take(Instruction::MOST_SOURCES).collect()
}

/// One operation applied to values.
#[derive(Clone, Debug)]
pub struct Instruction {
    pub(crate) op: Op,
    pub(crate) operands: Values,
    pub(crate) results: Values,
    pub(crate) regions: SmallVec<[RegionId; 2]>,
    pub(crate) sources: Sources,
    pub(crate) effects: Effects,
}

impl Instruction {
    /// The most nodes that a fused instruction remembers.
    pub(crate) const MOST_SOURCES: usize = 64;

    /// What it computes.
    pub fn op(&self) -> &Op {
        &self.op
    }

    /// The values that it takes, apart from those that its regions capture.
    pub fn operands(&self) -> &[ValueId] {
        &self.operands
    }

    /// The values that it defines.
    pub fn results(&self) -> &[ValueId] {
        &self.results
    }

    /// The branches of an `if`, or the body of a `loop`.
    pub fn regions(&self) -> &[RegionId] {
        &self.regions
    }

    /// The nodes that it came from: several, if they were fused.
    pub fn sources(&self) -> &[Source] {
        &self.sources
    }

    /// The effects of its operation and of everything in its regions.
    pub fn effects(&self) -> Effects {
        self.effects
    }

    /// How a message names it, such as `node "/embeddings/Add_1" (Add)`.
    pub fn describe(&self) -> String {
        describe(&self.op, &self.sources)
    }
}

pub(crate) fn describe(op: &Op, sources: &[Source]) -> String {
    match sources {
        [] => format!("an unnamed {} instruction", op.label()),
        [only] => format!("node {only}"),
        [first, second] => format!("node {first}, fused with {second}"),
        [first, rest @ ..] => format!("node {first}, fused with {} others", rest.len()),
    }
}

/// Instructions in an order in which they can run. They may use the values of enclosing regions.
#[derive(Clone, Debug, Default)]
pub struct Region {
    pub(crate) parameters: Vec<ValueId>,
    pub(crate) instructions: Sequence,
    pub(crate) results: Vec<ValueId>,
}

impl Region {
    /// The values that it is given.
    pub fn parameters(&self) -> &[ValueId] {
        &self.parameters
    }

    /// Its instructions, in order. The first call after an insertion or an erasure takes time for each of them.
    pub fn instructions(&self) -> &[InstructionId] {
        self.instructions.as_slice()
    }

    /// The values that it yields.
    pub fn results(&self) -> &[ValueId] {
        &self.results
    }
}

/// A named parameter of the root region.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Input {
    /// The name by which it is given.
    pub name: String,
    /// The parameter.
    pub value: ValueId,
    /// What it holds if it is not given.
    pub default: Option<Constant>,
}

/// A named result of the root region.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// The name under which it is returned.
    pub name: String,
    /// The result.
    pub value: ValueId,
}

#[derive(Clone, Debug)]
pub(crate) struct Value {
    pub fact: Fact,
    pub producer: Option<InstructionId>,
}

/// A tensor program.
///
/// Ids can be copied, compared and hashed, and are keys for `slotmap`'s secondary maps. An id holds in its own program, and in
/// clones that are made after it. In any other program, or once what it names has been erased, it is always caught: builders,
/// editors and rewriters return an error, and a look-up such as [`ty`](Self::ty) panics. [`contains`](Self::contains) asks first.
#[derive(Clone, Debug)]
pub struct Program {
    pub(crate) values: Arena<ValueId, Value>,
    pub(crate) instructions: Arena<InstructionId, Instruction>,
    pub(crate) regions: Arena<RegionId, Region>,
    pub(crate) root: RegionId,
    pub(crate) inputs: Vec<Input>,
    pub(crate) outputs: Vec<Output>,
    /// How many operands the instructions have, all together.
    pub(crate) operand_count: usize,
    /// The [half type](Self::half_type) of each value that has one.
    pub(crate) half_types: SecondaryMap<ValueId, DType>,
    /// Every stamp that its ids have had. New ids get the last.
    stamps: Vec<Stamp>,
}

impl Program {
    /// How deep regions may nest.
    pub const MAX_NESTING: usize = 64;
    /// The most instructions, those of all regions together.
    pub(crate) const MAX_INSTRUCTIONS: usize = if cfg!(test) { 1 << 10 } else { 1 << 22 };
    /// The most operands that they have, all together.
    pub(crate) const MAX_OPERANDS: usize = 4 * Self::MAX_INSTRUCTIONS;

    /// A program with a root region and nothing else.
    pub(crate) fn empty() -> Self {
        let mut program = Self::placeholder();
        program.renew_stamp();
        program.root = program.regions.insert(program.stamp(), Region::default());
        program
    }

    /// What stands in for a program that has been moved away. It has no root, and allocates nothing.
    pub(crate) fn placeholder() -> Self {
        Self {
            values: Arena::new(),
            instructions: Arena::new(),
            regions: Arena::new(),
            root: RegionId::default(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            operand_count: 0,
            half_types: SecondaryMap::new(),
            stamps: Vec::new(),
        }
    }

    pub(crate) fn stamp(&self) -> Stamp {
        *self.stamps.last().expect("only a placeholder has no stamp")
    }

    /// Makes new ids differ from any that this program or a clone of it has given out.
    pub(crate) fn renew_stamp(&mut self) {
        self.stamps.push(Stamp::fresh());
    }

    /// Whether an id belongs to this program, and has not been erased.
    pub fn contains(&self, id: impl Id) -> bool {
        id.is_in(self)
    }

    /// Fails unless the program contains an id, which the message calls `role`.
    pub(crate) fn check(&self, id: impl Id, role: impl fmt::Display) -> Result<(), Error> {
        if self.contains(id) {
            Ok(())
        } else if self.stamps.contains(&Stamp::of(id)) {
            Err(Error::ErasedId(role.to_string()))
        } else {
            Err(Error::ForeignId(role.to_string()))
        }
    }

    /// Fails unless the operands of a new operation are this program's, and it has room for them.
    pub(crate) fn check_operands(&self, op: &Op, operands: &[ValueId]) -> Result<(), Error> {
        for (position, &value) in operands.iter().enumerate() {
            self.check(value, fmt::from_fn(|f| write!(f, "operand {position} of {}", op.label())))?;
        }
        if self.operand_count + operands.len() > Self::MAX_OPERANDS {
            let limit = Self::MAX_OPERANDS;
            return Err(Error::Malformed(format!("the program has more than the limit of {limit} operands")));
        }
        Ok(())
    }

    /// Removes an instruction and its results, but neither its regions nor its entry in its own region.
    pub(crate) fn remove_instruction(&mut self, id: InstructionId) -> Instruction {
        let instruction = self.instructions.remove(id);
        self.operand_count -= instruction.operands.len();
        instruction.results.iter().for_each(|&result| _ = self.values.remove(result));
        instruction
    }

    /// Removes a region and its parameters, but not its instructions.
    pub(crate) fn remove_region(&mut self, id: RegionId) {
        self.regions.remove(id).parameters.into_iter().for_each(|parameter| _ = self.values.remove(parameter));
    }

    /// The outermost region.
    pub fn root(&self) -> RegionId {
        self.root
    }

    /// The inputs, in order.
    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    /// The outputs, in order.
    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    /// Looks up a region.
    pub fn region(&self, id: RegionId) -> &Region {
        &self.regions[id]
    }

    /// Looks up an instruction.
    pub fn instruction(&self, id: InstructionId) -> &Instruction {
        &self.instructions[id]
    }

    /// The instructions of all regions, in the order in which they were added.
    pub fn instructions(&self) -> impl ExactSizeIterator<Item = &Instruction> {
        self.instructions.values()
    }

    /// The instructions of all regions in program order, with those in an instruction's regions just before it. This is a
    /// list of its own, so the program can be edited while going through it.
    pub fn walk(&self) -> Vec<InstructionId> {
        self.walk_from(self.region(self.root).instructions())
    }

    /// These instructions and all in their regions, in the order of [`walk`](Self::walk).
    pub(crate) fn walk_from(&self, outermost: &[InstructionId]) -> Vec<InstructionId> {
        let mut all = Vec::with_capacity(outermost.len());
        for &id in outermost {
            for &region in self.instruction(id).regions() {
                all.extend(self.walk_from(self.region(region).instructions()));
            }
            all.push(id);
        }
        all
    }

    /// What is known of a value.
    pub fn fact(&self, value: ValueId) -> &Fact {
        &self.values[value].fact
    }

    /// A value's type.
    pub fn ty(&self, value: ValueId) -> &Type {
        self.fact(value).ty()
    }

    /// The instruction that defines a value, unless it is a parameter.
    pub fn producer(&self, value: ValueId) -> Option<&Instruction> {
        self.producer_id(value).map(|id| &self.instructions[id])
    }

    /// The id of the instruction that defines a value, unless it is a parameter.
    pub fn producer_id(&self, value: ValueId) -> Option<InstructionId> {
        self.values[value].producer
    }

    /// The 16-bit type that an `f32` value had in the model, before its arithmetic was [widened](crate::passes::widen_halves).
    /// A back end may store the value in that type. The text form does not keep this.
    pub fn half_type(&self, value: ValueId) -> Option<DType> {
        self.half_types.get(value).copied()
    }

    /// The constant that a value is, if it is one.
    pub fn constant(&self, value: ValueId) -> Option<&Constant> {
        match &self.producer(value)?.op {
            Op::Constant(constant) => Some(constant),
            _ => None,
        }
    }

    /// The values of enclosing regions that a region uses, in order of first use.
    pub fn captures(&self, region: RegionId) -> Vec<ValueId> {
        let region = &self.regions[region];
        let mut defined = IndexSet::<ValueId>::from_iter(region.parameters.clone());
        let mut used = IndexSet::new();
        for instruction in region.instructions().iter().map(|&id| &self.instructions[id]) {
            used.extend(instruction.operands.iter().copied());
            used.extend(instruction.regions.iter().flat_map(|&inner| self.captures(inner)));
            defined.extend(instruction.results.iter().copied());
        }
        used.extend(region.results.iter().copied());
        used.into_iter().filter(|value| !defined.contains(value)).collect()
    }

    /// What is known of a region's results, given more exact facts of some of its parameters or captures. Any others keep
    /// the facts that they have in the program.
    pub fn infer_region(&self, region: RegionId, given: impl IntoIterator<Item = (ValueId, Fact)>) -> Vec<Fact> {
        let mut facts: slotmap::SparseSecondaryMap<ValueId, Fact> = given.into_iter().collect();
        let region = &self.regions[region];
        for instruction in region.instructions().iter().map(|&id| &self.instructions[id]) {
            let operands: Vec<_> =
                instruction.operands.iter().map(|&value| facts.get(value).unwrap_or(self.fact(value))).collect();
            // Where a rule fails, or needs regions, what was known before still holds.
            if let Ok(results) = crate::infer(&instruction.op, &operands) {
                facts.extend(instruction.results.iter().copied().zip(results));
            }
        }
        region.results.iter().map(|&value| facts.get(value).unwrap_or(self.fact(value)).clone()).collect()
    }

    /// Lets go of large constants' elements and files, once a back end has its own copy. Their shapes stay.
    pub fn forget_weights(&mut self) {
        let defaults = self.inputs.iter_mut().filter_map(|input| input.default.as_mut());
        let constants = self.instructions.values_mut().filter_map(|instruction| match &mut instruction.op {
            Op::Constant(constant) => Some(constant),
            _ => None,
        });
        constants.chain(defaults).for_each(Constant::forget);
    }

    /// For each value that the outputs or an instruction that [must run](Effects::must_run) depend on, how many times its
    /// elements are read. A back end uses this to choose what to compute.
    ///
    /// A value with no entry is dead. One with 0 is needed for its shape alone, and need never be computed.
    pub fn count_reads(&self) -> SecondaryMap<ValueId, usize> {
        self.count_reads_for(&self.regions[self.root].results)
    }

    /// [Counts reads](Self::count_reads) as if these values of the root region were the only outputs.
    pub fn count_reads_for(&self, outputs: &[ValueId]) -> SecondaryMap<ValueId, usize> {
        let mut reads = SecondaryMap::with_capacity(self.values.len());
        self.count_region_reads(self.root, outputs, &mut reads);
        reads
    }

    fn count_region_reads(&self, region: RegionId, results: &[ValueId], reads: &mut SecondaryMap<ValueId, usize>) {
        fn count(reads: &mut SecondaryMap<ValueId, usize>, value: ValueId, read: bool) {
            reads.insert(value, reads.get(value).copied().unwrap_or(0) + usize::from(read));
        }
        let region = &self.regions[region];
        results.iter().for_each(|&value| count(reads, value, true));
        for instruction in region.instructions().iter().rev().map(|&id| &self.instructions[id]) {
            let most_reads = instruction.results.iter().filter_map(|&value| reads.get(value).copied()).max();
            let must_run = instruction.effects.must_run();
            if most_reads.is_none() && !must_run {
                continue;
            }
            let runs = must_run || most_reads != Some(0) || instruction.op.is_dynamic();
            for &inner in &instruction.regions {
                self.count_region_reads(inner, &self.regions[inner].results, reads);
            }
            for (position, &value) in instruction.operands.iter().enumerate() {
                count(reads, value, (runs && instruction.op != Op::Shape) || instruction.op.reads_as_size(position));
            }
        }
    }
}
