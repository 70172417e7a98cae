//! Makes each stage a program of its own, and names the values that pass from one to another.
//!
//! Only tensors can pass, so a sequence is [packed](SequenceOp::Pack) into two.

use std::ops::Range;

use indexmap::{IndexMap, IndexSet};
use oarlock_import::onnx::SHAPES;
use oarlock_ir::{Builder, DType, Instruction, Op, Program, RegionId, SequenceOp, Type, ValueId};
use slotmap::{SecondaryMap, SparseSecondaryMap};

use super::lifetimes::{Groups, crossed_boundaries};
use crate::Error;
use crate::compile::{LOOP_CONTROLS, Liveness};

/// One stage's program. Its inputs and outputs bear the names that values have in a micro-batch's scope.
#[derive(Clone, Debug)]
pub(super) struct StageProgram {
    pub program: Program,
    /// The values that are live when it starts, whether or not it reads them.
    pub arriving: Vec<String>,
    /// The values that are live when it has ended.
    pub leaving: Vec<String>,
}

pub(super) struct Extracted {
    pub stages: Vec<StageProgram>,
    /// For each of the whole program's outputs, its name in the scope.
    pub result_names: Vec<String>,
}

/// Cuts a program into `stage_count` stages, given the stage of each instruction.
pub(super) fn extract(program: &Program, stage_of: &Groups, stage_count: usize) -> Result<Extracted, Error> {
    let liveness = Liveness::new(program);
    let crossed = crossed_boundaries(program, &liveness, stage_of, stage_count)?;
    let names = name_values(program, crossed.keys().copied());
    let extractor = Extractor { program, liveness, crossed, names };

    let mut members = vec![Vec::new(); stage_count];
    for &id in program.region(program.root()).instructions() {
        if let Some(&stage) = stage_of.get(id) {
            members[stage].push(program.instruction(id));
        }
    }
    let stages = members.iter().enumerate().map(|(stage, members)| extractor.stage_program(stage, members));
    let stages = stages.collect::<Result<_, _>>()?;
    let result_names = program.outputs().iter().map(|output| extractor.names[output.value].clone()).collect();
    Ok(Extracted { stages, result_names })
}

/// Inputs keep their names. Other values are named after their nodes, for messages.
fn name_values(program: &Program, values: impl Iterator<Item = ValueId>) -> SecondaryMap<ValueId, String> {
    let mut names: SecondaryMap<_, _> =
        program.inputs().iter().map(|input| (input.value, input.name.clone())).collect();
    let inputs: IndexSet<&str> = program.inputs().iter().map(|input| input.name.as_str()).collect();
    for (number, value) in values.enumerate() {
        let Some(producer) = program.producer(value) else { continue };
        let node = producer.sources().last().map_or(producer.op().name(), |source| source.name());
        let mut name = format!("{node}#{number}");
        while inputs.contains(name.as_str()) {
            name.insert(0, '#');
        }
        names.insert(value, name);
    }
    names
}

struct Extractor<'a> {
    program: &'a Program,
    liveness: Liveness<'a>,
    /// For each value that leaves its stage, the boundaries that it crosses. Boundary `n` lies before stage `n`.
    crossed: IndexMap<ValueId, Range<usize>>,
    names: SecondaryMap<ValueId, String>,
}

