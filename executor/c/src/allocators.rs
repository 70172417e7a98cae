//! `OrtAllocator`: ours, and the way to call anyone's. Names, lists and tensors are handed out in the caller's allocator.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

use crate::environments::Env;
use crate::memory::{HOST, MemoryInfo};
use crate::pairs::KeyValuePairs;
use crate::pointers::{Count, In, List, New, Out, Text, null};
use crate::sessions::Session;
use crate::status::{Outcome, Result, Status, failure, guarded};

/// ONNX Runtime aligns every block to a cache line, and callers rely on it.
const ALIGNMENT: usize = 64;
/// The version of the interface in which the public struct got its last field.
const OWN_VERSION: u32 = 25;
/// The version in which it got `get_stats`.
const STATISTICS_VERSION: u32 = 23;

/// The public struct. A caller's may be of an older version and end early, so no reference to one is ever made.
#[repr(C)]
pub struct OrtAllocator {
    version: u32,
    alloc: Option<unsafe extern "C" fn(*mut OrtAllocator, usize) -> *mut c_void>,
    free: Option<unsafe extern "C" fn(*mut OrtAllocator, *mut c_void)>,
    info: Option<unsafe extern "C" fn(*const OrtAllocator) -> *const MemoryInfo>,
    reserve: Option<unsafe extern "C" fn(*mut OrtAllocator, usize) -> *mut c_void>,
    get_stats: Option<unsafe extern "C" fn(*const OrtAllocator, New<KeyValuePairs>) -> Outcome>,
    alloc_on_stream: Option<unsafe extern "C" fn()>,
    shrink: Option<unsafe extern "C" fn()>,
}

/// The only allocator that Oarlock hands out. It has no state, so it serves every session and is never released.
static DEFAULT: OrtAllocator = OrtAllocator {
    version: OWN_VERSION,
    alloc: Some(allocate),
    free: Some(free),
    info: Some(describe),
    reserve: Some(allocate),
    get_stats: Some(give_no_statistics),
    alloc_on_stream: None,
    shrink: None,
};

#[cfg(windows)]
extern "C" fn allocate(_: *mut OrtAllocator, size: usize) -> *mut c_void {
    // SAFETY: the alignment is a power of two.
    if size > 0 { unsafe { libc::aligned_malloc(size, ALIGNMENT) } } else { ptr::null_mut() }
}

#[cfg(unix)]
extern "C" fn allocate(_: *mut OrtAllocator, size: usize) -> *mut c_void {
    let mut block = ptr::null_mut();
    // SAFETY: the alignment is a power of two and a multiple of a pointer's size, and `block` can be written.
    let is_allocated = size > 0 && unsafe { libc::posix_memalign(&mut block, ALIGNMENT, size) } == 0;
    if is_allocated { block } else { ptr::null_mut() }
}

unsafe extern "C" fn free(_: *mut OrtAllocator, block: *mut c_void) {
    #[cfg(windows)]
    use libc::aligned_free as release;
    #[cfg(unix)]
    use libc::free as release;
    // SAFETY: the caller gives back null or a block of `allocate`, which came from the C library's heap.
    unsafe { release(block) }
}

extern "C" fn describe(_: *const OrtAllocator) -> *const MemoryInfo {
    &HOST
}

extern "C" fn give_no_statistics(_: *const OrtAllocator, out: New<KeyValuePairs>) -> Outcome {
    guarded(|| out.give(KeyValuePairs::default()))
}

/// An `OrtAllocator*` from C, which must outlive the blocks that it gives.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Allocator(*mut OrtAllocator);

impl Allocator {
    pub fn own() -> Self {
        Self((&raw const DEFAULT).cast_mut())
    }

    fn pointer(self) -> Result<*mut OrtAllocator> {
        if self.0.is_null() { Err(null("the allocator")) } else { Ok(self.0) }
    }

    /// Where its blocks are.
    pub fn memory(self) -> Result<MemoryInfo> {
        // SAFETY: the allocator keeps what it points to alive, and it is copied at once.
        unsafe { self.memory_pointer()?.as_ref() }.cloned().ok_or_else(|| null("the allocator's memory"))
    }

    fn memory_pointer(self) -> Result<*const MemoryInfo> {
        let this = self.pointer()?;
        // SAFETY: every version of the struct has this field, and its function takes the struct itself.
        unsafe { (*this).info.map(|info| info(this)) }.ok_or_else(|| null("the allocator's Info"))
    }

    /// A block whose bytes are not yet written. An empty one is null.
    pub fn allocate(self, size: usize) -> Result<Block> {
        let this = self.pointer()?;
        if size == 0 {
            return Ok(Block { allocator: self, start: ptr::null_mut() });
        }
        // SAFETY: every version of the struct has this field, and its function takes the struct itself.
        let start = unsafe { (*this).alloc.map(|alloc| alloc(this, size)) }.and_then(NonNull::new);
        let start = start.ok_or_else(|| failure(format!("the allocator has no block of {size} bytes")))?;
        Ok(Block { allocator: self, start: start.as_ptr() })
    }

    /// Takes charge of a block.
    ///
    /// # Safety
    /// The block must be null or this allocator's, and nothing else may free it.
    pub unsafe fn adopt(self, start: *mut c_void) -> Result<Block> {
        self.pointer()?;
        Ok(Block { allocator: self, start })
    }

