//! Attention in which groups of query heads share their keys and values, over a cache that may be longer than what it holds.
//!
//! The new keys and values are appended to their caches, and spans say how much of those each query sees. In the usual
//! case nothing else depends on a cache's length, so the executor can append in place, and use one plan for every length.

use oarlock_ir::{DType, Op, Reduction, UnaryOp, ValueId};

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
    rotary_interleaved scale sliding_window_cache=0|1 smooth_softmax softcap v_quant_type=NONE";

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

/// The axis of a cache along which its tokens lie.
const TOKEN_AXIS: i64 = 2;

/// Where the new tokens go. All are `i64`.
struct Places {
    /// `[1]`: how many new tokens each batch entry has, with any padding.
    new: ValueId,
    /// `[batch]`: how many tokens each entry had before them.
    starts: ValueId,
    /// `[batch]`: how many it has with them, without padding.
    totals: ValueId,
    /// `[1]`: a length that no entry exceeds.
    longest: ValueId,
    /// `[batch, new]`: the position of each new token.
    positions: ValueId,
}

impl Places {
    fn new(node: &Node) -> Result<Self> {
        let new = node.dim(node.input(QUERIES)?, 1)?;
        let totals = node.flat(node.add(node.cast(node.input(LAST_POSITIONS)?, DType::I64)?, 1_i64)?)?;
        let longest = node.flat(node.cast(node.input(LONGEST_TOTAL)?, DType::I64)?)?;
        let starts = node.max(node.sub(totals, new)?, 0_i64)?;
        let mut positions = node.add(node.with_unit_axes(starts, 1)?, node.iota(new)?)?;
        if node.optional(PAST_KEYS).is_none() {
            // Looking each position up refuses one beyond the longest, as an append would.
            positions = node.gather(node.iota(longest)?, positions, 0)?;
        }
        Ok(Self { new, starts, totals, longest, positions })
    }

    /// The same places in a cache that has lost its first `evicted` tokens, which are counted for each entry.
    fn without(&self, node: &Node, evicted: ValueId) -> Result<Self> {
        Ok(Self {
            starts: node.sub(self.starts, evicted)?,
            totals: node.sub(self.totals, evicted)?,
            positions: node.sub(self.positions, node.with_unit_axes(evicted, 1)?)?,
            ..*self
        })
    }

    /// The cache at the input `past` with the new rows, and at least this long.
    fn append(&self, node: &Node, past: usize, rows: ValueId, length: ValueId) -> Result<ValueId> {
        let past = node.with_rank(node.input(past)?, 4)?;
        let rows = node.cast(rows, node.dtype(past))?;
        node.apply(Op::Append { axis: TOKEN_AXIS, ends: true }, &[past, rows, self.totals, length])
    }

