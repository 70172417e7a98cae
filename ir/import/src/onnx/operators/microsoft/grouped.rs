//! Attention in which groups of query heads share their keys and values, over a cache that may be longer than what it holds.

use oarlock_ir::{DType, Op, UnaryOp, ValueId};

use super::attention::{Heads, Scoring, head_count, split_heads};
use super::rotary::Rotation;
use crate::error::{Result, invalid, unsupported};
use crate::onnx::node::Node;
use crate::onnx::operators::attention::merge_heads;
use crate::onnx::operators::spans::{Sight, in_groups, is_seen};
use crate::onnx::table::{Operator, many};

const ATTRIBUTES: &str = "causal=0|1 do_rotary k_norm_epsilon (only with a norm's weights, which are refused) \
    k_quant_type=NONE kv_cache_bit_width (only for a quantised cache, which is refused) kv_num_heads local_window_size \
    num_heads q_norm_epsilon (as k_norm_epsilon) qk_norm_epsilon (as k_norm_epsilon) qk_output=0|1|2 \
    rotary_interleaved scale sliding_window_cache=0 smooth_softmax softcap v_quant_type=NONE";

pub const OPERATORS: &[Operator] = &[many("com.microsoft.GroupQueryAttention", 1, ATTRIBUTES, grouped)];

// The positions of its inputs.
const QUERIES: usize = 0;
const KEYS: usize = 1;
const VALUES: usize = 2;
const PAST_KEYS: usize = 3;
const PAST_VALUES: usize = 4;
const LAST_POSITIONS: usize = 5;
const LONGEST_TOTAL: usize = 6;
const COSINES: usize = 7;
const SINES: usize = 8;
const POSITION_IDS: usize = 9;
const BIAS: usize = 10;
const SINKS: usize = 11;

/// Where the new tokens go. All are `i64`.
struct Places {
    /// `[1]`: how many new tokens each batch entry has, with any padding.
    new: ValueId,
    /// `[batch, 1]`: how many tokens each entry had before them.
    starts: ValueId,
    /// `[batch, 1]`: how many it has with them, without padding.
    totals: ValueId,
    /// `[1]`: a length that no entry exceeds. Attention reads so much of the cache.
    longest: ValueId,
    /// `[batch, new]`: the position of each new token.
    positions: ValueId,
}

impl Places {
    fn new(node: &Node) -> Result<Self> {
        let new = node.dim(node.input(QUERIES)?, 1)?;
        let totals = node.with_unit_axes(node.add(node.cast(node.input(LAST_POSITIONS)?, DType::I64)?, 1_i64)?, 1)?;
        let longest = node.flat(node.cast(node.input(LONGEST_TOTAL)?, DType::I64)?)?;
        let starts = node.max(node.sub(totals, new)?, 0_i64)?;
        // Looking each position up refuses one beyond the longest.
        let positions = node.gather(node.iota(longest)?, node.add(starts, node.iota(new)?)?, 0)?;
        Ok(Self { new, starts, totals, longest, positions })
    }

    /// For each position of the next cache, as `[batch, heads, room, 1]`: the row that it takes of the new rows, one row of
    /// zeros, and the past rows, in that order.
    fn cache_sources(&self, node: &Node, past: ValueId) -> Result<ValueId> {
        let room = node.iota(node.max(self.longest, node.dim(past, 2)?)?)?;
        let past_rows = node.add(room, node.add(self.new, 1_i64)?)?;
        let new_rows_or_zeros = node.min(node.sub(room, self.starts)?, self.new)?;
        let sources = node.select(node.less(room, self.starts)?, past_rows, new_rows_or_zeros)?;
        node.expand(node.unsqueeze(sources, &[1, 3])?, node.concat(&[node.dims(past, 0, 2)?, node.list(&[1, 1])], 0)?)
    }

