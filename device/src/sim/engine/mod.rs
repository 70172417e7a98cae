//! The simulated device's queues: what is ordered after what, and which work runs next.
//!
//! Each stream has a vector clock, which says how much of every stream's work is ordered before its next piece. Recording
//! an event copies the clock, and waiting for one joins it in. The host has a clock too, of what it has seen end, which
//! all later work is ordered after. Work is judged against its clock as it is queued, and runs whenever the seed says.

mod capture;
mod polls;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::calls::Calls;
use super::clock::Clock;
use super::memory::Heap;
use super::shadow::Stamp;
use super::{Call, Fault, Statistics};
use crate::{Error, Job, Place};
use capture::{Capture, Command, Recording};
use polls::Polls;

/// Past this many queued pieces of work, queueing one more runs one.
const QUEUE_DEPTH: usize = 1024;
/// A program that is wrong in a loop must not fill the memory with faults.
const KEPT_FAULTS: usize = 100;

fn refusal(cause: &str) -> Error {
    Error::failed(Place::Sim, cause)
}

/// A stream, as the engine and as its user know it.
#[derive(Clone, Copy)]
pub struct StreamName {
    /// As with a real driver, a new stream gets that of a destroyed one.
    pub raw: usize,
    /// Its [id](crate::Stream::id), which faults give.
    pub id: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct EventId(usize);

/// A piece of work that has yet to run, and what it is ordered after.
struct Queued {
    job: Job,
    after: Clock,
}

/// A stream's work, which outlives the stream.
#[derive(Default)]
struct Lane {
    is_open: bool,
    /// What the next piece of work will be ordered after.
    clock: Clock,
    queue: VecDeque<Queued>,
}

/// Where an event was recorded.
enum Point {
    Queued { clock: Clock, polls: Polls },
    Captured { capture: usize, command: usize },
}

pub struct Engine {
    pub calls: Calls,
    /// Jobs that have run or were refused, to be dropped once the engine is unlocked: they may own buffers.
    pub retired: Vec<Job>,
    heap: Heap,
    random: fastrand::Rng,
    lanes: Vec<Lane>,
    /// Each stream's lane, by its raw name.
    streams: BTreeMap<usize, usize>,
    events: BTreeMap<EventId, Point>,
    captures: BTreeMap<usize, Capture>,
    graphs: BTreeMap<usize, Recording>,
    handles_made: usize,
    /// How many pieces of work have ever been queued.
    pieces_queued: u64,
    /// What has run, and the part of that which the host knows of.
    ended: Clock,
    host: Clock,
    faults: Vec<Fault>,
    unreported: Option<Fault>,
}

impl Engine {
    pub fn new(seed: u64) -> Self {
        Self {
            calls: Calls::default(),
            retired: Vec::new(),
            heap: Heap::default(),
            random: fastrand::Rng::with_seed(seed),
            lanes: Vec::new(),
            streams: BTreeMap::new(),
            events: BTreeMap::new(),
            captures: BTreeMap::new(),
            graphs: BTreeMap::new(),
            handles_made: 0,
            pieces_queued: 0,
            ended: Clock::default(),
            host: Clock::default(),
            faults: Vec::new(),
            unreported: None,
        }
    }

    pub fn statistics(&self) -> Statistics {
        let streams = self.streams.len();
        let events = self.events.len();
        let graphs = self.graphs.len();
        let dead_bytes = self.heap.dead_byte_count();
        Statistics { bytes: self.heap.byte_count(), dead_bytes, streams, events, graphs, queued: self.queued() }
    }

    pub fn take_faults(&mut self) -> Vec<Fault> {
        self.unreported = None;
        std::mem::take(&mut self.faults)
    }

    /// Notes a fault, and gives it as the error of the call that made it.
    fn keep_fault(&mut self, fault: Fault) -> Error {
        if self.faults.len() < KEPT_FAULTS {
            self.faults.push(fault.clone());
        }
        fault.into()
    }

    fn report_later(&mut self, fault: Fault) {
        self.keep_fault(fault.clone());
        self.unreported.get_or_insert(fault);
    }

