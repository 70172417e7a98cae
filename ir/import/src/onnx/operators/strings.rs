//! Strings. Each is a row of bytes along an axis after the model's own, filled up with zeros.

use oarlock_ir::{Constant, DType, Op, Reduction, Text, ValueId, strings};

use super::pattern;
use crate::error::{Result, invalid, unsupported};
use crate::onnx::node::Node;
use crate::onnx::table::Strings::{self, Understood};
use crate::onnx::table::{Operator, many, one};
use crate::onnx::tensor;
use crate::onnx::value::{Content, Value};

const NORMALIZER: &str = "case_change_action=NONE|LOWER|UPPER is_case_sensitive locale stopwords";

pub const OPERATORS: &[Operator] = &[
    one("RegexFullMatch", 20, "pattern", full_match).strings(Understood),
    one("StringConcat", 20, "", concat).strings(Understood),
    one("StringNormalizer", 10, NORMALIZER, normalize).strings(Understood),
    many("StringSplit", 20, "delimiter maxsplit", split).strings(Understood),
];

/// Lowers a node, and keeps strings from a lowering that would take their last axis for one of the model's.
pub fn around(node: &Node, operator: &Operator, lower: impl FnOnce(&Node) -> Result<Vec<Value>>) -> Result<Vec<Value>> {
    let is_strings = |value: &Value| matches!(value.content, Content::Tensor(x) if node.dtype(x) == DType::Char);
    let refusal = || Err(unsupported!("{} of strings", operator.name));
    match (operator.strings, node.inputs.iter().flatten().any(is_strings)) {
        (Strings::Understood, _) => lower(node),
        (_, false) => lower(node).and_then(|all| if all.iter().any(is_strings) { refusal() } else { Ok(all) }),
        (Strings::Refused, true) => refusal(),
        (Strings::Measured, true) => Ok(on_numbers(node, &[], lower)?.1),
        (Strings::Moved(_), true) if node.text("reduction")?.is_some_and(|reduction| reduction != "none") => {
            Err(unsupported!("a reduction of strings"))
        }
        (Strings::Moved(positions), true) => {
            let (table, picks) = on_numbers(node, positions, lower)?;
            picks.iter().map(|picks| Ok(node.gather(table, picks.tensor()?, 0)?.into())).collect()
        }
    }
}

/// Lowers a node with each string replaced by its position in one table, which starts with the empty string. Returns that
/// table too.
fn on_numbers(
    node: &Node,
    positions: &[usize],
    lower: impl FnOnce(&Node) -> Result<Vec<Value>>,
) -> Result<(ValueId, Vec<Value>)> {
    let mut inputs = node.inputs.clone();
    let mut next = node.list(&[1]);
    let mut parts = vec![node.constant(Constant::from_strings(&[1], &[""])?)];
    for (position, input) in inputs.iter_mut().enumerate().filter_map(|(at, input)| Some((at, input.as_mut()?))) {
        let x = input.tensor()?;
        let is_listed = positions.is_empty() || positions.contains(&position);
        if is_listed != (node.dtype(x) == DType::Char) {
            return Err(invalid!("its input at position {position} cannot be {}", node.ty(x)));
        }
        if is_listed {
            let rows = flattened(node, x)?;
            let count = node.dim(rows, 0)?;
            *input = node.reshape(node.add(node.iota(count)?, next)?, node.dims(x, 0, -1)?)?.into();
            next = node.add(next, count)?;
            parts.push(rows);
        }
    }
    let table = node.concat(&equally_wide(node, &parts)?, 0)?;
    let results = lower(&node.with_inputs(inputs))?;
    Ok((table, results))
}

/// One of the model's axes of a tensor that may hold strings.
pub fn axis(node: &Node, x: ValueId, axis: i64) -> Result<i64> {
    match node.dtype(x) {
        DType::Char if axis < 0 => Ok(axis.saturating_sub(1)),
        DType::Char if node.ty(x).rank().is_some_and(|rank| axis >= rank as i64 - 1) => {
            Err(invalid!("the strings of {} have no axis {axis}", node.ty(x)))
        }
        _ => Ok(axis),
    }
}

/// All the strings as the rows of a matrix.
pub fn flattened(node: &Node, x: ValueId) -> Result<ValueId> {
    node.apply(Op::Flatten { axis: -1 }, &[x])
}

fn input(node: &Node, position: usize) -> Result<ValueId> {
    match node.input(position)? {
        x if node.dtype(x) == DType::Char => Ok(x),
        x => Err(invalid!("an operand is {}, where strings are needed", node.ty(x))),
    }
}

fn equally_wide(node: &Node, all: &[ValueId]) -> Result<Vec<ValueId>> {
    let width = all.iter().try_fold(node.list(&[1]), |width, &x| node.max(width, node.dim(x, -1)?))?;
    all.iter().map(|&x| node.pad_end(x, -1, node.sub(width, node.dim(x, -1)?)?, 0_i64)).collect()
}

/// The bytes that each string takes. Any other tensor stays as it is.
pub fn lengths_or_numbers(node: &Node, x: ValueId) -> Result<ValueId> {
    if node.dtype(x) != DType::Char {
        return Ok(x);
    }
    node.reduce(Reduction::Sum, node.cast(node.cast(x, DType::Bool)?, DType::I64)?, node.list(&[-1]), false)
}

