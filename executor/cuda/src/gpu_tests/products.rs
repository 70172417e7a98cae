//! Products, convolutions and attention, with their epilogues.

use oarlock_ir::BinaryOp::{Add, Max, Mul};
use oarlock_ir::Term::{Binary, Input, Number, Unary};
use oarlock_ir::{Attention, Conv, DType, Formula, Op, Padding, Transposition, UnaryOp, Window};
use oarlock_kernels::Fallback;

use super::harness::{EXACT, Rig, TF32, WITHOUT_CUDNN, Way, check, check_on, distance, execute, prepare, tensor};
use crate::support::{Draw, Value, add_epilogue, expected, for_seeds, sequences};

/// A bias, a bias and a residual, a sum that counts an input twice, or one with activations.
pub fn formula(number: usize) -> Formula {
    let rest: &[_] = match number {
        0 => &[],
        1 => &[Input(2), Binary(Add, 3, 2)],
        2 => &[Binary(Add, 2, 1)],
        _ => &[Number(-0.5), Binary(Max, 2, 3), Unary(UnaryOp::Gelu, 4), Input(2), Binary(Mul, 5, 6)],
    };
    Formula::new([&[Input(0), Input(1), Binary(Add, 0, 1)], rest].concat()).unwrap()
}

/// Checks an operation, usually with an epilogue.
pub fn check_with_epilogue(rig: &Rig, draw: &mut Draw, mut op: Op, mut values: Vec<Value>, tolerance: f64) -> bool {
    let Some(bare) = expected(&op, &values).filter(|_| draw.below(4) > 0) else {
        return check_on(rig, draw, &op, &values, tolerance);
    };
    let formula = formula(draw.below(4));
    let factor = add_epilogue(draw, &mut op, &mut values, &bare[0], formula);
    check_on(rig, draw, &op, &values, factor * tolerance)
}

pub fn image(draw: &mut Draw, window: &Window, channels: usize) -> Value {
    let mut shape = vec![draw.size(2), channels];
    shape.extend(window.strides.iter().map(|_| draw.size([40, 12, 5][window.strides.len() - 1])));
    if window.channels_last {
        shape[1..].rotate_left(1);
    }
    draw.floats(&shape)
}

pub const MATMUL: Op = Op::MatMul { epilogue: None };

