//! What classifiers and regressors do with their raw scores, which are a matrix with a row for each sample.

use oarlock_ir::{Op, Reduction, UnaryOp, ValueId};

use crate::error::Result;
use crate::onnx::node::Node;

/// The attribute `post_transform`.
#[derive(Clone, Copy, PartialEq)]
pub enum Transform {
    None,
    Softmax,
    Logistic,
    /// A softmax in which a score of zero stays zero.
    SoftmaxZero,
    Probit,
}

/// What the one score of a classifier of two classes stands for.
#[derive(Clone, Copy, PartialEq)]
pub enum Single {
    /// The second class's probability, so the first has the rest.
    Probability,
    /// The second class's margin, so the first has the opposite.
    Margin,
}

impl Transform {
    /// In the order of their numbers in `TreeEnsemble`.
    pub const ALL: [Self; 5] = [Self::None, Self::Softmax, Self::Logistic, Self::SoftmaxZero, Self::Probit];

    fn name(self) -> &'static str {
        match self {
            Self::None => "NONE",
            Self::Softmax => "SOFTMAX",
            Self::Logistic => "LOGISTIC",
            Self::SoftmaxZero => "SOFTMAX_ZERO",
            Self::Probit => "PROBIT",
        }
    }

    pub fn read(node: &Node) -> Result<Self> {
        Ok(node.choice("post_transform", &Self::ALL, Self::name)?.unwrap_or(Self::None))
    }

    /// Transforms so many scores for each sample. ONNX Runtime leaves a lone score as it is, except for a probit.
    pub fn apply(self, node: &Node, scores: ValueId, count: usize) -> Result<ValueId> {
        match self {
            Self::Probit => probit(node, scores),
            Self::Logistic if count > 1 => node.unary(UnaryOp::Sigmoid, scores),
            Self::Softmax if count > 1 => node.apply(Op::Softmax { axis: -1, log: false }, &[scores]),
            Self::SoftmaxZero if count > 1 => softmax_of_nonzeros(node, scores),
            _ => Ok(scores),
        }
    }

    /// The scores of two classes, from a column that has the second's. ONNX Runtime takes no softmax of these.
    pub fn apply_to_single(self, node: &Node, score: ValueId, meaning: Single) -> Result<ValueId> {
        let is_margin = meaning == Single::Margin || self == Self::Logistic;
        let other = if is_margin { node.unary(UnaryOp::Neg, score)? } else { node.sub(1.0, score)? };
        let both = node.concat(&[other, score], 1)?;
        if matches!(self, Self::Logistic | Self::Probit) { self.apply(node, both, 2) } else { Ok(both) }
    }
}

/// The position of each row's first highest score.
pub fn best(node: &Node, scores: ValueId) -> Result<ValueId> {
    node.apply(Op::ArgReduce { axis: 1, largest: true, keep_axis: false, last: false }, &[scores])
}

/// Whether each score of a column is above a threshold, as a vector.
pub fn exceeds(node: &Node, column: ValueId, threshold: f64) -> Result<ValueId> {
    node.less(threshold, node.squeeze(column, &[1])?)
}

fn softmax_of_nonzeros(node: &Node, scores: ValueId) -> Result<ValueId> {
    /// ONNX Runtime counts a score as zero up to this size.
    const NEGLIGIBLE: f32 = 1e-7;
    let last = node.list(&[-1]);
    let powers = node.unary(UnaryOp::Exp, node.sub(scores, node.reduce(Reduction::Max, scores, last, true)?)?)?;
    let powers = node.select(node.less(NEGLIGIBLE, node.unary(UnaryOp::Abs, scores)?)?, powers, 0.0)?;
    node.div(powers, node.reduce(Reduction::Sum, powers, last, true)?)
}

/// `sqrt(2) erfinv(2 p - 1)`, by Winitzki's approximation of that inverse. It is good to about three digits, and is the one that
/// ONNX Runtime uses.
fn probit(node: &Node, p: ValueId) -> Result<ValueId> {
    const WINITZKI: f64 = 0.147;
    let x = node.sub(node.mul(p, 2.0)?, 1.0)?;
    let log = node.unary(UnaryOp::Log, node.mul(node.sub(1.0, x)?, node.add(x, 1.0)?)?)?;
    let middle = node.add(node.mul(log, 0.5)?, 2.0 / (std::f64::consts::PI * WINITZKI))?;
    let root = node.unary(UnaryOp::Sqrt, node.sub(node.mul(middle, middle)?, node.div(log, WINITZKI)?)?)?;
    let size = node.unary(UnaryOp::Sqrt, node.mul(node.sub(root, middle)?, 2.0)?)?;
    node.mul(size, node.unary(UnaryOp::Sign, x)?)
}
