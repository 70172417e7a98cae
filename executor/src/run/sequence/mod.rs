//! Runs the operations on sequences, between segments and with no plan.
//!
//! A sequence is a [list] of [items](item), each a tensor with a shape and memory of its own. Inserting moves a tensor's
//! buffer into the list, and reading lends it out, so neither copies elements. No plan ever sees a sequence, so none depends
//! on its length. Only [splitting](split) and [joining](join) look at all the items.

mod item;
mod join;
mod list;
mod runs;
mod split;

use std::sync::Arc;

use oarlock_ir::{DType, Instruction, SequenceOp, geometry};
use oarlock_kernels::Sizes;

pub(crate) use self::item::{FreedBytes, Item};
use self::list::List;
use super::control::only_element;
use super::{FrameValue, Run, Values, filled};
use crate::Error;
use crate::front::tensor::Shaped;
use crate::hardware::Side;

pub(crate) type Sequence = List<Arc<Item>>;

/// The most items of a sequence. Their records are not in the pool, and a tensor with no elements has any number of parts.
const MOST_ITEMS: usize = 1 << 24;

/// One operation on sequences in progress.
pub(super) struct SequenceRun<'r, 'a> {
    pub run: &'r mut Run<'a>,
    /// What errors are blamed on.
    pub instruction: &'a Instruction,
}

impl SequenceRun<'_, '_> {
    /// Runs the operation. It may take operands away, and they may own their elements or borrow them.
    pub fn apply(&mut self, op: SequenceOp, operands: &mut Values, results: &mut Values) -> Result<(), Error> {
        let result = match op {
            SequenceOp::New(dtype) => {
                let mut sequence = Sequence::new();
                for operand in operands {
                    sequence.push(self.run.make_item(filled(operand.take()))?);
                }
                FrameValue::of_sequence(dtype, sequence)
            }
            SequenceOp::Length => self.integers(&[], &[take_sequence(operands).len() as i64])?,
            SequenceOp::At => {
                let sequence = take_sequence(operands);
                sequence.get(self.position(operands, 1, sequence.len(), false)?).lend()
            }
            SequenceOp::Insert | SequenceOp::Write | SequenceOp::Erase => {
                FrameValue::of_sequence(self.dtype(), self.change(op, operands)?)
            }
            SequenceOp::Split { axis } => FrameValue::of_sequence(self.dtype(), self.split(operands, axis)?),
            SequenceOp::Unpack { rank } => FrameValue::of_sequence(self.dtype(), self.unpack(operands, rank)?),
            SequenceOp::Concat { axis, new_axis } => self.concat(&take_sequence(operands), axis, new_axis)?,
            SequenceOp::Pack => {
                let sequence = take_sequence(operands);
                results.push(Some(self.pack_elements(&sequence)?));
                self.pack_shapes(&sequence)?
            }
            _ => return Err(self.fail(format!("{} cannot be run", op.name()))),
        };
        // What follows was compiled for the result's type, and nothing checks the items that a loop carries.
        let declared = self.run.program().ty(self.instruction.results()[results.len()]);
        if !declared.admits(&result.shaped.shape) {
            return Err(self.fail(format!("its result is declared as {declared}, but is {:?}", result.shaped.shape)));
        }
        results.push(Some(result));
        self.run.count_freed_items();
        Ok(())
    }

    /// Adds a loop's layer to a stack that is kept as a sequence.
    pub fn push_layer(&mut self, stack: &mut Option<FrameValue>, layer: &FrameValue) -> Result<(), Error> {
        let mut sequence = stack.take().map_or_else(Sequence::new, FrameValue::into_sequence);
        self.check_length(sequence.len() + 1)?;
        sequence.push(self.run.make_item(layer.borrowed())?);
        *stack = Some(FrameValue::of_sequence(layer.shaped.dtype, sequence));
        Ok(())
    }

    /// Inserts, replaces or erases one item.
    fn change(&mut self, op: SequenceOp, operands: &mut Values) -> Result<Sequence, Error> {
        let mut sequence = take_sequence(operands);
        let length = sequence.len();
        if op == SequenceOp::Erase {
            sequence.remove(self.position(operands, 1, length, false)?);
            return Ok(sequence);
        }
        let position = if operands.len() > 2 { self.position(operands, 2, length, true)? } else { length };
        if op == SequenceOp::Write && position < length {
            sequence.remove(position);
        }
        self.check_length(sequence.len() + 1)?;
        sequence.insert(position, self.run.make_item(filled(operands[1].take()))?);
        Ok(sequence)
    }

