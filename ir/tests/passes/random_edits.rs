//! Seeded random edits, many of them wrong. After each, the editor's answers are compared with brute force.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use oarlock_ir::{
    BinaryOp, Builder, Constant, Custom, DType, Editor, Error, InstructionId, Op, Position, Program, RegionId, Type,
    UnaryOp, Use, ValueId, passes, verify,
};

use super::parse;

const SEEDS: u64 = 24;
const EDITS: usize = 100;

const START: &str = "
    input %flag: bool[]
    input %trips: i64[]
    input %any: f32[?]
    input %two: f32[2]
    input %three: f32[3]
    %y = neg %any
    output %y
    output %two
";

/// What a plain walk of the program finds.
#[derive(Default)]
struct Survey {
    uses: BTreeMap<ValueId, BTreeSet<Use>>,
    /// Each position, with the values that are visible there.
    positions: Vec<(Position, Vec<ValueId>)>,
    instructions: Vec<InstructionId>,
}

impl Survey {
    fn of(program: &Program) -> Self {
        let mut survey = Self::default();
        survey.add_region(program, program.root(), Vec::new());
        survey
    }

    fn add_region(&mut self, program: &Program, region: RegionId, mut visible: Vec<ValueId>) {
        self.define(program.region(region).parameters(), &mut visible);
        self.positions.push((Position::Start(region), visible.clone()));
        for &id in program.region(region).instructions() {
            let instruction = program.instruction(id);
            self.instructions.push(id);
            self.positions.push((Position::Before(id), visible.clone()));
            for (position, operand) in instruction.operands().iter().enumerate() {
                self.uses.get_mut(operand).unwrap().insert(Use::Operand { instruction: id, position });
            }
            instruction.regions().iter().for_each(|&inner| self.add_region(program, inner, visible.clone()));
            self.define(instruction.results(), &mut visible);
            self.positions.push((Position::After(id), visible.clone()));
        }
        for (position, result) in program.region(region).results().iter().enumerate() {
            let place =
                if region == program.root() { Use::Output { position } } else { Use::Yield { region, position } };
            self.uses.get_mut(result).unwrap().insert(place);
        }
        self.positions.push((Position::End(region), visible));
    }

    fn define(&mut self, values: &[ValueId], visible: &mut Vec<ValueId>) {
        visible.extend(values);
        self.uses.extend(values.iter().map(|&value| (value, BTreeSet::new())));
    }
}

fn pick<T: Clone>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())].clone()
}

/// An operation without regions, and its operands.
fn random_call(rng: &mut Rng, values: &[ValueId]) -> (Op, Vec<ValueId>) {
    let mut log = Custom::new("log", vec![Type::unranked(DType::F32)]);
    log.writes.insert("journal".into());
    let (op, count) = match rng.u8(..6) {
        0 => (Op::Constant(Constant::vector(&vec![1.0_f32; rng.usize(1..4)])), 0),
        1 => (Op::Binary(BinaryOp::Add), 2),
        2 => (Op::Concat { axis: 0 }, 3),
        3 => (log.into(), 1),
        _ => (Op::Unary(UnaryOp::Neg), 1),
    };
    (op, (0..count).map(|_| pick(rng, values)).collect())
}

/// Builds a plain instruction, a branch or a loop, and returns its result.
fn build(rng: &mut Rng, builder: &mut Builder, values: &[ValueId]) -> Result<ValueId, Error> {
    let [flag, trips] = [0, 1].map(|position| builder.program().inputs()[position].value);
    match rng.u8(..8) {
        0 => {
            builder.begin_region([])?;
            let inner = build(rng, builder, values)?;
            let first = builder.end_region(&[inner])?;
            builder.begin_region([])?;
            let second = builder.end_region(&[pick(rng, values)])?;
            Ok(builder.push(Op::If, &[flag], &[first, second])?[0])
        }
        1 => {
            let controls = [DType::I64, DType::Bool].map(|dtype| Type::fixed(dtype, &[]));
            let parameters = builder.begin_region(controls.into_iter().chain([Type::new(DType::F32, [None])]))?;
            let next = build(rng, builder, &[values, &parameters[2..]].concat())?;
            let body = builder.end_region(&[parameters[1], next])?;
            Ok(builder.push(Op::Loop, &[trips, flag, pick(rng, values)], &[body])?[0])
        }
        _ => {
            let (op, operands) = random_call(rng, values);
            builder.apply(op, &operands)
        }
    }
}

