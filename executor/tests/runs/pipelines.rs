//! Pipelines: where they are cut, how batches flow through them, and how they fail.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use oarlock_executor::ir::{Custom, Instruction, Program};
use oarlock_executor::pipeline::{Partition, Pipeline, PipelineOptions};
use oarlock_executor::{
    Cancellation, Error, ErrorKind, Executor, Options, Profile, RunOptions, Scope, Tensor, TensorView,
};

use crate::{Gate, count, floats, ramp, y};

fn parse(text: &str) -> Program {
    Program::parse(&format!("oarlock 1\n{text}")).unwrap()
}

fn alone() -> PipelineOptions {
    PipelineOptions::new(Options::default().threads(1))
}

/// Products with these widths, named `m0` onwards, each with its activation.
fn layers(widths: &[usize]) -> Program {
    let mut text = format!("input %h0 \"x\": f32[?, {}]\n", widths[0]);
    for (layer, pair) in widths.windows(2).enumerate() {
        let weights: Vec<_> = (0..pair[0] * pair[1]).map(|index| ((index + layer) % 5) as f32 / 64.0 - 0.03).collect();
        text += &format!("%w{layer} = constant f32{pair:?} {weights:?}\n");
        text += &format!("%p{layer} = matmul %h{layer}, %w{layer} @\"m{layer}\"(MatMul)\n");
        text += &format!("%h{} = tanh %p{layer} @\"t{layer}\"(Tanh)\n", layer + 1);
    }
    parse(&format!("{text}output %h{} \"y\"", widths.len() - 1))
}

fn cut(widths: &[usize], options: PipelineOptions) -> Result<Partition, Error> {
    Partition::new(layers(widths), options, [("x", ramp(&[16, widths[0]]).view())])
}

fn last_nodes(partition: &Partition) -> Vec<&str> {
    partition.stages().iter().map(|stage| stage.last_node.as_ref().unwrap().name()).collect()
}

/// `((x + 1) * 2) - x`, in three stages, the last of which reads the input too.
fn three_stages(options: PipelineOptions) -> Pipeline {
    let program = parse(
        r#"input %x: f32[?]
        %one = constant f32[] 1
        %two = constant f32[] 2
        %a = add %x, %one @"0"(Add)
        %b = mul %a, %two @"1"(Mul)
        %y = sub %b, %x @"2"(Sub)
        output %y
        output %a
        output %two"#,
    );
    Pipeline::new(Partition::new(program, options.stages(3), [("x", floats(&[0.0; 4]).view())]).unwrap()).unwrap()
}

fn unfused() -> PipelineOptions {
    PipelineOptions::new(Options::default().threads(1).optimize(false))
}

fn stage_of(instruction: &Instruction) -> usize {
    instruction.sources()[0].name().parse().unwrap()
}

fn wait_until(holds: impl Fn() -> bool) {
    while !holds() {
        std::thread::yield_now();
    }
}

#[test]
fn stages_are_balanced_keep_their_fusions_and_hold_their_own_weights() {
    let partition = cut(&[64; 7], alone().stages(3)).unwrap();
    assert_eq!(last_nodes(&partition), ["m1", "m3", "m5"]);
    for stage in partition.stages() {
        assert_eq!((stage.instructions, stage.weight_bytes, stage.sent_bytes), (2, 2 * 64 * 64 * 4, 16 * 64 * 4));
    }
    let weights: Vec<_> =
        Pipeline::new(partition).unwrap().statistics().iter().map(|stage| stage.weight_bytes).collect();
    assert_eq!(weights, [2 * 64 * 64 * 4; 3]);
    assert_eq!(last_nodes(&cut(&[256, 256, 64, 64, 64, 64], alone().stages(2)).unwrap()), ["m0", "m4"]);
}

