//! Happens-before between tasks, held as lanes with vector clocks.
//!
//! An order that is given without lanes is split into chains, which then act as lanes. Every table here and in the planner
//! has an entry for each lane, so their number is bounded. The tasks that are left over are [`untracked`].

mod edges;
mod untracked;

use untracked::Untracked;

use crate::lists::Lists;
use crate::{Error, MOST_ENTRIES, TaskId};

/// Lanes with numbers below this keep them: the unused ones among them cost little.
const FEW_LANES: usize = 64;
/// An order is split into as many chains as give its clocks this many entries, which is 16 MiB.
const CLOCK_ENTRIES: usize = 1 << 22;
/// The longest order may still have this many chains: its clocks then take a cache line for each task.
const CHAINS_AT_ANY_LENGTH: usize = 16;

/// Which tasks are sure to end before which others start.
///
/// Every constructor takes a `sequence`: the tasks `0..n`, each once, in an order that they could run in. Lifetimes
/// and the lower bound are counted in positions of that sequence.
#[derive(Clone, Debug)]
pub struct Order {
    len: usize,
    /// Each task's position. Empty when tasks run by rising id.
    positions: Vec<u32>,
    lane_count: usize,
    /// The lane at each position, which means nothing for an untracked task. Empty when there is one lane.
    lanes: Vec<u32>,
    /// For each position and lane, the lane's tasks below this position have ended. Empty when there is one lane.
    clocks: Vec<u32>,
    untracked: Option<Untracked>,
}

impl Order {
    /// Tasks run one at a time.
    pub fn sequence(sequence: &[TaskId]) -> Result<Self, Error> {
        let program = Self::program(sequence.len());
        program.validate()?;
        if sequence.iter().copied().eq(0..sequence.len()) {
            return Ok(program);
        }
        let mut positions = vec![0; sequence.len()];
        for (&task, position) in sequence.iter().zip(0..) {
            *positions.get_mut(task).ok_or(Error::InvalidOrder(task))? = position;
        }
        match sequence.iter().zip(0..).find(|&(&task, position)| positions[task] != position) {
            Some((&repeated, _)) => Err(Error::InvalidOrder(repeated)),
            None => Ok(Self { positions, ..program }),
        }
    }

    /// Tasks `0..count` run one at a time, by rising id.
    pub fn program(count: usize) -> Self {
        Self {
            len: count,
            positions: Vec::new(),
            lane_count: 1,
            lanes: Vec::new(),
            clocks: Vec::new(),
            untracked: None,
        }
    }

    /// Tasks run on lanes with any numbers, each lane in the order of `sequence`.
    ///
    /// `happens_before` must be transitive. It is asked at most twice for each task and lane.
    pub fn lanes(
        sequence: &[TaskId],
        lane_of: impl Fn(TaskId) -> usize,
        happens_before: impl Fn(TaskId, TaskId) -> bool,
    ) -> Result<Self, Error> {
        let serial = Self::sequence(sequence)?;
        let mut lanes: Vec<usize> = sequence.iter().map(|&task| lane_of(task)).collect();
        if lanes.iter().any(|&lane| lane >= FEW_LANES) {
            // Sparse numbers would size the clocks by the greatest of them.
            let mut numbers = lanes.clone();
            numbers.sort_unstable();
            numbers.dedup();
            lanes.iter_mut().for_each(|lane| *lane = numbers.partition_point(|number| number < lane));
        }
        serial.with_lanes(sequence, lanes.into_iter().map(|lane| Some(lane as u32)).collect(), happens_before)
    }

    /// Tasks run in any way that a transitive `happens_before` allows.
    ///
    /// It is asked a few times for each task and chain, and a very wide order is [not exact](Self::is_exact). If you have
    /// the graph's edges, [`from_edges`](Self::from_edges) is quicker, and leaves the checkers exact at any width.
    pub fn from_relation(sequence: &[TaskId], happens_before: impl Fn(TaskId, TaskId) -> bool) -> Result<Self, Error> {
        let serial = Self::sequence(sequence)?;
        let most_chains = serial.most_chains();
        let mut tails: Vec<TaskId> = Vec::new();
        let mut lanes = Vec::with_capacity(sequence.len());
        for &task in sequence {
            let lane = tails.iter().position(|&tail| happens_before(tail, task)).unwrap_or(tails.len());
            match tails.get_mut(lane) {
                Some(tail) => *tail = task,
                None if lane < most_chains => tails.push(task),
                None => {}
            }
            lanes.push(if lane < most_chains { Some(lane as u32) } else { None });
        }
        serial.with_lanes(sequence, lanes, happens_before)
    }

    fn most_chains(&self) -> usize {
        CHAINS_AT_ANY_LENGTH.max(CLOCK_ENTRIES / self.len.max(1))
    }

