//! Launching the user's own work, and what is refused.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};

use oarlock_device::{ContextPool, Device, Error, NativeCall, Place, SliceMut, Work};

use crate::backends::lazy::{Flaw, Lazy};
use crate::backends::remote::{RAW_STREAM, Remote};
use crate::backends::workers::Workers;
use crate::{contents, fill, increment};

fn every_device() -> [Device; 4] {
    [Device::open(Place::Cpu), Device::open(Place::Sim), Device::new(Workers), Device::new(Remote::default())]
        .map(Result::unwrap)
}

/// Random ranges of one arena, which overlap in every way, against the same work on a plain array.
#[test]
fn random_work_on_one_arena_gives_the_same_bytes_on_every_device() {
    const SIZE: usize = 24;
    fn mix(inputs: &[&[u8]], output: &mut [u8]) {
        for (index, byte) in output.iter_mut().enumerate() {
            let read = inputs.iter().filter_map(|input| input.iter().rev().nth(index));
            *byte = read.fold(byte.wrapping_mul(3), |sum, &term| sum.wrapping_add(term));
        }
    }
    for device in every_device() {
        let mut random = fastrand::Rng::with_seed(1);
        let stream = device.create_stream().unwrap();
        let mut buffer = device.allocate(SIZE).unwrap();
        let mut wanted: Vec<u8> = (1..=SIZE as u8).collect();
        stream.upload(&wanted, &mut buffer, 0).unwrap();
        for _ in 0..300 {
            let [first, second, output] = [(); 3].map(|()| {
                let start = random.usize(..=SIZE);
                start..random.usize(start..=SIZE)
            });
            if random.bool() {
                let target = random.usize(..=SIZE - first.len());
                stream.copy_within(&mut buffer, first.clone(), target).unwrap();
                wanted.copy_within(first, target);
            } else {
                let arena = buffer.slice_mut(..).unwrap();
                let part = |range: &std::ops::Range<usize>| arena.slice(range.clone()).unwrap();
                let work = Work::new("mix", |inputs, outputs| mix(inputs, outputs[0]));
                stream.launch(work.reads(part(&first)).reads(part(&second)).updates(part(&output))).unwrap();
                let before = wanted.clone();
                mix(&[&before[first], &before[second]], &mut wanted[output]);
            }
            assert_eq!(contents(&stream, &buffer), wanted, "on {}", device.place());
        }
    }
}

#[test]
fn bad_ranges_are_refused_and_change_nothing() {
    for device in every_device() {
        let stream = device.create_stream().unwrap();
        let mut buffer = device.allocate(4).unwrap();
        let mut elsewhere = Device::open(Place::Sim).unwrap().allocate(4).unwrap();
        stream.fill(&mut buffer, 1).unwrap();
        let arena = buffer.slice_mut(..).unwrap();
        let twice = fill("twice", arena.slice(..3).unwrap(), 2).writes(arena.slice(2..).unwrap());
        assert_eq!(stream.launch(twice).unwrap_err().to_string(), "two outputs of twice overlap");
        assert!(matches!(stream.launch(fill("far", arena, 2).reads(&elsewhere)), Err(Error::WrongDevice { .. })));
        assert!(matches!(stream.fill(&mut elsewhere, 2), Err(Error::WrongDevice { .. })));
        assert!(matches!(stream.transfer(&elsewhere, arena), Err(Error::WrongDevice { .. })));
        assert_eq!(stream.transfer(&[2; 3][..], arena).unwrap_err().to_string(), "cannot copy 3 bytes into 4");
        assert!(matches!(arena.slice(2..=usize::MAX), Err(Error::OutOfRange { .. })));
        assert!(matches!(stream.copy_within(&mut buffer, 0..2, 3), Err(Error::OutOfRange { .. })));
        assert_eq!(contents(&stream, &buffer), [1; 4]);
    }
}

#[test]
fn a_panic_in_work_is_an_error_once() {
    for device in every_device() {
        let stream = device.create_stream().unwrap();
        let mut buffer = device.allocate(1).unwrap();
        let launched = stream.launch(Work::new("bad", |_, _| panic!("planted")).writes(&mut buffer));
        let outcome = launched.and_then(|()| stream.download(&buffer, 0, &mut [0]));
        assert_eq!(outcome.unwrap_err().to_string(), "bad failed: it panicked: planted");
        assert_eq!(stream.synchronize(), Ok(()));
    }
}

#[test]
fn a_drop_that_waits_does_not_swallow_a_failure() {
    let device = Device::new(Lazy::default()).unwrap();
    let stream = device.create_stream().unwrap();
    let mut buffer = device.allocate(1).unwrap();
    let pool = ContextPool::new(|_| Ok(()));
    stream.launch(Work::fallible("bad", |_, _| Err("planted".into()))).unwrap();
    pool.bind().switch(&stream).unwrap();
    drop(pool);
    device.allocate_pinned(1).unwrap().upload(&stream, &mut buffer, 0).unwrap();
    assert_eq!(stream.synchronize().unwrap_err().to_string(), "bad failed: planted");
}

