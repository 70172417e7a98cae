//! Tensors: borrowed ones that go into a run, and owned ones that come out.

use std::fmt;
use std::ops::Index;
use std::sync::Arc;

use indexmap::IndexSet;
use oarlock_device::Device;
use oarlock_ir::strings::{self, Strings, Writer};
use oarlock_ir::{DType, Element, Type};
use oarlock_kernels::Sizes;

use crate::memory::TensorBuffer;
use crate::{DeviceTensor, Error, ErrorKind};

/// A dense tensor's element type and shape.
#[derive(Clone, Debug)]
pub(crate) struct Shaped {
    pub dtype: DType,
    pub shape: Sizes,
}

impl Shaped {
    /// Fails if the shape is over the limit on size or rank.
    pub fn checked(dtype: DType, shape: Sizes) -> Result<Self, Error> {
        check_size(dtype, &shape, shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size)))?;
        Ok(Self { dtype, shape })
    }

    pub fn byte_count(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }
}

pub(crate) fn check_size(dtype: DType, shape: &[usize], bytes: usize) -> Result<(), Error> {
    let ty = || Type::fixed(dtype, shape);
    // Empty axes count as 1, so that no stride of an empty tensor overflows either.
    let bound = shape.iter().try_fold(64_isize, |bytes, &size| bytes.checked_mul(size.max(1).try_into().ok()?));
    if bound.is_none() || shape.len() > Type::MAX_RANK {
        return Err(Error::input(format!("{} is over the limit on size or rank", ty())));
    }
    match shape.iter().product::<usize>() {
        count if count * dtype.size() == bytes => Ok(()),
        count => {
            let given = bytes / dtype.size();
            Err(Error::input(format!("{} has {count} elements, but {given} were given", ty())))
        }
    }
}

fn check_dtype<T: Element>(dtype: DType) -> Result<(), Error> {
    if T::DTYPE != dtype {
        return Err(Error::input(format!("the tensor holds {dtype}, not {}", T::DTYPE)));
    }
    Ok(())
}

fn invalid_elements(cause: bytemuck::checked::CheckedCastError) -> Error {
    Error::input(format!("the tensor's bytes are not valid elements: {cause}"))
}

/// Borrowed elements in row-major order, with their shape.
#[derive(Clone)]
pub struct TensorView<'a> {
    pub(crate) dtype: DType,
    pub(crate) shape: Sizes,
    pub(crate) bytes: &'a [u8],
}

impl<'a> TensorView<'a> {
    /// Borrows elements, which must be as many as the shape has.
    pub fn new<T: Element>(shape: &[usize], elements: &'a [T]) -> Result<Self, Error> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(elements))
    }

    /// Borrows bytes in the machine's order, which must be aligned for the element type.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &'a [u8]) -> Result<Self, Error> {
        check_size(dtype, shape, bytes.len())?;
        if !bytes.is_empty() && !bytes.as_ptr().addr().is_multiple_of(dtype.size()) {
            return Err(Error::input(format!("the bytes are not aligned for {dtype}")));
        }
        Ok(Self { dtype, shape: shape.into(), bytes })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The shape.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements' bytes.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The elements, which must be of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T], Error> {
        check_dtype::<T>(self.dtype)?;
        if self.bytes.is_empty() {
            Ok(&[])
        } else {
            bytemuck::checked::try_cast_slice(self.bytes).map_err(invalid_elements)
        }
    }

    /// The strings of a tensor of [text](DType::is_text), in row-major order. Their shape is the tensor's without its last axis.
    pub fn strings(&self) -> Result<impl ExactSizeIterator<Item = &'a str> + use<'a>, Error> {
        if !self.dtype.is_text() {
            return Err(Error::input(format!("the tensor holds {}, not strings", self.dtype)));
        }
        let all = Strings::new(self.dtype, &self.shape, self.bytes).iter();
        match all.clone().take(self.bytes.len()).position(|string| str::from_utf8(string).is_err()) {
            Some(position) => Err(Error::input(format!("string {position} is not UTF-8"))),
            None => Ok(all.map(|string| str::from_utf8(string).unwrap_or_default())),
        }
    }

    /// A copy of its strings in either [type of text](DType::is_text).
    pub fn to_strings_as(&self, dtype: DType) -> Result<Tensor, Error> {
        let strings = self.strings()?;
        let mut all = Vec::new();
        all.try_reserve_exact(strings.len()).map_err(|cause| Error::new(ErrorKind::Memory, cause))?;
        all.extend(strings);
        Tensor::from_strings_as(dtype, self.strings_shape(), &all)
    }

    /// The shape of the strings that it holds.
    pub(crate) fn strings_shape(&self) -> &[usize] {
        self.shape.split_last().map_or(&[], |(_, shape)| shape)
    }

    /// A copy in the wanted type, if it holds strings in the other layout than that.
    pub(crate) fn in_other_layout(&self, wanted: DType) -> Result<Option<Tensor>, Error> {
        let differs = self.dtype.is_text() && wanted.is_text() && self.dtype != wanted;
        differs.then(|| self.to_strings_as(wanted)).transpose()
    }

    /// A copy that owns its elements.
    pub fn to_tensor(&self) -> Result<Tensor, Error> {
        Tensor::from_bytes(self.dtype, &self.shape, self.bytes)
    }
}

impl fmt::Debug for TensorView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({})", Type::fixed(self.dtype, &self.shape))
    }
}

