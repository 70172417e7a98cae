//! Measures an input with no plan: gives its shape, or the sums of its rows.
//!
//! That is all that a decoder asks of its mask, which has another length in every run.

use oarlock_ir::{DType, Instruction, Op};

use super::{FrameValue, Run};
use crate::Error;
use crate::front::tensor::Shaped;
use crate::hardware::Side;

impl Run<'_> {
    /// The result of a `shape`, or of a `reduce` that sums `i32` or `i64` along the last axis.
    pub(super) fn measure(&mut self, instruction: &Instruction, input: &mut FrameValue) -> Result<FrameValue, Error> {
        let Shaped { dtype, mut shape } = input.shaped.clone();
        let Op::Reduce(reduce) = instruction.op() else {
            let mut result = self.new_on_host(Shaped { dtype: DType::I64, shape: [shape.len()][..].into() })?;
            for (bytes, size) in result.host_bytes_mut().as_chunks_mut().0.iter_mut().zip(shape) {
                *bytes = (size as i64).to_ne_bytes();
            }
            return Ok(result);
        };

        self.bring(input, instruction.operands()[0], Side::Host)?;
        let row_bytes = shape.pop().expect("the input has a last axis") * dtype.size();
        if reduce.keep_axes {
            shape.push(1);
        }
        let mut result = self.new_on_host(Shaped { dtype, shape })?;
        for (number, sum) in result.host_bytes_mut().chunks_exact_mut(dtype.size()).enumerate() {
            let row = &input.host_bytes()[number * row_bytes..][..row_bytes];
            if dtype == DType::I64 {
                let elements = row.as_chunks().0.iter().copied().map(i64::from_ne_bytes);
                sum.copy_from_slice(&elements.fold(0, i64::wrapping_add).to_ne_bytes());
            } else {
                let elements = row.as_chunks().0.iter().copied().map(i32::from_ne_bytes);
                sum.copy_from_slice(&elements.fold(0, i32::wrapping_add).to_ne_bytes());
            }
        }
        Ok(result)
    }

    /// A value whose elements have yet to be written.
    fn new_on_host(&mut self, shaped: Shaped) -> Result<FrameValue, Error> {
        let byte_count = shaped.byte_count();
        let mut value = FrameValue::without_elements(shaped);
        self.add_room(&mut value, Side::Host, byte_count)?;
        Ok(value)
    }
}
