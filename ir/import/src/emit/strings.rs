//! Moving strings, whatever their [layout](oarlock_ir::strings).
//!
//! Strings differ in length, so no plain operation can move them. Their [`Spans`] are moved instead, as two tensors of
//! numbers in the strings' own shape. Only then are the bytes copied, into a tensor that is sized for them.

use oarlock_ir::strings::END_BYTES;
use oarlock_ir::{DType, Op, Reduction, Text, ValueId};

use super::Emitter;
use crate::error::{Result, invalid};

/// Where some strings lie among the bytes of a tensor. A span of zeros is the empty string.
#[derive(Clone, Copy)]
pub struct Spans {
    pub source: ValueId,
    pub starts: ValueId,
    pub lengths: ValueId,
}

impl Spans {
    /// Picks or rearranges the strings as `rearrange` does numbers.
    pub fn map(self, rearrange: impl Fn(ValueId) -> Result<ValueId>) -> Result<Self> {
        Ok(Self { source: self.source, starts: rearrange(self.starts)?, lengths: rearrange(self.lengths)? })
    }
}

impl Emitter {
    /// The spans of a tensor's own strings.
    pub fn spans(&self, x: ValueId) -> Result<Spans> {
        if let Some(&known) = self.known_spans.borrow().get(&x) {
            return Ok(known);
        }
        let results = self.push(Op::Text(Text::Spans), &[x], &[])?;
        Ok(Spans { source: x, starts: results[0], lengths: results[1] })
    }

    /// Finds the spans of a value here, if it is a tensor of strings. Call it in the value's own region. A loop that picks
    /// from it then need not look at all of it on each trip.
    pub fn note_spans(&self, x: ValueId) -> Result<()> {
        let ty = self.ty(x);
        if ty.dtype().is_text() && !ty.is_sequence() {
            let spans = self.spans(x)?;
            self.known_spans.borrow_mut().insert(x, spans);
        }
        Ok(())
    }

    /// The spans of several tensors' strings, all in one source.
    pub fn spans_together(&self, tensors: &[ValueId]) -> Result<Vec<Spans>> {
        if let [only] = *tensors {
            return Ok(vec![self.spans(only)?]);
        }
        let bytes = tensors.iter().map(|&x| self.flat(self.apply(Op::BitCast(DType::U8), &[x])?));
        let bytes = bytes.collect::<Result<Vec<_>>>()?;
        let source = self.concat(&bytes, 0)?;
        let mut offset = self.scalar(DType::I64, 0_i64)?;
        let mut all = Vec::new();
        for (&x, &own) in tensors.iter().zip(&bytes) {
            let Spans { starts, lengths, .. } = self.spans(x)?;
            all.push(Spans { source, starts: self.add(starts, offset)?, lengths });
            offset = self.add(offset, self.single(self.shape(own)?)?)?;
        }
        Ok(all)
    }

    /// A tensor in this layout, with a string for each span.
    pub fn copy_strings(&self, spans: Spans, layout: DType) -> Result<ValueId> {
        self.join_strings(spans.map(|numbers| self.unsqueeze(numbers, &[-1]))?, layout)
    }

    /// A tensor in this layout, each of whose strings is made of the spans along the last axis.
    pub fn join_strings(&self, Spans { source, starts, lengths }: Spans, layout: DType) -> Result<ValueId> {
        const STEP: i64 = END_BYTES as i64;
        let width = if layout == DType::PackedChar {
            // As `strings::width` has it: an end, and the average length in whole steps.
            let count = self.max(self.reduce_all(Reduction::Product, self.dims(lengths, 0, -1)?)?, 1_i64)?;
            let divisor = self.mul(count, STEP)?;
            let steps =
                self.div(self.add(self.reduce_all(Reduction::Sum, lengths)?, self.sub(divisor, 1_i64)?)?, divisor)?;
            self.mul(self.add(steps, 1_i64)?, STEP)?
        } else {
            let whole = self.reduce(Reduction::Sum, lengths, self.list(&[-1]), false)?;
            self.max(self.reduce_all(Reduction::Max, whole)?, 1_i64)?
        };
        self.apply(Op::Text(Text::Join(layout)), &[source, starts, lengths, width])
    }

    /// A tensor of strings in this layout. Any other value stays as it is.
    pub fn strings_as(&self, x: ValueId, layout: DType) -> Result<ValueId> {
        let ty = self.ty(x);
        if !ty.dtype().is_text() || ty.is_sequence() || ty.dtype() == layout {
            return Ok(x);
        }
        self.copy_strings(self.spans(x)?, layout)
    }

    /// A value as branches, loops and sequences hold it, whose types must agree: with any strings packed.
    pub fn packed(&self, x: ValueId) -> Result<ValueId> {
        self.strings_as(x, DType::PackedChar)
    }

    /// Picks or rearranges the numbers or the strings of `x` as `rearrange` does numbers. A 0 that it adds is an empty string.
    pub fn moved(&self, x: ValueId, rearrange: impl Fn(ValueId) -> Result<ValueId>) -> Result<ValueId> {
        if !self.dtype(x).is_text() {
            return rearrange(x);
        }
        self.copy_strings(self.spans(x)?.map(rearrange)?, DType::PackedChar)
    }

    /// Gathers numbers or strings along the first axis. Constant strings are in rows only if they are short, and then those
    /// are copied whole.
    pub fn pick(&self, x: ValueId, positions: ValueId) -> Result<ValueId> {
        if self.dtype(x) == DType::Char && self.as_constant(x).is_some() {
            return self.gather(x, positions, 0);
        }
        self.moved(x, |numbers| self.gather(numbers, positions, 0))
    }

    /// One of the model's axes of a value, as an axis of a tensor that has one more if it holds strings.
    pub fn tensor_axis(&self, x: ValueId, axis: i64) -> Result<i64> {
        let ty = self.ty(x);
        match ty.dtype().is_text() {
            true if axis < 0 => Ok(axis.saturating_sub(1)),
            true if ty.rank().is_some_and(|rank| axis >= rank as i64 - 1) => {
                Err(invalid!("the strings of {ty} have no axis {axis}"))
            }
            _ => Ok(axis),
        }
    }
}
