//! A region as sections that run in turn, with a slot for each value that passes between them.

use index_vec::{IndexVec, define_index_type};
use indexmap::{IndexMap, IndexSet};
use oarlock_gc::{Buffers, Order};
use oarlock_ir::{InstructionId, Program, RegionId, ValueId};
use slotmap::SparseSecondaryMap;

use super::cut::{Cutter, Group};
use super::segment::{Segment, SegmentBuilder, SegmentId};
use super::{Appends, Liveness, Roles};
use crate::hardware::Hardware;
use crate::{Error, ErrorKind};

/// How many of a loop's operands, and of its body's parameters, come before the carried values.
pub(crate) const LOOP_CONTROLS: usize = 2;

define_index_type! {
    /// A place for one value in a region's frame. The first are the region's parameters, and then its captures.
    pub(crate) struct SlotId = usize;
}

/// Where a frame finds a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Origin {
    Slot(SlotId),
    /// In the weights. A constant needs no slot.
    Constant(ValueId),
}

impl Origin {
    pub fn slot(self) -> Option<SlotId> {
        match self {
            Self::Slot(slot) => Some(slot),
            Self::Constant(_) => None,
        }
    }
}

/// One branch of an `if`, or the body of a `loop`.
pub(crate) struct Branch {
    pub id: RegionId,
    pub region: CompiledRegion,
    /// The parent's slots that fill those after the region's parameters.
    pub captures: Vec<SlotId>,
}

/// An `if` or a `loop`. An operation on sequences and a measure of an input are such too, with no branches.
pub(crate) struct Control {
    pub instruction: InstructionId,
    pub operands: Vec<Origin>,
    /// For each operand, whether neither a later one nor a later section has its slot.
    pub last_uses: Vec<bool>,
    pub branches: Vec<Branch>,
    pub results: Vec<SlotId>,
}

/// What a region is cut into.
pub(crate) enum Section {
    Segment(Segment),
    Control(Control),
}

pub(crate) struct RegionResult {
    pub origin: Origin,
    /// Whether no later result has the same origin, so that this one can be moved out of the frame.
    pub is_last_use: bool,
}

pub(crate) struct CompiledRegion {
    /// The value in each slot.
    pub slots: IndexVec<SlotId, ValueId>,
    pub sections: Vec<Section>,
    /// For each section, the slots that are emptied after it.
    pub releases: Vec<Vec<SlotId>>,
    /// An output that is not wanted has none.
    pub results: Vec<Option<RegionResult>>,
}

impl CompiledRegion {
    /// Visits the segments of this region and of those inside it.
    pub fn for_each_segment(&self, visit: &mut impl FnMut(&Segment)) {
        for section in &self.sections {
            match section {
                Section::Segment(segment) => visit(segment),
                Section::Control(control) => {
                    for branch in &control.branches {
                        branch.region.for_each_segment(visit);
                    }
                }
            }
        }
    }
}

/// The slots of a region that is being compiled.
#[derive(Default)]
pub(super) struct Slots(IndexSet<ValueId>);

impl Slots {
    /// A value's slot, which is added if it has none yet.
    pub fn slot(&mut self, value: ValueId) -> SlotId {
        SlotId::new(self.0.insert_full(value).0)
    }

    pub fn origin(&mut self, program: &Program, value: ValueId) -> Origin {
        if program.constant(value).is_some() { Origin::Constant(value) } else { Origin::Slot(self.slot(value)) }
    }
}

/// What is wanted of a value outside the section that makes it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Wanted {
    Shape,
    Elements,
}

pub(super) struct Compiler<'a> {
    program: &'a Program,
    liveness: &'a Liveness<'a>,
    roles: &'a Roles,
    appends: &'a Appends,
    hardware: &'a Hardware,
    cutter: Cutter<'a>,
    next_segment: SegmentId,
}

impl<'a> Compiler<'a> {
    pub fn new(
        program: &'a Program,
        liveness: &'a Liveness<'a>,
        roles: &'a Roles,
        appends: &'a Appends,
        hardware: &'a Hardware,
    ) -> Self {
        let cutter = Cutter::new(program, roles, appends, hardware);
        Self { program, liveness, roles, appends, hardware, cutter, next_segment: SegmentId::new(0) }
    }

    /// `results` has those of the region's that are wanted.
    pub fn compile_region(
        &mut self,
        id: RegionId,
        captures: &[ValueId],
        results: &[Option<ValueId>],
    ) -> Result<CompiledRegion, Error> {
        let region = self.program.region(id);
        let groups = self.cutter.cut(id);
        let crossing = self.crossing_values(results, &groups);
        let mut slots = Slots(region.parameters().iter().chain(captures).copied().collect());

        let mut sections = Vec::with_capacity(groups.len());
        for group in groups {
            sections.push(match group {
                Group::Control(instruction) => Section::Control(self.compile_control(instruction, &mut slots)?),
                Group::Straight(straight) => {
                    let builder = SegmentBuilder::new(self.program, self.roles, self.appends, self.hardware, &straight);
                    let segment = builder.build(self.next_segment, &crossing, &mut slots);
                    self.next_segment += 1;
                    Section::Segment(segment)
                }
            });
        }

        let origins: Vec<Option<Origin>> =
            results.iter().map(|value| value.map(|value| slots.origin(self.program, value))).collect();
        if id == self.program.root() {
            mark_outputs(&mut sections, &origins);
        }
        let slots: IndexVec<SlotId, ValueId> = slots.0.into_iter().collect();
        let releases = release_lists(slots.len(), &sections, &origins);
        let releases = releases.map_err(|cause| Error::new(ErrorKind::Model, cause))?;
        for (section, released) in sections.iter_mut().zip(&releases) {
            if let Section::Control(control) = section {
                let mut unclaimed: IndexSet<Origin> = released.iter().copied().map(Origin::Slot).collect();
                control.last_uses = control.operands.iter().rev().map(|origin| unclaimed.swap_remove(origin)).collect();
                control.last_uses.reverse();
            }
        }
        Ok(CompiledRegion { slots, sections, releases, results: mark_last_uses(&origins) })
    }

