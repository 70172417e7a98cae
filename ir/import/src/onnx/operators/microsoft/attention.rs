//! Attention with its projection or its cache. Within, heads are `[batch, heads, length, size]`, in `f32`.

use oarlock_ir::{Attention, DType, Op, SpanAttention, UnaryOp, ValueId};

use super::fused::plus;
use super::quantized::integer_product;
use crate::error::{Result, invalid, unsupported};
use crate::onnx::node::Node;
use crate::onnx::operators::attention::merge_heads;
use crate::onnx::operators::spans::{Sight, is_seen};
use crate::onnx::table::{Operator, many};

const PROJECTED: &str = "do_rotary=0 mask_filter_value num_heads past_present_share_buffer=0 qkv_hidden_sizes \
    rotary_embedding_dim (only with do_rotary) scale unidirectional";
const QUANTIZED: &str = "do_rotary=0 mask_filter_value num_heads past_present_share_buffer=0 scale unidirectional";

pub const OPERATORS: &[Operator] = &[
    many("com.microsoft.Attention", 1, PROJECTED, projected),
    many("com.microsoft.MultiHeadAttention", 1, "mask_filter_value num_heads scale unidirectional", multi_head),
    many("com.microsoft.QAttention", 1, QUANTIZED, quantized),
];

/// What attention works on.
#[derive(Clone, Copy)]
pub struct Heads {
    pub queries: ValueId,
    pub keys: ValueId,
    pub values: ValueId,
}

impl Heads {
    /// The factor of the scores, and the queries to use with it. A factor that is not known at load goes into those.
    fn scaled(self, node: &Node) -> Result<(f32, ValueId)> {
        let size = node.dim(self.queries, -1)?;
        let usual = node.known_integer(size).map(|size| (size as f64).sqrt().recip() as f32);
        match node.float("scale")?.filter(|&scale| scale != 0.0).or(usual) {
            Some(scale) => Ok((scale, self.queries)),
            None => Ok((1.0, node.div(self.queries, node.unary(UnaryOp::Sqrt, node.cast(size, DType::F32)?)?)?)),
        }
    }

    /// The scaled product of each query with each key.
    pub fn scores(self, node: &Node) -> Result<ValueId> {
        let (scale, queries) = self.scaled(node)?;
        node.mul(node.matmul(queries, node.transpose_matrices(self.keys)?)?, scale)
    }

    /// Attention to all keys, over the last two axes.
    fn attend(self, node: &Node, bias: Option<ValueId>) -> Result<ValueId> {
        let (scale, queries) = self.scaled(node)?;
        let mut operands = vec![queries, node.transpose_matrices(self.keys)?, self.values];
        operands.extend(bias);
        node.apply(Op::Attention(Attention::new(scale)), &operands)
    }

    /// Attention to the keys in each query's span, over the last two axes.
    pub fn attend_within(self, node: &Node, spans: ValueId, scoring: Scoring) -> Result<ValueId> {
        let (scale, queries) = self.scaled(node)?;
        let mut attention = SpanAttention::new(scale);
        attention.cap = scoring.cap;
        let mut operands = vec![queries, node.transpose_matrices(self.keys)?, self.values, spans];
        operands.extend(scoring.bias);
        if let Some(sinks) = scoring.sinks {
            if scoring.bias.is_none() {
                operands.push(node.scalar(DType::F32, 0.0)?);
            }
            operands.push(sinks);
        }
        node.apply(Op::SpanAttention(attention), &operands)
    }
}

/// What changes the scores, after their scale.
#[derive(Clone, Copy, Default)]
pub struct Scoring {
    pub cap: Option<f32>,
    pub bias: Option<ValueId>,
    /// A score for each head that takes its share of the softmax, and has no value.
    pub sinks: Option<ValueId>,
}

/// The keys and the values of earlier tokens.
#[derive(Clone, Copy)]
struct Cache {
    keys: ValueId,
    values: ValueId,
}

/// The optional inputs that all three operators have, each at positions of its own.
struct Extras {
    mask: Option<ValueId>,
    /// Added to the scores.
    bias: Option<ValueId>,
    past: Option<Cache>,
}

/// What attention has computed, in `f32`.
struct Attended {
    /// With its heads merged again.
    output: ValueId,
    /// Its keys and values have the past ones before the new.
    heads: Heads,
    /// All that was added to the scores.
    bias: Option<ValueId>,
    /// The keys that each query saw, if not all.
    spans: Option<ValueId>,
}