    /// Works out each task's vector clock. `lanes` has the lane at each position, if its task is tracked.
    ///
    /// The tasks of a lane that happen before a given task are a prefix of that lane, so one number describes them. A
    /// cursor moves along the lane for as long as `happens_before` holds, and the clock is the position where it stops.
    /// An untracked task has no earlier one whose cursors it could take up, so it bisects each lane.
    fn with_lanes(
        self,
        sequence: &[TaskId],
        lanes: Vec<Option<u32>>,
        happens_before: impl Fn(TaskId, TaskId) -> bool,
    ) -> Result<Self, Error> {
        let precedes = |first: u32, second: u32| happens_before(sequence[first as usize], sequence[second as usize]);
        let lane_count = lanes.iter().flatten().max().map_or(1, |&last| last as usize + 1);
        let tracked = lanes.iter().zip(0_u32..).filter_map(|(&lane, position)| Some((lane? as usize, position)));
        let members = Lists::group(lane_count, tracked);
        let mut clocks = Vec::with_capacity(sequence.len() * lane_count);
        // What one lane knows of another only grows, so a cursor for each pair of lanes never moves back.
        let mut cursors = vec![0; lane_count * lane_count];
        for (&lane, position) in lanes.iter().zip(0_u32..) {
            let clock_at =
                |members: &[u32], cursor: usize| members.get(cursor).map_or(position, |&next| next.min(position));
            let Some(lane) = lane.map(|lane| lane as usize) else {
                let has_ended = |&member: &u32| member < position && precedes(member, position);
                clocks.extend(
                    (0..lane_count).map(|lane| clock_at(&members[lane], members[lane].partition_point(has_ended))),
                );
                continue;
            };
            for (other, cursor) in cursors[lane * lane_count..][..lane_count].iter_mut().enumerate() {
                let members: &[u32] = &members[other];
                while members.get(*cursor).is_some_and(|&next| next != position && precedes(next, position)) {
                    *cursor += 1;
                }
                let ended = cursor.checked_sub(1).map_or(0, |last| members[last] + 1);
                if ended > position || (other == lane && members[*cursor] != position) {
                    return Err(Error::InvalidOrder(sequence[position as usize]));
                }
                clocks.push(clock_at(members, *cursor));
            }
        }
        let untracked = lanes.contains(&None).then(|| Untracked::from_relation(&lanes, &members, precedes));
        Ok(self.with_clocks(lane_count, &lanes, clocks, untracked))
    }

    fn with_clocks(
        self,
        lane_count: usize,
        lanes: &[Option<u32>],
        clocks: Vec<u32>,
        untracked: Option<Untracked>,
    ) -> Self {
        if lane_count <= 1 {
            return self;
        }
        Self { lane_count, lanes: lanes.iter().map(|lane| lane.unwrap_or(0)).collect(), clocks, untracked, ..self }
    }

    /// Whether the planner knows of every pair of tasks that is ordered.
    ///
    /// A relation or a graph is split into chains, of which there are at most 2²² divided by the number of tasks, or 16
    /// if that is more. If those do not hold all the tasks, the planner takes some ordered pairs to be unordered. That is
    /// safe, but it shares fewer bytes.
    pub fn is_exact(&self) -> bool {
        self.untracked.is_none()
    }

    /// The number of tasks.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no tasks.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        if self.len > MOST_ENTRIES { Err(Error::TooLarge) } else { Ok(()) }
    }

    pub(crate) fn position(&self, task: TaskId) -> Result<usize, Error> {
        if task < self.len { Ok(self.position_of_known(task)) } else { Err(Error::UnknownTask(task)) }
    }

    /// The position of a task that is known to be in the order.
    pub(crate) fn position_of_known(&self, task: TaskId) -> usize {
        self.positions.get(task).map_or(task, |&position| position as usize)
    }

    pub(crate) fn lane_count(&self) -> usize {
        self.lane_count
    }

    /// The lane of the task at a position, unless it is untracked.
    #[inline]
    pub(crate) fn lane_at(&self, position: usize) -> Option<usize> {
        if self.proxy(position) != Some(position) {
            return None;
        }
        Some(if self.lane_count == 1 { 0 } else { self.lanes[position] as usize })
    }

    /// The earliest tracked task whose end proves that this one has ended: itself, if it is tracked.
    #[inline]
    pub(crate) fn proxy(&self, position: usize) -> Option<usize> {
        match &self.untracked {
            Some(untracked) => untracked.proxy(position),
            None => Some(position),
        }
    }

    /// All of `lane`'s tasks below the returned position have ended when the task at `position` starts.
    pub(crate) fn clock(&self, position: usize, lane: usize) -> usize {
        if self.lane_count == 1 { position } else { self.clocks[position * self.lane_count + lane] as usize }
    }

    /// Happens-before, between positions. It may miss a pair whose first task is untracked, and never invents one.
    #[inline]
    pub(crate) fn precedes(&self, first: usize, second: usize) -> bool {
        match self.lane_at(first) {
            Some(lane) => first < self.clock(second, lane),
            None => self.untracked.as_ref().is_some_and(|untracked| untracked.surely_precedes(self, first, second)),
        }
    }

    /// Happens-before, between positions, at the cost of a search if need be. It gives `None` if the order no longer knows.
    pub(crate) fn decide(&self, first: usize, second: usize) -> Option<bool> {
        let is_known_to_precede = self.precedes(first, second);
        match &self.untracked {
            Some(untracked) if !is_known_to_precede && first < second && self.lane_at(first).is_none() => {
                untracked.search(self, first, second)
            }
            _ => Some(is_known_to_precede),
        }
    }
}
