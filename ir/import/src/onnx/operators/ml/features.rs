//! The operators that scale, fill in and pick numeric features.

use oarlock_ir::{DType, Op, Reduction, UnaryOp, ValueId};

use super::vector;
use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::table::Strings::Moved;
use crate::onnx::table::{Operator, one};

const IMPUTER: &str = "imputed_value_floats (only for floats) imputed_value_int64s (only for integers) \
    replaced_value_float (only for floats) replaced_value_int64 (only for integers)";

pub const OPERATORS: &[Operator] = &[
    one("ai.onnx.ml.ArrayFeatureExtractor", 1, "", extract).strings(Moved(&[0])),
    one("ai.onnx.ml.Binarizer", 1, "threshold", binarize),
    one("ai.onnx.ml.FeatureVectorizer", 1, "inputdimensions", join),
    one("ai.onnx.ml.Imputer", 1, IMPUTER, impute),
    one("ai.onnx.ml.Normalizer", 1, "norm=MAX|L1|L2", normalize),
    one("ai.onnx.ml.Scaler", 1, "offset scale", scale),
];

/// `x`, with a vector made into a matrix of one row.
fn at_least_matrix(node: &Node, x: ValueId) -> Result<ValueId> {
    if node.known_rank(x)? == 1 { node.unsqueeze(x, &[0]) } else { Ok(x) }
}

fn extract(node: &Node) -> Result<ValueId> {
    node.gather(at_least_matrix(node, node.input(0)?)?, node.flat(node.input(1)?)?, -1)
}

fn binarize(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let compared = if node.dtype(x).is_float() { x } else { node.cast(x, DType::F64)? };
    node.cast(node.less(node.float_or("threshold", 0.0)?, compared)?, node.dtype(x))
}

/// Each input's rows side by side, cut or filled up with zeros to its stated length.
fn join(node: &Node) -> Result<ValueId> {
    let inputs = node.inputs_from(0)?;
    let lengths = node.required("inputdimensions", Node::sizes)?;
    if lengths.len() != inputs.len() {
        return Err(invalid!("it has {} inputdimensions for {} inputs", lengths.len(), inputs.len()));
    }
    let mut parts = Vec::new();
    for (x, length) in inputs.into_iter().zip(lengths) {
        // A rank that is not known is not asked for, as each input's would multiply the alternatives.
        let is_vector = node.equal(node.shape(node.shape(x)?)?, 1_i64)?;
        let leading = node.slice(node.list(&[1]), 0, 0_i64, node.cast(is_vector, DType::I64)?)?;
        let rows = node.apply(Op::Flatten { axis: 1 }, &[node.reshape_to(x, &[leading, node.shape(x)?])?])?;
        let rows = node.cast(rows, DType::F32)?;
        parts.push(match node.known_dim(rows, 1) {
            Some(given) if given == length => rows,
            _ => node.pad_end(rows, 1, node.sub(length as i64, node.dim(rows, 1)?)?, 0.0)?,
        });
    }
    node.concat(&parts, 1)
}

/// Constants that go with the features of `x`: one for all, or one for each.
fn per_feature(node: &Node, x: ValueId, constants: ValueId) -> Result<ValueId> {
    let constants = node.cast(constants, node.dtype(x))?;
    match node.known_dim(constants, 0) {
        Some(1) => node.single(constants),
        // Broadcasting must not stretch a single feature.
        _ => node.reshape(constants, node.dim(x, -1)?),
    }
}

fn impute(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let (is_missing, stand_ins) = if node.dtype(x).is_float() {
        let replaced = node.float_or("replaced_value_float", 0.0)?;
        let is_missing = if replaced.is_nan() { node.unary(UnaryOp::IsNan, x)? } else { node.equal(x, replaced)? };
        (is_missing, vector(node, node.required("imputed_value_floats", Node::floats)?))
    } else {
        let is_missing = node.equal(x, node.int_or("replaced_value_int64", 0)?)?;
        (is_missing, node.list(node.required("imputed_value_int64s", Node::ints)?))
    };
    node.select(is_missing, per_feature(node, x, stand_ins)?, x)
}

/// Divides each row by its norm, unless that is 0. The norm `MAX` is the greatest element, with its sign.
fn normalize(node: &Node) -> Result<ValueId> {
    let x = node.cast(node.input(0)?, DType::F32)?;
    let over_rows = |reduction, terms| node.reduce(reduction, terms, node.list(&[-1]), true);
    let norms = match node.text("norm")? {
        Some("L1") => over_rows(Reduction::Sum, node.unary(UnaryOp::Abs, x)?)?,
        Some("L2") => node.unary(UnaryOp::Sqrt, over_rows(Reduction::Sum, node.mul(x, x)?)?)?,
        _ => over_rows(Reduction::Max, x)?,
    };
    node.div(x, node.select(node.equal(norms, 0.0)?, 1.0, norms)?)
}

fn scale(node: &Node) -> Result<ValueId> {
    let mut x = node.input(0)?;
    if node.dtype(x) != DType::F64 {
        x = node.cast(x, DType::F32)?;
    }
    let constants = |name, default| match node.floats(name)?.unwrap_or_default() {
        [] => node.scalar(node.dtype(x), default),
        numbers => per_feature(node, x, vector(node, numbers)),
    };
    node.cast(node.mul(node.sub(x, constants("offset", 0.0)?)?, constants("scale", 1.0)?)?, DType::F32)
}
