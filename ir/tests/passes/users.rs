//! A user's operations and passes. `operations.txt` has what merging and folding make of the operations.

use oarlock_ir::passes::{self, Pass, Passes};
use oarlock_ir::{
    Builder, Constant, DType, Definition, Definitions, Error, Op, Program, TensorMut, TensorRef, Type, UnaryOp, Use,
};

use super::parse;

/// It keeps every `factor`th element of a vector, and cannot compute a negative one.
fn decimate() -> Definition {
    let shape_rule = Definition::new("decimate", |call, operands| {
        let factor = call.size("factor")?;
        match operands[0].dims() {
            None => Ok(vec![Type::new(DType::F32, [None])]),
            Some(&[length]) => Ok(vec![Type::new(DType::F32, [length.map(|length| length.div_ceil(factor))])]),
            Some(_) => Err("it takes a vector".into()),
        }
    });
    shape_rule
        .operands(1)
        .verifier(|call, operands| {
            call.size("factor")?;
            if operands[0].dtype() == DType::F32 { Ok(()) } else { Err("it takes f32".into()) }
        })
        .evaluator(|call, operands, results| {
            let kept = operands[0].as_slice::<f32>()?.iter().step_by(call.size("factor")?);
            for (result, &element) in results[0].as_mut_slice()?.iter_mut().zip(kept) {
                *result = if element >= 0.0 { element } else { return Err("an element is negative".into()) };
            }
            Ok(())
        })
}

fn definitions() -> Definitions {
    let plain = |name| Definition::new(name, |_, operands| Ok(operands.to_vec())).evaluator(|_, _, _| Ok(()));
    let put = Definition::new("put", |_, _| Ok(Vec::new())).writes("table");
    Definitions::from_iter([decimate(), plain("pure"), plain("opaque").opaque(), plain("get").reads("table"), put])
}

#[test]
fn merging_and_folding() {
    super::check("operations.txt", |program| passes::simplify(&program.clone().define(&definitions())?, &|_, _| None));
}

