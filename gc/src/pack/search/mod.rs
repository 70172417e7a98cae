//! A complete search for a placement within a capacity.
//!
//! It builds from the bottom up. A *valley* is a level run of sections with higher floors on both sides. The search
//! picks a section of a valley and a block that could lie on its floor, and tries it there; failing that, it rules
//! that offset out. A section whose floor and unplaced bytes exceed the capacity is a dead end.
//!
//! If any placement fits, one does that has the least sum of area times offset. So the search may skip every
//! placement that could be lowered, and still prove that none fits:
//!
//! - Each block that is not fixed rests on another, or on zero.
//! - No gap is left under the floors that an unplaced block would fill.
//! - A block that spans all the others, over a level floor, goes under them, if no block is fixed.
//! - Of identical blocks, only one is tried at an offset.
//!
//! A fixed block is placed as soon as the floor reaches it, and covering its bytes before then is a dead end.
//!
//! Stretches of time that no unplaced block joins are solved apart, and a dead end in one never reopens another.

mod guide;
mod state;

use std::ops::Range;

use guide::Guide;
use state::{DeadEnd, State};

use super::first_fit::Conflicts;
use super::problem::{Problem, Random};

pub(super) enum Outcome {
    Found(Vec<u64>),
    Impossible,
    OutOfSteps,
}

/// Looks for offsets within `capacity`, which is at least the lower bound, in about `limit` steps. It counts its work
/// into `steps`, whose value on entry is also its seed, so that no two searches are alike.
pub(super) fn search(problem: &Problem, conflicts: &Conflicts, capacity: u64, limit: u64, steps: &mut u64) -> Outcome {
    let mut search = Search {
        state: State::new(problem, conflicts, capacity),
        guide: Guide::new(problem, capacity, Random::new(*steps)),
        decisions: Vec::new(),
        candidate_changes: vec![0; problem.loads.len() + 1],
        greatest_alignment: problem.blocks.iter().map(|block| block.alignment).max().unwrap_or(1),
        has_fixed_blocks: !problem.fixed.is_empty(),
    };
    let outcome = search.run(limit);
    *steps += search.state.steps;
    outcome
}

/// A block that was placed by choice, so that lifting it is still to be tried.
struct Decision {
    block: usize,
    checkpoint: usize,
    /// The sections that the choice can affect. Each decision's part lies within that of the one before.
    part: Range<usize>,
}

/// The most constrained section so far.
struct Tightest {
    ease: f64,
    section: usize,
    valley: Range<usize>,
}

struct Search<'a> {
    state: State<'a>,
    guide: Guide,
    decisions: Vec<Decision>,
    /// By section of a valley: the candidates that start there, less those that end.
    candidate_changes: Vec<isize>,
    greatest_alignment: u64,
    has_fixed_blocks: bool,
}

