//! What the simulated device reports, and what it lets pass.

#![allow(unsafe_code)]

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use oarlock_device::sim::{Call, Fault, Simulator};
use oarlock_device::{Device, Error, Place, SliceMut, Work};

use crate::{SEEDS, contents, fill, increment};

#[test]
fn work_is_deferred_and_its_order_follows_the_seed() {
    let order = |seed| {
        let simulator = Simulator::new(seed);
        let log = Arc::new(Mutex::new(Vec::new()));
        let streams = [(); 2].map(|()| simulator.device().create_stream().unwrap());
        for (number, log) in (0..8).map(|number| (number, log.clone())) {
            streams[number % 2].launch(Work::new("log", move |_, _| log.lock().unwrap().push(number))).unwrap();
        }
        assert!(log.lock().unwrap().is_empty());
        streams.iter().for_each(|stream| stream.synchronize().unwrap());
        let order = log.lock().unwrap().clone();
        assert!((0..2).all(|stream| order.iter().filter(|&number| number % 2 == stream).is_sorted()));
        order
    };
    assert_eq!(order(5), order(5));
    assert!((0..10).map(order).collect::<HashSet<_>>().len() > 5);
}

#[test]
fn each_fault_names_its_work() {
    let simulator = Simulator::new(0);
    let stream = simulator.device().create_stream().unwrap();
    let mut buffer = simulator.device().allocate(8).unwrap();
    let start = buffer.address();
    let device = simulator.device();
    // SAFETY: the simulated device checks every range, and refuses work that is not inside a live buffer.
    let raw = |length| unsafe { SliceMut::from_raw(device, start, length) };
    let launch = |work: Work<'_>| stream.launch(work).map_err(|error| error.to_string());
    launch(fill("half", raw(4), 1)).unwrap();
    assert_eq!(
        launch(increment(&mut buffer)).unwrap_err(),
        "increment reads unwritten memory, at offset 4 of its buffer"
    );
    assert_eq!(launch(fill("long", raw(9), 1)).unwrap_err(), "long reaches outside its buffer");
    drop(buffer);
    let freed = stream.synchronize().unwrap_err().to_string();
    assert_eq!(freed, "use after free: a buffer was freed while half may still be using it");
    let stale = launch(fill("late", raw(4), 1)).unwrap_err();
    assert_eq!(stale, "use after free: late uses a buffer that was freed after half");
    assert_eq!(simulator.take_faults().len(), 4);
}

#[test]
fn a_race_names_both_streams_and_the_first_byte_that_they_share() {
    for seed in 0..SEEDS {
        let simulator = Simulator::new(seed);
        let streams = [(); 3].map(|()| simulator.device().create_stream().unwrap());
        let mut buffer = simulator.device().allocate(64).unwrap();
        let [early, late] = [seed as usize % 32, seed as usize % 7 * 4];
        streams[2].launch(fill("early", buffer.slice_mut(early..).unwrap(), 1)).unwrap();
        let race = streams[1].launch(fill("late", buffer.slice_mut(late..).unwrap(), 2)).unwrap_err();
        let expected = format!(
            "race at offset {} of a buffer: late on stream {} writes bytes that early on stream {} writes, \
             and neither is ordered before the other",
            early.max(late),
            streams[1].id(),
            streams[2].id(),
        );
        assert_eq!(race.to_string(), expected);
    }
}

/// Random writes, marks and reads of one arena, judged by a flag for each byte.
#[test]
fn exactly_the_reads_of_dead_bytes_are_reported() {
    let mut dead_reads = 0;
    for seed in 0..SEEDS {
        let simulator = Simulator::new(seed);
        let mut random = fastrand::Rng::with_seed(seed);
        let stream = simulator.device().create_stream().unwrap();
        let mut buffer = simulator.device().allocate(24).unwrap();
        stream.launch(fill("write", &mut buffer, 0)).unwrap();
        let mut is_dead = [false; 24];
        for _ in 0..30 {
            let start = random.usize(..18);
            let range = start..start + random.usize(..7);
            let bytes = buffer.slice_mut(range.clone()).unwrap();
            match random.u8(..3) {
                0 => stream.mark_dead(bytes).map(|()| is_dead[range].fill(true)).unwrap(),
                1 => stream.launch(fill("write", bytes, 1)).map(|()| is_dead[range].fill(false)).unwrap(),
                _ => {
                    let message =
                        |offset| format!("read reads dead bytes, which write left at offset {offset} of its buffer");
                    let expected = range.into_iter().find(|&offset| is_dead[offset]).map(message);
                    dead_reads += u64::from(expected.is_some());
                    let outcome = stream.launch(Work::new("read", |_, _| ()).reads(bytes));
                    assert_eq!(outcome.err().map(|error| error.to_string()), expected, "seed {seed}");
                }
            }
        }
    }
    assert!(dead_reads > SEEDS, "{dead_reads}");
}

