//! Activation functions, and the softmax family.

use oarlock_ir::{Op, Reduction, UnaryOp, ValueId};

use super::elementwise::unary;
use crate::error::{Result, invalid};
use crate::paddle::node::Node;
use crate::paddle::table::{Row, one};

const DROPOUT: &str =
    "is_test=1 mode=upscale_in_train|downgrade_in_infer seed (only in training) fix_seed (only in training)";

pub const ROWS: &[Row] = &[
    one("celu", "alpha", |node| node.celu(node.input(0)?, node.float("alpha")? as f32)),
    one("dropout", DROPOUT, dropout),
    one("elu", "alpha", |node| node.elu(node.input(0)?, node.float("alpha")? as f32)),
    one("fused_softmax_mask_upper_triangle", "", |node| {
        let x = node.input(0)?;
        let is_seen = node.less_or_equal(node.positions(x, -1)?, node.positions(x, -2)?)?;
        node.apply(Op::Softmax { axis: -1, log: false }, &[node.select(is_seen, x, f64::NEG_INFINITY)?])
    }),
    one("gelu", "approximate", |node| {
        unary(node, if node.flag("approximate")? { UnaryOp::GeluTanh } else { UnaryOp::Gelu })
    }),
    one("hardshrink", "threshold", |node| shrink(node, Ok)),
    one("hardsigmoid", "slope offset", |node| {
        node.hard_sigmoid(node.input(0)?, node.float("slope")? as f32, node.float("offset")? as f32)
    }),
    one("hardswish", "", |node| unary(node, UnaryOp::HardSwish)),
    one("hardtanh", "t_min t_max", |node| node.clamp(node.input(0)?, node.float("t_min")?, node.float("t_max")?)),
    one("leaky_relu", "negative_slope", |node| node.prelu(node.input(0)?, node.float("negative_slope")?)),
    one("log_softmax", "axis", |node| softmax(node, true)),
    one("logsigmoid", "", |node| node.unary(UnaryOp::Neg, node.unary(UnaryOp::Softplus, unary(node, UnaryOp::Neg)?)?)),
    one("maxout", "groups axis", maxout),
    one("mish", "lambda", |node| {
        node.widened(node.input(0)?, |x| {
            node.mul(x, node.unary(UnaryOp::Tanh, softplus(node, x, 1.0, node.float("lambda")?)?)?)
        })
    }),
    one("prelu", "data_format (only by channel) mode=all|channel|element", prelu),
    one("relu", "", |node| node.max(node.input(0)?, 0.0)),
    one("relu6", "", |node| node.clamp(node.input(0)?, 0.0, 6.0)),
    one("rrelu", "lower upper is_test=1", |node| {
        node.prelu(node.input(0)?, (node.float("lower")? + node.float("upper")?) / 2.0)
    }),
    one("selu", "scale alpha", |node| {
        node.mul(node.elu(node.input(0)?, node.float("alpha")? as f32)?, node.float("scale")?)
    }),
    one("sigmoid", "", |node| unary(node, UnaryOp::Sigmoid)),
    one("silu", "", |node| unary(node, UnaryOp::Silu)),
    one("softmax", "axis", |node| softmax(node, false)),
    one("softplus", "beta threshold", |node| {
        softplus(node, node.input(0)?, node.float("beta")?, node.float("threshold")?)
    }),
    one("softshrink", "threshold", |node| {
        shrink(node, |x| node.sub(x, node.mul(node.unary(UnaryOp::Sign, x)?, node.float("threshold")?)?))
    }),
    one("softsign", "", |node| node.softsign(node.input(0)?)),
    one("stanh", "scale_a scale_b", |node| {
        node.mul(node.unary(UnaryOp::Tanh, node.mul(node.input(0)?, node.float("scale_a")?)?)?, node.float("scale_b")?)
    }),
    one("swish", "", |node| unary(node, UnaryOp::Silu)),
    one("tanh_shrink", "", |node| node.sub(node.input(0)?, unary(node, UnaryOp::Tanh)?)),
    one("thresholded_relu", "threshold value", |node| {
        let x = node.input(0)?;
        node.select(node.less(node.float("threshold")?, x)?, x, node.float_or("value", 0.0)?)
    }),
];

fn dropout(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let seed = 1;
    let rate = 2;
    node.ignore(seed);
    if node.text("mode")? == "upscale_in_train" {
        node.ignore(rate);
        return Ok(x);
    }
    node.mul(x, node.sub(1.0, node.single_input(rate, node.dtype(x))?)?)
}

/// Zero within the threshold, and a function of the input beyond it.
fn shrink(node: &Node, beyond: impl FnOnce(ValueId) -> Result<ValueId>) -> Result<ValueId> {
    let within = node.less_or_equal(unary(node, UnaryOp::Abs)?, node.float("threshold")?)?;
    node.select(within, 0.0, beyond(node.input(0)?)?)
}

fn softplus(node: &Node, x: ValueId, beta: f64, threshold: f64) -> Result<ValueId> {
    let scaled = node.mul(x, beta)?;
    node.select(node.less(threshold, scaled)?, x, node.div(node.unary(UnaryOp::Softplus, scaled)?, beta)?)
}

fn softmax(node: &Node, log: bool) -> Result<ValueId> {
    let x = node.input(0)?;
    let op = Op::Softmax { axis: node.int("axis")?, log };
    match node.known_rank(x)? {
        0 => node.single(node.apply(op, &[node.unsqueeze(x, &[0])?])?),
        _ => node.apply(op, &[x]),
    }
}

fn prelu(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let slopes = node.input(1)?;
    let slopes = match node.text("mode")? {
        "all" => node.single(slopes)?,
        "channel" => node.along(slopes, x, if node.channels_last() { -1 } else { 1 })?,
        _ => node.reshape(slopes, node.dims(x, 1, i64::MAX)?)?,
    };
    node.prelu(x, slopes)
}

fn maxout(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let groups = node.int("groups")?;
    if groups < 1 {
        return Err(invalid!("{groups} is not a number of groups"));
    }
    let axis = node.known_axis(x, node.int("axis")?)? as i64;
    let before = node.dims(x, 0, axis)?;
    let after = node.dims(x, axis + 1, i64::MAX)?;
    let grouped = node.reshape_to(x, &[before, node.div(node.dim(x, axis)?, groups)?, node.list(&[groups]), after])?;
    node.reduce(Reduction::Max, grouped, node.list(&[axis + 1]), false)
}
