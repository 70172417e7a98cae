//! How 16-bit and 4-bit weights are laid out: in the panels of an `f32` matrix, with smaller elements.

use oarlock_ir::{Constant, DType, Op};

use crate::Tier;
use crate::tuned::packing::{Reader, pieces};
use crate::tuned::panels::Panels;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Coding {
    F16,
    BF16,
    /// A word holds eight steps of one column's depth, the first lowest. `block` steps share a scale.
    Nibbles {
        block: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Weights {
    pub coding: Coding,
    /// Nibbles count to the end of their last block.
    pub panels: Panels,
}

impl Weights {
    pub fn new(tier: Tier, op: &Op, dtype: DType, shape: &[usize]) -> Option<Self> {
        let (coding, depth, columns) = match (op, dtype, shape) {
            (Op::MatMul { .. }, DType::F16, &[depth, columns]) => (Coding::F16, depth, columns),
            (Op::MatMul { .. }, DType::BF16, &[depth, columns]) => (Coding::BF16, depth, columns),
            (Op::MatMul4Bit { .. }, _, &[columns, blocks, bytes]) if bytes % 4 == 0 => {
                (Coding::Nibbles { block: 2 * bytes }, 2 * blocks * bytes, columns)
            }
            _ => return None,
        };
        (depth > 0 && columns > 0).then(|| Self { coding, panels: Panels::new(tier, depth, columns) })
    }

    /// The bytes of this many weights.
    #[inline(always)]
    pub fn bytes_of(&self, weights: usize) -> usize {
        if matches!(self.coding, Coding::Nibbles { .. }) { weights / 2 } else { weights.saturating_mul(2) }
    }

    pub fn pack(&self, weights: &Constant, target: &mut [u8]) -> Result<(), oarlock_ir::Error> {
        target.fill(0);
        match (self.coding, weights.as_transposed()) {
            (Coding::Nibbles { .. }, _) => {
                pack_columns::<u32>(Panels { depth: self.panels.depth / 8, ..self.panels }, weights, target)
            }
            (_, Some((columns, _))) => pack_columns::<u16>(self.panels, columns, target),
            (_, None) => {
                let (panels @ Panels { depth, columns, width, .. }, mut reader) = (self.panels, Reader::new(weights)?);
                let target = bytemuck::cast_slice_mut::<_, u16>(target);
                for rows in pieces(depth, 2 * columns, 1) {
                    let read = reader.read::<u16>(rows.start * columns..rows.end * columns)?;
                    for (row, elements) in rows.zip(read.chunks_exact(columns)) {
                        for (panel, part) in elements.chunks(width).enumerate() {
                            let (offset, stride) = panels.locate(panel);
                            target[offset + row * stride..][..part.len()].copy_from_slice(part);
                        }
                    }
                }
                Ok(())
            }
        }
    }
}

/// Packs weights that are stored column after column.
fn pack_columns<T: bytemuck::Pod>(
    panels: Panels,
    weights: &Constant,
    target: &mut [u8],
) -> Result<(), oarlock_ir::Error> {
    let (target, mut reader) = (bytemuck::cast_slice_mut::<_, T>(target), Reader::new(weights)?);
    let column_bytes = panels.depth * size_of::<T>();
    for columns in pieces(panels.columns, column_bytes, 1) {
        let read = reader.read_bytes(columns.start * column_bytes..columns.end * column_bytes)?;
        for (column, elements) in columns.zip(bytemuck::cast_slice::<_, T>(read).chunks_exact(panels.depth)) {
            let (offset, stride) = panels.locate(column / panels.width);
            let slots = target[offset + column % panels.width..].iter_mut().step_by(stride);
            slots.zip(elements).for_each(|(slot, &element)| *slot = element);
        }
    }
    Ok(())
}
