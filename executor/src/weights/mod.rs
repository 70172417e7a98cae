//! Reads each constant that a run needs, once, into one buffer, in the layout that its kernel wants.

use indexmap::IndexMap;
use oarlock_device::{Buffer, Device, Place, Stream};
use oarlock_ir::{Constant, Fact, InstructionId, Op, Program, ValueId};
use oarlock_kernels::{Bytes, Machine, Packing};
use slotmap::SecondaryMap;

use crate::Error;
use crate::base::error::out_of_memory;
use crate::compile::accelerator::Side;
use crate::compile::{Origin, Piece, RegionPlan, Role};

/// How much faster layouts may add to weights of this size.
pub(crate) fn growth_allowance(bytes: usize) -> usize {
    (20 << 20) + bytes / 4
}

/// An operand that is stored in a kernel's own layout.
#[derive(Clone, Copy)]
pub(crate) struct Packed {
    pub operand: usize,
    pub packing: Packing,
    entry: usize,
}

pub(crate) struct Weights {
    buffer: Buffer,
    /// The offset and length of each stored form.
    ranges: Vec<(usize, usize)>,
    plain: SecondaryMap<ValueId, usize>,
    packed: SecondaryMap<InstructionId, Packed>,
    /// Constants that are read as sizes, and are too long for the program to track.
    sizes: SecondaryMap<ValueId, Fact>,
}

/// A form to store, and an instruction that uses it.
struct Entry {
    constant: Constant,
    packing: Option<Packing>,
    user: Option<InstructionId>,
}

impl Entry {
    fn bytes(&self) -> usize {
        self.packing.map_or(self.constant.byte_count(), |packing| packing.bytes())
    }

    fn write(&self, bytes: &mut [u8]) -> Result<(), oarlock_ir::Error> {
        match self.packing {
            Some(packing) => packing.pack(&self.constant, bytes),
            None => self.constant.read(0, bytes),
        }
    }

    /// For a device, it passes through the host's memory alone.
    fn store(&self, buffer: &mut Buffer, (offset, length): (usize, usize), stream: &Stream) -> Result<(), Error> {
        if let Some(bytes) = buffer.host_bytes_mut() {
            return Ok(self.write(&mut bytes[offset..][..length])?);
        }
        let mut staging = Device::open(Place::Cpu)?.allocate(length)?;
        let bytes = staging.host_bytes_mut().unwrap_or_default();
        self.write(bytes)?;
        Ok(stream.upload(bytes, buffer, offset)?)
    }
}

#[derive(Default)]
struct Wanted {
    entries: IndexMap<(Constant, Option<Packing>), Entry>,
    plain: SecondaryMap<ValueId, usize>,
    packed: SecondaryMap<InstructionId, Packed>,
    /// Tables that are gathered from. Their form is chosen last, as a matmul may have packed them already.
    tables: Vec<(ValueId, InstructionId)>,
    sizes: Vec<ValueId>,
}

impl Wanted {
    fn add_plain(&mut self, program: &Program, value: ValueId, user: Option<InstructionId>) {
        if let Some(constant) = program.constant(value) {
            let entry = self.add_entry(constant, None, user);
            self.plain.insert(value, entry);
        }
    }

    /// What control flow and results take directly is kept on the host.
    fn add_region(&mut self, program: &Program, machine: Option<&Machine>, plan: &RegionPlan, side: Side) {
        let mut origins: Vec<Origin> = plan.results.iter().map(|&(origin, _)| origin).collect();
        for (piece, _) in &plan.pieces {
            match piece {
                Piece::Segment(segment) if segment.side != side => {}
                Piece::Segment(segment) => {
                    let early =
                        segment.constants.iter().filter(|&&(value, early)| early && !program.fact(value).is_known());
                    self.sizes.extend(early.map(|&(value, _)| value));
                    for node in segment.nodes.iter().filter(|node| node.role == Role::Kernel) {
                        self.add_instruction(program, machine, node.instruction);
                    }
                }
                Piece::Control(control) => {
                    origins.extend(&control.operands);
                    control.branches.iter().for_each(|branch| self.add_region(program, machine, &branch.plan, side));
                }
            }
        }
        for origin in origins {
            if let (Origin::Constant(value), Side::Host) = (origin, side) {
                self.add_plain(program, value, None);
            }
        }
    }

    fn add_instruction(&mut self, program: &Program, machine: Option<&Machine>, id: InstructionId) {
        let (op, operands) = (program.instruction(id).op(), program.instruction(id).operands());
        for (operand, &value) in operands.iter().enumerate().filter(|(position, _)| !op.reads_as_size(*position)) {
            let Some(constant) = program.constant(value) else { continue };
            match machine
                .filter(|_| operand == 1)
                .and_then(|machine| Packing::choose(machine, op, program.ty(operands[0]).dtype(), constant))
            {
                Some(packing) => {
                    let entry = self.add_entry(constant, Some(packing), Some(id));
                    self.packed.insert(id, Packed { operand, packing, entry });
                }
                None if operand == 0 && *op == (Op::Gather { axis: 0 }) => self.tables.push((value, id)),
                None => self.add_plain(program, value, Some(id)),
            }
        }
    }

