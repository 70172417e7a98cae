//! Makes one tensor of all the items of a sequence.

use std::sync::Arc;

use oarlock_ir::DType;
use oarlock_kernels::Sizes;

use super::runs::for_each_block;
use super::{Item, Sequence, SequenceRun, own_shape};
use crate::Error;
use crate::front::tensor::Shaped;
use crate::hardware::Side;
use crate::run::FrameValue;

fn element_count(item: &Item) -> usize {
    own_shape(&item.value.shaped).iter().product()
}

impl SequenceRun<'_, '_> {
    pub(in crate::run) fn concat(
        &mut self,
        sequence: &Sequence,
        axis: i64,
        new_axis: bool,
    ) -> Result<FrameValue, Error> {
        let items = sequence.items();
        let first = &items.first().ok_or_else(|| self.fail("an empty sequence cannot be joined"))?.value.shaped;
        let dtype = first.dtype;
        let shapes: Vec<&[usize]> = items.iter().map(|item| own_shape(&item.value.shaped)).collect();
        let mut shape = Sizes::from(shapes[0]);
        if new_axis {
            shape.push(items.len());
        }
        let axis = self.axis(axis, dtype, &shape)?;
        if new_axis {
            shape[axis..].rotate_right(1);
            self.check_fit(&shapes, shapes[0], |other| other == shapes[0])?;
        } else {
            self.check_fit(&shapes, shapes[0], |other| other.len() == shape.len())?;
            // A tensor without length is skipped, and the others must fit the first that has some.
            let leader = shapes.iter().copied().find(|other| other[axis] > 0).unwrap_or(shapes[0]);
            let fits = |other: &[usize]| other[..axis] == leader[..axis] && other[axis + 1..] == leader[axis + 1..];
            self.check_fit(&shapes, leader, |other| other[axis] == 0 || fits(other))?;
            shape = leader.into();
            shape[axis] = shapes.iter().map(|other| other[axis]).fold(0, usize::saturating_add);
        }
        let rows = shape[..axis].iter().product();
        self.join(&items, Shaped { dtype, shape }, rows)
    }

    fn check_fit(&self, shapes: &[&[usize]], leader: &[usize], fits: impl Fn(&[usize]) -> bool) -> Result<(), Error> {
        let Some(position) = shapes.iter().position(|shape| !fits(shape)) else { return Ok(()) };
        Err(self
            .fail(format!("item {position} has shape {:?}, which cannot be joined with {leader:?}", shapes[position])))
    }

    /// All the elements as one vector.
    pub(super) fn pack_elements(&mut self, sequence: &Sequence) -> Result<FrameValue, Error> {
        let items = sequence.items();
        let count = items.iter().map(|item| element_count(item)).fold(0, usize::saturating_add);
        self.join(&items, Shaped { dtype: self.dtype(), shape: [count][..].into() }, 1)
    }

    /// A row for each item's shape.
    pub(super) fn pack_shapes(&mut self, sequence: &Sequence) -> Result<FrameValue, Error> {
        let shapes: Vec<&[usize]> = sequence.items().into_iter().map(|item| own_shape(&item.value.shaped)).collect();
        let columns = shapes.iter().map(|shape| shape.len()).max().unwrap_or(0);
        let mut table = Vec::with_capacity(shapes.len() * columns);
        for shape in &shapes {
            table.extend(shape.iter().map(|&size| size as i64).chain(std::iter::repeat(-1)).take(columns));
        }
        self.integers(&[shapes.len(), columns], &table)
    }

    /// A tensor each of whose [rows](super::runs) is one of each item in turn. Its shape lacks the width of packed strings.
    fn join(
        &mut self,
        items: &[&Arc<Item>],
        Shaped { dtype, shape }: Shaped,
        rows: usize,
    ) -> Result<FrameValue, Error> {
        if rows == 1 && dtype != DType::PackedChar {
            let is_on_device = items.iter().any(|item| item.value.nearest_copy(Side::Device) == Some(Side::Device));
            let side = if is_on_device { Side::Device } else { Side::Host };
            let mut whole = self.allocate(dtype, shape, side)?;
            let mut offset = 0;
            for item in items {
                self.run.copy_into(&item.value, &mut whole, side, offset)?;
                offset += item.value.shaped.byte_count();
            }
            return Ok(whole);
        }

        let mut parts: Vec<FrameValue> = items.iter().map(|item| item.value.borrowed()).collect();
        for part in &mut parts {
            self.run.bring(part, self.instruction.operands()[0], Side::Host)?;
        }
        let widths = items.iter().map(|item| element_count(item).checked_div(rows).unwrap_or(0));
        let whole = if dtype == DType::PackedChar {
            let sources = parts.iter().map(|part| self.all_strings(part)).collect::<Result<Vec<_>, _>>()?;
            let mut all = sources.concat();
            for_each_block(rows, &Vec::from_iter(widths), |block| block.copy_to_whole(&mut all, &sources[block.part]));
            self.strings(shape, &all)?
        } else {
            let sources: Vec<&[u8]> = parts.iter().map(FrameValue::host_bytes).collect();
            let mut whole = self.allocate(dtype, shape, Side::Host)?;
            let target = whole.host_bytes_mut();
            let widths = Vec::from_iter(widths.map(|width| width * dtype.size()));
            for_each_block(rows, &widths, |block| block.copy_to_whole(target, sources[block.part]));
            whole
        };
        parts.into_iter().for_each(|part| self.run.release(Some(part)));
        Ok(whole)
    }
}
