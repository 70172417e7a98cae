//! Attention with its projection, its cache or its rotary embedding. Within, heads are `[batch, heads, length, size]`.

use oarlock_ir::{Attention, DType, Op, PadMode, UnaryOp, ValueId};

use super::fused::plus;
use super::quantized::integer_product;
use crate::error::{Result, invalid, unsupported};
use crate::onnx::node::Node;
use crate::onnx::operators::attention::{merge_heads, rotate};
use crate::onnx::table::{Operator, many, one};

const PROJECTED: &str =
    "do_rotary=0 mask_filter_value num_heads past_present_share_buffer=0 qkv_hidden_sizes scale unidirectional";
const QUANTIZED: &str = "do_rotary=0 mask_filter_value num_heads past_present_share_buffer=0 scale unidirectional";
const GROUPED: &str = "causal=1 do_rotary kv_num_heads local_window_size num_heads qk_output=0 rotary_interleaved scale \
    smooth_softmax=0|-1 softcap";
const ROTARY: &str = "interleaved is_packed_batching=0 num_heads rotary_embedding_dim scale";

pub const OPERATORS: &[Operator] = &[
    many("com.microsoft.Attention", 1, PROJECTED, projected),
    many("com.microsoft.GroupQueryAttention", 1, GROUPED, grouped),
    many("com.microsoft.MultiHeadAttention", 1, "mask_filter_value num_heads scale unidirectional", multi_head),
    many("com.microsoft.QAttention", 1, QUANTIZED, quantized),
    one("com.microsoft.RotaryEmbedding", 1, ROTARY, rotary_embedding),
];

fn head_count(node: &Node, name: &str) -> Result<i64> {
    let count = node.required(name, Node::int)?;
    if (1..1 << 20).contains(&count) { Ok(count) } else { Err(invalid!("{count} is not a number of heads")) }
}

/// From `[batch, length, heads * size]`, in `f32`.
fn split_heads(node: &Node, x: ValueId, heads: i64) -> Result<ValueId> {
    let shape = [node.dims(x, 0, 2)?, node.list(&[heads]), node.div(node.dim(x, 2)?, heads)?];
    node.transpose(node.reshape_to(node.cast(x, DType::F32)?, &shape)?, &[0, 2, 1, 3])
}

/// How many keys a query sees at most, its own included.
fn window(node: &Node) -> Result<Option<i64>> {
    Ok(node.int("local_window_size")?.filter(|&window| window >= 0))
}

/// Attention over the last two axes.
fn attend(node: &Node, [queries, keys, values]: [ValueId; 3], bias: Option<ValueId>) -> Result<ValueId> {
    let size = node.dim(queries, -1)?;
    let known = node.fact(size).scalar().map(|size| size.to_f64().sqrt().recip() as f32);
    let (queries, scale) = match node.float("scale")?.filter(|&scale| scale != 0.0).or(known) {
        Some(scale) => (queries, scale),
        None => (node.div(queries, node.unary(UnaryOp::Sqrt, node.cast(size, DType::F32)?)?)?, 1.0),
    };
    let (keys, mut attention) = (node.transpose_matrices(keys)?, Attention::new(scale));
    // The window of a query in the padding may hold no key.
    attention.zero_nan = window(node)?.is_some();
    let Some(cap) = node.float("softcap")?.filter(|&cap| cap > 0.0) else {
        let operands = Vec::from_iter([queries, keys, values].into_iter().chain(bias));
        return node.apply(Op::Attention(attention), &operands);
    };
    let scores = node.mul(node.unary(UnaryOp::Tanh, node.mul(node.matmul(queries, keys)?, scale / cap)?)?, cap)?;
    let scores = bias.map_or(Ok(scores), |bias| node.add(scores, bias))?;
    let shares = node.apply(Op::Softmax { axis: -1, log: false }, &[scores])?;
    node.matmul(
        if attention.zero_nan { node.select(node.unary(UnaryOp::IsNan, shares)?, 0.0, shares)? } else { shares },
        values,
    )
}

