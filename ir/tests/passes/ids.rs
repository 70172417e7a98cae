//! An id of another program, or of something that has been erased, is caught wherever it is given.

use oarlock_ir::passes::{self, Rewriter, Rule, Values};
use oarlock_ir::{Builder, DType, Editor, Error, Instruction, Op, Position, Program, Type, UnaryOp, Use, Uses};

use super::parse;

const CHAIN: &str = "input %x: f32[2]\n%a = neg %x\n%y = abs %a\noutput %y";

fn message<T>(outcome: Result<T, Error>) -> String {
    outcome.err().expect("the id is refused").to_string()
}

#[test]
fn a_pass_that_forgets_to_map_a_value_fails() {
    let program = parse(CHAIN);
    let as_operand = passes::rewrite_each(&program, |rewriter, instruction| {
        rewriter.builder.unary(UnaryOp::Sin, instruction.operands()[0]).map(Some)
    });
    assert_eq!(message(as_operand), "operand 0 of sin belongs to another program");

    let as_result = passes::rewrite_each(&program, |_, instruction| Ok(Some(instruction.operands()[0])));
    assert_eq!(message(as_result), "what replaces an unnamed neg instruction belongs to another program");

    let twice = passes::rewrite_each(&program, |rewriter, instruction| {
        rewriter.map(rewriter.map(instruction.operands()[0])?).map(Some)
    });
    assert_eq!(message(twice), "the value to map belongs to another program");

    let too_early =
        passes::rewrite_each(&program, |rewriter, instruction| rewriter.map(instruction.results()[0]).map(Some));
    assert!(message(too_early).contains("has not reached it yet"));
}

#[test]
fn a_rule_gives_a_value_for_each_result() {
    struct Forgetful;
    impl Rule for Forgetful {
        fn rewrite(&mut self, _: &mut Rewriter<'_>, _: &Instruction) -> Result<Option<Values>, Error> {
            Ok(Some(Values::new()))
        }
    }
    assert!(message(passes::rewrite(&parse(CHAIN), &mut Forgetful)).ends_with("has 1 results, but 0 replace them"));
}

#[test]
fn a_builder_refuses_the_ids_of_a_program_that_was_built_alike() {
    let start = || {
        let mut builder = Builder::new();
        let flag = builder.input("flag", Type::fixed(DType::Bool, &[]));
        builder.begin_region([]).unwrap();
        let region = builder.end_region(&[]).unwrap();
        (builder, flag, region)
    };
    let (_, foreign_flag, foreign_region) = start();
    let (mut builder, flag, region) = start();
    assert!(matches!(builder.unary(UnaryOp::Not, foreign_flag), Err(Error::ForeignId(_))));
    assert_eq!(
        message(builder.push(Op::If, &[flag], &[region, foreign_region])),
        "region 1 of if belongs to another program"
    );
    builder.begin_region([]).unwrap();
    assert_eq!(message(builder.end_region(&[foreign_flag])), "result 0 of a region belongs to another program");
    builder.end_region(&[]).unwrap();
    builder.output("y", foreign_flag);
    assert_eq!(message(builder.finish()), "the value of output \"y\" belongs to another program");
}

#[test]
fn an_editor_refuses_the_ids_of_a_program_that_was_built_alike() {
    let other = parse(CHAIN);
    let foreign_value = other.inputs()[0].value;
    let foreign = other.walk()[0];
    let mut program = parse(CHAIN);
    let value = program.inputs()[0].value;
    let own = program.walk()[0];
    assert!(matches!(Uses::new(&program).of(foreign_value).map(drop), Err(Error::ForeignId(_))));

    let mut editor = Editor::new(&mut program);
    let outcomes = [
        editor.uses(foreign_value).map(drop),
        editor.is_used(foreign).map(drop),
        editor.region_of(foreign).map(drop),
        editor.is_visible(foreign_value, Position::After(own)).map(drop),
        editor.insert(Position::Before(foreign), |_| Ok(())),
        editor.insert(Position::End(other.root()), |_| Ok(())),
        editor.insert(Position::After(own), |builder| builder.unary(UnaryOp::Neg, foreign_value).map(drop)),
        editor.replace(foreign, Op::Shape, &[value]),
        editor.replace(own, Op::Shape, &[foreign_value]),
        editor.replace_uses(foreign_value, value),
        editor.replace_uses(value, foreign_value),
        editor.set_use(Use::Operand { instruction: foreign, position: 0 }, value),
        editor.set_use(Use::Yield { region: other.root(), position: 0 }, value),
        editor.set_use(Use::Output { position: 0 }, foreign_value),
        editor.add_output("z", foreign_value),
        editor.set_sources(foreign, []),
        editor.erase(foreign),
    ];
    for (position, outcome) in outcomes.iter().enumerate() {
        assert!(matches!(outcome, Err(Error::ForeignId(_))), "{position}: {outcome:?}");
    }
}

#[test]
#[should_panic = "belongs to another program"]
fn a_look_up_does_not_answer_for_another_program() {
    parse(CHAIN).ty(parse(CHAIN).inputs()[0].value);
}

#[test]
fn clones_share_the_ids_that_they_had_and_no_later_one() {
    let mut original = parse(CHAIN);
    let mut clone = original.clone();
    let x = original.inputs()[0].value;
    let extend = |program: &mut Program| {
        let end = Position::End(program.root());
        Editor::new(program).insert(end, |builder| builder.unary(UnaryOp::Sin, x)).unwrap()
    };
    let in_original = extend(&mut original);
    let in_clone = extend(&mut clone);
    assert!(original.contains(in_original) && clone.contains(in_clone));
    assert!(!original.contains(in_clone));
    assert_eq!(
        message(Editor::new(&mut clone).replace_uses(x, in_original)),
        "the replacement belongs to another program"
    );
}

#[test]
fn an_erased_id_never_names_anything_again() {
    let mut program = parse(CHAIN);
    let x = program.inputs()[0].value;
    let end = Position::End(program.root());
    let mut editor = Editor::new(&mut program);
    let sine = editor.insert(end, |builder| builder.unary(UnaryOp::Sin, x)).unwrap();
    let erased = editor.program().producer_id(sine).unwrap();
    editor.erase(erased).unwrap();

    // A failed insertion gives its slots back, and the next one takes them.
    let mut rolled_back = x;
    let fail = |builder: &mut Builder| {
        rolled_back = builder.unary(UnaryOp::Sin, x)?;
        builder.apply(Op::Select, &[])
    };
    editor.insert(end, fail).unwrap_err();
    editor.insert(end, |builder| builder.unary(UnaryOp::Cos, x).and(builder.unary(UnaryOp::Cos, x))).unwrap();

    assert_eq!(message(editor.erase(erased)), "the instruction has been erased");
    for gone in [sine, rolled_back] {
        assert_eq!(message(editor.add_output("z", gone)), "the value has been erased");
    }
}
