//! Imports graphs and function bodies: binds names to values, and hands each node to its lowering.

use std::cell::{Cell, RefCell};
use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use oarlock_ir::{Builder, Constant, DType, Source, Type, ValueId};
use prost::Message;

use super::model::{Callee, Model, node_name};
use super::node::{Given, Node};
use super::proto::{AttributeProto, FunctionProto, GraphProto, NodeProto};
use super::table::Lowering;
use super::value::{Declared, Value};
use super::{alternatives, operators, order, tensor};
use crate::emit::Emitter;
use crate::error::{Result, invalid, unsupported};

/// The most nodes that calls of functions and [`alternatives`] may expand to, all together.
const MOST_EXPANDED_NODES: usize = 1 << 20;
/// How deep subgraphs and calls of functions may nest, counted together.
const MOST_DEPTH: usize = 64;

/// The state of one import.
pub struct Importer<'a> {
    pub model: &'a Model<'a>,
    pub emitter: Emitter,
    /// The scales and zero points of coded weights as the IR takes them, by the model's constant and their shape. A table and a
    /// product that share their weights then share these too.
    pub run_parameters: RefCell<HashMap<(Constant, Type), Constant>>,
    expanded_nodes: Cell<usize>,
}

/// The names that a node can see.
pub struct Scope<'a> {
    values: HashMap<&'a str, Option<Value>>,
    /// The enclosing graph. A function's body has none.
    outer: Option<&'a Scope<'a>>,
    call: Option<&'a Call<'a>>,
    opset: Option<i64>,
    depth: usize,
}

/// A call of a function that is being expanded.
struct Call<'a> {
    function: &'a FunctionProto,
    node: &'a Node<'a>,
    caller: Option<&'a Call<'a>>,
}

impl<'a> Scope<'a> {
    /// The value with this name: `None` for an optional input that was left out, here or by a function's caller.
    fn find(&self, name: &str) -> Result<Option<Value>> {
        if name.is_empty() {
            return Ok(None);
        }
        let found = std::iter::successors(Some(self), |scope| scope.outer).find_map(|scope| scope.values.get(name));
        found.cloned().ok_or_else(|| invalid!("{name:?} is read, but is no input, initialiser or output of a node"))
    }

    fn require(&self, name: &str) -> Result<Value> {
        self.find(name)?.ok_or_else(|| invalid!("the output {name:?} has no value"))
    }

