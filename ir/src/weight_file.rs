//! The files that large constants stay in, and the check that they are still what was opened.
//!
//! A file is held open and is never mapped, so it may be renamed, replaced or removed with no effect on its reader. Only
//! writing into it can spoil what is read. Each read is therefore followed by a look at the file's length and time of
//! modification: a write sets that time before it changes any byte, so a read that passes saw none of its bytes.

use std::fs::{File, Metadata};
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use crate::Error;

/// How much is copied at a time: enough that system calls cost little, and within a core's own cache.
const CHUNK_BYTES: u64 = 256 << 10;
/// A write of up to this many bytes is over within microseconds.
const INSTANT_BYTES: u64 = 64 << 10;
/// How far a file's time can lag behind the clock: one tick of a system that ticks 100 times a second.
const CLOCK_TICK: Duration = Duration::from_millis(10);
/// A cautious guess at how fast a write fills the system's cache.
const WRITTEN_BYTES_A_SECOND: f64 = 1e9;
/// The longest wait for a write that may be under way.
const LONGEST_SETTLING: Duration = Duration::from_millis(500);

/// The contents that a file had when it was opened, for constants to refer to. Clones share them.
///
/// Replacing or removing the file has no effect. Once it has been overwritten in place, every read is an error.
#[derive(Clone)]
pub struct WeightFile {
    path: Arc<Path>,
    stamp: Stamp,
    contents: Arc<Contents>,
}

enum Contents {
    Open(File),
    Memory(AssertUnwindSafe<Box<dyn AsRef<[u8]> + Send + Sync>>),
}

/// What changes when a file is written to, and stays when it is renamed or removed.
#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    length: u64,
    modified: Option<SystemTime>,
}

impl From<Metadata> for Stamp {
    fn from(metadata: Metadata) -> Self {
        Self { length: metadata.len(), modified: metadata.modified().ok() }
    }
}

impl Stamp {
    /// A write that began just before the stamp was taken goes on without changing it. So a file that is only moments
    /// old is given the time that such a write would need.
    fn wait_until_settled(self) {
        let Some(age) = self.modified.and_then(|time| time.elapsed().ok()) else { return };
        if self.length > INSTANT_BYTES {
            let writing = Duration::from_secs_f64(self.length as f64 / WRITTEN_BYTES_A_SECOND);
            std::thread::sleep((CLOCK_TICK + writing).min(LONGEST_SETTLING).saturating_sub(age));
        }
    }
}

impl WeightFile {
    /// Opens a file for reading.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let failed = |cause| Error::File { path: PathBuf::from(path), cause };
        let file = File::open(path).map_err(failed)?;
        let stamp = Stamp::from(file.metadata().map_err(failed)?);
        stamp.wait_until_settled();
        Ok(Self { path: path.into(), stamp, contents: Arc::new(Contents::Open(file)) })
    }

    /// Bytes that stand in for a file, and are not copied. Messages call them `name`.
    pub fn from_memory(name: impl AsRef<Path>, bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let stamp = Stamp { length: bytes.as_ref().len() as u64, modified: None };
        let contents = Contents::Memory(AssertUnwindSafe(Box::new(bytes)));
        Self { path: name.as_ref().into(), stamp, contents: Arc::new(contents) }
    }

    /// A copy in memory, which holds no open file and which no later write can spoil.
    pub fn load(&self) -> Result<Self, Error> {
        let copy = Self::from_memory(&self.path, self.to_vec()?);
        Ok(Self { stamp: self.stamp, ..copy })
    }

    /// A copy in `spare`, which must be an empty file that is open for reading and writing, and that nothing else will
    /// write to.
    pub fn copy_into(&self, mut spare: File) -> Result<Self, Error> {
        let failed = |cause| Error::File { path: self.path.to_path_buf(), cause };
        let mut buffer = vec![0; CHUNK_BYTES as usize];
        for start in (0..self.length()).step_by(CHUNK_BYTES as usize) {
            let chunk = &mut buffer[..CHUNK_BYTES.min(self.length() - start) as usize];
            self.read_at(start, chunk)?;
            io::Write::write_all(&mut spare, chunk).map_err(failed)?;
        }
        let stamp = spare.metadata().map_err(failed)?.into();
        Ok(Self { path: self.path.clone(), stamp, contents: Arc::new(Contents::Open(spare)) })
    }

    /// Whether its contents are in memory, where no write to a file can spoil them.
    pub fn is_loaded(&self) -> bool {
        matches!(*self.contents, Contents::Memory(_))
    }

    /// The path that it was opened by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The number of bytes.
    pub fn length(&self) -> u64 {
        self.stamp.length
    }

    /// Whether its path still leads to these contents.
    pub fn is_current(&self) -> bool {
        self.path.metadata().is_ok_and(|metadata| Stamp::from(metadata) == self.stamp)
    }

    /// All of its bytes.
    pub fn to_vec(&self) -> Result<Vec<u8>, Error> {
        let length = usize::try_from(self.length()).unwrap_or(usize::MAX);
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(length).map_err(|_| Error::OutOfMemory(length))?;
        bytes.resize(length, 0);
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    /// Fills `bytes` from `offset` on.
    pub fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Error> {
        let outcome = match &*self.contents {
            Contents::Open(file) => {
                let outcome = read_exact_at(file, bytes, offset);
                self.check_unchanged(file).and(outcome)
            }
            Contents::Memory(whole) => {
                let rest = usize::try_from(offset).ok().and_then(|start| (*whole.0).as_ref().get(start..));
                io::Read::read_exact(&mut rest.unwrap_or_default(), bytes)
            }
        };
        outcome.map_err(|cause| Error::File { path: self.path.to_path_buf(), cause })
    }

    fn check_unchanged(&self, file: &File) -> io::Result<()> {
        if Stamp::from(file.metadata()?) == self.stamp {
            return Ok(());
        }
        Err(io::Error::other(
            "it has been overwritten since it was opened\n  \
            load the model again; to update a model that is in use, write a new file and rename it",
        ))
    }
}

/// Reads without the file's own position, which threads and forked processes share.
#[cfg(unix)]
fn read_exact_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

/// Reads without the file's own position, which threads share.
#[cfg(windows)]
fn read_exact_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        match std::os::windows::fs::FileExt::seek_read(file, &mut bytes[done..], offset + done as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => done += count,
        }
    }
    Ok(())
}

impl fmt::Debug for WeightFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WeightFile({:?}, {} bytes)", self.path, self.length())
    }
}
