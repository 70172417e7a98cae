//! Recipes for single operations, and for chains of element-wise ones.

use oarlock_ir::{
    BinaryOp, Constant, DType, Distribution, Normalize, Op, PadMode, Reduce, Reduction, UnaryOp, ValueId,
};

use crate::generator::{Generator, Recipe};
use crate::views;

#[rustfmt::skip]
pub const RECIPES: &[Recipe] = &[
    chain, chain, chain, chain, concat, concat, concat, reduce, reduce, matmul, select, integers, jump, pad, tile,
    gather, scatter, along_axis, non_zero, range, fresh, random,
];

/// One smooth element-wise function, whose slope is small.
pub fn elementwise(make: &Generator, x: ValueId) -> Option<ValueId> {
    use BinaryOp::{Add, Div, Max, Min, Mul, PRelu, Pow, Sub};
    use UnaryOp::{Abs, Atan, Erf, Exp, Gelu, GeluTanh, HardSwish, Log, Neg, Reciprocal, Sigmoid, Silu, Sin, Sqrt};
    let positive = |x| make.either(Add, make.unary(Abs, x)?, make.float(1.0));
    match make.number(..12) {
        0..3 => {
            let smooth = [Neg, Abs, Sigmoid, UnaryOp::Tanh, Erf, Gelu, GeluTanh, Silu, HardSwish, Sin, Atan];
            make.unary(make.pick(&smooth), x)
        }
        3 => make.unary(make.pick(&[Sqrt, Log, Reciprocal, UnaryOp::Softplus]), positive(x)?),
        4 => make.unary(Exp, make.either(Min, x, make.float(1.0))?),
        5 => make.binary(Div, x, positive(make.partner(DType::F32, x)?)?),
        6 => make.binary(Pow, positive(x)?, make.float(make.pick(&[1.0, 2.0, 0.5, -1.0, -0.5, 0.0]))),
        7 => make.either(make.pick(&[Add, Sub, Mul, Max]), x, make.float(make.pick(&[0.0, 1.0, -0.5, 2.0]))),
        8 => make.binary(make.pick(&[Add, Sub, Mul]), x, x),
        _ => make.either(make.pick(&[Add, Add, Sub, Mul, Min, Max, PRelu]), x, make.partner(DType::F32, x)?),
    }
}

fn chain(make: &Generator, x: ValueId) -> Option<ValueId> {
    (0..make.number(1..5)).try_fold(make.floats(x)?, |x, _| {
        if make.one_in(8) { make.offer(elementwise(make, x)?) } else { elementwise(make, x) }
    })
}

/// Parts that are computed just for it, parts that are used elsewhere too, and the same part twice.
pub fn concat(make: &Generator, x: ValueId) -> Option<ValueId> {
    let (axis, signed) = make.axis(x)?;
    let mut parts = vec![x];
    for _ in 0..make.number(..4) {
        let mut shape = make.shape(x);
        shape[axis] = make.pick(&[shape[axis], make.some_size()]);
        let part = if make.one_in(5) { x } else { make.shaped(make.dtype(x), &shape)? };
        let computed = make.unary(make.pick(&[UnaryOp::Neg, UnaryOp::Abs, UnaryOp::Tanh]), part).unwrap_or(part);
        if make.one_in(5) {
            make.offer(computed);
        }
        parts.insert(make.number(..=parts.len()), make.pick(&[part, computed, computed]));
    }
    make.apply(Op::Concat { axis: signed }, &parts)
}

pub fn reduce(make: &Generator, x: ValueId) -> Option<ValueId> {
    let axes = Vec::from_iter((0..make.shape(x).len() as i64).filter(|_| make.one_in(2)));
    let mut reduce = Reduce::new(make.pick(Reduction::ALL), make.one_in(2));
    reduce.empty_means_all = make.one_in(2);
    let x = if reduce.reduction == Reduction::Product { make.unary(UnaryOp::Tanh, x).unwrap_or(x) } else { x };
    make.apply(Op::Reduce(reduce), &[x, make.ints(&axes)])
}