    /// Which keys each query sees, as `[batch, 1, 1, new, 2]`. The span of a query in the padding may be empty.
    fn spans(&self, node: &Node) -> Result<ValueId> {
        // How many keys a query sees at most, its own included.
        let window = node.int("local_window_size")?.filter(|&window| window >= 0);
        let is_causal = node.flag("causal", true)?;
        if window.is_some() && !is_causal {
            return Err(unsupported!("a window on attention that is not causal"));
        }
        let sight = Sight {
            positions: node.unsqueeze(self.positions, &[1, 2, 4])?,
            before: window.map(|window| window - 1),
            after: is_causal.then_some(0),
            lengths: Some(node.with_unit_axes(self.totals, 4)?),
        };
        sight.spans(node)
    }
}

/// The next cache: each batch entry's old rows, its new ones, and zeros. The unused part of the past cache is never read,
/// since it may hold anything, and a mask does not stop a NaN.
fn next_cache(node: &Node, past: ValueId, new: ValueId, sources: ValueId) -> Result<ValueId> {
    let one_row = node.concat(&[node.dims(new, 0, 2)?, node.list(&[1]), node.dim(new, 3)?], 0)?;
    let zeros = node.expand(node.scalar(DType::F32, 0.0)?, one_row)?;
    let rows = node.concat(&[new, zeros, node.cast(past, DType::F32)?], 2)?;
    node.apply(Op::GatherNd { batch_axes: 2 }, &[rows, sources])
}

/// The heads of the new tokens. Without keys, all three kinds are packed in the first input.
fn new_heads(node: &Node, count: i64, shared: i64) -> Result<Heads> {
    let input = node.input(QUERIES)?;
    let Some(keys) = node.optional(KEYS) else {
        let packed = [split_heads(node, input, count + 2 * shared)?, node.list(&[count, shared, shared])];
        let parts = node.push(Op::Split { axis: 1, parts: 3 }, &packed, &[])?;
        return Ok(Heads { queries: parts[0], keys: parts[1], values: parts[2] });
    };
    Ok(Heads {
        queries: split_heads(node, input, count)?,
        keys: split_heads(node, keys, shared)?,
        values: split_heads(node, node.input(VALUES)?, shared)?,
    })
}

fn rotated(node: &Node, heads: Heads, places: &Places) -> Result<Heads> {
    let interleaved = node.flag("rotary_interleaved", false)?;
    if !node.flag("do_rotary", false)? {
        return Ok(heads);
    }
    let mut positions = places.positions;
    if let Some(given) = node.optional(POSITION_IDS) {
        // Of the positions that are given for a first prompt, only the first is read.
        let counted = node.add(node.slice(node.flat(given)?, 0, 0_i64, 1_i64)?, node.iota(places.new)?)?;
        positions = node.select(node.equal(places.longest, places.new)?, counted, given)?;
    }
    let rotation = Rotation { cosines: node.input(COSINES)?, sines: node.input(SINES)?, interleaved };
    let queries = rotation.apply(node, heads.queries, positions)?;
    Ok(Heads { queries, keys: rotation.apply(node, heads.keys, positions)?, ..heads })
}

/// A score for each head that takes its share of the softmax, and has no value.
fn sinks(node: &Node, shared: i64) -> Result<Option<ValueId>> {
    let is_smooth = node.int("smooth_softmax")? == Some(1);
    match node.optional(SINKS) {
        Some(sinks) => node.reshape(node.cast(sinks, DType::F32)?, node.list(&[shared, -1, 1, 1])).map(Some),
        None if is_smooth => node.with_unit_axes(node.scalar(DType::F32, 0.0)?, 0).map(Some),
        None => Ok(None),
    }
}

