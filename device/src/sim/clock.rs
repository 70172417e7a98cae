//! Vector clocks over the simulated device's lanes.

use smallvec::SmallVec;

/// For each lane, how much of its work is ordered before some point.
#[derive(Clone, Default)]
pub struct Clock(SmallVec<[u64; 8]>);

impl Clock {
    pub fn at(&self, lane: usize) -> u64 {
        self.0.get(lane).copied().unwrap_or(0)
    }

    pub fn set(&mut self, lane: usize, tick: u64) {
        self.0.resize(self.0.len().max(lane + 1), 0);
        self.0[lane] = tick;
    }

    pub fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, &other)| *own = other.max(*own));
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().enumerate().all(|(lane, &tick)| self.at(lane) >= tick)
    }
}
