//! The rule of non-maximum suppression.

use smallvec::smallvec;

use super::{Facts, Result, dims_of_rank, product, require_dtype, require_single, size_error};
use crate::types::unify;
use crate::{DType, Fact, Suppress, Type};

pub fn suppress(suppress: &Suppress, operands: &[&Fact]) -> Result<Facts> {
    let boxes = operands[0];
    let scores = operands[1];
    let most = operands[2];
    require_dtype(boxes, DType::F32)?;
    require_dtype(scores, DType::F32)?;
    require_single(most)?;
    for threshold in &operands[3..] {
        require_dtype(threshold, DType::F32)?;
        require_single(threshold)?;
    }

    let [box_images, box_count, numbers] = dims_of_rank(boxes, "[images, boxes, 4]")?;
    let [images, classes, count] = dims_of_rank(scores, "[images, classes, boxes]")?;
    let misfit = || {
        let wanted = "[images, boxes, 4] and [images, classes, boxes]";
        size_error!("the boxes are {} and their scores {}, where {wanted} are needed", boxes.ty(), scores.ty())
    };
    unify(numbers, Some(4)).ok_or_else(misfit)?;
    let images = unify(images, box_images).ok_or_else(misfit)?;
    let count = unify(count, box_count).ok_or_else(misfit)?;

    let per_class = count.zip(most.scalar()).map(|(count, most)| suppress.kept_per_class(count, most.to_i64()));
    let per_image = product(&[classes, per_class]).map(|all| all.min(suppress.most_per_image.unwrap_or(all)));
    let listed = product(&[images, per_image]);
    let mut results: Facts = smallvec![Type::new(DType::I64, [listed]).into(), Type::new(DType::I64, [images]).into()];
    if suppress.decay.is_some() {
        results.push(Type::new(DType::F32, [listed]).into());
    }
    Ok(results)
}
