//! Non-maximum suppression.

use oarlock_ir::{BoxForm, DType, Op, Suppress, ValueId};

use crate::error::Result;
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, one};

pub const OPERATORS: &[Operator] = &[one("NonMaxSuppression", 10, "center_point_box=0|1", suppress)];

fn suppress(node: &Node) -> Result<ValueId> {
    let setting = |position, dtype| node.optional(position).map_or_else(|| node.scalar(dtype, 0_i64), Ok);
    let scores = node.input(1)?;
    let threshold = setting(3, DType::F32)?;
    if !node.fact(threshold).scalar().is_some_and(|known| (0.0..=1.0).contains(&known.to_f64())) {
        let is_share = node.and(node.less_or_equal(0.0, threshold)?, node.less_or_equal(threshold, 1.0)?)?;
        node.push(Op::Assert { message: "its iou_threshold must be from 0 to 1".into() }, &[is_share], &[])?;
    }
    let mut operands = vec![node.input(0)?, scores, setting(2, DType::I64)?, threshold];
    operands.extend(node.optional(4));
    let form = if node.flag("center_point_box", false)? { BoxForm::Center } else { BoxForm::Corners };
    let kept = node.suppress(Suppress::new(form), &operands)?;
    node.unravel(kept.positions, scores)
}
