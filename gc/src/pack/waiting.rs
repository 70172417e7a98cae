//! The unplaced blocks, as points `(start, end)` in a k-d tree that finds the best one within a span of time.
//!
//! Each subtree knows its best block, its latest start and its earliest end. A search skips a subtree that cannot hold a
//! block within the span, or whose best is no better than what has been found. It stops at one whose best fits.
//!
//! A large problem spends most of its time here, waiting for memory, so indices are 32 bits, leaves are buckets,
//! and siblings share a cache line.

use std::hint::select_unpredictable;

use super::problem::Problem;

/// The points in a leaf: two cache lines of them.
const BUCKET: usize = 8;
/// The steps of effort that visiting a node counts for, as it is likely to miss the cache.
const STEPS_PER_NODE: u64 = 4;
/// Cells of more points than this are cut across their longer side. Smaller ones are square enough to take turns.
const LARGE_CELL: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
struct Point {
    rank: u32,
    start: u32,
    end: u32,
    block: u32,
}

/// What a subtree holds.
#[derive(Clone, Copy, PartialEq)]
struct Summary {
    best: Point,
    best_bucket: u32,
    latest_start: u32,
    earliest_end: u32,
}

impl Summary {
    /// Joining this changes nothing, and no span of time is found to hold any of it.
    const EMPTY: Self = Self {
        best: Point { rank: u32::MAX, start: 0, end: u32::MAX, block: 0 },
        best_bucket: 0,
        latest_start: 0,
        earliest_end: u32::MAX,
    };

    fn join(&self, other: &Self) -> Self {
        Self {
            latest_start: self.latest_start.max(other.latest_start),
            earliest_end: self.earliest_end.min(other.earliest_end),
            ..*select_unpredictable(self.best.rank < other.best.rank, self, other)
        }
    }
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Siblings([Summary; 2]);

/// A waiting block, and where the tree holds it.
#[derive(Clone, Copy)]
pub(super) struct Found {
    point: Point,
    bucket: usize,
}

impl Found {
    pub(super) fn block(self) -> usize {
        self.point.block as usize
    }
}

pub(super) struct Waiting {
    /// Bucket `i` starts at `i * BUCKET`, and holds `lengths[i]` points by rising rank.
    points: Vec<Point>,
    lengths: Vec<u8>,
    /// The children of each node, in a binary heap's layout: the root is node 1, and each bucket has a leaf.
    children: Vec<Siblings>,
    /// The nodes that a search has yet to visit, with their heights above the leaves.
    stack: Vec<(usize, u32)>,
    /// By section, the earliest end of a block that starts there or later. It rules out most slivers at a glance.
    horizons: Vec<u32>,
}

impl Waiting {
    /// Blocks early in `order` are the better. The solver has checked that their number fits 32 bits.
    pub(super) fn new(problem: &Problem, order: &[usize]) -> Self {
        let point = |(&index, rank): (&usize, u32)| {
            let block = &problem.blocks[index];
            Point { rank, start: block.start as u32, end: block.end as u32, block: index as u32 }
        };
        let mut points: Vec<Point> = order.iter().zip(0..).map(point).collect();
        let mut horizons = vec![problem.loads.len() as u32; problem.loads.len() + 1];
        for point in &points {
            horizons[point.start as usize] = horizons[point.start as usize].min(point.end);
        }
        for section in (0..problem.loads.len()).rev() {
            horizons[section] = horizons[section].min(horizons[section + 1]);
        }
        let buckets = points.len().div_ceil(BUCKET).next_power_of_two();
        for level in (0..buckets.ilog2()).rev() {
            let half = BUCKET << level;
            for cell in points.chunks_mut(2 * half).filter(|cell| cell.len() > half) {
                let by_start = if cell.len() > LARGE_CELL {
                    extent(cell, |point| point.start) >= extent(cell, |point| point.end)
                } else {
                    level.is_multiple_of(2)
                };
                let key = |point: &Point| {
                    u64::from(if by_start { point.start } else { point.end }) << 32 | u64::from(point.rank)
                };
                cell.select_nth_unstable_by_key(half, key);
            }
        }
        let mut lengths = vec![0; buckets];
        for (length, bucket) in lengths.iter_mut().zip(points.chunks_mut(BUCKET)) {
            bucket.sort_unstable_by_key(|point| point.rank);
            *length = bucket.len() as u8;
        }
        let children = vec![Siblings([Summary::EMPTY; 2]); buckets];
        let mut tree = Self { points, lengths, children, stack: Vec::new(), horizons };
        for node in (1..2 * buckets).rev() {
            let summary = if node < buckets { tree.join_children(node) } else { tree.summarise(node - buckets) };
            *tree.node_mut(node) = summary;
        }
        tree
    }

