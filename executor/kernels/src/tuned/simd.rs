//! The vector operations that tuned kernels are written in, and the one place that dispatches on a tier.
//!
//! Code that is generic over [`Simd`] must be `#[inline(always)]`, closures included, all the way up to a function
//! that [`tiered!`] makes: only there may the compiler use the tier's instructions.

use oarlock_ir::DType;
use rten_simd::ops::{BitOps, FloatOps, IntOps, NumOps, ToFloat};
use rten_simd::{Isa, Simd as _};

use super::math::ROUNDER;
use crate::Tier;

/// What is done to every lane of a vector of `f32` alike.
pub trait Arithmetic: Copy {
    type Vector: Copy;

    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sqrt(self, x: Self::Vector) -> Self::Vector;
    /// `a * b + c`, rounded once where the tier can.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn xor(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The larger, and NaN if `x` is. Where only `bound` is NaN, it is either.
    fn at_least(self, bound: Self::Vector, x: Self::Vector) -> Self::Vector;
    /// The smaller, and NaN if `x` is. Where only `bound` is NaN, it is either.
    fn at_most(self, bound: Self::Vector, x: Self::Vector) -> Self::Vector;
    /// `yes` where `a < b`, else `no`.
    fn if_less(self, a: Self::Vector, b: Self::Vector, yes: Self::Vector, no: Self::Vector) -> Self::Vector;
    /// `yes` where `a == b`, else `no`.
    fn if_equal(self, a: Self::Vector, b: Self::Vector, yes: Self::Vector, no: Self::Vector) -> Self::Vector;
    /// Moves each lane's low bits into its exponent field.
    fn shift_into_exponent(self, x: Self::Vector) -> Self::Vector;
}

/// An instruction set's vectors.
pub trait Simd: Arithmetic {
    const LANES: usize;
    /// The vectors in a full row of a product's tile, which must stay in registers.
    const TILE_VECTORS: usize;

    /// # Safety
    /// A whole vector must be readable.
    unsafe fn load(self, from: *const f32) -> Self::Vector;
    /// The first `count` lanes, and zeros.
    ///
    /// # Safety
    /// `count` is at most `LANES`, and that many elements must be readable.
    unsafe fn load_first(self, from: *const f32, count: usize) -> Self::Vector;
    /// # Safety
    /// A whole vector must be writable.
    unsafe fn store(self, to: *mut f32, x: Self::Vector);
    /// # Safety
    /// `count` is at most `LANES`, and that many elements must be writable.
    unsafe fn store_first(self, to: *mut f32, count: usize, x: Self::Vector);

    /// `count` lanes, which may be all of them.
    ///
    /// # Safety
    /// As for `load_first`.
    #[inline(always)]
    unsafe fn load_some(self, from: *const f32, count: usize) -> Self::Vector {
        // SAFETY: either load reads the `count` elements that the caller vouches for.
        unsafe { if count == Self::LANES { self.load(from) } else { self.load_first(from, count) } }
    }

    /// # Safety
    /// As for `store_first`.
    #[inline(always)]
    unsafe fn store_some(self, to: *mut f32, count: usize, x: Self::Vector) {
        // SAFETY: either store writes the `count` elements that the caller vouches for.
        unsafe { if count == Self::LANES { self.store(to, x) } else { self.store_first(to, count, x) } }
    }

    /// # Safety
    /// `LANES` elements must be readable.
    #[inline(always)]
    unsafe fn load_f16(self, from: *const u16) -> Self::Vector {
        // SAFETY: this reads the `LANES` elements that the caller vouches for.
        unsafe { load_each(self, from, |bits| half::f16::from_bits(bits).to_f32()) }
    }

