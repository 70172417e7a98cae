//! What a repeated run allocates, by a counting allocator.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use oarlock_executor::ir::Custom;
use oarlock_executor::{Executor, Options, RunOptions, Tensor};

use crate::appends::{GROWING, Step, decoder, scope_of};
use crate::{COUNTING, Gate, WINDING, compile, count, floats, ramp, y};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: everything is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the system's allocator asks the same of a layout as this one does.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got the pointer from the system's allocator, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Each result takes a shared handle, and all of them one list. The last run's buffers are used again.
fn assert_allocates_only_results(executor: &Executor, inputs: &[(&str, &Tensor)]) {
    let run = || executor.run(inputs.iter().map(|(name, tensor)| (name, tensor.view()))).unwrap();
    (0..2).for_each(|_| drop(run()));
    let before = ALLOCATIONS.get();
    let results = run().iter().len();
    let allocations = ALLOCATIONS.get() - before;
    assert!((1..=1 + results).contains(&allocations), "{allocations} allocations for {results} results");
}

#[test]
fn a_repeated_run_allocates_nothing_but_its_results() {
    let digits = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/digits/digits.onnx");
    let attending = "
        input %ids: i64[]
        input %table: f32[4, 9, 16]
        %x = gather %table, %ids axis=0
        %normal = normalize %x axis=-1 epsilon=1e-5
        %keys = transpose %normal
        %scores = matmul %x, %keys
        %shares = softmax %scores axis=-1
        %mixed = matmul %shares, %x
        %y = reduce %mixed reduction=mean
        output %y";
    for optimize in [true, false] {
        let options = Options::default().threads(1).optimize(optimize).kernel("gate", Gate(|_: &Custom| Ok(())));
        assert_allocates_only_results(
            &Executor::load(digits, options.clone()).unwrap(),
            &[("images", &ramp(&[3, 1, 8, 8]))],
        );
        assert_allocates_only_results(
            &compile(attending, options.clone()),
            &[("ids", &count(2)), ("table", &ramp(&[4, 9, 16]))],
        );
        assert_allocates_only_results(&compile(WINDING, options), &[("x", &floats(&[0.0, 0.0])), ("n", &count(3))]);
    }
}

#[test]
fn many_trips_run_in_constant_memory() {
    let executor = compile(COUNTING, Options::default().threads(1).memory_limit(4096));
    let x = floats(&[0.0, 5.0]);
    let run = |trips: &Tensor| executor.run([("x", x.view()), ("n", trips.view())]).unwrap();
    let few = count(3);
    let many = count(20_000);
    run(&few);
    let before = ALLOCATIONS.get();
    let outputs = run(&many);
    assert!(ALLOCATIONS.get() - before <= 2);
    assert_eq!(y(&outputs), [20_000.0, 20_005.0]);
}

/// Beside its result, a run with a scope takes a list each for what it reads, appends to and stores.
#[test]
fn a_step_of_generation_allocates_nothing_for_its_caches() {
    const RESULT_AND_LISTS: usize = 2 + 3;
    let executor = decoder(GROWING, Options::default());
    let scope = scope_of(2, 0);
    for total in 1..20 {
        let step = Step::new(0, 1, &[total; 2]);
        let before = ALLOCATIONS.get();
        step.run(&executor, RunOptions::default().scope(&scope).outputs(&["y"])).unwrap();
        let allocations = ALLOCATIONS.get() - before;
        assert!(total < 4 || allocations <= RESULT_AND_LISTS, "{allocations} allocations for token {total}");
    }
}
