//! Tries the packing algorithms in turn, cheapest first, until one is good enough or the effort is spent.
//!
//! Effort is counted in *steps*, each about one look at a block or a section, so that results are the same on every
//! machine. [`Effort::Fast`] is paid for every new shape of a model, so all its limits are linear in the number of
//! blocks. The numbers below are empirical: they trade that time against the last per cent of the arena.

use std::cmp::Reverse;

use super::first_fit::{Conflicts, first_fit};
use super::fixed::{check_fixed, settle};
use super::problem::{Problem, Random, height};
use super::search::{Outcome, search};
use super::skyline::skyline;
use super::sweep::sweep;
use super::{Block, Concurrency, Fixed, Packing};
use crate::{Effort, Error, Options};

/// Beyond this many conflicting pairs, their lists take more memory than a search could repay.
const MOST_PAIRS: usize = 1 << 21;
/// [`Effort::Fast`] is content within one part in this many of the bound.
const FAST_TOLERANCE: u64 = 100;
/// With stretched spans, whose bound is only a guide to the true one, and no capacity, it is content
/// within one part in this many.
const FAST_STRETCHED_TOLERANCE: u64 = 8;
/// The steps that its heuristics may take: a fixed number, so that small problems get several rounds, and more by the block.
const FAST_STEPS: u64 = 20_000;
const FAST_STEPS_PER_BLOCK: u64 = 100;
/// The steps that its search may take after those: by the block, and at most.
const FAST_SEARCH_STEPS_PER_BLOCK: u64 = 1_000;
const FAST_MOST_SEARCH_STEPS: u64 = 300_000;
/// The conflicting pairs that it lists for a dense problem: by the block, and at most.
const FAST_PAIRS_PER_BLOCK: usize = 32;
const FAST_MOST_PAIRS: usize = 8192;
/// A problem with this few conflicting pairs for each block, as a chain has, gets its lists whatever the effort.
const SPARSE_PAIRS_PER_BLOCK: usize = 4;
/// With any other effort, a pair is listed for each so many steps.
const STEPS_PER_AFFORDABLE_PAIR: u64 = 16;

/// What one round of a heuristic counts for: sorting and promoting each block, and sorting each conflict in a first fit.
const ROUND_STEPS_PER_BLOCK: u64 = 8;
const ROUND_STEPS_PER_PAIR: u64 = 5;
/// In this many rounds, a block that did not fit goes to the very front. Later it goes to a random place, to break cycles.
const ORDERLY_ROUNDS: usize = 2;
/// The first searches for the lowest placement each get the steps of this many dives.
const FIRST_SEARCH_DIVES: u64 = 8;

/// How often a heuristic is run, at most.
#[derive(Clone, Copy)]
struct Rounds {
    fast: usize,
    thorough: usize,
}

impl Rounds {
    const ONCE: Self = Self { fast: 1, thorough: 1 };
    /// For the first heuristic, which must leave effort for the others.
    const OPENING: Self = Self { fast: 3, thorough: 16 };
    /// For the last, which may use it up.
    const CLOSING: Self = Self { fast: 3, thorough: usize::MAX };
    /// Lanes have more conflicts, so a round costs more.
    const OPENING_ON_LANES: Self = Self { fast: 2, ..Self::OPENING };
    const CLOSING_ON_LANES: Self = Self { fast: 1, ..Self::CLOSING };
}

/// An offset for each block, and the end of the highest.
struct Placement {
    height: u64,
    offsets: Vec<u64>,
}

pub(crate) fn pack_blocks(
    blocks: &[Block],
    fixed: Vec<Fixed>,
    concurrency: Option<&Concurrency>,
    options: Options,
) -> Result<Packing, Error> {
    if !options.alignment.is_power_of_two() {
        return Err(Error::InvalidAlignment(options.alignment));
    }
    // With the sum in an `i64`, no offset that any algorithm considers can overflow a `u64`.
    let total: u128 = blocks.iter().map(|block| u128::from(block.size) + u128::from(block.alignment - 1)).sum();
    let highest_fixed = fixed.iter().map(|fixed| u128::from(fixed.offset)).max().unwrap_or(0);
    i64::try_from(total + highest_fixed).and(i32::try_from(blocks.len())).map_err(|_| Error::Overflow)?;
    check_fixed(blocks, &fixed, |first, second| match concurrency {
        Some(concurrency) => concurrency.precedes(first, second),
        None => blocks[first].end <= blocks[second].start,
    })?;

    let problem = Problem::new(blocks, fixed);
    let lower_bound = problem.lower_bound();
    if let Some(capacity) = options.capacity.filter(|&capacity| capacity < problem.least_height()) {
        return Err(Error::Impossible { capacity, needed: problem.least_height() });
    }
    let mut solver = Solver::new(&problem, options);
    match concurrency {
        Some(concurrency) => solver.solve_lanes(blocks, concurrency),
        None => solver.solve_intervals(),
    }
    let Solver { needed, steps, .. } = solver;
    let Placement { height, offsets } = solver.into_best();
    match options.capacity {
        Some(capacity) if capacity < needed => Err(Error::Impossible { capacity, needed }),
        Some(capacity) if capacity < height => Err(Error::NotFound { capacity, best: height }),
        _ => Ok(Packing { offsets, height, lower_bound, optimal: height == needed, steps }),
    }
}

