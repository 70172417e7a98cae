//! Aligned zeros in the host's memory.

use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

use crate::Buffer;

/// How long a buffer is expected to live, which decides from what size on its memory is mapped from the system.
///
/// A mapping costs a fault for each page, but is sure to go back to the system. The heap has pages at hand, but may
/// keep what is freed for ever.
#[derive(Clone, Copy)]
pub(crate) enum Lifetime {
    /// It may be made and dropped in every call.
    Short,
    /// It is made once and reused, so the faults hardly count.
    Long,
}

impl Lifetime {
    fn least_mapped_bytes(self) -> usize {
        match self {
            // Two huge pages, from where faults are few.
            Self::Short => 4 << 20,
            // Smaller mappings could reach Linux's limit of 65,530 in a process before memory runs out.
            Self::Long => 256 << 10,
        }
    }
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line([u8; Buffer::ALIGNMENT]);

/// Its bytes do not move when it does.
pub(crate) enum HostMemory {
    Heap(Vec<Line>, usize),
    Mapped(MmapMut),
}

impl HostMemory {
    pub fn new(length: usize, lifetime: Lifetime) -> Option<Self> {
        if length < lifetime.least_mapped_bytes() {
            let count = length.div_ceil(Buffer::ALIGNMENT);
            let mut lines = Vec::new();
            lines.try_reserve_exact(count).ok()?;
            lines.resize(count, Line([0; Buffer::ALIGNMENT]));
            return Some(Self::Heap(lines, length));
        }
        let map = MmapMut::map_anon(length).ok()?;
        // Only advice: it saves page faults and TLB misses, and nothing depends on it.
        #[cfg(target_os = "linux")]
        if length >= Lifetime::Short.least_mapped_bytes() {
            let _ = map.advise(memmap2::Advice::HugePage);
        }
        Some(Self::Mapped(map))
    }

    /// The first byte. Writing through it needs the same care as any write behind a shared reference.
    pub fn address(&self) -> usize {
        match self {
            Self::Heap(lines, _) => lines.as_ptr().expose_provenance(),
            Self::Mapped(map) => map.as_ptr().expose_provenance(),
        }
    }
}

impl Deref for HostMemory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Heap(lines, length) => &bytemuck::cast_slice(lines)[..*length],
            Self::Mapped(map) => map,
        }
    }
}

impl DerefMut for HostMemory {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(lines, length) => &mut bytemuck::cast_slice_mut(lines)[..*length],
            Self::Mapped(map) => map,
        }
    }
}
