//! Chooses where to cut a row of units: so that stages fit their memory, then so that the slowest is as fast as it can
//! be, and then so that few bytes cross.
//!
//! A cut at position `p` lies before unit `p`. Given a limit on each stage's memory and one on its time,
//! [`Balancer::thinnest`] finds the cuts with the least traffic in time linear in the units for each stage, or finds that
//! there are none. The rest is bisection: on how far the memory limits must be stretched, if they must, and then on the
//! time.

use std::collections::VecDeque;

use super::costs::{Costs, Crossing, Unit, Weight};
use crate::weights::growth_allowance;

/// The slowest stage may be one part in this many slower than its best, for the sake of a thinner cut.
const LEEWAY: u64 = 50;
/// A bisection ends within one part in this many. The costs are rougher than that.
const PRECISION: u64 = 256;
/// Memory limits are stretched in steps of one part in this many.
const STRETCH_UNIT: u64 = 1024;
/// A stretch under which anything fits that could be addressed.
const MOST_STRETCH: u64 = u64::MAX / 2;
/// What one more crossing value counts for, in bytes: each is a tensor to name, store and look up.
const BYTES_PER_VALUE: u64 = 256;
/// What it counts for, in bytes, that a cut is a whole stage's time from an even share. It only breaks ties.
const BYTES_PER_UNEVEN_STAGE: u128 = 64;

/// For each end of one stage, the earliest start with which it fits its memory. `None` if it has no limit.
type EarliestStarts = Option<Vec<usize>>;

pub(super) struct Balancer<'a> {
    costs: &'a Costs,
    /// The time of the units before each position.
    elapsed: Vec<u64>,
    /// For each end of a stage, the last named cut before it, which the stage may not span.
    last_named_cuts: Vec<usize>,
}

/// The best way for some stages to end at one position.
#[derive(Clone, Copy)]
struct Ending {
    /// What all their cuts count for, in bytes.
    traffic: u128,
    /// Where the last of them starts.
    start: usize,
}

/// The least value from 0 to `most` that `holds`. `most` holds, and so does all above one that does.
fn bisect(most: u64, holds: impl Fn(u64) -> bool) -> u64 {
    let mut low = 0;
    let mut high = most;
    while high - low > high / PRECISION {
        let middle = low + (high - low) / 2;
        if holds(middle) { high = middle } else { low = middle + 1 }
    }
    high
}

impl<'a> Balancer<'a> {
    /// The `named` cuts are distinct, in order, and between units.
    pub fn new(costs: &'a Costs, named: &[usize]) -> Self {
        let mut elapsed = vec![0_u64];
        for unit in &costs.units {
            elapsed.push(elapsed[elapsed.len() - 1].saturating_add(unit.nanoseconds));
        }
        let last_before = |end| named[..named.partition_point(|&cut| cut < end)].last().copied().unwrap_or(0);
        Self { costs, elapsed, last_named_cuts: (0..=costs.units.len()).map(last_before).collect() }
    }

    /// The position at which each stage ends. There are enough units for the stages, and stages for the named cuts.
    ///
    /// Memory is only estimated here. If nothing fits, this is what comes nearest, and executors have the last word.
    pub fn cut(&self, memory_limits: &[Option<usize>]) -> Vec<usize> {
        let fits = |stretch| self.thinnest(&self.earliest_starts(memory_limits, stretch), u64::MAX).is_some();
        let starts = if fits(0) {
            self.earliest_starts(memory_limits, 0)
        } else if fits(MOST_STRETCH) {
            self.earliest_starts(memory_limits, bisect(MOST_STRETCH, fits))
        } else {
            vec![None; memory_limits.len()]
        };
        let slowest = bisect(self.total_time(), |time| self.thinnest(&starts, time).is_some());
        self.thinnest(&starts, slowest.saturating_add(slowest / LEEWAY)).expect("a longer time allows the same cuts")
    }

    fn total_time(&self) -> u64 {
        self.elapsed[self.costs.units.len()]
    }

    /// Each stage's earliest starts, with its limit raised by `stretch` parts in [`STRETCH_UNIT`].
    fn earliest_starts(&self, memory_limits: &[Option<usize>], stretch: u64) -> Vec<EarliestStarts> {
        let stretched =
            |limit: usize| limit.max(1) as u128 * u128::from(STRETCH_UNIT + stretch) / u128::from(STRETCH_UNIT);
        memory_limits.iter().map(|limit| limit.map(|limit| self.starts_within(stretched(limit)))).collect()
    }

