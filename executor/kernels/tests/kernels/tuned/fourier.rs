//! Fourier transforms.

use oarlock_ir::{DType, Op};

use super::harness::{check, for_each_path};
use crate::support::{Draw, Value, for_seeds, ints};

/// Between them, these take each of the library's algorithms: butterflies, mixed radices, Rader's and Bluestein's.
const LENGTHS: [usize; 14] = [1, 2, 3, 4, 7, 20, 37, 59, 64, 74, 105, 118, 243, 400];

fn signal(draw: &mut Draw, dtype: DType, shape: &[usize]) -> Value {
    let floats = draw.floats(shape);
    if dtype == DType::F64 { Value::of(shape, &floats.numbers()) } else { floats }
}

fn tolerance(dtype: DType) -> f64 {
    if dtype == DType::F64 { 1e-13 } else { 2e-6 }
}

#[test]
fn transforms_along_any_axis() {
    for_seeds(120, |draw| {
        let dtype = draw.pick(&[DType::F32, DType::F64]);
        let length = draw.pick(&LENGTHS);
        let rank = 1 + draw.below(3);
        let axis = draw.below(rank);
        let mut shape = Vec::from_iter((0..rank).map(|_| 1 + draw.below(3)));
        shape[axis] = draw.pick(&[length, length, length / 2 + 1, length + 3, 0]);
        shape.push(1 + draw.below(2));
        let op = Op::Fourier { inverse: draw.flag(), one_sided: draw.flag() };
        let operands = [signal(draw, dtype, &shape), ints(&[axis as i64]), ints(&[length as i64])];
        check(draw, &op, &operands, tolerance(dtype));
    });
}

#[test]
fn short_time_transforms() {
    for_seeds(40, |draw| {
        let dtype = draw.pick(&[DType::F32, DType::F64]);
        let length = draw.pick(&LENGTHS[..10]);
        let shape = [1 + draw.below(2), length + draw.below(200), 1 + draw.below(2)];
        let step = 1 + draw.below(2 * length) as i64;
        let mut operands = vec![signal(draw, dtype, &shape), ints(&[step]), ints(&[length as i64])];
        if draw.flag() {
            operands.push(signal(draw, dtype, &[length]));
        }
        let op = Op::ShortTimeFourier { one_sided: draw.flag() };
        check(draw, &op, &operands, tolerance(dtype));
    });
}

#[test]
fn the_real_bins_of_a_real_signal_have_the_phase_0_or_plus_pi() {
    for_seeds(60, |draw| {
        let length = draw.pick(&LENGTHS);
        let parts = 1 + draw.below(2);
        let mut x = draw.floats(&[length, parts]);
        if parts == 2 {
            (0..length).for_each(|sample| x.set(2 * sample + 1, 0.0));
        }
        let op = Op::Fourier { inverse: false, one_sided: draw.flag() };
        for_each_path(draw, &op, &[x, ints(&[0]), ints(&[length as i64])], |got, case| {
            let numbers = got[0].numbers();
            for bin in [0, if length % 2 == 0 { length / 2 } else { 0 }] {
                assert_eq!(numbers[2 * bin + 1], numbers[2 * bin].min(0.0) * -(0.5_f64.powi(40)), "{case}");
            }
        });
    });
}
