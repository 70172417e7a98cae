//! One repository's part of the cache, laid out as `huggingface_hub` does it.
//!
//! ```text
//! models--OWNER--REPO/blobs/TAG               a file's contents, or a link into the cache's shared store
//! models--OWNER--REPO/snapshots/COMMIT/PATH   a link to the blob
//! models--OWNER--REPO/refs/REVISION           the commit that a branch or a tag was last seen at
//! .locks/models--OWNER--REPO/TAG.lock         held while the blob is written
//! .locks/models--OWNER--REPO/TAG.checked      ours alone: the blob's size and time of change when it was hashed
//! ```
//!
//! Readers take no lock, so each entry is replaced in one step, and only if it is wrong.

use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use atomic_write_file::AtomicWriteFile;

use crate::address::{Address, is_commit, is_plain_name};
use crate::digest::Algorithm;
use crate::error::{Error, Result};

/// Where no note of a check can be kept, files up to this size are hashed at every start. That takes a fraction of a
/// second, and covers any error page that was saved in a file's place.
const ALWAYS_HASHED_BYTES: u64 = 64 << 20;

/// What is known of a file in the cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Missing,
    /// It does not have the size or the hash that it should.
    Damaged,
    /// It is there, with no hash to check it by.
    Unchecked,
    Sound,
}

impl State {
    pub fn is_usable(self) -> bool {
        matches!(self, Self::Unchecked | Self::Sound)
    }
}

/// The folders of one repository.
pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

/// The right to write a blob. It is released when dropped, or when the process ends.
pub struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing would not release it while a child that was forked meanwhile holds the descriptor.
        self.0.unlock().ok();
    }
}

impl Cache {
    pub fn new(root: &Path, address: &Address) -> Self {
        let name = format!("models--{}--{}", address.owner, address.repository);
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn blob(&self, tag: &str) -> PathBuf {
        self.folder.join("blobs").join(tag)
    }

    /// The path by which users open a file, whose revision must be a commit.
    pub fn snapshot(&self, file: &Address) -> PathBuf {
        self.folder.join("snapshots").join(&file.revision).join(&file.path)
    }

    /// The commit that a revision was last seen at.
    pub fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        let commit = text.trim();
        is_plain_name(commit).then(|| commit.into())
    }

    /// Records where a branch or a tag is.
    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.folder.join("refs").join(revision);
        let mut draft = draft(&path)?;
        draft.write_all(commit.as_bytes()).and_then(|()| draft.commit()).map_err(Error::in_cache(&path))
    }

    /// Checks a file of a snapshot without the hub, by the name of the blob that it links to.
    pub fn check_snapshot(&self, file: &Address) -> Result<State> {
        let path = self.snapshot(file);
        let target = fs::read_link(&path).unwrap_or_default();
        let is_blob = target.parent().is_some_and(|folder| folder.ends_with("blobs"));
        match target.file_name().and_then(|name| name.to_str()) {
            Some(tag) if is_blob => self.check(&path, tag, None),
            _ if path.is_file() => Ok(State::Unchecked),
            _ => Ok(State::Missing),
        }
    }

    /// Checks that the file at `path` has this tag and size. It is hashed only if it has changed since the last time.
    pub fn check(&self, path: &Path, tag: &str, size: Option<u64>) -> Result<State> {
        let file = match File::open(path) {
            Ok(file) => file,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(State::Missing),
            Err(cause) => return Err(Error::in_cache(path)(cause)),
        };
        let metadata = file.metadata().map_err(Error::in_cache(path))?;
        if size.is_some_and(|size| size != metadata.len()) {
            return Ok(State::Damaged);
        }
        if fs::read_to_string(self.note(tag)).is_ok_and(|note| note == fingerprint(&metadata)) {
            return Ok(State::Sound);
        }
        let Some(algorithm) = Algorithm::of(tag) else {
            return Ok(State::Unchecked);
        };
        if metadata.len() > ALWAYS_HASHED_BYTES && draft(&self.note(tag)).is_err() {
            return Ok(State::Unchecked);
        }
        tracing::debug!(?path, "hashing a file of the cache");
        if !algorithm.confirms(&file, tag).map_err(Error::in_cache(path))? {
            return Ok(State::Damaged);
        }
        self.note_sound(tag, &metadata);
        Ok(State::Sound)
    }

    fn note(&self, tag: &str) -> PathBuf {
        self.locks.join(format!("{tag}.checked"))
    }

    /// Notes that the file with this metadata has been found to have this tag. A failure only costs another check.
    pub fn note_sound(&self, tag: &str, metadata: &Metadata) {
        if let Ok(mut note) = draft(&self.note(tag)) {
            note.write_all(fingerprint(metadata).as_bytes()).and_then(|()| note.commit()).ok();
        }
    }

    /// Takes a blob's lock. If another holds it, this calls `before_waiting` and waits for as long as that takes.
    pub fn lock(&self, tag: &str, before_waiting: impl FnOnce()) -> Result<Lock> {
        let path = self.locks.join(format!("{tag}.lock"));
        make_folder_for(&path)?;
        let file = File::options().append(true).create(true).open(&path).map_err(Error::in_cache(&path))?;
        // Any other failure means a file system without locks. There, processes may each download the file, and one
        // whole copy replaces another.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            before_waiting();
            while file.lock().is_err_and(|cause| cause.kind() == io::ErrorKind::Interrupted) {}
        }
        Ok(Lock(file))
    }

    /// Makes a file of a snapshot lead to a blob, or be a copy of it on a file system without links.
    pub fn link(&self, file: &Address, tag: &str, _: &Lock) -> Result<()> {
        let path = self.snapshot(file);
        let folders_up = 1 + file.path.split('/').count();
        let mut target: PathBuf = std::iter::repeat_n("..", folders_up).collect();
        target.extend(["blobs", tag]);
        make_folder_for(&path)?;
        let new = self.blob(&format!("{tag}.{}.link", std::process::id()));
        fs::remove_file(&new).ok();
        if symlink(&target, &new).is_err() {
            fs::copy(self.blob(tag), &new).map_err(Error::in_cache(&new))?;
        }
        fs::rename(&new, &path).map_err(Error::in_cache(&path))
    }
}

#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;

/// A new file that takes the place of `path` when it is committed, and otherwise vanishes.
pub fn draft(path: &Path) -> Result<AtomicWriteFile> {
    make_folder_for(path)?;
    AtomicWriteFile::options().read(true).open(path).map_err(Error::in_cache(path))
}

fn make_folder_for(path: &Path) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).map_err(Error::in_cache(folder))
}

/// A text that changes whenever the file is written to.
fn fingerprint(metadata: &Metadata) -> String {
    let changed = metadata.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    format!("{} {}", metadata.len(), changed.unwrap_or_default().as_nanos())
}
