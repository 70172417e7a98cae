//! What is known of values once the inputs' shapes are, without running anything but shape arithmetic.

use oarlock_ir::{Fact, Op, Type};
use oarlock_kernels::Machine;

use crate::front::custom;
use crate::optimize::evaluate;
use crate::{Options, TensorView};

/// An input's type and, if they are few, its elements.
pub(super) fn fact_of(tensor: &TensorView<'_>) -> Fact {
    let ty = Type::fixed(tensor.dtype(), tensor.shape());
    if is_small(&ty) { Fact::from_bytes(ty, tensor.bytes()) } else { ty.into() }
}

pub(super) fn is_small(ty: &Type) -> bool {
    ty.element_count().is_some_and(|count| count <= Fact::SMALL)
}

pub(super) struct Shapes<'a> {
    pub machine: &'a Machine,
    pub options: &'a Options,
}

impl Shapes<'_> {
    /// The results of an operation without regions.
    pub fn infer(&self, op: &Op, operands: &[&Fact]) -> Result<Vec<Fact>, String> {
        if let Op::Custom(call) = op {
            let sized = operands.iter().all(|fact| fact.ty().element_count().is_some());
            return match self.options.kernels.get(&call.name).filter(|_| sized) {
                Some(kernel) => custom::infer(&**kernel, call, operands),
                None => Ok(call.results.iter().cloned().map(Fact::from).collect()),
            };
        }
        let mut results: Vec<Fact> = oarlock_ir::infer(op, operands).map_err(|cause| cause.to_string())?.collect();
        let is_arithmetic = op.effects().is_empty()
            && !operands.is_empty()
            && operands.iter().all(|fact| fact.is_known())
            && results.iter().all(|fact| is_small(fact.ty()));
        if is_arithmetic && !results.iter().all(Fact::is_known) {
            // What fails here stays unknown, and is left for the run, which may never compute it.
            _ = evaluate::on_facts(self.machine, op, operands, &mut results);
        }
        Ok(results)
    }
}