impl Search<'_> {
    fn run(&mut self, limit: u64) -> Outcome {
        // The floor of a section that holds only fixed blocks starts at the lowest of them.
        if self.has_fixed_blocks && self.state.raise_floors(0..self.state.loads.len()).is_err() {
            return Outcome::Impossible;
        }
        let mut patience = self.guide.restart(&self.state);
        while self.state.steps < limit {
            let Some(part) = self.next_part() else {
                return Outcome::Found(self.state.bounds.iter().map(|bounds| bounds.lowest).collect());
            };
            let mut outcome = self.advance(part);
            while let Err(DeadEnd { section }) = outcome {
                if let Some(section) = section {
                    self.guide.blame(section);
                }
                let Some(decision) = self.decisions.pop() else { return Outcome::Impossible };
                self.state.undo(decision.checkpoint);
                outcome = self.lift_with_twins(decision.block);
                patience = patience.saturating_sub(1);
            }
            if patience == 0 {
                // What came before the first open decision is proven or finished, and stays.
                if let Some(first) = self.decisions.drain(..).next() {
                    self.state.undo(first.checkpoint);
                }
                patience = self.guide.restart(&self.state);
                self.state.steps += self.state.blocks.len() as u64;
            }
        }
        Outcome::OutOfSteps
    }

    /// The part to work on: within that of the latest decision until it is finished, which closes the decision.
    fn next_part(&mut self) -> Option<Range<usize>> {
        loop {
            let scope = self.decisions.last().map_or(0..self.state.loads.len(), |decision| decision.part.clone());
            self.state.steps += scope.len() as u64;
            if let Some(section) =
                self.guide.most_blamed(scope.clone().filter(|&section| self.state.loads[section] > 0))
            {
                return Some(self.state.part_around(section));
            }
            self.decisions.pop()?;
            while self.decisions.pop_if(|decision| decision.part == scope).is_some() {}
        }
    }

    /// Makes one move in `part`: a forced one if it meets any, or else a decision in the most constrained section.
    fn advance(&mut self, part: Range<usize>) -> Result<(), DeadEnd> {
        self.state.steps += part.len() as u64;
        let mut tightest: Option<Tightest> = None;
        let mut end = part.start;
        while end < part.end {
            let start = end;
            let floors = &self.state.floors;
            end = (start..part.end).find(|&section| floors[section] != floors[start]).unwrap_or(part.end);
            let is_valley = (start == part.start || floors[start - 1] > floors[start])
                && (end == part.end || floors[end] > floors[start]);
            if !is_valley {
                continue;
            }
            if self.make_forced_moves(start..end, &part)? {
                return Ok(());
            }
            let mut candidates = 0;
            for section in start..end {
                candidates += self.candidate_changes[section];
                let ease = self.guide.ease(&self.state, section, candidates.unsigned_abs());
                if tightest.as_ref().is_none_or(|tightest| ease < tightest.ease) {
                    tightest = Some(Tightest { ease, section, valley: start..end });
                }
            }
        }

        let Tightest { section, valley, .. } = tightest.expect("the lowest floor of a part is in a valley");
        let state = &mut self.state;
        state.steps += state.members[section].len() as u64;
        let candidates = state.members[section].iter().filter(|&&block| state.is_open_at(block, state.floors[section]));
        let appeals = candidates.map(|&block| (self.guide.appeal(state, block, &valley), block));
        let (_, block) = appeals.max_by(|left, right| left.0.total_cmp(&right.0)).expect("some block sets each floor");
        self.decisions.push(Decision { block, checkpoint: state.checkpoint(), part });
        state.place(block)
    }

    /// Returns whether it changed anything. If not, `candidate_changes` describes the valley.
    fn make_forced_moves(&mut self, valley: Range<usize>, part: &Range<usize>) -> Result<bool, DeadEnd> {
        let state = &mut self.state;
        let level = state.floors[valley.start];
        self.candidate_changes[valley.start..=valley.end].fill(0);
        let mut has_lifted = false;
        for section in valley.clone() {
            for starter in 0..state.starters[section].len() {
                state.steps += 1;
                let index = state.starters[section][starter];
                let block = state.blocks[index];
                let bounds = state.bounds[index];
                let spans_the_others = block.span() == *part && block.size.is_multiple_of(self.greatest_alignment);
                if bounds.placed || block.end > valley.end {
                    continue;
                } else if bounds.ground + block.size <= level {
                    // It would fit in a gap under the floor.
                    return Err(DeadEnd { section: None });
                } else if bounds.lowest > level {
                    continue;
                } else if bounds.ground < level {
                    // It would rest on nothing here.
                    state.lift(index)?;
                    has_lifted = true;
                } else if bounds.is_fixed || (spans_the_others && !self.has_fixed_blocks) {
                    state.place(index)?;
                    return Ok(true);
                } else {
                    self.candidate_changes[block.start] += 1;
                    self.candidate_changes[block.end] -= 1;
                }
            }
        }
        Ok(has_lifted)
    }

    /// Rules out a block's lowest offset, for it and for the blocks that are identical to it.
    fn lift_with_twins(&mut self, index: usize) -> Result<(), DeadEnd> {
        let state = &mut self.state;
        let block = state.blocks[index];
        let level = state.bounds[index].lowest;
        for starter in 0..state.starters[block.start].len() {
            let twin = state.starters[block.start][starter];
            if state.blocks[twin] == block && state.is_open_at(twin, level) && !state.bounds[twin].is_fixed {
                state.lift(twin)?;
            }
        }
        Ok(())
    }
}
