//! Which context each device has for one piece of work, and switching that to a caller's stream.
//!
//! A switch moves the context that a binding holds to another stream. A handle names a slot of a binding, and the stream
//! is looked up through it each time, so a switch leaves no handle behind.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use smallvec::SmallVec;

use crate::context::Lease;
use crate::{ContextPool, Device, Error, Stream};

/// Stands for a device's context in one [`Binding`], through every switch, until it is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle<'pool> {
    /// The pool's address, which no other has while it is borrowed.
    pool: usize,
    generation: u64,
    borrow: PhantomData<&'pool ()>,
}

/// What a [`Handle`] stands for at one moment.
#[derive(Debug)]
#[non_exhaustive]
pub struct Context<'a, State> {
    /// Where work goes. All earlier work that used `state` is ordered before it.
    pub stream: &'a Stream,
    /// The stream that the context owns: the same as `stream`, unless the binding is switched. It is for work that
    /// must not touch a caller's stream, such as capturing a graph.
    pub own_stream: &'a Stream,
    /// What the pool's user keeps with the context.
    pub state: &'a mut State,
}

struct Slot<'pool, State> {
    handle: Handle<'pool>,
    lease: Lease<'pool, State>,
}

/// Maps devices to the contexts that it has leased for them. Dropping it returns those behind events.
pub struct Binding<'pool, State> {
    pool: &'pool ContextPool<State>,
    slots: SmallVec<[Slot<'pool, State>; 1]>,
}

/// A binding that is switched to a caller's stream until this is dropped.
pub struct Switched<'a, 'pool, State> {
    binding: &'a mut Binding<'pool, State>,
    handle: Handle<'pool>,
    /// Where the context's work went before.
    earlier_stream: Stream,
}

impl<'pool, State> Binding<'pool, State> {
    pub(crate) fn new(pool: &'pool ContextPool<State>) -> Self {
        Self { pool, slots: SmallVec::new() }
    }

    fn slot_of(&self, device: &Device) -> Option<usize> {
        self.slots.iter().position(|slot| slot.lease.stream().device() == device)
    }

    fn position(&self, handle: Handle<'pool>) -> Result<usize, Error> {
        self.slots.iter().position(|slot| slot.handle == handle).ok_or(Error::StaleHandle)
    }

    fn add_slot(&mut self, lease: Lease<'pool, State>) -> Handle<'pool> {
        let pool = std::ptr::from_ref(self.pool).addr();
        let generation = self.pool.next_generation();
        let handle = Handle { pool, generation, borrow: PhantomData };
        self.slots.push(Slot { handle, lease });
        handle
    }

    /// The handle of the device's context. The first call leases one, with its own stream.
    pub fn handle(&mut self, device: &Device) -> Result<Handle<'pool>, Error> {
        match self.slot_of(device) {
            Some(position) => Ok(self.slots[position].handle),
            None => Ok(self.add_slot(self.pool.lease(device, None)?)),
        }
    }

    /// The context that a handle stands for now.
    pub fn context(&mut self, handle: Handle<'pool>) -> Result<Context<'_, State>, Error> {
        let position = self.position(handle)?;
        Ok(self.slots[position].lease.context())
    }

    /// Sends its device's work to `stream` from now on, and gives the handle of that device's context.
    ///
    /// - If `stream` is in use already, nothing happens at all.
    /// - Otherwise it waits for the work so far, and the host does not block. The context moves: its state and its
    ///   handle are the same as before, and only [`Context::stream`] changes. A clone of the earlier stream does not
    ///   follow, and nor does anything in the state that is tied to a stream.
    /// - A binding that has no context for the device yet leases one, and prefers the one that served `stream` last.
    pub fn switch(&mut self, stream: &Stream) -> Result<Handle<'pool>, Error> {
        let Some(position) = self.slot_of(stream.device()) else {
            return Ok(self.add_slot(self.pool.lease(stream.device(), Some(stream))?));
        };
        let slot = &mut self.slots[position];
        slot.lease.switch(stream)?;
        Ok(slot.handle)
    }

    /// [Switches](Self::switch) to `stream` until the result is dropped, and then back to the stream that is in use now.
    pub fn switch_scoped(&mut self, stream: &Stream) -> Result<Switched<'_, 'pool, State>, Error> {
        let handle = self.handle(stream.device())?;
        let earlier_stream = self.context(handle)?.stream.clone();
        self.switch(stream)?;
        Ok(Switched { binding: self, handle, earlier_stream })
    }

    /// Returns a context to the pool early. The handle is stale from then on.
    pub fn release(&mut self, handle: Handle<'pool>) -> Result<(), Error> {
        self.slots.remove(self.position(handle)?);
        Ok(())
    }
}

impl<State> Drop for Switched<'_, '_, State> {
    fn drop(&mut self) {
        let Ok(position) = self.binding.position(self.handle) else { return };
        // If the streams cannot be ordered, the handle goes stale rather than stay on the caller's stream.
        if self.binding.slots[position].lease.switch(&self.earlier_stream).is_err() {
            self.binding.slots.remove(position);
        }
    }
}

impl<'pool, State> Deref for Switched<'_, 'pool, State> {
    type Target = Binding<'pool, State>;

    fn deref(&self) -> &Self::Target {
        self.binding
    }
}

impl<State> DerefMut for Switched<'_, '_, State> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.binding
    }
}

impl<State> fmt::Debug for Binding<'_, State> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Binding").field("contexts", &self.slots.len()).finish_non_exhaustive()
    }
}

impl<State> fmt::Debug for Switched<'_, '_, State> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Switched").field(&self.binding).finish()
    }
}
