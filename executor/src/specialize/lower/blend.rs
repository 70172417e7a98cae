//! Runs large element-wise nodes as one kernel, a *blend*, where no formula could hold them.
//!
//! The passes join only arithmetic on `f32`. A comparison, a selection, a cast or work in another type would each cross
//! memory by itself. Such a node is *put off* if only one other element-wise node reads its result. That reader then takes
//! it in, unless it would have to repeat it over a broadcast. Small nodes are left alone: their results stay in the cache
//! anyway, and their plans should be quick to make. A softmax or a normalisation takes part beside its casts from and to 16
//! bits.

use std::sync::Arc;

use oarlock_ir::Op;
use oarlock_kernels::{Layout, Machine, Recipe, Source, Work};
use smallvec::SmallVec;

use super::{Lowering, Prepared};
use crate::compile::{LocalId, Node};
use crate::specialize::lowered::Site;

/// Fewer elements of `f32` fit a second-level cache several times over.
const LEAST_ELEMENTS: usize = 1 << 15;
/// What passes between so many nodes still fits a first-level cache.
const MOST_NODES: usize = 8;

#[derive(Clone, Copy)]
struct Member<'a> {
    node: &'a Node,
    result: LocalId,
}

/// Nodes that become one kernel. Only the last one's result is read by any other.
pub(super) struct Blend<'a> {
    members: Vec<Member<'a>>,
}

impl Blend<'_> {
    /// What the members read from outside, once each.
    fn inputs<'b>(members: impl Iterator<Item = &'b Member<'b>> + Clone) -> SmallVec<[LocalId; 6]> {
        let mut inputs = SmallVec::new();
        for &operand in members.clone().flat_map(|member| &member.node.operands) {
            if !inputs.contains(&operand) && members.clone().all(|member| member.result != operand) {
                inputs.push(operand);
            }
        }
        inputs
    }

    /// Whether one kernel has room for these members and those of another blend.
    fn has_room_for(&self, other: &Self) -> bool {
        let members = self.members.iter().chain(&other.members);
        members.clone().count() <= MOST_NODES && Self::inputs(members).len() <= Recipe::MOST_INPUTS
    }
}

impl<'a> Lowering<'a> {
    /// Puts a node off, or adds its step together with those that were put off for it. It returns whether it has done either.
    /// If not, the node's operands are ready for its own kernel.
    pub(super) fn blend(&mut self, node: &'a Node, op: &Op, result: LocalId) -> Result<bool, String> {
        if !node.may_blend && !node.operands.iter().any(|operand| self.put_off.contains_key(operand)) {
            return Ok(false);
        }
        let count = self.locals[result].layout.count();
        let Some(machine) = self.kernels.blends_for() else { return Ok(false) };
        let mut blend = Blend { members: vec![Member { node, result }] };
        let can_blend = count >= LEAST_ELEMENTS && self.prepare_blend(machine, &blend).is_some();
        for operand in &node.operands {
            let Some(mut earlier) = self.put_off.swap_remove(operand) else { continue };
            if can_blend && self.locals[*operand].layout.count() == count && blend.has_room_for(&earlier) {
                earlier.members.append(&mut blend.members);
                blend = earlier;
            } else {
                self.add_blend(machine, &earlier)?;
            }
        }
        // An error names the last member, and an observer is shown every result.
        let can_wait = !op.can_fail(Some(self.locals[node.operands[0]].layout.dtype)) && !self.lowered.is_observed;
        if can_blend && can_wait && node.may_blend && self.planner.options.optimize {
            self.put_off.insert(result, blend);
        } else if blend.members.len() > 1 {
            self.add_blend(machine, &blend)?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn prepare_blend(&self, machine: &Machine, blend: &Blend<'_>) -> Option<Prepared> {
        let inputs = Blend::inputs(blend.members.iter());
        let layouts: SmallVec<[&Layout; 6]> = inputs.iter().map(|&input| &self.locals[input].layout).collect();
        let mut sources: Vec<(LocalId, Source)> = inputs.iter().copied().zip((0..).map(Source::Input)).collect();
        let mut recipe = Recipe::new(machine, &layouts);
        for &Member { node, result } in &blend.members {
            let source =
                |operand: &LocalId| sources.iter().find(|(local, _)| local == operand).map(|&(_, source)| source);
            let arguments = node.operands.iter().map(source).collect::<Option<SmallVec<[Source; 3]>>>()?;
            let op = self.planner.program.instruction(node.instruction).op();
            sources.push((result, recipe.add(op, &arguments, &self.locals[result].layout)?));
        }
        let result = &self.locals[blend.members.last()?.result].layout;
        let work = Work::of_blend(blend.members.len(), &layouts, result);
        Some(Prepared { kernel: Arc::from(recipe.prepare(result)), work, result: Some(result.ty()) })
    }

    fn add_blend(&mut self, machine: &Machine, blend: &Blend<'_>) -> Result<(), String> {
        let prepared = self.prepare_blend(machine, blend).expect("each member has a function");
        let (last, others) = blend.members.split_last().expect("a blend has a member");
        let inputs = Blend::inputs(blend.members.iter()).into_iter().map(|input| self.site(input));
        let inputs = inputs.collect::<Result<SmallVec<[Site; 6]>, _>>()?;
        let output = self.allocate(last.result);
        let task = self.add_step(last.node.instruction, prepared, &inputs, &[output]);
        self.lowered.details[task].blended = others.iter().map(|member| member.node.instruction).collect();
        Ok(())
    }
}