impl Extractor<'_> {
    fn names_at(&self, boundary: usize) -> Vec<String> {
        let live = self.crossed.iter().filter(|(_, boundaries)| boundaries.contains(&boundary));
        live.flat_map(|(&value, _)| self.tensor_names(value)).collect()
    }

    /// The names of the tensors as which a value passes.
    fn tensor_names(&self, value: ValueId) -> impl Iterator<Item = String> {
        let name = &self.names[value];
        std::iter::once(name.clone()).chain(self.program.ty(value).is_sequence().then(|| format!("{name}{SHAPES}")))
    }

    /// Adds the inputs for a value of the whole program, and gives the stage's own value.
    fn receive(&self, builder: &mut Builder, value: ValueId) -> Result<ValueId, Error> {
        let ty = self.program.ty(value);
        if !ty.is_sequence() {
            return Ok(builder.input(&*self.names[value], ty.clone()));
        }
        let types = [ty.dtype(), DType::I64].map(Type::unranked);
        let parts: Vec<_> = self.tensor_names(value).zip(types).map(|(name, ty)| builder.input(name, ty)).collect();
        Ok(builder.apply(Op::Sequence(SequenceOp::Unpack { rank: ty.item().rank() }), &parts)?)
    }

    /// Adds the outputs for a value of the whole program, whose copy in the stage is `own`.
    fn send(&self, builder: &mut Builder, value: ValueId, own: ValueId) -> Result<(), Error> {
        let mut parts = vec![own];
        if self.program.ty(value).is_sequence() {
            parts = builder.push(Op::Sequence(SequenceOp::Pack), &[own], &[])?.to_vec();
        }
        self.tensor_names(value).zip(parts).for_each(|(name, part)| builder.output(name, part));
        Ok(())
    }

    fn stage_program(&self, stage: usize, members: &[&Instruction]) -> Result<StageProgram, Error> {
        let copies = SparseSecondaryMap::new();
        let mut copier = Copier { old: self.program, liveness: &self.liveness, builder: Builder::new(), copies };
        for used in members.iter().flat_map(|instruction| self.liveness.uses(instruction)) {
            let arrives = self.crossed.get(&used).is_some_and(|boundaries| boundaries.contains(&stage));
            if arrives && !copier.copies.contains_key(used) {
                let input = self.receive(&mut copier.builder, used)?;
                copier.copies.insert(used, input);
            }
        }
        for instruction in members {
            copier.copy_instruction(instruction)?;
        }
        for (&value, boundaries) in &self.crossed {
            if boundaries.start == stage + 1 {
                let copy = copier.copy_of(value)?;
                self.send(&mut copier.builder, value, copy)?;
            }
        }
        let program = copier.builder.finish()?;
        Ok(StageProgram { program, arriving: self.names_at(stage), leaving: self.names_at(stage + 1) })
    }
}

/// Copies instructions of the whole program into a stage's.
struct Copier<'a> {
    old: &'a Program,
    liveness: &'a Liveness<'a>,
    builder: Builder,
    copies: SparseSecondaryMap<ValueId, ValueId>,
}

impl Copier<'_> {
    /// A constant of the root region is copied at its first use. Its elements stay where they are.
    fn copy_of(&mut self, value: ValueId) -> Result<ValueId, Error> {
        if let Some(&copy) = self.copies.get(value) {
            return Ok(copy);
        }
        let Some(constant) = self.old.constant(value) else {
            return Err(oarlock_ir::Error::Malformed("a stage uses a value that no earlier one makes".into()).into());
        };
        let copy = self.builder.constant(constant.clone());
        self.copies.insert(value, copy);
        Ok(copy)
    }

    fn copy_instruction(&mut self, instruction: &Instruction) -> Result<(), Error> {
        // The constants that its regions capture are copied too, before those begin, so that they stay in scope.
        let used = self.liveness.uses(instruction).map(|value| self.copy_of(value)).collect::<Result<Vec<_>, _>>()?;
        let operands = &used[..instruction.operands().len()];
        let regions = instruction.regions().iter().map(|&region| self.copy_region(region, operands));
        let regions = regions.collect::<Result<Vec<_>, _>>()?;
        self.builder.set_sources(instruction.sources().iter().cloned());
        let results = self.builder.push(instruction.op().clone(), operands, &regions)?.to_vec();
        for (&old, new) in instruction.results().iter().zip(results) {
            self.builder.set_half_type(new, self.old.half_type(old));
            self.copies.insert(old, new);
        }
        Ok(())
    }

    /// `operands` are those of the new instruction that will run the region.
    fn copy_region(&mut self, id: RegionId, operands: &[ValueId]) -> Result<RegionId, Error> {
        let region = self.old.region(id);
        let mut types = Vec::new();
        for (position, &parameter) in region.parameters().iter().enumerate() {
            let ty = self.old.ty(parameter);
            // Less may be known of what a loop starts with, since shape arithmetic that has crossed a cut is an input.
            let still_holds = position < LOOP_CONTROLS || ty.covers(self.builder.program().ty(operands[position]));
            types.push(if still_holds { ty.clone() } else { ty.without_shape() });
        }
        self.copies.extend(region.parameters().iter().copied().zip(self.builder.begin_region(types)?));
        for &instruction in region.instructions() {
            let instruction = self.old.instruction(instruction);
            if self.liveness.is_live(instruction) {
                self.copy_instruction(instruction)?;
            }
        }
        let results = region.results().iter().map(|&value| self.copy_of(value)).collect::<Result<Vec<_>, _>>()?;
        Ok(self.builder.end_region(&results)?)
    }
}
