//! The table of supported operators: the opsets and attributes of each, and how it becomes instructions.

use std::collections::HashMap;
use std::sync::LazyLock;

use oarlock_ir::ValueId;

use super::node::Node;
use super::proto::{AttributeProto, AttributeType};
use super::value::Value;
use super::{operators, tensor};
use crate::accepted::Accepted;
use crate::error::{Result, unsupported};

/// The newest version of ONNX's own operators whose meanings are known.
pub const NEWEST_OPSET: i64 = 29;

/// One of ONNX's own operators, or one of another domain under its qualified name.
pub struct Operator {
    pub name: &'static str,
    /// The first opset in which it has a meaning that is supported.
    pub since: i64,
    /// What its lowering honours, as a list of [`Accepted`]. The value `TYPE` is any supported element type.
    pub attributes: &'static str,
    pub lowering: Lowering,
    pub strings: Strings,
}

/// How an operator treats strings, whose tensors have one more axis than the model says.
#[derive(Clone, Copy, PartialEq)]
pub enum Strings {
    Refused,
    /// It only picks and rearranges those of the inputs at these positions, or of all if none is listed. Its lowering is given
    /// a number in the place of each string, and 0 stands for the empty one.
    Moved(&'static [usize]),
    /// It reads only their shape.
    Measured,
    /// Its lowering knows of that axis.
    Understood,
}

/// Adds a node's instructions, and returns its outputs.
pub enum Lowering {
    One(fn(&Node) -> Result<ValueId>),
    Many(fn(&Node) -> Result<Vec<ValueId>>),
    /// The only kind that may be given sequences and optional values.
    General(fn(&Node) -> Result<Vec<Value>>),
}

/// An operator with one output.
pub const fn one(
    name: &'static str,
    since: i64,
    attributes: &'static str,
    lower: fn(&Node) -> Result<ValueId>,
) -> Operator {
    Operator { name, since, attributes, lowering: Lowering::One(lower), strings: Strings::Refused }
}

/// An operator that may have several outputs.
pub const fn many(
    name: &'static str,
    since: i64,
    attributes: &'static str,
    lower: fn(&Node) -> Result<Vec<ValueId>>,
) -> Operator {
    Operator { name, since, attributes, lowering: Lowering::Many(lower), strings: Strings::Refused }
}

/// An operator that may take or give sequences and optional values.
pub const fn general(
    name: &'static str,
    since: i64,
    attributes: &'static str,
    lower: fn(&Node) -> Result<Vec<Value>>,
) -> Operator {
    Operator { name, since, attributes, lowering: Lowering::General(lower), strings: Strings::Refused }
}

impl Operator {
    pub const fn strings(self, strings: Strings) -> Self {
        Self { strings, ..self }
    }

    pub fn all() -> impl Iterator<Item = &'static Self> {
        operators::FAMILIES.iter().copied().flatten()
    }

    pub fn find(name: &str) -> Option<&'static Self> {
        static BY_NAME: LazyLock<HashMap<&str, &Operator>> =
            LazyLock::new(|| Operator::all().map(|operator| (operator.name, operator)).collect());
        BY_NAME.get(name).copied()
    }

    fn accepted(&self, name: &str, opset: i64) -> Option<Accepted> {
        Accepted::list(self.attributes).find(|accepted| accepted.name == name && accepted.exists_in(opset))
    }

    /// Refuses an attribute that the lowering has not read, unless the table excuses that.
    pub fn check_unread(&self, name: &str, opset: i64) -> Result<()> {
        self.accepted(name, opset).map_or(Ok(()), |accepted| accepted.check_unread(self.name))
    }

    /// Refuses an attribute that the lowering would not honour. `value` is `None` while only its name is known.
    pub fn check_attribute(&self, name: &str, value: Option<&AttributeProto>, opset: i64) -> Result<()> {
        // A hint on memory that many early operators had. It never changed a result.
        if name == "consumed_inputs" && opset < 6 {
            return Ok(());
        }
        let operator = self.name;
        let Some(accepted) = self.accepted(name, opset) else {
            return Err(unsupported!("attribute {name:?} of {operator} in opset {opset}"));
        };
        let (Some(values), Some(value)) = (accepted.values, value) else { return Ok(()) };
        let given = match value.r#type() {
            AttributeType::Int if values == "TYPE" => return tensor::dtype(value.i).map(drop),
            AttributeType::String if values == "TYPE" => return tensor::named_dtype(&value.s).map(drop),
            AttributeType::Int => value.i.to_string(),
            AttributeType::String => String::from_utf8_lossy(&value.s).into_owned(),
            other => format!("{other:?}"),
        };
        if accepted.takes(&given) {
            Ok(())
        } else {
            Err(unsupported!("{operator} with {name} = {}", given.escape_debug()))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_operator_is_listed_twice() {
        for operator in Operator::all() {
            assert!(std::ptr::eq(operator, Operator::find(operator.name).unwrap()), "{}", operator.name);
        }
    }
}