/// Tries an edit of one of the [`KINDS`], and checks that it did what it was asked to.
fn edit(rng: &mut Rng, editor: &mut Editor<'_>, survey: &Survey, kind: &str) -> Result<(), Error> {
    let all: Vec<ValueId> = survey.uses.keys().copied().collect();
    let (position, mut values) = pick(rng, &survey.positions);
    for &value in &all {
        assert_eq!(editor.is_visible(value, position).unwrap(), values.contains(&value));
    }
    values.retain(|&value| editor.program().ty(value).dtype() == DType::F32);
    values.push(pick(rng, &all));
    let id = pick(rng, &survey.instructions);
    match kind {
        "insert" => {
            let value = editor.insert(position, |builder| build(rng, builder, &values))?;
            let new = editor.program().producer_id(value).unwrap();
            let list = editor.program().region(editor.region_of(new)?).instructions();
            let at = list.iter().position(|&id| id == new).unwrap();
            match position {
                Position::Before(next) => assert_eq!(list[at + 1], next),
                Position::After(previous) => assert_eq!(list[at - 1], previous),
                Position::Start(_) => assert_eq!(at, 0),
                Position::End(_) => assert_eq!(at + 1, list.len()),
            }
        }
        "replace" => {
            let (op, operands) = random_call(rng, &values);
            editor.replace(id, op, &operands)?;
            assert_eq!(editor.program().instruction(id).operands(), operands);
        }
        "replace_uses" => {
            let old = pick(rng, &all);
            let new = pick(rng, &values);
            editor.replace_uses(old, new)?;
            assert!(editor.uses(new)?.eq(survey.uses[&old].union(&survey.uses[&new]).copied()));
        }
        "set_use" => {
            let place = pick(rng, &Vec::from_iter(survey.uses.values().flatten().copied()));
            let new = pick(rng, &values);
            editor.set_use(place, new)?;
            assert!(editor.uses(new)?.any(|found| found == place));
        }
        _ => {
            let is_used =
                editor.program().instruction(id).results().iter().any(|result| !survey.uses[result].is_empty());
            let outcome = editor.erase(id);
            assert!(outcome.is_err() == is_used && editor.program().contains(id) == is_used);
            outcome?;
        }
    }
    Ok(())
}

const KINDS: [&str; 6] = ["insert", "insert", "replace", "replace_uses", "set_use", "erase"];

/// Checks the editor against a new survey, and returns that.
fn checked(editor: &Editor<'_>) -> Survey {
    verify(editor.program()).unwrap();
    let survey = Survey::of(editor.program());
    assert_eq!(editor.program().instructions().len(), survey.instructions.len());
    for (&value, wanted) in &survey.uses {
        assert_eq!(Vec::from_iter(editor.uses(value).unwrap()), Vec::from_iter(wanted.iter().copied()));
    }
    survey
}

/// A copy in which some negations have become sums.
fn rewritten(rng: &mut Rng, program: &Program) -> Result<Program, Error> {
    passes::rewrite_each(program, |rewriter, instruction| {
        if *instruction.op() != Op::Unary(UnaryOp::Neg) || rng.bool() {
            return Ok(None);
        }
        let x = rewriter.map(instruction.operands()[0])?;
        rewriter.builder.binary(BinaryOp::Add, x, x).map(Some)
    })
}

#[test]
fn random_edits_keep_uses_right_and_the_program_valid() {
    let mut outcomes = BTreeMap::<(&str, bool), usize>::new();
    for seed in 0..SEEDS {
        let mut rng = Rng::with_seed(seed);
        let mut program = parse(START);
        // The second editor starts from a program that the first has left.
        for _ in 0..2 {
            let mut editor = Editor::new(&mut program);
            let mut survey = checked(&editor);
            for _ in 0..EDITS / 2 {
                if survey.instructions.is_empty() {
                    break;
                }
                let kind = pick(&mut rng, &KINDS);
                let before = editor.program().to_string();
                let is_made = edit(&mut rng, &mut editor, &survey, kind).is_ok();
                assert!(
                    is_made || editor.program().to_string() == before,
                    "seed {seed}: a refused {kind} left a trace"
                );
                survey = checked(&editor);
                *outcomes.entry((kind, is_made)).or_default() += 1;
            }
        }
        let text = program.to_string();
        assert_eq!(Program::parse(&text).unwrap().to_string(), text, "seed {seed}");
        match rewritten(&mut rng, &program) {
            Ok(mut copy) => drop(checked(&Editor::new(&mut copy))),
            // A rewrite narrows what loops carry, which can bring sizes that never fitted to light.
            Err(error) => assert!(matches!(error, Error::Rule { .. }), "seed {seed}: {error}"),
        }
    }
    let is_common = |kind, is_made| outcomes.get(&(kind, is_made)).is_some_and(|&count| count >= 50);
    assert!(KINDS.iter().all(|kind| is_common(*kind, true) && is_common(*kind, false)), "{outcomes:?}");
}
