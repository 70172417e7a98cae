//! Operations that combine or order elements along axes.

use oarlock_ir::{DType, Normalize, Reduce, Reduction, geometry};
use oarlock_kernels::{Error, Layout, Request};

use crate::epilogue::{Epilogue, with_finish};
use crate::plan::{BLOCK, Plan, Port, Tensor};
use crate::source::{File, Source, counter, total, type_name, widened};

/// The threads that share a lane, as in lanes.cu.
#[derive(Clone, Copy)]
struct Team {
    members: usize,
    spacing: usize,
}

impl Team {
    /// Neighbouring threads read neighbouring elements: of one lane if it is contiguous, and else of many.
    fn new(lanes: usize, length: usize, is_contiguous: bool) -> Self {
        let beside = if is_contiguous { 1 } else { lanes.min(32).next_power_of_two() };
        let members = length.div_ceil(4).min(BLOCK / beside).next_power_of_two();
        Self { members, spacing: if is_contiguous { 1 } else { BLOCK / members } }
    }

    fn blocks(self, lanes: usize) -> usize {
        lanes.div_ceil(BLOCK / self.members)
    }

    fn launch(self, plan: &mut Plan<'_>, lanes: usize, source: Source) -> Result<(), Error> {
        let source = source.member(format_args!("Team team"), [self.members as u64, self.spacing as u64]);
        plan.launch(self.blocks(lanes), BLOCK, source.size("lanes", lanes))
    }
}

/// Launches a kernel with a team for each lane of a dense tensor, given the lanes' length and their elements' spacing.
fn each_lane(
    plan: &mut Plan<'_>,
    source: Source,
    x: &Tensor,
    y: &Tensor,
    [length, inner]: [usize; 2],
) -> Result<(), Error> {
    let source = source.reads("x", x).writes("y", y);
    let lanes = x.count() / length.max(1);
    Team::new(lanes, length, inner == 1).launch(plan, lanes, source.size("length", length).size("inner", inner))
}

/// The length of an axis, and the number of elements in those after it.
fn along(x: &Tensor, axis: i64) -> Result<[usize; 2], Error> {
    let axis = geometry::axis(axis, x.rank())?;
    Ok([x.shape[axis], x.shape[axis + 1..].iter().product()])
}

/// Gives a kernel the function `combine`, one step of a reduction. A mean is summed.
pub fn with_combine(source: Source, reduction: Reduction) -> Result<Source, Error> {
    let name = match reduction {
        Reduction::Sum | Reduction::Mean => "add",
        Reduction::Product => "mul",
        Reduction::Min | Reduction::Max => reduction.name(),
        _ => return Err(Error(format!("{} has no CUDA kernel", reduction.name()))),
    };
    Ok(source
        .declare(format_args!("template <class W> DEVICE W combine(W a, W b) const {{ return op_{name}(a, b); }}")))
}

pub fn reduce(
    plan: &mut Plan<'_>,
    request: &Request<'_>,
    reduce: &Reduce,
    x: &Tensor,
    y: &Tensor,
) -> Result<(), Error> {
    let given = request.operands.get(1).and_then(|operand| operand.fact.ints());
    let axes = geometry::reduced_axes(reduce, given.as_deref(), x.rank())?;
    let part = |reduced: bool| {
        x.along(x.axes().enumerate().filter(|(axis, _)| axes.contains(axis) == reduced).map(|(_, axis)| axis))
    };
    let kept = part(false);
    let reduced = part(true);
    let reduction = reduce.reduction;
    let outputs = kept.count();
    let length = reduced.count();
    let divisor = if reduction == Reduction::Mean { length } else { 1 };

    // A few long lanes would leave most of the GPU idle, so they are reduced in parts first.
    let team = reduction_team(&kept, &reduced);
    let parts = (length / team.members / 16).min(1024 / team.blocks(outputs));
    if parts < 4 {
        return reduce_parts(plan, reduction, [&kept, &reduced], 1, divisor, y);
    }
    let totals = plan.temporary(total(x.dtype), &[parts, outputs])?;
    reduce_parts(plan, reduction, [&kept, &reduced], parts, 1, &totals)?;
    reduce_parts(plan, reduction, [&totals.along([(outputs, 1)]), &totals.along([(parts, outputs)])], 1, divisor, y)
}

fn reduction_team(kept: &Tensor, reduced: &Tensor) -> Team {
    let innermost = |part: &Tensor| part.axes().rfind(|&(length, _)| length != 1).map_or(usize::MAX, |axis| axis.1);
    Team::new(kept.count(), reduced.count(), innermost(reduced) <= innermost(kept))
}

