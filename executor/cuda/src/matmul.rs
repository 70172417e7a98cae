//! Products of matrices: brought into a form that cuBLASLt takes, or else left to a plain kernel.

use oarlock_ir::{CodeBits, DType};
use oarlock_kernels::{Error, Fallback, Sizes};

use crate::blas::{self, Addends};
use crate::epilogue::Epilogue;
use crate::map;
use crate::plan::{Plan, Tensor};
use crate::source::{File, Source, total};

/// `y` is dense, and the epilogue does not enlarge it.
pub fn prepare(
    plan: &mut Plan<'_>,
    a: &Tensor,
    b: &Tensor,
    epilogue: Option<Epilogue<'_>>,
    y: &Tensor,
) -> Result<(), Error> {
    let [a, b] = of_one_type(plan, a, b)?;
    let a = if a.rank() == 1 { a.along([(1, 0)].into_iter().chain(a.axes())) } else { a };
    let b = if b.rank() == 1 { b.along(b.axes().chain([(1, 0)])) } else { b };
    let rows = a.shape[a.rank() - 2];
    let depth = a.shape[a.rank() - 1];
    let columns = b.shape[b.rank() - 1];
    let batch = &y.shape[..a.rank().max(b.rank()) - 2];
    let mut count = batch.iter().product::<usize>();
    let mut height = rows;
    let mut b = b.broadcast(&[batch, &[depth, columns]].concat());
    if b.strides[..batch.len()].iter().all(|&stride| stride == 0) {
        // Every product has the same right side, so the left sides are the rows of one.
        height *= count;
        count = 1;
        b = b.along(b.axes().skip(batch.len()));
    }
    let a = matrices(plan, &a.broadcast(&[batch, &[rows, depth]].concat()), [count, height, depth])?;
    let b = matrices(plan, &b, [count, depth, columns])?;
    multiply(plan, &a, &b, epilogue, y)
}

/// Prepares a product with coded weights, which each run decodes into scratch space, in 16 bits if what they multiply and the
/// result both have those.
pub fn prepare_coded(
    plan: &mut Plan<'_>,
    bits: CodeBits,
    inputs: &[Tensor],
    epilogue: Option<Epilogue<'_>>,
    y: &Tensor,
) -> Result<(), Error> {
    let [a, codes, scales, zeros] = [0, 1, 2, 3].map(|operand| &inputs[operand]);
    let [columns, runs, run_bytes] = [0, 1, 2].map(|axis| codes.shape[axis]);
    let depth = a.shape[a.rank() - 1];
    let weights = plan.temporary(if a.dtype == y.dtype { a.dtype } else { DType::F32 }, &[columns, depth])?;
    let source = (Source::new(File::Matmul, "decode").constant("BITS", 8 / bits.per_byte()).writes("y", &weights))
        .reads("codes", codes)
        .reads("scales", scales)
        .reads("zeros", zeros)
        .size("columns", columns)
        .size("depth", depth)
        .size("column_bytes", runs * run_bytes)
        .size("run", run_bytes * bits.per_byte())
        .truth("has_one_zero", zeros.rank() == 0);
    plan.for_each(weights.count(), source)?;
    prepare(plan, a, &weights.along(weights.axes().rev()), epilogue, y)
}

/// The two sides of a product, both in `f32` if their types differ.
pub fn of_one_type(plan: &mut Plan<'_>, a: &Tensor, b: &Tensor) -> Result<[Tensor; 2], Error> {
    if a.dtype == b.dtype { Ok([a.clone(), b.clone()]) } else { in_f32(plan, a, b) }
}

/// The two sides of a product, with a copy in `f32` in place of each that has 16 bits.
pub fn in_f32(plan: &mut Plan<'_>, a: &Tensor, b: &Tensor) -> Result<[Tensor; 2], Error> {
    if b.dtype.is_half() {
        plan.fallbacks.push(Fallback::WidenedWeights);
    }
    let mut widen = |side: &Tensor| match side.dtype {
        DType::F32 => Ok(side.clone()),
        _ => map::convert(plan, side, DType::F32),
    };
    Ok([widen(a)?, widen(b)?])
}

