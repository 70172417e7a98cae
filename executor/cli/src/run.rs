//! `oarlock run`: one run, whose outputs are summarised and may be saved.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use oarlock_executor::{Profile, Tensor};
use serde_json::json;

use crate::pipeline::Transport;
use crate::session::{ModelArgs, Outcome};
use crate::units::milliseconds;
use crate::{npy, output, summary};

#[derive(clap::Args)]
pub struct Args {
    /// Save the outputs under their names; a model with one output may use an .npy file
    #[arg(long, value_name = "OUT.npz")]
    outputs: Option<PathBuf>,
    /// Save the time of each kernel as a trace that Perfetto opens
    #[arg(long, value_name = "FILE.json")]
    profile: Option<PathBuf>,
    #[command(flatten)]
    pub model: ModelArgs,
}

pub fn execute(args: &Args, transport: Transport<'_>) -> Result<()> {
    let session = args.model.open(transport)?.start(transport)?;
    let profile = Profile::new();
    let options = args.model.execution.run_options(args.profile.is_some().then_some(&profile));
    let Outcome { outputs, time } = session.run(options)?;
    if let Some(path) = &args.profile {
        output::save_trace(path, &profile.take_spans())?;
    }
    if let Some(path) = &args.outputs {
        save(path, &Vec::from_iter(outputs.iter()))?;
    }
    let values = session.interface().join_outputs(outputs.clone())?;
    if args.model.json {
        output::print_json(&json!({ "outputs": summary::to_json(&outputs, &values), "run_ms": milliseconds(time) }))
    } else {
        output::print(summary::to_text(&values))
    }
}

fn save(path: &Path, outputs: &[(&str, &Tensor)]) -> Result<()> {
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy")) {
        return output::write_whole(path, |file| npy::write_archive(file, outputs));
    }
    let [(_, only)] = outputs else {
        bail!("the model has {} outputs, and {path:?} can hold one; name an .npz file", outputs.len());
    };
    output::write_whole(path, |file| npy::write(file, only))
}
