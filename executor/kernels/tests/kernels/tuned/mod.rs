//! Every tuned kernel against its reference, on awkward sizes and strides, in every tier.

mod elementwise;
mod harness;
mod products;
mod reductions;
mod windows;
