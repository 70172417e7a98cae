//! Reads small patterns off a program, whichever way round an exporter wrote them.

use crate::{BinaryOp, Custom, DType, Instruction, Op, Program, UnaryOp, ValueId};

/// Looks through the producers of values, and remembers the instructions that it looked through.
///
/// Each method takes a value and gives what it was made from, or `None` if it was made otherwise, so a pattern is a chain of
/// `?`. It says nothing of who else uses those values: ask a [`Rewriter`](super::Rewriter) or an [`Editor`](crate::Editor).
#[derive(Debug)]
pub struct Matcher<'a> {
    pub(super) program: &'a Program,
    pub(super) seen: Vec<&'a Instruction>,
}

/// Whether two coefficients are the same but for rounding to `f32`.
pub fn close(a: f64, b: f64) -> bool {
    (a - b).abs() <= 5e-7 * b.abs()
}

/// An `f32` constant with no axes.
pub fn number(program: &Program, value: ValueId) -> Option<f64> {
    let ty = program.ty(value);
    if ty.dtype() != DType::F32 || ty.rank() != Some(0) {
        return None;
    }
    Some(program.fact(value).scalar()?.to_f64())
}

impl<'a> Matcher<'a> {
    /// A matcher that has seen nothing yet.
    pub fn new(program: &'a Program) -> Self {
        Self { program, seen: Vec::new() }
    }

    /// The program that it looks at.
    pub fn program(&self) -> &'a Program {
        self.program
    }

    /// The instructions that have matched, in the order in which they were met.
    pub fn seen(&self) -> &[&'a Instruction] {
        &self.seen
    }

    /// The element of a value that is known, is `f32` and has no axes.
    pub fn number(&self, value: ValueId) -> Option<f64> {
        number(self.program, value)
    }

    /// Tries a pattern, and forgets what it saw if it does not match.
    pub fn attempt<T>(&mut self, pattern: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let length = self.seen.len();
        let found = pattern(self);
        if found.is_none() {
            self.seen.truncate(length);
        }
        found
    }

    /// The producer of a value, if `wanted` likes its operation.
    pub fn producer(&mut self, value: ValueId, wanted: impl FnOnce(&Op) -> bool) -> Option<&'a Instruction> {
        self.program
            .producer(value)
            .filter(|instruction| wanted(&instruction.op))
            .inspect(|instruction| self.seen.push(instruction))
    }

    /// The `x` of `op(x)`.
    pub fn unary(&mut self, op: UnaryOp, value: ValueId) -> Option<ValueId> {
        Some(self.producer(value, |found| *found == Op::Unary(op))?.operands[0])
    }

    /// The call and its operands, if a value comes from the user's operation of this name.
    pub fn custom(&mut self, name: &str, value: ValueId) -> Option<(&'a Custom, &'a [ValueId])> {
        let instruction = self.producer(value, |op| op.custom().is_some_and(|call| call.name == name))?;
        Some((instruction.op.custom()?, &instruction.operands))
    }

    /// The `a` and `b` of `a op b`.
    pub fn binary(&mut self, op: BinaryOp, value: ValueId) -> Option<[ValueId; 2]> {
        self.producer(value, |found| *found == Op::Binary(op))?.operands[..].try_into().ok()
    }

    /// `x op number`, or `number op x` where that is the same.
    pub fn with_number(&mut self, op: BinaryOp, value: ValueId) -> Option<(ValueId, f64)> {
        self.attempt(|this| {
            let [a, b] = this.binary(op, value)?;
            let commutes = matches!(op, BinaryOp::Add | BinaryOp::Mul | BinaryOp::Min | BinaryOp::Max);
            match this.number(b) {
                Some(number) => Some((a, number)),
                None if commutes => Some((b, this.number(a)?)),
                None => None,
            }
        })
    }

    /// A value as a number times another value, multiplied or divided at most a few times.
    pub fn scaled(&mut self, mut value: ValueId) -> (f64, ValueId) {
        let mut scale = 1.0;
        for _ in 0..3 {
            let divided =
                |this: &mut Self| this.with_number(BinaryOp::Div, value).map(|(x, divisor)| (x, divisor.recip()));
            let Some((inner, factor)) = self.with_number(BinaryOp::Mul, value).or_else(|| divided(self)) else { break };
            scale *= factor;
            value = inner;
        }
        (scale, value)
    }

    /// A value as a polynomial in `x` of degree at most 3, lowest coefficient first.
    pub(super) fn polynomial(&mut self, value: ValueId, x: ValueId, depth: usize) -> Option<[f64; 4]> {
        if value == x {
            return Some([0.0, 1.0, 0.0, 0.0]);
        }
        if let Some(number) = self.number(value) {
            return Some([number, 0.0, 0.0, 0.0]);
        }
        let instruction =
            self.producer(value, |op| matches!(op, Op::Binary(BinaryOp::Add | BinaryOp::Mul | BinaryOp::Div)))?;
        let depth = depth.checked_sub(1)?;
        let a = self.polynomial(instruction.operands[0], x, depth)?;
        let b = self.polynomial(instruction.operands[1], x, depth)?;
        let degree = |terms: [f64; 4]| terms.iter().rposition(|&term| term != 0.0).unwrap_or(0);
        match instruction.op {
            Op::Binary(BinaryOp::Add) => Some(std::array::from_fn(|power| a[power] + b[power])),
            Op::Binary(BinaryOp::Mul) if degree(a) + degree(b) <= 3 => {
                Some(std::array::from_fn(|power| (0..=power).map(|left| a[left] * b[power - left]).sum()))
            }
            Op::Binary(BinaryOp::Div) if degree(b) == 0 => Some(a.map(|term| term / b[0])),
            _ => None,
        }
    }
}
