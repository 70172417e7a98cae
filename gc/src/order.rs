//! Happens-before between tasks, held as lanes with vector clocks.

use crate::lists::Lists;
use crate::{Error, MOST_ENTRIES, TaskId};

/// Lanes with numbers below this keep them: the unused ones among them cost little.
const FEW_LANES: usize = 64;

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
    /// The lane at each position. Empty when there is one lane.
    lanes: Vec<u32>,
    /// For each position and lane, the lane's tasks below this position have ended. Empty when there is one lane.
    clocks: Vec<u32>,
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
        Self { len: count, positions: Vec::new(), lane_count: 1, lanes: Vec::new(), clocks: Vec::new() }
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
        serial.with_lanes(sequence, lanes, happens_before)
    }

    /// Tasks run in any way that a transitive `happens_before` allows.
    ///
    /// The relation is split into chains, which then act as lanes: time and memory grow with tasks times chains.
    pub fn from_relation(sequence: &[TaskId], happens_before: impl Fn(TaskId, TaskId) -> bool) -> Result<Self, Error> {
        let serial = Self::sequence(sequence)?;
        let mut tails: Vec<TaskId> = Vec::new();
        let mut lanes = Vec::with_capacity(sequence.len());
        for &task in sequence {
            let lane = tails.iter().position(|&tail| happens_before(tail, task)).unwrap_or(tails.len());
            match tails.get_mut(lane) {
                Some(tail) => *tail = task,
                None => tails.push(task),
            }
            lanes.push(lane);
        }
        serial.with_lanes(sequence, lanes, happens_before)
    }

    /// Works out each task's vector clock. `lanes` has the lane at each position.
    ///
    /// The tasks of a lane that happen before a given task are a prefix of that lane, so one number describes them. A
    /// cursor moves along the lane for as long as `happens_before` holds, and the clock is the position where it stops.
    fn with_lanes(
        self,
        sequence: &[TaskId],
        lanes: Vec<usize>,
        happens_before: impl Fn(TaskId, TaskId) -> bool,
    ) -> Result<Self, Error> {
        let lane_count = lanes.iter().max().map_or(1, |last| last + 1);
        let members = Lists::group(lane_count, lanes.iter().copied().zip(0_u32..));
        let mut clocks = Vec::with_capacity(sequence.len() * lane_count);
        // What one lane knows of another only grows, so a cursor for each pair of lanes never moves back.
        let mut cursors = vec![0; lane_count * lane_count];
        for ((&task, &lane), position) in sequence.iter().zip(&lanes).zip(0_u32..) {
            for (other, cursor) in cursors[lane * lane_count..][..lane_count].iter_mut().enumerate() {
                let members: &[u32] = &members[other];
                while members
                    .get(*cursor)
                    .is_some_and(|&next| next != position && happens_before(sequence[next as usize], task))
                {
                    *cursor += 1;
                }
                let ended = cursor.checked_sub(1).map_or(0, |last| members[last] + 1);
                if ended > position || (other == lane && members[*cursor] != position) {
                    return Err(Error::InvalidOrder(task));
                }
                clocks.push(members.get(*cursor).map_or(position, |&next| next.min(position)));
            }
        }
        let lanes = lanes.iter().map(|&lane| lane as u32).collect();
        Ok(if lane_count == 1 { self } else { Self { lane_count, lanes, clocks, ..self } })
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

    pub(crate) fn lane_at(&self, position: usize) -> usize {
        if self.lane_count == 1 { 0 } else { self.lanes[position] as usize }
    }

    /// All of `lane`'s tasks below the returned position have ended when the task at `position` starts.
    pub(crate) fn clock(&self, position: usize, lane: usize) -> usize {
        if self.lane_count == 1 { position } else { self.clocks[position * self.lane_count + lane] as usize }
    }

    /// Happens-before, between positions.
    pub(crate) fn precedes(&self, first: usize, second: usize) -> bool {
        first < self.clock(second, self.lane_at(first))
    }
}
