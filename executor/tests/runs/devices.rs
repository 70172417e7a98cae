//! Runs on the simulated device, which fails on any race, early reuse or use after free.

#![allow(unsafe_code)]

#[path = "../../../device/tests/device/backends/workers.rs"]
mod workers;

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use oarlock_executor::device::sim::{Call, Fault, Simulator};
use oarlock_executor::device::{Device, Work};
use oarlock_executor::{
    Cancellation, DeviceTensor, ErrorKind, Executor, Options, Place, Precision, Profile, RunOptions, Scope, Tensor, ir,
};

use crate::{Gate, WINDING, WOUND, compile, count, floats, ramp, y};

/// Three towers on one input.
const TOWERS: &str = "
    input %x: f32[?, 64]
    %a = softmax %x axis=1
    %b = softmax %x axis=0
    %c = softmax %x axis=1 log=true
    %d = softmax %a axis=0
    %e = softmax %b axis=1
    %f = softmax %c axis=0
    %de = add %d, %e
    %y = mul %de, %f
    output %y
";

const LOOKUP: &str = "
    input %x: f32[?]
    input %i: i64[]
    %e = exp %x
    %g = gather %e, %i axis=0
    %n = neg %g
    %y = add %x, %n
    output %y
";

fn simulated(text: &str, seed: u64, options: Options) -> (Simulator, Executor) {
    let simulator = Simulator::new(seed);
    let options = options.shared_device(simulator.device()).streams(3).kernel("gate", Gate(|_: &ir::Custom| Ok(())));
    (simulator, compile(text, options))
}

fn towers_on_the_cpu(x: &Tensor) -> Vec<f32> {
    y(&compile(TOWERS, Options::default()).run([("x", x.view())]).unwrap())
}

fn assert_nothing_is_left(simulator: &Simulator, executor: Executor) {
    assert_eq!(executor.statistics().live_bytes, 0);
    drop(executor);
    let left = simulator.statistics();
    assert_eq!((simulator.take_faults(), left.bytes, left.events, left.graphs), (vec![], 0, 0, 0));
}

#[test]
fn host_instructions_and_copies_are_in_the_plan() {
    let text = "input %x: f32[?]\n%e = exp %x\n%g = custom %e name=\"gate\" results=[f32[?]]\n%y = neg %g\noutput %y";
    let report = simulated(text, 0, Options::default()).1.inspect([("x", floats(&[0.0]).view())]).unwrap();
    let steps: Vec<_> = report.steps.iter().map(|step| format!("{} on {}", step.operation, step.place)).collect();
    let expected =
        "upload on sim, exp on sim, download on sim, custom on cpu, upload on sim, neg on sim, download on sim";
    assert_eq!(steps.join(", "), expected);

    let report = simulated(TOWERS, 0, Options::default()).1.inspect([("x", ramp(&[64, 64]).view())]).unwrap();
    assert_eq!(report.lanes, 3);
    assert!(report.steps.iter().any(|step| !step.waits.is_empty()));
}

#[test]
fn a_failed_allocation_or_launch_anywhere_leaves_the_executor_as_good_as_new() {
    let x = floats(&[0.0, 0.0]);
    let n = count(3);
    let run = |executor: &Executor| executor.run([("x", x.view()), ("n", n.view())]);
    for call in [Call::Allocate, Call::Launch, Call::LaunchGraph] {
        for failures in 0.. {
            let (simulator, executor) = simulated(WINDING, failures, Options::default().optimize(false));
            simulator.inject(call, Some(failures));
            let before = simulator.count(call);
            // An allocation is tried again once idle memory has been freed.
            for outcome in [run(&executor), run(&executor)] {
                outcome.map_or_else(
                    |error| assert!(matches!(error.kind(), ErrorKind::Device | ErrorKind::Memory), "{error}"),
                    |outputs| assert_eq!(y(&outputs), WOUND),
                );
            }
            let struck = simulator.count(call) > before + failures;
            simulator.inject(call, None);
            assert_eq!(y(&run(&executor).unwrap()), WOUND);
            assert_nothing_is_left(&simulator, executor);
            if !struck {
                assert!(failures > 0, "{call:?} never happened");
                break;
            }
        }
    }
}

