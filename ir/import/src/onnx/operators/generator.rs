//! Operators that make a tensor from attributes, a shape or chance.

use std::f64::consts::TAU;

use oarlock_ir::{Constant, DType, Distribution, Op, Reduction, UnaryOp, ValueId};

use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::table::Strings::Understood;
use crate::onnx::table::{Operator, one};
use crate::onnx::tensor;

const CONSTANT: &str = "value sparse_value@11.. value_float@12.. value_floats@12.. value_int@12.. value_ints@12.. \
    value_string@12.. value_strings@12..";

pub const OPERATORS: &[Operator] = &[
    one("Bernoulli", 15, "dtype=TYPE seed", bernoulli),
    one("BlackmanWindow", 17, "output_datatype=TYPE periodic", |node| cosine_window(node, &[0.42, -0.5, 0.08])),
    one("Constant", 1, CONSTANT, constant).strings(Understood),
    one("ConstantOfShape", 9, "value", constant_of_shape),
    one("EyeLike", 9, "dtype=TYPE k", eye_like),
    one("HammingWindow", 17, "output_datatype=TYPE periodic alpha@29.. beta@29..", hamming_window),
    one("HannWindow", 17, "output_datatype=TYPE periodic", |node| cosine_window(node, &[0.5, -0.5])),
    one("Multinomial", 7, "dtype=6|7 sample_size seed", multinomial),
    one("RandomNormal", 1, "dtype=TYPE mean scale seed shape", |node| normal(node, from_attributes(node)?)),
    one("RandomNormalLike", 1, "dtype=TYPE mean scale seed", |node| normal(node, like_input(node)?)),
    one("RandomUniform", 1, "dtype=TYPE high low seed shape", |node| uniform(node, from_attributes(node)?)),
    one("RandomUniformLike", 1, "dtype=TYPE high low seed", |node| uniform(node, like_input(node)?)),
    one("Range", 11, "stash_type@27..=1", range),
];

fn constant(node: &Node) -> Result<ValueId> {
    let forms = [
        node.tensor("value")?,
        node.sparse_tensor("sparse_value")?,
        node.float("value_float")?.map(Constant::scalar),
        node.floats("value_floats")?.map(Constant::vector),
        node.int("value_int")?.map(Constant::scalar),
        node.ints("value_ints")?.map(Constant::vector),
        node.text("value_string")?
            .map(|text| tensor::strings(&[], &[text], node.importer.model.storage))
            .transpose()?,
        node.texts("value_strings")?
            .map(|texts| tensor::strings(&[texts.len()], &texts, node.importer.model.storage))
            .transpose()?,
    ];
    let mut given = forms.into_iter().flatten();
    match (given.next(), given.next()) {
        (Some(only), None) => Ok(node.constant(only)),
        _ => Err(invalid!("a constant needs exactly one value")),
    }
}

fn constant_of_shape(node: &Node) -> Result<ValueId> {
    let value = node.tensor("value")?.unwrap_or_else(|| Constant::scalar(0.0_f32));
    let value = Constant::from_bytes(value.dtype(), &[], value.bytes().unwrap_or_default())?;
    node.expand(node.constant(value), node.input(0)?)
}

fn eye_like(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let diagonal = node.diagonal(x, node.scalar(DType::I64, node.int_or("k", 0)?)?)?;
    node.cast(node.equal(diagonal.on_diagonal, diagonal.columns)?, node.element_type("dtype")?.unwrap_or(node.dtype(x)))
}

fn range(node: &Node) -> Result<ValueId> {
    let limit = node.widen(node.input(1)?)?;
    let step = node.widen(node.input(2)?)?;
    node.widened(node.input(0)?, |start| node.apply(Op::Range, &[start, limit, step]))
}

fn hamming_window(node: &Node) -> Result<ValueId> {
    let (alpha, beta) = if node.since(29) { (0.54, 0.46) } else { (25.0 / 46.0, 21.0 / 46.0) };
    let alpha = node.float_or("alpha", alpha)?;
    let beta = node.float_or("beta", beta)?;
    cosine_window(node, &[alpha.into(), (-beta).into()])
}

