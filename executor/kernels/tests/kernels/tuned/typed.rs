//! Element-wise work, reductions, scans and indexing in every ordinary type.

use oarlock_ir::{BinaryOp, DType, Op, Reduce, Reduction, Scalar, UnaryOp};
use oarlock_kernels::{Bytes, Call, Crew, Layout};

use super::harness::{check, for_each_path, is_same, machines, tuned};
use crate::support::{Draw, Value, expected, failure, for_seeds, ints, prepared};

const TYPES: [DType; 13] = {
    use DType::*;
    [Bool, F16, BF16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64]
};

/// Small numbers, so that many are equal and their sums are exact, and in some tensors a few at the type's limits.
fn tensor(draw: &mut Draw, dtype: DType, shape: &[usize], has_extremes: bool) -> Value {
    const FLOATS: [f64; 8] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 3e9, -3e9, 40_000.5, -2_147_483_648.0];
    const INTEGERS: [i64; 7] = [i64::MIN, i64::MAX, -1, 1 << 31, 1 << 15, 128, (1 << 53) + 1];
    let layout = Layout::dense(dtype, shape);
    let mut bytes = vec![0; layout.extent()];
    for element in bytes.chunks_exact_mut(dtype.size()) {
        let is_extreme = has_extremes && draw.below(12) == 0;
        let small = draw.below(41) as i64 - 20;
        match dtype {
            DType::Bool => element[0] = draw.pick(&[0, 0, 1, 1, 2]),
            _ if dtype.is_float() => {
                dtype.write(Scalar::Float(if is_extreme { draw.pick(&FLOATS) } else { small as f64 / 4.0 }), element);
            }
            _ => dtype.write(Scalar::Int(if is_extreme { draw.pick(&INTEGERS) } else { small }), element),
        }
    }
    Value { layout, bytes }
}

/// Holds every path to the reference kernel: integers bit for bit, and floats to the same number.
fn check_exactly(draw: &mut Draw, op: &Op, values: &[Value]) {
    let Some(wanted) = expected(op, values) else { return };
    for_each_path(draw, op, values, |got, case| {
        if wanted[0].layout.dtype.is_float() {
            for (index, (got, wanted)) in got[0].numbers().into_iter().zip(wanted[0].numbers()).enumerate() {
                assert!(is_same(got, wanted), "element {index} is {got}, not {wanted}: {case}");
            }
        } else {
            assert!(got[0].bytes == wanted[0].bytes, "{case}");
        }
    });
}

/// A shape that is sometimes large enough for several slabs and threads.
fn shape(draw: &mut Draw) -> Vec<usize> {
    let rank = 1 + draw.below(3);
    let longest = draw.pick(&[40, 40, 40, 2500]);
    draw.shape(rank, longest)
}

#[test]
fn exact_functions() {
    use BinaryOp::{Add, And, Div, Equal, Less, LessOrEqual, Max, Min, Mul, Or, Sub, Xor};
    use UnaryOp::{Abs, Ceil, Floor, IsNan, Neg, Not, Reciprocal, Round, Sign, Sqrt};
    let unary = [Abs, Ceil, Floor, IsNan, Neg, Not, Reciprocal, Round, Sign, Sqrt].map(Op::Unary);
    let binary = [Add, And, Div, Equal, Less, LessOrEqual, Max, Min, Mul, Or, Sub, Xor].map(Op::Binary);
    for_seeds(2, |draw| {
        for dtype in TYPES {
            for op in unary.iter().chain(&TYPES.map(Op::Cast)) {
                let x = tensor(draw, dtype, &[203], true);
                check_exactly(draw, op, &[x]);
            }
            for op in &binary {
                let operands = [(); 2].map(|()| tensor(draw, dtype, &[203], true));
                let mut divisors = operands.clone();
                for element in divisors[1].bytes.chunks_exact_mut(dtype.size()) {
                    element[0] |= 1;
                }
                check_exactly(draw, op, if *op == Op::Binary(Div) { &divisors } else { &operands });
            }
        }
    });
}

#[test]
fn operands_broadcast() {
    for_seeds(150, |draw| {
        let dtype = draw.pick(&TYPES);
        let whole = shape(draw);
        let operand = |draw: &mut Draw, dtype| {
            let shape = if draw.below(3) == 0 { whole.clone() } else { draw.within(&whole) };
            tensor(draw, dtype, &shape, false)
        };
        let operands = [operand(draw, DType::Bool), operand(draw, dtype), operand(draw, dtype)];
        check_exactly(draw, &Op::Select, &operands);
        let op = Op::Binary(draw.pick(&[BinaryOp::Sub, BinaryOp::Less]));
        check_exactly(draw, &op, &operands[1..]);
    });
}