/// Which blocks a heuristic takes first.
#[derive(Clone, Copy)]
enum Preference {
    Size,
    Area,
    Length,
}

impl Preference {
    /// The blocks from the most preferred on. Among equals, the earliest to start comes first.
    fn order(self, blocks: &[Block]) -> Vec<usize> {
        #[derive(PartialEq, Eq, PartialOrd, Ord)]
        struct Key {
            merits: Reverse<[u64; 2]>,
            start: u32,
            block: u32,
        }

        let mut keys = Vec::with_capacity(blocks.len());
        for (index, block) in blocks.iter().enumerate() {
            let length = block.length() as u64;
            let merits = match self {
                Self::Size => [block.size, 0],
                Self::Area => [block.size.saturating_mul(length), length],
                Self::Length => [length, block.size],
            };
            keys.push(Key { merits: Reverse(merits), start: block.start as u32, block: index as u32 });
        }
        keys.sort_unstable();
        keys.into_iter().map(|key| key.block as usize).collect()
    }
}

/// A new order, in which each block that does not fit has moved to just before the one whose rank `new_rank` gives for its own.
fn promote(order: &[usize], fits: impl Fn(usize) -> bool, mut new_rank: impl FnMut(usize) -> usize) -> Vec<usize> {
    struct Entry {
        rank: usize,
        fits: bool,
        block: usize,
    }

    let mut entries = Vec::with_capacity(order.len());
    for (rank, &block) in order.iter().enumerate() {
        let promoted = new_rank(rank);
        let fits = fits(block);
        entries.push(Entry { rank: if fits { rank } else { promoted }, fits, block });
    }
    entries.sort_by_key(|entry| (entry.rank, entry.fits));
    entries.into_iter().map(|entry| entry.block).collect()
}

#[derive(Clone, Copy)]
enum Heuristic<'a> {
    FirstFit(&'a Conflicts),
    Skyline,
}

struct Solver<'a> {
    problem: &'a Problem,
    options: Options,
    /// It is proven that no placement is lower.
    needed: u64,
    /// The lowest placement so far.
    best: Option<Placement>,
    steps: u64,
    limit: u64,
}

impl<'a> Solver<'a> {
    fn new(problem: &'a Problem, options: Options) -> Self {
        let limit = match options.effort {
            Effort::Fast => FAST_STEPS + FAST_STEPS_PER_BLOCK * problem.blocks.len() as u64,
            Effort::Steps(steps) => steps,
        };
        Self { problem, options, needed: problem.least_height(), best: None, steps: 0, limit }
    }

    fn into_best(self) -> Placement {
        self.best.expect("one placement is made whatever the effort")
    }

    /// The height that heuristics aim for.
    fn goal(&self) -> u64 {
        self.options.capacity.unwrap_or(self.needed)
    }

    /// The height at which to stop, if nothing can be lower than `bound`.
    fn good_enough(&self, bound: u64) -> u64 {
        match self.options.capacity {
            Some(capacity) => capacity.max(bound),
            None if self.is_fast() => bound + bound / FAST_TOLERANCE,
            None => bound,
        }
    }

    /// Whether no placement so far is as low as `level`.
    fn is_above(&self, level: u64) -> bool {
        self.best.as_ref().is_none_or(|best| best.height > level)
    }

    fn should_go_on(&self) -> bool {
        let is_hopeless = self.goal() < self.needed;
        self.best.is_none() || (self.is_above(self.good_enough(self.needed)) && !is_hopeless && self.steps < self.limit)
    }

    fn consider(&mut self, offsets: &[u64]) {
        let height = height(&self.problem.blocks, offsets);
        if self.is_above(height) {
            self.best = Some(Placement { height, offsets: offsets.to_vec() });
        }
    }

