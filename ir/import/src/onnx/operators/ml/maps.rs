//! The operators that take or give maps.

use oarlock_ir::{DType, Op, Text, ValueId};

use super::categories::{Repeated, find, places};
use super::{Labels, samples};
use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::table::Strings::Understood;
use crate::onnx::table::{Operator, general};
use crate::onnx::value::{Content, Map, Value};

const CAST_MAP: &str = "cast_to=TO_FLOAT|TO_STRING|TO_INT64 map_form=DENSE|SPARSE max_map (only for the sparse form)";

pub const OPERATORS: &[Operator] = &[
    general("ai.onnx.ml.CastMap", 1, CAST_MAP, cast_map).strings(Understood),
    general("ai.onnx.ml.DictVectorizer", 1, "int64_vocabulary string_vocabulary", vectorize).strings(Understood),
    general("ai.onnx.ml.ZipMap", 1, "classlabels_int64s classlabels_strings", zip),
];

/// A map for each row. Its keys are distinct and ascending, as in ONNX Runtime.
fn zip(node: &Node) -> Result<Vec<Value>> {
    let labels = Labels::read(node, "classlabels_int64s", "classlabels_strings")?;
    let order = match &labels {
        Labels::Integers(numbers) => Vec::from_iter(places(*numbers, Repeated::Last).into_values()),
        Labels::Strings(texts) => Vec::from_iter(places(texts, Repeated::Last).into_values()),
    };
    let rows = samples(node, DType::F32)?;
    let mut values = node.reshape_to(rows, &[node.dim(rows, 0)?, node.list(&[labels.count() as i64])])?;
    let mut keys = labels.constant(node)?;
    if !order.iter().copied().eq(0..labels.count() as i64) {
        values = node.gather(values, node.list(&order), 1)?;
        keys = node.pick(keys, node.list(&order))?;
    }
    Ok(vec![Value { content: Content::Map(Map { keys, values, is_sequence: true }), present: None }])
}

/// For each of `count` places, the position of the entry that has it, or -1. An entry whose place is -1 has none.
fn entries_by_place(node: &Node, places: ValueId, count: i64) -> Result<ValueId> {
    let none = node.expand(node.scalar(DType::I64, -1_i64)?, node.list(&[count.saturating_add(1)]))?;
    let entries = node.iota(node.dim(places, 0)?)?;
    node.slice(node.apply(Op::ScatterElements { axis: 0, reduction: None }, &[none, places, entries])?, 0, 0_i64, count)
}

/// One row of the values at some positions. A position of -1 gives 0, or the empty string.
fn row_of(node: &Node, values: ValueId, positions: ValueId) -> Result<ValueId> {
    let positions = node.unsqueeze(positions, &[0])?;
    node.moved(values, |numbers| node.gather(node.pad_end(numbers, 0, node.list(&[1]), 0_i64)?, positions, 0))
}

fn vectorize(node: &Node) -> Result<Vec<Value>> {
    let map = node.value(0)?.map()?;
    let vocabulary = Labels::read(node, "int64_vocabulary", "string_vocabulary")?;
    let places = find(node, map.keys, &vocabulary, Repeated::First)?;
    let mut entries = entries_by_place(node, places, vocabulary.count() as i64)?;
    if vocabulary.has_repeats() {
        entries = node.gather(entries, find(node, vocabulary.constant(node)?, &vocabulary, Repeated::First)?, 0)?;
    }
    Ok(vec![row_of(node, map.values, entries)?.into()])
}

fn cast_map(node: &Node) -> Result<Vec<Value>> {
    let Map { keys, values, .. } = node.value(0)?.map()?;
    if node.dtype(keys) != DType::I64 {
        return Err(invalid!("its input has strings for keys, where integers are needed"));
    }
    let dtype = match node.text("cast_to")? {
        Some("TO_STRING") => DType::Char,
        Some("TO_INT64") => DType::I64,
        _ => DType::F32,
    };
    let values = match (node.dtype(values).is_text(), dtype.is_text()) {
        (true, true) => values,
        (true, false) => node.apply(Op::Text(Text::Parse(dtype)), &[values])?,
        (false, true) => node.apply(Op::Text(Text::Format), &[values])?,
        (false, false) => node.cast(values, dtype)?,
    };
    let entries = if node.text("map_form")? == Some("SPARSE") {
        let count = node.size("max_map")?.unwrap_or(1) as i64;
        let message = "a key of the sparse CastMap's input is negative".into();
        node.push(Op::Assert { message }, &[node.less_or_equal(0_i64, keys)?], &[])?;
        entries_by_place(node, node.clamp(keys, -1_i64, count)?, count)?
    } else {
        node.push(Op::TopK { axis: 0, largest: false }, &[keys, node.dim(keys, 0)?], &[])?[1]
    };
    Ok(vec![row_of(node, values, entries)?.into()])
}
