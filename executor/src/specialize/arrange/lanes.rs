//! Decides whether a segment runs on lanes, and how much memory those may take.
//!
//! The fastest schedule starts the longest paths first, and so has many branches under way at once. It is taken as it is
//! if its arena is small, or little more than that of trace order. Otherwise the order for the lowest memory is spread over
//! lanes under a few budgets. Of all those that fit the memory limit, the one with the least [price](LaneChoice::price) wins.

use oarlock_scheduler::{Graph, LaneOptions, Schedule, Strategy, TaskId};

use super::{Arrangement, in_leanest_order, on_lanes, unschedulable};
use crate::hardware::Side;
use crate::specialize::Planner;
use crate::specialize::lowered::{Cost, Lowered};
use crate::{Error, Mode};

/// Nanoseconds from the end of a step until another thread can use its results: a few cache lines change cores.
const WAIT_COST: u64 = 500;
/// Nanoseconds that threads must save before they are worth waking. It is an estimate: waking one takes about twice as
/// long, but the caller works meanwhile.
pub(in crate::specialize) const WAKING_COST: u64 = 30_000;
/// Lanes must save one part in this many of the time in trace order. The costs are rough, and lanes take more memory.
const LEAST_SAVING_DIVISOR: u64 = 5;
/// An arena of this size is not worth any time to shrink, in a run or in planning. The number is a judgement.
const SMALL_ARENA_BYTES: usize = 1 << 20;
/// The first two budgets, as multiples of trace order's memory. The last has that much for every lane.
const MODEST_GROWTH: f64 = 1.25;
const AMPLE_GROWTH: f64 = 2.0;

/// What one segment's lanes must meet.
pub(super) struct LaneChoice<'a> {
    lowered: &'a Lowered,
    graph: &'a Graph,
    most_lanes: usize,
    /// The time in trace order, unless the options ask for lanes whatever they save.
    trace_time: Option<u64>,
    /// The most arena bytes that the memory limit leaves a run that holds nothing else.
    room: usize,
}

/// An arrangement, and its price.
struct Offer {
    arrangement: Arrangement,
    price: f64,
}

impl<'a> LaneChoice<'a> {
    /// There is no choice to make if the options rule lanes out, or no schedule could repay them.
    pub fn new(planner: &Planner, lowered: &'a Lowered, graph: &'a Graph) -> Option<Self> {
        let mode = planner.options.mode;
        let most_lanes = match lowered.side {
            Side::Host => planner.hardware.machine.threads(),
            Side::Device => planner.options.streams,
        };
        if most_lanes == 1 || mode == Mode::Trace {
            return None;
        }
        let total = Cost::total(&lowered.costs);
        // The costs are the CPU's, so on a device the user's number of streams decides.
        let is_forced = mode == Mode::Parallel || lowered.side == Side::Device;
        let trace_time = if is_forced { None } else { Some(total.shared) };
        let mut room = usize::MAX;
        if let Some(limit) = planner.hardware.memory_limit(lowered.side, &planner.options) {
            room = limit.saturating_sub(planner.weights[lowered.side].byte_count());
            room = lowered.outputs.iter().map(|output| output.byte_count).fold(room, usize::saturating_sub);
        }
        let choice = Self { lowered, graph, most_lanes, trace_time, room };
        // No schedule beats a perfect split, so most plans are spared making one.
        if choice.is_worthwhile(total.alone / most_lanes as u64) { Some(choice) } else { None }
    }

    pub fn arrange(&self) -> Result<Arrangement, Error> {
        let buffers = &self.lowered.buffers;
        let Some(schedule) = self.schedule(&self.graph.order(Strategy::CriticalPath), self.options())? else {
            return in_leanest_order(buffers, &self.graph.order(Strategy::LowestMemory));
        };
        let least_time = schedule.makespan();
        let fastest = on_lanes(buffers, schedule)?;
        if fastest.arena_bytes() <= SMALL_ARENA_BYTES.min(self.room) {
            return Ok(fastest);
        }
        let lean_order = self.graph.order(Strategy::LowestMemory);
        let trace = in_leanest_order(buffers, &lean_order)?;
        let trace_bytes = trace.arena_bytes();
        if fastest.arena_bytes() <= scale(trace_bytes, MODEST_GROWTH).min(self.room) {
            return Ok(fastest);
        }
        if trace_bytes > self.room {
            return Ok(trace);
        }

        let price = self.trace_time.map_or(f64::INFINITY, |time| Self::price(time, trace_bytes));
        let mut best = Offer { arrangement: trace, price };
        self.consider(fastest, least_time, &mut best);
        // The scheduler knows nothing of in-place reuse or padding, so a budget is a multiple of its own count.
        let peak = self.graph.peak_bytes(&lean_order).map_err(unschedulable)?;
        let most_growth = (self.room as f64 / trace_bytes.max(1) as f64).min(self.most_lanes as f64);
        let mut budgets =
            [MODEST_GROWTH, AMPLE_GROWTH, most_growth].map(|growth| scale(peak, growth.min(most_growth))).to_vec();
        budgets.dedup();
        // A count that has saturated is no use as a budget.
        for budget in budgets.into_iter().filter(|&budget| budget < usize::MAX) {
            if let Some(schedule) = self.schedule(&lean_order, self.options().memory_budget(budget.max(peak)))?
                && Self::price(schedule.makespan(), trace_bytes) < best.price
            {
                let time = schedule.makespan();
                self.consider(on_lanes(buffers, schedule)?, time, &mut best);
            }
        }
        Ok(best.arrangement)
    }

    /// Time, weighed by the fourth root of memory: twice the arena must save about a sixth of the time. That is a judgement.
    fn price(time: u64, arena_bytes: usize) -> f64 {
        time as f64 * (arena_bytes.max(SMALL_ARENA_BYTES) as f64).sqrt().sqrt()
    }

    fn consider(&self, arrangement: Arrangement, time: u64, best: &mut Offer) {
        let price = Self::price(time, arrangement.arena_bytes());
        if arrangement.arena_bytes() <= self.room && price < best.price {
            *best = Offer { arrangement, price };
        }
    }

    fn options(&self) -> LaneOptions {
        LaneOptions::new(self.most_lanes).wait_cost(WAIT_COST)
    }

    /// A schedule, if it has several lanes and those save enough.
    fn schedule(&self, order: &[TaskId], options: LaneOptions) -> Result<Option<Schedule>, Error> {
        let schedule = self.graph.schedule(order, options).map_err(unschedulable)?;
        debug_assert_eq!(schedule.check(self.graph), Ok(()));
        Ok(if schedule.lane_count() > 1 && self.is_worthwhile(schedule.makespan()) { Some(schedule) } else { None })
    }

    fn is_worthwhile(&self, time: u64) -> bool {
        let to_beat = |trace_time: u64| trace_time / LEAST_SAVING_DIVISOR * (LEAST_SAVING_DIVISOR - 1);
        self.trace_time.is_none_or(|trace_time| time.saturating_add(WAKING_COST) < to_beat(trace_time))
    }
}

/// A multiple of some bytes, which saturates.
fn scale(bytes: usize, factor: f64) -> usize {
    (bytes as f64 * factor) as usize
}