pub fn head_count(node: &Node, name: &str) -> Result<i64> {
    let count = node.required(name, Node::int)?;
    if (1..1 << 20).contains(&count) { Ok(count) } else { Err(invalid!("{count} is not a number of heads")) }
}

/// Heads in `f32`, from `[batch, length, heads * size]`.
pub fn split_heads(node: &Node, x: ValueId, heads: i64) -> Result<ValueId> {
    let x = node.with_rank(x, 3)?;
    let shape = [node.dims(x, 0, 2)?, node.list(&[heads]), node.div(node.dim(x, 2)?, heads)?];
    node.transpose(node.reshape_to(node.cast(x, DType::F32)?, &shape)?, &[0, 2, 1, 3])
}

/// Which keys a mask leaves, so that it broadcasts against the scores.
fn unmasked(node: &Node, mask: ValueId, keys: ValueId) -> Result<ValueId> {
    match node.known_rank(mask)? {
        1 => {
            // A vector holds the end of each batch entry's keys. If it is just twice that long, their starts follow.
            let mask = node.cast(mask, DType::I64)?;
            let batch = node.dim(keys, 0)?;
            let entries = node.iota(batch)?;
            let has_starts = node.equal(node.shape(mask)?, node.mul(batch, 2_i64)?)?;
            let last_entries = node.gather(mask, node.sub(entries, batch)?, 0)?;
            let starts = node.with_unit_axes(node.select(has_starts, last_entries, 0_i64)?, 3)?;
            let ends = node.with_unit_axes(node.gather(mask, entries, 0)?, 3)?;
            let positions = node.iota(node.dim(keys, 2)?)?;
            node.and(node.less_or_equal(starts, positions)?, node.less(positions, ends)?)
        }
        2 => node.unsqueeze(node.less(0_i64, mask)?, &[1, 2]),
        3 => node.unsqueeze(node.less(0_i64, mask)?, &[1]),
        _ => Err(unsupported!("a mask of type {}", node.ty(mask))),
    }
}

fn attend_with(node: &Node, mut heads: Heads, extras: &Extras) -> Result<Attended> {
    if let Some(past) = extras.past {
        heads.keys = node.concat(&[node.cast(past.keys, DType::F32)?, heads.keys], 2)?;
        heads.values = node.concat(&[node.cast(past.values, DType::F32)?, heads.values], 2)?;
    }
    let mut bias = extras.bias.map(|bias| node.cast(bias, DType::F32)).transpose()?;
    let zero = node.scalar(DType::F32, 0.0)?;
    let masked_score = node.float_or("mask_filter_value", -10000.0)?;
    if let Some(mask) = extras.mask {
        let penalty = node.select(unmasked(node, mask, heads.keys)?, zero, masked_score)?;
        bias = Some(bias.map_or(Ok(penalty), |bias| node.add(bias, penalty))?);
    }
    let mut spans = None;
    if node.flag("unidirectional", false)? {
        let total = node.dim(heads.keys, 2)?;
        let earlier = match extras.past {
            Some(past) => node.dim(past.keys, 2)?,
            None => node.list(&[0]),
        };
        // A lone query sees every key.
        let is_alone = node.equal(node.dim(heads.queries, 2)?, 1_i64)?;
        let positions = node.add(node.positions(heads.queries, 2)?, node.select(is_alone, total, earlier)?)?;
        spans = Some(Sight { positions, before: None, after: Some(0), lengths: None }.spans(node)?);
    }
    let output = match spans {
        Some(spans) => heads.attend_within(node, spans, Scoring { bias, ..Scoring::default() })?,
        None => heads.attend(node, bias)?,
    };
    Ok(Attended { output: merge_heads(node, output, node.input(0)?)?, heads, bias, spans })
}

/// Each part of the weights gets a product of its own, whose result is then dense.
fn projected(node: &Node) -> Result<Vec<ValueId>> {
    let input = node.input(0)?;
    let count = head_count(node, "num_heads")?;
    let sizes = node.ints("qkv_hidden_sizes")?.filter(|sizes| !sizes.is_empty()).map(|sizes| node.list(sizes));
    let parts = |x| {
        node.push(Op::Split { axis: -1, parts: 3 }, &Vec::from_iter([node.widen(x)?].into_iter().chain(sizes)), &[])
    };
    let x = node.widen(input)?;
    let weights = parts(node.input(1)?)?;
    let biases = node.optional(2).map(parts).transpose()?;
    let head = |part: usize| {
        let product = node.matmul(x, weights[part])?;
        split_heads(node, biases.as_ref().map_or(Ok(product), |biases| node.add(product, biases[part]))?, count)
    };
    let heads = Heads { queries: head(0)?, keys: head(1)?, values: head(2)? };
    let extras = Extras { mask: node.optional(3), past: joint_cache(node, 4)?, bias: node.optional(5) };
    with_joint_cache(node, &attend_with(node, heads, &extras)?, node.dtype(input))
}

