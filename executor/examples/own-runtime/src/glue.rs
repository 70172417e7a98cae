//! All that joins the crates. Step `i` is the scheduler's task `i`, and its image is resource `i` and buffer `i`.

use std::{collections::HashMap, sync::Arc, sync::Mutex};

use oarlock_device::{Buffer, ContextPool, Device, Event, Slice, SliceMut, Stream, Work};
use oarlock_gc::{Buffers, Options, Order};
use oarlock_scheduler::{Graph, LaneOptions, Strategy, Tasks};

use crate::{OUTSIDE_LANE, Result, steps::Step};

/// Says what each step touches: to the scheduler, named resources too, and to the collector only images.
fn declare(steps: &[Arc<Step>]) -> Result<(Graph, Buffers)> {
    let mut tasks = Tasks::new();
    let mut buffers = Buffers::new();
    steps.iter().for_each(|step| assert_eq!(tasks.add_resource(step.bytes), buffers.add(step.bytes, 1)));
    let mut named = HashMap::new();
    for (id, step) in steps.iter().enumerate() {
        let mut find = |name| *named.entry(name).or_insert_with(|| tasks.add_resource(0));
        let read: Vec<usize> = step.call.reads.iter().map(&mut find).collect();
        let written: Vec<usize> = step.call.writes.iter().map(&mut find).collect();
        let task = tasks.add_task().reads(step.operands.clone()).writes([id]).cost(step.bytes as u64);
        if !read.is_empty() || !written.is_empty() {
            task.reads(read).writes(written).lane(OUTSIDE_LANE);
        }
        step.operands.iter().for_each(|&operand| buffers.read(id, operand));
        buffers.write(id, id);
    }
    Ok((Graph::new(tasks)?, buffers))
}

fn work<'a>(step: Arc<Step>, inputs: Vec<Slice<'a>>, output: SliceMut<'a>) -> Work<'a> {
    let work = Work::fallible(step.call.name.clone(), move |inputs, outputs| step.evaluate(inputs, outputs[0]));
    inputs.into_iter().fold(work, Work::reads).writes(output)
}

/// Runs each step as soon as it is ready, and frees each image at its last use.
pub fn run_on_threads(steps: &[Arc<Step>], threads: usize, cpu: &Device) -> Result<()> {
    let (graph, buffers) = declare(steps)?;
    let order = graph.order(Strategy::LowestMemory);
    let releases = buffers.releases(&Order::from_edges(&order, graph.edges())?)?;
    let countdown = releases.countdown();
    let live = Mutex::new(HashMap::<usize, Arc<Buffer>>::new());
    graph.ready_queue(&order)?.run(threads, |id| {
        let operands: Vec<_> = steps[id].operands.iter().map(|operand| live.lock().unwrap()[operand].clone()).collect();
        let mut image = cpu.allocate(steps[id].bytes)?;
        let inputs = operands.iter().map(|operand| Slice::from(&**operand)).collect();
        cpu.create_stream()?.launch(work(steps[id].clone(), inputs, image.slice_mut(..)?))?;
        live.lock().unwrap().insert(id, Arc::new(image));
        countdown.end_task(id, |dead| drop(live.lock().unwrap().remove(&dead)));
        Ok(())
    })
}

/// Plans lanes and one arena, and replays that on each caller's stream in turn. One lane is trace order.
pub fn run_on_streams(steps: &[Arc<Step>], lanes: LaneOptions, callers: &[Stream], sides: &[Stream]) -> Result<()> {
    let (graph, buffers) = declare(steps)?;
    let schedule = graph.schedule(&graph.order(Strategy::LowestMemory), lanes)?;
    let order = Order::lanes(schedule.order(), |id| schedule.lane_of(id), |a, b| schedule.happens_before(a, b))?;
    let plan = buffers.plan(&order, Options::default())?;
    let range = |id: usize| plan.location(id).offset..plan.location(id).offset + steps[id].bytes;
    let arena_size = plan.arena_size();
    let contexts = ContextPool::new(move |device| device.allocate(arena_size));
    let mut binding = contexts.bind();
    for stream in callers {
        let context = binding.switch(stream).and_then(|handle| binding.context(handle))?;
        let arena = context.state.slice_mut(..)?;
        let fork = context.stream.fork(sides)?;
        let mut ends = vec![Event::default(); steps.len()];
        for &id in schedule.order() {
            let lane = fork.lane(schedule.lane_of(id));
            schedule.waits(id).iter().try_for_each(|wait| lane.wait(&ends[wait.task]))?;
            let inputs = steps[id].operands.iter().map(|&operand| arena.slice(range(operand)).map(Slice::from));
            lane.launch(work(steps[id].clone(), inputs.collect::<Result<_, _>>()?, arena.slice(range(id))?))?;
            ends[id] = lane.record()?;
        }
        fork.join()?;
    }
    Ok(callers.iter().try_for_each(Stream::synchronize)?)
}
