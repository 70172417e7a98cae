//! Matmuls in every element type, attention, and recurrent layers.

use oarlock_ir::{Attention, CodeBits, DType, Op};

use super::harness::{check, check_with_epilogue, for_each_path, is_same};
use crate::support::{Draw, Value, expected, for_seeds, sequences};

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
    });
}

/// A matrix as codes, scales and zero points, with its depth to the end of its last run.
fn coded_matrix(draw: &mut Draw, bits: CodeBits) -> (Vec<Value>, usize) {
    let columns = draw.size(200);
    let run = draw.pick(&[6, 16, 32, 32, 48, 128]);
    let runs = draw.size(6);
    let levels = if bits == CodeBits::Four { 16 } else { 256 };
    let zeros = draw.pick(&[vec![], vec![runs, columns]]);
    let points: Vec<f32> = (0..zeros.iter().product()).map(|_| draw.below(levels) as f32).collect();
    // The weights then lie from -2 to 2, like those of the other products.
    let scales = Vec::from_iter(draw.floats(&[runs, columns]).numbers().iter().map(|&x| x as f32 / levels as f32));
    let mut scales = Value::of(&[runs, columns], &scales);
    // Scales that fit 16 bits are stored so.
    for dtype in [draw.pick(&[DType::F32, DType::F16, DType::BF16]), DType::F32] {
        scales = expected(&Op::Cast(dtype), &[scales]).unwrap().remove(0);
    }
    let codes = draw.tensor(DType::U8, &[columns, runs, run / bits.per_byte()]);
    (vec![codes, scales, Value::of(&zeros, &points)], runs * run)
}

#[test]
fn matmul_with_coded_weights() {
    for_seeds(160, |draw| {
        let bits = draw.pick(CodeBits::ALL);
        let (mut values, depth) = coded_matrix(draw, bits);
        let depth = depth - if draw.below(4) == 0 { draw.below(6) } else { 0 };
        let many = draw.size(if values[0].layout.count() < 3000 { 200 } else { 12 });
        let rows = draw.pick(&[1, many]);
        values.insert(0, draw.floats(&[1, rows, depth]));
        let op = Op::coded_product(bits, draw.flag());
        check_with_epilogue(draw, op, values, 2e-6);
    });
}

#[test]
fn rounded_products_neither_saturate_nor_hide_what_is_not_finite() {
    for_seeds(16, |draw| {
        let bits = draw.pick(CodeBits::ALL);
        let mut x = Value::of(&[5, 64], &[[1.0_f32; 64], [-3.0; 64], [0.0; 64], [1e-38; 64], [2.0; 64]].concat());
        x.set(4 * 64 + draw.below(64), draw.pick(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY]));
        let codes = Value::of(&[3, 2, 32 / bits.per_byte()], &vec![u8::MAX; 3 * 64 / bits.per_byte()]);
        let values = [x, codes, Value::of(&[2, 3], &[0.5_f32; 6]), Value::of(&[], &[1.0_f32])];
        let op = Op::coded_product(bits, true);
        let weight = if bits == CodeBits::Four { 7.0 } else { 127.0 };
        let wanted = expected(&op, &values).unwrap()[0].numbers();
        assert_eq!([wanted[0], wanted[3], wanted[6], wanted[9]], [64.0 * weight, -192.0 * weight, 0.0, 0.0]);
        assert!(wanted[12].is_nan());
        check(draw, &op, &values, 1e-6);
    });
}