    /// Which keys each query sees, as `[batch, 1, 1, new, 2]`. The span of a query in the padding may be empty.
    fn spans(&self, node: &Node) -> Result<ValueId> {
        let window = window(node)?;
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

/// How many keys a query sees at most, its own included.
fn window(node: &Node) -> Result<Option<i64>> {
    Ok(node.int("local_window_size")?.filter(|&window| window >= 0))
}

/// Attention over caches of a fixed capacity, which hold the latest tokens in order from their first row on. It gives the
/// result and the next caches.
///
/// A cache that is full drops its oldest tokens all at once, and keeps one less than a window. So how many it has dropped
/// follows from the number of tokens alone. Most steps drop none, and only append. Any other may drop tokens that its first
/// queries still see, so attention reads a longer copy, from which the next cache is then cut.
fn attend_in_window(node: &Node, new: Heads, places: &Places, scoring: Scoring) -> Result<Vec<ValueId>> {
    let Some(window) = window(node)?.filter(|&window| window > 0) else {
        return Err(invalid!("its cache holds one window, but it has no local_window_size"));
    };
    let past = node.with_rank(node.input(PAST_KEYS)?, 4)?;
    let capacity = node.dim(past, TOKEN_AXIS)?;
    let dropped_at_once = node.sub(capacity, window - 1)?;
    let dropped_at_once = node.provided(dropped_at_once, node.less(0_i64, dropped_at_once)?)?;
    let evicted = |tokens| {
        // The excess over the capacity, rounded up to whole drops.
        let drops = node.div(node.max(node.sub(tokens, window)?, 0_i64)?, dropped_at_once)?;
        node.mul(drops, dropped_at_once)
    };
    let evicted_before = evicted(places.starts)?;
    let relative = places.without(node, evicted_before)?;
    let spans = relative.spans(node)?;
    let append_and_attend = |length| -> Result<Vec<ValueId>> {
        let keys = relative.append(node, PAST_KEYS, new.keys, length)?;
        let values = relative.append(node, PAST_VALUES, new.values, length)?;
        let heads = Heads { keys: for_groups(node, keys)?, values: for_groups(node, values)?, ..new };
        Ok(vec![heads.attend_within(node, spans, scoring)?, keys, values])
    };

    let latest_start = node.reduce_all(Reduction::Max, relative.starts)?;
    let has_room = node.less_or_equal(node.add(latest_start, places.new)?, capacity)?;
    let appending = node.region(Vec::new(), |_| append_and_attend(node.list(&[0])))?;
    let sliding = node.region(Vec::new(), |_| {
        let length = node.add(capacity, places.new)?;
        let mut results = append_and_attend(length)?;
        let evicted_now = node.with_unit_axes(node.sub(evicted(places.totals)?, evicted_before)?, 3)?;
        let kept = node.add(node.with_unit_axes(node.iota(capacity)?, 1)?, evicted_now)?;
        let kept = node.min(kept, node.sub(length, 1_i64)?)?;
        let kept = node.expand(kept, node.concat(&[node.dims(past, 0, 2)?, node.list(&[1, 1])], 0)?)?;
        for cache in &mut results[1..] {
            *cache = node.apply(Op::GatherNd { batch_axes: 2 }, &[*cache, kept])?;
        }
        Ok(results)
    })?;
    node.push(Op::If, &[has_room], &[appending, sliding])
}

/// A cache in a type that attention reads: its own if that has 16 bits, and else `f32`.
fn as_read(node: &Node, cache: ValueId) -> Result<ValueId> {
    if matches!(node.dtype(cache), DType::F16 | DType::BF16) { Ok(cache) } else { node.cast(cache, DType::F32) }
}

/// A whole cache, with an axis for the heads that share it.
fn for_groups(node: &Node, cache: ValueId) -> Result<ValueId> {
    node.unsqueeze(as_read(node, cache)?, &[2])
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

/// Attention over caches that hold every token so far. It gives the result, the next caches, and what `qk_output` `shows`.
fn attend_to_all(node: &Node, new: Heads, places: &Places, scoring: Scoring, shows: i64) -> Result<Vec<ValueId>> {
    let Heads { queries, mut keys, mut values } = new;
    let has_past = node.optional(PAST_KEYS).is_some();
    if has_past {
        keys = places.append(node, PAST_KEYS, keys, places.longest)?;
        values = places.append(node, PAST_VALUES, values, places.longest)?;
    }
    // Spans are enough to keep attention within a cache, unless something else is as long as the keys.
    let takes_all = has_past && scoring.bias.is_none() && shows == 0;
    let used = |cache| {
        if takes_all {
            return for_groups(node, cache);
        }
        // The reshape refuses a cache that is shorter than the longest entry.
        let shape = [node.dims(cache, 0, 2)?, node.list(&[1]), places.longest, node.dim(cache, 3)?];
        let part = node.reshape_to(node.slice(cache, TOKEN_AXIS, 0_i64, places.longest)?, &shape)?;
        let part = node.with_rank(part, 5)?;
        if shows == 0 { as_read(node, part) } else { node.cast(part, DType::F32) }
    };
    let mut heads = Heads { queries, keys: used(keys)?, values: used(values)? };
    let spans = places.spans(node)?;
    if shows == 0 {
        return Ok(vec![heads.attend_within(node, spans, scoring)?, keys, values]);
    }
    // A cache that was appended to in place may hold anything past an entry's length, and no weight stops a NaN.
    let is_in_use = node.less(node.positions(heads.values, 3)?, node.with_unit_axes(places.totals, 4)?)?;
    heads.values = node.select(is_in_use, heads.values, 0.0)?;
    let Shown { output, scores, weights } = attend_and_show(node, heads, spans, scoring)?;
    Ok(vec![output, keys, values, if shows == 1 { scores } else { weights }])
}

fn grouped(node: &Node) -> Result<Vec<ValueId>> {
    let input = node.input(QUERIES)?;
    let count = head_count(node, "num_heads")?;
    let shared = head_count(node, "kv_num_heads")?;
    if count % shared != 0 {
        return Err(invalid!("{count} heads cannot share {shared}"));
    }
    let places = Places::new(node)?;
    let new = rotated(node, new_heads(node, count, shared)?, &places)?;
    let groups = node.list(&[shared]);
    let mut bias = None;
    if let Some(given) = node.optional(BIAS) {
        let given = node.with_rank(node.cast(given, DType::F32)?, 4)?;
        bias = Some(in_groups(node, node.slice(given, -1, 0_i64, places.longest)?, groups)?);
    }
    let scoring = Scoring { cap: node.float("softcap")?.filter(|&cap| cap > 0.0), bias, sinks: sinks(node, shared)? };
    let shows = node.int_or("qk_output", 0)?;

    let grouped = Heads { queries: in_groups(node, new.queries, groups)?, ..new };
    let mut results = if !node.flag("sliding_window_cache", false)? {
        attend_to_all(node, grouped, &places, scoring, shows)?
    } else if bias.is_none() && shows == 0 {
        attend_in_window(node, grouped, &places, scoring)?
    } else {
        return Err(unsupported!("a bias or shown scores beside a cache of one window"));
    };
    results[0] = merge_heads(node, node.reshape_like(results[0], new.queries)?, input)?;
    if let Some(shown) = results.get_mut(3) {
        *shown = node.reshape_to(*shown, &[node.dims(new.queries, 0, 3)?, places.longest])?;
    }
    results.into_iter().map(|result| node.cast(result, node.dtype(input))).collect()
}
