//! A device whose memory the host cannot reach, so that bodies over bytes are staged. It has a driver for native bodies.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use oarlock_device::{Backend, Buffer, Error, Launch, Place, Slice, SliceMut};

/// The most bytes in one buffer, and the distance between two.
const MOST_BYTES: usize = 1 << 21;
/// The raw name of every stream. They all do their work at once.
pub const RAW_STREAM: usize = 77;

#[derive(Default)]
pub struct Remote {
    /// By their addresses.
    pub buffers: Mutex<BTreeMap<usize, Vec<u8>>>,
    /// Whether an upload goes to the start of its buffer, whatever its offset.
    pub loses_offsets: bool,
}

impl Remote {
    pub fn with_bytes(&self, addresses: Range<usize>, act: impl FnOnce(&mut [u8])) {
        if !addresses.is_empty() {
            let offset = addresses.start % MOST_BYTES;
            let mut buffers = self.buffers.lock().unwrap();
            act(&mut buffers.get_mut(&(addresses.start - offset)).unwrap()[offset..][..addresses.len()]);
        }
    }
}

// SAFETY: all work ends within the call that queues it, and no job is run.
unsafe impl Backend for Remote {
    type Stream = ();
    type Event = ();

    fn place(&self) -> Place {
        Place::Custom { name: "remote", number: 1 }
    }

    fn create_stream(&self, _: u64) -> Result<(), Error> {
        Ok(())
    }

    fn launch(&self, stream: &(), launch: Launch<'_>) -> Result<(), Error> {
        launch.call_native(RAW_STREAM).unwrap_or_else(|| launch.stage(self, stream))
    }

    fn record(&self, (): &()) -> Result<(), Error> {
        Ok(())
    }

    fn wait(&self, (): &(), (): &()) -> Result<(), Error> {
        Ok(())
    }

    fn is_complete(&self, (): &()) -> bool {
        true
    }

    fn synchronize(&self, (): &()) -> Result<(), Error> {
        Ok(())
    }

    fn allocate(&self, bytes: usize) -> Result<Option<usize>, Error> {
        if bytes > MOST_BYTES - Buffer::ALIGNMENT {
            return Err(Error::out_of_memory(self.place(), bytes));
        }
        let mut buffers = self.buffers.lock().unwrap();
        let address = buffers.last_key_value().map_or(0, |(&last, _)| last) + MOST_BYTES;
        buffers.insert(address, vec![0xff; bytes]);
        Ok(Some(address))
    }

    unsafe fn free(&self, address: usize) {
        self.buffers.lock().unwrap().remove(&address);
    }

    unsafe fn upload(&self, (): &(), bytes: &[u8], target: SliceMut<'_>) -> Result<(), Error> {
        let start = target.address() - if self.loses_offsets { target.address() % MOST_BYTES } else { 0 };
        self.with_bytes(start..start + bytes.len(), |target| target.copy_from_slice(bytes));
        Ok(())
    }

    unsafe fn download(&self, (): &(), source: Slice<'_>, bytes: &mut [u8]) -> Result<(), Error> {
        self.with_bytes(source.addresses(), |source| bytes.copy_from_slice(source));
        Ok(())
    }
}
