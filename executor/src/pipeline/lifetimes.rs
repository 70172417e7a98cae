//! Which values are live between consecutive groups of a program's instructions, be those units or stages.

use std::ops::Range;

use indexmap::{IndexMap, IndexSet};
use oarlock_gc::{Buffers, Order};
use oarlock_ir::{InstructionId, Program, ValueId};
use slotmap::SecondaryMap;

use crate::compile::Liveness;
use crate::{Error, ErrorKind};

/// The group of each live instruction of the root region, constants aside. No value is used in a group before its own.
pub(super) type Groups = SecondaryMap<InstructionId, usize>;

/// For each value that leaves its group, the boundaries that it crosses. Boundary `n` lies before group `n`, so inputs
/// cross the first and outputs the last. Constants cross none, except that one that is an output comes from the last group.
pub(super) fn crossed_boundaries(
    program: &Program,
    liveness: &Liveness<'_>,
    groups: &Groups,
    group_count: usize,
) -> Result<IndexMap<ValueId, Range<usize>>, Error> {
    // To the collector, a group is a task and a value is a buffer, whose id is its position here.
    let mut first_boundaries: IndexMap<ValueId, usize> =
        program.inputs().iter().map(|input| (input.value, 0)).collect();
    let mut buffers = Buffers::new();
    for _ in program.inputs() {
        buffers.add(1, 1);
    }
    for &id in program.region(program.root()).instructions() {
        let Some(&group) = groups.get(id) else { continue };
        let instruction = program.instruction(id);
        for used in liveness.uses(instruction) {
            if let Some(buffer) = first_boundaries.get_index_of(&used) {
                buffers.read(group, buffer);
            }
        }
        for &result in instruction.results() {
            first_boundaries.insert(result, group + 1);
            buffers.add(1, 1);
        }
    }
    let releases =
        buffers.releases(&Order::program(group_count)).map_err(|cause| Error::new(ErrorKind::Model, cause))?;

    let outputs: IndexSet<ValueId> = program.outputs().iter().map(|output| output.value).collect();
    let mut crossed = IndexMap::new();
    for (buffer, (&value, &first)) in first_boundaries.iter().enumerate() {
        let last =
            if outputs.contains(&value) { Some(group_count) } else { releases.last_users(buffer).last().copied() };
        if let Some(last) = last
            && first <= last
        {
            crossed.insert(value, first..last + 1);
        }
    }
    for output in outputs {
        crossed.entry(output).or_insert(group_count..group_count + 1);
    }
    Ok(crossed)
}
