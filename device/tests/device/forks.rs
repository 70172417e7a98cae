//! A fork joins its streams on every way out.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;

use oarlock_device::sim::{Call, Fault, Simulator};
use oarlock_device::{Buffer, Device, Error, Stream};

use crate::backends::lazy::Lazy;
use crate::{contents, fill, increment};

const LANES: usize = 3;
const ROUNDS: usize = 3;
/// The launches of one run.
const LAUNCHES: u64 = 1 + (LANES * ROUNDS) as u64;

#[derive(Clone, Copy, PartialEq)]
enum Exit {
    Error,
    Panic,
    /// An error, and a guard that is leaked, as if there were none.
    Unguarded,
}

/// Clears an arena, and has each lane count in every byte in turn.
fn run(main: &Stream, sides: &[Stream], buffer: &mut Buffer, exit: Exit) -> Result<(), Error> {
    let arena = buffer.slice_mut(..)?;
    main.launch(fill("clear", arena, 0))?;
    let fork = main.fork(sides)?;
    for round in 0..ROUNDS {
        for lane in 0..LANES {
            let byte = (lane + round) % LANES;
            match fork.lane(lane).launch(increment(arena.slice(byte..=byte)?)) {
                Err(error) if exit == Exit::Panic => std::panic::resume_unwind(Box::new(error)),
                Err(error) if exit == Exit::Unguarded => {
                    std::mem::forget(fork);
                    return Err(error);
                }
                outcome => outcome?,
            }
        }
        if round + 1 < ROUNDS {
            let ends = (0..LANES).map(|lane| fork.lane(lane).record()).collect::<Result<Vec<_>, _>>()?;
            (0..LANES).try_for_each(|lane| fork.lane(lane).wait(&ends[(lane + 1) % LANES]))?;
        }
    }
    fork.join()
}

/// Makes one launch of a run fail, and gives the faults of the next run.
fn faults_after_failure(seed: u64, failure: u64, exit: Exit) -> Vec<Fault> {
    let simulator = Simulator::new(seed);
    let [main, sides @ ..] = [(); LANES].map(|()| simulator.device().create_stream().unwrap());
    let mut buffer = simulator.device().allocate(LANES).unwrap();
    simulator.inject(Call::Launch, Some(failure));
    let first = catch_unwind(AssertUnwindSafe(|| run(&main, &sides, &mut buffer, exit)));
    assert!(!matches!(first, Ok(Ok(()))));
    if run(&main, &sides, &mut buffer, Exit::Error).is_ok() {
        assert_eq!(contents(&main, &buffer), [ROUNDS as u8; LANES]);
    }
    simulator.take_faults()
}

#[test]
fn after_a_failure_at_any_launch_the_next_run_does_not_race() {
    for seed in 0..20 {
        for failure in 0..LAUNCHES {
            assert_eq!(faults_after_failure(seed, failure, Exit::Error), []);
            assert_eq!(faults_after_failure(seed, failure, Exit::Panic), []);
            // From the fourth launch on, a side stream has work.
            let unguarded = faults_after_failure(seed, failure, Exit::Unguarded);
            assert_eq!(matches!(unguarded[..], [Fault::Race { .. }]), failure >= 3, "{failure}: {unguarded:?}");
        }
    }
}

#[test]
fn a_failure_at_any_launch_of_a_capture_leaves_its_streams_usable() {
    for failure in 0..LAUNCHES {
        let simulator = Simulator::new(failure);
        let [main, sides @ ..] = [(); LANES].map(|()| simulator.device().create_stream().unwrap());
        let mut buffer = simulator.device().allocate(LANES).unwrap();
        simulator.inject(Call::Launch, Some(failure));
        main.capture(|| run(&main, &sides, &mut buffer, Exit::Error)).unwrap_err();
        run(&main, &sides, &mut buffer, Exit::Error).unwrap();
        assert_eq!((contents(&main, &buffer), simulator.take_faults()), (vec![ROUNDS as u8; LANES], vec![]));
    }
}

#[test]
fn if_the_join_cannot_be_queued_the_host_waits_instead() {
    let device = Device::new(Lazy::default()).unwrap();
    let [main, sides @ ..] = [(); LANES].map(|()| device.create_stream().unwrap());
    let mut buffer = device.allocate(LANES).unwrap();
    let fork = main.fork(&sides).unwrap();
    (0..LANES).for_each(|lane| fork.lane(lane).fill(buffer.slice_mut(lane..=lane).unwrap(), 1).unwrap());
    device.backend::<Lazy>().unwrap().failing_waits.store(u32::MAX, Ordering::Relaxed);
    assert!(fork.join().is_err());
    assert_eq!(contents(&main, &buffer), [1; LANES]);
}
