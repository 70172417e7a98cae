//! Attention, and the operators that go with it in sequence models.

use oarlock_ir::{Attention, Conv, DType, Op, Padding, Reduction, SpanAttention, UnaryOp, ValueId, Window};

use super::spans::{Sight, in_groups, is_seen};
use crate::error::{Result, invalid, unsupported};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, many, one};

const ATTENTION: &str = "is_causal kv_num_heads (only for rank 3) q_num_heads (only for rank 3) \
    qk_matmul_output_mode=0|1|2|3 (only for the fourth output) scale softcap softmax_precision=TYPE \
    left_window_size@25.. right_window_size@25..";

pub const OPERATORS: &[Operator] = &[
    one("ai.onnx.preview.FlexAttention", 1, "prob_mod scale score_mod softmax_precision=TYPE", flex_attention),
    many("Attention", 23, ATTENTION, attention),
    many("CausalConvWithState", 27, "activation=none|silu|swish dilation@29..", causal_conv),
    one("RotaryEmbedding", 23, "interleaved num_heads (only for rank 3) rotary_embedding_dim", rotary_embedding),
];

/// Whether the heads of `x` lie side by side in its last axis, rather than on an axis of their own.
fn heads_are_merged(node: &Node, x: ValueId) -> Result<bool> {
    match node.known_rank(x)? {
        rank @ (3 | 4) => Ok(rank == 3),
        _ => Err(invalid!("an operand is {}, where a rank of 3 or 4 is needed", node.ty(x))),
    }
}

/// `x` as `[batch, heads, length, size]`. The attribute `count` gives the heads, if they are merged.
fn split_heads(node: &Node, x: ValueId, count: &str) -> Result<ValueId> {
    if !heads_are_merged(node, x)? {
        return Ok(x);
    }
    let heads = node.required(count, Node::int)?;
    let shape = [node.dims(x, 0, 2)?, node.list(&[heads]), node.div(node.dim(x, 2)?, heads)?];
    node.transpose(node.reshape_to(x, &shape)?, &[0, 2, 1, 3])
}

/// Undoes what [`split_heads`] did to `original`.
pub fn merge_heads(node: &Node, x: ValueId, original: ValueId) -> Result<ValueId> {
    if !heads_are_merged(node, original)? {
        return Ok(x);
    }
    let shape = [node.dims(original, 0, 2)?, node.mul(node.dim(x, 1)?, node.dim(x, 3)?)?];
    node.reshape_to(node.transpose(x, &[0, 2, 1, 3])?, &shape)
}

/// Whether keys or values are known to have a head for each of the queries'.
fn has_all_heads(node: &Node, x: ValueId, queries: ValueId) -> bool {
    node.known_dim(x, 1).is_some_and(|heads| Some(heads) == node.known_dim(queries, 1))
}

/// Keys or values with a head for each of the queries'.
fn repeat_heads(node: &Node, x: ValueId, queries: ValueId) -> Result<ValueId> {
    if has_all_heads(node, x, queries) {
        return Ok(x);
    }
    let wanted = node.dim(queries, 1)?;
    node.gather(x, node.div(node.iota(wanted)?, node.div(wanted, node.dim(x, 1)?)?)?, 1)
}

/// The node's mask, as numbers to add to the scores of all the keys.
fn given_bias(node: &Node, dtype: DType, keys: ValueId) -> Result<Option<ValueId>> {
    let Some(mask) = node.optional(3) else { return Ok(None) };
    let never = node.scalar(dtype, f64::NEG_INFINITY)?;
    let mask = if node.dtype(mask) == DType::Bool { node.select(mask, 0.0, never)? } else { node.cast(mask, dtype)? };
    let missing = node.max(node.sub(node.dim(keys, 2)?, node.dim(mask, -1)?)?, 0_i64)?;
    node.pad_end(mask, -1, missing, never).map(Some)
}

fn sight(node: &Node, queries: ValueId) -> Result<Sight> {
    let count = node.dim(queries, 2)?;
    let lengths = node.optional(6).map(|lengths| node.with_unit_axes(lengths, 3)).transpose()?;
    let earlier_keys = match (node.optional(4), lengths) {
        (Some(past), _) => node.dim(past, 2)?,
        (None, Some(lengths)) => node.sub(lengths, count)?,
        (None, None) => node.list(&[0]),
    };
    let window = |name| node.int(name).map(|size| size.filter(|&size| size >= 0));
    let right = window("right_window_size")?;
    Ok(Sight {
        positions: node.add(node.with_unit_axes(node.iota(count)?, 1)?, earlier_keys)?,
        before: window("left_window_size")?,
        after: if node.flag("is_causal", false)? { Some(0) } else { right },
        lengths,
    })
}

/// What broadcasts against the scores, with its heads [in groups](in_groups).
fn grouped_like_scores(node: &Node, x: ValueId, shared: ValueId) -> Result<ValueId> {
    let missing_axes = Vec::from_iter(0..4 - node.known_rank(x)? as i64);
    in_groups(node, if missing_axes.is_empty() { x } else { node.unsqueeze(x, &missing_axes)? }, shared)
}

