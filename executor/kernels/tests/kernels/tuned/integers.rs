//! Products, convolutions, pools and formulas on bytes.

use oarlock_ir::{BinaryOp, Conv, DType, Formula, Op, Pool, PoolKind, Term, UnaryOp, ZeroPoint};

use super::harness::{check, check_with_epilogue};
use crate::support::{Draw, SPECIALS, Value, expected, for_seeds};

fn byte_type(draw: &mut Draw) -> DType {
    draw.pick(&[DType::U8, DType::I8])
}

fn zero_point(draw: &mut Draw) -> ZeroPoint {
    let level = draw.pick(&[0, 1, 77, 128, 255]);
    draw.pick(&[ZeroPoint::U8(level), ZeroPoint::I8(level.cast_signed())])
}

/// Weights up to a size at which some ways of summing would just saturate, or just not, and perhaps a few of any size.
fn weights(draw: &mut Draw, dtype: DType, shape: &[usize]) -> Value {
    let mut weights = draw.tensor(dtype, shape);
    let most = draw.pick(&[32, 33, 64, 65, 127]);
    let outliers = draw.pick(&[usize::MAX >> 33, 2000]);
    let flip = if dtype == DType::U8 { 0x80 } else { 0 };
    for byte in &mut weights.bytes {
        if most < 127 && draw.below(outliers) > 0 {
            *byte = (*byte ^ flip).cast_signed().clamp(-most, most).cast_unsigned() ^ flip;
        }
    }
    weights
}

/// Zero points, which half of the time are those of symmetric weights.
fn weight_zeros(draw: &mut Draw, dtype: DType, shape: &[usize]) -> Value {
    let mut zeros = draw.tensor(dtype, shape);
    if draw.flag() {
        zeros.bytes.fill(if dtype == DType::U8 { 0x80 } else { 0 });
    }
    zeros
}

/// Checks a product with an epilogue like a quantised network's. Its scales are powers of two and its other numbers are whole,
/// so every order of arithmetic gives the same levels, and many results are ties.
fn check_requantized(draw: &mut Draw, op: &Op, mut values: Vec<Value>) {
    use BinaryOp::{Add, Max, Min, Mul};
    let Some(bare) = expected(op, &values) else { return };
    let shape = &bare[0].layout.shape[..];
    let own = values.len();
    let mut terms = vec![Term::Input(0)];
    let mut then = |terms: &mut Vec<Term>, op, operand: Result<Value, f32>| {
        terms.push(match operand {
            Ok(value) => {
                values.push(value);
                Term::Input(values.len() - own)
            }
            Err(number) => Term::Number(number),
        });
        terms.push(Term::Binary(op, terms.len() - 2, terms.len() - 1));
    };
    let per_column = |draw: &mut Draw, choices: &[f32]| match (shape.last(), draw.below(4)) {
        (Some(&columns), 1..) => Ok(Value::of(&[columns], &Vec::from_iter((0..columns).map(|_| draw.pick(choices))))),
        _ => Err(draw.pick(choices)),
    };
    if draw.flag() {
        then(&mut terms, Add, per_column(draw, &[-3000.0, 0.0, 17.0]));
    }
    then(&mut terms, Mul, per_column(draw, &[0.5, 1.0 / 256.0, -1.0 / 2048.0]));
    if draw.flag() {
        then(&mut terms, Add, per_column(draw, &[-5.0, 40.0]));
    }
    if draw.below(3) == 0 {
        let residual = if draw.flag() { shape.to_vec() } else { draw.within(shape) };
        let dtype = byte_type(draw);
        then(&mut terms, Add, Ok(draw.tensor(dtype, &residual)));
    }
    if draw.flag() {
        then(&mut terms, Max, Err(draw.pick(&[0.0, -20.5, 400.0])));
        then(&mut terms, Min, Err(draw.pick(&[30.5, 1000.0])));
    }
    let formula = Formula::new(terms).unwrap().quantized(zero_point(draw));
    check(draw, &op.with_epilogue(Some(formula)).unwrap(), &values, 0.0);
}

fn check_sums(draw: &mut Draw, op: Op, values: Vec<Value>) {
    if draw.flag() { check_requantized(draw, &op, values) } else { check_with_epilogue(draw, op, values, 0.0) }
}

