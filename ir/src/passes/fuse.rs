//! Groups element-wise instructions into formulas, and makes a formula the epilogue of what it follows.
//!
//! Each region is walked from its end. An element-wise instruction that is in no group yet starts one. The group then takes in
//! the producers of its inputs, the latest first, for as long as nothing else reads their results and the formula has room. If
//! one of the remaining inputs comes from an operation that can have an epilogue, and only the group reads it, that operation is
//! the group's *anchor*, and the formula becomes its epilogue. The rewrite builds each group in the place of its last member,
//! which leaves the other members dead.

use indexmap::{IndexMap, IndexSet};
use slotmap::{SecondaryMap, SparseSecondaryMap};
use smallvec::smallvec;

use super::matching::number;
use super::rewrite::{Result, Rewriter, Rule};
use crate::program::Values;
use crate::{DType, Error, Formula, Instruction, Op, Program, RegionId, Term, ValueId};

/// Instructions that become one. Each is named by its only result, in the old program.
struct Group {
    /// In program order, so the last is the one that others read.
    members: Vec<ValueId>,
    anchor: Option<Anchor>,
}

/// An instruction that can take a group as its epilogue.
#[derive(Clone, Copy)]
struct Anchor {
    /// Its result.
    result: ValueId,
    /// What the members read of it: that result or, for a product of integers, its cast to `f32`.
    input: ValueId,
}

/// Where an instruction stands.
#[derive(Clone, Copy)]
struct Home {
    region: RegionId,
    position: usize,
}

/// The groups, by their last member.
pub struct Fuse(SparseSecondaryMap<ValueId, Group>);

struct Grouping<'a> {
    program: &'a Program,
    reads: SecondaryMap<ValueId, usize>,
    /// For each result, where its instruction stands.
    homes: SecondaryMap<ValueId, Home>,
}

fn operands(program: &Program, value: ValueId) -> &[ValueId] {
    program.producer(value).map_or(&[], Instruction::operands)
}

impl Grouping<'_> {
    /// Whether a value is computed by a function from `f32` to `f32`, which a formula can hold.
    fn is_term(&self, value: ValueId) -> bool {
        let Some(instruction) = self.program.producer(value) else { return false };
        let maps_floats = match instruction.op {
            Op::Unary(op) => op.maps_floats(),
            Op::Binary(op) => op.maps_floats(),
            _ => false,
        };
        maps_floats && instruction.operands.iter().all(|&operand| self.program.ty(operand).dtype() == DType::F32)
    }

    /// What the members read from outside the group, and how often.
    fn inputs(&self, members: &[ValueId]) -> IndexMap<ValueId, usize> {
        let mut inputs = IndexMap::new();
        for &operand in members
            .iter()
            .flat_map(|&member| operands(self.program, member))
            .filter(|operand| !members.contains(operand))
        {
            *inputs.entry(operand).or_default() += 1;
        }
        inputs
    }

    /// Whether only the group reads a value, and computing it there would not repeat it over a broadcast.
    fn is_private(&self, value: ValueId, reads: usize, root: ValueId) -> bool {
        let repeated = match (self.program.ty(value).dims(), self.program.ty(root).dims()) {
            (Some(ours), Some(theirs)) => {
                let padded = ours.iter().rev().chain(std::iter::repeat(&Some(1)));
                padded.zip(theirs.iter().rev()).any(|(ours, theirs)| *ours == Some(1) && *theirs != Some(1))
            }
            _ => false,
        };
        !repeated
            && self.reads[value] == reads
            && self.homes.get(value).is_some_and(|home| home.region == self.homes[root].region)
    }

    fn fits(&self, members: &[ValueId]) -> bool {
        let inputs = self.inputs(members);
        let tensors = inputs.keys().filter(|&&input| number(self.program, input).is_none()).count();
        (1..=Formula::MAX_INPUTS).contains(&tensors) && members.len() + inputs.len() <= Formula::MAX_TERMS
    }

    /// The anchor behind an input of the group that ends in `root`, if there is one.
    fn anchor(&self, input: ValueId, root: ValueId) -> Option<Anchor> {
        let producer = self.program.producer(input)?;
        let is_cast = producer.op == Op::Cast(DType::F32) && self.is_private(producer.operands[0], 1, root);
        let result = if is_cast { producer.operands[0] } else { input };
        let op = &self.program.producer(result)?.op;
        let has_room = op.epilogue().is_none() && op.with_epilogue(None).is_some();
        (has_room && is_cast == matches!(op, Op::MatMulInteger { .. })).then_some(Anchor { result, input })
    }

    fn group(&self, root: ValueId) -> Group {
        let mut members = vec![root];
        let private = |members: &[ValueId]| {
            let mut found: Vec<_> = self
                .inputs(members)
                .into_iter()
                .filter(|&(input, reads)| self.is_private(input, reads, root))
                .map(|(input, _)| input)
                .collect();
            found.sort_by_key(|&input| std::cmp::Reverse(self.homes[input].position));
            found.into_iter()
        };
        // A term that could be another anchor's epilogue is left for it, once this group has an anchor of its own.
        let follows_anchor = |term: ValueId| {
            operands(self.program, term).iter().any(|&x| self.is_private(x, 1, root) && self.anchor(x, root).is_some())
        };
        loop {
            let anchored = private(&members).any(|input| self.anchor(input, root).is_some());
            let joins = |&input: &ValueId| {
                self.is_term(input)
                    && !(anchored && follows_anchor(input))
                    && self.fits(&[&members[..], &[input]].concat())
            };
            let Some(next) = private(&members).find(joins) else { break };
            members.push(next);
        }
        let anchor = private(&members).find_map(|input| self.anchor(input, root));
        members.sort_by_key(|&member| self.homes[member].position);
        Group { members, anchor }
    }
}

