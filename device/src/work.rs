//! The user's own work: a body, and the bytes that it may touch.

use std::borrow::Cow;
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::range_lock::overlap;
use crate::{Device, Error, Slice, SliceMut};

pub(crate) type Body = dyn Fn(&[&[u8]], &mut [&mut [u8]]) -> Result<(), String> + Send + Sync;
pub(crate) type NativeBody<'a> = dyn Fn(&NativeCall<'_>) -> Result<(), String> + 'a;

/// A kernel to [launch](crate::Stream::launch) on any stream, with the bytes that it reads and writes.
///
/// Its body is a function over byte slices, which gives the same result on every device. It may have a
/// [native](Self::native) body as well, or instead, for a real GPU kernel.
///
/// ```
/// use oarlock_device::{Device, Place, Work};
///
/// let device = Device::open(Place::Sim)?;
/// let stream = device.create_stream()?;
/// let mut buffer = device.allocate(6)?;
/// stream.upload(&[1, 2, 30, 40], &mut buffer, 0)?;
///
/// let arena = buffer.slice_mut(..)?;
/// let add = Work::new("add", |inputs, outputs| {
///     for (index, sum) in outputs[0].iter_mut().enumerate() {
///         *sum = inputs[0][index] + inputs[1][index];
///     }
/// });
/// stream.launch(add.reads(arena.slice(0..2)?).reads(arena.slice(2..4)?).writes(arena.slice(4..6)?))?;
///
/// let mut sums = [0; 2];
/// stream.download(&buffer, 4, &mut sums)?;
/// assert_eq!(sums, [31, 42]);
/// # Ok::<(), oarlock_device::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Work<'a> {
    pub(crate) name: Cow<'static, str>,
    pub(crate) inputs: Vec<Slice<'a>>,
    pub(crate) outputs: Vec<SliceMut<'a>>,
    /// The outputs whose earlier contents it uses, by position.
    pub(crate) updated: SmallVec<[usize; 2]>,
    pub(crate) body: Option<Arc<Body>>,
    pub(crate) native_body: Option<Rc<NativeBody<'a>>>,
}

/// What a [native body](Work::native) is given.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct NativeCall<'a> {
    /// The driver's own name for the stream, such as a `CUstream`. Its device is current during the call.
    pub stream: usize,
    /// The inputs, in the order in which they were added.
    pub inputs: &'a [Slice<'a>],
    /// The outputs, in the order in which they were added.
    pub outputs: &'a [SliceMut<'a>],
}

impl<'a> Work<'a> {
    /// Work whose body is given its inputs and its outputs, each in the order in which they were added. Each is aligned
    /// as its address on the device is, up to [`Buffer::ALIGNMENT`](crate::Buffer::ALIGNMENT).
    ///
    /// `name` is what errors call it. The body may run later, on any thread, and must not use the device itself. A
    /// panic in it is a [failure](Self::fallible).
    pub fn new(
        name: impl Into<Cow<'static, str>>,
        body: impl Fn(&[&[u8]], &mut [&mut [u8]]) + Send + Sync + 'static,
    ) -> Self {
        Self::fallible(name, move |inputs, outputs| {
            body(inputs, outputs);
            Ok(())
        })
    }

    /// Work whose [body](Self::new) can fail. If the body runs during the launch, as on the CPU, the launch gives the
    /// error. Otherwise the device's next synchronisation or download does. Later work runs either way.
    pub fn fallible(
        name: impl Into<Cow<'static, str>>,
        body: impl Fn(&[&[u8]], &mut [&mut [u8]]) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        Self { body: Some(Arc::new(body)), ..Self::without_body(name.into()) }
    }

    /// Work whose body queues a kernel itself, through the device's driver. The body is called during the launch. A
    /// device with no such driver, as the CPU and the simulated device are, refuses the work.
    pub fn native(
        name: impl Into<Cow<'static, str>>,
        body: impl Fn(&NativeCall<'_>) -> Result<(), String> + 'a,
    ) -> Self {
        Self::without_body(name.into()).with_native(body)
    }

    /// Adds a [native](Self::native) body, which a device prefers if it can. So the same work is a real kernel on a GPU,
    /// and can be checked on the simulated device.
    pub fn with_native(self, body: impl Fn(&NativeCall<'_>) -> Result<(), String> + 'a) -> Self {
        Self { native_body: Some(Rc::new(body)), ..self }
    }

    /// Adds an input. If it overlaps an output, a body over bytes is given a copy of what was there before, and a native
    /// body is given the address as it is.
    pub fn reads(mut self, input: impl Into<Slice<'a>>) -> Self {
        self.inputs.push(input.into());
        self
    }

    /// Adds an output whose earlier contents the body does not use. Outputs may not overlap one another.
    pub fn writes(mut self, output: impl Into<SliceMut<'a>>) -> Self {
        self.outputs.push(output.into());
        self
    }

    /// Adds an output that the body also reads, as when it works in place.
    pub fn updates(mut self, output: impl Into<SliceMut<'a>>) -> Self {
        self.updated.push(self.outputs.len());
        self.writes(output)
    }

    fn without_body(name: Cow<'static, str>) -> Self {
        Self { name, inputs: Vec::new(), outputs: Vec::new(), updated: SmallVec::new(), body: None, native_body: None }
    }

    /// An upload that keeps its own copy of `bytes`.
    pub(crate) fn upload(bytes: &[u8], target: SliceMut<'a>) -> Self {
        let staged = bytes.to_vec();
        Self::new("an upload", move |_, outputs| outputs[0].copy_from_slice(&staged)).writes(target)
    }

    /// A copy between slices of one length, which may overlap.
    pub(crate) fn copy(source: Slice<'a>, target: SliceMut<'a>) -> Self {
        Self::new("a copy", |inputs, outputs| outputs[0].copy_from_slice(inputs[0])).reads(source).writes(target)
    }

    /// Fails unless all its bytes are the device's, and its outputs are apart.
    pub(crate) fn check(&self, device: &Device) -> Result<(), Error> {
        let outputs = self.outputs.iter().map(|&output| Slice::from(output));
        for slice in self.inputs.iter().copied().chain(outputs.clone()) {
            device.check_owns("buffer", slice.device())?;
        }
        let mut written: SmallVec<[_; 4]> =
            outputs.filter(|output| !output.is_empty()).map(|output| output.addresses()).collect();
        written.sort_unstable_by_key(|addresses| addresses.start);
        if written.windows(2).any(|pair| overlap(&pair[0], &pair[1])) {
            return Err(Error::OverlappingOutputs { work: self.name.to_string() });
        }
        Ok(())
    }
}

impl fmt::Debug for Work<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Work")
            .field("name", &self.name)
            .field("inputs", &self.inputs)
            .field("outputs", &self.outputs)
            .finish_non_exhaustive()
    }
}
