//! Recurrent layers. A block takes all the steps of one batch entry in one direction.

use oarlock_ir::{Cell, DType, Direction, Recurrent};
use oarlock_kernels::{Error, Request};

use crate::border::number;
use crate::plan::{Plan, Port, Tensor};
use crate::source::{File, Source};

/// A block's threads, as in prelude.cu.
const THREADS: usize = 256;

pub fn prepare(plan: &mut Plan<'_>, request: &Request<'_>, layer: Recurrent, inputs: &[Tensor]) -> Result<(), Error> {
    let [steps, batch, directions, hidden] = [0, 1, 2, 3].map(|axis| request.results[0].shape[axis]);
    let result = |index: usize| Tensor::new(Port::Output(index), &request.results[index]);
    let lengths = inputs.get(layer.lengths_operand());
    // Each block has a recalled part of each gate, and a state times the reset gate.
    let rooms = plan.temporary(DType::F32, &[directions, batch, layer.cell.gates() + 1, hidden])?;
    // The state stands in for a memory or lengths that are not given, and is then not used in their place.
    let state = &inputs[Recurrent::FIRST_STATE];
    let source = Source::new(File::Recurrent, "recurrent")
        .constant("CELL", number(Cell::ALL, layer.cell))
        .constant("GATES", layer.cell.gates())
        .reads("inputs", &inputs[0])
        .reads("weights", &inputs[1])
        .reads("bias", &inputs[2])
        .reads("first_state", state)
        .reads("first_memory", &inputs[layer.lengths_operand() - 1])
        .reads("lengths", lengths.unwrap_or(state))
        .writes("outputs", &result(0))
        .writes("state", &result(1))
        .writes("memory", &result(layer.cell.states()))
        .writes("rooms", &rooms)
        .size("steps", steps)
        .size("batch", batch)
        .size("directions", directions)
        .size("hidden", hidden)
        .truth("has_lengths", lengths.is_some())
        .truth("is_backward", layer.direction == Direction::Backward);
    plan.launch(directions * batch, THREADS, source)
}