    /// A block with a copy of these items.
    pub fn copy<T: Copy>(self, items: &[T]) -> Result<Block> {
        let size = size_of_val(items);
        let block = self.allocate(size)?;
        if size > 0 {
            // SAFETY: the block is new, and has this size. Copying bytes asks for no alignment.
            unsafe { ptr::copy_nonoverlapping(items.as_ptr().cast::<u8>(), block.start.cast(), size) };
        }
        Ok(block)
    }

    /// A block with a copy of some text, and a NUL.
    pub fn copy_text(self, text: impl AsRef<[u8]>) -> Result<Block> {
        self.copy(&[text.as_ref(), &[0]].concat())
    }

    /// Gives the caller a copy of some text.
    pub fn give_text(self, text: impl AsRef<[u8]>, out: Out<*mut c_char>) -> Result<()> {
        out.check()?;
        out.write(self.copy_text(text)?.hand_over())
    }

    /// A list of copies of some texts. The caller frees each of them, and the list.
    pub fn hand_over_texts<'a>(self, texts: impl IntoIterator<Item = &'a str>) -> Result<*mut *mut c_char> {
        let blocks = texts.into_iter().map(|text| self.copy_text(text)).collect::<Result<Vec<_>>>()?;
        let list = self.copy(&Vec::from_iter(blocks.iter().map(Block::start)))?;
        for block in blocks {
            block.hand_over::<c_char>();
        }
        Ok(list.hand_over())
    }

    /// A list of objects. The caller releases each of them, and frees the list.
    pub fn hand_over_objects<T>(self, objects: Vec<T>) -> Result<*mut *mut T> {
        let list = self.allocate(objects.len() * size_of::<*mut T>())?.hand_over::<*mut T>();
        for (position, object) in objects.into_iter().enumerate() {
            // SAFETY: the list is new, and has room for a pointer to each object.
            unsafe { list.add(position).write_unaligned(Box::into_raw(object.into())) };
        }
        Ok(list)
    }
}

/// Memory that goes back to its allocator, unless it is handed over to the caller.
pub struct Block {
    allocator: Allocator,
    start: *mut c_void,
}

impl Block {
    pub fn start(&self) -> *mut c_void {
        self.start
    }

    pub fn hand_over<T>(self) -> *mut T {
        ManuallyDrop::new(self).start.cast()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let this = self.allocator.0;
        // SAFETY: a block is made only with an allocator that is not null, and that outlives it.
        if let Some(free) = unsafe { (*this).free }
            && !self.start.is_null()
        {
            // SAFETY: the block is this allocator's, and has not been handed over.
            unsafe { free(this, self.start) };
        }
    }
}

pub extern "C" fn GetAllocatorWithDefaultOptions(out: Out<Allocator>) -> Outcome {
    guarded(|| out.write(Allocator::own()))
}

pub extern "C" fn CreateAllocator(session: In<Session>, memory: In<MemoryInfo>, out: Out<Allocator>) -> Outcome {
    guarded(|| {
        session.get()?;
        memory.get()?.require_host().map_err(Status::invalid)?;
        out.write(Allocator::own())
    })
}

/// Gives null for memory that has no allocator.
pub extern "C" fn GetSharedAllocator(env: In<Env>, memory: In<MemoryInfo>, out: Out<Allocator>) -> Outcome {
    guarded(|| {
        env.get()?;
        out.write(if memory.get()?.require_host().is_ok() { Allocator::own() } else { Allocator(ptr::null_mut()) })
    })
}

pub extern "C" fn AllocatorAlloc(allocator: Allocator, size: usize, out: Out<*mut c_void>) -> Outcome {
    guarded(|| {
        out.check()?;
        out.write(allocator.allocate(size)?.hand_over())
    })
}

pub unsafe extern "C" fn AllocatorFree(allocator: Allocator, block: *mut c_void) -> Outcome {
    // SAFETY: the caller is giving this allocator one of its blocks back.
    guarded(|| unsafe { allocator.adopt(block) }.map(drop))
}

pub extern "C" fn AllocatorGetInfo(allocator: Allocator, out: Out<*const MemoryInfo>) -> Outcome {
    guarded(|| out.write(allocator.memory_pointer()?))
}

pub extern "C" fn AllocatorGetStats(allocator: Allocator, out: New<KeyValuePairs>) -> Outcome {
    let this = match allocator.pointer() {
        Ok(this) => this,
        Err(status) => return guarded(|| Err(status)),
    };
    // SAFETY: every allocator has a version, and the later field is read only if that says it is there.
    let own = unsafe { if (*this).version >= STATISTICS_VERSION { (*this).get_stats } else { None } };
    // SAFETY: the function takes the struct itself, and where to put its result.
    unsafe { own.unwrap_or(give_no_statistics)(this, out) }
}

/// An object that only tunes ONNX Runtime's memory: an arena's settings, or a store of packed weights. It has a byte, so that
/// each has its own address.
pub struct Placeholder(#[expect(dead_code)] u8);

pub extern "C" fn CreateArenaCfg(_: usize, _: c_int, _: c_int, _: c_int, out: New<Placeholder>) -> Outcome {
    guarded(|| out.give(Placeholder(0)))
}

pub extern "C" fn CreateArenaCfgV2(_: List<Text>, _: List<usize>, _: Count, out: New<Placeholder>) -> Outcome {
    guarded(|| out.give(Placeholder(0)))
}

pub extern "C" fn CreatePrepackedWeightsContainer(out: New<Placeholder>) -> Outcome {
    guarded(|| out.give(Placeholder(0)))
}
