//! Chooses the instructions that multiply bytes.
//!
//! Each of them adds a *group* of two or four products into every 32-bit lane. VNNI does that for four bytes at once.
//! Without it, x86's 8-bit product saturates at 16 bits, so both sides are widened to 16 bits and taken in pairs, unless
//! the weights are too small to saturate it.

use super::tiles::{Plain, Tiles, multiply_strip};
#[cfg(target_arch = "x86_64")]
use super::x86;
use crate::Machine;
#[cfg(target_arch = "x86_64")]
use crate::machine::Features;

/// The most products in a group.
pub const MOST_GROUP: usize = 4;
/// A group of the left-hand side fills one lane: with four bytes, or with two that are widened.
pub const GROUP_BYTES: usize = size_of::<i32>();

/// A way to multiply. It is made only from a machine's features, so the processor can run it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Instructions {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx2SmallWeights,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx512SmallWeights,
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni,
    /// VNNI's layout and tiles in plain loops, so that any processor tests them.
    #[cfg(feature = "emulated")]
    EmulatedVnni,
}

impl Instructions {
    /// Two products of 255 and this add up to 32,640, which still fits 16 bits.
    pub const MOST_SMALL_WEIGHT: u8 = 64;

    /// The fastest that is exact for any weights.
    pub fn best(machine: &Machine) -> Self {
        match machine.features {
            #[cfg(feature = "emulated")]
            _ if machine.tier == crate::Tier::Emulated => Self::EmulatedVnni,
            #[cfg(target_arch = "x86_64")]
            features if features.contains(Features::AVX512 | Features::AVX512_VNNI) => Self::Avx512Vnni,
            #[cfg(target_arch = "x86_64")]
            features if features.contains(Features::AVX512) => Self::Avx512,
            #[cfg(target_arch = "x86_64")]
            features if features.contains(Features::AVX2) => Self::Avx2,
            _ => Self::Portable,
        }
    }

    /// Faster instructions for weights that are all within [`MOST_SMALL_WEIGHT`](Self::MOST_SMALL_WEIGHT), if any.
    pub fn for_small_weights(self) -> Option<Self> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Some(Self::Avx2SmallWeights),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Some(Self::Avx512SmallWeights),
            _ => None,
        }
    }

    /// The 32-bit lanes of a vector.
    pub fn lanes(self) -> usize {
        match self {
            Self::Portable => 4,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 | Self::Avx2SmallWeights => 8,
            #[cfg(any(feature = "emulated", target_arch = "x86_64"))]
            _ => 16,
        }
    }

    /// The columns of a panel: four vectors where there are AVX-512's 32 registers, and else two.
    pub fn panel_width(self) -> usize {
        let vectors = if self.lanes() == 16 { 4 } else { 2 };
        vectors * self.lanes()
    }

    /// The products that one instruction adds into a lane.
    pub fn group(self) -> usize {
        match self {
            Self::Portable => 2,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 | Self::Avx512 => 2,
            #[cfg(any(feature = "emulated", target_arch = "x86_64"))]
            _ => 4,
        }
    }

    /// Computes a strip.
    ///
    /// # Safety
    /// As [`multiply_strip`] demands, with operands that were packed for these instructions.
    pub unsafe fn multiply(self, tiles: &Tiles) {
        // SAFETY: the processor has these instructions, since they were chosen from its features, and each arm has the
        // lanes, vectors and group by which the operands were packed.
        unsafe {
            match self {
                Self::Portable => multiply_strip::<Plain<4, 2>, 4, 2>(tiles),
                #[cfg(target_arch = "x86_64")]
                Self::Avx2 => x86::avx2::<false>(tiles),
                #[cfg(target_arch = "x86_64")]
                Self::Avx2SmallWeights => x86::avx2::<true>(tiles),
                #[cfg(target_arch = "x86_64")]
                Self::Avx512 => x86::avx512::<false>(tiles),
                #[cfg(target_arch = "x86_64")]
                Self::Avx512SmallWeights => x86::avx512::<true>(tiles),
                #[cfg(target_arch = "x86_64")]
                Self::Avx512Vnni => x86::avx512_vnni(tiles),
                #[cfg(feature = "emulated")]
                Self::EmulatedVnni => multiply_strip::<Plain<16, 4>, 16, 4>(tiles),
            }
        }
    }
}
