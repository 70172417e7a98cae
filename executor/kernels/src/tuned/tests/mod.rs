//! Every tuned kernel against its reference, on awkward sizes and strides, in every tier.

pub mod awkward;
mod emulated;
mod fenced;
pub mod harness;

use oarlock_ir::{
    Attention, BinaryOp, Conv, DType, Formula, Normalize, Op, Padding, Pool, PoolKind, Reduce, Reduction, Term,
    Transposition, UnaryOp, Window,
};

pub use emulated::Emulated;
use harness::{Draw, Value, add_epilogue, check, execute, expected, for_seeds, machines, tuned};

use crate::{Layout, Part, Team};

/// A few terms after input 0, shaped like real epilogues more often than not.
fn formula(draw: &mut Draw) -> Formula {
    use BinaryOp::{Add, Max, Min, Mul, PRelu, Sub};
    let (mut terms, mut inputs) = (vec![Term::Input(0)], 1);
    for _ in 0..draw.below(7) {
        let last = terms.len() - 1;
        if draw.below(5) == 0 {
            terms.push(Term::Unary(
                draw.pick(&[UnaryOp::HardSwish, UnaryOp::Gelu, UnaryOp::Silu, UnaryOp::Neg, UnaryOp::Abs]),
                last,
            ));
            continue;
        }
        let op = draw.pick(&[Add, Add, Add, Mul, Mul, Max, Min, PRelu, Sub]);
        let other = match draw.below(6) {
            0 if op != Mul => draw.below(terms.len()),
            choice => {
                let is_input = (choice > 2 || op == Add) && inputs < Formula::MAX_INPUTS;
                terms.push(if is_input {
                    Term::Input(inputs)
                } else {
                    Term::Number(draw.pick(&[0.0, 0.25, -0.5, 1.5]))
                });
                inputs += usize::from(is_input);
                last + 1
            }
        };
        terms.push(if op != PRelu && draw.below(4) == 0 {
            Term::Binary(op, other, last)
        } else {
            Term::Binary(op, last, other)
        });
    }
    Formula::new(terms).unwrap()
}

/// Checks an operation, usually with an epilogue.
fn check_with_epilogue(draw: &mut Draw, mut op: Op, mut values: Vec<Value>, tolerance: f64) {
    let Some(bare) = expected(&op, &values).filter(|_| draw.below(4) > 0) else {
        return check(draw, &op, &values, tolerance);
    };
    let formula = formula(draw);
    let factor = add_epilogue(draw, &mut op, &mut values, &bare[0], formula);
    check(draw, &op, &values, factor * tolerance.max(1e-6));
}

pub fn shape(draw: &mut Draw, rank: usize, longest: usize) -> Vec<usize> {
    let long = draw.below(rank.max(1));
    (0..rank).map(|axis| if axis == long { draw.size(longest) } else { draw.size(7) }).collect()
}

pub fn sprinkle(draw: &mut Draw, value: &mut Value, specials: &[f32]) {
    for _ in 0..draw.below(4) {
        let position = draw.below(value.layout.count());
        value.bytes[4 * position..][..4].copy_from_slice(&draw.pick(specials).to_ne_bytes());
    }
}

pub const SPECIALS: [f32; 5] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0];

#[test]
fn elementwise() {
    for_seeds(400, |draw| {
        let (op, inputs) = match draw.below(3) {
            0 => (Op::Unary(draw.pick(UnaryOp::ALL)), 1),
            1 => (Op::Binary(draw.pick(BinaryOp::ALL)), 2),
            _ => Some(formula(draw)).map(|formula| (Op::Formula(formula.clone()), formula.inputs())).unwrap(),
        };
        let rank = draw.below(5);
        let shape = shape(draw, rank, 700);
        let mut values: Vec<_> = (0..inputs)
            .map(|_| if draw.flag() { shape.clone() } else { draw.within(&shape) })
            .collect::<Vec<_>>()
            .iter()
            .map(|shape| draw.floats(shape))
            .collect();
        // At minus infinity, GELU's definition is 0 times infinity, and its limit is 0.
        let finite = matches!(op, Op::Formula(_) | Op::Unary(UnaryOp::Gelu));
        values.iter_mut().for_each(|value| sprinkle(draw, value, &SPECIALS[..if finite { 1 } else { 5 }]));
        check(draw, &op, &values, 1e-6);
    });
}

