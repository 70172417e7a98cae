//! One thread's walk over a block: pass by pass, then panel by panel, with the epilogue close behind.

use std::ops::Range;

use super::{MicroKernel, Strip};
use crate::tuned::epilogue::{BoundEpilogue, Finish};
use crate::tuned::matrix::{MatrixMut, Position};

/// What an epilogue cannot do in registers waits for this many columns. It is quicker on long rows, and these are still
/// in the cache.
const COMPLETED_COLUMNS: usize = 128;

/// An epilogue, and where a block's target lies in the whole result.
#[derive(Clone, Copy)]
pub struct Placed<'a> {
    pub epilogue: &'a BoundEpilogue<'a>,
    pub origin: Position,
}

/// Some rows of a product by some of its panels.
pub struct Block<'a> {
    pub panels: Range<usize>,
    /// The rows to compute, starting at the first column of panel 0.
    pub target: MatrixMut,
    pub epilogue: Option<Placed<'a>>,
}

impl Block<'_> {
    /// Computes the block and applies its epilogue.
    ///
    /// # Safety
    /// The operands and the epilogue's inputs must be readable at the block's rows and panels. No other thread may use
    /// those rows and columns of the target meanwhile.
    pub unsafe fn multiply<K: MicroKernel>(&self, kernel: &K, operands: &K::Operands<'_>) {
        let panels = kernel.panels();
        let passes = kernel.passes();
        for pass in 0..passes {
            let is_last_pass = pass + 1 == passes;
            let placed = if is_last_pass { self.epilogue } else { None };
            let origin = placed.map_or(Position::default(), |placed| placed.origin);
            let mut completed = panels.span(self.panels.clone()).start;
            let mut panel = self.panels.start;
            while panel < self.panels.end {
                let end = panel + kernel.strip_panels(self.target.rows, panel..self.panels.end);
                let columns = panels.span(panel..end);
                let is_last_strip = end == self.panels.end;
                let starts_over = is_last_strip && !is_last_pass;
                let strip = Strip {
                    pass,
                    panels: panel..end,
                    target: self.target.only_columns(columns.clone()),
                    finish: placed.map_or(&Finish::NONE, |placed| &placed.epilogue.finish),
                    origin: Position { column: origin.column + columns.start, ..origin },
                    next_pass: if starts_over { pass + 1 } else { pass },
                    next_panel: if starts_over { self.panels.start } else { end },
                };
                // SAFETY: the strip is a part of the block, for which the caller vouches.
                unsafe { kernel.multiply(operands, &strip) };

                if let Some(Placed { epilogue, .. }) = placed
                    && (is_last_strip || columns.end - completed >= COMPLETED_COLUMNS)
                {
                    let finished = self.target.only_columns(completed..columns.end);
                    // SAFETY: these columns of the block have had their last pass, and are still this thread's.
                    unsafe { epilogue.complete(finished, origin.row, origin.column + completed) };
                    completed = columns.end;
                }
                panel = end;
            }
        }
    }
}
