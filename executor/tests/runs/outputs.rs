//! Outputs that are not asked for, and outputs into the caller's memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use oarlock_executor::ir::Custom;
use oarlock_executor::{ErrorKind, Executor, Options, OutputBuffer, Outputs, Place, RunOptions, Scope, TensorView};

use crate::{Gate, WINDING, WOUND, compile, count, floats, y};

const NO_INPUTS: [(&str, TensorView<'static>); 0] = [];

fn names<T>(outputs: &Outputs<T>) -> Vec<&str> {
    outputs.iter().map(|(name, _)| name).collect()
}

#[test]
fn what_only_other_outputs_need_is_not_computed_unless_it_is_carried() {
    let text = r#"
        input %x: f32[?]
        input %state: f32[?]
        %y = neg %x
        %next = custom %state name="gate" results=[f32[?]]
        %other = custom %y name="gate" results=[f32[?]]
        output %other
        output %y
        output %next"#;
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = calls.clone();
    let gate = Gate(move |_: &Custom| {
        counter.fetch_add(1, Ordering::Relaxed);
        Ok(())
    });
    let executor = compile(text, Options::default().carry("next", "state").kernel("gate", gate));
    let x = floats(&[2.0]);
    let scope = Scope::new();
    let plain = RunOptions::default();
    let cases: [(_, &[&str], _); 5] = [
        (plain, &["other", "y", "next"], 2),
        (plain.outputs(&["y"]), &["y"], 0),
        (plain.outputs(&["y", "other", "y"]), &["other", "y"], 1),
        (plain.outputs(&["y"]).scope(&scope), &["y"], 1),
        (plain.outputs(&["y"]), &["y"], 0),
    ];
    for (options, given, gate_calls) in cases {
        let outputs = executor.run_with([("x", x.view()), ("state", x.view())], options).unwrap();
        assert_eq!(
            (&names(&outputs)[..], y(&outputs), calls.swap(0, Ordering::Relaxed)),
            (given, vec![-2.0], gate_calls)
        );
    }
    assert!(scope.contains("state") && executor.statistics().plan_misses == 4);
    let values = executor.run_values([("x", x.clone()), ("state", x.clone())], plain.outputs(&["next"])).unwrap();
    assert_eq!(names(&values), ["next"]);
    let error = executor.run_with([("x", x.view())], plain.outputs(&["z"])).unwrap_err();
    assert_eq!(error.to_string(), "the model has no output named \"z\"\n  the model gives: other, y, next");
}

#[test]
fn outputs_of_segments_branches_and_devices_reach_their_buffers() {
    for place in [Place::Cpu, Place::Sim] {
        let executor = compile(WINDING, Options::default().device(place).kernel("gate", Gate(|_: &Custom| Ok(()))));
        let inputs = [("x", floats(&[0.0, 0.0])), ("n", count(3))];
        let mut memory = [[f32::NAN; 6]; 2];
        let [first, second] = &mut memory;
        let buffers =
            [("y", OutputBuffer::new(&[6], first).unwrap()), ("all", OutputBuffer::new(&[3, 2], second).unwrap())];
        let views = inputs.iter().map(|(name, tensor)| (name, tensor.view()));
        let outputs = executor.run_into(views, buffers, RunOptions::default()).unwrap();
        assert_eq!((names(&outputs).len(), memory), (0, [WOUND, [1.0; 6]]));
    }
}

#[test]
fn an_output_in_a_buffer_takes_none_of_the_executors_memory() {
    let executor = compile("input %x: f32[?]\n%y = neg %x\noutput %y", Options::default().memory_limit(100));
    let x = floats(&[1.0; 1000]);
    assert_eq!(executor.run([("x", x.view())]).unwrap_err().kind(), ErrorKind::Memory);
    let mut memory = [0.0_f32; 1000];
    let buffers = [("y", OutputBuffer::new(&[1000], &mut memory).unwrap())];
    executor.run_into([("x", x.view())], buffers, RunOptions::default()).unwrap();
    assert_eq!(memory, [-1.0; 1000]);
}

#[test]
fn buffers_may_hold_the_inputs_that_they_replace() {
    let text = "
        input %a: f32[2]
        input %b: f32[2]
        input %c: f32[2]
        %zero = constant i64[] 0
        %sums = cum_sum %c, %zero reverse=true
        output %b \"first\"
        output %a \"second\"
        output %sums \"third\"
        output %c \"y\"";
    let executor = compile(text, Options::default());
    let mut memory = [[1.0_f32, 2.0], [3.0, 4.0], [5.0, 6.0]];
    let buffers = [("first", "a"), ("second", "b"), ("third", "c")].into_iter().zip(&mut memory);
    let buffers =
        buffers.map(|((output, input), own)| (output, OutputBuffer::new(&[2], own).unwrap().also_input(input)));
    let outputs = executor.run_into(NO_INPUTS, buffers, RunOptions::default()).unwrap();
    assert_eq!((y(&outputs), memory), (vec![5.0, 6.0], [[3.0, 4.0], [1.0, 2.0], [11.0, 6.0]]));
}

#[test]
fn a_carried_output_in_a_buffer_is_stored_as_a_copy() {
    let executor = compile("input %x: f32[1]\n%y = add %x, %x\noutput %y", Options::default().carry("y", "x"));
    let scope = Scope::new();
    scope.set("x", floats(&[1.0])).unwrap();
    for wanted in [2.0, 4.0] {
        let mut memory = [0.0_f32];
        let buffers = [("y", OutputBuffer::new(&[1], &mut memory).unwrap())];
        executor.run_into(NO_INPUTS, buffers, RunOptions::default().scope(&scope)).unwrap();
        assert_eq!(std::mem::replace(&mut memory, [f32::NAN]), [wanted]);
    }
}

#[test]
fn a_buffer_that_does_not_fit_is_an_error_of_its_own() {
    let refusal = |executor: &Executor, name: &str, shape: &[usize], input: Option<&str>| {
        let mut memory = [0.0_f32; 2];
        let mut buffer = OutputBuffer::new(shape, &mut memory).unwrap();
        if let Some(input) = input {
            buffer = buffer.also_input(input);
        }
        let x = floats(&[1.0, 2.0]);
        let error = executor.run_into([("x", x.view())], [(name, buffer)], RunOptions::default()).unwrap_err();
        (error.kind(), error.to_string().lines().next().unwrap().to_owned())
    };
    for place in [Place::Cpu, Place::Sim] {
        let executor = compile("input %x: f32[?]\n%y = neg %x\noutput %y", Options::default().device(place));
        let misshapen = r#"output "y" is f32[2], but its buffer is f32[1, 2]"#;
        assert_eq!(refusal(&executor, "y", &[1, 2], None), (ErrorKind::Output, misshapen.into()));
        assert_eq!(refusal(&executor, "z", &[2], None).0, ErrorKind::Input);
        assert_eq!(refusal(&executor, "y", &[2], Some("x")), (ErrorKind::Input, r#"input "x" is given twice"#.into()));
    }
}