    fn compile_control(&mut self, id: InstructionId, slots: &mut Slots) -> Result<Control, Error> {
        let instruction = self.program.instruction(id);
        let mut branches = Vec::new();
        for &inner in instruction.regions() {
            let captured = self.captures(inner);
            let captures = captured.iter().map(|&value| slots.slot(value)).collect();
            let results = Vec::from_iter(self.program.region(inner).results().iter().copied().map(Some));
            branches.push(Branch { id: inner, region: self.compile_region(inner, &captured, &results)?, captures });
        }
        let operands = instruction.operands().iter().map(|&value| slots.origin(self.program, value)).collect();
        let results = instruction.results().iter().map(|&value| slots.slot(value)).collect();
        Ok(Control { instruction: id, operands, last_uses: Vec::new(), branches, results })
    }

    /// The values that a region takes from its parent's frame.
    fn captures(&self, region: RegionId) -> Vec<ValueId> {
        let mut captures = self.liveness.captures(region);
        captures.retain(|&value| self.program.constant(value).is_none());
        captures
    }

    /// The values that are used outside the group that makes them: by a later group, or as the region's results.
    fn crossing_values(&self, results: &[Option<ValueId>], groups: &[Group]) -> IndexMap<ValueId, Wanted> {
        let mut crossing: IndexMap<_, _> = results.iter().flatten().map(|&value| (value, Wanted::Elements)).collect();
        if groups.len() < 2 {
            return crossing;
        }
        let mut made_by = SparseSecondaryMap::new();
        for (number, group) in groups.iter().enumerate() {
            for &id in group.instructions() {
                let instruction = self.program.instruction(id);
                let mut note_use = |value: ValueId, is_read: bool| {
                    if made_by.get(value) != Some(&number) {
                        let wanted = crossing.entry(value).or_insert(Wanted::Shape);
                        if is_read {
                            *wanted = Wanted::Elements;
                        }
                    }
                };
                for (position, &operand) in instruction.operands().iter().enumerate() {
                    note_use(operand, self.roles[id].reads(instruction.op(), position));
                }
                for captured in instruction.regions().iter().flat_map(|&inner| self.captures(inner)) {
                    note_use(captured, self.liveness.is_read(captured));
                }
                made_by.extend(instruction.results().iter().map(|&result| (result, number)));
            }
        }
        crossing
    }
}

fn mark_last_uses(origins: &[Option<Origin>]) -> Vec<Option<RegionResult>> {
    let last_positions: IndexMap<Option<Origin>, usize> = origins.iter().copied().zip(0..).collect();
    let result = |(position, &origin): (usize, &Option<Origin>)| {
        Some(RegionResult { origin: origin?, is_last_use: last_positions[&origin] == position })
    };
    origins.iter().enumerate().map(result).collect()
}

/// Tells each value that leaves a segment of the root region which output it is, if any.
fn mark_outputs(sections: &mut [Section], origins: &[Option<Origin>]) {
    let positions: IndexMap<Option<Origin>, usize> = origins.iter().copied().zip(0..).collect();
    for section in sections {
        let Section::Segment(segment) = section else { continue };
        for leaving in &mut segment.leaving {
            leaving.output = positions.get(&Some(Origin::Slot(leaving.slot))).copied();
        }
    }
}

/// For each section, the slots that it is the last to use. To the collector, a section is a task and a slot is a buffer.
fn release_lists(
    slot_count: usize,
    sections: &[Section],
    results: &[Option<Origin>],
) -> Result<Vec<Vec<SlotId>>, oarlock_gc::Error> {
    let mut buffers = Buffers::with_capacity(slot_count);
    for _ in 0..slot_count {
        // Sizes and alignments play no part in release lists.
        buffers.add(1, 1);
    }
    for (task, section) in sections.iter().enumerate() {
        match section {
            Section::Segment(segment) => {
                for value in &segment.entering {
                    buffers.read(task, value.slot.index());
                }
                for value in &segment.leaving {
                    buffers.write(task, value.slot.index());
                }
            }
            Section::Control(control) => {
                let operands = control.operands.iter().filter_map(|origin| origin.slot());
                let captures = control.branches.iter().flat_map(|branch| branch.captures.iter().copied());
                for slot in operands.chain(captures) {
                    buffers.read(task, slot.index());
                }
                for slot in &control.results {
                    buffers.write(task, slot.index());
                }
            }
        }
    }
    for slot in results.iter().flatten().filter_map(|origin| origin.slot()) {
        buffers.keep(slot.index());
    }
    let releases = buffers.releases(&Order::program(sections.len()))?;
    let list = |task| releases.after(task).iter().copied().map(SlotId::new).collect();
    Ok((0..sections.len()).map(list).collect())
}