/// Which keys a mask leaves, so that it broadcasts against the scores. A vector holds the end of each batch entry's
/// keys, and then maybe their starts.
fn unmasked(node: &Node, mask: ValueId, keys: ValueId) -> Result<ValueId> {
    match node.known_rank(mask)? {
        1 => {
            let (batch, positions) = (node.dim(keys, 0)?, node.iota(node.dim(keys, 2)?)?);
            let missing = node.sub(node.mul(batch, 2_i64)?, node.shape(mask)?)?;
            let zeros = node.expand(node.scalar(DType::I64, 0_i64)?, missing)?;
            let [ends, starts] =
                node.split(node.with_unit_axes(node.concat(&[node.cast(mask, DType::I64)?, zeros], 0)?, 3)?, 0)?;
            node.and(node.less_or_equal(starts, positions)?, node.less(positions, ends)?)
        }
        2 => node.unsqueeze(node.less(0_i64, mask)?, &[1, 2]),
        3 => node.unsqueeze(node.less(0_i64, mask)?, &[1]),
        _ => Err(unsupported!("a mask of type {}", node.ty(mask))),
    }
}

/// The output, and the keys and values with the past ones before them, given the positions of the mask, the bias, and an
/// input of their element type.
fn masked(
    node: &Node,
    mut heads: [ValueId; 3],
    past: Option<[ValueId; 2]>,
    [mask, bias, like]: [usize; 3],
) -> Result<Vec<ValueId>> {
    for (present, past) in heads[1..].iter_mut().zip(past.into_iter().flatten()) {
        *present = node.concat(&[node.cast(past, DType::F32)?, *present], 2)?;
    }
    let ([queries, keys, values], input) = (heads, node.input(0)?);
    let mut bias = node.optional(bias).map(|bias| node.cast(bias, DType::F32)).transpose()?;
    let zero = node.scalar(DType::F32, 0.0)?;
    if let Some(mask) = node.optional(mask) {
        let penalty = node.select(unmasked(node, mask, keys)?, zero, node.float_or("mask_filter_value", -10000.0)?)?;
        bias = Some(bias.map_or(Ok(penalty), |bias| node.add(bias, penalty))?);
    }
    if node.flag("unidirectional", false)? {
        // A lone query sees every key.
        let (length, total) = (node.dim(queries, 2)?, node.dim(keys, 2)?);
        let earlier = past.map_or_else(|| Ok(node.list(&[0])), |[past, _]| node.dim(past, 2))?;
        let last = node.add(node.positions(queries, 2)?, node.select(node.equal(length, 1_i64)?, total, earlier)?)?;
        bias =
            Some(node.select(node.less_or_equal(node.iota(total)?, last)?, bias.unwrap_or(zero), f64::NEG_INFINITY)?);
    }
    let results = [merge_heads(node, attend(node, heads, bias)?, input)?, keys, values];
    results.into_iter().map(|result| node.cast(result, node.dtype(node.input(like)?))).collect()
}

/// Each part of the weights gets a product of its own, whose result is then dense.
fn projected(node: &Node) -> Result<Vec<ValueId>> {
    let (x, weights, count) = (node.widen(node.input(0)?)?, node.input(1)?, head_count(node, "num_heads")?);
    let sizes = node.ints("qkv_hidden_sizes")?.filter(|sizes| !sizes.is_empty()).map(|sizes| node.list(sizes));
    let parts = |x| {
        node.push(Op::Split { axis: -1, parts: 3 }, &Vec::from_iter([node.widen(x)?].into_iter().chain(sizes)), &[])
    };
    let (weights, biases) = (parts(weights)?, node.optional(2).map(parts).transpose()?);
    let head = |part: usize| {
        let product = node.matmul(x, weights[part])?;
        split_heads(node, biases.as_ref().map_or(Ok(product), |biases| node.add(product, biases[part]))?, count)
    };
    with_joint_cache(node, [head(0)?, head(1)?, head(2)?], 4, [3, 5, 0])
}

