//! The two functions that the library exports, and the table of all the others.
//!
//! `OrtApi` is a struct of function pointers that only ever grows, so one table serves every version. It is made from the
//! list in `slots.rs`. A function that ignores its arguments can stand in any slot, since in the C calling conventions of
//! Unix it is the caller that takes them away again.

#![allow(unsafe_code)]

#[cfg(test)]
mod layout;
mod slots;

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::{LazyLock, Once};

use oarlock_executor::onnxruntime::{VERSION, build_info};

use crate::pointers::{In, c_string, null};
use crate::session_options::SessionOptions;
use crate::status::{Outcome, guarded, lacking};

/// How many slots follow the known ones in each table, for programs that were built against a later header. Those crash
/// if they get no table, and seldom call what is new. From version 24 to 32, 14 were added.
const SPARE_SLOTS: usize = 256;

/// The address of a function.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Slot(*const ());

// SAFETY: it is the address of code, which never changes.
unsafe impl Sync for Slot {}

#[repr(C)]
struct Table<const KNOWN: usize> {
    known: [Slot; KNOWN],
    spare: [Slot; SPARE_SLOTS],
}

impl<const KNOWN: usize> Table<KNOWN> {
    const fn new(known: [Slot; KNOWN]) -> Self {
        Self { known, spare: [Slot(refuse_unknown as *const ()); SPARE_SLOTS] }
    }
}

/// A setting that tunes a part of ONNX Runtime that Oarlock does not have.
extern "C" fn accept(object: *const c_void) -> Outcome {
    guarded(|| if object.is_null() { Err(null("the first argument")) } else { Ok(()) })
}

/// A function that has no status, and can only be about an object that Oarlock never makes. It gives 0, false or null.
extern "C" fn nothing() -> usize {
    0
}

fn refuse(function: &str, lacked: &str) -> Outcome {
    guarded(|| Err(lacking(format!("{function} is not implemented: Oarlock has no {lacked}"))))
}

extern "C" fn refuse_unknown() -> Outcome {
    refuse("this function", "function that is newer than those of version 31")
}

#[repr(C)]
pub struct ApiBase {
    get_api: extern "C" fn(u32) -> *const c_void,
    get_version_string: extern "C" fn() -> *const c_char,
}

extern "C" fn get_api(_version: u32) -> *const c_void {
    (&raw const slots::API).cast()
}

/// Such as `1.32.0-oarlock.0.1.0`. Clients compare its start with the version that they need.
extern "C" fn get_version_string() -> *const c_char {
    static TEXT: LazyLock<CString> =
        LazyLock::new(|| c_string(format!("{VERSION}-oarlock.{}", env!("CARGO_PKG_VERSION"))));
    TEXT.as_ptr()
}

extern "C" fn GetBuildInfoString() -> *const c_char {
    static TEXT: LazyLock<CString> = LazyLock::new(|| c_string(build_info()));
    TEXT.as_ptr()
}

/// C# reads this table when it starts, so it must be there.
extern "C" fn GetCompileApi() -> *const c_void {
    (&raw const slots::COMPILE_API).cast()
}

// SAFETY: the name is ONNX Runtime's, and so is the signature. Taking that symbol's place is what the library is for.
#[unsafe(no_mangle)]
pub extern "C" fn OrtGetApiBase() -> &'static ApiBase {
    static BASE: ApiBase = ApiBase { get_api, get_version_string };
    static LOG: Once = Once::new();
    LOG.call_once(oarlock_executor::show_log);
    &BASE
}

// SAFETY: the name and the signature are those of ONNX Runtime's function, which its Java package links to.
#[unsafe(no_mangle)]
pub extern "C" fn OrtSessionOptionsAppendExecutionProvider_CPU(options: In<SessionOptions>, _: c_int) -> Outcome {
    guarded(|| options.get().map(drop))
}
