//! Lists the coordinates of the elements that are not zero.

use std::marker::PhantomData;

use oarlock_ir::DType;

use super::number::{Number, with_number};
use crate::reference::miscounted;
use crate::{Call, Error, Kernel, Request, Sizes};

struct NonZero<T> {
    /// The lengths of all axes but the last.
    outer: Sizes,
    columns: usize,
    /// How many the caller says that there are.
    count: usize,
    element: PhantomData<T>,
}

pub fn prepare(request: &Request<'_>) -> Option<Box<dyn Kernel>> {
    let x = request.operands[0].layout;
    let (&columns, outer) = x.shape.split_last()?;
    let count = request.results[0].shape[1];
    with_number!(if x.dtype == DType::Bool { DType::U8 } else { x.dtype }, T => {
        Some(Box::new(NonZero::<T> { outer: outer.into(), columns, count, element: PhantomData }) as Box<dyn Kernel>)
    })
}

impl<T: Number> Kernel for NonZero<T> {
    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let (outer_coordinates, columns) = call.output::<i64>(0).split_at_mut(self.outer.len() * self.count);
        let mut found = 0;
        for (mut number, row) in call.input::<T>(0).chunks_exact(self.columns).enumerate() {
            let first = found;
            // Every column is written, and the next overwrites it unless it counts. So the data decides no branch.
            for (column, &element) in row.iter().enumerate() {
                if let Some(slot) = columns.get_mut(found) {
                    *slot = column as i64;
                }
                found += usize::from(element != T::ZERO);
            }
            if first < found && found <= self.count {
                for (axis, &length) in self.outer.iter().enumerate().rev() {
                    outer_coordinates[axis * self.count..][first..found].fill((number % length) as i64);
                    number /= length;
                }
            }
        }
        if found == self.count { Ok(()) } else { Err(miscounted(found, self.count)) }
    }
}
