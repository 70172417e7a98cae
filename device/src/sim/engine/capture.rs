//! Captures, the calls that spoil one, and the graphs that they give.
//!
//! A captured call is only written down. A graph's launch makes the same calls again, and they are judged then. The
//! rules are CUDA's, in the mode where a capture binds only the thread that began it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::thread::{self, ThreadId};

use super::{Engine, StreamName, refusal};
use crate::sim::{Call, Fault};
use crate::{Error, Job};

/// A stream's part in a capture.
#[derive(Clone, Copy)]
pub(super) struct Member {
    pub capture: usize,
    /// Streams are numbered by when they joined.
    number: usize,
}

#[derive(Clone)]
pub(super) enum Command {
    Launch(Job),
    MarkDead(Range<usize>),
    Record,
    /// `record` is the position of the command that it waits for.
    Wait {
        record: usize,
    },
}

/// A command, and the number of the stream that it was given to.
#[derive(Clone)]
struct Captured {
    stream: usize,
    command: Command,
}

/// The first stream began the capture. In a finished graph, the others are its own.
#[derive(Clone)]
pub(super) struct Recording {
    streams: Vec<StreamName>,
    commands: Vec<Captured>,
}

/// A capture that is under way.
pub(super) struct Capture {
    recording: Recording,
    thread: ThreadId,
    /// Why it can give no graph, even if the program ignored that error.
    spoiled_by: Option<Error>,
}

impl Recording {
    /// A stream that the first one has not waited for, or that was given work after that.
    ///
    /// Going back from the end, a stream is *joined* from the latest of its records that a joined stream waits for. The
    /// first stream is joined throughout.
    fn unjoined_stream(&self) -> Option<StreamName> {
        let mut is_joined = vec![false; self.streams.len()];
        let mut is_awaited = vec![false; self.commands.len()];
        is_joined[0] = true;
        for (position, &Captured { stream, ref command }) in self.commands.iter().enumerate().rev() {
            match *command {
                Command::Launch(_) if !is_joined[stream] => return Some(self.streams[stream]),
                Command::Record => is_joined[stream] |= is_awaited[position],
                Command::Wait { record } => is_awaited[record] |= is_joined[stream],
                Command::Launch(_) | Command::MarkDead(_) => {}
            }
        }
        is_joined.iter().position(|&is_joined| !is_joined).map(|stream| self.streams[stream])
    }
}

impl Engine {
    /// The capture that a stream takes part in, if any.
    pub(super) fn member(&self, stream: StreamName) -> Option<Member> {
        for (&capture, under_way) in &self.captures {
            if let Some(number) = under_way.recording.streams.iter().position(|member| member.raw == stream.raw) {
                return Some(Member { capture, number });
            }
        }
        None
    }

    fn capture_mut(&mut self, capture: usize) -> &mut Capture {
        self.captures.get_mut(&capture).expect("the capture is under way")
    }

    /// Gives the command's position.
    pub(super) fn add_command(&mut self, member: Member, command: Command) -> usize {
        let commands = &mut self.capture_mut(member.capture).recording.commands;
        commands.push(Captured { stream: member.number, command });
        commands.len() - 1
    }

    /// Spoils a capture. What goes wrong in it afterwards is a consequence, and so is not noted as another fault.
    pub(super) fn spoil(&mut self, capture: usize, fault: Fault) -> Error {
        if self.capture_mut(capture).spoiled_by.is_some() {
            return fault.into();
        }
        let error = self.keep_fault(fault);
        self.capture_mut(capture).spoiled_by.insert(error).clone()
    }

    /// Spoils a capture by a wait between it and work outside it. A fork that is dropped early can do that with no
    /// mistake of the program's, so it is an error and not a fault.
    pub(super) fn cross_edge(&mut self, capture: usize) -> Error {
        let error = refusal("a wait crosses the edge of a capture");
        if let Some(capture) = self.captures.get_mut(&capture) {
            capture.spoiled_by.get_or_insert(error.clone());
        }
        error
    }

    /// Fails, and spoils the capture, if this thread has begun one.
    pub fn forbid_in_capture(&mut self, call: &'static str) -> Result<(), Error> {
        match self.captures.iter().find(|(_, capture)| capture.thread == thread::current().id()) {
            Some((&capture, _)) => Err(self.spoil(capture, Fault::ForbiddenInCapture { call })),
            None => Ok(()),
        }
    }

    /// Makes a stream wait for the record at position `record` of a capture, which it joins if it is in none.
    pub(super) fn wait_for_captured(
        &mut self,
        stream: StreamName,
        member: Option<Member>,
        capture: usize,
        record: usize,
    ) -> Result<(), Error> {
        let member = match member {
            Some(member) if member.capture == capture => member,
            None if self.captures.contains_key(&capture) => {
                let streams = &mut self.capture_mut(capture).recording.streams;
                streams.push(stream);
                Member { capture, number: streams.len() - 1 }
            }
            Some(member) => return Err(self.cross_edge(member.capture)),
            None => return Err(self.cross_edge(capture)),
        };
        self.add_command(member, Command::Wait { record });
        Ok(())
    }

    pub fn begin_capture(&mut self, stream: StreamName) -> Result<(), Error> {
        self.lane_of(stream)?;
        if self.member(stream).is_some() {
            return Err(refusal("the stream is being captured already"));
        }
        let number = self.new_handle();
        let recording = Recording { streams: vec![stream], commands: Vec::new() };
        self.captures.insert(number, Capture { recording, thread: thread::current().id(), spoiled_by: None });
        Ok(())
    }

    pub fn end_capture(&mut self, stream: StreamName) -> Result<usize, Error> {
        let number = self.member(stream).ok_or_else(|| refusal("the stream is not being captured"))?.capture;
        let Capture { mut recording, mut spoiled_by, .. } = self.captures.remove(&number).expect("it is under way");
        if spoiled_by.is_none()
            && let Some(unjoined) = recording.unjoined_stream()
        {
            spoiled_by = Some(self.keep_fault(Fault::Unjoined { stream: unjoined.id }));
        }
        if let Some(error) = spoiled_by {
            self.retire(recording);
            return Err(error);
        }
        for side in &mut recording.streams[1..] {
            side.raw = self.create_stream();
        }
        self.graphs.insert(number, recording);
        Ok(number)
    }

    pub fn launch_graph(&mut self, stream: StreamName, graph: usize) -> Result<(), Error> {
        if !self.calls.admit(Call::LaunchGraph) {
            return Err(refusal("a launch was made to fail"));
        }
        let Recording { mut streams, commands } = self.graphs[&graph].clone();
        streams[0] = stream;
        let mut events = BTreeMap::new();
        let outcome = commands.into_iter().enumerate().try_for_each(|(position, captured)| {
            let stream = streams[captured.stream];
            match captured.command {
                Command::Launch(job) => self.launch(stream, job),
                Command::MarkDead(addresses) => self.mark_dead(stream, addresses),
                Command::Record => self.record(stream).map(|event| _ = events.insert(position, event)),
                Command::Wait { record } => self.wait(stream, events[&record]),
            }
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

    pub fn destroy_graph(&mut self, graph: usize) {
        let Some(recording) = self.graphs.remove(&graph) else { return };
        recording.streams[1..].iter().for_each(|side| self.destroy_stream(side.raw));
        self.retire(recording);
    }

    fn retire(&mut self, recording: Recording) {
        for captured in recording.commands {
            if let Command::Launch(job) = captured.command {
                self.retired.push(job);
            }
        }
    }
}
