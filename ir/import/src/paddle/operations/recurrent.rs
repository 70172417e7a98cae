//! Stacks of recurrent layers.

use oarlock_ir::{DType, UnaryOp, ValueId};

use crate::emit::recurrent::{Activation, Cell, Kind, Projection};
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

/// The weights list the two matrices of every direction of every layer, and then their two biases in the same order.
fn rnn(node: &Node) -> Result<Vec<Item>> {
    let gate = || function(UnaryOp::Sigmoid);
    let tanh = || function(UnaryOp::Tanh);
    let (kind, activations): (_, Vec<Activation>) = match node.text("mode")? {
        "LSTM" => (Kind::Lstm { order: [0, 1, 2, 3], input_forget: false }, vec![gate(), tanh(), tanh()]),
        "GRU" => (Kind::Gru { reset_first: true, linear_before_reset: true }, vec![gate(), tanh()]),
        "RNN_RELU" => (Kind::Plain, vec![Box::new(|emitter, x| emitter.max(x, 0.0))]),
        _ => (Kind::Plain, vec![tanh()]),
    };
    let mut x = node.input(0)?;
    let first_states = node.inputs(1)?;
    let weights = node.inputs(2)?;
    let lengths = node.optional(3)?.map(|lengths| node.cast(lengths, DType::I64)).transpose()?;
    node.ignore(4);
    let layers = node.int("num_layers")?;
    let directions = 1 + usize::from(node.flag("is_bidirec")?);
    let cells = weights.len() / 4;
    let hidden = node.int("hidden_size")?;
    if weights.len() as i64 != layers.saturating_mul(4 * directions as i64) {
        return Err(invalid!(
            "it has {} weights, where each direction needs two matrices and two biases",
            weights.len()
        ));
    }
    if first_states.len() != kind.states() {
        return Err(invalid!("it has {} states, and needs {}", first_states.len(), kind.states()));
    }
    if !(1..1 << 31).contains(&hidden) {
        return Err(invalid!("it has no valid hidden_size"));
    }
    if layers > 1 && !node.flag("is_test")? && node.float("dropout_prob")? != 0.0 {
        return Err(unsupported!("dropout between layers, with is_test = 0"));
    }
    let mut last_states = vec![Vec::new(); kind.states()];
    for first in (0..cells).step_by(directions) {
        let mut outputs = Vec::new();
        for number in first..first + directions {
            let projection = |which: usize| Projection {
                weights: weights[2 * number + which],
                bias: Some(weights[2 * (cells + number) + which]),
                quantization: None,
            };
            let cell = Cell {
                emitter: node,
                kind,
                hidden,
                activations: &activations,
                clip: None,
                input: projection(0),
                recurrence: projection(1),
                peepholes: None,
            };
            let own = |&states: &ValueId| node.gather(states, node.scalar(DType::I64, number as i64)?, 0).map(Some);
            let initial = first_states.iter().map(own).collect::<Result<Vec<_>>>()?;
            let (output, ends) = cell.run(x, &initial, lengths, number > first)?;
            outputs.push(output);
            for (states, end) in last_states.iter_mut().zip(ends) {
                states.push(node.unsqueeze(end, &[0])?);
            }
        }
        x = if let [only] = outputs[..] { only } else { node.concat(&outputs, 2)? };
    }
    let last_states = last_states.iter().map(|states| node.concat(states, 0)).collect::<Result<_>>()?;
    Ok(vec![Item::Tensor(x), Item::Absent, Item::List(last_states)])
}
