//! The simulated device's buffers, at addresses that are never used twice.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use super::Fault;
use super::clock::Clock;
use super::shadow::{Shadow, Stamp, User};
use crate::Job;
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

    pub fn dead_byte_count(&self) -> usize {
        self.allocations.values().map(|allocation| allocation.shadow.dead_byte_count()).sum()
    }

    /// The buffer that holds a range, and the range as offsets in it. `user` is who wants it.
    fn locate(&mut self, range: &Range<usize>, user: &str) -> Result<(&mut Allocation, Range<usize>), Fault> {
        let nearest = self.allocations.range_mut(..=range.start).next_back();
        match nearest.filter(|(start, allocation)| range.start - **start < allocation.bytes.len() + GAP) {
            Some((start, allocation)) if range.end - start <= allocation.bytes.len() => {
                Ok((allocation, range.start - start..range.end - start))
            }
            None if (FIRST_ADDRESS..FIRST_ADDRESS + self.used).contains(&range.start) => {
                let freed = self.freed.iter().find(|freed| freed.addresses.contains(&range.start));
                let last_user = freed.and_then(|freed| freed.last_user.as_deref()).map(String::from);
                Err(Fault::UseAfterFree { user: user.into(), last_user })
            }
            _ => Err(Fault::OutOfBounds { user: user.into() }),
        }
    }

    /// Judges a job that comes after `clock`, on the stream of this id.
    pub fn check(&mut self, job: &Job, stream: u64, clock: &Clock) -> Result<(), Fault> {
        for access in job.accesses() {
            let (allocation, offsets) = self.locate(&access.addresses, job.name())?;
            let user = User { name: job.name(), stream, clock };
            allocation.shadow.check_order(&offsets, access.writes, &user)?;
            if access.reads {
                allocation.shadow.check_contents(&offsets, job.name())?;
            }
        }
        Ok(())
    }

    /// Notes the accesses of a job that has been judged.
    pub fn note(&mut self, job: &Job, stamp: &Stamp) {
        for access in job.accesses() {
            let (allocation, offsets) = self.locate(&access.addresses, job.name()).expect("the range was checked");
            allocation.shadow.note(offsets, access.writes, stamp);
            allocation.last_user = Some(stamp.name.clone());
        }
    }

    pub fn mark_dead(&mut self, range: &Range<usize>) -> Result<(), Fault> {
        let (allocation, offsets) = self.locate(range, "a mark of dead bytes")?;
        allocation.shadow.mark_dead(offsets);
        Ok(())
    }

    /// Orders the uses of a range that come before `clock`, all of which have run, before all later work.
    pub fn settle(&mut self, range: &Range<usize>, clock: &Clock) {
        for (&start, allocation) in self.allocations.range_mut(..range.end).rev() {
            if start + allocation.bytes.len() <= range.start || range.is_empty() {
                break;
            }
            allocation.shadow.settle(range.start.saturating_sub(start)..range.end - start, clock);
        }
    }

    /// Runs a job that has been judged.
    pub fn run(&mut self, job: &Job) {
        let on_host = |address: usize| {
            let (start, allocation) = self.allocations.range(..=address).next_back().expect("the range was checked");
            std::ptr::with_exposed_provenance_mut(allocation.bytes.address() + (address - start))
        };
        // SAFETY: each range was found to lie in one buffer, and queued work runs before a buffer of its is freed. The
        // heap is borrowed alone, so no other job is running.
        unsafe { job.run_at(on_host) };
    }
}