fn quantized(node: &Node) -> Result<Vec<ValueId>> {
    let product = integer_product(node, [node.input(0)?, node.input(3)?], node.optional(6), [4, 7])?;
    let count = head_count(node, "num_heads")?;
    let [queries, keys, values] = node.split(plus(node, product, 2)?, -1)?.map(|part| split_heads(node, part, count));
    // It has no input for a bias of the scores.
    with_joint_cache(node, [queries?, keys?, values?], 8, [5, 9, 3])
}

/// As [`masked`], where the keys and the values are one tensor, given the position of the past ones.
fn with_joint_cache(node: &Node, heads: [ValueId; 3], past: usize, positions: [usize; 3]) -> Result<Vec<ValueId>> {
    let half = |past, half: i64| node.gather(past, node.scalar(DType::I64, half)?, 0);
    let past =
        node.optional(past).map(|past| Ok::<_, crate::ErrorKind>([half(past, 0)?, half(past, 1)?])).transpose()?;
    let mut results = masked(node, heads, past, positions)?;
    let halves = results.split_off(1);
    if node.wants(1) {
        results.push(node.concat(&[node.unsqueeze(halves[0], &[0])?, node.unsqueeze(halves[1], &[0])?], 0)?);
    }
    Ok(results)
}

fn multi_head(node: &Node) -> Result<Vec<ValueId>> {
    let (count, Some(keys), Some(values)) = (head_count(node, "num_heads")?, node.optional(1), node.optional(2)) else {
        return Err(unsupported!("queries, keys or values that are packed together"));
    };
    let queries = node.input(0)?;
    let head = |x, part: i64| {
        // Keys and values that come as heads have their bias already.
        if part > 0 && node.known_rank(x)? == 4 {
            return node.cast(x, DType::F32);
        }
        let start = node.mul(node.dim(queries, 2)?, part)?;
        let biased = |bias| node.add(x, node.slice(bias, 0, start, node.add(start, node.dim(x, 2)?)?)?);
        split_heads(node, node.optional(3).map_or(Ok(x), biased)?, count)
    };
    let past = node.optional(6).map(|keys| node.input(7).map(|values| [keys, values])).transpose()?;
    masked(node, [head(queries, 0)?, head(keys, 1)?, head(values, 2)?], past, [4, 5, 0])
}

/// Rotates heads by the rows at `positions`, which is `[batch, length]`, of the tables at `first` and after it.
fn rotate_at(node: &Node, x: ValueId, positions: ValueId, first: usize, interleaved: &str) -> Result<ValueId> {
    let rows = |table| node.unsqueeze(node.cast(node.gather(node.input(table)?, positions, 0)?, node.dtype(x))?, &[1]);
    let known = |vector| node.fact(vector).scalar().map(|size| size.to_i64());
    let Some(half) = known(node.dim(node.input(first)?, 1)?) else {
        return Err(unsupported!("rotary tables whose width is not known until the model runs"));
    };
    let partial = Some(2 * half).filter(|&size| node.dim(x, 3).ok().and_then(known) != Some(size));
    rotate(node, x, [rows(first)?, rows(first + 1)?], partial, node.flag(interleaved, false)?)
}

fn rotary_embedding(node: &Node) -> Result<ValueId> {
    if node.float_or("scale", 1.0)? != 1.0 {
        return Err(unsupported!("a scale that is not 1"));
    }
    let (input, mut positions) = (node.input(0)?, node.cast(node.input(1)?, DType::I64)?);
    let mut x = node.widen(input)?;
    if node.known_rank(x)? == 3 {
        let size = match node.int_or("num_heads", 0)? {
            0 => node.mul(node.dim(node.input(2)?, 1)?, 2_i64)?,
            heads => node.div(node.dim(x, 2)?, heads)?,
        };
        let shape = [node.dims(x, 0, 2)?, node.div(node.dim(x, 2)?, size)?, size];
        x = node.transpose(node.reshape_to(x, &shape)?, &[0, 2, 1, 3])?;
    }
    // One number is the position of the first token.
    if node.known_rank(positions)? < 2 {
        positions = node.unsqueeze(node.add(node.iota(node.dim(x, 2)?)?, node.single(positions)?)?, &[0])?;
    }
    node.cast(merge_heads(node, rotate_at(node, x, positions, 2, "interleaved")?, input)?, node.dtype(input))
}

