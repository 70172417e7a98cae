//! A plan as it is given to threads: lanes become stretches, and a wait counts another lane's stretches.

use oarlock_kernels::Stretch;
use oarlock_scheduler::Schedule;

/// Nanoseconds of work between two looks at the deadline.
pub const CHECK_INTERVAL: u64 = 200_000;

/// Cuts each lane's tasks wherever one waits or is waited for, and now and then for the deadline.
pub fn stretches(lanes: &[&[usize]], schedule: Option<&Schedule>, costs: &[[u64; 2]]) -> Vec<Vec<Stretch>> {
    let (mut all, mut ended_after, mut step) = (Vec::new(), vec![0; costs.len()], 0);
    for tasks in lanes {
        let (mut stretches, mut spent) = (Vec::<Stretch>::new(), CHECK_INTERVAL);
        for &task in *tasks {
            let waits = schedule.map_or(&[][..], |schedule| schedule.waits(task));
            match stretches.last_mut() {
                Some(last) if spent < CHECK_INTERVAL && waits.is_empty() => last.steps.end += 1,
                _ => {
                    stretches.push(Stretch {
                        steps: step..step + 1,
                        waits: waits.iter().map(|wait| (wait.lane, wait.task)).collect(),
                    });
                    spent = 0;
                }
            }
            let awaited = schedule.is_some_and(|schedule| schedule.is_awaited(task));
            spent = if awaited { CHECK_INTERVAL } else { spent.saturating_add(costs[task][1]) };
            (ended_after[task], step) = (stretches.len(), step + 1);
        }
        all.push(stretches);
    }
    all.iter_mut().flatten().flat_map(|stretch| &mut stretch.waits).for_each(|(_, task)| *task = ended_after[*task]);
    all
}

#[cfg(test)]
mod tests {
    use oarlock_scheduler::{Graph, LaneOptions, Strategy, Tasks};

    use super::*;

    /// On real threads, a wait that is missing seldom changes a result.
    #[test]
    fn every_task_follows_its_dependencies_whichever_lane_runs_first() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (count, mut tasks) = (random.usize(2..30), Tasks::new());
            let reads: Vec<Vec<usize>> =
                (0..count).map(|task| (0..task).filter(|_| random.u8(..6) == 0).collect()).collect();
            for read in &reads {
                let result = tasks.add_resource(1);
                tasks.add_task().reads(read.iter().copied()).writes([result]).cost(random.u64(1..9));
            }
            let graph = Graph::new(tasks).unwrap();
            let schedule = graph.schedule(&graph.order(Strategy::CriticalPath), LaneOptions::new(4)).unwrap();
            let lanes: Vec<_> = (0..schedule.lane_count()).map(|lane| schedule.lane(lane)).collect();
            let costs: Vec<_> = (0..count).map(|_| [random.u64(..CHECK_INTERVAL); 2]).collect();
            let (all, task_of) = (stretches(&lanes, Some(&schedule), &costs), lanes.concat());

            let (mut ended, mut done) = (vec![0; all.len()], vec![false; count]);
            let is_ready =
                |stretch: &Stretch, ended: &[usize]| stretch.waits.iter().all(|&(lane, least)| ended[lane] >= least);
            let mut turns: Vec<_> = (0..all.len()).collect();
            random.shuffle(&mut turns);
            while let Some(&lane) =
                turns.iter().find(|&&lane| all[lane].get(ended[lane]).is_some_and(|next| is_ready(next, &ended)))
            {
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
