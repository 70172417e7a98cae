//! Chooses the instructions that multiply bytes.
//!
//! Each of them adds a *group* of two or four products into every 32-bit lane. VNNI and Arm's dot products do that for four
//! bytes at once. Without VNNI, x86's product of bytes saturates at 16 bits. Then either both sides are *widened* to 16 bits
//! and taken in pairs, or the weights are *sorted* by how safe they are for that product: see [`Safety`](super::weights::Safety).

#[cfg(target_arch = "aarch64")]
use super::arm;
use super::tiles::{Plain, Strip, multiply_strip};
#[cfg(target_arch = "x86_64")]
use super::x86;
use crate::Machine;
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
use crate::machine::Features;

/// A group of the left-hand side fills one lane: with four bytes, or with two that are widened.
pub const GROUP_BYTES: usize = size_of::<i32>();
/// The depths that a tile takes in one step, which are a whole number of groups of either size.
pub const STEP: usize = 8;

/// A way to multiply. It is made only from a machine's features, so the processor can run it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Instructions {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2Widened,
    #[cfg(target_arch = "x86_64")]
    Avx2Sorted,
    #[cfg(target_arch = "x86_64")]
    Avx2Vnni,
    #[cfg(target_arch = "x86_64")]
    Avx512Widened,
    #[cfg(target_arch = "x86_64")]
    Avx512Sorted,
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni,
    #[cfg(target_arch = "aarch64")]
    ArmDot,
    /// The layout and tiles of AVX-512's VNNI in plain loops, so that any processor tests them.
    #[cfg(feature = "emulated")]
    EmulatedVnni,
}

/// The sizes that some instructions work in.
#[derive(Clone, Copy)]
pub struct Geometry {
    /// The 32-bit lanes of a vector.
    pub lanes: usize,
    /// The vectors of a full panel: four where there are 32 registers, and else two.
    pub vectors: usize,
    /// The products that one instruction adds into a lane.
    pub group: usize,
}

impl Geometry {
    /// The columns of a full panel.
    pub fn width(self) -> usize {
        self.lanes * self.vectors
    }
}

impl Instructions {
    /// The fastest for weights of which nothing is known.
    pub fn best(machine: &Machine) -> Self {
        match machine.features {
            #[cfg(feature = "emulated")]
            _ if machine.tier == crate::Tier::Emulated => Self::EmulatedVnni,
            #[cfg(target_arch = "x86_64")]
            features if features.contains(Features::AVX512 | Features::AVX512_VNNI) => Self::Avx512Vnni,
            #[cfg(target_arch = "x86_64")]
            features if features.contains(Features::AVX512) => Self::Avx512Widened,
            #[cfg(target_arch = "x86_64")]
            features if features.contains(Features::AVX2 | Features::AVX_VNNI) => Self::Avx2Vnni,
            #[cfg(target_arch = "x86_64")]
            features if features.contains(Features::AVX2) => Self::Avx2Widened,
            #[cfg(target_arch = "aarch64")]
            features if features.contains(Features::ARM_DOT) => Self::ArmDot,
            _ => Self::Portable,
        }
    }

    /// The instructions of the same width that take sorted weights, if there are any. They may be these.
    pub fn sorted(self) -> Option<Self> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx2Widened | Self::Avx2Sorted => Some(Self::Avx2Sorted),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Widened | Self::Avx512Sorted => Some(Self::Avx512Sorted),
            _ => None,
        }
    }

    pub fn geometry(self) -> Geometry {
        match self {
            Self::Portable => Geometry { lanes: 4, vectors: 2, group: 2 },
            #[cfg(target_arch = "x86_64")]
            Self::Avx2Widened => Geometry { lanes: 8, vectors: 2, group: 2 },
            #[cfg(target_arch = "x86_64")]
            Self::Avx2Sorted | Self::Avx2Vnni => Geometry { lanes: 8, vectors: 2, group: 4 },
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Widened => Geometry { lanes: 16, vectors: 4, group: 2 },
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Sorted | Self::Avx512Vnni => Geometry { lanes: 16, vectors: 4, group: 4 },
            #[cfg(target_arch = "aarch64")]
            Self::ArmDot => Geometry { lanes: 4, vectors: 4, group: 4 },
            #[cfg(feature = "emulated")]
            Self::EmulatedVnni => Geometry { lanes: 16, vectors: 4, group: 4 },
        }
    }

    /// Computes a strip.
    ///
    /// # Safety
    /// As [`multiply_strip`] demands, with operands that were packed for these instructions.
    pub unsafe fn multiply(self, strip: &Strip) {
        // SAFETY: the processor has these instructions, since they were chosen from its features, and each arm has the
        // geometry by which the operands were packed.
        unsafe {
            match self {
                Self::Portable => multiply_strip::<Plain<4, 2>, 6, 2>(strip),
                #[cfg(target_arch = "x86_64")]
                Self::Avx2Widened => x86::avx2::widened(strip),
                #[cfg(target_arch = "x86_64")]
                Self::Avx2Sorted => x86::avx2::sorted(strip),
                #[cfg(target_arch = "x86_64")]
                Self::Avx2Vnni => x86::avx2::vnni(strip),
                #[cfg(target_arch = "x86_64")]
                Self::Avx512Widened => x86::avx512::widened(strip),
                #[cfg(target_arch = "x86_64")]
                Self::Avx512Sorted => x86::avx512::sorted(strip),
                #[cfg(target_arch = "x86_64")]
                Self::Avx512Vnni => x86::avx512::vnni(strip),
                #[cfg(target_arch = "aarch64")]
                Self::ArmDot => arm::dot(strip),
                #[cfg(feature = "emulated")]
                Self::EmulatedVnni => multiply_strip::<Plain<16, 4>, 6, 4>(strip),
            }
        }
    }
}
