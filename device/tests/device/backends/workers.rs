//! A device with a thread for each stream, over the heap.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, OnceLock};

use oarlock_device::{Backend, Error, Launch, Place};

type Order = Box<dyn FnOnce() + Send>;

pub struct Workers;

impl Workers {
    fn send(&self, stream: &Sender<Order>, order: impl FnOnce() + Send + 'static) -> Result<(), Error> {
        stream.send(Box::new(order)).map_err(|cause| Error::failed(self.place(), cause))
    }
}

// SAFETY: one thread carries out each stream's orders in turn, and the buffers are the heap's.
unsafe impl Backend for Workers {
    type Stream = Sender<Order>;
    type Event = Arc<OnceLock<()>>;

    fn place(&self) -> Place {
        Place::Custom { name: "workers", number: 0 }
    }

    fn create_stream(&self, _id: u64) -> Result<Self::Stream, Error> {
        let (stream, orders) = channel::<Order>();
        std::thread::spawn(move || orders.into_iter().for_each(|order| order()));
        Ok(stream)
    }

    fn launch(&self, stream: &Self::Stream, launch: Launch<'_>) -> Result<(), Error> {
        let job = launch.into_job()?;
        self.send(stream, move || job.run())
    }

    fn record(&self, stream: &Self::Stream) -> Result<Self::Event, Error> {
        let event = Self::Event::default();
        let reached = event.clone();
        self.send(stream, move || _ = reached.set(()))?;
        Ok(event)
    }

    fn wait(&self, stream: &Self::Stream, event: &Self::Event) -> Result<(), Error> {
        let event = event.clone();
        self.send(stream, move || _ = event.wait())
    }

    fn is_complete(&self, event: &Self::Event) -> bool {
        event.get().is_some()
    }

    fn synchronize(&self, event: &Self::Event) -> Result<(), Error> {
        event.wait();
        Ok(())
    }
}