    /// Fails with the fault that no call has reported yet, if there is one.
    fn report(&mut self) -> Result<(), Error> {
        match self.unreported.take() {
            Some(fault) => Err(fault.into()),
            None => Ok(()),
        }
    }

    fn new_handle(&mut self) -> usize {
        self.handles_made += 1;
        self.handles_made
    }

    fn queued(&self) -> usize {
        self.lanes.iter().map(|lane| lane.queue.len()).sum()
    }

    /// Runs one piece of work, drawn from those that are ready, and says whether there was any.
    fn advance(&mut self) -> bool {
        let is_ready =
            |lane: &usize| self.lanes[*lane].queue.front().is_some_and(|next| self.ended.covers(&next.after));
        let ready: Vec<usize> = (0..self.lanes.len()).filter(is_ready).collect();
        let Some(lane) = self.random.choice(ready) else { return false };
        let job = self.lanes[lane].queue.pop_front().expect("the lane has work").job;
        self.ended.set(lane, self.ended.at(lane) + 1);
        self.heap.run(&job);
        self.retired.push(job);
        true
    }

    /// Runs all queued work, without the host learning of it.
    fn drain(&mut self) {
        while self.advance() {}
    }

    /// Runs the work before a point, and lets the host know that it has ended.
    fn finish(&mut self, clock: &Clock) {
        while !self.ended.covers(clock) && self.advance() {}
        self.host.join(clock);
    }

    /// A lost wait or record must not let a copy outlive its pinned memory, so none stays queued while one may be lost.
    pub fn inject(&mut self, call: Call, after: Option<u64>) {
        self.drain();
        self.calls.doom(call, after);
    }

    pub fn allocate(&mut self, bytes: usize) -> Result<usize, Error> {
        self.forbid_in_capture("an allocation")?;
        let address = if self.calls.admit(Call::Allocate) { self.heap.allocate(bytes) } else { None };
        address.ok_or(Error::out_of_memory(Place::Sim, bytes))
    }

    pub fn free(&mut self, address: usize) {
        // The end of the capture reports it.
        let _ = self.forbid_in_capture("freeing a buffer");
        if let Some(user) = self.heap.pending_user(address, &self.host) {
            self.report_later(Fault::FreedInUse { user });
            self.drain();
        }
        self.heap.free(address);
    }

    /// Gives the raw name of a new stream.
    pub fn create_stream(&mut self) -> usize {
        // A lane whose work the host has not seen end would pass on an order that a new stream does not have.
        let is_spare = |lane: &Lane| !lane.is_open && self.host.covers(&lane.clock);
        let lane = self.lanes.iter().position(is_spare).unwrap_or(self.lanes.len());
        self.lanes.resize_with(self.lanes.len().max(lane + 1), Lane::default);
        self.lanes[lane].is_open = true;
        let raw = (1..).find(|raw| !self.streams.contains_key(raw)).expect("some address is unused");
        self.streams.insert(raw, lane);
        raw
    }

    pub fn destroy_stream(&mut self, raw: usize) {
        if let Some(lane) = self.streams.remove(&raw) {
            self.lanes[lane].is_open = false;
        }
    }

    fn lane_of(&self, stream: StreamName) -> Result<usize, Error> {
        self.streams.get(&stream.raw).copied().ok_or_else(|| refusal("the stream has been destroyed"))
    }

    pub fn launch(&mut self, stream: StreamName, job: Job) -> Result<(), Error> {
        let outcome = self.judge(stream, &job);
        match outcome {
            Ok(Some(lane)) => self.enqueue(lane, stream, job),
            _ => self.retired.push(job),
        }
        outcome.map(drop)
    }

