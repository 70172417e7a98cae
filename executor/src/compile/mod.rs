//! Compiling: what is worked out once for a program, whatever its inputs' shapes.
//!
//! Each instruction gets a [role](roles), and each region is [cut] into [segments](segment) and control flow. A value
//! that passes from one of those sections to another gets a slot in the [region]'s frame, and each section gets
//! the list of the slots that it is the last to use. So a run decides nothing about releasing memory.

mod cut;
mod liveness;
mod region;
mod roles;
mod segment;
mod twins;

use indexmap::IndexMap;
use oarlock_ir::{Instruction, Program};

pub(crate) use liveness::Liveness;
pub(crate) use region::{Branch, CompiledRegion, Control, LOOP_CONTROLS, Origin, RegionResult, Section, SlotId};
pub(crate) use roles::{Role, Roles, assign_roles};
pub(crate) use segment::{Entering, Leaving, LocalId, Node, NodeId, Segment, SegmentId};

use crate::hardware::{Hardware, may_fall_to_host, operand_types};
use crate::{Error, ErrorKind};

/// Compiles a program's root region, and all those inside it.
pub(crate) fn compile(program: &Program, hardware: &Hardware) -> Result<CompiledRegion, Error> {
    let liveness = Liveness::new(program);
    let roles = assign_roles(program, &liveness);
    region::Compiler::new(program, &liveness, &roles, hardware).compile_region(program.root(), &[])
}

/// Fails if the device lacks a kernel that the program needs, and names each kind of such instruction.
pub(crate) fn refuse_host_kernels(program: &Program, root: &CompiledRegion, hardware: &Hardware) -> Result<(), Error> {
    let mut first_of_each_kind = IndexMap::<String, &Instruction>::new();
    root.for_each_segment(&mut |segment| {
        if segment.side == hardware.home() {
            return;
        }
        for node in segment.kernels() {
            let instruction = program.instruction(node.instruction);
            if !may_fall_to_host(instruction.op()) {
                let types: Vec<_> = operand_types(program, instruction).iter().map(|dtype| dtype.name()).collect();
                let kind = format!("{} of {}", instruction.op().name(), types.join(", "));
                first_of_each_kind.entry(kind).or_insert(instruction);
            }
        }
    });
    if first_of_each_kind.is_empty() {
        return Ok(());
    }
    let place = hardware.device.place();
    let mut error = Error::new(ErrorKind::Model, format!("{place} has no kernel for some of the model's instructions"));
    for (kind, first) in first_of_each_kind {
        error = error.with_line(format!("{kind}, as in {}", first.describe()));
    }
    Err(error.with_line("to run them on the host, give --allow-host, or `Options::allow_host`"))
}
