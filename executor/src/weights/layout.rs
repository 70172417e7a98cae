//! Lays out one side's weights: which forms of which constants are stored, and where. No element is read until
//! the layout is known to fit.
//!
//! A *form* is one constant in one layout: row-major, or packed for a kernel. Three rules keep the buffer small.
//! Instructions that want the same form share it. A table that is gathered from is read out of a product's packed form,
//! if one has it: that is how a language model's embedding and head are stored once. And layouts that are faster but
//! larger, such as Winograd's, are granted from the cheapest up, until an [allowance](growth_allowance) is spent.

use std::ops::Range;

use index_vec::{IndexVec, define_index_type};
use indexmap::IndexMap;
use oarlock_device::Buffer;
use oarlock_ir::{Constant, Instruction, InstructionId, Op, Program, ValueId};
use oarlock_kernels::{Machine, Packing};
use slotmap::SecondaryMap;
use smallvec::{SmallVec, smallvec};

use crate::base::error::{MemoryUse, out_of_memory};
use crate::compile::{CompiledRegion, Origin, Section, Segment};
use crate::hardware::{Hardware, Side};
use crate::{Error, Weight};

/// Kernels take weights from their second operand on, and pack no other.
const WEIGHTS_OPERAND: usize = 1;
/// A gather's table is its first operand.
const TABLE_OPERAND: usize = 0;
/// A form that is shorter than a cache line is aligned only to this, which suits every element type.
const SMALL_ALIGNMENT: usize = 16;

define_index_type! {
    /// One stored form of a constant.
    pub(super) struct FormId = usize;
}

/// How many bytes faster layouts may add to weights of this size.
///
/// The numbers are a choice: a quarter keeps a large model's memory near the size of its file, and the fixed part lets
/// a small model have every fast layout.
pub(crate) fn growth_allowance(bytes: usize) -> usize {
    (20 << 20) + bytes / 4
}

/// The constants of one form. Only a kernel's layout can hold more than one.
type Constants = SmallVec<[Constant; 1]>;

/// Some of an instruction's operands, and the layout in which its kernel takes them.
pub(crate) struct ChosenPacking {
    pub packing: Packing,
    pub operands: Range<usize>,
    pub constants: Constants,
}

/// The most compact layout in which an instruction's kernel takes its weights, if it has constants to pack.
pub(crate) fn choose_packing(machine: &Machine, program: &Program, instruction: &Instruction) -> Option<ChosenPacking> {
    let operands = instruction.operands();
    let weights = operands.get(WEIGHTS_OPERAND..)?;
    let mut constants: Constants = weights.iter().map_while(|&value| program.constant(value).cloned()).collect();
    let packing = Packing::choose(machine, instruction.op(), program.ty(operands[0]).dtype(), &constants)?;
    constants.truncate(packing.operand_count());
    Some(ChosenPacking { packing, operands: WEIGHTS_OPERAND..WEIGHTS_OPERAND + constants.len(), constants })
}

/// An operand that is stored in a kernel's own layout.
#[derive(Clone, Copy)]
pub(super) struct PackedOperand {
    pub operand: usize,
    pub packing: Packing,
    pub form: FormId,
}

/// One constant in one layout, with any that the layout mixes in.
pub(super) struct Form {
    pub constants: Constants,
    /// `None` for row-major order.
    pub packing: Option<Packing>,
    /// Where it starts in the buffer.
    pub offset: usize,
    /// An instruction that uses it, for messages.
    user: Option<InstructionId>,
}

impl Form {
    pub fn byte_count(&self) -> usize {
        self.packing.map_or(self.constants[0].byte_count(), |packing| packing.bytes())
    }
}

/// Where everything lies in one side's buffer of weights.
#[derive(Default)]
pub(crate) struct WeightLayout {
    pub(super) forms: IndexVec<FormId, Form>,
    /// The constants that are stored in row-major order.
    pub(super) plain: SecondaryMap<ValueId, FormId>,
    pub(super) packed: SecondaryMap<InstructionId, PackedOperand>,
    /// Constants that are read as sizes, and are too long for the program to track their elements.
    pub(super) long_sizes: Vec<ValueId>,
    pub(super) byte_count: usize,
}

