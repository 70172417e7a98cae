//! Finds and loads the releases of NVIDIA's libraries that fit a GPU and its driver: first among pip's packages, and then on the
//! loader's path.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use oarlock_kernels::Error;

use crate::library::{Wrapper, driver};

/// A GPU and its driver.
#[derive(Clone, Copy)]
pub struct Platform {
    /// The major version of the latest CUDA whose code the driver loads.
    driver: i32,
    pub capability: [i32; 2],
}

impl Platform {
    /// That of the current context.
    pub fn current() -> Result<Self, Error> {
        use cudarc::driver::sys::CUdevice_attribute::*;
        let mut version = 0;
        let mut number = 0;
        let mut major = 0;
        let mut minor = 0;
        // SAFETY: the driver is loaded, since a context is current. Each pointer is to a local.
        unsafe {
            driver!(cuDriverGetVersion(&mut version))?;
            driver!(cuCtxGetDevice(&mut number))?;
            driver!(cuDeviceGetAttribute(&mut major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, number))?;
            driver!(cuDeviceGetAttribute(&mut minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, number))?;
        }
        // The kernels' arguments are `__grid_constant__`.
        if major < 7 {
            return Err(Error(format!("the GPU has compute capability {major}.{minor}, and 7.0 or later is needed")));
        }
        Ok(Self { driver: version / 1000, capability: [major, minor] })
    }

    /// Why the libraries of CUDA 13 will not do, if they will not.
    fn objection_to_13(self) -> Option<String> {
        const OLDEST_FOR_13: [i32; 2] = [7, 5];
        let [major, minor] = self.capability;
        if self.driver < 13 {
            Some(format!("the NVIDIA driver is for CUDA {}", self.driver))
        } else if self.capability < OLDEST_FOR_13 {
            Some(format!("CUDA 13 has dropped this GPU's compute capability, {major}.{minor}"))
        } else {
            None
        }
    }

    /// The major versions of CUDA whose libraries will do, the best first.
    pub fn versions(self) -> &'static [i32] {
        if self.objection_to_13().is_some() { &[12] } else { &[13, 12] }
    }

    /// The error of a library of which none of those versions is there.
    pub fn missing(self, library: &Library) -> Error {
        let title = library.title;
        let (cause, packages) = match self.objection_to_13() {
            Some(objection) => (
                format!("{objection}, and {title} of CUDA 12 is not installed"),
                "nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12 nvidia-cudnn-cu12",
            ),
            None => (
                format!("{title} is not installed"),
                "'nvidia-cuda-nvrtc==13.*' 'nvidia-cublas==13.*' nvidia-cudnn-cu13",
            ),
        };
        Error(format!("{cause}\n  run `pip install {packages}`, or name its folder in OARLOCK_CUDA_PATH"))
    }
}

/// One of NVIDIA's libraries. Once it is loaded, it stays so until the process ends.
pub struct Library {
    pub title: &'static str,
    /// The name of its file, for a major version.
    pub file: fn(i32) -> String,
    /// How the names start of files beside it that it loads, but would not find there.
    pub companions: Option<&'static str>,
    /// The functions that are called, between white space.
    pub functions: &'static str,
    pub loaded: OnceLock<libloading::Library>,
}

impl Library {
    /// Loads one of these major versions, and says whether any is installed.
    pub fn load(&self, versions: &[i32]) -> Result<bool, Error> {
        if self.loaded.get().is_some() {
            return Ok(true);
        }
        let files = Vec::from_iter(versions.iter().map(|&version| PathBuf::from((self.file)(version))));
        let folders = library_folders(package_folders());
        let mut paths = files.iter().flat_map(|file| folders.iter().map(move |folder| folder.join(file)));
        let library = match paths.find(|path| path.is_file()) {
            Some(path) => self.open_with_companions(&path)?,
            None => match files.iter().find_map(|file| open(file).ok()) {
                Some(library) => library,
                None => return Ok(false),
            },
        };
        // SAFETY: the symbol is only looked for, and is never called as this type.
        let is_missing = |name: &&str| unsafe { library.get::<*const ()>(*name) }.is_err();
        if let Some(function) = self.functions.split_whitespace().find(is_missing) {
            return Err(Error(format!("the installed {} is too old: it lacks {function}", self.title)));
        }
        self.loaded.get_or_init(|| library);
        Ok(true)
    }

