//! The steps of a recurrent layer. Each is one product of the states with packed weights, and one pass through the gates.
//!
//! A *task* takes some batch entries through all the steps of one direction, and keeps their states in the results. Tasks
//! never wait for each other, so threads share those if there are enough. Otherwise the tasks run one after another, and
//! threads share the columns of each step's product, where each then finds its part of the weights in its own cache.
//!
//! Every step reads all the weights, which may be more than a cache holds. So every other step goes through them
//! backwards, and starts with those that the step before has left there.

mod gates;
mod weights;

use std::ops::Range;

use oarlock_ir::{Cell, Recurrent};

use gates::{Entry, advance, reset_state};
use weights::Part;
pub use weights::Weights;

use super::matrix::MatrixMut;
use super::product::floats::{FloatOperands, Floats};
use super::product::{Block, Grid, MicroKernel, SINGLE_ROW_PANELS};
use super::rooms::Rooms;
use super::simd::LINE_BYTES;
use super::walk::{even_part, share};
use crate::halt::Halt;
use crate::{Bytes, Call, Crew, Error, Kernel, Machine, Request, Tier};

/// With fewer batch entries, a step takes as long as with this many, since it waits for the weights.
const LEAST_TASK_ENTRIES: usize = 4;
/// A shared step sends the states to every core and the products back, so its chunks must be this many times as long as
/// a loop's least. Measured on two cores, where an LSTM of 128 units loses by sharing its steps.
const STEP_CHUNK_FACTOR: usize = 4;

// The positions of the operands before the states.
const INPUTS: usize = 0;
const WEIGHTS: usize = 1;
const BIAS: usize = 2;

struct Layer {
    tier: Tier,
    layer: Recurrent,
    steps: usize,
    batch: usize,
    hidden: usize,
    weights: Weights,
    /// The scratch space in which each run packs weights that do not come packed. The rooms follow it.
    packing_bytes: usize,
    by_gates: Floats,
    by_candidate: Floats,
    /// The tasks of one direction.
    batch_parts: usize,
    /// The chunks of the tasks, and those of one step's product. One of the two is 1.
    task_chunks: usize,
    step_chunks: usize,
    /// Each thread's products, and its states times the reset gate.
    rooms: Rooms<2>,
}

pub fn prepare(machine: &Machine, request: &Request<'_>, layer: Recurrent, is_packed: bool) -> Box<dyn Kernel> {
    let [steps, batch, directions, hidden] = [0, 1, 2, 3].map(|axis| request.results[0].shape[axis]);
    let weights = Weights::new(machine.tier, layer, hidden);

    let mut batch_parts = machine.threads.div_ceil(directions).min(batch / LEAST_TASK_ENTRIES).max(1);
    let all_nanoseconds = Grid::nanoseconds(steps * directions, batch, &weights.gates);
    let mut task_chunks = machine.chunks(directions * batch_parts, all_nanoseconds);
    let strips = weights.gates.count().div_ceil(SINGLE_ROW_PANELS);
    let step_nanoseconds = Grid::nanoseconds(1, batch, &weights.gates);
    let mut step_chunks = machine.chunks(strips, step_nanoseconds / STEP_CHUNK_FACTOR).min(machine.threads);
    // Threads that share a step wait for each other, and for one of them to compute the gates.
    if step_chunks >= 2 * task_chunks {
        task_chunks = 1;
    } else {
        step_chunks = 1;
    }
    if task_chunks == 1 {
        batch_parts = 1;
    }

    let entries = batch.div_ceil(batch_parts);
    let by_gates = Floats::contiguous(machine, weights.gates, entries);
    let rows = by_gates.block_rows().min(entries);
    Box::new(Layer {
        tier: machine.tier,
        layer,
        steps,
        batch,
        hidden,
        weights,
        packing_bytes: if is_packed { 0 } else { weights.bytes().next_multiple_of(LINE_BYTES) },
        by_gates,
        by_candidate: Floats::contiguous(machine, weights.candidate, entries),
        batch_parts,
        task_chunks,
        step_chunks,
        rooms: Rooms::new(machine, task_chunks, [rows * layer.cell.gates() * hidden, rows * weights.candidate.columns]),
    })
}

