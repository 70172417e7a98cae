//! `OrtStatus`, and the guard that keeps a panic from crossing into C.

use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use oarlock_executor::onnxruntime::{Reason, Status};

use crate::pointers::{In, Text, c_string};

pub type Result<T> = std::result::Result<T, Status>;

/// What most functions return: null for success, or else a status that the caller releases.
pub type Outcome = Option<Box<OrtStatus>>;

pub struct OrtStatus {
    code: c_int,
    message: CString,
}

#[cold]
fn report(status: Status) -> Outcome {
    Some(Box::new(OrtStatus { code: status.reason.code(), message: c_string(status.message) }))
}

/// Does the work of a function, and reports its failure or its panic.
pub fn guarded(work: impl FnOnce() -> Result<()>) -> Outcome {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => None,
        Ok(Err(status)) => report(status),
        Err(panic) => report(from_panic(&*panic)),
    }
}

fn from_panic(panic: &(dyn std::any::Any + Send)) -> Status {
    let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
    failure(format!("Oarlock panicked, which is a bug: {}", text.unwrap_or("with no message")))
}

/// A status with the code `ORT_FAIL`.
pub fn failure(message: impl std::fmt::Display) -> Status {
    Status::new(Reason::Other, message)
}

/// The status for something that Oarlock does not have.
pub fn lacking(message: impl std::fmt::Display) -> Status {
    Status::new(Reason::NotImplemented, message)
}

/// Takes a lock even if a panic has poisoned it: what the locks here guard is whole after each statement.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Every `Release` function of an object that Oarlock makes.
pub extern "C" fn release<T>(object: Option<Box<T>>) {
    // There is no way to report a panic.
    let _ = catch_unwind(AssertUnwindSafe(|| drop(object)));
}

pub extern "C" fn CreateStatus(code: c_int, message: Text) -> Outcome {
    Some(Box::new(OrtStatus { code, message: message.c_str().unwrap_or_default().into() }))
}

pub extern "C" fn GetErrorCode(status: In<OrtStatus>) -> c_int {
    status.optional().map_or(0, |status| status.code)
}

pub extern "C" fn GetErrorMessage(status: In<OrtStatus>) -> *const c_char {
    status.optional().map_or(c"", |status| &status.message).as_ptr()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status() {
        let status = guarded(|| panic!("step {} broke", 3)).unwrap();
        assert_eq!((status.code, &*status.message), (1, c"Oarlock panicked, which is a bug: step 3 broke"));
    }
}
