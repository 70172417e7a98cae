//! Sequences in frames: what they share, what they cost, and how they pass between stages.

use oarlock_executor::ir::Program;
use oarlock_executor::pipeline::{Partition, Pipeline, PipelineOptions};
use oarlock_executor::{Options, Place, Tensor, TensorView};

use crate::{compile, count, floats, ramp, y};

/// A queue of rows: each trip takes one from the front, and appends its double in a branch. Those of `x` stay as they were.
const QUEUE: &str = "
    input %x: f32[?, ?]
    input %n: i64[]
    %yes = constant bool[] true
    %zero = constant i64[] 0
    %rows = sequence_split %x axis=0
    %last = loop %n, %yes, %rows (%trip: i64[], %going: bool[], %queue: sequence<f32[*]>) {
      %front = sequence_at %queue, %zero
      %rest = sequence_erase %queue, %zero
      %double = add %front, %front
      %next = if %going {
        %longer = sequence_insert %rest, %double
        yield %longer
      } else {
        yield %rest
      }
      yield %going, %next
    }
    %y = sequence_concat %last axis=0
    %columns = sequence_concat %rows axis=1 new_axis=true
    output %y
    output %columns
";

#[test]
fn a_change_leaves_the_sequence_that_it_was_made_from_as_it_was() {
    let x = Tensor::new(&[3, 2], &[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0]).unwrap();
    for options in [Options::default(), Options::default().optimize(false), Options::default().device(Place::Sim)] {
        let executor = compile(QUEUE, options);
        let outputs = executor.run([("x", x.view()), ("n", count(4).view())]).unwrap();
        assert_eq!(y(&outputs), [6.0, 8.0, 10.0, 12.0, 4.0, 8.0]);
        assert_eq!(outputs["columns"].as_slice::<f32>().unwrap(), [1.0, 3.0, 5.0, 2.0, 4.0, 6.0]);
        assert_eq!(executor.statistics().live_bytes, 0);
    }
}

#[test]
fn parts_of_any_width_along_an_inner_axis_are_cut_out_and_joined_again() {
    let text = "input %x: u8[?, ?]\ninput %lengths: i64[?]\ninput %at: i64[]\n%s = sequence_split %x, %lengths axis=1\n\
        %part = sequence_at %s, %at\n%y = sequence_concat %s axis=-1\noutput %part\noutput %y";
    let executor = compile(text, Options::default());
    let lengths = Tensor::new(&[6], &[1_i64, 2, 0, 4, 8, 3]).unwrap();
    let elements = Vec::from_iter((0..70 * 18).map(|position| (position % 251) as u8));
    let x = TensorView::new(&[70, 18], &elements).unwrap();
    for (at, columns) in (0..).zip([0..1, 1..3, 3..3, 3..7, 7..15, 15..18]) {
        let outputs = executor.run([("x", x.clone()), ("lengths", lengths.view()), ("at", count(at).view())]).unwrap();
        assert_eq!(outputs["part"].shape(), [70, columns.len()]);
        assert!(outputs["part"].bytes().iter().eq(elements.chunks(18).flat_map(|row| &row[columns.clone()])));
        assert_eq!(outputs["y"].bytes(), elements);
    }
}

#[test]
fn trips_plan_once_and_hold_only_the_items_that_are_left() {
    // The input is borrowed. A queue of 16 KiB and two outputs fit, and a thousand rows would not.
    let executor = compile(QUEUE, Options::default().memory_limit(64 << 10));
    let x = ramp(&[4, 1024]);
    let plans_after = |trips| {
        executor.run([("x", x.view()), ("n", count(trips).view())]).unwrap();
        executor.statistics().plan_misses
    };
    assert_eq!(plans_after(1), plans_after(1000));
}

#[test]
fn a_growing_sequence_counts_against_the_memory_limit_and_is_freed_after_a_failure() {
    let growing = QUEUE.replace("sequence_insert %rest", "sequence_insert %queue");
    let executor = compile(&growing, Options::default().memory_limit(64 << 10));
    let error = executor.run([("x", ramp(&[4, 1024]).view()), ("n", count(100).view())]).unwrap_err();
    assert_eq!(error.kind(), oarlock_executor::ErrorKind::Memory, "{error}");
    assert_eq!(executor.statistics().live_bytes, 0);
}

#[test]
fn what_cannot_be_a_sequence_or_come_of_one_is_an_error() {
    let executor = compile(QUEUE, Options::default());
    let failure = |shape: &[usize], trips| {
        let x = TensorView::new::<f32>(shape, &[]).unwrap();
        executor.run([("x", x), ("n", count(trips).view())]).unwrap_err().to_string()
    };
    assert!(failure(&[0, 2], 1).contains("index 0 is out of range for a sequence of length 0"));
    assert!(failure(&[0, 2], 0).contains("an empty sequence cannot be joined"));
    assert!(failure(&[1 << 40, 0], 0).contains("tensors is over the limit"));

    let unpacking = "input %x: f32[?]\ninput %shapes: i64[?, ?]\n%s = sequence_unpack %x, %shapes\n\
        %y = sequence_concat %s axis=0\noutput %y";
    let executor = compile(unpacking, Options::default());
    for (shapes, message) in [
        ([1_i64, -1, 2, -1], "need 3 elements, not 2"),
        ([-1, 1, 1, -1], "item 0 of the sequence cannot have the shape [-1, 1]"),
        ([1, 1, 1, -1], "item 1 has shape [1], which cannot be joined with [1, 1]"),
        ([i64::MAX, 0, 2, -1], "over the limit"),
    ] {
        let shapes = TensorView::new(&[2, 2], &shapes).unwrap();
        let error = executor.run([("x", floats(&[1.0, 2.0]).view()), ("shapes", shapes)]).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
    for misuse in ["%y = neg %s\noutput %y", "output %s"] {
        let text = format!("oarlock 2\n%s = sequence_new of=f32\n{misuse}\nend");
        assert!(Program::parse(&text).unwrap_err().to_string().contains("sequence"));
    }
}

#[test]
fn a_sequence_passes_from_one_stage_to_the_next() {
    let program = Program::parse(&format!("oarlock 2\n{QUEUE}\nend")).unwrap();
    let x = ramp(&[3, 2]);
    let trips = count(2);
    let inputs = || [("x", x.view()), ("n", trips.view())];
    let pipeline =
        Pipeline::new(Partition::new(program, PipelineOptions::default().stages(4), inputs()).unwrap()).unwrap();
    let staged = pipeline.run(inputs()).unwrap();
    for (name, whole) in compile(QUEUE, Options::default()).run(inputs()).unwrap().iter() {
        assert_eq!((staged[name].shape(), staged[name].bytes()), (whole.shape(), whole.bytes()));
    }
}
