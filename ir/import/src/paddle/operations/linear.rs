//! Matrix products.

use oarlock_ir::{Reduction, ValueId};

use crate::error::Result;
use crate::paddle::node::Node;
use crate::paddle::table::{Row, one};

pub const ROWS: &[Row] = &[
    one("addmm", "alpha beta", |node| {
        let product = node.mul(node.matmul(node.input(1)?, node.input(2)?)?, node.float("alpha")?)?;
        node.add(product, node.mul(node.input(0)?, node.float("beta")?)?)
    }),
    one("bilinear", "", |node| {
        let y = node.einsum("bi,oij,bj->bo", &[node.input(0)?, node.input(2)?, node.input(1)?])?;
        node.optional(3)?.map_or(Ok(y), |bias| node.add(y, bias))
    }),
    one("bmm", "", |node| node.matmul(node.input(0)?, node.input(1)?)),
    one("dot", "", |node| {
        node.reduce(Reduction::Sum, node.mul(node.input(0)?, node.input(1)?)?, node.list(&[-1]), false)
    }),
    one("einsum", "equation", |node| node.einsum(node.text("equation")?, &node.inputs(0)?)),
    one("linear_v2", "transpose_weight", |node| {
        node.add(node.matmul(node.input(0)?, oriented(node, 1, "transpose_weight")?)?, node.input(2)?)
    }),
    one("matmul", "transpose_x transpose_y", |node| {
        node.matmul(oriented(node, 0, "transpose_x")?, oriented(node, 1, "transpose_y")?)
    }),
];

fn oriented(node: &Node, position: usize, flag: &str) -> Result<ValueId> {
    let x = node.input(position)?;
    if node.flag(flag)? { node.transpose_matrices(x) } else { Ok(x) }
}
