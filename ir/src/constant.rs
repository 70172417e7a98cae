//! Constant tensors. A large one is a reference into a file, with a record of what is still to be done to it.

use std::sync::Arc;
use std::{fmt, hash};

use crate::{DType, Element, Error, Fact, TensorMut, Type, WeightFile};

/// A constant of up to this many bytes is read at once, and compared by value.
const EAGER_BYTES: usize = 1024;
/// The most changes that are recorded on a constant before they are applied.
const MAX_PENDING: usize = 4;

enum Data {
    /// Only the shape is left.
    Forgotten,
    /// Words, so that every element type is aligned.
    Memory(Vec<u64>),
    File {
        file: WeightFile,
        offset: u64,
    },
    Transposed {
        base: Constant,
        permutation: Vec<usize>,
    },
    Scaled {
        base: Constant,
        axis: usize,
        factors: Vec<f32>,
    },
    /// Each row is a row of each of these matrices in turn. They all read in order.
    SideBySide(Vec<Constant>),
}

/// A constant tensor, in row-major order. Clones share the data.
///
/// Small constants are equal when their bits are. Large ones are equal only if they share their data.
#[derive(Clone)]
pub struct Constant {
    dtype: DType,
    shape: Arc<[usize]>,
    data: Arc<Data>,
}

fn byte_count(dtype: DType, shape: &[usize]) -> Result<usize, Error> {
    let ty = Type::fixed(dtype, shape);
    crate::rules::check_limits(&ty).map_err(|cause| Error::Malformed(cause.to_string()))?;
    Ok(shape.iter().product::<usize>() * dtype.size())
}

/// Zeroed words that hold this many bytes.
fn zeroed_words(length: usize) -> Result<Vec<u64>, Error> {
    let mut words = Vec::new();
    words.try_reserve_exact(length.div_ceil(8)).map_err(|_| Error::OutOfMemory(length))?;
    words.resize(length.div_ceil(8), 0_u64);
    Ok(words)
}

impl Constant {
    /// A constant whose bytes, zero at first, are written by `fill`. They are aligned for the element type.
    pub fn filled_by(
        dtype: DType,
        shape: &[usize],
        fill: impl FnOnce(&mut [u8]) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let length = byte_count(dtype, shape)?;
        let mut words = zeroed_words(length)?;
        fill(&mut bytemuck::cast_slice_mut(&mut words)[..length])?;
        Ok(Self::from_words(dtype, shape, words))
    }

