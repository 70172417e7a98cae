//! Moves channels last. Each convolution gets a transpose on either side, and an instruction that reads the one after
//! it is rebuilt on the other side of it, so transposes sink until they meet the next convolution's or an output.

use slotmap::SecondaryMap;

use super::rewrite::{Result, Rewriter, Rule};
use crate::program::Values;
use crate::{DType, Instruction, Op, Program, Reduce, ValueId, geometry};

pub struct ChannelsLast {
    /// The old values that lead to a convolution through instructions that can be moved.
    upstream: SecondaryMap<ValueId, ()>,
    /// The transposes that this pass has made. One of the model's own sinks only towards a convolution.
    made: SecondaryMap<ValueId, ()>,
}

impl ChannelsLast {
    pub fn new(program: &Program) -> Self {
        let mut upstream = SecondaryMap::new();
        for instruction in program.walk().into_iter().rev().map(|id| program.instruction(id)) {
            let leads_on = |&result: &ValueId| {
                let rank = program.ty(result).rank().filter(|&rank| rank >= 3 && upstream.contains_key(result));
                rank.is_some_and(|rank| plan(program, &instruction.op, &instruction.operands, rank).is_some())
            };
            if wants_channels_last(instruction) || instruction.results.iter().any(leads_on) {
                upstream.extend(instruction.operands.iter().map(|&operand| (operand, ())));
            }
        }
        Self { upstream, made: SecondaryMap::new() }
    }
}

pub fn wants_channels_last(instruction: &Instruction) -> bool {
    matches!(instruction.op, Op::Conv(_) | Op::ConvInteger(_))
}

fn to_last(rank: usize) -> impl Iterator<Item = usize> {
    [0].into_iter().chain(2..rank).chain([1])
}

/// For each axis with channels first, where it is with channels last.
fn to_first(rank: usize) -> Vec<usize> {
    [0, rank - 1].into_iter().chain(1..rank - 1).collect()
}

/// The value with channels last that `value` is a transpose of.
fn twin(program: &Program, value: ValueId) -> Option<ValueId> {
    let producer = program.producer(value)?;
    let Op::Transpose { permutation: Some(order) } = &producer.op else { return None };
    (order.len() >= 3 && *order == to_first(order.len())).then_some(producer.operands[0])
}

/// A value of up to `rank` axes, as it broadcasts against images with channels last.
fn moved(rewriter: &mut Rewriter<'_>, mut value: ValueId, rank: usize) -> Result<ValueId> {
    let program = rewriter.new_program();
    let own_rank = program.ty(value).rank().unwrap_or(rank);
    if let Some(Instruction { op: Op::Dequantize, operands, .. }) = program.producer(value)
        && let [bytes, scale, zero] = operands[..]
        && [scale, zero].iter().all(|&parameter| program.ty(parameter).rank() == Some(0))
    {
        // The bytes are fewer to move, and a convolution may have moved them already.
        let bytes = moved(rewriter, bytes, rank)?;
        return rewriter.builder.apply(Op::Dequantize, &[bytes, scale, zero]);
    }
    if own_rank < rank {
        let axes = rewriter.ints(0..rank - own_rank);
        value = rewriter.builder.apply(Op::Unsqueeze, &[value, axes])?;
    }
    match twin(rewriter.new_program(), value) {
        Some(twin) => Ok(twin),
        None => rewriter.builder.apply(Op::Transpose { permutation: Some(to_last(rank).collect()) }, &[value]),
    }
}

/// How an instruction is rebuilt.
struct Move {
    op: Op,
    /// How many of the first operands are images.
    images: usize,
    /// An operand that lists axes, and what it must list instead.
    axes: Option<(usize, Vec<usize>)>,
    /// Whether the results have the images' axes, and so need a transpose.
    keeps_axes: bool,
}