#[test]
fn cuts_follow_names_and_memory_limits() {
    assert_eq!(last_nodes(&cut(&[64; 7], alone().cut_after("t4").cut_after("m0")).unwrap()), ["m0", "m4", "m5"]);
    assert_eq!(last_nodes(&cut(&[64; 8], alone().stages(3).cut_after("m0")).unwrap()), ["m0", "m3", "m6"]);

    let x = ramp(&[16, 64]);
    let limit = 48 << 10;
    let partition = cut(&[64; 7], alone().stages(2).stage(0, |own| own.memory_limit(limit))).unwrap();
    assert_eq!(last_nodes(&partition), ["m1", "m5"]);
    let wanted = Executor::new(layers(&[64; 7]), Options::default()).unwrap().run([("x", x.view())]).unwrap();
    assert_eq!(y(&Pipeline::new(partition).unwrap().run([("x", x.view())]).unwrap()), y(&wanted));

    let error =
        Pipeline::new(cut(&[64; 7], alone().stages(2).stage(1, |own| own.memory_limit(1000))).unwrap()).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Memory && error.to_string().starts_with("stage 1: not enough memory"),
        "{error}"
    );
}

#[test]
fn a_tensor_does_not_cross_for_its_shape_alone() {
    let program = parse(
        r#"input %x: f32[?, 100]
        %small = reduce %x reduction=sum @"first"(ReduceSum)
        %more = exp %small
        %shape = shape %x
        %y = expand %more, %shape
        output %y"#,
    );
    let partition = Partition::new(program, alone().cut_after("first"), [("x", ramp(&[9, 100]).view())]).unwrap();
    assert_eq!(partition.stages()[0].sent_bytes, 4 + 2 * 8);
}

