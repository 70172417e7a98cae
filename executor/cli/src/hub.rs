//! Fetches a model named as `hf://OWNER/REPO/PATH` into the Hugging Face hub's usual cache.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use hf_hub::HFClientSync;
use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// The local path of a model, once it and its weights are there. `address` is what follows `hf://`.
pub fn fetch(address: &str) -> Result<PathBuf> {
    let parts: Vec<_> = address.splitn(3, '/').collect();
    let (&[owner, repository, path], false) = (&parts[..], address.split('/').any(|part| matches!(part, "" | "..")))
    else {
        bail!("hf://{address} is not of the form hf://OWNER/REPO/PATH");
    };
    let (repository, revision) = repository.split_once('@').unwrap_or((repository, "main"));
    let offline = std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| matches!(value.to_ascii_lowercase().as_str(), "1" | "on" | "yes" | "true"));
    let remote = HFClientSync::new().context("cannot set up a client for the hub")?.model(owner, repository);
    let download = |file: &str| {
        let request = remote.download_file().filename(file).revision(revision).local_files_only(offline);
        let reason = if offline { " from the cache, as HF_HUB_OFFLINE is set" } else { "" };
        let fetched = request.progress(Progress::new(Bar::new(file)?)).send();
        fetched.with_context(|| format!("cannot fetch {file:?} of {owner}/{repository}{reason}"))
    };
    let model = download(path)?;
    let folder = path.rfind('/').map_or("", |slash| &path[..=slash]);
    let has_extension = |wanted| model.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted));
    if has_extension("onnx") {
        for location in oarlock_import::onnx::external_files(&model)? {
            download(&format!("{folder}{}", location.trim_start_matches("./")))?;
        }
    } else if has_extension("json")
        && let Some(weights) = oarlock_import::paddle::weights_file(&model)?
    {
        download(&format!("{folder}{}", weights.file_name().unwrap_or_default().display()))?;
    }
    Ok(model)
}

/// Drawn on standard error, if that is a terminal, from the first bytes on.
struct Bar(ProgressBar);

impl Bar {
    fn new(file: &str) -> Result<Self> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
        let bar = ProgressBar::no_length().with_style(style).with_message(crate::output::one_line(file));
        Ok(Self(bar.with_finish(ProgressFinish::AndClear)))
    }

    fn show(&self, done: u64, total: u64) {
        self.0.set_length(total);
        self.0.set_position(done);
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().for_each(|file| self.show(file.bytes_completed, file.total_bytes));
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. }) => {
                self.show(*bytes_completed, *total_bytes);
            }
            ProgressEvent::Download(DownloadEvent::Complete) => self.0.finish_and_clear(),
            _ => {}
        }
    }
}
