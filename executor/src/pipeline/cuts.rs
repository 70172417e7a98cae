//! Chooses where to cut a row of units: so that stages fit their memory, then so that the slowest is as fast as it can
//! be, and then so that few bytes cross.

use std::collections::VecDeque;

use super::costs::{Costs, Crossing};
use crate::weights::growth_allowance;

/// How much slower than its best the slowest stage may be for the sake of a thinner cut, as a divisor.
const LEEWAY: u64 = 50;
/// What one more crossing value counts for, in bytes.
const PER_VALUE: u64 = 256;

pub(super) struct Cutter<'a> {
    costs: &'a Costs,
    /// The time of the units before each position.
    elapsed: Vec<u64>,
    /// For each end of a stage, the last named cut before it.
    named: Vec<usize>,
}

/// The least value from 0 to `most` that `holds`, to within a 256th. `most` holds, and so does all above one that does.
fn least(most: u64, holds: impl Fn(u64) -> bool) -> u64 {
    let (mut low, mut high) = (0, most);
    while high - low > high / 256 {
        let middle = low + (high - low) / 2;
        if holds(middle) { high = middle } else { low = middle + 1 }
    }
    high
}

impl<'a> Cutter<'a> {
    /// A cut at position `p` lies before unit `p`. `named` ones are distinct, in order, and between units.
    pub fn new(costs: &'a Costs, named: &[usize]) -> Self {
        let sums = costs.units.iter().scan(0_u64, |sum, unit| {
            *sum = sum.saturating_add(unit.nanoseconds);
            Some(*sum)
        });
        let last_before = |end| named[..named.partition_point(|&cut| cut < end)].last().copied().unwrap_or(0);
        let named = (0..=costs.units.len()).map(last_before).collect();
        Self { costs, elapsed: [0].into_iter().chain(sums).collect(), named }
    }

    /// The position at which each stage ends. There are enough units for the stages, and stages for the named cuts.
    ///
    /// Memory is only estimated here. If nothing fits, this is what comes nearest, and executors have the last word.
    pub fn cut(&self, limits: &[Option<usize>]) -> Vec<usize> {
        const WHOLE: u64 = 1 << 10;
        let windows = |stretch: u64| -> Vec<Vec<usize>> {
            let stretched = |limit: usize| (limit.max(1) as u128 * u128::from(WHOLE + stretch)) / u128::from(WHOLE);
            limits
                .iter()
                .map(|limit| limit.map_or_else(Vec::new, |limit| self.starts_within(stretched(limit))))
                .collect()
        };
        let fits = |stretch| self.thinnest(&windows(stretch), u64::MAX).is_some();
        let windows = match fits(0) {
            true => windows(0),
            false if fits(u64::MAX / 2) => windows(least(u64::MAX / 2, fits)),
            false => vec![Vec::new(); limits.len()],
        };
        let total = self.elapsed[self.costs.units.len()];
        let slowest = least(total, |time| self.thinnest(&windows, time).is_some());
        self.thinnest(&windows, slowest.saturating_add(slowest / LEEWAY)).expect("a longer time allows the same cuts")
    }

    /// For each end of a stage, the first start with which it fits in `limit` bytes.
    fn starts_within(&self, limit: u128) -> Vec<usize> {
        let Costs { units, weights, .. } = self.costs;
        let (mut users, mut peaks) = (vec![0_usize; weights.len()], VecDeque::<usize>::new());
        let (mut bytes, mut growth, mut starts, mut start) = (0_u128, 0_u128, vec![0], 0);
        let allowance = |bytes: u128| growth_allowance(bytes.try_into().unwrap_or(usize::MAX)) as u128;
        for (last, unit) in units.iter().enumerate() {
            for &weight in &unit.weights {
                users[weight] += 1;
                if users[weight] == 1 {
                    bytes += u128::from(weights[weight].bytes);
                    growth += u128::from(weights[weight].growth);
                }
            }
            while peaks.pop_back_if(|&mut other| units[other].live_bytes <= unit.live_bytes).is_some() {}
            peaks.push_back(last);
            // Half as much again is for scratch space and gaps in the arena.
            while let Some(&peak) = peaks.front()
                && bytes + growth.min(allowance(bytes)) + u128::from(units[peak].live_bytes) * 3 / 2 > limit
            {
                for &weight in &units[start].weights {
                    users[weight] -= 1;
                    if users[weight] == 0 {
                        bytes -= u128::from(weights[weight].bytes);
                        growth -= u128::from(weights[weight].growth);
                    }
                }
                peaks.pop_front_if(|&mut peak| peak == start);
                start += 1;
            }
            starts.push(start);
        }
        starts
    }

