//! Oarlock's chores: `cargo xtask test`, `lint` and `bench`.

mod arm;
mod bench;
mod bundle;
mod c_library;
mod cuda;
mod fuzz;
mod layers;
mod mpi;
mod packaging;
mod phases;
mod planning;
mod systems;
mod tools;
mod valgrind;
mod wheel;

use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};

use tools::{Result, cargo, python, run};

const USAGE: &str = "Usage: cargo xtask COMMAND

Commands:
  test         Run the tests that need only a Rust toolchain, and those of MPI if Open MPI is installed
  test --full  Also run ONNX's operator tests, compare real models with ONNX Runtime, and open the HTML report
               (Python, downloads and Chromium)
  test --c     Make the same calls on the C library and on ONNX Runtime's, and run a C++ client on both, as --full
               does too (Python, g++, micromamba and downloads)
  test --cuda  Run the CUDA tests on a stand-in for a GPU, as --full does too (Python, g++ and downloads)
  test --python [ARGUMENT...]
               Run pytest on the Python package, as --full does too (Python, g++ and a download)
  clients [NAME...]
               Run other people's programs on ONNX Runtime and through `oarlock exec`, and compare their results and
               times (Python, g++, Node, micromamba and downloads)
  decoders [PATTERN...]
               Export a tiny language model of each family, and compare its steps with ONNX Runtime's (Python and downloads)
  gpu [PART...]
               Run the CUDA `suite` and the `bench` beside PyTorch, on this machine's GPU
  gpu-bundle   Pack those two for a machine with no network or Rust toolchain. With --rehearse, pack them
               unoptimised, and run both from the archive on the stand-in (a `python3` with PyTorch)
  paddle [PATTERN...]
               Save small programs with Paddle, and compare results with Paddle Inference (Python and downloads)
  differential [COUNT [FIRST_SEED]]
               Compare random ONNX graphs with ONNX Runtime and ONNX's reference evaluator (Python)
  fuzz [TARGET...] [MINUTES]
               Fuzz `text`, `onnx`, `paddle`, `arrays` and `csv`, for 15 minutes each (Python and a C++ compiler)
  valgrind [CASES]
               Run the tests of `unsafe` code under Valgrind, with 12 cases of each property unless told otherwise
  valgrind --c Run only the C library's calls under it (Python, g++, micromamba and downloads)
  arm [ARGUMENT...]
               Run the libraries' tests for 64-bit Arm under QEMU, built by the oldest Rust that is supported
               (a cross compiler, micromamba and a download). It is slow: the arguments go to each test
               program, and PROPTEST_CASES sets the number of cases
  systems      Check that the libraries, the command and the C library compile for Windows and macOS
               (micromamba and a download)
  hosts        Run a pipeline over TCP between network namespaces, and break it in three ways
               (Linux, Open MPI, iproute2 and Python)
  packaging    Package the crates and the wheel, and install and depend on the last commit from outside the checkout
               (what `clients` needs)
  lint         Run rustfmt, clippy, rustdoc, ruff and mypy, and check the layers and the executor's phases (Python)
  bench [PART...]
               Measure, in a release build. By default, all of these parts:
                 planning  the scheduler and the collector on up to a million tasks
                 plans     lanes against trace order, and memory over many shapes
                 soak      ten minutes of good and bad calls from 8 threads, under a memory budget
                 scale     each kind of file at one size and at ten times that (Python and 3 GB of disk)
                 shapes    work whose shapes keep changing, beside ONNX Runtime (Python and downloads)
                 pipelines stages beside plain threads, and their memory (Python, downloads and Open MPI)
                 peers     ten workloads beside ONNX Runtime and OpenVINO (Python and downloads)
                 families  more kinds of model, 8-bit ones among them, beside the same peers (Python and downloads)
                 scaling   the most speed-up that plans allow on 16 and 64 threads (Python and downloads)
                 generation a decoder beside llama.cpp and onnxruntime-genai (Python, downloads and CMake)
                 python    the ten workloads from Python, and the cost of a call (Python and downloads)
                 operators every operator beside ONNX Runtime. Patterns after it pick rows by name (Python)";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["test"] => test(),
        ["test", "--full"] => test()
            .and_then(|()| run(cargo().args(["run", "--package", "own-runtime"])))
            .and_then(|()| cuda::test_on_stand_in())
            .and_then(|()| wheel::test(&[]))
            .and_then(|()| c_library::test_if_possible())
            .and_then(|()| test_against_onnx()),
        ["test", "--c"] => c_library::test(),
        ["test", "--cuda"] => cuda::test_on_stand_in().and_then(|()| wheel::test(&["-k", "test_cuda"])),
        ["test", "--python", ref arguments @ ..] => wheel::test(arguments),
        ["clients", ref names @ ..] => c_library::compare_clients(names),
        ["decoders", ref patterns @ ..] => test_decoders(patterns),
        ["gpu", ref parts @ ..] => bundle::run_on_gpu(parts),
        ["gpu-bundle"] => bundle::pack(false).map(drop),
        ["gpu-bundle", "--rehearse"] => bundle::rehearse(),
        ["paddle", ref patterns @ ..] => test_release("paddle_tests", patterns),
        ["differential", ref range @ ..] => test_release("differential", range),
        ["fuzz", ref arguments @ ..] => fuzz::fuzz(arguments),
        ["valgrind"] => valgrind::test("12"),
        ["valgrind", "--c"] => c_library::test_under_valgrind(),
        ["valgrind", cases] if cases.parse::<u32>().is_ok() => valgrind::test(cases),
        ["arm", ref arguments @ ..] => arm::test(arguments),
        ["systems"] => systems::check(),
        ["hosts"] => mpi::test_across_hosts(),
        ["packaging"] => packaging::check(),
        ["lint"] => lint(),
        ["bench", ref options @ ..] => bench::bench(options),
        ["help" | "--help" | "-h"] => {
            println!("{USAGE}");
            Ok(())
        }
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn test() -> Result<()> {
    run(cargo().args(["test", "--workspace"]).args(mpi::features()))
}

