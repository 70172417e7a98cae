//! Activations, normalisations and products with their neighbours fused in.

use oarlock_ir::{DType, Normalize, Op, Reduction, UnaryOp, ValueId};

use super::quantized::dequantized;
use crate::error::{Result, invalid, unsupported};
use crate::onnx::node::Node;
use crate::onnx::operators::{linear, window};
use crate::onnx::table::{Operator, many, one};

const CONV: &str = "activation=Relu|Tanh|Sigmoid|LeakyRelu|HardSigmoid|Clip activation_params \
    auto_pad=NOTSET|SAME_UPPER|SAME_LOWER|VALID| dilations group kernel_shape pads strides";
const GEMM: &str =
    "activation=Relu|Tanh|Sigmoid|LeakyRelu|HardSigmoid activation_alpha activation_beta alpha beta transA transB";

pub const OPERATORS: &[Operator] = &[
    one("com.microsoft.BiasGelu", 1, "", |node| node.unary(UnaryOp::Gelu, plus(node, node.input(0)?, 1)?)),
    many("com.microsoft.EmbedLayerNormalization", 1, "epsilon mask_index_type=0|1", |node| embed(node, false)),
    one("com.microsoft.FastGelu", 1, "", |node| node.unary(UnaryOp::GeluTanh, plus(node, node.input(0)?, 1)?)),
    one("com.microsoft.FusedConv", 1, CONV, |node| {
        activate(node, plus(node, window::conv(node, None)?, 3)?, node.floats("activation_params")?.unwrap_or_default())
    }),
    one("com.microsoft.FusedGemm", 1, GEMM, |node| {
        let parameters =
            Vec::from_iter(node.float("activation_alpha")?.into_iter().chain(node.float("activation_beta")?));
        activate(node, linear::gemm(node)?, &parameters)
    }),
    one("com.microsoft.FusedMatMul", 1, "alpha transA transB transBatchA=0 transBatchB=0", |node| {
        node.mul(node.matmul(oriented(node, 0, "transA")?, oriented(node, 1, "transB")?)?, node.float_or("alpha", 1.0)?)
    }),
    one("com.microsoft.Gelu", 1, "", |node| node.unary(UnaryOp::Gelu, node.input(0)?)),
    many("com.microsoft.QEmbedLayerNormalization", 1, "epsilon", |node| embed(node, true)),
    one("com.microsoft.QuickGelu", 1, "alpha", |node| node.swish(node.input(0)?, node.float_or("alpha", 1.702)?)),
    many("com.microsoft.SkipLayerNormalization", 1, "epsilon", |node| skip(node, Some(3), 4)),
    many("com.microsoft.SkipSimplifiedLayerNormalization", 1, "epsilon", |node| skip(node, None, 3)),
];

/// `x` plus the input at this position, if there is one.
pub fn plus(node: &Node, x: ValueId, position: usize) -> Result<ValueId> {
    node.optional(position).map_or(Ok(x), |term| node.add(x, node.cast(term, node.dtype(x))?))
}

fn activate(node: &Node, x: ValueId, parameters: &[f32]) -> Result<ValueId> {
    match (node.text("activation")?, parameters) {
        (None, _) => Ok(x),
        (Some("Relu"), _) => node.max(x, 0.0),
        (Some("Tanh"), _) => node.unary(UnaryOp::Tanh, x),
        (Some("Sigmoid"), _) => node.unary(UnaryOp::Sigmoid, x),
        (Some("LeakyRelu"), &[slope]) => node.prelu(x, slope),
        (Some("HardSigmoid"), &[slope, offset]) => node.hard_sigmoid(x, slope, offset),
        (Some("Clip"), &[low, high]) => node.clamp(x, low, high),
        (Some(name), _) => Err(invalid!("the activation {name} cannot take {} parameters", parameters.len())),
    }
}

fn oriented(node: &Node, position: usize, flag: &str) -> Result<ValueId> {
    let x = node.input(position)?;
    if node.flag(flag, false)? { node.transpose_matrices(x) } else { Ok(x) }
}

fn normalize(node: &Node, x: ValueId, center: bool, scale: ValueId, offset: Option<ValueId>) -> Result<ValueId> {
    let mut normalize = Normalize::new(-1, node.float_or("epsilon", 1e-12)?);
    normalize.center = center;
    node.widened(x, |x| {
        let scaled = node.mul(node.apply(Op::Normalize(normalize), &[x])?, node.cast(scale, node.dtype(x))?)?;
        offset.map_or(Ok(scaled), |offset| node.add(scaled, node.cast(offset, node.dtype(x))?))
    })
}

/// Given the positions of the offset and the bias. The form that has no place for an offset does not subtract the mean.
fn skip(node: &Node, offset: Option<usize>, bias: usize) -> Result<Vec<ValueId>> {
    if node.wants(1) || node.wants(2) {
        return Err(unsupported!("the outputs mean and inv_std_var, which only training needs"));
    }
    let sum = node.add(plus(node, node.input(0)?, bias)?, node.input(1)?)?;
    let y = normalize(node, sum, offset.is_some(), node.input(2)?, offset.and_then(|at| node.optional(at)))?;
    Ok(vec![y, sum, sum, sum])
}

/// The quantised form has no input of positions. Instead, it has a scale for each of five weights, and then their zero points.
fn embed(node: &Node, is_quantized: bool) -> Result<Vec<ValueId>> {
    let real = |x, weight: usize| if is_quantized { dequantized(node, x, [weight + 6, weight + 11]) } else { Ok(x) };
    let rows = |table, indices| real(node.gather(node.input(table)?, indices, 0)?, table);
    let ids = node.input(0)?;
    let positions = node.optional(8).filter(|_| !is_quantized).map_or_else(|| node.iota(node.dim(ids, 1)?), Ok)?;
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
