//! The simulated device's queues: what is ordered after what, and which work runs next.
//!
//! Each stream has a vector clock, which says how much of every stream's work is ordered before its next piece. Recording
//! an event copies the clock, and waiting for one joins it in. The host has a clock too, of what it has seen end, which
//! all later work is ordered after. Work is judged against its clock as it is queued, and runs whenever the seed says.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::clock::Clock;
use super::memory::Heap;
use super::shadow::Stamp;
use super::{Call, Fault, Statistics, Work};
use crate::backend::Raw;
use crate::{Error, Place};

/// Past this many queued pieces of work, queueing one more runs one.
const QUEUE_DEPTH: usize = 1024;
/// A program that is wrong in a loop must not fill the memory with faults.
const KEPT_FAULTS: usize = 100;

pub fn refusal(cause: &str) -> Error {
    Error::failed(Place::Sim, cause)
}

/// How many calls of one kind there have been, and the number of the one that is to go wrong.
#[derive(Default)]
struct Counter {
    count: u64,
    doomed: Option<u64>,
}

/// A counter for each kind of call.
#[derive(Default)]
pub struct Calls([Counter; Call::LaunchGraph as usize + 1]);

impl Calls {
    /// Whether some call has yet to go wrong.
    pub fn is_injected(&self) -> bool {
        self.0.iter().any(|counter| counter.doomed >= Some(counter.count))
    }

    pub fn count(&self, call: Call) -> u64 {
        self.0[call as usize].count
    }

    /// Counts a call, and says whether it goes right.
    pub fn admit(&mut self, call: Call) -> bool {
        let counter = &mut self.0[call as usize];
        let goes_right = counter.doomed != Some(counter.count);
        counter.count += 1;
        goes_right
    }
}

/// A piece of work that has yet to run, and what it is ordered after.
struct Queued {
    work: Work,
    after: Clock,
}

/// A stream's part in a capture.
#[derive(Clone, Copy)]
pub struct Member {
    capture: Raw,
    /// Streams are numbered by when they joined.
    number: usize,
}

/// A stream's work, which outlives the stream.
#[derive(Default)]
struct Lane {
    is_open: bool,
    /// What the next piece of work will be ordered after.
    clock: Clock,
    queue: VecDeque<Queued>,
}

/// A captured call, on a stream that is numbered by when it joined the capture.
#[derive(Clone)]
enum Command {
    Launch {
        stream: usize,
        work: Work,
    },
    Record {
        stream: usize,
    },
    /// `record` is the position of the command that it waits for.
    Wait {
        stream: usize,
        record: usize,
    },
}

/// The first stream began the capture. In a finished graph, the others are its own.
struct Recording {
    streams: Vec<Raw>,
    commands: Vec<Command>,
}

enum Point {
    Queued(Clock),
    Captured { capture: Raw, command: usize },
}

pub struct Engine {
    pub heap: Heap,
    pub calls: Calls,
    /// Work that has run, to be dropped once the engine is unlocked: it may own buffers.
    pub retired: Vec<Work>,
    random: fastrand::Rng,
    lanes: Vec<Lane>,
    /// Each stream's lane. As with a real driver, a new stream gets the address of a destroyed one.
    streams: BTreeMap<Raw, usize>,
    events: BTreeMap<Raw, Point>,
    captures: BTreeMap<Raw, Recording>,
    graphs: BTreeMap<Raw, Recording>,
    handles_made: Raw,
    /// What has run, and the part of that which the host knows of.
    ended: Clock,
    host: Clock,
    faults: Vec<Fault>,
    unreported: Option<Fault>,
}

