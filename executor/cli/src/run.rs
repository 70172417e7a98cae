//! `oarlock run`: one run, whose outputs are summarised and may be saved.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use oarlock_executor::{Profile, Tensor};
use serde_json::json;

use crate::pipeline::Transport;
use crate::session::ModelArgs;
use crate::units::milliseconds;
use crate::values::{self, Number};
use crate::{npy, output, profile};

/// How many elements of each output are shown.
const SHOWN: usize = 10;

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
    let (session, profile) = (args.model.open(transport)?.start(transport)?, Profile::new());
    let (outputs, time) = session.run(args.model.execution.run_options(args.profile.as_ref().map(|_| &profile)))?;
    let outputs: Vec<_> = outputs.iter().collect();
    if let Some(path) = &args.profile {
        profile::write_trace(path, &profile.take_spans())?;
    }
    if let Some(path) = &args.outputs {
        save(path, &outputs)?;
    }
    let summaries = outputs.iter().map(|&(name, tensor)| Summary::new(name, tensor));
    if args.model.json {
        let outputs: Vec<_> = summaries.map(|summary| summary.to_json()).collect();
        return output::print_json(&json!({ "outputs": outputs, "run_ms": milliseconds(time) }));
    }
    output::print(summaries.map(|summary| summary.to_text()).collect::<String>())
}

fn save(path: &Path, outputs: &[(&str, &Tensor)]) -> Result<()> {
    match (path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy")), outputs) {
        (false, _) => output::write_whole(path, |file| npy::write_archive(file, outputs)),
        (true, [(_, only)]) => output::write_whole(path, |file| npy::write(file, only)),
        (true, _) => bail!("the model has {} outputs, and {path:?} can hold one; name an .npz file", outputs.len()),
    }
}

/// The start of a string, in quotes.
fn shortened(string: &str) -> String {
    let start = format!("{string:.60}");
    format!("{start:?}{}", if start.len() < string.len() { "..." } else { "" })
}

struct Summary<'a> {
    name: &'a str,
    tensor: &'a Tensor,
    /// The least and the greatest element that is a number.
    range: Option<(Number, Number)>,
    nans: usize,
    /// The first strings, if that is what it holds.
    strings: Option<Vec<&'a str>>,
}

impl<'a> Summary<'a> {
    fn new(name: &'a str, tensor: &'a Tensor) -> Self {
        let strings = tensor.strings().ok().map(|strings| strings.take(SHOWN).collect());
        let mut summary = Self { name, tensor, range: None, nans: 0, strings };
        if summary.strings.is_some() {
            return summary;
        }
        for number in values::numbers(tensor) {
            if number.to_f64().is_nan() {
                summary.nans += 1;
                continue;
            }
            let (least, greatest) = summary.range.get_or_insert((number, number));
            if number < *least {
                *least = number;
            } else if number > *greatest {
                *greatest = number;
            }
        }
        summary
    }

    fn to_text(&self) -> String {
        let count = values::shape_of(self.tensor).iter().product::<usize>();
        let mut text = format!("{}: {}", output::one_line(self.name), values::type_of(self.tensor));
        if let Some((least, greatest)) = self.range.filter(|_| count > 1) {
            text += &format!(", from {least} to {greatest}");
        }
        if self.nans > 0 {
            text += &format!(", {} NaN", self.nans);
        }
        let mut first: Vec<_> = match &self.strings {
            Some(strings) => strings.iter().map(|string| shortened(string)).collect(),
            None => values::numbers(self.tensor).take(SHOWN).map(|number| number.to_string()).collect(),
        };
        first.extend((count > SHOWN).then(|| "...".into()));
        format!("{text}\n  [{}]\n", first.join(", "))
    }

    fn to_json(&self) -> serde_json::Value {
        let numbers = || values::numbers(self.tensor).take(SHOWN).map(Number::to_json).collect();
        json!({
            "name": self.name,
            "type": self.tensor.dtype().name(),
            "shape": self.tensor.shape(),
            "min": self.range.map(|(least, _)| least.to_json()),
            "max": self.range.map(|(_, greatest)| greatest.to_json()),
            "nans": self.nans,
            "first": self.strings.as_ref().map_or_else(numbers, |strings| json!(strings)),
        })
    }
}