    /// An attribute's value, which a function's body may take from the call or from the function's defaults.
    fn resolve(&self, attribute: &'a AttributeProto) -> Result<Option<&'a AttributeProto>> {
        let name = &attribute.ref_attr_name;
        if name.is_empty() {
            return Ok(Some(attribute));
        }
        let call = self.call.ok_or_else(|| invalid!("it refers to the attribute {name:?} outside a function"))?;
        let default = || call.function.attribute_proto.iter().find(|default| default.name == *name);
        match call.node.attribute(name).or_else(default) {
            Some(value) if value.g.is_some() => Err(unsupported!("a graph as the attribute of a function")),
            value => Ok(value),
        }
    }

    fn deeper(&self) -> Result<usize> {
        if self.depth < MOST_DEPTH {
            Ok(self.depth + 1)
        } else {
            Err(invalid!("subgraphs and functions nest deeper than the limit of {MOST_DEPTH}"))
        }
    }
}

/// Imports the main graph.
pub fn import(model: &Model) -> Result<Builder> {
    let importer = Importer {
        model,
        emitter: Builder::new().into(),
        run_parameters: RefCell::default(),
        expanded_nodes: 0.into(),
    };
    let graph = model.graph;
    let emitter = &importer.emitter;
    let mut scope = Scope { values: HashMap::new(), outer: None, call: None, opset: model.opset, depth: 0 };
    let mut constants = initializers(model, graph)?;
    let packs_strings = model.options.packed_strings;
    for input in &graph.input {
        let name = input.name.as_str();
        // Before IR version 4 every initialiser had to be listed as an input, which said nothing about it.
        if model.proto.ir_version < 4 && constants.contains_key(name) {
            continue;
        }
        let mut declared = input.r#type.as_ref().map(Declared::of_input).transpose()?;
        if packs_strings {
            declared = declared.map(Declared::with_packed_strings);
        }
        emitter.builder.borrow_mut().set_sources([Source::new(name, "Input")]);
        let value: Value = match (declared, constants.swap_remove(name)) {
            (declared, Some(default)) => {
                let layout = if packs_strings { DType::PackedChar } else { DType::Char };
                let default = tensor::strings_as(default, layout, model.storage)?;
                let ty = declared.map(|declared| declared.tensor).filter(|ty| ty.covers(&default.ty()));
                emitter
                    .builder
                    .borrow_mut()
                    .input_with_default(name, ty.unwrap_or_else(|| default.ty()), default)
                    .into()
            }
            (Some(declared), None) => declared.input(emitter, name)?,
            (None, None) => return Err(invalid!("the input {name:?} has no type")),
        };
        value.note_spans(emitter)?;
        if scope.values.insert(name, Some(value)).is_some() {
            return Err(invalid!("there are two inputs named {name:?}"));
        }
    }
    let results = importer.body(graph, constants, &mut scope)?;
    let mut names = HashSet::new();
    // A name that is listed twice is one output.
    for (output, value) in graph.output.iter().zip(results).filter(|(output, _)| names.insert(&output.name)) {
        emitter.builder.borrow_mut().set_sources([Source::new(&output.name, "Output")]);
        let optional = output.r#type.as_ref().map_or(value.present.is_some(), |ty| ty.optional_type.is_some());
        value.with_optional(emitter, optional)?.output(emitter, &output.name, packs_strings)?;
    }
    Ok(importer.emitter.builder.into_inner())
}

fn on_tensors(node: &Node, lower: &alternatives::Lower) -> Result<Vec<Value>> {
    node.inputs.iter().flatten().try_for_each(|input| input.tensor().map(drop))?;
    Ok(alternatives::lower(node, lower)?.into_iter().map(Value::from).collect())
}

fn initializers<'a>(model: &Model, graph: &'a GraphProto) -> Result<IndexMap<&'a str, Constant>> {
    let is_main = std::ptr::eq(graph, model.graph);
    let dense = graph.initializer.iter().map(|dense| match model.storage.supplied_initializer(&dense.name) {
        Some(supplied) if is_main => Ok((dense.name.as_str(), supplied)),
        _ => Ok((dense.name.as_str(), tensor::dense(dense, model.storage)?)),
    });
    let sparse = (graph.sparse_initializer.iter())
        .map(|sparse| Ok((sparse.values.name.as_str(), tensor::sparse(sparse, model.storage)?)));
    dense.chain(sparse).collect()
}