    /// The cuts with the fewest crossing bytes among those where no stage takes longer than `time`. Each stage has
    /// its earliest starts by memory, or none.
    fn thinnest(&self, windows: &[Vec<usize>], time: u64) -> Option<Vec<usize>> {
        let count = self.costs.units.len();
        // For each position: the least traffic with which the stages so far end there.
        let mut traffic: Vec<Option<u128>> = (0..=count).map(|end| (end == 0).then_some(0)).collect();
        let mut chosen = Vec::with_capacity(windows.len());
        for window in windows {
            let (mut next, mut starts) = (vec![None; count + 1], vec![0; count + 1]);
            let (mut candidates, mut in_time) = (VecDeque::<(usize, u128)>::new(), 0);
            for end in 1..=count {
                if let Some(so_far) = traffic[end - 1] {
                    while candidates.pop_back_if(|&mut (_, other)| other > so_far).is_some() {}
                    candidates.push_back((end - 1, so_far));
                }
                while self.elapsed[end] - self.elapsed[in_time] > time {
                    in_time += 1;
                }
                let earliest = in_time.max(self.named[end]).max(window.get(end).copied().unwrap_or(0));
                while candidates.pop_front_if(|&mut (start, _)| start < earliest).is_some() {}
                if let Some(&(start, so_far)) = candidates.front() {
                    let Crossing { values, bytes } = self.costs.crossings[end];
                    // Among cuts that are as thin, the one nearest to an even share wins.
                    let share = u128::from(self.elapsed[count]) * (chosen.len() as u128 + 1) / windows.len() as u128;
                    let unevenness = u128::from(self.elapsed[end]).abs_diff(share) * 64 / u128::from(time.max(1));
                    let own = u128::from(bytes) + u128::from(values * PER_VALUE) + unevenness.min(PER_VALUE.into());
                    (next[end], starts[end]) = (Some(so_far + own), start);
                }
            }
            traffic = next;
            chosen.push(starts);
        }
        traffic[count]?;
        let ends = chosen.iter().rev().scan(count, |end, starts| Some(std::mem::replace(end, starts[*end])));
        Some(ends.collect::<Vec<_>>().into_iter().rev().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::super::costs::{Unit, Weight};
    use super::*;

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
            let weights: Vec<_> = (0..6).map(|_| Weight { bytes: random.u64(1..50), growth: 0 }).collect();
            let unit =
                |_| Unit { nanoseconds: random.u64(1..9) * 1000, weights: vec![random.usize(..6)], ..Unit::default() };
            let units = (0..count).map(unit).collect();
            let crossings = (0..=count).map(|_| Crossing { values: 1, bytes: random.u64(1..9) << 20 }).collect();
            let (costs, stages) = (Costs { units, weights, crossings }, random.usize(1..=count));
            let limits: Vec<_> = (0..stages).map(|_| random.bool().then(|| random.usize(20..120))).collect();
            let named = Vec::from_iter((stages > 1 && random.bool()).then(|| random.usize(1..count)));
            let judge = |ends: &[usize]| {
                let ranges = [0].iter().chain(ends).zip(ends).map(|(&start, &end)| &costs.units[start..end]);
                let fits = ranges.clone().zip(&limits).all(|(units, limit)| {
                    let used = (0..6).filter(|weight| units.iter().any(|unit| unit.weights.contains(weight)));
                    limit
                        .is_none_or(|limit| used.map(|weight| costs.weights[weight].bytes).sum::<u64>() <= limit as u64)
                });
                let slowest = ranges.map(|units| units.iter().map(|unit| unit.nanoseconds).sum::<u64>()).max().unwrap();
                (fits, slowest, ends.iter().map(|&end| costs.crossings[end].bytes).sum::<u64>())
            };
            let ours = Cutter::new(&costs, &named).cut(&limits);
            let allowed: Vec<_> =
                all_cuts(count, stages).filter(|ends| named.iter().all(|cut| ends.contains(cut))).collect();
            assert!(allowed.contains(&ours));
            let (fits, slowest, bytes) = judge(&ours);
            for (_, other_slowest, other_bytes) in allowed.iter().map(|ends| judge(ends)).filter(|other| other.0) {
                assert!(fits && slowest * 100 <= other_slowest * 103);
                assert!(other_slowest > slowest || other_bytes >= bytes);
            }
        }
    }
}
