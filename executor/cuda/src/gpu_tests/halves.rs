//! Floats of 16 bits: as the type of an operation, and as the storage of tensors whose type is `f32`.

use oarlock_ir::DType::{BF16, Bool, F16, F32, F64, I64};
use oarlock_ir::{
    BinaryOp, DType, Fact, Interpolation, Normalize, Op, Pool, PoolKind, Reduce, Reduction, Resize, Scalar, UnaryOp,
};
use oarlock_kernels::{Layout, Operand, Request};

use super::harness::{EXACT, Rig, WITHOUT_CUDNN, Way, check, distance, execute, filled, tensor};
use super::products::{MATMUL, coded_product, convolution, formula, image, matrices};
use crate::converts;
use crate::support::{Draw, Value, add_epilogue, expected, for_seeds, ints, sequences};

fn cast(value: &Value, to: DType) -> Value {
    let mut numbers = value.numbers().into_iter();
    filled(to, &value.layout.shape, || Scalar::Float(numbers.next().unwrap()))
}

/// The most that rounding changes a number by, as a share of it.
fn rounding(dtype: DType) -> f64 {
    match dtype {
        F16 => 0.5_f64.powi(11),
        BF16 => 0.5_f64.powi(8),
        _ => 0.5_f64.powi(24),
    }
}