#[test]
fn a_launch_that_fails_among_several_streams_leaves_no_race_for_the_next_run() {
    let x = ramp(&[64, 64]);
    for failures in 0..24 {
        let (simulator, executor) = simulated(TOWERS, failures, Options::default());
        simulator.inject(Call::Launch, Some(failures));
        let outcomes = [(); 4].map(|()| executor.run([("x", x.view())]));
        // One that spoils the second run's capture only costs the graph.
        let spoiled = simulator.statistics().graphs == 0;
        assert_eq!(outcomes.iter().filter(|outcome| outcome.is_err()).count(), usize::from(!spoiled));
        outcomes.into_iter().flatten().for_each(|outputs| assert_eq!(y(&outputs), towers_on_the_cpu(&x)));
        assert_nothing_is_left(&simulator, executor);
    }
}

/// A cancellation's condition is asked before each kernel is queued, in a capture too.
#[test]
fn a_panic_or_a_cancellation_at_any_kernel_leaves_no_race_for_the_next_run() {
    let x = ramp(&[64, 64]);
    let wanted = towers_on_the_cpu(&x);
    for panics in [false, true] {
        for doomed in 0.. {
            let (simulator, executor) = simulated(TOWERS, doomed as u64, Options::default());
            let asked = Arc::new(AtomicUsize::new(0));
            let counter = asked.clone();
            let cancellation = Cancellation::when(move || {
                let is_due = counter.fetch_add(1, Ordering::Relaxed) == doomed;
                if is_due && panics {
                    std::panic::resume_unwind(Box::new("planted"));
                }
                is_due
            });
            let run = || executor.run_with([("x", x.view())], RunOptions::default().cancellation(&cancellation));
            let outcomes = [(); 3].map(|()| catch_unwind(AssertUnwindSafe(run)));
            outcomes.into_iter().flatten().flatten().for_each(|outputs| assert_eq!(y(&outputs), wanted));
            assert_eq!(y(&executor.run([("x", x.view())]).unwrap()), wanted);
            assert_nothing_is_left(&simulator, executor);
            if asked.load(Ordering::Relaxed) <= doomed {
                assert!(doomed > 14, "{doomed}");
                break;
            }
        }
    }
}

#[test]
fn every_value_in_the_arena_is_dead_when_its_run_ends() {
    let x = ramp(&[64, 64]);
    for streams in [1, 3] {
        let simulator = Simulator::new(0);
        let executor = compile(TOWERS, Options::default().shared_device(simulator.device()).streams(streams));
        let plan = executor.inspect([("x", x.view())]).unwrap();
        let written = plan.steps.iter().flat_map(|step| step.writes.iter().chain(&step.scratch));
        let written: HashSet<usize> = written.cloned().flatten().collect();
        assert!(!written.is_empty());
        assert_eq!(simulator.statistics().dead_bytes, written.len());
    }
}

#[test]
fn a_profile_has_each_kernel_and_copy_on_the_device_one_after_another() {
    let (simulator, executor) = simulated(TOWERS, 0, Options::default());
    let x = ramp(&[64, 64]);
    let profile = Profile::new();
    executor.run_with([("x", x.view())], RunOptions::default().profile(&profile)).unwrap();
    let spans = profile.take_spans();
    let plan = executor.inspect([("x", x.view())]).unwrap();
    assert!(spans.iter().map(|span| span.step.operation).eq(plan.steps.iter().map(|step| step.operation)));
    assert!(spans.windows(2).all(|pair| pair[0].start + pair[0].duration <= pair[1].start));
    assert_nothing_is_left(&simulator, executor);
}

#[test]
fn a_back_end_of_the_users_own_gives_the_cpus_results_and_errors() {
    let device = Device::new(workers::Workers).unwrap();
    let options = || Options::default().shared_device(&device).streams(3);
    let towers = compile(TOWERS, options());
    let winding = compile(WINDING, options().kernel("gate", Gate(|_: &ir::Custom| Ok(()))));
    let lookup = compile(LOOKUP, options());
    let on_the_cpu = compile(LOOKUP, Options::default());
    let x = ramp(&[64, 64]);
    let pair = floats(&[0.0, 0.0]);
    for index in [1, 7, 0] {
        assert_eq!(y(&towers.run([("x", x.view())]).unwrap()), towers_on_the_cpu(&x));
        assert_eq!(y(&winding.run([("x", pair.view()), ("n", count(3).view())]).unwrap()), WOUND);
        let i = count(index);
        let look_up = |executor: &Executor| executor.run([("x", pair.view()), ("i", i.view())]).map(|found| y(&found));
        assert_eq!(look_up(&lookup), look_up(&on_the_cpu));
    }
}

