//! Recurrent layers, for one batch entry and one direction at a time.

use oarlock_ir::{Cell, Recurrent};

use super::{Prepared, kernel};
use crate::Request;

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// What one step of one batch entry reads, beside its states.
struct Step<'a> {
    inputs: &'a [f32],
    weights: &'a [f32],
    bias: &'a [f32],
}

impl Step<'_> {
    /// Replaces the states by the next. `spare` has room for two more states.
    fn take(&self, cell: Cell, state: &mut [f64], memory: &mut [f64], spare: &mut [f64]) {
        let hidden = state.len();
        let (last, reset_state) = spare.split_at_mut(hidden);
        last.copy_from_slice(state);
        let input = |gate: usize, unit: usize| f64::from(self.inputs[gate * hidden + unit]);
        let recall = |state: &[f64], gate: usize, unit: usize| {
            let row = gate * hidden + unit;
            let terms = self.weights[row * hidden..].iter().zip(state).map(|(&weight, x)| f64::from(weight) * x);
            terms.sum::<f64>() + f64::from(self.bias[row])
        };
        let sum = |gate: usize, unit: usize| input(gate, unit) + recall(last, gate, unit);
        if cell == Cell::GruResetBefore {
            for (unit, scaled) in reset_state.iter_mut().enumerate() {
                *scaled = sigmoid(sum(1, unit)) * last[unit];
            }
        }
        for (unit, next) in state.iter_mut().enumerate() {
            let blend = |recalled: f64| {
                let update = sigmoid(sum(0, unit));
                (1.0 - update) * (input(2, unit) + recalled).tanh() + update * last[unit]
            };
            *next = match cell {
                Cell::Relu if sum(0, unit) < 0.0 => 0.0,
                Cell::Relu => sum(0, unit),
                Cell::Gru => blend(sigmoid(sum(1, unit)) * recall(last, 2, unit)),
                Cell::GruResetBefore => blend(recall(reset_state, 2, unit)),
                Cell::Lstm => {
                    memory[unit] = sigmoid(sum(2, unit)) * memory[unit] + sigmoid(sum(0, unit)) * sum(3, unit).tanh();
                    sigmoid(sum(1, unit)) * memory[unit].tanh()
                }
                _ => sum(0, unit).tanh(),
            };
        }
    }
}

fn narrow(from: &[f64], to: &mut [f32]) {
    to.iter_mut().zip(from).for_each(|(to, &from)| *to = from as f32);
}

pub fn prepare(request: &Request<'_>, layer: Recurrent) -> Prepared {
    let [steps, batch, directions, hidden] = [0, 1, 2, 3].map(|axis| request.results[0].shape[axis]);
    let columns = layer.cell.gates() * hidden;
    let has_lengths = request.operands.len() > layer.lengths_operand();
    kernel(4 * hidden, move |call| {
        let (states, spare) = call.scratch::<f64>()[..4 * hidden].split_at_mut(2 * hidden);
        let outputs = call.output::<f32>(0);
        let mut ends = [call.output::<f32>(1), if layer.cell == Cell::Lstm { call.output(2) } else { &mut [] }];
        outputs.fill(0.0);
        for sequence in call.halt.cut(0..directions * batch) {
            let direction = sequence / batch;
            let entry = sequence % batch;
            let own = sequence * hidden..(sequence + 1) * hidden;
            for number in 0..layer.cell.states() {
                let first = &call.input::<f32>(Recurrent::FIRST_STATE + number)[own.clone()];
                states[number * hidden..].iter_mut().zip(first).for_each(|(to, &from)| *to = from.into());
            }
            let length = if has_lengths { call.input::<i64>(layer.lengths_operand())[entry] } else { i64::MAX };
            let length = length.clamp(0, steps as i64) as usize;
            for turn in call.halt.cut(0..length) {
                let step = if layer.direction.is_backward(direction) { length - 1 - turn } else { turn };
                let row = (step * batch + entry) * directions + direction;
                let step = Step {
                    inputs: &call.input(0)[row * columns..],
                    weights: &call.input(1)[direction * columns * hidden..],
                    bias: &call.input(2)[direction * columns..],
                };
                let (state, memory) = states.split_at_mut(hidden);
                step.take(layer.cell, state, memory, spare);
                narrow(state, &mut outputs[row * hidden..]);
            }
            for (number, end) in ends.iter_mut().enumerate().take(layer.cell.states()) {
                narrow(&states[number * hidden..], &mut end[own.clone()]);
            }
        }
        Ok(())
    })
}