/// Attention in `f32` that repeats no head, and builds no mask beside the `bias` that it is given.
fn attend_within_sight(
    node: &Node,
    attention: SpanAttention,
    [queries, keys, values]: [ValueId; 3],
    sight: &Sight,
    bias: Option<ValueId>,
) -> Result<ValueId> {
    let shared = node.dim(keys, 1)?;
    let for_groups = |x| node.unsqueeze(node.cast(x, DType::F32)?, &[2]);
    let mut operands = vec![
        in_groups(node, queries, shared)?,
        node.transpose_matrices(for_groups(keys)?)?,
        for_groups(values)?,
        grouped_like_scores(node, sight.spans(node)?, shared)?,
    ];
    if let Some(bias) = bias {
        operands.push(grouped_like_scores(node, bias, shared)?);
    }
    let grouped = node.apply(Op::SpanAttention(attention), &operands)?;
    node.reshape_to(grouped, &[node.dims(queries, 0, 3)?, node.dim(values, 3)?])
}

/// Keys or values with zeros past each batch entry's length, if lengths are given. That part of a cache may hold
/// anything, and a mask does not stop a NaN.
fn in_use(node: &Node, cache: ValueId) -> Result<ValueId> {
    let Some(lengths) = node.optional(6) else { return Ok(cache) };
    node.select(node.less(node.positions(cache, 2)?, node.with_unit_axes(lengths, 3)?)?, cache, 0.0)
}

fn attention(node: &Node) -> Result<Vec<ValueId>> {
    let input = node.input(0)?;
    let with_past = |position, past| {
        let new = split_heads(node, node.input(position)?, "kv_num_heads")?;
        node.optional(past).map_or(Ok(new), |past| node.concat(&[past, new], 2))
    };
    let present_keys = with_past(1, 4)?;
    let present_values = with_past(2, 5)?;
    let mut queries = node.widen(split_heads(node, input, "q_num_heads")?)?;
    if node.element_type("softmax_precision")? == Some(DType::F64) {
        queries = node.cast(queries, DType::F64)?;
    }
    let dtype = node.dtype(queries);
    let scale = match node.float("scale")? {
        Some(scale) => Some(f64::from(scale)),
        None => node.known_dim(queries, 3).map(|size| (size as f64).sqrt().recip()),
    };
    let over_root = |x| node.div(x, node.unary(UnaryOp::Sqrt, node.cast(node.dim(queries, 3)?, dtype)?)?);
    let cap = node.float("softcap")?.filter(|&cap| cap > 0.0);
    let sight = sight(node, queries)?;
    let mut bias = given_bias(node, dtype, present_keys)?;
    let finish = |y| merge_heads(node, node.cast(y, node.dtype(input))?, input);

    let has_kernel = dtype == DType::F32 && !node.wants(3);
    let is_plain = !sight.is_limited() && cap.is_none() && has_all_heads(node, present_keys, queries);
    if has_kernel && (!is_plain || scale.is_none()) {
        let mut attention = SpanAttention::new(scale.unwrap_or(1.0) as f32);
        attention.cap = cap;
        let scaled = if scale.is_some() { queries } else { over_root(queries)? };
        let y = attend_within_sight(node, attention, [scaled, present_keys, present_values], &sight, bias)?;
        return Ok(vec![finish(y)?, present_keys, present_values]);
    }

    // The fourth output can show the scores of keys that are masked.
    let keys = if node.wants(3) && node.int_or("qk_matmul_output_mode", 0)? < 2 {
        present_keys
    } else {
        in_use(node, present_keys)?
    };
    let keys = node.transpose(node.cast(repeat_heads(node, keys, queries)?, dtype)?, &[0, 1, 3, 2])?;
    let values = node.cast(repeat_heads(node, in_use(node, present_values)?, queries)?, dtype)?;
    if sight.is_limited() {
        let seen = is_seen(node, sight.spans(node)?, node.dim(present_keys, 2)?)?;
        bias = Some(node.select(seen, bias.map_or_else(|| node.scalar(dtype, 0.0), Ok)?, f64::NEG_INFINITY)?);
    }
    // A query that may see no key gives zeros, not NaN.
    let is_blind = |bias| node.equal(node.reduce(Reduction::Max, bias, node.list(&[-1]), true)?, f64::NEG_INFINITY);
    let blind = bias.map(is_blind).transpose()?;
    let zero_blind = |x| blind.map_or(Ok(x), |blind| node.select(blind, 0.0, x));
    if has_kernel && let Some(scale) = scale {
        let operands = Vec::from_iter([queries, keys, values].into_iter().chain(bias));
        let y = node.apply(Op::Attention(Attention::new(scale as f32)), &operands)?;
        return Ok(vec![finish(zero_blind(y)?)?, present_keys, present_values]);
    }
    let product = node.matmul(queries, keys)?;
    let scores = match scale {
        Some(scale) => node.mul(product, scale)?,
        None => over_root(product)?,
    };
    let capped = cap.map_or(Ok(scores), |cap| node.mul(node.unary(UnaryOp::Tanh, node.div(scores, cap)?)?, cap))?;
    let biased = bias.map_or(Ok(capped), |bias| node.add(capped, bias))?;
    let weights = zero_blind(node.apply(Op::Softmax { axis: -1, log: false }, &[biased])?)?;
    let shown = match node.int_or("qk_matmul_output_mode", 0)? {
        0 => scores,
        1 => capped,
        2 => biased,
        _ => weights,
    };
    Ok(vec![finish(node.matmul(weights, values)?)?, present_keys, present_values, node.cast(shown, node.dtype(input))?])
}