    fn open_with_companions(&self, path: &Path) -> Result<libloading::Library, Error> {
        if let Some((start, folder)) = self.companions.zip(path.parent()) {
            let is_companion =
                |file: &PathBuf| file.file_name().is_some_and(|name| name.to_string_lossy().starts_with(start));
            // One that does not load is left for the library to miss.
            entries(folder).filter(is_companion).flat_map(|file| open(&file)).for_each(std::mem::forget);
        }
        open(path).map_err(|cause| {
            let detail = std::error::Error::source(&cause).map_or_else(|| cause.to_string(), ToString::to_string);
            Error(format!("cannot load {}: {detail}", path.display()))
        })
    }

    /// The function that `_wrapper` stands for. `name` ends in a zero byte.
    ///
    /// # Safety
    /// `_wrapper` must be cudarc's function of that name.
    pub unsafe fn function<W: Wrapper>(&self, _wrapper: W, name: &str) -> W::Foreign {
        let library = self.loaded.get().expect("a library is loaded before it is called");
        // SAFETY: the function has its wrapper's type, and the library is never unloaded.
        *unsafe { library.get(name) }.expect("loading has looked for every function")
    }
}

fn open(path: &Path) -> Result<libloading::Library, libloading::Error> {
    // SAFETY: NVIDIA's libraries can be loaded at any time.
    unsafe { libloading::Library::new(path) }
}

/// What is in a folder, in order. One that cannot be read has nothing.
fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let mut paths = Vec::from_iter(folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
    paths.sort();
    paths.into_iter()
}

/// The folders of `OARLOCK_CUDA_PATH`, which the Python package sets, or else pip's `nvidia` in the active environment.
fn package_folders() -> Vec<PathBuf> {
    if let Some(chosen) = env::var_os("OARLOCK_CUDA_PATH") {
        return env::split_paths(&chosen).filter(|folder| !folder.as_os_str().is_empty()).collect();
    }
    let Some(environment) = env::var_os("VIRTUAL_ENV").or_else(|| env::var_os("CONDA_PREFIX")) else {
        return Vec::new();
    };
    let libraries = Path::new(&environment).join("lib");
    // Only on Windows is there no folder for Python's version.
    entries(&libraries).chain([libraries]).map(|python| python.join("site-packages/nvidia")).collect()
}

/// Those folders, and each one's packages' own folders of libraries.
fn library_folders(package_folders: Vec<PathBuf>) -> Vec<PathBuf> {
    let inner: &[&str] = if cfg!(windows) { &["bin", "bin/x86_64"] } else { &["lib"] };
    let mut folders = Vec::new();
    for folder in package_folders {
        let packages = entries(&folder);
        folders.push(folder);
        folders.extend(packages.flat_map(|package| inner.iter().map(move |inner| package.join(inner))));
    }
    folders
}

#[cfg(test)]
mod tests {
    use super::Platform;

    #[test]
    fn only_libraries_that_fit_the_driver_and_the_gpu_are_looked_for_or_asked_for() {
        let missing = |platform: Platform| platform.missing(&crate::blas::LIBRARY).0;
        let recent = Platform { driver: 13, capability: [7, 5] };
        assert_eq!(recent.versions(), [13, 12]);
        assert!(missing(recent).contains("nvidia-cudnn-cu13"), "{}", missing(recent));
        for (driver, capability, cause) in [(12, [9, 0], "driver is for CUDA 12"), (13, [7, 0], "capability, 7.0")] {
            let platform = Platform { driver, capability };
            assert_eq!(platform.versions(), [12]);
            let message = missing(platform);
            assert!(message.contains(cause) && message.contains("nvidia-cublas-cu12"), "{message}");
        }
    }
}