    /// # Safety
    /// `LANES` elements must be readable.
    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u16) -> Self::Vector {
        // SAFETY: this reads the `LANES` elements that the caller vouches for.
        unsafe { load_each(self, from, |bits| f32::from_bits(u32::from(bits) << 16)) }
    }

    /// The number that each lane's bits are as an `i32`.
    #[inline(always)]
    fn convert_integers(self, x: Self::Vector) -> Self::Vector {
        self.map(x, |lane| lane.to_bits() as i32 as f32)
    }

    /// Each lane, which holds a whole number that fits, as the bits of an `i32`.
    #[inline(always)]
    fn to_integers(self, x: Self::Vector) -> Self::Vector {
        self.map(x, |lane| f32::from_bits((lane as i32).cast_unsigned()))
    }

    /// A byte in the low bits of each lane, and zeros in the others.
    ///
    /// # Safety
    /// `LANES` bytes must be readable.
    #[inline(always)]
    unsafe fn load_bytes(self, from: *const u8) -> Self::Vector {
        // SAFETY: this reads the `LANES` bytes that the caller vouches for.
        unsafe { load_each(self, from, |byte| f32::from_bits(byte.into())) }
    }

    /// Stores each lane of two vectors as the byte `(round(x) + zero) ^ flip`, where that sum is from 0 to 255. For NaN, it
    /// counts as 0.
    ///
    /// # Safety
    /// A byte must be writable for each lane.
    #[inline(always)]
    unsafe fn store_levels(self, to: *mut u8, pair: [Self::Vector; 2], zero: u8, flip: u8) {
        // SAFETY: both demand the same.
        unsafe { store_each_level(self, to, pair, zero, flip) }
    }

    /// Moves the high 16 bits of each lane to the low ones.
    #[inline(always)]
    fn high_halves(self, x: Self::Vector) -> Self::Vector {
        self.map(x, |lane| f32::from_bits((lane.to_bits() as i32 >> 16) as u32))
    }

    /// The lanes, then zeros.
    #[inline(always)]
    fn lanes(self, x: Self::Vector) -> [f32; MOST_LANES] {
        let mut lanes = [0.0; MOST_LANES];
        // SAFETY: no vector is longer than the array.
        unsafe { self.store(lanes.as_mut_ptr(), x) };
        lanes
    }

    /// A scalar function on each lane. The compiler turns those that are one instruction back into vector code.
    #[inline(always)]
    fn map(self, x: Self::Vector, function: impl Fn(f32) -> f32) -> Self::Vector {
        let mut lanes = self.lanes(x);
        for lane in &mut lanes[..Self::LANES] {
            *lane = function(*lane);
        }
        // SAFETY: no vector is longer than the array.
        unsafe { self.load(lanes.as_ptr()) }
    }

    /// Combines the lanes pairwise, in a fixed order.
    #[inline(always)]
    fn fold(self, x: Self::Vector, combine: impl Fn(f32, f32) -> f32) -> f32 {
        let mut lanes = self.lanes(x);
        let mut half = Self::LANES / 2;
        while half > 0 {
            for lane in 0..half {
                lanes[lane] = combine(lanes[lane], lanes[lane + half]);
            }
            half /= 2;
        }
        lanes[0]
    }

    #[inline(always)]
    fn sum(self, x: Self::Vector) -> f32 {
        self.fold(x, |a, b| a + b)
    }

    /// The sum of each vector's lanes, in one fixed order for all four.
    #[inline(always)]
    fn sum_each(self, vectors: [Self::Vector; 4]) -> [f32; 4] {
        sum_singly(self, vectors)
    }

    /// `x` in the first `count` lanes, and `rest` in the others.
    #[inline(always)]
    fn keep_first(self, count: usize, x: Self::Vector, rest: Self::Vector) -> Self::Vector {
        static POSITIONS: [f32; MOST_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        // SAFETY: no vector is longer than the array.
        self.if_less(unsafe { self.load(POSITIONS.as_ptr()) }, self.splat(count as f32), x, rest)
    }
}

/// A 16-bit type of floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Half {
    F16,
    BF16,
}

impl Half {
    pub fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F16 => Some(Self::F16),
            DType::BF16 => Some(Self::BF16),
            _ => None,
        }
    }

    /// The bits of the nearest number of this type.
    pub fn narrow(self, value: f32) -> u16 {
        match self {
            Self::F16 => half::f16::from_f32(value).to_bits(),
            Self::BF16 => half::bf16::from_f32(value).to_bits(),
        }
    }

    pub fn widen(self, bits: u16) -> f32 {
        match self {
            Self::F16 => half::f16::from_bits(bits).to_f32(),
            Self::BF16 => half::bf16::from_bits(bits).to_f32(),
        }
    }

    /// # Safety
    /// `LANES` elements must be readable.
    #[inline(always)]
    pub unsafe fn load<S: Simd>(self, s: S, from: *const u16) -> S::Vector {
        // SAFETY: both read the `LANES` elements that the caller vouches for.
        unsafe { if self == Self::F16 { s.load_f16(from) } else { s.load_bf16(from) } }
    }
}