fn matmul(make: &Generator, x: ValueId) -> Option<ValueId> {
    let mut shape = make.shape(x);
    let x_is_left = make.one_in(2);
    let summed = shape[shape.len().checked_sub(if x_is_left || shape.len() == 1 { 1 } else { 2 })?];
    shape.truncate(shape.len().saturating_sub(2));
    shape.drain(..make.number(..=shape.len()));
    shape.iter_mut().filter(|_| make.one_in(4)).for_each(|size| *size = [1, 1]);
    match (make.one_in(6), x_is_left) {
        (true, _) => shape = vec![summed],
        (false, true) => shape.extend([summed, make.some_size()]),
        (false, false) => shape.extend([make.some_size(), summed]),
    }
    let other = make.shaped(make.dtype(x), &shape)?;
    make.apply(Op::MatMul { epilogue: None }, &if x_is_left { [x, other] } else { [other, x] })
}

/// Truths of the shape of `x`.
pub fn compare(make: &Generator, x: ValueId) -> Option<ValueId> {
    let op = make.pick(&[BinaryOp::Less, BinaryOp::LessOrEqual, BinaryOp::Equal]);
    make.either(op, make.exact(x), make.float(make.pick(&[0.0, 0.5, -1.0])))
}

fn select(make: &Generator, x: ValueId) -> Option<ValueId> {
    let condition = if make.one_in(2) { make.offer(compare(make, x)?)? } else { make.partner(DType::Bool, x)? };
    let other = make.partner(make.dtype(x), x)?;
    make.apply(Op::Select, &make.pick(&[[condition, x, other], [condition, other, x]]))
}

fn integers(make: &Generator, x: ValueId) -> Option<ValueId> {
    use BinaryOp::{Add, And, Div, Max, Mod, Mul, Sub, Xor};
    let dtype = make.pick(&[DType::I64, DType::I32, DType::I16, DType::U8, DType::Bool]);
    let x = make.apply(Op::Cast(dtype), &[if make.dtype(x).is_float() { make.exact(x) } else { x }])?;
    make.either(make.pick(&[Add, Sub, Mul, Div, Mod, Max, And, Xor]), x, make.partner(dtype, x)?).or(Some(x))
}

fn jump(make: &Generator, x: ValueId) -> Option<ValueId> {
    make.unary(make.pick(&[UnaryOp::Floor, UnaryOp::Ceil, UnaryOp::Round, UnaryOp::Sign]), make.exact(x))
}

/// Pads the axes from `first` on.
pub fn pad_from(make: &Generator, x: ValueId, first: usize) -> Option<ValueId> {
    let rank = make.shape(x).len();
    let most_cropped = make.pick(&[0, 0, 0, -1]);
    let pad = |entry: usize| if entry % rank < first { 0 } else { make.pick(&[0, 0, 1, 1, 2, most_cropped]) };
    let value = make.apply(Op::Cast(make.dtype(x)), &[make.float(make.pick(&[0.0, 0.0, 1.0]))])?;
    let mode = make.pick(&[PadMode::Constant, make.pick(PadMode::ALL)]);
    make.apply(Op::Pad(mode), &[x, make.ints(&Vec::from_iter((0..2 * rank).map(pad))), value])
}

fn pad(make: &Generator, x: ValueId) -> Option<ValueId> {
    pad_from(make, x, make.axis(x)?.0)
}

fn tile(make: &Generator, x: ValueId) -> Option<ValueId> {
    make.apply(Op::Tile, &[x, make.ints(&Vec::from_iter(make.shape(x).iter().map(|_| make.pick(&[1, 1, 2, 3]))))])
}

/// Indices that are in range for an axis, as a constant or an input.
fn indices(make: &Generator, x: ValueId, axis: usize, shape: &[usize]) -> ValueId {
    let shortest = make.shape(x)[axis].into_iter().min().unwrap_or(0).max(1);
    let draw = |()| {
        let elements = (0..shape.iter().product()).map(|_| make.number(..2 * shortest) as i64 - shortest as i64);
        Constant::new(shape, &elements.collect::<Vec<_>>()).unwrap()
    };
    if make.one_in(2) { make.constant(draw(())) } else { make.input_of([(); 2].map(draw)) }
}

