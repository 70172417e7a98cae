//! Element-wise work, casts, reductions, scans, gathers, scatters, pools and products in every ordinary type.
//!
//! Arithmetic on `f32` has kernels that are written in vectors by hand. There are too many other pairs of an operation
//! and a type for that. So these are plain loops over slices, generic in the type and free of branches, which the compiler
//! turns into vector code. Rust never fuses or reorders arithmetic, so their bits are the same on every processor.
//! Only products ask for fused multiply-adds, where there are any.

mod cast;
mod doubles;
mod elimination;
mod functions;
mod indexing;
mod lines;
mod lookup;
mod map;
mod non_zero;
mod number;
pub mod pool;
mod pool_positions;
pub mod product;
mod range;
mod recipe;
mod reduce;
mod scan;
pub mod series;
mod slices;

use oarlock_ir::{DType, Op, geometry};
use smallvec::SmallVec;

pub use map::Source;
pub use recipe::Recipe;
pub use reduce::reduce_lines;

use super::Accepts;
use crate::{Kernel, Layout, Machine, Request};

/// The strides that [`prepare`] takes for an operand. Where it takes more than dense ones, it never leaves the operation to
/// the reference kernel.
pub fn accepts(op: &Op, operand: usize, dtypes: &[DType]) -> Accepts {
    match (op, operand) {
        (Op::MatMul { .. }, 1) if product::takes(dtypes[1]) => Accepts::Any,
        (Op::GatherElements { .. } | Op::ScatterElements { reduction: None, .. }, 1)
            if matches!(dtypes[1], DType::I32 | DType::I64) =>
        {
            Accepts::Any
        }
        _ => Accepts::Dense,
    }
}

/// The kernel of an operation, unless only the reference kernel can do it.
pub fn prepare(machine: &Machine, request: &Request<'_>) -> Option<Box<dyn Kernel>> {
    let first = request.operands.first()?.layout;
    let axis = |axis: i64| geometry::axis(axis, first.rank()).ok();
    match *request.op {
        Op::GatherElements { axis: given } => indexing::gather(machine, request, axis(given)?),
        Op::ScatterElements { axis: given, reduction } => indexing::scatter(machine, request, axis(given)?, reduction),
        _ if first.count() == 0 => None,
        Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast(_) => {
            let inputs: SmallVec<[&Layout; 3]> = request.operands.iter().map(|operand| operand.layout).collect();
            let mut recipe = Recipe::new(machine, &inputs);
            recipe.add(request.op, &[0, 1, 2].map(Source::Input)[..inputs.len()], &request.results[0])?;
            Some(recipe.prepare(&request.results[0]))
        }
        Op::ArgReduce { axis: given, largest, last, .. } => {
            reduce::find_extremes(machine, first, axis(given)?, largest, last)
        }
        Op::CumSum { exclusive, reverse } => {
            let given = request.operands[1].fact.scalar()?.to_i64();
            scan::prepare(machine, first, axis(given)?, scan::Direction { exclusive, reverse })
        }
        Op::Gather { axis: given } => slices::gather(machine, request, axis(given)?),
        Op::GatherNd { batch_axes } => slices::gather_nd(machine, request, batch_axes),
        Op::ScatterNd { reduction } => slices::scatter(machine, request, reduction),
        Op::Determinant | Op::Inverse => Some(elimination::prepare(machine, request)),
        Op::Lookup => lookup::prepare(machine, request),
        Op::Range => range::prepare(machine, request),
        Op::NonZero => non_zero::prepare(request),
        Op::MatMul { .. } => product::prepare(machine, request),
        Op::Pool(ref pool) if pool.kind.gives_positions() => pool_positions::prepare(machine, pool, first),
        Op::Pool(ref pool) => pool::prepare(machine, pool, first),
        _ if first.dtype != DType::F64 => None,
        Op::Softmax { axis: given, log } => doubles::softmax(machine, first, axis(given)?, log),
        Op::Normalize(ref normalize) => doubles::normalize(machine, first, normalize),
        _ => None,
    }
}

/// Which of its two compilations a loop runs: for the vectors that every processor has, or for AVX2's. A third, for
/// AVX-512, would lengthen the build, and most of these loops wait for memory.
#[derive(Clone, Copy)]
pub struct Width {
    #[cfg(target_arch = "x86_64")]
    has_avx2: bool,
}

impl Width {
    /// The widest that this processor has, and that is no wider than a tier with so many lanes.
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    pub fn new(lanes: usize) -> Self {
        Self {
            #[cfg(target_arch = "x86_64")]
            has_avx2: lanes >= crate::Tier::Avx2.lanes()
                && std::arch::is_x86_feature_detected!("avx2")
                && std::arch::is_x86_feature_detected!("fma"),
        }
    }

    /// Calls `body`. It gets the wider vectors only if it is `#[inline(always)]`, as is all that it calls.
    #[inline(always)]
    pub fn run<R>(self, body: impl FnOnce() -> R) -> R {
        self.run_fusing(
            #[inline(always)]
            |_| body(),
        )
    }

    /// Calls `body` as [`run`](Self::run) does, and tells it whether a fused multiply-add is one instruction there.
    #[inline(always)]
    fn run_fusing<R>(self, body: impl FnOnce(bool) -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        if self.has_avx2 {
            #[target_feature(enable = "avx2,fma")]
            fn with_avx2<R>(body: impl FnOnce(bool) -> R) -> R {
                body(true)
            }
            // SAFETY: `new` found that the processor has AVX2 and FMA.
            return unsafe { with_avx2(body) };
        }
        body(cfg!(target_arch = "aarch64"))
    }
}
