//! Goes through a whole graph before it is imported, so that one error can list all that it needs and we lack.

use indexmap::IndexSet;

use super::schema::{Block, Declared};
use super::table::Row;
use crate::ErrorKind;
use crate::error::Result;

/// Refuses a graph that has operations, attributes or types that are not supported, naming each once.
pub fn check(graph: &Block) -> Result<()> {
    let mut lacks = IndexSet::new();
    let mut blocks = vec![graph];
    while let Some(block) = blocks.pop() {
        for operation in &block.operations {
            blocks.extend(&operation.regions);
            match Row::find(&operation.name) {
                Some(row) => {
                    lacks.extend(operation.attributes.iter().filter_map(|(name, value)| row.lack(name, value)))
                }
                None => drop(lacks.insert(format!("operation {}", operation.name.escape_debug()))),
            }
            lacks.extend(operation.results.iter().filter_map(|result| match &result.declared {
                Declared::Lacking(what) => Some(what.clone()),
                _ => None,
            }));
        }
    }
    if lacks.is_empty() { Ok(()) } else { Err(ErrorKind::Unsupported(lacks.into_iter().collect())) }
}