impl WeightLayout {
    /// Lays out what one side needs. It fails if that is more than `limit`.
    pub fn new(
        program: &Program,
        root: &CompiledRegion,
        hardware: &Hardware,
        side: Side,
        limit: Option<usize>,
    ) -> Result<Self, Error> {
        let machine = hardware.kernels(side).packs_for();
        let mut builder =
            Builder { program, machine, side, layout: Self::default(), known: IndexMap::new(), tables: Vec::new() };
        builder.add_region(root);
        builder.add_tables();
        let mut layout = builder.layout;
        if let Some(machine) = machine {
            layout.enlarge(program, machine);
        }
        layout.assign_offsets();
        if limit.is_some_and(|limit| layout.byte_count > limit) {
            return Err(layout.refusal(program, limit));
        }
        for form in &mut layout.forms {
            form.packing = form.packing.map(|packing| packing.narrowed(&form.constants));
        }
        layout.assign_offsets();
        for packed in layout.packed.values_mut() {
            packed.packing = layout.forms[packed.form].packing.expect("a packed operand has a packed form");
        }
        Ok(layout)
    }

    /// The error for weights that do not fit the limit or, if there is none, the system's memory.
    pub(super) fn refusal(&self, program: &Program, limit: Option<usize>) -> Error {
        let describe = |form: &Form| {
            let mut what = format!("the {} weights", form.constants[0].ty());
            if let Some(user) = form.user {
                what += &format!(" of {}", program.instruction(user).describe());
            }
            MemoryUse { bytes: form.byte_count(), what }
        };
        out_of_memory(self.byte_count, limit, self.forms.iter().map(describe).collect())
    }

    /// The largest forms, the largest first.
    pub(super) fn largest(&self, program: &Program) -> Vec<Weight> {
        let mut forms = Vec::from_iter(&self.forms);
        forms.sort_by_key(|form| std::cmp::Reverse(form.byte_count()));
        let describe = |form: &Form| Weight {
            ty: form.constants[0].ty(),
            bytes: form.byte_count(),
            sources: form.user.map(|user| program.instruction(user).sources().to_vec()).unwrap_or_default(),
        };
        forms.into_iter().take(Weight::MOST_LISTED).map(describe).collect()
    }

    /// Switches forms to faster and larger layouts, the cheapest first, while the allowance lasts.
    fn enlarge(&mut self, program: &Program, machine: &Machine) {
        struct Offer {
            form: FormId,
            packing: Packing,
            growth: usize,
        }

        // A form that several instructions share is enlarged only if they all agree.
        let mut agreed = IndexMap::<FormId, Option<Packing>>::new();
        for (id, packed) in &self.packed {
            let wanted = packed.packing.enlarged(machine, program.instruction(id).op());
            let so_far = agreed.entry(packed.form).or_insert(wanted);
            if *so_far != wanted {
                *so_far = None;
            }
        }
        let mut offers = Vec::new();
        for (form, packing) in agreed {
            if let Some(packing) = packing {
                let growth = packing.bytes().saturating_sub(self.forms[form].byte_count());
                offers.push(Offer { form, packing, growth });
            }
        }
        offers.sort_by_key(|offer| (offer.growth, offer.form));

        let mut room = growth_allowance(self.forms.iter().map(Form::byte_count).fold(0, usize::saturating_add));
        for offer in offers {
            if offer.growth > room {
                break;
            }
            room -= offer.growth;
            self.forms[offer.form].packing = Some(offer.packing);
        }
    }

    fn assign_offsets(&mut self) {
        self.byte_count = 0;
        for form in &mut self.forms {
            let length = form.byte_count();
            let alignment = if length >= Buffer::ALIGNMENT { Buffer::ALIGNMENT } else { SMALL_ALIGNMENT };
            form.offset = self.byte_count.next_multiple_of(alignment);
            // No allocation is that large, so a sum that saturates is refused later.
            self.byte_count = form.offset.saturating_add(length).min(isize::MAX as usize);
        }
    }
}

/// A constant, in terms of the one that the model stores.
#[derive(PartialEq, Eq, Hash)]
struct Stored {
    constant: Constant,
    is_transposed: bool,
}

impl Stored {
    fn of(constant: &Constant) -> Self {
        match constant.as_transposed() {
            Some((stored, [1, 0])) => Self { constant: stored.clone(), is_transposed: true },
            _ => Self { constant: constant.clone(), is_transposed: false },
        }
    }
}