#[test]
fn options_that_make_no_sense_are_refused() {
    for (options, words) in [
        (alone().stages(0), "from 1 to"),
        (alone().stages(4), "has work for 3 at most"),
        (alone().micro_batches(0), "needs a micro-batch"),
        (alone().credits(0), "and a credit"),
        (alone().stages(1).cut_after("m0"), "too many"),
        (alone().cut_after("nowhere"), "no such node"),
        (alone().cut_after("m2"), "nothing is left"),
        (alone().cut_after("m0").cut_after("t0"), "the same place"),
        (alone().stage(1, |own| own), "numbered 0 to 0"),
        (alone().batch_axis("z", None), "no such input"),
        (alone().batch_axis("x", Some(2)), "no axis 2"),
    ] {
        let error = cut(&[8; 4], options).unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains(words), "{error}");
    }
    let fixed = cut(&[8; 4], alone().micro_batches(2).batch_axis("x", Some(1))).unwrap_err();
    assert!(fixed.to_string().contains(r#"the model fixes axis 1 of input "x""#), "{fixed}");
}

#[test]
fn inputs_are_split_along_their_own_axes_or_shared() {
    let program = parse(
        "input %x: f32[?, 2]
        input %state: f32[2, ?]
        input %bias: f32[?]
        input %gain: f32[1] = f32[1] [10]
        %turned = transpose %state
        %sum = add %x, %turned
        %moved = add %sum, %bias
        %scaled = mul %moved, %gain
        %y = transpose %scaled
        output %y",
    );
    let x = ramp(&[3, 2]);
    let state = Tensor::new(&[2, 3], &[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0]).unwrap();
    let bias = floats(&[100.0, 200.0]);
    let common = Options::default().overridable(["gain"]);
    let inputs = [("x", x.view()), ("state", state.view()), ("bias", bias.view())];
    let options = PipelineOptions::new(common.clone()).stages(2).micro_batches(2);
    let error = Partition::new(program.clone(), options.clone(), inputs.clone()).unwrap_err();
    assert!(error.to_string().contains(r#""x" has 3 rows along axis 0, and "state" has 2"#), "{error}");

    let options = options.batch_axis("state", Some(1)).batch_axis("bias", None);
    let pipeline = Pipeline::new(Partition::new(program.clone(), options, inputs.clone()).unwrap()).unwrap();
    let whole = Executor::new(program, common).unwrap();
    assert_eq!(y(&pipeline.run(inputs.clone()).unwrap()), y(&whole.run(inputs.clone()).unwrap()));
    assert_eq!(pipeline.run(inputs[..2].to_vec()).unwrap_err(), whole.run(inputs[..2].to_vec()).unwrap_err());
}

#[test]
fn values_skip_stages_and_batches_of_any_length_are_joined_in_order() {
    let pipeline = three_stages(unfused().micro_batches(3));
    let profile = Profile::new();
    for rows in [0, 1, 2, 3, 8] {
        let x = Vec::from_iter((0..rows).map(|row| row as f32));
        let outputs = pipeline.run_with([("x", floats(&x).view())], RunOptions::default().profile(&profile)).unwrap();
        assert_eq!(y(&outputs), Vec::from_iter(x.iter().map(|x| x + 2.0)));
        assert_eq!(outputs["a"].as_slice::<f32>().unwrap(), Vec::from_iter(x.iter().map(|x| x + 1.0)));
        assert_eq!(outputs["two"].as_slice::<f32>().unwrap(), [2.0]);
    }
    let spans = profile.take_spans();
    assert_eq!(spans.len(), 3 * (1 + 2 + 3 + 3));
    assert!(spans.iter().all(|span| span.step.sources[0].name() == span.thread.to_string()));
    for stage in 0..3 {
        let micro_batches = spans.iter().filter(|span| span.stage == stage).map(|span| span.micro_batch);
        assert_eq!(Vec::from_iter(micro_batches), [0, 0, 1, 0, 1, 2, 0, 1, 2]);
    }
}

#[test]
fn a_stream_is_not_drained_between_batches_and_is_held_back_by_its_credits() {
    let pipeline = three_stages(unfused().micro_batches(2).credits(2));
    let root = Scope::new();
    let taken = AtomicUsize::new(0);
    let mut delivered = 0;
    let batches =
        (0..50).map(|batch| [("x", floats(&[batch as f32, 0.0]))]).inspect(|_| _ = taken.fetch_add(1, SeqCst));
    let stream = pipeline.stream(batches, RunOptions::default().scope(&root), |outputs| {
        // Four edges of two credits reach from this batch's last micro-batch to the first of the fourth after it.
        let allowed = (delivered + 5).min(50);
        wait_until(|| taken.load(SeqCst) >= allowed);
        assert!(taken.load(SeqCst) == allowed && root.children() <= 5);
        assert_eq!(y(&outputs), [delivered as f32 + 2.0, 2.0]);
        delivered += 1;
        Ok(())
    });
    assert_eq!((stream, delivered, root.children()), (Ok(()), 50, 0));
}

#[test]
fn a_stream_ends_at_a_bad_batch_or_when_its_consumer_fails() {
    let pipeline = three_stages(unfused().micro_batches(2));
    let mut delivered = 0;
    let batches = (0..).map(|batch| [("x", if batch == 3 { count(0) } else { floats(&[1.0, 2.0]) })]);
    let tally = |_| {
        delivered += 1;
        Ok(())
    };
    let error = pipeline.stream(batches, RunOptions::default(), tally).unwrap_err();
    assert_eq!((error.kind(), delivered), (ErrorKind::Input, 3));

    let endless = std::iter::repeat([("x", floats(&[1.0, 2.0]))]);
    let error = pipeline.stream(endless, RunOptions::default(), |_| Err("the disk is full".into())).unwrap_err();
    assert_eq!(error.to_string(), "the consumer of results failed: the disk is full");
}

#[test]
fn a_failure_ends_a_stream_whose_next_batch_waits_for_its_last_result() {
    let pipeline = three_stages(unfused());
    let (sender, receiver) = std::sync::mpsc::channel();
    sender.send([("x", floats(&[1.0]))]).unwrap();
    let stop_at_ten = |_: &Instruction, results: &[TensorView<'_>]| {
        if results[0].as_slice::<f32>().is_ok_and(|x| x[0].abs() >= 10.0) { Err("too large".into()) } else { Ok(()) }
    };
    let again = move |outputs: oarlock_executor::Outputs| Ok(sender.send([("x", outputs["y"].clone())])?);
    let error = pipeline.stream(receiver, RunOptions::default().observer(&stop_at_ten), again).unwrap_err();
    assert!(error.to_string().contains("too large"), "{error}");
}

#[test]
fn all_stages_work_at_once_on_threads_that_are_kept() {
    let pipeline = three_stages(unfused().micro_batches(3));
    let threads = Mutex::new(std::collections::HashSet::new());
    for _ in 0..3 {
        let seen = [(); 3].map(|()| AtomicUsize::new(0));
        let inside = AtomicUsize::new(0);
        let meet = |instruction: &Instruction, _: &[TensorView<'_>]| {
            let stage = stage_of(instruction);
            threads.lock().unwrap().insert(std::thread::current().id());
            if seen[stage].fetch_add(1, SeqCst) + stage == 2 {
                inside.fetch_add(1, SeqCst);
                wait_until(|| inside.load(SeqCst) == 3);
            }
            Ok(())
        };
        pipeline.run_with([("x", floats(&[0.0; 3]).view())], RunOptions::default().observer(&meet)).unwrap();
    }
    assert_eq!(threads.into_inner().unwrap().len(), 3);
}

#[test]
fn pipelines_and_their_callers_live_side_by_side() {
    let pipelines = [2, 3].map(|parts| three_stages(unfused().micro_batches(parts)));
    let root = Scope::new();
    std::thread::scope(|threads| {
        for caller in 0..4 {
            let pipeline = &pipelines[caller % 2];
            let options = RunOptions::default().scope(&root);
            threads.spawn(move || {
                for _ in 0..20 {
                    let outputs = pipeline.run_with([("x", floats(&[caller as f32; 4]).view())], options).unwrap();
                    assert_eq!(y(&outputs), [caller as f32 + 2.0; 4]);
                }
            });
        }
    });
    assert_eq!(root.children(), 0);
}

/// A gate, then `n` trips, then another gate: a stage each.
const ENDLESS: &str = r#"
    input %x: f32[?]
    input %n: i64[]
    %yes = constant bool[] true
    %a = custom %x name="gate" results=[f32[?]] attributes=["first": int 1]
    %b = loop %n, %yes, %a (%trip: i64[], %going: bool[], %total: f32[?]) {
      %next = custom %total name="trip" results=[f32[?]]
      yield %going, %next
    }
    %y = custom %b name="gate" results=[f32[?]]
    output %y
"#;

#[test]
fn a_failure_a_timeout_or_a_cancellation_stops_a_stage_that_would_never_end() {
    let trips = Arc::new(AtomicUsize::new(0));
    let armed = Arc::new(AtomicBool::new(false));
    let signal = Cancellation::new();
    let seen = trips.clone();
    let counted = trips.clone();
    let is_armed = armed.clone();
    let gate = Gate(move |call: &Custom| {
        if call.attributes.is_empty() && is_armed.swap(false, SeqCst) {
            wait_until(|| seen.load(SeqCst) > 0);
            Err("planted".into())
        } else {
            Ok(())
        }
    });
    let trip = Gate(move |_: &Custom| Ok(_ = counted.fetch_add(1, SeqCst)));
    let options = PipelineOptions::new(Options::default().threads(1).kernel("gate", gate).kernel("trip", trip));
    let x = floats(&[1.0]);
    let root = Scope::new();
    let partition = Partition::new(parse(ENDLESS), options.stages(3), [("x", x.view()), ("n", count(1).view())]);
    let pipeline = Pipeline::new(partition.unwrap()).unwrap();
    let _bystander = root.child();
    let fails = |lengths: &[i64], options: RunOptions<'_>| {
        let batches = lengths.iter().map(|&n| [("x", x.clone()), ("n", count(n))]);
        let error = pipeline.stream(batches, options.scope(&root), |_| Ok(())).unwrap_err();
        assert!(root.children() == 1 && pipeline.statistics().iter().all(|stage| stage.live_bytes == 0));
        assert_eq!(y(&pipeline.run([("x", x.view()), ("n", count(0).view())]).unwrap()), [1.0]);
        trips.store(0, SeqCst);
        (error.kind(), error.to_string())
    };

    armed.store(true, SeqCst);
    let (kind, message) = fails(&[0, i64::MAX], RunOptions::default());
    assert!(
        kind == ErrorKind::Instruction && message.starts_with("stage 2: ") && message.contains("planted"),
        "{message}"
    );

    let (kind, message) = fails(&[i64::MAX], RunOptions::default().timeout(Duration::from_millis(100)));
    assert!(
        kind == ErrorKind::Timeout && message.starts_with("stage ") && message.ends_with("limit of 100ms"),
        "{message}"
    );

    std::thread::scope(|threads| {
        threads.spawn(|| {
            wait_until(|| trips.load(SeqCst) > 0);
            signal.cancel();
        });
        let stopped = fails(&[i64::MAX], RunOptions::default().cancellation(&signal));
        assert_eq!(stopped, (ErrorKind::Cancelled, "stage 1: the run was cancelled".into()));
    });
}

#[test]
fn an_infinity_may_cross_a_cut_but_not_reach_an_output() {
    let program = parse("input %x: f32[?]\n%a = reciprocal %x\n%y = exp %a\noutput %y");
    let pipeline =
        Pipeline::new(Partition::new(program, unfused().stages(2), [("x", floats(&[1.0]).view())]).unwrap()).unwrap();
    let run = |x: f32| pipeline.run_with([("x", floats(&[x]).view())], RunOptions::default().check_finite(true));
    assert_eq!(y(&run(-0.0).unwrap()), [0.0]);
    assert!(run(0.0).unwrap_err().to_string().contains("the first infinity came from an unnamed reciprocal"));
}

/// The first stage stores, and the second may fail.
const TALLY: &str = r#"
    input %x: f32[?]
    input %at: i64[]
    %before = load name="total" type=f32[]
    %sum = reduce %x reduction=sum
    %after = add %before, %sum @"add"(Add)
    store %after name="total" @"keep"(Store)
    %y = gather %x, %at axis=0
    store %y name="picked"
    output %y
"#;

#[test]
fn stores_take_effect_together_and_only_if_every_stage_succeeds() {
    let root = Scope::new();
    let x = floats(&[1.0, 2.0]);
    root.set("total", Tensor::new(&[], &[10.0_f32]).unwrap()).unwrap();
    let scope = root.child();
    let inputs = |at| [("x", x.clone()), ("at", count(at))];
    let start = |options| Pipeline::new(Partition::new(parse(TALLY), options, [("x", x.view())]).unwrap()).unwrap();
    let number = |scope: &Scope, name| scope.get(name).unwrap().map(|value| value.as_slice::<f32>().unwrap()[0]);
    let pipeline = start(unfused().cut_after("add"));
    let options = RunOptions::default().scope(&scope);
    assert_eq!((pipeline.inputs().len(), pipeline.outputs().len()), (2, 1));

    let error = pipeline.stream([inputs(0), inputs(1), inputs(2)], options, |_| Ok(())).unwrap_err();
    assert!(error.to_string().starts_with("stage 1: "), "{error}");
    assert_eq!([number(&scope, "total"), number(&scope, "picked")], [Some(16.0), Some(2.0)]);
    assert_eq!((number(&root, "total"), scope.children()), (Some(10.0), 0));

    let at = count(0);
    let views = [("x", x.view()), ("at", at.view())];
    assert!(pipeline.run(views.clone()).unwrap_err().to_string().contains("needs a scope"));
    let error = start(unfused().micro_batches(2)).run_with(views.clone(), options).unwrap_err();
    assert!(error.to_string().contains(r#"at node "keep" (Store)"#), "{error}");

    let intrude = |_: &Instruction, _: &[TensorView<'_>]| Ok(scope.set("total", x.clone())?);
    let error = pipeline.run_with(views, options.observer(&intrude)).unwrap_err();
    assert!(error.to_string().contains("is being written"), "{error}");
    assert_eq!(number(&scope, "total"), Some(16.0));
}

#[test]
fn micro_batches_share_what_is_loaded_and_split_what_is_carried() {
    let program = parse(
        r#"input %x: f32[?]
        input %state: f32[?]
        %gain = load name="gain" type=f32[]
        %scaled = mul %state, %gain
        %y = add %scaled, %x
        output %y"#,
    );
    let scope = Scope::new();
    let x = floats(&[1.0, 2.0, 3.0]);
    let mut seen = Vec::new();
    scope.set("gain", Tensor::new(&[], &[10.0_f32]).unwrap()).unwrap();
    scope.set("state", floats(&[0.0; 3])).unwrap();
    let options =
        PipelineOptions::new(Options::default().optimize(false).carry("y", "state")).stages(2).micro_batches(2);
    let pipeline = Pipeline::new(Partition::new(program, options, [("x", x.view())]).unwrap()).unwrap();
    let note = |outputs| {
        seen.push(y(&outputs));
        Ok(())
    };
    pipeline.stream(vec![[("x", x)]; 3], RunOptions::default().scope(&scope), note).unwrap();
    assert_eq!(seen, [[1.0, 2.0, 3.0], [11.0, 22.0, 33.0], [111.0, 222.0, 333.0]]);
}
