//! Weights: each constant that a run needs, stored once in one buffer for each side, as its kernel wants it.
//!
//! They are first [laid out](layout), which sizes them from their shapes alone, and then [filled](fill), which decides nothing. So a model
//! that is too large is refused before it is read, and a buffer could be filled from anywhere.

mod fill;
mod layout;

use std::ops::Range;

use index_vec::IndexVec;
use oarlock_device::Buffer;
use oarlock_ir::{Fact, InstructionId, ValueId};
use oarlock_kernels::{Bytes, Packing};
use slotmap::SecondaryMap;

use layout::{FormId, PackedOperand};
pub(crate) use layout::{WeightLayout, choose_packing, growth_allowance};

use crate::Weight;

/// One side's weights. They no longer refer to the model's file.
pub(crate) struct Weights {
    buffer: Buffer,
    /// The largest forms, for reports.
    largest: Vec<Weight>,
    ranges: IndexVec<FormId, Range<usize>>,
    plain: SecondaryMap<ValueId, FormId>,
    packed: SecondaryMap<InstructionId, PackedOperand>,
    /// Constants that are read as sizes, and are too long for the program to track their elements.
    long_sizes: SecondaryMap<ValueId, Fact>,
}

/// An operand that is stored in a kernel's own layout.
#[derive(Clone, Copy)]
pub(crate) struct Packed {
    /// Its position among the instruction's operands.
    pub operand: usize,
    pub packing: Packing,
    pub bytes: Bytes,
}

impl Packed {
    /// Whether the operand at this position is in these bytes. A layout may hold those that follow its first one too.
    pub fn holds(&self, position: usize) -> bool {
        (self.operand..self.operand + self.packing.operand_count()).contains(&position)
    }
}

impl Weights {
    pub fn byte_count(&self) -> usize {
        self.buffer.len()
    }

    pub fn largest(&self) -> &[Weight] {
        &self.largest
    }

    /// A constant in row-major order, if anything reads it so.
    pub fn plain(&self, value: ValueId) -> Option<Bytes> {
        self.plain.get(value).map(|&form| self.bytes(form))
    }

    /// The operand of an instruction that is packed, if one is.
    pub fn packed(&self, instruction: InstructionId) -> Option<Packed> {
        let &PackedOperand { operand, packing, form } = self.packed.get(instruction)?;
        Some(Packed { operand, packing, bytes: self.bytes(form) })
    }

    /// The elements of a constant that is read as a size, if the program itself does not know them.
    pub fn long_size(&self, value: ValueId) -> Option<&Fact> {
        self.long_sizes.get(value)
    }

    fn bytes(&self, form: FormId) -> Bytes {
        let range = &self.ranges[form];
        Bytes { start: std::ptr::with_exposed_provenance_mut(self.buffer.address() + range.start), length: range.len() }
    }
}
