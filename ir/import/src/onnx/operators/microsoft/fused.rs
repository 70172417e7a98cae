//! Activations, normalisations and products with their neighbours fused in.

use oarlock_ir::{DType, Normalize, Op, Reduction, UnaryOp, ValueId};

use super::quantized::dequantized;
use crate::error::{Result, invalid, unsupported};
use crate::onnx::node::Node;
use crate::onnx::operators::{linear, window};
use crate::onnx::table::{Operator, many, one};

const CONV: &str = "activation=Relu|Tanh|Sigmoid|LeakyRelu|HardSigmoid|HardSwish|Clip activation_params \
    auto_pad=NOTSET|SAME_UPPER|SAME_LOWER|VALID| dilations group kernel_shape pads strides";
const GEMM: &str = "activation=Celu|Elu|HardSigmoid|LeakyRelu|ParametricSoftplus|Relu|ScaledTanh|Selu|Sigmoid|Softplus|\
    Softsign|Tanh|ThresholdedRelu activation_alpha activation_beta activation_gamma alpha beta transA transB";
const EMBEDDING: &str = "epsilon mask_index_type=0|1 (it only says whether the second output is used)";

pub const OPERATORS: &[Operator] = &[
    one("com.microsoft.BiasGelu", 1, "", |node| node.unary(UnaryOp::Gelu, plus(node, node.input(0)?, 1)?)),
    many("com.microsoft.EmbedLayerNormalization", 1, EMBEDDING, |node| embed(node, false)),
    one("com.microsoft.FastGelu", 1, "", |node| node.unary(UnaryOp::GeluTanh, plus(node, node.input(0)?, 1)?)),
    one("com.microsoft.FusedConv", 1, CONV, |node| {
        let listed = node.floats("activation_params")?.unwrap_or_default();
        let parameters = Parameters { alpha: listed.first().copied(), beta: listed.get(1).copied(), gamma: None };
        activate(node, plus(node, window::conv(node, None)?, 3)?, parameters)
    }),
    one("com.microsoft.FusedGemm", 1, GEMM, |node| {
        let parameters = Parameters {
            alpha: node.float("activation_alpha")?,
            beta: node.float("activation_beta")?,
            gamma: node.float("activation_gamma")?,
        };
        activate(node, linear::gemm(node)?, parameters)
    }),
    one("com.microsoft.FusedMatMul", 1, "alpha transA transB transBatchA transBatchB", scaled_product),
    one("com.microsoft.Gelu", 1, "", |node| node.unary(UnaryOp::Gelu, node.input(0)?)),
    many("com.microsoft.QEmbedLayerNormalization", 1, "epsilon", |node| embed(node, true)),
    one("com.microsoft.QuickGelu", 1, "alpha", |node| node.swish(node.input(0)?, node.float_or("alpha", 1.702)?)),
    many("com.microsoft.SkipLayerNormalization", 1, "epsilon", |node| skip(node, Some(3), 4)),
    many("com.microsoft.SkipSimplifiedLayerNormalization", 1, "epsilon", |node| skip(node, None, 3)),
    one("com.microsoft.TransposeMatMul", 1, "alpha transA transB", scaled_product),
];

/// `x` plus the input at this position, if there is one.
pub fn plus(node: &Node, x: ValueId, position: usize) -> Result<ValueId> {
    node.optional(position).map_or(Ok(x), |term| node.add(x, node.cast(term, node.dtype(x))?))
}

/// The parameters of an activation, under the names that its own operator gives them. `Clip` has its bounds first.
struct Parameters {
    alpha: Option<f32>,
    beta: Option<f32>,
    gamma: Option<f32>,
}

fn activate(node: &Node, x: ValueId, parameters: Parameters) -> Result<ValueId> {
    let Some(name) = node.text("activation")? else { return Ok(x) };
    let needed = |given: Option<f32>| given.ok_or_else(|| invalid!("the activation {name} lacks a parameter"));
    let alpha = || needed(parameters.alpha);
    let beta = || needed(parameters.beta);
    match name {
        "Celu" => node.celu(x, alpha()?),
        "Clip" => node.clamp(x, alpha()?, beta()?),
        "Elu" => node.elu(x, alpha()?),
        "HardSigmoid" => node.hard_sigmoid(x, alpha()?, beta()?),
        "HardSwish" => node.unary(UnaryOp::HardSwish, x),
        "LeakyRelu" => node.prelu(x, alpha()?),
        "ParametricSoftplus" => node.parametric_softplus(x, alpha()?, beta()?),
        "Relu" => node.max(x, 0.0),
        "ScaledTanh" => node.scaled_tanh(x, alpha()?, beta()?),
        "Selu" => node.mul(node.elu(x, alpha()?)?, needed(parameters.gamma)?),
        "Sigmoid" => node.unary(UnaryOp::Sigmoid, x),
        "Softplus" => node.unary(UnaryOp::Softplus, x),
        "Softsign" => node.softsign(x),
        "Tanh" => node.unary(UnaryOp::Tanh, x),
        "ThresholdedRelu" => node.select(node.less(alpha()?, x)?, x, 0.0),
        _ => Err(unsupported!("the activation {name:?}")),
    }
}