    /// Several constants whose elements, zero at first, are written together by `fill`.
    pub(crate) fn all_filled_by(
        types: &[Type],
        fill: impl FnOnce(&mut [TensorMut<'_>]) -> Result<(), Error>,
    ) -> Result<Vec<Self>, Error> {
        let shape =
            |ty: &Type| ty.shape().ok_or_else(|| Error::Evaluation(format!("its result, {ty}, cannot be sized")));
        let length = |ty: &Type| byte_count(ty.dtype(), &shape(ty)?);
        let mut buffers = types.iter().map(|ty| zeroed_words(length(ty)?)).collect::<Result<Vec<_>, _>>()?;
        let mut tensors = Vec::with_capacity(types.len());
        for (ty, words) in types.iter().zip(&mut buffers) {
            tensors.push(TensorMut::new(ty, &mut bytemuck::cast_slice_mut(words)[..length(ty)?])?);
        }
        fill(&mut tensors)?;
        types.iter().zip(buffers).map(|(ty, words)| Ok(Self::from_words(ty.dtype(), &shape(ty)?, words))).collect()
    }

    fn from_words(dtype: DType, shape: &[usize], mut words: Vec<u64>) -> Self {
        normalize(dtype, bytemuck::cast_slice_mut(&mut words));
        Self { dtype, shape: shape.into(), data: Arc::new(Data::Memory(words)) }
    }

    /// Copies a constant from its little-endian bytes.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self, Error> {
        let wanted = byte_count(dtype, shape)?;
        let given = bytes.len();
        if wanted != given {
            return Err(Error::Malformed(format!("{} takes {wanted} bytes, not {given}", Type::fixed(dtype, shape))));
        }
        Self::filled_by(dtype, shape, |target| {
            target.copy_from_slice(bytes);
            Ok(())
        })
    }

    /// Copies a constant from its elements.
    pub fn new<T: Element>(shape: &[usize], elements: &[T]) -> Result<Self, Error> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(elements))
    }

    /// Copies strings of this shape to a [`Char`](DType::Char) constant, which has one more axis for their bytes.
    pub fn from_strings(shape: &[usize], strings: &[impl AsRef<str>]) -> Result<Self, Error> {
        Self::from_strings_as(DType::Char, shape, strings)
    }

    /// Copies strings of this shape to a constant of either [type of text](DType::is_text).
    pub fn from_strings_as(dtype: DType, shape: &[usize], strings: &[impl AsRef<str>]) -> Result<Self, Error> {
        crate::strings::constant(dtype, &crate::strings::shape_for(dtype, shape, strings)?, strings)
    }

    /// A constant with no axes.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self { shape: [].into(), ..Self::vector(&[value]) }
    }

    /// A constant with one axis.
    pub fn vector<T: Element>(elements: &[T]) -> Self {
        let bytes: &[u8] = bytemuck::cast_slice(elements);
        let mut words = vec![0_u64; bytes.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        Self { dtype: T::DTYPE, shape: [elements.len()].into(), data: Arc::new(Data::Memory(words)) }
    }

    /// A reference to little-endian bytes in a file. Unless they are few, they are read only when needed.
    pub fn from_file(dtype: DType, shape: &[usize], file: &WeightFile, offset: u64) -> Result<Self, Error> {
        let length = byte_count(dtype, shape)?;
        if offset.checked_add(length as u64).is_none_or(|end| end > file.length()) {
            return Err(Error::Malformed(format!(
                "{} takes {length} bytes from offset {offset}, but {:?} has only {}: it is truncated, or belongs to \
                another model",
                Type::fixed(dtype, shape),
                file.path(),
                file.length(),
            )));
        }
        Self { dtype, shape: shape.into(), data: Arc::new(Data::File { file: file.clone(), offset }) }.settled()
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The shape.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The element type and the shape.
    pub fn ty(&self) -> Type {
        Type::fixed(self.dtype, &self.shape)
    }

    /// The number of elements.
    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The number of bytes.
    pub fn byte_count(&self) -> usize {
        self.element_count() * self.dtype.size()
    }

    /// The bytes, if they are in memory. They are aligned for the element type.
    pub fn bytes(&self) -> Option<&[u8]> {
        match &*self.data {
            Data::Memory(words) => Some(&bytemuck::cast_slice(words)[..self.byte_count()]),
            _ => None,
        }
    }

    /// This constant with its bytes in memory.
    pub fn load(&self) -> Result<Self, Error> {
        match self.bytes() {
            Some(_) => Ok(self.clone()),
            None => Self::filled_by(self.dtype, &self.shape, |bytes| self.read(0, bytes)),
        }
    }

    /// The elements, which must be of type `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>, Error> {
        let loaded = self.load()?;
        let elements = loaded.bytes().and_then(|bytes| bytemuck::checked::try_cast_slice(bytes).ok());
        match elements {
            Some(elements) if T::DTYPE == self.dtype => Ok(elements.to_vec()),
            _ => Err(Error::Malformed(format!("the constant holds {}, not {}", self.dtype, T::DTYPE))),
        }
    }

    /// Fills `bytes` with consecutive elements, from number `first` on.
    ///
    /// Each read of a constant that a pass has transposed goes through all of it, so [`load`](Self::load) such a one.
    ///
    /// # Panics
    /// If the range goes past the end.
    pub fn read(&self, first: usize, bytes: &mut [u8]) -> Result<(), Error> {
        let size = self.dtype.size();
        assert!(first * size + bytes.len() <= self.byte_count(), "read past the end of a constant");
        match &*self.data {
            Data::Forgotten => return Err(Error::Malformed("the program's weights have been let go".into())),
            Data::Memory(words) => bytes.copy_from_slice(&bytemuck::cast_slice(words)[first * size..][..bytes.len()]),
            Data::File { file, offset } => {
                file.read_at(offset + (first * size) as u64, bytes)?;
                normalize(self.dtype, bytes);
            }
            Data::Transposed { base, permutation } => read_transposed(&base.load()?, permutation, first, bytes),
            Data::Scaled { base, axis, factors } => {
                base.read(first, bytes)?;
                let run: usize = base.shape[axis + 1..].iter().product();
                let mut index = first;
                let mut rest = bytes.as_chunks_mut::<4>().0;
                while !rest.is_empty() {
                    let (now, later) = rest.split_at_mut((run - index % run).min(rest.len()));
                    let factor = factors[index / run % factors.len()];
                    now.iter_mut().for_each(|word| *word = (f32::from_ne_bytes(*word) * factor).to_ne_bytes());
                    index += now.len();
                    rest = later;
                }
            }
            Data::SideBySide(parts) => read_side_by_side(parts, first, bytes)?,
        }
        Ok(())
    }

    /// If this is another constant with its axes still to be reordered: that constant, and the order.
    pub fn as_transposed(&self) -> Option<(&Self, &[usize])> {
        match &*self.data {
            Data::Transposed { base, permutation }
                if permutation.iter().map(|&axis| &base.shape[axis]).eq(self.shape.iter()) =>
            {
                Some((base, permutation))
            }
            _ => None,
        }
    }

    /// Whether reading this takes no reordering, so that it can be read in pieces at no extra cost.
    pub fn reads_in_order(&self) -> bool {
        match &*self.data {
            Data::Forgotten | Data::Memory(_) | Data::File { .. } | Data::SideBySide(_) => true,
            Data::Transposed { .. } => false,
            Data::Scaled { base, .. } => base.reads_in_order(),
        }
    }

    /// This constant under another shape with as many elements.
    pub(crate) fn reshaped(&self, shape: &[usize]) -> Self {
        debug_assert_eq!(shape.iter().product::<usize>(), self.element_count());
        Self { shape: shape.into(), ..self.clone() }
    }

    /// The transpose of these elements, taken as a matrix of so many rows and columns. Nothing is read yet.
    pub fn transposed_matrix(&self, rows: usize, columns: usize) -> Result<Self, Error> {
        if rows.checked_mul(columns) != Some(self.element_count()) {
            return Err(Error::Malformed(format!("{} is no matrix of {rows} by {columns}", self.ty())));
        }
        self.reshaped(&[rows, columns]).transposed(&[1, 0])
    }

    /// The slice at one position of the first axis, without that axis. One that lies in a file is not read yet.
    ///
    /// # Panics
    /// If there is no such position.
    pub fn part(&self, index: usize) -> Result<Self, Error> {
        assert!(index < self.shape[0], "a part lies outside its constant");
        let shape = &self.shape[1..];
        let first = index * (self.element_count() / self.shape[0]);
        if let Some((base, [0, rest @ ..])) = self.as_transposed() {
            return base.part(index)?.transposed(&Vec::from_iter(rest.iter().map(|axis| axis - 1)));
        }
        match &*self.data {
            Data::File { file, offset } => {
                Self::from_file(self.dtype, shape, file, offset + (first * self.dtype.size()) as u64)
            }
            _ => Self::filled_by(self.dtype, shape, |bytes| self.read(first, bytes)),
        }
    }

    /// Records a reordering of the axes.
    pub(crate) fn transposed(&self, permutation: &[usize]) -> Result<Self, Error> {
        let shape: Vec<_> = permutation.iter().map(|&axis| self.shape[axis]).collect();
        if permutation.iter().filter(|&&axis| self.shape[axis] != 1).is_sorted() {
            return Ok(self.reshaped(&shape));
        }
        if let Some((base, earlier)) = self.as_transposed() {
            return base.transposed(&permutation.iter().map(|&axis| earlier[axis]).collect::<Vec<_>>());
        }
        let data = Data::Transposed { base: self.clone(), permutation: permutation.into() };
        Self { dtype: self.dtype, shape: shape.into(), data: Arc::new(data) }.settled()
    }

    /// Records that each slice of an `f32` constant along `axis` is multiplied by its own factor.
    pub(crate) fn scaled(&self, axis: usize, factors: Vec<f32>) -> Result<Self, Error> {
        debug_assert!(self.dtype == DType::F32 && factors.len() == self.shape[axis]);
        Self { data: Arc::new(Data::Scaled { base: self.clone(), axis, factors }), ..self.clone() }.settled()
    }

    /// Records that some matrices are joined along their columns. It is `None` if they do not fit together, or if
    /// reading the whole would take more than reading them.
    pub(crate) fn side_by_side(parts: &[&Self]) -> Option<Self> {
        let &[rows, _] = parts.first()?.shape() else { return None };
        let dtype = parts[0].dtype;
        if !parts.iter().all(|part| part.dtype == dtype && matches!(*part.shape, [own, _] if own == rows)) {
            return None;
        }
        let columns = parts.iter().map(|part| part.shape[1]).sum();
        byte_count(dtype, &[rows, columns]).ok()?;
        let joined = |parts: Vec<Self>, shape: [usize; 2]| {
            let is_plain = |part: &Self| matches!(*part.data, Data::Memory(_) | Data::File { .. });
            parts.iter().all(is_plain).then(|| Self {
                dtype,
                shape: shape.into(),
                data: Arc::new(Data::SideBySide(parts)),
            })
        };
        // Matrices that are stored transposed follow one another, which is how single rows lie side by side.
        let as_one_row = |part: &&Self| match part.as_transposed()? {
            (stored, [1, 0]) => Some(stored.reshaped(&[1, stored.element_count()])),
            _ => None,
        };
        match parts.iter().map(as_one_row).collect() {
            Some(stored) => joined(stored, [columns, rows])?.transposed(&[1, 0]).ok(),
            None => joined(parts.iter().copied().cloned().collect(), [rows, columns])?.settled().ok(),
        }
    }

    /// Records that some constants are joined along their first axis, if they can be in the way of
    /// [`side_by_side`](Self::side_by_side).
    pub(crate) fn stacked(parts: &[&Self]) -> Option<Self> {
        let mut shape = parts.first()?.shape().to_vec();
        if shape.is_empty() || parts.iter().any(|part| part.shape.get(1..) != shape.get(1..)) {
            return None;
        }
        shape[0] = parts.iter().map(|part| part.shape[0]).sum();
        let rows = Vec::from_iter(parts.iter().map(|part| part.reshaped(&[1, part.element_count()])));
        Some(Self::side_by_side(&Vec::from_iter(&rows))?.reshaped(&shape))
    }

    fn settled(self) -> Result<Self, Error> {
        let bases = std::iter::successors(Some(&self), |constant| match &*constant.data {
            Data::Transposed { base, .. } | Data::Scaled { base, .. } => Some(base),
            Data::Forgotten | Data::Memory(_) | Data::File { .. } | Data::SideBySide(_) => None,
        });
        if self.byte_count() <= EAGER_BYTES || bases.count() > MAX_PENDING { self.load() } else { Ok(self) }
    }

    /// Lets go of the elements, unless they are few.
    pub(crate) fn forget(&mut self) {
        if self.small_bytes().is_none() {
            self.data = Arc::new(Data::Forgotten);
        }
    }

    fn small_bytes(&self) -> Option<&[u8]> {
        self.bytes().filter(|bytes| bytes.len() <= EAGER_BYTES)
    }

    pub(crate) fn fact(&self) -> Fact {
        match self.bytes() {
            Some(bytes) if self.element_count() <= Fact::SMALL => Fact::from_bytes(self.ty(), bytes),
            _ => self.ty().into(),
        }
    }
}

