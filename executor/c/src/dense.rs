//! A tensor of numbers, in memory that C may read and write between calls.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::{ptr, slice};

use oarlock_executor::{DType, OutputBuffer, Tensor, TensorView, Type};

use crate::allocators::{Allocator, Block};
use crate::elements::{byte_count, pack, per_byte, unpack};
use crate::memory::{HOST, MemoryInfo};
use crate::pointers::null;
use crate::status::{Result, Status, lacking};

/// A shape, both as C reads it and as an executor does.
#[derive(Clone, PartialEq)]
pub struct Shape {
    pub signed: Vec<i64>,
    pub sizes: Vec<usize>,
    pub element_count: usize,
}

impl Shape {
    pub fn new(signed: &[i64]) -> Result<Self> {
        let sizes: Option<Vec<usize>> = signed.iter().map(|&size| size.try_into().ok()).collect();
        let sizes = sizes.ok_or_else(|| Status::invalid(format!("the shape {signed:?} has a negative size")))?;
        let count = sizes.iter().try_fold(1_usize, |count, &size| count.checked_mul(size));
        let element_count = count.ok_or_else(|| too_large(signed))?;
        Ok(Self { signed: signed.into(), sizes, element_count })
    }

    /// The shape of a tensor that exists, and so is not too large.
    pub fn of(sizes: &[usize]) -> Self {
        let signed = sizes.iter().map(|&size| size as i64).collect();
        Self { signed, sizes: sizes.into(), element_count: sizes.iter().product() }
    }

    fn byte_count(&self, dtype: DType) -> Result<usize> {
        let bytes = byte_count(dtype, self.element_count).filter(|&bytes| isize::try_from(bytes).is_ok());
        bytes.ok_or_else(|| too_large(&self.signed))
    }
}

fn too_large(shape: &[i64]) -> Status {
    Status::invalid(format!("the shape {shape:?} is too large"))
}

/// What keeps the elements alive.
#[expect(dead_code, reason = "the fields are held only to be dropped")]
enum Owner {
    Caller,
    Allocator(Block),
    Executor(Tensor),
}

/// A tensor as a run takes it.
pub enum Lent<'a> {
    Borrowed(TensorView<'a>),
    Owned(Tensor),
}

impl Lent<'_> {
    pub fn view(&self) -> TensorView<'_> {
        match self {
            Self::Borrowed(view) => view.clone(),
            Self::Owned(tensor) => tensor.view(),
        }
    }

    pub fn into_tensor(self) -> Result<Tensor> {
        match self {
            Self::Borrowed(view) => Ok(view.to_tensor()?),
            Self::Owned(tensor) => Ok(tensor),
        }
    }
}

impl From<Tensor> for Lent<'_> {
    fn from(tensor: Tensor) -> Self {
        Self::Owned(tensor)
    }
}

/// As in ONNX Runtime, it is up to the program that no call uses the elements while anything else writes them.
pub struct Dense {
    pub dtype: DType,
    pub shape: Shape,
    pub memory: MemoryInfo,
    /// It may be unaligned, and null if there are no elements.
    start: *mut u8,
    length: usize,
    _owner: Owner,
}

// SAFETY: the elements are plain bytes, and allocators may be called from any thread.
unsafe impl Send for Dense {}
// SAFETY: its fields never change, and the program keeps writes to the elements apart from other uses.
unsafe impl Sync for Dense {}

impl Dense {
    /// A tensor whose elements are not yet written.
    pub fn allocate(allocator: Allocator, dtype: DType, shape: Shape) -> Result<Self> {
        let memory = allocator.memory()?;
        memory.require_host()?;
        let length = shape.byte_count(dtype)?;
        let block = allocator.allocate(length)?;
        Ok(Self { dtype, shape, memory, start: block.start().cast(), length, _owner: Owner::Allocator(block) })
    }

    /// A tensor with a copy of these bytes, which must be as many as it has.
    pub fn with_bytes(allocator: Allocator, dtype: DType, shape: Shape, bytes: &[u8]) -> Result<Self> {
        let dense = Self::allocate(allocator, dtype, shape)?;
        dense.overwrite(bytes);
        Ok(dense)
    }

