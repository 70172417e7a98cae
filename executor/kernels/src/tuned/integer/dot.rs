//! Tiles of 8-bit products, written once over an instruction that adds a few products into each 32-bit lane.
//!
//! Without VNNI both sides are widened to 16 bits, unless the weights are too small to saturate x86's 8-bit product.

use crate::Tier;
use crate::tuned::chain::Target;
use crate::tuned::simd::{prefetch, tiered};

/// The instructions that multiply. It is made only by `best`, so the processor has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Instructions {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// For weights so small that AVX2's 8-bit product cannot saturate.
    #[cfg(target_arch = "x86_64")]
    Avx2Narrow,
    /// The same two at twice the width, where AVX-512 comes without VNNI.
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx512Narrow,
    #[cfg(target_arch = "x86_64")]
    Vnni,
    #[cfg(test)]
    EmulatedVnni,
}

/// Some rows against one panel.
pub struct Strip {
    pub left: *const u8,
    pub row_bytes: usize,
    /// For each row, the factors of the two `column_terms`.
    pub row_terms: *const [i32; 2],
    pub right: *const u8,
    pub groups: usize,
    /// The columns' sums, and their zero points.
    pub column_terms: [*const i32; 2],
    pub target: Target,
    pub as_floats: bool,
}

impl Instructions {
    pub fn best(tier: Tier) -> Self {
        match tier {
            #[cfg(target_arch = "x86_64")]
            Tier::Avx512 if is_x86_feature_detected!("avx512vnni") => Self::Vnni,
            #[cfg(target_arch = "x86_64")]
            Tier::Avx512 => Self::Avx512,
            #[cfg(target_arch = "x86_64")]
            Tier::Avx2 => Self::Avx2,
            #[cfg(test)]
            Tier::Emulated => Self::EmulatedVnni,
            _ => Self::Portable,
        }
    }

    /// Faster instructions for weights that are all within this size, if there are any.
    pub fn for_small_weights(self) -> Option<(Self, u8)> {
        match self {
            // Two products of 255 and 64 add up to 32,640.
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Some((Self::Avx2Narrow, 64)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Some((Self::Avx512Narrow, 64)),
            _ => None,
        }
    }

    /// The lanes of a vector, and the vectors of a panel.
    pub fn tile(self) -> (usize, usize) {
        match self {
            Self::Portable => (4, 2),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 | Self::Avx2Narrow => (8, 2),
            #[cfg(any(test, target_arch = "x86_64"))]
            _ => (16, 4),
        }
    }

    /// The products that one instruction adds into a lane. A group of the left-hand side always takes four bytes.
    pub fn group(self) -> usize {
        match self {
            Self::Portable => 2,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 | Self::Avx512 => 2,
            #[cfg(any(test, target_arch = "x86_64"))]
            _ => 4,
        }
    }

    /// # Safety
    /// The strip's rows, panel and terms must be readable, and its target writable by this thread alone.
    pub unsafe fn multiply(self, strip: &Strip) {
        // SAFETY: passed on to the caller.
        unsafe {
            match self {
                Self::Portable => run_strip::<Plain<4, 2>, 4, 2>(strip),
                #[cfg(target_arch = "x86_64")]
                Self::Avx2 => x86::avx2::<false>(strip),
                #[cfg(target_arch = "x86_64")]
                Self::Avx2Narrow => x86::avx2::<true>(strip),
                #[cfg(target_arch = "x86_64")]
                Self::Avx512 => x86::avx512::<false>(strip),
                #[cfg(target_arch = "x86_64")]
                Self::Avx512Narrow => x86::avx512::<true>(strip),
                #[cfg(target_arch = "x86_64")]
                Self::Vnni => x86::vnni(strip),
                #[cfg(test)]
                Self::EmulatedVnni => run_strip::<Plain<16, 4>, 16, 4>(strip),
            }
        }
    }
}

tiered!(
    /// Copies a row, with `flip` XORed in, at the width that groups of this size want. Returns its sum.
    pub unsafe fn prepare_row(_s: S, group: usize, row: &[u8], flip: u8, to: &mut [u8]) -> i32 {
        let width = 4 / group;
        if width == 1 {
            to.iter_mut().zip(row).for_each(|(slot, &value)| *slot = value ^ flip);
        } else {
            to.as_chunks_mut::<2>()
                .0
                .iter_mut()
                .zip(row)
                .for_each(|(slot, &value)| *slot = u16::from(value ^ flip).to_ne_bytes());
        }
        to[width * row.len()..].fill(0);
        row.iter().fold(0_i32, |sum, &value| sum.wrapping_add((value ^ flip).into()))
    }
);

/// Vectors of `i32`. Every method needs the processor to have the instructions, and pointers to be readable.
trait Dot {
    type Sums: Copy;
    type Weights: Copy;
    const GROUP: usize;
    /// The most rows whose sums fit the registers: 5 or 6.
    const ROWS: usize = 6;

