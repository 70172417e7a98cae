//! Paddle 3's saved models: a graph in `NAME.json`, and its weights in `NAME.pdiparams`.

mod files;
mod graph;
mod node;
mod operations;
pub(crate) mod schema;
mod survey;
pub(crate) mod table;
mod variables;
mod weights;

use oarlock_ir::Program;

pub use files::{claims, graph_of};

use crate::error::Result;
use crate::storage::Storage;

pub fn weight_locations(storage: &Storage) -> Result<Vec<String>> {
    if weights::parameters(&schema::parse(storage)?).is_empty() {
        return Ok(Vec::new());
    }
    Ok(vec![weights::location(storage).display().to_string()])
}

pub fn import(storage: &Storage) -> Result<Program> {
    let mut block = schema::parse(storage)?;
    survey::check(&block)?;
    let weights = weights::read(storage, &block)?;
    variables::resolve(&mut block);
    Ok(graph::import(&block, &weights)?.finish()?)
}
