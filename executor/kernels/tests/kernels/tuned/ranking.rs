//! The best elements of a line, and the best boxes of an image.

use oarlock_ir::{BoxForm, DType, Decay, Op, Suppress};

use super::harness::{check, for_each_path};
use crate::support::{Draw, SPECIALS, Value, expected, for_seeds, ints};

const NUMBERS: [DType; 12] = {
    use DType::*;
    [F16, BF16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64]
};

fn check_top_k(draw: &mut Draw, x: Value, axis: usize, kept: usize) {
    let op = Op::TopK { axis: axis as i64, largest: draw.flag() };
    let operands = [x, ints(&[kept as i64])];
    let wanted = expected(&op, &operands).unwrap();
    for_each_path(draw, &op, &operands, |got, case| {
        assert!(got[0].bytes == wanted[0].bytes && got[1].bytes == wanted[1].bytes, "{kept} of {case}");
    });
}

#[test]
fn top_k_of_every_type() {
    for_seeds(150, |draw| {
        let rank = 1 + draw.below(3);
        let shape = draw.shape(rank, 400);
        let axis = draw.below(rank);
        let dtype = draw.pick(&NUMBERS);
        let mut x = draw.tensor(dtype, &shape);
        if dtype == DType::F32 {
            draw.sprinkle(&mut x, &SPECIALS);
        }
        let most = draw.pick(&[shape[axis].min(5), shape[axis]]);
        let kept = draw.size(most);
        check_top_k(draw, x, axis, kept);
    });
}

#[test]
fn top_k_of_a_line_that_threads_share_in_any_order() {
    const LENGTH: usize = 30_011;
    let orders: [fn(usize) -> f32; 4] =
        [|at| at as f32, |at| -(at as f32), |at| [0.0, -0.0][at % 2], |at| (at * 7919 % 1009) as f32];
    for_seeds(3, |draw| {
        for order in orders {
            let mut x = Value::of(&[LENGTH], &Vec::from_iter((0..LENGTH).map(order)));
            draw.sprinkle(&mut x, &SPECIALS);
            let kept = draw.size(300);
            check_top_k(draw, x, 0, kept);
        }
    });
}

/// Floats on a coarse grid, so that scores tie, and boxes touch, repeat and lack area.
fn coarse(draw: &mut Draw, shape: &[usize], steps: usize) -> Value {
    let numbers = Vec::from_iter((0..shape.iter().product()).map(|_| draw.below(steps) as f32 / 4.0 - 1.0));
    let mut value = Value::of(shape, &numbers);
    draw.sprinkle(&mut value, &SPECIALS);
    value
}

#[test]
fn suppression() {
    for_seeds(200, |draw| {
        let images = 1 + draw.below(2);
        let classes = 1 + draw.below(4);
        let boxes = draw.size(400);
        let limit = |draw: &mut Draw, most| (draw.below(3) == 0).then(|| draw.below(most));
        let mut rules = Suppress::new(draw.pick(BoxForm::ALL));
        rules.background = limit(draw, classes + 1);
        rules.most_candidates = limit(draw, boxes + 9);
        rules.most_per_image = limit(draw, 60);
        rules.tightening = draw.pick(&[1.0, 0.9]);
        rules.decay = draw.pick(&[None, None, None, Some(Decay::Linear), Some(Decay::Gaussian)]);
        let mut operands = vec![
            coarse(draw, &[images, boxes, 4], 24),
            coarse(draw, &[images, classes, boxes], 40),
            ints(&[draw.pick(&[1, 7, 40, i64::MAX])]),
            Value::of(&[], &[draw.pick(&[0.0_f32, 0.1, 0.5, 0.8])]),
        ];
        if draw.flag() {
            operands.push(Value::of(&[], &[draw.pick(&[-2.0_f32, 0.0, 8.5])]));
        }
        check(draw, &Op::Suppress(Box::new(rules)), &operands, 0.0);
    });
}
