//! Changes of resolution.

use oarlock_ir::{Aspect, Constant, Coordinates, Interpolation, Op, Resize, Rounding, ValueId};

use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, one};

const RESIZE: &str = "mode=nearest|linear|cubic cubic_coeff_a@11.. exclude_outside@11.. extrapolation_value@11.. \
    coordinate_transformation_mode@11..=half_pixel|half_pixel_symmetric|pytorch_half_pixel|align_corners|asymmetric|\
    tf_half_pixel_for_nn|tf_crop_and_resize nearest_mode@11..=round_prefer_floor|round_prefer_ceil|floor|ceil \
    antialias@18.. axes@18.. keep_aspect_ratio_policy@18..=stretch|not_larger|not_smaller";

pub const OPERATORS: &[Operator] = &[
    one("Resize", 10, RESIZE, |node| if node.since(11) { resize(node) } else { resize_of_opset_10(node) }),
    one("Upsample", 1, "mode=nearest|linear|bilinear height_scale@..7 width_scale@..7 scales@7..9", upsample),
];

fn interpolation(node: &Node) -> Result<Interpolation> {
    if node.text("mode")? == Some("bilinear") {
        return Ok(Interpolation::Linear);
    }
    Ok(node.choice("mode", Interpolation::ALL, Interpolation::name)?.unwrap_or(Interpolation::Nearest))
}

fn resize(node: &Node) -> Result<ValueId> {
    let mut resize = Resize::new(interpolation(node)?);
    resize.rounding = match node.text("nearest_mode")? {
        Some("round_prefer_ceil") => Rounding::PreferCeil,
        Some("floor") => Rounding::Floor,
        Some("ceil") => Rounding::Ceil,
        _ => Rounding::PreferFloor,
    };
    let coordinates = node.choice("coordinate_transformation_mode", Coordinates::ALL, Coordinates::name)?;
    resize.coordinates = coordinates.unwrap_or(resize.coordinates);
    resize.aspect = node.choice("keep_aspect_ratio_policy", Aspect::ALL, Aspect::name)?.unwrap_or(resize.aspect);
    resize.axes = node.ints("axes")?.map(Vec::from);
    resize.cubic_coefficient = node.float_or("cubic_coeff_a", resize.cubic_coefficient)?;
    resize.antialias = node.flag("antialias", false)?;
    resize.exclude_outside = node.flag("exclude_outside", false)?;
    resize.extrapolation = node.float_or("extrapolation_value", 0.0)?;
    // Opset 11 has no way to leave an input out but to give an empty one.
    let given = |position| node.optional(position).filter(|&value| node.ty(value).element_count() != Some(0));
    let target = given(3).or(given(2)).ok_or_else(|| invalid!("it has neither scales nor sizes"))?;
    let region = if resize.coordinates == Coordinates::TfCropAndResize { given(1) } else { None };
    node.apply(Op::Resize(Box::new(resize)), &Vec::from_iter([node.input(0)?, target].into_iter().chain(region)))
}

fn asymmetric(node: &Node, x: ValueId, scales: ValueId, rounding: Rounding) -> Result<ValueId> {
    let mut resize = Resize::new(interpolation(node)?);
    resize.coordinates = Coordinates::Asymmetric;
    resize.rounding = rounding;
    node.apply(Op::Resize(Box::new(resize)), &[x, scales])
}

fn upsample(node: &Node) -> Result<ValueId> {
    let scales = if node.since(9) {
        node.input(1)?
    } else if node.since(7) {
        node.constant(Constant::vector(node.required("scales", Node::floats)?))
    } else {
        let scale = |name| node.required(name, Node::float);
        node.constant(Constant::vector(&[1.0, 1.0, scale("height_scale")?, scale("width_scale")?]))
    };
    asymmetric(node, node.input(0)?, scales, Rounding::Floor)
}

/// That opset's nearest neighbour is the one below on an axis that grows, and the one above on an axis that shrinks.
fn resize_of_opset_10(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let scales = node.input(1)?;
    let only_grows = node.fact(scales).floats().is_some_and(|scales| scales.iter().all(|&scale| scale >= 1.0));
    if only_grows || interpolation(node)? != Interpolation::Nearest {
        return asymmetric(node, x, scales, Rounding::Floor);
    }
    let shrunk = asymmetric(node, x, node.min(scales, 1.0)?, Rounding::Ceil)?;
    asymmetric(node, shrunk, node.max(scales, 1.0)?, Rounding::Floor)
}
