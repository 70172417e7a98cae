//! Matrix products and determinants.

use oarlock_ir::{DType, Op, ValueId};

use crate::error::{Result, invalid, unsupported};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("Det", 11, "", |node| eliminate(node, Op::Determinant)),
    one("Einsum", 12, "equation", |node| node.einsum(node.required("equation", Node::text)?, &node.inputs_from(0)?)),
    one("Gemm", 1, "alpha beta broadcast@..7 (operands always broadcast) transA transB", gemm),
    one("GroupedMatMul", 29, "transB", |node| node.widened(node.input(0)?, |x| grouped(node, x))),
    one("MatMul", 1, "", |node| node.matmul(node.input(0)?, node.input(1)?)),
];

pub fn gemm(node: &Node) -> Result<ValueId> {
    let mut a = node.input(0)?;
    let b = node.input(1)?;
    // From opset 29 on, `a` may have any rank. Before, ONNX Runtime takes a vector for one row.
    let is_matrix = |x| node.ty(x).rank().is_none_or(|rank| rank == 2);
    if !node.since(29) && node.ty(a).rank() == Some(1) {
        a = node.unsqueeze(a, &[0])?;
    }
    if !is_matrix(b) || !(node.since(29) || is_matrix(a)) {
        return Err(invalid!("its operands are {} and {}, where matrices are needed", node.ty(a), node.ty(b)));
    }
    let oriented = |x, flag| match node.flag(flag, false)? {
        true if is_matrix(x) && !node.since(29) => node.transpose(x, &[1, 0]),
        true => node.transpose_matrices(x),
        false => Ok(x),
    };
    let scaled = |x, factor: f32| match factor {
        1.0 => Ok(x),
        _ if node.dtype(x).is_float() || factor.fract() == 0.0 => node.mul(x, factor),
        _ => Err(unsupported!("a factor of {factor} on integers")),
    };
    let product = node.matmul(oriented(a, "transA")?, oriented(b, "transB")?)?;
    let product = scaled(product, node.float_or("alpha", 1.0)?)?;
    let beta = node.float_or("beta", 1.0)?;
    match node.optional(2) {
        Some(bias) if beta != 0.0 => node.add(product, scaled(bias, beta)?),
        _ => Ok(product),
    }
}

/// One product for each group, of the rows that chose it.
fn grouped(node: &Node, x: ValueId) -> Result<ValueId> {
    let weights = node.input(1)?;
    let choices = node.cast(node.input(2)?, DType::I64)?;
    let bias = node.optional(3);
    let is_transposed = node.flag("transB", false)?;
    let flat = node.flat(choices)?;
    let width = node.dim(weights, if is_transposed { 1 } else { 2 })?;
    let zeros = node.expand(node.scalar(node.dtype(x), 0.0)?, node.concat(&[node.shape(flat)?, width], 0)?)?;
    let filled = node.counted_loop(node.dim(weights, 0)?, &[zeros], |group, states| {
        let chosen = node.squeeze(node.non_zero(node.equal(flat, group)?)?, &[0])?;
        let rows = node.gather(x, node.div(chosen, node.dim(choices, 1)?)?, 0)?;
        let own = |all| node.widen(node.gather(all, group, 0)?);
        let matrix = if is_transposed { node.transpose(own(weights)?, &[1, 0])? } else { own(weights)? };
        let y = node.matmul(rows, matrix)?;
        let y = bias.map_or(Ok(y), |bias| node.add(y, own(bias)?))?;
        Ok(vec![node.apply(Op::ScatterNd { reduction: None }, &[states[0], node.unsqueeze(chosen, &[1])?, y])?])
    })?;
    node.reshape_to(filled[0], &[node.shape(choices)?, width])
}

/// `determinant` or `inverse`, which are computed in `f64`.
pub fn eliminate(node: &Node, op: Op) -> Result<ValueId> {
    let input = node.input(0)?;
    node.cast(node.apply(op, &[node.cast(input, DType::F64)?])?, node.dtype(input))
}
