//! Oarlock's own `.oar` files. The IR parses them; here they get the same care for files as every other format.

use std::path::Path;

use oarlock_ir::Program;

use crate::Options;
use crate::error::{Result, invalid};
use crate::files::failed_download;
use crate::storage::Storage;

/// Whether a path is meant as an `.oar` file.
pub fn claims(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("oar"))
}

fn text(storage: &Storage) -> Result<String> {
    let bytes = storage.main().to_vec()?;
    if let Some(instead) = failed_download(&bytes) {
        return Err(invalid!("{instead}"));
    }
    String::from_utf8(bytes).map_err(|cause| match cause.utf8_error().error_len() {
        Some(_) => invalid!("it is not text in UTF-8, as an .oar file is"),
        None => invalid!("it ends inside a character, so it may be truncated"),
    })
}

pub fn weight_locations(storage: &Storage) -> Result<Vec<String>> {
    Ok(Program::weights_named_by(&text(storage)?).into_iter().collect())
}

pub fn import(storage: &Storage, options: &Options) -> Result<Program> {
    let text = text(storage)?;
    let weights = Program::weights_named_by(&text).map(|name| storage.neighbour(name)).transpose()?;
    Ok(Program::parse_file(&text, weights)?.define(&options.definitions)?)
}