    /// How many conflicting pairs are worth listing.
    fn affordable_pairs(&self) -> usize {
        let blocks = self.problem.blocks.len();
        let by_effort = match self.options.effort {
            Effort::Fast => (FAST_PAIRS_PER_BLOCK * blocks).min(FAST_MOST_PAIRS),
            Effort::Steps(steps) => (steps / STEPS_PER_AFFORDABLE_PAIR).min(MOST_PAIRS as u64) as usize,
        };
        by_effort + SPARSE_PAIRS_PER_BLOCK * blocks
    }

    /// Solves a problem on one lane, where blocks conflict exactly if their spans overlap.
    fn solve_intervals(&mut self) {
        if let Some(offsets) = sweep(self.problem, self.needed, &mut self.steps) {
            let offsets = settle(self.problem, offsets, &mut self.steps);
            self.consider(&offsets);
        }
        if !self.should_go_on() {
            return;
        }
        let conflicts = Conflicts::new(&self.problem.blocks, self.affordable_pairs(), |_, _| false);
        let first_fit = conflicts.as_ref().map(Heuristic::FirstFit);
        if let Some(first_fit) = first_fit {
            self.run(first_fit, Preference::Size, Rounds::OPENING);
        }
        for preference in [Preference::Area, Preference::Length, Preference::Size] {
            self.run(Heuristic::Skyline, preference, Rounds::ONCE);
        }
        // One dive of the search looks at every section for every block.
        let blocks = self.problem.blocks.len() as u64;
        let dive = blocks.saturating_mul(self.problem.loads.len() as u64);
        let budget = if self.is_fast() {
            (FAST_SEARCH_STEPS_PER_BLOCK * blocks).min(FAST_MOST_SEARCH_STEPS)
        } else {
            self.steps_left()
        };
        let conflicts = match &conflicts {
            // A search that cannot afford to back out of one dive would find nothing that a heuristic does not.
            Some(conflicts) if dive < budget / 2 => conflicts,
            _ => return self.run(first_fit.unwrap_or(Heuristic::Skyline), Preference::Area, Rounds::CLOSING),
        };
        self.limit = self.steps + budget;
        if self.options.capacity.is_none() && !self.is_fast() {
            self.minimise(conflicts, FIRST_SEARCH_DIVES * dive);
        } else if self.should_go_on() {
            self.search(conflicts, self.good_enough(self.needed), budget);
        }
    }

    fn solve_lanes(&mut self, blocks: &[Block], concurrency: &Concurrency) {
        // Stretched spans overstate the conflicts, so a placement of them is valid, but a failure proves nothing.
        let stretched = Problem::new(&concurrency.stretch(blocks), self.problem.fixed.clone());
        let may_share = |first, second| concurrency.precedes(first, second) || concurrency.precedes(second, first);
        let Some(conflicts) = Conflicts::new(&stretched.blocks, self.affordable_pairs(), may_share) else {
            return self.solve_crowded_lanes(blocks, &stretched, concurrency);
        };
        self.run(Heuristic::FirstFit(&conflicts), Preference::Size, Rounds::OPENING_ON_LANES);
        self.solve_stretched(&stretched);
        self.run(Heuristic::FirstFit(&conflicts), Preference::Area, Rounds::CLOSING_ON_LANES);
    }

    fn solve_stretched(&mut self, stretched: &Problem) {
        let bound = stretched.least_height();
        let is_tolerant = self.is_fast() && self.options.capacity.is_none();
        let tolerance = if is_tolerant { bound / FAST_STRETCHED_TOLERANCE } else { 0 };
        // This is tried even when the effort is spent, since it is what keeps an arena near a schedule's memory budget.
        if self.is_above(self.good_enough(bound).saturating_add(tolerance)) {
            let capacity = self.options.capacity.filter(|&capacity| capacity >= bound);
            // Half of the effort is left for the first fit that follows.
            let placement = self.solve_apart(stretched, capacity, 2);
            self.consider(&placement.offsets);
        }
    }