#[test]
fn terms_that_nothing_reads_take_no_temporaries() {
    let mut terms = vec![Term::Input(0)];
    terms.extend([Term::Unary(UnaryOp::Neg, 0); 14]);
    terms.extend((0..7).map(|pair| Term::Binary(BinaryOp::Add, 1 + 2 * pair, 2 + 2 * pair)));
    for_seeds(1, |draw| {
        check(draw, &Op::Formula(Formula::new(terms.clone()).unwrap()), &[Value::of(&[2], &[1.0_f32, 2.0])], 0.0)
    });
}

#[test]
fn a_log_softmax_near_zero_keeps_its_digits() {
    for machine in machines(1, [32 << 10, 1 << 20]) {
        let (op, x) = (Op::Softmax { axis: 0, log: true }, [Value::of(&[2], &[0.0_f32, -30.0])]);
        let got = tuned(&machine, &mut Team::new(None), &op, &x, None, false)[0].numbers()[0];
        assert!((got / -(-30.0_f64).exp() - 1.0).abs() < 1e-6, "{got}");
    }
}

/// Each function stays within `relative * |exact| + absolute`, over floats of every size.
#[test]
fn vector_functions_keep_their_error_bounds() {
    let magnitudes =
        (0..0x7f80_0000_u32).step_by(200_003).map(f32::from_bits).chain((0..20_000).map(|step| step as f32 / 2000.0));
    let points: Vec<f32> =
        magnitudes.chain((0..2000).map(|step| 80.0 + step as f32 / 200.0)).flat_map(|x| [x, -x]).collect();
    let x = [Value::of(&[points.len()], &points)];
    for (op, relative, absolute) in [
        (UnaryOp::Exp, 2e-7, 3e-38),
        (UnaryOp::Sin, 3e-7, 0.0),
        (UnaryOp::Cos, 3e-7, 0.0),
        (UnaryOp::Tanh, 3e-7, 0.0),
        (UnaryOp::Erf, 3e-7, 3e-45),
        (UnaryOp::Sigmoid, 3e-7, 3e-38),
        (UnaryOp::Silu, 3e-7, 1e-36),
        (UnaryOp::Gelu, 4e-7, 3e-7),
        (UnaryOp::GeluTanh, 4e-7, 1e-7),
    ] {
        for machine in machines(1, [32 << 10, 1 << 20]) {
            let got = tuned(&machine, &mut Team::new(None), &Op::Unary(op), &x, None, false)[0].numbers();
            for (&x, got) in points.iter().zip(got) {
                let exact = crate::reference::unary(op, x.into());
                let close = got == f64::from(exact as f32) || (got - exact).abs() <= relative * exact.abs() + absolute;
                assert!(close, "{op:?}({x:e}) is {got:e}, not {exact:e}, at {:?}", machine.tier);
            }
        }
    }
}

#[test]
fn copies() {
    for_seeds(300, |draw| {
        let (dtype, rank) =
            (draw.pick(&[DType::U8, DType::U16, DType::U32, DType::U32, DType::U64]), 1 + draw.below(4));
        let sizes = if rank == 2 { vec![draw.size(200), draw.size(200)] } else { shape(draw, rank, 300) };
        let source = draw.tensor(dtype, &sizes);
        let mut window = crate::Window::from(&source.layout);
        for (length, stride) in &mut window.axes {
            match draw.below(8) {
                0 => (window.start, *stride) = (window.start + (*length - 1) * *stride as usize, -*stride),
                1 => (*length, *stride) = (length.div_ceil(2), 2 * *stride),
                2 => *stride = 0,
                _ => {}
            }
        }
        (0..rank).for_each(|axis| window.axes.swap(axis, draw.below(axis + 1)));
        let target = Layout::dense(dtype, &window.axes.iter().map(|&(length, _)| length).collect::<Vec<_>>());
        let element = |index: usize| {
            let step = |(rest, at): (usize, usize), &(length, stride): &(usize, isize)| {
                (rest / length, at.wrapping_add_signed((rest % length) as isize * stride))
            };
            &source.bytes[window.axes.iter().rev().fold((index, window.start), step).1 * dtype.size()..][..dtype.size()]
        };
        let wanted: Vec<u8> = (0..target.count()).flat_map(element).copied().collect();
        let machine = machines(1 + draw.below(3), [32 << 10, 1 << 20]).next().unwrap();
        let kernel = crate::copy(&machine, [Part { input: 0, source: window.clone(), offset: 0 }], &target);
        assert!(
            execute(&*kernel, &mut Team::new(None), &[source.fenced()], &[target], None)[0].bytes == wanted,
            "{window:?}"
        );
    });
}