fn plan(program: &Program, op: &Op, operands: &[ValueId], rank: usize) -> Option<Move> {
    let position = to_first(rank);
    let axis = |axis: i64| Some(position[geometry::axis(axis, rank).ok()?] as i64);
    let listed =
        |operand: usize| geometry::optional_ints(operands.get(operand).map(|&value| program.fact(value)).as_ref());
    let remap = |axes: Vec<usize>| axes.into_iter().map(|axis| position[axis]).collect::<Vec<_>>();
    let mut plan = Move { op: op.clone(), images: 1, axes: None, keeps_axes: true };
    match &mut plan.op {
        _ if op.is_elementwise() => plan.images = operands.len(),
        Op::Concat { axis: joined } => {
            *joined = axis(*joined)?;
            plan.images = operands.len();
        }
        Op::Split { axis: along, .. } | Op::Softmax { axis: along, .. } => *along = axis(*along)?,
        // Picking rows or columns moves whole pixels. Picking channels would move single elements.
        Op::Gather { axis: along } if program.ty(operands[1]).rank() == Some(1) => {
            *along = axis(*along).filter(|&moved| moved + 1 < rank as i64)?;
        }
        Op::Pool(pool) if !pool.window.channels_last && !pool.kind.gives_positions() => {
            pool.window.channels_last = true;
        }
        Op::Resize(resize) => {
            let axes = remap(geometry::axes(resize.axes.as_deref(), rank, rank).ok()?);
            resize.axes = Some(axes.into_iter().map(|axis| axis as i64).collect());
        }
        Op::Pad(_) => plan.axes = Some((3, remap(geometry::axes(listed(3)?.as_deref(), rank, rank).ok()?))),
        Op::Slice => {
            let count = program.ty(operands[1]).element_count()?;
            plan.axes = Some((3, remap(geometry::axes(listed(3)?.as_deref(), count, rank).ok()?)));
        }
        Op::Reduce(reduce) => {
            let axes = geometry::reduced_axes(reduce, listed(1)?.as_deref(), rank).ok()?;
            plan.keeps_axes = reduce.keep_axes;
            if !reduce.keep_axes
                && !(0..rank).filter(|axis| !axes.contains(axis)).map(|axis| position[axis]).is_sorted()
            {
                return None;
            }
            *reduce = Reduce { empty_means_all: false, ..*reduce };
            plan.axes = Some((1, remap(axes)));
        }
        _ => return None,
    }
    let broadcasts = op.is_elementwise();
    let fits = |&value: &ValueId| program.ty(value).rank().is_some_and(|own| own == rank || (broadcasts && own < rank));
    operands[..plan.images].iter().all(fits).then_some(plan)
}

impl Rule for ChannelsLast {
    fn rewrite(&mut self, rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<Values>> {
        let program = rewriter.new_program();
        let mut operands = rewriter.operands(instruction)?;
        let chosen = match &instruction.op {
            op @ (Op::Conv(conv) | Op::ConvInteger(conv))
                if !conv.window.channels_last
                    && conv.epilogue.is_none()
                    && (op.sums_integers() || program.ty(operands[0]).dtype() == DType::F32) =>
            {
                let rank = conv.window.strides.len() + 2;
                let mut conv = conv.clone();
                conv.window.channels_last = true;
                let op = if op.sums_integers() { Op::ConvInteger(conv) } else { Op::Conv(conv) };
                let plan = Move { op, images: 1, axes: None, keeps_axes: true };
                program.ty(operands[0]).rank().is_none_or(|own| own == rank).then_some((plan, rank))
            }
            op => {
                let is_upstream = instruction.results.iter().any(|&result| self.upstream.contains_key(result));
                let has_twin =
                    |&value: &ValueId| twin(program, value).is_some() && (is_upstream || self.made.contains_key(value));
                let rank =
                    operands.iter().filter(|value| has_twin(value)).filter_map(|&value| program.ty(value).rank()).max();
                let plan = rank.and_then(|rank| Some((plan(program, op, &operands, rank)?, rank)));
                plan.filter(|(plan, _)| operands[..plan.images].iter().any(has_twin))
            }
        };
        let Some((plan, rank)) = chosen else { return Ok(None) };
        for operand in &mut operands[..plan.images] {
            if rewriter.new_program().ty(*operand).rank() != Some(0) {
                *operand = moved(rewriter, *operand, rank)?;
            }
        }
        if let Some((position, axes)) = plan.axes {
            let axes = rewriter.ints(axes);
            operands.resize(operands.len().max(position + 1), axes);
            operands[position] = axes;
        }
        let results: Values = rewriter.builder.push(plan.op, &operands, &[])?.into();
        if !plan.keeps_axes {
            return Ok(Some(results));
        }
        let restore = |result| rewriter.builder.apply(Op::Transpose { permutation: Some(to_first(rank)) }, &[result]);
        let restored: Values = results.into_iter().map(restore).collect::<Result<_>>()?;
        self.made.extend(restored.iter().map(|&value| (value, ())));
        Ok(Some(restored))
    }
}
