//! Writes a group of element-wise instructions as the terms of one formula.

use indexmap::{IndexMap, IndexSet};

use crate::passes::rewrite::Result;
use crate::{BinaryOp, DType, Error, Formula, Op, Program, Term, UnaryOp, ValueId, ZeroPoint};

/// The element of a value that a formula can hold as a number: a known `f32` or byte with no axes.
pub fn number(program: &Program, value: ValueId) -> Option<f32> {
    let ty = program.ty(value);
    if ty.rank() != Some(0) || !(ty.dtype() == DType::F32 || ty.dtype().is_byte()) {
        return None;
    }
    Some(program.fact(value).scalar()?.to_f64() as f32)
}

/// The most terms that the instruction behind a value takes, apart from its operands.
pub fn most_terms(program: &Program, member: ValueId) -> usize {
    match program.producer(member).map(|instruction| &instruction.op) {
        Some(Op::Quantize) => 3,
        Some(Op::Dequantize) => 2,
        _ => 1,
    }
}

struct Writer<'a> {
    program: &'a Program,
    terms: Vec<Term>,
    inputs: IndexSet<ValueId>,
    /// The term of each value that has one.
    positions: IndexMap<ValueId, usize>,
}

impl Writer<'_> {
    fn push(&mut self, term: Term) -> usize {
        self.terms.push(term);
        self.terms.len() - 1
    }

    /// The term of a value. One that no member has made is a number or an input.
    fn read(&mut self, value: ValueId) -> usize {
        if let Some(&position) = self.positions.get(&value) {
            return position;
        }
        let term = match number(self.program, value) {
            Some(number) => Term::Number(number),
            None => Term::Input(self.inputs.insert_full(value).0),
        };
        let position = self.push(term);
        self.positions.insert(value, position);
        position
    }

    /// `x op operand`, or just `x` if the operand is the number that changes nothing.
    fn apply_unless(&mut self, identity: f32, op: BinaryOp, x: usize, operand: ValueId) -> usize {
        if number(self.program, operand) == Some(identity) {
            return x;
        }
        let operand = self.read(operand);
        self.push(Term::Binary(op, x, operand))
    }

    /// Adds the terms of a quantisation, and returns the zero point that is left to the formula.
    fn quantize(&mut self, x: usize, scale: ValueId, zero: ValueId) -> Option<ZeroPoint> {
        let dtype = self.program.ty(zero).dtype();
        let steps = self.apply_unless(1.0, BinaryOp::Div, x, scale);
        if let Some(level) = number(self.program, zero) {
            return ZeroPoint::new(dtype, level as i64);
        }
        let rounded = self.push(Term::Unary(UnaryOp::Round, steps));
        let zero = self.read(zero);
        self.push(Term::Binary(BinaryOp::Add, rounded, zero));
        ZeroPoint::new(dtype, 0)
    }
}

/// The formula of some members, which are in program order, and its inputs. Those start with `first`, if it is given.
pub fn formula(program: &Program, first: Option<ValueId>, members: &[ValueId]) -> Result<(Formula, IndexSet<ValueId>)> {
    let mut writer =
        Writer { program, terms: Vec::new(), inputs: first.into_iter().collect(), positions: IndexMap::new() };
    let mut zero_point = None;
    for &member in members {
        let instruction = program.producer(member).expect("a member is an instruction's result");
        let x = writer.read(instruction.operands[0]);
        let position = match (&instruction.op, &instruction.operands[1..]) {
            (Op::Cast(_), []) => x,
            (&Op::Unary(op), []) => writer.push(Term::Unary(op, x)),
            (&Op::Binary(op), &[other]) => {
                let other = writer.read(other);
                writer.push(Term::Binary(op, x, other))
            }
            (Op::Dequantize, &[scale, zero]) => {
                let steps = writer.apply_unless(0.0, BinaryOp::Sub, x, zero);
                writer.apply_unless(1.0, BinaryOp::Mul, steps, scale)
            }
            (Op::Quantize, &[scale, zero]) => {
                zero_point = writer.quantize(x, scale, zero);
                break;
            }
            _ => unreachable!("a formula holds no other members"),
        };
        writer.positions.insert(member, position);
    }
    let formula = Formula::new(writer.terms).map_err(|cause| Error::Malformed(cause.to_string()))?;
    let formula = match zero_point {
        Some(zero_point) => formula.quantized(zero_point),
        None => formula,
    };
    Ok((formula, writer.inputs))
}
