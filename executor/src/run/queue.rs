//! Gives a specialisation to a device: command by command, or as a graph once it has repeated.

#![allow(unsafe_code)]

use std::sync::{Arc, Weak};
use std::time::Instant;

use oarlock_device::{Address, Device, Event, Graph, Place, Stream};
use oarlock_ir::Program;
use oarlock_kernels::Bytes;

use super::launcher::Launcher;
use super::{Held, Run, Watch};
use crate::compile::Segment;
use crate::compile::accelerator::Side;
use crate::specialize::{Command, Queueing, Specialization};
use crate::{Error, ErrorKind, Tensor};

/// A plan that has run in one arena, and its graph if it has done so twice.
struct Repeat {
    plan: Weak<Specialization>,
    arena: usize,
    /// `Some(None)` if capturing it has failed.
    graph: Option<Option<Graph>>,
}

/// What a context keeps for its device.
pub(super) struct Queues {
    launcher: Launcher,
    /// For the lanes from 1 on.
    streams: Vec<Stream>,
    repeats: Vec<Repeat>,
    /// Whether the launcher's flag may be set by an earlier run, or has never been cleared.
    stale_flag: bool,
    /// Whether kernels that can fail have been queued since the flag was last read.
    unchecked: bool,
}

/// One pass through a plan's commands.
struct Submission<'a> {
    program: &'a Program,
    plan: &'a Specialization,
    queueing: &'a Queueing,
    ranges: &'a [Bytes],
    launcher: &'a Launcher,
    main: &'a Stream,
    others: &'a [Stream],
    watch: Watch<'a>,
    seed: u64,
}

impl Run<'_> {
    /// Fails if a kernel that has been queued does. This waits for them, unless none can.
    pub fn check_device(&mut self) -> Result<(), Error> {
        let Some(queues) = self.tables.queues.as_mut().filter(|queues| queues.unchecked) else { return Ok(()) };
        let outcome = queues.launcher.check(&self.compiled.program, self.stream);
        (queues.unchecked, queues.stale_flag) = (false, outcome.is_err());
        outcome
    }

    fn prepare_queues(&mut self, lanes: usize) -> Result<(), Error> {
        let (accelerator, device) =
            (self.compiled.accelerator.as_ref().expect("there is a device"), self.stream.device());
        let queues = match &mut self.tables.queues {
            Some(queues) => queues,
            empty => empty.insert(Box::new(Queues {
                launcher: Launcher::new(accelerator, device)?,
                streams: Vec::new(),
                repeats: Vec::new(),
                stale_flag: true,
                unchecked: false,
            })),
        };
        device.make_current()?;
        queues.launcher.prepare(accelerator, lanes)?;
        for _ in queues.streams.len() + 1..lanes {
            queues.streams.push(device.create_stream()?);
        }
        if queues.stale_flag {
            queues.launcher.clear(self.stream)?;
            queues.stale_flag = false;
        }
        Ok(())
    }

    /// `values` are those that enter the segment and then those that leave it. The arena is large enough.
    pub(super) fn queue<'a>(
        &mut self,
        (segment, plan): (&Segment, &Arc<Specialization>),
        queueing: &Queueing,
        values: impl Iterator<Item = &'a Held> + Clone,
        seed: u64,
    ) -> Result<(), Error> {
        self.prepare_queues(plan.lanes.len())?;
        let (stream, tables) = (self.stream, &mut *self.tables);
        let queues = tables.queues.as_mut().expect("they were just made");
        queues.unchecked |= segment.can_fail;
        let (arena, capacity) = tables.arenas[Side::Device as usize].lease().map_or((0, 0), |a| (a.address(), a.len()));
        assert!(capacity >= plan.arena_bytes, "the arena is too small");
        let (held, held_address) = (bytemuck::cast_slice::<_, u8>(&plan.held), arena + queueing.held_offset);
        // SAFETY: the plan has set that much of the arena aside.
        unsafe {
            stream.copy_raw(Address::Host(held.as_ptr().expose_provenance()), Address::Device(held_address), held.len())
        }?;

        let slots = queueing.slots.as_ref().filter(|_| self.watch.profile.is_none());
        let graph = slots.and_then(|slots| Some((slots, repeat_of(&mut queues.repeats, plan, arena)?)));
        tables.bases.clear();
        tables.bases.extend([arena, 0, held_address]);
        match &graph {
            Some((slots, _)) => tables.bases.extend(slots.iter().map(|(offset, _)| arena + offset)),
            None => tables.bases.extend(values.clone().map(|value| value.bytes(Side::Device).start.addr())),
        }
        if graph.as_ref().is_none_or(|(_, graph)| !matches!(graph, Some(Some(_)))) {
            plan.resolve(&tables.bases, &mut tables.ranges);
        }
        let submission = Submission {
            program: &self.compiled.program,
            plan,
            queueing,
            ranges: &tables.ranges,
            launcher: &queues.launcher,
            main: stream,
            others: &queues.streams[..plan.lanes.len() - 1],
            watch: self.watch,
            seed,
        };
        let Some((slots, graph)) = graph else { return submission.submit() };

        self.watch.check()?;
        if graph.is_none() {
            // The caller's stream may be the default one, or have another user, and neither can be captured.
            *graph = match self.own_stream.capture(|| Submission { main: self.own_stream, ..submission }.submit()) {
                Ok(captured) => Some(Some(captured)),
                // Another thread that waits for the whole GPU is enough to spoil a capture.
                Err(error) if matches!(error.kind(), ErrorKind::Device | ErrorKind::Memory) => Some(None),
                Err(error) => return Err(error),
            };
        }
        let pairs = values.zip(slots).map(|(value, &(offset, length))| {
            (
                value.address(Side::Device, 0),
                Address::Device(arena + offset),
                length.min(value.bytes(Side::Device).length),
            )
        });
        for (value, slot, length) in pairs.clone().take(segment.entering.len()) {
            // SAFETY: the value and its slot are both that long, and are not reused before the stream gets there.
            unsafe { stream.copy_raw(value, slot, length) }?;
        }
        match graph {
            // SAFETY: it uses the weights and the arena that it is filed under, and both outlive the stream's work.
            Some(Some(graph)) => unsafe { stream.launch_graph(graph) }?,
            _ => submission.submit()?,
        }
        for (value, slot, length) in pairs.skip(segment.entering.len()) {
            // SAFETY: as above, and a value that leaves owns its bytes.
            unsafe { stream.copy_raw(slot, value, length) }?;
        }
        Ok(())
    }
}

