//! Recurrent layers. The input's share of the gates is computed first, in one product. The steps are then one instruction
//! if the cells are of a usual kind ([`Layer`]), and else a loop for each direction ([`Cell`]).

use oarlock_ir::{DType, Op, Recurrent, ValueId};

use super::Emitter;
use crate::error::Result;

/// A layer in `f32` with the usual activations. Its tensors have the directions first, and the gates in ONNX's order.
pub struct Layer {
    pub recurrent: Recurrent,
    pub hidden: i64,
    /// What the input is multiplied by.
    pub input: Projection,
    /// What the state is multiplied by.
    pub recurrence: Projection,
}

impl Layer {
    /// The results of [`Op::Recurrent`] for `x`, which is `[steps, batch, features]`. A state that is not given starts at zero.
    pub fn run(
        &self,
        emit: &Emitter,
        x: ValueId,
        initial: &[Option<ValueId>],
        lengths: Option<ValueId>,
    ) -> Result<Vec<ValueId>> {
        let directions = self.recurrent.direction.count() as i64;
        let columns = self.recurrent.cell.gates() as i64 * self.hidden;
        let all_columns = emit.list(&[directions * columns]);
        let gate_shape = emit.list(&[directions, columns]);
        let zeros = |shape| emit.expand(emit.scalar(DType::F32, 0.0)?, shape);

        let x = emit.with_rank(x, 3)?;
        let weights = emit.reshape_to(self.input.weights, &[all_columns, emit.dim(self.input.weights, 2)?])?;
        let mut inputs = emit.matmul(x, emit.transpose(weights, &[1, 0])?)?;
        if let Some(bias) = self.input.bias {
            inputs = emit.add(inputs, emit.reshape(bias, all_columns)?)?;
        }
        let mut operands = vec![
            emit.reshape_to(inputs, &[emit.dims(x, 0, 2)?, gate_shape])?,
            self.recurrence.weights,
            self.recurrence.bias.map_or_else(|| zeros(gate_shape), Ok)?,
        ];
        let state_shape = emit.concat(&[emit.list(&[directions]), emit.dim(x, 1)?, emit.list(&[self.hidden])], 0)?;
        for given in initial {
            operands.push(given.map_or_else(|| zeros(state_shape), Ok)?);
        }
        operands.extend(lengths.map(|lengths| emit.flat(lengths)).transpose()?);
        emit.push(Op::Recurrent(self.recurrent), &operands, &[])
    }
}

pub type Activation = Box<dyn Fn(&Emitter, ValueId) -> Result<ValueId>>;

/// What a step computes.
#[derive(Clone, Copy)]
pub enum Kind {
    /// It has one activation.
    Plain,
    /// It has an activation for the gates, and one for the candidate.
    Gru {
        /// Whether the reset gate's rows come before the update gate's.
        reset_first: bool,
        /// Whether the reset gate scales the state's product, rather than the state.
        linear_before_reset: bool,
    },
    /// It has an activation for the gates, one for the candidate, and one for the memory.
    Lstm {
        /// Where among the four blocks of rows are the input gate, the forget gate, the candidate and the output gate.
        order: [usize; 4],
        /// Whether the forget gate is what the input gate leaves.
        input_forget: bool,
    },
}

impl Kind {
    /// How many states it carries. The first is the output.
    pub fn states(self) -> usize {
        1 + usize::from(matches!(self, Self::Lstm { .. }))
    }
}

/// The weights that take the input or the state to the gates.
#[derive(Clone, Copy)]
pub struct Projection {
    /// A matrix of `gates * hidden` rows. A [`Layer`] has one for each direction.
    pub weights: ValueId,
    pub bias: Option<ValueId>,
    /// Given if the weights are bytes. What they multiply is then quantised too.
    pub quantization: Option<Quantization>,
}

/// How bytes stand for weights.
#[derive(Clone, Copy)]
pub struct Quantization {
    pub scale: ValueId,
    pub zero: ValueId,
}

impl Projection {
    /// `x` times the weights, which the caller has transposed to `columns`, plus the bias.
    fn apply(&self, emit: &Emitter, x: ValueId, columns: ValueId) -> Result<ValueId> {
        let product = match self.quantization {
            None => emit.matmul(x, columns)?,
            Some(Quantization { scale, zero }) => {
                let x = emit.push(Op::DynamicQuantize, &[x], &[])?;
                let sums = emit.apply(Op::MatMulInteger { epilogue: None }, &[x[0], columns, x[2], zero])?;
                emit.mul(emit.cast(sums, DType::F32)?, emit.mul(x[1], scale)?)?
            }
        };
        self.bias.map_or(Ok(product), |bias| emit.add(product, bias))
    }
}

/// What one direction's steps share.
pub struct Cell<'a> {
    pub emitter: &'a Emitter,
    pub kind: Kind,
    pub hidden: i64,
    pub activations: &'a [Activation],
    /// The largest magnitude that a gate's activation is given.
    pub clip: Option<f32>,
    /// What the input is multiplied by.
    pub input: Projection,
    /// What the state is multiplied by.
    pub recurrence: Projection,
    /// The memory's weights in the input, output and forget gates.
    pub peepholes: Option<ValueId>,
}

