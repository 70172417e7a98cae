//! Lowers a concatenation, with no copy of the parts that their producers can write straight into its result.
//!
//! Each such part is placed inside the result. Neighbouring parts that cannot be are copied into a new buffer by one step,
//! and that is placed inside the result instead. So every step writes bytes of its own, and a reader of the result waits
//! only for the steps that write the bytes that it reads.

use oarlock_ir::{InstructionId, geometry};
use oarlock_kernels::{Layout, Part, Work};

use super::Lowering;
use crate::compile::{LocalId, Node};
use crate::specialize::lowered::Site;

/// A result with more writers than this gets a step that joins them, and that its readers wait for instead. Otherwise the
/// edges would grow with the writers times the readers. The number is a judgement: few networks have wider blocks.
const MOST_PART_WRITERS: usize = 16;

/// Neighbouring parts that one step copies.
#[derive(Default)]
struct Copied {
    values: Vec<LocalId>,
    /// Where the first starts along the axis.
    start: usize,
}

impl Lowering<'_> {
    pub(super) fn lower_concat(&mut self, node: &Node, axis: i64, result: LocalId) -> Result<(), String> {
        let target = self.allocate(result);
        let whole = target.buffer().expect("a result has a buffer");
        let layout = self.locals[result].layout.clone();
        let axis = geometry::axis(axis, layout.rank()).map_err(|cause| cause.to_string())?;
        // Only then is each part one run of the result's bytes, into which its producer can write.
        let parts_are_runs = layout.shape[..axis].iter().all(|&length| length == 1);
        let byte_offset = |start: usize| start * layout.strides[axis] * layout.dtype.size();

        let mut copies = vec![Copied::default()];
        let mut start = 0;
        for &operand in &node.operands {
            if self.locals[operand].layout.count() == 0 {
                continue;
            }
            let end = start + self.locals[operand].layout.shape[axis];
            if parts_are_runs
                && let Some(part) = self.whole_buffer(operand)
                && self.lowered.offer_inside(part, whole, byte_offset(start))
            {
                copies.push(Copied { values: Vec::new(), start: end });
            } else {
                copies.last_mut().expect("there is always one").values.push(operand);
            }
            start = end;
        }
        if let [all] = &copies[..] {
            return self.copy_parts(node.instruction, &all.values, axis, &layout, target);
        }

        for Copied { values, start } in copies.iter().filter(|copied| !copied.values.is_empty()) {
            let mut shape = layout.shape.clone();
            shape[axis] = values.iter().map(|&value| self.locals[value].layout.shape[axis]).sum();
            let run = Layout::dense(layout.dtype, &shape);
            let site = self.lowered.add_buffer(run.extent(), run.dtype.size());
            let part = site.buffer().expect("a copy has a buffer");
            assert!(self.lowered.offer_inside(part, whole, byte_offset(*start)), "a new buffer fits its own gap");
            self.copy_parts(node.instruction, values, axis, &run, site)?;
        }
        if self.lowered.buffer_infos[whole].part_writers > MOST_PART_WRITERS {
            // It copies nothing, but counts as a write of the whole result.
            self.copy_parts(node.instruction, &[], axis, &layout, target)?;
            self.lowered.buffer_infos[whole].part_writers = 0;
        }
        Ok(())
    }

    /// Adds a step that copies values into `target`, one after another along an axis.
    fn copy_parts(
        &mut self,
        id: InstructionId,
        values: &[LocalId],
        axis: usize,
        layout: &Layout,
        target: Site,
    ) -> Result<(), String> {
        let mut inputs = Vec::new();
        let mut parts = Vec::new();
        let mut work = Work::default();
        let mut offset = 0;
        for (input, &value) in values.iter().enumerate() {
            inputs.push(self.site(value)?);
            let source = &self.locals[value].layout;
            parts.push(Part { input, source: source.into(), offset });
            work.bytes = work.bytes.saturating_add(Work::of_copy(source).bytes);
            offset += source.shape[axis] * layout.strides[axis];
        }
        let copy = self.prepare_copy(parts, layout, work)?;
        self.add_step(id, copy, &inputs, &[target]);
        Ok(())
    }
}
