//! Writes a file whole or not at all.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;

/// Writes a draft and then renames it, so that a failure leaves whatever was there before. On Linux the draft has no
/// name meanwhile, so that not even a process that is killed leaves it behind.
///
/// A link at `path` is replaced, and not followed. A device or a pipe is written to.
pub fn write_whole<E: From<io::Error>>(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<&File>) -> Result<(), E>,
) -> Result<(), E> {
    let fill = |file: &File| -> Result<(), E> {
        let mut writer = BufWriter::new(file);
        write(&mut writer)?;
        Ok(writer.flush()?)
    };
    if path.metadata().is_ok_and(|existing| !existing.is_file()) {
        return fill(&File::create(path)?);
    }
    let draft = AtomicWriteFile::open(path)?;
    fill(draft.as_file())?;
    Ok(draft.commit()?)
}

/// An empty file in the system's temporary folder, which has no name and so vanishes when it is closed.
pub fn nameless_file() -> io::Result<File> {
    // A draft that is never committed is such a file.
    let place = std::env::temp_dir().join(format!("oarlock-{}", std::process::id()));
    let draft = AtomicWriteFile::options().read(true).open(place)?;
    let file = draft.as_file().try_clone()?;
    draft.discard()?;
    Ok(file)
}
