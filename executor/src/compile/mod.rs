//! Compiling: what is worked out once for a program, whatever its inputs' shapes.
//!
//! Each instruction gets a [role](roles), and each region is [cut] into [segments](segment) and control flow. A value
//! that passes from one of those sections to another gets a slot in the [region]'s frame, and each section gets
//! the list of the slots that it is the last to use. So a run decides nothing about releasing memory. Compiling also
//! finds the [appends] that can be done in place, and the values that a device stores as [halves].

mod appends;
mod cut;
mod elastic;
mod halves;
mod liveness;
mod region;
mod roles;
mod segment;
mod twins;
mod uses;

use indexmap::IndexMap;
use oarlock_ir::{Instruction, Program, ValueId};
use slotmap::SecondaryMap;

pub(crate) use appends::{APPEND_CACHE, APPEND_POSITIONS, APPEND_ROWS, Appends, Cache, CacheId};
pub(crate) use liveness::Liveness;
pub(crate) use region::{Branch, CompiledRegion, Control, LOOP_CONTROLS, Origin, RegionResult, Section, SlotId};
pub(crate) use roles::{Role, Roles, assign_roles};
pub(crate) use segment::{
    Entering, Leaving, LocalId, Node, NodeId, Placing, Segment, SegmentAppend, SegmentId, can_fail,
};

use crate::hardware::{Hardware, may_fall_to_host, operand_types};
use crate::optimize::variables::Link;
use crate::{Error, ErrorKind};

/// What a program is compiled for.
pub(crate) struct Request<'a> {
    /// For each output, whether it is computed.
    pub wanted: &'a [bool],
    pub links: &'a [Link],
}

/// A program that is compiled for some of its outputs.
pub(crate) struct Compiled {
    pub root: CompiledRegion,
    pub appends: Appends,
}

/// Compiles a program's root region, and all those inside it.
pub(crate) fn compile(program: &Program, hardware: &Hardware, request: &Request<'_>) -> Result<Compiled, Error> {
    let outputs = program.outputs().iter().zip(request.wanted);
    let outputs: Vec<Option<ValueId>> = outputs.map(|(output, wanted)| wanted.then_some(output.value)).collect();
    let liveness = Liveness::for_outputs(program, &Vec::from_iter(outputs.iter().flatten().copied()));
    let attempt = |allows_elastic| {
        let appends = Appends::find(program, &liveness, request, allows_elastic);
        let roles = assign_roles(program, &liveness, &appends);
        let mut compiler = region::Compiler::new(program, &liveness, &roles, &appends, hardware);
        let root = compiler.compile_region(program.root(), &[], &outputs)?;
        Ok(Compiled { root, appends })
    };
    let compiled = attempt(true)?;
    if splits_elastic_group(&compiled) { attempt(false) } else { Ok(compiled) }
}

fn splits_elastic_group(Compiled { root, appends }: &Compiled) -> bool {
    if appends.elastic_groups.is_empty() {
        return false;
    }
    let mut segments = SecondaryMap::new();
    root.for_each_segment(&mut |segment| {
        segments.extend(segment.nodes.iter().map(|node| (node.instruction, segment.id)));
    });
    appends.elastic_groups.iter().any(|group| group.iter().any(|&id| segments.get(id) != segments.get(group[0])))
}

/// The instructions whose kernels run on the host, though there is a device.
pub(crate) fn host_kernels<'a>(
    program: &'a Program,
    root: &CompiledRegion,
    hardware: &Hardware,
) -> Vec<&'a Instruction> {
    let mut instructions = Vec::new();
    root.for_each_segment(&mut |segment| {
        if segment.side != hardware.home() {
            instructions.extend(segment.kernels().map(|node| program.instruction(node.instruction)));
        }
    });
    instructions
}

/// Fails if the device lacks a kernel that the program needs, and names each kind of such instruction.
pub(crate) fn refuse_host_kernels(program: &Program, root: &CompiledRegion, hardware: &Hardware) -> Result<(), Error> {
    let mut first_of_each_kind = IndexMap::<String, &Instruction>::new();
    for instruction in host_kernels(program, root, hardware) {
        if !may_fall_to_host(instruction.op()) {
            let types: Vec<_> = operand_types(program, instruction).iter().map(|dtype| dtype.name()).collect();
            let kind = format!("{} of {}", instruction.op().name(), types.join(", "));
            first_of_each_kind.entry(kind).or_insert(instruction);
        }
    }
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
