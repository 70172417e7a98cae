//! Recipes for what the passes rewrite, spelled as exporters do, and now and then slightly otherwise.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI, SQRT_2};

use oarlock_ir::BinaryOp::{Add, Div, Max, Min, Mul, Pow, Sub};
use oarlock_ir::{
    Attention, Constant, Conv, Coordinates, DType, Interpolation, Op, Padding, Pool, PoolKind, Reduce, Reduction,
    Resize, Rounding, Transposition, UnaryOp, ValueId, Window,
};

use crate::generator::{Generator, Recipe};
use crate::operations;

pub const RECIPES: &[Recipe] = &[dense, dense, network, network, network, normalize, activation, attention, quantized];

/// At times gives a value inside a pattern a second reader.
fn shared(make: &Generator, value: ValueId) -> ValueId {
    if make.one_in(14) {
        make.offer(value);
    }
    value
}

/// A number that a pattern needs, or at times another.
fn nearly(make: &Generator, value: f32) -> ValueId {
    match make.number(..24) {
        0 => make.float(value * 1.03125),
        1 => make.constant(Constant::new(&[1; 5][..make.number(1..6)], &[value]).unwrap()),
        _ => make.float(value),
    }
}

/// `x` if it is made of floats and its axis of this number from the back has one length. Otherwise, a value that is.
fn with_fixed_axis(make: &Generator, x: ValueId, from_back: usize) -> Option<(ValueId, usize)> {
    let mut shape = make.shape(x);
    while shape.len() < from_back {
        shape.push(make.some_size());
    }
    let axis = shape.len() - from_back;
    shape[axis] = [shape[axis][0]; 2];
    let x = if shape == make.shape(x) { make.floats(x)? } else { make.input(DType::F32, &shape) };
    Some((x, *make.shape(x)[axis].first()?))
}

/// Biases and scales along an axis counted from the back, residuals, and activations.
pub fn tail(make: &Generator, y: ValueId, axis: isize) -> Option<ValueId> {
    (0..make.number(..5)).try_fold(y, |y, _| {
        let shape = make.shape(y);
        let y = shared(make, y);
        let axis = if make.one_in(10) { -make.pick(&[1, 2, 3]) } else { axis };
        let mut per_channel = vec![1; axis.unsigned_abs()];
        per_channel[0] = shape.len().checked_add_signed(axis).map_or(1, |axis| shape[axis][0]);
        let next = match make.number(..8) {
            0..4 => make.either(make.pick(&[Add, Add, Mul, Mul, Sub]), y, make.weights(DType::F32, &per_channel, 1)),
            4 => make.either(Add, y, make.shaped(DType::F32, &shape)?),
            5 => make.either(Max, y, make.float(0.0)),
            6 => activation(make, y),
            _ => operations::elementwise(make, y),
        };
        next.or(Some(y))
    })
}

fn activation(make: &Generator, x: ValueId) -> Option<ValueId> {
    let x = make.floats(x)?;
    let other = if make.one_in(12) { make.shaped(DType::F32, &make.shape(x))? } else { x };
    let times = |a, factor| make.either(Mul, a, nearly(make, factor));
    let plus = |a, term| make.either(Add, a, nearly(make, term));
    let clamp = |a, high| make.either(Min, make.either(Max, a, make.float(0.0))?, nearly(make, high));
    let half_gated = |curve| {
        let gate = plus(shared(make, curve), 1.0)?;
        match make.number(..3) {
            0 => times(make.either(Mul, other, gate)?, 0.5),
            1 => make.either(Mul, times(other, 0.5)?, gate),
            _ => make.either(Mul, other, times(gate, 0.5)?),
        }
    };
    match make.number(..6) {
        0 => half_gated(make.unary(UnaryOp::Erf, make.binary(Div, x, nearly(make, SQRT_2))?)?),
        1 => half_gated(make.unary(UnaryOp::Erf, times(x, FRAC_1_SQRT_2)?)?),
        2 => {
            let cube = if make.one_in(2) {
                make.binary(Pow, x, make.float(3.0))?
            } else {
                make.either(Mul, x, make.binary(Mul, x, x)?)?
            };
            let inner = times(make.either(Add, x, times(cube, 0.044715)?)?, FRAC_2_PI.sqrt())?;
            half_gated(make.unary(UnaryOp::Tanh, inner)?)
        }
        3 => make.either(Mul, other, shared(make, make.unary(UnaryOp::Sigmoid, x)?)),
        4 => make.either(Mul, other, shared(make, clamp(plus(times(x, 1.0 / 6.0)?, 0.5)?, 1.0)?)),
        _ => make.binary(Div, make.either(Mul, other, clamp(plus(x, 3.0)?, 6.0)?)?, nearly(make, 6.0)),
    }
}