#[test]
fn matmul_is_exact() {
    for_seeds(100, |draw| {
        let [rows, depth, columns] = [draw.size(70), draw.size(130), draw.size(140)];
        let [left, right] = [0; 2].map(|_| byte_type(draw));
        let left_batch = draw.pick(&[vec![], vec![], vec![2], vec![2, 1]]);
        let right_batch = draw.pick(&[vec![], vec![], vec![], vec![2]]);
        let mut shapes = [
            [&left_batch[..], &[rows, depth]].concat(),
            [&right_batch[..], &[depth, columns]].concat(),
            draw.pick(&[vec![], vec![], vec![1], vec![rows], [&left_batch[..], &[rows, 1]].concat()]),
            draw.pick(&[vec![], vec![columns], [&right_batch[..], &[1, columns]].concat()]),
        ];
        if let side @ (0 | 1) = draw.below(12) {
            shapes[side] = vec![depth];
            shapes[side + 2] = vec![];
        }
        let mut values = vec![
            draw.tensor(left, &shapes[0]),
            weights(draw, right, &shapes[1]),
            draw.tensor(left, &shapes[2]),
            weight_zeros(draw, right, &shapes[3]),
        ];
        if values[2].layout.count() > 1 || draw.flag() {
            return check_sums(draw, Op::MatMulInteger { epilogue: None }, values);
        }
        values[0] = draw.floats(&shapes[0]);
        draw.sprinkle(&mut values[0], &SPECIALS);
        values.push(Value::of(&[], &[0.015_f32]));
        check_sums(draw, Op::MatMulQuantizing { epilogue: None }, values);
    });
}

#[test]
fn the_largest_products_do_not_saturate() {
    for_seeds(20, |draw| {
        let weight = draw.pick(&[32_i8, 33, 64, 65, 127, -32, -33, -64, -65, -128]);
        // The zeros make the weights look small, so that the sorted instructions are chosen.
        let mut matrix = vec![0; 256 * 20];
        matrix[8 * 20..16 * 20].fill(weight);
        let values = [
            Value::of(&[5, 256], &[255_u8; 5 * 256]),
            Value::of(&[256, 20], &matrix),
            Value::of(&[], &[0_u8]),
            Value::of(&[], &[0_i8]),
        ];
        check(draw, &Op::MatMulInteger { epilogue: None }, &values, 0.0);
    });
}

fn image(draw: &mut Draw, dtype: DType, axes: usize, channels: usize, channels_last: bool) -> Value {
    let mut shape = vec![draw.size(2), channels];
    shape.extend([[0, 0, 90], [0, 9, 20], [4, 5, 10]][axes - 1][3 - axes..].iter().map(|&most| draw.size(most)));
    if channels_last {
        shape[1..].rotate_left(1);
    }
    draw.tensor(dtype, &shape)
}

/// `channels` are the inputs and the outputs of a group.
fn check_conv(draw: &mut Draw, conv: Conv, channels: [usize; 2], taps: &[usize]) {
    let [left, right] = [0; 2].map(|_| byte_type(draw));
    let outputs = conv.groups * channels[1];
    let zeros = draw.pick(&[vec![], vec![outputs]]);
    let values = vec![
        image(draw, left, taps.len(), conv.groups * channels[0], conv.window.channels_last),
        weights(draw, right, &[&[outputs, channels[0]], taps].concat()),
        draw.tensor(left, &[]),
        weight_zeros(draw, right, &zeros),
    ];
    check_sums(draw, Op::ConvInteger(Box::new(conv)), values);
}

#[test]
fn convolution_is_exact() {
    for_seeds(100, |draw| {
        let axes = 1 + draw.below(3);
        let mut conv = Conv::new(draw.window(axes, 2));
        conv.groups = draw.pick(&[1, 1, 1, 2, 3]);
        let taps = if draw.below(4) == 0 { vec![1; axes] } else { (0..axes).map(|_| draw.size(3)).collect() };
        let channels = if draw.flag() { [draw.size(20), draw.size(9)] } else { [draw.size(4), draw.size(70)] };
        check_conv(draw, conv, channels, &taps);
    });
}

#[test]
fn depthwise_convolution_is_exact() {
    for_seeds(80, |draw| {
        let axes = 1 + draw.below(3);
        let mut conv = Conv::new(draw.window(axes, 2));
        conv.groups = draw.size(80);
        let mut taps = Vec::from_iter((0..axes).map(|_| draw.size(3)));
        taps[axes - 1] = draw.pick(&[1, 3, 3, 3, 4, 5]);
        check_conv(draw, conv, [1, 1], &taps);
    });
}

