//! Orders a segment's steps, spreads them over lanes, and gives every buffer its offset.

use oarlock_gc::{Location, Order};
use oarlock_ir::Effects;
use oarlock_scheduler::{Graph, LaneOptions, Schedule, Strategy};

use super::lowered::{Holder, Lowered, Site};
use super::stretches::{CHECK_INTERVAL, stretches};
use super::{Address, Queueing, Specialization, base, streams};
use crate::compile::Segment;
use crate::compile::accelerator::Side;
use crate::run::compiled::Compiled;
use crate::{Error, ErrorKind, Mode};

/// Nanoseconds from the end of a step until another thread can use its results.
const WAIT_COST: u64 = 500;
/// Nanoseconds of work below which waking a worker costs more than it brings.
const RECRUIT_COST: u64 = 60_000;

fn sum(costs: &[[u64; 2]], which: usize) -> u64 {
    costs.iter().fold(0, |total, cost| total.saturating_add(cost[which]))
}

fn choose_lanes(
    compiled: &Compiled,
    side: Side,
    graph: &Graph,
    costs: &[[u64; 2]],
) -> Result<Option<Schedule>, oarlock_scheduler::Error> {
    let (mode, threads) = match (side, compiled.options.mode) {
        (Side::Host, mode) => (mode, compiled.machine.threads()),
        // The costs are the CPU's, so on a device the user's number of streams decides.
        (Side::Device, Mode::Trace) => (Mode::Trace, 1),
        (Side::Device, _) => (Mode::Parallel, compiled.options.streams),
    };
    // Lanes must save a fifth of the traced time, beyond waking the workers, and cannot beat a perfect split.
    let wins =
        |estimate: u64| mode == Mode::Parallel || estimate.saturating_add(RECRUIT_COST / 2) < sum(costs, 1) / 5 * 4;
    if threads == 1 || mode == Mode::Trace || !wins(sum(costs, 0) / threads as u64) {
        return Ok(None);
    }
    let schedule =
        graph.schedule(&graph.order(Strategy::CriticalPath), LaneOptions::new(threads).wait_cost(WAIT_COST))?;
    debug_assert_eq!(schedule.check(graph), Ok(()));
    Ok((schedule.lane_count() > 1 && wins(schedule.makespan())).then_some(schedule))
}

fn permute<T>(items: Vec<T>, order: &[usize]) -> Vec<T> {
    if order.is_sorted() {
        return items;
    }
    let mut items: Vec<Option<T>> = items.into_iter().map(Some).collect();
    order.iter().filter_map(|&position| items[position].take()).collect()
}

/// Sets `bytes` aside at the end of the arena, and gives their offset.
fn reserve(arena_bytes: &mut usize, bytes: usize) -> usize {
    let offset = if bytes > 0 { arena_bytes.checked_next_multiple_of(256).unwrap_or(usize::MAX) } else { *arena_bytes };
    *arena_bytes = offset.saturating_add(bytes);
    offset
}

