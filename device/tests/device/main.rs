//! The device layer: on the CPU, on the simulated device, and on back ends that the tests make.

mod backends;
mod bindings;
mod captures;
mod conformance;
mod cpu;
mod forks;
mod polls;
mod simulator;
mod work;

use oarlock_device::{Buffer, SliceMut, Stream, Work};

/// So many seeds stand for all of them.
const SEEDS: u64 = 200;

fn fill<'a>(name: &'static str, bytes: impl Into<SliceMut<'a>>, value: u8) -> Work<'a> {
    Work::new(name, move |_, outputs| outputs[0].fill(value)).writes(bytes)
}

fn increment<'a>(bytes: impl Into<SliceMut<'a>>) -> Work<'a> {
    let add = Work::new("increment", |_, outputs| outputs[0].iter_mut().for_each(|byte| *byte = byte.wrapping_add(1)));
    add.updates(bytes)
}

fn contents(stream: &Stream, buffer: &Buffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.len()];
    stream.download(buffer, 0, &mut bytes).unwrap();
    bytes
}
