//! Looks rows up in a table that is stored only as a matmul's packed weights, in which they are columns.

use oarlock_ir::DType;

use super::product::Panels;
use super::product::codes::{Codes, PackedCodes};
use crate::reference::coded::picked_columns;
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
        let picked = picked_columns(call.input(1), self.index_type, columns);
        for (row, column) in call.output::<T>(0).chunks_exact_mut(depth).zip(picked) {
            let column = column?;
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

pub struct CodedGather {
    codes: Codes,
    index_type: DType,
}

impl CodedGather {
    pub fn new(request: &Request<'_>, codes: Codes) -> Self {
        Self { codes, index_type: request.operands[0].layout.dtype }
    }
}

impl Kernel for CodedGather {
    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Panels { depth, columns, .. } = self.codes.panels;
        // SAFETY: the call's operands are those of a gather with this layout.
        let zero = unsafe { PackedCodes::of(self.codes, call.inputs) }.zero;
        let picked = picked_columns(call.input(0), self.index_type, columns);
        for (row, column) in call.output::<f32>(0).chunks_exact_mut(depth).zip(picked) {
            self.codes.read_column(call.input(1), zero, column?, row);
        }
        Ok(())
    }
}
