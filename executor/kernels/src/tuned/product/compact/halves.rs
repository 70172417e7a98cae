//! 16-bit weights, which lie in the panels of an `f32` matrix, and the loops that read them.

use oarlock_ir::Constant;

use super::AHEAD_BYTES;
use crate::tuned::packing::{Reader, pieces};
use crate::tuned::product::Panels;
use crate::tuned::simd::{Half, LINE_BYTES, Simd, prefetch_near, tiered};

/// The layout of one matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Halves {
    pub half: Half,
    pub panels: Panels,
}

impl Halves {
    /// Packs the weights that this layout was made for.
    pub fn pack(&self, weights: &Constant, target: &mut [u16]) -> Result<(), oarlock_ir::Error> {
        target.fill(0);
        match weights.as_transposed() {
            Some((columns, _)) => pack_columns(self.panels, columns, target),
            None => pack_rows(self.panels, weights, target),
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
fn pack_columns(panels: Panels, weights: &Constant, target: &mut [u16]) -> Result<(), oarlock_ir::Error> {
    let mut reader = Reader::new(weights)?;
    let column_bytes = panels.depth * size_of::<u16>();
    for columns in pieces(panels.columns, column_bytes, 1) {
        let read = reader.read_bytes(columns.start * column_bytes..columns.end * column_bytes)?;
        for (column, elements) in columns.zip(bytemuck::cast_slice::<_, u16>(read).chunks_exact(panels.depth)) {
            let slots = target[panels.offset(0, column)..].iter_mut().step_by(panels.stride(column / panels.width));
            for (slot, &element) in slots.zip(elements) {
                *slot = element;
            }
        }
    }
    Ok(())
}

tiered!(
    /// Widens so many weights.
    ///
    /// # Safety
    /// They must be whole vectors, which can be read at `from` and written at `to`.
    pub unsafe fn expand(s: S, half: Half, from: *const u16, count: usize, to: *mut f32) {
        for at in (0..count).step_by(S::LANES) {
            prefetch_near(from.wrapping_add(at).wrapping_byte_add(AHEAD_BYTES));
            // SAFETY: this is one of the vectors that the caller vouches for.
            unsafe { s.store(to.add(at), half.load(s, from.add(at))) };
        }
    }
);

/// One row's products with a panel of 16-bit weights. Each vector has four sums, over every fourth step of depth, so
/// that none waits for the one before it.
///
/// # Safety
/// `left` must have `depth` elements, and `from` as many rows of `VECTORS` vectors.
#[inline(always)]
pub unsafe fn multiply_row<S: Simd, const VECTORS: usize>(
    s: S,
    half: Half,
    left: *const f32,
    from: *const u16,
    depth: usize,
) -> [S::Vector; VECTORS] {
    const CHAINS: usize = 4;
    let width = VECTORS * S::LANES;
    let mut chains = [[s.splat(0.0); VECTORS]; CHAINS];
    for first in (0..depth).step_by(CHAINS) {
        for line in (0..CHAINS * width).step_by(LINE_BYTES / size_of::<u16>()) {
            // Twice the usual distance, since this loop does so little with each line.
            prefetch_near(from.wrapping_add(first * width + line).wrapping_byte_add(2 * AHEAD_BYTES));
        }
        for (step, sums) in chains.iter_mut().enumerate() {
            if first + step < depth {
                for (vector, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: the step lies within the depth of the row and of the panel.
                    unsafe {
                        let weights = half.load(s, from.add((first + step) * width + vector * S::LANES));
                        *sum = s.mul_add(s.splat(*left.add(first + step)), weights, *sum);
                    }
                }
            }
        }
    }
    let mut totals = chains[0];
    for (vector, total) in totals.iter_mut().enumerate() {
        *total = s.add(s.add(*total, chains[1][vector]), s.add(chains[2][vector], chains[3][vector]));
    }
    totals
}
