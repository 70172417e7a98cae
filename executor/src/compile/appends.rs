//! Finds the caches: inputs that come out again with rows appended, and so need not be copied.
//!
//! An output is a cache if it is an `append` to an input, or a `concat` that starts with the input to which it is carried.
//! Either may stand in a branch. A run puts the old rows where the result will lie, unless they are there already, and the
//! plan writes only the new ones. A `concat` leaves the old rows as they are, so anything may read them too. An `append` may
//! write over them, so nothing else may read its input in a run that takes its branch.

use index_vec::{IndexVec, define_index_type};
use indexmap::{IndexMap, IndexSet};
use oarlock_ir::{Instruction, InstructionId, Op, Program, RegionId, ValueId, geometry};
use slotmap::SecondaryMap;

use super::elastic;
use super::uses::Uses;
use super::{Liveness, Request};

/// The operands of an `append`.
pub(crate) const APPEND_CACHE: usize = 0;
pub(crate) const APPEND_ROWS: usize = 1;
pub(crate) const APPEND_POSITIONS: usize = 2;
pub(crate) const APPEND_LENGTH: usize = 3;

define_index_type! {
    /// A cache of one compiled program.
    pub(crate) struct CacheId = usize;
}

/// An input, and the output that is that input with rows appended.
pub(crate) struct Cache {
    pub input: usize,
    pub output: usize,
    /// If the output is carried to the input: its position among the variables that a run writes.
    pub variable: Option<usize>,
    pub axis: usize,
    /// Whether the output may be longer than the input.
    pub can_grow: bool,
}

/// An instruction that appends to a cache.
#[derive(Clone, Copy)]
pub(super) struct Append {
    pub cache: CacheId,
    /// Whether one plan serves [all lengths](elastic) up to the cache's capacity.
    pub is_elastic: bool,
}

/// What has been found in one program.
#[derive(Default)]
pub(crate) struct Appends {
    pub caches: IndexVec<CacheId, Cache>,
    /// For each input, its cache if it has one. It is empty if none has.
    cache_of_input: Vec<Option<CacheId>>,
    cache_of_variable: IndexMap<usize, CacheId>,
    pub(super) instructions: SecondaryMap<InstructionId, Append>,
    /// Instructions that are right only if they are planned together, because they see a cache at its capacity.
    pub(super) elastic_groups: Vec<Vec<InstructionId>>,
    /// The instructions that [run with no plan](elastic::measures), before all others.
    pub(super) measures: IndexSet<InstructionId>,
}

impl Appends {
    /// Without `allows_elastic`, every plan is for one length.
    pub(super) fn find(
        program: &Program,
        liveness: &Liveness<'_>,
        request: &Request<'_>,
        allows_elastic: bool,
    ) -> Self {
        let mut found = Self::default();
        let has_append = program.instructions().any(|instruction| matches!(instruction.op(), Op::Append { .. }));
        if !has_append && request.links.is_empty() {
            return found;
        }
        let uses = Uses::new(program, liveness);
        found.add_caches(program, &uses, request);
        if has_append && allows_elastic {
            elastic::mark_appends(program, &uses, &mut found);
            found.measures = elastic::measures(program, &uses, &found);
        }
        found
    }

    pub fn cache_of_input(&self, position: usize) -> Option<CacheId> {
        self.cache_of_input.get(position).copied().flatten()
    }

    /// The cache that is stored as the variable at this position among those that a run writes, if any.
    pub fn cache_of_variable(&self, variable: usize) -> Option<&Cache> {
        self.cache_of_variable.get(&variable).map(|&cache| &self.caches[cache])
    }

    /// Whether runs work out a few numbers before their main segment, and hold those while they find its memory.
    pub fn has_prologue(&self) -> bool {
        !self.caches.is_empty() || !self.measures.is_empty()
    }

    /// Whether an operand is the length of an elastic append, which is then no size to the plan.
    pub(super) fn is_elastic_length(&self, id: InstructionId, operand: usize) -> bool {
        operand == APPEND_LENGTH && self.instructions.get(id).is_some_and(|append| append.is_elastic)
    }

