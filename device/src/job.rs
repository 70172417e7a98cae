//! Work that owns what it needs, so that it can run on the host at any later time.
//!
//! This is where declared ranges become Rust slices, and three things make that sound whatever safe code has queued. A
//! job keeps its buffers' memory alive. It [claims](crate::range_lock) its ranges while it runs. And an input that
//! overlaps an output is lent as a copy.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{slice_from_raw_parts_mut, with_exposed_provenance_mut, without_provenance_mut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use smallvec::SmallVec;

use crate::buffer::Allocation;
use crate::host::Replica;
use crate::range_lock::{Claim, RangeLock, overlap};
use crate::work::Body;
use crate::{Buffer, Device, Error, Slice, Work};

/// What the jobs of one device have in common. It is apart from the device, which owns them while they are queued.
#[derive(Default)]
pub(crate) struct Shared {
    pub ranges: RangeLock,
    /// The first failure that no call has reported yet.
    failure: Mutex<Option<Error>>,
    /// Until some job has failed, a synchronisation takes no lock, which a forked process could find held for ever.
    has_ever_failed: AtomicBool,
}

impl Shared {
    fn keep_failure(&self, outcome: Result<(), Error>) {
        if let Err(error) = outcome {
            self.failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
            self.has_ever_failed.store(true, Ordering::Release);
        }
    }

    /// Fails, once, if a job has.
    pub fn report_failure(&self) -> Result<(), Error> {
        if !self.has_ever_failed.load(Ordering::Acquire) {
            return Ok(());
        }
        match self.failure.lock().unwrap_or_else(PoisonError::into_inner).take() {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }
}

/// How a job uses one range.
#[derive(Clone)]
pub(crate) struct Access {
    pub addresses: Range<usize>,
    pub reads: bool,
    /// Whether it is an output.
    pub writes: bool,
}

/// A [launch](crate::Launch) that a back end can keep, send to another thread, and [run](Self::run) when its turn comes.
#[derive(Clone)]
pub struct Job {
    name: Arc<str>,
    body: Arc<Body>,
    /// The inputs, and then the outputs.
    accesses: Vec<Access>,
    claims: Vec<Claim>,
    allocations: Vec<Arc<Allocation>>,
    shared: Arc<Shared>,
}

impl Job {
    pub(crate) fn new(work: &Work<'_>, body: Arc<Body>, device: &Device) -> Self {
        let mut job = Self {
            name: Arc::from(&*work.name),
            body,
            accesses: Vec::with_capacity(work.inputs.len() + work.outputs.len()),
            claims: Vec::new(),
            allocations: Vec::new(),
            shared: device.shared().clone(),
        };
        for input in &work.inputs {
            job.accesses.push(Access { addresses: input.addresses(), reads: true, writes: false });
            job.hold(input, input.claim());
        }
        for (position, output) in work.outputs.iter().enumerate() {
            let reads = work.updated.contains(&position);
            job.accesses.push(Access { addresses: output.addresses(), reads, writes: true });
            job.hold(output, output.claim());
        }
        job
    }

    fn hold(&mut self, slice: &Slice<'_>, claim: Option<Claim>) {
        self.claims.extend(claim);
        self.allocations.extend(slice.allocation().cloned());
    }

    /// The work's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Runs the body on this thread. A failure or a panic is kept for the device's next synchronisation.
    pub fn run(&self) {
        self.shared.keep_failure(self.try_run());
    }

    /// Runs the body on this thread, and gives its failure or its panic as an error.
    pub fn try_run(&self) -> Result<(), Error> {
        let _claims = self.shared.ranges.lock(self.claims.iter().cloned());
        // SAFETY: a back end runs jobs only if its addresses are the host's. Each range is kept alive and claimed, or is
        // a raw slice whose maker vouches for it.
        unsafe { self.lend(with_exposed_provenance_mut) }
    }

    /// Lets its buffers be freed while it is queued, for a device that looks for that mistake.
    pub(crate) fn forget_buffers(mut self) -> Self {
        self.allocations.clear();
        self
    }

    pub(crate) fn shared_name(&self) -> &Arc<str> {
        &self.name
    }

    /// Its ranges that are not empty.
    pub(crate) fn accesses(&self) -> impl Iterator<Item = &Access> {
        self.accesses.iter().filter(|access| !access.addresses.is_empty())
    }

    /// [Runs](Self::run) the body on memory that the host finds at other addresses than the device's.
    ///
    /// # Safety
    /// For the first address of each range that is not empty, `locate` must give that many initialised bytes, which
    /// nothing else uses meanwhile. Ranges that are apart on the device must be apart on the host.
    pub(crate) unsafe fn run_at(&self, locate: impl Fn(usize) -> *mut u8) {
        // SAFETY: this method asks of `locate` just what `lend` does.
        self.shared.keep_failure(unsafe { self.lend(locate) });
    }

    /// Calls the body with a slice for each range.
    ///
    /// # Safety
    /// For the first address of each range that is not empty, `locate` must give that many initialised bytes. Nothing
    /// else may write the inputs or use the outputs meanwhile, and ranges that are apart must stay apart.
    unsafe fn lend(&self, locate: impl Fn(usize) -> *mut u8) -> Result<(), Error> {
        let bytes_of = |access: &Access| {
            let length = access.addresses.len();
            let start =
                if length == 0 { without_provenance_mut(Buffer::ALIGNMENT) } else { locate(access.addresses.start) };
            slice_from_raw_parts_mut(start, length)
        };
        let (inputs, outputs) = self.accesses.split_at(self.accesses.partition_point(|access| !access.writes));

        let mut replicas = SmallVec::<[Option<Replica>; 4]>::new();
        for input in inputs {
            let mut replica = None;
            if outputs.iter().any(|output| overlap(&input.addresses, &output.addresses)) {
                // SAFETY: the input can be read, and no output has been lent yet.
                replica.insert(Replica::of(&input.addresses)?).copy_from_slice(unsafe { &*bytes_of(input) });
            }
            replicas.push(replica);
        }
        let mut input_bytes = SmallVec::<[&[u8]; 4]>::new();
        for (input, replica) in inputs.iter().zip(&replicas) {
            // SAFETY: an input that has no replica overlaps no output, and nothing else writes it.
            input_bytes.push(replica.as_deref().unwrap_or_else(|| unsafe { &*bytes_of(input) }));
        }
        // SAFETY: the outputs were checked to be apart, no input that is lent overlaps one, and nothing else uses them.
        let lend_output = |output| unsafe { &mut *bytes_of(output) };
        let mut output_bytes: SmallVec<[&mut [u8]; 2]> = outputs.iter().map(lend_output).collect();
        call(&self.name, &*self.body, &input_bytes, &mut output_bytes)
    }
}

/// Calls a body, and makes an error of its failure or its panic.
pub(crate) fn call(name: &str, body: &Body, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<(), Error> {
    let outcome = catch_unwind(AssertUnwindSafe(|| body(inputs, outputs)));
    let outcome = outcome.unwrap_or_else(|panic| Err(describe_panic(&*panic)));
    outcome.map_err(|cause| Error::WorkFailed { work: name.into(), cause })
}

pub(crate) fn describe_panic(panic: &(dyn std::any::Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    format!("it panicked: {}", text.unwrap_or("with no message"))
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("name", &self.name).finish_non_exhaustive()
    }
}