#[test]
fn a_native_body_is_preferred_where_there_is_a_driver_and_refused_alone_where_there_is_none() {
    for device in every_device() {
        let stream = device.create_stream().unwrap();
        let mut buffer = device.allocate(3).unwrap();
        stream.fill(&mut buffer, 0).unwrap();
        let remote = device.backend::<Remote>();
        let native = |call: &NativeCall<'_>| {
            assert_eq!(call.stream, RAW_STREAM);
            remote.unwrap().with_bytes(call.outputs[0].addresses(), |bytes| bytes.fill(2));
            Ok(())
        };
        stream.launch(fill("both", buffer.slice_mut(1..).unwrap(), 1).with_native(native)).unwrap();
        assert_eq!(contents(&stream, &buffer), if remote.is_some() { [0, 2, 2] } else { [0, 1, 1] });

        let error = stream.launch(Work::native("kernel", |_| Err("planted".into()))).unwrap_err().to_string();
        let refusal = format!("{} has no driver for a native body to call", device.place());
        assert_eq!(error, if remote.is_some() { "kernel failed: planted" } else { &refusal });
    }
}

/// Each body waits for the other, so this ends only if they run at once.
#[test]
fn threads_run_work_at_once_on_a_shared_input_and_their_own_parts_of_the_callers_memory() {
    let meeting = Arc::new(Barrier::new(2));
    let input = [3_u8, 4];
    let mut results = [0_u8; 4];
    let all = SliceMut::from(&mut results[..]);
    std::thread::scope(|threads| {
        for offset in [0, 2] {
            let meeting = meeting.clone();
            let input = &input[..];
            threads.spawn(move || {
                let copy = Work::new("copy", move |inputs, outputs| {
                    meeting.wait();
                    outputs[0].copy_from_slice(inputs[0]);
                });
                let stream = Device::host().create_stream().unwrap();
                stream.launch(copy.reads(input).writes(all.slice(offset..offset + 2).unwrap())).unwrap();
            });
        }
    });
    assert_eq!(results, [3, 4, 3, 4]);
}

#[test]
fn bodies_on_the_same_bytes_never_run_at_once_even_with_no_wait() {
    for device in [Device::open(Place::Cpu).unwrap(), Device::new(Workers).unwrap()] {
        let mut buffer = device.allocate(1).unwrap();
        let counter = buffer.slice_mut(..).unwrap();
        let is_inside = Arc::new(AtomicBool::new(false));
        let count = || {
            let stream = device.create_stream().unwrap();
            for is_inside in std::iter::repeat_n(is_inside.clone(), 100) {
                let add = Work::new("add", move |_, outputs| {
                    assert!(!is_inside.swap(true, Ordering::SeqCst));
                    std::thread::yield_now();
                    outputs[0][0] += 1;
                    is_inside.store(false, Ordering::SeqCst);
                });
                stream.launch(add.updates(counter)).unwrap();
            }
            stream.synchronize().unwrap();
        };
        std::thread::scope(|threads| {
            threads.spawn(count);
            threads.spawn(count);
        });
        assert_eq!(contents(&device.create_stream().unwrap(), &buffer), [200]);
    }
}

#[test]
fn queued_work_keeps_a_dropped_buffers_memory() {
    let device = Device::new(Lazy::default()).unwrap();
    let stream = device.create_stream().unwrap();
    // Large enough to be unmapped when it is freed.
    let mut source = device.allocate_lasting(1 << 20).unwrap();
    let mut target = device.allocate(1).unwrap();
    stream.fill(&mut source, 9).unwrap();
    stream.copy((&source, 1000), (&mut target, 0), 1).unwrap();
    drop(source);
    assert_eq!(contents(&stream, &target), [9]);
}

#[test]
fn the_callers_memory_is_used_where_it_lies_and_is_not_freed() {
    let mut own = vec![1_u8, 2, 3];
    // SAFETY: the vector is not used until the buffer has been dropped.
    let mut buffer = unsafe { Device::host().borrow_memory(own.as_mut_ptr().expose_provenance() + 1, 2) };
    Device::host().create_stream().unwrap().launch(increment(&mut buffer)).unwrap();
    assert_eq!(buffer.host_bytes(), Some(&[3, 4][..]));
    drop(buffer);
    assert_eq!(own, [1, 3, 4]);
}

#[test]
fn a_custom_place_is_named_and_opened_only_by_its_back_end() {
    let device = Device::new(Workers).unwrap();
    assert_eq!(device.place().to_string(), "workers:0");
    assert_ne!(device, Device::new(Workers).unwrap());
    assert!(device.allocate(1).unwrap().host_bytes().is_none());
    let refusal = Device::open(device.place()).unwrap_err();
    assert_eq!(refusal.to_string(), "cannot open workers:0: give its back end to `Device::new`");
    let refusal = Device::new(Lazy { flaw: Some(Flaw::PosesAsTheCpu), ..Lazy::default() }).unwrap_err();
    assert_eq!(refusal.to_string(), "cannot open cpu: a back end of your own needs a `Place::Custom`");
}
