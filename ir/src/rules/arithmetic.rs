//! Evaluates the integer arithmetic that exporters do on shapes, element by element, so that what is known of a
//! shape stays known beside what is not.

use std::sync::Arc;

use crate::geometry::{self, Span};
use crate::{BinaryOp, DType, Fact, Op, Scalar, Type};

type Elements = Arc<[Option<Scalar>]>;

/// The fact of a result of type `ty`, with whichever elements follow from the operands'.
pub fn evaluate(op: &Op, operands: &[&Fact], ty: Type) -> Fact {
    if op.keeps_order() {
        return operands[0].reshaped(ty);
    }
    let count = ty.element_count().filter(|&count| count <= Fact::SMALL && ty.rank() <= Some(1));
    match count.and_then(|count| elements(op, operands, count, ty.dtype())) {
        Some(elements) => Fact::with_elements(ty, elements),
        None => ty.into(),
    }
}

/// An element of a vector that may be broadcast.
fn at(fact: &Fact, position: usize) -> Option<Scalar> {
    let elements = fact.elements()?;
    *elements.get(if elements.len() == 1 { 0 } else { position })?
}

/// Whether `Scalar::Int` orders and divides this type's values rightly.
fn is_exact(dtype: DType) -> bool {
    !dtype.has_fractions() && dtype != DType::U64
}

fn wrap(value: i64, dtype: DType) -> Scalar {
    let bytes = &mut [0; 8][..dtype.size()];
    dtype.write(Scalar::Int(value), bytes);
    dtype.read(bytes)
}

fn elements(op: &Op, x: &[&Fact], count: usize, dtype: DType) -> Option<Elements> {
    if *op == Op::Shape {
        return Some(x[0].dims()?.iter().map(|dim| dim.map(|size| Scalar::Int(size as i64))).collect());
    }
    if x.iter().all(|fact| fact.elements().is_none()) || x.iter().any(|fact| fact.ty().rank() > Some(1)) {
        return None;
    }
    let each = |element: &dyn Fn(usize) -> Option<Scalar>| Some((0..count).map(element).collect());
    let int = |operand: usize, position| at(x[operand], position).map(Scalar::to_i64);
    match op {
        Op::Cast(_) if is_exact(x[0].dtype()) && is_exact(dtype) => {
            each(&|position| Some(wrap(int(0, position)?, dtype)))
        }
        Op::Binary(op) if is_exact(x[0].dtype()) => {
            each(&|position| Some(wrap(binary(*op, int(0, position)?, int(1, position)?)?, dtype)))
        }
        Op::Select => each(&|position| at(x[if int(0, position)? != 0 { 1 } else { 2 }], position)),
        Op::Expand => each(&|position| at(x[0], position)),
        Op::Gather { .. } if is_exact(x[1].dtype()) => {
            let data = x[0].elements()?;
            each(&|position| data[geometry::index(int(1, position)?, data.len())?])
        }
        Op::Slice => {
            let data = x[0].elements()?;
            let cuts = geometry::slice_axes(x, 1).ok()??;
            let [start, end, step] = cuts.first()?.1?;
            let span = Span::new(data.len(), start, end, step).ok()?;
            each(&|position| data[span.start.wrapping_add_signed(position as isize * span.step)])
        }
        Op::Concat { .. } => {
            let mut all = Vec::with_capacity(count);
            for part in x {
                all.extend((0..part.ty().element_count()?).map(|position| at(part, position)));
            }
            Some(all.into())
        }
        _ => None,
    }
}

fn binary(op: BinaryOp, a: i64, b: i64) -> Option<i64> {
    Some(match op {
        BinaryOp::Add => a.wrapping_add(b),
        BinaryOp::Sub => a.wrapping_sub(b),
        BinaryOp::Mul => a.wrapping_mul(b),
        BinaryOp::Div => a.checked_div(b)?,
        BinaryOp::Min => a.min(b),
        BinaryOp::Max => a.max(b),
        BinaryOp::Equal => (a == b).into(),
        BinaryOp::Less => (a < b).into(),
        BinaryOp::LessOrEqual => (a <= b).into(),
        BinaryOp::And => a & b,
        BinaryOp::Or => a | b,
        _ => return None,
    })
}
