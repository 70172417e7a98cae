//! Stacks of recurrent layers.

use std::ops::Range;

use oarlock_ir::{self as ir, DType, Direction, Recurrent, UnaryOp, ValueId};

use crate::emit::recurrent::{Activation, Cell, Kind, Layer, Projection};
use crate::error::{Result, invalid, unsupported};
use crate::paddle::graph::Item;
use crate::paddle::node::Node;
use crate::paddle::table::{Row, many};

const RNN: &str = "mode=LSTM|GRU|RNN_TANH|RNN_RELU is_bidirec input_size (the weights have it too) hidden_size num_layers \
    dropout_prob (only between layers in training) seed (as dropout_prob) is_test (it only concerns dropout)";

// What `rnn_` changes in place is only the state of its dropout.
pub const ROWS: &[Row] = &[many("rnn", RNN, rnn), many("rnn_", RNN, rnn)];

fn function(op: UnaryOp) -> Activation {
    Box::new(move |emitter, x| emitter.unary(op, x))
}

/// What the layers of a stack share.
struct Stack<'a> {
    recurrent: Recurrent,
    hidden: i64,
    /// The two matrices of every direction of every layer, and then their two biases in the same order.
    weights: &'a [ValueId],
    first_states: &'a [ValueId],
    lengths: Option<ValueId>,
}

/// What one layer gives.
struct Ends {
    /// `[steps, batch, directions * hidden]`.
    output: ValueId,
    /// Each is `[directions, batch, hidden]`.
    states: Vec<ValueId>,
}

impl Stack<'_> {
    /// The matrix of the direction of this number in the whole stack. `which` is 0 for the input, and 1 for the state.
    fn matrix(&self, number: usize, which: usize) -> ValueId {
        self.weights[2 * number + which]
    }

    /// The bias that goes with a [matrix](Self::matrix).
    fn bias(&self, number: usize, which: usize) -> ValueId {
        self.weights[self.weights.len() / 2 + 2 * number + which]
    }

    /// The parameters of a layer's directions as one tensor, with the gates in ONNX's order.
    fn joined(&self, node: &Node, parameters: &[ValueId]) -> Result<ValueId> {
        let order: &[usize] = match self.recurrent.cell {
            ir::Cell::Lstm => &[0, 3, 1, 2],
            ir::Cell::Gru => &[1, 0, 2],
            _ => &[0],
        };
        let mut gates = Vec::new();
        for &parameter in parameters {
            let parts = node.push(ir::Op::Split { axis: 0, parts: order.len() }, &[parameter], &[])?;
            gates.extend(order.iter().map(|&gate| parts[gate]));
        }
        let directions = node.list(&[parameters.len() as i64]);
        node.reshape_to(node.concat(&gates, 0)?, &[directions, node.shape(parameters[0])?])
    }

    /// The layer of these directions, with its steps as one instruction.
    fn usual_layer(&self, node: &Node, x: ValueId, numbers: Range<usize>) -> Result<Ends> {
        let projection = |which: usize| -> Result<Projection> {
            let matrices = Vec::from_iter(numbers.clone().map(|number| self.matrix(number, which)));
            let biases = Vec::from_iter(numbers.clone().map(|number| self.bias(number, which)));
            let bias = Some(self.joined(node, &biases)?);
            Ok(Projection { weights: self.joined(node, &matrices)?, bias, quantization: None })
        };
        let layer =
            Layer { recurrent: self.recurrent, hidden: self.hidden, input: projection(0)?, recurrence: projection(1)? };
        let own = |&states: &ValueId| node.slice(states, 0, numbers.start as i64, numbers.end as i64).map(Some);
        let initial = self.first_states.iter().map(own).collect::<Result<Vec<_>>>()?;
        let results = layer.run(node, x, &initial, self.lengths)?;
        let width = node.list(&[numbers.len() as i64 * self.hidden]);
        Ok(Ends { output: node.reshape_to(results[0], &[node.dims(x, 0, 2)?, width])?, states: results[1..].into() })
    }

    /// The layer of these directions, as a loop for each.
    fn looped_layer(&self, node: &Node, x: ValueId, numbers: Range<usize>) -> Result<Ends> {
        let gate = || function(UnaryOp::Sigmoid);
        let tanh = || function(UnaryOp::Tanh);
        let (kind, activations): (_, Vec<Activation>) = match self.recurrent.cell {
            ir::Cell::Lstm => (Kind::Lstm { order: [0, 1, 2, 3], input_forget: false }, vec![gate(), tanh(), tanh()]),
            ir::Cell::Gru => (Kind::Gru { reset_first: true, linear_before_reset: true }, vec![gate(), tanh()]),
            ir::Cell::Relu => (Kind::Plain, vec![Box::new(|emitter, x| emitter.max(x, 0.0))]),
            _ => (Kind::Plain, vec![tanh()]),
        };
        let mut outputs = Vec::new();
        let mut last_states = vec![Vec::new(); kind.states()];
        for number in numbers.clone() {
            let projection = |which: usize| Projection {
                weights: self.matrix(number, which),
                bias: Some(self.bias(number, which)),
                quantization: None,
            };
            let cell = Cell {
                emitter: node,
                kind,
                hidden: self.hidden,
                activations: &activations,
                clip: None,
                input: projection(0),
                recurrence: projection(1),
                peepholes: None,
            };
            let own = |&states: &ValueId| node.gather(states, node.scalar(DType::I64, number as i64)?, 0).map(Some);
            let initial = self.first_states.iter().map(own).collect::<Result<Vec<_>>>()?;
            let (output, ends) = cell.run(x, &initial, self.lengths, number > numbers.start)?;
            outputs.push(output);
            for (states, end) in last_states.iter_mut().zip(ends) {
                states.push(node.unsqueeze(end, &[0])?);
            }
        }
        let states = last_states.iter().map(|states| node.concat(states, 0)).collect::<Result<_>>()?;
        Ok(Ends { output: node.concat(&outputs, 2)?, states })
    }
}

