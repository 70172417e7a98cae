//! What the importers' lowerings are written with: short ways to add constants, arithmetic and regions here, and in the
//! modules below the decompositions that several formats need.

mod activation;
mod control;
pub mod detection;
mod einsum;
mod indexing;
mod normalization;
pub mod recurrent;
mod reduction;
pub mod sampling;
pub mod sequence;
mod shapes;
pub mod strings;
pub mod windows;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use oarlock_ir::{
    BinaryOp, Builder, Constant, DType, Distribution, Fact, Op, Reduce, Reduction, RegionId, Scalar, Type, UnaryOp,
    ValueId,
};

pub use self::shapes::{Question, Unknown, resolve_axis};
use self::strings::Spans;
use crate::error::{Result, invalid};

/// A value, or a number that takes the element type of the value that it meets.
#[derive(Clone, Copy)]
pub enum Operand {
    Value(ValueId),
    Number(Scalar),
}

impl From<ValueId> for Operand {
    fn from(value: ValueId) -> Self {
        Self::Value(value)
    }
}

impl From<Scalar> for Operand {
    fn from(number: Scalar) -> Self {
        Self::Number(number)
    }
}

impl From<f64> for Operand {
    fn from(number: f64) -> Self {
        Self::Number(Scalar::Float(number))
    }
}

impl From<f32> for Operand {
    fn from(number: f32) -> Self {
        f64::from(number).into()
    }
}

impl From<i64> for Operand {
    fn from(number: i64) -> Self {
        Self::Number(Scalar::Int(number))
    }
}

