//! A user's operations and passes in an executor.

use std::sync::{Arc, Mutex};

use oarlock_executor::ir::passes::{Pass, Passes};
use oarlock_executor::ir::{BinaryOp, Builder, Custom, Definition, Op, Program};
use oarlock_executor::{DType, Executor, Mode, Options, Type};

use crate::{Gate, compile, floats, ramp, y};

type Log = Arc<Mutex<Vec<i64>>>;

fn like_its_operand(name: &str) -> Definition {
    Definition::new(name, |_, operands| Ok(operands.to_vec())).operands(1)
}

/// It copies its operand, and logs its attribute `n`.
fn logging(name: &str, log: &Log) -> Definition {
    let log = log.clone();
    like_its_operand(name).evaluator(move |call, operands, results| {
        log.lock().unwrap().push(call.int("n")?);
        results[0].bytes_mut().copy_from_slice(operands[0].bytes());
        Ok(())
    })
}

fn taken(log: &Log) -> Vec<i64> {
    std::mem::take(&mut log.lock().unwrap())
}

fn refusal(text: &str, options: Options) -> String {
    Executor::new(Program::parse(&format!("oarlock 1\n{text}")).unwrap(), options).unwrap_err().to_string()
}

#[test]
fn pure_operations_are_merged_and_folded_and_kernels_are_not() {
    let text = r#"
        input %x: f32[?]
        %ones = constant f32[2] [1, 1]
        %a = custom %x name="copy" results=[f32[?]] attributes=["n": int 1]
        %b = custom %x name="copy" results=[f32[?]] attributes=["n": int 1]
        %c = custom %ones name="copy" results=[f32[?]] attributes=["n": int 2]
        %y = concat %a, %b, %c axis=0
        output %y"#;
    let log = Log::default();
    let logs_of = |options| {
        let executor = compile(text, options);
        let at_load = taken(&log);
        assert_eq!(y(&executor.run([("x", floats(&[5.0]).view())]).unwrap()), [5.0, 5.0, 1.0, 1.0]);
        [at_load, taken(&log)]
    };
    let options = Options::default().mode(Mode::Trace);
    assert_eq!(logs_of(options.clone().operation(logging("copy", &log))), [[2], [1]]);

    let shared = log.clone();
    let kernel = Gate(move |call: &Custom| {
        shared.lock().unwrap().push(call.int("n")?);
        Ok(())
    });
    let [at_load, mut in_the_run] = logs_of(options.kernel("copy", kernel));
    in_the_run.sort_unstable();
    assert_eq!([at_load, in_the_run], [vec![], vec![1, 1, 2]]);
}

#[test]
fn calls_are_ordered_against_those_of_their_own_resource_alone() {
    const CALLS: i64 = 6;
    let logs = [Log::default(), Log::default()];
    let mut builder = Builder::new();
    let x = builder.input("x", Type::new(DType::F32, [None]));
    for n in 0..CALLS {
        for (resource, log) in ["left", "right"].into_iter().zip(&logs) {
            let logging = logging(resource, log);
            let definition = if n % 2 == 0 { logging.writes(resource) } else { logging.reads(resource) };
            builder.apply(definition.call().with("n", n), &[x]).unwrap();
        }
    }
    builder.output("y", x);
    let executor =
        Executor::new(builder.finish().unwrap(), Options::default().threads(4).mode(Mode::Parallel)).unwrap();

    let long = ramp(&[1 << 18]);
    for x in [floats(&[]), long.clone()] {
        executor.run([("x", x.view())]).unwrap();
        assert_eq!(logs.each_ref().map(taken), [(); 2].map(|()| Vec::from_iter(0..CALLS)));
    }
    // Only the resources order these calls, so they make two chains that can run side by side.
    let report = executor.inspect([("x", long.view())]).unwrap();
    assert_eq!(report.lanes, 2);
    assert!(report.steps.iter().all(|step| step.waits.is_empty()));
}

#[test]
fn a_call_that_breaks_its_definition_is_refused_at_load() {
    let options = Options::default().operation(logging("decimate", &Log::default()));
    let text = "input %x: f32[?]\n%y = custom %x, %x, %x name=\"decimate\" results=[bool[7]]\noutput %y";
    assert!(refusal(text, options.clone()).ends_with("decimate cannot take 3 operands; it takes 1"));
    assert!(refusal(&text.replace("%x, ", ""), options).ends_with("gives [f32[?]], but [bool[7]] is declared"));
}

#[test]
fn a_shape_rule_that_changes_its_mind_fails_the_run() {
    let fickle = Definition::new("fickle", |_, operands| {
        Ok(vec![Type::fixed(DType::F32, &[operands[0].element_count().unwrap_or(1)])])
    });
    let mut builder = Builder::new();
    let x = builder.input("x", Type::new(DType::F32, [None]));
    let result = builder.apply(fickle.evaluator(|_, _, _| Ok(())).call(), &[x]).unwrap();
    builder.output("y", result);
    let executor = Executor::new(builder.finish().unwrap(), Options::default()).unwrap();
    let error = executor.run([("x", floats(&[0.0; 2]).view())]).unwrap_err().to_string();
    assert!(error.contains("its shape rule gives [f32[2]], but gave [f32[1]] at load"), "{error}");
}

#[test]
fn a_users_pass_can_lower_an_operation_that_has_no_evaluator() {
    let text = "input %x: f32[?]\n%y = custom %x name=\"square\" results=[f32[?]]\noutput %y";
    let options = Options::default().operation(like_its_operand("square"));
    assert_eq!(refusal(text, options.clone()), "no kernel is registered for {\"square\"}");

    let lower = Pass::editing("lower", |editor| {
        let square = editor.program().walk()[0];
        let x = editor.program().instruction(square).operands()[0];
        editor.replace(square, Op::Binary(BinaryOp::Mul), &[x, x])
    });
    let with = |pass| options.clone().passes(Passes::standard().insert_before("simplify", pass).unwrap());
    assert_eq!(y(&compile(text, with(lower)).run([("x", floats(&[3.0]).view())]).unwrap()), [9.0]);
    assert_eq!(refusal(text, with(Pass::new("broken", |_| panic!("planted")))), "a pass panicked: planted");
}