#[test]
fn functions_of_doubles_keep_their_error_bounds() {
    let magnitudes = (0..f64::INFINITY.to_bits()).step_by((1 << 51) + 12_345_678_901).map(f64::from_bits);
    let steps = (0..3000).flat_map(|step| [f64::from(step) / 1000.0, f64::from(step) / 3.9]);
    let points = Vec::from_iter(magnitudes.chain(steps).chain([f64::INFINITY, f64::NAN]).flat_map(|x| [x, -x]));
    let x = [Value::of(&[points.len()], &points)];
    use UnaryOp::{Acos, Asin, Atan, Exp, Log, Sigmoid, Softplus, Tanh};
    for op in [Acos, Asin, Atan, Exp, Log, Sigmoid, Softplus, Tanh].map(Op::Unary) {
        let exact = expected(&op, &x).unwrap()[0].numbers();
        for machine in machines(&op) {
            for ((&x, got), &exact) in points.iter().zip(tuned(&machine, &op, &x)).zip(&exact) {
                // The reference's sigmoid is 0 where the exact one is subnormal.
                let absolute = if op == Op::Unary(Sigmoid) { f64::MIN_POSITIVE } else { 1e-323 };
                let is_close = (got - exact).abs() <= 8e-16 * exact.abs() + absolute;
                assert!(is_same(got, exact) || is_close, "{op:?} of {x:e} is {got:e}, not {exact:e}");
            }
        }
    }
}

#[test]
fn reductions_and_scans() {
    for_seeds(200, |draw| {
        let dtype = draw.pick(&TYPES);
        let shape = shape(draw);
        let axis = draw.below(shape.len()) as i64;
        let has_extremes = draw.flag();
        let x = tensor(draw, dtype, &shape, has_extremes);
        let reduction = draw.pick(&[Reduction::Sum, Reduction::Min, Reduction::Max]);
        let axes = Vec::from_iter((0..shape.len() as i64).filter(|_| draw.flag()));
        let reduce = Op::Reduce(Reduce::new(reduction, draw.flag()));
        if dtype == DType::F32 && reduction == Reduction::Sum {
            let small = tensor(draw, dtype, &shape, false);
            check(draw, &reduce, &[small, ints(&axes)], 0.0);
        } else {
            check_exactly(draw, &reduce, &[x.clone(), ints(&axes)]);
        }
        let find = Op::ArgReduce { axis, largest: draw.flag(), keep_axis: draw.flag(), last: draw.flag() };
        check_exactly(draw, &find, std::slice::from_ref(&x));
        let scan = Op::CumSum { exclusive: draw.flag(), reverse: draw.flag() };
        check_exactly(draw, &scan, &[x.clone(), Value::of(&[], &[axis])]);
        let count = x.numbers().iter().filter(|&&number| number != 0.0).count();
        check_exactly(draw, &Op::NonZero, &[x, Value::of(&[], &[count as i64])]);
    });
}

#[test]
fn gathers_and_scatters() {
    for_seeds(120, |draw| {
        let dtype = draw.pick(&TYPES);
        let shape = shape(draw);
        let axis = draw.below(shape.len());
        let mut picked = Vec::from_iter(shape.iter().map(|&size| if draw.flag() { size } else { draw.size(size) }));
        picked[axis] = draw.size(2 * shape[axis]);
        let positions = (0..picked.iter().product()).map(|_| draw.below(2 * shape[axis]) as i64 - shape[axis] as i64);
        let mut indices = Value::of(&picked, &Vec::from_iter(positions));
        if draw.flag() {
            indices = expected(&Op::Cast(DType::I32), &[indices]).unwrap().remove(0);
        }
        let operands = [tensor(draw, dtype, &shape, true), indices, tensor(draw, dtype, &picked, true)];
        let axis = axis as i64;
        check_exactly(draw, &Op::GatherElements { axis }, &operands[..2]);
        let reductions = [Reduction::Sum, Reduction::Product, Reduction::Min, Reduction::Max];
        let reduction = if draw.flag() { Some(draw.pick(&reductions)) } else { None };
        check_exactly(draw, &Op::ScatterElements { axis, reduction }, &operands);
    });
}

#[test]
fn errors_are_the_reference_kernels() {
    let data = ints(&[1, 2, 3]);
    let cases = [
        (Op::Binary(BinaryOp::Div), vec![data.clone(), ints(&[1, 0, 1])]),
        (Op::GatherElements { axis: 0 }, vec![data.clone(), ints(&[0, -4, 3])]),
        (Op::GatherElements { axis: 0 }, vec![data.clone(), ints(&[i64::MIN])]),
        (Op::ScatterElements { axis: 0, reduction: None }, vec![data.clone(), ints(&[2, 3, 9]), data.clone()]),
        (Op::NonZero, vec![data.clone(), Value::of(&[], &[2_i64])]),
        (Op::NonZero, vec![data.clone(), Value::of(&[], &[4_i64])]),
    ];
    for (op, values) in cases {
        let machine = machines(&op)[0];
        let (kernel, results) =
            prepared(&op, &values, |request| oarlock_kernels::prepare(&machine, request, None).unwrap()).unwrap();
        assert!(!kernel.is_reference() && kernel.scratch() == 0);
        let fenced = Vec::from_iter(values.iter().map(Value::fenced));
        let inputs = Vec::from_iter(fenced.iter().map(|input| input.range()));
        let mut result = vec![0_i64; results[0].count()];
        let outputs = [Bytes::of_mut(&mut result)];
        // SAFETY: every range was just allocated for its layout.
        let outcome = kernel.run(&unsafe { Call::new(&inputs, &outputs, Bytes::EMPTY, Crew::ALONE, 0) });
        assert_eq!(outcome, Err(failure(&op, &values).unwrap()));
    }
}
