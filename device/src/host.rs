//! Aligned zeros in the host's memory.

use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

use crate::Buffer;

/// From this size on, memory comes straight from the system, in huge pages where it has them.
const MAPPED_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line([u8; Buffer::ALIGNMENT]);

/// Its bytes do not move when it does.
pub(crate) enum HostMemory {
    Heap(Vec<Line>, usize),
    Mapped(MmapMut),
}

impl HostMemory {
    pub fn new(length: usize) -> Option<Self> {
        if length < MAPPED_BYTES {
            let (mut lines, count) = (Vec::new(), length.div_ceil(Buffer::ALIGNMENT));
            lines.try_reserve_exact(count).ok()?;
            lines.resize(count, Line([0; Buffer::ALIGNMENT]));
            return Some(Self::Heap(lines, length));
        }
        let map = MmapMut::map_anon(length).ok()?;
        // Only advice: it saves page faults and TLB misses, and nothing depends on it.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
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
