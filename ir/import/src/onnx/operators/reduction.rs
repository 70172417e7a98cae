//! Operators that combine or rank the elements along axes.

use oarlock_ir::{DType, Op, Reduce, Reduction, UnaryOp, ValueId};

use crate::error::Result;
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, many, one};

const ARG: &str = "axis keepdims select_last_index@12..";
const REDUCE: &str = "axes@..18 keepdims noop_with_empty_axes@18..";

pub const OPERATORS: &[Operator] = &[
    one("ArgMax", 1, ARG, |node| arg_extreme(node, true)),
    one("ArgMin", 1, ARG, |node| arg_extreme(node, false)),
    one("CumProd", 26, "exclusive reverse", cumulative_product),
    one("CumSum", 11, "exclusive reverse", cumulative_sum),
    one("LogCumSumExp", 29, "axis", cumulative_log_sum_exp),
    one("ReduceL1", 1, REDUCE, |node| reduce(node, Reduction::Sum, node.unary(UnaryOp::Abs, node.input(0)?)?)),
    one("ReduceL2", 1, REDUCE, |node| in_floats(node, |x| node.unary(UnaryOp::Sqrt, sum_of_squares(node, x)?))),
    one("ReduceLogSum", 1, REDUCE, |node| {
        in_floats(node, |x| node.unary(UnaryOp::Log, reduce(node, Reduction::Sum, x)?))
    }),
    one("ReduceLogSumExp", 1, REDUCE, |node| in_floats(node, |x| log_sum_exp(node, x))),
    one("ReduceMax", 1, REDUCE, |node| reduce(node, Reduction::Max, node.input(0)?)),
    one("ReduceMean", 1, REDUCE, |node| reduce(node, Reduction::Mean, node.input(0)?)),
    one("ReduceMin", 1, REDUCE, |node| reduce(node, Reduction::Min, node.input(0)?)),
    one("ReduceProd", 1, REDUCE, |node| reduce(node, Reduction::Product, node.input(0)?)),
    one("ReduceSum", 1, "axes@..13 keepdims noop_with_empty_axes@13..", |node| {
        reduce_over(node, Reduction::Sum, node.input(0)?, node.moved_list("axes", 13, 1)?, node.flag("keepdims", true)?)
    }),
    one("ReduceSumSquare", 1, REDUCE, |node| node.widened(node.input(0)?, |x| sum_of_squares(node, x))),
    many("TopK", 1, "axis k@..10 largest@11.. sorted@11.. (the results are always sorted)", top_k),
];

fn reduce_over(node: &Node, reduction: Reduction, x: ValueId, axes: Option<ValueId>, keep: bool) -> Result<ValueId> {
    let mut reduce = Reduce::new(reduction, keep);
    reduce.empty_means_all = !node.flag("noop_with_empty_axes", false)?;
    // PyTorch reduces a scalar along axis 0 or -1, and ONNX Runtime takes that.
    let axes = if node.ty(x).rank() == Some(0) { None } else { axes };
    node.apply(Op::Reduce(reduce), &Vec::from_iter([x].into_iter().chain(axes)))
}

fn reduce(node: &Node, reduction: Reduction, x: ValueId) -> Result<ValueId> {
    reduce_over(node, reduction, x, node.moved_list("axes", 18, 1)?, node.flag("keepdims", true)?)
}

fn sum_of_squares(node: &Node, x: ValueId) -> Result<ValueId> {
    reduce(node, Reduction::Sum, node.mul(x, x)?)
}

/// Computes a function of the input that takes floats, and gives the result the input's type.
fn in_floats(node: &Node, function: impl FnOnce(ValueId) -> Result<ValueId>) -> Result<ValueId> {
    let x = node.input(0)?;
    let floats = if node.dtype(x).is_float() { node.widen(x)? } else { node.cast(x, DType::F64)? };
    node.cast(function(floats)?, node.dtype(x))
}

fn log_sum_exp(node: &Node, x: ValueId) -> Result<ValueId> {
    let largest = reduce_over(node, Reduction::Max, x, node.moved_list("axes", 18, 1)?, true)?;
    node.log_sum_exp(x, largest, |powers| reduce(node, Reduction::Sum, powers))
}

fn arg_extreme(node: &Node, largest: bool) -> Result<ValueId> {
    let keep_axis = node.flag("keepdims", true)?;
    let last = node.flag("select_last_index", false)?;
    node.forward(Op::ArgReduce { axis: node.int_or("axis", 0)?, largest, keep_axis, last }, 1)
}

fn cumulative_sum(node: &Node) -> Result<ValueId> {
    node.forward(Op::CumSum { exclusive: node.flag("exclusive", false)?, reverse: node.flag("reverse", false)? }, 2)
}

fn cumulative_product(node: &Node) -> Result<ValueId> {
    let axis = node.reshape(node.input(1)?, node.list(&[1]))?;
    node.cumulative_product(node.input(0)?, axis, node.flag("exclusive", false)?, node.flag("reverse", false)?)
}

fn cumulative_log_sum_exp(node: &Node) -> Result<ValueId> {
    let combine = |a, b| {
        let low = node.min(a, b)?;
        let high = node.max(a, b)?;
        // Two equal infinities have no difference.
        let gap = node.select(node.equal(low, high)?, 0.0, node.sub(low, high)?)?;
        node.add(high, node.unary(UnaryOp::Softplus, gap)?)
    };
    let axis = node.list(&[node.int_or("axis", 0)?]);
    node.widened(node.input(0)?, |x| node.accumulate(x, axis, f64::NEG_INFINITY, combine))
}

fn top_k(node: &Node) -> Result<Vec<ValueId>> {
    let count = if node.since(10) { node.input(1)? } else { node.list(&[node.required("k", Node::int)?]) };
    let op = Op::TopK { axis: node.int_or("axis", -1)?, largest: node.flag("largest", true)? };
    node.push(op, &[node.input(0)?, count], &[])
}
