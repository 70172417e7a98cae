//! Normalisations.

use oarlock_ir::{Normalize, Op, Reduction, UnaryOp, ValueId};

use crate::error::{Result, invalid};
use crate::paddle::node::Node;
use crate::paddle::table::{Row, one};

const BATCH: &str =
    "is_test momentum (statistics are not updated) epsilon data_format use_global_stats trainable_statistics";

pub const ROWS: &[Row] = &[
    one("batch_norm", BATCH, batch),
    // These have rows of their own because what they change in place is the statistics, and only in training.
    one("batch_norm_", BATCH, batch),
    one("sync_batch_norm_", BATCH, batch),
    one("group_norm", "epsilon groups data_format", |node| {
        node.with_channels_first(|x| {
            let normal = normalize(node, node.group_channels(x, node.int("groups")?)?, 2)?;
            affine(node, node.reshape_like(normal, x)?, |vector| node.along(vector, x, 1))
        })
    }),
    one("instance_norm", "epsilon", |node| {
        let x = node.input(0)?;
        affine(node, normalize(node, x, 2)?, |vector| node.along(vector, x, 1))
    }),
    one("layer_norm", "epsilon begin_norm_axis", layer),
    one("rms_norm", "normalized_shape epsilon", |node| {
        let mut normalize =
            Normalize::new(-(node.ints("normalized_shape")?.len() as i64), node.float("epsilon")? as f32);
        normalize.center = false;
        affine(node, node.widened(node.input(0)?, |x| node.apply(Op::Normalize(normalize), &[x]))?, Ok)
    }),
    one("spectral_norm", "dim power_iters eps", spectral),
];

fn normalize(node: &Node, x: ValueId, axis: i64) -> Result<ValueId> {
    node.widened(x, |x| node.apply(Op::Normalize(Normalize::new(axis, node.float("epsilon")? as f32)), &[x]))
}

/// Applies the scale and the bias, which are the optional operands 1 and 2, once `shaped` has made them broadcast.
fn affine(node: &Node, x: ValueId, shaped: impl Fn(ValueId) -> Result<ValueId>) -> Result<ValueId> {
    let shaped = |vector| shaped(node.cast(vector, node.dtype(x))?);
    let scaled = node.optional(1)?.map_or(Ok(x), |scale| node.mul(x, shaped(scale)?))?;
    node.optional(2)?.map_or(Ok(scaled), |bias| node.add(scaled, shaped(bias)?))
}

/// The scale and the bias are flat, however many axes are normalised.
fn layer(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let from_back = node.known_axis(x, node.int("begin_norm_axis")?)? as i64 - node.known_rank(x)? as i64;
    let shaped = |flat| if from_back == -1 { Ok(flat) } else { node.reshape(flat, node.dims(x, from_back, i64::MAX)?) };
    affine(node, normalize(node, x, from_back)?, shaped)
}

fn batch(node: &Node) -> Result<ValueId> {
    node.widened(node.input(0)?, |mut x| {
        let dtype = node.dtype(x);
        let rank = node.known_rank(x)?;
        let channels = node.known_axis(x, if node.channels_last() { -1 } else { 1 })?;
        let parameter = |position, absent: f64| {
            node.optional(position)?.map_or_else(|| node.scalar(dtype, absent), |given| node.cast(given, dtype))
        };
        let mut statistics = [parameter(1, 0.0)?, parameter(2, 1.0)?];
        let is_test = node.flag("is_test")?;
        let trains_statistics = node.flag("trainable_statistics")?;
        if !node.flag("use_global_stats")? && (trains_statistics || !is_test) {
            let others = Vec::from_iter((0..rank as i64).filter(|&axis| axis != channels as i64));
            let [mean, variance] = node.moments(x, node.list(&others))?;
            x = node.sub(x, mean)?;
            statistics = [node.scalar(dtype, 0.0)?, node.with_unit_axes(variance, 0)?];
        }
        let parameters = [parameter(3, 1.0)?, parameter(4, 0.0)?];
        let [factor, offset] = node.batch_affine(parameters, statistics, node.float("epsilon")? as f32)?;
        node.add(node.mul(x, node.along(factor, x, channels as i64)?)?, node.along(offset, x, channels as i64)?)
    })
}

/// Weights over their largest singular value, as far as a power iteration finds it.
fn spectral(node: &Node) -> Result<ValueId> {
    const MOST_ITERATIONS: i64 = 1000;
    let weights = node.input(0)?;
    let iterations = node.int("power_iters")?;
    if iterations > MOST_ITERATIONS {
        return Err(invalid!("power_iters is over the limit of {MOST_ITERATIONS}"));
    }
    let matrix = node.slices_as_rows(weights, node.known_axis(weights, node.int("dim")?)?)?;
    let epsilon = node.float("eps")?;
    let unit = |x| {
        let length = node.unary(UnaryOp::Sqrt, node.reduce_all(Reduction::Sum, node.mul(x, x)?)?)?;
        node.div(x, node.add(length, epsilon)?)
    };
    let mut left = node.input(1)?;
    let mut right = node.input(2)?;
    for _ in 0..iterations {
        right = unit(node.matmul(left, matrix)?)?;
        left = unit(node.matmul(matrix, right)?)?;
    }
    node.div(weights, node.matmul(left, node.matmul(matrix, right)?)?)
}