    /// With too many conflicts to list, there are two cautious ways. Stretched spans suit lanes that often meet. For
    /// lanes that seldom do, each gets a region to itself, and the blocks that cross between lanes get another.
    /// That one has the fixed blocks too, so it lies lowest.
    fn solve_crowded_lanes(&mut self, blocks: &[Block], stretched: &Problem, concurrency: &Concurrency) {
        let groups = concurrency.by_lane(&stretched.fixed);
        let lanes = concurrency.lane_count();
        let select =
            |group: usize, spans: &[Block]| groups[group].iter().map(|&block| spans[block]).collect::<Vec<_>>();
        let renumber =
            |fixed: &Fixed| Fixed { block: groups[lanes].partition_point(|&block| block < fixed.block), ..*fixed };
        let mut regions: Vec<Problem> =
            (0..lanes).map(|lane| Problem::new(&select(lane, blocks), Vec::new())).collect();
        regions.push(Problem::new(&select(lanes, &stretched.blocks), stretched.fixed.iter().map(renumber).collect()));
        if regions.iter().map(Problem::least_height).sum::<u64>() < stretched.least_height() {
            let mut offsets = vec![0; blocks.len()];
            let mut top = 0;
            for (group, region) in regions.iter().enumerate().rev() {
                let base = region.blocks.iter().map(|block| block.align(top)).fold(top, u64::max);
                let within = self.solve_apart(region, None, lanes as u64 + 2);
                for (&block, offset) in groups[group].iter().zip(within.offsets) {
                    offsets[block] = base + offset;
                }
                top = base + within.height;
            }
            self.consider(&offsets);
        }
        drop(regions);
        self.solve_stretched(stretched);
    }

    /// Solves another problem with one of `shares` equal parts of the effort that is left.
    fn solve_apart(&mut self, problem: &Problem, capacity: Option<u64>, shares: u64) -> Placement {
        let effort = if self.is_fast() { Effort::Fast } else { Effort::Steps(self.steps_left() / shares) };
        let mut solver = Solver::new(problem, Options { capacity, effort, ..self.options });
        solver.solve_intervals();
        self.steps += solver.steps;
        solver.into_best()
    }

    fn is_fast(&self) -> bool {
        self.options.effort == Effort::Fast
    }

    fn steps_left(&self) -> u64 {
        self.limit.saturating_sub(self.steps)
    }

    /// Runs a heuristic a number of times. After each, the blocks that ended above the goal move up the order.
    fn run(&mut self, heuristic: Heuristic, preference: Preference, rounds: Rounds) {
        if !self.should_go_on() {
            return;
        }
        let blocks = &self.problem.blocks;
        let rounds = if self.is_fast() { rounds.fast } else { rounds.thorough };
        let mut order = preference.order(blocks);
        let mut random = Random::new(self.steps);
        for round in 1..=rounds {
            self.steps += ROUND_STEPS_PER_BLOCK * blocks.len() as u64;
            let offsets = match heuristic {
                Heuristic::FirstFit(conflicts) => {
                    self.steps += ROUND_STEPS_PER_PAIR * conflicts.pair_count() as u64;
                    first_fit(self.problem, conflicts, &order)
                }
                Heuristic::Skyline => {
                    let offsets = skyline(self.problem, &order, &mut self.steps);
                    settle(self.problem, offsets, &mut self.steps)
                }
            };
            self.consider(&offsets);
            if round == rounds || !self.should_go_on() {
                break;
            }
            let fits = |block: usize| offsets[block] + blocks[block].size <= self.goal();
            order = promote(&order, fits, |rank| if round <= ORDERLY_ROUNDS { 0 } else { random.below(rank + 1) });
        }
    }

    fn search(&mut self, conflicts: &Conflicts, capacity: u64, most_steps: u64) {
        let limit = most_steps.min(self.steps_left());
        match search(self.problem, conflicts, capacity, limit, &mut self.steps) {
            Outcome::Found(offsets) => self.consider(&offsets),
            Outcome::Impossible => self.needed = (capacity + 1).next_multiple_of(self.problem.granularity()),
            Outcome::OutOfSteps => {}
        }
    }

    /// Tries the bound, then bisects between what failed and the best; and again, with twice the steps for each try.
    fn minimise(&mut self, conflicts: &Conflicts, mut slice: u64) {
        /// So many halvings narrow the gap to a few per cent of itself.
        const TRIES: usize = 6;
        let granularity = self.problem.granularity();
        while self.should_go_on() {
            let mut low = self.needed;
            let mut target = self.needed;
            for _ in 0..TRIES {
                self.search(conflicts, target, slice);
                if self.is_above(target) {
                    low = self.needed.max(target + granularity);
                }
                let room = self.best.as_ref().and_then(|best| best.height.checked_sub(low + granularity));
                let Some(room) = room else { break };
                if !self.should_go_on() {
                    break;
                }
                target = low + room / granularity / 2 * granularity;
            }
            slice = slice.saturating_mul(2);
        }
    }
}
