//! Reads and writes elements of any type through `f64`, `i64` or `u64`, so that arithmetic is written three times
//! rather than thirteen. Narrowing on the way back gives what the element type's own arithmetic would.

use bytemuck::Pod;
use half::{bf16, f16};
use oarlock_ir::{DType, Reduction, Scalar};

use crate::Call;

/// How many elements are widened at a time on the stack.
pub const BLOCK: usize = 64;

/// Evaluates `$body` with `$wide` naming the wide type that holds every value of an element type.
macro_rules! widest {
    ($dtype:expr, $wide:ident => $body:expr) => {
        if $dtype.has_fractions() {
            type $wide = f64;
            $body
        } else if $dtype == oarlock_ir::DType::U64 {
            type $wide = u64;
            $body
        } else {
            type $wide = i64;
            $body
        }
    };
}
pub(super) use widest;

/// Elements to read.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub dtype: DType,
    pub bytes: &'a [u8],
}

impl<'a> Source<'a> {
    pub fn new(call: &Call<'a>, operand: usize, dtype: DType) -> Self {
        Self { dtype, bytes: call.input(operand) }
    }

    pub fn count(self) -> usize {
        self.bytes.len() >> self.dtype.size().ilog2()
    }

    /// Fills `values` with every `step`th element from number `start` on.
    pub fn load<W: Wide>(self, start: usize, step: usize, values: &mut [W]) {
        if !values.is_empty() {
            W::load(self, start, step, values);
        }
    }

    pub fn get<W: Wide>(self, index: usize) -> W {
        let mut value = [W::ZERO];
        W::load(self, index, 0, &mut value);
        value[0]
    }
}

/// Elements to write.
pub struct Target<'a> {
    pub dtype: DType,
    pub bytes: &'a mut [u8],
}

impl<'a> Target<'a> {
    pub fn new(call: &Call<'a>, result: usize, dtype: DType) -> Self {
        Self { dtype, bytes: call.output(result) }
    }

    pub fn as_source(&self) -> Source<'_> {
        Source { dtype: self.dtype, bytes: self.bytes }
    }

    /// Writes `values` to every `step`th element from number `start` on, converting them as a cast does.
    pub fn store<W: Wide>(&mut self, start: usize, step: usize, values: &[W]) {
        if !values.is_empty() {
            W::store(self, start, step, values);
        }
    }

    pub fn set<W: Wide>(&mut self, index: usize, value: W) {
        W::store(self, index, 1, &[value]);
    }
}

/// A type in which arithmetic is done. Integers wrap.
pub trait Wide: Pod + PartialOrd + Send + Sync {
    const ZERO: Self;
    const ONE: Self;