fn gather(make: &Generator, x: ValueId) -> Option<ValueId> {
    let (axis, signed) = make.axis(x)?;
    match make.number(..4) {
        0 => make.apply(Op::GatherNd { batch_axes: 0 }, &[x, indices(make, x, 0, &[3, 1])]),
        1 => {
            let shape = Vec::from_iter(make.shape(x).iter().map(|size| size[0].min(size[1])));
            make.apply(Op::GatherElements { axis: signed }, &[x, indices(make, x, axis, &shape)])
        }
        _ => {
            let shape = make.pick::<&[usize]>(&[&[], &[1], &[3], &[0], &[2, 2]]);
            make.apply(Op::Gather { axis: signed }, &[x, indices(make, x, axis, shape)])
        }
    }
}

fn scatter(make: &Generator, x: ValueId) -> Option<ValueId> {
    let (axis, signed) = make.axis(x)?;
    let mut shape = make.shape(x);
    let reduction = make.pick(&[None, Some(Reduction::Sum), Some(Reduction::Max)]);
    if make.one_in(2) {
        shape[0] = [2, 2];
        let operands = [x, indices(make, x, 0, &[2, 1]), make.shaped(make.dtype(x), &shape)?];
        return make.apply(Op::ScatterNd { reduction }, &operands);
    }
    let places = indices(make, x, axis, &Vec::from_iter(shape.iter().map(|size| size[0].min(size[1]))));
    let updates = make.shaped(make.dtype(x), &make.shape(places))?;
    make.apply(Op::ScatterElements { axis: signed, reduction }, &[x, places, updates])
}

fn along_axis(make: &Generator, x: ValueId) -> Option<ValueId> {
    let (_, axis) = make.axis(x)?;
    let [first, second, third] = [(); 3].map(|()| make.one_in(2));
    match make.number(..7) {
        0 | 1 => make.apply(Op::Softmax { axis, log: first }, &[make.floats(x)?]),
        2 | 3 => {
            let mut normalize = Normalize::new(axis, 0.25);
            normalize.center = first;
            crate::patterns::tail(make, make.apply(Op::Normalize(normalize), &[make.floats(x)?])?, -1)
        }
        4 => make.apply(Op::CumSum { exclusive: first, reverse: second }, &[x, make.ints(&[axis])]),
        5 => make.apply(Op::ArgReduce { axis, largest: first, keep_axis: second, last: third }, &[make.exact(x)]),
        _ => {
            let operands = [make.exact(x), make.ints(&[make.pick(&[0, 1, 1, 2])])];
            Some(make.pick(&make.push(Op::TopK { axis, largest: first }, &operands)?))
        }
    }
}

/// The positions where a comparison holds, or the elements there: as many as the data says.
fn non_zero(make: &Generator, x: ValueId) -> Option<ValueId> {
    let mask = compare(make, x)?;
    let ones = make.apply(Op::Cast(DType::I64), &[mask])?;
    let count = make.apply(Op::Reduce(Reduce::new(Reduction::Sum, false)), &[ones])?;
    let positions = make.apply(Op::NonZero, &[mask, count])?;
    let rows = make.apply(Op::Transpose { permutation: None }, &[positions])?;
    if make.one_in(3) { Some(positions) } else { make.apply(Op::GatherNd { batch_axes: 0 }, &[x, rows]) }
}

fn range(make: &Generator, x: ValueId) -> Option<ValueId> {
    let (axis, signed) = make.axis(x)?;
    let step = make.pick(&[1_i64, 1, 2]);
    let mut limit = make.apply(Op::Squeeze, &[views::length(make, x, axis)?])?;
    if make.one_in(2) {
        limit = make.binary(BinaryOp::Min, limit, make.unary(UnaryOp::Abs, make.input(DType::I64, &[]))?)?;
    }
    let [start, step] = [0, step].map(|number| make.constant(Constant::scalar(number)));
    let range = make.apply(Op::Range, &[start, limit, step])?;
    if make.one_in(3) { Some(range) } else { make.apply(Op::Gather { axis: signed }, &[x, range]) }
}

fn fresh(make: &Generator, x: ValueId) -> Option<ValueId> {
    if make.one_in(4) { make.apply(Op::Shape, &[x]) } else { make.shaped(DType::F32, &make.some_shape()) }
}

/// How trips change the seed is the executor's own affair, so there are none in regions.
fn random(make: &Generator, x: ValueId) -> Option<ValueId> {
    let op = Op::Random { distribution: make.pick(Distribution::ALL), stream: make.pick(&[0, 1]) };
    make.apply(op, &[make.apply(Op::Shape, &[x]).filter(|_| make.depth.get() == 0)?])
}
