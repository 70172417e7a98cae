//! Rules of allocation, and of the work that only moves bytes.

#![allow(unsafe_code)]

use super::order::hold_back;
use super::{Outcome, buffer_of, expect, expect_bytes, require};
use crate::range_lock::overlap;
use crate::{Buffer, Device, Error};

pub fn allocation(device: &Device) -> Outcome {
    let mut buffers = Vec::<Buffer>::new();
    for length in [0, 1, 1, 63, 65, 4096, 1 << 20] {
        let buffer = device.allocate(length)?;
        require(buffer.address().is_multiple_of(Buffer::ALIGNMENT), "a buffer is not aligned")?;
        let is_apart = buffers.iter().all(|other| !overlap(&other.addresses(), &buffer.addresses()));
        require(is_apart, "two buffers overlap")?;
        buffers.push(buffer);
    }
    let impossible = device.allocate(usize::MAX / 2);
    require(matches!(impossible, Err(Error::OutOfMemory { .. })), "an impossible size did not give `OutOfMemory`")
}

pub fn transfers(device: &Device) -> Outcome {
    let stream = device.create_stream()?;
    let mut buffer = buffer_of(&stream, &[1, 2, 3, 4, 5])?;
    expect_bytes("a round trip", &stream, &buffer, &[1, 2, 3, 4, 5])?;

    let mut source = [8, 9];
    hold_back(&stream)?;
    stream.upload(&source, &mut buffer, 2)?;
    std::hint::black_box(&mut source).fill(0);
    let mut part = [0; 4];
    stream.download(&buffer, 1, &mut part)?;
    expect("an upload whose source was then changed", &part, &[2, 8, 9, 5])?;

    // Longer than a driver is likely to stage in one piece.
    let long: Vec<u8> = (0..=250).collect::<Vec<u8>>().repeat(1200);
    let buffer = buffer_of(&stream, &long)?;
    let mut back = vec![0; long.len()];
    stream.download(&buffer, 0, &mut back)?;
    require(back == long, "a long round trip changed the bytes")
}

pub fn fills(device: &Device) -> Outcome {
    let stream = device.create_stream()?;
    let mut buffer = buffer_of(&stream, &[1; 7])?;
    stream.fill(buffer.slice_mut(1..6)?, 200)?;
    stream.fill(buffer.slice_mut(3..4)?, 0)?;
    stream.fill(buffer.slice_mut(7..)?, 5)?;
    expect_bytes("filling", &stream, &buffer, &[1, 200, 200, 0, 200, 200, 1])
}

pub fn copies(device: &Device) -> Outcome {
    let stream = device.create_stream()?;
    let source = buffer_of(&stream, &[1, 2, 3, 4, 5])?;
    let mut target = buffer_of(&stream, &[0; 8])?;
    stream.copy((&source, 1), (&mut target, 2), 3)?;
    expect_bytes("a copy between buffers", &stream, &target, &[0, 0, 2, 3, 4, 0, 0, 0])?;
    stream.copy_within(&mut target, 2..4, 5)?;
    expect_bytes("a copy within a buffer", &stream, &target, &[0, 0, 2, 3, 4, 2, 3, 0])?;
    stream.copy_within(&mut target, 2..6, 3)?;
    expect_bytes("a copy up over itself", &stream, &target, &[0, 0, 2, 2, 3, 4, 2, 0])?;
    stream.copy_within(&mut target, 3..8, 1)?;
    expect_bytes("a copy down over itself", &stream, &target, &[0, 2, 3, 4, 2, 0, 2, 0])
}

pub fn pinned(device: &Device) -> Outcome {
    let first = device.create_stream()?;
    let second = device.create_stream()?;
    let mut buffer = buffer_of(&first, &[7; 5])?;
    let mut source = device.allocate_pinned(3)?;
    let mut target = device.allocate_pinned(4)?;
    expect("new pinned memory", &*target.bytes_mut()?, &[0; 4])?;

    source.bytes_mut()?.copy_from_slice(&[1, 2, 3]);
    hold_back(&first)?;
    source.upload(&first, &mut buffer, 1)?;
    second.wait(&first.record()?)?;
    target.download(&second, &buffer, 1)?;
    source.bytes_mut()?.fill(0);
    expect("a round trip", &*target.bytes_mut()?, &[1, 2, 3, 7])
}

pub fn borrowing(device: &Device) -> Outcome {
    let stream = device.create_stream()?;
    let buffer = buffer_of(&stream, &[1; 4])?;
    // SAFETY: the bytes are the buffer's, which is used only on the same stream, and outlives its work.
    let mut middle = unsafe { device.borrow_memory(buffer.address() + 1, 2) };
    let filled = stream.fill(&mut middle, 2);
    stream.synchronize()?;
    filled?;
    drop(middle);
    expect_bytes("a fill of borrowed memory", &stream, &buffer, &[1, 2, 2, 1])?;

    let Some(raw) = device.any_backend().raw_stream(stream.opaque()) else { return Ok(()) };
    let mut buffer = buffer;
    // SAFETY: the stream is this device's, and is dropped last.
    let borrowed = unsafe { device.borrow_stream(raw) };
    hold_back(&borrowed)?;
    borrowed.fill(&mut buffer, 3)?;
    drop(borrowed);
    expect_bytes("a fill on a borrowed stream", &stream, &buffer, &[3; 4])
}
