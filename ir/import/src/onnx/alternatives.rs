//! Lowers a node whose lowering needs to know something that only a run can tell.
//!
//! Many lowerings need an operand's rank, and a few the length of its last axis. The importer often knows neither: after
//! an `If`, inside a `Loop`, or for an input that is declared without a shape. Such a node is lowered once for each answer
//! that it can take, and branches choose among the results. Where the passes later learn the answer, they keep one branch.

use oarlock_ir::{Op, RegionId, ValueId};
use prost::Message;

use super::node::Node;
use crate::ErrorKind;
use crate::emit::{Question, Unknown};
use crate::error::Result;

/// A lowering that takes and gives only tensors.
pub type Lower<'a> = dyn Fn(&Node) -> Result<Vec<ValueId>> + 'a;

/// The highest rank or length that gets a branch. Each operand in question multiplies the branches by up to one more.
const LARGEST_ANSWER: usize = 8;
/// If no answer will do, the error for this one is reported: most operators take a rank of 4, so it is the most telling.
const USUAL_ANSWER: usize = 4;
/// About the smallest size of a node in a file. It turns the size of one with subgraphs into a count of nodes.
const BYTES_PER_NODE: usize = 32;

/// The results of `lowering`, behind branches if it needs them.
pub fn lower(node: &Node, lowering: &Lower) -> Result<Vec<ValueId>> {
    let start = node.builder.borrow().checkpoint();
    let outcome = lowering(node);
    let unknown = node.unknown.take().and_then(|unknown| trace_to_input(node, unknown));
    let (Err(ErrorKind::Unsupported(_)), Some(unknown)) = (&outcome, unknown) else { return outcome };
    node.builder.borrow_mut().roll_back(start);

    let mut branches = Vec::new();
    for answer in 0..=LARGEST_ANSWER {
        node.importer.count_expansion(1 + node.proto.encoded_len() / BYTES_PER_NODE)?;
        let before = node.builder.borrow().checkpoint();
        match node.region(Vec::new(), |_| lower_assuming(node, unknown, answer, lowering)) {
            Ok(region) => branches.push(Branch { answer, region }),
            Err(_) => node.builder.borrow_mut().roll_back(before),
        }
    }
    if branches.len() > 1 {
        return choose(node, unknown, &branches);
    }
    node.builder.borrow_mut().roll_back(start);
    lower_assuming(node, unknown, branches.first().map_or(USUAL_ANSWER, |only| only.answer), lowering)
}

/// The node as it is lowered for one answer.
struct Branch {
    answer: usize,
    region: RegionId,
}

/// Moves a question to the input of the node that its value was computed from, if that input leaves it open too.
fn trace_to_input(node: &Node, Unknown { question, mut value }: Unknown) -> Option<Unknown> {
    let builder = node.builder.borrow();
    let program = builder.program();
    let is_open = |value: &ValueId| question.answer(program.ty(*value)).is_none();
    while !node.inputs.iter().flatten().any(|input| input.tensor().is_ok_and(|input| input == value)) {
        value = program.producer(value)?.operands().iter().copied().find(is_open)?;
    }
    Some(Unknown { question, value })
}

/// Lowers the node with the input in question narrowed to one answer. For any other, the narrowing fails when it runs.
fn lower_assuming(node: &Node, unknown: Unknown, answer: usize, lowering: &Lower) -> Result<Vec<ValueId>> {
    let narrowed = match unknown.question {
        Question::Rank => node.with_rank(unknown.value, answer)?,
        Question::LastSize => {
            node.known_rank(unknown.value)?;
            node.apply(Op::Split { axis: -1, parts: 1 }, &[unknown.value, node.list(&[answer as i64])])?
        }
    };
    let mut inputs = node.inputs.clone();
    for input in inputs.iter_mut().flatten() {
        if input.tensor()? == unknown.value {
            *input = narrowed.into();
        }
    }
    let mut results = lower(&node.with_inputs(inputs), lowering)?;
    results.truncate(node.proto.output.len());
    Ok(results)
}

/// Runs the first of two or more branches whose answer is the true one, or else the last.
fn choose(node: &Node, unknown: Unknown, branches: &[Branch]) -> Result<Vec<ValueId>> {
    let otherwise = match &branches[1..] {
        [last] => last.region,
        rest => node.region(Vec::new(), |_| choose(node, unknown, rest))?,
    };
    let true_answer = match unknown.question {
        Question::Rank => node.shape(node.shape(unknown.value)?)?,
        Question::LastSize => node.dim(unknown.value, -1)?,
    };
    let is_first = node.equal(true_answer, branches[0].answer as i64)?;
    node.push(Op::If, &[is_first], &[branches[0].region, otherwise])
}
