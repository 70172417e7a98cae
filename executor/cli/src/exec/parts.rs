//! Finds the C library and the Python package, which the command itself does not contain.

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};

/// The variable in which the Python package names its folder, when the command is started from there.
pub const PACKAGE: &str = "OARLOCK_PYTHON_FOLDER";
/// Where the package has the C library. That is where ONNX Runtime's has its own, and where its clients look.
const LIBRARY_IN_PACKAGE: &str = "onnxruntime/capi/libonnxruntime.so";
/// The package's folder that holds `sitecustomize.py`.
const STARTUP_IN_PACKAGE: &str = "_startup";

/// At least one of them is there.
pub struct Parts {
    pub library: Option<PathBuf>,
    pub python_startup: Option<PathBuf>,
}

impl Parts {
    pub fn find(named_library: Option<&Path>) -> Result<Self> {
        let package = env::var_os(PACKAGE).map(PathBuf::from).or_else(installed_package);
        let in_package = |part: &str| Some(package.as_ref()?.join(part)).filter(|path| path.exists());
        let library = match named_library {
            Some(path) => Some(path.canonicalize().with_context(|| format!("cannot open {path:?}"))?),
            None => library_beside_command().or_else(|| in_package(LIBRARY_IN_PACKAGE)),
        };
        let python_startup = in_package(STARTUP_IN_PACKAGE);
        if library.is_none() && python_startup.is_none() {
            bail!(
                "neither Oarlock's Python package nor its C library is installed\n  \
                install the package, which has both, or run `cargo build --release -p oarlock-c` and name \
                liboarlock.so with --library"
            );
        }
        Ok(Self { library, python_startup })
    }

    /// Why a program may have run on ONNX Runtime all the same.
    pub fn what_cannot_be_switched(&self) -> &'static str {
        if self.python_startup.is_none() {
            "Python programs are switched only if the package `oarlock` is installed, and python3 does not have it"
        } else if self.library.is_none() {
            "only Python programs were switched, since the C library was not found: name it with --library"
        } else {
            "a program is not switched if it links ONNX Runtime statically, opens it by a path of its own, or \
            ignores its environment"
        }
    }
}

fn library_beside_command() -> Option<PathBuf> {
    let library = env::current_exe().ok()?.with_file_name("liboarlock.so");
    library.is_file().then_some(library)
}

/// The folder of the package that `python3` would import. It does not look in the current folder.
fn installed_package() -> Option<PathBuf> {
    const ASK: &str = "import importlib.util as u; print(u.find_spec('oarlock').origin, end='')";
    let answer = Command::new("python3").args(["-P", "-c", ASK]).stdin(Stdio::null()).output().ok()?;
    let folder = Path::new(OsStr::from_bytes(&answer.stdout)).parent()?;
    folder.is_absolute().then(|| folder.into())
}