    fn node_mut(&mut self, node: usize) -> &mut Summary {
        &mut self.children[node / 2].0[node % 2]
    }

    fn join_children(&self, node: usize) -> Summary {
        let [left, right] = &self.children[node].0;
        left.join(right)
    }

    fn bucket(&self, bucket: usize) -> &[Point] {
        self.points.get(bucket * BUCKET..).map_or(&[], |points| &points[..usize::from(self.lengths[bucket])])
    }

    fn summarise(&self, bucket: usize) -> Summary {
        let points = self.bucket(bucket);
        let Some(&best) = points.first() else { return Summary::EMPTY };
        Summary {
            best,
            best_bucket: bucket as u32,
            latest_start: points.iter().map(|point| point.start).fold(0, u32::max),
            earliest_end: points.iter().map(|point| point.end).fold(u32::MAX, u32::min),
        }
    }

    /// The best block whose span lies within `start..end`. Counts its work into `steps`.
    pub(super) fn find_within(&mut self, start: usize, end: usize, steps: &mut u64) -> Option<Found> {
        if self.horizons[start] as usize > end {
            return None;
        }
        let start = start as u32;
        let end = end as u32;
        let fits = |point: &Point| (start <= point.start) & (point.end <= end);
        let mut best = None;
        let mut best_rank = u32::MAX;
        let mut next = Some((1, self.lengths.len().ilog2()));
        while let Some((node, height)) = next.take().or_else(|| self.stack.pop()) {
            *steps += STEPS_PER_NODE;
            let summary = &self.children[node / 2].0[node % 2];
            if (summary.latest_start < start) | (summary.earliest_end > end) | (summary.best.rank >= best_rank) {
                continue;
            }
            if fits(&summary.best) {
                best_rank = summary.best.rank;
                best = Some(Found { point: summary.best, bucket: summary.best_bucket as usize });
            } else if let Some(bucket) = node.checked_sub(self.lengths.len()) {
                if let Some(&point) =
                    self.bucket(bucket).iter().find(|point| fits(point)).filter(|point| point.rank < best_rank)
                {
                    best_rank = point.rank;
                    best = Some(Found { point, bucket });
                }
            } else {
                // The best bucket's number spells the way to it, so the next load need not wait for the children.
                let leaf = self.lengths.len() + summary.best_bucket as usize;
                let towards_best = leaf >> (height - 1);
                self.stack.push((towards_best ^ 1, height - 1));
                next = Some((towards_best, height - 1));
            }
        }
        best
    }

    /// Removes the block that was just found. Counts its work into `steps`.
    pub(super) fn remove(&mut self, Found { point, bucket }: Found, steps: &mut u64) {
        let points = &mut self.points[bucket * BUCKET..][..usize::from(self.lengths[bucket])];
        for index in 1..points.len() {
            points[index - 1] = points[index - usize::from(points[index - 1].rank < point.rank)];
        }
        self.lengths[bucket] -= 1;
        let mut node = self.lengths.len() + bucket;
        let mut summary = self.summarise(bucket);
        loop {
            *steps += STEPS_PER_NODE;
            let is_unchanged = std::mem::replace(self.node_mut(node), summary) == summary;
            if is_unchanged || node == 1 {
                break;
            }
            node /= 2;
            summary = self.join_children(node);
        }
    }
}

/// How far the points spread along one axis.
fn extent(points: &[Point], axis: impl Fn(&Point) -> u32) -> u32 {
    let mut low = u32::MAX;
    let mut high = 0;
    for at in points.iter().map(axis) {
        low = low.min(at);
        high = high.max(at);
    }
    high.saturating_sub(low)
}