    /// For each end of a stage, the first start with which it fits in `limit` bytes.
    fn starts_within(&self, limit: u128) -> Vec<usize> {
        let mut window = Window::new(self.costs);
        let mut starts = vec![0];
        for _ in &self.costs.units {
            window.extend();
            while window.needed_bytes() > limit {
                window.shrink();
            }
            starts.push(window.start);
        }
        starts
    }

    /// The ends with the least traffic, among those where every stage fits its memory and takes at most `time`.
    fn thinnest(&self, stages: &[EarliestStarts], time: u64) -> Option<Vec<usize>> {
        let count = self.costs.units.len();
        // For each number of stages, and each position: the best way for them to end there, if there is any.
        let mut endings = vec![vec![None; count + 1]];
        endings[0][0] = Some(Ending { traffic: 0, start: 0 });
        for (stage, earliest_starts) in stages.iter().enumerate() {
            let even_share = u128::from(self.total_time()) * (stage as u128 + 1) / stages.len() as u128;
            endings.push(self.add_stage(&endings[stage], earliest_starts, time, even_share));
        }

        let mut ends = vec![0; stages.len()];
        let mut end = count;
        for stage in (0..stages.len()).rev() {
            ends[stage] = end;
            end = endings[stage + 1][end]?.start;
        }
        Some(ends)
    }

    /// The best endings of one more stage. The starts that it may have are a window that only moves on as its end does,
    /// so a queue of ever greater traffic holds every start that can still be the best.
    fn add_stage(
        &self,
        before: &[Option<Ending>],
        earliest_starts: &EarliestStarts,
        time: u64,
        even_share: u128,
    ) -> Vec<Option<Ending>> {
        let mut endings = vec![None; before.len()];
        let mut candidates = VecDeque::<Ending>::new();
        let mut earliest_in_time = 0;
        for end in 1..before.len() {
            if let Some(Ending { traffic, .. }) = before[end - 1] {
                while candidates.pop_back_if(|other| other.traffic > traffic).is_some() {}
                candidates.push_back(Ending { traffic, start: end - 1 });
            }
            while self.elapsed[end] - self.elapsed[earliest_in_time] > time {
                earliest_in_time += 1;
            }
            let earliest_in_memory = earliest_starts.as_ref().map_or(0, |starts| starts[end]);
            let earliest = earliest_in_time.max(earliest_in_memory).max(self.last_named_cuts[end]);
            while candidates.pop_front_if(|candidate| candidate.start < earliest).is_some() {}
            if let Some(best) = candidates.front() {
                let traffic = best.traffic + self.traffic_of_cut(end, time, even_share);
                endings[end] = Some(Ending { traffic, start: best.start });
            }
        }
        endings
    }

    /// What a cut counts for. Among cuts that are as thin, the one nearest to an even share of the time wins.
    fn traffic_of_cut(&self, position: usize, time: u64, even_share: u128) -> u128 {
        let Crossing { values, bytes } = self.costs.crossings[position];
        let distance = u128::from(self.elapsed[position]).abs_diff(even_share);
        let unevenness = (distance * BYTES_PER_UNEVEN_STAGE / u128::from(time.max(1))).min(BYTES_PER_VALUE.into());
        u128::from(bytes) + u128::from(values * BYTES_PER_VALUE) + unevenness
    }
}

/// Consecutive units, and the memory that a stage of them would need. Both its ends only move on.
struct Window<'a> {
    units: &'a [Unit],
    weights: &'a [Weight],
    start: usize,
    end: usize,
    /// How many of its units use each weight.
    users: Vec<usize>,
    weight_bytes: u128,
    growth_bytes: u128,
    /// The units whose live bytes no later one reaches. The first has the most.
    peaks: VecDeque<usize>,
}

impl<'a> Window<'a> {
    fn new(Costs { units, weights, .. }: &'a Costs) -> Self {
        let users = vec![0; weights.len()];
        Self { units, weights, start: 0, end: 0, users, weight_bytes: 0, growth_bytes: 0, peaks: VecDeque::new() }
    }

