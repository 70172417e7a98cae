//! The domain `ai.onnx.ml`, in which scikit-learn, LightGBM and XGBoost models are saved.
//!
//! Its specification leaves much open, so ONNX Runtime's behaviour is the rule. `docs/operators.md` lists the exceptions.

pub mod categories;
pub mod features;
mod forest;
pub mod linear;
pub mod maps;
mod scores;
pub mod trees;

use std::collections::HashSet;

use oarlock_ir::{Constant, DType, Op, ValueId};

use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::tensor;

pub const DOMAIN: &str = "ai.onnx.ml";
/// The newest version of the domain whose meanings are known.
pub const NEWEST_OPSET: i64 = 5;

/// The node's first input as a matrix with a row for each sample. A vector is one sample.
fn samples(node: &Node, dtype: DType) -> Result<ValueId> {
    let x = node.input(0)?;
    if node.dtype(x).is_text() {
        return Err(invalid!("its input holds strings, where numbers are needed"));
    }
    node.cast(node.apply(Op::Flatten { axis: -1 }, &[x])?, dtype)
}

fn vector(node: &Node, numbers: &[f32]) -> ValueId {
    node.constant(Constant::vector(numbers))
}

fn strings(node: &Node, texts: &[&str]) -> Result<ValueId> {
    Ok(node.constant(tensor::strings(&[texts.len()], texts, node.importer.model.storage)?))
}

/// The names of classes, or other categories.
enum Labels<'a> {
    Integers(&'a [i64]),
    Strings(Vec<&'a str>),
}

impl<'a> Labels<'a> {
    /// Reads whichever of two attributes is not empty.
    fn read(node: &Node<'a>, integers: &str, strings: &str) -> Result<Self> {
        match (node.ints(integers)?.unwrap_or_default(), node.texts(strings)?.unwrap_or_default()) {
            (numbers @ [_, ..], texts) if texts.is_empty() => Ok(Self::Integers(numbers)),
            ([], texts) if !texts.is_empty() => Ok(Self::Strings(texts)),
            _ => Err(invalid!("it needs exactly one of the attributes {integers:?} and {strings:?}")),
        }
    }

    fn count(&self) -> usize {
        match self {
            Self::Integers(numbers) => numbers.len(),
            Self::Strings(texts) => texts.len(),
        }
    }

    fn has_repeats(&self) -> bool {
        let distinct = match self {
            Self::Integers(numbers) => numbers.iter().collect::<HashSet<_>>().len(),
            Self::Strings(texts) => texts.iter().collect::<HashSet<_>>().len(),
        };
        distinct < self.count()
    }

    fn constant(&self, node: &Node) -> Result<ValueId> {
        match self {
            Self::Integers(numbers) => Ok(node.list(numbers)),
            Self::Strings(texts) => strings(node, texts),
        }
    }

    /// The labels at some positions, which may be `bool`.
    fn pick(&self, node: &Node, positions: ValueId) -> Result<ValueId> {
        node.pick(self.constant(node)?, node.cast(positions, DType::I64)?)
    }
}
