//! `cargo xtask arm`: the libraries' tests for 64-bit Arm under emulation, built by the oldest supported Rust.

use crate::tools::{Result, cargo_at, command, run, target};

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
    let version = concat!(env!("CARGO_PKG_RUST_VERSION"), ".0");
    let toolchain = target()?.join(format!("arm/rust-{version}"));
    if !toolchain.join("lib/rustlib").join(TARGET).exists() {
        let mut install = command("micromamba");
        install
            .args(["create", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"])
            .arg(&toolchain);
        run(install.args([format!("rust={version}"), format!("rust-std-{TARGET}={version}")]))?;
    }
    let mut tests = cargo_at(toolchain.join("bin/cargo"));
    tests.env("RUSTC", toolchain.join("bin/rustc")).env("CARGO_TARGET_DIR", target()?.join("arm/build"));
    tests.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", LINKER);
    tests.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", format!("{EMULATOR} -L /usr/aarch64-linux-gnu"));
    tests.args(["test", "--target", TARGET, "--tests", "--no-fail-fast", "--workspace"]);
    run(tests.args(LEFT_OUT.map(|package| format!("--exclude={package}"))).arg("--").args(arguments))
}
