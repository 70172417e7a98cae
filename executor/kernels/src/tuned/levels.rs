//! Turns `f32` into the levels of a quantised tensor, and those back into `f32`.

use oarlock_ir::{DType, ZeroPoint};

use super::matrix::Matrix;
use super::simd::{MOST_LANES, Simd, tiered};

/// XORed into a byte, this turns `u8` into `i8` by taking 128 away, or `i8` into `u8` by adding it.
pub const SIGN_FLIP: u8 = 0x80;

/// What is XORed into a byte of this type to make it a `u8`, with all levels in the same order.
pub fn unsigned_flip(dtype: DType) -> u8 {
    if dtype == DType::I8 { SIGN_FLIP } else { 0 }
}

/// Reads bytes as `f32`, less a zero point.
///
/// The low bits of 2²³ count in ones, so with a byte in them it is 2²³ more than that byte. One XOR puts the byte there and
/// makes it unsigned, and one subtraction takes away both the 2²³ and the zero point.
#[derive(Clone, Copy, Debug)]
pub struct Numbers {
    carrier: f32,
    carried_zero: f32,
}

impl Numbers {
    /// For a zero point that is given as its byte.
    pub fn less_byte(dtype: DType, zero: u8) -> Self {
        const CARRIER: f32 = (1 << 23) as f32;
        let flip = unsigned_flip(dtype);
        Self {
            carrier: f32::from_bits(CARRIER.to_bits() | u32::from(flip)),
            carried_zero: CARRIER + f32::from(zero ^ flip),
        }
    }

    /// It is `None` unless the type is one of bytes, and the zero point is one of its levels.
    pub fn new(dtype: DType, zero: f32) -> Option<Self> {
        let level = ZeroPoint::new(dtype, zero as i64)?.level();
        (f32::from(level) == zero).then(|| Self::less_byte(dtype, level as u8))
    }

    /// # Safety
    /// A byte must be readable for each lane.
    #[inline(always)]
    pub unsafe fn load<S: Simd>(self, s: S, from: *const u8) -> S::Vector {
        // SAFETY: the caller vouches for the bytes.
        s.sub(s.xor(unsafe { s.load_bytes(from) }, s.splat(self.carrier)), s.splat(self.carried_zero))
    }
}

/// Rounds to the nearest whole number, adds a zero point, and saturates. NaN becomes the lowest level.
#[derive(Clone, Copy, Debug)]
pub struct Levels {
    /// The bounds of a number before it is rounded.
    low: f32,
    high: f32,
    /// The zero point, made unsigned.
    zero: u8,
    flip: u8,
}

/// A matrix of bytes that is written. Its rows are contiguous.
#[derive(Clone, Copy, Debug)]
pub struct ByteMatrix {
    pub start: *mut u8,
    pub row_stride: usize,
    pub rows: usize,
    pub columns: usize,
}

impl ByteMatrix {
    /// The address of an element.
    #[inline(always)]
    pub fn element(self, row: usize, column: usize) -> *mut u8 {
        self.start.wrapping_add(row * self.row_stride + column)
    }
}

impl Levels {
    pub fn new(zero_point: ZeroPoint) -> Self {
        let flip = unsigned_flip(zero_point.dtype());
        let zero = zero_point.level() as u8 ^ flip;
        Self { low: -f32::from(zero), high: f32::from(u8::MAX - zero), zero, flip }
    }

    /// These levels of a number that is first clamped between two others, which are not NaN.
    pub fn of_clamped(self, low: f32, high: f32) -> Self {
        Self { low: low.clamp(self.low, self.high), high: high.clamp(self.low, self.high), ..self }
    }

    /// Stores the first `count` levels of two vectors.
    ///
    /// # Safety
    /// `count` is at most the lanes of both, and that many bytes must be writable.
    #[inline(always)]
    pub unsafe fn store<S: Simd>(self, s: S, to: *mut u8, count: usize, mut pair: [S::Vector; 2]) {
        for x in &mut pair {
            *x = s.at_most(s.splat(self.high), s.at_least(s.splat(self.low), *x));
        }
        if count == 2 * S::LANES {
            // SAFETY: the caller lets us write a byte for every lane.
            return unsafe { s.store_levels(to, pair, self.zero, self.flip) };
        }
        let mut levels = [0; 2 * MOST_LANES];
        // SAFETY: the array has a byte for every lane.
        unsafe { s.store_levels(levels.as_mut_ptr(), pair, self.zero, self.flip) };
        let mut done = 0;
        for piece in [16, 8, 4, 2, 1] {
            if piece <= S::LANES && count & piece != 0 {
                // SAFETY: the pieces are the bits of `count`, so together they are that many bytes.
                unsafe { to.add(done).copy_from_nonoverlapping(levels.as_ptr().add(done), piece) };
                done += piece;
            }
        }
    }

    /// Stores the levels of `count` elements, which are at most two vectors' worth, each changed by `adjust`.
    ///
    /// # Safety
    /// That many elements must be readable, and as many bytes writable.
    #[inline(always)]
    pub unsafe fn convert<S: Simd>(
        self,
        s: S,
        from: *const f32,
        to: *mut u8,
        count: usize,
        adjust: impl Fn(S::Vector) -> S::Vector,
    ) {
        let first = count.min(S::LANES);
        // SAFETY: the two loads read `count` elements between them.
        let pair = unsafe { [s.load_some(from, first), s.load_some(from.add(first), count - first)] };
        // SAFETY: the caller lets us write `count` bytes.
        unsafe { self.store(s, to, count, [adjust(pair[0]), adjust(pair[1])]) }
    }
}

tiered!(
    /// Writes the levels of a matrix whose rows are contiguous.
    ///
    /// # Safety
    /// The source must be readable, and the target writable, at every row and column.
    pub unsafe fn write_levels(s: S, levels: Levels, source: Matrix, target: ByteMatrix) {
        let mut target = target;
        if source.row_stride == target.columns && target.row_stride == target.columns {
            target.columns *= target.rows;
            target.rows = 1;
        }
        let whole = target.columns - target.columns % (2 * S::LANES);
        for row in 0..target.rows {
            let from = source.at(row, 0).start;
            for column in (0..whole).step_by(2 * S::LANES) {
                // SAFETY: two whole vectors are left of the row.
                unsafe { levels.convert(s, from.add(column), target.element(row, column), 2 * S::LANES, |x| x) };
            }
            if whole < target.columns {
                // SAFETY: these are the row's last elements.
                unsafe {
                    levels.convert(s, from.add(whole), target.element(row, whole), target.columns - whole, |x| x)
                };
            }
        }
    }
);