#[test]
fn an_index_out_of_range_is_the_same_error_as_on_the_cpu_in_a_graph_too() {
    let options = || Options::default().optimize(false);
    let (simulator, executor) = simulated(LOOKUP, 0, options());
    let cpu = compile(LOOKUP, options());
    for index in [7, 1, 9, 0, -3] {
        let x = floats(&[0.0, 1.0]);
        let i = count(index);
        let inputs = || [("x", x.view()), ("i", i.view())];
        let wanted = cpu.run(inputs()).map(|outputs| y(&outputs));
        assert_eq!(executor.run(inputs()).map(|outputs| y(&outputs)), wanted);
        assert_eq!(executor.queue(inputs(), RunOptions::default()).unwrap()["y"].wait().err(), wanted.err());
    }
    assert_eq!(simulator.count(Call::LaunchGraph), 9);
    assert_nothing_is_left(&simulator, executor);
}

#[test]
fn a_gather_does_not_block_a_queue_and_its_error_follows_all_that_is_made_of_its_results() {
    let (simulator, executor) = simulated(LOOKUP, 0, Options::default());
    let x = DeviceTensor::from(floats(&[0.0, 1.0]));
    let queue = |x: &DeviceTensor, index: i64| {
        let i = DeviceTensor::from(count(index));
        executor.queue([("x", x), ("i", &i)], RunOptions::default()).unwrap()["y"].clone()
    };
    queue(&x, 0).wait().unwrap();
    let waits = simulator.count(Call::Synchronize);
    let bad = queue(&x, 7);
    let good = queue(&x, 0);
    let derived = queue(&queue(&bad, 1), 9);
    assert_eq!(simulator.count(Call::Synchronize), waits);
    assert!(simulator.statistics().queued > 0);

    let inputs = [("x", floats(&[0.0, 1.0])), ("i", count(7))];
    let wanted = executor.run(inputs.iter().map(|(name, tensor)| (name, tensor.view()))).unwrap_err();
    let stream = executor.device().create_stream().unwrap();
    assert_eq!(derived.address_on(&stream), Err(wanted.clone()));
    let scope = Scope::new();
    let storing = compile(LOOKUP, Options::default().shared_device(executor.device()).carry("y", "x"));
    let inputs = [("x", &bad), ("i", &DeviceTensor::from(count(0)))];
    assert_eq!(storing.queue(inputs, RunOptions::default().scope(&scope)).err(), Some(wanted.clone()));
    drop(executor);
    assert_eq!(bad.download().unwrap_err(), wanted);
    assert_eq!(good.download().unwrap().as_slice::<f32>().unwrap(), [-1.0, 0.0]);
}

#[test]
fn a_queued_run_that_stores_a_variable_waits_for_its_error() {
    let (_, executor) = simulated(LOOKUP, 0, Options::default().carry("y", "x"));
    let scope = Scope::new();
    scope.set("x", floats(&[0.0, 1.0])).unwrap();
    assert!(executor.queue([("i", count(7).view())], RunOptions::default().scope(&scope)).is_err());
    assert_eq!(scope.get("x").unwrap().unwrap().as_slice::<f32>().unwrap(), [0.0, 1.0]);
}

#[test]
fn the_values_that_a_run_releases_need_no_events_of_their_own() {
    let text = "
        input %x: f32[?]
        input %n: i64[]
        %yes = constant bool[] true
        %y = loop %n, %yes, %x (%trip: i64[], %going: bool[], %old: f32[?]) {
          %new = neg %old
          yield %going, %new
        }
        output %y
    ";
    let (simulator, executor) = simulated(text, 0, Options::default());
    let records = [1, 2, 50].map(|trips| {
        let before = simulator.count(Call::Record);
        executor.run([("x", floats(&[1.0]).view()), ("n", count(trips).view())]).unwrap();
        simulator.count(Call::Record) - before
    });
    assert_eq!(records[1], records[2]);
    assert_nothing_is_left(&simulator, executor);
}

#[test]
fn a_capture_that_fails_is_counted() {
    let x = ramp(&[64, 64]);
    let counts = |options: Options| {
        let executor = compile(TOWERS, options);
        (0..3).for_each(|_| assert_eq!(y(&executor.run([("x", x.view())]).unwrap()), towers_on_the_cpu(&x)));
        let counts = executor.statistics().device;
        [counts.graphs_captured, counts.graphs_failed]
    };
    assert_eq!(counts(Options::default().device(Place::Sim)), [1, 0]);
    // This back end has no graphs.
    assert_eq!(counts(Options::default().shared_device(&Device::new(workers::Workers).unwrap())), [0, 1]);
}

