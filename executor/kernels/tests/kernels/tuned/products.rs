//! Matmuls in every element type, attention, and recurrent layers.

use oarlock_ir::{Attention, DType, Op};

use super::harness::{check, check_with_epilogue, for_each_path, is_same};
use crate::support::{Value, expected, for_seeds, sequences};

#[test]
fn matmul() {
    for_seeds(120, |draw| {
        let long = draw.below(4);
        let batch = [draw.size(3), draw.size(2)];
        let [rows, depth, columns] =
            [0, 1, 2].map(|side| if draw.below(30) == 0 { 0 } else { draw.size(if side == long { 600 } else { 50 }) });
        let rows = if draw.below(5) == 0 { 1 } else { rows };
        let mut side = |matrix: [usize; 2], batched: bool| match draw.below(10) {
            0 => draw.floats(&[depth]),
            _ => {
                let shape = [if batched { draw.within(&batch) } else { vec![] }, matrix.to_vec()].concat();
                draw.floats(&shape)
            }
        };
        let values = vec![side([rows, depth], true), side([depth, columns], long == 3)];
        check_with_epilogue(draw, Op::MatMul { epilogue: None }, values, 2e-6);
    });
}

/// The harness stores about half of these matrices column by column.
#[test]
fn one_row_by_a_matrix_of_any_strides() {
    for_seeds(30, |draw| {
        let [depth, columns] = [draw.size(100), draw.size(200)];
        let row = draw.pick(&[vec![depth], vec![1, depth], vec![1, 1, depth]]);
        let values = vec![draw.floats(&row), draw.floats(&[depth, columns])];
        check_with_epilogue(draw, Op::MatMul { epilogue: None }, values, 2e-6);
    });
}

#[test]
fn matmul_with_narrow_weights() {
    for_seeds(60, |draw| {
        let rows = if draw.flag() { 1 } else { draw.size(30) };
        let depth = draw.size(300);
        let columns = draw.size(200);
        let dtype = draw.pick(&[DType::F16, DType::BF16]);
        let weights = expected(&Op::Cast(dtype), &[draw.floats(&[depth, columns])]).unwrap().remove(0);
        let values = vec![draw.floats(&[rows, depth]), weights];
        check_with_epilogue(draw, Op::MatMul { epilogue: None }, values, 2e-6);

        let bytes = draw.pick(&[3, 8, 16, 64]);
        let blocks = draw.size(6);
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
fn an_outlier_in_one_row_leaves_no_trace_where_its_4_bit_weight_is_zero() {
    for_seeds(24, |draw| {
        let [columns, blocks, bytes] = [128, draw.size(3), 16];
        let mut x = draw.floats(&[1, 2 * bytes * blocks]);
        x.set(draw.below(x.layout.count()), draw.pick(&[1e8, -1e20, 1e35, f32::MIN, f32::INFINITY]));
        let values = [
            x,
            draw.tensor(DType::U8, &[columns, blocks, bytes]),
            Value::of(&[blocks, columns], &vec![0.1_f32; blocks * columns]),
            Value::of(&[], &[8.0_f32]),
        ];
        let op = Op::MatMul4Bit { epilogue: None };
        let wanted = expected(&op, &values).unwrap()[0].numbers();
        for_each_path(draw, &op, &values, |got, case| {
            for (got, &wanted) in got[0].numbers().into_iter().zip(&wanted) {
                let is_close = is_same(got, wanted) || (got - wanted).abs() <= 1e-5 * wanted.abs().max(1.0);
                assert!(is_close, "{got:e} is not {wanted:e}: {case}");
            }
        });
    });
}

#[test]
fn attention() {
    for_seeds(100, |draw| {
        let [queries, depth, keys, width] = [60, 40, 70, 70].map(|most| draw.size(most));
        let queries = if draw.below(3) == 0 { 1 } else { queries };
        let batch = [draw.size(2), draw.size(3)];
        let mut values: Vec<_> = [[queries, depth], [depth, keys], [keys, width]]
            .map(|matrix| {
                let shape = [draw.within(&batch), matrix.to_vec()].concat();
                draw.floats(&shape)
            })
            .into();
        if draw.below(4) > 0 {
            let rows = queries.max(draw.size(2));
            let shape = draw.within(&[batch[0], batch[1], rows, keys]);
            let mut mask = draw.floats(&shape);
            draw.sprinkle(&mut mask, &[f32::NEG_INFINITY, f32::MIN]);
            values.push(mask);
        }
        let mut attention = Attention::new(0.25);
        attention.zero_nan = draw.flag();
        check(draw, &Op::Attention(attention), &values, 4e-6);
    });
}

#[test]
fn span_attention() {
    for_seeds(60, |draw| {
        let most_keys = draw.pick(&[40, 600]);
        let (op, values) = sequences::span_attention(draw, most_keys);
        assert!(expected(&op, &values).is_some());
        check(draw, &op, &values, 4e-6);
    });
}

#[test]
fn recurrent() {
    for_seeds(60, |draw| {
        let (op, values) = sequences::recurrent(draw, 100);
        assert!(expected(&op, &values).is_some());
        check(draw, &op, &values, 4e-6);
    });
}