/// The place for a plan's graph, if the plan has run in this arena before.
fn repeat_of<'a>(
    repeats: &'a mut Vec<Repeat>,
    plan: &Arc<Specialization>,
    arena: usize,
) -> Option<&'a mut Option<Option<Graph>>> {
    match repeats.iter().position(|repeat| repeat.plan.as_ptr() == Arc::as_ptr(plan) && repeat.arena == arena) {
        Some(position) => Some(&mut repeats[position].graph),
        None => {
            repeats.retain(|repeat| repeat.plan.strong_count() > 0 && repeat.arena == arena);
            repeats.push(Repeat { plan: Arc::downgrade(plan), arena, graph: None });
            None
        }
    }
}

impl Submission<'_> {
    fn stream(&self, lane: usize) -> &Stream {
        lane.checked_sub(1).map_or(self.main, |other| &self.others[other])
    }

    fn submit(&self) -> Result<(), Error> {
        let mut events = Vec::<Event>::new();
        let outcome = self.queueing.commands.iter().try_for_each(|&command| match command {
            Command::Launch { step, lane } => self.launch(step, self.stream(lane)),
            Command::Record { lane } => self.stream(lane).record().map(|event| events.push(event)).map_err(Error::from),
            Command::Wait { lane, event } => Ok(self.stream(lane).wait(&events[event])?),
        });
        if outcome.is_err() {
            // The joins were not reached, and everything that frees memory relies on them.
            for other in self.others {
                let _ = other.record().and_then(|event| self.main.wait(&event));
            }
        }
        outcome
    }

    fn launch(&self, index: usize, stream: &Stream) -> Result<(), Error> {
        self.watch.check()?;
        if self.plan.details[index].shown.is_some() {
            return self.show(index, stream);
        }
        let launch = || self.launcher.launch((self.program, self.plan, index), self.ranges, stream, self.seed);
        let Some(profile) = self.watch.profile else { return launch() };
        stream.synchronize()?;
        let start = Instant::now();
        launch()?;
        stream.synchronize()?;
        profile.add(self.plan.describe_step(self.program, index), 0, start, start.elapsed());
        Ok(())
    }

    /// Downloads an instruction's results for the observer.
    fn show(&self, index: usize, stream: &Stream) -> Result<(), Error> {
        let detail = &self.plan.details[index];
        let Some((shown, observer)) = detail.shown.as_ref().zip(self.watch.observer) else { return Ok(()) };
        self.launcher.check(self.program, stream)?;
        let mut results = Vec::new();
        for (shaped, range) in shown.iter().zip(&self.ranges[self.plan.steps[index].first..]) {
            let mut buffer = Device::open(Place::Cpu)?.allocate(range.length)?;
            let target = buffer.host_bytes_mut().unwrap_or_default().as_mut_ptr().expose_provenance();
            // SAFETY: the step reads this range, and the buffer is as long.
            unsafe { stream.copy_raw(Address::Device(range.start.addr()), Address::Host(target), range.length) }?;
            results.push(Tensor::from_block(shaped.dtype, shaped.shape.clone(), buffer.into()));
        }
        let (instruction, views) = (self.program.instruction(detail.instruction), results.iter().map(Tensor::view));
        observer
            .observe(instruction, &views.collect::<Vec<_>>())
            .map_err(|cause| Error::in_instruction(instruction, cause))
    }
}
