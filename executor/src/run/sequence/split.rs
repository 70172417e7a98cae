//! Makes a sequence of the parts of one tensor. They share its memory where each is contiguous in it.

use oarlock_ir::DType;
use oarlock_ir::strings::Strings;
use oarlock_kernels::Sizes;

use super::runs::{for_each_block, part_starts};
use super::{Sequence, SequenceRun, own_shape};
use crate::Error;
use crate::front::tensor::Shaped;
use crate::hardware::Side;
use crate::run::{FrameValue, Values, filled};

fn integers(value: &FrameValue) -> impl ExactSizeIterator<Item = i64> {
    let dtype = value.shaped.dtype;
    value.host_bytes().chunks_exact(dtype.size()).map(move |bytes| dtype.read(bytes).to_i64())
}

/// Each of the strings of a value that is on the host.
fn strings_of(value: &FrameValue) -> Strings<'_> {
    Strings::new(value.shaped.dtype, &value.shaped.shape, value.host_bytes())
}

impl SequenceRun<'_, '_> {
    pub(super) fn split(&mut self, operands: &mut Values, axis: i64) -> Result<Sequence, Error> {
        let whole = filled(operands[0].as_ref()).shaped.clone();
        let dtype = whole.dtype;
        let shape = own_shape(&whole);
        let axis = self.axis(axis, dtype, shape)?;
        let keeps_axis = operands.len() > 1;
        let lengths = if keeps_axis {
            let given = self.on_host(operands, 1)?;
            self.given_lengths(given, shape[axis])?
        } else {
            self.even_lengths(shape[axis], 1)?
        };
        let shapes = lengths.iter().map(|&length| {
            let own = keeps_axis.then_some(length);
            shape[..axis].iter().copied().chain(own).chain(shape[axis + 1..].iter().copied()).collect()
        });
        let rows: usize = shape[..axis].iter().product();
        let slice: usize = shape[axis + 1..].iter().product();

        if dtype == DType::PackedChar {
            let x = self.on_host(operands, 0)?;
            let all = self.all_strings(x)?;
            let widths: Vec<usize> = lengths.iter().map(|length| length * slice).collect();
            let starts = part_starts(rows, &widths);
            let mut by_part = all.clone();
            for_each_block(rows, &widths, |block| block.copy_to_part(&mut by_part[starts[block.part]..], &all));
            return self.cut_strings(&by_part, shapes);
        }
        if rows <= 1 || lengths.len() <= 1 {
            return self.cut(filled(operands[0].take()), shapes);
        }
        let source = self.on_host(operands, 0)?.host_bytes();
        let widths: Vec<usize> = lengths.iter().map(|length| length * slice * dtype.size()).collect();
        let starts = part_starts(rows, &widths);
        let mut by_part = self.allocate(dtype, shape.into(), Side::Host)?;
        let target = by_part.host_bytes_mut();
        for_each_block(rows, &widths, |block| block.copy_to_part(&mut target[starts[block.part]..], source));
        self.cut(by_part, shapes)
    }

    /// The lengths of the parts of an axis, from a list of them or from one for all.
    fn given_lengths(&self, given: &FrameValue, size: usize) -> Result<Vec<usize>, Error> {
        let lengths = integers(given).map(|length| usize::try_from(length).ok()).collect::<Option<Vec<_>>>();
        let lengths = lengths.ok_or_else(|| self.fail("the length of a part is negative"))?;
        match given.shaped.shape[..] {
            [] if lengths[0] > 0 => self.even_lengths(size, lengths[0]),
            [] => Err(self.fail("the length of the parts is 0")),
            [count] => {
                self.check_length(count)?;
                match lengths.iter().copied().fold(0, usize::saturating_add) {
                    total if total == size => Ok(lengths),
                    total => {
                        Err(self.fail(format!("parts that add up to {total} do not fill an axis of length {size}")))
                    }
                }
            }
            _ => Err(self.fail(format!("the lengths have shape {:?}, and are not a list", given.shaped.shape))),
        }
    }

    fn even_lengths(&self, size: usize, step: usize) -> Result<Vec<usize>, Error> {
        self.check_length(size.div_ceil(step))?;
        Ok((0..size).step_by(step).map(|start| step.min(size - start)).collect())
    }

    pub(super) fn unpack(&mut self, operands: &mut Values, rank: Option<usize>) -> Result<Sequence, Error> {
        let elements = filled(operands[0].as_ref()).shaped.clone();
        let is_packed = elements.dtype == DType::PackedChar;
        let table = self.on_host(operands, 1)?;
        let [count, columns] = table.shaped.shape[..] else {
            return Err(self.fail(format!("the shapes are {:?}, and not a matrix", table.shaped.shape)));
        };
        self.check_length(count)?;
        let mut sizes = integers(table);
        let mut shapes = Vec::with_capacity(count);
        let mut total = 0_usize;
        for position in 0..count {
            let row: Vec<i64> = sizes.by_ref().take(columns).collect();
            let shape: Sizes = row.iter().map_while(|&size| size.try_into().ok()).collect();
            let has_rank = rank.is_none_or(|rank| rank == shape.len() + usize::from(is_packed));
            if !has_rank || row[shape.len()..].iter().any(|&filler| filler != -1) {
                return Err(self.fail(format!("item {position} of the sequence cannot have the shape {row:?}")));
            }
            let shaped = Shaped::checked(elements.dtype, shape).map_err(|cause| self.fail(cause))?;
            total = total.saturating_add(shaped.shape.iter().product());
            shapes.push(shaped.shape);
        }
        drop(sizes);
        let given: usize = own_shape(&elements).iter().product();
        if total != given {
            return Err(self.fail(format!("the shapes of the sequence's items need {total} elements, not {given}")));
        }
        if is_packed {
            let x = self.on_host(operands, 0)?;
            let all = self.all_strings(x)?;
            return self.cut_strings(&all, shapes.into_iter());
        }
        self.cut(filled(operands[0].take()), shapes.into_iter())
    }

    /// The parts of a tensor that lie one after another and fill it.
    fn cut(&mut self, whole: FrameValue, shapes: impl Iterator<Item = Sizes>) -> Result<Sequence, Error> {
        let dtype = whole.shaped.dtype;
        let whole = self.run.make_item(whole)?;
        let mut sequence = Sequence::new();
        let mut offset = 0;
        for shape in shapes {
            self.run.monitor.check()?;
            let part = whole.part(offset, Shaped { dtype, shape });
            offset += part.value.shaped.byte_count();
            sequence.push(part);
        }
        Ok(sequence)
    }

    /// Tensors of strings that follow one another in a list and fill it.
    fn cut_strings(&mut self, mut strings: &[&[u8]], shapes: impl Iterator<Item = Sizes>) -> Result<Sequence, Error> {
        let mut sequence = Sequence::new();
        for shape in shapes {
            self.run.monitor.check()?;
            let own = strings.split_off(..shape.iter().product()).expect("the shapes fill the list");
            let part = self.strings(shape, own)?;
            sequence.push(self.run.make_item(part)?);
        }
        Ok(sequence)
    }

    /// The strings of a value that is on the host. A tensor with no width may have more of them than memory could list.
    pub(super) fn all_strings<'v>(&self, value: &'v FrameValue) -> Result<Vec<&'v [u8]>, Error> {
        let strings = strings_of(value).iter();
        let mut all = Vec::new();
        all.try_reserve_exact(strings.len()).map_err(|cause| self.fail(cause))?;
        all.extend(strings);
        Ok(all)
    }
}