#[test]
fn matmul_experts() {
    for_seeds(40, |draw| {
        // With many tokens, an expert gets more rows than its tallest product has.
        let is_crowded = draw.below(8) == 0;
        let tokens = if is_crowded { 200 } else { draw.size(20) };
        let experts = draw.size(if is_crowded { 2 } else { 6 });
        let chosen = draw.size(3);
        let columns = draw.size(if is_crowded { 8 } else { 80 });
        let runs = draw.size(2);
        let depth = 32 * runs;
        let rows = [tokens, draw.pick(&[1, chosen]), depth];
        let mut values = vec![draw.floats(&rows)];
        let bits = draw.pick(&[None, Some(CodeBits::Four), Some(CodeBits::Eight)]);
        if let Some(bits) = bits {
            let per_run = [experts, runs, columns];
            let scales = Vec::from_iter(draw.floats(&per_run).numbers().iter().map(|&x| x as f32 / 128.0));
            let zeros = draw.pick(&[vec![], per_run.to_vec()]);
            let points = Vec::from_iter((0..zeros.iter().product()).map(|_| draw.below(16) as f32));
            values.push(draw.tensor(DType::U8, &[experts, columns, runs, 32 / bits.per_byte()]));
            values.extend([Value::of(&per_run, &scales), Value::of(&zeros, &points)]);
        } else {
            let cast = Op::Cast(draw.pick(&[DType::F32, DType::F32, DType::F16]));
            values.extend(expected(&cast, &[draw.floats(&[experts, depth, columns])]).unwrap());
        }
        let choices = Vec::from_iter((0..tokens * chosen).map(|_| draw.below(experts) as i64));
        values.push(Value::of(&[tokens, chosen], &choices));
        let op = Op::MatMulExperts { bits, rounded: bits.is_some() && draw.flag() };
        assert!(expected(&op, &values).is_some());
        check(draw, &op, &values, 2e-6);
    });
}

#[test]
fn gather_from_coded_weights() {
    for_seeds(30, |draw| {
        let bits = draw.pick(CodeBits::ALL);
        let (mut values, _) = coded_matrix(draw, bits);
        let columns = values[0].layout.shape[0];
        let indices = Vec::from_iter((0..6).map(|_| draw.below(2 * columns) as i64 - columns as i64));
        values.insert(0, Value::of(&[2, 3], &indices));
        assert!(expected(&Op::GatherCoded(bits), &values).is_some());
        check(draw, &Op::GatherCoded(bits), &values, 0.0);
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
    for_seeds(80, |draw| {
        let most_keys = draw.pick(&[40, 600]);
        let (op, mut values) = sequences::span_attention(draw, most_keys);
        let cast = Op::Cast(draw.pick(&[DType::F32, DType::F32, DType::F16, DType::BF16]));
        for cache in &mut values[1..3] {
            *cache = expected(&cast, std::slice::from_ref(cache)).unwrap().remove(0);
        }
        assert!(expected(&op, &values).is_some());
        check(draw, &op, &values, 4e-6);
    });
}

#[test]
fn a_matrix_by_its_inverse_is_the_identity_and_their_determinants_are_reciprocal() {
    for_seeds(30, |draw| {
        let [count, size] = [draw.size(40), draw.size(20)];
        let x = [Value::of(&[count, size, size], &draw.floats(&[count, size, size]).numbers())];
        check(draw, &Op::Determinant, &x, 0.0);
        check(draw, &Op::Inverse, &x, 0.0);
        let inverses = expected(&Op::Inverse, &x).unwrap();
        let [own, inverse] = [&x[..], &inverses].map(|x| expected(&Op::Determinant, x).unwrap()[0].numbers());
        assert!(own.iter().zip(inverse).all(|(own, inverse)| (own * inverse - 1.0).abs() < 1e-6));
        let product = expected(&Op::MatMul { epilogue: None }, &[x[0].clone(), inverses[0].clone()]).unwrap();
        for (index, element) in product[0].numbers().into_iter().enumerate() {
            assert!((element - f64::from(index % size == index / size % size)).abs() < 1e-6);
        }
    });
}

#[test]
fn rotate() {
    for_seeds(30, |draw| {
        let (op, values) = sequences::rotate(draw);
        assert!(expected(&op, &values).is_some());
        check(draw, &op, &values, 0.0);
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