/// The most that any tier has of [`Simd::LANES`].
pub const MOST_LANES: usize = 16;
/// The most that any tier has of [`Simd::TILE_VECTORS`].
pub const MOST_TILE_VECTORS: usize = 4;
/// The size of a cache line.
pub const LINE_BYTES: usize = 64;
/// The `f32` in a cache line.
pub const LINE_FLOATS: usize = LINE_BYTES / size_of::<f32>();

/// # Safety
/// `LANES` elements must be readable.
#[inline(always)]
unsafe fn load_each<S: Simd, T: Copy>(s: S, from: *const T, widen: impl Fn(T) -> f32) -> S::Vector {
    let mut lanes = [0.0; MOST_LANES];
    // SAFETY: the caller vouches for `from`, and no vector is longer than the array.
    unsafe {
        for (index, lane) in lanes[..S::LANES].iter_mut().enumerate() {
            *lane = widen(*from.add(index));
        }
        s.load(lanes.as_ptr())
    }
}

#[inline(always)]
fn sum_singly<S: Simd>(s: S, [a, b, c, d]: [S::Vector; 4]) -> [f32; 4] {
    [s.sum(a), s.sum(b), s.sum(c), s.sum(d)]
}

/// [`Simd::store_levels`] in plain loops, which the compiler turns into vector code.
///
/// # Safety
/// A byte must be writable for each lane.
#[inline(always)]
unsafe fn store_each_level<S: Simd>(s: S, to: *mut u8, pair: [S::Vector; 2], zero: u8, flip: u8) {
    for (half, x) in pair.into_iter().enumerate() {
        let number = s.if_equal(x, x, x, s.splat(-f32::from(zero)));
        let rounded = s.lanes(s.add(number, s.splat(ROUNDER)));
        for (index, lane) in rounded[..S::LANES].iter().enumerate() {
            // SAFETY: this is the lane's own byte.
            unsafe { *to.add(half * S::LANES + index) = (lane.to_bits() as u8).wrapping_add(zero) ^ flip };
        }
    }
}

/// A tier on one of `rten_simd`'s instruction sets.
#[derive(Clone, Copy)]
pub struct Native<I>(pub I);

macro_rules! forward {
    ($($method:ident),*) => {$(
        #[inline(always)]
        fn $method(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
            self.0.f32().$method(a, b)
        }
    )*};
}

impl<I: Isa> Arithmetic for Native<I> {
    type Vector = I::F32;

    forward!(add, sub, mul, div, and, xor);

    #[inline(always)]
    fn splat(self, value: f32) -> I::F32 {
        self.0.f32().splat(value)
    }

    #[inline(always)]
    fn sqrt(self, x: I::F32) -> I::F32 {
        self.map(x, f32::sqrt)
    }

    #[inline(always)]
    fn mul_add(self, a: I::F32, b: I::F32, c: I::F32) -> I::F32 {
        self.0.f32().mul_add(a, b, c)
    }

    // The x86 instructions give their second operand if either is NaN, and NEON's give NaN. The generic tier's skip it.
    #[inline(always)]
    fn at_least(self, bound: I::F32, x: I::F32) -> I::F32 {
        if Self::IS_GENERIC { self.if_less(x, bound, bound, x) } else { self.0.f32().max(bound, x) }
    }

    #[inline(always)]
    fn at_most(self, bound: I::F32, x: I::F32) -> I::F32 {
        if Self::IS_GENERIC { self.if_less(bound, x, bound, x) } else { self.0.f32().min(bound, x) }
    }

    #[inline(always)]
    fn if_less(self, a: I::F32, b: I::F32, yes: I::F32, no: I::F32) -> I::F32 {
        self.0.f32().select(yes, no, self.0.f32().lt(a, b))
    }

