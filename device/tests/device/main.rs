//! The device layer, on the CPU and on the simulated device.

mod bindings;
mod cpu;
mod simulator;

use std::ops::Range;

use oarlock_device::Buffer;
use oarlock_device::sim::Work;

fn all_of(buffer: &Buffer) -> Range<usize> {
    buffer.address()..buffer.address() + buffer.len()
}

fn fill(name: &str, bytes: Range<usize>, value: u8) -> Work {
    Work::new(name, move |memory| memory.write(0).fill(value)).writes(bytes)
}

fn increment(buffer: &Buffer) -> Work {
    let add = Work::new("increment", |memory| memory.write(0).iter_mut().for_each(|byte| *byte = byte.wrapping_add(1)));
    add.reads(all_of(buffer)).writes(all_of(buffer))
}
