//! The operators of the domain `com.microsoft` that ONNX Runtime's optimiser and quantiser leave in models. They are
//! taken apart, and the passes join them again in their own way.

pub mod attention;
pub mod experts;
pub mod fused;
pub mod grouped;
pub mod hybrid;
pub mod packed;
pub mod quantized;
pub mod requantized;
pub mod rotary;
pub mod tensors;

pub const DOMAIN: &str = "com.microsoft";
