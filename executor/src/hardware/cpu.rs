//! The CPU's kernels, which the simulated device runs too.

use oarlock_ir::{DType, Op};
use oarlock_kernels::{self as kernels, Accepts, InPlaceAppend, Kernel, Layout, Machine, Packing, Part, Request};

use super::KernelSet;

impl KernelSet for Machine {
    fn supports(&self, _: &Op, _: &[DType]) -> bool {
        // Whatever has no tuned kernel has a reference one.
        true
    }

    fn accepts(&self, op: &Op, operand: usize, dtypes: &[DType]) -> Accepts {
        kernels::accepts(op, operand, dtypes)
    }

    fn packs_for(&self) -> Option<&Machine> {
        Some(self)
    }

    fn blends_for(&self) -> Option<&Machine> {
        Some(self)
    }

    fn append_in_place(&self, append: &InPlaceAppend<'_>) -> Result<Box<dyn Kernel>, kernels::Error> {
        Ok(kernels::append_in_place(self, append))
    }

    fn prepare(&self, request: &Request<'_>, packing: Option<Packing>) -> Result<Box<dyn Kernel>, kernels::Error> {
        kernels::prepare(self, request, packing)
    }

    fn copy(&self, parts: &mut dyn Iterator<Item = Part>, target: &Layout) -> Result<Box<dyn Kernel>, kernels::Error> {
        Ok(kernels::copy(self, parts, target))
    }
}
