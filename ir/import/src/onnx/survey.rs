//! Goes through a whole model before it is imported, so that one error can list all that it needs and we lack.

use std::collections::HashSet;

use indexmap::IndexSet;

use super::model::{Callee, Model, node_name};
use super::proto::{AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto};
use super::tensor;
use super::value::Declared;
use crate::ErrorKind;
use crate::error::{Result, invalid, unsupported};

/// The most attributes of one node or function, each of which is looked for among the others.
const MOST_ATTRIBUTES: usize = 1024;

/// Refuses a model that has operators, attributes or types that are not supported, naming each once.
pub fn check(model: &Model) -> Result<()> {
    let mut lacks = IndexSet::new();
    let mut note = |outcome: Result<()>| match outcome {
        Err(ErrorKind::Unsupported(more)) => {
            lacks.extend(more);
            Ok(())
        }
        other => other,
    };
    for declared in model.graph.input.iter().filter_map(|value| value.r#type.as_ref()) {
        note(Declared::of_input(declared).map(drop))?;
    }
    for function in &model.proto.functions {
        check_count(function.attribute.len() + function.attribute_proto.len(), &function.name)?;
    }
    let mut bodies = vec![(&model.graph.node, model.opset)];
    let mut called = HashSet::new();
    while let Some((nodes, opset)) = bodies.pop() {
        for node in nodes {
            check_count(node.attribute.len(), node_name(node))?;
            bodies.extend(subgraphs(node).map(|graph| (&graph.node, opset)));
            match model.callee(node, opset) {
                Ok(callee) => {
                    node.attribute.iter().try_for_each(|attribute| note(check_attribute(callee, attribute)))?;
                    if let Callee::Function(function) = callee
                        && called.insert(std::ptr::from_ref(function))
                    {
                        bodies.push((&function.node, model.opset_of(function)));
                    }
                }
                Err(cause) => note(Err(cause))?,
            }
        }
    }
    tensors(model.proto).into_iter().try_for_each(|tensor| note(tensor::dtype(tensor.data_type.into()).map(drop)))?;
    if lacks.is_empty() { Ok(()) } else { Err(ErrorKind::Unsupported(lacks.into_iter().collect())) }
}

fn check_count(attributes: usize, owner: &str) -> Result<()> {
    if attributes <= MOST_ATTRIBUTES {
        Ok(())
    } else {
        Err(invalid!("{owner:?} has {attributes} attributes, over the limit of {MOST_ATTRIBUTES}"))
    }
}

fn check_attribute(callee: Callee, attribute: &AttributeProto) -> Result<()> {
    let name = &attribute.name;
    match callee {
        Callee::Standard { operator, opset } => {
            operator.check_attribute(name, attribute.ref_attr_name.is_empty().then_some(attribute), opset)
        }
        Callee::Function(function) => {
            let mut known = function.attribute.iter().chain(function.attribute_proto.iter().map(|known| &known.name));
            if known.any(|known| known == name) {
                Ok(())
            } else {
                Err(unsupported!("attribute {name:?} of function {:?}", function.name))
            }
        }
        Callee::Custom => Ok(()),
    }
}

/// The graphs in a node's own attributes.
pub fn subgraphs(node: &NodeProto) -> impl Iterator<Item = &GraphProto> {
    node.attribute.iter().filter_map(|attribute| attribute.g.as_deref())
}

/// Every tensor that a model holds, wherever that is.
pub fn tensors(model: &ModelProto) -> Vec<&TensorProto> {
    let mut tensors = Vec::new();
    let mut sparse = Vec::new();
    let mut graphs = Vec::from_iter(&model.graph);
    let mut attributes = Vec::new();
    for function in &model.functions {
        attributes.extend(function.node.iter().flat_map(|node| &node.attribute).chain(&function.attribute_proto));
    }
    loop {
        for attribute in attributes.drain(..) {
            tensors.extend(attribute.t.as_deref());
            sparse.extend(attribute.sparse_tensor.as_deref());
            graphs.extend(attribute.g.as_deref());
        }
        let Some(graph) = graphs.pop() else { break };
        tensors.extend(&graph.initializer);
        sparse.extend(&graph.sparse_initializer);
        attributes.extend(graph.node.iter().flat_map(|node| &node.attribute));
    }
    tensors.extend(sparse.into_iter().flat_map(|tensor| [&tensor.values, &tensor.indices]));
    tensors
}
