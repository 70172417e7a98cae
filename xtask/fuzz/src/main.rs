//! Feeds bytes to the target that `OARLOCK_FUZZ_TARGET` names. Any error is fine, and a panic is a finding.

#![cfg_attr(feature = "libfuzzer", no_main)]

#[cfg(feature = "libfuzzer")]
mod mutation;
mod targets;

use std::sync::LazyLock;

static TARGET: LazyLock<String> = LazyLock::new(|| std::env::var("OARLOCK_FUZZ_TARGET").unwrap_or_default());

#[cfg(feature = "libfuzzer")]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| targets::feed(&TARGET, bytes));

#[cfg(feature = "libfuzzer")]
libfuzzer_sys::fuzz_mutator!(|room: &mut [u8], length: usize, most: usize, seed: u32| {
    let random = &mut fastrand::Rng::with_seed(seed.into());
    let changed = match &TARGET[..] {
        _ if random.u8(..4) == 0 => None,
        "onnx" => mutation::of_message(&room[..length], random, 0),
        "text" | "paddle" => mutation::of_text(&room[..length], random),
        _ => None,
    };
    match changed.filter(|bytes| bytes.len() <= most) {
        Some(bytes) => {
            room[..bytes.len()].copy_from_slice(&bytes);
            bytes.len()
        }
        None => libfuzzer_sys::fuzzer_mutate(room, length, most),
    }
});

#[cfg(not(feature = "libfuzzer"))]
fn main() -> std::io::Result<()> {
    std::env::args_os().skip(1).try_for_each(|path| std::fs::read(path).map(|bytes| targets::feed(&TARGET, &bytes)))
}