/// What a task works with.
#[derive(Clone, Copy)]
struct Memory<'a> {
    inputs: &'a [Bytes],
    outputs: &'a [Bytes],
    packed: Bytes,
    room: [Bytes; 2],
    halt: Halt<'a>,
}

/// One product of a step.
struct Product<'a> {
    floats: &'a Floats,
    /// A row of `hidden` elements for each batch entry.
    states: Bytes,
    rows: usize,
    weights: Bytes,
    /// From the product's first column on, in rows that have all gates.
    target: Bytes,
}

/// The rest of a range of `f32`, from this element on.
fn from_element(bytes: Bytes, element: usize) -> Bytes {
    let offset = element * size_of::<f32>();
    bytes.part(offset, bytes.length - offset)
}

impl Layer {
    /// # Safety
    /// The product's ranges must have its rows and its packed weights, and nothing else may use its target meanwhile.
    unsafe fn multiply(&self, crew: Crew<'_>, product: &Product<'_>, goes_backwards: bool) {
        let panels = product.floats.panels().count();
        let columns = self.layer.cell.gates() * self.hidden;
        crew.parallel_for(self.step_chunks, |chunk, _| {
            let operands = FloatOperands::strided(product.states.pointer(), self.hidden, product.weights.pointer());
            let target = MatrixMut::dense(product.target.pointer(), product.rows, columns);
            let strips = share(panels.div_ceil(SINGLE_ROW_PANELS), chunk, self.step_chunks);
            for turn in 0..strips.len() {
                let first =
                    SINGLE_ROW_PANELS * if goes_backwards { strips.end - 1 - turn } else { strips.start + turn };
                let block = Block { panels: first..panels.min(first + SINGLE_ROW_PANELS), target, epilogue: None };
                // SAFETY: the caller vouches for the product, and each of its panels is in one chunk.
                unsafe { block.multiply(product.floats, &operands) };
            }
        });
    }

    /// Takes some batch entries through all the steps of one direction.
    ///
    /// # Safety
    /// The memory must be that of a call, with packed weights. The entries must fit the room, and both be this thread's.
    unsafe fn run_entries(&self, crew: Crew<'_>, memory: Memory<'_>, direction: usize, entries: Range<usize>) {
        let Memory { inputs, outputs, packed, room: [products, reset_states], halt } = memory;
        let Self { layer, hidden, steps, .. } = *self;
        let columns = layer.cell.gates() * hidden;
        let first_state = (direction * self.batch + entries.start) * hidden;
        let own = |states: Bytes| from_element(states, first_state);
        for number in 0..layer.cell.states() {
            let from = own(inputs[Recurrent::FIRST_STATE + number]).pointer::<f32>();
            // SAFETY: these are the entries' rows of a first state and of a last one, which do not overlap.
            unsafe { from.copy_to_nonoverlapping(own(outputs[1 + number]).pointer(), entries.len() * hidden) };
        }
        let states = own(outputs[1]);
        let memories = own(outputs[layer.cell.states()]);

        let [gates, candidate] = self.weights.parts(direction);
        let by_gates = Product {
            floats: &self.by_gates,
            states,
            rows: entries.len(),
            weights: from_element(packed, gates.start),
            target: products,
        };
        let by_candidate = Product {
            floats: &self.by_candidate,
            states: reset_states,
            rows: entries.len(),
            weights: from_element(packed, candidate.start),
            target: from_element(products, gates.panels.columns),
        };
        let is_within_length = |entry: usize, step: usize| match inputs.get(layer.lengths_operand()) {
            // SAFETY: there is a length for each batch entry.
            Some(lengths) => (step as i64) < unsafe { lengths.pointer::<i64>().add(entry).read() },
            None => true,
        };

        for turn in halt.cut(0..steps) {
            let step = if layer.direction.is_backward(direction) { steps - 1 - turn } else { turn };
            let entry_at = |row: usize| {
                let position = (step * self.batch + entries.start + row) * layer.direction.count() + direction;
                Entry {
                    hidden,
                    inputs: inputs[INPUTS].pointer::<f32>().wrapping_add(position * columns),
                    products: products.pointer::<f32>().wrapping_add(row * columns),
                    bias: inputs[BIAS].pointer::<f32>().wrapping_add(direction * columns),
                    state: states.pointer::<f32>().wrapping_add(row * hidden),
                    memory: memories.pointer::<f32>().wrapping_add(row * hidden),
                    output: outputs[0].pointer::<f32>().wrapping_add(position * hidden),
                }
            };
            if entries.clone().any(|entry| is_within_length(entry, step)) {
                // SAFETY: the states are the entries' own, and the room has their products.
                unsafe { self.multiply(crew, &by_gates, turn % 2 == 1) };
                if layer.cell == Cell::GruResetBefore {
                    for row in 0..entries.len() {
                        let output = reset_states.pointer::<f32>().wrapping_add(row * hidden);
                        // SAFETY: the gates' products have been written, and the room has a state for each entry.
                        unsafe { reset_state(self.tier, &Entry { output, ..entry_at(row) }) };
                    }
                    // SAFETY: the states have just been written, and the room's products have the candidate's columns.
                    unsafe { self.multiply(crew, &by_candidate, turn % 2 == 1) };
                }
            }
            for row in 0..entries.len() {
                let entry = entry_at(row);
                if is_within_length(entries.start + row, step) {
                    // SAFETY: all its products have been written, and its states and this output are this task's.
                    unsafe { advance(self.tier, layer.cell, &entry) };
                } else {
                    // SAFETY: this output is this task's.
                    unsafe { entry.output.write_bytes(0, hidden) };
                }
            }
        }
    }