    fn extend(&mut self) {
        let unit = &self.units[self.end];
        for &weight in &unit.weights {
            self.users[weight] += 1;
            if self.users[weight] == 1 {
                self.weight_bytes += u128::from(self.weights[weight].bytes);
                self.growth_bytes += u128::from(self.weights[weight].growth);
            }
        }
        while self.peaks.pop_back_if(|&mut other| self.units[other].live_bytes <= unit.live_bytes).is_some() {}
        self.peaks.push_back(self.end);
        self.end += 1;
    }

    fn shrink(&mut self) {
        for &weight in &self.units[self.start].weights {
            self.users[weight] -= 1;
            if self.users[weight] == 0 {
                self.weight_bytes -= u128::from(self.weights[weight].bytes);
                self.growth_bytes -= u128::from(self.weights[weight].growth);
            }
        }
        self.peaks.pop_front_if(|&mut peak| peak == self.start);
        self.start += 1;
    }

    fn needed_bytes(&self) -> u128 {
        let Some(&peak) = self.peaks.front() else { return 0 };
        let allowance = growth_allowance(self.weight_bytes.try_into().unwrap_or(usize::MAX)) as u128;
        // Half as much again is for scratch space and gaps in the arena.
        let arena_bytes = u128::from(self.units[peak].live_bytes) * 3 / 2;
        self.weight_bytes + self.growth_bytes.min(allowance) + arena_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WEIGHT_COUNT: usize = 6;

    /// What some cuts come to.
    struct Verdict {
        fits: bool,
        slowest: u64,
        bytes: u64,
    }

    fn judge(costs: &Costs, limits: &[Option<usize>], ends: &[usize]) -> Verdict {
        let mut verdict = Verdict { fits: true, slowest: 0, bytes: 0 };
        let mut start = 0;
        for (&end, limit) in ends.iter().zip(limits) {
            let units = &costs.units[start..end];
            let used = (0..WEIGHT_COUNT).filter(|weight| units.iter().any(|unit| unit.weights.contains(weight)));
            let weight_bytes: u64 = used.map(|weight| costs.weights[weight].bytes).sum();
            verdict.fits &= limit.is_none_or(|limit| weight_bytes <= limit as u64);
            verdict.slowest = verdict.slowest.max(units.iter().map(|unit| unit.nanoseconds).sum());
            verdict.bytes += costs.crossings[end].bytes;
            start = end;
        }
        verdict
    }

    /// Every way to end `stages` stages among `count` units.
    fn all_cuts(count: usize, stages: usize) -> impl Iterator<Item = Vec<usize>> {
        let masks = (0_u32..1 << (count - 1)).filter(move |mask| mask.count_ones() as usize == stages - 1);
        masks.map(move |mask| (1..count).filter(|cut| mask >> (cut - 1) & 1 == 1).chain([count]).collect())
    }

    #[test]
    fn no_other_cuts_fit_and_are_much_faster_or_as_fast_and_thinner() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let count = random.usize(1..9);
            let weights = (0..WEIGHT_COUNT).map(|_| Weight { bytes: random.u64(1..50), growth: 0 }).collect();
            let unit = |_| Unit {
                nanoseconds: random.u64(1..9) * 1000,
                weights: vec![random.usize(..WEIGHT_COUNT)],
                ..Unit::default()
            };
            let units = (0..count).map(unit).collect();
            let crossings = (0..=count).map(|_| Crossing { values: 1, bytes: random.u64(1..9) << 20 }).collect();
            let costs = Costs { units, weights, crossings };
            let stages = random.usize(1..=count);
            let limits: Vec<_> = (0..stages).map(|_| random.bool().then(|| random.usize(20..120))).collect();
            let named = if stages > 1 && random.bool() { vec![random.usize(1..count)] } else { Vec::new() };

            let ends = Balancer::new(&costs, &named).cut(&limits);
            let allowed: Vec<_> =
                all_cuts(count, stages).filter(|ends| named.iter().all(|cut| ends.contains(cut))).collect();
            assert!(allowed.contains(&ends));
            let ours = judge(&costs, &limits, &ends);
            for other in allowed.iter().map(|ends| judge(&costs, &limits, ends)).filter(|other| other.fits) {
                assert!(ours.fits && ours.slowest * 100 <= other.slowest * 103);
                assert!(other.slowest > ours.slowest || other.bytes >= ours.bytes);
            }
        }
    }
}
