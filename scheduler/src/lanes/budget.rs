//! Keeps lanes within a memory budget in every run, in two passes.
//!
//! The first finds lanes and times that fit if each task takes what its cost says. Think of the budget as one token for each
//! byte. A resource takes its tokens at its first task in the order, and no task uses it before they are free. It gives them
//! back at its last task, marked with the time at which all its users have ended. Tokens run out only if the order's own peak
//! does not fit.
//!
//! Real tasks keep to no timetable, so the second pass adds waits. It goes through the tasks by their planned starts, and
//! moves a *fence* through them by their planned ends. Every task must follow all that are behind the fence when its turn
//! comes. A resource counts against the budget from its first task until its last is behind the fence, and the fence moves
//! whenever that count would be too high. It need never pass a task that was planned to be running still, so the waits cost
//! little if the costs are right. Whatever they are, look at the last task in this order that has started: only what was
//! counted at its turn can be live.
//!
//! Waiting only for the tasks whose tokens were taken would bound the live bytes too, with fewer waits. But bytes would then
//! pass between lanes in a pattern that no arena of that size could follow. With a fence, each resource is one span of the
//! new order, and placing those is the same problem as on one lane.

use std::collections::BTreeMap;

use super::assign::{Timeline, assign};
use super::{Assignment, LaneOptions, Ranked};
use crate::lane_set::LaneSet;
use crate::order::ranks;
use crate::{Error, Graph, TaskId};

/// A planned start or end. Ranks break ties, which keeps tasks of no cost in order.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(Rust, packed(4))]
struct Moment {
    time: u64,
    rank: u32,
}

/// A resource in the first pass. It fills one cache line, since tasks reach these in no order.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Account {
    allocation: u64,
    refund: u64,
    users_left: u32,
    /// When its tokens are free for it.
    available_at: u64,
    /// The earliest start of its users so far, and their latest end.
    first_start: Option<Moment>,
    last_end: Moment,
}

/// A task's start or end, and the bytes that it brings to life or gives back.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Event {
    moment: Moment,
    bytes: u64,
}

/// The outcome of the first pass, by rank.
struct Timetable {
    lanes: Vec<u8>,
    starts: Vec<Event>,
    ends: Vec<Event>,
}

/// Gives each task a lane of its class. The tasks come back in a new order, and with the fence among their upstream.
pub(super) fn assign_within(
    budget: usize,
    graph: &Graph,
    given: Ranked,
    classes: &[LaneSet],
    options: LaneOptions,
) -> Result<(Ranked, Assignment), Error> {
    let footprints = graph.footprints();
    let over_budget = || {
        let needed = usize::try_from(footprints.peak(&given.ranks)).unwrap_or(usize::MAX);
        Error::OverBudget { budget, needed }
    };
    // A sum that has saturated is larger still.
    if footprints.initial > budget as u64 || footprints.initial == u64::MAX {
        return Err(over_budget());
    }
    let room = budget as u64 - footprints.initial;
    let mut timetable = plan_times(graph, &given, classes, room, options).ok_or_else(over_budget)?;
    timetable.starts.sort_unstable();
    timetable.ends.sort_unstable();

    let old_ranks = timetable.starts.iter().map(|start| start.moment.rank as usize);
    let order: Vec<TaskId> = old_ranks.clone().map(|rank| given.order[rank]).collect();
    let fences = fence_edges(&timetable, room, options.lanes);
    let fences = fences.iter().map(|&(before, after)| (given.order[before as usize], given.order[after as usize]));
    let ranked = Ranked::new(graph, ranks(&order), order, fences);
    let own_lanes: Vec<LaneSet> = old_ranks.map(|rank| LaneSet::EMPTY.with(timetable.lanes[rank].into())).collect();
    let assignment = assign(graph, &ranked, &own_lanes, options);
    Ok((ranked, assignment))
}