pub fn matrices(draw: &mut Draw, dtype: DType) -> Vec<Value> {
    let batch = [draw.size(3), draw.size(2)];
    let [rows, depth, columns] = [0; 3].map(|_| draw.pick(&[0, 1, 1, 4, 13, 16, 24, 33, 40, 64]));
    let mut side = |matrix: [usize; 2]| {
        let shape = match draw.below(10) {
            0 => vec![depth],
            1..5 => matrix.to_vec(),
            _ => [draw.within(&batch), matrix.to_vec()].concat(),
        };
        tensor(draw, dtype, &shape)
    };
    vec![side([rows, depth]), side([depth, columns])]
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn matmul() {
    for_seeds(200, |draw| {
        let values = matrices(draw, DType::F32);
        check_with_epilogue(&EXACT, draw, MATMUL, values, 2e-6);
    });
    for_seeds(20, |draw| {
        let values = matrices(draw, DType::I32);
        check(draw, &MATMUL, &values, 0.0);
    });
}

/// A product with codes of 4 or 8 bits.
pub fn coded_product(draw: &mut Draw) -> (Op, Vec<Value>) {
    let (op, per_byte) = draw.pick(&[(Op::MatMul4Bit { epilogue: None }, 2), (Op::MatMul8Bit { epilogue: None }, 1)]);
    let [rows, depth, columns] = [5, 70, 20].map(|most| draw.size(most));
    let runs = depth.div_ceil(16);
    let zeros = if draw.flag() { vec![runs, columns] } else { Vec::new() };
    let codes = draw.tensor(DType::U8, &[columns, runs, 16 / per_byte]);
    (op, vec![draw.floats(&[2, rows, depth]), codes, draw.floats(&[runs, columns]), draw.floats(&zeros)])
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn coded_products() {
    for_seeds(20, |draw| {
        let (op, values) = coded_product(draw);
        assert!(check(draw, &op, &values, 2e-6));
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn kernels_say_which_slower_ways_they_take() {
    for_seeds(1, |draw| {
        let conv = Op::Conv(Box::new(Conv::new(Window::new(2))));
        let images = [draw.floats(&[1, 8, 6, 6]), draw.floats(&[8, 8, 3, 3])];
        let mut of = |dtypes: [DType; 2]| dtypes.map(|dtype| tensor(draw, dtype, &[16, 16]));
        let cases: [(&Rig, &Op, _, &[Fallback]); 5] = [
            (&EXACT, &MATMUL, of([DType::F32; 2]), &[]),
            (&EXACT, &MATMUL, of([DType::F16; 2]), &[]),
            (&EXACT, &MATMUL, of([DType::I32; 2]), &[Fallback::NaiveProduct]),
            (&EXACT, &MATMUL, of([DType::F32, DType::F16]), &[Fallback::WidenedWeights]),
            (&WITHOUT_CUDNN, &conv, images, &[Fallback::ConvolutionWithoutCudnn]),
        ];
        for (rig, op, values, wanted) in cases {
            assert_eq!(prepare(rig, op, &values).unwrap().0.fallbacks(), wanted);
        }
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn a_batch_may_have_more_products_than_one_call_takes() {
    for_seeds(1, |draw| {
        let values = [[70_000, 1, 2], [70_000, 2, 2]].map(|shape| draw.floats(&shape));
        assert!(check(draw, &MATMUL, &values, 2e-6));
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn a_bias_need_be_aligned_only_for_its_elements() {
    let op = Op::MatMul { epilogue: Some(formula(0)) };
    let values =
        [Value::of(&[1, 1], &[2.0_f32]), Value::of(&[1, 2], &[3.0_f32, 4.0]), Value::of(&[2], &[0.5_f32, 1.0])];
    let (kernel, results) = prepare(&EXACT, &op, &values).unwrap();
    let got = execute(&EXACT, &*kernel, &values, &results, Way { skewed: true, as_graph: true, in_place: None });
    assert_eq!(got.unwrap()[0].numbers(), [6.5, 9.0]);
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn tf32_is_used_only_when_asked_for() {
    for_seeds(40, |draw| {
        let values = matrices(draw, DType::F32);
        check_with_epilogue(&TF32, draw, MATMUL, values, 3e-3);
    });
    // Large enough that a real library would choose tensor cores.
    for_seeds(1, |draw| {
        let conv = Op::Conv(Box::new(Conv::new(Window::new(2))));
        for (op, shapes) in [(MATMUL, [&[128, 256][..], &[256, 128]]), (conv, [&[1, 64, 18, 18], &[64, 64, 3, 3]])] {
            let values = shapes.map(|shape| draw.floats(shape));
            let wanted = expected(&op, &values).unwrap();
            let [exact, rounded] = [&EXACT, &TF32].map(|rig| {
                let (kernel, results) = prepare(rig, &op, &values).unwrap();
                distance(&execute(rig, &*kernel, &values, &results, Way::default()).unwrap()[0], &wanted[0])
            });
            assert!(exact < 1e-5 && rounded < 3e-3, "{}: off by {exact:e}, and {rounded:e} in TF32", op.name());
            assert!(rounded > 1e-5 || op != MATMUL, "TF32 was not used");
        }
    });
}

pub fn convolution(draw: &mut Draw) -> (Op, Vec<Value>) {
    let axes = draw.pick(&[1, 2, 2]);
    let mut conv = Conv::new(draw.window(axes, 3));
    let mut taps: Vec<_> = (0..axes).map(|_| draw.size(4)).collect();
    let mut inputs = draw.size(9);
    match draw.below(6) {
        0 => {
            taps = vec![1; axes];
            conv.window.padding = Padding::SameUpper;
        }
        1 => {
            conv.groups = draw.size(9);
            inputs = 1;
        }
        2 => conv.groups = 2,
        3 => conv.window.padding = Padding::Explicit(taps.iter().map(|taps| [taps / 2; 2]).collect()),
        _ => {}
    }
    let outputs = draw.size(9);
    let mut channels = [conv.groups * outputs, inputs];
    if draw.below(4) == 0 {
        let mut transposition = Transposition::default();
        transposition.output_padding = (0..axes).map(|_| draw.below(2)).collect();
        conv.transposition = Some(transposition);
        channels = [conv.groups * inputs, outputs];
    }
    let values = vec![image(draw, &conv.window, conv.groups * inputs), draw.floats(&[&channels, &taps[..]].concat())];
    (Op::Conv(Box::new(conv)), values)
}

fn check_convolutions(rig: &Rig, tolerance: f64) {
    for_seeds(200, |draw| {
        let (op, values) = convolution(draw);
        check_with_epilogue(rig, draw, op, values, tolerance);
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn convolution_by_cudnn() {
    if !EXACT.gpu.has_cudnn {
        return eprintln!("skipped: convolution_by_cudnn, since cuDNN is not installed");
    }
    check_convolutions(&EXACT, 2e-6);
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn convolution_by_our_own_lowering() {
    check_convolutions(&WITHOUT_CUDNN, 2e-6);
    for_seeds(5, |draw| {
        let conv = Conv::new(Window::new(3));
        let values = [draw.floats(&[2, 3, 4, 3, 5]), draw.floats(&[4, 3, 2, 1, 3])];
        assert!(check(draw, &Op::Conv(Box::new(conv)), &values, 2e-6));
    });
    // These patches are more than the lowering holds at once.
    for_seeds(2, |draw| {
        let mut conv = Conv::new(Window::new(1));
        conv.window.channels_last = true;
        conv.epilogue = Some(formula(0));
        let values = [draw.floats(&[2, 900, 8]), draw.floats(&[3, 8, 5]), draw.floats(&[3])];
        assert!(check_on(&WITHOUT_CUDNN, draw, &Op::Conv(Box::new(conv)), &values, 2e-6));
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn attention() {
    for_seeds(50, |draw| {
        let [queries, depth, keys, width] = [40, 80, 150, 80].map(|most| draw.size(most));
        let [depth, keys] = [depth, keys].map(|size| if draw.below(20) == 0 { 0 } else { size });
        let queries = if draw.below(3) == 0 { 1 } else { queries };
        let batch = [draw.size(2), draw.size(2)];
        let mut operand = |matrix: [usize; 2]| {
            let shape = [draw.within(&batch), matrix.to_vec()].concat();
            draw.floats(&shape)
        };
        let mut values = vec![operand([queries, depth]), operand([depth, keys]), operand([keys, width])];
        if draw.below(4) > 0 && keys > 0 {
            let rows = queries.max(draw.size(2));
            let shape = draw.within(&[batch[0], batch[1], rows, keys]);
            let mut mask = draw.floats(&shape);
            // Padding on the left can hide a whole tile of keys.
            let hidden = draw.pick(&[0, 0, 70]).min(mask.layout.count());
            mask.bytes[..4 * hidden].copy_from_slice(bytemuck::cast_slice(&vec![f32::NEG_INFINITY; hidden]));
            draw.sprinkle(&mut mask, &[f32::NEG_INFINITY, f32::MIN, f32::NAN]);
            values.push(mask);
        }
        let mut attention = Attention::new(0.25);
        attention.zero_nan = draw.flag();
        assert!(check(draw, &Op::Attention(attention), &values, 4e-6));
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn span_attention() {
    for_seeds(30, |draw| {
        let (op, values) = sequences::span_attention(draw, 150);
        assert!(check(draw, &op, &values, 4e-6));
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn rotate() {
    for_seeds(20, |draw| {
        let (op, values) = sequences::rotate(draw);
        assert!(check(draw, &op, &values, 1e-6));
    });
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn recurrent() {
    for_seeds(20, |draw| {
        let (op, values) = sequences::recurrent(draw, 40);
        assert!(check(draw, &op, &values, 4e-6));
    });
}
