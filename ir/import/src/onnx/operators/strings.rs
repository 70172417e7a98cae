//! The operators on strings, and the way in which others [move](crate::emit::strings) them.

use oarlock_ir::{DType, Op, Reduction, Text, ValueId, strings};

use super::pattern;
use crate::emit::strings::Spans;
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
pub fn around(node: &Node, operator: &Operator, lower: impl Fn(&Node) -> Result<Vec<Value>>) -> Result<Vec<Value>> {
    let is_strings = |value: &Value| matches!(value.content, Content::Tensor(x) if node.dtype(x).is_text());
    let refusal = || Err(unsupported!("{} of strings", operator.name));
    match (operator.strings, node.inputs.iter().flatten().any(is_strings)) {
        (Strings::Understood, _) => lower(node),
        (_, false) => lower(node).and_then(|all| if all.iter().any(is_strings) { refusal() } else { Ok(all) }),
        (Strings::Refused, true) => refusal(),
        (Strings::Measured, true) => lower(&node.with_inputs(vec![Some(node.spans(input(node, 0)?)?.starts.into())])),
        (Strings::Moved(_), true) if node.text("reduction")?.is_some_and(|reduction| reduction != "none") => {
            Err(unsupported!("a reduction of strings"))
        }
        (Strings::Moved(positions), true) => on_spans(node, positions, lower),
    }
}

/// Lowers a node twice, on the starts of its strings and on their lengths, and copies the strings that this picks.
fn on_spans(node: &Node, positions: &[usize], lower: impl Fn(&Node) -> Result<Vec<Value>>) -> Result<Vec<Value>> {
    let mut places = Vec::new();
    let mut tensors = Vec::new();
    for (position, input) in node.inputs.iter().enumerate().filter_map(|(at, input)| Some((at, input.as_ref()?))) {
        let x = input.tensor()?;
        let is_listed = positions.is_empty() || positions.contains(&position);
        if is_listed != node.dtype(x).is_text() {
            return Err(invalid!("its input at position {position} cannot be {}", node.ty(x)));
        }
        if is_listed {
            places.push(position);
            tensors.push(x);
        }
    }
    let given = node.spans_together(&tensors)?;
    let lower_on = |numbers: fn(&Spans) -> ValueId| {
        let mut inputs = node.inputs.clone();
        for (&position, spans) in places.iter().zip(&given) {
            inputs[position] = Some(numbers(spans).into());
        }
        lower(&node.with_inputs(inputs))?.iter().map(Value::tensor).collect::<Result<Vec<_>>>()
    };
    let mut results = Vec::new();
    for (starts, lengths) in lower_on(|spans| spans.starts)?.into_iter().zip(lower_on(|spans| spans.lengths)?) {
        let strings = if tensors.len() == 1 && is_reshaped(node, given[0].starts, starts) {
            node.reshape_to(tensors[0], &[node.shape(starts)?, node.dim(tensors[0], -1)?])?
        } else {
            node.copy_strings(Spans { source: given[0].source, starts, lengths }, DType::PackedChar)?
        };
        results.push(strings.into());
    }
    Ok(results)
}

/// Whether `result` is `x` under another shape. Strings that keep their order need no copy.
fn is_reshaped(node: &Node, x: ValueId, result: ValueId) -> bool {
    let builder = node.builder.borrow();
    builder.program().producer(result).is_some_and(|made| made.op().keeps_order() && made.operands()[0] == x)
}

fn input(node: &Node, position: usize) -> Result<ValueId> {
    match node.input(position)? {
        x if node.dtype(x).is_text() => Ok(x),
        x => Err(invalid!("an operand is {}, where strings are needed", node.ty(x))),
    }
}

/// The bytes that each string takes. Any other tensor stays as it is.
pub fn lengths_or_numbers(node: &Node, x: ValueId) -> Result<ValueId> {
    if node.dtype(x).is_text() { Ok(node.spans(x)?.lengths) } else { Ok(x) }
}