pub fn place(
    compiled: &Compiled,
    segment: &Segment,
    lowered: Lowered,
    observed: bool,
) -> Result<Specialization, Error> {
    let Lowered { steps, mut details, sites, tasks, buffers, mut costs, extents, leaving, held, early, entering } =
        lowered;
    let unschedulable = |cause| Error::new(ErrorKind::Model, cause);
    let unplaceable = |cause| Error::new(ErrorKind::Memory, format!("cannot lay out the run's memory: {cause}"));
    // Nothing is known of how long a user's kernel or an observer takes, so the deadline is checked after each.
    for (cost, detail) in costs.iter_mut().zip(&details) {
        if observed || matches!(compiled.program.instruction(detail.instruction).op(), oarlock_ir::Op::Custom(_)) {
            *cost = [CHECK_INTERVAL; 2];
        }
    }

    let graph = Graph::new(tasks).map_err(unschedulable)?;
    let schedule =
        if observed { None } else { choose_lanes(compiled, segment.side, &graph, &costs).map_err(unschedulable)? };
    let sequence = match &schedule {
        Some(schedule) => schedule.order().to_vec(),
        None if observed => (0..steps.len()).collect(),
        None => graph.order(Strategy::LowestMemory),
    };
    debug_assert_eq!(oarlock_scheduler::check_order(graph.tasks(), &sequence), Ok(()));
    let plan = |order: Result<Order, oarlock_gc::Error>| {
        let order = order?;
        let plan = buffers.plan(&order, oarlock_gc::Options::default().alignment(64))?;
        debug_assert_eq!(plan.check(&buffers, &order), Ok(()));
        Ok::<_, oarlock_gc::Error>(plan)
    };
    let (sequence, memory) = match &schedule {
        Some(schedule) => {
            let order = Order::lanes(&sequence, |task| schedule.lane_of(task), |a, b| schedule.happens_before(a, b));
            (sequence, plan(order).map_err(unplaceable)?)
        }
        None if sequence.is_sorted() => (sequence, plan(Ok(Order::program(steps.len()))).map_err(unplaceable)?),
        None => {
            // The scheduler knows nothing of in-place reuse, so its order is kept only if the arena really shrinks.
            let reordered = plan(Order::sequence(&sequence)).map_err(unplaceable)?;
            let written = plan(Ok(Order::program(steps.len()))).map_err(unplaceable)?;
            if reordered.arena_size() < written.arena_size() {
                (sequence, reordered)
            } else {
                ((0..steps.len()).collect(), written)
            }
        }
    };

    let address = |&Site { holder, offset, length }: &Site| {
        let (base, start) = match holder {
            Holder::Base(base) => (base, 0),
            Holder::Buffer(buffer) => match memory.location(buffer) {
                Location { external: None, offset, .. } => (base::ARENA, offset),
                Location { external: Some(buffer), offset, .. } => {
                    (extents[buffer].1.expect("an external buffer leaves"), offset)
                }
            },
        };
        Address { base, offset: start + offset, length }
    };
    let lanes: Vec<&[usize]> = match &schedule {
        Some(schedule) => (0..schedule.lane_count()).map(|lane| schedule.lane(lane)).collect(),
        None => vec![&sequence],
    };
    let (by_lane, mut position) = (lanes.concat(), vec![0; steps.len()]);
    by_lane.iter().enumerate().for_each(|(step, &task)| position[task] = step);
    lanes.iter().enumerate().for_each(|(lane, tasks)| tasks.iter().for_each(|&task| details[task].lane = lane));
    let mut arena_bytes = memory.arena_size();
    let queueing = (segment.side == Side::Device).then(|| {
        // A graph would keep its first run's seed, and saves nothing unless it has more kernels than slots to copy.
        let is_random = details
            .iter()
            .any(|detail| compiled.program.instruction(detail.instruction).effects().contains(Effects::RANDOM));
        let lengths = || entering.iter().copied().chain(leaving.iter().map(|&(_, bytes)| bytes));
        let is_graph = compiled.options.graphs
            && !observed
            && !is_random
            && steps.len() > lengths().filter(|&bytes| bytes > 0).count();
        Queueing {
            commands: streams::commands(&sequence, schedule.as_ref(), &position),
            held_offset: reserve(&mut arena_bytes, size_of_val(&held[..])),
            slots: is_graph.then(|| lengths().map(|bytes| (reserve(&mut arena_bytes, bytes), bytes)).collect()),
        }
    });
    Ok(Specialization {
        place: if queueing.is_some() { compiled.device.place() } else { oarlock_device::Place::Cpu },
        lanes: stretches(&lanes, schedule.as_ref(), &costs),
        steps: permute(steps, &by_lane).into(),
        details: permute(details, &by_lane),
        addresses: sites.iter().map(address).collect(),
        order: sequence.iter().map(|&task| position[task]).collect(),
        leaving,
        arena_bytes,
        lower_bound_bytes: memory.lower_bound(),
        wants_help: sum(&costs, 0) - sum(&costs, 1) > RECRUIT_COST / 2,
        held,
        early,
        queueing,
    })
}
