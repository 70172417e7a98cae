//! Random programs, over random cuts, places, credits and micro-batches, equal one whole run and leave nothing.

use std::sync::atomic::{AtomicIsize, Ordering::SeqCst};

use fastrand::Rng;
use oarlock_executor::device::sim::Simulator;
use oarlock_executor::pipeline::{Partition, Pipeline, PipelineOptions};
use oarlock_executor::{Error, ErrorKind, Executor, Options, Outputs, RunOptions, Scope, TensorView};
use oarlock_ir::{Constant, Instruction, Program};
use proptest::prelude::*;

use crate::generator::{Case, Generator, Size, generate};
use crate::interpreter::bytes;
use crate::{TOLERANCE, compare, run};

/// The rows under each set of inputs. No other axis is given these lengths.
const BATCH: Size = [6, 7];

fn with_batch(make: &Generator) -> Vec<Size> {
    let mut shape = Vec::from_iter((0..make.number(..4)).map(|_| make.some_size()));
    shape.insert(make.pick(&[0, make.number(..=shape.len())]), BATCH);
    shape
}

fn views<'a>(program: &'a Program, feed: &'a [Constant]) -> impl Iterator<Item = (&'a String, TensorView<'a>)> {
    let view = |tensor: &'a Constant| TensorView::from_bytes(tensor.dtype(), tensor.shape(), bytes(tensor)).unwrap();
    program.inputs().iter().map(|input| &input.name).zip(feed.iter().map(view))
}

fn constants(outputs: Outputs) -> Vec<Constant> {
    outputs.iter().map(|(_, out)| Constant::from_bytes(out.dtype(), out.shape(), out.bytes()).unwrap()).collect()
}

/// As many of the stages and named cuts that are drawn as the program has room for.
fn partition(
    Case { program, feeds }: &Case,
    micro_batches: usize,
    simulator: &Simulator,
    random: &mut Rng,
) -> Result<Partition, Error> {
    let common = Options::default().threads(random.usize(1..3)).optimize(random.bool());
    let mut options = PipelineOptions::new(common).micro_batches(micro_batches).credits(random.usize(1..4));
    for (input, (first, second)) in program.inputs().iter().zip(feeds[0].iter().zip(&feeds[1])) {
        let axis = first.shape().iter().zip(second.shape()).position(|(&first, &second)| [first, second] == BATCH);
        options = options.batch_axis(&input.name, axis);
    }
    let mut outcome = None;
    for stages in (1..=random.usize(2..6)).rev() {
        let mut options = options.clone().stages(stages);
        for stage in 0..stages {
            if random.bool() {
                options = options.stage(stage, |own| own.shared_device(simulator.device()).streams(random.usize(1..4)));
            }
        }
        if stages > 1 && random.bool() {
            options = options.cut_after(format!("step {}", random.usize(..4)));
        }
        match outcome.insert(Partition::new(program.clone(), options, views(program, &feeds[0]))) {
            Err(error)
                if ["cannot make", "cannot cut after"].iter().any(|start| error.to_string().starts_with(start)) => {}
            _ => break,
        }
    }
    outcome.unwrap()
}

fn is_refusal(error: &Error) -> bool {
    error.kind() == ErrorKind::Model && error.to_string().starts_with("cannot split the batch")
}

/// The number of stages, unless the batch cannot be split.
fn check(case: &Case, micro_batches: usize, random: &mut Rng) -> Result<Option<usize>, TestCaseError> {
    let Case { program, feeds } = case;
    let simulator = Simulator::new(random.u64(..));
    let pipeline = match partition(case, micro_batches, &simulator, random) {
        Err(error) if micro_batches > 1 && is_refusal(&error) => return Ok(None),
        partition => Pipeline::new(partition?)?,
    };
    let whole = Executor::new(program.clone(), Options::default().threads(1))?;
    let root = Scope::new();
    let _bystander = root.child();
    let options = RunOptions::default().scope(&root);
    let is_clean = || root.children() == 1 && pipeline.statistics().iter().all(|stage| stage.live_bytes == 0);

    let fuse = AtomicIsize::new(random.isize(0..12));
    let panics = random.bool();
    let saboteur = |_: &Instruction, _: &[TensorView<'_>]| match fuse.fetch_sub(1, SeqCst) {
        0 if panics => std::panic::resume_unwind(Box::new("planted")),
        0 => Err("planted".into()),
        _ => Ok(()),
    };
    let failure =
        pipeline.run_with(views(program, &feeds[0]), options.observer(&saboteur)).err().map(|error| error.to_string());
    prop_assert_eq!(failure.is_some(), fuse.load(SeqCst) < 0, "{:?}", failure);
    prop_assert!(
        failure.as_ref().is_none_or(|text| text.starts_with("stage ") && text.contains("planted")),
        "{failure:?}"
    );
    prop_assert!(is_clean());

    for (number, feed) in feeds.iter().enumerate() {
        match pipeline.run_with(views(program, feed), options) {
            Err(error) if number == 1 && micro_batches > 1 && is_refusal(&error) => {}
            got => {
                compare(&constants(got?), &run(&whole, program, feed)?, Some(TOLERANCE), &format!("inputs {number}"))?
            }
        }
        prop_assert!(is_clean());
    }
    let stages = pipeline.statistics().len();
    drop(pipeline);
    prop_assert_eq!((simulator.take_faults(), simulator.statistics().bytes), (vec![], 0));
    Ok(Some(stages))
}

/// Tries `count` cases, or `PROPTEST_CASES`, and gives the share that were run, and of those the share in several stages.
fn try_cases(count: u64, most_steps: usize, micro_batches: std::ops::Range<usize>) -> (f64, f64) {
    let count = std::env::var("PROPTEST_CASES").map_or(count, |count| count.parse().unwrap());
    let mut run = 0;
    let mut staged = 0;
    for seed in 0..count {
        let mut random = Rng::with_seed(seed);
        let steps = Vec::from_iter((0..random.usize(1..=most_steps)).map(|_| random.u64(..)));
        let Ok(case) = generate(random.u64(..), &steps, with_batch) else { continue };
        match check(&case, random.usize(micro_batches.clone()), &mut random) {
            Ok(stages) => {
                run += u32::from(stages.is_some());
                staged += u32::from(stages > Some(1));
            }
            Err(failure) => panic!("seed {seed}: {failure}{case:?}"),
        }
    }
    (f64::from(run) / count as f64, f64::from(staged) / f64::from(run))
}

#[test]
fn stages_give_what_one_whole_run_does() {
    let (run, staged) = try_cases(120, 12, 1..2);
    assert!(run > 0.9 && staged > 0.7, "{run} were run, {staged} of them in stages");
}

#[test]
fn micro_batches_are_refused_or_give_what_one_whole_run_does() {
    let (run, staged) = try_cases(400, 3, 2..9);
    // The shares of a few cases say nothing.
    if std::env::var_os("PROPTEST_CASES").is_none() {
        assert!((0.25..0.75).contains(&run) && staged > 0.3, "{run} were run, {staged} of them in stages");
    }
}