    #[inline(always)]
    fn if_equal(self, a: I::F32, b: I::F32, yes: I::F32, no: I::F32) -> I::F32 {
        self.0.f32().select(yes, no, self.0.f32().eq(a, b))
    }

    #[inline(always)]
    fn shift_into_exponent(self, x: I::F32) -> I::F32 {
        self.0.i32().shift_left::<23>(x.reinterpret_cast()).reinterpret_cast()
    }
}

impl<I: Isa> Simd for Native<I> {
    const LANES: usize = size_of::<I::F32>() / 4;
    const TILE_VECTORS: usize = tile_vectors(Self::LANES);

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> I::F32 {
        // SAFETY: the caller vouches for a whole vector, and the load needs no alignment.
        unsafe { self.0.f32().load_ptr(from) }
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    unsafe fn load_f16(self, from: *const u16) -> I::F32 {
        use std::arch::x86_64::{_mm_loadu_si128, _mm256_cvtph_ps, _mm256_loadu_si256, _mm512_cvtph_ps};
        // SAFETY: the caller vouches for `from`. Each of the two tiers has its instruction, and vectors of that size.
        unsafe {
            match Self::LANES {
                8 => std::mem::transmute_copy(&_mm256_cvtph_ps(_mm_loadu_si128(from.cast()))),
                16 => std::mem::transmute_copy(&_mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))),
                _ => load_each(self, from, |bits| half::f16::from_bits(bits).to_f32()),
            }
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u16) -> I::F32 {
        use std::arch::x86_64::*;
        // SAFETY: the caller vouches for `from`. Each of the two tiers has its instructions, and vectors of that size.
        unsafe {
            match Self::LANES {
                8 => std::mem::transmute_copy(&_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(
                    from.cast(),
                )))),
                16 => std::mem::transmute_copy(&_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(
                    from.cast(),
                )))),
                _ => load_each(self, from, |bits| f32::from_bits(u32::from(bits) << 16)),
            }
        }
    }

    #[inline(always)]
    fn convert_integers(self, x: I::F32) -> I::F32 {
        self.0.i32().to_float(x.reinterpret_cast())
    }

    #[inline(always)]
    fn to_integers(self, x: I::F32) -> I::F32 {
        self.0.f32().to_int_trunc(x).reinterpret_cast()
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    unsafe fn load_bytes(self, from: *const u8) -> I::F32 {
        use std::arch::x86_64::{_mm_loadl_epi64, _mm_loadu_si128, _mm256_cvtepu8_epi32, _mm512_cvtepu8_epi32};
        // SAFETY: the caller vouches for `from`. Each of the two tiers has its instruction, and vectors of that size.
        unsafe {
            match Self::LANES {
                8 => std::mem::transmute_copy(&_mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()))),
                16 => std::mem::transmute_copy(&_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()))),
                _ => load_each(self, from, |byte| f32::from_bits(byte.into())),
            }
        }
    }

    /// AVX2 cannot cut lanes down to bytes, but its saturating packs do as well. NaN is converted to the least `i32`.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    unsafe fn store_levels(self, to: *mut u8, pair: [I::F32; 2], zero: u8, flip: u8) {
        use std::arch::x86_64::*;
        if Self::LANES != 8 {
            // SAFETY: both demand the same.
            return unsafe { store_each_level(self, to, pair, zero, flip) };
        }
        // SAFETY: eight lanes are AVX2's tier and its vectors, and the caller lets us write sixteen bytes.
        unsafe {
            let [first, second]: [__m256; 2] = std::mem::transmute_copy(&pair);
            let steps = _mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second));
            let levels = _mm256_add_epi16(steps, _mm256_set1_epi16(zero.into()));
            let bytes = _mm_packus_epi16(_mm256_castsi256_si128(levels), _mm256_extracti128_si256::<1>(levels));
            // The first pack worked on each half of the vectors by itself.
            let ordered = _mm_shuffle_epi32::<0b11_01_10_00>(bytes);
            _mm_storeu_si128(to.cast(), _mm_xor_si128(ordered, _mm_set1_epi8(flip.cast_signed())));
        }
    }

    /// The vectors are transposed as they are added, so that no step leaves lanes idle.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn sum_each(self, vectors: [I::F32; 4]) -> [f32; 4] {
        use std::arch::x86_64::*;
        if Self::LANES < 8 {
            return sum_singly(self, vectors);
        }
        // SAFETY: both wider tiers have AVX, and their vectors are one or two of its own.
        unsafe {
            let mut narrow = [_mm256_setzero_ps(); 4];
            for (narrow, vector) in narrow.iter_mut().zip(&vectors) {
                let halves = std::ptr::from_ref(vector).cast::<__m256>();
                *narrow = if Self::LANES == 8 { *halves } else { _mm256_add_ps(*halves, *halves.add(1)) };
            }
            let [a, b, c, d] = narrow;
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let all =
                _mm256_add_ps(_mm256_shuffle_ps::<0b01_00_01_00>(ab, cd), _mm256_shuffle_ps::<0b11_10_11_10>(ab, cd));
            std::mem::transmute(_mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all)))
        }
    }

    #[inline(always)]
    fn high_halves(self, x: I::F32) -> I::F32 {
        self.0.i32().shift_right::<16>(x.reinterpret_cast()).reinterpret_cast()
    }

    #[inline(always)]
    unsafe fn load_first(self, from: *const f32, count: usize) -> I::F32 {
        // SAFETY: a masked load touches only its first `count` lanes, for which the caller vouches.
        unsafe { self.0.f32().load_ptr_mask(from, self.first_lanes(count)) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, x: I::F32) {
        // SAFETY: the caller vouches for a whole vector, and the store needs no alignment.
        unsafe { self.0.f32().store_ptr(x, to) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize, x: I::F32) {
        if Self::LANES == 16 {
            // SAFETY: a masked store touches only its first `count` lanes, for which the caller vouches.
            return unsafe { self.0.f32().store_ptr_mask(x, to, self.first_lanes(count)) };
        }
        // AVX2's masked store takes AMD's processors dozens of cycles.
        let lanes = self.lanes(x);
        let mut done = 0;
        for piece in [8, 4, 2, 1] {
            if piece <= Self::LANES && count & piece != 0 {
                // SAFETY: the pieces are the bits of `count`, so together they are that many lanes.
                unsafe { to.add(done).copy_from_nonoverlapping(lanes.as_ptr().add(done), piece) };
                done += piece;
            }
        }
    }
}

impl<I: Isa> Native<I> {
    const IS_GENERIC: bool = Self::LANES == 4 && !cfg!(target_arch = "aarch64");

    #[inline(always)]
    fn first_lanes(self, count: usize) -> I::M32 {
        static POSITIONS: [i32; MOST_LANES] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
        let integers = self.0.i32();
        // SAFETY: no vector is longer than the array.
        integers.gt(integers.splat(count as i32), unsafe { integers.load_ptr(POSITIONS.as_ptr()) })
    }
}

/// Four vectors as one. A long calculation then has their steps side by side, and none waits for the one before it.
#[derive(Clone, Copy)]
pub struct Four<S>(pub S);

macro_rules! side_by_side {
    ($($method:ident($($argument:ident),*);)*) => {$(
        #[inline(always)]
        fn $method(self, $($argument: Self::Vector),*) -> Self::Vector {
            let s = self.0;
            [
                s.$method($($argument[0]),*),
                s.$method($($argument[1]),*),
                s.$method($($argument[2]),*),
                s.$method($($argument[3]),*),
            ]
        }
    )*};
}

impl<S: Arithmetic> Arithmetic for Four<S> {
    type Vector = [S::Vector; 4];

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        [self.0.splat(value); 4]
    }

    side_by_side! {
        add(a, b);
        sub(a, b);
        mul(a, b);
        div(a, b);
        sqrt(x);
        mul_add(a, b, c);
        and(a, b);
        xor(a, b);
        at_least(bound, x);
        at_most(bound, x);
        if_less(a, b, yes, no);
        if_equal(a, b, yes, no);
        shift_into_exponent(x);
    }
}