impl Fuse {
    pub fn new(program: &Program) -> Self {
        let mut homes = SecondaryMap::new();
        for (id, region) in &program.regions {
            for (position, &instruction) in region.instructions.iter().enumerate() {
                homes.extend(
                    program
                        .instruction(instruction)
                        .results
                        .iter()
                        .map(|&value| (value, Home { region: id, position })),
                );
            }
        }
        let grouping = Grouping { program, reads: program.count_reads(), homes };
        let mut groups = SparseSecondaryMap::new();
        let mut taken = SecondaryMap::new();
        for &id in program.regions.values().flat_map(|region| region.instructions.iter().rev()) {
            let Some(&root) = program.instruction(id).results.first() else { continue };
            if grouping.reads.get(root) > Some(&0)
                && !taken.contains_key(root)
                && grouping.is_term(root)
                && grouping.fits(&[root])
            {
                let group = grouping.group(root);
                taken.extend(group.members.iter().map(|&member| (member, ())));
                if group.members.len() > 1 || group.anchor.is_some() {
                    groups.insert(root, group);
                }
            }
        }
        Self(groups)
    }
}

impl Group {
    /// The formula, and its inputs with the anchor's first.
    fn formula(&self, program: &Program) -> Result<(Formula, IndexSet<ValueId>)> {
        let mut inputs: IndexSet<ValueId> = self.anchor.iter().map(|anchor| anchor.input).collect();
        let mut terms = IndexMap::<ValueId, Term>::new();
        for (&member, instruction) in
            self.members.iter().filter_map(|member| Some((member, program.producer(*member)?)))
        {
            let mut arguments = instruction.operands.iter().map(|&operand| {
                let entry = terms.entry(operand);
                let position = entry.index();
                entry.or_insert_with(|| match number(program, operand) {
                    Some(number) => Term::Number(number as f32),
                    None => Term::Input(inputs.insert_full(operand).0),
                });
                position
            });
            let term = match (&instruction.op, arguments.next(), arguments.next()) {
                (&Op::Unary(op), Some(x), None) => Term::Unary(op, x),
                (&Op::Binary(op), Some(a), Some(b)) => Term::Binary(op, a, b),
                _ => unreachable!("members are unary or binary"),
            };
            terms.insert(member, term);
        }
        let formula =
            Formula::new(terms.into_values().collect()).map_err(|cause| Error::Malformed(cause.to_string()))?;
        Ok((formula, inputs))
    }
}

impl Rule for Fuse {
    fn rewrite(&mut self, rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<Values>> {
        let program = rewriter.old;
        let Some(group) = instruction.results.first().and_then(|&root| self.0.get(root)) else { return Ok(None) };
        let (formula, inputs) = group.formula(program)?;
        let anchor = group.anchor.and_then(|anchor| program.producer(anchor.result));
        let (op, own) = match anchor
            .and_then(|anchor| Some((anchor.op.with_epilogue(Some(formula.clone()))?, anchor.operands())))
        {
            Some(fused) => fused,
            None => (Op::Formula(formula), &[][..]),
        };
        let operands = own.iter().chain(inputs.iter().skip(usize::from(anchor.is_some())));
        let operands: Values = operands.map(|&value| rewriter.map(value)).collect();
        let fused =
            group.anchor.iter().flat_map(|anchor| [anchor.result, anchor.input]).chain(group.members.iter().copied());
        rewriter.credit(fused.filter_map(|value| program.producer(value)));
        Ok(Some(smallvec![rewriter.builder.apply(op, &operands)?]))
    }
}
