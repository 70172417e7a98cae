//! Finds a model's graph from whichever of its paths a user gives.

use std::path::{Path, PathBuf};

use crate::error::{Result, invalid};

const LEGACY: &str = "it is in Paddle's legacy .pdmodel format; load it in Paddle 3 with `paddle.jit.load`, and save it \
    again with `paddle.jit.save`, which writes a .json file";

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

/// Whether a path is meant as a Paddle model.
pub fn claims(path: &Path) -> bool {
    path.is_dir() || ["json", "pdiparams", "pdmodel", "pdparams"].iter().any(|wanted| has_extension(path, wanted))
}

pub fn weights_of(graph: &Path) -> PathBuf {
    graph.with_extension("pdiparams")
}

pub fn graph_of(path: &Path) -> Result<PathBuf> {
    if path.metadata()?.is_dir() {
        return graph_in(path);
    }
    if has_extension(path, "json") {
        return Ok(path.into());
    }
    let graph = path.with_extension("json");
    Err(if graph.is_file() {
        invalid!("it is not a model's graph; name {graph:?} instead")
    } else if path.with_extension("pdmodel").is_file() {
        invalid!("{LEGACY}")
    } else {
        invalid!("it holds Paddle's weights, and no graph; export the model with `paddle.jit.save`")
    })
}

/// A folder may hold other JSON files, such as `config.json`. The graph is the one with weights beside it or, in a model
/// without weights, the only one.
fn graph_in(folder: &Path) -> Result<PathBuf> {
    let mut paths = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    let mut graphs = Vec::from_iter(paths.iter().filter(|path| has_extension(path, "json")));
    if graphs.iter().any(|graph| weights_of(graph).exists()) {
        graphs.retain(|graph| weights_of(graph).exists());
    } else if paths.iter().any(|path| has_extension(path, "pdmodel")) {
        return Err(invalid!("{LEGACY}"));
    }
    match graphs[..] {
        [only] => Ok(only.clone()),
        [] => Err(invalid!("it is a folder with no Paddle model (NAME.json) in it; name a model's file")),
        _ => {
            let names = Vec::from_iter(graphs.iter().filter_map(|graph| graph.file_name()));
            Err(invalid!("it is a folder that holds {names:?}; name the one that is the model's graph"))
        }
    }
}
