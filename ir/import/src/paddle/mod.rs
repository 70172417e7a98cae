//! Paddle 3's saved models: a graph in `NAME.json`, and its weights in `NAME.pdiparams`. [`load`](crate::load) reads
//! them; this module has what else the format needs.

mod files;
mod graph;
mod node;
mod operations;
pub(crate) mod schema;
mod survey;
pub(crate) mod table;
mod variables;
mod weights;

use std::path::{Path, PathBuf};

use oarlock_ir::Program;

pub(crate) use files::claims;

use crate::Error;
use crate::storage::Storage;

/// The file beside a graph that holds its weights, unless it has none. That file need not exist yet.
pub fn weights_file(graph: impl AsRef<Path>) -> Result<Option<PathBuf>, Error> {
    let graph = graph.as_ref();
    let block = Storage::with_file(graph, schema::parse)?;
    Ok((!weights::parameters(&block).is_empty()).then(|| files::weights_of(graph)))
}

pub(crate) fn load(path: &Path) -> Result<Program, Error> {
    let path = files::graph_of(path).map_err(|kind| Error::new(Some(path), kind))?;
    Storage::with_file(&path, |storage| {
        let mut block = schema::parse(storage)?;
        survey::check(&block)?;
        let weights = weights::read(&path, &block)?;
        variables::resolve(&mut block);
        Ok(graph::import(&block, &weights)?.finish()?)
    })
}
