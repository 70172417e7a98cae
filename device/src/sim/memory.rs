//! The simulated device's buffers, at addresses that are never used twice.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use super::clock::Clock;
use super::shadow::{Shadow, Stamp};
use super::{Fault, Work};
use crate::host::{HostMemory, Lifetime};

/// On a 64-bit host no process can map memory from here on, so using a device address there crashes at once.
const FIRST_ADDRESS: usize = 1 << (usize::BITS - 2);
/// The unused bytes that follow each buffer, at least.
const GAP: usize = 256;
/// So many of the latest frees keep the name of their last user, for messages.
const REMEMBERED_FREES: usize = 256;

struct Allocation {
    bytes: HostMemory,
    shadow: Shadow,
    last_user: Option<Arc<str>>,
}

struct Freed {
    addresses: Range<usize>,
    last_user: Option<Arc<str>>,
}

#[derive(Default)]
pub struct Heap {
    allocations: BTreeMap<usize, Allocation>,
    used: usize,
    freed: VecDeque<Freed>,
}

impl Heap {
    pub fn allocate(&mut self, length: usize) -> Option<usize> {
        let bytes = HostMemory::new(length, Lifetime::Long)?;
        let address = FIRST_ADDRESS + self.used;
        self.used = address.checked_add(length.next_multiple_of(GAP) + GAP)? - FIRST_ADDRESS;
        self.allocations.insert(address, Allocation { bytes, shadow: Shadow::default(), last_user: None });
        Some(address)
    }

    /// A user of the buffer that the host does not know to have ended.
    pub fn pending_user(&self, address: usize, host: &Clock) -> Option<String> {
        self.allocations[&address].shadow.users().find(|user| !user.is_before(host)).map(|user| user.name.to_string())
    }

    pub fn free(&mut self, address: usize) {
        let Some(Allocation { bytes, last_user, .. }) = self.allocations.remove(&address) else { return };
        self.freed.truncate(REMEMBERED_FREES - 1);
        self.freed.push_front(Freed { addresses: address..address + bytes.len(), last_user });
    }

    pub fn byte_count(&self) -> usize {
        self.allocations.values().map(|allocation| allocation.bytes.len()).sum()
    }

    /// The buffer that starts at or before a range, and the range as offsets in it.
    fn nearest(&mut self, range: &Range<usize>) -> Option<(&mut Allocation, Range<usize>)> {
        let (start, allocation) = self.allocations.range_mut(..=range.start).next_back()?;
        Some((allocation, range.start - start..range.end - start))
    }

    /// Judges work that comes after `clock`.
    pub fn check(&mut self, work: &Work, clock: &Clock) -> Result<(), Fault> {
        for (range, writes) in work.accesses() {
            let user = || work.name.to_string();
            let given_out = FIRST_ADDRESS..FIRST_ADDRESS + self.used;
            match self.nearest(range).filter(|(allocation, offsets)| offsets.start < allocation.bytes.len() + GAP) {
                Some((allocation, offsets)) if offsets.end <= allocation.bytes.len() => {
                    allocation.shadow.check(&offsets, writes, &work.name, clock)?
                }
                None if given_out.contains(&range.start) => {
                    let freed = self.freed.iter().find(|freed| freed.addresses.contains(&range.start));
                    let last_user = freed.and_then(|freed| freed.last_user.as_deref()).map(String::from);
                    return Err(Fault::UseAfterFree { user: user(), last_user });
                }
                _ => return Err(Fault::OutOfBounds { user: user() }),
            }
        }
        Ok(())
    }

    /// Notes the accesses of work that has been judged.
    pub fn note(&mut self, work: &Work, stamp: &Stamp) {
        for (range, writes) in work.accesses() {
            let (allocation, offsets) = self.nearest(range).expect("the range was checked");
            allocation.shadow.note(offsets, writes, stamp);
            allocation.last_user = Some(stamp.name.clone());
        }
    }

    /// The bytes of a range that has been judged.
    pub fn bytes(&mut self, range: &Range<usize>) -> &mut [u8] {
        match self.nearest(range) {
            Some((allocation, offsets)) if !range.is_empty() => &mut allocation.bytes[offsets],
            _ => &mut [],
        }
    }

    /// Where the host finds a range that has been judged, unless it is empty.
    pub fn host_address(&mut self, range: &Range<usize>) -> Option<usize> {
        if range.is_empty() {
            return None;
        }
        let (allocation, offsets) = self.nearest(range)?;
        Some(allocation.bytes.address() + offsets.start)
    }
}