/// Writes `[parts, outputs]`. `kept` and `reduced` are the two sets of axes of one tensor.
fn reduce_parts(
    plan: &mut Plan<'_>,
    reduction: Reduction,
    [kept, reduced]: [&Tensor; 2],
    parts: usize,
    divisor: usize,
    y: &Tensor,
) -> Result<(), Error> {
    let identity = match reduction {
        Reduction::Min => format!("widen(highest<{}>())", type_name(widened(kept.dtype))),
        Reduction::Max => format!("widen(lowest<{}>())", type_name(widened(kept.dtype))),
        _ => u8::from(reduction == Reduction::Product).to_string(),
    };
    let source = with_combine(Source::new(File::Lanes, "reduce"), reduction)?
        .alias("Total", total(kept.dtype))
        .declare(format_args!("DEVICE Total identity() const {{ return {identity}; }}"))
        .reads("x", kept)
        .writes("y", y)
        .walk("kept", &kept.shape, &[&kept.strides])
        .walk("reduced", &reduced.shape, &[&reduced.strides])
        .size("outputs", kept.count())
        .size("length", reduced.count())
        .size("span", reduced.count().div_ceil(parts))
        .size("divisor", divisor);
    reduction_team(kept, reduced).launch(plan, parts * kept.count(), source)
}

pub fn softmax(plan: &mut Plan<'_>, axis: i64, log: bool, x: &Tensor, y: &Tensor) -> Result<(), Error> {
    each_lane(
        plan,
        Source::new(File::Lanes, "softmax").alias("T", widened(x.dtype)).truth("log", log),
        x,
        y,
        along(x, axis)?,
    )
}

pub fn normalize(
    plan: &mut Plan<'_>,
    normalize: &Normalize,
    x: &Tensor,
    epilogue: Option<Epilogue<'_>>,
    y: &Tensor,
) -> Result<(), Error> {
    let [length, inner] = along(x, normalize.axis)?;
    let source = Source::new(File::Lanes, "normalize").alias("T", widened(x.dtype)).truth("center", normalize.center);
    each_lane(plan, with_finish(source.float("epsilon", normalize.epsilon), epilogue, y)?, x, y, [length * inner, 1])
}

pub fn cum_sum(
    plan: &mut Plan<'_>,
    request: &Request<'_>,
    exclusive: bool,
    reverse: bool,
    x: &Tensor,
    y: &Tensor,
) -> Result<(), Error> {
    let axis = request.operands[1].fact.scalar().ok_or_else(|| Error("the axis of a sum is not known".into()))?;
    let source = Source::new(File::Lanes, "cum_sum").alias("Total", total(x.dtype));
    each_lane(plan, source.truth("exclusive", exclusive).truth("reverse", reverse), x, y, along(x, axis.to_i64())?)
}

pub fn arg_reduce(
    plan: &mut Plan<'_>,
    axis: i64,
    largest: bool,
    last: bool,
    x: &Tensor,
    y: &Tensor,
) -> Result<(), Error> {
    let source = Source::new(File::Lanes, "arg_reduce").truth("largest", largest).truth("last", last);
    each_lane(plan, source, x, y, along(x, axis)?)
}

pub fn top_k(plan: &mut Plan<'_>, axis: i64, largest: bool, x: &Tensor, y: &Tensor) -> Result<(), Error> {
    let [length, inner] = along(x, axis)?;
    let [kept, _] = along(y, axis)?;
    let places = Tensor::new(Port::Output(1), &Layout::dense(DType::I64, &y.shape));
    let source = Source::new(File::Lanes, "top_k").reads("x", x).writes("y", y).writes("places", &places);
    let source = source.size("length", length).size("inner", inner).size("kept", kept).truth("largest", largest);
    plan.for_each(if kept == 0 { 0 } else { x.count() }, source)
}

pub fn non_zero(plan: &mut Plan<'_>, x: &Tensor, y: &Tensor) -> Result<(), Error> {
    let counters: Vec<_> = (0..x.rank()).map(|axis| counter(x.rank(), axis)).collect();
    let source = Source::new(File::Lanes, "non_zero").constant("RANK", x.rank()).reads("x", x).writes("y", y).flag();
    let source = source.walk("walk", &x.shape, &counters).size("length", x.count()).size("columns", y.shape[1]);
    Team { members: BLOCK, spacing: 1 }.launch(plan, 1, source)
}