fn rnn(node: &Node) -> Result<Vec<Item>> {
    let cell = match node.text("mode")? {
        "LSTM" => ir::Cell::Lstm,
        "GRU" => ir::Cell::Gru,
        "RNN_RELU" => ir::Cell::Relu,
        _ => ir::Cell::Tanh,
    };
    let mut x = node.input(0)?;
    let first_states = node.inputs(1)?;
    let weights = node.inputs(2)?;
    let lengths = node.optional(3)?.map(|lengths| node.cast(lengths, DType::I64)).transpose()?;
    node.ignore(4);
    let layers = node.int("num_layers")?;
    let direction = if node.flag("is_bidirec")? { Direction::Both } else { Direction::Forward };
    let directions = direction.count();
    let hidden = node.int("hidden_size")?;
    if weights.len() as i64 != layers.saturating_mul(4 * directions as i64) {
        return Err(invalid!(
            "it has {} weights, where each direction needs two matrices and two biases",
            weights.len()
        ));
    }
    if first_states.len() != cell.states() {
        return Err(invalid!("it has {} states, and needs {}", first_states.len(), cell.states()));
    }
    if !(1..1 << 31).contains(&hidden) {
        return Err(invalid!("it has no valid hidden_size"));
    }
    if layers > 1 && !node.flag("is_test")? && node.float("dropout_prob")? != 0.0 {
        return Err(unsupported!("dropout between layers, with is_test = 0"));
    }
    let recurrent = Recurrent::new(cell, direction);
    let stack = Stack { recurrent, hidden, weights: &weights, first_states: &first_states, lengths };
    let mut last_states = vec![Vec::new(); cell.states()];
    for first in (0..weights.len() / 4).step_by(directions) {
        let layer = if node.dtype(x) == DType::F32 { Stack::usual_layer } else { Stack::looped_layer };
        let ends = layer(&stack, node, x, first..first + directions)?;
        x = ends.output;
        for (states, end) in last_states.iter_mut().zip(ends.states) {
            states.push(end);
        }
    }
    let last_states = last_states.iter().map(|states| node.concat(states, 0)).collect::<Result<_>>()?;
    Ok(vec![Item::Tensor(x), Item::Absent, Item::List(last_states)])
}
