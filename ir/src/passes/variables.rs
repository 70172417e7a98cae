//! Turns `load` and `store` into plain values, so that the hazards between them become the order of data.

use indexmap::{IndexMap, IndexSet};
use slotmap::SecondaryMap;

use super::rewrite::Result;
use crate::{Builder, Error, Instruction, Op, Program, RegionId, Type, ValueId};

/// A program that touches no scope, and the variables that its last inputs and outputs stand for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Threaded {
    /// The program, with its own inputs and outputs first.
    pub program: Program,
    /// The variables whose values before the run it takes.
    pub loaded: Vec<String>,
    /// The variables whose values after the run it gives.
    pub stored: Vec<String>,
}

/// Replaces each `load` by the value that was last stored, or by a new input, and gives each stored variable an output.
/// A variable that only a branch or a loop stores is an input too, since it may keep its value. `None` if the program
/// has no variables.
pub fn thread_variables(old: &Program) -> Result<Option<Threaded>> {
    let types = variable_types(old)?;
    if types.is_empty() {
        return Ok(None);
    }
    let mut threader = Threader {
        old,
        builder: Builder::new(),
        types,
        mapped: SecondaryMap::new(),
        current: IndexMap::new(),
        initial: IndexMap::new(),
    };
    for input in old.inputs() {
        let value = threader.builder.add_input(input.name.clone(), old.ty(input.value).clone(), input.default.clone());
        threader.mapped.insert(input.value, value);
    }
    threader.copy_region(old.root())?;
    let Threader { mut builder, mapped, current, initial, .. } = threader;
    old.outputs().iter().for_each(|output| builder.output(&*output.name, mapped[output.value]));
    current.iter().for_each(|(name, &value)| builder.output(port_name(name), value));
    let names = |values: IndexMap<&str, ValueId>| values.into_keys().map(String::from).collect();
    Ok(Some(Threaded { program: builder.finish()?, loaded: names(initial), stored: names(current) }))
}

fn port_name(variable: &str) -> String {
    format!("(variable {variable})")
}

/// What each variable may hold when the run begins: whatever one of its loads takes.
fn variable_types(program: &Program) -> Result<IndexMap<&str, Type>> {
    let loads = program.instructions().filter_map(|instruction| match instruction.op() {
        Op::Load { name, ty } => Some((name, ty.clone(), true)),
        _ => None,
    });
    let stores = program.instructions().filter_map(|instruction| match instruction.op() {
        Op::Store { name } => Some((name, Type::unranked(program.ty(instruction.operands()[0]).dtype()), false)),
        _ => None,
    });
    let mut types = IndexMap::<&str, Type>::new();
    for (name, ty, widens) in loads.chain(stores) {
        let known = types.entry(name).or_insert_with(|| ty.clone());
        if known.dtype() != ty.dtype() {
            return Err(Error::Malformed(format!("variable {name:?} holds both {} and {}", known.dtype(), ty.dtype())));
        }
        if widens {
            *known = known.join(&ty);
        }
    }
    Ok(types)
}

struct Threader<'a> {
    old: &'a Program,
    builder: Builder,
    types: IndexMap<&'a str, Type>,
    mapped: SecondaryMap<ValueId, ValueId>,
    /// What has been stored on the way here.
    current: IndexMap<&'a str, ValueId>,
    initial: IndexMap<&'a str, ValueId>,
}

impl<'a> Threader<'a> {
    fn read(&mut self, name: &'a str) -> ValueId {
        let input = || self.builder.input(port_name(name), self.types[name].clone());
        self.current.get(name).copied().unwrap_or_else(|| *self.initial.entry(name).or_insert_with(input))
    }

    fn find_stores(&self, instruction: &'a Instruction, names: &mut IndexSet<&'a str>) {
        if let Op::Store { name } = instruction.op() {
            names.insert(name);
        }
        let inner = instruction.regions().iter().flat_map(|&region| self.old.region(region).instructions());
        inner.for_each(|&id| self.find_stores(self.old.instruction(id), names));
    }

    fn copy_region(&mut self, region: RegionId) -> Result<()> {
        let old = self.old;
        for instruction in old.region(region).instructions().iter().map(|&id| old.instruction(id)) {
            match instruction.op() {
                Op::Load { name, .. } => {
                    let value = self.read(name);
                    self.mapped.insert(instruction.results()[0], value);
                }
                Op::Store { name } => _ = self.current.insert(name, self.mapped[instruction.operands()[0]]),
                _ => self.copy(instruction)?,
            }
        }
        Ok(())
    }

    /// What an instruction's regions store, they yield. In a loop, that is carried after its own carried values.
    fn copy(&mut self, instruction: &'a Instruction) -> Result<()> {
        let old = self.old;
        let is_loop = *instruction.op() == Op::Loop;
        let mut stored = IndexSet::new();
        self.find_stores(instruction, &mut stored);
        let before: Vec<_> = stored.iter().map(|name| self.read(name)).collect();
        let mut operands: Vec<_> = instruction.operands().iter().map(|&value| self.mapped[value]).collect();
        let position = if is_loop { operands.len() - 2 } else { instruction.results().len() };
        // How many variables become carried values. A branch reads them from outside instead.
        let carried = if is_loop { stored.len() } else { 0 };
        let mut regions = Vec::new();
        for (&id, region) in instruction.regions().iter().map(|id| (id, old.region(*id))) {
            let own = region.parameters().iter().map(|&value| old.ty(value).clone());
            let added = stored.iter().take(carried).map(|name| Type::unranked(self.types[name].dtype()));
            let parameters = self.builder.begin_region(own.chain(added))?;
            let (own, added) = parameters.split_at(region.parameters().len());
            self.mapped.extend(region.parameters().iter().copied().zip(own.iter().copied()));
            self.current.extend(stored.iter().copied().zip(if is_loop { added } else { &before }.iter().copied()));
            self.copy_region(id)?;
            let mut yielded: Vec<_> = region.results().iter().map(|&value| self.mapped[value]).collect();
            let at = position + usize::from(is_loop);
            yielded.splice(at..at, stored.iter().map(|name| self.current[name]));
            regions.push(self.builder.end_region(&yielded)?);
        }
        operands.extend(&before[..carried]);
        self.builder.set_sources(instruction.sources().iter().cloned());
        let mut results = self.builder.push(instruction.op().clone(), &operands, &regions)?.to_vec();
        self.current.extend(stored.iter().copied().zip(results.drain(position..position + stored.len())));
        self.mapped.extend(instruction.results().iter().copied().zip(results));
        Ok(())
    }
}