#[test]
fn a_call_that_breaks_its_definition_is_refused_however_it_arrives() {
    let factor = r#"attributes=["factor": int 2]"#;
    let cases = [
        (
            format!("%x, %x, %x name=\"decimate\" results=[bool[7, 7]] {factor}"),
            "decimate cannot take 3 operands; it takes 1",
        ),
        (
            format!("%x name=\"decimate\" results=[bool[7, 7]] {factor}"),
            "decimate gives [f32[4]], but [bool[7, 7]] is declared",
        ),
        (
            format!("%x name=\"decimate\" results=[f32[5]] {factor}"),
            "decimate gives [f32[4]], but [f32[5]] is declared",
        ),
        ("%x name=\"decimate\" results=[f32[4]]".into(), "decimate needs the attribute \"factor\""),
        (format!("%whole name=\"decimate\" results=[f32[4]] {factor}"), "it takes f32"),
        (format!("%square name=\"decimate\" results=[f32[4]] {factor}"), "it takes a vector"),
        (r#"%x name="decimate" results=[f32[4]] attributes=["factor": int 0]"#.into(), "its shape rule panicked"),
    ];
    for (call, wanted) in cases {
        let inputs = "input %x: f32[8]\ninput %whole: i32[8]\ninput %square: f32[2, 2]";
        let text = format!("oarlock 1\n{inputs}\n%y = custom {call}\noutput %y");
        let parsed = Program::parse_with(&text, &definitions()).unwrap_err().to_string();
        assert!(parsed.starts_with("line 5") && parsed.contains(wanted), "{parsed}");
        let defined = Program::parse(&text).unwrap().define(&definitions()).unwrap_err().to_string();
        assert!(
            defined.starts_with("cannot use an unnamed decimate instruction") && defined.contains(wanted),
            "{defined}"
        );
    }
    let unknown = Program::parse_with("oarlock 1\ncustom name=\"decimat\"", &definitions()).unwrap_err();
    assert!(unknown.to_string().contains("no operation named \"decimat\" is defined"));
}

#[test]
fn a_call_cannot_shed_the_effects_of_its_definition() {
    let mut call = definitions().get("put").unwrap().call();
    call.writes.clear();
    assert!(Builder::new().push(call, &[], &[]).unwrap_err().to_string().contains("lacks an effect"));
}

#[test]
fn calls_print_and_parse_back_with_or_without_their_definitions() {
    let definitions = definitions();
    let call = |name| definitions.get(name).unwrap().call();
    let mut builder = Builder::new();
    let x = builder.input("x", Type::fixed(DType::F32, &[8]));
    let short = builder.apply(call("decimate").with("factor", 3), &[x]).unwrap();
    builder.push(call("put"), &[short], &[]).unwrap();
    let y = builder.apply(call("get"), &[x]).unwrap();
    builder.output("y", y);
    let text = builder.finish().unwrap().to_string();
    let wanted = r#"oarlock 2
input %0 "x": f32[8]
%1: f32[3] = custom %0 name="decimate" results=[f32[3]] attributes=["factor": int 3]
custom %1 name="put" writes=["table"]
%2: f32[8] = custom %0 name="get" results=[f32[8]] reads=["table"]
output %2 "y"
end
"#;
    assert_eq!(text, wanted);
    assert_eq!(Program::parse(&text).unwrap().to_string(), text);
    assert_eq!(Program::parse_with(&text, &definitions).unwrap().to_string(), text);

    let terse = text.replace(" results=[f32[3]]", "").replace(" writes=[\"table\"]", "");
    assert_eq!(Program::parse_with(&terse, &definitions).unwrap().to_string(), text);
}

#[test]
fn a_call_is_evaluated_into_the_callers_memory_or_into_constants() {
    let call = decimate().call().with("factor", 2);
    let x = Constant::vector(&[1.0_f32, 2.0, 3.0]);
    assert_eq!(call.evaluate_constants(std::slice::from_ref(&x)).unwrap(), [Constant::vector(&[1.0_f32, 3.0])]);

    let mut memory = [9.0_f32; 3];
    let operand = TensorRef::new(&x.ty(), x.bytes().unwrap()).unwrap();
    let result = TensorMut::new(&x.ty(), bytemuck::cast_slice_mut(&mut memory)).unwrap();
    call.evaluate(&[operand], &mut [result]).unwrap();
    assert_eq!(memory, [1.0, 3.0, 0.0]);

    let bytes = x.bytes().unwrap();
    assert!(TensorRef::new(&x.ty(), &bytes[4..]).is_err());
    assert!(TensorRef::new(&Type::fixed(DType::F32, &[2]), &bytes[1..9]).is_err());
    assert!(TensorRef::new(&Type::new(DType::F32, [None]), bytes).is_err());
    let without = Definition::new("idle", |_, _| Ok(Vec::new())).call();
    assert_eq!(without.evaluate(&[], &mut []).unwrap_err().to_string(), "idle has no evaluator");
}

const CHAIN: &str = "input %x: f32[2]\n%dead = sin %x\n%a = neg %x\n%y = exp %a\noutput %y";

#[test]
fn a_users_pass_runs_where_it_was_put() {
    let to_abs = Pass::editing("to_abs", |editor| {
        let x = editor.program().inputs()[0].value;
        let users: Vec<_> = editor.uses(x)?.filter_map(Use::instruction).collect();
        assert_eq!(users.len(), 1, "dead code has been removed");
        editor.replace(users[0], Op::Unary(UnaryOp::Abs), &[x])
    });
    let body = |passes: Passes| passes.run(&parse(CHAIN), &|_, _| None).unwrap().to_string();
    assert!(
        body(Passes::standard().insert_before("fuse", to_abs.clone()).unwrap()).contains("formula %0 (exp(abs($0)))")
    );
    assert!(
        body(Passes::standard().insert_after("fuse", to_abs.clone()).unwrap()).contains("%1: f32[2] = abs %0\noutput")
    );
    assert!(body(Passes::standard().without("fuse").unwrap()).contains("neg %0"));

    let alone = Passes::empty().then(to_abs.clone()).unwrap();
    assert!(body(alone.clone()).contains("exp %1"));
    assert!(alone.clone().then(to_abs.clone()).unwrap_err().to_string().contains("named \"to_abs\" already"));
    let misspelt = alone.insert_after("fuze", to_abs).unwrap_err();
    assert_eq!(misspelt.to_string(), "no pass is named \"fuze\"; the list has [\"to_abs\"]");
}

#[test]
fn a_users_pass_is_named_when_it_fails_or_leaves_another_interface() {
    let failure =
        |pass| Passes::standard().then(pass).unwrap().run(&parse(CHAIN), &|_, _| None).unwrap_err().to_string();
    let refusing = Pass::new("mine", |_| Err(Error::Malformed("not today".into())));
    assert_eq!(failure(refusing), "pass \"mine\" failed: not today");
    let other = Pass::new("mine", |_| Ok(parse("input %x: f32[2]\noutput %x")));
    assert!(failure(other).ends_with("it changed the names or the element types of the inputs or outputs"));
}
