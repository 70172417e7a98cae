//! Gives a plan to a device: command by command, or as a graph once it has repeated.
//!
//! Capturing a graph costs more than launching its kernels, and ties it to one arena's addresses. So a plan is queued
//! plainly the first time that it runs in an arena, captured the second time, and launched as a graph from then on.

#![allow(unsafe_code)]

use std::sync::{Arc, Weak};

use index_vec::IndexVec;
use oarlock_device::{Device, Event, Graph, Stream};
use oarlock_ir::Program;
use oarlock_kernels::Bytes;

use super::failures::check_flag;
use super::timer::DeviceTimer;
use super::{FrameValue, Monitor, Run};
use crate::compile::Segment;
use crate::front::tensor::Shaped;
use crate::hardware::{Launch, Launcher, Side};
use crate::memory::{readable, writable};
use crate::specialize::{Command, EventId, GraphSlot, Plan, Queueing, StepId, Tally};
use crate::{Error, ErrorKind, Tensor};

/// What has come of capturing a plan.
enum Capture {
    NotTried,
    Failed,
    Done(Graph),
}

/// A plan that has run in one arena.
struct Repeat {
    plan: Weak<Plan>,
    /// The arena's address.
    arena: usize,
    capture: Capture,
}

/// What a context keeps for its device.
pub(super) struct Queues {
    pub launcher: Box<dyn Launcher>,
    /// The streams of the lanes after the main one.
    side_streams: Vec<Stream>,
    repeats: Vec<Repeat>,
    /// Whether the launcher's flag may be set by an earlier run, or has never been cleared.
    pub must_clear_flag: bool,
    /// Whether kernels that can fail have been queued since the flag was last read.
    pub must_read_flag: bool,
}

impl Run<'_> {
    /// `values` are those that enter the segment and then those that leave it. The arena is large enough.
    pub(super) fn queue<'a>(
        &mut self,
        segment: &Segment,
        plan: &Arc<Plan>,
        values: impl Iterator<Item = &'a FrameValue> + Clone,
        seed: u64,
    ) -> Result<(), Error> {
        self.prepare_queues(plan.lanes.len())?;
        let program = self.program();
        let queueing = plan.queueing.as_ref().expect("the plan is for a device");
        let workspace = &mut *self.workspace;
        let queues = workspace.queues.as_mut().expect("they were just made");
        queues.must_read_flag |= segment.can_fail;

        // An arena holds no value between segments.
        workspace.arenas.device.mark_dead(self.stream)?;
        let arena_bytes = workspace.arenas.device.bytes();
        assert!(arena_bytes.length >= plan.arena_bytes, "the arena is too small");
        let arena = arena_bytes.start.addr();
        let literals = arena + queueing.literals_offset;
        upload_literals(plan, queueing, arena_bytes, self.stream)?;

        let mut submission = Submission {
            program,
            plan,
            queueing,
            arena: arena_bytes,
            ranges: &[],
            launcher: &*queues.launcher,
            main_stream: self.stream,
            side_streams: &queues.side_streams[..plan.lanes.len() - 1],
            monitor: self.monitor,
            seed,
        };
        // A profile times each kernel by itself.
        if self.monitor.profile.is_none()
            && let Some(slots) = &queueing.graph_slots
            && let Some(capture) = earlier_capture(&mut queues.repeats, plan, arena)
        {
            if !matches!(capture, Capture::Done(_)) {
                let slot_addresses = slots.iter().map(|slot| arena + slot.offset);
                submission.ranges = workspace.resolved.resolve(plan, arena, literals, slot_addresses);
            }
            self.monitor.check()?;
            if matches!(capture, Capture::NotTried) {
                let _alone = self.end.reserve_stream();
                *capture = submission.capture(self.own_stream, &self.runtime.planner.tally)?;
            }
            let copies = values.zip(slots).map(|(value, &slot)| SlotCopy::new(value, arena_bytes, slot));
            return submission.submit_through_slots(capture, copies, segment.entering.len());
        }
        let value_addresses = values.map(|value| value.bytes(Side::Device).start.addr());
        submission.ranges = workspace.resolved.resolve(plan, arena, literals, value_addresses);
        submission.submit()
    }

    /// Makes sure that the context has a launcher and a stream for each lane, and that the flag is clear.
    fn prepare_queues(&mut self, lanes: usize) -> Result<(), Error> {
        let device = self.stream.device();
        let queues = match &mut self.workspace.queues {
            Some(queues) => queues,
            empty => {
                let accelerator = self.runtime.planner.hardware.accelerator.as_ref().expect("there is a device");
                empty.insert(Box::new(Queues {
                    launcher: accelerator.launcher(device)?,
                    side_streams: Vec::new(),
                    repeats: Vec::new(),
                    must_clear_flag: true,
                    must_read_flag: false,
                }))
            }
        };
        device.make_current()?;
        queues.launcher.prepare_lanes(lanes)?;
        while 1 + queues.side_streams.len() < lanes {
            queues.side_streams.push(device.create_stream()?);
        }
        if queues.must_clear_flag {
            queues.launcher.clear_flag(self.stream)?;
            queues.must_clear_flag = false;
        }
        Ok(())
    }
}