#[test]
fn a_graph_is_captured_once_a_shape_repeats_and_goes_with_its_plan() {
    let (simulator, executor) = simulated(TOWERS, 0, Options::default().cache_capacity(2));
    for (round, rows) in (40..64).rev().enumerate() {
        let x = ramp(&[rows, 64]);
        (0..3).for_each(|_| assert_eq!(y(&executor.run([("x", x.view())]).unwrap()), towers_on_the_cpu(&x)));
        assert_eq!(simulator.count(Call::LaunchGraph), 2 * (round as u64 + 1));
        assert!(simulator.statistics().graphs <= 2);
    }
    assert_nothing_is_left(&simulator, executor);
}

#[test]
fn tensors_stay_on_the_device_and_pass_between_callers_streams_without_blocking_or_planning() {
    let (simulator, executor) = simulated(TOWERS, 0, Options::default());
    let streams = [(); 2].map(|()| executor.device().create_stream().unwrap());
    let mut wanted = ramp(&[16, 64]);
    let mut value = DeviceTensor::upload(&wanted.view(), &streams[0]).unwrap();
    for turn in 0..12 {
        let outputs = executor.queue([("x", &value)], RunOptions::default().stream(&streams[turn % 2])).unwrap();
        // The first input is in no pool, so that freeing it would block.
        let earlier = std::mem::replace(&mut value, outputs["y"].clone());
        if turn == 0 {
            streams[0].synchronize().unwrap();
        }
        drop(earlier);
        wanted = Tensor::new(&[16, 64], &towers_on_the_cpu(&wanted)).unwrap();
    }
    // Once for the weights, and once above and for the buffer that was freed after that.
    assert!(simulator.count(Call::Synchronize) <= 3 && simulator.statistics().queued > 0);
    assert_eq!((executor.statistics().plan_misses, value.place()), (1, Place::Sim));
    assert_eq!(value.download().unwrap().bytes(), wanted.bytes());
    drop(value);
    assert_nothing_is_left(&simulator, executor);
}

#[test]
fn alternating_two_streams_ten_thousand_times_keeps_memory_flat() {
    let (simulator, executor) = simulated("input %x: f32[?]\n%y = neg %x\noutput %y", 0, Options::default());
    let streams = [(); 2].map(|()| executor.device().create_stream().unwrap());
    let mut value = DeviceTensor::from(floats(&[3.0]));
    let mut held = Vec::new();
    for turn in 1..=10_000 {
        let options = RunOptions::default().stream(&streams[turn % 2]);
        value = executor.queue([("x", &value)], options).unwrap().into_tensors().remove(0);
        held.extend((turn % 2000 == 0).then(|| simulator.statistics()));
    }
    // The device's queues hold 1,024 launches, and each may keep a buffer and its events.
    assert!(held.iter().all(|now| now.bytes <= 1100 * 64 && now.events <= 2200 && now.streams <= 4), "{held:?}");
    assert_eq!(value.download().unwrap().as_slice::<f32>().unwrap(), [3.0]);
}

#[test]
fn two_threads_on_two_streams_share_one_executor_within_a_budget() {
    let x = ramp(&[32, 64]);
    let plan = simulated(TOWERS, 0, Options::default()).1.inspect([("x", x.view())]).unwrap();
    for limit in [usize::MAX, plan.arena_bytes + plan.pooled_bytes] {
        let (simulator, executor) = simulated(TOWERS, 0, Options::default().memory_limit(limit));
        std::thread::scope(|threads| {
            for rows in [31, 32] {
                let executor = &executor;
                let x = ramp(&[rows, 64]);
                threads.spawn(move || {
                    let stream = executor.device().create_stream().unwrap();
                    let wanted = towers_on_the_cpu(&x);
                    for _ in 0..20 {
                        let outputs = executor.run_with([("x", x.view())], RunOptions::default().stream(&stream));
                        assert_eq!(y(&outputs.unwrap()), wanted);
                    }
                });
            }
        });
        assert_nothing_is_left(&simulator, executor);
    }
}

#[test]
fn a_stream_that_gets_a_destroyed_ones_address_is_a_new_stream() {
    let (simulator, executor) = simulated(TOWERS, 0, Options::default());
    let x = ramp(&[8, 64]);
    let mut results = Vec::new();
    let mut addresses = Vec::new();
    for _ in 0..20 {
        let owner = executor.device().create_stream().unwrap();
        // SAFETY: `owner` is dropped last.
        let borrowed = unsafe { executor.device().borrow_stream(owner.as_raw()) };
        results.push(executor.queue([("x", x.view())], RunOptions::default().stream(&borrowed)).unwrap());
        addresses.push(owner.as_raw());
    }
    assert!(addresses.iter().all(|&address| address == addresses[0]));
    for outputs in results {
        assert_eq!(outputs["y"].download().unwrap().as_slice::<f32>().unwrap(), towers_on_the_cpu(&x));
    }
    assert_nothing_is_left(&simulator, executor);
}

