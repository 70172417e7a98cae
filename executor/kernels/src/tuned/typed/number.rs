//! The arithmetic of each element type, as the reference kernels define it.

use bytemuck::Pod;
use oarlock_ir::DType;

/// An element type that Rust has. Integers wrap.
pub trait Number: Pod + PartialOrd + Send + Sync {
    const ZERO: Self;
    /// What nothing is below, and what nothing is above.
    const LEAST: Self;
    const GREATEST: Self;
    const IS_INTEGER: bool;

    fn of_count(count: usize) -> Self;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// `self * other + sum`. A float is rounded once if it `fuses`, and else twice.
    fn times_plus(self, other: Self, sum: Self, fuses: bool) -> Self;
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

/// What only integers have. A divisor of zero gives 0, and its kernel reports that.
pub trait Integer: Number {
    /// The remainder with the sign of the dividend.
    fn remainder(self, other: Self) -> Self;
    /// A negative power is rounded towards zero.
    fn power(self, exponent: Self) -> Self;
    /// A count that is negative or not below the width shifts every bit out.
    fn shifted_left(self, count: Self) -> Self;
    fn shifted_right(self, count: Self) -> Self;

    /// The remainder with the sign of the divisor.
    #[inline(always)]
    fn modulo(self, other: Self) -> Self {
        let rest = self.remainder(other);
        if (rest != Self::ZERO) & ((rest < Self::ZERO) != (other < Self::ZERO)) { rest.plus(other) } else { rest }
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
            fn of_count(count: usize) -> Self {
                count as Self
            }

            #[inline(always)]
            fn times_plus(self, other: Self, sum: Self, fuses: bool) -> Self {
                if fuses { self.mul_add(other, sum) } else { self * other + sum }
            }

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
            fn of_count(count: usize) -> Self {
                count as Self
            }

            #[inline(always)]
            fn times_plus(self, other: Self, sum: Self, _: bool) -> Self {
                self.wrapping_mul(other).wrapping_add(sum)
            }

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

        impl Integer for $integer {
            #[inline(always)]
            fn remainder(self, other: Self) -> Self {
                if other == 0 { 0 } else { self.wrapping_rem(other) }
            }

            #[inline(always)]
            fn power(self, exponent: Self) -> Self {
                if exponent < Self::ZERO && self.magnitude() != 1 {
                    return 0;
                }
                let mut bits = exponent as u64;
                let mut square = self;
                let mut product: Self = 1;
                while bits > 0 {
                    product = product.wrapping_mul(if bits & 1 == 1 { square } else { 1 });
                    square = square.wrapping_mul(square);
                    bits >>= 1;
                }
                product
            }

            #[inline(always)]
            fn shifted_left(self, count: Self) -> Self {
                if (0..Self::BITS as Self).contains(&count) { self.wrapping_shl(count as u32) } else { 0 }
            }

            #[inline(always)]
            fn shifted_right(self, count: Self) -> Self {
                let all_out = self.unbounded_shr(Self::BITS);
                if (0..Self::BITS as Self).contains(&count) { self.wrapping_shr(count as u32) } else { all_out }
            }
        }
    )*};
}
integers!(i8, i16, i32, i64, u8, u16, u32, u64);

/// The signed type of an unsigned one's size, for work in which the sign makes no difference. Each type that a loop is
/// compiled for adds to the time of a build.
pub fn signed(dtype: DType) -> DType {
    match dtype {
        DType::U8 => DType::I8,
        DType::U16 => DType::I16,
        DType::U32 => DType::I32,
        DType::U64 => DType::I64,
        other => other,
    }
}

/// Evaluates `$body` with `$number` naming the Rust type of an ordinary element type, or gives `None` for any other.
macro_rules! with_number {
    ($dtype:expr, $number:ident => $body:expr) => {
        with_number!($dtype, $number => $body, F32 f32, F64 f64, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64)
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

/// Evaluates `$body` with `$integer` naming the Rust type of an integer that fills its bytes, or gives `None` for any other.
macro_rules! with_integer {
    ($dtype:expr, $integer:ident => $body:expr) => {
        with_number!($dtype, $integer => $body, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64)
    };
}
pub(super) use with_integer;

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
