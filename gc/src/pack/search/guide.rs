//! The search's preferences: which section to decide next, and which block to try there.
//!
//! None of this affects what the search can find or prove, only how soon. No one rule suits every problem, so each
//! restart takes another combination. The weights are empirical. Sizes and lengths count by their logarithms, and a term
//! that is divided by a hundred or more only breaks ties.

use std::ops::Range;

use super::state::State;
use crate::pack::problem::{Problem, Random};

/// The dead ends of the shortest run between two restarts.
const DEAD_ENDS: usize = 100;
/// Each block's appeal gets a random share of this at each restart: half a doubling of its size.
const NOISE: f64 = 0.5;
const NOISE_LEVELS: usize = 1024;
/// What lying in a full section adds to a block's appeal, where that counts. It outweighs any size and length.
const PRESSURE_WEIGHT: f64 = 150.0;
/// What a block gains for each end that meets its valley's wall, and in place of that for one whose top is also level with
/// the floor beyond the wall.
const FLUSH_BONUS: f64 = 1.5;
const LEVEL_BONUS: f64 = 3.0;

/// How blocks are ranked during one run.
#[derive(Clone, Copy)]
enum BlockRule {
    Size,
    Area,
    Length,
    Pressure,
}

/// How sections are ranked during one run.
#[derive(Clone, Copy)]
enum SectionRule {
    FewestChoices,
    LeastSlack,
    LowestFloor,
}

/// Restarts take these in turn. Their counts have no common divisor, so every pair comes up.
const BLOCK_RULES: [BlockRule; 4] = [BlockRule::Size, BlockRule::Area, BlockRule::Length, BlockRule::Pressure];
const SECTION_RULES: [SectionRule; 3] = [SectionRule::FewestChoices, SectionRule::LeastSlack, SectionRule::LowestFloor];

pub(super) struct Guide {
    random: Random,
    restarts: usize,
    /// By section: grows each time that it overflows, and fades at each restart.
    blame: Vec<f64>,
    /// By block: the load of its fullest section, as a share of the capacity.
    pressures: Vec<f64>,
    appeals: Vec<f64>,
}

impl Guide {
    pub(super) fn new(problem: &Problem, capacity: u64, random: Random) -> Self {
        let fullest = |span: Range<usize>| problem.loads[span].iter().copied().max().unwrap_or(0);
        Self {
            random,
            restarts: 0,
            blame: vec![1.0; problem.loads.len()],
            pressures: problem.blocks.iter().map(|block| fullest(block.span()) as f64 / capacity as f64).collect(),
            appeals: vec![0.0; problem.blocks.len()],
        }
    }

    /// Takes up the next rules, and returns how many dead ends they may meet before the next restart.
    pub(super) fn restart(&mut self, state: &State) -> usize {
        self.restarts += 1;
        self.blame.iter_mut().for_each(|blame| *blame = (*blame + 1.0) / 2.0);
        for ((appeal, block), pressure) in self.appeals.iter_mut().zip(state.blocks).zip(&self.pressures) {
            let length = rough_log(block.length() as u64);
            let size = rough_log(block.size);
            let noise = NOISE * self.random.below(NOISE_LEVELS) as f64 / NOISE_LEVELS as f64;
            *appeal = noise
                + match BLOCK_RULES[self.restarts % BLOCK_RULES.len()] {
                    BlockRule::Size => size + length / 100.0,
                    BlockRule::Area => length + size,
                    BlockRule::Length => length + size / 100.0,
                    BlockRule::Pressure => PRESSURE_WEIGHT * pressure + length + size / 2.0,
                };
        }
        DEAD_ENDS.saturating_mul(luby(self.restarts))
    }

    pub(super) fn blame(&mut self, section: usize) {
        self.blame[section] += 1.0;
    }

    pub(super) fn most_blamed(&self, sections: impl Iterator<Item = usize>) -> Option<usize> {
        sections.max_by(|&left, &right| self.blame[left].total_cmp(&self.blame[right]))
    }

    /// The section with the least of this is decided first. `candidates` blocks could lie on its floor.
    pub(super) fn ease(&self, state: &State, section: usize, candidates: usize) -> f64 {
        let slack = state.capacity - state.floors[section] - state.loads[section];
        let choices = candidates + usize::from(slack > 0);
        if choices == 1 {
            return 0.0;
        }
        let freedom = choices as f64 / self.blame[section];
        match SECTION_RULES[self.restarts % SECTION_RULES.len()] {
            SectionRule::FewestChoices => freedom,
            SectionRule::LeastSlack => freedom * (slack as f64 / state.capacity as f64 + 0.01),
            SectionRule::LowestFloor => state.floors[section] as f64 + freedom / 1000.0,
        }
    }

    /// The block with the most of this is tried first. One that leaves the skyline smoother gains.
    pub(super) fn appeal(&self, state: &State, index: usize, valley: &Range<usize>) -> f64 {
        let block = &state.blocks[index];
        let top = state.floors[block.start] + block.size;
        let bonus = |beyond: Option<&u64>| if beyond == Some(&top) { LEVEL_BONUS } else { FLUSH_BONUS };
        let mut smoothness = 0.0;
        if block.start == valley.start {
            smoothness += bonus(state.floors[..valley.start].last());
        }
        if block.end == valley.end {
            smoothness += bonus(state.floors.get(valley.end));
        }
        self.appeals[index] + smoothness
    }
}

/// Within 0.09 of the base-two logarithm. Unlike `f64::log2`, it has the same bits on every platform.
fn rough_log(value: u64) -> f64 {
    f64::from(value.ilog2()) + value as f64 / (1_u64 << value.ilog2()) as f64 - 1.0
}

/// Term `index`, from one, of 1, 1, 2, 1, 1, 2, 4, ...: short runs, with ever longer ones so that proofs can end.
fn luby(mut index: usize) -> usize {
    while !(index + 1).is_power_of_two() {
        index -= (1 << index.ilog2()) - 1;
    }
    index.div_ceil(2)
}