/// A value that crosses between segments goes back to the pool while its stream may still be reading it.
#[test]
fn losing_the_record_behind_a_released_buffer_is_caught() {
    let mut caught = 0;
    let x = floats(&[1.0; 64]);
    for lost in (0..8).map(Some).chain([None]) {
        let (simulator, executor) = simulated("input %x: f32[?]\n%y = neg %x\noutput %y", 1, Options::default());
        let streams = [(); 2].map(|()| executor.device().create_stream().unwrap());
        simulator.inject(Call::Record, lost);
        // A backlog, so that the first run is sure not to have ended when the second begins.
        (0..100).for_each(|_| streams[0].launch(Work::new("backlog", |_, _| ())).unwrap());
        let run = |stream| executor.queue([("x", x.view())], RunOptions::default().stream(stream)).map(drop);
        let outcome = streams.iter().try_for_each(run);
        let faults = simulator.take_faults();
        assert!(lost.is_some() || (outcome.is_ok() && faults.is_empty()));
        caught += usize::from(matches!(faults[..], [Fault::Race { .. }]));
    }
    // The uploaded input's record, and the result's.
    assert_eq!(caught, 2);
}

#[test]
fn what_belongs_elsewhere_is_refused() {
    let (_, executor) = simulated(TOWERS, 0, Options::default());
    let other = Simulator::new(0);
    let x = ramp(&[1, 64]);
    let stream = other.device().create_stream().unwrap();
    let error = executor.run_with([("x", x.view())], RunOptions::default().stream(&stream)).unwrap_err();
    assert!(error.to_string().contains("the stream belongs to another device"), "{error}");
    let foreign = DeviceTensor::upload(&x.view(), &stream).unwrap();
    assert!(foreign.used_on(&executor.device().create_stream().unwrap()).is_err());
    let error = executor.queue([("x", &foreign)], RunOptions::default()).unwrap_err();
    assert!(error.to_string().contains("input \"x\" is on another device"), "{error}");
    let error = Executor::new(ir::Builder::new().finish().unwrap(), Options::default().precision(Precision::Tf32));
    assert!(error.unwrap_err().to_string().contains("tf32 is for CUDA"));
}

#[test]
fn an_observer_sees_on_a_device_what_it_sees_on_the_cpu() {
    let seen = |options: Options| {
        let executor = compile(WINDING, options.optimize(false).kernel("gate", Gate(|_: &ir::Custom| Ok(()))));
        let log = std::sync::Mutex::new(Vec::new());
        let observer = |instruction: &ir::Instruction, results: &[oarlock_executor::TensorView<'_>]| {
            log.lock().unwrap().extend(results.iter().map(|result| (instruction.op().name(), result.bytes().to_vec())));
            Ok(())
        };
        let x = floats(&[0.5, 0.0]);
        let n = count(2);
        executor.run_with([("x", x.view()), ("n", n.view())], RunOptions::default().observer(&observer)).unwrap();
        log.into_inner().unwrap()
    };
    assert_eq!(seen(Options::default().device(Place::Sim)), seen(Options::default()));
}

#[test]
fn an_input_that_is_dropped_is_not_reused_while_another_stream_reads_it() {
    let (simulator, executor) = simulated("input %x: f32[?]\n%y = neg %x\noutput %y", 1, Options::default());
    let [fast, slow] = [(); 2].map(|()| executor.device().create_stream().unwrap());
    let negate = |x: &DeviceTensor, stream| {
        executor.queue([("x", x)], RunOptions::default().stream(stream)).unwrap().into_tensors().remove(0)
    };
    let x = DeviceTensor::upload(&floats(&[1.0; 64]).view(), &fast).unwrap();
    let passed = negate(&x, &fast);
    (0..100).for_each(|_| slow.launch(Work::new("backlog", |_, _| ())).unwrap());
    let result = negate(&passed, &slow);
    drop(passed);
    drop(negate(&x, &fast));
    assert_eq!(result.download().unwrap().as_slice::<f32>().unwrap(), [1.0; 64]);
    assert_eq!(simulator.take_faults(), []);
}