fn softmax_with_sinks(node: &Node, scores: ValueId, sinks: Option<ValueId>) -> Result<ValueId> {
    let softmax = |scores| node.apply(Op::Softmax { axis: -1, log: false }, &[scores]);
    let Some(sinks) = sinks else { return softmax(scores) };
    let column = node.expand(sinks, node.concat(&[node.dims(scores, 0, -1)?, node.list(&[1])], 0)?)?;
    node.slice(softmax(node.concat(&[scores, column], -1)?)?, -1, 0_i64, -1_i64)
}

/// What a node that shows its scores or its weights computes.
struct Shown {
    output: ValueId,
    /// Zero for keys that are not seen.
    scores: ValueId,
    weights: ValueId,
}

/// Attention with all its scores stored.
fn attend_and_show(node: &Node, heads: Heads, spans: ValueId, scoring: Scoring) -> Result<Shown> {
    let mut scores = heads.scores(node)?;
    if let Some(cap) = scoring.cap {
        scores = node.mul(node.unary(UnaryOp::Tanh, node.div(scores, cap)?)?, cap)?;
    }
    if let Some(bias) = scoring.bias {
        scores = node.add(scores, bias)?;
    }
    let seen = is_seen(node, spans, node.dim(heads.keys, -2)?)?;
    let weights = softmax_with_sinks(node, node.select(seen, scores, f64::NEG_INFINITY)?, scoring.sinks)?;
    // The softmax of a query that sees no key is NaN.
    let weights = node.select(seen, weights, 0.0)?;
    Ok(Shown { output: node.matmul(weights, heads.values)?, scores: node.select(seen, scores, 0.0)?, weights })
}

fn grouped(node: &Node) -> Result<Vec<ValueId>> {
    let input = node.input(QUERIES)?;
    let count = head_count(node, "num_heads")?;
    let shared = head_count(node, "kv_num_heads")?;
    if count % shared != 0 {
        return Err(invalid!("{count} heads cannot share {shared}"));
    }
    let places = Places::new(node)?;
    let Heads { queries, mut keys, mut values } = rotated(node, new_heads(node, count, shared)?, &places)?;
    if let Some(past_keys) = node.optional(PAST_KEYS) {
        let past_keys = node.with_rank(past_keys, 4)?;
        let sources = places.cache_sources(node, past_keys)?;
        keys = next_cache(node, past_keys, keys, sources)?;
        values = next_cache(node, node.with_rank(node.input(PAST_VALUES)?, 4)?, values, sources)?;
    }

    let groups = node.list(&[shared]);
    let mut bias = None;
    if let Some(given) = node.optional(BIAS) {
        let given = node.with_rank(node.cast(given, DType::F32)?, 4)?;
        bias = Some(in_groups(node, node.slice(given, -1, 0_i64, places.longest)?, groups)?);
    }
    // The reshape refuses a cache that is shorter than the longest entry.
    let used = |cache| {
        let shape = [node.dims(cache, 0, 2)?, node.list(&[1]), places.longest, node.dim(cache, 3)?];
        node.with_rank(node.reshape_to(node.slice(cache, 2, 0_i64, places.longest)?, &shape)?, 5)
    };
    let heads = Heads { queries: in_groups(node, queries, groups)?, keys: used(keys)?, values: used(values)? };
    let spans = places.spans(node)?;
    let scoring = Scoring { cap: node.float("softcap")?.filter(|&cap| cap > 0.0), bias, sinks: sinks(node, shared)? };

    let mut shown = None;
    let output = match node.int_or("qk_output", 0)? {
        0 => heads.attend_within(node, spans, scoring)?,
        shows => {
            let Shown { output, scores, weights } = attend_and_show(node, heads, spans, scoring)?;
            shown = Some(if shows == 1 { scores } else { weights });
            output
        }
    };
    let mut results = vec![merge_heads(node, node.reshape_like(output, queries)?, input)?, keys, values];
    if let Some(shown) = shown {
        results.push(node.reshape_to(shown, &[node.dims(queries, 0, 3)?, places.longest])?);
    }
    results.into_iter().map(|result| node.cast(result, node.dtype(input))).collect()
}