/// Layer or RMS normalisation. A large epsilon keeps it well-conditioned, and shows if it is lost.
fn normalize(make: &Generator, x: ValueId) -> Option<ValueId> {
    let last = make.shape(x).len() as i64 - 1;
    let x = make.floats(x)?;
    let usual = make.pick(&[&[-1][..], &[-1], &[last], &[-2, -1], &[-2]]).to_vec();
    let mean = |x| {
        let reduction = if make.one_in(20) { Reduction::Max } else { Reduction::Mean };
        let axes = make.ints(if make.one_in(16) { &[0] } else { &usual });
        Some(shared(make, make.apply(Op::Reduce(Reduce::new(reduction, !make.one_in(20))), &[x, axes])?))
    };
    let centered = if make.one_in(3) { x } else { shared(make, make.binary(Sub, x, mean(x)?)?) };
    let (op, second) = if make.one_in(2) { (Pow, make.float(2.0)) } else { (Mul, centered) };
    let variance = make.either(Add, mean(make.binary(op, centered, second)?)?, nearly(make, 0.25))?;
    let deviation = make.unary(UnaryOp::Sqrt, variance)?;
    let top = if make.one_in(16) { x } else { centered };
    let y = match make.number(..4) {
        0 => make.either(Mul, top, make.unary(UnaryOp::Reciprocal, deviation)?),
        1 => make.either(Mul, top, make.binary(Div, nearly(make, 1.0), deviation)?),
        _ => make.binary(Div, top, deviation),
    };
    tail(make, y?, -1)
}

fn dense(make: &Generator, x: ValueId) -> Option<ValueId> {
    let (x, depth) = with_fixed_axis(make, x, 1)?;
    let width = make.some_size()[0];
    let weights = if make.one_in(3) {
        let table = make.weights(DType::F32, &[width, depth], depth);
        if make.one_in(2) {
            make.offer(make.apply(Op::Gather { axis: 0 }, &[table, make.input_of([0, -1].map(Constant::scalar))])?);
        }
        make.apply(Op::Transpose { permutation: None }, &[table])?
    } else {
        make.weights(DType::F32, &[depth, width], depth)
    };
    if make.one_in(5) {
        let other = make.shaped(DType::F32, &[make.some_size(), [depth; 2]])?;
        make.offer(tail(make, make.apply(Op::MatMul { epilogue: None }, &[other, weights])?, -1)?);
    }
    tail(make, make.apply(Op::MatMul { epilogue: None }, &[x, shared(make, weights)])?, -1)
}

fn quantized(make: &Generator, x: ValueId) -> Option<ValueId> {
    let (x, depth) = with_fixed_axis(make, x, 1)?;
    let width = make.some_size()[0];
    let [levels, scale, zero] = make.push(Op::DynamicQuantize, &[make.exact(x)])?.try_into().ok()?;
    let dtype = make.pick(&[DType::I8, DType::U8]);
    let per_column = &[width][..make.number(..2)];
    let weights = make.weights(dtype, &[depth, width], 1);
    let weights = if make.one_in(6) { make.input_of(make.tensors(weights)) } else { weights };
    let weights_zero = if make.one_in(3) {
        make.constant(Constant::from_bytes(dtype, &[], &[0]).ok()?)
    } else {
        make.weights(dtype, per_column, 1)
    };
    let operands = [shared(make, levels), weights, zero, weights_zero];
    let product = shared(make, make.apply(Op::MatMulInteger { epilogue: None }, &operands)?);
    let scales = make.either(Mul, scale, make.weights(DType::F32, per_column, depth << 14))?;
    tail(make, make.either(Mul, make.apply(Op::Cast(DType::F32), &[product])?, scales)?, -1)
}

