//! The words on the device in which a kernel records a fault: its kind, the launch's tag, and three details.

use oarlock_ir::DType;
use oarlock_ir::geometry::Appending;
use oarlock_kernels::Error;
use oarlock_kernels::reference::out_of_range;

/// The size of the flag.
pub const FLAG_BYTES: usize = 40;

/// The tag of the kernel that set a flag, and the error that the CPU's kernel gives. `None` if it is not set.
pub fn read_flag(flag: &[u8]) -> Option<(u64, Error)> {
    let [kind, tag, first, second, third]: [u64; 5] = bytemuck::pod_read_unaligned(flag.get(..FLAG_BYTES)?);
    // The kinds are those of `Fault` in prelude.cu.
    let error = match kind {
        0 => return None,
        1 => out_of_range(DType::I64, first as i64, second as usize, third as usize),
        2 => out_of_range(DType::U64, first as i64, second as usize, third as usize),
        3 => Error("an integer is divided by zero".into()),
        4 => Error(format!("{first} elements are not zero, but their count was given as {second}")),
        5 => Error("a window holds nothing but padding".into()),
        6 => misplaced(first as i64, Appending { held: second as usize, rows: 0, length: 0, ends: false }),
        7 => {
            let appending = Appending { held: usize::MAX, rows: second as usize, length: third as usize, ends: false };
            misplaced(first as i64, appending)
        }
        _ => overwritten(),
    };
    Some((tag, error))
}

/// The error of new rows that do not fit from `start` on.
fn misplaced(start: i64, appending: Appending) -> Error {
    appending.written(start).map_or_else(Error::from, |_| overwritten())
}

fn overwritten() -> Error {
    Error("the GPU's error flag was overwritten".into())
}
