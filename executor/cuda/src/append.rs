//! Writes new rows into a cache: where that lies, or into a copy of it.

use oarlock_ir::geometry;
use oarlock_kernels::{Error, Sizes};

use crate::plan::{Plan, Tensor};
use crate::source::{File, Source, counter};

/// The new rows, and where they go.
pub struct NewRows<'a> {
    pub rows: &'a Tensor,
    pub positions: &'a Tensor,
    pub axis: usize,
    pub ends: bool,
}

impl NewRows<'_> {
    /// A kernel that writes `y`, of which `held` rows are old.
    fn source(&self, kernel: &'static str, held: usize, y: &Tensor) -> Source {
        (Source::new(File::Append, kernel).reads("x", &self.rows.bits()).reads("positions", self.positions))
            .writes("y", &y.bits())
            .size("held", held)
            .size("rows", self.rows.shape[self.axis])
            .size("length", y.shape[self.axis])
            .truth("ends", self.ends)
            .flag()
    }

    /// The strides that lead from an element to its position, which is that of its batch entry or the only one.
    fn position_strides(&self) -> Sizes {
        let step = usize::from(self.positions.count() > 1);
        counter(self.rows.rank(), 0).into_iter().map(|one| one * step).collect()
    }

    /// Touches only the new rows of `y`.
    pub fn write_in_place(&self, plan: &mut Plan<'_>, y: &Tensor) -> Result<(), Error> {
        let strides = [y.strides.clone(), self.rows.strides.clone(), self.position_strides()];
        let source = self.source("append_in_place", y.shape[self.axis], y).walk("walk", &self.rows.shape, &strides);
        plan.for_each(self.rows.count(), source.size("result_step", y.strides[self.axis]))
    }
}

pub fn prepare(plan: &mut Plan<'_>, axis: i64, ends: bool, inputs: &[Tensor], y: &Tensor) -> Result<(), Error> {
    let cache = &inputs[0];
    let axis = geometry::axis(axis, y.rank())?;
    let new = NewRows { rows: &inputs[1], positions: &inputs[2], axis, ends };
    let mut across_rows = new.rows.strides.clone();
    let row_step = std::mem::take(&mut across_rows[axis]);
    let strides =
        [y.strides.clone(), across_rows, new.position_strides(), cache.strides.clone(), counter(y.rank(), axis)];
    let source = new.source("append", cache.shape[axis], y).reads("cache", &cache.bits());
    plan.for_each(y.count(), source.walk("walk", &y.shape, &strides).size("row_step", row_step))
}