    fn add_caches(&mut self, program: &Program, uses: &Uses, request: &Request<'_>) {
        let inputs: IndexMap<ValueId, usize> = program.inputs().iter().map(|input| input.value).zip(0..).collect();
        let variables: IndexMap<_, _> =
            request.links.iter().map(|link| ((link.input, link.output), link.variable)).collect();
        self.cache_of_input = vec![None; inputs.len()];
        for (output, port) in program.outputs().iter().enumerate().filter(|&(output, _)| request.wanted[output]) {
            let Origins { mut appends, other_branches } = Origins::find(program, uses, port.value);
            let Some(&first) = appends.first() else { continue };
            let past = program.instruction(first).operands()[APPEND_CACHE];
            let Some(&input) = inputs.get(&past).filter(|&&input| self.cache_of_input[input].is_none()) else {
                continue;
            };
            let Some(axis) = axis_of(program, program.instruction(first)) else { continue };
            appends.retain(|&id| {
                let instruction = program.instruction(id);
                instruction.operands()[APPEND_CACHE] == past && axis_of(program, instruction) == Some(axis)
            });

            let variable = variables.get(&(input, output)).copied();
            let is_concat = |&id: &InstructionId| matches!(program.instruction(id).op(), Op::Concat { .. });
            // A plan that sees the cache at its capacity must not be asked for its shape.
            let is_harmless = |user: InstructionId| {
                let home = uses.homes[user];
                let is_apart = appends.iter().all(|&append| uses.homes[append] != home);
                other_branches.contains(&home) || (*program.instruction(user).op() == Op::Shape && is_apart)
            };
            let readers = uses.users(past).iter().filter(|&&user| !is_harmless(user)).count();
            let is_only_appended_to = readers == appends.len() && !uses.is_yielded(past);
            let is_cache = if appends.iter().all(is_concat) { variable.is_some() } else { is_only_appended_to };
            if !is_cache {
                continue;
            }
            let has_fixed_length = program.ty(past).dims().is_some_and(|dims| dims[axis].is_some());
            let can_grow = !has_fixed_length && appends.iter().any(|&id| lengthens(program, program.instruction(id)));
            let cache = self.caches.push(Cache { input, output, variable, axis, can_grow });
            self.cache_of_input[input] = Some(cache);
            self.cache_of_variable.extend(variable.map(|variable| (variable, cache)));
            self.instructions.extend(appends.into_iter().map(|id| (id, Append { cache, is_elastic: false })));
        }
    }
}

/// What a value of the root region may come from. A run takes exactly one of these ways, as any two are different branches.
#[derive(Default)]
struct Origins {
    /// The appends and concatenations.
    appends: Vec<InstructionId>,
    /// The regions that give it in some other way.
    other_branches: IndexSet<RegionId>,
}

impl Origins {
    fn find(program: &Program, uses: &Uses, value: ValueId) -> Self {
        let mut origins = Self::default();
        let mut pending = vec![(value, program.root())];
        while let Some((value, region)) = pending.pop() {
            match program.producer_id(value).filter(|&id| uses.homes.get(id) == Some(&region)) {
                Some(id) if *program.instruction(id).op() == Op::If => {
                    let choice = program.instruction(id);
                    let position = choice.results().iter().position(|&result| result == value);
                    let position = position.expect("a value is a result of its producer");
                    let yielded = |&branch| (program.region(branch).results()[position], branch);
                    pending.extend(choice.regions().iter().map(yielded));
                }
                Some(id) if can_append_in_place(program, program.instruction(id)) => origins.appends.push(id),
                _ => _ = origins.other_branches.insert(region),
            }
        }
        origins
    }
}

fn can_append_in_place(program: &Program, instruction: &Instruction) -> bool {
    match instruction.op() {
        Op::Concat { .. } => instruction.operands().len() > 1,
        // A run reads the positions, and finds those of a constant in its fact.
        Op::Append { .. } => {
            let positions = instruction.operands()[APPEND_POSITIONS];
            program.constant(positions).is_none() || program.fact(positions).is_known()
        }
        _ => false,
    }
}

/// The axis of an append or a concatenation, if its rank is known and it has plain elements.
fn axis_of(program: &Program, instruction: &Instruction) -> Option<usize> {
    let (Op::Append { axis, .. } | Op::Concat { axis }) = *instruction.op() else { return None };
    let ty = program.ty(instruction.operands()[APPEND_CACHE]);
    if ty.dtype().is_text() { None } else { geometry::index(axis, ty.rank()?) }
}

/// Whether an append or a concatenation may give more rows than its first operand has.
fn lengthens(program: &Program, instruction: &Instruction) -> bool {
    let Op::Append { .. } = instruction.op() else { return true };
    program.fact(instruction.operands()[APPEND_LENGTH]).scalar().is_none_or(|length| length.to_i64() > 0)
}