#[test]
fn maximum_pool() {
    for_seeds(40, |draw| {
        let axes = 1 + draw.below(3);
        let mut pool = Pool::new(PoolKind::Max, (0..axes).map(|_| draw.size(3)).collect());
        pool.window = draw.window(axes, 2);
        pool.ceil = draw.flag();
        let dtype = byte_type(draw);
        let channels = draw.size(40);
        let x = image(draw, dtype, axes, channels, pool.window.channels_last);
        check(draw, &Op::Pool(Box::new(pool)), &[x], 0.0);
    });
}

#[test]
fn quantize_and_dequantize() {
    for_seeds(60, |draw| {
        let rank = draw.below(4);
        let shape = draw.shape(rank, 1500);
        let parameters = draw.within(&shape);
        let dtype = byte_type(draw);
        let count = parameters.iter().product();
        let scales = Value::of(&parameters, &Vec::from_iter((0..count).map(|_| draw.pick(&[0.002_f32, 0.01, 0.25]))));
        let zeros = draw.tensor(dtype, &parameters);
        let mut x = draw.floats(&shape);
        draw.sprinkle(&mut x, &SPECIALS);
        check(draw, &Op::Quantize, &[x, scales.clone(), zeros.clone()], 0.0);
        let levels = draw.tensor(dtype, &shape);
        check(draw, &Op::Dequantize, &[levels, scales, zeros], 0.0);
    });
}

#[test]
fn sums_and_dequantisations_with_fixed_numbers() {
    use BinaryOp::{Add, Max, Mul, Sub};
    use Term::{Binary, Input, Number};
    for_seeds(30, |draw| {
        let shape = [draw.size(300)];
        let values = [0; 2].map(|_| {
            let dtype = byte_type(draw);
            draw.tensor(dtype, &shape)
        });
        let zero = draw.pick(&[0.0, 3.0, -7.0, 0.5]);
        let terms = vec![Input(0), Number(zero), Binary(Sub, 0, 1), Number(0.1), Binary(Mul, 2, 3)];
        check(draw, &Op::Formula(Formula::new(terms).unwrap()), &values[..1], 0.0);

        let mut terms = vec![Input(0), Number(0.5), Binary(Mul, 0, 1), Number(-60.0), Binary(Add, 2, 3)];
        terms.extend([Input(1), Number(0.75), Binary(Mul, 5, 6), Binary(Add, 7, 4)]);
        if draw.flag() {
            terms.extend([Number(10.0), Binary(Max, 8, 9)]);
        }
        let formula = Formula::new(terms).unwrap().quantized(zero_point(draw));
        check(draw, &Op::Formula(formula), &values, 0.0);
    });
}

#[test]
fn a_table_of_bytes() {
    for_seeds(10, |draw| {
        let dtypes = [0; 2].map(|_| byte_type(draw));
        let shape = draw.shape(2, 9000);
        let values = [draw.tensor(dtypes[0], &[256]), draw.tensor(dtypes[1], &shape)];
        check(draw, &Op::Gather { axis: 0 }, &values, 0.0);
    });
}

#[test]
fn formulas_on_bytes() {
    use Term::{Binary, Input, Number, Unary};
    for_seeds(60, |draw| {
        let rank = 1 + draw.below(3);
        let shape = draw.shape(rank, 1500);
        let dtypes = [0; 2].map(|_| byte_type(draw));
        let mut values = vec![draw.tensor(dtypes[0], &shape)];
        let mut terms = vec![Input(0), Number(0.5), Binary(BinaryOp::Mul, 0, 1)];
        if draw.flag() {
            let other = if draw.flag() { shape } else { draw.within(&shape) };
            values.push(draw.tensor(dtypes[1], &other));
            terms.extend([Input(1), Number(3.0), Binary(BinaryOp::Sub, 3, 4), Binary(BinaryOp::Mul, 5, 1)]);
            terms.push(Binary(BinaryOp::Sub, 2, draw.pick(&[3, 5, 6])));
        } else {
            terms.extend([Unary(UnaryOp::Floor, 2), Binary(BinaryOp::Sub, 3, 0)]);
        }
        let formula = Formula::new(terms).unwrap();
        let formula = if draw.below(4) == 0 { formula } else { formula.quantized(zero_point(draw)) };
        check(draw, &Op::Formula(formula), &values, 0.0);
    });
}
