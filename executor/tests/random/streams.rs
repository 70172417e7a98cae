//! Random programs on the simulated device's streams.

use std::fmt::Write;

use oarlock_executor::device::sim::{Call, Fault, Simulator};
use oarlock_executor::{Executor, Options, RunOptions, Tensor};
use oarlock_ir::Program;
use proptest::prelude::*;

use crate::generator::{Case, cases};
use crate::{compare, config, run};

/// Products of earlier matrices. Each reads all of its operands and works in no one's place, so that every edge of the
/// plan stands for bytes that really are shared.
fn products(seed: u64) -> Program {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut text = "oarlock 1\ninput %0: f32[48, 48]\n".to_string();
    let count = random.usize(4..14);
    let mut is_used = vec![false; count];
    for value in 1..count {
        let [a, b] = [(); 2].map(|()| random.usize(..value));
        is_used[a] = true;
        is_used[b] = true;
        writeln!(text, "%{value} = matmul %{a}, %{b}").unwrap();
    }
    (0..count).filter(|&value| !is_used[value]).for_each(|value| writeln!(text, "output %{value}").unwrap());
    Program::parse(&text).unwrap()
}

proptest! {
    #![proptest_config(config(96))]

    #[test]
    fn streams_give_the_bits_of_a_serial_run(case in cases(), streams in 1..=4_usize, seed: u64, optimize: bool) {
        let Case { program, feeds } = case;
        let simulator = Simulator::new(seed);
        let options = Options::default().optimize(optimize).threads(1);
        let serial = Executor::new(program.clone(), options.clone())?;
        let executor = Executor::new(program.clone(), options.shared_device(simulator.device()).streams(streams))?;
        for feed in [0, 0, 1, 0].map(|feed| &feeds[feed]) {
            compare(&run(&executor, &program, feed)?, &run(&serial, &program, feed)?, None, "on streams")?;
        }
        drop(executor);
        prop_assert_eq!((simulator.take_faults(), simulator.statistics().bytes), (vec![], 0));
    }
}

/// That includes the waits that start the other streams after the upload, and those that join them at the end.
#[test]
fn leaving_out_any_wait_of_a_plan_or_the_record_that_it_waits_for_is_caught() {
    let x = Tensor::new(&[48, 48], &[0.01_f32; 48 * 48]).unwrap();
    let mut waits = 0;
    for seed in 0..24 {
        let program = products(seed);
        let simulator = Simulator::new(seed);
        let options = Options::default().optimize(false).threads(1).graphs(false).streams(2 + seed as usize % 3);
        let compile = || Executor::new(program.clone(), options.clone().shared_device(simulator.device())).unwrap();
        let run = |executor: &Executor| executor.run_with([("0", x.view())], RunOptions::default()).map(drop);
        let executor = compile();
        let before = simulator.count(Call::Wait);
        let plan = executor.inspect([("0", x.view())]).unwrap();
        let count = simulator.count(Call::Wait) - before;
        assert!(count >= plan.steps.iter().map(|step| step.waits.len() as u64).sum());
        for (call, lost) in (0..count).map(|lost| (Call::Wait, lost)).chain((count > 0).then_some((Call::Record, 0))) {
            let executor = compile();
            simulator.inject(call, Some(lost));
            let outcome = run(&executor);
            drop(executor);
            let faults = simulator.take_faults();
            let is_race = matches!(faults.first(), Some(Fault::Race { .. }));
            assert!(outcome.is_err() && is_race, "seed {seed}, {call:?} {lost} of {count}: {faults:?}\n{program}");
        }
        waits += count;
    }
    assert!(waits > 50, "{waits}");
}
