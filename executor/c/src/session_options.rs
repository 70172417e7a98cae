//! `OrtSessionOptions`. Those that have no effect, and cannot be read back, are only in the table.

use std::collections::HashMap;
use std::ffi::{CString, c_int};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use oarlock_executor::onnxruntime::Settings;

use crate::logger::{LoggingFunction, Sink};
use crate::pairs::KeyValuePairs;
use crate::pointers::{Capacity, Count, In, List, Mut, New, Out, PathText, Room, Text, UserData};
use crate::status::{Outcome, Result, Status, guarded};
use crate::values::Value;

#[derive(Clone, Default)]
pub struct SessionOptions {
    pub settings: Settings,
    /// Whether the session runs on its environment's threads.
    pub shares_threads: bool,
    /// Where to write a copy of the model.
    pub copy_path: Option<PathBuf>,
    pub profile_prefix: Option<PathBuf>,
    /// The sizes to show for the axes of these names. Others can still be run.
    pub sizes: HashMap<String, i64>,
    pub log_name: Option<CString>,
    /// Without one, it is the environment's.
    pub log_level: Option<c_int>,
    pub log_sink: Option<Sink>,
    /// Another thread may set it while a session is being made.
    is_load_cancelled: Arc<AtomicBool>,
    execution_mode: c_int,
    lacks_memory_pattern: bool,
}

impl SessionOptions {
    pub fn is_load_cancelled(&self) -> bool {
        self.is_load_cancelled.load(Ordering::Relaxed)
    }
}

/// Does the work of a function that only sets an option.
fn set(options: Mut<SessionOptions>, change: impl FnOnce(&mut SessionOptions)) -> Outcome {
    guarded(|| options.get().map(change))
}

pub extern "C" fn CreateSessionOptions(out: New<SessionOptions>) -> Outcome {
    guarded(|| out.give(SessionOptions::default()))
}

pub extern "C" fn CloneSessionOptions(options: In<SessionOptions>, out: New<SessionOptions>) -> Outcome {
    guarded(|| {
        let options = options.get()?;
        out.give(SessionOptions { is_load_cancelled: Arc::new(options.is_load_cancelled().into()), ..options.clone() })
    })
}

pub extern "C" fn SetIntraOpNumThreads(options: Mut<SessionOptions>, threads: c_int) -> Outcome {
    set(options, |options| options.settings.set_threads(threads.into()))
}

pub extern "C" fn DisablePerSessionThreads(options: Mut<SessionOptions>) -> Outcome {
    set(options, |options| options.shares_threads = true)
}

pub extern "C" fn SetSessionGraphOptimizationLevel(options: Mut<SessionOptions>, level: c_int) -> Outcome {
    guarded(|| options.get()?.settings.set_optimization_level(level.into()))
}

pub extern "C" fn SetOptimizedModelFilePath(options: Mut<SessionOptions>, path: PathText) -> Outcome {
    guarded(|| {
        let path = path.path()?;
        options.get()?.copy_path = (!path.as_os_str().is_empty()).then_some(path);
        Ok(())
    })
}

pub extern "C" fn EnableProfiling(options: Mut<SessionOptions>, prefix: PathText) -> Outcome {
    guarded(|| {
        options.get()?.profile_prefix = Some(prefix.path()?);
        Ok(())
    })
}

pub extern "C" fn DisableProfiling(options: Mut<SessionOptions>) -> Outcome {
    set(options, |options| options.profile_prefix = None)
}

pub extern "C" fn SetSessionLogId(options: Mut<SessionOptions>, name: Text) -> Outcome {
    guarded(|| {
        options.get()?.log_name = Some(name.c_str()?.into());
        Ok(())
    })
}

/// With -1, it is the environment's.
pub extern "C" fn SetSessionLogSeverityLevel(options: Mut<SessionOptions>, level: c_int) -> Outcome {
    set(options, |options| options.log_level = (level != -1).then_some(level))
}

pub extern "C" fn SetUserLoggingFunction(
    options: Mut<SessionOptions>,
    function: Option<LoggingFunction>,
    data: UserData,
) -> Outcome {
    set(options, |options| options.log_sink = function.map(|function| Sink { function, data }))
}

pub extern "C" fn SessionOptionsSetLoadCancellationFlag(options: In<SessionOptions>, is_cancelled: bool) -> Outcome {
    guarded(|| options.get().map(|options| options.is_load_cancelled.store(is_cancelled, Ordering::Relaxed)))
}

