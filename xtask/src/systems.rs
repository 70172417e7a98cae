//! `cargo xtask systems`: checks that the product compiles for Windows and macOS, with the oldest supported Rust.

use std::process::Command;

use crate::tools::{Result, cargo_at, command, run, target};

const TARGETS: [&str; 2] = ["x86_64-pc-windows-msvc", "aarch64-apple-darwin"];

/// The cargo of the oldest supported Rust, with the standard library of each of these targets. It comes from conda-forge.
pub fn oldest_cargo(targets: &[&str]) -> Result<Command> {
    let version = concat!(env!("CARGO_PKG_RUST_VERSION"), ".0");
    let folder = target()?.join("cross");
    let toolchain = folder.join(format!("rust-{version}"));
    if !targets.iter().all(|target| toolchain.join("lib/rustlib").join(target).exists()) {
        let mut install = command("micromamba");
        install.arg(if toolchain.exists() { "install" } else { "create" });
        install.args(["--yes", "--override-channels", "--channel", "conda-forge", "--prefix"]).arg(&toolchain);
        install.arg(format!("rust={version}"));
        run(install.args(targets.iter().map(|target| format!("rust-std-{target}={version}"))))?;
    }
    let mut cargo = cargo_at(toolchain.join("bin/cargo"));
    cargo.env("RUSTC", toolchain.join("bin/rustc")).env("CARGO_TARGET_DIR", folder.join("build"));
    Ok(cargo)
}

/// The hub is left out, since its TLS library needs a C compiler for the target. So is MPI, which needs its headers.
pub fn check() -> Result<()> {
    let mut check = oldest_cargo(&TARGETS)?;
    check.args(["check", "--package", "oarlock-cli", "--package", "oarlock-c"]);
    check.args(["--no-default-features", "--features", "oarlock-cli/cuda"]);
    check.args(TARGETS.map(|target| format!("--target={target}")));
    run(check.env("RUSTFLAGS", "-D warnings"))
}
