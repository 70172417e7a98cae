//! The x86 instructions that multiply bytes, at 256 and 512 bits.
//!
//! `madd` multiplies 16-bit numbers and adds pairs of the products into 32 bits. `maddubs` does the same from bytes into 16
//! bits, and saturates. A `madd` with ones then takes its sums on to 32 bits. VNNI's `dpbusd` does both at once, and wraps.
//! In each product of bytes, the first operand is the unsigned one.

/// Defines `widened`, `sorted` and `vnni` for one width. Each demands what `multiply_strip` does, and its own features.
macro_rules! for_width {
    (
        $module:ident: $vector:ty, $vectors:literal vectors, $features:literal, $vnni_features:literal;
        $splat:ident, $splat_16:ident, $widen:ident, $and:ident, $add_16:ident, $add_32:ident,
        $madd:ident, $maddubs:ident, $dpbusd:ident
    ) => {
        pub mod $module {
            use std::arch::x86_64::*;

            use crate::tuned::product::integer::instructions::GROUP_BYTES;
            use crate::tuned::product::integer::tiles::{Dot, Strip, multiply_strip};

            /// A group of a row, in every lane.
            ///
            /// # Safety
            /// The group must be readable, and the processor have this width.
            #[inline(always)]
            unsafe fn repeated(group: *const u8) -> $vector {
                // SAFETY: a group is four bytes.
                unsafe { $splat(group.cast::<i32>().read_unaligned()) }
            }

            /// Adds pairs of 16-bit numbers to the sums.
            ///
            /// # Safety
            /// The processor must have this width.
            #[inline(always)]
            unsafe fn add_halves(sums: $vector, halves: $vector) -> $vector {
                // SAFETY: the caller vouches for the processor.
                unsafe { $add_32(sums, $madd(halves, $splat_16(1))) }
            }

            struct Widened;

            impl Dot for Widened {
                type Sums = $vector;
                type Weights = $vector;
                const GROUP: usize = 2;

                #[inline(always)]
                unsafe fn load(weights: *const u8) -> $vector {
                    // SAFETY: the processor has this width, and a group for each lane is half a vector of bytes.
                    unsafe { $widen(std::ptr::read_unaligned(weights.cast())) }
                }

                #[inline(always)]
                unsafe fn add(sums: $vector, left: *const u8, weights: $vector) -> $vector {
                    // SAFETY: the caller vouches for the processor and the group.
                    unsafe { $add_32(sums, $madd(repeated(left), weights)) }
                }
            }

            struct Sorted;

            impl Dot for Sorted {
                type Sums = $vector;
                type Weights = $vector;
                const GROUP: usize = 4;
                const IS_SORTED: bool = true;

                #[inline(always)]
                unsafe fn load(weights: *const u8) -> $vector {
                    // SAFETY: a group for each lane is a vector of bytes.
                    unsafe { weights.cast::<$vector>().read_unaligned() }
                }

                /// With one weight of each pair masked out, a sum is a single product, which always fits.
                #[inline(always)]
                unsafe fn add(sums: $vector, left: *const u8, weights: $vector) -> $vector {
                    // SAFETY: the caller vouches for the processor and the group.
                    unsafe {
                        let sums = Self::add_pairs(sums, left, $and(weights, $splat_16(0xff)));
                        Self::add_pairs(sums, left, $and(weights, $splat_16(!0xff)))
                    }
                }

                #[inline(always)]
                unsafe fn add_pairs(sums: $vector, left: *const u8, weights: $vector) -> $vector {
                    // SAFETY: the caller vouches for the processor and the group.
                    unsafe { add_halves(sums, $maddubs(repeated(left), weights)) }
                }

                #[inline(always)]
                unsafe fn add_fours(sums: $vector, left: *const u8, weights: [$vector; 2]) -> $vector {
                    // SAFETY: the caller vouches for the processor and both groups.
                    unsafe {
                        let first = $maddubs(repeated(left), weights[0]);
                        let second = $maddubs(repeated(left.add(GROUP_BYTES)), weights[1]);
                        add_halves(sums, $add_16(first, second))
                    }
                }
            }

            struct Vnni;

            impl Dot for Vnni {
                type Sums = $vector;
                type Weights = $vector;
                const GROUP: usize = 4;

                #[inline(always)]
                unsafe fn load(weights: *const u8) -> $vector {
                    // SAFETY: a group for each lane is a vector of bytes.
                    unsafe { weights.cast::<$vector>().read_unaligned() }
                }

                #[inline(always)]
                unsafe fn add(sums: $vector, left: *const u8, weights: $vector) -> $vector {
                    // SAFETY: the caller vouches for the processor and the group.
                    unsafe { $dpbusd(sums, repeated(left), weights) }
                }
            }

            #[target_feature(enable = $features)]
            pub unsafe fn widened(strip: &Strip) {
                // SAFETY: this function's features are those of the instruction, and the caller vouches for the strip.
                unsafe { multiply_strip::<Widened, 6, $vectors>(strip) }
            }

            /// A step holds two groups of weights in registers, which leaves room for only three rows of sums.
            #[target_feature(enable = $features)]
            pub unsafe fn sorted(strip: &Strip) {
                // SAFETY: this function's features are those of the instruction, and the caller vouches for the strip.
                unsafe { multiply_strip::<Sorted, 3, $vectors>(strip) }
            }

            #[target_feature(enable = $vnni_features)]
            pub unsafe fn vnni(strip: &Strip) {
                // SAFETY: this function's features are those of the instruction, and the caller vouches for the strip.
                unsafe { multiply_strip::<Vnni, 6, $vectors>(strip) }
            }
        }
    };
}

for_width! {
    avx2: __m256i, 2 vectors, "avx2", "avx2,avxvnni";
    _mm256_set1_epi32, _mm256_set1_epi16, _mm256_cvtepi8_epi16, _mm256_and_si256, _mm256_add_epi16, _mm256_add_epi32,
    _mm256_madd_epi16, _mm256_maddubs_epi16, _mm256_dpbusd_avx_epi32
}

for_width! {
    avx512: __m512i, 4 vectors, "avx512f,avx512vl,avx512bw,avx512dq", "avx512f,avx512vl,avx512bw,avx512dq,avx512vnni";
    _mm512_set1_epi32, _mm512_set1_epi16, _mm512_cvtepi8_epi16, _mm512_and_si512, _mm512_add_epi16, _mm512_add_epi32,
    _mm512_madd_epi16, _mm512_maddubs_epi16, _mm512_dpbusd_epi32
}
