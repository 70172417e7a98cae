//! What a binding to another language needs: its own signals, its own device memory, and results that it can change.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use oarlock_executor::ir::{Instruction, Program};
use oarlock_executor::pipeline::{Partition, Pipeline, PipelineOptions};
use oarlock_executor::{Cancellation, DType, ErrorKind, Input, Options, Place, RunOptions, TensorView, ThreadPool};

use crate::{COUNTING, compile, count, floats, ramp, y};

const DOUBLING: &str = "input %x: f32[?]\n%y = add %x, %x\noutput %y";

#[test]
fn a_condition_stops_a_run_once_it_holds() {
    let executor = compile(COUNTING, Options::default());
    let asked = AtomicUsize::new(0);
    let signal = Cancellation::when(move || asked.fetch_add(1, Ordering::Relaxed) >= 100);
    let run = |trips| {
        let x = floats(&[0.0]);
        let n = count(trips);
        executor.run_with([("x", x.view()), ("n", n.view())], RunOptions::default().cancellation(&signal))
    };
    assert_eq!(y(&run(3).unwrap()), [3.0]);
    assert_eq!(run(i64::MAX).unwrap_err().kind(), ErrorKind::Cancelled);
}

#[test]
fn a_result_can_be_changed_only_while_nothing_shares_it() {
    let outputs = compile(DOUBLING, Options::default()).run([("x", floats(&[1.0]).view())]).unwrap();
    let mut result = outputs["y"].clone();
    assert!(result.bytes_mut().is_none());
    drop(outputs);
    result.bytes_mut().unwrap().copy_from_slice(&7.0_f32.to_ne_bytes());
    assert_eq!(result.as_slice::<f32>().unwrap(), [7.0]);
}

#[test]
fn new_threads_leave_the_budget_whole() {
    let mut executor = compile(COUNTING, Options::default().threads(2).memory_limit(1 << 20));
    for _ in 0..2 {
        assert_eq!(y(&executor.run([("x", floats(&[0.0]).view()), ("n", count(2).view())]).unwrap()), [2.0]);
        executor.restart_after_fork().unwrap();
        assert_eq!(executor.statistics().live_bytes, 0);
    }
}

#[test]
fn executors_that_share_a_pool_run_at_once_and_outlive_it() {
    const SQUARING: &str = "input %x: f32[?, ?]\n%y = matmul %x, %x\noutput %y";
    let x = ramp(&[200, 200]);
    let wanted = y(&compile(SQUARING, Options::default().threads(1)).run([("x", x.view())]).unwrap());
    let pool = ThreadPool::new(3).unwrap();
    let executors = [(); 3].map(|()| compile(SQUARING, Options::default().threads(1).thread_pool(&pool)));
    drop(pool);
    std::thread::scope(|scope| {
        for executor in &executors {
            scope.spawn(|| (0..5).for_each(|_| assert_eq!(y(&executor.run([("x", x.view())]).unwrap()), wanted)));
        }
    });
    assert!(executors[0].inspect([("x", x.view())]).unwrap().steps[0].chunks >= 3);
    assert_eq!(ThreadPool::new(5000).unwrap_err().kind(), ErrorKind::Input);
}

#[test]
#[allow(unsafe_code)]
fn memory_that_others_own_is_read_on_the_device_and_refused_on_the_cpu() {
    let executor = compile(DOUBLING, Options::default().device(Place::Sim));
    let stream = executor.device().create_stream().unwrap();
    let mut buffer = executor.device().allocate(12).unwrap();
    stream.upload(floats(&[1.0, 2.0, 3.0]).bytes(), &mut buffer, 0).unwrap();
    // SAFETY: the buffer was written on the run's stream, and outlives the download.
    let tail = unsafe { Input::from_device_address(DType::F32, &[2], buffer.address() + 4) }.unwrap();
    let outputs = executor.queue([("x", tail.clone())], RunOptions::default().stream(&stream)).unwrap();
    assert_eq!(outputs["y"].download().unwrap().as_slice::<f32>().unwrap(), [4.0, 6.0]);
    let error = compile(DOUBLING, Options::default()).queue([("x", tail)], RunOptions::default()).unwrap_err();
    assert_eq!(error.to_string(), "input \"x\" is on a device, and the executor is not");
}

#[test]
fn a_pipeline_runs_on_new_threads_with_the_weights_that_it_has() {
    let program = Program::parse("oarlock 1\ninput %x: f32[?]\n%a = neg %x\n%y = add %a, %a\noutput %y").unwrap();
    let options = PipelineOptions::new(Options::default().threads(2).optimize(false)).stages(2).micro_batches(2);
    let x = floats(&[1.0, 2.0]);
    let mut pipeline = Pipeline::new(Partition::new(program, options, [("x", x.view())]).unwrap()).unwrap();
    let threads_of_a_run = |pipeline: &Pipeline| {
        let threads = Mutex::new(HashSet::new());
        let note_thread = |_: &Instruction, _: &[TensorView<'_>]| {
            threads.lock().unwrap().insert(std::thread::current().id());
            Ok(())
        };
        let outputs = pipeline.run_with([("x", x.view())], RunOptions::default().observer(&note_thread)).unwrap();
        assert_eq!(y(&outputs), [-2.0, -4.0]);
        threads.into_inner().unwrap()
    };
    let before = threads_of_a_run(&pipeline);
    pipeline.restart_after_fork().unwrap();
    let after = threads_of_a_run(&pipeline);
    assert!(after.len() == 2 && after.is_disjoint(&before));
}