/// Copies a plan's literals to the part of the run's arena that it has set aside for them.
fn upload_literals(plan: &Plan, queueing: &Queueing, arena: Bytes, stream: &Stream) -> Result<(), Error> {
    let literals: &[u8] = bytemuck::cast_slice(&plan.literals);
    // SAFETY: the arena is this run's until its work has ended, and all its earlier uses are before the stream's.
    let target = unsafe { writable(stream.device(), arena.part(queueing.literals_offset, literals.len())) };
    Ok(stream.transfer(literals, target)?)
}

/// The capture of a plan that has run in this arena before. Any other is noted for the next time.
fn earlier_capture<'a>(repeats: &'a mut Vec<Repeat>, plan: &Arc<Plan>, arena: usize) -> Option<&'a mut Capture> {
    let is_this = |repeat: &Repeat| repeat.plan.as_ptr() == Arc::as_ptr(plan) && repeat.arena == arena;
    if let Some(position) = repeats.iter().position(is_this) {
        return Some(&mut repeats[position].capture);
    }
    repeats.retain(|repeat| repeat.plan.strong_count() > 0 && repeat.arena == arena);
    repeats.push(Repeat { plan: Arc::downgrade(plan), arena, capture: Capture::NotTried });
    None
}

/// A value that enters or leaves a graph, and as many bytes of its slot in the arena.
struct SlotCopy {
    value: Bytes,
    slot: Bytes,
}

impl SlotCopy {
    fn new(value: &FrameValue, arena: Bytes, slot: GraphSlot) -> Self {
        let value = value.bytes(Side::Device);
        let length = slot.length.min(value.length);
        Self { value: value.part(0, length), slot: arena.part(slot.offset, length) }
    }
}

/// One pass through a plan's commands.
struct Submission<'a> {
    program: &'a Program,
    plan: &'a Plan,
    queueing: &'a Queueing,
    arena: Bytes,
    /// The device's memory at each of the plan's addresses.
    ranges: &'a [Bytes],
    launcher: &'a dyn Launcher,
    main_stream: &'a Stream,
    side_streams: &'a [Stream],
    monitor: Monitor<'a>,
    seed: u64,
}