#[test]
fn marking_bytes_dead_neither_loses_their_readers_nor_hides_a_race_with_them() {
    let simulator = Simulator::new(0);
    let [first, second] = [(); 2].map(|()| simulator.device().create_stream().unwrap());
    let mut value = simulator.device().allocate(1).unwrap();
    let mut copy = simulator.device().allocate(1).unwrap();
    first.fill(&mut value, 3).unwrap();
    first.transfer(&value, &mut copy).unwrap();
    second.mark_dead(&mut value).unwrap();
    assert!(matches!(second.fill(&mut value, 4), Err(Error::Fault(Fault::Race { .. }))));
    assert_eq!(contents(&first, &copy), [3]);
}

/// Random accesses and waits, judged by a table of what is ordered after what.
#[test]
fn exactly_the_races_that_brute_force_finds_are_reported() {
    let mut races = 0;
    for seed in 0..200 {
        let simulator = Simulator::new(seed);
        let mut random = fastrand::Rng::with_seed(seed);
        let streams = [(); 3].map(|()| simulator.device().create_stream().unwrap());
        let mut buffer = simulator.device().allocate(24).unwrap();
        streams[0].upload(&[0; 24], &mut buffer, 0).and_then(|()| streams[0].synchronize()).unwrap();
        let mut accepted = Vec::<(usize, usize, bool)>::new();
        let mut before = [0_u64; 3];
        for _ in 0..40 {
            let stream = random.usize(..3);
            let other = random.usize(..3);
            if random.bool() {
                streams[stream].wait(&streams[other].record().unwrap()).unwrap();
                before[stream] |= before[other];
            }
            let start = random.usize(..18);
            let length = random.usize(1..7);
            let writes = random.bool();
            let collides = |(index, &(from, to, wrote)): (usize, &(usize, usize, bool))| {
                before[stream] >> index & 1 == 0 && from < start + length && start < to && (writes || wrote)
            };
            let expected = accepted.iter().enumerate().any(collides);
            let work = Work::new("access", |_, _| ());
            let bytes = buffer.slice_mut(start..start + length).unwrap();
            let outcome = streams[stream].launch(if writes { work.writes(bytes) } else { work.reads(bytes) });
            assert_eq!(matches!(outcome, Err(Error::Fault(Fault::Race { .. }))), expected, "seed {seed}");
            races += usize::from(expected);
            if outcome.is_ok() {
                before[stream] |= 1 << accepted.len();
                accepted.push((start, start + length, writes));
            }
        }
    }
    assert!((500..7000).contains(&races), "{races}");
}

#[test]
fn injected_failures_strike_once() {
    let simulator = Simulator::new(0);
    let device = simulator.device();
    let stream = simulator.device().create_stream().unwrap();
    simulator.inject(Call::Allocate, Some(1));
    assert_eq!([(); 3].map(|()| matches!(device.allocate(1), Err(Error::OutOfMemory { .. }))), [false, true, false]);
    simulator.inject(Call::Launch, Some(0));
    assert_eq!([(); 2].map(|()| stream.launch(Work::new("idle", |_, _| ())).is_ok()), [false, true]);
}

#[test]
fn pinned_copies_do_not_block_until_their_bytes_are_wanted() {
    for device in [Place::Cpu, Place::Sim].map(|place| Device::open(place).unwrap()) {
        let streams = [(); 2].map(|()| device.create_stream().unwrap());
        let mut source = device.allocate_pinned(3).unwrap();
        let mut target = device.allocate_pinned(2).unwrap();
        let mut buffer = device.allocate(4).unwrap();
        source.bytes_mut().unwrap().copy_from_slice(b"oar");
        source.upload(&streams[0], &mut buffer, 1).unwrap();
        streams[1].wait(&streams[0].record().unwrap()).unwrap();
        target.download(&streams[1], &buffer, 2).unwrap();
        assert!(Simulator::of(&device).is_none_or(|simulator| simulator.statistics().queued == 2));
        assert_eq!(target.bytes_mut().unwrap(), b"ar");
    }
}

#[test]
fn another_devices_buffer_is_refused() {
    let stream = Simulator::new(0).device().create_stream().unwrap();
    for place in [Place::Cpu, Place::Sim] {
        let mut buffer = Device::open(place).unwrap().allocate(1).unwrap();
        assert!(matches!(stream.upload(&[0], &mut buffer, 0), Err(Error::WrongDevice { .. })));
    }
    let mut buffer = stream.device().allocate(1).unwrap();
    stream.upload(&[7], &mut buffer, 0).unwrap();
    assert_eq!(contents(&stream, &buffer), [7]);
}
