//! The operators of decoders in which convolutions or recurrences take the place of most attention, such as LFM2 and
//! Qwen3.5.

use oarlock_ir::{DType, Normalize, Op, UnaryOp, ValueId};

use super::rotary::rotary_embedding;
use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::operators::attention::causal_conv;
use crate::onnx::table::{Operator, many, one};

const CONV: &str = "activation=none|silu|swish channels_last=0 dilation ndim=1 state_window=0";
const ROTATION: &str = "interleaved is_packed_batching (it only lifts a check of the length) mrope_layout=0|1 \
    mrope_section num_heads rotary_embedding_dim";

pub const OPERATORS: &[Operator] = &[
    many("com.microsoft.CausalConvWithState", 1, CONV, causal_conv),
    one("com.microsoft.GatedAdd", 1, "", gated_add),
    one("com.microsoft.GatedRMSNorm", 1, "activation=sigmoid|silu|swish epsilon", gated_normalization),
    many("com.microsoft.LinearAttentionGate", 1, "", recurrence_gates),
    one("com.microsoft.MRotaryEmbedding", 1, ROTATION, multimodal_rotation),
];

fn gated_add(node: &Node) -> Result<ValueId> {
    node.add(node.input(0)?, node.mul(node.input(1)?, node.input(2)?)?)
}

/// Each run of elements that is as long as the scale is normalised by itself.
fn gated_normalization(node: &Node) -> Result<ValueId> {
    let scale = node.widen(node.input(1)?)?;
    let shape = node.concat(&[node.list(&[-1]), node.shape(scale)?], 0)?;
    let mut normalize = Normalize::new(-1, node.float_or("epsilon", 1e-5)?);
    normalize.center = false;
    let activation = if node.text("activation")? == Some("sigmoid") { UnaryOp::Sigmoid } else { UnaryOp::Silu };
    let gate = node.unary(activation, node.reshape(node.widen(node.input(2)?)?, shape)?)?;
    node.widened(node.input(0)?, |x| {
        let normal = node.apply(Op::Normalize(normalize), &[node.reshape(x, shape)?])?;
        node.reshape_like(node.mul(node.mul(normal, scale)?, gate)?, x)
    })
}

/// The decay and the rate of update that `LinearAttention` takes.
fn recurrence_gates(node: &Node) -> Result<Vec<ValueId>> {
    let decay = node.widened(node.input(0)?, |x| {
        node.mul(node.input(2)?, node.unary(UnaryOp::Softplus, node.add(x, node.input(1)?)?)?)
    })?;
    let rate = node.optional(3).map(|x| node.unary(UnaryOp::Sigmoid, x)).transpose()?;
    Ok([decay].into_iter().chain(rate).collect())
}

/// For each pair of elements that is turned, which of a token's three positions gives its angle.
fn position_streams(node: &Node) -> Result<Vec<i64>> {
    /// No head comes near this many pairs.
    const MOST_PAIRS: usize = 1 << 16;
    let sections = node.required("mrope_section", Node::sizes)?;
    if sections.len() != 3 || sections.iter().any(|&pairs| pairs > MOST_PAIRS) {
        return Err(invalid!("its mrope_section must have 3 lengths, each of at most {MOST_PAIRS}"));
    }
    if !node.flag("mrope_layout", false)? {
        return Ok((0..).zip(sections).flat_map(|(stream, pairs)| std::iter::repeat_n(stream, pairs)).collect());
    }
    // The streams take turns, and the first takes over from one that has had its share.
    let stream = |pair: usize| if pair / 3 < sections[pair % 3] { pair % 3 } else { 0 };
    Ok((0..sections.iter().sum()).map(|pair| stream(pair) as i64).collect())
}

/// A rotary embedding for tokens that have a time, a row and a column. Each token's angles are picked into a row of new
/// tables, with which it is an ordinary one.
fn multimodal_rotation(node: &Node) -> Result<ValueId> {
    let positions = node.with_rank(node.cast(node.input(1)?, DType::I64)?, 3)?;
    let by_token = node.transpose(node.apply(Op::Flatten { axis: 1 }, &[positions])?, &[1, 0])?;
    let by_pair = node.gather(by_token, node.list(&position_streams(node)?), 1)?;
    let angles = |position| node.apply(Op::GatherElements { axis: 0 }, &[node.input(position)?, by_pair]);
    let rows = node.reshape(node.iota(node.dim(by_token, 0)?)?, node.dims(positions, 1, 3)?)?;
    let inputs = [node.input(0)?, rows, angles(2)?, angles(3)?];
    rotary_embedding(&node.with_inputs(inputs.map(|input| Some(input.into())).into()))
}
