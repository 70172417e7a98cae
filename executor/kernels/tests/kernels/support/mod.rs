//! What the tests of the CPU's kernels and of CUDA's share: seeded operands, and the reference kernels' results for them.

pub mod awkward;
mod draw;
mod fenced;
mod run;
pub mod sampling;
pub mod sequences;
mod value;

pub use draw::{Draw, SPECIALS, for_seeds};
pub use fenced::Fenced;
pub use run::{add_epilogue, execute, expected, failure, prepared};
pub use value::{Value, ints};
