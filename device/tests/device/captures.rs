//! What the simulated device allows in a capture.

#![allow(unsafe_code)]

use oarlock_device::sim::{Fault, Simulator};
use oarlock_device::{Buffer, Error, Event, Stream, Work};

use crate::{SEEDS, contents, fill, increment};

#[test]
fn a_graph_over_two_streams_replays_on_another() {
    let simulator = Simulator::new(0);
    let [main, callers, sides @ ..] = [(); 3].map(|()| simulator.device().create_stream().unwrap());
    let mut buffer = simulator.device().allocate(1).unwrap();
    callers.upload(&[0], &mut buffer, 0).unwrap();
    let graph = main.capture(|| main.fork(&sides)?.lane(1).launch(increment(&mut buffer))).unwrap();
    // SAFETY: the buffer outlives the download.
    (0..3).for_each(|_| unsafe { callers.launch_graph(&graph) }.unwrap());
    assert_eq!(contents(&callers, &buffer), [3]);
}

/// Random launches and waits, judged by a table of what the first stream has waited for.
#[test]
fn exactly_the_captures_that_leave_a_stream_unjoined_are_refused() {
    let mut refused = 0;
    for seed in 0..SEEDS {
        let simulator = Simulator::new(seed);
        let mut random = fastrand::Rng::with_seed(seed);
        let streams = [(); 3].map(|()| simulator.device().create_stream().unwrap());
        // A bit for each launch, and for each stream's entry into the capture.
        let mut after = [Some(0_u64), None, None];
        let mut all = 0;
        let outcome = streams[0].capture(|| {
            for bit in (0..random.u32(..16)).map(|step| 1 << step) {
                let [stream, other] = [(); 2].map(|()| random.usize(..3));
                if random.u8(..4) == 0 {
                    let Some(own) = &mut after[stream] else { continue };
                    streams[stream].launch(Work::new("idle", |_, _| ()))?;
                    *own |= bit;
                    all |= bit;
                } else if let Some(theirs) = after[other] {
                    streams[stream].wait(&streams[other].record()?)?;
                    all |= if after[stream].is_none() { bit } else { 0 };
                    *after[stream].get_or_insert(bit) |= theirs;
                }
            }
            Ok::<_, Error>(())
        });
        let is_joined = after[0] == Some(all);
        assert_eq!(outcome.is_ok(), is_joined, "seed {seed}");
        assert_eq!(matches!(simulator.take_faults()[..], [Fault::Unjoined { stream: 1 | 2, .. }]), !is_joined);
        refused += u64::from(!is_joined);
        streams.iter().for_each(|stream| stream.synchronize().unwrap());
    }
    assert!((SEEDS / 5..SEEDS * 4 / 5).contains(&refused), "{refused}");
}

#[test]
fn a_forbidden_call_spoils_a_capture_on_every_seed_even_if_its_error_is_ignored() {
    struct Scene {
        main: Stream,
        earlier: Event,
        buffer: Option<Buffer>,
    }
    type Misdeed = fn(&mut Scene);
    let cases: [(&str, Misdeed); 7] = [
        ("an allocation", |scene| _ = scene.main.device().allocate(1)),
        ("an allocation", |scene| _ = scene.main.device().allocate_pinned(1)),
        ("freeing a buffer", |scene| scene.buffer = None),
        ("a synchronisation", |scene| _ = scene.earlier.synchronize()),
        ("a poll", |scene| _ = scene.earlier.is_complete()),
        ("a download", |scene| _ = scene.main.download(scene.buffer.as_ref().unwrap(), 0, &mut [0])),
        ("a copy to or from the host", |scene| _ = scene.main.upload(&[0], scene.buffer.as_mut().unwrap(), 0)),
    ];
    for seed in 0..SEEDS {
        for (call, misdeed) in cases {
            let simulator = Simulator::new(seed);
            let main = simulator.device().create_stream().unwrap();
            let buffer = Some(simulator.device().allocate(1).unwrap());
            let mut scene = Scene { main: main.clone(), earlier: main.record().unwrap(), buffer };
            let outcome = main.capture(|| {
                misdeed(&mut scene);
                Ok::<_, Error>(())
            });
            assert_eq!(outcome.unwrap_err().to_string(), format!("{call} is not allowed during a capture"));
            assert!(matches!(simulator.take_faults()[..], [Fault::ForbiddenInCapture { .. }]));
            assert!(simulator.device().allocate(1).is_ok());
        }
    }
}

#[test]
fn another_thread_may_allocate_during_a_capture() {
    let device = Simulator::new(0).device().clone();
    let allocate = || device.allocate(1).map(drop);
    let outcome = device.create_stream().unwrap().capture(|| std::thread::scope(|s| s.spawn(allocate).join().unwrap()));
    assert!(outcome.is_ok());
}

#[test]
fn bytes_that_a_graph_marks_dead_are_dead_after_each_launch() {
    let simulator = Simulator::new(0);
    let stream = simulator.device().create_stream().unwrap();
    let mut buffer = simulator.device().allocate(1).unwrap();
    stream.fill(&mut buffer, 1).unwrap();
    let graph = stream.capture(|| stream.launch(fill("kernel", &mut buffer, 2)).and(stream.mark_dead(&mut buffer)));
    assert_eq!(contents(&stream, &buffer), [1]);
    // SAFETY: the buffer outlives the synchronisation.
    unsafe { stream.launch_graph(&graph.unwrap()) }.unwrap();
    assert!(matches!(stream.download(&buffer, 0, &mut [0]), Err(Error::Fault(Fault::Dead { .. }))));
    stream.synchronize().unwrap();
}