    /// Switches convolutions to faster and larger layouts, the cheapest first, while the weights stay near their own size.
    fn enlarge(&mut self, program: &Program, machine: &Machine) {
        // A form that several instructions share is enlarged only if they all agree.
        let mut offers = IndexMap::<usize, Option<Packing>>::new();
        for (id, packed) in &self.packed {
            let offer = packed.packing.enlarged(machine, program.instruction(id).op());
            offers
                .entry(packed.entry)
                .and_modify(|earlier| *earlier = earlier.filter(|_| *earlier == offer))
                .or_insert(offer);
        }
        let bytes = |entry: usize| self.entries[entry].bytes();
        let mut offers: Vec<_> = offers
            .into_iter()
            .filter_map(|(entry, offer)| Some((offer?.bytes().saturating_sub(bytes(entry)), entry, offer?)))
            .collect();
        offers.sort_by_key(|&(growth, entry, _)| (growth, entry));
        let mut room = growth_allowance(self.entries.values().map(Entry::bytes).fold(0, usize::saturating_add));
        for (growth, entry, packing) in offers {
            let Some(left) = room.checked_sub(growth) else { break };
            (room, self.entries[entry].packing) = (left, Some(packing));
        }
        for packed in self.packed.values_mut() {
            packed.packing = self.entries[packed.entry].packing.unwrap_or(packed.packing);
        }
    }

    fn add_entry(&mut self, constant: &Constant, packing: Option<Packing>, user: Option<InstructionId>) -> usize {
        self.entries.insert_full((constant.clone(), packing), Entry { constant: constant.clone(), packing, user }).0
    }

    fn add_tables(&mut self, program: &Program) {
        let shared: IndexMap<Constant, Packed> = (self.entries.keys().enumerate())
            .filter_map(|(entry, (constant, packing))| {
                let packing = packing.filter(Packing::serves_gather)?;
                Some((constant.as_transposed()?.0.clone(), Packed { operand: 0, packing, entry }))
            })
            .collect();
        for (value, id) in std::mem::take(&mut self.tables) {
            match program.constant(value).and_then(|table| shared.get(table)) {
                Some(&packed) => _ = self.packed.insert(id, packed),
                None => self.add_plain(program, value, Some(id)),
            }
        }
    }
}

impl Weights {
    /// Reads what one side needs. With no `machine` to pack for, all of it stays in row-major order.
    pub fn load(
        program: &Program,
        (plan, side): (&RegionPlan, Side),
        machine: Option<&Machine>,
        device: &Device,
        limit: Option<usize>,
    ) -> Result<Self, Error> {
        let mut wanted = Wanted::default();
        wanted.add_region(program, machine, plan, side);
        wanted.add_tables(program);
        if let Some(machine) = machine {
            wanted.enlarge(program, machine);
        }

        let (mut ranges, mut total) = (Vec::with_capacity(wanted.entries.len()), 0_usize);
        for length in wanted.entries.values().map(Entry::bytes) {
            let offset = total.next_multiple_of(if length >= Buffer::ALIGNMENT { Buffer::ALIGNMENT } else { 16 });
            ranges.push((offset, length));
            total = offset.saturating_add(length).min(isize::MAX as usize);
        }
        let refuse = |limit| {
            let values = wanted.entries.values().zip(&ranges).map(|(Entry { constant, user, .. }, &(_, length))| {
                let user = user.map(|id| format!(" of {}", program.instruction(id).describe()));
                (length, format!("the {} weights{}", constant.ty(), user.unwrap_or_default()))
            });
            out_of_memory(total, limit, values.collect())
        };
        if limit.is_some_and(|limit| total > limit) {
            return Err(refuse(limit));
        }
        let mut buffer = device.allocate(total).map_err(|_| refuse(None))?;
        let stream = device.create_stream()?;
        let stored = wanted
            .entries
            .values()
            .zip(&ranges)
            .try_for_each(|(entry, &range)| entry.store(&mut buffer, range, &stream));
        stored.and(stream.synchronize().map_err(Error::from))?;
        let mut sizes = SecondaryMap::new();
        for (value, constant) in wanted.sizes.iter().filter_map(|&value| Some((value, program.constant(value)?))) {
            sizes.insert(value, Fact::from_bytes(constant.ty(), constant.load()?.bytes().unwrap_or_default()));
        }
        Ok(Self { buffer, ranges, plain: wanted.plain, packed: wanted.packed, sizes })
    }

    pub fn byte_count(&self) -> usize {
        self.buffer.len()
    }

    fn entry(&self, entry: usize) -> Bytes {
        let (offset, length) = self.ranges[entry];
        Bytes { start: std::ptr::with_exposed_provenance_mut(self.buffer.address() + offset), length }
    }

    /// A constant in row-major order, if anything reads it so.
    pub fn plain(&self, value: ValueId) -> Option<Bytes> {
        self.plain.get(value).map(|&entry| self.entry(entry))
    }

    /// The operand of an instruction that is packed, if one is.
    pub fn packed(&self, instruction: InstructionId) -> Option<(Packed, Bytes)> {
        self.packed.get(instruction).map(|&packed| (packed, self.entry(packed.entry)))
    }

    pub fn size_fact(&self, value: ValueId) -> Option<&Fact> {
        self.sizes.get(value)
    }
}
