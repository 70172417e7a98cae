//! The arithmetic of each element type, as the reference kernels define it.

use bytemuck::Pod;

/// An element type that Rust has. Integers wrap.
pub trait Number: Pod + PartialOrd + Send + Sync {
    const ZERO: Self;
    /// What nothing is below, and what nothing is above.
    const LEAST: Self;
    const GREATEST: Self;
    const IS_INTEGER: bool;

    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// An integer that is divided by zero gives 0. Its kernel reports that.
    fn over(self, other: Self) -> Self;
    fn negated(self) -> Self;
    fn magnitude(self) -> Self;
    /// -1, 0 or 1, and NaN for NaN.
    fn sign(self) -> Self;

    #[inline(always)]
    #[expect(clippy::eq_op)]
    fn is_nan(self) -> bool {
        self != self
    }

    /// The smaller, and NaN if either is.
    #[inline(always)]
    fn least(self, other: Self) -> Self {
        if (other < self) | other.is_nan() { other } else { self }
    }

    /// The larger, and NaN if either is.
    #[inline(always)]
    fn greatest(self, other: Self) -> Self {
        if (other > self) | other.is_nan() { other } else { self }
    }
}

macro_rules! floats {
    ($($float:ty),*) => {$(
        impl Number for $float {
            const ZERO: Self = 0.0;
            const LEAST: Self = Self::NEG_INFINITY;
            const GREATEST: Self = Self::INFINITY;
            const IS_INTEGER: bool = false;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn minus(self, other: Self) -> Self {
                self - other
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self * other
            }

            #[inline(always)]
            fn over(self, other: Self) -> Self {
                self / other
            }

            #[inline(always)]
            fn negated(self) -> Self {
                -self
            }

            #[inline(always)]
            fn magnitude(self) -> Self {
                self.abs()
            }

            #[inline(always)]
            fn sign(self) -> Self {
                if self == 0.0 { 0.0 } else { self.signum() }
            }
        }
    )*};
}
floats!(f32, f64);

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Number for $integer {
            const ZERO: Self = 0;
            const LEAST: Self = Self::MIN;
            const GREATEST: Self = Self::MAX;
            const IS_INTEGER: bool = true;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn minus(self, other: Self) -> Self {
                self.wrapping_sub(other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn over(self, other: Self) -> Self {
                if other == 0 { 0 } else { self.wrapping_div(other) }
            }

            #[inline(always)]
            fn negated(self) -> Self {
                self.wrapping_neg()
            }

            #[inline(always)]
            fn magnitude(self) -> Self {
                if self < Self::ZERO { self.wrapping_neg() } else { self }
            }

            #[inline(always)]
            fn sign(self) -> Self {
                Self::from(self > Self::ZERO).wrapping_sub(Self::from(self < Self::ZERO))
            }
        }
    )*};
}
integers!(i8, i16, i32, i64, u8, u16);

/// Evaluates `$body` with `$number` naming the Rust type of an ordinary element type, or gives `None` for any other.
/// Models seldom compute in `u32` or `u64`, and each type here adds to the time of a build.
macro_rules! with_number {
    ($dtype:expr, $number:ident => $body:expr) => {
        with_number!($dtype, $number => $body, F32 f32, F64 f64, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16)
    };
    ($dtype:expr, $number:ident => $body:expr, $($variant:ident $native:ty),*) => {
        match $dtype {
            $(oarlock_ir::DType::$variant => {
                type $number = $native;
                $body
            })*
            _ => None,
        }
    };
}
pub(super) use with_number;

/// Evaluates `$body` with `$bits` naming an unsigned integer of so many bytes, for work that only moves elements.
macro_rules! with_bits {
    ($bytes:expr, $bits:ident => $body:expr) => {
        with_bits!($bytes, $bits => $body, 1 u8, 2 u16, 4 u32, 8 u64)
    };
    ($bytes:expr, $bits:ident => $body:expr, $($size:literal $native:ty),*) => {
        match $bytes {
            $($size => {
                type $bits = $native;
                $body
            })*
            other => unreachable!("no element has {other} bytes"),
        }
    };
}
pub(super) use with_bits;
