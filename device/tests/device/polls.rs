//! On the simulated device, a poll hides no missing wait, and one that is acted on can be relied on.

use oarlock_device::sim::{Fault, Simulator};
use oarlock_device::{Buffer, ContextPool, Error, Event, Stream, Work};

use crate::{SEEDS, contents, fill, increment};

/// One stream has written both halves of a buffer, and another has not waited for that.
struct Scene {
    buffer: Buffer,
    writer: Stream,
    reader: Stream,
    written: Event,
    simulator: Simulator,
}

impl Scene {
    fn new(seed: u64) -> Self {
        let simulator = Simulator::new(seed);
        let [writer, reader] = [(); 2].map(|()| simulator.device().create_stream().unwrap());
        let mut buffer = simulator.device().allocate(2).unwrap();
        writer.launch(fill("write", &mut buffer, 1)).unwrap();
        Self { buffer, written: writer.record().unwrap(), writer, reader, simulator }
    }

    fn races_at(&mut self, offset: usize) -> bool {
        match self.reader.launch(increment(self.buffer.slice_mut(offset..=offset).unwrap())) {
            Err(Error::Fault(Fault::Race { .. })) => true,
            outcome => outcome.map(|()| false).unwrap(),
        }
    }
}

fn idle() -> Work<'static> {
    Work::new("idle", |_, _| ())
}

#[test]
fn ignored_polls_hide_no_missing_wait() {
    for seed in 0..SEEDS {
        let mut scene = Scene::new(seed);
        // On some seeds, so much work follows that the write has certainly run.
        let backlog = if seed % 20 == 0 { 1100 } else { 0 };
        (0..backlog).for_each(|_| scene.writer.launch(idle()).unwrap());
        for _ in 0..=seed % 99 {
            let _ = scene.written.is_complete();
        }
        assert!(scene.races_at(0), "seed {seed}");
    }
}

#[test]
fn polls_between_launches_hide_no_missing_wait() {
    for seed in 0..SEEDS / 10 {
        let mut scene = Scene::new(seed);
        for _ in 0..300 {
            let _ = scene.written.is_complete();
            scene.writer.launch(idle()).unwrap();
        }
        assert!(scene.races_at(0), "seed {seed}");
    }
}

#[test]
fn a_loop_that_polls_ends_and_orders_what_follows() {
    for seed in 0..SEEDS / 10 {
        for keeps_busy in [false, true] {
            let mut scene = Scene::new(seed);
            while !scene.written.is_complete() {
                if keeps_busy {
                    scene.reader.launch(idle()).unwrap();
                }
            }
            assert!(!scene.races_at(0));
            assert_eq!((contents(&scene.reader, &scene.buffer), scene.simulator.take_faults()), (vec![2, 1], vec![]));
        }
    }
}

#[test]
fn a_pools_poll_orders_the_memory_that_it_names_and_no_other() {
    for seed in 0..SEEDS {
        let mut scene = Scene::new(seed);
        let first_half = scene.buffer.slice(..1).unwrap().addresses();
        while !scene.written.is_done_with(first_half.clone()) {}
        assert_eq!([scene.races_at(0), scene.races_at(1)], [false, true], "seed {seed}");
    }
}

#[test]
fn a_pools_poll_lets_a_buffer_be_freed_unless_later_work_uses_it() {
    for seed in 0..SEEDS {
        for is_used_later in [false, true] {
            let Scene { mut buffer, writer, written, simulator, .. } = Scene::new(seed);
            if is_used_later {
                writer.launch(increment(&mut buffer)).unwrap();
            }
            while !written.is_done_with(buffer.addresses()) {}
            drop(buffer);
            assert_eq!(matches!(simulator.take_faults()[..], [Fault::FreedInUse { .. }]), is_used_later);
        }
    }
}

/// The pool polls the first stream's context, to see whether the second can take it over.
#[test]
fn a_bindings_poll_hides_no_missing_wait() {
    for seed in 0..SEEDS {
        let mut scene = Scene::new(seed);
        let pool = ContextPool::new(|_| Ok(()));
        pool.bind().switch(&scene.writer).unwrap();
        let mut binding = pool.bind();
        binding.switch(&scene.reader).unwrap();
        assert!(scene.races_at(0), "seed {seed}");
    }
}
