//! `cargo xtask fuzz`: libFuzzer on each parser, and on running what loads.

use std::fs;

use crate::tools::{Result, cargo, command, python, run, target};

const TARGETS: [&str; 5] = ["text", "onnx", "paddle", "arrays", "csv"];
const COVERAGE: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=3 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";

/// The arguments are targets, by default all, and the minutes for each, by default 15.
pub fn fuzz(arguments: &[&str]) -> Result<()> {
    let (targets, rest): (Vec<&str>, Vec<&str>) = arguments.iter().partition(|argument| TARGETS.contains(argument));
    let minutes = match rest[..] {
        [] => Some(15),
        [number] => number.parse::<u32>().ok().filter(|minutes| (1..10_000).contains(minutes)),
        _ => None,
    };
    let minutes = minutes.ok_or(format!("fuzz takes a number of minutes, and any of {}", TARGETS.join(", ")))?;
    // With a target named, build scripts and macros are built without the flags.
    let host = String::from_utf8(command("rustc").arg("--print=host-tuple").output()?.stdout)?;
    let build = ["build", "--package", "oarlock-fuzz", "--features", "libfuzzer", "--profile", "fuzz"];
    run(cargo().args(build).args(["--target", host.trim()]).env("RUSTFLAGS", COVERAGE))?;
    let fuzzer = target()?.join(host.trim()).join("fuzz/oarlock-fuzz");
    let mut findings = Vec::new();
    for &name in if targets.is_empty() { &TARGETS[..] } else { &targets } {
        let folder = target()?.join("fuzzing").join(name);
        run(python()?.arg("xtask/python/conformance/seeds.py").arg(name).arg(folder.join("corpus")))?;
        if folder.join("findings").exists() {
            fs::remove_dir_all(folder.join("findings"))?;
        }
        fs::create_dir(folder.join("findings"))?;
        let mut fuzz = command(&fuzzer);
        fuzz.current_dir(&folder).env("OARLOCK_FUZZ_TARGET", name).arg(format!("-max_total_time={}", 60 * minutes));
        fuzz.args(["-fork=1", "-ignore_crashes=1", "-timeout=10", "-max_len=16384", "-close_fd_mask=3"]);
        // Its status is that of its last child, and the files say more.
        _ = run(fuzz.args(["-artifact_prefix=findings/", "corpus"]));
        for finding in folder.join("findings").read_dir()? {
            findings.push(finding?.path().display().to_string());
        }
    }
    if findings.is_empty() {
        return Ok(());
    }
    let replay = format!("OARLOCK_FUZZ_TARGET=TARGET {} FILE", fuzzer.display());
    Err(format!("these inputs fail; replay one with `{replay}`\n  {}", findings.join("\n  ")).into())
}
