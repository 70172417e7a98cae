//! Every tuned kernel against its reference, on awkward sizes and strides, in every tier.

mod elementwise;
mod fourier;
mod harness;
mod integers;
mod products;
mod ranking;
mod reductions;
mod sampling;
mod trees;
mod typed;
mod windows;
