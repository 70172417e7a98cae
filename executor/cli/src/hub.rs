//! Fetches a model named as `hf://OWNER/REPO/PATH` into the Hugging Face hub's usual cache.

use std::path::{Path, PathBuf};

use anyhow::Result;
use oarlock_hub::{Hub, Settings};

/// The local path of a model, once it and its weights are there.
pub fn fetch(name: &str) -> Result<PathBuf> {
    Hub::new(Settings::from_env()).fetch_with(name, weight_files)
}

fn weight_files(model: &Path) -> Result<Vec<String>> {
    let has_extension = |wanted| model.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted));
    if has_extension("onnx") {
        return Ok(oarlock_import::onnx::external_files(model)?);
    }
    if has_extension("json")
        && let Some(weights) = oarlock_import::paddle::weights_file(model)?
    {
        return Ok(vec![weights.file_name().unwrap_or_default().display().to_string()]);
    }
    Ok(Vec::new())
}