impl Cell<'_> {
    /// The outputs for `x`, which is `[steps, batch, features]`, and the last states. A state that is not given starts
    /// at zero. Past its own length, which is `i64`, a batch entry keeps its states and gives zeros.
    pub fn run(
        &self,
        x: ValueId,
        initial: &[Option<ValueId>],
        lengths: Option<ValueId>,
        backwards: bool,
    ) -> Result<(ValueId, Vec<ValueId>)> {
        let emit = self.emitter;
        let steps = emit.dim(x, 0)?;
        let state_shape = emit.concat(&[emit.dim(x, 1)?, emit.list(&[self.hidden])], 0)?;
        let in_order = |x| match (backwards, lengths) {
            (false, _) => Ok(x),
            (true, None) => emit.reverse(x, 0),
            (true, Some(lengths)) => emit.reverse_prefixes(x, lengths, 1, 0),
        };
        let gates = self.input.apply(emit, in_order(x)?, emit.transpose(self.input.weights, &[1, 0])?)?;
        let recurrence = emit.transpose(self.recurrence.weights, &[1, 0])?;
        let zeros = || emit.expand(emit.scalar(emit.dtype(x), 0.0)?, state_shape);
        let initial = initial.iter().map(|given| given.map_or_else(zeros, Ok)).collect::<Result<Vec<_>>>()?;
        let ends = emit.counted_loop(steps, &initial, |trip, states| {
            let next = self.step(emit.gather(gates, trip, 0)?, recurrence, states)?;
            let Some(lengths) = lengths else { return Ok([&next, &next[..1]].concat()) };
            let active = emit.less(trip, emit.with_unit_axes(lengths, 1)?)?;
            let kept = next.iter().zip(states).map(|(&next, &state)| emit.select(active, next, state));
            kept.chain([emit.select(active, next[0], 0.0)]).collect()
        })?;
        // These reshapes give back the ranks that the loop hides.
        let outputs = in_order(emit.reshape_to(ends[initial.len()], &[steps, state_shape])?)?;
        let states = ends[..initial.len()].iter().map(|&end| emit.reshape(end, state_shape));
        Ok((outputs, states.collect::<Result<_>>()?))
    }

    fn activate(&self, function: usize, x: ValueId) -> Result<ValueId> {
        let clipped = self.clip.map_or(Ok(x), |limit| self.emitter.clamp(x, -limit, limit))?;
        self.activations[function](self.emitter, clipped)
    }

    /// The columns of so many gates, from number `first` on.
    fn gates(&self, x: ValueId, first: i64, count: i64) -> Result<ValueId> {
        self.emitter.slice(x, -1, first * self.hidden, (first + count) * self.hidden)
    }

    /// From the input's share of the gates and the states, to the next states.
    fn step(&self, gates: ValueId, recurrence: ValueId, states: &[ValueId]) -> Result<Vec<ValueId>> {
        let emit = self.emitter;
        let state = states[0];
        let all_gates = || emit.add(gates, self.recurrence.apply(emit, state, recurrence)?);
        match self.kind {
            Kind::Plain => Ok(vec![self.activate(0, all_gates()?)?]),
            Kind::Gru { reset_first, linear_before_reset } => {
                let recur = |state, first, count| {
                    let product = emit.matmul(state, self.gates(recurrence, first, count)?)?;
                    self.recurrence.bias.map_or(Ok(product), |bias| emit.add(product, self.gates(bias, first, count)?))
                };
                let both = self.activate(0, emit.add(self.gates(gates, 0, 2)?, recur(state, 0, 2)?)?)?;
                let both: [_; 2] = emit.split(both, -1)?;
                let update = both[usize::from(reset_first)];
                let reset = both[usize::from(!reset_first)];
                let recalled = if linear_before_reset {
                    emit.mul(reset, recur(state, 2, 1)?)?
                } else {
                    recur(emit.mul(reset, state)?, 2, 1)?
                };
                let candidate = self.activate(1, emit.add(self.gates(gates, 2, 1)?, recalled)?)?;
                Ok(vec![emit.add(emit.mul(emit.sub(1.0, update)?, candidate)?, emit.mul(update, state)?)?])
            }
            Kind::Lstm { order, input_forget } => {
                let blocks: [_; 4] = emit.split(all_gates()?, -1)?;
                let [input, forget, candidate, output] = order.map(|block| blocks[block]);
                let gate = |sum, number, memory| {
                    let peek = |peepholes| emit.add(sum, emit.mul(self.gates(peepholes, number, 1)?, memory)?);
                    self.activate(0, self.peepholes.map_or(Ok(sum), peek)?)
                };
                let input = gate(input, 0, states[1])?;
                let forget = if input_forget { emit.sub(1.0, input)? } else { gate(forget, 2, states[1])? };
                let memory = emit.add(emit.mul(forget, states[1])?, emit.mul(input, self.activate(1, candidate)?)?)?;
                Ok(vec![emit.mul(gate(output, 1, memory)?, self.activations[2](emit, memory)?)?, memory])
            }
        }
    }
}