/// The cache may be longer than what it holds. Each batch entry's new keys go where its old ones end.
fn grouped(node: &Node) -> Result<Vec<ValueId>> {
    let (input, count, shared) = (node.input(0)?, head_count(node, "num_heads")?, head_count(node, "kv_num_heads")?);
    if count % shared != 0 {
        return Err(invalid!("{count} heads cannot share {shared}"));
    }
    let [mut queries, mut keys, values] = match node.optional(1) {
        Some(keys) => [
            split_heads(node, input, count)?,
            split_heads(node, keys, shared)?,
            split_heads(node, node.input(2)?, shared)?,
        ],
        None => {
            let all = [split_heads(node, input, count + 2 * shared)?, node.list(&[count, shared, shared])];
            let parts = node.push(Op::Split { axis: 1, parts: 3 }, &all, &[])?;
            [parts[0], parts[1], parts[2]]
        }
    };
    let (length, totals) = (node.dim(input, 1)?, node.add(node.cast(node.input(5)?, DType::I64)?, 1_i64)?);
    let (totals, total) =
        (node.with_unit_axes(totals, 1)?, node.with_unit_axes(node.cast(node.input(6)?, DType::I64)?, 0)?);
    let positions = node.add(node.max(node.sub(totals, length)?, 0_i64)?, node.iota(length)?)?;
    if node.flag("do_rotary", false)? {
        // Of the positions that are given for a first prompt, only the first is read.
        let given = |ids| {
            let counted = node.add(node.slice(node.flat(ids)?, 0, 0_i64, 1_i64)?, node.iota(length)?)?;
            node.select(node.equal(total, length)?, counted, ids)
        };
        let places = node.optional(9).map_or(Ok(positions), given)?;
        let turn = |x| rotate_at(node, x, places, 7, "rotary_interleaved");
        (queries, keys) = (turn(queries)?, turn(keys)?);
    }
    let targets = node.unsqueeze(positions, &[1, 3])?;
    let present = |new, past| {
        let Some(past) = node.optional(past) else { return Ok(new) };
        let pads = node.concat(&[node.list(&[0]), node.max(node.sub(total, node.dim(past, 2)?)?, 0_i64)?], 0)?;
        let padding = [node.cast(past, DType::F32)?, pads, node.scalar(DType::F32, 0.0)?, node.list(&[2])];
        let operands =
            [node.apply(Op::Pad(PadMode::Constant), &padding)?, node.expand(targets, node.shape(new)?)?, new];
        node.apply(Op::ScatterElements { axis: 2, reduction: None }, &operands)
    };
    let (keys, values) = (present(keys, 3)?, present(values, 4)?);

    let last = node.unsqueeze(node.min(positions, node.sub(totals, 1_i64)?)?, &[1, 3])?;
    let mut seen = node.less_or_equal(node.iota(total)?, last)?;
    if let Some(window) = window(node)? {
        seen = node.and(seen, node.less(node.sub(targets, window)?, node.iota(total)?)?)?;
    }
    let bias = node.select(seen, plus(node, node.scalar(DType::F32, 0.0)?, 10)?, f64::NEG_INFINITY)?;
    // The heads that share keys get an axis of their own, along which those broadcast.
    let in_groups = |x, groups| {
        node.reshape_to(x, &[node.dim(x, 0)?, groups, node.div(node.dim(x, 1)?, groups)?, node.dims(x, 2, i64::MAX)?])
    };
    let used = |cache| node.unsqueeze(node.slice(cache, 2, 0_i64, total)?, &[2]);
    let heads = [in_groups(queries, node.list(&[shared]))?, used(keys)?, used(values)?];
    let y = attend(node, heads, Some(in_groups(bias, node.min(node.dim(bias, 1)?, shared)?)?))?;
    let results = [merge_heads(node, node.reshape_like(y, queries)?, input)?, keys, values];
    results.into_iter().map(|result| node.cast(result, node.dtype(input))).collect()
}