/// A tensor as a batch of matrices that cuBLASLt can read. They are copied if no strides will do.
pub fn matrices(plan: &mut Plan<'_>, tensor: &Tensor, shape: [usize; 3]) -> Result<Tensor, Error> {
    match tensor.reshaped(&shape).filter(|matrices| blas::storage(matrices).is_some()) {
        Some(matrices) => Ok(matrices),
        None => Ok(map::densify(plan, tensor)?.reshaped(&shape).expect("it is dense")),
    }
}

/// Multiplies two batches of [`matrices`] of one type into the dense `y`, of any shape, against which the epilogue broadcasts.
/// A result in 16 bits is rounded once, after its epilogue.
pub fn multiply(
    plan: &mut Plan<'_>,
    a: &Tensor,
    b: &Tensor,
    epilogue: Option<Epilogue<'_>>,
    y: &Tensor,
) -> Result<(), Error> {
    let shape = [a.shape[0], a.shape[1], b.shape[2]];
    let product = y.reshaped(&shape).expect("a result is dense");
    if let Some(addends) = epilogue.and_then(|epilogue| addends(epilogue, &product, y))
        && blas::multiply(plan, a, b, &addends, &product)?
    {
        return Ok(());
    }
    let is_staged = y.dtype.is_half() && (epilogue.is_some() || y.dtype != a.dtype);
    let bare = if is_staged { plan.temporary(DType::F32, &y.shape)? } else { y.clone() };
    let product = bare.reshaped(&shape).expect("it is dense");
    let count = shape[0];
    for first in (0..count).step_by(blas::MOST_BATCH) {
        let [a, b, product] = [a, b, &product].map(|whole| {
            let mut part = whole.clone().skip(first * whole.strides[0]);
            part.layout.shape[0] = blas::MOST_BATCH.min(count - first);
            part
        });
        if !blas::multiply(plan, &a, &b, &Addends::default(), &product)? {
            multiply_plainly(plan, &a, &b, &product)?;
        }
    }
    match epilogue {
        Some(epilogue) => epilogue.apply(plan, &bare, y),
        None if is_staged => map::copy(plan, &bare, y),
        None => Ok(()),
    }
}

fn multiply_plainly(plan: &mut Plan<'_>, a: &Tensor, b: &Tensor, y: &Tensor) -> Result<(), Error> {
    if a.count() > 0 {
        plan.fallbacks.push(Fallback::NaiveProduct);
    }
    let strides = [[a.strides[0], a.strides[1], 0], [b.strides[0], 0, b.strides[2]]];
    let source = Source::new(File::Matmul, "matmul").alias("Total", total(y.dtype));
    let source = source.reads("left", a).reads("right", b).writes("y", y).walk("walk", &y.shape, &strides);
    let source = source.size("left_step", a.strides[2]).size("right_step", b.strides[1]);
    plan.for_each(y.count(), source.size("depth", a.shape[2]))
}

/// The epilogue as a bias and a residual, if that is all it is. cuBLASLt's activations are left alone: its GELU is an
/// approximation, and its ReLU is not documented to keep a NaN.
fn addends(epilogue: Epilogue<'_>, product: &Tensor, y: &Tensor) -> Option<Addends> {
    if !epilogue.only_adds() || product.shape[0] != 1 {
        return None;
    }
    let mut addends = Addends::default();
    for operand in epilogue.operands {
        let operand = operand.broadcast(&y.shape).reshaped(&product.shape)?;
        let steps: Sizes = operand.broadcast_strides(3);
        if addends.bias.is_none() && steps[1] == 0 && (steps[2] == 1 || operand.shape[2] == 1) {
            addends.bias = Some(operand.along([(operand.shape[2], 1)]));
        } else if addends.residual.is_none() && operand.is_dense() && operand.dtype == y.dtype {
            addends.residual = Some(operand.address);
        } else {
            return None;
        }
    }
    Some(addends)
}
