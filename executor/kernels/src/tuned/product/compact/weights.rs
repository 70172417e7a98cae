//! How 16-bit and 4-bit weights are laid out: in the panels of an `f32` matrix, with smaller elements.

use oarlock_ir::{Constant, DType, Op};

use crate::Tier;
use crate::tuned::packing::{Reader, pieces};
use crate::tuned::product::Panels;

/// The 4-bit weights in a 32-bit word.
pub const WORD_NIBBLES: usize = 8;

/// How one weight is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Coding {
    F16,
    BF16,
    /// A word holds eight steps of one column's depth, the first lowest. Each `run` of steps shares a scale.
    Nibbles {
        run: usize,
    },
}

/// The layout of one matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Weights {
    pub coding: Coding,
    /// The depth of nibbles counts to the end of their last run.
    pub panels: Panels,
}

impl Weights {
    /// The layout for an operation's weights, if they are compact and not empty.
    pub fn new(tier: Tier, op: &Op, dtype: DType, shape: &[usize]) -> Option<Self> {
        let layout = |coding, depth: usize, columns: usize| {
            (depth > 0 && columns > 0).then(|| Self { coding, panels: Panels::new(tier, depth, columns) })
        };
        match (op, dtype, shape) {
            (Op::MatMul { .. }, DType::F16, &[depth, columns]) => layout(Coding::F16, depth, columns),
            (Op::MatMul { .. }, DType::BF16, &[depth, columns]) => layout(Coding::BF16, depth, columns),
            (Op::MatMul4Bit { .. }, _, &[columns, runs, bytes]) if (2 * bytes).is_multiple_of(WORD_NIBBLES) => {
                layout(Coding::Nibbles { run: 2 * bytes }, 2 * runs * bytes, columns)
            }
            _ => None,
        }
    }

    /// The bytes of this many weights.
    #[inline(always)]
    pub fn bytes_of(&self, weights: usize) -> usize {
        if matches!(self.coding, Coding::Nibbles { .. }) { weights / 2 } else { weights.saturating_mul(2) }
    }

    /// Packs the weights that this layout was made for.
    pub fn pack(&self, weights: &Constant, target: &mut [u8]) -> Result<(), oarlock_ir::Error> {
        target.fill(0);
        if matches!(self.coding, Coding::Nibbles { .. }) {
            let words = Panels { depth: self.panels.depth / WORD_NIBBLES, ..self.panels };
            return pack_columns::<u32>(words, weights, bytemuck::cast_slice_mut(target));
        }
        match weights.as_transposed() {
            Some((columns, _)) => pack_columns::<u16>(self.panels, columns, bytemuck::cast_slice_mut(target)),
            None => pack_rows(self.panels, weights, bytemuck::cast_slice_mut(target)),
        }
    }
}

/// Packs weights that are stored row after row.
fn pack_rows(panels: Panels, weights: &Constant, target: &mut [u16]) -> Result<(), oarlock_ir::Error> {
    let Panels { depth, columns, width, .. } = panels;
    let mut reader = Reader::new(weights)?;
    for rows in pieces(depth, size_of::<u16>() * columns, 1) {
        let read = reader.read::<u16>(rows.start * columns..rows.end * columns)?;
        for (row, elements) in rows.zip(read.chunks_exact(columns)) {
            for (panel, part) in elements.chunks(width).enumerate() {
                target[panels.start(panel) + row * panels.stride(panel)..][..part.len()].copy_from_slice(part);
            }
        }
    }
    Ok(())
}

/// Packs weights that are stored column after column.
fn pack_columns<T: bytemuck::Pod>(
    panels: Panels,
    weights: &Constant,
    target: &mut [T],
) -> Result<(), oarlock_ir::Error> {
    let mut reader = Reader::new(weights)?;
    let column_bytes = panels.depth * size_of::<T>();
    for columns in pieces(panels.columns, column_bytes, 1) {
        let read = reader.read_bytes(columns.start * column_bytes..columns.end * column_bytes)?;
        for (column, elements) in columns.zip(bytemuck::cast_slice::<_, T>(read).chunks_exact(panels.depth)) {
            let slots = target[panels.offset(0, column)..].iter_mut().step_by(panels.stride(column / panels.width));
            for (slot, &element) in slots.zip(elements) {
                *slot = element;
            }
        }
    }
    Ok(())
}
