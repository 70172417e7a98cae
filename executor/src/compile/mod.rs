//! What is worked out once for a program: its segments, its frames' slots, their release lists, and its weights.

pub(crate) mod accelerator;
mod cut;
mod segment;
mod twins;

use indexmap::{IndexMap, IndexSet};
use oarlock_gc::{Buffers, Order};
use oarlock_ir::{InstructionId, Op, Program, RegionId, ValueId};
use slotmap::SecondaryMap;

use cut::{Cutter, Group};
pub(crate) use segment::{Entering, Node, Role, Segment};

use crate::compile::accelerator::{Side, Target, operand_types};
use crate::{Error, ErrorKind};

/// Where a frame finds a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Origin {
    Slot(usize),
    Constant(ValueId),
}

/// A region that an `if` or a `loop` runs, and the parent's slots that fill those after its parameters.
pub(crate) struct Branch {
    pub id: RegionId,
    pub plan: RegionPlan,
    pub captures: Vec<usize>,
}

/// An `if` or a `loop`.
pub(crate) struct Control {
    pub instruction: InstructionId,
    pub operands: Vec<Origin>,
    pub branches: Vec<Branch>,
    pub results: Vec<usize>,
}

pub(crate) enum Piece {
    Segment(Segment),
    Control(Control),
}

/// One region, as pieces that run in turn. A frame's first slots are the parameters, and then the captures.
pub(crate) struct RegionPlan {
    /// The value in each slot.
    pub slots: Vec<ValueId>,
    /// Each piece, and the slots that are emptied after it.
    pub pieces: Vec<(Piece, Vec<usize>)>,
    /// Each result, and whether no later one has the same origin, so that it can be moved out.
    pub results: Vec<(Origin, bool)>,
}

impl RegionPlan {
    pub fn new(program: &Program, reads: &SecondaryMap<ValueId, usize>, target: Target) -> Result<Self, Error> {
        Planner { program, reads, target, cutter: Cutter::new(program, reads, target) }.plan(program.root(), &[])
    }

    /// Names each kind of instruction that the device has no kernel for, if there are any.
    pub fn refuse_host_kernels(&self, program: &Program, target: Target) -> Result<(), Error> {
        let mut missing = IndexMap::new();
        self.for_each_segment(&mut |segment| {
            let kernels =
                segment.nodes.iter().filter(|node| segment.side != target.home() && node.role == Role::Kernel);
            for instruction in kernels.map(|node| program.instruction(node.instruction)) {
                if !matches!(instruction.op(), Op::Custom(_) | Op::Assert { .. }) {
                    let types: Vec<_> = operand_types(program, instruction).iter().map(|dtype| dtype.name()).collect();
                    missing
                        .entry(format!("{} of {}", instruction.op().name(), types.join(", ")))
                        .or_insert(instruction);
                }
            }
        });
        if missing.is_empty() {
            return Ok(());
        }
        let error =
            Error::new(ErrorKind::Model, format!("{} has no kernel for some of the model's instructions", target.0));
        let error = missing
            .iter()
            .fold(error, |error, (what, first)| error.with_line(format!("{what}, as in {}", first.describe())));
        Err(error.with_line("to run them on the host, give --allow-host, or `Options::allow_host`"))
    }

    /// Visits the segments of this region and of those inside it.
    pub fn for_each_segment(&self, visit: &mut impl FnMut(&Segment)) {
        for (piece, _) in &self.pieces {
            match piece {
                Piece::Segment(segment) => visit(segment),
                Piece::Control(control) => {
                    control.branches.iter().for_each(|branch| branch.plan.for_each_segment(visit))
                }
            }
        }
    }
}

struct Planner<'a> {
    program: &'a Program,
    reads: &'a SecondaryMap<ValueId, usize>,
    target: Target,
    cutter: Cutter<'a>,
}

