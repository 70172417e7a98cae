//! Softmax, normalisation and reductions.

use oarlock_ir::{Normalize, Op, Reduce, Reduction};

use super::harness::{check, check_with_epilogue, for_each_path, machines, tuned};
use crate::support::{SPECIALS, Value, for_seeds, ints};

#[test]
fn softmax_and_normalization() {
    for_seeds(200, |draw| {
        let rank = 1 + draw.below(3);
        let shape = draw.shape(rank, 900);
        let axis = -1 - draw.below(rank) as i64;
        let mut x = draw.floats(&shape);
        let mut normalize = Normalize::new(axis, 1e-2);
        normalize.center = draw.flag();
        check_with_epilogue(draw, Op::Normalize(normalize), vec![x.clone()], 2e-6);
        draw.sprinkle(&mut x, &[f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 200.0, f32::MIN]);
        let op = Op::Softmax { axis, log: draw.flag() };
        check(draw, &op, &[x], 1e-6);
    });
}

#[test]
fn a_log_softmax_near_zero_keeps_its_digits() {
    let op = Op::Softmax { axis: 0, log: true };
    for machine in machines(&op) {
        let got = tuned(&machine, &op, &[Value::of(&[2], &[0.0_f32, -30.0])])[0];
        assert!((got / -(-30.0_f64).exp() - 1.0).abs() < 1e-6, "{got}");
    }
}

/// Levels whose multiples do not fit `f32`, up to those whose sums overflow it.
const LEVELS: [f32; 6] = [0.1, -9999.0, 1234.567, 1e10, 1e20, f32::MIN];

#[test]
fn a_flat_row_is_normalised_to_zero() {
    for_seeds(40, |draw| {
        let length = draw.pick(&[3, 49, 384, 1000, 4097, 100_003]);
        let x = Value::of(&[length], &vec![draw.pick(&LEVELS); length]);
        for_each_path(draw, &Op::Normalize(Normalize::new(0, 1e-12)), &[x], |got, case| {
            assert!(got[0].numbers().iter().all(|&number| number == 0.0), "{case}");
        });
    });
}

#[test]
fn normalisation_keeps_small_differences_on_a_high_level() {
    for_seeds(30, |draw| {
        let length = draw.pick(&[7, 384, 5000]);
        let level = draw.pick(&LEVELS);
        let row: Vec<f32> = (0..length).map(|_| f32::from_bits(level.to_bits() - draw.below(20) as u32)).collect();
        check(draw, &Op::Normalize(Normalize::new(0, 1e-12)), &[Value::of(&[length], &row)], 2e-6);
    });
}

#[test]
fn the_mean_of_equal_elements_is_that_element() {
    for_seeds(40, |draw| {
        let shape = draw.pick(&[[1, 100_003, 1], [3, 49, 1], [2, 1000, 57], [1, 7, 3]]);
        let level = draw.pick(&LEVELS);
        let x = Value::of(&shape, &vec![level; shape.iter().product()]);
        for_each_path(draw, &Op::Reduce(Reduce::new(Reduction::Mean, false)), &[x, ints(&[1])], |got, case| {
            assert!(got[0].numbers().iter().all(|&mean| mean == f64::from(level)), "{case}");
        });
    });
}

#[test]
fn reductions() {
    for_seeds(200, |draw| {
        let rank = 1 + draw.below(4);
        let shape = draw.shape(rank, if rank < 3 { 9000 } else { 300 });
        let axes: Vec<i64> = (0..rank as i64).filter(|_| draw.flag()).collect();
        let mut x = draw.floats(&shape);
        draw.sprinkle(&mut x, &SPECIALS);
        let op = Op::Reduce(Reduce::new(
            draw.pick(&[Reduction::Sum, Reduction::Mean, Reduction::Min, Reduction::Max]),
            draw.flag(),
        ));
        check(draw, &op, &[x, Value::of(&[axes.len()], &axes)], 3e-5);
    });
}
