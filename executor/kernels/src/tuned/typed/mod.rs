//! Element-wise work, casts, reductions, scans, gathers and scatters in every ordinary type.
//!
//! Arithmetic on `f32` has kernels that are written in vectors by hand. There are too many other pairs of an operation
//! and a type for that. So these are plain loops over slices, generic in the type and free of branches, which the compiler
//! turns into vector code. Rust never fuses or reorders arithmetic, so their bits are the same on every processor.

mod cast;
mod functions;
mod indexing;
mod lines;
mod map;
mod non_zero;
mod number;
mod reduce;
mod scan;
pub mod series;

use oarlock_ir::{Op, geometry};

pub use reduce::reduce_lines;

use crate::{Kernel, Machine, Request};

/// The kernel of an operation, unless only the reference kernel can do it.
pub fn prepare(machine: &Machine, request: &Request<'_>) -> Option<Box<dyn Kernel>> {
    let width = Width::new(machine.tier.lanes());
    let dtype = |operand: usize| request.operands[operand].layout.dtype;
    let first = request.operands.first()?.layout;
    if first.count() == 0 {
        return None;
    }
    let axis = |axis: i64| geometry::axis(axis, first.rank()).ok();
    let function = match *request.op {
        Op::Unary(op) => functions::unary(width, op, dtype(0)),
        Op::Binary(op) if dtype(0) == dtype(1) => functions::binary(width, op, dtype(0)),
        Op::Select => Some(functions::select(width, dtype(1))),
        Op::Cast(to) => cast::function(width, dtype(0), to),
        Op::ArgReduce { axis: given, largest, last, .. } => {
            return reduce::find_extremes(machine, first, axis(given)?, largest, last);
        }
        Op::CumSum { exclusive, reverse } => {
            let given = request.operands[1].fact.scalar()?.to_i64();
            return scan::prepare(machine, first, axis(given)?, scan::Direction { exclusive, reverse });
        }
        Op::GatherElements { axis: given } => return indexing::gather(machine, request, axis(given)?),
        Op::ScatterElements { axis: given, reduction } => {
            return indexing::scatter(machine, request, axis(given)?, reduction);
        }
        Op::NonZero => return non_zero::prepare(request),
        _ => None,
    };
    Some(map::prepare(machine, request, function?))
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
            has_avx2: lanes >= crate::Tier::Avx2.lanes() && std::arch::is_x86_feature_detected!("avx2"),
        }
    }

    /// Calls `body`. It gets the wider vectors only if it is `#[inline(always)]`, as is all that it calls.
    #[inline(always)]
    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        if self.has_avx2 {
            #[target_feature(enable = "avx2")]
            fn with_avx2<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
            // SAFETY: `new` found that the processor has AVX2.
            return unsafe { with_avx2(body) };
        }
        body()
    }
}
