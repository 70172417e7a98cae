//! A plan as it is given to threads: each lane is cut into stretches, and a wait counts another lane's stretches.
//!
//! Within a stretch a thread only runs kernel after kernel. Everything else happens between stretches: waiting, telling
//! other lanes, and looking at the deadline.

use std::ops::Range;

use index_vec::IndexVec;
use oarlock_scheduler::{Schedule, TaskId};

use super::lowered::Cost;
use super::{LaneId, StepId};

/// Nanoseconds of work between two looks at the deadline. Reading the clock then costs about a part in ten thousand.
pub(super) const CHECK_INTERVAL: u64 = 200_000;

/// Steps of one lane that run without a pause.
pub(crate) struct Stretch {
    pub steps: Range<StepId>,
    /// What must have happened on other lanes before it starts.
    pub waits: Vec<Wait>,
}

#[derive(Clone, Copy)]
pub(crate) struct Wait {
    pub lane: LaneId,
    /// How many of that lane's stretches must have ended.
    pub ended: usize,
}

/// Cuts each lane's tasks before one that waits, after one that is waited for, and now and then for the deadline.
pub(super) fn cut_into_stretches(
    lanes: &[&[TaskId]],
    schedule: Option<&Schedule>,
    costs: &[Cost],
) -> IndexVec<LaneId, Vec<Stretch>> {
    let waits_of = |task| schedule.map_or(&[][..], |schedule| schedule.waits(task));
    let mut all = IndexVec::<LaneId, Vec<Stretch>>::new();
    // For each task, how many of its lane's stretches have ended once its own has.
    let mut ended_with = vec![0; costs.len()];
    let mut step = StepId::new(0);
    for &tasks in lanes {
        let mut stretches = Vec::<Stretch>::new();
        let mut spent = 0_u64;
        let mut must_cut = true;
        for &task in tasks {
            if must_cut || !waits_of(task).is_empty() {
                stretches.push(Stretch { steps: step..step, waits: Vec::new() });
                spent = 0;
            }
            step += 1;
            stretches.last_mut().expect("the first task starts a stretch").steps.end = step;
            ended_with[task] = stretches.len();
            spent = spent.saturating_add(costs[task].shared);
            must_cut = spent >= CHECK_INTERVAL || schedule.is_some_and(|schedule| schedule.is_awaited(task));
        }
        all.push(stretches);
    }

    // A wait can be for a later lane, so waits are counted once all lanes are cut.
    for (stretches, &tasks) in all.iter_mut().zip(lanes) {
        for &task in tasks {
            for wait in waits_of(task) {
                let wait = Wait { lane: LaneId::new(wait.lane), ended: ended_with[wait.task] };
                stretches[ended_with[task] - 1].waits.push(wait);
            }
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use index_vec::index_vec;
    use oarlock_scheduler::{Graph, LaneOptions, Strategy, Tasks};

    use super::*;

    /// On real threads, a wait that is missing seldom changes a result.
    #[test]
    fn every_task_follows_its_dependencies_whichever_lane_runs_first() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let count = random.usize(2..30);
            let reads: Vec<Vec<TaskId>> =
                (0..count).map(|task| (0..task).filter(|_| random.u8(..6) == 0).collect()).collect();
            let mut tasks = Tasks::new();
            for read in &reads {
                let result = tasks.add_resource(1);
                tasks.add_task().reads(read.iter().copied()).writes([result]).cost(random.u64(1..9));
            }
            let graph = Graph::new(tasks).unwrap();
            let schedule = graph.schedule(&graph.order(Strategy::CriticalPath), LaneOptions::new(4)).unwrap();
            let lanes: Vec<_> = (0..schedule.lane_count()).map(|lane| schedule.lane(lane)).collect();
            let costs: Vec<_> = (0..count).map(|_| Cost { alone: 0, shared: random.u64(..CHECK_INTERVAL) }).collect();
            let all = cut_into_stretches(&lanes, Some(&schedule), &costs);
            let task_of = IndexVec::<StepId, TaskId>::from_vec(lanes.concat());

            let mut ended: IndexVec<LaneId, usize> = index_vec![0; all.len()];
            let mut done = vec![false; count];
            let is_ready = |lane: LaneId, ended: &IndexVec<LaneId, usize>| {
                let next = all[lane].get(ended[lane]);
                next.is_some_and(|next| next.waits.iter().all(|wait| ended[wait.lane] >= wait.ended))
            };
            let mut turns: Vec<_> = all.indices().collect();
            random.shuffle(&mut turns);
            while let Some(&lane) = turns.iter().find(|&&lane| is_ready(lane, &ended)) {
                for &task in &task_of[all[lane][ended[lane]].steps.clone()] {
                    assert!(reads[task].iter().all(|&before| done[before]), "task {task} ran too soon");
                    done[task] = true;
                }
                ended[lane] += 1;
            }
            assert!(!done.contains(&false), "the lanes deadlock");
        }
    }
}
