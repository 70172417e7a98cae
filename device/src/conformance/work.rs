//! Rules of the user's own work: launched, from threads, and in graphs.

#![allow(unsafe_code)]

use std::thread;

use super::{Outcome, buffer_of, expect_bytes, require};
use crate::{Buffer, Device, Error, Work};

/// Adds two inputs, byte by byte.
fn add<'a>() -> Work<'a> {
    Work::new("an addition", |inputs, outputs| {
        for (index, sum) in outputs[0].iter_mut().enumerate() {
            *sum = inputs[0][index].wrapping_add(inputs[1][index]);
        }
    })
}

pub fn ranges(device: &Device) -> Outcome {
    let stream = device.create_stream()?;
    let weights = buffer_of(&stream, &[10, 20])?;
    let mut buffer = buffer_of(&stream, &[1, 2, 0, 0, 7, 7])?;

    let arena = buffer.slice_mut(..)?;
    stream.launch(add().reads(arena.slice(0..2)?).reads(&weights).writes(arena.slice(2..4)?))?;
    expect_bytes("work on several ranges of one buffer", &stream, &buffer, &[1, 2, 11, 22, 7, 7])?;

    let arena = buffer.slice_mut(..)?;
    let uneven = Work::new("uneven work", |inputs, outputs| {
        outputs[0][1] += inputs[0].len() as u8 + 1;
        outputs[1][0] = (outputs[1].as_ptr().addr() % Buffer::ALIGNMENT) as u8;
    });
    stream.launch(uneven.reads(arena.slice(6..)?).updates(arena.slice(0..2)?).writes(arena.slice(4..6)?))?;
    expect_bytes("work in place, and on part of an output", &stream, &buffer, &[1, 3, 11, 22, 4, 7])?;

    let arena = buffer.slice_mut(..)?;
    stream.launch(add().reads(arena.slice(0..3)?).reads(arena.slice(1..4)?).writes(arena.slice(1..4)?))?;
    expect_bytes("work whose inputs overlap its output", &stream, &buffer, &[1, 4, 14, 33, 4, 7])
}

pub fn failures(device: &Device) -> Outcome {
    let stream = device.create_stream()?;
    let mut buffer = buffer_of(&stream, &[0])?;
    let launched = stream.launch(Work::fallible("bad work", |_, _| Err("planted".into())));
    let outcome = launched.and_then(|()| stream.synchronize());
    require(matches!(outcome, Err(Error::WorkFailed { .. })), "neither the launch nor the synchronisation said so")?;
    stream.fill(&mut buffer, 1)?;
    expect_bytes("work after a failure", &stream, &buffer, &[1])
}

/// Each thread adds a shared input to its own part of one arena, again and again.
pub fn threads(device: &Device) -> Outcome {
    const ROUNDS: u8 = 10;
    let stream = device.create_stream()?;
    let shared = buffer_of(&stream, &[1, 2])?;
    let mut buffer = buffer_of(&stream, &[0, 0, 1, 1, 2, 2])?;
    let arena = buffer.slice_mut(..)?;
    let accumulate = |offset: usize| -> Outcome {
        let stream = device.create_stream()?;
        let own = arena.slice(offset..offset + 2)?;
        for _ in 0..ROUNDS {
            stream.launch(add().reads(own).reads(&shared).writes(own))?;
        }
        Ok(stream.synchronize()?)
    };
    thread::scope(|scope| {
        let threads = [0, 2, 4].map(|offset| scope.spawn(move || accumulate(offset)));
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })?;
    expect_bytes("work from three threads", &stream, &buffer, &[10, 20, 11, 21, 12, 22])
}

/// The graph moves each byte one place up, on two streams, and clears the first.
pub fn graphs(device: &Device) -> Outcome {
    let main = device.create_stream()?;
    let sides = [device.create_stream()?];
    let other = device.create_stream()?;
    let mut buffer = buffer_of(&main, &[1, 2, 3])?;
    let captured = main.capture(|| {
        let fork = main.fork(&sides)?;
        fork.lane(1).copy_within(&mut buffer, 1..2, 2)?;
        fork.join()?;
        main.copy_within(&mut buffer, 0..1, 1)?;
        main.fill(buffer.slice_mut(0..1)?, 0)
    });
    let graph = match captured {
        Err(Error::Unsupported { .. }) => return Ok(()),
        captured => captured?,
    };
    expect_bytes("a capture that was not launched", &main, &buffer, &[1, 2, 3])?;
    // SAFETY: the download below waits for the graph, and the buffer outlives it.
    unsafe { other.launch_graph(&graph) }?;
    expect_bytes("a graph", &other, &buffer, &[0, 1, 2])?;
    // SAFETY: the download below waits for the graph, and the buffer outlives it.
    unsafe { main.launch_graph(&graph) }?;
    drop(graph);
    expect_bytes("a graph that was dropped while it was queued", &main, &buffer, &[0, 0, 1])
}
