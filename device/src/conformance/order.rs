//! Rules of what runs after what.
//!
//! A missing order shows only if the earlier work is late. On a device that defers its work until it is wanted, it is
//! late anyway. On one with threads, it is [held back](hold_back).

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use super::{Outcome, buffer_of, expect, expect_bytes, require};
use crate::{Device, Stream, Work};

/// How long work is held back. It is a judgement: several of a scheduler's time slices, so that other threads get on.
const DELAY: Duration = Duration::from_millis(25);
/// How long a poll may go on saying no, when the work that it waits for takes only [`DELAY`].
const PATIENCE: Duration = Duration::from_secs(20);
/// How long a loop sleeps between two polls.
const POLL_INTERVAL: Duration = Duration::from_micros(100);
/// How long the work takes that is timed: long beside any clock's steps.
const TIMED_WORK: Duration = Duration::from_millis(4);

/// Says whether a piece of work has ended.
pub struct Progress(Arc<AtomicBool>);

impl Progress {
    fn has_ended(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }
}

/// Queues work that is slow if it runs on another thread than this one.
pub fn hold_back(stream: &Stream) -> Outcome<Progress> {
    let has_ended = Arc::new(AtomicBool::new(false));
    let progress = Progress(has_ended.clone());
    let launcher = thread::current().id();
    stream.launch(Work::new("a delay", move |_, _| {
        if thread::current().id() != launcher {
            thread::sleep(DELAY);
        }
        has_ended.store(true, Ordering::Release);
    }))?;
    Ok(progress)
}

pub fn synchronization(device: &Device) -> Outcome {
    let stream = device.create_stream()?;
    stream.synchronize()?;
    let progress = hold_back(&stream)?;
    stream.synchronize()?;
    require(progress.has_ended(), "work had not ended when the synchronisation returned")
}

pub fn within_a_stream(device: &Device) -> Outcome {
    let stream = device.create_stream()?;
    let log = Arc::new(Mutex::new(Vec::new()));
    hold_back(&stream)?;
    for number in 0..8 {
        let log = log.clone();
        stream.launch(Work::new("a note", move |_, _| log.lock().expect("no note panics").push(number)))?;
    }
    stream.synchronize()?;
    let order = log.lock().expect("no note panics");
    expect("numbered work", &order[..], &[0, 1, 2, 3, 4, 5, 6, 7])
}

pub fn polls(device: &Device) -> Outcome {
    let stream = device.create_stream()?;
    let mut buffer = buffer_of(&stream, &[0; 2])?;
    for names_memory in [false, true] {
        let progress = hold_back(&stream)?;
        let value = 1 + u8::from(names_memory);
        stream.fill(&mut buffer, value)?;
        let event = stream.record()?;
        let is_complete = || if names_memory { event.is_done_with(buffer.addresses()) } else { event.is_complete() };
        let start = Instant::now();
        while !is_complete() {
            require(start.elapsed() < PATIENCE, "an event was polled for 20 seconds, and never became complete")?;
            thread::sleep(POLL_INTERVAL);
        }
        require(progress.has_ended(), "an event was complete before its work had ended")?;
        expect_bytes("a download after a poll", &device.create_stream()?, &buffer, &[value; 2])?;
        event.synchronize()?;
        require(event.is_complete(), "an event was not complete after a synchronisation")?;
    }
    Ok(())
}

/// A value passes along three streams, each of which waits only for the one before.
pub fn waits(device: &Device) -> Outcome {
    let first = device.create_stream()?;
    let second = device.create_stream()?;
    let third = device.create_stream()?;
    let mut buffer = buffer_of(&first, &[0; 3])?;
    hold_back(&first)?;
    first.fill(buffer.slice_mut(0..1)?, 5)?;
    second.wait(&first.record()?)?;
    second.copy_within(&mut buffer, 0..1, 1)?;
    third.wait(&second.record()?)?;
    third.copy_within(&mut buffer, 1..2, 2)?;
    expect_bytes("work behind two waits", &third, &buffer, &[5; 3])?;

    // An event that is complete already, or that has no work before it, holds nothing back for ever.
    third.wait(&first.record()?)?;
    third.wait(&device.create_stream()?.record()?)?;
    Ok(third.synchronize()?)
}

pub fn dropped_streams(device: &Device) -> Outcome {
    let dropped = device.create_stream()?;
    let kept = device.create_stream()?;
    let mut buffer = buffer_of(&kept, &[0; 2])?;
    hold_back(&dropped)?;
    dropped.fill(&mut buffer, 6)?;
    let event = dropped.record()?;
    drop(dropped);
    kept.wait(&event)?;
    drop(event);
    expect_bytes("the work of a dropped stream", &kept, &buffer, &[6; 2])
}

pub fn forks(device: &Device) -> Outcome {
    let main = device.create_stream()?;
    let sides = [device.create_stream()?, device.create_stream()?];
    let mut buffer = buffer_of(&main, &[0; 3])?;
    hold_back(&main)?;
    main.fill(buffer.slice_mut(0..1)?, 4)?;
    let fork = main.fork(&sides)?;
    for lane in 1..=sides.len() {
        fork.lane(lane).copy_within(&mut buffer, 0..1, lane)?;
    }
    drop(fork);
    expect_bytes("work on side streams", &main, &buffer, &[4; 3])
}

pub fn timing(device: &Device) -> Outcome {
    let stream = device.create_stream()?;
    let began = Instant::now();
    let start = stream.record_timed()?;
    stream.launch(Work::new("a pause", |_, _| thread::sleep(TIMED_WORK)))?;
    let end = stream.record_timed()?;
    let time = end.since(&start)?;
    // A device's clock is not the host's, so only a gross error counts.
    require(time >= TIMED_WORK / 2, "the time is much shorter than the work between the events took")?;
    require(time <= began.elapsed() * 2, "the time is much longer than the host waited")?;
    expect("the time back to an earlier event", &start.since(&end)?, &Duration::ZERO)
}
