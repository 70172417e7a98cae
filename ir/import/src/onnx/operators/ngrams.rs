//! Counts of runs of tokens, found by looking every window up in the sorted pool.

use oarlock_ir::{Constant, DType, Op, Reduction, ValueId};

use super::strings;
use crate::error::{Result, invalid, unsupported};
use crate::onnx::node::Node;
use crate::onnx::table::Strings::Understood;
use crate::onnx::table::{Operator, one};

const ATTRIBUTES: &str = "max_gram_length max_skip_count min_gram_length mode=TF|IDF|TFIDF ngram_counts ngram_indexes \
    pool_int64s (only for integers) pool_strings (only for strings) weights";

pub const OPERATORS: &[Operator] = &[one("TfIdfVectorizer", 9, ATTRIBUTES, vectorize).strings(Understood)];

/// The input's tokens and the pool's, as integers.
fn tokens(node: &Node) -> Result<(ValueId, Vec<i64>)> {
    let x = node.input(0)?;
    if !node.dtype(x).is_text() {
        return Ok((node.cast(x, DType::I64)?, node.required("pool_int64s", Node::ints)?.into()));
    }
    let pool = node.required("pool_strings", Node::texts)?;
    let mut words = pool.clone();
    words.sort_unstable();
    words.dedup();
    let numbers = pool.iter().map(|word| words.partition_point(|other| other < word) as i64).collect();
    Ok((strings::positions_in(node, x, &words)?, numbers))
}

fn vectorize(node: &Node) -> Result<ValueId> {
    const MOST_SKIPS: usize = 255;
    let (x, pool) = tokens(node)?;
    let starts = node.required("ngram_counts", Node::sizes)?;
    let places = node.required("ngram_indexes", Node::sizes)?;
    let wanted = node.required("min_gram_length", Node::size)?..=node.required("max_gram_length", Node::size)?;
    let skips = node.required("max_skip_count", Node::size)?;
    if skips > MOST_SKIPS {
        return Err(unsupported!("a max_skip_count above {MOST_SKIPS}"));
    }
    let mismatch = || invalid!("its ngram_counts and ngram_indexes do not fit its pool");
    let last = *places.iter().max().ok_or_else(mismatch)?;
    // For each window, the place in the result that counts it. One more place at the end counts those that match nothing.
    let mut targets = vec![node.slice(x, -1, 0_i64, 0_i64)?];
    let mut unused = &places[..];
    for (length, &start) in (1..).zip(&starts) {
        let grams = pool.get(start..starts.get(length).copied().unwrap_or(pool.len()));
        let grams = grams.filter(|grams| grams.len() % length == 0).ok_or_else(mismatch)?;
        let own = unused.split_off(..grams.len() / length).ok_or_else(mismatch)?;
        let mut entries = Vec::from_iter(grams.chunks(length).zip(own));
        entries.sort_unstable();
        if entries.windows(2).any(|pair| pair[0].0 == pair[1].0) {
            return Err(invalid!("its pool holds a run of {length} twice"));
        }
        if wanted.contains(&length) && !entries.is_empty() {
            let sorted = Vec::from_iter(entries.iter().flat_map(|&(gram, _)| gram).copied());
            let sorted = node.constant(Constant::new(&[entries.len(), length], &sorted)?);
            let own = node.list(&Vec::from_iter(entries.iter().map(|&(_, &place)| place as i64).chain([-1])));
            for step in 1..=if length == 1 { 1 } else { skips as i64 + 1 } {
                let found = node.apply(Op::Lookup, &[windows(node, x, length as i64, step)?, sorted])?;
                targets.push(node.gather(own, found, 0)?);
            }
        }
    }
    if !unused.is_empty() {
        return Err(mismatch());
    }
    let targets = node.concat(&targets, -1)?;
    let mode = node.required("mode", Node::text)?;
    let filled = |value: f64, shape| node.expand(node.scalar(DType::F32, value)?, shape);
    let shape = node.concat(&[node.dims(x, 0, -1)?, node.add(node.list(&[last as i64]), 2_i64)?], 0)?;
    let operands = [filled(0.0, shape)?, targets, filled(1.0, node.shape(targets)?)?];
    let counts = node.apply(Op::ScatterElements { axis: -1, reduction: Some(Reduction::Sum) }, &operands)?;
    let counts = node.slice(counts, -1, 0_i64, -1_i64)?;
    let counts = if mode == "IDF" { node.min(counts, 1.0)? } else { counts };
    let Some(weights) = node.floats("weights")? else { return Ok(counts) };
    if mode == "TF" {
        return Ok(counts);
    }
    // The specification orders the weights as the pool, and ONNX Runtime as the result.
    if weights.len() != last + 1 || places.iter().enumerate().any(|(at, &place)| weights.get(at) != weights.get(place))
    {
        return Err(unsupported!("weights that differ between the order of the pool and that of the result"));
    }
    node.mul(counts, node.constant(Constant::vector(weights)))
}

/// Each run of `length` tokens that are `step` apart along the last axis, along a new one.
fn windows(node: &Node, x: ValueId, length: i64, step: i64) -> Result<ValueId> {
    let starts = node.iota(node.max(node.sub(node.dim(x, -1)?, (length - 1) * step)?, 0_i64)?)?;
    let offsets = node.mul(node.iota(node.list(&[length]))?, step)?;
    node.gather(x, node.add(node.with_unit_axes(starts, 1)?, offsets)?, -1)
}
