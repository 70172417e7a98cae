//! `cargo xtask valgrind`: the tests of `unsafe` code under Valgrind's memory checker.

use crate::tools::{Result, cargo, command, run};

/// Valgrind runs one thread at a time, so without fair turns a spinning worker would keep the others waiting.
const RUNNER: &str = "target.'cfg(all())'.runner='valgrind --quiet --error-exitcode=1 --fair-sched=yes'";

const SKIPPED: [&str; 10] = [
    // These repeat what other tests do, up to a million times.
    "ten_thousand",
    "a_million",
    "brute_force",
    "the_number_of_shapes",
    "a_failed_allocation_or_launch",
    "a_launch_that_fails",
    // These are slow, and test safe code or other processes.
    "rows::",
    "tasks::",
    "ranks::",
    // Valgrind itself rounds twice on the way from `i64` to `f32`.
    "floats_round_once",
];

/// `cases` is the number for each property test.
pub fn test(cases: &str) -> Result<()> {
    command("valgrind").arg("--version").output().map_err(|_| "valgrind is not on the path")?;
    let features = crate::mpi::features();
    let check = |targets: &[&str], tier: &str, filters: &[&str]| {
        let mut tests = cargo();
        // With the features of `cargo xtask test`, so that nothing is built again.
        tests.args(["test", "--workspace", "--config", RUNNER]).args(features).args(targets);
        tests.arg("--").args(filters).args(SKIPPED.map(|name| format!("--skip={name}")));
        run(tests.env("PROPTEST_CASES", cases).env("OARLOCK_ISA", tier))
    };
    // The kernels' tests go through every tier themselves. Valgrind hides AVX-512 from them.
    check(&["--test=kernels"], "", &[])?;
    check(&["--test=device", "--test=runs"], "avx2", &[])?;
    let random_runs = ["equals_the_interpreter", "bits_of_a_serial_run"];
    ["portable", "avx2"].into_iter().try_for_each(|tier| check(&["--test=random"], tier, &random_runs))?;
    crate::c_library::test_under_valgrind()
}
