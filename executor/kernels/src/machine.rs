//! What the tuned kernels need to know of the processor.

use std::fmt;

use crate::Error;

/// The environment variable that hides some of the processor's features.
const ISA_VARIABLE: &str = "OARLOCK_ISA";

bitflags::bitflags! {
    /// Instructions that a processor may have. Each kind of kernel chooses among them by itself.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Features: u32 {
        /// AVX2, together with FMA and F16C.
        const AVX2 = 1;
        /// AVX-512 F, VL, BW and DQ, together with all of `AVX2`.
        const AVX512 = 1 << 1;
        /// AVX-512's dot products of bytes.
        const AVX512_VNNI = 1 << 2;
        /// Dot products of bytes in AVX2's vectors.
        const AVX_VNNI = 1 << 3;
        /// Arm's dot products of bytes.
        const ARM_DOT = 1 << 4;
    }
}

impl Features {
    /// The features of this processor.
    #[cfg(target_arch = "x86_64")]
    pub fn detect() -> Self {
        use std::arch::is_x86_feature_detected as has;
        let avx2 = has!("avx2") && has!("fma") && has!("f16c");
        let avx512 = avx2 && has!("avx512f") && has!("avx512vl") && has!("avx512bw") && has!("avx512dq");
        let mut features = Self::empty();
        features.set(Self::AVX2, avx2);
        features.set(Self::AVX512, avx512);
        features.set(Self::AVX512_VNNI, avx512 && has!("avx512vnni"));
        features.set(Self::AVX_VNNI, avx2 && has!("avxvnni"));
        features
    }

    /// The features of this processor.
    #[cfg(target_arch = "aarch64")]
    pub fn detect() -> Self {
        if std::arch::is_aarch64_feature_detected!("dotprod") { Self::ARM_DOT } else { Self::empty() }
    }

    /// The features of this processor.
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    pub fn detect() -> Self {
        Self::empty()
    }

    /// The features that a value of the variable `OARLOCK_ISA` leaves in use.
    pub fn allowed_by(setting: &str) -> Result<Self, Error> {
        match setting.trim().to_ascii_lowercase().as_str() {
            "portable" => Ok(Self::empty()),
            "avx2" => Ok(Self::AVX2),
            "avx512" | "" => Ok(Self::all()),
            _ => Err(Error(format!("{ISA_VARIABLE} is {setting:?}; use portable, avx2 or avx512"))),
        }
    }
}

/// The vectors of `f32` that kernels use. Code that is generic over vectors is compiled once for each tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tier {
    /// 128 bits: SSE2 on x86-64, NEON on Arm.
    Portable,
    /// 256 bits.
    Avx2,
    /// 512 bits.
    Avx512,
    /// The AVX-512 tier's widths and tiles on portable instructions, so that any processor tests them.
    #[cfg(feature = "emulated")]
    Emulated,
}

impl Tier {
    fn widest(features: Features) -> Self {
        if features.contains(Features::AVX512) {
            Self::Avx512
        } else if features.contains(Features::AVX2) {
            Self::Avx2
        } else {
            Self::Portable
        }
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The bytes of each core's data caches, by level.
#[derive(Clone, Copy, Debug)]
pub struct Caches {
    /// The first level's.
    pub first: usize,
    /// The second level's.
    pub second: usize,
}

impl Caches {
    /// What is assumed where the processor does not tell. Few of the last ten years' cores have less.
    pub const USUAL: Self = Self { first: 32 << 10, second: 512 << 10 };

    #[cfg(target_arch = "x86_64")]
    fn detect() -> Self {
        let mut caches = Self::USUAL;
        for cache in raw_cpuid::CpuId::new().get_cache_parameters().into_iter().flatten() {
            let lines = cache.associativity() * cache.physical_line_partitions() * cache.sets();
            // A virtual machine may report anything.
            let bytes = (lines * cache.coherency_line_size()).clamp(16 << 10, 4 << 20);
            match (cache.level(), cache.cache_type()) {
                (_, raw_cpuid::CacheType::Instruction) => {}
                (1, _) => caches.first = bytes,
                (2, _) => caches.second = bytes,
                _ => {}
            }
        }
        caches
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn detect() -> Self {
        Self::USUAL
    }
}

/// The processor that kernels are prepared for. Its fields are private, because kernels rely on them being true.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub(crate) features: Features,
    pub(crate) tier: Tier,
    pub(crate) threads: usize,
    pub(crate) caches: Caches,
}

impl Machine {
    /// This processor, used with up to `threads` threads and with the features that `OARLOCK_ISA` allows.
    pub fn detect(threads: usize) -> Result<Self, Error> {
        let setting = std::env::var_os(ISA_VARIABLE).unwrap_or_default();
        Ok(Self::new(Features::allowed_by(&setting.to_string_lossy())?, threads, Caches::detect()))
    }

    /// This processor, with those of its features that are `allowed`. The caches only set the sizes of blocks.
    pub fn new(allowed: Features, threads: usize, caches: Caches) -> Self {
        let features = Features::detect() & allowed;
        Self { features, tier: Tier::widest(features), threads: threads.max(1), caches }
    }

    /// This machine with the [emulated](Tier::Emulated) tier in place of its own.
    #[cfg(feature = "emulated")]
    #[must_use]
    pub fn emulated(self) -> Self {
        Self { tier: Tier::Emulated, ..self }
    }

    /// The features in use.
    pub fn features(&self) -> Features {
        self.features
    }

    /// The vectors in use.
    pub fn tier(&self) -> Tier {
        self.tier
    }

    /// The most threads that may run a kernel.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Into how many chunks to split `units` equal pieces of work that take about `nanoseconds` together.
    pub(crate) fn chunks(&self, units: usize, nanoseconds: usize) -> usize {
        /// Less than this is not worth the cache lines that handing it over moves.
        const LEAST_NANOSECONDS: usize = 3000;
        /// With a few chunks each, the others make up for a thread that starts late or runs slowly.
        const MOST_CHUNKS_A_THREAD: usize = 4;
        if self.threads == 1 {
            return 1;
        }
        let worthwhile = nanoseconds / LEAST_NANOSECONDS;
        let each = (worthwhile / self.threads).min(MOST_CHUNKS_A_THREAD);
        let wanted = if each > 0 { each * self.threads } else { worthwhile };
        wanted.min(units).max(1)
    }

    /// How many members of a team may take part in a loop of so many chunks.
    pub(crate) fn members(&self, chunks: usize) -> usize {
        if chunks > 1 { self.threads } else { 1 }
    }
}
