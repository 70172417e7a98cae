//! Every tuned kernel against its reference, on awkward sizes and strides, in every tier.

mod elementwise;
mod emulated;
mod harness;
mod products;
mod rows;
mod windows;

pub use emulated::Emulated;