#[cfg(target_arch = "aarch64")]
pub type PortableIsa = rten_simd::isa::ArmNeonIsa;
#[cfg(not(target_arch = "aarch64"))]
pub type PortableIsa = rten_simd::isa::GenericIsa;

#[inline(always)]
pub fn portable() -> Native<PortableIsa> {
    Native(Option::from(PortableIsa::new()).expect("every processor has the portable tier"))
}

impl Tier {
    /// The tier's [`Simd::LANES`].
    #[inline]
    pub(crate) fn lanes(self) -> usize {
        match self {
            Self::Portable => 4,
            Self::Avx2 => 8,
            Self::Avx512 => 16,
            #[cfg(feature = "emulated")]
            Self::Emulated => 16,
        }
    }

    /// The tier's [`Simd::TILE_VECTORS`].
    #[inline]
    pub(crate) fn tile_vectors(self) -> usize {
        tile_vectors(self.lanes())
    }
}

/// AVX-512 and NEON have 32 registers, and the rest 16.
const fn tile_vectors(lanes: usize) -> usize {
    if lanes == 16 || cfg!(target_arch = "aarch64") { 4 } else { 2 }
}

/// Defines `unsafe fn name(tier, arguments..)`, whose body is compiled once for each tier with `$simd` as its token.
/// The tier must come from a [`Machine`](crate::Machine), and the body may rely on whatever the comment demands.
///
/// Call it with parentheses: rustfmt leaves what is in braces alone.
macro_rules! tiered {
    ($(#[$doc:meta])* $visibility:vis unsafe fn $name:ident $(<$(const $constant:ident: $kind:ty),*>)?
        ($simd:ident: $token:ident, $($argument:ident: $type:ty),* $(,)?) $(-> $output:ty)? $body:block) => {
        $(#[$doc])*
        #[inline]
        $visibility unsafe fn $name $(<$(const $constant: $kind),*>)? (
            tier: $crate::Tier,
            $($argument: $type),*
        ) $(-> $output)? {
            use $crate::tuned::simd;

            #[inline(always)]
            unsafe fn generic<$token: simd::Simd $($(, const $constant: $kind)*)?>(
                $simd: $token,
                $($argument: $type),*
            ) $(-> $output)? $body

            #[inline(never)]
            unsafe fn portable $(<$(const $constant: $kind),*>)? ($($argument: $type),*) $(-> $output)? {
                // SAFETY: this only instantiates the body, whose demands are this function's own.
                unsafe { generic::<_ $($(, $constant)*)?>(simd::portable(), $($argument),*) }
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma,f16c")]
            unsafe fn avx2 $(<$(const $constant: $kind),*>)? ($($argument: $type),*) $(-> $output)? {
                let isa = rten_simd::isa::Avx2Isa::new().expect("the tier was detected");
                // SAFETY: this only instantiates the body, whose demands are this function's own.
                unsafe { generic::<_ $($(, $constant)*)?>(simd::Native(isa), $($argument),*) }
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq")]
            unsafe fn avx512 $(<$(const $constant: $kind),*>)? ($($argument: $type),*) $(-> $output)? {
                let isa = rten_simd::isa::Avx512Isa::new().expect("the tier was detected");
                // SAFETY: this only instantiates the body, whose demands are this function's own.
                unsafe { generic::<_ $($(, $constant)*)?>(simd::Native(isa), $($argument),*) }
            }

            // SAFETY: a machine has only a tier that the processor can run, and each arm demands what this function does.
            unsafe {
                match tier {
                    #[cfg(target_arch = "x86_64")]
                    $crate::Tier::Avx2 => avx2 $(::<$($constant),*>)? ($($argument),*),
                    #[cfg(target_arch = "x86_64")]
                    $crate::Tier::Avx512 => avx512 $(::<$($constant),*>)? ($($argument),*),
                    #[cfg(feature = "emulated")]
                    $crate::Tier::Emulated => {
                        generic::<_ $($(, $constant)*)?>($crate::tuned::emulated::Emulated, $($argument),*)
                    }
                    _ => portable $(::<$($constant),*>)? ($($argument),*),
                }
            }
        }
    };
}
pub(crate) use tiered;

/// Asks for a line to be brought into the first-level cache. Any address will do.
#[inline(always)]
pub fn prefetch_near<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of every x86-64 processor.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Asks for a line to be brought into the second-level cache. Any address will do.
#[inline(always)]
pub fn prefetch_far<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of every x86-64 processor.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
