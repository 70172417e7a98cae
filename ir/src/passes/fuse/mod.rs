//! Groups element-wise instructions into formulas, and makes a formula the epilogue of what it follows.
//!
//! Each region is walked from its end. An element-wise instruction that is in no group yet starts one. The group then takes in
//! the producers of its inputs, the latest first, for as long as nothing else reads their results and the formula has room. If
//! one of the remaining inputs comes from an operation that can have an epilogue, and only the group reads it, that operation is
//! the group's *anchor*, and the formula becomes its epilogue. An editor then replaces each group's last member by
//! the whole group, and erases the others unless something still asks for their shapes.
//!
//! A group may also begin with conversions from bytes, and end in a quantisation. Then only a sum of integers can be its anchor.
//! Reading bytes again is cheaper than storing them as floats, so every group that reads a dequantised value repeats that.

mod terms;

use indexmap::IndexMap;
use slotmap::SecondaryMap;

use self::terms::{most_terms, number};
use super::rewrite::Result;
use crate::program::Values;
use crate::{DType, Editor, Formula, Instruction, InstructionId, Op, Program, RegionId, ValueId};

/// Instructions that become one. Each is named by its only result.
struct Group {
    /// In program order, so the last is the one that others read.
    members: Vec<ValueId>,
    /// The members that others read too, and that therefore stay.
    shared: Vec<ValueId>,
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

    /// Whether a value is made from bytes in a way that a formula can hold.
    fn widens_bytes(&self, value: ValueId) -> bool {
        self.program.producer(value).is_some_and(|instruction| {
            matches!(instruction.op, Op::Dequantize | Op::Cast(DType::F32))
                && self.program.ty(instruction.operands[0]).dtype().is_byte()
        })
    }

    fn is_made_by(&self, value: ValueId, op: &Op) -> bool {
        self.program.producer(value).is_some_and(|instruction| instruction.op == *op)
    }

    /// Whether a value is quantised or dequantised. Even alone, that is quicker as a formula, whose numbers are fixed.
    fn is_quantization(&self, value: ValueId) -> bool {
        self.is_made_by(value, &Op::Quantize) || self.is_made_by(value, &Op::Dequantize)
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

    /// Whether only the group reads a value, and it may be computed there.
    fn is_private(&self, value: ValueId, reads: usize, root: ValueId) -> bool {
        self.reads[value] == reads && self.can_move(value, root)
    }

    /// Whether computing a value in the group would not repeat it over a broadcast or the trips of a loop.
    fn can_move(&self, value: ValueId, root: ValueId) -> bool {
        let repeated = match (self.program.ty(value).dims(), self.program.ty(root).dims()) {
            (Some(ours), Some(theirs)) => {
                let padded = ours.iter().rev().chain(std::iter::repeat(&Some(1)));
                padded.zip(theirs.iter().rev()).any(|(ours, theirs)| *ours == Some(1) && *theirs != Some(1))
            }
            _ => false,
        };
        !repeated && self.homes.get(value).is_some_and(|home| home.region == self.homes[root].region)
    }

    fn fits(&self, members: &[ValueId]) -> bool {
        let inputs = self.inputs(members);
        let tensors = inputs.keys().filter(|&&input| number(self.program, input).is_none()).count();
        let terms: usize = members.iter().map(|&member| most_terms(self.program, member)).sum();
        (1..=Formula::MAX_INPUTS).contains(&tensors) && terms + inputs.len() <= Formula::MAX_TERMS
    }

    /// The anchor behind an input of the group that ends in `root`, if there is one.
    fn anchor(&self, input: ValueId, root: ValueId) -> Option<Anchor> {
        let producer = self.program.producer(input)?;
        let is_cast = producer.op == Op::Cast(DType::F32) && self.is_private(producer.operands[0], 1, root);
        let result = if is_cast { producer.operands[0] } else { input };
        let op = &self.program.producer(result)?.op;
        let has_room = op.epilogue().is_none() && op.with_epilogue(None).is_some();
        (has_room && is_cast == op.sums_integers()).then_some(Anchor { result, input })
    }

    /// The group that ends in `root`. An anchor that cannot take bytes is worth more than the conversions would save.
    fn group(&self, root: ValueId) -> Group {
        let group = self.grow(root, true);
        let converts = |&member: &ValueId| !self.is_term(member);
        let has_float_anchor = group.anchor.is_some_and(|anchor| anchor.result == anchor.input);
        if !has_float_anchor || !group.members.iter().any(converts) {
            group
        } else if converts(&root) {
            Group { members: vec![root], shared: Vec::new(), anchor: None }
        } else {
            self.grow(root, false)
        }
    }

    fn grow(&self, root: ValueId, takes_bytes: bool) -> Group {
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
                (self.is_term(input) || (takes_bytes && self.widens_bytes(input)))
                    && !(anchored && follows_anchor(input))
                    && self.fits(&[&members[..], &[input]].concat())
            };
            let Some(next) = private(&members).find(joins) else { break };
            members.push(next);
        }
        let anchor = private(&members).find_map(|input| self.anchor(input, root));
        let mut shared = Vec::new();
        for input in self.inputs(&members).into_keys() {
            let is_repeatable = takes_bytes && self.is_made_by(input, &Op::Dequantize) && self.can_move(input, root);
            if is_repeatable && self.fits(&[&members[..], &[input]].concat()) {
                members.push(input);
                shared.push(input);
            }
        }
        members.sort_by_key(|&member| self.homes[member].position);
        Group { members, shared, anchor }
    }
}

