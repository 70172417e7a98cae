//! Makes an order from the edges of a graph.
//!
//! Tasks are taken in sequence. Each one's clock is the greatest of those that its upstream tasks have once they end. It
//! then joins the first chain whose last task that clock covers, or starts a new chain if there is room for one.

use super::{Order, Untracked};
use crate::lists::Lists;
use crate::{Error, MOST_ENTRIES, TaskId};

impl Order {
    /// Tasks run in any way that keeps these `(before, after)` edges, as they do on threads that take whatever is ready.
    ///
    /// Time and memory are linear in the size of the graph, however wide it is. A very wide one is
    /// [not exact](Self::is_exact) for the planner, but always is for the checkers.
    pub fn from_edges(sequence: &[TaskId], edges: impl IntoIterator<Item = (TaskId, TaskId)>) -> Result<Self, Error> {
        let serial = Self::sequence(sequence)?;
        let upstream = serial.upstream_positions(edges)?;
        let most_chains = serial.most_chains();

        let mut lanes: Vec<Option<u32>> = Vec::with_capacity(serial.len);
        let mut tails: Vec<u32> = Vec::new();
        let mut clocks = Clocks { entries: vec![0; serial.len], width: 1 };
        for position in 0..serial.len {
            let width = clocks.width;
            let (earlier, later) = clocks.entries.split_at_mut(position * width);
            let clock = &mut later[..width];
            for &before in &upstream[position] {
                for (entry, &known) in clock.iter_mut().zip(&earlier[before as usize * width..]) {
                    *entry = known.max(*entry);
                }
                if let Some(lane) = lanes[before as usize] {
                    clock[lane as usize] = clock[lane as usize].max(before + 1);
                }
            }
            let lane = tails.iter().zip(clock).position(|(tail, ended)| tail < ended).unwrap_or(tails.len());
            match tails.get_mut(lane) {
                Some(tail) => *tail = position as u32,
                None if lane < most_chains => tails.push(position as u32),
                None => {}
            }
            lanes.push(if lane < most_chains { Some(lane as u32) } else { None });
            if tails.len() > width {
                clocks = clocks.resized(most_chains.min(2 * width));
            }
        }
        let untracked = lanes.contains(&None).then(|| Untracked::from_edges(&lanes, &upstream));
        Ok(serial.with_clocks(tails.len(), &lanes, clocks.resized(tails.len()).entries, untracked))
    }

    /// For each position, those that it waits for directly.
    fn upstream_positions(&self, edges: impl IntoIterator<Item = (TaskId, TaskId)>) -> Result<Lists<u32>, Error> {
        let mut pairs = Vec::new();
        for (before, after) in edges {
            let first = self.position(before)?;
            let second = self.position(after)?;
            if first >= second {
                return Err(Error::InvalidOrder(after));
            }
            pairs.push((second, first as u32));
        }
        if pairs.len() > MOST_ENTRIES {
            return Err(Error::TooLarge);
        }
        Ok(Lists::group(self.len, pairs.iter().copied()))
    }
}

/// A clock for each position, with room for this many chains.
struct Clocks {
    entries: Vec<u32>,
    width: usize,
}

impl Clocks {
    fn resized(self, width: usize) -> Self {
        if width == self.width {
            return self;
        }
        let kept = width.min(self.width);
        let mut entries = vec![0; self.entries.len() / self.width * width];
        for (position, clock) in self.entries.chunks(self.width).enumerate() {
            entries[position * width..][..kept].copy_from_slice(&clock[..kept]);
        }
        Self { entries, width }
    }
}