#[test]
fn matmul() {
    for_seeds(120, |draw| {
        let (long, batch) = (draw.below(4), [draw.size(3), draw.size(2)]);
        let [rows, depth, columns] =
            [0, 1, 2].map(|side| if draw.below(30) == 0 { 0 } else { draw.size(if side == long { 600 } else { 50 }) });
        let rows = if draw.below(5) == 0 { 1 } else { rows };
        let mut side = |matrix: [usize; 2], batched: bool| match draw.below(10) {
            0 => draw.floats(&[depth]),
            _ => Some([if batched { draw.within(&batch) } else { vec![] }, matrix.to_vec()].concat())
                .map(|shape| draw.floats(&shape))
                .unwrap(),
        };
        let values = vec![side([rows, depth], true), side([depth, columns], long == 3)];
        check_with_epilogue(draw, Op::MatMul { epilogue: None }, values, 2e-6);
    });
}

#[test]
fn matmul_with_narrow_weights() {
    for_seeds(60, |draw| {
        let (rows, depth, columns) = (if draw.flag() { 1 } else { draw.size(30) }, draw.size(300), draw.size(200));
        let dtype = draw.pick(&[DType::F16, DType::BF16]);
        let weights = harness::expected(&Op::Cast(dtype), &[draw.floats(&[depth, columns])]).unwrap().remove(0);
        let values = vec![draw.floats(&[rows, depth]), weights];
        check_with_epilogue(draw, Op::MatMul { epilogue: None }, values, 2e-6);

        let (bytes, blocks) = (draw.pick(&[3, 8, 16, 64]), draw.size(6));
        let depth = 2 * bytes * blocks - if draw.below(4) == 0 { draw.below(2 * bytes) } else { 0 };
        let zeros = draw.pick(&[vec![], vec![blocks, columns]]);
        let points: Vec<f32> = (0..zeros.iter().product()).map(|_| draw.below(16) as f32).collect();
        // The weights then lie from -2 to 2, like those of the other products.
        let scales: Vec<f32> = draw.floats(&[blocks, columns]).numbers().iter().map(|&x| x as f32 / 15.0).collect();
        let values = vec![
            draw.floats(&[1, rows, depth]),
            draw.tensor(DType::U8, &[columns, blocks, bytes]),
            Value::of(&[blocks, columns], &scales),
            Value::of(&zeros, &points),
        ];
        check_with_epilogue(draw, Op::MatMul4Bit { epilogue: None }, values, 2e-6);
    });
}

#[test]
fn casts_to_and_from_narrow_types_are_exact() {
    let odd = [f32::NAN, f32::INFINITY, -1e9, 255.5, -128.5, -0.7, 127.9, 65520.0, 1e-7, 2049.0, 257.0];
    for_seeds(16, |draw| {
        let dtype = draw.pick(&[DType::F16, DType::BF16, DType::U8, DType::I8]);
        let count = draw.pick(&[70, 70, 60_001]);
        let floats: Vec<f32> = (0..count).map(|_| draw.pick(&odd) * draw.pick(&[1.0, -1.0, 0.37])).collect();
        check(draw, &Op::Cast(dtype), &[Value::of(&[count], &floats)], 0.0);
        let narrow = draw.tensor(dtype, &[count]);
        check(draw, &Op::Cast(DType::F32), &[narrow], 0.0);
    });
}