impl Engine {
    pub fn new(seed: u64) -> Self {
        Self {
            heap: Heap::default(),
            calls: Calls::default(),
            retired: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
            lanes: Vec::new(),
            streams: BTreeMap::new(),
            events: BTreeMap::new(),
            captures: BTreeMap::new(),
            graphs: BTreeMap::new(),
            handles_made: 0,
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
        Statistics { bytes: self.heap.byte_count(), streams, events, graphs, queued: self.queued() }
    }

    pub fn take_faults(&mut self) -> Vec<Fault> {
        self.unreported = None;
        std::mem::take(&mut self.faults)
    }

    fn keep_fault(&mut self, fault: &Fault) {
        if self.faults.len() < KEPT_FAULTS {
            self.faults.push(fault.clone());
        }
    }

    fn report_later(&mut self, fault: Fault) {
        self.keep_fault(&fault);
        self.unreported.get_or_insert(fault);
    }

    /// Fails with the fault that no call has reported yet, if there is one.
    fn report(&mut self) -> Result<(), Error> {
        match self.unreported.take() {
            Some(fault) => Err(fault.into()),
            None => Ok(()),
        }
    }

    fn new_handle(&mut self) -> Raw {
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
        let work = self.lanes[lane].queue.pop_front().expect("the lane has work").work;
        self.ended.set(lane, self.ended.at(lane) + 1);
        // Unwinding from here would leave copies queued whose host memory it frees.
        if catch_unwind(AssertUnwindSafe(|| work.run(&mut self.heap))).is_err() {
            self.report_later(Fault::Panicked { work: work.name.to_string() });
        }
        self.retired.push(work);
        true
    }

    /// Runs all queued work, without the host learning of it.
    pub fn drain(&mut self) {
        while self.advance() {}
    }

    /// A lost wait or record must not let a copy outlive its pinned memory, so none stays queued while one may be lost.
    pub fn inject(&mut self, call: Call, after: Option<u64>) {
        self.drain();
        let counter = &mut self.calls.0[call as usize];
        counter.doomed = after.map(|after| counter.count.saturating_add(after));
    }

    pub fn free(&mut self, address: usize) {
        if let Some(user) = self.heap.pending_user(address, &self.host) {
            self.report_later(Fault::FreedInUse { user });
            self.drain();
        }
        self.heap.free(address);
    }

    pub fn create_stream(&mut self) -> Raw {
        // A lane whose work the host has not seen end would pass on an order that a new stream does not have.
        let is_spare = |lane: &Lane| !lane.is_open && self.host.covers(&lane.clock);
        let lane = self.lanes.iter().position(is_spare).unwrap_or(self.lanes.len());
        self.lanes.resize_with(self.lanes.len().max(lane + 1), Lane::default);
        self.lanes[lane].is_open = true;
        let raw = (1..).find(|raw| !self.streams.contains_key(raw)).expect("some address is unused");
        self.streams.insert(raw, lane);
        raw
    }

    pub fn destroy_stream(&mut self, stream: Raw) {
        if let Some(lane) = self.streams.remove(&stream) {
            self.lanes[lane].is_open = false;
        }
    }

    fn lane_of(&self, stream: Raw) -> Result<usize, Error> {
        self.streams.get(&stream).copied().ok_or_else(|| refusal("the stream has been destroyed"))
    }

    /// The capture that a stream takes part in, if any.
    pub fn capture_of(&self, stream: Raw) -> Option<Member> {
        for (&capture, recording) in &self.captures {
            if let Some(number) = recording.streams.iter().position(|&member| member == stream) {
                return Some(Member { capture, number });
            }
        }
        None
    }

    fn add_command(&mut self, capture: Raw, command: Command) -> usize {
        let commands = &mut self.captures.get_mut(&capture).expect("the capture is under way").commands;
        commands.push(command);
        commands.len() - 1
    }

    pub fn launch(&mut self, stream: Raw, work: Work) -> Result<(), Error> {
        self.retired.push(work.clone());
        let lane = self.lane_of(stream)?;
        if !self.calls.admit(Call::Launch) {
            return Err(refusal("a launch was made to fail"));
        }
        if let Some(Member { capture, number }) = self.capture_of(stream) {
            self.add_command(capture, Command::Launch { stream: number, work });
            return Ok(());
        }
        self.lanes[lane].clock.join(&self.host);
        let after = self.lanes[lane].clock.clone();
        self.heap.check(&work, &after).inspect_err(|fault| self.keep_fault(fault))?;
        let stamp = Stamp { lane, tick: after.at(lane) + 1, name: work.name.clone() };
        self.heap.note(&work, &stamp);
        self.lanes[lane].clock.set(lane, stamp.tick);
        self.lanes[lane].queue.push_back(Queued { work, after });
        if self.queued() > QUEUE_DEPTH {
            self.advance();
        }
        Ok(())
    }

    pub fn record(&mut self, stream: Raw) -> Result<Raw, Error> {
        let lane = self.lane_of(stream)?;
        let point = match self.capture_of(stream) {
            Some(Member { capture, number }) => {
                Point::Captured { capture, command: self.add_command(capture, Command::Record { stream: number }) }
            }
            None if self.calls.admit(Call::Record) => Point::Queued(self.lanes[lane].clock.clone()),
            None => Point::Queued(Clock::default()),
        };
        let event = self.new_handle();
        self.events.insert(event, point);
        Ok(event)
    }

    pub fn wait(&mut self, stream: Raw, event: Raw) -> Result<(), Error> {
        let lane = self.lane_of(stream)?;
        let member = self.capture_of(stream);
        match (&self.events[&event], member) {
            (Point::Queued(clock), None) => {
                if self.calls.admit(Call::Wait) {
                    self.lanes[lane].clock.join(clock);
                }
            }
            (&Point::Captured { capture, command }, Some(member)) if member.capture == capture => {
                self.add_command(capture, Command::Wait { stream: member.number, record: command });
            }
            (&Point::Captured { capture, command }, None) if self.captures.contains_key(&capture) => {
                let joined = self.captures.get_mut(&capture).expect("the capture is under way");
                joined.commands.push(Command::Wait { stream: joined.streams.len(), record: command });
                joined.streams.push(stream);
            }
            _ => return Err(refusal("a wait crosses the edge of a capture")),
        }
        Ok(())
    }

    /// Polling lets a little work run, so that a host that only polls still gets to the end.
    pub fn is_complete(&mut self, event: Raw) -> bool {
        const MOST_PIECES_PER_POLL: usize = 2;
        for _ in 0..self.random.usize(0..=MOST_PIECES_PER_POLL) {
            self.advance();
        }
        let Point::Queued(clock) = &self.events[&event] else { return false };
        let has_ended = self.ended.covers(clock);
        if has_ended {
            self.host.join(clock);
        }
        has_ended
    }

    pub fn synchronize(&mut self, event: Raw) -> Result<(), Error> {
        let Point::Queued(clock) = &self.events[&event] else { return Err(refusal("the event was only captured")) };
        if self.calls.admit(Call::Synchronize) {
            self.finish(&clock.clone());
        }
        self.report()
    }

    /// Blocks the host for a stream's work, whatever is injected.
    pub fn finish_stream(&mut self, stream: Raw) -> Result<(), Error> {
        self.calls.admit(Call::Synchronize);
        self.finish(&self.lanes[self.lane_of(stream)?].clock.clone());
        self.report()
    }

    fn finish(&mut self, clock: &Clock) {
        while !self.ended.covers(clock) && self.advance() {}
        self.host.join(clock);
    }

    pub fn destroy_event(&mut self, event: Raw) {
        self.events.remove(&event);
    }

    pub fn begin_capture(&mut self, stream: Raw) -> Result<(), Error> {
        self.lane_of(stream)?;
        if self.capture_of(stream).is_some() {
            return Err(refusal("the stream is being captured already"));
        }
        let capture = self.new_handle();
        self.captures.insert(capture, Recording { streams: vec![stream], commands: Vec::new() });
        Ok(())
    }

    pub fn end_capture(&mut self, stream: Raw) -> Result<Raw, Error> {
        let id = self.capture_of(stream).ok_or_else(|| refusal("the stream is not being captured"))?.capture;
        let mut graph = self.captures.remove(&id).expect("the capture is under way");
        graph.streams[1..].iter_mut().for_each(|stream| *stream = self.create_stream());
        self.graphs.insert(id, graph);
        Ok(id)
    }

    pub fn launch_graph(&mut self, stream: Raw, graph: Raw) -> Result<(), Error> {
        if !self.calls.admit(Call::LaunchGraph) {
            return Err(refusal("a launch was made to fail"));
        }
        let commands = self.graphs[&graph].commands.clone();
        let mut streams = self.graphs[&graph].streams.clone();
        streams[0] = stream;
        let mut events = BTreeMap::new();
        let outcome = commands.into_iter().enumerate().try_for_each(|(position, command)| match command {
            Command::Launch { stream, work } => self.launch(streams[stream], work),
            Command::Record { stream } => {
                events.insert(position, self.record(streams[stream])?);
                Ok(())
            }
            Command::Wait { stream, record } => self.wait(streams[stream], events[&record]),
        });
        events.into_values().for_each(|event| self.destroy_event(event));
        if outcome.is_err() {
            // The caller cannot reach the graph's own streams, so what they were given ends before this one goes on.
            for &side in &streams[1..] {
                let clock = self.lanes[self.lane_of(side)?].clock.clone();
                let lane = self.lane_of(stream)?;
                self.lanes[lane].clock.join(&clock);
            }
        }
        outcome
    }

    pub fn destroy_graph(&mut self, graph: Raw) {
        let Some(Recording { streams, commands }) = self.graphs.remove(&graph) else { return };
        streams[1..].iter().for_each(|&stream| self.destroy_stream(stream));
        for command in commands {
            if let Command::Launch { work, .. } = command {
                self.retired.push(work);
            }
        }
    }
}
