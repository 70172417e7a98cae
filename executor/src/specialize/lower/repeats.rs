//! Shares the arithmetic on positions that a model's layers repeat.
//!
//! Each layer of a decoder works out where its tokens stand from the shape of its own queries. The passes cannot merge
//! those instructions, since they cannot tell that the shapes are equal. Here the sizes are known, and so are equal numbers.

use oarlock_ir::{DType, Op};

use super::Lowering;
use crate::compile::{LocalId, Node};
use crate::specialize::lowered::Site;

/// So many nodes are remembered, which keeps the search linear. It is several times what one layer has of them.
const MOST_REMEMBERED: usize = 48;

/// A node that has its own kernel.
pub(super) struct Computed<'a> {
    node: &'a Node,
    result: LocalId,
}

impl<'a> Lowering<'a> {
    /// Where an earlier node has left the same result, if this one computes positions or looks them up.
    pub(super) fn find_repeated(&mut self, node: &'a Node, op: &Op, result: LocalId) -> Option<Site> {
        if !self.segment.has_span_attention || !self.planner.options.optimize {
            return None;
        }
        let is_about_positions = self.locals[result].layout.dtype == DType::I64;
        let is_pure = op.effects().is_empty() && op.custom().is_none();
        let is_only_result = result + 1 == self.locals.next_idx();
        let is_candidate = is_about_positions || matches!(op, Op::Gather { .. });
        if !(is_candidate && is_pure && is_only_result) {
            return None;
        }
        let is_repeated = |earlier: &Computed<'_>| {
            let theirs = &earlier.node.operands;
            self.planner.program.instruction(earlier.node.instruction).op() == op
                && theirs.len() == node.operands.len()
                && theirs.iter().zip(&node.operands).all(|(&theirs, &ours)| self.are_equal(theirs, ours))
        };
        if let Some(position) = self.computed.iter().rposition(is_repeated) {
            let site = self.locals[self.computed[position].result].site;
            self.computed[position..].rotate_left(1);
            return site;
        }
        if self.computed.len() == MOST_REMEMBERED {
            self.computed.remove(0);
        }
        self.computed.push(Computed { node, result });
        None
    }

    /// Whether two values are sure to have the same elements.
    fn are_equal(&self, first: LocalId, second: LocalId) -> bool {
        let [ours, theirs] = [first, second].map(|id| &self.locals[id]);
        // Floats that compare equal can differ in the sign of a zero.
        let have_same_numbers = ours.layout.dtype.is_integer() && ours.fact.is_known() && ours.fact == theirs.fact;
        let have_same_bytes = ours.site.is_some() && ours.site == theirs.site && ours.layout == theirs.layout;
        first == second || have_same_numbers || have_same_bytes
    }
}