fn normalize(dtype: DType, bytes: &mut [u8]) {
    if dtype == DType::Bool {
        bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
    }
}

/// Fills `bytes` with the elements of matrices that lie side by side, from number `first` on. Each is read once.
fn read_side_by_side(parts: &[Constant], first: usize, bytes: &mut [u8]) -> Result<(), Error> {
    let size = parts[0].dtype.size();
    let columns: usize = parts.iter().map(|part| part.shape[1]).sum();
    let end = first + bytes.len() / size;
    let mut left = 0;
    let mut buffer = Vec::new();
    for part in parts {
        let width = part.shape[1];
        // How many of the part's elements come before one of the whole.
        let before = |element: usize| element / columns * width + (element % columns).clamp(left, left + width) - left;
        let mut own = before(first);
        buffer.resize((before(end) - own) * size, 0);
        part.read(own, &mut buffer)?;
        let mut rest = &buffer[..];
        while !rest.is_empty() {
            let (line, later) = rest.split_at(rest.len().min((width - own % width) * size));
            let position = own / width * columns + left + own % width - first;
            bytes[position * size..][..line.len()].copy_from_slice(line);
            own += line.len() / size;
            rest = later;
        }
        left += width;
    }
    Ok(())
}

fn read_transposed(base: &Constant, permutation: &[usize], first: usize, bytes: &mut [u8]) {
    let size = base.dtype.size();
    let source = base.bytes().unwrap_or_default();
    let axes: Vec<(usize, usize)> =
        permutation.iter().rev().map(|&axis| (base.shape[axis], base.shape[axis + 1..].iter().product())).collect();
    for (index, target) in (first..).zip(bytes.chunks_exact_mut(size)) {
        let mut rest = index;
        let mut offset = 0;
        for (length, stride) in &axes {
            offset += rest % length * stride;
            rest /= length;
        }
        target.copy_from_slice(&source[offset * size..][..size]);
    }
}

impl PartialEq for Constant {
    fn eq(&self, other: &Self) -> bool {
        (self.dtype, &self.shape) == (other.dtype, &other.shape)
            && (Arc::ptr_eq(&self.data, &other.data)
                || self.small_bytes().is_some_and(|bytes| Some(bytes) == other.small_bytes()))
    }
}

impl Eq for Constant {}

impl hash::Hash for Constant {
    fn hash<H: hash::Hasher>(&self, state: &mut H) {
        (self.dtype, &self.shape).hash(state);
        match self.small_bytes() {
            Some(bytes) => bytes.hash(state),
            None => Arc::as_ptr(&self.data).hash(state),
        }
    }
}

impl fmt::Debug for Constant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Constant({})", self.ty())
    }
}
