//! Attention as a recurrence over a matrix of state, one token to a trip.

use oarlock_ir::{DType, UnaryOp, ValueId};

use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, many};

const ATTRIBUTES: &str = "chunk_size (a hint for speed) kv_num_heads q_num_heads scale \
    update_rule=linear|gated|delta|gated_delta v_num_heads@29..";

const MICROSOFT_ATTRIBUTES: &str = "chunk_size (a hint for speed) kv_num_heads q_num_heads scale state_window=0 \
    update_rule=linear|gated|delta|gated_delta";

pub const OPERATORS: &[Operator] = &[
    many("LinearAttention", 27, ATTRIBUTES, standard),
    many("com.microsoft.LinearAttention", 1, MICROSOFT_ATTRIBUTES, microsoft),
];

/// How many heads there are of each kind. Each head of values has a state. Where another kind has fewer heads, neighbouring
/// states share one.
struct Heads {
    queries: i64,
    /// A vector of one element.
    keys: ValueId,
    values: i64,
}

fn is_multiple(many: i64, few: i64) -> bool {
    many > 0 && few > 0 && many % few == 0
}

fn standard(node: &Node) -> Result<Vec<ValueId>> {
    let queries = node.required("q_num_heads", Node::int)?;
    let keys = node.required("kv_num_heads", Node::int)?;
    let values = node.int("v_num_heads")?.filter(|&heads| heads != 0).unwrap_or(keys);
    if !is_multiple(queries, keys) || !is_multiple(values, keys) || (queries != keys && values != keys) {
        return Err(invalid!("{queries} query heads, {keys} key heads and {values} value heads do not fit"));
    }
    recur(node, &Heads { queries, keys: node.list(&[keys]), values })
}

/// Here `kv_num_heads` counts only the values' heads. The keys have as many as their width allows.
fn microsoft(node: &Node) -> Result<Vec<ValueId>> {
    let queries = node.required("q_num_heads", Node::int)?;
    let values = node.required("kv_num_heads", Node::int)?;
    if !is_multiple(queries, values) && !is_multiple(values, queries) {
        return Err(invalid!("{queries} query heads and {values} value heads do not fit"));
    }
    let width = node.div(node.dim(node.input(0)?, 2)?, queries)?;
    recur(node, &Heads { queries, keys: node.div(node.dim(node.input(1)?, 2)?, width)?, values })
}

fn recur(node: &Node, counts: &Heads) -> Result<Vec<ValueId>> {
    let heads = counts.values;
    let input = node.input(0)?;
    let past = node.optional(3);
    let decay = node.optional(4);
    let beta = node.optional(5);
    let rule = node.text("update_rule")?.unwrap_or("gated_delta");
    if rule.contains("gated") != decay.is_some() || rule.contains("delta") != beta.is_some() {
        return Err(invalid!("the update rule {rule:?} does not fit the decay and the beta that are given"));
    }
    let leading = node.dims(input, 0, 2)?;
    // As `[batch, tokens, heads, rows, width]`, so that a token's rows multiply the state of their head.
    let split = |x, own_heads: ValueId, rows: i64| {
        let width = node.div(node.dim(x, 2)?, node.mul(own_heads, rows)?)?;
        let x = node.reshape_to(node.cast(x, DType::F32)?, &[leading, own_heads, node.list(&[rows]), width])?;
        if node.known_integer(own_heads) == Some(heads) {
            return Ok(x);
        }
        node.gather(x, node.div(node.mul(node.iota(node.list(&[heads]))?, own_heads)?, heads)?, 2)
    };
    let queries = split(input, node.list(&[counts.queries.min(heads)]), (counts.queries / heads).max(1))?;
    let keys = split(node.input(1)?, counts.keys, 1)?;
    let by_state = |x| split(x, node.list(&[heads]), 1);
    let values = by_state(node.input(2)?)?;
    let columns = |x| node.transpose(x, &[0, 1, 2, 4, 3]);
    let decay = decay.map(|decay| node.unary(UnaryOp::Exp, columns(by_state(decay)?)?)).transpose()?;
    let beta = beta.map(|beta| node.unsqueeze(node.cast(beta, DType::F32)?, &[3, 4])).transpose()?;
    let key_columns = columns(keys)?;
    let key_width = node.dim(keys, 4)?;
    let value_width = node.dim(values, 4)?;
    let state_shape = node.concat(&[node.dim(input, 0)?, node.list(&[heads]), key_width, value_width], 0)?;
    let first =
        node.expand(node.cast(past.map_or_else(|| node.scalar(DType::F32, 0.0), Ok)?, DType::F32)?, state_shape)?;
    let tokens = node.dim(input, 1)?;
    let ends = node.counted_loop(tokens, &[first], |trip, states| {
        let now = |x| node.gather(x, trip, 1);
        let state = decay.map_or(Ok(states[0]), |decay| node.mul(states[0], now(decay)?))?;
        let corrected = |beta| node.mul(now(beta)?, node.sub(now(values)?, node.matmul(now(keys)?, state)?)?);
        let state = node.add(state, node.mul(now(key_columns)?, beta.map_or_else(|| now(values), corrected)?)?)?;
        Ok([state, node.matmul(now(queries)?, state)?].into_iter().chain(node.wants(2).then_some(state)).collect())
    })?;
    let scale = match node.float_or("scale", 0.0)? {
        0.0 => node.div(1.0, node.unary(UnaryOp::Sqrt, node.cast(key_width, DType::F32)?)?)?,
        scale => node.scalar(DType::F32, scale)?,
    };
    let width = node.mul(value_width, heads.max(counts.queries))?;
    let output = node.transpose(node.reshape_to(ends[1], &[tokens, node.dim(input, 0)?, width])?, &[1, 0, 2])?;
    let mut states = vec![node.reshape(ends[0], state_shape)?];
    if let Some(&all) = ends.get(2) {
        states.push(node.transpose(node.reshape_to(all, &[tokens, state_shape])?, &[1, 0, 2, 3, 4])?);
    }
    let states = states.into_iter().map(|state| node.cast(state, node.dtype(past.unwrap_or(input))));
    [node.cast(node.mul(output, scale)?, node.dtype(input))].into_iter().chain(states).collect()
}
