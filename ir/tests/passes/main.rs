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
fn join_products() {
    check("siblings.txt", passes::join_products);
}

#[test]
fn joined_weights_can_be_read_from_any_element() {
    for is_transposed in [false, true] {
        let mut builder = Builder::new();
        let x = builder.input("x", oarlock_ir::Type::fixed(oarlock_ir::DType::F32, &[1, 40]));
        let element = |row: usize, column: usize| (100 * row + column) as f32;
        for columns in [0..17, 17..30] {
            let weights = if is_transposed {
                let elements = columns.clone().flat_map(|column| (0..40).map(move |row| element(row, column)));
                let stored = builder.constant(Constant::new(&[columns.len(), 40], &Vec::from_iter(elements)).unwrap());
                builder.apply(Op::Transpose { permutation: None }, &[stored]).unwrap()
            } else {
                let elements = (0..40).flat_map(|row| columns.clone().map(move |column| element(row, column)));
                builder.constant(Constant::new(&[40, columns.len()], &Vec::from_iter(elements)).unwrap())
            };
            let product = builder.apply(Op::MatMul { epilogue: None }, &[x, weights]).unwrap();
            let flat = builder.apply(Op::Squeeze, &[product]).unwrap();
            builder.output(format!("from {}", columns.start), flat);
        }
        let program = passes::optimize(&builder.finish().unwrap(), &evaluate).unwrap();
        let product = program.instructions().find(|instruction| instruction.op().name() == "matmul").unwrap();
        let joined = program.constant(product.operands()[1]).unwrap();
        assert_eq!(joined.shape(), [40, 30]);
        for elements in [0..1200, 5..9, 16..18, 20..95, 1199..1200, 60..60] {
            let mut bytes = vec![0; 4 * elements.len()];
            joined.read(elements.start, &mut bytes).unwrap();
            let wanted = elements.flat_map(|index| element(index / 30, index % 30).to_le_bytes());
            assert_eq!(bytes, Vec::from_iter(wanted));
        }
    }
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
    check("narrow_types.txt", |program| passes::simplify(&passes::widen_halves(program)?, &|_, _| None));
}

#[test]
fn multiply_integers() {
    check("integers.txt", passes::multiply_integers);
}

#[test]
fn quantize_in_products() {
    check("dynamic.txt", passes::quantize_in_products);
}

#[test]
fn requantize() {
    check("requantize.txt", passes::requantize);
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