/// The sum over `k` of `weights[k] * cos(2 pi k n / period)`.
fn cosine_window(node: &Node, weights: &[f64]) -> Result<ValueId> {
    let size = node.single(node.input(0)?)?;
    let period = node.sub(node.cast(size, DType::F64)?, if node.flag("periodic", true)? { 0.0 } else { 1.0 })?;
    let angles = node.mul(node.cast(node.iota(size)?, DType::F64)?, node.div(TAU, period)?)?;
    let mut sum = node.scalar(DType::F64, weights[0])?;
    for (multiple, &weight) in weights.iter().enumerate().skip(1) {
        sum = node.add(sum, node.mul(node.unary(UnaryOp::Cos, node.mul(angles, multiple as f64)?)?, weight)?)?;
    }
    node.cast(sum, node.element_type("output_datatype")?.unwrap_or(DType::F32))
}

/// The shape and the element type of random values.
struct Wanted {
    shape: ValueId,
    dtype: DType,
}

fn from_attributes(node: &Node) -> Result<Wanted> {
    let shape = node.list(node.required("shape", Node::ints)?);
    Ok(Wanted { shape, dtype: node.element_type("dtype")?.unwrap_or(DType::F32) })
}

fn like_input(node: &Node) -> Result<Wanted> {
    let x = node.input(0)?;
    Ok(Wanted { shape: node.shape(x)?, dtype: node.element_type("dtype")?.unwrap_or(node.dtype(x)) })
}

fn seed(node: &Node) -> Result<u32> {
    Ok(node.float_or("seed", 0.0)?.to_bits())
}

fn scale_and_shift(node: &Node, mut x: ValueId, scale: f32, shift: f32, dtype: DType) -> Result<ValueId> {
    if scale != 1.0 {
        x = node.mul(x, scale)?;
    }
    if shift != 0.0 {
        x = node.add(x, shift)?;
    }
    node.cast(x, dtype)
}

fn normal(node: &Node, wanted: Wanted) -> Result<ValueId> {
    let standard = node.random(Distribution::Normal, wanted.shape, seed(node)?)?;
    scale_and_shift(node, standard, node.float_or("scale", 1.0)?, node.float_or("mean", 0.0)?, wanted.dtype)
}

fn uniform(node: &Node, wanted: Wanted) -> Result<ValueId> {
    let low = node.float_or("low", 0.0)?;
    let high = node.float_or("high", 1.0)?;
    scale_and_shift(node, node.random(Distribution::Uniform, wanted.shape, seed(node)?)?, high - low, low, wanted.dtype)
}

fn bernoulli(node: &Node) -> Result<ValueId> {
    let wanted = like_input(node)?;
    let drawn = node.random(Distribution::Uniform, wanted.shape, seed(node)?)?;
    node.cast(node.less(drawn, node.cast(node.input(0)?, DType::F32)?)?, wanted.dtype)
}

/// A sample is the number of classes whose running sum of probabilities it has passed.
fn multinomial(node: &Node) -> Result<ValueId> {
    let x = node.cast(node.input(0)?, DType::F64)?;
    let last_axis = node.list(&[-1]);
    let shares = node.apply(Op::Softmax { axis: -1, log: false }, &[x])?;
    let sums = node.apply(Op::CumSum { exclusive: false, reverse: false }, &[shares, last_axis])?;
    let shape = node.concat(&[node.dims(x, 0, -1)?, node.list(&[node.int_or("sample_size", 1)?, 1])], 0)?;
    let drawn = node.cast(node.random(Distribution::Uniform, shape, seed(node)?)?, DType::F64)?;
    let passed = node.less_or_equal(node.unsqueeze(node.slice(sums, -1, 0_i64, -1_i64)?, &[-2])?, drawn)?;
    node.reduce(Reduction::Sum, node.cast(passed, node.element_type("dtype")?.unwrap_or(DType::I32))?, last_axis, false)
}
