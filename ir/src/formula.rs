//! A chain of element-wise operations on `f32`, computed in one pass over memory.

use crate::{BinaryOp, RuleError, UnaryOp};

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

/// Terms over `f32` inputs that broadcast together. The last term is the result.
#[derive(Clone, Debug, PartialEq)]
pub struct Formula {
    terms: Vec<Term>,
    inputs: usize,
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
                Ok(Self { terms, inputs })
            }
            _ => Err(RuleError::Type(format!(
                "a formula reads each of its 1 to {} inputs, and has at most {} terms that give floats from earlier terms",
                Self::MAX_INPUTS,
                Self::MAX_TERMS
            ))),
        }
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
