//! Compiles kernels with NVRTC, and keeps them in memory and on disk.
//!
//! No size is part of a kernel's text, so the number of modules follows the program, not the shapes that it meets.

use std::collections::HashMap;
use std::ffi::{CString, c_char};
use std::hash::{DefaultHasher, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::{env, fs};

use cudarc::driver::sys::{CUmod_st, CUresult, cuModuleUnload};
use cudarc::nvrtc::sys;
use oarlock_device::Device;
use oarlock_kernels::Error;

use crate::library::{Owned, call, driver, invoke};
use crate::search::{Library, Platform};
use crate::source::Text;

static LIBRARY: Library = Library {
    title: "NVRTC",
    file: |major| if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") },
    companions: Some(if cfg!(windows) { "nvrtc-builtins64_" } else { "libnvrtc-builtins.so." }),
    functions: "nvrtcVersion nvrtcCreateProgram nvrtcCompileProgram nvrtcGetProgramLogSize nvrtcGetProgramLog
        nvrtcGetCUBINSize nvrtcGetCUBIN nvrtcDestroyProgram",
    loaded: OnceLock::new(),
};

/// A loaded kernel.
pub struct Module {
    function: usize,
    _module: Owned<CUmod_st, CUresult>,
    device: Device,
}

impl Module {
    /// Queues the kernel.
    ///
    /// # Safety
    /// The context must be current, and `words` must be the kernel's arguments, with addresses that it may use.
    pub unsafe fn launch(&self, [blocks, threads]: [u32; 2], words: &mut [u64], stream: usize) -> Result<(), Error> {
        use std::ptr::with_exposed_provenance_mut as pointer;
        let function = pointer(self.function);
        let stream = pointer(stream);
        let mut arguments = words.as_mut_ptr().cast();
        // SAFETY: the function is loaded, and the caller vouches for its words. The driver copies the arguments before it returns.
        unsafe {
            driver!(cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, &raw mut arguments, null_mut()))
        }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // The module is unloaded next. If the context is broken, it is gone already.
        let _ = self.device.make_current();
    }
}

pub struct Compiler {
    device: Device,
    options: [String; 3],
    version: [i32; 2],
    folder: Option<PathBuf>,
    modules: Mutex<HashMap<Text, Arc<Module>>>,
}

impl Compiler {
    /// Loads NVRTC.
    pub fn new(device: &Device, platform: Platform) -> Result<Self, Error> {
        if !LIBRARY.load(platform.versions())? {
            return Err(platform.missing(&LIBRARY));
        }
        let mut version = [0; 2];
        let [major, minor] = &mut version;
        // SAFETY: it is loaded, and the pointers are to a local.
        unsafe { call!(nvrtcVersion(major, minor)) }?;
        let [major, minor] = platform.capability;
        // A product and a sum are fused only where a kernel says so.
        let options = [format!("--gpu-architecture=sm_{major}{minor}"), "--std=c++17".into(), "--fmad=false".into()];
        Ok(Self { device: device.clone(), options, version, folder: folder(), modules: Mutex::default() })
    }

    /// The device's context must be current.
    pub fn module(&self, text: Text) -> Result<Arc<Module>, Error> {
        let modules = || self.modules.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(module) = modules().get(&text) {
            return Ok(module.clone());
        }
        let image = self.image(&text)?;
        let name = c_string(&text.entry());
        let mut function = null_mut();
        // SAFETY: the image is whole, as NVRTC made it. Asking for the function loads it now, rather than at a launch.
        let module = unsafe {
            let module = Owned::new(|new| driver!(cuModuleLoadData(new, image.as_ptr().cast())), cuModuleUnload)?;
            driver!(cuModuleGetFunction(&mut function, module.0, name.as_ptr()))?;
            Module { function: function.expose_provenance(), _module: module, device: self.device.clone() }
        };
        Ok(modules().entry(text).or_insert(Arc::new(module)).clone())
    }

