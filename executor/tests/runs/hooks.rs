//! Inputs, custom kernels, observers and seeds.

use std::sync::Mutex;

use oarlock_executor::ir::{Custom, Instruction, Program};
use oarlock_executor::pipeline::{Partition, PipelineOptions};
use oarlock_executor::{CustomKernel, ErrorKind, Executor, Failure, Options, RunOptions, TensorMut, TensorView, Type};

use crate::{Gate, compile, count, floats, y};

#[test]
fn a_size_that_does_not_fit_names_the_node_as_it_was_before_fusion() {
    let text = r#"
        input %x: f32[?]
        input %z: f32[?]
        %a = exp %x  @"first"(Exp)
        %b = add %a, %z  @"second"(Add)
        %y = neg %b  @"third"(Neg)
        output %y"#;
    let error = compile(text, Options::default())
        .run([("x", floats(&[1.0; 2]).view()), ("z", floats(&[1.0; 3]).view())])
        .unwrap_err();
    let wanted = "cannot run node \"second\" (Add)\n  shapes [2] and [3] do not broadcast on axis 0\n  inputs were: x [2], z [3]";
    assert_eq!(error.to_string(), wanted);
}

#[test]
fn a_default_is_compiled_in_unless_it_is_named_as_overridable() {
    let text = "input %x: f32[1]\ninput %bias: f32[1] = f32[1] [10]\n%y = add %x, %bias\noutput %y";
    let bound = compile(text, Options::default());
    let open = compile(text, Options::default().overridable(["bias"]));
    let one = floats(&[1.0]);
    let [short, full] =
        [&["x"][..], &["x", "bias"]].map(|names| names.iter().map(|name| (name, one.view())).collect::<Vec<_>>());
    assert_eq!([&bound, &open].map(|executor| y(&executor.run(short.clone()).unwrap())), [[11.0]; 2]);
    assert_eq!(y(&open.run(full.clone()).unwrap()), [2.0]);
    assert!(bound.run(full).unwrap_err().to_string().contains("Options::overridable"));
    assert!(open.run([("x", one.view()), ("x", one.view())]).unwrap_err().to_string().contains("given twice"));
}