impl Planner<'_> {
    /// What a region takes from outside, leaving out constants, which need no slot, and what only dead code uses.
    fn captures(&self, region: RegionId) -> Vec<ValueId> {
        let mut captures = self.program.captures(region);
        captures.retain(|&value| self.program.constant(value).is_none() && self.reads.contains_key(value));
        captures
    }

    /// The values that a later piece than their own uses, and whether it reads their elements.
    fn crossing(&self, id: RegionId, groups: &[Group]) -> IndexMap<ValueId, bool> {
        let program = self.program;
        let mut crossing: IndexMap<_, _> = program.region(id).results().iter().map(|&value| (value, true)).collect();
        let mut home = slotmap::SparseSecondaryMap::new();
        for (piece, group) in groups.iter().enumerate() {
            for &(id, role) in &group.instructions {
                let instruction = program.instruction(id);
                let operands = instruction
                    .operands()
                    .iter()
                    .enumerate()
                    .map(|(position, &value)| (value, role.reads(instruction.op(), position)));
                let captured = instruction.regions().iter().flat_map(|&region| self.captures(region));
                for (value, read) in operands.chain(captured.map(|value| (value, self.reads[value] > 0))) {
                    if groups.len() > 1 && home.get(value) != Some(&piece) {
                        *crossing.entry(value).or_default() |= read;
                    }
                }
                if groups.len() > 1 {
                    home.extend(instruction.results().iter().map(|&value| (value, piece)));
                }
            }
        }
        crossing
    }

    fn plan(&mut self, id: RegionId, captures: &[ValueId]) -> Result<RegionPlan, Error> {
        let (program, region) = (self.program, self.program.region(id));
        let groups = self.cutter.cut(id);
        let crossing = self.crossing(id, &groups);
        let mut slots: IndexSet<ValueId> = region.parameters().iter().chain(captures).copied().collect();
        let origin = |slots: &mut IndexSet<ValueId>, value| match program.constant(value) {
            Some(_) => Origin::Constant(value),
            None => Origin::Slot(slots.insert_full(value).0),
        };
        let mut pieces = Vec::with_capacity(groups.len());
        for group in groups {
            if !group.is_control {
                pieces.push(Piece::Segment(Segment::new(
                    program,
                    &group.instructions,
                    (self.target, group.side.unwrap_or(Side::Host)),
                    &crossing,
                    &mut slots,
                )));
                continue;
            }
            let (id, mut branches) = (group.instructions[0].0, Vec::new());
            let instruction = program.instruction(id);
            for &inner in instruction.regions() {
                let captured = self.captures(inner);
                let captures = captured.iter().map(|&value| slots.insert_full(value).0).collect();
                branches.push(Branch { id: inner, plan: self.plan(inner, &captured)?, captures });
            }
            let operands = instruction.operands().iter().map(|&value| origin(&mut slots, value)).collect();
            let results = instruction.results().iter().map(|&value| slots.insert_full(value).0).collect();
            pieces.push(Piece::Control(Control { instruction: id, operands, branches, results }));
        }
        let origins: Vec<Origin> = region.results().iter().map(|&value| origin(&mut slots, value)).collect();
        let last: IndexMap<Origin, usize> = origins.iter().copied().zip(0..).collect();
        let results = origins.iter().zip(0..).map(|(origin, position)| (*origin, last[origin] == position)).collect();
        let releases =
            release_lists(slots.len(), &pieces, &origins).map_err(|cause| Error::new(ErrorKind::Model, cause))?;
        Ok(RegionPlan {
            slots: slots.into_iter().collect(),
            pieces: pieces.into_iter().zip(releases).collect(),
            results,
        })
    }
}

fn release_lists(slots: usize, pieces: &[Piece], results: &[Origin]) -> Result<Vec<Vec<usize>>, oarlock_gc::Error> {
    let slot = |origin: &Origin| if let Origin::Slot(slot) = *origin { Some(slot) } else { None };
    let mut buffers = Buffers::with_capacity(slots);
    // Sizes play no part in release lists.
    (0..slots).for_each(|_| _ = buffers.add(1, 1));
    for (task, piece) in pieces.iter().enumerate() {
        match piece {
            Piece::Segment(segment) => {
                segment.entering.iter().for_each(|value| buffers.read(task, value.slot));
                segment.leaving.iter().for_each(|value| buffers.write(task, value.slot));
            }
            Piece::Control(control) => {
                let captures = control.branches.iter().flat_map(|branch| branch.captures.iter().copied());
                control.operands.iter().filter_map(slot).chain(captures).for_each(|slot| buffers.read(task, slot));
                control.results.iter().for_each(|&slot| buffers.write(task, slot));
            }
        }
    }
    results.iter().filter_map(slot).for_each(|slot| buffers.keep(slot));
    let releases = buffers.releases(&Order::program(pieces.len()))?;
    Ok((0..pieces.len()).map(|task| releases.after(task).to_vec()).collect())
}
