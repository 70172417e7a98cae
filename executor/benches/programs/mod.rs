//! Layers that the benchmarks build their programs from.

use std::error::Error;

use oarlock_executor::ir::{BinaryOp, Builder, Constant, Normalize, Op, UnaryOp, ValueId};

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

const MATMUL: Op = Op::MatMul { epilogue: None };

pub fn layer(builder: &mut Builder, x: ValueId, width: usize, seed: usize) -> Result<ValueId> {
    let weights: Vec<f32> =
        (0..width * width).map(|index| ((index * 31 + seed * 17) % 23) as f32 / 88.0 - 0.125).collect();
    let weights = builder.constant(Constant::new(&[width, width], &weights)?);
    let product = builder.apply(MATMUL, &[x, weights])?;
    Ok(builder.unary(UnaryOp::Tanh, product)?)
}

/// One block of a transformer.
pub fn encoder_block(builder: &mut Builder, x: ValueId, width: usize) -> Result<ValueId> {
    let queries = layer(builder, x, width, 0)?;
    let keys = layer(builder, x, width, 1)?;
    let keys = builder.apply(Op::Transpose { permutation: Some(vec![0, 2, 1]) }, &[keys])?;
    let scores = builder.apply(MATMUL, &[queries, keys])?;
    let shares = builder.apply(Op::Softmax { axis: -1, log: false }, &[scores])?;
    let mixed = builder.apply(MATMUL, &[shares, x])?;
    let sum = builder.binary(BinaryOp::Add, mixed, x)?;
    Ok(builder.apply(Op::Normalize(Normalize::new(-1, 1e-5)), &[sum])?)
}