fn find_groups(program: &Program) -> Vec<Group> {
    let regions = program.regions.ids_from(0);
    let mut homes = SecondaryMap::new();
    for &region in &regions {
        for (position, &id) in program.region(region).instructions().iter().enumerate() {
            homes.extend(program.instruction(id).results.iter().map(|&value| (value, Home { region, position })));
        }
    }
    let grouping = Grouping { program, reads: program.count_reads(), homes };
    let mut groups = Vec::new();
    let mut taken = SecondaryMap::new();
    for &id in regions.iter().flat_map(|&region| program.region(region).instructions().iter().rev()) {
        let Some(&root) = program.instruction(id).results.first() else { continue };
        if grouping.reads.get(root) > Some(&0)
            && !taken.contains_key(root)
            && (grouping.is_term(root) || grouping.is_quantization(root))
            && grouping.fits(&[root])
        {
            let group = grouping.group(root);
            taken.extend(group.own_members().map(|member| (member, ())));
            if group.members.len() > 1 || group.anchor.is_some() || grouping.is_quantization(root) {
                groups.push(group);
            }
        }
    }
    groups
}

impl Group {
    /// The members that nothing else reads.
    fn own_members(&self) -> impl Iterator<Item = ValueId> {
        self.members.iter().copied().filter(|member| !self.shared.contains(member))
    }

    /// The one instruction that the group becomes.
    fn fused(&self, program: &Program) -> Result<Fused> {
        let (formula, inputs) = terms::formula(program, self.anchor.map(|anchor| anchor.input), &self.members)?;
        let anchor = self.anchor.and_then(|anchor| program.producer(anchor.result));
        let with_epilogue = anchor.and_then(|anchor| anchor.op.with_epilogue(Some(formula.clone())));
        let own_operands = anchor.map_or(&[][..], Instruction::operands);
        let operands = own_operands.iter().chain(inputs.iter().skip(usize::from(anchor.is_some())));
        let anchors = self.anchor.iter().flat_map(|anchor| [anchor.result, anchor.input]);
        let parts = anchors.chain(self.own_members()).filter_map(|value| program.producer_id(value));
        let mut parts: Vec<InstructionId> = parts.collect();
        parts.dedup();
        Ok(Fused { op: with_epilogue.unwrap_or(Op::Formula(formula)), operands: operands.copied().collect(), parts })
    }
}

/// What a group becomes.
struct Fused {
    op: Op,
    operands: Values,
    /// The instructions that it stands for: the anchor's, and then the members. It takes the place of the last.
    parts: Vec<InstructionId>,
}

pub fn fuse_in_place(mut program: Program) -> Result<Program> {
    let all = find_groups(&program).iter().map(|group| group.fused(&program)).collect::<Result<Vec<_>>>()?;
    if all.is_empty() {
        return Ok(program);
    }
    let mut editor = Editor::new(&mut program);
    for Fused { op, operands, parts } in all {
        let (&last, others) = parts.split_last().expect("a group has a member");
        let sources = parts.iter().flat_map(|&part| editor.program().instruction(part).sources());
        let sources: Vec<_> = sources.cloned().collect();
        editor.set_sources(last, sources)?;
        editor.replace(last, op, &operands)?;
        for &part in others.iter().rev() {
            if !editor.is_used(part)? {
                editor.erase(part)?;
            }
        }
    }
    Ok(program)
}
