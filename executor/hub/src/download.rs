//! Brings one file into the cache.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::address::Address;
use crate::cache::{self, Cache, State};
use crate::client::Entry;
use crate::digest::Algorithm;
use crate::error::{Error, ErrorKind, Result};
use crate::retry::Retries;
use crate::{CHUNK_BYTES, Hub};

/// A file at a commit, and what the hub says of it.
pub struct Download<'a> {
    pub hub: &'a Hub,
    pub cache: &'a Cache,
    pub file: &'a Address,
    pub entry: &'a Entry,
}

impl Download<'_> {
    /// Sees to it that the snapshot holds the file. Nothing is locked or fetched if it does already.
    pub fn ensure(&self) -> Result<()> {
        let Entry { tag, size, .. } = self.entry;
        let snapshot = self.cache.snapshot(self.file);
        if self.cache.check(&snapshot, tag, *size)?.is_usable() {
            return Ok(());
        }
        let bar = self.progress_bar();
        let lock = self.cache.lock(tag, || {
            tracing::info!(file = %self.file, "waiting for another process's download");
            bar.set_message("waiting for another process");
        })?;
        let blob = self.cache.blob(tag);
        let state = self.cache.check(&blob, tag, *size)?;
        if state == State::Damaged {
            tracing::warn!(?blob, "removing a damaged file from the hub's cache");
            // It goes even if the download then fails, as other clients would trust it.
            fs::remove_file(&blob).map_err(Error::in_cache(&blob))?;
        }
        if !state.is_usable() {
            tracing::info!(file = %self.file, bytes = size, "downloading");
            bar.set_message("");
            self.write_blob(&blob, &bar)?;
        }
        if self.cache.check(&snapshot, tag, *size)?.is_usable() {
            return Ok(());
        }
        self.cache.link(self.file, tag, &lock)
    }

    fn write_blob(&self, blob: &Path, bar: &ProgressBar) -> Result<()> {
        let failed = Error::in_cache(blob);
        let draft = cache::draft(blob)?;
        let mut retries = Retries::new(self.hub.settings.retry_pause);
        let mut furthest = 0;
        while let Err(error) = self.receive(draft.as_file(), blob, bar) {
            if error.kind() == ErrorKind::Damaged {
                draft.as_file().set_len(0).map_err(&failed)?;
            }
            // A long download over a poor link may break many times. Only tries that get no further count.
            let received = draft.as_file().metadata().map_err(&failed)?.len();
            if received > furthest {
                furthest = received;
                retries = Retries::new(self.hub.settings.retry_pause);
            }
            retries.pause_after(error)?;
        }
        // The note comes first, so that a process which sees the blob has no need to hash it.
        self.cache.note_sound(&self.entry.tag, &draft.as_file().metadata().map_err(&failed)?);
        draft.commit().map_err(&failed)
    }

    /// Adds what the draft of `blob` still lacks, with one request, and checks the whole.
    fn receive(&self, mut draft: &File, blob: &Path, bar: &ProgressBar) -> Result<()> {
        let failed = Error::in_cache(blob);
        let Entry { tag, size, .. } = self.entry;
        let mut stream = self.hub.client.open(self.file, draft.metadata().map_err(&failed)?.len())?;
        let mut received = stream.start;
        draft.set_len(received).and_then(|()| draft.seek(SeekFrom::Start(received))).map_err(&failed)?;
        let broken = |received: u64, cause: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Unavailable, format!("the download stopped after {received} bytes: {cause}"))
        };
        let mut chunk = vec![0; CHUNK_BYTES];
        loop {
            let count = match stream.bytes.read(&mut chunk) {
                Ok(0) => break,
                Ok(count) => count,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                Err(cause) => return Err(broken(received, &cause)),
            };
            received += count as u64;
            if let Some(size) = size.filter(|&size| received > size) {
                return Err(Error::new(ErrorKind::Damaged, format!("more arrived than the file's {size} bytes")));
            }
            draft.write_all(&chunk[..count]).map_err(&failed)?;
            bar.set_position(received);
        }
        if let Some(size) = size.filter(|&size| received < size) {
            return Err(broken(received, &format!("the file has {size}")));
        }
        if let Some(algorithm) = Algorithm::of(tag)
            && !algorithm.confirms(draft, tag).map_err(&failed)?
        {
            return Err(Error::new(ErrorKind::Damaged, format!("what arrived does not have the file's hash, {tag}")));
        }
        Ok(())
    }

    fn progress_bar(&self) -> ProgressBar {
        if !self.hub.settings.progress {
            return ProgressBar::hidden();
        }
        let style = ProgressStyle::with_template("{prefix} {msg} {wide_bar} {bytes}/{total_bytes} {eta}");
        let bar = self.entry.size.map_or_else(ProgressBar::no_length, ProgressBar::new);
        bar.with_style(style.expect("the template is valid"))
            .with_prefix(self.file.path.escape_debug().to_string())
            .with_finish(ProgressFinish::AndClear)
    }
}
