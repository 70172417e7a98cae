//! Work as a back end receives it, and the three ways to run it.

#![allow(unsafe_code)]

use std::sync::Arc;

use crate::backend::finish;
use crate::host::Replica;
use crate::job::call;
use crate::work::Body;
use crate::{Backend, Device, Error, Job, NativeCall, Slice, Work};

/// [`Work`] that has been checked for one device: its bytes are that device's, and its outputs are apart.
///
/// | The device | Its [`launch`](Backend::launch) |
/// |---|---|
/// | Works in the host's memory | Makes a [job](Self::into_job), and runs that when its turn comes |
/// | Has memory that the host cannot reach | [Stages](Self::stage) it |
/// | Has a driver that takes kernels | [Calls the native body](Self::call_native) if there is one, and else stages it |
#[derive(Debug)]
pub struct Launch<'a> {
    work: Work<'a>,
    device: &'a Device,
}

impl<'a> Launch<'a> {
    /// The work must pass [`Work::check`] for the device.
    pub(crate) fn new(work: Work<'a>, device: &'a Device) -> Self {
        Self { work, device }
    }

    /// The work's name.
    pub fn name(&self) -> &str {
        &self.work.name
    }

    fn body(&self) -> Result<&Arc<Body>, Error> {
        self.work.body.as_ref().ok_or(Error::unsupported(self.device.place(), "driver for a native body to call"))
    }

    /// The body over bytes, as something that can be sent to another thread and run later. It fails if there is only a
    /// native body.
    pub fn into_job(self) -> Result<Job, Error> {
        Ok(Job::new(&self.work, self.body()?.clone(), self.device))
    }

    /// Calls the native body with the driver's name for the stream. It gives `None` if there is no native body.
    pub fn call_native(&self, raw_stream: usize) -> Option<Result<(), Error>> {
        let body = self.work.native_body.as_ref()?;
        let outcome = body(&NativeCall { stream: raw_stream, inputs: &self.work.inputs, outputs: &self.work.outputs });
        Some(outcome.map_err(|cause| Error::WorkFailed { work: self.name().into(), cause }))
    }

    /// Waits for the stream's work, runs the body over bytes on copies in the host's memory, and queues the upload of
    /// its outputs. Outputs are downloaded too, so that what the body leaves alone stays as it was.
    ///
    /// `backend` is the one that was given this launch. It needs its own [`upload`](Backend::upload) and
    /// [`download`](Backend::download), since the default ones are launches.
    pub fn stage<B: Backend>(self, backend: &B, stream: &B::Stream) -> Result<(), Error> {
        let body = self.body()?;
        if backend.place() != self.device.place() {
            return Err(Error::WrongDevice { what: "launch", place: backend.place() });
        }
        finish(backend, stream)?;
        let fetch = |slice: Slice<'_>| {
            let mut replica = Replica::of(&slice.addresses())?;
            // SAFETY: the work's slices are this device's, and the replica is as long.
            unsafe { backend.download(stream, slice, &mut replica) }?;
            Ok(replica)
        };
        let inputs = self.work.inputs.iter().map(|&input| fetch(input)).collect::<Result<Vec<_>, Error>>()?;
        let outputs = self.work.outputs.iter().map(|&output| fetch(output.into()));
        let mut outputs = outputs.collect::<Result<Vec<_>, Error>>()?;

        let input_bytes: Vec<&[u8]> = inputs.iter().map(|replica| &**replica).collect();
        let mut output_bytes: Vec<&mut [u8]> = outputs.iter_mut().map(|replica| &mut **replica).collect();
        let outcome = call(self.name(), &**body, &input_bytes, &mut output_bytes);

        for (replica, &output) in outputs.iter().zip(&self.work.outputs) {
            // SAFETY: the output is this device's, and the replica is as long.
            unsafe { backend.upload(stream, replica, output) }?;
        }
        outcome
    }
}
