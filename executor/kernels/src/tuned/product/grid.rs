//! How a product's rows and panels are split among threads.

use super::{MEMORY_BOUND_ROWS, Panels, nanoseconds};
use crate::Machine;

/// Every task reads its panels whole, so one with fewer rows would do little arithmetic for what it reads.
const LEAST_TASK_ROWS: usize = 24;

/// With this many rows, a thread has enough to do with each weight that reading all the weights itself costs it little.
const LEAST_OWN_ROWS: usize = 48;

/// A product with one row takes up to this many panels in a strip, so its tasks are cut at multiples of that.
pub const SINGLE_ROW_PANELS: usize = 4;

/// The tasks of one product: each takes a part of the rows and a part of the panels.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub row_parts: usize,
    pub panel_parts: usize,
}

impl Grid {
    /// A rough time on one thread for `products` products, each of so many rows by these panels of `f32`.
    pub fn nanoseconds(products: usize, rows: usize, panels: &Panels) -> usize {
        nanoseconds(products.saturating_mul(rows.max(MEMORY_BOUND_ROWS)).saturating_mul(panels.size()))
    }

    /// The grid for each of `products` products of one size that run together.
    ///
    /// If there are enough rows, each thread gets its own. Those are the rows that it wrote in the kernel before and reads
    /// in the next, so only weights are read by several threads, and nothing writes those.
    ///
    /// Otherwise the side that is not split is read by every thread, so the larger side is split first. The other is split
    /// only if that leaves threads idle.
    pub fn new(machine: &Machine, products: usize, rows: usize, panels: &Panels) -> Self {
        let threads = machine.threads;
        let wanted = machine.chunks(usize::MAX, Self::nanoseconds(products, rows, panels)).div_ceil(products.max(1));
        let most_row_parts = rows.div_ceil(LEAST_TASK_ROWS);
        let most_panel_parts = if rows == 1 { panels.count().div_ceil(SINGLE_ROW_PANELS) } else { panels.count() };

        let first_side = |most: usize| {
            if wanted <= most || most < threads {
                wanted.min(most).max(1)
            } else {
                // The largest count that fits and still gives every thread the same number of parts.
                most / threads * threads
            }
        };
        let second_side = |first: usize, most: usize| {
            if first * products < threads { wanted.div_ceil(first).min(most).max(1) } else { 1 }
        };
        if panels.columns > rows && rows >= threads * LEAST_OWN_ROWS && wanted >= threads {
            // Tasks go row by row, so cutting the panels too gives thieves something to take, and moves no owner's rows.
            Self { row_parts: threads, panel_parts: (wanted / threads).min(most_panel_parts) }
        } else if panels.columns > rows || most_row_parts < threads {
            let panel_parts = first_side(most_panel_parts);
            Self { row_parts: second_side(panel_parts, most_row_parts), panel_parts }
        } else {
            let row_parts = first_side(most_row_parts);
            Self { row_parts, panel_parts: second_side(row_parts, most_panel_parts) }
        }
    }

    /// The number of tasks.
    pub fn count(self) -> usize {
        self.row_parts * self.panel_parts
    }
}
