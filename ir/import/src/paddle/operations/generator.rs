//! Operations that make a tensor from attributes, a shape or chance.

use oarlock_ir::{Constant, DType, Distribution, Fact, Op, Scalar, Type, ValueId};

use crate::emit::resolve_axis;
use crate::error::{Result, invalid};
use crate::paddle::node::{Node, sizes};
use crate::paddle::table::{Row, one};

pub const ROWS: &[Row] = &[
    one("arange", "dtype", arange),
    one("assign_value", "shape dtype values", |node| literal(node, &node.sizes("shape")?, &node.numbers("values")?)),
    one("assign_value_", "shape dtype values", |node| {
        node.ignore(0);
        literal(node, &node.sizes("shape")?, &node.numbers("values")?)
    })
    .changing(0),
    one("empty", "dtype", |node| node.filled(node.result_dtype()?, 0_i64, node.vector_input(0)?)),
    one("empty_like", "dtype", |node| node.filled(node.result_dtype()?, 0_i64, node.shape(node.input(0)?)?)),
    one("eye", "dtype", |node| {
        let rows = node.iota(node.input(0)?)?;
        let columns = node.iota(node.input(1)?)?;
        node.cast(node.equal(node.unsqueeze(rows, &[1])?, columns)?, node.result_dtype()?)
    }),
    one("full", "shape value dtype", full),
    one("full_", "shape value dtype", |node| {
        node.ignore(0);
        full(node)
    })
    .changing(0),
    one("full_batch_size_like", "shape dtype value input_dim_idx output_dim_idx", full_for_batch),
    one("full_int_array", "value dtype", |node| {
        let values = node.numbers("value")?;
        literal(node, &[values.len()], &values)
    }),
    one("full_like", "dtype", |node| {
        node.expand(node.single_input(1, node.result_dtype()?)?, node.shape(node.input(0)?)?)
    }),
    one("full_with_tensor", "dtype", |node| {
        node.expand(node.single_input(0, node.result_dtype()?)?, node.vector_input(1)?)
    }),
    one("gaussian", "mean std seed dtype", |node| {
        node.add(node.mul(random(node, Distribution::Normal)?, node.float("std")?)?, node.float("mean")?)
    }),
    one("linspace", "dtype", linspace),
    one("uniform", "dtype seed", |node| {
        let low = node.single_input(1, node.result_dtype()?)?;
        let high = node.single_input(2, node.result_dtype()?)?;
        node.add(node.mul(random(node, Distribution::Uniform)?, node.sub(high, low)?)?, low)
    }),
];

/// A constant of the result's element type.
pub fn literal(node: &Node, shape: &[usize], values: &[Scalar]) -> Result<ValueId> {
    let dtype = node.result_dtype()?;
    if Type::fixed(dtype, shape).element_count() != Some(values.len()) {
        return Err(invalid!("it has {} values for the shape {shape:?}", values.len()));
    }
    Ok(node.constant(Constant::filled_by(dtype, shape, |bytes| {
        bytes.chunks_exact_mut(dtype.size()).zip(values).for_each(|(bytes, &value)| dtype.write(value, bytes));
        Ok(())
    })?))
}

fn full(node: &Node) -> Result<ValueId> {
    let shape = node.ints("shape")?;
    let value = node.number("value")?;
    let sizes = sizes(&shape)?;
    match Type::fixed(DType::Bool, &sizes).element_count() {
        Some(count) if count <= Fact::SMALL => literal(node, &sizes, &vec![value; count]),
        _ => node.expand(literal(node, &[], &[value])?, node.list(&shape)),
    }
}

fn arange(node: &Node) -> Result<ValueId> {
    let bounds = [node.input(0)?, node.input(1)?, node.input(2)?];
    let dtype = if bounds.iter().any(|&bound| node.dtype(bound).is_float()) { DType::F64 } else { DType::I64 };
    let bounds = (0..3).map(|position| node.single_input(position, dtype)).collect::<Result<Vec<_>>>()?;
    node.cast(node.apply(Op::Range, &bounds)?, node.result_dtype()?)
}

fn linspace(node: &Node) -> Result<ValueId> {
    let end = |position| node.single(node.cast(node.promoted(position)?, DType::F64)?);
    let start = end(0)?;
    let stop = end(1)?;
    let count = node.single_input(2, DType::I64)?;
    let gaps = node.cast(node.max(node.sub(count, 1_i64)?, 1_i64)?, DType::F64)?;
    let travelled = node.div(node.mul(node.cast(node.iota(count)?, DType::F64)?, node.sub(stop, start)?)?, gaps)?;
    node.cast(node.add(start, travelled)?, node.result_dtype()?)
}

fn random(node: &Node, distribution: Distribution) -> Result<ValueId> {
    node.cast(node.random(distribution, node.vector_input(0)?, node.int("seed")? as u32)?, node.result_dtype()?)
}

/// As [`full`], but one size is that of an axis of the operand.
fn full_for_batch(node: &Node) -> Result<ValueId> {
    let shape = node.ints("shape")?;
    let axis = resolve_axis(node.int("output_dim_idx")?, shape.len())?;
    let batch = node.dim(node.input(0)?, node.int("input_dim_idx")?)?;
    let shape = node.concat(&[node.list(&shape[..axis]), batch, node.list(&shape[axis + 1..])], 0)?;
    node.filled(node.result_dtype()?, node.number("value")?, shape)
}
