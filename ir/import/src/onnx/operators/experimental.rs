//! The experimental operators of ONNX's first releases. ONNX has dropped them, but models of its zoo have them, and ONNX
//! Runtime runs them. Its copies between devices, which it saves in the same domain, are here too.

use oarlock_ir::{Constant, Op, PadMode, ValueId};

use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("Affine", 1, "alpha beta", |node| {
        node.add(node.mul(node.input(0)?, node.float_or("alpha", 1.0)?)?, node.float_or("beta", 0.0)?)
    }),
    one("Crop", 1, "border scale", crop),
    one("DynamicSlice", 1, "", |node| node.forward(Op::Slice, if node.optional(3).is_some() { 4 } else { 3 })),
    one("ImageScaler", 1, "bias scale", scale_image),
    one("MemcpyFromHost", 1, "", |node| node.input(0)),
    one("MemcpyToHost", 1, "", |node| node.input(0)),
    one("ParametricSoftplus", 1, "alpha beta", |node| {
        node.parametric_softplus(node.input(0)?, node.float_or("alpha", 1.0)?, node.float_or("beta", 1.0)?)
    }),
    one("Scale", 1, "scale", |node| node.mul(node.input(0)?, node.float_or("scale", 1.0)?)),
    one("ScaledTanh", 1, "alpha beta", |node| {
        node.scaled_tanh(node.input(0)?, node.float_or("alpha", 1.0)?, node.float_or("beta", 1.0)?)
    }),
];

/// Cuts a border off images. `scale` is no factor: it is the result's height and width, and overrides the far borders.
fn crop(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let &[left @ 0..=i64::MAX, top @ 0..=i64::MAX, right @ 0..=i64::MAX, bottom @ 0..=i64::MAX] =
        node.required("border", Node::ints)?
    else {
        return Err(invalid!("its border must be four sizes: left, top, right and bottom"));
    };
    let starts = node.list(&[top, left]);
    let far_borders = match node.ints("scale")?.unwrap_or_default() {
        [] => node.list(&[bottom, right]),
        sizes @ [0..=i64::MAX, 0..=i64::MAX] => node.sub(node.sub(node.dims(x, 2, 4)?, starts)?, node.list(sizes))?,
        _ => return Err(invalid!("its scale must be a height and a width")),
    };
    let borders = node.concat(&[starts, far_borders], 0)?;
    let borders = node.provided(borders, node.all(node.less_or_equal(0_i64, borders)?)?)?;
    let operands = [x, node.sub(0_i64, borders)?, node.scalar(node.dtype(x), 0.0)?, node.list(&[2, 3])];
    node.apply(Op::Pad(PadMode::Constant), &operands)
}

fn scale_image(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let scaled = node.mul(x, node.float_or("scale", 1.0)?)?;
    match node.floats("bias")?.unwrap_or_default() {
        [] => Ok(scaled),
        bias => node.add(scaled, node.along(node.cast(node.constant(Constant::vector(bias)), node.dtype(x))?, x, 1)?),
    }
}
