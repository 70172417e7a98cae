//! Variables: `load`, `store`, and outputs that are carried to the next run.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};

use oarlock_executor::{Executor, Options, Place, RunOptions, Scope, Tensor, TensorView, ir};

use crate::{Gate, compile, count, floats, y};

const NO_INPUTS: [(&str, TensorView<'static>); 0] = [];

fn value(scope: &Scope, name: &str) -> Vec<f32> {
    scope.get(name).unwrap().unwrap().as_slice().unwrap().to_vec()
}

fn scope_with(variables: &[(&str, f32)]) -> Scope {
    let scope = Scope::new();
    variables.iter().for_each(|&(name, value)| scope.set(name, floats(&[value])).unwrap());
    scope
}

#[test]
fn lookups_fall_through_and_children_are_freed_by_ownership() {
    let root = scope_with(&[("a", 1.0), ("b", 2.0)]);
    let child = root.child();
    let sibling = root.child();
    child.set("a", floats(&[3.0])).unwrap();
    assert_eq!([value(&child, "a"), value(&child, "b"), value(&sibling, "a")], [[3.0], [2.0], [1.0]]);
    drop(sibling);
    let deep = (0..100_000).fold(child, |scope, _| scope.child());
    assert_eq!((root.children(), value(&deep, "a")), (1, vec![3.0]));
    drop(deep);
    assert_eq!(root.children(), 0);
}

#[test]
fn loads_and_stores_keep_their_order_through_branches_and_loops() {
    let text = r#"
        input %n: i64[]
        %yes = constant bool[] true
        %two = constant i64[] 2
        %y = load name="a" type=f32[1]
        %doubled = add %y, %y
        store %doubled name="a"
        %last, %trace = loop %n, %yes, %y (%trip: i64[], %going: bool[], %kept: f32[1]) {
          %a = load name="a" type=f32[1]
          %early = less %trip, %two
          if %early {
            %b = load name="b" type=f32[1]
            %sum = add %a, %b
            store %sum name="b"
            yield
          } else {
            store %kept name="a"
            yield
          }
          yield %going, %kept, %a
        }
        %z = load name="b" type=f32[1]
        output %y
        output %z
        output %trace
    "#;
    for (place, optimize) in [(Place::Cpu, true), (Place::Cpu, false), (Place::Sim, true)] {
        let executor = compile(text, Options::default().device(place).optimize(optimize));
        assert_eq!((executor.inputs().len(), executor.outputs().len()), (1, 3));
        for (trips, a, b, trace) in
            [(0, 2.0, 10.0, &[][..]), (1, 2.0, 12.0, &[2.0]), (4, 1.0, 14.0, &[2.0, 2.0, 2.0, 1.0])]
        {
            let root = scope_with(&[("a", 1.0), ("b", 10.0)]);
            let scope = root.child();
            let outputs = executor.run_with([("n", count(trips).view())], RunOptions::default().scope(&scope)).unwrap();
            assert_eq!((y(&outputs), outputs["z"].as_slice::<f32>().unwrap()), (vec![1.0], &[b][..]));
            assert_eq!(outputs["trace"].as_slice::<f32>().unwrap(), trace);
            assert_eq!([value(&scope, "a"), value(&scope, "b"), value(&root, "a")], [[a], [b], [1.0]]);
        }
    }
}

const GATED: &str = r#"
    %a = load name="a" type=f32[?]
    %next = add %a, %a
    store %next name="a"
    %y = custom %next name="gate" results=[f32[?]]
    store %y name="b"
    output %y
"#;

fn run_in(executor: &Executor, scope: &Scope) -> Result<Vec<f32>, String> {
    let outputs = executor.run_with(NO_INPUTS, RunOptions::default().scope(scope));
    outputs.map(|outputs| y(&outputs)).map_err(|error| error.to_string())
}

#[test]
fn stores_take_effect_together_and_only_on_success() {
    let fails = Arc::new(AtomicBool::new(true));
    let switch = fails.clone();
    let gate = Gate(move |_: &ir::Custom| if switch.load(Ordering::Relaxed) { Err("closed".into()) } else { Ok(()) });
    let executor = compile(GATED, Options::default().kernel("gate", gate));
    let scope = scope_with(&[("a", 1.0)]);
    assert!(run_in(&executor, &scope).unwrap_err().contains("closed"));
    fails.store(false, Ordering::Relaxed);
    executor.inspect_with(NO_INPUTS, RunOptions::default().scope(&scope)).unwrap();
    assert!(value(&scope, "a") == [1.0] && scope.get("b").unwrap().is_none());
    assert_eq!([run_in(&executor, &scope), run_in(&executor, &scope)], [Ok(vec![2.0]), Ok(vec![4.0])]);
    assert_eq!([value(&scope, "a"), value(&scope, "b")], [[4.0]; 2]);
}

#[test]
fn a_second_concurrent_writer_is_an_error() {
    let barrier = Arc::new(Barrier::new(2));
    let inside = barrier.clone();
    let gate = Gate(move |_: &ir::Custom| {
        (0..2).for_each(|_| _ = inside.wait());
        Ok(())
    });
    let executor = compile(GATED, Options::default().kernel("gate", gate));
    let scope = scope_with(&[("a", 1.0)]);
    std::thread::scope(|threads| {
        let first = threads.spawn(|| run_in(&executor, &scope));
        barrier.wait();
        let meanwhile = (run_in(&executor, &scope), scope.set("b", floats(&[0.0])), scope.set("c", floats(&[0.0])));
        barrier.wait();
        assert!(meanwhile.0.unwrap_err().contains("variable \"a\" is being written by a run that has not ended"));
        assert!(meanwhile.1.is_err() && meanwhile.2.is_ok());
        assert_eq!(first.join().unwrap(), Ok(vec![2.0]));
    });
    scope.set("a", floats(&[0.0])).unwrap();
}

#[test]
fn a_missing_scope_or_variable_and_a_wrong_type_are_named() {
    let executor = compile(GATED, Options::default().kernel("gate", Gate(|_: &ir::Custom| Ok(()))));
    assert_eq!(
        executor.run(NO_INPUTS).unwrap_err().to_string(),
        "the model uses variable \"a\", so its run needs a scope"
    );
    let scope = Scope::new();
    assert_eq!(run_in(&executor, &scope).unwrap_err(), "variable \"a\" is not in the scope; set it to a f32[?] first");
    scope.set("a", count(1)).unwrap();
    assert_eq!(run_in(&executor, &scope).unwrap_err(), "variable \"a\" is i64[], but must be f32[?]");
}

#[test]
fn a_variable_that_a_matmul_reads_is_not_compiled_in() {
    let text = "input %x: f32[1, 1]\n%w = load name=\"w\" type=f32[1, 1]\n%y = matmul %x, %w\noutput %y";
    let executor = compile(text, Options::default());
    let scope = Scope::new();
    for weight in [2.0_f32, 3.0] {
        let matrix = Tensor::new(&[1, 1], &[weight]).unwrap();
        scope.set("w", matrix.clone()).unwrap();
        let outputs = executor.run_with([("x", matrix.view())], RunOptions::default().scope(&scope)).unwrap();
        assert_eq!(y(&outputs), [weight * weight]);
    }
}

#[test]
fn an_output_is_carried_to_the_next_run_in_each_scope_with_no_copy() {
    let text = "input %x: f32[?]\ninput %total: f32[?]\n%y = add %x, %total\noutput %y";
    for place in [Place::Cpu, Place::Sim] {
        let executor = compile(text, Options::default().device(place).carry("y", "total"));
        let root = scope_with(&[("total", 0.0)]);
        let scopes = [root.child(), root.child()];
        for (turn, wanted) in [1.0, 2.0, 4.0, 6.0].into_iter().enumerate() {
            let x = floats(&[turn as f32 + 1.0]);
            let options = RunOptions::default().scope(&scopes[turn % 2]);
            let outputs = executor.run_with([("x", x.view())], options).unwrap();
            let kept = scopes[turn % 2].get("total").unwrap().unwrap();
            assert_eq!((y(&outputs), kept.bytes()), (vec![wanted], outputs["y"].bytes()));
            assert_eq!(std::ptr::eq(kept.bytes(), outputs["y"].bytes()), place == Place::Cpu);
        }
        let x = floats(&[1.0]);
        let options = RunOptions::default().scope(&scopes[0]);
        let plan = executor.inspect_with([("x", x.view())], options).unwrap();
        assert_eq!(
            plan.steps.iter().filter(|step| step.operation == "upload").count(),
            usize::from(place == Place::Sim)
        );
        assert_eq!(y(&executor.run_with([("x", x.view()), ("total", x.view())], options).unwrap()), [2.0]);
    }
}