/// Stores all of an operation's tensors of `f32` in `half`, or all but one, and holds the result to the reference's for the
/// same numbers. That may be rounded so many times on the way.
fn check_stored(rig: &Rig, draw: &mut Draw, half: DType, op: &Op, values: &[Value], roundings: f64) {
    assert!(converts(op));
    let wide = draw.pick(&[None, None, None, Some(0), Some(values.len())]);
    let is_narrow = |position: usize| Some(position) != wide && !op.reads_as_size(position);
    let store = |(position, value): (usize, &Value)| match value.layout.dtype {
        F32 if is_narrow(position) => cast(value, half),
        _ => value.clone(),
    };
    let stored = Vec::from_iter(values.iter().enumerate().map(store));
    let widen = |value: &Value| if value.layout.dtype.is_half() { cast(value, F32) } else { value.clone() };
    let exact = Vec::from_iter(stored.iter().map(widen));
    let Some(wanted) = expected(op, &exact) else { return };

    let fact = |(position, value): (usize, &Value)| match op.reads_as_size(position) {
        true => Fact::from_bytes(value.layout.ty(), &value.bytes),
        false => value.layout.ty().into(),
    };
    let facts = Vec::from_iter(exact.iter().enumerate().map(fact));
    let operands =
        Vec::from_iter(stored.iter().zip(&facts).map(|(value, fact)| Operand { layout: &value.layout, fact }));
    let dtype = if Some(values.len()) == wide { F32 } else { half };
    let results = [Layout::dense(dtype, &wanted[0].layout.shape)];
    let kernel = rig.gpu.prepare(&Request { op, operands: &operands, results: &results }).unwrap();
    let way = Way { skewed: draw.flag(), as_graph: draw.flag(), in_place: None };
    let got = execute(rig, &*kernel, &stored, &results, way).unwrap();
    let apart = distance(&got[0], &wanted[0]);
    let tolerance = rounding(dtype) + (roundings - 1.0) * rounding(half) + 1e-5;
    let layouts = Vec::from_iter(operands.iter().map(|operand| operand.layout));
    assert!(apart <= tolerance, "off by {apart:e}: {op:?} on {layouts:?} into {dtype}");
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn casts_round_once_to_the_nearest_or_to_even() {
    let ties = [11, 8].into_iter().flat_map(|bits| [1.0, 3.0].map(|steps| 1.0 + steps * 0.5_f64.powi(bits)));
    let around = ties.flat_map(|tie| [tie, tie + 1e-12, 1e-12 - tie]);
    let edges = [0.0, -0.0, 3e-8, 2.9e-8, 1e-60, 65519.9, 65520.0, 3.4e38, -1e300, f64::INFINITY, f64::NAN];
    let numbers = Vec::from_iter(around.chain(edges));
    let doubles = Value::of(&[numbers.len()], &numbers);
    for_seeds(1, |draw| {
        for half in [F16, BF16] {
            assert!(check(draw, &Op::Cast(half), std::slice::from_ref(&doubles), 0.0));
            assert!(check(draw, &Op::Cast(half), &[cast(&doubles, F32)], 0.0));
            assert!(check(draw, &Op::Cast(half), &[ints(&[2049, 2051, -257, 70_000])], 0.0));
            for to in [F32, F64, I64, Bool] {
                assert!(check(draw, &Op::Cast(to), &[cast(&doubles, half)], 0.0));
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn what_sees_rounded_values_takes_them_in_16_bits() {
    for_seeds(3, |draw| {
        let pair = [(); 2].map(|()| tensor(draw, F16, &[3, 50]));
        let x = pair[0].clone();
        assert!(check(draw, &Op::Unary(UnaryOp::Floor), &pair[..1], 0.0));
        assert!(check(draw, &Op::Binary(BinaryOp::Less), &pair, 0.0));
        assert!(check(draw, &Op::ArgReduce { axis: 1, largest: true, keep_axis: false, last: false }, &pair[..1], 0.0));
        assert!(check(draw, &Op::TopK { axis: 1, largest: true }, &[x.clone(), ints(&[7])], 0.0));
        let sums = Op::CumSum { exclusive: false, reverse: false };
        assert!(check(draw, &sums, &[x.clone(), ints(&[1])], 2.0 * rounding(F16)));
        let scatter = Op::ScatterNd { reduction: Some(Reduction::Max) };
        assert!(check(draw, &scatter, &[x, Value::of(&[3, 1], &[2_i64, 0, 2]), pair[1].clone()], 0.0));
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn products_sum_in_f32_and_round_once() {
    for_seeds(60, |draw| {
        let half = draw.pick(&[F16, F16, BF16]);
        let mut op = MATMUL;
        let mut values = matrices(draw, F32);
        if let Some(bare) = expected(&op, &values).filter(|_| draw.flag()) {
            let formula = formula(draw.below(2));
            add_epilogue(draw, &mut op, &mut values, &bare[0], formula);
        }
        check_stored(&EXACT, draw, half, &op, &values, 1.0);
    });
    // Each decoded weight is rounded too.
    for_seeds(6, |draw| {
        let (op, values) = coded_product(draw);
        check_stored(&EXACT, draw, F16, &op, &values, 4.0);
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn convolutions() {
    for_seeds(30, |draw| {
        let (rig, half) = draw.pick(&[(&*EXACT, F16), (&*EXACT, BF16), (&*WITHOUT_CUDNN, F16)]);
        let (op, values) = convolution(draw);
        check_stored(rig, draw, half, &op, &values, 1.0);
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn our_own_kernels_widen_as_they_read() {
    for_seeds(2, |draw| {
        let x = draw.floats(&[3, 70]);
        let mut pool = Pool::new(draw.pick(&[PoolKind::Max, PoolKind::Average]), vec![2, 2]);
        pool.window = draw.window(2, 2);
        let truths = filled(Bool, &[70], || Scalar::Int(draw.flag().into()));
        let cases = [
            (Op::Formula(formula(3)), vec![x.clone(), draw.floats(&[70]), draw.floats(&[3, 1])]),
            (Op::Select, vec![truths, x.clone(), draw.floats(&[])]),
            (Op::Reduce(Reduce::new(Reduction::Max, false)), vec![x.clone(), ints(&[1])]),
            (Op::Softmax { axis: 1, log: false }, vec![x.clone()]),
            (Op::Normalize(Normalize::new(1, 1e-5)), vec![x.clone()]),
            (Op::Resize(Box::new(Resize::new(Interpolation::Linear))), vec![x, ints(&[5, 90])]),
            (Op::Pool(Box::new(pool.clone())), vec![image(draw, &pool.window, 3)]),
            sequences::span_attention(draw, 80),
            sequences::rotate(draw),
        ];
        for (op, values) in cases {
            check_stored(&EXACT, draw, F16, &op, &values, 1.0);
        }
    });
}
