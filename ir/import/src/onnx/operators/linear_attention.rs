//! Attention as a recurrence over a matrix of state, one token to a trip.

use oarlock_ir::{DType, UnaryOp, ValueId};

use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, many};

const ATTRIBUTES: &str = "chunk_size (a hint for speed) kv_num_heads q_num_heads scale \
    update_rule=linear|gated|delta|gated_delta v_num_heads@29..";

pub const OPERATORS: &[Operator] = &[many("LinearAttention", 27, ATTRIBUTES, linear_attention)];

fn linear_attention(node: &Node) -> Result<Vec<ValueId>> {
    let query_heads = node.required("q_num_heads", Node::int)?;
    let key_heads = node.required("kv_num_heads", Node::int)?;
    let heads = Some(node.int_or("v_num_heads", 0)?).filter(|&heads| heads != 0).unwrap_or(key_heads);
    let is_multiple = |many: i64| many > 0 && key_heads > 0 && many % key_heads == 0;
    if !is_multiple(query_heads) || !is_multiple(heads) || (query_heads != key_heads && heads != key_heads) {
        return Err(invalid!("{query_heads} query heads, {key_heads} key heads and {heads} value heads do not fit"));
    }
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
    let split = |x, heads: i64, rows: i64| {
        let width = node.div(node.dim(x, 2)?, heads * rows)?;
        node.reshape_to(node.cast(x, DType::F32)?, &[leading, node.list(&[heads, rows]), width])
    };
    let shared = |x| match heads / key_heads {
        1 => Ok(x),
        repeats => node.gather(x, node.div(node.iota(node.list(&[heads]))?, repeats)?, 2),
    };
    let queries = shared(split(input, key_heads, query_heads / key_heads)?)?;
    let keys = shared(split(node.input(1)?, key_heads, 1)?)?;
    let values = split(node.input(2)?, heads, 1)?;
    let columns = |x| node.transpose(x, &[0, 1, 2, 4, 3]);
    let decay = decay.map(|decay| node.unary(UnaryOp::Exp, columns(split(decay, heads, 1)?)?)).transpose()?;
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
    let width = node.mul(value_width, heads.max(query_heads))?;
    let output = node.transpose(node.reshape_to(ends[1], &[tokens, node.dim(input, 0)?, width])?, &[1, 0, 2])?;
    let mut states = vec![node.reshape(ends[0], state_shape)?];
    if let Some(&all) = ends.get(2) {
        states.push(node.transpose(node.reshape_to(all, &[tokens, state_shape])?, &[1, 0, 2, 3, 4])?);
    }
    let states = states.into_iter().map(|state| node.cast(state, node.dtype(past.unwrap_or(input))));
    [node.cast(node.mul(output, scale)?, node.dtype(input))].into_iter().chain(states).collect()
}