    /// Packs the weights of a call into the start of its scratch space.
    fn pack(&self, call: &Call<'_>) -> Bytes {
        let directions = 0..self.layer.direction.count();
        for Part { panels, source, start } in directions.flat_map(|direction| self.weights.parts(direction)) {
            let from = call.inputs[WEIGHTS].pointer::<f32>().wrapping_add(source);
            let to = call.scratch.pointer::<f32>().wrapping_add(start);
            // SAFETY: the part lies within the dense operand, and has its own place in the scratch space.
            unsafe { panels.pack(from, self.weights.strides(), 0..panels.depth, 0..panels.count(), to) };
        }
        call.scratch.part(0, self.packing_bytes)
    }
}

impl Kernel for Layer {
    fn scratch(&self) -> usize {
        self.packing_bytes.saturating_add(self.rooms.bytes())
    }

    fn chunks(&self) -> usize {
        self.task_chunks * self.step_chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        if self.batch == 0 || self.hidden == 0 {
            return Ok(());
        }
        let Call { inputs, outputs, scratch, halt, .. } = *call;
        let packed = if self.packing_bytes == 0 { inputs[WEIGHTS] } else { self.pack(call) };
        let rooms = scratch.part(self.packing_bytes, self.rooms.bytes());
        let run_chunk = |crew: Crew<'_>, chunk: usize, member: usize| {
            let memory = Memory { inputs, outputs, packed, room: self.rooms.areas(rooms, member), halt };
            for task in share(self.layer.direction.count() * self.batch_parts, chunk, self.task_chunks) {
                let entries = share(self.batch, task % self.batch_parts, self.batch_parts);
                let rows = even_part(entries.len(), self.by_gates.block_rows());
                for first in entries.clone().step_by(rows) {
                    let block = first..entries.end.min(first + rows);
                    // SAFETY: each task is in one chunk, and each member has a room for one block of its entries.
                    unsafe { self.run_entries(crew, memory, task / self.batch_parts, block) };
                }
            }
        };
        if self.task_chunks == 1 {
            run_chunk(call.crew, 0, 0);
        } else {
            call.crew.parallel_for(self.task_chunks, |chunk, member| run_chunk(Crew::ALONE, chunk, member));
        }
        Ok(())
    }
}
