//! Random programs give the same results however they are run. `PROPTEST_CASES` sets how many are tried.

mod control;
mod generator;
mod interpreter;
mod operations;
mod patterns;
mod pipelines;
mod streams;
mod views;

use oarlock_executor::{Executor, Mode, Options, TensorView, optimize};
use oarlock_ir::{Constant, DType, Program, verify};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use generator::{Case, cases};
use interpreter::{bytes, peak};

/// How far a float may be off, as a share of the largest in its tensor, or of 1 if that is larger.
const TOLERANCE: f32 = 1e-4;

fn run(executor: &Executor, program: &Program, feed: &[Constant]) -> Result<Vec<Constant>, TestCaseError> {
    let views =
        feed.iter().map(|tensor| TensorView::from_bytes(tensor.dtype(), tensor.shape(), bytes(tensor)).unwrap());
    let outputs = executor.run(program.inputs().iter().map(|input| &input.name).zip(views))?.into_tensors();
    Ok(outputs.iter().map(|out| Constant::from_bytes(out.dtype(), out.shape(), out.bytes()).unwrap()).collect())
}

/// With no tolerance, the bits must be the same.
fn compare(got: &[Constant], wanted: &[Constant], tolerance: Option<f32>, how: &str) -> Result<(), TestCaseError> {
    prop_assert_eq!(got.len(), wanted.len());
    for (output, (got, wanted)) in got.iter().zip(wanted).enumerate() {
        prop_assert!(got.ty() == wanted.ty(), "{how}: y{output} is {}, not {}", got.ty(), wanted.ty());
        if bytes(got) == bytes(wanted) {
            continue;
        }
        let dtype = got.dtype();
        let limit = tolerance.map(|share| f64::from(share * peak(wanted).max(1.0)));
        let [got, wanted] = [got, wanted].map(|tensor| bytes(tensor).chunks_exact(dtype.size()));
        for (index, (got, wanted)) in got.zip(wanted).enumerate().filter(|(_, (got, wanted))| got != wanted) {
            let [got, wanted] = [got, wanted].map(|bytes| dtype.read(bytes).to_f64());
            let is_close = dtype == DType::F32 && limit.is_some_and(|limit| (got - wanted).abs() <= limit);
            prop_assert!(is_close, "{how}: element {index} of y{output} is {got}, not {wanted}");
        }
    }
    Ok(())
}

fn check_runs(Case { program, feeds }: &Case, optimize: bool) -> Result<(), TestCaseError> {
    let mut first_results: [Option<Vec<Constant>>; 2] = [None, None];
    let ways = [(1, Mode::Trace, [0, 1, 0]), (2, Mode::Parallel, [1, 0, 1]), (3, Mode::Trace, [1, 1, 0])];
    for (threads, mode, order) in ways {
        let options = Options::default().optimize(optimize).threads(threads).mode(mode).seed(interpreter::SEED);
        let executor = Executor::new(program.clone(), options)?;
        for (call, feed) in order.into_iter().enumerate() {
            let how = format!("call {call} in {mode:?} mode on {threads} threads, with inputs {feed}");
            let got = run(&executor, program, &feeds[feed])
                .map_err(|error| TestCaseError::fail(format!("{how}: {error}")))?;
            match &first_results[feed] {
                Some(first) => compare(&got, first, None, &format!("{how}, against the first run"))?,
                None => compare(&got, &interpreter::run(program, &feeds[feed]).unwrap(), Some(TOLERANCE), &how)?,
            }
            first_results[feed].get_or_insert(got);
        }
    }
    Ok(())
}

fn check_text(program: &Program) -> Result<(), TestCaseError> {
    let folder = tempfile::tempdir()?;
    let text = program.to_string();
    program.save(folder.path().join("case.oar"))?;
    let opened = Program::open(folder.path().join("case.oar"))?;
    prop_assert_eq!(opened.to_string(), text);
    let constants = |program: &Program| {
        let values = program.instructions().flat_map(|instruction| instruction.results());
        let loaded = values.filter_map(|&value| Some(program.constant(value)?.load().unwrap()));
        loaded.collect::<Vec<_>>()
    };
    compare(&constants(&opened), &constants(program), None, "constants")
}

/// The same cases on every run, unless `PROPTEST_RNG_SEED` or `PROPTEST_CASES` asks for others.
fn config(cases: u32) -> ProptestConfig {
    let default = ProptestConfig::default();
    let rng_seed = if default.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { default.rng_seed };
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..default }
}

proptest! {
    #![proptest_config(config(128))]

    #[test]
    fn a_planned_run_equals_the_interpreter(case in cases()) {
        check_runs(&case, false)?;
    }

    #[test]
    fn an_optimised_run_equals_the_interpreter(case in cases()) {
        check_runs(&case, true)?;
    }
}

proptest! {
    #![proptest_config(config(48))]

    #[test]
    fn passes_leave_a_valid_program_and_the_text_form_keeps_it(case in cases()) {
        let optimised = optimize(&case.program, &Options::default())?;
        verify(&optimised)?;
        check_text(&case.program)?;
        check_text(&optimised)?;
    }
}
