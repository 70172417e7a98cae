//! Keeps a quantised network in 8 bits.
//!
//! A model in QDQ form computes on floats between pairs of `quantize` and `dequantize`, and means by that what it could
//! compute on the bytes. [`movement`] and [`products`] move the work to the bytes, [`scales`] merges the factors that are then
//! left between one product and the next, and fusion makes those an epilogue. [`tables`] does the activations.
//! [`dynamic`] is for scales that are found
//! during the run, and [`spelling`] goes the other way.

pub mod dynamic;
pub mod movement;
pub mod products;
pub mod scales;
pub mod spelling;
pub mod tables;

use super::matching::number;
use crate::{Op, Program, ValueId};

/// A value that is `(bytes - zero) * scale`.
#[derive(Clone, Copy)]
struct Dequantized {
    bytes: ValueId,
    scale: ValueId,
    zero: ValueId,
}

/// A scale and a zero point that are known, and are the same for a whole tensor.
#[derive(Clone, Copy, PartialEq)]
struct Uniform {
    scale: f32,
    zero: f32,
}

impl Dequantized {
    fn of(program: &Program, value: ValueId) -> Option<Self> {
        let producer = program.producer(value).filter(|producer| producer.op == Op::Dequantize)?;
        let [bytes, scale, zero] = producer.operands[..] else { return None };
        Some(Self { bytes, scale, zero })
    }

    fn uniform(&self, program: &Program) -> Option<Uniform> {
        Uniform::of(program, self.scale, self.zero)
    }
}

impl Uniform {
    /// It is `None` for a scale that does not keep every level apart and in order.
    fn of(program: &Program, scale: ValueId, zero: ValueId) -> Option<Self> {
        const LEVELS: f32 = 256.0;
        let scale = number(program, scale)? as f32;
        let zero = program.fact(zero).scalar().filter(|_| program.ty(zero).rank() == Some(0))?.to_f64() as f32;
        (scale >= f32::MIN_POSITIVE && (scale * LEVELS).is_finite()).then_some(Self { scale, zero })
    }
}