/// Collects the forms that one side's instructions want.
struct Builder<'a> {
    program: &'a Program,
    /// The processor to pack for, if this side's kernels take packed weights.
    machine: Option<&'a Machine>,
    side: Side,
    layout: WeightLayout,
    known: IndexMap<(Constants, Option<Packing>), FormId>,
    /// The gathers from constant tables. Their forms are chosen last, as a product may pack the same table.
    tables: Vec<InstructionId>,
}

impl Builder<'_> {
    fn add_region(&mut self, region: &CompiledRegion) {
        let mut taken_by_frames: Vec<Origin> = region.results.iter().flatten().map(|result| result.origin).collect();
        for section in &region.sections {
            match section {
                Section::Segment(segment) if segment.side == self.side => self.add_segment(segment),
                Section::Segment(_) => {}
                Section::Control(control) => {
                    taken_by_frames.extend(&control.operands);
                    for branch in &control.branches {
                        self.add_region(&branch.region);
                    }
                }
            }
        }
        // A frame takes a constant from the host, and uploads it if need be.
        if self.side == Side::Host {
            for origin in taken_by_frames {
                if let Origin::Constant(value) = origin {
                    self.add_plain(value, None);
                }
            }
        }
    }

    fn add_segment(&mut self, segment: &Segment) {
        for constant in &segment.constants {
            if constant.is_read_early && !self.program.fact(constant.value).is_known() {
                self.layout.long_sizes.push(constant.value);
            }
        }
        for node in segment.kernels() {
            self.add_instruction(node.instruction);
        }
    }

    fn add_instruction(&mut self, id: InstructionId) {
        let instruction = self.program.instruction(id);
        let op = instruction.op();
        let mut packed_operands = 0..0;
        if let Some(chosen) = self.machine.and_then(|machine| choose_packing(machine, self.program, instruction)) {
            let ChosenPacking { packing, operands, constants } = chosen;
            let form = self.add_form(constants, Some(packing), Some(id));
            self.layout.packed.insert(id, PackedOperand { operand: operands.start, packing, form });
            packed_operands = operands;
        }
        for (operand, &value) in instruction.operands().iter().enumerate() {
            if self.program.constant(value).is_none() || op.reads_as_size(operand) || packed_operands.contains(&operand)
            {
                continue;
            }
            if operand == TABLE_OPERAND && *op == (Op::Gather { axis: 0 }) {
                self.tables.push(id);
            } else {
                self.add_plain(value, Some(id));
            }
        }
    }

    fn add_tables(&mut self) {
        // A product with a table's transpose holds the table's rows as its columns. The file may have either of the two.
        let mut packed_tables = IndexMap::<Stored, PackedOperand>::new();
        for (id, form) in self.layout.forms.iter_enumerated() {
            if let Some(packing) = form.packing
                && packing.serves_gather()
            {
                let matrix = Stored::of(&form.constants[0]);
                let table = Stored { is_transposed: !matrix.is_transposed, ..matrix };
                packed_tables.insert(table, PackedOperand { operand: TABLE_OPERAND, packing, form: id });
            }
        }
        for gather in std::mem::take(&mut self.tables) {
            let table = self.program.instruction(gather).operands()[TABLE_OPERAND];
            if let Some(&packed) = packed_tables.get(&Stored::of(self.constant(table))) {
                self.layout.packed.insert(gather, packed);
            } else {
                self.add_plain(table, Some(gather));
            }
        }
    }

    fn constant(&self, value: ValueId) -> &Constant {
        self.program.constant(value).expect("the value is a constant")
    }

    fn add_plain(&mut self, value: ValueId, user: Option<InstructionId>) {
        let constant = self.constant(value).clone();
        let form = self.add_form(smallvec![constant], None, user);
        self.layout.plain.insert(value, form);
    }

    fn add_form(&mut self, constants: Constants, packing: Option<Packing>, user: Option<InstructionId>) -> FormId {
        let forms = &mut self.layout.forms;
        let entry = self.known.entry((constants.clone(), packing));
        *entry.or_insert_with(|| forms.push(Form { constants, packing, offset: 0, user }))
    }
}
