//! Rules of the element-wise operations.

use super::{
    Result, broadcast, require, require_bytes, require_dtype, require_float, require_integer, require_number, typed,
};
use crate::{BinaryOp, DType, Fact, Formula, Type, UnaryOp};

fn require_bits(fact: &Fact) -> Result<()> {
    require(fact, !fact.dtype().is_float(), "bool or an integer type")
}

pub fn unary(op: UnaryOp, x: &Fact) -> Result<Type> {
    match op {
        UnaryOp::Neg | UnaryOp::Abs | UnaryOp::Sign => require_number(x)?,
        UnaryOp::Not => require_bits(x)?,
        _ => require_float(x)?,
    }
    Ok(x.ty().with_dtype(if op == UnaryOp::IsNan { DType::Bool } else { x.dtype() }))
}

pub fn binary(op: BinaryOp, a: &Fact, b: &Fact) -> Result<Type> {
    match op {
        BinaryOp::Equal => {}
        BinaryOp::And | BinaryOp::Or | BinaryOp::Xor => require_bits(a)?,
        BinaryOp::ShiftLeft | BinaryOp::ShiftRight => require_integer(a)?,
        _ => require_number(a)?,
    }
    if op == BinaryOp::Pow { require_number(b) } else { require_dtype(b, a.dtype()) }?;
    Ok(typed(if op.is_comparison() { DType::Bool } else { a.dtype() }, broadcast(a.dims(), b.dims())?))
}

pub fn select(operands: &[&Fact]) -> Result<Type> {
    require_dtype(operands[0], DType::Bool)?;
    require_dtype(operands[2], operands[1].dtype())?;
    broadcast_all(operands[1].dtype(), operands)
}

pub fn bit_cast(x: &Fact, to: DType) -> Result<Type> {
    match x.dtype() {
        from if from.bits() == to.bits() && ![from, to].contains(&DType::Bool) => Ok(x.ty().with_dtype(to)),
        from => Err(super::type_error!("the bits of {from} cannot be read as {to}")),
    }
}

pub fn formula(formula: &Formula, inputs: &[&Fact]) -> Result<Type> {
    for input in inputs {
        require(input, input.dtype() == DType::F32 || input.dtype().is_byte(), "f32, u8 or i8")?;
    }
    broadcast_all(formula.dtype(), inputs)
}

pub fn quantize(operands: &[&Fact]) -> Result<Type> {
    require_dtype(operands[0], DType::F32)?;
    require_dtype(operands[1], DType::F32)?;
    require_bytes(operands[2])?;
    broadcast_all(operands[2].dtype(), operands)
}

pub fn dequantize(operands: &[&Fact]) -> Result<Type> {
    require_bytes(operands[0])?;
    require_dtype(operands[1], DType::F32)?;
    require_dtype(operands[2], operands[0].dtype())?;
    broadcast_all(DType::F32, operands)
}

fn broadcast_all(dtype: DType, operands: &[&Fact]) -> Result<Type> {
    let first = operands[0].dims().map(Into::into);
    let dims =
        operands[1..].iter().try_fold(first, |dims: Option<super::Dims>, x| broadcast(dims.as_deref(), x.dims()));
    Ok(typed(dtype, dims?))
}
