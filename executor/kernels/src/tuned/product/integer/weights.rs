//! How the right-hand side of an 8-bit product is stored: signed, in panels in which each column has a few consecutive
//! depths side by side, as the instructions take them. The columns' sums follow the panels.

use oarlock_ir::DType;

use super::instructions::{Instructions, MOST_GROUP};
use crate::Machine;
use crate::tuned::product::Panels;

/// XORed into a byte, this turns `u8` into `i8` by taking 128 away, or `i8` into `u8` by adding it.
pub const SIGN_FLIP: u8 = 0x80;

/// The layout of one matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Weights {
    pub(super) instructions: Instructions,
    /// The depth and the columns are those of the matrix. In memory both are padded, so that there is one kind of tile.
    pub panels: Panels,
    /// XORed into the given weights and zero points, this makes them signed.
    pub(super) flip: u8,
}

impl Weights {
    /// The layout for a matrix that is not empty.
    pub fn new(machine: &Machine, dtype: DType, shape: &[usize]) -> Option<Self> {
        let &[depth @ (1..), columns @ (1..)] = shape else { return None };
        let instructions = Instructions::best(machine);
        let panels = Panels { depth, columns, width: instructions.panel_width(), lanes: instructions.lanes() };
        Some(Self { instructions, panels, flip: if dtype == DType::U8 { SIGN_FLIP } else { 0 } })
    }

    /// The layout for faster instructions, if `all` finds that every weight passes the test that they need.
    pub fn narrowed(self, all: impl FnOnce(&dyn Fn(&[u8]) -> bool) -> bool) -> Self {
        let Some(instructions) = self.instructions.for_small_weights() else { return self };
        let magnitude = |&weight: &u8| (weight ^ self.flip).cast_signed().unsigned_abs();
        let are_small = |weights: &[u8]| weights.iter().map(magnitude).max() <= Some(Instructions::MOST_SMALL_WEIGHT);
        if all(&are_small) { Self { instructions, ..self } } else { self }
    }

    /// The panels as they are stored: with whole groups of depth, and none narrower than the others.
    pub(super) fn padded(&self) -> Panels {
        let Panels { depth, columns, width, .. } = self.panels;
        Panels { depth: depth.next_multiple_of(MOST_GROUP), columns: columns.next_multiple_of(width), ..self.panels }
    }

    /// The size of the panels and the sums.
    pub fn bytes(&self) -> usize {
        let padded = self.padded();
        padded.size() + size_of::<i32>() * padded.columns
    }

    /// Packs whole rows, from number `first` on, which must come in order.
    pub fn pack(&self, first: usize, rows: &[u8], target: &mut [u8]) {
        if first == 0 {
            target.fill(0);
        }
        let padded = self.padded();
        let group = self.instructions.group();
        let (panels, sums) = target.split_at_mut(padded.size());
        let sums: &mut [i32] = bytemuck::cast_slice_mut(sums);
        for (row, values) in (first..).zip(rows.chunks_exact(self.panels.columns)) {
            for (sum, &value) in sums.iter_mut().zip(values) {
                *sum = sum.wrapping_add((value ^ self.flip).cast_signed().into());
            }
            for (panel, values) in panels.chunks_exact_mut(padded.start(1)).zip(values.chunks(padded.width)) {
                let slots = panel[row / group * group * padded.width..].chunks_exact_mut(group);
                for (slot, &value) in slots.zip(values) {
                    slot[row % group] = value ^ self.flip;
                }
            }
        }
    }
}