/// The greatest of some counts, or `least`, as a vector of one element.
fn greatest(node: &Node, counts: ValueId, least: i64) -> Result<ValueId> {
    node.max(node.reduce_all(Reduction::Max, counts)?, node.list(&[least]))
}

pub fn equal(node: &Node) -> Result<ValueId> {
    let both = equally_wide(node, &[input(node, 0)?, input(node, 1)?])?;
    let same = node.equal(node.cast(both[0], DType::U8)?, node.cast(both[1], DType::U8)?)?;
    node.reduce(Reduction::Min, same, node.list(&[-1]), false)
}

/// The position of each string in a list that is in ascending order, or -1.
pub fn positions_in(node: &Node, x: ValueId, sorted: &[impl AsRef<str>]) -> Result<ValueId> {
    node.apply(Op::Lookup, &[x, node.constant(tensor::strings(&[sorted.len()], sorted, node.importer.model.storage)?)])
}

/// For each string of `x`, the bytes at some positions. Any beyond its width gives 0.
fn pick_bytes(node: &Node, x: ValueId, positions: ValueId) -> Result<ValueId> {
    let source = node.pad_end(x, -1, node.list(&[1]), 0_i64)?;
    let positions = node.min(positions, node.dim(x, -1)?)?;
    node.apply(Op::GatherElements { axis: -1 }, &[source, positions])
}

fn concat(node: &Node) -> Result<ValueId> {
    let a = input(node, 0)?;
    let b = input(node, 1)?;
    let against = |x, other| node.expand(x, node.concat(&[node.dims(other, 0, -1)?, node.list(&[1])], 0)?);
    let a = against(a, b)?;
    let b = against(b, a)?;
    let joined = node.concat(&[a, b], -1)?;
    let length = node.unsqueeze(lengths_or_numbers(node, a)?, &[-1])?;
    let places = node.iota(node.dim(joined, -1)?)?;
    let gap = node.sub(node.dim(a, -1)?, length)?;
    pick_bytes(node, joined, node.select(node.less(places, length)?, places, node.add(places, gap)?)?)
}

fn split(node: &Node) -> Result<Vec<ValueId>> {
    let x = input(node, 0)?;
    let delimiter = node.text("delimiter")?.unwrap_or_default().into();
    let most_splits = node.int("maxsplit")?.and_then(|most| usize::try_from(most).ok());
    let spans = node.push(Op::Text(Text::Split { delimiter, most_splits }), &[x], &[])?;
    let parts = greatest(node, spans[2], 0)?;
    let width = greatest(node, spans[1], 1)?;
    let used = |all| node.unsqueeze(node.slice(all, -1, 0_i64, parts)?, &[-1]);
    let places = node.iota(width)?;
    let outer = node.dims(x, 0, -1)?;
    let sources = node.select(node.less(places, used(spans[1])?)?, node.add(used(spans[0])?, places)?, i64::MAX)?;
    let bytes = pick_bytes(node, x, node.reshape_to(sources, &[outer, node.mul(parts, width)?])?)?;
    Ok(vec![node.reshape_to(bytes, &[outer, parts, width])?, spans[2]])
}

fn normalize(node: &Node) -> Result<ValueId> {
    let x = input(node, 0)?;
    let locale = node.text("locale")?.unwrap_or_default();
    // These languages alone pair their letters otherwise.
    if ["tr", "az"].iter().any(|language| locale.to_lowercase().starts_with(language)) {
        return Err(unsupported!("the locale {locale:?}"));
    }
    let changed = |x, case| node.apply(Op::Text(case), &[x]);
    let mut rows = node.reshape(x, node.dims(x, -2, i64::MAX)?)?;
    let is_sensitive = node.flag("is_case_sensitive", false)?;
    if let Some(words) = node.texts("stopwords")? {
        let fold = |character| if is_sensitive { character } else { strings::lower(character) };
        let mut words: Vec<String> = words.iter().map(|word| word.chars().map(fold).collect()).collect();
        words.sort();
        let found = positions_in(node, if is_sensitive { rows } else { changed(rows, Text::Lower)? }, &words)?;
        let kept = node.squeeze(node.non_zero(node.less(found, 0_i64)?)?, &[0])?;
        rows = node.gather(rows, kept, 0)?;
    }
    rows = node.pad_end(rows, 0, node.max(node.sub(1_i64, node.dim(rows, 0)?)?, 0_i64)?, 0_i64)?;
    if let Some(action @ ("LOWER" | "UPPER")) = node.text("case_change_action")? {
        let wide = changed(rows, if action == "LOWER" { Text::Lower } else { Text::Upper })?;
        rows = node.slice(wide, -1, 0_i64, greatest(node, lengths_or_numbers(node, wide)?, 1)?)?;
    }
    node.reshape_to(rows, &[node.dims(x, 0, -2)?, node.shape(rows)?])
}

fn full_match(node: &Node) -> Result<ValueId> {
    let [transitions, accepting] = pattern::automaton(node.required("pattern", Node::text)?)?;
    node.importer.model.storage.allow(transitions.byte_count())?;
    let states = node.apply(Op::Text(Text::Automaton), &[input(node, 0)?, node.constant(transitions)])?;
    node.gather(node.constant(accepting), states, 0)
}