fn attention(make: &Generator, x: ValueId) -> Option<ValueId> {
    let (mut queries, _) = with_fixed_axis(make, x, 2)?;
    let mut batch = make.shape(queries);
    let positions = make.some_size();
    let depth = batch.pop()?;
    let rows = batch.pop()?;
    let matrices = |rows, columns| {
        let shared_axes = batch.iter().map(|&size| if make.one_in(8) { [1, 1] } else { size });
        make.shaped(DType::F32, &shared_axes.chain([rows, columns]).collect::<Vec<_>>())
    };
    let permutation = Some((0..batch.len()).chain([batch.len() + 1, batch.len()]).collect());
    let mut keys = make.apply(Op::Transpose { permutation }, &[matrices(positions, depth)?])?;
    let values = matrices(positions, make.some_size())?;
    let scale = 1.0 / (depth[0].max(depth[1]) as f32 + 1.0);
    let mask = match make.number(..4) {
        0 => None,
        1 => Some(make.apply(Op::Select, &[make.input(DType::Bool, &[positions]), make.float(0.0), make.float(-9.0)])?),
        _ => Some(matrices(make.pick(&[rows, [1, 1]]), positions)?),
    };
    let place = make.number(..5);
    match place {
        0 => {
            let operands = Vec::from_iter([queries, keys, values].into_iter().chain(mask));
            return make.apply(Op::Attention(Attention::new(scale)), &operands);
        }
        1 => queries = make.either(Mul, queries, make.float(scale))?,
        2 => {
            queries = make.either(Mul, queries, make.float(scale.sqrt()))?;
            keys = make.either(Mul, keys, make.float(scale.sqrt()))?;
        }
        _ => {}
    }
    let mut scores = shared(make, make.apply(Op::MatMul { epilogue: None }, &[queries, keys])?);
    match place {
        3 => scores = make.binary(Div, scores, nearly(make, scale.recip()))?,
        4 => scores = make.either(Mul, scores, nearly(make, scale))?,
        _ => {}
    }
    scores = mask.map_or(Some(scores), |mask| make.either(if make.one_in(12) { Sub } else { Add }, scores, mask))?;
    let softmax = Op::Softmax { axis: if make.one_in(10) { -2 } else { -1 }, log: make.one_in(16) };
    let mut weights = shared(make, make.apply(softmax, &[scores])?);
    if make.one_in(4) {
        let instead = make.float(make.pick(&[0.0, 0.0, 1.0]));
        weights = make.apply(Op::Select, &[make.unary(UnaryOp::IsNan, weights)?, instead, weights])?;
    }
    make.apply(Op::MatMul { epilogue: None }, &[weights, values])
}

/// Convolutions, with whatever else a network does to an image between them.
fn network(make: &Generator, x: ValueId) -> Option<ValueId> {
    let shape = make.shape(x);
    let mut x = if (3..6).contains(&shape.len()) && shape[1][0] == shape[1][1] && !make.one_in(3) {
        make.floats(x)?
    } else {
        let mut shape = vec![make.pick(&[[1, 1], [1, 2], [2, 2], [1, 0]]), [make.pick(&[1, 2, 3, 4, 8, 16, 19]); 2]];
        let side = || make.number(1..10);
        shape.extend((0..make.pick(&[1, 2, 2, 2, 2, 3])).map(|_| make.pick(&[[side(); 2], [side(), side()]])));
        make.input(DType::F32, &shape)
    };
    let layers: [Recipe; 10] =
        [conv, conv, conv, conv, pool, resize, gate, operations::concat, operations::reduce, pad];
    for _ in 0..make.number(1..6) {
        let Some(next) = make.pick(&layers)(make, x).and_then(|next| make.offer(next)) else { continue };
        make.mark_used(&[x]);
        x = next;
    }
    Some(x)
}

fn pad(make: &Generator, x: ValueId) -> Option<ValueId> {
    let padded = shared(make, operations::pad_from(make, x, make.pick(&[2, 2, 2, 1]))?);
    if make.one_in(3) { pool(make, padded) } else { conv(make, padded) }
}