/// The scripts that CI runs. Long ones come first, so that both cores finish at about the same time.
const CONFORMANCE: [&str; 8] = [
    "models",
    "node_tests",
    "graph_tests",
    "microsoft_tests",
    "runtime_tests",
    "ml_tests",
    "quantized_tests",
    "report_tests",
];

/// Uses the command that `test` has just built. It checks every plan, and a release build would take minutes more.
fn test_against_onnx() -> Result<()> {
    let oarlock = tools::target()?.join(format!("debug/oarlock{}", std::env::consts::EXE_SUFFIX));
    let test = |script| run(python()?.arg(format!("xtask/python/conformance/{script}.py")).env("OARLOCK", &oarlock));
    let next = AtomicUsize::new(0);
    let take_turns = || {
        let mut scripts = std::iter::from_fn(|| CONFORMANCE.get(next.fetch_add(1, Ordering::Relaxed)));
        scripts.try_for_each(test).map_err(|error| error.to_string())
    };
    // Each script keeps only one core busy.
    std::thread::scope(|threads| {
        let beside = threads.spawn(take_turns);
        let own = take_turns();
        Ok(own.and(beside.join().expect("running a script does not panic"))?)
    })
}

fn test_decoders(patterns: &[&str]) -> Result<()> {
    run(wheel::python_with_release()?.arg("xtask/python/conformance/decoder_tests.py").args(patterns))
}

fn test_release(script: &str, arguments: &[&str]) -> Result<()> {
    let oarlock = tools::release_command()?;
    run(python()?.arg(format!("xtask/python/conformance/{script}.py")).args(arguments).env("OARLOCK", oarlock))
}

/// Every check runs even if an earlier one fails, so that one pass shows all there is to fix.
fn lint() -> Result<()> {
    /// It is a workspace of its own.
    const CHAT_EXAMPLE: &str = "--manifest-path=executor/examples/chat/Cargo.toml";
    let module = |arguments: &[&str]| run(python()?.arg("-m").args(arguments));
    let outcomes = [
        layers::check(),
        phases::check(),
        run(cargo().args(["fmt", "--all", "--check"])),
        run(cargo()
            .args(["clippy", "--workspace", "--all-targets"])
            .args(mpi::features())
            .args(["--", "-D", "warnings"])),
        run(cargo().args(["fmt", "--check", CHAT_EXAMPLE])),
        run(cargo()
            .args(["clippy", CHAT_EXAMPLE, "--target-dir"])
            .arg(tools::target()?)
            .args(["--", "-D", "warnings"])),
        run(cargo()
            .args(["doc", "--workspace", "--lib", "--no-deps", "--features", "oarlock-executor/ndarray"])
            .args(mpi::features())
            .env("RUSTDOCFLAGS", "-D warnings")),
        module(&["ruff", "format", "--check"]),
        module(&["ruff", "check"]),
        module(&["mypy"]),
    ];
    let failures: Vec<_> = outcomes.into_iter().filter_map(|outcome| Some(outcome.err()?.to_string())).collect();
    if failures.is_empty() { Ok(()) } else { Err(failures.join("\nerror: ").into()) }
}
