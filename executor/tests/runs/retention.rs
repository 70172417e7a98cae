//! Memory that recent runs have not needed goes back, and memory that they have needed stays.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use oarlock_executor::ir::{Custom, Program};
use oarlock_executor::pipeline::{Partition, Pipeline, PipelineOptions};
use oarlock_executor::{Executor, Options, Place, Statistics};

use crate::{Gate, compile, ramp, y};

/// One square of the input's length is in the arena, and another is a result.
const SQUARES: &str = "
    input %x: f32[?]
    %axes = constant i64[1] [1]
    %column = unsqueeze %x, %axes
    %products = mul %column, %x
    %y = reduce %products, %axes reduction=sum
    %sums = add %column, %y
    output %y
    output %sums
";
/// A length whose square takes 4 MiB.
const LARGE: usize = 1024;
const SMALL: usize = 3;
const SQUARE_BYTES: usize = 4 * LARGE * LARGE;

fn run(executor: &Executor, length: usize, times: usize) -> Statistics {
    let x = ramp(&[length]);
    for _ in 0..times {
        executor.run([("x", x.view())]).unwrap();
    }
    executor.statistics()
}

#[test]
fn a_large_runs_memory_goes_back_after_small_ones() {
    let one_thread = Options::default().threads(1);
    for options in [one_thread.clone(), one_thread.clone().device(Place::Sim), one_thread.memory_limit(64 << 20)] {
        let executor = compile(SQUARES, options);
        assert!(run(&executor, LARGE, 1).idle_bytes >= 2 * SQUARE_BYTES);
        let after = run(&executor, SMALL, 80);
        assert!(after.idle_bytes < 1 << 20 && after.live_bytes == 0, "{after:?}");
        assert_eq!(y(&executor.run([("x", ramp(&[SMALL]).view())]).unwrap()), [0.0, 0.046875, 0.09375]);
    }
}

#[test]
fn memory_stays_while_large_runs_keep_coming() {
    let executor = compile(SQUARES, Options::default().threads(1));
    for _ in 0..4 {
        run(&executor, LARGE, 1);
        assert!(run(&executor, SMALL, 60).idle_bytes >= 2 * SQUARE_BYTES);
    }
}

#[test]
fn the_arenas_of_a_burst_of_callers_go_back_too() {
    const CALLERS: usize = 3;
    let all_are_running = Barrier::new(CALLERS);
    let calls = AtomicUsize::new(0);
    let gate = Gate(move |_: &Custom| {
        if calls.fetch_add(1, Ordering::Relaxed) < CALLERS {
            all_are_running.wait();
        }
        Ok(())
    });
    let text = format!("{SQUARES}%z = custom %y name=\"gate\" results=[f32[?]]\noutput %z");
    let executor = compile(&text, Options::default().threads(1).kernel("gate", gate));
    std::thread::scope(|scope| {
        for _ in 0..CALLERS {
            scope.spawn(|| run(&executor, LARGE, 1));
        }
    });
    assert!(executor.statistics().idle_bytes >= 2 * CALLERS * SQUARE_BYTES);
    assert!(run(&executor, SMALL, 80).idle_bytes < 1 << 20);
}

#[test]
fn each_stage_of_a_pipeline_gives_memory_back() {
    let program = Program::parse(&format!("oarlock 1\n{SQUARES}")).unwrap();
    let large = ramp(&[LARGE]);
    let options = PipelineOptions::new(Options::default().threads(1)).stages(2);
    let pipeline = Pipeline::new(Partition::new(program, options, [("x", large.view())]).unwrap()).unwrap();
    let idle_bytes = || pipeline.statistics().iter().map(|stage| stage.idle_bytes).sum::<usize>();
    pipeline.run([("x", large.view())]).unwrap();
    assert!(idle_bytes() >= 2 * SQUARE_BYTES);
    for _ in 0..80 {
        pipeline.run([("x", ramp(&[SMALL]).view())]).unwrap();
    }
    assert!(idle_bytes() < 1 << 20);
}
