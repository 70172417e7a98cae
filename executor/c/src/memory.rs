//! `OrtMemoryInfo`, which says where some memory is. Oarlock's is always the host's.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_int};

use crate::pointers::{In, New, Out, Text};
use crate::status::{Outcome, Result, Status, guarded, lacking};

/// `OrtMemoryInfoDeviceType`.
const CPU: c_int = 0;
const GPU: c_int = 1;
const NPU: c_int = 3;
/// The `OrtDeviceMemoryType` of a device's memory that the host can address too.
const HOST_ACCESSIBLE: c_int = 5;

#[derive(Clone, PartialEq)]
pub struct MemoryInfo {
    name: Cow<'static, CStr>,
    allocator_type: c_int,
    memory_type: c_int,
    device_type: c_int,
    device_id: c_int,
    device_memory_type: c_int,
    vendor: u32,
}

/// The memory of the default allocator, and of every result.
pub static HOST: MemoryInfo = MemoryInfo::cpu(0, 0);

impl MemoryInfo {
    const fn cpu(allocator_type: c_int, memory_type: c_int) -> Self {
        Self {
            name: Cow::Borrowed(c"Cpu"),
            allocator_type,
            memory_type,
            device_type: CPU,
            device_id: 0,
            device_memory_type: 0,
            vendor: 0,
        }
    }

    /// Refuses memory that the host cannot address. Programs describe such memory even when they never use it.
    pub fn require_host(&self) -> Result<&Self> {
        if self.device_type == CPU || self.device_memory_type == HOST_ACCESSIBLE {
            return Ok(self);
        }
        Err(lacking(format!("the memory is that of {:?}, and Oarlock's C library runs on the CPU alone", self.name)))
    }
}

pub extern "C" fn CreateMemoryInfo(
    name: Text,
    allocator_type: c_int,
    device_id: c_int,
    memory_type: c_int,
    out: New<MemoryInfo>,
) -> Outcome {
    guarded(|| {
        let (device_type, device_memory_type) = match name.get()? {
            "Cpu" => return out.give(MemoryInfo::cpu(allocator_type, memory_type)),
            "CpuAligned4K" => (CPU, 0),
            "CudaPinned" | "HipPinned" => (GPU, HOST_ACCESSIBLE),
            "OpenVINO_RT_NPU" => (NPU, 0),
            "Cuda" | "Hip" | "DML" | "OpenVINO_GPU" | "WebGPU_Buffer" | "WebGPU_Buf" | "WebNN_Tensor" => (GPU, 0),
            other => return Err(Status::invalid(format!("no kind of memory is named {other:?}"))),
        };
        let name = Cow::Owned(name.c_str()?.into());
        out.give(MemoryInfo {
            name,
            allocator_type,
            memory_type,
            device_type,
            device_id,
            device_memory_type,
            vendor: 0,
        })
    })
}

pub extern "C" fn CreateMemoryInfo_V2(
    name: Text,
    device_type: c_int,
    vendor: u32,
    device_id: i32,
    device_memory_type: c_int,
    _alignment: usize,
    allocator_type: c_int,
    out: New<MemoryInfo>,
) -> Outcome {
    guarded(|| {
        if !(CPU..=NPU).contains(&device_type) {
            return Err(Status::invalid(format!("no type of device has the number {device_type}")));
        }
        let name = Cow::Owned(name.c_str()?.into());
        out.give(MemoryInfo {
            name,
            allocator_type,
            memory_type: 0,
            device_type,
            device_id,
            device_memory_type,
            vendor,
        })
    })
}

pub extern "C" fn CreateCpuMemoryInfo(allocator_type: c_int, memory_type: c_int, out: New<MemoryInfo>) -> Outcome {
    guarded(|| out.give(MemoryInfo::cpu(allocator_type, memory_type)))
}

pub extern "C" fn CompareMemoryInfo(first: In<MemoryInfo>, second: In<MemoryInfo>, out: Out<c_int>) -> Outcome {
    guarded(|| out.write(if first.get()? == second.get()? { 0 } else { -1 }))
}

pub extern "C" fn MemoryInfoGetName(info: In<MemoryInfo>, out: Out<*const c_char>) -> Outcome {
    guarded(|| out.write(info.get()?.name.as_ptr()))
}

pub extern "C" fn MemoryInfoGetId(info: In<MemoryInfo>, out: Out<c_int>) -> Outcome {
    guarded(|| out.write(info.get()?.device_id))
}

pub extern "C" fn MemoryInfoGetMemType(info: In<MemoryInfo>, out: Out<c_int>) -> Outcome {
    guarded(|| out.write(info.get()?.memory_type))
}

pub extern "C" fn MemoryInfoGetType(info: In<MemoryInfo>, out: Out<c_int>) -> Outcome {
    guarded(|| out.write(info.get()?.allocator_type))
}

pub extern "C" fn MemoryInfoGetDeviceType(info: In<MemoryInfo>, out: Out<c_int>) {
    guarded(|| out.write(info.get()?.device_type));
}

pub extern "C" fn MemoryInfoGetDeviceMemType(info: In<MemoryInfo>) -> c_int {
    info.optional().map_or(0, |info| info.device_memory_type)
}

pub extern "C" fn MemoryInfoGetVendorId(info: In<MemoryInfo>) -> u32 {
    info.optional().map_or(0, |info| info.vendor)
}
