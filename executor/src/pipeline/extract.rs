//! Makes each stage a program of its own, and works out the way of each value that crosses.

use indexmap::{IndexMap, IndexSet};
use oarlock_ir::{Builder, Effects, Instruction, Program, RegionId, Type, ValueId};
use slotmap::{SecondaryMap, SparseSecondaryMap};

use crate::Error;

/// As [`Program::count_reads`] gives them.
pub(super) type Reads = SecondaryMap<ValueId, usize>;

pub(super) fn is_live(instruction: &Instruction, reads: &Reads) -> bool {
    instruction.results().iter().any(|&value| reads.contains_key(value))
        || instruction.effects().contains(Effects::ORDERED)
}

/// The values that a live instruction takes, and the live ones that its regions capture.
pub(super) fn uses(program: &Program, instruction: &Instruction, reads: &Reads) -> Vec<ValueId> {
    let captures = instruction.regions().iter().flat_map(|&region| program.captures(region));
    instruction.operands().iter().copied().chain(captures.filter(|&value| reads.contains_key(value))).collect()
}

/// One stage's program. Its inputs and outputs bear the names that values have in a micro-batch's scope.
#[derive(Clone, Debug)]
pub(super) struct Piece {
    pub program: Program,
    /// The values that are live when it starts, whether or not it reads them.
    pub arriving: Vec<String>,
    /// Those that are live when it has ended.
    pub leaving: Vec<String>,
}

pub(super) struct Pieces {
    pub stages: Vec<Piece>,
    /// For each of the model's outputs, its name in the scope.
    pub results: Vec<String>,
}

/// `homes` has the stage of each instruction of the root region, or `None` for constants and dead code. No value is
/// used in a stage before its own.
pub(super) fn extract(program: &Program, homes: &[Option<usize>], count: usize) -> Result<Pieces, Error> {
    let (mut members, reads) = (vec![Vec::new(); count], &program.count_reads());
    for (&id, home) in program.region(program.root()).instructions().iter().zip(homes) {
        home.iter().for_each(|&stage| members[stage].push(program.instruction(id)));
    }
    // The first stage at whose start each value is live, and the last.
    let mut lives: IndexMap<ValueId, (usize, Option<usize>)> =
        program.inputs().iter().map(|input| (input.value, (0, None))).collect();
    let mut taken = vec![IndexSet::new(); count];
    for (stage, instruction) in
        members.iter().enumerate().flat_map(|(stage, all)| all.iter().map(move |one| (stage, one)))
    {
        for value in uses(program, instruction, reads) {
            if let Some((_, last)) = lives.get_mut(&value).filter(|(first, _)| *first <= stage) {
                *last = Some(stage);
                taken[stage].insert(value);
            }
        }
        lives.extend(instruction.results().iter().map(|&value| (value, (stage + 1, None))));
    }
    // An output that is a constant comes from the last stage.
    program.outputs().iter().for_each(|output| lives.entry(output.value).or_insert((count, None)).1 = Some(count));
    lives.retain(|_, (_, last)| last.is_some());

    let names = name_values(program, lives.keys().copied());
    let live_at = |stage: usize| {
        let live = lives.iter().filter(move |(_, (first, last))| *first <= stage && Some(stage) <= *last);
        live.map(|(&value, _)| names[value].clone()).collect()
    };
    let piece = |stage: usize| {
        let mut copier = Copier { old: program, reads, builder: Builder::new(), values: SparseSecondaryMap::new() };
        for &value in &taken[stage] {
            copier.values.insert(value, copier.builder.input(&*names[value], program.ty(value).clone()));
        }
        members[stage].iter().try_for_each(|instruction| copier.instruction(instruction))?;
        for (&value, _) in lives.iter().filter(|(_, (first, _))| *first == stage + 1) {
            let copy = copier.value(value)?;
            copier.builder.output(&*names[value], copy);
        }
        Ok(Piece { program: copier.builder.finish()?, arriving: live_at(stage), leaving: live_at(stage + 1) })
    };
    let stages = (0..count).map(piece).collect::<Result<_, Error>>()?;
    Ok(Pieces { stages, results: program.outputs().iter().map(|output| names[output.value].clone()).collect() })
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

struct Copier<'a> {
    old: &'a Program,
    reads: &'a Reads,
    builder: Builder,
    values: SparseSecondaryMap<ValueId, ValueId>,
}

impl Copier<'_> {
    /// A constant of the root region is copied at its first use. Its elements stay where they are.
    fn value(&mut self, value: ValueId) -> Result<ValueId, Error> {
        if let Some(&copy) = self.values.get(value) {
            return Ok(copy);
        }
        let early = || oarlock_ir::Error::Malformed("a stage uses a value that no earlier one makes".into());
        let copy = self.builder.constant(self.old.constant(value).ok_or_else(early)?.clone());
        self.values.insert(value, copy);
        Ok(copy)
    }

    fn instruction(&mut self, instruction: &Instruction) -> Result<(), Error> {
        let used = uses(self.old, instruction, self.reads)
            .into_iter()
            .map(|value| self.value(value))
            .collect::<Result<Vec<_>, _>>()?;
        let operands = &used[..instruction.operands().len()];
        let regions = instruction.regions().iter().map(|&region| self.region(region, operands));
        let regions = regions.collect::<Result<Vec<_>, _>>()?;
        self.builder.set_sources(instruction.sources().iter().cloned());
        let results = self.builder.push(instruction.op().clone(), operands, &regions)?;
        self.values.extend(instruction.results().iter().copied().zip(results.iter().copied()));
        Ok(())
    }

    fn region(&mut self, id: RegionId, operands: &[ValueId]) -> Result<RegionId, Error> {
        let (old, region) = (self.old, self.old.region(id));
        // Less may be known of what a loop starts with, since shape arithmetic that has crossed a cut is an input.
        let ty = |(position, &parameter): (usize, &ValueId)| match old.ty(parameter) {
            ty if position < 2 || ty.covers(self.builder.program().ty(operands[position])) => ty.clone(),
            ty => Type::unranked(ty.dtype()),
        };
        let types: Vec<Type> = region.parameters().iter().enumerate().map(ty).collect();
        self.values.extend(region.parameters().iter().copied().zip(self.builder.begin_region(types)?));
        let (all, reads) = (region.instructions().iter().map(|&id| old.instruction(id)), self.reads);
        all.filter(|instruction| is_live(instruction, reads))
            .try_for_each(|instruction| self.instruction(instruction))?;
        let results = region.results().iter().map(|&value| self.value(value)).collect::<Result<Vec<_>, _>>()?;
        Ok(self.builder.end_region(&results)?)
    }
}