impl Submission<'_> {
    /// The caller's stream may be the default one, or have another user, and neither can be captured. So it is always the
    /// context's own stream that is.
    fn capture(&self, own_stream: &Stream, tally: &Tally) -> Result<Capture, Error> {
        match own_stream.capture(|| Submission { main_stream: own_stream, ..*self }.submit()) {
            Ok(graph) => {
                tally.note_capture();
                Ok(Capture::Done(graph))
            }
            // Another thread that waits for the whole GPU is enough to spoil a capture.
            Err(error) if matches!(error.kind(), ErrorKind::Device | ErrorKind::Memory) => {
                tally.note_failed_capture(&error);
                Ok(Capture::Failed)
            }
            Err(error) => Err(error),
        }
    }

    /// Copies the first `entering` values into their slots, runs the plan, and copies the rest out of theirs.
    fn submit_through_slots(
        &self,
        capture: &Capture,
        mut copies: impl Iterator<Item = SlotCopy>,
        entering: usize,
    ) -> Result<(), Error> {
        let device = self.main_stream.device();
        for SlotCopy { value, slot } in copies.by_ref().take(entering) {
            // SAFETY: the slot is this run's alone, and neither it nor the value is reused before the stream gets there.
            unsafe { self.main_stream.transfer(readable(device, value), writable(device, slot)) }?;
        }
        if let Capture::Done(graph) = capture {
            // SAFETY: it uses the weights and the arena that it is filed under, and both outlive the stream's work.
            unsafe { self.main_stream.launch_graph(graph) }?;
        } else {
            self.submit()?;
        }
        for SlotCopy { value, slot } in copies {
            // SAFETY: the slot is this run's alone, and a value that leaves owns its bytes.
            unsafe { self.main_stream.transfer(readable(device, slot), writable(device, value)) }?;
        }
        Ok(())
    }

    /// Everything that frees memory relies on the lanes being joined, which the fork does after an error or a panic too.
    fn submit(&self) -> Result<(), Error> {
        let script = &self.queueing.script;
        let fork = self.main_stream.fork_only(self.side_streams, script.forked.iter().map(|lane| lane.index()))?;
        let mut events = IndexVec::<EventId, Event>::new();
        for &command in &script.commands {
            match command {
                Command::Launch { step, lane } => self.submit_step(step, fork.lane(lane.index()))?,
                Command::Record { lane } => _ = events.push(fork.lane(lane.index()).record()?),
                Command::Wait { lane, event } => fork.lane(lane.index()).wait(&events[event])?,
                Command::MarkDead { offset, length } => {
                    // SAFETY: the bytes are the arena's, and marking them neither reads nor writes them.
                    let bytes = unsafe { writable(self.main_stream.device(), self.arena.part(offset, length)) };
                    self.main_stream.mark_dead(bytes)?;
                }
            }
        }
        Ok(fork.join_only(script.joined.iter().map(|lane| lane.index()))?)
    }

    fn submit_step(&self, step: StepId, stream: &Stream) -> Result<(), Error> {
        self.monitor.check()?;
        if let Some(shown) = &self.plan.details[step].shown {
            return self.show(step, shown, stream);
        }
        let Some(profile) = self.monitor.profile else { return self.launch(step, stream) };
        let timer = DeviceTimer::start(stream)?;
        self.launch(step, stream)?;
        timer.finish(profile, self.plan.describe_step(self.program, step))
    }

    fn launch(&self, id: StepId, stream: &Stream) -> Result<(), Error> {
        let step = &self.plan.steps[id];
        let detail = &self.plan.details[id];
        let instruction = self.program.instruction(detail.instruction);
        let memory = step.memory(self.ranges);
        let launch = Launch {
            kernel: &step.kernel,
            id: detail.instruction,
            instruction,
            inputs: memory.inputs,
            outputs: memory.outputs,
            scratch: *memory.scratch,
            lane: detail.lane.index(),
            seed: self.seed,
        };
        // SAFETY: the guards held, so each range has the layout that the kernel was prepared for. The memory plan and the
        // events keep what a step writes apart from everything that is live beside it, and fences keep the ranges from
        // other streams until it has run.
        let work = unsafe { launch.declare(self.launcher.work(&launch), stream.device()) };
        stream.launch(work).map_err(|cause| {
            Error::new(ErrorKind::Device, format!("cannot queue {}\n  {cause}", instruction.describe()))
        })
    }

    /// Downloads a marker step's inputs, which are an instruction's results, for the observer.
    fn show(&self, step: StepId, shown: &[Shaped], stream: &Stream) -> Result<(), Error> {
        let Some(observer) = self.monitor.observer else { return Ok(()) };
        check_flag(self.launcher, self.program, stream)?;
        let mut results = Vec::new();
        for (shaped, range) in shown.iter().zip(self.plan.steps[step].memory(self.ranges).inputs) {
            let mut buffer = Device::host().allocate(range.length)?;
            // SAFETY: the step reads this range, so it has been written, and stays as it is until the step ends.
            stream.transfer(unsafe { readable(stream.device(), *range) }, &mut buffer)?;
            results.push(Tensor::from_storage(shaped.dtype, shaped.shape.clone(), buffer.into()));
        }
        let instruction = self.program.instruction(self.plan.details[step].instruction);
        let views: Vec<_> = results.iter().map(Tensor::view).collect();
        observer.observe(instruction, &views).map_err(|cause| Error::in_instruction(instruction, cause))
    }
}
