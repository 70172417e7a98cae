//! Arithmetic, logic, comparisons and casts.

use std::f64::consts::{LN_2, LN_10};

use oarlock_ir::{BinaryOp, DType, Op, UnaryOp, ValueId};

use crate::error::Result;
use crate::paddle::node::Node;
use crate::paddle::table::{Row, one};

pub const ROWS: &[Row] = &[
    one("abs", "", |node| unary(node, UnaryOp::Abs)),
    one("acos", "", |node| unary(node, UnaryOp::Acos)),
    one("acosh", "", |node| unary(node, UnaryOp::Acosh)),
    one("add", "", |node| arithmetic(node, BinaryOp::Add, BinaryOp::Or)),
    one("add_n", "", |node| {
        let terms = node.inputs(0)?;
        terms[1..].iter().try_fold(terms[0], |sum, &term| node.add(sum, term))
    }),
    one("asin", "", |node| unary(node, UnaryOp::Asin)),
    one("asinh", "", |node| unary(node, UnaryOp::Asinh)),
    one("atan", "", |node| unary(node, UnaryOp::Atan)),
    one("atanh", "", |node| unary(node, UnaryOp::Atanh)),
    one("bitwise_and", "", |node| binary(node, BinaryOp::And)),
    one("bitwise_not", "", |node| unary(node, UnaryOp::Not)),
    one("bitwise_or", "", |node| binary(node, BinaryOp::Or)),
    one("bitwise_xor", "", |node| binary(node, BinaryOp::Xor)),
    one("cast", "dtype", |node| node.promoted(0)),
    one("ceil", "", |node| whole(node, |x| node.unary(UnaryOp::Ceil, x))),
    one("clip", "", |node| {
        let x = node.input(0)?;
        node.clamp(x, bound(node, 1, node.dtype(x))?, bound(node, 2, node.dtype(x))?)
    }),
    one("cos", "", |node| unary(node, UnaryOp::Cos)),
    one("cosh", "", |node| unary(node, UnaryOp::Cosh)),
    one("divide", "", |node| binary(node, BinaryOp::Div)),
    one("elementwise_pow", "", |node| binary(node, BinaryOp::Pow)),
    one("equal", "", equal),
    one("erf", "", |node| unary(node, UnaryOp::Erf)),
    one("exp", "", |node| unary(node, UnaryOp::Exp)),
    one("expm1", "", |node| node.exp_minus_one(node.promoted(0)?)),
    one("floor", "", |node| whole(node, |x| node.unary(UnaryOp::Floor, x))),
    one("floor_divide", "", floor_divide),
    one("fmax", "", |node| ignoring_nan(node, BinaryOp::Max)),
    one("fmin", "", |node| ignoring_nan(node, BinaryOp::Min)),
    one("greater_equal", "", |node| node.less_or_equal(ordered(node, 1)?, ordered(node, 0)?)),
    one("greater_than", "", |node| node.less(ordered(node, 1)?, ordered(node, 0)?)),
    one("increment", "value", |node| node.add(node.input(0)?, node.float("value")?)),
    one("isfinite", "", |node| node.less(magnitude(node)?, f64::INFINITY)),
    one("isinf", "", |node| node.equal(magnitude(node)?, f64::INFINITY)),
    one("isnan", "", |node| node.unary(UnaryOp::IsNan, magnitude(node)?)),
    one("lerp", "", |node| {
        node.add(node.input(0)?, node.mul(node.input(2)?, node.sub(node.input(1)?, node.input(0)?)?)?)
    }),
    one("less_equal", "", |node| node.less_or_equal(ordered(node, 0)?, ordered(node, 1)?)),
    one("less_than", "", |node| node.less(ordered(node, 0)?, ordered(node, 1)?)),
    one("log", "", |node| unary(node, UnaryOp::Log)),
    one("log10", "", |node| node.div(unary(node, UnaryOp::Log)?, LN_10)),
    one("log1p", "", |node| node.log_of_one_plus(node.promoted(0)?)),
    one("log2", "", |node| node.div(unary(node, UnaryOp::Log)?, LN_2)),
    one("logical_and", "", |node| binary(node, BinaryOp::And)),
    one("logical_not", "", |node| unary(node, UnaryOp::Not)),
    one("logical_or", "", |node| binary(node, BinaryOp::Or)),
    one("logical_xor", "", |node| binary(node, BinaryOp::Xor)),
    one("masked_fill", "", |node| node.select(node.input(1)?, node.promoted(2)?, node.input(0)?)),
    one("maximum", "", |node| binary(node, BinaryOp::Max)),
    one("minimum", "", |node| binary(node, BinaryOp::Min)),
    one("multiply", "", |node| arithmetic(node, BinaryOp::Mul, BinaryOp::And)),
    one("not_equal", "", |node| node.unary(UnaryOp::Not, equal(node)?)),
    one("pow", "y", |node| node.pow(node.promoted(0)?, node.float("y")?)),
    one("reciprocal", "", |node| unary(node, UnaryOp::Reciprocal)),
    one("remainder", "", remainder),
    one("round", "decimals=0", |node| whole(node, |x| node.unary(UnaryOp::Round, x))),
    one("rsqrt", "", |node| node.unary(UnaryOp::Reciprocal, unary(node, UnaryOp::Sqrt)?)),
    one("scale", "bias bias_after_scale", scale),
    one("sign", "", |node| unary(node, UnaryOp::Sign)),
    one("sin", "", |node| unary(node, UnaryOp::Sin)),
    one("sinh", "", |node| unary(node, UnaryOp::Sinh)),
    one("sqrt", "", |node| unary(node, UnaryOp::Sqrt)),
    one("square", "", |node| node.mul(node.input(0)?, node.input(0)?)),
    one("subtract", "", |node| binary(node, BinaryOp::Sub)),
    one("tan", "", |node| unary(node, UnaryOp::Tan)),
    one("tanh", "", |node| unary(node, UnaryOp::Tanh)),
    one("trunc", "", |node| {
        whole(node, |x| node.select(node.less(x, 0.0)?, node.unary(UnaryOp::Ceil, x)?, node.unary(UnaryOp::Floor, x)?))
    }),
    one("where", "", |node| node.forward(Op::Select, 3)),
];

