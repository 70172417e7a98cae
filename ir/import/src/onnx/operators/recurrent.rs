//! Recurrent layers.

use oarlock_ir::{self as ir, DType, Direction, Recurrent, UnaryOp, ValueId};

use crate::emit::Emitter;
use crate::emit::recurrent::{Activation, Cell, Kind, Layer, Projection, Quantization};
use crate::error::{Result, invalid, unsupported};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, many};

macro_rules! recurrent {
    ($more:literal) => {
        concat!(
            "activation_alpha activation_beta activations clip direction=forward|reverse|bidirectional hidden_size ",
            "layout@14..=0|1 output_sequence@..7 (the outputs that are named decide) ",
            $more
        )
    };
}

const QUANTIZED: &str = "activation_alpha activation_beta activations clip direction=forward|reverse|bidirectional hidden_size input_forget";

pub const OPERATORS: &[Operator] = &[
    many("GRU", 1, recurrent!("linear_before_reset@3.."), |node| {
        let kind = Kind::Gru { reset_first: false, linear_before_reset: node.flag("linear_before_reset", false)? };
        layer(node, &["Sigmoid", "Tanh"], kind, false)
    }),
    many("LSTM", 1, recurrent!("input_forget"), |node| lstm(node, false)),
    many("com.microsoft.DynamicQuantizeLSTM", 1, QUANTIZED, |node| lstm(node, true)),
    many("RNN", 1, recurrent!(""), |node| layer(node, &["Tanh"], Kind::Plain, false)),
];

/// The functions of all directions. Each takes the next alpha and beta if it has such parameters.
fn activations(node: &Node, defaults: &[&str], directions: usize) -> Result<Vec<Activation>> {
    let names = node.texts("activations")?.unwrap_or_else(|| defaults.repeat(directions));
    if names.len() < defaults.len() * directions {
        return Err(invalid!("it needs {} activations, and has {}", defaults.len() * directions, names.len()));
    }
    let mut alphas = node.floats("activation_alpha")?.unwrap_or_default().iter().copied();
    let mut betas = node.floats("activation_beta")?.unwrap_or_default().iter().copied();
    let activation = |name: &str| -> Result<Activation> {
        let name = name.to_ascii_lowercase();
        let (alpha, beta) = match name.as_str() {
            "affine" | "scaledtanh" | "hardsigmoid" => (alphas.next(), betas.next()),
            "leakyrelu" | "thresholdedrelu" | "elu" => (alphas.next(), None),
            _ => (None, None),
        };
        Ok(match name.as_str() {
            "relu" => Box::new(|node, x| node.max(x, 0.0)),
            "tanh" => Box::new(|node, x| node.unary(UnaryOp::Tanh, x)),
            "sigmoid" => Box::new(|node, x| node.unary(UnaryOp::Sigmoid, x)),
            "softplus" => Box::new(|node, x| node.unary(UnaryOp::Softplus, x)),
            "softsign" => Box::new(Emitter::softsign),
            "affine" => Box::new(move |node, x| node.add(node.mul(x, alpha.unwrap_or(1.0))?, beta.unwrap_or(0.0))),
            "scaledtanh" => Box::new(move |node, x| node.scaled_tanh(x, alpha.unwrap_or(1.0), beta.unwrap_or(1.0))),
            "hardsigmoid" => Box::new(move |node, x| node.hard_sigmoid(x, alpha.unwrap_or(0.2), beta.unwrap_or(0.5))),
            "leakyrelu" => Box::new(move |node, x| node.prelu(x, alpha.unwrap_or(0.01))),
            "thresholdedrelu" => Box::new(move |node, x| node.select(node.less(x, alpha.unwrap_or(1.0))?, 0.0, x)),
            "elu" => Box::new(move |node, x| node.elu(x, alpha.unwrap_or(1.0))),
            _ => return Err(unsupported!("the activation {name:?}")),
        })
    };
    names.into_iter().map(activation).collect()
}

/// One direction's part of a tensor that has the directions on `axis`.
fn part(node: &Node, x: ValueId, direction: i64, axis: i64) -> Result<ValueId> {
    node.squeeze(node.slice(node.widen(x)?, axis, direction, direction + 1)?, &[axis])
}

/// A last state, with zeros for each batch entry that took no step. ONNX Runtime gives those, not the initial state.
fn zero_without_steps(node: &Node, state: ValueId, x: ValueId, lengths: Option<ValueId>) -> Result<ValueId> {
    let steps = match lengths {
        Some(lengths) => node.with_unit_axes(lengths, 1)?,
        None if node.known_dim(x, 0) > Some(0) => return Ok(state),
        None => node.dim(x, 0)?,
    };
    node.select(node.equal(steps, 0_i64)?, 0.0, state)
}

fn lstm(node: &Node, quantized: bool) -> Result<Vec<ValueId>> {
    let kind = Kind::Lstm { order: [0, 2, 3, 1], input_forget: node.flag("input_forget", false)? };
    layer(node, &["Sigmoid", "Tanh", "Tanh"], kind, quantized)
}

/// The IR's cell that computes the node's steps in all its directions, if there is one.
fn usual_cell(node: &Node, defaults: &[&str], kind: Kind, directions: usize) -> Result<Option<ir::Cell>> {
    let names = node.texts("activations")?.unwrap_or_else(|| defaults.repeat(directions));
    let are = |wanted: &[&str]| {
        names.iter().zip(wanted.repeat(directions)).all(|(name, wanted)| name.eq_ignore_ascii_case(wanted))
    };
    if node.float("clip")?.is_some() {
        return Ok(None);
    }
    Ok(match kind {
        Kind::Plain if are(&["Relu"]) => Some(ir::Cell::Relu),
        _ if !are(defaults) => None,
        Kind::Plain => Some(ir::Cell::Tanh),
        Kind::Gru { linear_before_reset: true, .. } => Some(ir::Cell::Gru),
        Kind::Gru { .. } => Some(ir::Cell::GruResetBefore),
        Kind::Lstm { input_forget: false, .. } if node.optional(7).is_none() => Some(ir::Cell::Lstm),
        Kind::Lstm { .. } => None,
    })
}