fn scaled_product(node: &Node) -> Result<ValueId> {
    let a = oriented(node, node.input(0)?, "transBatchA", "transA")?;
    let b = oriented(node, node.input(1)?, "transBatchB", "transB")?;
    node.mul(node.matmul(a, b)?, node.float_or("alpha", 1.0)?)
}

/// With the attribute `batch_flag`, the rows of `x` are its first axis, before the batch. With `flag`, its matrices are
/// then transposed.
fn oriented(node: &Node, mut x: ValueId, batch_flag: &str, flag: &str) -> Result<ValueId> {
    if node.flag(batch_flag, false)? {
        let rank @ 3.. = node.known_rank(x)? else { return Err(invalid!("{} has no batch to transpose", node.ty(x))) };
        x = node.transpose(x, &Vec::from_iter((1..rank - 1).chain([0, rank - 1])))?;
    }
    if node.flag(flag, false)? { node.transpose_matrices(x) } else { Ok(x) }
}

fn epsilon(node: &Node) -> Result<f32> {
    node.float_or("epsilon", 1e-12)
}

fn normalize(node: &Node, x: ValueId, center: bool, scale: ValueId, offset: Option<ValueId>) -> Result<ValueId> {
    let mut normalize = Normalize::new(-1, epsilon(node)?);
    normalize.center = center;
    node.widened(x, |x| {
        let scaled = node.mul(node.apply(Op::Normalize(normalize), &[x])?, node.cast(scale, node.dtype(x))?)?;
        offset.map_or(Ok(scaled), |offset| node.add(scaled, node.cast(offset, node.dtype(x))?))
    })
}

/// Given the positions of the offset and the bias. The form that has no place for an offset does not subtract the mean.
fn skip(node: &Node, offset: Option<usize>, bias: usize) -> Result<Vec<ValueId>> {
    let sum = node.add(plus(node, node.input(0)?, bias)?, node.input(1)?)?;
    let y = normalize(node, sum, offset.is_some(), node.input(2)?, offset.and_then(|at| node.optional(at)))?;
    if !node.wants(1) && !node.wants(2) {
        return Ok(vec![y, sum, sum, sum]);
    }
    let wide = node.cast(sum, DType::F32)?;
    let [mut mean, mut variance] = node.moments(wide, node.list(&[-1]))?;
    if offset.is_none() {
        variance = node.reduce(Reduction::Mean, node.mul(wide, wide)?, node.list(&[-1]), true)?;
        mean = node.expand(node.scalar(DType::F32, 0.0)?, node.shape(mean)?)?;
    }
    Ok(vec![y, mean, node.inverse_deviation(variance, epsilon(node)?)?, sum])
}

/// The quantised form has no input of positions. Instead, it has a scale for each of five weights, and then their zero points.
fn embed(node: &Node, is_quantized: bool) -> Result<Vec<ValueId>> {
    let real = |x, weight: usize| if is_quantized { dequantized(node, x, [weight + 6, weight + 11]) } else { Ok(x) };
    let rows = |table, indices| real(node.gather(node.input(table)?, indices, 0)?, table);
    let ids = node.input(0)?;
    let positions = match node.optional(8) {
        Some(given) if !is_quantized => given,
        _ => node.iota(node.dim(ids, 1)?)?,
    };
    let mut sum = node.add(rows(2, ids)?, rows(3, positions)?)?;
    if let Some(segments) = node.optional(1) {
        sum = node.add(sum, rows(4, segments)?)?;
    }
    let lengths = match node.optional(7) {
        Some(mask) => {
            node.reduce(Reduction::Sum, node.cast(node.equal(mask, 1_i64)?, DType::I32)?, node.list(&[1]), false)?
        }
        None => node.expand(node.scalar(DType::I32, 0_i64)?, node.dim(ids, 0)?)?,
    };
    let offset = node.optional(6).map(|offset| real(offset, 6)).transpose()?;
    Ok(vec![normalize(node, sum, true, real(node.input(5)?, 5)?, offset)?, lengths, sum])
}
