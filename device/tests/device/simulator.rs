//! What the simulated device reports, and what it lets pass.

#![allow(unsafe_code)]

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use oarlock_device::sim::{Call, Fault, Simulator, Work};
use oarlock_device::{Device, Error, Place};

use crate::{all_of, fill, increment};

#[test]
fn work_is_deferred_and_its_order_follows_the_seed() {
    let order = |seed| {
        let simulator = Simulator::new(seed);
        let log = Arc::new(Mutex::new(Vec::new()));
        let streams = [(); 2].map(|()| simulator.device().create_stream().unwrap());
        for (number, log) in (0..8).map(|number| (number, log.clone())) {
            simulator
                .launch(&streams[number % 2], Work::new("log", move |_| log.lock().unwrap().push(number)))
                .unwrap();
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
    let buffer = simulator.device().allocate(8).unwrap();
    let start = buffer.address();
    let launch = |work| simulator.launch(&stream, work).map_err(|error| error.to_string());
    launch(fill("half", start..start + 4, 1)).unwrap();
    assert_eq!(launch(increment(&buffer)).unwrap_err(), "increment reads unwritten memory, at offset 4 of its buffer");
    assert_eq!(launch(fill("long", start..start + 9, 1)).unwrap_err(), "long reaches outside its buffer");
    drop(buffer);
    let freed = stream.synchronize().unwrap_err().to_string();
    assert_eq!(freed, "use after free: a buffer was freed while half may still be using it");
    let stale = launch(fill("late", start..start + 4, 1)).unwrap_err();
    assert_eq!(stale, "use after free: late uses a buffer that was freed after half");
    assert_eq!(simulator.take_faults().len(), 4);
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
            let work = Work::new("access", |_| ());
            let bytes = buffer.address() + start..buffer.address() + start + length;
            let outcome =
                simulator.launch(&streams[stream], if writes { work.writes(bytes) } else { work.reads(bytes) });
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
fn a_panic_in_work_is_a_fault_and_leaves_no_download_queued() {
    let simulator = Simulator::new(0);
    let stream = simulator.device().create_stream().unwrap();
    let buffer = simulator.device().allocate(1).unwrap();
    simulator.launch(&stream, Work::new("bad", |_| panic!("planted")).writes(all_of(&buffer))).unwrap();
    assert_eq!(stream.download(&buffer, 0, &mut [0]).unwrap_err().to_string(), "bad panicked");
    assert_eq!(simulator.statistics().queued, 0);
}

#[test]
fn injected_failures_strike_once() {
    let simulator = Simulator::new(0);
    let device = simulator.device();
    let stream = simulator.device().create_stream().unwrap();
    simulator.inject(Call::Allocate, Some(1));
    assert_eq!([(); 3].map(|()| matches!(device.allocate(1), Err(Error::OutOfMemory { .. }))), [false, true, false]);
    simulator.inject(Call::Launch, Some(0));
    assert_eq!([(); 2].map(|()| simulator.launch(&stream, Work::new("idle", |_| ())).is_ok()), [false, true]);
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
fn a_graph_over_two_streams_replays_on_another_and_a_missing_join_is_a_race() {
    for joins in [true, false] {
        let simulator = Simulator::new(0);
        let [main, side, callers] = [(); 3].map(|()| simulator.device().create_stream().unwrap());
        let mut buffer = simulator.device().allocate(1).unwrap();
        callers.upload(&[0], &mut buffer, 0).unwrap();
        let graph = main.capture(|| {
            side.wait(&main.record()?)?;
            simulator.launch(&side, increment(&buffer))?;
            if joins { main.wait(&side.record()?) } else { Ok(()) }
        });
        let graph = graph.unwrap();
        let mut byte = [0];
        // SAFETY: the buffer is still alive.
        (0..3).for_each(|_| unsafe { callers.launch_graph(&graph) }.unwrap());
        let outcome = callers.download(&buffer, 0, &mut byte);
        assert_eq!((outcome.is_ok(), byte), if joins { (true, [3]) } else { (false, [0]) });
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
    let stream = stream;
    stream.upload(&[0], &mut buffer, 0).unwrap();
    Simulator::of(stream.device()).unwrap().launch(&stream, fill("own", all_of(&buffer), 1)).unwrap();
}
