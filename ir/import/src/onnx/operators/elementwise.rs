//! Arithmetic, logic, comparisons and casts.

use oarlock_ir::{BinaryOp, DType, Op, Text, UnaryOp, ValueId};

use super::strings;
use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::table::Strings::{Moved, Understood};
use crate::onnx::table::{Operator, one};

const BROADCAST: &str = "axis@..7 broadcast@..7 (operands always broadcast)";
const CAST: &str = "to=TYPE saturate@19.. (only to floats of 8 bits or fewer) round_mode@24.. (only to e8m0)";
const CAST_LIKE: &str = "saturate@19.. (only to floats of 8 bits or fewer) round_mode@24.. (only to e8m0)";

pub const OPERATORS: &[Operator] = &[
    one("Abs", 1, "", |node| unary(node, UnaryOp::Abs)),
    one("Acos", 7, "", |node| unary(node, UnaryOp::Acos)),
    one("Acosh", 9, "", |node| unary(node, UnaryOp::Acosh)),
    one("Add", 1, BROADCAST, |node| binary(node, BinaryOp::Add)),
    one("And", 1, BROADCAST, |node| binary(node, BinaryOp::And)),
    one("Asin", 7, "", |node| unary(node, UnaryOp::Asin)),
    one("Asinh", 9, "", |node| unary(node, UnaryOp::Asinh)),
    one("Atan", 7, "", |node| unary(node, UnaryOp::Atan)),
    one("Atanh", 9, "", |node| unary(node, UnaryOp::Atanh)),
    one("BitCast", 26, "to=TYPE", bit_cast),
    one("BitShift", 11, "direction=LEFT|RIGHT", bit_shift),
    one("BitwiseAnd", 18, "", |node| binary(node, BinaryOp::And)),
    one("BitwiseNot", 18, "", |node| unary(node, UnaryOp::Not)),
    one("BitwiseOr", 18, "", |node| binary(node, BinaryOp::Or)),
    one("BitwiseXor", 18, "", |node| binary(node, BinaryOp::Xor)),
    one("Cast", 1, CAST, |node| cast(node, node.input(0)?, node.required("to", Node::element_type)?))
        .strings(Understood),
    one("CastLike", 15, CAST_LIKE, |node| cast(node, node.input(0)?, node.dtype(node.input(1)?))).strings(Understood),
    one("Ceil", 1, "", |node| unary(node, UnaryOp::Ceil)),
    one("Clip", 1, "min@..11 max@..11", clip),
    one("Cos", 7, "", |node| unary(node, UnaryOp::Cos)),
    one("Cosh", 9, "", |node| unary(node, UnaryOp::Cosh)),
    one("Div", 1, BROADCAST, |node| binary(node, BinaryOp::Div)),
    one("Equal", 1, BROADCAST, equal).strings(Understood),
    one("Erf", 9, "", erf),
    one("Exp", 1, "", |node| unary(node, UnaryOp::Exp)),
    one("Expm1", 29, "", |node| node.exp_minus_one(node.input(0)?)),
    one("Floor", 1, "", |node| unary(node, UnaryOp::Floor)),
    one("Greater", 1, BROADCAST, |node| node.less(second(node)?, node.input(0)?)),
    one("GreaterOrEqual", 12, "", |node| node.less_or_equal(node.input(1)?, node.input(0)?)),
    one("IsInf", 10, "detect_negative detect_positive", is_infinite),
    one("IsNaN", 9, "", |node| unary(node, UnaryOp::IsNan)),
    one("Less", 1, BROADCAST, |node| binary(node, BinaryOp::Less)),
    one("LessOrEqual", 12, "", |node| binary(node, BinaryOp::LessOrEqual)),
    one("Log", 1, "", |node| unary(node, UnaryOp::Log)),
    one("Log1p", 29, "", |node| node.log_of_one_plus(node.input(0)?)),
    one("Max", 1, "", |node| fold(node, BinaryOp::Max)),
    one("Mean", 1, "", |node| node.div(fold(node, BinaryOp::Add)?, node.inputs.len() as i64)),
    one("Min", 1, "", |node| fold(node, BinaryOp::Min)),
    one("Mod", 10, "fmod=0|1", |node| {
        binary(node, if node.flag("fmod", false)? { BinaryOp::Rem } else { BinaryOp::Mod })
    }),
    one("Mul", 1, BROADCAST, |node| binary(node, BinaryOp::Mul)),
    one("Neg", 1, "", |node| unary(node, UnaryOp::Neg)),
    one("Not", 1, "", |node| unary(node, UnaryOp::Not)),
    one("Or", 1, BROADCAST, |node| binary(node, BinaryOp::Or)),
    one("Pow", 1, BROADCAST, |node| binary(node, BinaryOp::Pow)),
    one("Reciprocal", 1, "", |node| unary(node, UnaryOp::Reciprocal)),
    one("Round", 11, "", |node| unary(node, UnaryOp::Round)),
    one("Sign", 9, "", |node| unary(node, UnaryOp::Sign)),
    one("Sin", 7, "", |node| unary(node, UnaryOp::Sin)),
    one("Sinh", 9, "", |node| unary(node, UnaryOp::Sinh)),
    one("Sqrt", 1, "", |node| unary(node, UnaryOp::Sqrt)),
    one("Sub", 1, BROADCAST, |node| binary(node, BinaryOp::Sub)),
    one("Sum", 1, "", |node| fold(node, BinaryOp::Add)),
    one("Tan", 7, "", |node| unary(node, UnaryOp::Tan)),
    one("Where", 9, "", |node| node.forward(Op::Select, 3)).strings(Moved(&[1, 2])),
    one("Xor", 1, BROADCAST, |node| binary(node, BinaryOp::Xor)),
];

