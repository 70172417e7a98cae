//! Looks rows up in a table that is stored only as a matmul's packed weights, in which they are columns.

use oarlock_ir::{DType, geometry};

use super::panels::Panels;
use crate::{Call, Error, Kernel, Request};

pub struct PackedGather {
    panels: Panels,
    index_type: DType,
    is_half: bool,
}

impl PackedGather {
    pub fn new(request: &Request<'_>, panels: Panels) -> Self {
        Self { panels, index_type: request.operands[1].layout.dtype, is_half: request.results[0].dtype != DType::F32 }
    }

    fn gather<T: bytemuck::Pod>(&self, call: &Call<'_>) -> Result<(), Error> {
        let (table, Panels { depth, columns, width, .. }) = (call.input::<T>(0), self.panels);
        let indices =
            call.input::<u8>(1).chunks_exact(self.index_type.size()).map(|bytes| self.index_type.read(bytes).to_i64());
        for (row, index) in call.output::<T>(0).chunks_exact_mut(depth).zip(indices) {
            let column = geometry::index(index, columns).filter(|_| index >= 0 || self.index_type != DType::U64);
            let column = column.ok_or_else(|| crate::reference::out_of_range(self.index_type, index, 0, columns))?;
            let (offset, stride) = self.panels.locate(column / width);
            row.iter_mut()
                .zip(table[offset + column % width..].iter().step_by(stride))
                .for_each(|(slot, &value)| *slot = value);
        }
        Ok(())
    }
}

impl Kernel for PackedGather {
    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        if self.is_half { self.gather::<u16>(call) } else { self.gather::<u32>(call) }
    }
}
