//! Matrix products.

use oarlock_ir::ValueId;

use crate::error::{Result, invalid, unsupported};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("Einsum", 12, "equation", |node| node.einsum(node.required("equation", Node::text)?, &node.inputs_from(0)?)),
    one("Gemm", 7, "alpha beta transA transB", gemm),
    one("MatMul", 1, "", |node| node.matmul(node.input(0)?, node.input(1)?)),
];

fn gemm(node: &Node) -> Result<ValueId> {
    let (a, b) = (node.input(0)?, node.input(1)?);
    // From opset 29 on, `a` may have any rank.
    let mut matrices = [b].into_iter().chain((!node.since(29)).then_some(a)).map(|x| node.ty(x));
    if let Some(ty) = matrices.find(|ty| ty.rank().is_some_and(|rank| rank != 2)) {
        return Err(invalid!("an operand is {ty}, where a matrix is needed"));
    }
    let oriented = |x, transposed| match (node.flag(transposed, false)?, node.ty(x).rank().unwrap_or(2)) {
        (true, rank @ 2..) => node.transpose(x, &Vec::from_iter((0..rank - 2).chain([rank - 1, rank - 2]))),
        _ => Ok(x),
    };
    let scaled = |x, name| match node.float_or(name, 1.0)? {
        1.0 => Ok(x),
        factor if node.dtype(x).is_float() || factor.fract() == 0.0 => node.mul(x, factor),
        factor => Err(unsupported!("{name} = {factor} on integers")),
    };
    let product = scaled(node.matmul(oriented(a, "transA")?, oriented(b, "transB")?)?, "alpha")?;
    match node.optional(2) {
        Some(bias) if node.float("beta")? != Some(0.0) => node.add(product, scaled(bias, "beta")?),
        _ => Ok(product),
    }
}
