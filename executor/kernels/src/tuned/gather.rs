//! Looks rows up in a table that is stored only as a matmul's packed weights, in which they are columns.

use oarlock_ir::{DType, geometry};

use super::product::Panels;
use crate::reference::out_of_range;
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
        let Panels { depth, columns, width, .. } = self.panels;
        let table = call.input::<T>(0);
        let indices = call.input::<u8>(1).chunks_exact(self.index_type.size());
        for (row, bytes) in call.output::<T>(0).chunks_exact_mut(depth).zip(indices) {
            let index = self.index_type.read(bytes).to_i64();
            // An unsigned index that looks negative is too large, and does not count from the end.
            let has_wrapped = index < 0 && self.index_type == DType::U64;
            let column = match geometry::index(index, columns) {
                Some(column) if !has_wrapped => column,
                _ => return Err(out_of_range(self.index_type, index, 0, columns)),
            };
            let elements = table[self.panels.offset(0, column)..].iter().step_by(self.panels.stride(column / width));
            for (slot, &element) in row.iter_mut().zip(elements) {
                *slot = element;
            }
        }
        Ok(())
    }
}

impl Kernel for PackedGather {
    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        if self.is_half { self.gather::<u16>(call) } else { self.gather::<u32>(call) }
    }
}
