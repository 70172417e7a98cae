//! The x86 instructions that multiply codes by a row's steps, at 256 and 512 bits.
//!
//! `maddubs` adds pairs of products of bytes into 16 bits, where a whole group's products with nibbles fit: 16 × 15 × 127 is below
//! 2^15. A pair of products with whole bytes would not, so each of those is multiplied as its two nibbles. VNNI's `dpbusd` adds
//! four products into 32 bits. In both, the first operand is the unsigned one.

/// Defines `pairs` and `vnni` for one width. Each demands what `sum_strip` does, and its own features.
macro_rules! for_width {
    (
        $module:ident: $isa:ident, $vector:ty, $register:ident, $vectors:literal vectors, $features:literal, $vnni_features:literal;
        $splat:ident, $splat_16:ident, $and:ident, $shift_16:ident, $add_16:ident, $add_32:ident,
        $madd:ident, $maddubs:ident, $dpbusd:ident
    ) => {
        pub mod $module {
            use std::arch::x86_64::*;
            use std::mem::transmute;

            use rten_simd::isa::$isa;

            use crate::tuned::product::rounded::tiles::{Dot, Stage, Work, sum_strip};
            use crate::tuned::simd::{Arithmetic, Native};

            type S = Native<$isa>;
            type Vector = <S as Arithmetic>::Vector;

            #[inline(always)]
            fn integers(x: Vector) -> $vector {
                // SAFETY: both are one register, and any bits are valid for either.
                unsafe { transmute(x) }
            }

            #[inline(always)]
            fn floats(x: $vector) -> Vector {
                // SAFETY: both are one register, and any bits are valid for either.
                unsafe { transmute(x) }
            }

            /// Keeps a sum where it is written. The compiler would otherwise put all of a group's additions after its products, for
            /// which there are no registers.
            #[inline]
            #[target_feature(enable = $features)]
            fn pinned(mut x: $vector) -> $vector {
                // SAFETY: this is no instruction at all.
                unsafe { std::arch::asm!("/* {0} */", inout($register) x, options(nomem, nostack, preserves_flags)) };
                x
            }

            /// Four steps of a row, in every lane.
            ///
            /// # Safety
            /// They must be readable, and the processor have this width.
            #[inline(always)]
            unsafe fn repeated(steps: *const i8) -> $vector {
                // SAFETY: four steps are four bytes.
                unsafe { $splat(steps.cast::<i32>().read_unaligned()) }
            }

            struct Pairs;

            impl Dot<S> for Pairs {
                const BYTE_SHIFT: f32 = 0.0;

                #[inline(always)]
                unsafe fn nibbles(_: S, words: Vector, high: bool) -> Vector {
                    let words = integers(words);
                    // SAFETY: the caller vouches for the processor.
                    floats(unsafe { $and(if high { $shift_16::<4>(words) } else { words }, $splat_16(0x0f0f)) })
                }

                #[inline(always)]
                unsafe fn add_nibbles(_: S, partial: Vector, steps: *const i8, nibbles: Vector) -> Vector {
                    // SAFETY: the caller vouches for the processor and the steps.
                    floats(unsafe { pinned($add_16(integers(partial), $maddubs(integers(nibbles), repeated(steps)))) })
                }

                #[inline(always)]
                unsafe fn complete(partial: Vector) -> Vector {
                    // SAFETY: the caller vouches for the processor.
                    floats(unsafe { $madd(integers(partial), $splat_16(1)) })
                }

                #[inline(always)]
                unsafe fn add_bytes(s: S, sums: Vector, steps: *const i8, bytes: Vector) -> Vector {
                    // SAFETY: the caller vouches for the processor and the steps.
                    unsafe {
                        let low = $maddubs(integers(Self::nibbles(s, bytes, false)), repeated(steps));
                        let high = $maddubs(integers(Self::nibbles(s, bytes, true)), repeated(steps));
                        let products = $add_32($madd(low, $splat_16(1)), $madd(high, $splat_16(16)));
                        floats(pinned($add_32(integers(sums), products)))
                    }
                }
            }

            struct Vnni;

            impl Dot<S> for Vnni {
                const BYTE_SHIFT: f32 = 0.0;

                #[inline(always)]
                unsafe fn nibbles(s: S, words: Vector, high: bool) -> Vector {
                    // SAFETY: the caller vouches for the processor.
                    unsafe { Pairs::nibbles(s, words, high) }
                }

                #[inline(always)]
                unsafe fn add_nibbles(s: S, partial: Vector, steps: *const i8, nibbles: Vector) -> Vector {
                    // SAFETY: both demand the same.
                    unsafe { Self::add_bytes(s, partial, steps, nibbles) }
                }

                #[inline(always)]
                unsafe fn add_bytes(_: S, sums: Vector, steps: *const i8, bytes: Vector) -> Vector {
                    // SAFETY: the caller vouches for the processor and the steps.
                    floats(unsafe { $dpbusd(integers(sums), integers(bytes), repeated(steps)) })
                }
            }

            #[target_feature(enable = $features)]
            pub unsafe fn pairs<const IS_NIBBLES: bool>(work: &Work, stage: &mut Stage) {
                let s = Native($isa::new().expect("the tier was detected"));
                // SAFETY: this function's features are those of the instructions, and the caller vouches for the work.
                unsafe { sum_strip::<S, Pairs, IS_NIBBLES, $vectors>(s, work, stage) }
            }

            #[target_feature(enable = $vnni_features)]
            pub unsafe fn vnni<const IS_NIBBLES: bool>(work: &Work, stage: &mut Stage) {
                let s = Native($isa::new().expect("the tier was detected"));
                // SAFETY: this function's features are those of the instructions, and the caller vouches for the work.
                unsafe { sum_strip::<S, Vnni, IS_NIBBLES, $vectors>(s, work, stage) }
            }
        }
    };
}

for_width! {
    avx2: Avx2Isa, __m256i, ymm_reg, 2 vectors, "avx2,fma,f16c", "avx2,fma,f16c,avxvnni";
    _mm256_set1_epi32, _mm256_set1_epi16, _mm256_and_si256, _mm256_srli_epi16, _mm256_add_epi16, _mm256_add_epi32,
    _mm256_madd_epi16, _mm256_maddubs_epi16, _mm256_dpbusd_avx_epi32
}

for_width! {
    avx512: Avx512Isa, __m512i, zmm_reg, 4 vectors, "avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq",
    "avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq,avx512vnni";
    _mm512_set1_epi32, _mm512_set1_epi16, _mm512_and_si512, _mm512_srli_epi16, _mm512_add_epi16, _mm512_add_epi32,
    _mm512_madd_epi16, _mm512_maddubs_epi16, _mm512_dpbusd_epi32
}