/// A window, and its taps.
fn window(make: &Generator, x: ValueId) -> Option<(Window, Vec<usize>)> {
    let axes = make.shape(x).len().checked_sub(2)?;
    let each = |choices: &[usize]| {
        if make.one_in(3) {
            Vec::from_iter((0..axes).map(|_| make.pick(choices)))
        } else {
            vec![make.pick(choices); axes]
        }
    };
    let mut window = Window::new(axes);
    let taps = each(&[1, 1, 2, 3, 3, 5]);
    window.strides = each(&[1, 1, 1, 2, 2, 3]);
    window.dilations = each(&[1, 1, 1, 1, 2]);
    window.padding = match make.number(..8) {
        0 => Padding::SameUpper,
        1 => Padding::SameLower,
        2..5 => Padding::Explicit(taps.iter().map(|taps| [taps / 2; 2]).collect()),
        _ => Padding::Explicit(taps.iter().map(|_| [make.pick(&[0, 0, 1]), make.pick(&[0, 0, 1, 2])]).collect()),
    };
    Some((window, taps))
}

fn conv(make: &Generator, x: ValueId) -> Option<ValueId> {
    let (window, taps) = window(make, x)?;
    let channels = make.shape(x)[1][0];
    let mut conv = Conv::new(window);
    conv.groups = make.pick(&[1, 1, 1, channels.max(1), 2 - channels % 2]);
    let inputs = channels / conv.groups;
    let outputs = if conv.groups > 1 { make.pick(&[1, 1, 1, 2, 3]) } else { make.pick(&[1, 3, 4, 8, 17, channels]) };
    let mut shape = vec![outputs * conv.groups, inputs];
    if make.one_in(5) {
        let mut transposition = Transposition::default();
        transposition.output_padding = conv.window.strides.iter().map(|&stride| make.number(..stride)).collect();
        conv.transposition = Some(transposition);
        shape = vec![channels, outputs];
    }
    shape.extend(&taps);
    let weights = make.weights(DType::F32, &shape, inputs * taps.iter().product::<usize>());
    let weights = if make.one_in(10) { make.input_of(make.tensors(weights)) } else { weights };
    tail(make, make.apply(Op::Conv(Box::new(conv)), &[x, weights])?, -1 - taps.len() as isize)
}

fn pool(make: &Generator, x: ValueId) -> Option<ValueId> {
    let (window, taps) = window(make, x)?;
    let mut pool = Pool::new(make.pick(&[PoolKind::Max, PoolKind::Average, PoolKind::PaddedAverage]), taps);
    pool.window = window;
    pool.ceil = make.one_in(4);
    make.apply(Op::Pool(Box::new(pool)), &[x])
}

fn resize(make: &Generator, x: ValueId) -> Option<ValueId> {
    let mut resize = Resize::new(make.pick(&[Interpolation::Nearest, make.pick(Interpolation::ALL)]));
    resize.coordinates = make.pick(&[Coordinates::Asymmetric, Coordinates::HalfPixel, Coordinates::AlignCorners]);
    resize.rounding = make.pick(Rounding::ALL);
    let rank = make.shape(x).len();
    let first = make.pick(&[0, 0, 2]);
    resize.axes = (first > 0).then(|| (first..rank).map(|axis| axis as i64).collect());
    let scale = |axis| if axis < 2 { 1.0 } else { make.pick(&[2.0_f32, 2.0, 1.0, 1.5, 0.5]) };
    let mut target = make.constant(Constant::vector(&Vec::from_iter((first..rank).map(scale))));
    if first == 0 && make.one_in(3) {
        let extra = Vec::from_iter((0..rank).map(|axis| i64::from(axis >= 2)));
        target = make.binary(Add, make.apply(Op::Shape, &[x])?, make.ints(&extra))?;
    }
    make.apply(Op::Resize(Box::new(resize)), &[x, target])
}

/// Squeeze and excitation.
fn gate(make: &Generator, x: ValueId) -> Option<ValueId> {
    let spatial = make.ints(&Vec::from_iter(2..make.shape(x).len() as i64));
    let means = make.apply(Op::Reduce(Reduce::new(Reduction::Mean, true)), &[x, spatial])?;
    let mixed = conv(make, means).filter(|&mixed| make.shape(mixed) == make.shape(means)).unwrap_or(means);
    make.either(Mul, x, make.unary(UnaryOp::Sigmoid, mixed)?)
}
