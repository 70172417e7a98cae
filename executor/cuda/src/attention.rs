//! Attention, in one kernel.

use oarlock_ir::{Attention, SpanAttention};
use oarlock_kernels::Error;

use crate::plan::{Plan, Tensor};
use crate::source::{File, Source};

/// A block's threads, queries and columns, as in attention.cu.
const THREADS: usize = 128;
const ROWS: usize = 16;
const TILE: usize = 64;

/// What the kernel reads beside queries, keys and values. With spans, a query whose weights are all 0 gives zeros.
#[derive(Default)]
struct Scoring<'a> {
    mask: Option<&'a Tensor>,
    spans: Option<&'a Tensor>,
    sinks: Option<&'a Tensor>,
    scale: f32,
    cap: Option<f32>,
    zero_nan: bool,
}

pub fn prepare(plan: &mut Plan<'_>, attention: Attention, inputs: &[Tensor], y: &Tensor) -> Result<(), Error> {
    let Attention { scale, zero_nan, .. } = attention;
    launch(plan, inputs, &Scoring { mask: inputs.get(3), scale, zero_nan, ..Scoring::default() }, y)
}

pub fn prepare_spans(
    plan: &mut Plan<'_>,
    attention: SpanAttention,
    inputs: &[Tensor],
    y: &Tensor,
) -> Result<(), Error> {
    let SpanAttention { scale, cap, .. } = attention;
    let scoring =
        Scoring { spans: inputs.get(3), mask: inputs.get(4), sinks: inputs.get(5), scale, cap, zero_nan: false };
    launch(plan, inputs, &scoring, y)
}

fn launch(plan: &mut Plan<'_>, inputs: &[Tensor], scoring: &Scoring<'_>, y: &Tensor) -> Result<(), Error> {
    // The queries stand in for what is not given, and are then not read in its place.
    let [mask, spans, sinks] = [scoring.mask, scoring.spans, scoring.sinks].map(|given| given.unwrap_or(&inputs[0]));
    let operands = [&inputs[0], &inputs[1], &inputs[2], mask, spans, sinks];
    let (batch, matrix) = y.shape.split_at(y.rank() - 2);
    let strides = operands.map(|operand| operand.broadcast_strides(y.rank()));
    let within = strides.iter().map(|strides| [strides[batch.len()] as u64, strides[batch.len() + 1] as u64]);
    let mut source = Source::new(File::Attention, "attention").writes("y", y);
    for (name, operand) in ["queries", "keys", "values", "mask", "spans", "sinks"].into_iter().zip(operands) {
        source = source.reads(name, operand);
    }
    // A mask may broadcast the scores, so their sizes come from the result and the values.
    let source = (source.walk("batch", batch, &strides).array("Strides", "strides", within))
        .size("rows", matrix[0])
        .size("width", matrix[1])
        .size("depth", inputs[0].shape[inputs[0].rank() - 1])
        .size("positions", inputs[2].shape[inputs[2].rank() - 2])
        .truth("has_mask", scoring.mask.is_some())
        .truth("has_spans", scoring.spans.is_some())
        .truth("has_sinks", scoring.sinks.is_some())
        .truth("has_cap", scoring.cap.is_some())
        .truth("zero_nan", scoring.zero_nan)
        .float("scale", scoring.scale)
        .float("cap", scoring.cap.unwrap_or_default());
    plan.launch(batch.iter().product::<usize>() * matrix[0].div_ceil(ROWS) * matrix[1].div_ceil(TILE), THREADS, source)
}
