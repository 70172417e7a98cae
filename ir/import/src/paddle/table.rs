//! The table of supported operations: the attributes of each, and how it becomes instructions.

use std::collections::HashMap;
use std::sync::LazyLock;

use oarlock_ir::ValueId;

use super::graph::Item;
use super::node::Node;
use super::operations;
use super::schema::Attribute;
use crate::accepted::Accepted;
use crate::error::Result;

/// Attributes that any operation may carry, and that say nothing about its results.
const NOTES: [&str; 10] = [
    "struct_name",
    "place",
    "stop_gradient",
    "persistable",
    "trainable",
    "op_callstack",
    "op_device",
    "op_namescope",
    "op_role",
    "origin_id",
];

/// One of Paddle's operations.
pub struct Row {
    pub name: &'static str,
    /// What its lowering honours, as a list of [`Accepted`]. Flags have the values 0 and 1.
    pub attributes: &'static str,
    pub lowering: Lowering,
    /// The operand that its first result replaces.
    changes: Option<usize>,
    /// A result for which Paddle declares another element type than its kernel gives.
    pub misdeclared: Option<usize>,
}

/// Adds an operation's instructions, and returns its first results. Any others must not be read.
pub enum Lowering {
    One(fn(&Node) -> Result<ValueId>),
    List(fn(&Node) -> Result<Vec<ValueId>>),
    Many(fn(&Node) -> Result<Vec<Item>>),
}

/// An operation whose result is a tensor.
pub const fn one(name: &'static str, attributes: &'static str, lower: fn(&Node) -> Result<ValueId>) -> Row {
    Row { name, attributes, lowering: Lowering::One(lower), changes: None, misdeclared: None }
}

/// An operation whose result is a list of tensors.
pub const fn list(name: &'static str, attributes: &'static str, lower: fn(&Node) -> Result<Vec<ValueId>>) -> Row {
    Row { name, attributes, lowering: Lowering::List(lower), changes: None, misdeclared: None }
}

/// An operation with any number of results.
pub const fn many(name: &'static str, attributes: &'static str, lower: fn(&Node) -> Result<Vec<Item>>) -> Row {
    Row { name, attributes, lowering: Lowering::Many(lower), changes: None, misdeclared: None }
}

impl Row {
    /// Marks the operation as one whose first result replaces this operand.
    pub const fn changing(self, operand: usize) -> Self {
        Self { changes: Some(operand), ..self }
    }

    /// Marks a result as one whose declared element type is not to be believed.
    pub const fn misdeclaring(self, result: usize) -> Self {
        Self { misdeclared: Some(result), ..self }
    }

    pub fn all() -> impl Iterator<Item = &'static Self> {
        operations::FAMILIES.iter().copied().flatten()
    }

    /// A name with an underscore at its end and no row of its own is that of an operation done in place.
    pub fn find(name: &str) -> Option<&'static Self> {
        static BY_NAME: LazyLock<HashMap<&str, &Row>> =
            LazyLock::new(|| Row::all().map(|row| (row.name, row)).collect());
        BY_NAME.get(name).or_else(|| BY_NAME.get(name.strip_suffix('_')?)).copied()
    }

    /// The operand that an operation of this name changes in place.
    pub fn changed_operand(name: &str) -> Option<usize> {
        Self::find(name).and_then(|row| row.changes.or((row.name != name).then_some(0)))
    }

    fn accepted(&self, name: &str) -> Option<Accepted> {
        Accepted::list(self.attributes).find(|accepted| accepted.name == name)
    }

    /// Refuses an attribute that the lowering has not read, unless the table excuses that or it is one of the [`NOTES`].
    pub fn check_unread(&self, name: &str) -> Result<()> {
        self.accepted(name).map_or(Ok(()), |accepted| accepted.check_unread(self.name))
    }

    /// Names an attribute that the lowering would not honour.
    pub fn lack(&self, name: &str, value: &Attribute) -> Option<String> {
        let Some(accepted) = self.accepted(name) else {
            return (!NOTES.contains(&name)).then(|| format!("attribute {name:?} of {}", self.name));
        };
        accepted.values?;
        let given = match value {
            Attribute::Number(number) => number.to_f64().to_string(),
            Attribute::Text(text) => text.clone(),
            Attribute::List(_) | Attribute::Other => "a value of another kind".into(),
        };
        (!accepted.takes(&given)).then(|| format!("{} with {name} = {}", self.name, given.escape_debug()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_operation_is_listed_twice() {
        for row in Row::all() {
            assert!(std::ptr::eq(row, Row::find(row.name).unwrap()), "{}", row.name);
        }
    }
}