pub extern "C" fn SetSessionExecutionMode(options: Mut<SessionOptions>, mode: c_int) -> Outcome {
    guarded(|| {
        if !matches!(mode, 0 | 1) {
            return Err(Status::invalid(format!("the mode of execution is {mode}, but must be 0 or 1")));
        }
        options.get()?.execution_mode = mode;
        Ok(())
    })
}

pub extern "C" fn GetSessionExecutionMode(options: In<SessionOptions>, out: Out<c_int>) -> Outcome {
    guarded(|| out.write(options.get()?.execution_mode))
}

pub extern "C" fn EnableMemPattern(options: Mut<SessionOptions>) -> Outcome {
    set(options, |options| options.lacks_memory_pattern = false)
}

pub extern "C" fn DisableMemPattern(options: Mut<SessionOptions>) -> Outcome {
    set(options, |options| options.lacks_memory_pattern = true)
}

pub extern "C" fn GetMemPatternEnabled(options: In<SessionOptions>, out: Out<c_int>) -> Outcome {
    guarded(|| out.write((!options.get()?.lacks_memory_pattern).into()))
}

pub extern "C" fn AddFreeDimensionOverrideByName(options: Mut<SessionOptions>, name: Text, size: i64) -> Outcome {
    guarded(|| {
        options.get()?.sizes.insert(name.get()?.into(), size);
        Ok(())
    })
}

pub extern "C" fn AddSessionConfigEntry(options: Mut<SessionOptions>, key: Text, value: Text) -> Outcome {
    guarded(|| options.get()?.settings.add_entry(key.get()?, value.get()?))
}

pub extern "C" fn HasSessionConfigEntry(options: In<SessionOptions>, key: Text, out: Out<c_int>) -> Outcome {
    guarded(|| out.write(options.get()?.settings.entry(key.get()?).is_some().into()))
}

/// With no room, it only says how much is needed.
pub extern "C" fn GetSessionConfigEntry(
    options: In<SessionOptions>,
    key: Text,
    room: Room<u8>,
    size: Capacity,
) -> Outcome {
    guarded(|| {
        let key = key.get()?;
        let value = options.get()?.settings.entry(key);
        let value = value.ok_or_else(|| Status::invalid(format!("there is no configuration entry {key:?}")))?;
        let needed = value.len() + 1;
        let capacity = size.replace(needed)?;
        if room.is_null() {
            return Ok(());
        }
        if capacity.get() < needed {
            return Err(Status::invalid(format!(
                "the entry needs {needed} bytes, and has room for {}",
                capacity.get()
            )));
        }
        room.fill(capacity, value.bytes().chain([0]))
    })
}

pub extern "C" fn GetSessionOptionsConfigEntries(options: In<SessionOptions>, out: New<KeyValuePairs>) -> Outcome {
    guarded(|| out.give(KeyValuePairs::of(options.get()?.settings.entries())))
}

pub extern "C" fn AddInitializer(options: Mut<SessionOptions>, name: Text, value: In<Value>) -> Outcome {
    guarded(|| options.get()?.settings.add_initializer(name.get()?, &value.get()?.lend()?.view()))
}

pub extern "C" fn AddExternalInitializers(
    options: Mut<SessionOptions>,
    names: List<Text>,
    values: List<In<Value>>,
    count: Count,
) -> Outcome {
    guarded(|| {
        let settings = &mut options.get()?.settings;
        for (name, value) in names.get(count)?.iter().zip(values.get(count)?) {
            settings.add_external_initializer(name.get()?, &value.get()?.lend()?.view())?;
        }
        Ok(())
    })
}

/// The header calls it `AddExternalInitializersFromFilesInMemory`.
pub extern "C" fn AddExternalInitializersFromMemory(
    options: Mut<SessionOptions>,
    locations: List<PathText>,
    contents: List<List<u8>>,
    lengths: List<Count>,
    count: Count,
) -> Outcome {
    guarded(|| {
        let settings = &mut options.get()?.settings;
        let files = contents.get(count)?.iter().zip(lengths.get(count)?);
        for (location, (bytes, &length)) in locations.get(count)?.iter().zip(files) {
            settings.add_data_file(&location.path()?, copy_of(bytes.get(length)?)?);
        }
        Ok(())
    })
}

/// A copy of bytes that may be too many for the system.
pub fn copy_of(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(bytes.len()).map_err(crate::status::failure)?;
    copy.extend_from_slice(bytes);
    Ok(copy)
}
