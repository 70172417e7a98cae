//! Sampling of images, and folding of windows.

use oarlock_ir::DType::{self, F32, F64};

use super::harness::check;
use crate::support::{for_seeds, sampling};

fn tolerance(dtype: DType) -> f64 {
    if dtype == F64 { 1e-14 } else { 1e-6 }
}

#[test]
fn grid_samples() {
    for_seeds(150, |draw| {
        let [dtype, grid_type] = [(); 2].map(|()| draw.pick(&[F32, F64]));
        let (op, operands) = sampling::grid_sample(draw, dtype, grid_type);
        check(draw, &op, &operands, tolerance(dtype));
    });
}

#[test]
fn regions() {
    for_seeds(150, |draw| {
        let dtype = draw.pick(&[F32, F64]);
        let (op, operands) = sampling::roi_align(draw, dtype);
        check(draw, &op, &operands, tolerance(dtype));
    });
}

#[test]
fn folds() {
    for_seeds(200, |draw| {
        let dtype = draw.pick(&[F32, F64]);
        if let Some((op, operands)) = sampling::fold(draw, dtype) {
            check(draw, &op, &operands, tolerance(dtype));
        }
    });
}
