//! Which blocks may be live together when tasks run on several lanes.
//!
//! On one lane, two blocks conflict if their spans overlap. On several, blocks that are far apart in the sequence conflict
//! too, unless waits order every use of one before every use of the other.

use super::{Block, Fixed};
use crate::Order;
use crate::lists::Lists;
use crate::liveness::Life;

/// Two vector clocks for each block, which decide in one pass over the lanes whether it precedes another.
pub(crate) struct Concurrency<'a> {
    order: &'a Order,
    /// By block, then by lane.
    clocks: Vec<Clocks>,
    /// By block: whether an untracked task uses it.
    has_untracked_use: Vec<bool>,
}

/// How one block stands to one lane.
#[derive(Clone, Copy)]
struct Clocks {
    /// The position after the block's last use on the lane.
    end: u32,
    /// The lane's tasks below this position precede every use of the block.
    known: u32,
}

impl<'a> Concurrency<'a> {
    pub(crate) fn new(order: &'a Order, blocks: usize) -> Self {
        let clocks = vec![Clocks { end: 0, known: order.len() as u32 }; blocks * order.lane_count()];
        Self { order, clocks, has_untracked_use: vec![false; blocks] }
    }

    #[inline]
    pub(crate) fn add_use(&mut self, block: usize, position: usize) {
        let order = self.order;
        let proxy = order.proxy(position);
        if proxy != Some(position) {
            self.has_untracked_use[block] = true;
        }
        // A use with no proxy is not known to precede anything, so it lasts to the end of some lane.
        let own_lane = proxy.and_then(|proxy| order.lane_at(proxy)).unwrap_or(0);
        let end = proxy.map_or(order.len(), |proxy| proxy + 1) as u32;
        for (lane, clocks) in self.of_mut(block).iter_mut().enumerate() {
            clocks.end = clocks.end.max(u32::from(lane == own_lane) * end);
            clocks.known = clocks.known.min(order.clock(position, lane) as u32);
        }
    }

    /// Lets nothing precede a block that is live from the start of the run, or follow one that is live to its end.
    pub(crate) fn extend_to_run(&mut self, block: usize, life: Life) {
        let end = self.order.len() as u32;
        if life.from_start {
            self.of_mut(block).iter_mut().for_each(|clocks| clocks.known = 0);
        }
        if life.to_end {
            self.of_mut(block).iter_mut().for_each(|clocks| clocks.end = end);
        }
    }

    fn of(&self, block: usize) -> &[Clocks] {
        &self.clocks[block * self.order.lane_count()..][..self.order.lane_count()]
    }

    fn of_mut(&mut self, block: usize) -> &mut [Clocks] {
        &mut self.clocks[block * self.order.lane_count()..][..self.order.lane_count()]
    }

    /// Whether every use of `first` happens before every use of `second`.
    pub(super) fn precedes(&self, first: usize, second: usize) -> bool {
        self.of(first).iter().zip(self.of(second)).all(|(first, second)| first.end <= second.known)
    }

    /// The blocks with their spans drawn out, so that any two that may be live together overlap in time.
    pub(super) fn stretch(&self, blocks: &[Block]) -> Vec<Block> {
        let width = self.order.lane_count();
        // `horizons[lane][end]`: the latest start of a block that may not follow the lane's tasks below `end`, plus one.
        let times = self.order.len() + 2;
        let mut horizons = vec![0_u32; width * times];
        for (index, block) in blocks.iter().enumerate() {
            for (lane, clocks) in self.of(index).iter().enumerate() {
                let horizon = &mut horizons[lane * times + clocks.known as usize + 1];
                *horizon = (block.start as u32 + 1).max(*horizon);
            }
        }
        for lane in horizons.chunks_mut(times) {
            for end in 1..times {
                lane[end] = lane[end].max(lane[end - 1]);
            }
        }
        let stretch = |(index, block): (usize, &Block)| {
            let horizons =
                self.of(index).iter().enumerate().map(|(lane, clocks)| horizons[lane * times + clocks.end as usize]);
            Block { end: horizons.fold(block.end as u32, u32::max) as usize, ..*block }
        };
        blocks.iter().enumerate().map(stretch).collect()
    }

    /// For each lane, the blocks that only it uses, whose own spans are exact among themselves. Then all the others,
    /// and every fixed block with them.
    pub(super) fn by_lane(&self, fixed: &[Fixed]) -> Lists<usize> {
        let width = self.order.lane_count();
        let mut is_other = self.has_untracked_use.clone();
        fixed.iter().for_each(|fixed| is_other[fixed.block] = true);
        let group = |block: usize| {
            let mut lanes = (0..width).filter(|&lane| self.of(block)[lane].end > 0);
            match (lanes.next(), lanes.next()) {
                (Some(only), None) if !is_other[block] => only,
                _ => width,
            }
        };
        Lists::group(width + 1, (0..is_other.len()).map(|block| (group(block), block)))
    }

    pub(super) fn lane_count(&self) -> usize {
        self.order.lane_count()
    }
}
