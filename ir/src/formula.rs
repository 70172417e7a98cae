//! A chain of element-wise operations on `f32`, computed in one pass over memory.

use crate::{BinaryOp, DType, RuleError, UnaryOp};

/// One step of a [`Formula`]. Its arguments are the positions of earlier terms.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Term {
    /// The formula's input of this number.
    Input(usize),
    /// One number that stands for every element.
    Number(f32),
    /// A function of one term.
    Unary(UnaryOp, usize),
    /// A function of two terms.
    Binary(BinaryOp, usize, usize),
}

/// The byte that stands for 0 in a quantised result, and with it that result's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum ZeroPoint {
    U8(u8),
    I8(i8),
}

impl ZeroPoint {
    /// The zero point of this type and level, if the type is one of bytes and has that level.
    pub fn new(dtype: DType, level: i64) -> Option<Self> {
        match dtype {
            DType::U8 => level.try_into().ok().map(Self::U8),
            DType::I8 => level.try_into().ok().map(Self::I8),
            _ => None,
        }
    }

    /// The type of the levels.
    pub fn dtype(self) -> DType {
        match self {
            Self::U8(_) => DType::U8,
            Self::I8(_) => DType::I8,
        }
    }

    /// The level that stands for 0.
    pub fn level(self) -> i16 {
        match self {
            Self::U8(level) => level.into(),
            Self::I8(level) => level.into(),
        }
    }
}

/// Terms over inputs that broadcast together. The last term is the result, which may then be
/// [quantised](Self::quantized).
///
/// An input is `f32`, or else `u8` or `i8`, which is read as the number that it is. All arithmetic is in `f32`.
#[derive(Clone, Debug, PartialEq)]
pub struct Formula {
    terms: Vec<Term>,
    inputs: usize,
    zero_point: Option<ZeroPoint>,
}

impl Formula {
    /// The most terms that a formula may have.
    pub const MAX_TERMS: usize = 24;
    /// The most inputs that a formula may have.
    pub const MAX_INPUTS: usize = 6;

    /// Checks that every term gives an `f32` from earlier terms, and that every input up to the highest is read.
    pub fn new(terms: Vec<Term>) -> Result<Self, RuleError> {
        let valid = |(position, term): (usize, &Term)| match *term {
            Term::Input(input) => input < Self::MAX_INPUTS,
            Term::Number(_) => true,
            Term::Unary(op, x) => x < position && op.maps_floats(),
            Term::Binary(op, a, b) => a.max(b) < position && op.maps_floats(),
        };
        let inputs = (0..Self::MAX_INPUTS).rfind(|&input| terms.contains(&Term::Input(input))).map(|last| last + 1);
        match inputs {
            Some(inputs)
                if terms.len() <= Self::MAX_TERMS
                    && terms.iter().enumerate().all(valid)
                    && (0..inputs).all(|input| terms.contains(&Term::Input(input))) =>
            {
                Ok(Self { terms, inputs, zero_point: None })
            }
            _ => Err(RuleError::Type(format!(
                "a formula reads each of its 1 to {} inputs, and has at most {} terms that give floats from earlier terms",
                Self::MAX_INPUTS,
                Self::MAX_TERMS
            ))),
        }
    }

    /// This formula with bytes as its result: the last term [quantised](crate::Op::Quantize) with a scale of 1.
    #[must_use]
    pub fn quantized(self, zero_point: ZeroPoint) -> Self {
        Self { zero_point: Some(zero_point), ..self }
    }

    /// The zero point of the result, if that is quantised.
    pub fn zero_point(&self) -> Option<ZeroPoint> {
        self.zero_point
    }

    /// The type of the result.
    pub fn dtype(&self) -> DType {
        self.zero_point.map_or(DType::F32, ZeroPoint::dtype)
    }

    /// The terms, in order.
    pub fn terms(&self) -> &[Term] {
        &self.terms
    }

    /// The number of inputs.
    pub fn inputs(&self) -> usize {
        self.inputs
    }
}
