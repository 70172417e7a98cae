//! Paddle's graphs are not quite SSA: an operation such as `set_value_` changes an operand in place, and every later
//! reader of that operand sees the change. This makes such an operand and the result one variable.

use std::collections::{HashMap, HashSet};

use indexmap::IndexSet;

use super::schema::{Block, Id};
use super::table::Row;

/// Renames the results of changes in place, lists the variables that regions change, and marks what is read.
pub fn resolve(graph: &mut Block) {
    let mut read = HashSet::new();
    rename(graph, &mut HashMap::new(), &mut read);
    mark(graph, &read);
}

/// Returns the outer variables that the block changes.
fn rename(block: &mut Block, aliases: &mut HashMap<Id, Id>, read: &mut HashSet<Id>) -> IndexSet<Id> {
    let mut own = HashSet::<Id>::from_iter(block.arguments.iter().map(|one| one.id));
    let mut changed = IndexSet::new();
    for operation in &mut block.operations {
        for operand in operation.operands.iter_mut().flatten() {
            *operand = *aliases.get(operand).unwrap_or(operand);
            read.insert(*operand);
        }
        let inner: IndexSet<_> = operation.regions.iter_mut().flat_map(|block| rename(block, aliases, read)).collect();
        operation.changes = inner.into_iter().collect();
        changed.extend(operation.changes.iter().copied());
        own.extend(operation.results.iter().map(|result| result.id));
        let target = Row::changed_operand(&operation.name).and_then(|position| *operation.operands.get(position)?);
        if let (Some(target), Some(result)) = (target, operation.results.first_mut()) {
            aliases.insert(std::mem::replace(&mut result.id, target), target);
            changed.insert(target);
        }
    }
    changed.retain(|variable| !own.contains(variable));
    changed
}

fn mark(block: &mut Block, read: &HashSet<Id>) {
    for operation in &mut block.operations {
        operation.results.iter_mut().for_each(|result| result.is_read = read.contains(&result.id));
        operation.regions.iter_mut().for_each(|block| mark(block, read));
    }
}