#[test]
fn integer_matmul_is_exact() {
    for_seeds(80, |draw| {
        let [rows, depth, columns] = [draw.size(60), draw.size(200), draw.size(150)];
        let [left, right] = [0; 2].map(|_| draw.pick(&[DType::U8, DType::I8]));
        let batch = draw.pick(&[vec![], vec![2]]);
        let zeros = [
            draw.pick(&[vec![], vec![1], vec![rows], [&batch[..], &[rows, 1]].concat()]),
            draw.pick(&[vec![], vec![columns], vec![1, columns]]),
        ];
        let mut values = vec![
            draw.tensor(left, &[&batch[..], &[rows, depth]].concat()),
            draw.tensor(right, &[depth, columns]),
            draw.tensor(left, &zeros[0]),
            draw.tensor(right, &zeros[1]),
        ];
        // Small weights take other instructions, up to the size at which those would saturate.
        let (most, flip) = (draw.pick(&[64, 64, 65, 127]), if right == DType::U8 { 0x80 } else { 0 });
        if most < 127 {
            values[1]
                .bytes
                .iter_mut()
                .for_each(|byte| *byte = (*byte ^ flip).cast_signed().clamp(-most, most).cast_unsigned() ^ flip);
        }
        check_with_epilogue(draw, Op::MatMulInteger { epilogue: None }, values, 0.0);
    });
}

#[test]
fn dynamic_quantization_is_exact() {
    for_seeds(60, |draw| {
        let (count, offset, scale) =
            (draw.pick(&[1, 37, 1000, 90_000]), draw.pick(&[0.0, 2.0, -3.0]), draw.pick(&[0.0, 1.0, 63.75]));
        let values: Vec<f32> =
            draw.floats(&[count]).numbers().into_iter().map(|value| (value as f32 + offset) * scale).collect();
        let mut x = Value::of(&[count], &values);
        sprinkle(draw, &mut x, &[f32::NAN]);
        check(draw, &Op::DynamicQuantize, &[x], 0.0);
    });
}

pub fn window(draw: &mut Draw, axes: usize, most_stride: usize) -> Window {
    let mut window = Window::new(axes);
    window.strides = (0..axes).map(|_| 1 + draw.below(most_stride)).collect();
    window.dilations = (0..axes).map(|_| draw.pick(&[1, 1, 1, 1, 2, 3, 7])).collect();
    let explicit = Padding::Explicit((0..axes).map(|_| [draw.below(4), draw.below(4)]).collect());
    window.padding =
        draw.pick(&[explicit.clone(), explicit, window.padding.clone(), Padding::SameUpper, Padding::SameLower]);
    window.channels_last = draw.below(5) > 0;
    window
}

fn image(draw: &mut Draw, window: &Window, channels: usize, longest: usize) -> Value {
    let mut shape = vec![draw.size(2), channels];
    shape.extend(if window.strides.len() == 1 {
        vec![draw.size(8 * longest)]
    } else {
        vec![draw.size(longest / 2), draw.size(longest)]
    });
    if window.channels_last {
        shape[1..].rotate_left(1);
    }
    draw.floats(&shape)
}

fn check_conv(
    draw: &mut Draw,
    conv: Conv,
    [inputs, outputs]: [usize; 2],
    taps: Vec<usize>,
    longest: usize,
    tolerance: f64,
) {
    let channels =
        if conv.transposition.is_some() { [conv.groups * inputs, outputs] } else { [conv.groups * outputs, inputs] };
    let (dtype, weights) =
        (draw.pick(&[DType::F32, DType::F32, DType::F16, DType::BF16]), draw.floats(&[&channels[..], &taps].concat()));
    let weights = expected(&Op::Cast(dtype), &[weights]).unwrap().remove(0);
    let values = vec![image(draw, &conv.window, conv.groups * inputs, longest), weights];
    check_with_epilogue(draw, Op::Conv(Box::new(conv)), values, tolerance);
}

#[test]
fn direct_and_transposed_convolution() {
    for_seeds(150, |draw| {
        let axes = 1 + draw.below(2);
        let mut conv = Conv::new(window(draw, axes, 3));
        conv.groups = draw.pick(&[1, 1, 1, 2, 3]);
        if draw.below(3) == 0 {
            let mut transposition = Transposition::default();
            transposition.output_padding = (0..axes).map(|_| draw.below(2)).collect();
            transposition.output_sizes = (0..axes * usize::from(draw.below(5) == 0)).map(|_| draw.size(20)).collect();
            conv.transposition = Some(transposition);
        }
        let taps = if draw.below(4) == 0 { vec![1; axes] } else { (0..axes).map(|_| draw.size(4)).collect() };
        let channels = if draw.flag() { [draw.size(40), draw.size(9)] } else { [draw.size(5), draw.size(70)] };
        check_conv(draw, conv, channels, taps, 16, 2e-6);
    });
}