pub fn equal(node: &Node) -> Result<ValueId> {
    node.apply(Op::Text(Text::Equal), &[input(node, 0)?, input(node, 1)?])
}

/// The position of each string in a list that is in ascending order, or -1.
pub fn positions_in(node: &Node, x: ValueId, sorted: &[impl AsRef<str>]) -> Result<ValueId> {
    node.apply(Op::Lookup, &[x, node.constant(tensor::strings(&[sorted.len()], sorted, node.importer.model.storage)?)])
}

fn concat(node: &Node) -> Result<ValueId> {
    let both = node.spans_together(&[input(node, 0)?, input(node, 1)?])?;
    let against = |x, other| node.unsqueeze(node.expand(x, node.shape(other)?)?, &[-1]);
    let paired = |a, b| node.concat(&[against(a, b)?, against(b, a)?], -1);
    let starts = paired(both[0].starts, both[1].starts)?;
    let lengths = paired(both[0].lengths, both[1].lengths)?;
    node.join_strings(Spans { source: both[0].source, starts, lengths }, DType::PackedChar)
}

fn split(node: &Node) -> Result<Vec<ValueId>> {
    let x = input(node, 0)?;
    let delimiter = node.text("delimiter")?.unwrap_or_default().into();
    let most_splits = node.int("maxsplit")?.and_then(|most| usize::try_from(most).ok());
    let parts = Op::Text(Text::Parts { delimiter, most_splits });
    let counts = node.push(parts.clone(), &[x, node.scalar(DType::I64, 0_i64)?], &[])?[2];
    let spans = node.push(parts, &[x, node.max(node.reduce_all(Reduction::Max, counts)?, 0_i64)?], &[])?;
    Ok(vec![node.copy_strings(Spans { source: x, starts: spans[0], lengths: spans[1] }, DType::PackedChar)?, counts])
}

fn normalize(node: &Node) -> Result<ValueId> {
    let x = input(node, 0)?;
    let locale = node.text("locale")?.unwrap_or_default();
    // These languages alone pair their letters otherwise.
    if ["tr", "az"].iter().any(|language| locale.to_lowercase().starts_with(language)) {
        return Err(unsupported!("the locale {locale:?}"));
    }
    let changed = |case| node.apply(Op::Text(case), &[x]);
    let cased = match node.text("case_change_action")? {
        Some("LOWER") => changed(Text::Lower)?,
        Some("UPPER") => changed(Text::Upper)?,
        _ => x,
    };
    let is_sensitive = node.flag("is_case_sensitive", false)?;
    let mut kept = None;
    if let Some(words) = node.texts("stopwords")? {
        let fold = |character| if is_sensitive { character } else { strings::lower(character) };
        let mut words: Vec<String> = words.iter().map(|word| word.chars().map(fold).collect()).collect();
        words.sort();
        let found = node.flat(positions_in(node, if is_sensitive { x } else { changed(Text::Lower)? }, &words)?)?;
        kept = Some(node.squeeze(node.non_zero(node.less(found, 0_i64)?)?, &[0])?);
    }
    node.moved(cased, |numbers| {
        let mut row = node.reshape(numbers, node.dim(numbers, -1)?)?;
        if let Some(kept) = kept {
            row = node.gather(row, kept, 0)?;
        }
        // With no string left, the result has an empty one.
        row = node.pad_end(row, 0, node.max(node.sub(1_i64, node.dim(row, 0)?)?, 0_i64)?, 0_i64)?;
        node.reshape_to(row, &[node.dims(numbers, 0, -1)?, node.shape(row)?])
    })
}

fn full_match(node: &Node) -> Result<ValueId> {
    let [transitions, accepting] = pattern::automaton(node.required("pattern", Node::text)?)?;
    node.importer.model.storage.allow(transitions.byte_count())?;
    let states = node.apply(Op::Text(Text::Automaton), &[input(node, 0)?, node.constant(transitions)])?;
    node.gather(node.constant(accepting), states, 0)
}
