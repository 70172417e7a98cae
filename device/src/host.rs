//! Aligned zeros in the host's memory.

#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut, Range};

use memmap2::MmapMut;

use crate::{Buffer, Error, Place};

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
    /// It is kept, and much of it may never be touched. Such pages of a mapping cost nothing.
    Sparse,
}

impl Lifetime {
    fn least_mapped_bytes(self) -> usize {
        match self {
            // Two huge pages, from where faults are few.
            Self::Short => 4 << 20,
            // Smaller mappings could reach Linux's limit of 65,530 in a process before memory runs out.
            Self::Long => 256 << 10,
            // Neighbouring mappings that have the same advice count as one against that limit.
            Self::Sparse => 64 << 10,
        }
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; Buffer::ALIGNMENT]);

enum Owner {
    Heap { _lines: Vec<Line> },
    Mapped { _map: MmapMut },
}

/// Its bytes do not move when it does. They are reached only through one address, which may be written through.
pub(crate) struct HostMemory {
    address: usize,
    length: usize,
    _owner: Owner,
}

impl HostMemory {
    pub fn new(length: usize, lifetime: Lifetime) -> Option<Self> {
        if length < lifetime.least_mapped_bytes() {
            let count = length.div_ceil(Buffer::ALIGNMENT);
            let mut lines = Vec::new();
            lines.try_reserve_exact(count).ok()?;
            lines.resize(count, Line([0; Buffer::ALIGNMENT]));
            let address = lines.as_mut_ptr().expose_provenance();
            return Some(Self { address, length, _owner: Owner::Heap { _lines: lines } });
        }
        let mut map = MmapMut::map_anon(length).ok()?;
        // Only advice: it saves page faults and TLB misses, and nothing depends on it.
        #[cfg(target_os = "linux")]
        if let Lifetime::Sparse = lifetime {
            // One byte would make a whole huge page resident.
            let _ = map.advise(memmap2::Advice::NoHugePage);
        } else if length >= Lifetime::Short.least_mapped_bytes() {
            let _ = map.advise(memmap2::Advice::HugePage);
        }
        let address = map.as_mut_ptr().expose_provenance();
        Some(Self { address, length, _owner: Owner::Mapped { _map: map } })
    }

    /// The first byte. Writing through it needs the same care as any write behind a shared reference.
    pub fn address(&self) -> usize {
        self.address
    }

    pub fn len(&self) -> usize {
        self.length
    }
}

/// Room on the host for a copy of some bytes, aligned as they are. So a body can read it as the same elements.
pub(crate) struct Replica {
    memory: HostMemory,
    padding: usize,
}

impl Replica {
    /// Zeros, as many as there are addresses.
    pub fn of(addresses: &Range<usize>) -> Result<Self, Error> {
        let padding = addresses.start % Buffer::ALIGNMENT;
        let memory = HostMemory::new(addresses.len().saturating_add(padding), Lifetime::Short);
        Ok(Self { memory: memory.ok_or(Error::out_of_memory(Place::Cpu, addresses.len()))?, padding })
    }

    fn bytes(&self) -> *mut [u8] {
        let start = std::ptr::with_exposed_provenance_mut(self.memory.address + self.padding);
        std::ptr::slice_from_raw_parts_mut(start, self.memory.length - self.padding)
    }
}

impl Deref for Replica {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the memory is initialised, and its address is given to no one.
        unsafe { &*self.bytes() }
    }
}

impl DerefMut for Replica {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the memory is initialised, its address is given to no one, and `self` is borrowed alone.
        unsafe { &mut *self.bytes() }
    }
}
