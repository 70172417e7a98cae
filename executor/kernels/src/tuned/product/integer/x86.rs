//! The x86 instructions that multiply bytes.
//!
//! With `SMALL` weights, `maddubs` multiplies bytes and adds pairs into 16 bits, and `madd` with ones adds those pairs
//! into 32. Otherwise both sides have 16 bits, and `madd` alone multiplies and adds pairs.

use std::arch::x86_64::*;

use super::tiles::{Dot, TILE_ROWS, Tiles, multiply_strip};

struct Avx2<const SMALL: bool>;

impl<const SMALL: bool> Dot for Avx2<SMALL> {
    type Sums = __m256i;
    type Weights = __m256i;
    const GROUP: usize = if SMALL { 4 } else { 2 };
    // The vector of ones takes a register.
    const ROWS: usize = if SMALL { TILE_ROWS - 1 } else { TILE_ROWS };

    #[inline(always)]
    unsafe fn zero() -> __m256i {
        // SAFETY: the caller's processor has AVX2.
        unsafe { _mm256_setzero_si256() }
    }

    #[inline(always)]
    unsafe fn load(weights: *const u8) -> __m256i {
        // SAFETY: the caller's processor has AVX2, and eight groups are the 32 or 16 bytes that this reads.
        unsafe {
            if SMALL {
                _mm256_loadu_si256(weights.cast())
            } else {
                _mm256_cvtepi8_epi16(_mm_loadu_si128(weights.cast()))
            }
        }
    }

    #[inline(always)]
    unsafe fn add(sums: __m256i, left: *const u8, weights: __m256i) -> __m256i {
        // SAFETY: the caller's processor has AVX2, and a group is four aligned bytes.
        unsafe {
            let left = _mm256_set1_epi32(*left.cast());
            let products = if SMALL {
                _mm256_madd_epi16(_mm256_maddubs_epi16(left, weights), _mm256_set1_epi16(1))
            } else {
                _mm256_madd_epi16(left, weights)
            };
            _mm256_add_epi32(sums, products)
        }
    }
}

struct Avx512<const SMALL: bool>;

impl<const SMALL: bool> Dot for Avx512<SMALL> {
    type Sums = __m512i;
    type Weights = __m512i;
    const GROUP: usize = if SMALL { 4 } else { 2 };

    #[inline(always)]
    unsafe fn zero() -> __m512i {
        // SAFETY: the caller's processor has AVX-512.
        unsafe { _mm512_setzero_si512() }
    }

    #[inline(always)]
    unsafe fn load(weights: *const u8) -> __m512i {
        // SAFETY: the caller's processor has AVX-512, and sixteen groups are the 64 or 32 bytes that this reads.
        unsafe {
            if SMALL {
                _mm512_loadu_si512(weights.cast())
            } else {
                _mm512_cvtepi8_epi16(_mm256_loadu_si256(weights.cast()))
            }
        }
    }

    #[inline(always)]
    unsafe fn add(sums: __m512i, left: *const u8, weights: __m512i) -> __m512i {
        // SAFETY: the caller's processor has AVX-512, and a group is four aligned bytes.
        unsafe {
            let left = _mm512_set1_epi32(*left.cast());
            let products = if SMALL {
                _mm512_madd_epi16(_mm512_maddubs_epi16(left, weights), _mm512_set1_epi16(1))
            } else {
                _mm512_madd_epi16(left, weights)
            };
            _mm512_add_epi32(sums, products)
        }
    }
}

struct Avx512Vnni;

impl Dot for Avx512Vnni {
    type Sums = __m512i;
    type Weights = __m512i;
    const GROUP: usize = 4;

    #[inline(always)]
    unsafe fn zero() -> __m512i {
        // SAFETY: the caller's processor has AVX-512.
        unsafe { _mm512_setzero_si512() }
    }

    #[inline(always)]
    unsafe fn load(weights: *const u8) -> __m512i {
        // SAFETY: the caller's processor has AVX-512, and sixteen groups are the 64 bytes that this reads.
        unsafe { _mm512_loadu_si512(weights.cast()) }
    }

    /// The instruction's second operand is the unsigned one, and its sum wraps.
    #[inline(always)]
    unsafe fn add(sums: __m512i, left: *const u8, weights: __m512i) -> __m512i {
        // SAFETY: the caller's processor has VNNI, and a group is four aligned bytes.
        unsafe { _mm512_dpbusd_epi32(sums, _mm512_set1_epi32(*left.cast()), weights) }
    }
}

/// # Safety
/// As [`multiply_strip`] demands, on a processor with AVX2.
#[target_feature(enable = "avx2")]
pub unsafe fn avx2<const SMALL: bool>(tiles: &Tiles) {
    // SAFETY: this function's features are those of the instruction, and the caller vouches for the tiles.
    unsafe { multiply_strip::<Avx2<SMALL>, 8, 2>(tiles) }
}

/// # Safety
/// As [`multiply_strip`] demands, on a processor with AVX-512.
#[target_feature(enable = "avx512f,avx512vl,avx512bw,avx512dq")]
pub unsafe fn avx512<const SMALL: bool>(tiles: &Tiles) {
    // SAFETY: this function's features are those of the instruction, and the caller vouches for the tiles.
    unsafe { multiply_strip::<Avx512<SMALL>, 16, 4>(tiles) }
}

/// # Safety
/// As [`multiply_strip`] demands, on a processor with AVX-512 and its VNNI.
#[target_feature(enable = "avx512f,avx512vl,avx512bw,avx512dq,avx512vnni")]
pub unsafe fn avx512_vnni(tiles: &Tiles) {
    // SAFETY: this function's features are those of the instruction, and the caller vouches for the tiles.
    unsafe { multiply_strip::<Avx512Vnni, 16, 4>(tiles) }
}
