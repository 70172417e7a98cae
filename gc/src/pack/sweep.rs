//! Places blocks in the order that they start, as an allocator would that knew the arena's size and every lifetime.
//!
//! Each block takes the tightest gap, and leans on whichever side of it will stay longer. A chain thus alternates
//! between the floor and the ceiling, which is optimal, and which placing by size cannot find.

use super::problem::Problem;
use crate::lists::Lists;

/// Each block looks at all the live ones, so beyond this many the sweep gives up.
const MOST_LIVE: usize = 128;

/// A gap that a block fits. The least is the tightest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Fit {
    /// The bytes that would be left over.
    spare: u64,
    /// The resident that it lies above.
    gap: usize,
}

/// A block that has been placed, and is still live.
#[derive(Clone, Copy)]
struct Resident {
    offset: u64,
    top: u64,
    end: usize,
}

/// Aims for `ceiling`, and raises it when a block finds no gap. Counts its work into `steps`.
pub(super) fn sweep(problem: &Problem, mut ceiling: u64, steps: &mut u64) -> Option<Vec<u64>> {
    let blocks = &problem.blocks;
    let sections = problem.loads.len();
    let starters = Lists::group(sections, (0..blocks.len()).map(|block| (blocks[block].start, block)));
    let mut offsets = vec![0; blocks.len()];
    // By rising offset, after the floor: an empty resident that never leaves.
    let mut residents = vec![Resident { offset: 0, top: 0, end: sections + 1 }];
    let mut arrivals = Vec::new();
    for section in 0..sections {
        residents.retain(|resident| resident.end > section);
        if residents.len() + starters[section].len() > MOST_LIVE {
            return None;
        }
        arrivals.extend_from_slice(&starters[section]);
        arrivals.sort_by_key(|&block| blocks[block].end);
        while let Some(index) = arrivals.pop() {
            let block = &blocks[index];
            *steps += residents.len() as u64;
            let roof = |gap: usize| residents.get(gap + 1).map_or(ceiling, |above| above.offset);
            let fit = |gap: usize| {
                let spare = roof(gap).checked_sub(block.align(residents[gap].top) + block.size)?;
                Some(Fit { spare, gap })
            };
            let on_top = Fit { spare: 0, gap: residents.len() - 1 };
            let Fit { spare, gap } = (0..residents.len()).filter_map(fit).min().unwrap_or(on_top);
            let leans_up = residents.get(gap + 1).map_or(sections + 1, |above| above.end) > residents[gap].end;
            let offset = block.align(residents[gap].top) + if leans_up { spare & !(block.alignment - 1) } else { 0 };
            residents.insert(gap + 1, Resident { offset, top: offset + block.size, end: block.end });
            ceiling = ceiling.max(offset + block.size);
            offsets[index] = offset;
        }
    }
    Some(offsets)
}
