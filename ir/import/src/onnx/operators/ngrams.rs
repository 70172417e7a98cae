//! Counts of runs of tokens, found by comparing every window with every run in the pool.

use oarlock_ir::{Constant, DType, Op, Reduction, ValueId};

use crate::error::{Result, invalid, unsupported};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, one};

const ATTRIBUTES: &str =
    "max_gram_length max_skip_count min_gram_length mode=TF|IDF|TFIDF ngram_counts ngram_indexes pool_int64s weights";

pub const OPERATORS: &[Operator] = &[one("TfIdfVectorizer", 9, ATTRIBUTES, vectorize)];

fn vectorize(node: &Node) -> Result<ValueId> {
    const MOST_SKIPS: usize = 255;
    let (x, pool) = (node.cast(node.input(0)?, DType::I64)?, node.required("pool_int64s", Node::ints)?);
    let (starts, places) = (node.required("ngram_counts", Node::sizes)?, node.required("ngram_indexes", Node::sizes)?);
    let wanted = node.required("min_gram_length", Node::size)?..=node.required("max_gram_length", Node::size)?;
    let skips = node.required("max_skip_count", Node::size)?;
    if skips > MOST_SKIPS {
        return Err(unsupported!("a max_skip_count above {MOST_SKIPS}"));
    }
    let (mut counts, mut listed) = (Vec::new(), 0);
    for (length, &start) in (1..).zip(&starts) {
        let grams = pool.get(start..starts.get(length).copied().unwrap_or(pool.len()));
        let grams = grams.filter(|grams| grams.len() % length == 0);
        let grams = grams.ok_or_else(|| invalid!("its ngram_counts do not fit its pool"))?;
        let grams = Constant::new(&[grams.len() / length, length], grams)?;
        let shape = node.concat(&[node.dims(x, 0, -1)?, node.list(&[grams.shape()[0] as i64])], 0)?;
        let mut count = node.expand(node.scalar(DType::F32, 0.0)?, shape)?;
        if wanted.contains(&length) && grams.element_count() > 0 {
            for step in 1..=if length == 1 { 1 } else { skips as i64 + 1 } {
                count = node.add(count, matches(node, x, &grams, step)?)?;
            }
        }
        listed += grams.shape()[0];
        counts.push(count);
    }
    let Some(&last) = places.iter().max().filter(|_| listed == places.len()) else {
        return Err(invalid!("it has {} ngram_indexes for a pool of {listed}", places.len()));
    };
    let (counts, mode) = (node.concat(&counts, -1)?, node.required("mode", Node::text)?);
    let shape = node.concat(&[node.dims(x, 0, -1)?, node.add(node.list(&[last as i64]), 1_i64)?], 0)?;
    let zeros = node.expand(node.scalar(DType::F32, 0.0)?, shape)?;
    let indices = node.expand(node.list(node.required("ngram_indexes", Node::ints)?), node.shape(counts)?)?;
    let counts =
        node.apply(Op::ScatterElements { axis: -1, reduction: Some(Reduction::Sum) }, &[zeros, indices, counts])?;
    let counts = if mode == "IDF" { node.min(counts, 1.0)? } else { counts };
    let Some(weights) = node.floats("weights")?.filter(|_| mode != "TF") else { return Ok(counts) };
    // The specification orders the weights as the pool, and ONNX Runtime as the result.
    if weights.len() != last + 1 || places.iter().enumerate().any(|(at, &place)| weights.get(at) != weights.get(place))
    {
        return Err(unsupported!("weights that differ between the order of the pool and that of the result"));
    }
    node.mul(counts, node.constant(Constant::vector(weights)))
}

/// How often each row of `grams` is found along the last axis of `x`, with its tokens `step` apart.
fn matches(node: &Node, x: ValueId, grams: &Constant, step: i64) -> Result<ValueId> {
    let length = grams.shape()[1] as i64;
    let starts = node.iota(node.max(node.sub(node.dim(x, -1)?, (length - 1) * step)?, 0_i64)?)?;
    let offsets = node.mul(node.iota(node.list(&[length]))?, step)?;
    let windows = node.gather(x, node.add(node.with_unit_axes(starts, 2)?, offsets)?, -1)?;
    let agrees = node.cast(node.equal(windows, node.constant(grams.clone()))?, DType::U8)?;
    let is_found = node.reduce(Reduction::Min, agrees, node.list(&[-1]), false)?;
    node.reduce(Reduction::Sum, node.cast(is_found, DType::F32)?, node.list(&[-2]), false)
}