    unsafe fn zero() -> Self::Sums;
    unsafe fn load(weights: *const u8) -> Self::Weights;
    /// Adds the products of one group of a row with each lane's group of weights.
    unsafe fn add(sums: Self::Sums, left: *const u8, weights: Self::Weights) -> Self::Sums;
}

/// Plain loops, for the compiler to vectorise.
struct Plain<const LANES: usize, const GROUP: usize>;

impl<const LANES: usize, const GROUP: usize> Dot for Plain<LANES, GROUP> {
    type Sums = [i32; LANES];
    type Weights = [[i8; GROUP]; LANES];
    const GROUP: usize = GROUP;

    unsafe fn zero() -> Self::Sums {
        [0; LANES]
    }

    #[inline(always)]
    unsafe fn load(weights: *const u8) -> Self::Weights {
        // SAFETY: passed on to the caller.
        unsafe { weights.cast::<Self::Weights>().read() }
    }

    #[inline(always)]
    unsafe fn add(sums: Self::Sums, left: *const u8, weights: Self::Weights) -> Self::Sums {
        // SAFETY: passed on to the caller.
        let value = |index| unsafe {
            if GROUP == 4 { i32::from(*left.add(index)) } else { i32::from(*left.cast::<i16>().add(index)) }
        };
        std::array::from_fn(|lane| {
            (0..GROUP).fold(sums[lane], |sum, index| sum.wrapping_add(value(index) * i32::from(weights[lane][index])))
        })
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{Dot, Strip, run_strip};

    struct Avx2<const NARROW: bool>;

    impl<const NARROW: bool> Dot for Avx2<NARROW> {
        type Sums = __m256i;
        type Weights = __m256i;
        const GROUP: usize = if NARROW { 4 } else { 2 };
        const ROWS: usize = if NARROW { 5 } else { 6 };

        #[inline(always)]
        unsafe fn zero() -> __m256i {
            // SAFETY: passed on to the caller.
            unsafe { _mm256_setzero_si256() }
        }

        #[inline(always)]
        unsafe fn load(weights: *const u8) -> __m256i {
            // SAFETY: passed on to the caller.
            unsafe {
                if NARROW {
                    _mm256_loadu_si256(weights.cast())
                } else {
                    _mm256_cvtepi8_epi16(_mm_loadu_si128(weights.cast()))
                }
            }
        }

        #[inline(always)]
        unsafe fn add(sums: __m256i, left: *const u8, weights: __m256i) -> __m256i {
            // SAFETY: passed on to the caller.
            unsafe {
                let left = _mm256_set1_epi32(*left.cast());
                let (a, b) =
                    if NARROW { (_mm256_maddubs_epi16(left, weights), _mm256_set1_epi16(1)) } else { (left, weights) };
                _mm256_add_epi32(sums, _mm256_madd_epi16(a, b))
            }
        }
    }

    struct Avx512<const NARROW: bool>;

    impl<const NARROW: bool> Dot for Avx512<NARROW> {
        type Sums = __m512i;
        type Weights = __m512i;
        const GROUP: usize = if NARROW { 4 } else { 2 };

        #[inline(always)]
        unsafe fn zero() -> __m512i {
            // SAFETY: passed on to the caller.
            unsafe { _mm512_setzero_si512() }
        }

        #[inline(always)]
        unsafe fn load(weights: *const u8) -> __m512i {
            // SAFETY: passed on to the caller.
            unsafe {
                if NARROW {
                    _mm512_loadu_si512(weights.cast())
                } else {
                    _mm512_cvtepi8_epi16(_mm256_loadu_si256(weights.cast()))
                }
            }
        }

        #[inline(always)]
        unsafe fn add(sums: __m512i, left: *const u8, weights: __m512i) -> __m512i {
            // SAFETY: passed on to the caller.
            unsafe {
                let left = _mm512_set1_epi32(*left.cast());
                let (a, b) =
                    if NARROW { (_mm512_maddubs_epi16(left, weights), _mm512_set1_epi16(1)) } else { (left, weights) };
                _mm512_add_epi32(sums, _mm512_madd_epi16(a, b))
            }
        }
    }

    struct Vnni;

    impl Dot for Vnni {
        type Sums = __m512i;
        type Weights = __m512i;
        const GROUP: usize = 4;

        #[inline(always)]
        unsafe fn zero() -> __m512i {
            // SAFETY: passed on to the caller.
            unsafe { _mm512_setzero_si512() }
        }

        #[inline(always)]
        unsafe fn load(weights: *const u8) -> __m512i {
            // SAFETY: passed on to the caller.
            unsafe { _mm512_loadu_si512(weights.cast()) }
        }

        #[inline(always)]
        unsafe fn add(sums: __m512i, left: *const u8, weights: __m512i) -> __m512i {
            // SAFETY: passed on to the caller. The second operand is the unsigned one, and the sum wraps.
            unsafe { _mm512_dpbusd_epi32(sums, _mm512_set1_epi32(*left.cast()), weights) }
        }
    }

    #[target_feature(enable = "avx2")]
    pub unsafe fn avx2<const NARROW: bool>(strip: &Strip) {
        // SAFETY: passed on to the caller.
        unsafe { run_strip::<Avx2<NARROW>, 8, 2>(strip) }
    }

    #[target_feature(enable = "avx512f,avx512vl,avx512bw,avx512dq")]
    pub unsafe fn avx512<const NARROW: bool>(strip: &Strip) {
        // SAFETY: passed on to the caller.
        unsafe { run_strip::<Avx512<NARROW>, 16, 4>(strip) }
    }

    #[target_feature(enable = "avx512f,avx512vl,avx512bw,avx512dq,avx512vnni")]
    pub unsafe fn vnni(strip: &Strip) {
        // SAFETY: passed on to the caller.
        unsafe { run_strip::<Vnni, 16, 4>(strip) }
    }
}

#[inline(always)]
unsafe fn run_strip<D: Dot, const LANES: usize, const VECTORS: usize>(strip: &Strip) {
    let (rows, panel_bytes) = (strip.target.rows, strip.groups * D::GROUP * LANES * VECTORS);
    // Each tile fetches its share of the next panel.
    let share = panel_bytes.div_ceil(rows.div_ceil(D::ROWS));
    let (mut row, mut ahead) = (0, strip.right.wrapping_add(panel_bytes));
    while row < rows {
        let step = share.div_ceil(strip.groups).min(64);
        // SAFETY: the tile's rows are the strip's.
        row += unsafe {
            match rows - row {
                5 | 9.. if const { D::ROWS == 5 } => tile::<D, LANES, VECTORS, 5>(strip, row, ahead, step),
                6 | 9.. if const { D::ROWS == 6 } => tile::<D, LANES, VECTORS, 6>(strip, row, ahead, step),
                4.. => tile::<D, LANES, VECTORS, 4>(strip, row, ahead, step),
                2.. => tile::<D, LANES, VECTORS, 2>(strip, row, ahead, step),
                _ => tile::<D, LANES, VECTORS, 1>(strip, row, ahead, step),
            }
        };
        ahead = ahead.wrapping_add(share);
    }
}

/// Computes `ROWS` rows, and returns that number.
#[inline(always)]
unsafe fn tile<D: Dot, const LANES: usize, const VECTORS: usize, const ROWS: usize>(
    strip: &Strip,
    row: usize,
    mut ahead: *const u8,
    step: usize,
) -> usize {
    const { assert!(size_of::<D::Sums>() == 4 * LANES) };
    // SAFETY: as for `Instructions::multiply`.
    unsafe {
        let (mut sums, mut starts) = ([[D::zero(); VECTORS]; ROWS], [strip.left; ROWS]);
        for (index, start) in starts.iter_mut().enumerate() {
            // Opaque, or the compiler works each row's address out again on every step.
            *start = std::hint::black_box(start.add((row + index) * strip.row_bytes));
            prefetch::<true>(strip.target.start.wrapping_add((row + index) * strip.target.row_stride).cast());
        }
        for group in 0..strip.groups {
            prefetch::<false>(ahead);
            ahead = ahead.wrapping_add(step);
            let mut weights = [D::load(strip.right); VECTORS];
            for (vector, weight) in weights.iter_mut().enumerate() {
                *weight = D::load(strip.right.add((group * VECTORS + vector) * LANES * D::GROUP));
            }
            for (vectors, start) in sums.iter_mut().zip(starts) {
                for (sum, &weight) in vectors.iter_mut().zip(&weights) {
                    *sum = D::add(*sum, start.add(4 * group), weight);
                }
            }
        }
        let sums: [[[i32; LANES]; VECTORS]; ROWS] = std::mem::transmute_copy(&sums);
        let [totals, zeros] = strip.column_terms.map(|terms| terms.cast::<[[i32; LANES]; VECTORS]>().read());
        for (index, mut line) in sums.into_iter().enumerate() {
            let [by_total, by_zero] = *strip.row_terms.add(row + index);
            let line = line.as_flattened_mut();
            for ((value, total), zero) in line.iter_mut().zip(totals.as_flattened()).zip(zeros.as_flattened()) {
                let exact = value.wrapping_add(total.wrapping_mul(by_total)).wrapping_add(zero.wrapping_mul(by_zero));
                *value = if strip.as_floats { (exact as f32).to_bits().cast_signed() } else { exact };
            }
            let to = strip.target.start.add((row + index) * strip.target.row_stride).cast::<i32>();
            match strip.target.columns == line.len() {
                true => to.copy_from_nonoverlapping(line.as_ptr(), LANES * VECTORS),
                false => to.copy_from_nonoverlapping(line.as_ptr(), strip.target.columns),
            }
        }
    }
    ROWS
}
