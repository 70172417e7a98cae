//! Editing in place: each misuse, and what an edit does to types and effects.

use oarlock_ir::{
    BinaryOp, Builder, Constant, Custom, DType, Editor, Effects, Error, InstructionId, Op, Position, Program, Type,
    UnaryOp, Use, Uses, ValueId, verify,
};

use super::parse;

const BRANCHING: &str = r#"
    input %x: f32[?]
    input %flag: bool[]
    %early = neg %x  @"early"(Neg)
    %chosen = if %flag  @"choice"(If) {
      %inner = abs %early  @"inner"(Abs)
      yield %inner
    } else {
      yield %early
    }
    %late = exp %chosen  @"late"(Exp)
    output %late
    output %early
"#;

fn node(program: &Program, name: &str) -> InstructionId {
    let is_named = |&id: &InstructionId| program.instruction(id).sources().iter().any(|source| source.name() == name);
    program.walk().into_iter().find(is_named).unwrap()
}

fn result(program: &Program, name: &str) -> ValueId {
    program.instruction(node(program, name)).results()[0]
}

/// The message of an edit that must fail and change nothing.
fn refusal<T>(program: &Program, edit: impl FnOnce(&mut Editor<'_>) -> Result<T, Error>) -> String {
    let mut edited = program.clone();
    let message = edit(&mut Editor::new(&mut edited)).err().expect("the edit is refused").to_string();
    assert_eq!(edited.to_string(), program.to_string());
    verify(&edited).unwrap();
    message
}

#[test]
fn uses_reach_into_regions_and_outputs() {
    let program = parse(BRANCHING);
    let otherwise = program.instruction(node(&program, "choice")).regions()[1];
    let uses: Vec<Use> = Uses::new(&program).of(result(&program, "early")).unwrap().collect();
    let operand = Use::Operand { instruction: node(&program, "inner"), position: 0 };
    assert_eq!(uses, [Use::Output { position: 1 }, operand, Use::Yield { region: otherwise, position: 0 }]);
}

#[test]
fn a_used_instruction_is_not_erased() {
    let program = parse(BRANCHING);
    let erase = |name| refusal(&program, |editor| editor.erase(node(&program, name)));
    assert_eq!(erase("early"), "cannot erase node \"early\" (Neg): its result is still output \"early\"");
    assert!(erase("choice").ends_with("still operand 0 of node \"late\" (Exp)"));
    assert!(erase("inner").ends_with("still result 0 of a region of node \"choice\" (If)"));
}

#[test]
fn a_value_is_used_only_where_it_is_visible() {
    let program = parse(BRANCHING);
    let [early, inner, chosen, late] = ["early", "inner", "choice", "late"].map(|name| result(&program, name));
    let messages = [
        refusal(&program, |editor| editor.replace_uses(early, late)),
        refusal(&program, |editor| editor.replace_uses(chosen, inner)),
        refusal(&program, |editor| editor.replace_uses(inner, chosen)),
        refusal(&program, |editor| editor.add_output("inner", inner)),
        refusal(&program, |editor| editor.replace(node(&program, "late"), Op::Shape, &[late])),
        refusal(&program, |editor| {
            editor.insert(Position::Start(program.root()), |builder| builder.apply(Op::Shape, &[early]))
        }),
    ];
    for message in messages {
        assert!(message.ends_with("would be used before its definition, or outside its region"), "{message}");
    }
}

#[test]
fn a_type_that_does_not_fit_is_refused_however_far_away_that_shows() {
    let program = parse(
        r#"input %x: f32[?]
        input %three: f32[3]
        input %four: f32[4]
        input %whole: i32[3]
        %a = neg %x  @"first"(Neg)
        %b = abs %a
        %y = add %b, %four  @"sum"(Add)
        output %y"#,
    );
    let [x, three, four, whole] = std::array::from_fn(|position| program.inputs()[position].value);
    let replace = |old, new| refusal(&program, |editor| editor.replace_uses(old, new));
    assert_eq!(replace(x, whole), "a value that is i32[3] cannot replace one that is f32[?]");
    assert_eq!(replace(four, three), "a value that is f32[3] cannot replace one that is f32[4]");
    assert_eq!(replace(x, three), "cannot use node \"sum\" (Add)\n  shapes [3] and [4] do not broadcast on axis 0");

    let split = Op::Split { axis: 0, parts: 2 };
    assert!(
        refusal(&program, |editor| editor.replace(node(&program, "first"), split, &[x])).ends_with("2 results, not 1")
    );
}

#[test]
fn new_elements_retype_all_that_follows_through_a_branch() {
    let mut program = parse(
        r#"input %x: f32[6]
        input %flag: bool[]
        %sizes = constant i64[2] [2, 3]  @"sizes"(Constant)
        %same = add %sizes, %sizes
        %shape = sub %same, %sizes
        %y = if %flag {
          %first = reshape %x, %shape
          yield %first
        } else {
          %second = reshape %x, %sizes
          yield %second
        }
        output %y"#,
    );
    let sizes = node(&program, "sizes");
    Editor::new(&mut program).replace(sizes, Op::Constant(Constant::vector(&[3_i64, 2])), &[]).unwrap();
    assert_eq!(program.ty(program.outputs()[0].value).to_string(), "f32[3, 2]");
    verify(&program).unwrap();
}

#[test]
fn an_instruction_goes_between_a_value_and_its_users() {
    let mut program = parse(BRANCHING);
    let early = result(&program, "early");
    let position = Position::After(node(&program, "early"));
    let mut editor = Editor::new(&mut program);
    let sine = editor.insert(position, |builder| builder.unary(UnaryOp::Sin, early)).unwrap();
    assert!(editor.replace_uses(early, sine).is_err(), "the sine would be its own operand");

    let inserted = editor.program().producer_id(sine);
    editor.replace_uses_where(early, sine, |place| place.instruction() != inserted).unwrap();
    assert!(editor.has_one_use(early).unwrap() && editor.uses(sine).unwrap().count() == 3);
    assert_eq!(program.producer(sine).unwrap().describe(), "node \"early\" (Neg)");
}

#[test]
fn a_branch_has_the_effects_of_what_is_in_it_now() {
    let mut program = parse(BRANCHING);
    let choice = node(&program, "choice");
    let inner = node(&program, "inner");
    let mut log = Custom::new("log", vec![Type::fixed(DType::F32, &[])]);
    log.writes.insert("journal".into());

    let mut editor = Editor::new(&mut program);
    let logged = editor.insert(Position::Before(inner), |builder| builder.apply(log, &[])).unwrap();
    assert_eq!(editor.program().instruction(choice).effects(), Effects::WRITES);
    editor.erase(editor.program().producer_id(logged).unwrap()).unwrap();
    assert_eq!(editor.program().instruction(choice).effects(), Effects::empty());
}

#[test]
fn an_insertion_that_goes_wrong_leaves_nothing() {
    let program = parse(BRANCHING);
    let x = program.inputs()[0].value;
    let flag = program.inputs()[1].value;
    let taken = program.instruction(node(&program, "choice")).regions().to_vec();
    let end = Position::End(program.root());
    let refused = |build: &dyn Fn(&mut Builder) -> Result<(), Error>| {
        refusal(&program, |editor| editor.insert(end, |builder| builder.unary(UnaryOp::Neg, x).and(build(builder))))
    };
    assert!(refused(&|builder| builder.binary(BinaryOp::Add, x, flag).map(drop)).starts_with("cannot use"));
    assert!(refused(&|builder| builder.begin_region([]).map(drop)).contains("begun and not ended"));
    assert!(
        refused(&|builder| builder.begin_region([]).and(builder.end_region(&[])).map(drop)).contains("no instruction")
    );
    assert!(refused(&|builder| builder.push(Op::If, &[flag], &taken).map(drop)).contains("more than one instruction"));
    let add_ports = |builder: &mut Builder| {
        let extra = builder.input("extra", Type::unranked(DType::F32));
        builder.output("extra", extra);
        Ok(())
    };
    assert_eq!(refused(&add_ports), "an insertion cannot add inputs or outputs");

    let after_a_panic = |editor: &mut Editor<'_>| {
        let build =
            |builder: &mut Builder| builder.unary(UnaryOp::Neg, x).map(|_| std::panic::resume_unwind(Box::new(())));
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| editor.insert::<()>(end, build))).unwrap_err();
        editor.add_output("late", x)
    };
    assert_eq!(refusal(&program, after_a_panic), "two outputs would be named \"late\"");
}

/// It would take minutes if any of these edits took time for each instruction, or for each use of `x`.
#[test]
fn a_long_program_takes_as_many_edits() {
    const LENGTH: usize = 10_000;
    let mut program = parse("input %x: f32[2]\noutput %x");
    let x = program.inputs()[0].value;
    let start = Position::Start(program.root());
    let mut editor = Editor::new(&mut program);
    let mut last = x;
    for _ in 0..LENGTH {
        let negated = editor.insert(start, |builder| builder.unary(UnaryOp::Neg, x)).unwrap();
        if last != x {
            editor
                .replace(editor.program().producer_id(last).unwrap(), Op::Binary(BinaryOp::Add), &[x, negated])
                .unwrap();
        }
        last = negated;
    }
    assert_eq!(editor.uses(x).unwrap().count(), LENGTH + 1);
    verify(editor.program()).unwrap();
    editor.program().walk().into_iter().rev().for_each(|id| editor.erase(id).unwrap());
    assert!(editor.has_one_use(x).unwrap());
}