    fn fail(&self, cause: impl std::fmt::Display) -> Error {
        Error::in_instruction(self.instruction, cause)
    }

    /// The element type of the first result.
    fn dtype(&self) -> DType {
        self.run.program().ty(self.instruction.results()[0]).dtype()
    }

    fn check_length(&self, length: usize) -> Result<(), Error> {
        let limit = self.run.runtime.memories.host.limit;
        let most = limit.map_or(MOST_ITEMS, |limit| MOST_ITEMS.min(limit / size_of::<Item>()));
        if length > most {
            return Err(self.fail(format!("a sequence of {length} tensors is over the limit of {most}")));
        }
        Ok(())
    }

    /// An operand, with its elements on the host.
    fn on_host<'v>(&mut self, operands: &'v mut Values, operand: usize) -> Result<&'v FrameValue, Error> {
        let value = filled(operands[operand].as_mut());
        self.run.bring(value, self.instruction.operands()[operand], Side::Host)?;
        Ok(value)
    }

    /// The position that an operand gives in a sequence of this length, counted from the front.
    fn position(
        &mut self,
        operands: &mut Values,
        operand: usize,
        length: usize,
        may_be_end: bool,
    ) -> Result<usize, Error> {
        let position = only_element(self.instruction, self.on_host(operands, operand)?)?;
        if may_be_end && position == length as i64 {
            return Ok(length);
        }
        geometry::index(position, length)
            .ok_or_else(|| self.fail(format!("index {position} is out of range for a sequence of length {length}")))
    }

    /// One of the axes of a shape that has as many as its elements or strings do.
    fn axis(&self, axis: i64, dtype: DType, shape: &[usize]) -> Result<usize, Error> {
        let is_packed = dtype == DType::PackedChar;
        let found = geometry::axis(axis, shape.len() + usize::from(is_packed)).map_err(|cause| self.fail(cause))?;
        if found == shape.len() {
            return Err(self.fail(format!("axis {axis} runs along the bytes of the strings")));
        }
        Ok(found)
    }

    /// A new tensor on one side, whose elements are still to be written.
    fn allocate(&mut self, dtype: DType, shape: Sizes, side: Side) -> Result<FrameValue, Error> {
        let shaped = Shaped::checked(dtype, shape).map_err(|cause| self.fail(cause))?;
        let bytes = shaped.byte_count();
        let mut value = FrameValue::without_elements(shaped);
        self.run.add_room(&mut value, side, bytes)?;
        Ok(value)
    }

    /// A new tensor of `i64` on the host.
    fn integers(&mut self, shape: &[usize], elements: &[i64]) -> Result<FrameValue, Error> {
        let mut value = self.allocate(DType::I64, shape.into(), Side::Host)?;
        value.host_bytes_mut().copy_from_slice(bytemuck::cast_slice(elements));
        Ok(value)
    }

    /// A new tensor of packed strings on the host. They fill the shape.
    fn strings(&mut self, mut shape: Sizes, strings: &[&[u8]]) -> Result<FrameValue, Error> {
        shape.push(oarlock_ir::strings::width(DType::PackedChar, strings.iter().map(|string| string.len())));
        let mut value = self.allocate(DType::PackedChar, shape.clone(), Side::Host)?;
        let mut writer = oarlock_ir::strings::Writer::new(DType::PackedChar, &shape, value.host_bytes_mut());
        strings.iter().try_for_each(|string| writer.push(string)).expect("the width was made to fit");
        Ok(value)
    }
}

/// Takes the first operand away, so that a list that nothing else holds changes in place.
fn take_sequence(operands: &mut Values) -> Sequence {
    filled(operands[0].take()).into_sequence()
}

/// A tensor's shape, less the width of packed strings.
fn own_shape(Shaped { dtype, shape }: &Shaped) -> &[usize] {
    &shape[..shape.len().saturating_sub(usize::from(*dtype == DType::PackedChar))]
}
