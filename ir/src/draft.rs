//! Writes a file whole or not at all, for every writer of files.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;

/// Writes a draft and then renames it, so that a failure leaves whatever was there before. On Linux the draft has no
/// name meanwhile, so that not even a process that is killed leaves it behind.
pub fn write_whole<E>(
    path: &Path,
    failed: impl Fn(io::Error) -> E,
    write: impl FnOnce(&mut BufWriter<&File>) -> Result<(), E>,
) -> Result<(), E> {
    let fill = |file: &File| {
        let mut writer = BufWriter::new(file);
        write(&mut writer)?;
        writer.flush().map_err(&failed)
    };
    // A device or a pipe must be written to, not replaced.
    if path.metadata().is_ok_and(|existing| !existing.is_file()) {
        return fill(&File::create(path).map_err(&failed)?);
    }
    let draft = AtomicWriteFile::open(path).map_err(&failed)?;
    fill(draft.as_file())?;
    draft.commit().map_err(&failed)
}