    fn load(source: Source<'_>, start: usize, step: usize, values: &mut [Self]);
    fn store(target: &mut Target<'_>, start: usize, step: usize, values: &[Self]);
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// The mean of `count` elements, of which this is the sum.
    fn mean(self, count: usize) -> Self;

    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    fn least(self, other: Self) -> Self {
        if other < self || other.is_nan() { other } else { self }
    }

    fn greatest(self, other: Self) -> Self {
        if other > self || other.is_nan() { other } else { self }
    }

    /// One step of a reduction. A mean is summed.
    #[inline]
    fn combine(self, reduction: Reduction, other: Self) -> Self {
        match reduction {
            Reduction::Product => self.times(other),
            Reduction::Min => self.least(other),
            Reduction::Max => self.greatest(other),
            _ => self.plus(other),
        }
    }

    /// What a reduction of elements of this type starts from.
    fn identity(reduction: Reduction, dtype: DType) -> Self {
        let limit = match reduction {
            Reduction::Product => return Self::ONE,
            Reduction::Min => f64::INFINITY,
            Reduction::Max if dtype != DType::Bool => f64::NEG_INFINITY,
            _ => return Self::ZERO,
        };
        // A cast saturates, which gives each integer type's own limit.
        let mut element = Target { dtype, bytes: &mut [0; 8] };
        element.set(0, limit);
        element.as_source().get(0)
    }
}

#[inline]
fn read<const N: usize, W: Copy>(bytes: &[u8], at: [usize; 2], values: &mut [W], widen: impl Fn([u8; N]) -> W) {
    let elements = &bytes.as_chunks::<N>().0[at[0]..];
    match at[1] {
        0 => values.fill(widen(elements[0])),
        1 => values.iter_mut().zip(elements).for_each(|(value, &element)| *value = widen(element)),
        step => values.iter_mut().enumerate().for_each(|(index, value)| *value = widen(elements[index * step])),
    }
}

#[inline]
fn write<const N: usize, W: Copy>(bytes: &mut [u8], at: [usize; 2], values: &[W], narrow: impl Fn(W) -> [u8; N]) {
    let elements = &mut bytes.as_chunks_mut::<N>().0[at[0]..];
    match at[1] {
        1 => elements.iter_mut().zip(values).for_each(|(element, &value)| *element = narrow(value)),
        step => values.iter().enumerate().for_each(|(index, &value)| elements[index * step] = narrow(value)),
    }
}

macro_rules! conversions {
    () => {
        conversions!(F32 f32, F64 f64, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64);
    };
    ($($dtype:ident $native:ty),*) => {
        const ZERO: Self = 0 as Self;
        const ONE: Self = 1 as Self;

        fn load(source: Source<'_>, start: usize, step: usize, values: &mut [Self]) {
            let bytes = source.bytes;
            let at = [start, step];
            match source.dtype {
                $(DType::$dtype => read(bytes, at, values, |bits| <$native>::from_ne_bytes(bits) as Self),)*
                DType::F16 => read(bytes, at, values, |bits| f16::from_ne_bytes(bits).to_f32() as Self),
                DType::BF16 => read(bytes, at, values, |bits| bf16::from_ne_bytes(bits).to_f32() as Self),
                DType::Bool => read(bytes, at, values, |[byte]| u8::from(byte != 0) as Self),
                compact => read(bytes, at, values, |code: [u8; 1]| match compact.read(&code) {
                    Scalar::Int(whole) => whole as Self,
                    other => other.to_f64() as Self,
                }),
            }
        }

        fn store(target: &mut Target<'_>, start: usize, step: usize, values: &[Self]) {
            let bytes = &mut *target.bytes;
            let at = [start, step];
            match target.dtype {
                $(DType::$dtype => write(bytes, at, values, |value| (value as $native).to_ne_bytes()),)*
                DType::F16 => write(bytes, at, values, |value| f16::from_f32(to_odd(value as f64)).to_ne_bytes()),
                DType::BF16 => write(bytes, at, values, |value| bf16::from_f32(to_odd(value as f64)).to_ne_bytes()),
                DType::Bool => write(bytes, at, values, |value| [u8::from(value != Self::ZERO)]),
                compact => write(bytes, at, values, |value| {
                    let mut code = [0];
                    let wraps = !compact.has_fractions() && 0.5 as Self == Self::ZERO;
                    compact.write(if wraps { Scalar::Int(value as i64) } else { Scalar::Float(value as f64) }, &mut code);
                    code
                }),
            }
        }
    };
}

/// Narrows to the neighbour whose last bit is set, unless exact, so that narrowing further rounds only once.
fn to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || !nearest.is_finite() {
        return nearest;
    }
    f32::from_bits((nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs())) | 1)
}

impl Wide for f64 {
    conversions!();

    fn plus(self, other: Self) -> Self {
        self + other
    }

    fn minus(self, other: Self) -> Self {
        self - other
    }

    fn times(self, other: Self) -> Self {
        self * other
    }

    fn mean(self, count: usize) -> Self {
        self / count as f64
    }
}

macro_rules! wide_integer {
    ($($wide:ty),*) => {$(
        impl Wide for $wide {
            conversions!();

            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            fn minus(self, other: Self) -> Self {
                self.wrapping_sub(other)
            }

            fn times(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            fn mean(self, count: usize) -> Self {
                self.checked_div(count as Self).unwrap_or(0)
            }
        }
    )*};
}
wide_integer!(i64, u64);

/// Cuts `0..count` into blocks: the start and the length of each.
pub fn blocks(count: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..count.div_ceil(BLOCK)).map(move |block| (block * BLOCK, BLOCK.min(count - block * BLOCK)))
}
