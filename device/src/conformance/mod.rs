//! A test suite for [back ends](crate::Backend), which the CPU, the simulated device and CUDA pass too.
//!
//! ```
//! use oarlock_device::{Device, Place, conformance};
//!
//! conformance::check(&Device::open(Place::Sim)?)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod memory;
mod order;
mod work;

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::job::describe_panic;
use crate::{Buffer, Device, Place, Stream};

/// A promise that a device did not keep.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place} breaks the rule that {rule}: {cause}")]
#[non_exhaustive]
pub struct Violation {
    /// The device.
    pub place: Place,
    /// What should hold, such as "a stream waits for an event".
    pub rule: &'static str,
    /// What was seen instead.
    pub cause: String,
}

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

struct Rule {
    text: &'static str,
    check: fn(&Device) -> Outcome,
}

/// Each relies only on those before it, so the first that fails is the one to mend. The last three lend a device memory
/// that it could misuse if it broke an earlier one.
const RULES: &[Rule] = &[
    Rule { text: "buffers are aligned and apart", check: memory::allocation },
    Rule { text: "a synchronisation waits for the work", check: order::synchronization },
    Rule { text: "a stream's work runs in order", check: order::within_a_stream },
    Rule { text: "a download gives what was uploaded", check: memory::transfers },
    Rule { text: "a fill sets its range and no more", check: memory::fills },
    Rule { text: "a copy moves its range and no more", check: memory::copies },
    Rule { text: "work is given its inputs and outputs", check: work::ranges },
    Rule { text: "work that fails is reported once", check: work::failures },
    Rule { text: "a poll says complete when the work has ended, and no sooner", check: order::polls },
    Rule { text: "a stream waits for an event", check: order::waits },
    Rule { text: "work and events outlive their stream", check: order::dropped_streams },
    Rule { text: "a fork's streams start after the main one, and are joined to it", check: order::forks },
    Rule { text: "threads can use their own streams at once", check: work::threads },
    Rule { text: "events are timed", check: order::timing },
    Rule { text: "pinned copies are ordered like any work", check: memory::pinned },
    Rule { text: "borrowed memory and streams stay their owner's", check: memory::borrowing },
    Rule { text: "a graph replays what was captured", check: work::graphs },
];

/// Checks that a device keeps the promises of [`Backend`](crate::Backend), and gives the first that it breaks. What a
/// back end need not have, such as graphs, is checked if it has it. Nothing else may use the device meanwhile.
///
/// To show a missing wait, it holds work that runs on another thread back for a moment. So it takes a few tenths of a
/// second on a device with threads. A busy machine can make it miss a mistake, but never makes it report one.
pub fn check(device: &Device) -> Result<(), Violation> {
    for rule in RULES {
        let cause = match catch_unwind(AssertUnwindSafe(|| (rule.check)(device))) {
            Ok(Ok(())) => continue,
            Ok(Err(error)) => error.to_string(),
            Err(panic) => describe_panic(&*panic),
        };
        return Err(Violation { place: device.place(), rule: rule.text, cause });
    }
    Ok(())
}

fn require(holds: bool, otherwise: &str) -> Outcome {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

fn expect<T: PartialEq + Debug + ?Sized>(what: &str, found: &T, wanted: &T) -> Outcome {
    if found == wanted { Ok(()) } else { Err(format!("{what} gave {found:?}, and not {wanted:?}").into()) }
}

/// Fails unless a buffer holds these bytes after the stream's work.
fn expect_bytes(what: &str, stream: &Stream, buffer: &Buffer, wanted: &[u8]) -> Outcome {
    let mut found = vec![0; buffer.len()];
    stream.download(buffer, 0, &mut found)?;
    expect(what, &found[..], wanted)
}

/// A buffer that holds these bytes, for work on any stream.
fn buffer_of(stream: &Stream, bytes: &[u8]) -> Outcome<Buffer> {
    let mut buffer = stream.device().allocate(bytes.len())?;
    stream.upload(bytes, &mut buffer, 0)?;
    stream.synchronize()?;
    Ok(buffer)
}
