//! Frames are cleared on every way out.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering::SeqCst};
use std::time::Duration;

use oarlock_executor::ir::{Custom, Instruction};
use oarlock_executor::{
    Cancellation, DType, Error, ErrorKind, Executor, Mode, Options, Outputs, RunOptions, Tensor, TensorView,
};

use crate::{COUNTING, Gate, WINDING, WOUND, compile, count, floats, y};

fn wind(executor: &Executor, options: RunOptions<'_>) -> Result<Outputs, Error> {
    executor.run_with([("x", floats(&[0.0, 0.0]).view()), ("n", count(3).view())], options)
}

fn assert_as_new(executor: &Executor) {
    assert_eq!(executor.statistics().live_bytes, 0);
    assert_eq!(y(&wind(executor, RunOptions::default()).unwrap()), WOUND);
}

/// Unwinds without the hook's message.
fn quiet_panic() -> ! {
    std::panic::resume_unwind(Box::new("planted"))
}

#[test]
fn each_kernel_can_fail_or_panic_in_turn() {
    for (mode, panics) in [(Mode::Trace, false), (Mode::Trace, true), (Mode::Parallel, false), (Mode::Parallel, true)] {
        let fuse = Arc::new(AtomicIsize::new(-1));
        let shared = fuse.clone();
        let gate = Gate(move |_: &Custom| match shared.fetch_sub(1, SeqCst) {
            0 if panics => quiet_panic(),
            0 => Err("planted".into()),
            _ => Ok(()),
        });
        let executor = compile(WINDING, Options::default().threads(2).mode(mode).kernel("gate", gate));
        for turn in 0..6 {
            fuse.store(turn, SeqCst);
            let error = wind(&executor, RunOptions::default()).unwrap_err();
            assert!(error.kind() == ErrorKind::Instruction && error.to_string().contains("planted"), "{error}");
            assert_as_new(&executor);
        }
        fuse.store(6, SeqCst);
        assert!(wind(&executor, RunOptions::default()).is_ok(), "there are only six gates");
    }
}

#[test]
fn each_instruction_can_fail_panic_or_be_cancelled_in_turn() {
    let executor = compile(WINDING, Options::default().optimize(false).kernel("gate", Gate(|_: &Custom| Ok(()))));
    let seen = AtomicIsize::new(0);
    let tally = |_: &Instruction, _: &[TensorView<'_>]| {
        seen.fetch_add(1, SeqCst);
        Ok(())
    };
    wind(&executor, RunOptions::default().observer(&tally)).unwrap();
    assert_eq!(seen.load(SeqCst), 18);

    for (turn, way) in (0..18).flat_map(|turn| ["error", "panic", "cancel"].map(|way| (turn, way))) {
        let (fuse, signal) = (AtomicIsize::new(turn), Cancellation::new());
        let trip = |_: &Instruction, _: &[TensorView<'_>]| match (fuse.fetch_sub(1, SeqCst), way) {
            (0, "error") => Err("planted".into()),
            (0, "panic") => quiet_panic(),
            (0, _) => {
                signal.cancel();
                Ok(())
            }
            _ => Ok(()),
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            wind(&executor, RunOptions::default().observer(&trip).cancellation(&signal))
        }));
        let wanted = match way {
            "error" => Some(Err(ErrorKind::Instruction)),
            "panic" => None,
            _ => Some(Err(ErrorKind::Cancelled)),
        };
        assert_eq!(
            outcome.ok().map(|outcome| outcome.map(drop).map_err(|error| error.kind())),
            wanted,
            "{way} at {turn}"
        );
        assert_as_new(&executor);
    }
}

#[test]
fn an_endless_loop_stops_at_its_deadline_or_when_another_thread_says() {
    let (executor, x, forever) = (compile(COUNTING, Options::default()), floats(&[0.0]), count(i64::MAX));
    let run = |options| executor.run_with([("x", x.view()), ("n", forever.view())], options).unwrap_err().kind();
    assert_eq!(run(RunOptions::default().timeout(Duration::from_millis(5))), ErrorKind::Timeout);
    assert_eq!(executor.statistics().live_bytes, 0);

    let signal = Cancellation::new();
    std::thread::scope(|scope| {
        let runner = scope.spawn(|| run(RunOptions::default().cancellation(&signal)));
        while executor.statistics().live_bytes == 0 {
            std::thread::yield_now();
        }
        signal.cancel();
        assert_eq!(runner.join().unwrap(), ErrorKind::Cancelled);
    });
    assert_eq!(executor.statistics().live_bytes, 0);
    assert_eq!(y(&executor.run([("x", x.view()), ("n", count(4).view())]).unwrap()), [4.0]);
}

#[test]
fn a_loop_that_breaks_its_declared_shapes_is_an_error() {
    let looping = |carried: &str, yields: &str, results: &str| {
        let text = format!(
            "input %x: f32[1]\n%n = constant i64[] 2\n%yes = constant bool[] true
             {results} = loop %n, %yes, %x (%trip: i64[], %going: bool[], %v: {carried}) {{
               %next = concat %v, %v axis=0\n yield %going, {yields}\n}}\noutput %y"
        );
        compile(&text, Options::default().optimize(false)).run([("x", floats(&[1.0]).view())]).unwrap_err().to_string()
    };
    assert!(looping("f32[1]", "%next", "%y").contains("declared as f32[1], but has become [2]"));
    assert!(looping("f32[?]", "%next, %v", "%last, %y").contains("has shape [2], but had [1] on the first trip"));
}

#[test]
fn a_stack_cannot_outgrow_the_limits_on_rank_and_size() {
    let text = "input %x: f32[*]\ninput %n: i64[]\n%yes = constant bool[] true
        %y = loop %n, %yes (%trip: i64[], %going: bool[]) {\n yield %going, %x\n}\noutput %y";
    let executor = compile(text, Options::default());
    for (shape, trips) in [(&[0; 32][..], 0), (&[0; 32], 1), (&[1 << 56, 0], 1000)] {
        let x = Tensor::from_bytes(DType::F32, shape, &[]).unwrap();
        let failure = executor.run([("x", x.view()), ("n", count(trips).view())]).unwrap_err().to_string();
        assert!(failure.contains("over the limit"), "{failure}");
    }
}