macro_rules! binary_methods {
    ($($method:ident: $op:ident),*) => {$(
        pub fn $method(&self, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<ValueId> {
            self.binary(BinaryOp::$op, a.into(), b.into())
        }
    )*};
}

/// A program that is being built.
pub struct Emitter {
    /// In a cell so that a lowering can be written as nested expressions.
    pub builder: RefCell<Builder>,
    /// What a lowering last asked for and could not be told.
    pub unknown: Cell<Option<Unknown>>,
    /// How many streams of random numbers have been handed out.
    random_streams: Cell<u64>,
    /// The spans that were [noted](Self::note_spans) for tensors of strings.
    known_spans: RefCell<HashMap<ValueId, Spans>>,
}

impl From<Builder> for Emitter {
    fn from(builder: Builder) -> Self {
        Self {
            builder: builder.into(),
            unknown: None.into(),
            random_streams: 0.into(),
            known_spans: RefCell::default(),
        }
    }
}

impl Emitter {
    pub fn fact(&self, value: ValueId) -> Fact {
        self.builder.borrow().program().fact(value).clone()
    }

    pub fn ty(&self, value: ValueId) -> Type {
        self.builder.borrow().program().ty(value).clone()
    }

    pub fn dtype(&self, value: ValueId) -> DType {
        self.builder.borrow().program().ty(value).dtype()
    }

    pub fn apply(&self, op: Op, operands: &[ValueId]) -> Result<ValueId> {
        Ok(self.builder.borrow_mut().apply(op, operands)?)
    }

    pub fn push(&self, op: Op, operands: &[ValueId], regions: &[RegionId]) -> Result<Vec<ValueId>> {
        Ok(self.builder.borrow_mut().push(op, operands, regions)?.to_vec())
    }

    pub fn constant(&self, constant: Constant) -> ValueId {
        self.builder.borrow_mut().constant(constant)
    }

    /// The constant that a value is, if it is one.
    pub fn as_constant(&self, value: ValueId) -> Option<Constant> {
        self.builder.borrow().program().constant(value).cloned()
    }

    /// A constant vector of `i64`.
    pub fn list(&self, elements: &[i64]) -> ValueId {
        self.constant(Constant::vector(elements))
    }

    /// The value itself, or the number as a constant of this type with no axes.
    pub fn scalar(&self, dtype: DType, operand: impl Into<Operand>) -> Result<ValueId> {
        match operand.into() {
            Operand::Value(value) => Ok(value),
            Operand::Number(number) => {
                let bytes = &mut [0; 8][..dtype.size()];
                dtype.write(number, bytes);
                Ok(self.constant(Constant::from_bytes(dtype, &[], bytes)?))
            }
        }
    }

    fn pair(&self, a: Operand, b: Operand) -> Result<[ValueId; 2]> {
        let ((Operand::Value(value), _) | (_, Operand::Value(value))) = (a, b) else {
            return Err(invalid!("two plain numbers have no element type"));
        };
        let dtype = self.dtype(value);
        Ok([self.scalar(dtype, a)?, self.scalar(dtype, b)?])
    }

    pub fn unary(&self, op: UnaryOp, x: ValueId) -> Result<ValueId> {
        self.apply(Op::Unary(op), &[x])
    }

    pub fn binary(&self, op: BinaryOp, a: Operand, b: Operand) -> Result<ValueId> {
        self.apply(Op::Binary(op), &self.pair(a, b)?)
    }

    binary_methods!(add: Add, sub: Sub, mul: Mul, div: Div, modulo: Mod, pow: Pow, min: Min, max: Max, prelu: PRelu);
    binary_methods!(equal: Equal, less: Less, less_or_equal: LessOrEqual, and: And, or: Or);

    pub fn select(&self, condition: ValueId, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<ValueId> {
        let [a, b] = self.pair(a.into(), b.into())?;
        self.apply(Op::Select, &[condition, a, b])
    }

    pub fn clamp(&self, x: ValueId, low: impl Into<Operand>, high: impl Into<Operand>) -> Result<ValueId> {
        self.min(self.max(x, low)?, high)
    }

    pub fn cast(&self, x: ValueId, dtype: DType) -> Result<ValueId> {
        if self.dtype(x) == dtype { Ok(x) } else { self.apply(Op::Cast(dtype), &[x]) }
    }

    /// A 16-bit float as `f32`, so that a decomposition rounds once rather than at each of its steps.
    pub fn widen(&self, x: ValueId) -> Result<ValueId> {
        if matches!(self.dtype(x), DType::F16 | DType::BF16) { self.cast(x, DType::F32) } else { Ok(x) }
    }

    /// Computes a function of `x` [widened](Self::widen), and gives the result the type of `x`.
    pub fn widened(&self, x: ValueId, function: impl FnOnce(ValueId) -> Result<ValueId>) -> Result<ValueId> {
        self.cast(function(self.widen(x)?)?, self.dtype(x))
    }

    pub fn matmul(&self, a: ValueId, b: ValueId) -> Result<ValueId> {
        self.apply(Op::MatMul { epilogue: None }, &[a, b])
    }

    /// Reduces over exactly these axes: over none, if the list is empty.
    pub fn reduce(&self, reduction: Reduction, x: ValueId, axes: ValueId, keep_axes: bool) -> Result<ValueId> {
        let mut reduce = Reduce::new(reduction, keep_axes);
        reduce.empty_means_all = self.ty(axes).element_count().is_some_and(|count| count > 0);
        self.apply(Op::Reduce(reduce), &[x, axes])
    }

    /// Reduces all the elements to one, with no axes.
    pub fn reduce_all(&self, reduction: Reduction, x: ValueId) -> Result<ValueId> {
        self.apply(Op::Reduce(Reduce::new(reduction, false)), &[x])
    }

    /// `f32` values from a stream that no other node shares, even one with the same seed.
    pub fn random(&self, distribution: Distribution, shape: ValueId, seed: u32) -> Result<ValueId> {
        let number = self.random_streams.replace(self.random_streams.get() + 1);
        self.apply(Op::Random { distribution, stream: u64::from(seed) << 32 | number }, &[shape])
    }

    /// Adds a region. `body` is given its parameters, and returns what it yields.
    pub fn region(
        &self,
        parameters: Vec<Type>,
        body: impl FnOnce(&[ValueId]) -> Result<Vec<ValueId>>,
    ) -> Result<RegionId> {
        let parameters = self.builder.borrow_mut().begin_region(parameters)?;
        let results = body(&parameters)?;
        Ok(self.builder.borrow_mut().end_region(&results)?)
    }
}