    #[cfg(test)]
    pub fn module_count(&self) -> usize {
        self.modules.lock().unwrap().len()
    }

    /// A cubin. The disk only saves time, so a fault there is no error.
    fn image(&self, text: &Text) -> Result<Vec<u8>, Error> {
        let source = text.to_string();
        let recipe = format!("NVRTC {:?} {:?}\n{source}\0", self.version, self.options).into_bytes();
        let path = self.folder.as_ref().map(|folder| folder.join(format!("{}-{:016x}", text.entry(), hash(&recipe))));
        if let Some(image) = path.as_ref().and_then(|path| read_entry(path, &recipe)) {
            return Ok(image);
        }
        let image = compile(&source, &self.options)?;
        path.and_then(|path| write_entry(&path, &recipe, &image).ok());
        Ok(image)
    }
}

/// Where compiled kernels are kept. An empty `OARLOCK_CUDA_CACHE` means nowhere.
fn folder() -> Option<PathBuf> {
    if let Some(chosen) = env::var_os("OARLOCK_CUDA_CACHE") {
        return (!chosen.is_empty()).then(|| chosen.into());
    }
    let caches = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    Some(caches.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("oarlock/cuda"))
}

fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}

/// An entry holds all that went into the image, then its hash, since the driver would trust a damaged one, then itself.
fn read_entry(path: &Path, recipe: &[u8]) -> Option<Vec<u8>> {
    let entry = fs::read(path).ok()?;
    let (stored, image) = entry.strip_prefix(recipe)?.split_first_chunk()?;
    (u64::from_le_bytes(*stored) == hash(image)).then(|| image.to_vec())
}

fn write_entry(path: &Path, recipe: &[u8], image: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[recipe, &hash(image).to_le_bytes(), image].concat())?;
    Ok(file.persist(path).map(drop)?)
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("our own text has no zero byte")
}

fn compile(source: &str, options: &[String; 3]) -> Result<Vec<u8>, Error> {
    let source = c_string(source);
    let options = options.each_ref().map(|option| c_string(option));
    let options: [*const c_char; 3] = options.each_ref().map(|option| option.as_ptr());
    let mut size = 0;
    // SAFETY: NVRTC is loaded, the strings outlive the calls, and each buffer has the size that NVRTC asked for.
    unsafe {
        let program = Owned::new(
            |new| call!(nvrtcCreateProgram(new, source.as_ptr(), c"oarlock.cu".as_ptr(), 0, null(), null())),
            |mut program| invoke!(nvrtcDestroyProgram(&mut program)),
        )?;
        if let Err(failure) = call!(nvrtcCompileProgram(program.0, options.len() as i32, options.as_ptr())) {
            call!(nvrtcGetProgramLogSize(program.0, &mut size))?;
            let mut log = vec![0_u8; size + 1];
            call!(nvrtcGetProgramLog(program.0, log.as_mut_ptr().cast()))?;
            return Err(Error(format!("{failure}: {}", String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']))));
        }
        call!(nvrtcGetCUBINSize(program.0, &mut size))?;
        let mut image = vec![0_u8; size];
        call!(nvrtcGetCUBIN(program.0, image.as_mut_ptr().cast()))?;
        Ok(image)
    }
}

#[cfg(test)]
mod tests {
    use super::{read_entry, write_entry};

    #[test]
    fn only_a_whole_entry_of_the_same_recipe_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/entry");
        write_entry(&path, b"recipe", b"image").unwrap();
        assert_eq!(read_entry(&path, b"recipe").unwrap(), b"image");
        assert_eq!(read_entry(&path, b"recipf"), None);
        let whole = std::fs::read(&path).unwrap();
        for length in 0..whole.len() {
            std::fs::write(&path, &whole[..length]).unwrap();
            assert_eq!(read_entry(&path, b"recipe"), None);
        }
    }
}
