//! A device of our own, which has a thread for each stream and works in the host's memory.

// A back end promises that its streams keep their order, and others free memory on its word.
#![allow(unsafe_code)]

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, OnceLock};

use oarlock_device::{Backend, Error, Launch, Place};

type Command = Box<dyn FnOnce() + Send>;

/// Its buffers, copies, fills and timing are the trait's defaults.
pub struct Workers;

impl Workers {
    fn send(&self, stream: &Sender<Command>, command: impl FnOnce() + Send + 'static) -> Result<(), Error> {
        stream.send(Box::new(command)).map_err(|cause| Error::failed(self.place(), cause))
    }
}

// SAFETY: one thread carries out each stream's commands in turn, and the buffers are the heap's.
unsafe impl Backend for Workers {
    type Stream = Sender<Command>;
    type Event = Arc<OnceLock<()>>;

    fn place(&self) -> Place {
        Place::Custom { name: "workers", number: 0 }
    }

    fn create_stream(&self, _id: u64) -> Result<Self::Stream, Error> {
        let (stream, commands) = channel::<Command>();
        std::thread::spawn(move || commands.into_iter().for_each(|command| command()));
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