#[test]
fn options_that_name_what_the_model_lacks_are_refused_by_name() {
    let text = "oarlock 1\ninput %x: f32[1]\ninput %bias: f32[1] = f32[1] [10]\n%y = add %x, %bias\noutput %y";
    let program = Program::parse(text).unwrap();
    for (options, wanted) in [
        (
            Options::default().overridable(["bias", "bais"]),
            r#"cannot make "bais" overridable: the model has no such input"#,
        ),
        (Options::default().carry("y", "z"), r#"cannot carry "y" to "z": the model has no such input"#),
        (Options::default().carry("z", "x"), r#"cannot carry "z" to "x": the model has no such output"#),
    ] {
        let no_sample: [(&str, TensorView<'_>); 0] = [];
        let errors = [
            Executor::new(program.clone(), options.clone()).unwrap_err(),
            oarlock_executor::optimize(&program, &options).unwrap_err(),
            Partition::new(program.clone(), PipelineOptions::new(options), no_sample).unwrap_err(),
        ];
        assert_eq!(errors.map(|error| error.to_string()), [wanted; 3]);
    }
}

#[test]
fn ordered_kernels_run_in_order_even_if_nothing_reads_them() {
    let calls = (0..8).map(|number| {
        format!(
            "%{number} = custom %x name=\"log\" results=[f32[1]] effects=[ordered] attributes=[\"n\": int {number}]\n"
        )
    });
    let text = format!("input %x: f32[1]\n{}output %x", calls.collect::<String>());
    let unregistered =
        Executor::new(Program::parse(&format!("oarlock 1\n{text}")).unwrap(), Options::default()).unwrap_err();
    assert_eq!(unregistered.to_string(), "no kernel is registered for {\"log\"}");

    let (sender, receiver) = std::sync::mpsc::channel();
    let log = Gate(move |call: &Custom| Ok(sender.send(call.attributes["n"].clone())?));
    let options = Options::default().threads(3).mode(oarlock_executor::Mode::Parallel).kernel("log", log);
    compile(&text, options).run([("x", floats(&[0.0]).view())]).unwrap();
    assert_eq!(
        receiver.try_iter().collect::<Vec<_>>(),
        (0..8).map(oarlock_executor::ir::Attribute::Int).collect::<Vec<_>>()
    );
}

#[test]
fn an_observer_sees_every_result_views_and_shapes_included() {
    let text =
        "input %x: f32[2, 2]\n%t = transpose %x\n%n = neg %t\n%s = shape %n\n%y = cast %s to=f32\noutput %y\noutput %n";
    let seen = Mutex::new(Vec::new());
    let note = |instruction: &Instruction, results: &[TensorView<'_>]| {
        seen.lock().unwrap().push((instruction.op().name(), results[0].as_slice::<f32>().unwrap_or_default().to_vec()));
        Ok(())
    };
    let x = TensorView::new(&[2, 2], &[1.0_f32, 2.0, 3.0, 4.0]).unwrap();
    compile(text, Options::default().optimize(false))
        .run_with([("x", x)], RunOptions::default().observer(&note))
        .unwrap();
    let wanted = [
        ("transpose", vec![1.0, 3.0, 2.0, 4.0]),
        ("neg", vec![-1.0, -3.0, -2.0, -4.0]),
        ("shape", vec![]),
        ("cast", vec![2.0, 2.0]),
    ];
    assert_eq!(seen.into_inner().unwrap(), wanted);
}

#[test]
fn the_finite_check_names_the_first_nan_and_lets_a_mask_through() {
    let text = r#"
        input %x: f32[2]
        %a = log %x  @"logarithm"(Log)
        %y = softmax %a axis=0  @"shares"(Softmax)
        output %y"#;
    let executor = compile(text, Options::default());
    let run = |x: [f32; 2]| executor.run_with([("x", floats(&x).view())], RunOptions::default().check_finite(true));
    assert_eq!(y(&run([0.0, 1.0]).unwrap()), [0.0, 1.0]);
    assert!(
        run([1.0, -1.0])
            .unwrap_err()
            .to_string()
            .starts_with("cannot run node \"logarithm\" (Log)\n  it is the first to make a NaN, at element 1")
    );
    let later = run([0.0, 0.0]).unwrap_err().to_string();
    assert!(
        later.starts_with("cannot run node \"shares\"")
            && later.contains("first infinity came from node \"logarithm\""),
        "{later}"
    );
    assert_eq!(run([f32::NAN, 1.0]).unwrap_err().kind(), ErrorKind::Input);
}

#[test]
fn random_values_follow_the_seed_and_the_trip() {
    let text = "
        input %n: i64[]
        %yes = constant bool[] true
        %y = loop %n, %yes (%trip: i64[], %going: bool[]) {
          %shape = constant i64[1] [1]
          %noise = random %shape distribution=uniform
          yield %going, %noise
        }
        output %y";
    let executor = compile(text, Options::default().seed(7));
    let draw = |options| y(&executor.run_with([("n", count(2).view())], options).unwrap());
    let first = draw(RunOptions::default());
    assert_ne!(first[0], first[1]);
    assert_eq!(first, draw(RunOptions::default().seed(7)));
    assert_ne!(first, draw(RunOptions::default().seed(8)));
}

#[test]
fn a_kernel_finds_zeros_in_its_results_whatever_it_wrote_there_before() {
    struct Count;
    impl CustomKernel for Count {
        fn result_types(&self, _: &Custom, operands: &[Type]) -> Result<Vec<Type>, Failure> {
            Ok(operands.to_vec())
        }

        fn run(&self, _: &Custom, _: &[TensorView<'_>], results: &mut [TensorMut<'_>]) -> Result<(), Failure> {
            results[0].as_mut_slice::<f32>()?[0] += 1.0;
            Ok(())
        }
    }
    let text = "input %x: f32[2]\n%y = custom %x name=\"count\" results=[f32[2]]\noutput %y";
    let executor = compile(text, Options::default().kernel("count", Count));
    assert_eq!([(); 3].map(|()| y(&executor.run([("x", floats(&[5.0; 2]).view())]).unwrap())), [[1.0, 0.0]; 3]);
}
