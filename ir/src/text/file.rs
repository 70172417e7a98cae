//! Saves and opens a program as a text file and a weights file beside it.
//!
//! Two files cannot be replaced in one step. So the weights file is named after its contents and written first, and
//! replacing the text is what switches from the old pair to the new.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
use indexmap::IndexMap;

use super::parser::Origin;
use super::scanner::{Result, Scanner};
use super::version::Version;
use super::{parser, printer};
use crate::{Constant, Error, Program, WeightFile};

impl Program {
    /// Reads an `.oar` file, which must have an output. Its weights stay in their file until they are needed.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = read_text(path)?;
        let weights = Self::weights_named_by(&text).map(|name| open_weights(path, &name)).transpose()?;
        Self::parse_file(&text, weights)
    }

    /// The name of the weights file that the text of an `.oar` file refers to, if it has one.
    pub fn weights_named_by(text: &str) -> Option<String> {
        let mut scanner = Scanner::new(text);
        Version::read_line(&mut scanner).ok()?;
        let (_, name) = parser::weights_line(&mut scanner).ok()??;
        Some(name)
    }

    /// Reads the text of an `.oar` file, for a caller that has opened the [weights file](Self::weights_named_by) itself.
    pub fn parse_file(text: &str, weights: Option<WeightFile>) -> Result<Self> {
        parser::parse(text, Origin::File(weights), None).map_err(|mut error| {
            if let Error::Parse { line, message, .. } = &mut error
                && let Some(sign) = sign_of_truncation(text, *line)
            {
                *message += &format!("; {sign}, so it may be truncated");
            }
            error
        })
    }

    /// Writes an `.oar` file, whole or not at all. Large constants go to a `.weights` file beside it.
    ///
    /// A file that this replaces has its weights file removed. That may be the file that the program was opened from.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            return Err(failed(path)(io::Error::other("it is a folder, a pipe or a device, where a file is needed")));
        }
        let offsets = printer::offsets(self);
        let replaced = own_weights(path);
        let weights = if offsets.is_empty() { None } else { Some(weights_name(path, hash(&offsets)?)) };
        let text = std::fmt::from_fn(|f| printer::write_program(self, &offsets, weights.as_deref(), f));
        let write = || {
            let mut text_draft = BufWriter::new(AtomicWriteFile::open(path).map_err(failed(path))?);
            write!(text_draft, "{text}").map_err(failed(path))?;
            let text_draft = text_draft.into_inner().map_err(|cause| failed(path)(cause.into_error()))?;
            if let Some(name) = &weights {
                let mut draft = AtomicWriteFile::open(path.with_file_name(name)).map_err(failed(path))?;
                each_chunk(&offsets, |chunk| draft.write_all(chunk).map_err(failed(path)))?;
                draft.commit().map_err(failed(path))?;
            }
            text_draft.commit().map_err(failed(path))
        };
        let written = write();
        let unused = if written.is_ok() { &replaced } else { &weights };
        if weights != replaced
            && let Some(unused) = unused
        {
            // What is at `path` is whole either way, and a file left behind only takes room.
            fs::remove_file(path.with_file_name(unused)).ok();
        }
        written
    }
}

/// What suggests that a file with an error on this line was cut short, if anything does.
fn sign_of_truncation(text: &str, error_line: usize) -> Option<&'static str> {
    let lines = || text.split(['\n', '\r']);
    if Version::read_line(&mut Scanner::new(text)).is_ok_and(Version::has_end) {
        let has_end = lines().any(|line| Scanner::new(line).peek_word() == "end");
        return (!has_end).then_some("the file has no `end` line");
    }
    let has_outputs = lines().any(|line| line.trim_start().starts_with("output "));
    (error_line >= text.lines().count() && !has_outputs).then_some("the file ends before any output")
}

/// A plain file is read as weights are, so that one that is overwritten meanwhile is an error.
fn read_text(path: &Path) -> Result<String> {
    let bytes =
        if path.is_file() { WeightFile::open(path)?.to_vec()? } else { fs::read(path).map_err(failed(path))? };
    String::from_utf8(bytes).map_err(|cause| {
        let cause = match cause.utf8_error().error_len() {
            Some(_) => cause.to_string(),
            None => "the file ends inside a character, so it may be truncated".into(),
        };
        failed(path)(io::Error::new(io::ErrorKind::InvalidData, cause))
    })
}

fn failed(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::File { path: path.into(), cause }
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn weights_name(path: &Path, hash: u64) -> String {
    format!("{}.{hash:016x}.weights", path.file_name().unwrap_or_default().to_string_lossy())
}

/// The weights file of the program at `path`, if it is one that `save` made for that very path.
fn own_weights(path: &Path) -> Option<String> {
    let lines = BufReader::new(File::open(path).ok()?.take(1 << 16)).lines();
    let start = lines.map_while(io::Result::ok).collect::<Vec<_>>().join("\n");
    let name = Program::weights_named_by(&start)?;
    let hash = u64::from_str_radix(name.rsplit('.').nth(1)?, 16).ok()?;
    (name == weights_name(path, hash)).then_some(name)
}

/// Goes through the bytes of the weights file, in order.
fn each_chunk(offsets: &IndexMap<&Constant, u64>, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    const CHUNK_BYTES: usize = 1 << 20;
    let mut buffer = vec![0; CHUNK_BYTES];
    let mut end = 0;
    for (&constant, &offset) in offsets {
        visit(&vec![0; (offset - end) as usize])?;
        let constant = if constant.reads_in_order() { constant.clone() } else { constant.load()? };
        for start in (0..constant.byte_count()).step_by(CHUNK_BYTES) {
            let chunk = &mut buffer[..CHUNK_BYTES.min(constant.byte_count() - start)];
            constant.read(start / constant.dtype().size(), chunk)?;
            visit(chunk)?;
        }
        end = offset + constant.byte_count() as u64;
    }
    Ok(())
}

/// A draft is given its name when it is begun, so the weights are read once for that and once more to be written.
fn hash(offsets: &IndexMap<&Constant, u64>) -> Result<u64> {
    let mut hasher = DefaultHasher::new();
    each_chunk(offsets, |chunk| {
        hasher.write(chunk);
        Ok(())
    })?;
    Ok(hasher.finish())
}

/// Opens the weights file that the program at `path` names, which must be a plain file in the same folder.
fn open_weights(path: &Path, name: &str) -> Result<WeightFile> {
    let outside = || Error::Malformed(format!("the weights must be a file in the program's own folder, not {name:?}"));
    if Path::new(name).file_name() != Some(name.as_ref()) {
        return Err(outside());
    }
    let resolve = |path: &Path| fs::canonicalize(path).map_err(failed(path));
    let weights = resolve(&path.with_file_name(name))?;
    // Both files may be links into one other folder.
    let is_beside = folder(&weights) == resolve(folder(path))? || folder(&weights) == folder(&resolve(path)?);
    if !is_beside || !weights.is_file() {
        return Err(outside());
    }
    WeightFile::open(weights)
}
