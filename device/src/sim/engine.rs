//! The simulated device's queues: what is ordered after what, and which work runs next.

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
const KEPT_FAULTS: usize = 100;

pub fn refusal(cause: &str) -> Error {
    Error::failed(Place::Sim, cause)
}

/// For each kind of call, how many there have been and which is to go wrong.
#[derive(Default)]
pub struct Calls([(u64, Option<u64>); Call::LaunchGraph as usize + 1]);

impl Calls {
    pub fn is_injected(&self) -> bool {
        self.0.iter().any(|&(count, doomed)| doomed >= Some(count))
    }

    pub fn count(&self, call: Call) -> u64 {
        self.0[call as usize].0
    }

    /// Counts a call, and says whether it goes right.
    pub fn admit(&mut self, call: Call) -> bool {
        let (count, doomed) = &mut self.0[call as usize];
        *count += 1;
        *doomed != Some(*count - 1)
    }
}

/// A stream's work, which outlives the stream.
#[derive(Default)]
struct Lane {
    is_open: bool,
    /// What the next piece of work will be ordered after.
    clock: Clock,
    /// Each piece, and what it is ordered after.
    queue: VecDeque<(Work, Clock)>,
}

/// A captured call, on a stream that is numbered by when it joined the capture.
#[derive(Clone)]
enum Command {
    Launch(usize, Work),
    Record(usize),
    /// The stream, and the position of the `Record`.
    Wait(usize, usize),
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
        let (streams, events, graphs) = (self.streams.len(), self.events.len(), self.graphs.len());
        Statistics { bytes: self.heap.byte_count(), streams, events, graphs, queued: self.queued() }
    }

    pub fn take_faults(&mut self) -> Vec<Fault> {
        self.unreported = None;
        std::mem::take(&mut self.faults)
    }

    fn keep_fault(&mut self, fault: &Fault) {
        self.faults.extend((self.faults.len() < KEPT_FAULTS).then(|| fault.clone()));
    }

    fn report_later(&mut self, fault: Fault) {
        self.keep_fault(&fault);
        self.unreported.get_or_insert(fault);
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
            |lane: &usize| self.lanes[*lane].queue.front().is_some_and(|(_, after)| self.ended.covers(after));
        let ready: Vec<usize> = (0..self.lanes.len()).filter(is_ready).collect();
        let Some(lane) = self.random.choice(ready) else { return false };
        let (work, _) = self.lanes[lane].queue.pop_front().expect("the lane has work");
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
        let (count, doomed) = &mut self.calls.0[call as usize];
        *doomed = after.map(|after| count.saturating_add(after));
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
        self.streams.remove(&stream).into_iter().for_each(|lane| self.lanes[lane].is_open = false);
    }

    fn lane_of(&self, stream: Raw) -> Result<usize, Error> {
        self.streams.get(&stream).copied().ok_or_else(|| refusal("the stream has been destroyed"))
    }

    /// The capture that a stream takes part in, and its number there.
    pub fn capture_of(&self, stream: Raw) -> Option<(Raw, usize)> {
        self.captures.iter().find_map(|(&id, capture)| Some((id, capture.streams.iter().position(|&s| s == stream)?)))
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
        if let Some((capture, number)) = self.capture_of(stream) {
            self.add_command(capture, Command::Launch(number, work));
            return Ok(());
        }
        self.lanes[lane].clock.join(&self.host);
        let after = self.lanes[lane].clock.clone();
        self.heap.check(&work, &after).inspect_err(|fault| self.keep_fault(fault))?;
        let stamp = Stamp { lane, tick: after.at(lane) + 1, name: work.name.clone() };
        self.heap.note(&work, &stamp);
        self.lanes[lane].clock.set(lane, stamp.tick);
        self.lanes[lane].queue.push_back((work, after));
        if self.queued() > QUEUE_DEPTH {
            self.advance();
        }
        Ok(())
    }

    pub fn record(&mut self, stream: Raw) -> Result<Raw, Error> {
        let lane = self.lane_of(stream)?;
        let point = match self.capture_of(stream) {
            Some((capture, number)) => {
                Point::Captured { capture, command: self.add_command(capture, Command::Record(number)) }
            }
            None if self.calls.admit(Call::Record) => Point::Queued(self.lanes[lane].clock.clone()),
            None => Point::Queued(Clock::default()),
        };
        let event = self.new_handle();
        self.events.insert(event, point);
        Ok(event)
    }

    pub fn wait(&mut self, stream: Raw, event: Raw) -> Result<(), Error> {
        let (lane, member) = (self.lane_of(stream)?, self.capture_of(stream));
        match (&self.events[&event], member) {
            (Point::Queued(clock), None) => {
                if self.calls.admit(Call::Wait) {
                    self.lanes[lane].clock.join(clock);
                }
            }
            (&Point::Captured { capture, command }, Some((own, number))) if own == capture => {
                self.add_command(capture, Command::Wait(number, command));
            }
            (&Point::Captured { capture, command }, None) if self.captures.contains_key(&capture) => {
                let joined = self.captures.get_mut(&capture).expect("the capture is under way");
                joined.commands.push(Command::Wait(joined.streams.len(), command));
                joined.streams.push(stream);
            }
            _ => return Err(refusal("a wait crosses the edge of a capture")),
        }
        Ok(())
    }

    /// Polling lets a little work run, so that a host that only polls still gets to the end.
    pub fn is_complete(&mut self, event: Raw) -> bool {
        (0..self.random.usize(0..3)).for_each(|_| _ = self.advance());
        let Point::Queued(clock) = &self.events[&event] else { return false };
        self.ended.covers(clock).then(|| self.host.join(clock)).is_some()
    }

    pub fn synchronize(&mut self, event: Raw) -> Result<(), Error> {
        let Point::Queued(clock) = &self.events[&event] else { return Err(refusal("the event was only captured")) };
        if self.calls.admit(Call::Synchronize) {
            self.finish(&clock.clone());
        }
        self.unreported.take().map_or(Ok(()), |fault| Err(fault.into()))
    }

    /// Blocks the host for a stream's work, whatever is injected.
    pub fn finish_stream(&mut self, stream: Raw) -> Result<(), Error> {
        self.calls.admit(Call::Synchronize);
        self.finish(&self.lanes[self.lane_of(stream)?].clock.clone());
        self.unreported.take().map_or(Ok(()), |fault| Err(fault.into()))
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
        let (id, _) = self.capture_of(stream).ok_or_else(|| refusal("the stream is not being captured"))?;
        let mut graph = self.captures.remove(&id).expect("the capture is under way");
        graph.streams[1..].iter_mut().for_each(|stream| *stream = self.create_stream());
        self.graphs.insert(id, graph);
        Ok(id)
    }

    pub fn launch_graph(&mut self, stream: Raw, graph: Raw) -> Result<(), Error> {
        if !self.calls.admit(Call::LaunchGraph) {
            return Err(refusal("a launch was made to fail"));
        }
        let (commands, mut streams) = (self.graphs[&graph].commands.clone(), self.graphs[&graph].streams.clone());
        streams[0] = stream;
        let mut events = BTreeMap::new();
        let outcome = commands.into_iter().enumerate().try_for_each(|(position, command)| match command {
            Command::Launch(number, work) => self.launch(streams[number], work),
            Command::Record(number) => self.record(streams[number]).map(|event| _ = events.insert(position, event)),
            Command::Wait(number, record) => self.wait(streams[number], events[&record]),
        });
        events.into_values().for_each(|event| self.destroy_event(event));
        if outcome.is_err() {
            // The caller cannot reach the graph's own streams, so what they were given ends before this one goes on.
            for &side in &streams[1..] {
                let (clock, lane) = (self.lanes[self.lane_of(side)?].clock.clone(), self.lane_of(stream)?);
                self.lanes[lane].clock.join(&clock);
            }
        }
        outcome
    }

    pub fn destroy_graph(&mut self, graph: Raw) {
        let Some(Recording { streams, commands }) = self.graphs.remove(&graph) else { return };
        streams[1..].iter().for_each(|&stream| self.destroy_stream(stream));
        let works = commands
            .into_iter()
            .filter_map(|command| if let Command::Launch(_, work) = command { Some(work) } else { None });
        self.retired.extend(works);
    }
}
