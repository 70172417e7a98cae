//! Execution providers and their devices. There is one of each: the CPU's.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::ptr;

use crate::allocators::Allocator;
use crate::environments::Env;
use crate::memory::{HOST, MemoryInfo};
use crate::pairs::KeyValuePairs;
use crate::pointers::{Count, In, List, Out, Room, Text};
use crate::session_options::SessionOptions;
use crate::status::{Outcome, Status, guarded};

const PROVIDER: &CStr = c"CPUExecutionProvider";

/// Serves as both `OrtEpDevice` and `OrtHardwareDevice`.
pub struct Device {
    vendor: &'static CStr,
}

pub static CPU: Device = Device { vendor: c"Oarlock" };
static DEVICES: [&Device; 1] = [&CPU];
static NO_PAIRS: KeyValuePairs = KeyValuePairs::new();

pub extern "C" fn GetAvailableProviders(names: Out<*mut *mut c_char>, count: Out<c_int>) -> Outcome {
    guarded(|| {
        names.check()?;
        count.write(1)?;
        names.write(Allocator::own().hand_over_texts(PROVIDER.to_str())?)
    })
}

pub unsafe extern "C" fn ReleaseAvailableProviders(names: *mut *mut c_char, _count: c_int) -> Outcome {
    guarded(|| {
        if !names.is_null() {
            // SAFETY: `GetAvailableProviders` made this list, whose one name is a block of our allocator.
            unsafe { Allocator::own().adopt((*names).cast()) }?;
        }
        // SAFETY: the list is a block of our allocator too, and the caller is giving it up.
        unsafe { Allocator::own().adopt(names.cast()) }.map(drop)
    })
}

pub extern "C" fn SessionOptionsAppendExecutionProvider(
    options: In<SessionOptions>,
    name: Text,
    _keys: List<Text>,
    _values: List<Text>,
    _count: Count,
) -> Outcome {
    guarded(|| {
        options.get()?;
        match name.get()? {
            "CPU" | "CPUExecutionProvider" => Ok(()),
            other => Err(Status::invalid(format!("there is no provider {other:?}: Oarlock has only {PROVIDER:?}"))),
        }
    })
}

pub extern "C" fn GetEpDevices(env: In<Env>, devices: Out<*const &Device>, count: Out<usize>) -> Outcome {
    guarded(|| {
        env.get()?;
        devices.write(DEVICES.as_ptr())?;
        count.write(DEVICES.len())
    })
}

pub extern "C" fn GetNumHardwareDevices(env: In<Env>, count: Out<usize>) -> Outcome {
    guarded(|| env.get().and_then(|_| count.write(DEVICES.len())))
}

pub extern "C" fn GetHardwareDevices(env: In<Env>, devices: Room<&Device>, count: Count) -> Outcome {
    guarded(|| {
        env.get()?;
        if count.get() < DEVICES.len() {
            return Err(Status::invalid("the array has no room for the devices"));
        }
        devices.fill(count, DEVICES)
    })
}

pub extern "C" fn EpDevice_EpName(_: In<Device>) -> *const c_char {
    PROVIDER.as_ptr()
}

pub extern "C" fn EpDevice_EpVendor(_: In<Device>) -> *const c_char {
    CPU.vendor.as_ptr()
}

pub extern "C" fn EpDevice_EpMetadata(_: In<Device>) -> &'static KeyValuePairs {
    &NO_PAIRS
}

pub extern "C" fn EpDevice_EpOptions(_: In<Device>) -> &'static KeyValuePairs {
    &NO_PAIRS
}

pub extern "C" fn EpDevice_Device(_: In<Device>) -> &'static Device {
    &CPU
}

/// Only the default type of memory, which is 0, is there.
pub extern "C" fn EpDevice_MemoryInfo(_: In<Device>, memory_type: c_int) -> *const MemoryInfo {
    if memory_type == 0 { &HOST } else { ptr::null() }
}

pub extern "C" fn HardwareDevice_Vendor(_: In<Device>) -> *const c_char {
    c"".as_ptr()
}

pub extern "C" fn HardwareDevice_Metadata(_: In<Device>) -> &'static KeyValuePairs {
    &NO_PAIRS
}
