//! `cargo xtask arm`: the libraries' tests for 64-bit Arm under emulation, built by the oldest supported Rust.

use crate::systems::oldest_cargo;
use crate::tools::{Result, command, run};

const TARGET: &str = "aarch64-unknown-linux-gnu";
const LINKER: &str = "aarch64-linux-gnu-gcc";
const EMULATOR: &str = "qemu-aarch64";
/// These would need libraries for Arm, or emulation of the programs that they start.
const LEFT_OUT: [&str; 4] = ["oarlock-cli", "oarlock-python", "oarlock-fuzz", "xtask"];

pub fn test(arguments: &[&str]) -> Result<()> {
    if let Some(missing) = [EMULATOR, LINKER].into_iter().find(|tool| command(tool).arg("--version").output().is_err())
    {
        let packages = "qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross";
        return Err(format!("{missing} is not on the path; on Debian, install {packages}").into());
    }
    let mut tests = oldest_cargo(&[TARGET])?;
    tests.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", LINKER);
    tests.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", format!("{EMULATOR} -L /usr/aarch64-linux-gnu"));
    tests.args(["test", "--target", TARGET, "--tests", "--no-fail-fast", "--workspace"]);
    run(tests.args(LEFT_OUT.map(|package| format!("--exclude={package}"))).arg("--").args(arguments))
}
