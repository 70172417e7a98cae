//! The passes, text in and text out, and in the modules, what users write passes with.
//!
//! Each `.txt` file here holds one pass's cases: `=== NAME`, a program, `---`, and then what the pass makes of it, or
//! `unchanged` for a near miss. `OARLOCK_BLESS=1` rewrites the results, except those that say `unchanged`.

mod editing;
mod ids;
mod random_edits;
mod users;

use std::cell::Cell;
use std::path::Path;

use oarlock_ir::{BinaryOp, Builder, Constant, Error, Op, Pool, PoolKind, Program, passes};

fn parse(text: &str) -> Program {
    Program::parse(&format!("oarlock 2\n{text}\nend")).unwrap()
}

/// Stands for the executor's evaluator. It knows only the sum of two `f32` tensors of one shape.
fn evaluate(op: &Op, operands: &[Constant]) -> Option<Vec<Constant>> {
    let (Op::Binary(BinaryOp::Add), [a, b]) = (op, operands) else { return None };
    let sums: Vec<f32> = a.to_vec::<f32>().ok()?.iter().zip(b.to_vec::<f32>().ok()?).map(|(a, b)| a + b).collect();
    Some(vec![Constant::new(a.shape(), &sums).ok()?])
}

fn check(file: &str, pass: impl Fn(&Program) -> Result<Program, Error>) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/passes").join(file);
    let text = std::fs::read_to_string(&path).unwrap();
    let mut blessed = String::new();
    let bless = std::env::var_os("OARLOCK_BLESS").is_some();
    let printed = |program: &Program| {
        let text = passes::remove_dead_code(program).unwrap().to_string();
        text.strip_prefix("oarlock 2\n").and_then(|text| text.strip_suffix("end\n")).unwrap().to_string()
    };
    for case in text.split("=== ").skip(1) {
        let ((name, source), wanted) =
            case.split_once("---\n").map(|(head, wanted)| (head.split_once('\n').unwrap(), wanted.trim())).unwrap();
        let program =
            Program::parse(&format!("oarlock 2\n{source}end")).unwrap_or_else(|error| panic!("{name}: {error}"));
        let got = printed(&pass(&program).unwrap_or_else(|error| panic!("{name}: {error}")));
        let got = if got == printed(&program) && wanted == "unchanged" { wanted } else { got.trim() };
        assert!(
            got == wanted || (bless && wanted != "unchanged"),
            "{file}: {name}\n--- got\n{got}\n--- wanted\n{wanted}"
        );
        blessed += &format!("=== {name}\n{source}---\n{got}\n\n");
    }
    assert!(!blessed.is_empty(), "{file} has no cases");
    if bless {
        std::fs::write(path, blessed.trim_end().to_owned() + "\n").unwrap();
    }
}

#[test]
fn dead_code() {
    check("dead_code.txt", passes::remove_dead_code);
}

#[test]
fn simplify() {
    check("simplify.txt", |program| passes::simplify(program, &evaluate));
}

#[test]
fn recognize() {
    check("recognize.txt", passes::recognize);
}

#[test]
fn fold_into_convolutions() {
    check("convolutions.txt", passes::fold_into_convolutions);
}

#[test]
fn move_channels_last() {
    check("layout.txt", |program| passes::simplify(&passes::move_channels_last(program)?, &evaluate));
}

#[test]
fn fuse() {
    check("fuse.txt", passes::fuse);
}

#[test]
fn narrow_types() {
    check("narrow_types.txt", |program| {
        passes::simplify(&passes::widen_halves(&passes::multiply_integers(program)?)?, &|_, _| None)
    });
}

#[test]
fn a_window_that_would_take_long_is_not_folded() {
    let offered = |taps: usize| {
        let mut builder = Builder::new();
        let image = builder.constant(Constant::new(&[1, 1, 512, 512], &vec![0.0_f32; 1 << 18]).unwrap());
        let y = builder.apply(Op::Pool(Box::new(Pool::new(PoolKind::Max, vec![taps; 2]))), &[image]).unwrap();
        builder.output("y", y);
        let offered = Cell::new(false);
        let decline = |_: &Op, _: &[Constant]| {
            offered.set(true);
            None
        };
        passes::simplify(&builder.finish().unwrap(), &decline).unwrap();
        offered.get()
    };
    assert_eq!([3, 256].map(offered), [true, false]);
}