#[test]
fn depthwise_convolution() {
    for_seeds(120, |draw| {
        let axes = 1 + draw.below(2);
        let mut conv = Conv::new(window(draw, axes, 2));
        conv.groups = 1 + draw.size(40);
        let taps = (0..axes).map(|_| draw.pick(&[1, 2, 3, 3, 5, 5, 7])).collect();
        check_conv(draw, conv, [1, 1], taps, 36, 1e-6);
    });
}

#[test]
fn winograd_convolution() {
    for_seeds(30, |draw| {
        let taps = if draw.flag() {
            vec![3, 3]
        } else {
            draw.pick(&[vec![3], vec![4], vec![5], vec![7], vec![11], vec![1, 3]])
        };
        let (conv, channels) = (Conv::new(window(draw, taps.len(), 1)), [15 + draw.size(20), 31 + draw.size(20)]);
        check_conv(draw, conv, channels, taps, 28, 1e-5);
    });
}

#[test]
fn pools() {
    for_seeds(150, |draw| {
        let axes = 1 + draw.below(2);
        let mut pool = Pool::new(
            draw.pick(&[PoolKind::Max, PoolKind::Average, PoolKind::PaddedAverage]),
            (0..axes).map(|_| draw.size(4)).collect(),
        );
        (pool.window, pool.ceil) = (window(draw, axes, 3), draw.flag());
        let channels = draw.size(70);
        let mut x = image(draw, &pool.window, channels, 14);
        sprinkle(draw, &mut x, &SPECIALS);
        check(draw, &Op::Pool(Box::new(pool)), &[x], 1e-6);
    });
}

#[test]
fn softmax_and_normalization() {
    for_seeds(200, |draw| {
        let rank = 1 + draw.below(3);
        let (shape, axis) = (shape(draw, rank, 900), -1 - draw.below(rank) as i64);
        let mut x = draw.floats(&shape);
        let mut normalize = Normalize::new(axis, 1e-2);
        normalize.center = draw.flag();
        check_with_epilogue(draw, Op::Normalize(normalize), vec![x.clone()], 2e-6);
        sprinkle(draw, &mut x, &[f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 200.0, f32::MIN]);
        let op = Op::Softmax { axis, log: draw.flag() };
        check(draw, &op, &[x], 1e-6);
    });
}

#[test]
fn reductions() {
    for_seeds(200, |draw| {
        let rank = 1 + draw.below(4);
        let shape = shape(draw, rank, if rank < 3 { 9000 } else { 300 });
        let (axes, mut x): (Vec<i64>, _) = ((0..rank as i64).filter(|_| draw.flag()).collect(), draw.floats(&shape));
        sprinkle(draw, &mut x, &SPECIALS);
        let op = Op::Reduce(Reduce::new(
            draw.pick(&[Reduction::Sum, Reduction::Mean, Reduction::Min, Reduction::Max]),
            draw.flag(),
        ));
        check(draw, &op, &[x, Value::of(&[axes.len()], &axes)], 3e-5);
    });
}

#[test]
fn attention() {
    for_seeds(100, |draw| {
        let [queries, depth, keys, width] = [60, 40, 70, 70].map(|most| draw.size(most));
        let (queries, batch) = (if draw.below(3) == 0 { 1 } else { queries }, [draw.size(2), draw.size(3)]);
        let mut values: Vec<_> = [[queries, depth], [depth, keys], [keys, width]]
            .map(|matrix| {
                Some([draw.within(&batch), matrix.to_vec()].concat()).map(|shape| draw.floats(&shape)).unwrap()
            })
            .into();
        if draw.below(4) > 0 {
            let rows = queries.max(draw.size(2));
            let shape = draw.within(&[batch[0], batch[1], rows, keys]);
            let mut mask = draw.floats(&shape);
            sprinkle(draw, &mut mask, &[f32::NEG_INFINITY, f32::MIN]);
            values.push(mask);
        }
        let mut attention = Attention::new(0.25);
        attention.zero_nan = draw.flag();
        check(draw, &Op::Attention(attention), &values, 4e-6);
    });
}
