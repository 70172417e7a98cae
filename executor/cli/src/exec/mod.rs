//! `oarlock exec`: runs a program that was written for ONNX Runtime, and whatever it starts, on Oarlock.
//!
//! It is all done through the environment, which every descendant inherits. A Python finds a `sitecustomize` that switches
//! `import onnxruntime` to the drop-in. Any other program gets the C library before the real one.

mod parts;
mod signals;

use std::env;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use oarlock_executor::onnxruntime::SESSION_TALLY;

use self::parts::Parts;
use crate::output::tell;

/// The variables through which the `ort` crate and onnxruntime-genai are told which file to load.
const LIBRARY_VARIABLES: [&str; 2] = ["ORT_DYLIB_PATH", "ORT_LIB_PATH"];
/// A shell reports a program that a signal has ended as this plus the signal's number.
const SIGNALLED: i32 = 128;

#[derive(clap::Args)]
pub struct Args {
    /// The C library to use [default: the Python package's, or liboarlock.so beside this command]
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// The program, and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Gives the program's exit status.
pub fn execute(args: &Args) -> Result<u8> {
    let parts = Parts::find(args.library.as_deref())?;
    let folder = Folder::new().context("cannot make a temporary folder")?;
    let tally = folder.0.join("sessions");
    File::create(&tally).with_context(|| format!("cannot write {tally:?}"))?;

    let program = &args.command[0];
    let mut command = Command::new(program);
    command.args(&args.command[1..]).env(SESSION_TALLY, &tally).env_remove(parts::PACKAGE);
    if let Some(library) = &parts.library {
        command.env("LD_PRELOAD", put_first(&folder.without_separators(library)?, "LD_PRELOAD"));
        command.envs(LIBRARY_VARIABLES.map(|variable| (variable, library)));
    }
    if let Some(startup) = &parts.python_startup {
        command.env("PYTHONPATH", put_first(&folder.without_separators(startup)?, "PYTHONPATH"));
    }
    let status = signals::run_and_forward(&mut command).with_context(|| format!("cannot start {program:?}"))?;

    if tally.metadata().is_ok_and(|tally| tally.len() == 0) {
        tell(format!("note: {program:?} made no session on Oarlock\n  {}", parts.what_cannot_be_switched()));
    }
    Ok(status.code().unwrap_or_else(|| SIGNALLED + status.signal().unwrap_or(0)) as u8)
}

/// The value of a variable that lists paths, with one more at its start.
fn put_first(path: &Path, variable: &str) -> OsString {
    let mut list = OsString::from(path);
    if let Some(others) = env::var_os(variable).filter(|others| !others.is_empty()) {
        list.push(":");
        list.push(others);
    }
    list
}

/// A new folder that only this user can enter, which is removed when it is dropped.
struct Folder(PathBuf);

impl Folder {
    fn new() -> std::io::Result<Self> {
        let name = format!("oarlock-exec-{}-{:016x}", std::process::id(), fastrand::u64(..));
        let path = std::path::absolute(env::temp_dir().join(name))?;
        DirBuilder::new().mode(0o700).create(&path)?;
        Ok(Self(path))
    }

    /// The path itself, or a link to it if it has a space or a colon, at which a list of paths would be split.
    fn without_separators(&self, path: &Path) -> Result<PathBuf> {
        if !path.to_string_lossy().contains([' ', ':']) {
            return Ok(path.into());
        }
        let link = self.0.join(if path.is_dir() { "python" } else { "liboarlock.so" });
        symlink(path, &link).with_context(|| format!("cannot write {link:?}"))?;
        Ok(link)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // What is left behind is a few bytes in the temporary folder.
        let _ = fs::remove_dir_all(&self.0);
    }
}
