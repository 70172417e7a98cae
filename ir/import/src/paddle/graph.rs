//! Imports blocks: binds numbers to values, and hands each operation to its lowering.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use oarlock_ir::{Builder, DType, Source, ValueId};

use super::node::Node;
use super::schema::{Block, Declared, Definition, Id, Operation};
use super::table::{Lowering, Row};
use super::weights::Weights;
use crate::emit::Emitter;
use crate::error::{Result, invalid, unsupported};

/// What one of Paddle's values becomes.
#[derive(Clone)]
pub enum Item {
    /// A tensor array too, which is a sequence.
    Tensor(ValueId),
    List(Vec<ValueId>),
    /// What only training needs. An operation may ignore it, and no more.
    Absent,
}

/// What a variable holds at present.
#[derive(Clone)]
pub struct Binding {
    pub item: Item,
    /// The rank that the graph declares.
    pub rank: Option<usize>,
    /// The element type that the graph declares.
    pub dtype: Option<DType>,
}

/// One of a graph's outputs.
pub struct Fetched {
    /// Its place among the outputs.
    pub column: i64,
    pub name: String,
    pub value: ValueId,
}

/// The state of one import.
pub struct Importer<'a> {
    pub emitter: Emitter,
    pub weights: &'a Weights,
    /// The outputs so far.
    pub outputs: RefCell<Vec<Fetched>>,
    variables: RefCell<HashMap<Id, Binding>>,
}

pub fn import(graph: &Block, weights: &Weights) -> Result<Builder> {
    let importer = Importer {
        emitter: Builder::new().into(),
        weights,
        outputs: Default::default(),
        variables: Default::default(),
    };
    importer.operations(&graph.operations)?;
    let mut builder = importer.emitter.builder.into_inner();
    let mut outputs = importer.outputs.into_inner();
    if outputs.is_empty() {
        return Err(invalid!("it has no outputs; save it for inference, with `paddle.jit.save`"));
    }
    outputs.sort_by_key(|output| output.column);
    outputs.into_iter().for_each(|output| builder.output(output.name, output.value));
    Ok(builder)
}

impl Importer<'_> {
    pub fn binding(&self, id: Id) -> Result<Binding> {
        match self.variables.borrow().get(&id) {
            Some(Binding { item: Item::Absent, .. }) => {
                Err(unsupported!("reading value {id}, which only training needs"))
            }
            Some(binding) => Ok(binding.clone()),
            None => Err(invalid!("value {id} is read before it is defined")),
        }
    }

    /// The tensor that a variable holds.
    pub fn tensor(&self, id: Id) -> Result<ValueId> {
        match self.binding(id)?.item {
            Item::Tensor(value) => Ok(value),
            _ => Err(unsupported!("a list of tensors as the value of a branch or a loop")),
        }
    }

    /// Gives variables new tensors.
    pub fn assign(&self, ids: &[Id], values: &[ValueId]) {
        let mut variables = self.variables.borrow_mut();
        for (id, &value) in ids.iter().zip(values) {
            variables.entry(*id).and_modify(|binding| binding.item = Item::Tensor(value));
        }
    }

    fn define(&self, definition: &Definition, item: Item) {
        let binding = match &definition.declared {
            Declared::Tensor(ty) => Binding { item, rank: ty.rank(), dtype: Some(ty.dtype()) },
            _ => Binding { item, rank: None, dtype: None },
        };
        self.variables.borrow_mut().insert(definition.id, binding);
    }

    /// A variable's tensor as a region yields it. That is in its declared element type even if it was
    /// [misdeclared](Row::misdeclared), because the other branch, or the loop's first value, has that type.
    fn yielded(&self, id: Id) -> Result<ValueId> {
        let x = self.tensor(id)?;
        self.binding(id)?.dtype.map_or(Ok(x), |dtype| self.emitter.cast(x, dtype))
    }

    /// Adds the instructions of one of a node's regions. Returns what it yields, and then the last values of the
    /// variables that the node changes. `arguments` end with their first values.
    pub fn region(&self, node: &Node, block: &Block, arguments: &[ValueId]) -> Result<Vec<ValueId>> {
        let changes = &node.operation.changes;
        let Some((last, body)) = block.operations.split_last().filter(|(last, _)| last.name == "cf.yield") else {
            return Err(invalid!("its region does not end with a yield"));
        };
        if block.arguments.len() + changes.len() != arguments.len() {
            return Err(invalid!(
                "its region takes {} arguments, which its operands do not match",
                block.arguments.len()
            ));
        }
        block.arguments.iter().zip(arguments).for_each(|(argument, &value)| self.define(argument, Item::Tensor(value)));
        self.assign(changes, &arguments[block.arguments.len()..]);
        self.operations(body)?;
        self.emitter.builder.borrow_mut().set_sources([node.source.clone()]);
        let yielded = last.operands.iter().map(|id| self.yielded(id.ok_or_else(|| invalid!("it yields nothing"))?));
        yielded.chain(changes.iter().map(|&id| self.tensor(id))).collect()
    }

    fn operations(&self, operations: &[Operation]) -> Result<()> {
        operations.iter().try_for_each(|operation| {
            let source = source(operation);
            self.operation(operation, &source).map_err(|cause| cause.within(format_args!("node {source}")))
        })
    }

    fn operation(&self, operation: &Operation, source: &Source) -> Result<()> {
        let row = Row::find(&operation.name).ok_or_else(|| unsupported!("this operation"))?;
        let is_read = operation.operands.iter().map(|id| Cell::new(id.is_none())).collect();
        let attributes_read = vec![Cell::new(false); operation.attributes.len()];
        let node = Node { importer: self, operation, source, is_read, attributes_read };
        self.emitter.builder.borrow_mut().set_sources([source.clone()]);
        let items = match row.lowering {
            Lowering::One(lower) => vec![Item::Tensor(lower(&node)?)],
            Lowering::List(lower) => vec![Item::List(lower(&node)?)],
            Lowering::Many(lower) => lower(&node)?,
        };
        if let Some(position) = node.is_read.iter().position(|is_read| !is_read.get()) {
            return Err(unsupported!("an operand at position {position}"));
        }
        for ((name, _), is_read) in operation.attributes.iter().zip(&node.attributes_read) {
            if !is_read.get() {
                row.check_unread(name)?;
            }
        }
        let mut items = items.into_iter();
        for (position, result) in operation.results.iter().enumerate() {
            let item = items.next().unwrap_or(Item::Absent);
            match (&item, &result.declared) {
                _ if !result.is_read => {}
                _ if row.misdeclared == Some(position) => self.define(result, item),
                (&Item::Tensor(value), Declared::Tensor(ty)) if node.dtype(value) != ty.dtype() => {
                    return Err(unsupported!("a result of {} from these operands", ty.dtype()));
                }
                _ => self.define(result, item),
            }
        }
        Ok(())
    }
}

/// Operations have no names. They go by their layer's path and the number of their first result, or else operand.
fn source(operation: &Operation) -> Source {
    let layer = operation.text("struct_name").unwrap_or_default();
    let name = match (operation.text("parameter_name").or(operation.text("name")), operation.results.first()) {
        (Some(name), _) => name.into(),
        (None, Some(result)) => format!("{layer}%{}", result.id),
        (None, None) => operation.operands.iter().flatten().next().map_or(layer.into(), |id| format!("{layer}%{id}")),
    };
    Source::new(&name, &operation.name)
}