/// The first pass. `room` is the budget, less what is live from the start. It gives `None` if that runs out.
fn plan_times(
    graph: &Graph,
    ranked: &Ranked,
    classes: &[LaneSet],
    room: u64,
    options: LaneOptions,
) -> Option<Timetable> {
    let footprints = graph.footprints();
    let accounts = footprints.users.iter().zip(&footprints.allocations).map(|(users, &allocation)| Account {
        allocation,
        refund: users.bytes,
        users_left: users.count,
        available_at: 0,
        first_start: None,
        last_end: Moment::default(),
    });
    let mut accounts: Vec<Account> = accounts.collect();
    let used_by_rank = footprints.used.reordered(&ranked.order);

    let mut tokens = Tokens(BTreeMap::from([(0, room)]));
    let mut timeline = Timeline::new(graph, &ranked.order, options);
    let mut starts: Vec<Event> = Vec::with_capacity(classes.len());
    let mut ends: Vec<Event> = Vec::with_capacity(classes.len());
    for (rank, &class) in classes.iter().enumerate() {
        let used = used_by_rank[rank].iter().map(|&root| root as usize);
        let inputs = &ranked.upstream[rank];
        // Looking at the accounts first lets their cache misses overlap with those of the inputs.
        let mut earliest = used.clone().map(|root| accounts[root].available_at).fold(0, u64::max);
        let mut choice = timeline.choose(inputs, class, 0);
        for root in used.clone() {
            let account = &mut accounts[root];
            if account.first_start.is_none() {
                // The writer of another tile may be able to start at any time.
                let wanted_at = if graph.extents.is_tiled(root) { 0 } else { choice.start.max(earliest) };
                account.available_at = tokens.take(account.allocation, wanted_at)?;
                earliest = earliest.max(account.available_at);
            }
        }
        if earliest > choice.start {
            choice = timeline.choose(inputs, class, earliest);
        }
        let start = Moment { time: choice.start, rank: rank as u32 };
        let end = Moment { time: timeline.place(rank, choice), ..start };
        starts.push(Event { moment: start, bytes: 0 });
        ends.push(Event { moment: end, bytes: 0 });

        for root in used {
            let account = &mut accounts[root];
            let first_start = account.first_start.map_or(start, |first| first.min(start));
            account.first_start = Some(first_start);
            account.last_end = account.last_end.max(end);
            account.users_left -= 1;
            if account.users_left == 0 {
                starts[first_start.rank as usize].bytes += account.allocation;
                ends[account.last_end.rank as usize].bytes += account.refund;
                tokens.give(account.refund, account.last_end.time);
            }
        }
    }
    Some(Timetable { lanes: timeline.finish().lanes, starts, ends })
}

/// The tokens that no resource has, by the time from which they are free.
struct Tokens(BTreeMap<u64, u64>);

impl Tokens {
    fn give(&mut self, count: u64, free_at: u64) {
        if count > 0 {
            *self.0.entry(free_at).or_default() += count;
        }
    }

    /// Takes tokens for a task that could start at `start`, and gives the time at which they are all free, if there
    /// are enough.
    ///
    /// Of those that are free by then it takes the latest, which leaves the early ones for a task that can start earlier. Of
    /// the others it takes the earliest.
    fn take(&mut self, mut wanted: u64, start: u64) -> Option<u64> {
        let mut all_free_at = 0;
        while wanted > 0 {
            let in_time = self.0.range(..=start).next_back();
            let (&free_at, &count) = in_time.or(self.0.first_key_value())?;
            if count > wanted {
                self.0.insert(free_at, count - wanted);
            } else {
                self.0.remove(&free_at);
            }
            wanted = wanted.saturating_sub(count);
            all_free_at = all_free_at.max(free_at);
        }
        Some(all_free_at)
    }
}

/// The second pass, on events that are sorted. It gives `(before, after)` pairs of the timetable's ranks.
fn fence_edges(Timetable { lanes, starts, ends }: &Timetable, mut room: u64, lane_count: usize) -> Vec<(u32, u32)> {
    let mut edges = Vec::new();
    // How many of the ends are behind the fence, and how many are before the start in hand.
    let mut fence = 0_usize;
    let mut past = 0;
    // For each lane, its last task behind the fence, and where the fence stood when the lane last waited for it.
    let mut last_behind: Vec<Option<u32>> = vec![None; lane_count];
    let mut fences_seen = vec![0; lane_count];
    for start in starts {
        past += ends[past..].iter().take_while(|end| end.moment < start.moment).count();
        if room < start.bytes {
            // Moving halfway to the present spares the next tasks a wait each, and still lets lanes drift apart.
            let halfway = fence.midpoint(past);
            while room < start.bytes || fence < halfway {
                let Event { moment, bytes } = ends[fence];
                room += bytes;
                last_behind[usize::from(lanes[moment.rank as usize])] = Some(moment.rank);
                fence += 1;
            }
        }
        room -= start.bytes;
        let lane = usize::from(lanes[start.moment.rank as usize]);
        if std::mem::replace(&mut fences_seen[lane], fence) != fence {
            edges.extend(last_behind.iter().flatten().map(|&before| (before, start.moment.rank)));
        }
    }
    edges
}