/// Attention whose scores and weights each go through a subgraph.
fn flex_attention(node: &Node) -> Result<ValueId> {
    let input = node.input(0)?;
    let precision = node.element_type("softmax_precision")?;
    let queries = if precision == Some(DType::F64) { node.cast(input, DType::F64)? } else { node.widen(input)? };
    let dtype = node.dtype(queries);
    let shared = |position| node.cast(repeat_heads(node, node.input(position)?, queries)?, dtype);
    let product = node.matmul(queries, node.transpose(shared(1)?, &[0, 1, 3, 2])?)?;
    let scores = match node.float("scale")? {
        Some(scale) => node.mul(product, scale)?,
        None => node.div(product, node.unary(UnaryOp::Sqrt, node.cast(node.dim(queries, 3)?, dtype)?)?)?,
    };
    let modify = |name, x| match node
        .graph(name)?
        .map(|graph| node.importer.subgraph(node, graph, &[x]))
        .transpose()?
        .as_deref()
    {
        None => Ok(x),
        Some(&[only]) => Ok(only),
        Some(all) => Err(invalid!("its {name} has {} outputs, not one", all.len())),
    };
    let scores = modify("score_mod", node.cast(scores, precision.unwrap_or(dtype))?)?;
    let weights = modify("prob_mod", node.apply(Op::Softmax { axis: -1, log: false }, &[scores])?)?;
    node.cast(node.matmul(node.cast(weights, dtype)?, shared(2)?)?, node.dtype(input))
}

fn rotary_embedding(node: &Node) -> Result<ValueId> {
    let input = node.input(0)?;
    let x = split_heads(node, input, "num_heads")?;
    let turned = match node.int("rotary_embedding_dim")?.filter(|&size| size > 0) {
        Some(size) => node.list(&[size]),
        None => node.dim(x, 3)?,
    };
    let table = |position| {
        let table = node.input(position)?;
        let rows =
            node.unsqueeze(node.optional(3).map_or(Ok(table), |positions| node.gather(table, positions, 0))?, &[1])?;
        // The reshape refuses a table of another width.
        node.reshape_to(rows, &[node.dims(rows, 0, -1)?, node.div(turned, 2_i64)?])
    };
    merge_heads(node, rotate(node, x, [table(1)?, table(2)?], node.flag("interleaved", false)?)?, input)
}

/// Turns as many pairs of elements in each head as the tables have columns.
pub fn rotate(node: &Node, x: ValueId, [cosines, sines]: [ValueId; 2], interleaved: bool) -> Result<ValueId> {
    let operands = [node.cast(x, DType::F32)?, node.cast(cosines, DType::F32)?, node.cast(sines, DType::F32)?];
    node.cast(node.apply(Op::Rotate { interleaved }, &operands)?, node.dtype(x))
}

pub fn causal_conv(node: &Node) -> Result<Vec<ValueId>> {
    let x = node.input(0)?;
    let weights = node.input(1)?;
    let dilation = node.size("dilation")?.unwrap_or(1);
    let Some(channels) = node.known_dim(weights, 0) else {
        return Err(unsupported!("weights whose shape is not known until the model runs"));
    };
    let length = node.dim(x, 2)?;
    let history = node.mul(node.sub(node.dim(weights, 2)?, 1_i64)?, dilation as i64)?;
    let zeros = || node.expand(node.scalar(node.dtype(x), 0.0)?, node.concat(&[node.dims(x, 0, 2)?, history], 0)?);
    let joined = node.concat(&[node.optional(3).map_or_else(zeros, Ok)?, x], 2)?;
    // One more element, whose result is cut off, lets the window fit even when there is no new input.
    let mut conv = Conv::new(Window::new(1));
    conv.window.padding = Padding::Explicit(vec![[0, 1]]);
    conv.groups = channels;
    conv.window.dilations = vec![dilation];
    let y = node.widened(joined, |joined| {
        let y = node.slice(node.apply(Op::Conv(Box::new(conv)), &[joined, node.widen(weights)?])?, 2, 0_i64, length)?;
        let y = node.optional(2).map_or(Ok(y), |bias| node.add(y, node.with_unit_axes(node.widen(bias)?, 1)?))?;
        if matches!(node.text("activation")?, Some("silu" | "swish")) { node.unary(UnaryOp::Silu, y) } else { Ok(y) }
    })?;
    Ok(vec![y, node.slice(joined, 2, length, i64::MAX)?])
}
