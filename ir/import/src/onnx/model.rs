//! A decoded model, and what each of its nodes calls.

use std::collections::HashMap;

use super::operators::{microsoft, ml};
use super::proto::{FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto};
use super::table::{NEWEST_OPSET, Operator};
use crate::Options;
use crate::error::{Result, invalid, unsupported};
use crate::storage::Storage;

/// A model with its functions indexed.
pub struct Model<'a> {
    pub proto: &'a ModelProto,
    pub graph: &'a GraphProto,
    pub storage: &'a Storage,
    pub options: &'a Options,
    /// The version of ONNX's own operators, if the model imports them.
    pub opset: Option<i64>,
    /// The version of `ai.onnx.ml`, which is the newest if the model does not say.
    pub ml_opset: i64,
    functions: HashMap<[&'a str; 3], &'a FunctionProto>,
}

/// What gives a node its meaning.
#[derive(Clone, Copy)]
pub enum Callee<'a> {
    Standard { operator: &'static Operator, opset: i64 },
    Function(&'a FunctionProto),
    Custom,
}

const STANDARD_DOMAIN: &str = "ai.onnx";

fn domain(written: &str) -> &str {
    if written.is_empty() { STANDARD_DOMAIN } else { written }
}

fn standard_opset(imports: &[OperatorSetIdProto]) -> Option<i64> {
    imports.iter().rfind(|import| domain(&import.domain) == STANDARD_DOMAIN).map(|import| import.version)
}

/// `DOMAIN.OpType`, the name under which a custom operator is registered.
pub fn qualified_name(node: &NodeProto) -> String {
    format!("{}.{}", domain(&node.domain), node.op_type)
}

/// The node's name or, as many exporters give none, that of its first output.
pub fn node_name(node: &NodeProto) -> &str {
    std::iter::once(&node.name).chain(&node.output).find(|name| !name.is_empty()).map_or("", String::as_str)
}

impl<'a> Model<'a> {
    pub fn new(proto: &'a ModelProto, storage: &'a Storage, options: &'a Options) -> Result<Self> {
        let Some(graph) = &proto.graph else {
            return Err(invalid!("it holds no graph, so it is truncated or not an ONNX model"));
        };
        if proto.opset_import.is_empty() {
            return Err(invalid!("it names no opset, so it is truncated or older than ONNX 1.0"));
        }
        let key = |function: &'a FunctionProto| [domain(&function.domain), &function.name, &function.overload];
        let functions = proto.functions.iter().map(|function| (key(function), function)).collect();
        let imports = proto.functions.iter().flat_map(|function| &function.opset_import).chain(&proto.opset_import);
        let ml_import = imports.rev().find(|import| import.domain == ml::DOMAIN);
        let ml_opset = ml_import.map_or(ml::NEWEST_OPSET, |import| import.version);
        Ok(Self { proto, graph, storage, options, opset: standard_opset(&proto.opset_import), ml_opset, functions })
    }

    /// The opset in which a function's body is written.
    pub fn opset_of(&self, function: &FunctionProto) -> Option<i64> {
        standard_opset(&function.opset_import).or(self.opset)
    }

    /// What a node calls, where ONNX's own operators have version `opset`.
    pub fn callee(&self, node: &'a NodeProto, opset: Option<i64>) -> Result<Callee<'a>> {
        let domain = domain(&node.domain);
        let name = node.op_type.escape_debug();
        let standard = if domain == STANDARD_DOMAIN { Operator::find(&node.op_type) } else { None };
        if let Some(operator) = standard {
            return match opset {
                None => Err(invalid!("it uses {name}, but imports no version of ONNX's own operators")),
                Some(opset) if opset > NEWEST_OPSET => {
                    Err(unsupported!("opset {opset} (the newest is {NEWEST_OPSET})"))
                }
                Some(opset) if opset < operator.since => {
                    Err(unsupported!("operator {name} of opset {opset} (the oldest is {})", operator.since))
                }
                Some(opset) => Ok(Callee::Standard { operator, opset }),
            };
        }
        if let Some(function) = self.functions.get(&[domain, &node.op_type, &node.overload]) {
            return Ok(Callee::Function(function));
        }
        let qualified = qualified_name(node);
        let known = if [microsoft::DOMAIN, ml::DOMAIN, "ai.onnx.preview"].contains(&domain) {
            Operator::find(&qualified)
        } else {
            None
        };
        match known {
            _ if self.options.definitions.get(&qualified).is_some() => Ok(Callee::Custom),
            Some(operator) if domain == ml::DOMAIN => match self.ml_opset {
                opset if (operator.since..=ml::NEWEST_OPSET).contains(&opset) => {
                    Ok(Callee::Standard { operator, opset })
                }
                opset => Err(unsupported!(
                    "operator {qualified} of opset {opset} (it is known from {} to {})",
                    operator.since,
                    ml::NEWEST_OPSET
                )),
            },
            // The other domains have only ever had one version.
            Some(operator) => Ok(Callee::Standard { operator, opset: 1 }),
            None if domain == "com.microsoft.nchwc" => Err(unsupported!(
                "the operators of com.microsoft.nchwc, whose weights ONNX Runtime laid out for one kind of processor \
                (use the original model, or save it with ORT_ENABLE_EXTENDED)"
            )),
            None if domain == STANDARD_DOMAIN => Err(unsupported!("operator {name}")),
            None => Err(unsupported!("operator {}.{name}", domain.escape_debug())),
        }
    }
}