impl Importer<'_> {
    /// Notes that so many nodes are about to be lowered once more than the file holds them.
    pub fn count_expansion(&self, nodes: usize) -> Result<()> {
        self.expanded_nodes.update(|count| count + nodes);
        if self.expanded_nodes.get() > MOST_EXPANDED_NODES {
            return Err(invalid!(
                "its functions, and nodes of unknown rank, expand to more than the limit of {MOST_EXPANDED_NODES} nodes"
            ));
        }
        Ok(())
    }

    /// A [subgraph](Self::general_subgraph) that takes and gives only tensors.
    pub fn subgraph(&self, node: &Node, graph: &GraphProto, arguments: &[ValueId]) -> Result<Vec<ValueId>> {
        let arguments = Vec::from_iter(arguments.iter().copied().map(Value::from));
        self.general_subgraph(node, graph, &arguments)?.iter().map(Value::tensor).collect()
    }

    /// Adds the instructions of one of a node's subgraphs, whose inputs are `arguments`, and returns its outputs.
    pub fn general_subgraph(&self, node: &Node, graph: &GraphProto, arguments: &[Value]) -> Result<Vec<Value>> {
        let outer = node.scope;
        let constants = initializers(self.model, graph)?;
        let (taken, surplus) = graph.input.split_at(arguments.len().min(graph.input.len()));
        if taken.len() < arguments.len() || surplus.iter().any(|input| !constants.contains_key(input.name.as_str())) {
            return Err(invalid!("its subgraph takes {} inputs, not {}", graph.input.len(), arguments.len()));
        }
        let values =
            taken.iter().zip(arguments).map(|(input, value)| (input.name.as_str(), Some(value.clone()))).collect();
        let mut scope =
            Scope { values, outer: Some(outer), call: outer.call, opset: outer.opset, depth: outer.deeper()? };
        let results = self.body(graph, constants, &mut scope);
        self.emitter.builder.borrow_mut().set_sources([node.source.clone()]);
        results
    }

    fn body<'a>(
        &self,
        graph: &'a GraphProto,
        constants: IndexMap<&'a str, Constant>,
        scope: &mut Scope<'a>,
    ) -> Result<Vec<Value>> {
        for (name, constant) in constants {
            if let Entry::Vacant(entry) = scope.values.entry(name) {
                self.emitter.builder.borrow_mut().set_sources([Source::new(name, "Initializer")]);
                let value = self.emitter.constant(constant);
                self.emitter.note_spans(value)?;
                entry.insert(Some(value.into()));
            }
        }
        self.nodes(&graph.node, scope)?;
        graph.output.iter().map(|output| scope.require(&output.name)).collect()
    }

    fn nodes<'a>(&self, nodes: &'a [NodeProto], scope: &mut Scope<'a>) -> Result<()> {
        if scope.call.is_some() {
            self.count_expansion(nodes.len())?;
        }
        let sorted = order::sort(nodes)?;
        scope.values.reserve(nodes.len());
        for proto in sorted {
            let source = match scope.call {
                Some(call) => Source::new(&format!("{}/{}", call.node.source.name(), node_name(proto)), &proto.op_type),
                None => Source::new(node_name(proto), &proto.op_type),
            };
            if scope.call.is_some() {
                self.model.storage.allow(source.name().len())?;
            }
            let results =
                self.node(proto, &source, scope).map_err(|cause| cause.within(format_args!("node {source}")))?;
            for (name, value) in proto.output.iter().zip(results).filter(|(name, _)| !name.is_empty()) {
                value.note_spans(&self.emitter)?;
                if scope.values.insert(name, Some(value)).is_some() {
                    return Err(invalid!("{name:?} is both an output of node {source} and an input or initialiser"));
                }
            }
        }
        Ok(())
    }

    fn node(&self, proto: &NodeProto, source: &Source, scope: &Scope) -> Result<Vec<Value>> {
        let inputs = proto.input.iter().map(|name| scope.find(name)).collect::<Result<_>>()?;
        let mut attributes = Vec::with_capacity(proto.attribute.len());
        for attribute in &proto.attribute {
            let Some(value) = scope.resolve(attribute)? else { continue };
            if !attribute.ref_attr_name.is_empty() {
                self.model.storage.allow(value.encoded_len())?;
            }
            attributes.push(Given { name: &attribute.name, value, is_read: false.into() });
        }
        let node =
            Node { importer: self, scope, proto, source, inputs, attributes: &attributes, inputs_read: &0.into() };
        self.emitter.builder.borrow_mut().set_sources([source.clone()]);
        let results = match self.model.callee(proto, scope.opset)? {
            Callee::Standard { operator, opset } => {
                // The survey could not see the values that a function's caller gives.
                if scope.call.is_some() {
                    for given in &attributes {
                        operator.check_attribute(given.name, Some(given.value), opset)?;
                    }
                }
                let results = operators::strings::around(&node, operator, |node| match operator.lowering {
                    Lowering::One(lower) => on_tensors(node, &|node| Ok(vec![lower(node)?])),
                    Lowering::Many(lower) => on_tensors(node, &lower),
                    Lowering::General(lower) => lower(node),
                })?;
                for given in attributes.iter().filter(|given| !given.is_read.get()) {
                    operator.check_unread(given.name, opset)?;
                }
                results
            }
            Callee::Function(function) => self.call(function, &node)?,
            Callee::Custom => on_tensors(&node, &operators::custom)?,
        };
        if let Some(position) = (node.inputs_read.get()..node.inputs.len()).find(|&at| node.inputs[at].is_some()) {
            return Err(unsupported!("an input at position {position}"));
        }
        match (results.len()..proto.output.len()).find(|&position| node.wants(position)) {
            Some(position) => Err(unsupported!("an output at position {position}")),
            None => Ok(results),
        }
    }

    fn call(&self, function: &FunctionProto, node: &Node) -> Result<Vec<Value>> {
        let caller = node.scope.call;
        if std::iter::successors(caller, |call| call.caller).any(|call| std::ptr::eq(call.function, function)) {
            return Err(invalid!("the function {:?} is recursive, which ONNX does not allow", function.name));
        }
        // Each call makes a copy of the body.
        self.model.storage.allow(function.encoded_len())?;
        let call = Call { function, node, caller };
        let values = function
            .input
            .iter()
            .enumerate()
            .map(|(at, name)| (name.as_str(), node.optional_value(at).cloned()))
            .collect();
        let opset = self.model.opset_of(function);
        let depth = node.scope.deeper()?;
        let mut scope = Scope { values, outer: None, call: Some(&call), opset, depth };
        self.nodes(&function.node, &mut scope)?;
        function.output.iter().map(|name| scope.require(name)).collect()
    }
}

impl Node<'_> {
    /// Whether ONNX's own operators are of this version or a later one here.
    pub fn since(&self, opset: i64) -> bool {
        self.scope.opset >= Some(opset)
    }
}
