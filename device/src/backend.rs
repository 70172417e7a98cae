//! What an asynchronous device provides, over raw handles. The public types own the handles and check their use.

#![allow(unsafe_code)]

use std::any::Any;

use crate::Error;

/// A stream, an event or a graph, as the device names it. A name may be given out again once it is destroyed.
pub(crate) type Raw = usize;

/// One end of a copy.
#[derive(Clone, Copy)]
pub(crate) enum End {
    /// Host memory that is only valid during the call.
    Pageable(usize),
    /// Host memory that stays valid until the copy has ended.
    Pinned(usize),
    Device(usize),
}

/// Every handle that is passed in was made by the same back end, and has not been destroyed.
pub(crate) trait Backend: Any + Send + Sync {
    fn make_current(&self) -> Result<(), Error> {
        Ok(())
    }

    /// `bytes` is not 0.
    fn allocate(&self, bytes: usize) -> Result<usize, Error>;
    fn free(&self, address: usize);

    /// Page-locked zeros, or `None` if ordinary memory serves as well. `bytes` is not 0.
    fn allocate_pinned(&self, _bytes: usize) -> Result<Option<usize>, Error> {
        Ok(None)
    }
    fn free_pinned(&self, _address: usize) {}

    fn create_stream(&self) -> Result<Raw, Error>;
    /// Its queued work still runs.
    fn destroy_stream(&self, stream: Raw);

    /// # Safety
    /// Both ends are valid for `length` bytes, which is not 0, and at least one is on the device.
    unsafe fn copy(&self, stream: Raw, source: End, target: End, length: usize) -> Result<(), Error>;

    fn record(&self, stream: Raw) -> Result<Raw, Error>;
    fn wait(&self, stream: Raw, event: Raw) -> Result<(), Error>;
    /// Failed work counts as ended.
    fn is_complete(&self, event: Raw) -> bool;
    fn synchronize(&self, event: Raw) -> Result<(), Error>;
    fn destroy_event(&self, event: Raw);

    fn begin_capture(&self, stream: Raw) -> Result<(), Error>;
    fn end_capture(&self, stream: Raw) -> Result<Raw, Error>;
    fn launch_graph(&self, stream: Raw, graph: Raw) -> Result<(), Error>;
    /// Its queued launches still run.
    fn destroy_graph(&self, graph: Raw);
}