fn quantized(node: &Node) -> Result<Vec<ValueId>> {
    let scale = node.input(3)?;
    let product = integer_product(node, [node.input(0)?, scale], node.optional(6), [4, 7])?;
    let count = head_count(node, "num_heads")?;
    let [queries, keys, values] = node.split(plus(node, product, 2)?, -1)?.map(|part| split_heads(node, part, count));
    let heads = Heads { queries: queries?, keys: keys?, values: values? };
    let extras = Extras { mask: node.optional(5), past: joint_cache(node, 8)?, bias: None };
    with_joint_cache(node, &attend_with(node, heads, &extras)?, node.dtype(scale))
}

/// The input at this position, which holds the past keys and values in one tensor.
fn joint_cache(node: &Node, position: usize) -> Result<Option<Cache>> {
    let Some(both) = node.optional(position) else { return Ok(None) };
    let half = |half: i64| node.gather(both, node.scalar(DType::I64, half)?, 0);
    Ok(Some(Cache { keys: half(0)?, values: half(1)? }))
}

/// The outputs of an operator that gives its keys and values in one tensor.
fn with_joint_cache(node: &Node, attended: &Attended, dtype: DType) -> Result<Vec<ValueId>> {
    let mut results = vec![node.cast(attended.output, dtype)?];
    if node.wants(1) {
        let halves = [node.unsqueeze(attended.heads.keys, &[0])?, node.unsqueeze(attended.heads.values, &[0])?];
        results.push(node.cast(node.concat(&halves, 0)?, dtype)?);
    }
    Ok(results)
}

fn multi_head(node: &Node) -> Result<Vec<ValueId>> {
    let count = head_count(node, "num_heads")?;
    let queries = node.input(0)?;
    let (Some(keys), Some(values)) = (node.optional(1), node.optional(2)) else {
        return Err(unsupported!("queries, keys or values that are packed together"));
    };
    let head = |x, part: i64| {
        // Keys and values that come as heads have their bias already.
        if part > 0 && node.known_rank(x)? == 4 {
            return node.cast(x, DType::F32);
        }
        let start = node.mul(node.dim(queries, 2)?, part)?;
        let biased = |bias| node.add(x, node.slice(bias, 0, start, node.add(start, node.dim(x, 2)?)?)?);
        split_heads(node, node.optional(3).map_or(Ok(x), biased)?, count)
    };
    let heads = Heads { queries: head(queries, 0)?, keys: head(keys, 1)?, values: head(values, 2)? };

    // With a past length, the caches have room to spare. Only their start is read, and the rest is passed on.
    let past_length = node.optional(8).map(|length| node.flat(node.cast(length, DType::I64)?)).transpose()?;
    let held = |cache| past_length.map_or(Ok(cache), |length| node.slice(cache, 2, 0_i64, length));
    let past = match node.optional(6) {
        Some(keys) => Some(Cache { keys: held(keys)?, values: held(node.input(7)?)? }),
        None => None,
    };
    let attended = attend_with(node, heads, &Extras { mask: node.optional(4), bias: node.optional(5), past })?;
    let dtype = node.dtype(queries);
    let present = |used, position| {
        let used = node.cast(used, dtype)?;
        match (past_length, node.optional(position)) {
            (Some(_), Some(cache)) => node.concat(&[used, node.slice(cache, 2, node.dim(used, 2)?, i64::MAX)?], 2),
            _ => Ok(used),
        }
    };
    let mut results =
        vec![node.cast(attended.output, dtype)?, present(attended.heads.keys, 6)?, present(attended.heads.values, 7)?];
    if node.wants(3) {
        let mut scores = attended.heads.scores(node)?;
        if let Some(bias) = attended.bias {
            scores = node.add(scores, bias)?;
        }
        if let Some(spans) = attended.spans {
            let seen = is_seen(node, spans, node.dim(attended.heads.keys, 2)?)?;
            scores = node.select(seen, scores, f64::NEG_INFINITY)?;
        }
        results.push(node.cast(scores, dtype)?);
    }
    Ok(results)
}
