//! The results that docs/limits.md promises for awkward values.

use oarlock_ir::BinaryOp::{Add, Div, Max, Min, Mod, Mul, Rem, ShiftLeft, ShiftRight};
use oarlock_ir::{BinaryOp, Element, Formula, Op, Pool, PoolKind, Reduce, Reduction, Term, UnaryOp};

use super::{Value, ints};

const NAN: f32 = f32::NAN;

/// An operation, its operands, and its first result. `None` stands for an error.
type Case = (Op, Vec<Value>, Option<Value>);

/// Repeated, so that it reaches both the body and the tail of a vector loop.
fn long<T: Element>(elements: &[T]) -> Value {
    Value::of(&[23 * elements.len()], &elements.repeat(23))
}

fn binary<T: Element>(op: BinaryOp, a: &[T], b: &[T], result: Option<&[T]>) -> Case {
    (Op::Binary(op), vec![long(a), long(b)], result.map(long))
}

fn cast<T: Element>(result: [T; 5]) -> Case {
    (Op::Cast(T::DTYPE), vec![long(&[NAN, f32::INFINITY, -1e30, -1.9, 1.9])], Some(long(&result)))
}

/// One NaN in 70 elements, in the body of one lane and the tail of another, and a lane with none.
fn extreme(reduction: Reduction, axis: usize) -> Case {
    let (shape, nans) = if axis == 1 { ([3, 70], [5, 70 + 69]) } else { ([70, 3], [5 * 3, 69 * 3 + 1]) };
    let x: Vec<_> = (0..210).map(|position| if nans.contains(&position) { NAN } else { 1.0 }).collect();
    let op = Op::Reduce(Reduce::new(reduction, false));
    (op, vec![Value::of(&shape, &x), ints(&[axis as i64])], Some(Value::of(&[3], &[NAN, NAN, 1.0])))
}

pub fn cases() -> Vec<Case> {
    use Term::{Binary, Input, Number};
    let clamp = Formula::new(vec![Input(0), Number(0.0), Binary(Max, 0, 1), Number(6.0), Binary(Min, 2, 3)]).unwrap();
    let loose = [NAN, -1.0, 7.0];
    let clamped = [NAN, 0.0, 6.0];
    let sorted = |largest, result: [f32; 3]| {
        let values = vec![Value::of(&[3], &[f32::INFINITY, NAN, 1.0]), ints(&[3])];
        (Op::TopK { axis: 0, largest }, values, Some(Value::of(&[3], &result)))
    };
    vec![
        binary(Add, &[i32::MAX], &[1], Some(&[i32::MIN])),
        binary(Mul, &[100_i8], &[3], Some(&[44])),
        binary(Div, &[i32::MIN], &[-1], Some(&[i32::MIN])),
        (Op::Unary(UnaryOp::Abs), vec![long(&[i8::MIN])], Some(long(&[i8::MIN]))),
        binary(Div, &[1_i32, 1], &[1, 0], None),
        binary(Rem, &[1_u8], &[0], None),
        binary(Mod, &[1_i8], &[0], None),
        (Op::Gather { axis: 0 }, vec![long(&[1.0_f32]), ints(&[0, -24])], None),
        cast([0, i8::MAX, i8::MIN, -1, 1]),
        cast([0, u8::MAX, 0, 0, 1]),
        cast([0, i32::MAX, i32::MIN, -1, 1]),
        cast([0, u64::MAX, 0, 0, 1]),
        binary(ShiftLeft, &[1_i8; 3], &[-1, 8, 64], Some(&[0; 3])),
        binary(ShiftRight, &[9_i8, 9, -9, -9], &[-1, 8, -1, 64], Some(&[0, 0, -1, -1])),
        binary(ShiftRight, &[u32::MAX; 3], &[32, 64, u32::MAX], Some(&[0; 3])),
        binary(Min, &[NAN, 1.0, 1.0], &[1.0, NAN, 2.0], Some(&[NAN, NAN, 1.0])),
        binary(Max, &[NAN, 1.0, 1.0], &[1.0, NAN, 2.0], Some(&[NAN, NAN, 2.0])),
        (Op::Formula(clamp.clone()), vec![long(&loose)], Some(long(&clamped))),
        (
            Op::MatMul { epilogue: Some(clamp) },
            vec![Value::of(&[1], &[1.0_f32]), Value::of(&[1, 69], &loose.repeat(23))],
            Some(long(&clamped)),
        ),
        extreme(Reduction::Min, 0),
        extreme(Reduction::Min, 1),
        extreme(Reduction::Max, 0),
        extreme(Reduction::Max, 1),
        (
            Op::Pool(Box::new(Pool::new(PoolKind::Max, vec![2]))),
            vec![Value::of(&[1, 1, 4], &[NAN, 1.0, 2.0, NAN])],
            Some(Value::of(&[1, 1, 3], &[NAN, 2.0, NAN])),
        ),
        sorted(true, [NAN, f32::INFINITY, 1.0]),
        sorted(false, [1.0, f32::INFINITY, NAN]),
    ]
}