pub fn unary(node: &Node, op: UnaryOp) -> Result<ValueId> {
    node.unary(op, node.promoted(0)?)
}

fn binary(node: &Node, op: BinaryOp) -> Result<ValueId> {
    node.apply(Op::Binary(op), &[node.promoted(0)?, node.promoted(1)?])
}

fn arithmetic(node: &Node, op: BinaryOp, on_flags: BinaryOp) -> Result<ValueId> {
    binary(node, if node.result_dtype()? == DType::Bool { on_flags } else { op })
}

fn equal(node: &Node) -> Result<ValueId> {
    node.forward(Op::Binary(BinaryOp::Equal), 2)
}

/// An operand in a type that has an order.
fn ordered(node: &Node, position: usize) -> Result<ValueId> {
    let x = node.input(position)?;
    if node.dtype(x) == DType::Bool { node.cast(x, DType::U8) } else { Ok(x) }
}

/// Rounds the operand, unless it is whole already.
fn whole(node: &Node, round: impl FnOnce(ValueId) -> Result<ValueId>) -> Result<ValueId> {
    let x = node.promoted(0)?;
    if node.dtype(x).is_float() { round(x) } else { Ok(x) }
}

fn magnitude(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    node.unary(UnaryOp::Abs, if node.dtype(x).is_float() { x } else { node.cast(x, DType::F32)? })
}

/// A bound that is left out is saved as the largest float, and must not wrap around in an integer type.
fn bound(node: &Node, position: usize, dtype: DType) -> Result<ValueId> {
    if dtype.is_float() {
        node.single_input(position, dtype)
    } else {
        node.single(node.cast(node.input(position)?, dtype)?)
    }
}

fn ignoring_nan(node: &Node, op: BinaryOp) -> Result<ValueId> {
    let a = node.input(0)?;
    let b = node.input(1)?;
    let plain = binary(node, op)?;
    node.select(node.equal(a, a)?, node.select(node.equal(b, b)?, plain, a)?, b)
}

/// On integers this is made only of what counts as shape arithmetic.
fn floor_divide(node: &Node) -> Result<ValueId> {
    let a = node.promoted(0)?;
    let b = node.promoted(1)?;
    if node.dtype(a).is_float() {
        // The rounded quotient of `a` itself could reach the next whole number.
        return node.unary(UnaryOp::Round, node.div(node.sub(a, node.modulo(a, b)?)?, b)?);
    }
    let quotient = node.div(a, b)?;
    let rest = node.sub(a, node.mul(quotient, b)?)?;
    let opposite = |low, high| node.and(node.less(low, 0_i64)?, node.less(0_i64, high)?);
    node.select(node.or(opposite(rest, b)?, opposite(b, rest)?)?, node.sub(quotient, 1_i64)?, quotient)
}

fn remainder(node: &Node) -> Result<ValueId> {
    let a = node.promoted(0)?;
    let b = node.promoted(1)?;
    let may_be_a_size = node.dtype(a).is_integer() && node.fact(a).elements().is_some();
    if may_be_a_size { node.sub(a, node.mul(floor_divide(node)?, b)?) } else { node.modulo(a, b) }
}

/// The factor and the bias are both rounded to the operand's type first, even to an integer one.
fn scale(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let factor = node.single_input(1, node.dtype(x))?;
    let bias = node.number("bias")?;
    let is_one = node.fact(factor).scalar().is_some_and(|factor| factor.to_f64() == 1.0);
    let scaled = |x| if is_one { Ok(x) } else { node.mul(x, factor) };
    let shifted = |x| if bias.to_f64() == 0.0 { Ok(x) } else { node.add(x, node.scalar(node.dtype(x), bias)?) };
    if node.flag("bias_after_scale")? { shifted(scaled(x)?) } else { scaled(shifted(x)?) }
}