/// The node's results in `f32`, with its steps as one instruction. `x` has its steps first.
fn usual_layer(
    node: &Node,
    recurrent: Recurrent,
    hidden: i64,
    x: ValueId,
    lengths: Option<ValueId>,
) -> Result<Vec<ValueId>> {
    let batch_first = node.flag("layout", false)?;
    let swap_layout = |state| if batch_first { node.transpose(state, &[1, 0, 2]) } else { Ok(state) };
    let biases: Option<[ValueId; 2]> = node.optional(3).map(|both| node.split(node.widen(both)?, 1)).transpose()?;
    let projection = |number: usize| -> Result<Projection> {
        let weights = node.widen(node.input(1 + number)?)?;
        Ok(Projection { weights, bias: biases.map(|both| both[number]), quantization: None })
    };
    let layer = Layer { recurrent, hidden, input: projection(0)?, recurrence: projection(1)? };
    let given = |state| node.optional(5 + state).map(|given| swap_layout(node.widen(given)?)).transpose();
    let initial = (0..recurrent.cell.states()).map(given).collect::<Result<Vec<_>>>()?;

    let mut results = layer.run(node, x, &initial, lengths)?;
    results[0] = node.transpose(results[0], if batch_first { &[1, 0, 2, 3] } else { &[0, 2, 1, 3] })?;
    for state in &mut results[1..] {
        *state = swap_layout(zero_without_steps(node, *state, x, lengths)?)?;
    }
    Ok(results)
}

/// Quantised weights come transposed, and their scales and zero points follow the other inputs.
fn layer(node: &Node, default_activations: &[&str], kind: Kind, quantized: bool) -> Result<Vec<ValueId>> {
    let direction = match node.text("direction")? {
        Some("reverse") => Direction::Backward,
        Some("bidirectional") => Direction::Both,
        _ => Direction::Forward,
    };
    let input = node.input(0)?;
    let recurrence = node.input(2)?;
    let batch_first = node.flag("layout", false)?;
    let hidden =
        node.size("hidden_size")?.or_else(|| *node.ty(recurrence).dims()?.get(if quantized { 1 } else { 2 })?);
    let hidden =
        hidden.and_then(|size| i32::try_from(size).ok()).ok_or_else(|| invalid!("it has no valid hidden_size"))?;
    let activations = activations(node, default_activations, direction.count())?;
    let x = node.widen(if batch_first { node.transpose(input, &[1, 0, 2])? } else { input })?;
    let lengths = node.optional(4).map(|lengths| node.cast(lengths, DType::I64)).transpose()?;
    if !quantized
        && node.dtype(x) == DType::F32
        && let Some(cell) = usual_cell(node, default_activations, kind, direction.count())?
    {
        let results = usual_layer(node, Recurrent::new(cell, direction), hidden.into(), x, lengths)?;
        return results.into_iter().map(|result| node.cast(result, node.dtype(input))).collect();
    }

    let state_axis = i64::from(batch_first);
    // For the outputs and then each state, the results of every direction.
    let mut results = vec![Vec::new(); 1 + kind.states()];
    for (number, activations) in activations.chunks(default_activations.len()).take(direction.count()).enumerate() {
        let backwards = direction.is_backward(number);
        let direction = number as i64;
        let own = |position, axis| node.optional(position).map(|x| part(node, x, direction, axis)).transpose();
        let needed = |position| part(node, node.input(position)?, direction, 0);
        let biases: Option<[ValueId; 2]> = own(3, 0)?.map(|both| node.split(both, 0)).transpose()?;
        // That of the input is number 0, and that of the state number 1.
        let projection = |number: usize| -> Result<Projection> {
            let weights = needed(1 + number)?;
            let bias = biases.map(|both| both[number]);
            if !quantized {
                return Ok(Projection { weights, bias, quantization: None });
            }
            let quantization = Quantization { scale: needed(8 + 2 * number)?, zero: needed(9 + 2 * number)? };
            Ok(Projection { weights: node.transpose(weights, &[1, 0])?, bias, quantization: Some(quantization) })
        };
        let cell = Cell {
            emitter: node,
            kind,
            hidden: hidden.into(),
            activations,
            clip: node.float("clip")?,
            input: projection(0)?,
            recurrence: projection(1)?,
            peepholes: if matches!(kind, Kind::Lstm { .. }) { own(7, 0)? } else { None },
        };
        let initial = (0..kind.states()).map(|state| own(5 + state, state_axis)).collect::<Result<Vec<_>>>()?;
        let (outputs, ends) = cell.run(x, &initial, lengths, backwards)?;
        results[0].push(node.unsqueeze(outputs, &[1])?);
        for (state, end) in results[1..].iter_mut().zip(ends) {
            state.push(node.unsqueeze(zero_without_steps(node, end, x, lengths)?, &[state_axis])?);
        }
    }
    let outputs = node.concat(&results[0], 1)?;
    let outputs = if batch_first { node.transpose(outputs, &[2, 0, 1, 3]) } else { Ok(outputs) };
    let states = results[1..].iter().map(|parts| node.concat(parts, state_axis));
    [outputs].into_iter().chain(states).map(|result| node.cast(result?, node.dtype(input))).collect()
}
