//! Frames are cleared on every way out.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::SeqCst};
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
        let fuse = AtomicIsize::new(turn);
        let signal = Cancellation::new();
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
    let executor = compile(COUNTING, Options::default());
    let x = floats(&[0.0]);
    let forever = count(i64::MAX);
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

/// Each has hundreds of millions of operations or more, in operands of a few megabytes at most.
#[test]
fn a_kernel_whose_work_outgrows_its_operands_stops_halfway() {
    use DType::{F32, F64, U8};
    let window = "padding=same_upper strides";
    let cases: [(&str, &[&str], &[DType]); 10] = [
        ("pool %0 kind=max taps=[99999] padding=same_upper", &["1, 1, 99999"], &[F32, F64]),
        ("pool %0 kind=arg_max taps=[99999] padding=same_upper", &["1, 1, 99999"], &[F32]),
        (&format!("conv %0, %1 {window}=[1]"), &["1, 2, 99999", "2, 2, 9999"], &[F32, F64]),
        (&format!("conv %0, %1 {window}=[1] groups=16"), &["1, 16, 49999", "16, 1, 9999"], &[F32]),
        ("conv %0, %1 strides=[99999] transposed=true", &["1, 1, 3", "1, 1, 9999"], &[F64]),
        ("attention %0, %1, %2", &["49999, 1", "1, 49999", "49999, 1"], &[F32]),
        ("matmul %0, %1", &["1000, 1000", "1000, 1000"], &[F32, F64]),
        ("matmul_integer %0, %1, %2, %2", &["1000, 1000", "1000, 1000", ""], &[U8]),
        ("matmul_4bit %0, %1, %2, %3", &["1000, 1024", "1000, 32, 16", "32, 1000", ""], &[F32]),
        (&format!("conv %0, %1 {window}=[1, 1]"), &["1, 64, 160, 160", "64, 64, 3, 3"], &[F32]),
    ];
    for (operation, shapes, dtypes) in cases {
        for (&dtype, threads) in dtypes.iter().flat_map(|dtype| [(dtype, 1), (dtype, 2)]) {
            let mut text = String::new();
            let mut inputs = Vec::new();
            for (number, sizes) in shapes.iter().enumerate() {
                let dtype = if operation.contains("4bit") && number == 1 { U8 } else { dtype };
                let shape: Vec<usize> = sizes.split(", ").flat_map(str::parse).collect();
                let zeros = vec![0; shape.iter().product::<usize>() * dtype.size()];
                text += &format!("input %{number}: {dtype}[{sizes}]\n");
                inputs.push((number.to_string(), Tensor::from_bytes(dtype, &shape, &zeros).unwrap()));
            }
            let executor = compile(&format!("{text}%y = {operation}\noutput %y"), Options::default().threads(threads));
            // It holds just once, and later than a run of a few kernels would ask.
            let asked = AtomicUsize::new(0);
            let signal = Cancellation::when(move || asked.fetch_add(1, SeqCst) == 7);
            let views = inputs.iter().map(|(name, tensor)| (name, tensor.view()));
            let outcome = executor.run_with(views, RunOptions::default().cancellation(&signal));
            assert_eq!(outcome.err().map(|error| error.kind()), Some(ErrorKind::Cancelled), "{operation} of {dtype}");
            assert_eq!(executor.statistics().live_bytes, 0);
        }
    }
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