    /// A tensor in the caller's memory.
    ///
    /// # Safety
    /// Unless `start` is null, `capacity` bytes there must be readable for as long as the tensor is used, and writable if it
    /// is used as an output.
    pub unsafe fn borrow(
        memory: MemoryInfo,
        start: *mut c_void,
        capacity: usize,
        dtype: DType,
        shape: Shape,
    ) -> Result<Self> {
        memory.require_host()?;
        if dtype.is_text() {
            return Err(lacking("a tensor of strings cannot lie in the caller's memory: use CreateTensorAsOrtValue"));
        }
        let length = shape.byte_count(dtype)?;
        if capacity < length {
            let ty = Type::fixed(dtype, &shape.sizes);
            return Err(Status::invalid(format!("{ty} needs {length} bytes, and the buffer has {capacity}")));
        }
        if start.is_null() && length > 0 {
            return Err(null("the elements"));
        }
        Ok(Self { dtype, shape, memory, start: start.cast(), length, _owner: Owner::Caller })
    }

    /// Frees the borrowed memory, which is this block, along with the tensor.
    pub fn owning(self, block: Block) -> Self {
        Self { _owner: Owner::Allocator(block), ..self }
    }

    /// A result of a run. It is copied only if it is shared, or must be packed.
    pub fn from_result(mut tensor: Tensor) -> Result<Self> {
        let dtype = tensor.dtype();
        let shape = Shape::of(tensor.shape());
        if per_byte(dtype) > 1 {
            return Self::with_bytes(Allocator::own(), dtype, shape, &pack(dtype, tensor.bytes()));
        }
        let Some(bytes) = tensor.bytes_mut().filter(|bytes| !bytes.is_empty()) else {
            return Self::with_bytes(Allocator::own(), dtype, shape, tensor.bytes());
        };
        let start = bytes.as_mut_ptr();
        let length = bytes.len();
        Ok(Self { dtype, shape, memory: HOST.clone(), start, length, _owner: Owner::Executor(tensor) })
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    pub fn addresses(&self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.length
    }

    pub fn bytes(&self) -> &[u8] {
        if self.length == 0 {
            return &[];
        }
        // SAFETY: its owner keeps so many bytes alive, and the program does not write them during a call that reads them.
        unsafe { slice::from_raw_parts(self.start, self.length) }
    }

    /// Whether it has this tensor's element type and shape.
    pub fn is_like(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.shape == other.shape
    }

    /// Takes the elements of another tensor that is [like](Self::is_like) it.
    pub fn copy_from(&self, source: &Self) {
        assert!(self.is_like(source), "only a like tensor is copied");
        if self.length > 0 {
            // SAFETY: like tensors have the same length, and `copy` lets them overlap.
            unsafe { ptr::copy(source.start, self.start, self.length) };
        }
    }

    fn overwrite(&self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.length, "the bytes are those of the tensor's shape");
        if self.length > 0 {
            // SAFETY: the tensor has just been allocated with this length, so it is apart from the source.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.start, self.length) };
        }
    }

    /// Whether an executor can use the elements where they are.
    pub fn is_direct(&self) -> bool {
        per_byte(self.dtype) == 1 && self.start.addr().is_multiple_of(self.dtype.size())
    }

    /// The elements as an executor takes them: borrowed, unless they are packed or unaligned.
    pub fn lend(&self) -> Result<Lent<'_>> {
        let sizes = &self.shape.sizes;
        Ok(if self.is_direct() {
            Lent::Borrowed(TensorView::from_bytes(self.dtype, sizes, self.bytes())?)
        } else if per_byte(self.dtype) > 1 {
            Tensor::from_bytes(self.dtype, sizes, &unpack(self.dtype, self.bytes(), self.shape.element_count))?.into()
        } else {
            Tensor::from_bytes(self.dtype, sizes, self.bytes())?.into()
        })
    }

    /// The memory of a [direct](Self::is_direct) tensor, for a run to write an output to.
    ///
    /// # Safety
    /// While the buffer lives, no other buffer or borrow may overlap the tensor's [addresses](Self::addresses).
    pub unsafe fn as_buffer(&self) -> Result<OutputBuffer<'_>> {
        let bytes = match self.length {
            0 => &mut [],
            // SAFETY: its owner keeps so many bytes alive, and the caller keeps all other uses away.
            length => unsafe { slice::from_raw_parts_mut(self.start, length) },
        };
        Ok(OutputBuffer::from_bytes(self.dtype, &self.shape.sizes, bytes)?)
    }
}