pub fn unary(node: &Node, op: UnaryOp) -> Result<ValueId> {
    node.unary(op, node.input(0)?)
}

/// Before opset 13, it takes integers too.
fn erf(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let dtype = node.dtype(node.input(0)?);
    node.cast(node.unary(UnaryOp::Erf, if dtype.is_integer() { node.cast(x, DType::F64)? } else { x })?, dtype)
}

fn binary(node: &Node, op: BinaryOp) -> Result<ValueId> {
    node.apply(Op::Binary(op), &[node.input(0)?, second(node)?])
}

/// Before opset 7, the second operand's axes could be matched with the first's from `axis` on, rather than with its last.
fn second(node: &Node) -> Result<ValueId> {
    let a = node.input(0)?;
    let b = node.input(1)?;
    let Some(axis) = node.int("axis")? else { return Ok(b) };
    if node.ty(b).element_count() == Some(1) {
        return Ok(b);
    }
    let rank = node.known_rank(a)?;
    let end = node.known_axis(a, axis)? + node.known_rank(b)?;
    let later =
        rank.checked_sub(end).ok_or_else(|| invalid!("{} does not fit {} at axis {axis}", node.ty(b), node.ty(a)))?;
    node.unsqueeze(b, &Vec::from_iter(-(later as i64)..0))
}

fn fold(node: &Node, op: BinaryOp) -> Result<ValueId> {
    node.inputs_from(1)?.into_iter().try_fold(node.input(0)?, |all, next| node.apply(Op::Binary(op), &[all, next]))
}

fn equal(node: &Node) -> Result<ValueId> {
    if node.dtype(node.input(0)?).is_text() { strings::equal(node) } else { binary(node, BinaryOp::Equal) }
}

/// A `bool` is the byte 0 or 1.
fn bit_cast(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let to = node.required("to", Node::element_type)?;
    let stored = |dtype| if dtype == DType::Bool { DType::U8 } else { dtype };
    node.cast(node.apply(Op::BitCast(stored(to)), &[node.cast(x, stored(node.dtype(x)))?])?, to)
}

fn bit_shift(node: &Node) -> Result<ValueId> {
    let left = node.required("direction", Node::text)? == "LEFT";
    binary(node, if left { BinaryOp::ShiftLeft } else { BinaryOp::ShiftRight })
}

/// A cast as the node's `saturate` and `round_mode` ask.
pub fn cast(node: &Node, x: ValueId, to: DType) -> Result<ValueId> {
    match (node.dtype(x), to) {
        (from, _) if from == to || (from.is_text() && to.is_text()) => return Ok(x),
        _ if to.is_text() => return node.apply(Op::Text(Text::Format), &[x]),
        (from, _) if from.is_text() => {
            let parsed = if to.is_compact() { DType::F64 } else { to };
            return cast(node, node.apply(Op::Text(Text::Parse(parsed)), &[x])?, to);
        }
        _ if !to.is_compact() => return node.cast(x, to),
        _ => {}
    }
    if !to.has_fractions() {
        // Integers wrap. The specification leaves a float that is out of range open, and ONNX's own results have 0.
        let whole = node.cast(x, DType::I64)?;
        if !node.dtype(x).has_fractions() {
            return node.cast(whole, to);
        }
        let fits = node.apply(Op::Binary(BinaryOp::Equal), &[node.cast(node.cast(whole, to)?, DType::I64)?, whole])?;
        return node.cast(node.apply(Op::Select, &[fits, whole, node.scalar(DType::I64, 0_i64)?])?, to);
    }
    let mut x = node.cast(x, DType::F64)?;
    if to == DType::F8E8M0 {
        x = node.unary(UnaryOp::Abs, x)?;
    }
    if node.int_or("saturate", 1)? != 0 {
        let values = || (0..=u8::MAX).map(|code| to.read(&[code]).to_f64()).filter(|value| value.is_finite());
        x = node.clamp(x, values().fold(f64::MAX, f64::min), values().fold(f64::MIN, f64::max))?;
    }
    if to != DType::F8E8M0 {
        return node.cast(x, to);
    }
    let nearest = node.cast(node.cast(x, to)?, DType::F64)?;
    let (missed, factor) = match node.text("round_mode")?.unwrap_or("up") {
        "up" => ([nearest, x], 2.0),
        "down" => ([x, nearest], 0.5),
        "nearest" => return node.cast(x, to),
        other => return Err(invalid!("its round_mode is {other:?}")),
    };
    let missed = node.apply(Op::Binary(BinaryOp::Less), &missed)?;
    node.cast(node.apply(Op::Select, &[missed, node.mul(nearest, factor)?, nearest])?, to)
}

fn clip(node: &Node) -> Result<ValueId> {
    let mut x = node.input(0)?;
    for (name, position, op) in [("min", 1, BinaryOp::Max), ("max", 2, BinaryOp::Min)] {
        let bound = if node.since(11) {
            node.optional(position).map(|bound| node.single(bound)).transpose()?.map(Into::into)
        } else {
            node.float(name)?.map(Into::into)
        };
        x = bound.map_or(Ok(x), |bound| node.binary(op, x.into(), bound))?;
    }
    Ok(x)
}

fn is_infinite(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    match (node.flag("detect_negative", true)?, node.flag("detect_positive", true)?) {
        (true, true) => node.equal(node.unary(UnaryOp::Abs, x)?, f64::INFINITY),
        (true, false) => node.equal(x, f64::NEG_INFINITY),
        (false, true) => node.equal(x, f64::INFINITY),
        (false, false) => node.expand(node.scalar(DType::Bool, 0_i64)?, node.shape(x)?),
    }
}
