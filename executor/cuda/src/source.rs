//! Writes a kernel's arguments twice at once, as a C++ struct and as its words, so that the two cannot disagree.

use std::fmt::{self, Write};

use oarlock_ir::DType;
use oarlock_kernels::Sizes;
use smallvec::SmallVec;

use crate::plan::{Address, Tensor};

/// A file of kernels.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum File {
    Append,
    Attention,
    Border,
    Indexing,
    Lanes,
    Map,
    Matmul,
    Recurrent,
    Sampling,
    Window,
}

/// All that decides a kernel's code.
#[derive(PartialEq, Eq, Hash)]
pub struct Text {
    file: File,
    kernel: &'static str,
    members: String,
}

impl Text {
    /// The name that the driver, and a profiler, know it by.
    pub fn entry(&self) -> String {
        format!("oarlock_{}", self.kernel)
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let own = match self.file {
            File::Append => include_str!("append.cu"),
            File::Attention => include_str!("attention.cu"),
            File::Border => include_str!("border.cu"),
            File::Indexing => include_str!("indexing.cu"),
            File::Lanes => include_str!("lanes.cu"),
            File::Map => include_str!("map.cu"),
            File::Matmul => include_str!("matmul.cu"),
            File::Recurrent => include_str!("recurrent.cu"),
            File::Sampling => include_str!("sampling.cu"),
            File::Window => include_str!("window.cu"),
        };
        [include_str!("prelude.cu"), include_str!("functions.cu"), own]
            .iter()
            .try_for_each(|text| f.write_str(text))?;
        let Self { kernel, members, .. } = self;
        let entry = self.entry();
        writeln!(f, "struct Arguments {{\n{members}}};")?;
        writeln!(f, "extern \"C\" __global__ void {entry}(const __grid_constant__ Arguments a) {{ {kernel}(a); }}")
    }
}

/// A word that is known only when the kernel runs.
#[derive(Clone, Copy)]
pub enum Late {
    Address(Address),
    Flag,
    Tag,
    Seed,
}

/// One launch of one of our kernels. Each member of its arguments takes whole words.
pub struct Source {
    pub text: Text,
    pub words: Vec<u64>,
    pub late: SmallVec<[(usize, Late); 4]>,
}

/// An element type's name in the kernels.
pub fn type_name(dtype: DType) -> &'static str {
    if dtype == DType::Bool { "Bool" } else { dtype.name() }
}

/// The type in which elements of this one are moved.
pub fn bits(dtype: DType) -> DType {
    match dtype.size() {
        1 => DType::U8,
        2 => DType::U16,
        4 => DType::U32,
        _ => DType::U64,
    }
}

/// The type in which elements of this one are compared and multiplied.
pub fn widened(dtype: DType) -> DType {
    if dtype.is_half() { DType::F32 } else { dtype }
}

/// The type in which elements of this one are summed.
pub fn total(dtype: DType) -> DType {
    match dtype {
        DType::U64 => DType::U64,
        _ if dtype.is_float() => DType::F64,
        _ => DType::I64,
    }
}

/// The strides of a tensor that is not there, whose offset is the coordinate along one axis.
pub fn counter(rank: usize, axis: usize) -> Sizes {
    (0..rank).map(|other| usize::from(other == axis)).collect()
}

impl Source {
    pub fn new(file: File, kernel: &'static str) -> Self {
        let text = Text { file, kernel, members: String::with_capacity(256) };
        Self { text, words: Vec::with_capacity(48), late: SmallVec::new() }
    }

    /// Adds a member that takes no room: a function, a constant or a type.
    pub fn declare(mut self, member: fmt::Arguments<'_>) -> Self {
        writeln!(self.text.members, "{member}").expect("a string takes any text");
        self
    }

    pub fn constant(self, name: &str, value: usize) -> Self {
        self.declare(format_args!("static constexpr int {name} = {value};"))
    }

    pub fn alias(self, name: &str, dtype: DType) -> Self {
        self.declare(format_args!("using {name} = {};", type_name(dtype)))
    }

    /// Adds a member that is made of these words.
    pub fn member(mut self, declaration: fmt::Arguments<'_>, words: impl IntoIterator<Item = u64>) -> Self {
        self.words.extend(words);
        self.declare(format_args!("{declaration};"))
    }

    /// Adds an array of structs that are `N` words each. C++ has no empty array, so none becomes one of zeros.
    pub fn array<const N: usize>(
        self,
        element: &str,
        name: &str,
        elements: impl IntoIterator<Item = [u64; N]>,
    ) -> Self {
        let mut elements: SmallVec<[_; 4]> = elements.into_iter().collect();
        elements.resize(elements.len().max(1), [0; N]);
        self.member(format_args!("{element} {name}[{}]", elements.len()), elements.into_iter().flatten())
    }

    pub fn size(self, name: &str, value: usize) -> Self {
        self.member(format_args!("i64 {name}"), [value as u64])
    }

    pub fn truth(self, name: &str, value: bool) -> Self {
        self.size(name, value.into())
    }

    pub fn float(self, name: impl fmt::Display, value: f32) -> Self {
        self.member(format_args!("alignas(8) f32 {name}"), [value.to_bits().into()])
    }

    pub fn double(self, name: &str, value: f64) -> Self {
        self.member(format_args!("f64 {name}"), [value.to_bits()])
    }

    fn late(mut self, declaration: fmt::Arguments<'_>, word: Late) -> Self {
        self.late.push((self.words.len(), word));
        self.member(declaration, [0])
    }

    pub fn reads(self, name: impl fmt::Display, tensor: &Tensor) -> Self {
        self.late(format_args!("const {}* {name}", type_name(tensor.dtype)), Late::Address(tensor.address))
    }

    pub fn writes(self, name: &str, tensor: &Tensor) -> Self {
        self.late(format_args!("{}* {name}", type_name(tensor.dtype)), Late::Address(tensor.address))
    }

    /// Lets the kernel record a fault.
    pub fn flag(self) -> Self {
        self.late(format_args!("u64* flag"), Late::Flag).late(format_args!("u64 tag"), Late::Tag)
    }

    pub fn seed(self) -> Self {
        self.late(format_args!("u64 seed"), Late::Seed)
    }

    /// Adds a `Walk` over a shape, with neighbouring axes merged wherever every tensor's strides allow it.
    pub fn walk(self, name: &str, shape: &[usize], tensors: &[impl AsRef<[usize]>]) -> Self {
        let strides = |axis: usize| tensors.iter().map(move |strides| strides.as_ref()[axis]);
        // Each merged axis's length, and the innermost axis in it.
        let mut axes = SmallVec::<[(usize, usize); 6]>::new();
        for (axis, &length) in shape.iter().enumerate().rev().filter(|&(_, &length)| length != 1) {
            match axes.last_mut() {
                Some((run, inner)) if strides(axis).eq(strides(*inner).map(|step| step.wrapping_mul(*run))) => {
                    *run *= length;
                }
                _ => axes.push((length, axis)),
            }
        }
        // With room to spare, most shapes share one kernel.
        let room = axes.len().next_multiple_of(6).max(6);
        let used = axes.iter().flat_map(|&(length, axis)| [length].into_iter().chain(strides(axis)));
        let words =
            [axes.len()].into_iter().chain(used).chain(std::iter::repeat(0)).take(1 + room * (1 + tensors.len()));
        self.member(format_args!("Walk<{room}, {}> {name}", tensors.len()), words.map(|word| word as u64))
    }
}