/// Elements in row-major order, with their shape. Clones share the elements, which then cannot change.
#[derive(Clone)]
pub struct Tensor(pub(crate) DeviceTensor);

impl Tensor {
    /// Copies elements, which must be as many as the shape has.
    pub fn new<T: Element>(shape: &[usize], elements: &[T]) -> Result<Self, Error> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(elements))
    }

    /// Copies strings of this shape to a [`Char`](DType::Char) tensor, which has one more axis for their bytes. None may
    /// hold a NUL.
    ///
    /// ```
    /// # use oarlock_executor::Tensor;
    /// let tensor = Tensor::from_strings(&[2], &["oar", "lock"])?;
    /// assert_eq!(tensor.shape(), [2, 4]);
    /// assert!(tensor.strings()?.eq(["oar", "lock"]));
    /// # Ok::<(), oarlock_executor::Error>(())
    /// ```
    pub fn from_strings(shape: &[usize], strings: &[impl AsRef<str>]) -> Result<Self, Error> {
        Self::from_strings_as(DType::Char, shape, strings)
    }

    /// Copies strings of this shape to a tensor of either [type of text](DType::is_text), which has one more axis. In
    /// [`PackedChar`](DType::PackedChar), each takes about its own bytes. None may hold a NUL.
    pub fn from_strings_as(dtype: DType, shape: &[usize], strings: &[impl AsRef<str>]) -> Result<Self, Error> {
        let whole = strings::shape_for(dtype, shape, strings).map_err(Error::input)?;
        Shaped::checked(dtype, whole[..].into())?;
        Self::filled(dtype, &whole, |bytes| {
            let mut writer = Writer::new(dtype, &whole, bytes);
            let outcome = strings.iter().try_for_each(|string| writer.push(string.as_ref().as_bytes()));
            outcome.expect("the shape was made to fit");
        })
    }

    /// Copies bytes in the machine's order.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self, Error> {
        check_size(dtype, shape, bytes.len())?;
        Self::filled(dtype, shape, |own| own.copy_from_slice(bytes))
    }

    /// A tensor whose bytes are written where they will stay.
    pub(crate) fn filled(dtype: DType, shape: &[usize], fill: impl FnOnce(&mut [u8])) -> Result<Self, Error> {
        let length = shape.iter().fold(dtype.size(), |length, &size| length.saturating_mul(size));
        let mut buffer = Device::host().allocate(length)?;
        fill(&mut buffer.host_bytes_mut().unwrap_or_default()[..length]);
        Ok(Self::from_storage(dtype, shape.into(), buffer.into()))
    }

    pub(crate) fn from_storage(dtype: DType, shape: Sizes, storage: TensorBuffer) -> Self {
        Self(DeviceTensor { dtype, shape, storage: Arc::new(storage) })
    }

    /// Borrows it, as for an input.
    pub fn view(&self) -> TensorView<'_> {
        TensorView { dtype: self.0.dtype, shape: self.0.shape.clone(), bytes: self.bytes() }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The shape.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// The elements' bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.0.storage.buffer().host_bytes().unwrap_or_default()[..self.0.byte_count()]
    }

    /// The elements' bytes to change, unless a clone or a scope shares them.
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        let length = self.0.byte_count();
        Some(&mut Arc::get_mut(&mut self.0.storage)?.buffer_mut().host_bytes_mut()?[..length])
    }

    /// The elements, which must be of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T], Error> {
        self.view().as_slice()
    }

    /// The strings of a tensor of [text](DType::is_text), in row-major order. Their shape is the tensor's without its last axis.
    pub fn strings(&self) -> Result<impl ExactSizeIterator<Item = &str>, Error> {
        self.view().strings()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}

/// The results of a run, by name and in the model's order.
#[derive(Clone)]
pub struct Outputs<T = Tensor> {
    pub(crate) names: Arc<IndexSet<String>>,
    pub(crate) tensors: Vec<T>,
}

impl<T> Outputs<T> {
    /// The output of this name.
    pub fn get(&self, name: &str) -> Option<&T> {
        self.names.get_index_of(name).map(|position| &self.tensors[position])
    }

    /// Each output and its name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &T)> {
        self.names.iter().map(String::as_str).zip(&self.tensors)
    }

    /// Only those that are in the set.
    pub(crate) fn only(self, set: &[bool]) -> Self {
        let kept = self.names.iter().zip(self.tensors).zip(set).filter(|(_, is_kept)| **is_kept);
        let (names, tensors) = kept.map(|((name, tensor), _)| (name.clone(), tensor)).unzip();
        Self { names: Arc::new(names), tensors }
    }

    /// The outputs without their names.
    pub fn into_tensors(self) -> Vec<T> {
        self.tensors
    }
}

impl Outputs<DeviceTensor> {
    /// Waits for the outputs of a queued run, and brings them to the host.
    pub fn download(&self) -> Result<Outputs, Error> {
        let tensors = self.tensors.iter().map(DeviceTensor::download).collect::<Result<_, _>>()?;
        Ok(Outputs { names: self.names.clone(), tensors })
    }
}

impl<T> Index<&str> for Outputs<T> {
    type Output = T;

    /// # Panics
    /// If the model has no such output, or the run did not give it.
    fn index(&self, name: &str) -> &T {
        self.get(name).unwrap_or_else(|| panic!("no output is named {name:?}; there are {:?}", self.names))
    }
}

impl<T: fmt::Debug> fmt::Debug for Outputs<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
