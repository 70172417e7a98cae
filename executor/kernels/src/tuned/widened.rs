//! An operation on a type that has no kernel for it, as the same operation on a wider type between two casts.

use oarlock_ir::{DType, Op, Reduction, UnaryOp};

use super::{Recipe, Source};
use crate::sequence::{Port, Sequence};
use crate::{Kernel, Layout, Machine, Operand, Request};

/// The type that operand 0 is widened to. Each holds all its values, and is what the reference kernel computes in or close to it.
fn wide_type(op: &Op, dtype: DType) -> Option<DType> {
    let reduction = if let Op::Reduce(reduce) = op { Some(reduce.reduction) } else { None };
    match (op, dtype) {
        (Op::ArgReduce { .. } | Op::Pool(_) | Op::Resize(_), DType::F16 | DType::BF16) => Some(DType::F32),
        (Op::CumSum { .. }, DType::F16 | DType::BF16) => Some(DType::F64),
        (Op::Resize(_), DType::U8 | DType::I8) => Some(DType::F32),
        (_, DType::F32) if reduction == Some(Reduction::Product) => Some(DType::F64),
        (_, DType::I8 | DType::I16 | DType::I32 | DType::U8 | DType::U16 | DType::U32) => {
            matches!(reduction, Some(Reduction::Mean | Reduction::Product)).then_some(DType::I64)
        }
        _ => None,
    }
}

/// The operation between its casts, unless only the reference kernel can do it in the wider type too.
pub fn prepare(machine: &Machine, request: &Request<'_>) -> Option<Box<dyn Kernel>> {
    let x = request.operands.first()?.layout;
    let wide = wide_type(request.op, x.dtype)?;
    let result = &request.results[0];
    let wide_x = Layout::dense(wide, &x.shape);
    let wide_fact = wide_x.ty().into();
    let mut operands = request.operands.to_vec();
    operands[0] = Operand { layout: &wide_x, fact: &wide_fact };
    // Positions keep their type.
    let wide_result = Layout { dtype: if result.dtype == x.dtype { wide } else { result.dtype }, ..result.clone() };
    let wide_request = Request { op: request.op, operands: &operands, results: std::slice::from_ref(&wide_result) };
    let kernel = super::prepare_direct(machine, &wide_request, None)?;

    let mut sequence = Sequence::default();
    let widened = sequence.temporary(&wide_x);
    sequence.push(cast(machine, x, wide)?, [Port::Input(0)], widened);
    let ports = [widened].into_iter().chain((1..operands.len()).map(Port::Input));
    if wide_result.dtype == result.dtype {
        sequence.push(kernel, ports, Port::Output);
    } else {
        let computed = sequence.temporary(&wide_result);
        sequence.push(kernel, ports, computed);
        sequence.push(narrow(machine, &wide_result, result)?, [computed], Port::Output);
    }
    Some(Box::new(sequence))
}

/// Floats become integers by rounding to the nearest, as a resize's results do.
fn narrow(machine: &Machine, wide: &Layout, result: &Layout) -> Option<Box<dyn Kernel>> {
    if !wide.dtype.is_float() || result.dtype.is_float() {
        return cast(machine, wide, result.dtype);
    }
    let inputs = [wide];
    let mut recipe = Recipe::new(machine, &inputs);
    let rounded = recipe.add(&Op::Unary(UnaryOp::Round), &[Source::Input(0)], wide)?;
    recipe.add(&Op::Cast(result.dtype), &[rounded], result)?;
    Some(recipe.prepare(result))
}

fn cast(machine: &Machine, x: &Layout, to: DType) -> Option<Box<dyn Kernel>> {
    let operands = [Operand { layout: x, fact: &x.ty().into() }];
    let results = [Layout::dense(to, &x.shape)];
    super::prepare_direct(machine, &Request { op: &Op::Cast(to), operands: &operands, results: &results }, None)
}