    /// The lane that a job may be queued on, or `None` if it has been captured instead.
    fn judge(&mut self, stream: StreamName, job: &Job) -> Result<Option<usize>, Error> {
        let lane = self.lane_of(stream)?;
        if !self.calls.admit(Call::Launch) {
            return Err(refusal("a launch was made to fail"));
        }
        if let Some(member) = self.member(stream) {
            self.add_command(member, Command::Launch(job.clone()));
            return Ok(None);
        }
        self.lanes[lane].clock.join(&self.host);
        self.heap.check(job, stream.id, &self.lanes[lane].clock).map_err(|fault| self.keep_fault(fault))?;
        Ok(Some(lane))
    }

    fn enqueue(&mut self, lane: usize, stream: StreamName, job: Job) {
        let after = self.lanes[lane].clock.clone();
        let stamp = Stamp { lane, tick: after.at(lane) + 1, name: job.shared_name().clone(), stream: stream.id };
        self.heap.note(&job, &stamp);
        self.lanes[lane].clock.set(lane, stamp.tick);
        self.lanes[lane].queue.push_back(Queued { job, after });
        self.pieces_queued += 1;
        if self.queued() > QUEUE_DEPTH {
            self.advance();
        }
    }

    /// Launches a copy to or from the host.
    pub fn launch_transfer(&mut self, stream: StreamName, job: Job) -> Result<(), Error> {
        if let Some(member) = self.member(stream) {
            return Err(self.spoil(member.capture, Fault::ForbiddenInCapture { call: "a copy to or from the host" }));
        }
        self.launch(stream, job)
    }

    /// Launches a copy that uses the host's memory when its turn comes.
    pub fn launch_pinned(&mut self, stream: StreamName, job: Job) -> Result<(), Error> {
        self.launch_transfer(stream, job)?;
        // See `inject`.
        if self.calls.is_injected() {
            self.drain();
        }
        Ok(())
    }

    /// Launches a download, and blocks the host until it has ended, whatever is injected.
    pub fn launch_and_finish(&mut self, stream: StreamName, job: Job) -> Result<(), Error> {
        self.forbid_in_capture("a download")?;
        let lane = self.lane_of(stream)?;
        self.launch_transfer(stream, job)?;
        self.calls.admit(Call::Synchronize);
        self.finish(&self.lanes[lane].clock.clone());
        self.report()
    }

    pub fn mark_dead(&mut self, stream: StreamName, addresses: Range<usize>) -> Result<(), Error> {
        if let Some(member) = self.member(stream) {
            self.add_command(member, Command::MarkDead(addresses));
            return Ok(());
        }
        self.heap.mark_dead(&addresses).map_err(|fault| self.keep_fault(fault))
    }

    pub fn record(&mut self, stream: StreamName) -> Result<EventId, Error> {
        let lane = self.lane_of(stream)?;
        let point = if let Some(member) = self.member(stream) {
            Point::Captured { capture: member.capture, command: self.add_command(member, Command::Record) }
        } else {
            let clock = if self.calls.admit(Call::Record) { self.lanes[lane].clock.clone() } else { Clock::default() };
            Point::Queued { clock, polls: Polls::new(self.pieces_queued) }
        };
        let event = EventId(self.new_handle());
        self.events.insert(event, point);
        Ok(event)
    }

    pub fn wait(&mut self, stream: StreamName, event: EventId) -> Result<(), Error> {
        let lane = self.lane_of(stream)?;
        match (&self.events[&event], self.member(stream)) {
            (Point::Queued { clock, .. }, None) => {
                if self.calls.admit(Call::Wait) {
                    self.lanes[lane].clock.join(clock);
                }
                Ok(())
            }
            (&Point::Captured { capture, command }, member) => self.wait_for_captured(stream, member, capture, command),
            (Point::Queued { .. }, Some(member)) => Err(self.cross_edge(member.capture)),
        }
    }

    pub fn synchronize(&mut self, event: EventId) -> Result<(), Error> {
        self.forbid_in_capture("a synchronisation")?;
        let Point::Queued { clock, .. } = &self.events[&event] else {
            return Err(refusal("the event was only captured"));
        };
        if self.calls.admit(Call::Synchronize) {
            self.finish(&clock.clone());
        }
        self.report()
    }

    pub fn destroy_event(&mut self, event: EventId) {
        self.events.remove(&event);
    }
}
