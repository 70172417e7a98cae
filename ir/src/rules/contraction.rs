//! Rules of matrix products, and of the operations that slide a window.

use super::{
    Result, broadcast, require_bytes, require_dtype, require_float, require_integer, require_number, require_single,
    size_error, type_error, typed, unify,
};
use crate::geometry::Sweep;
use crate::types::{Dims, dims_text};
use crate::{CodeBits, Conv, DType, Dim, Fact, Padding, Pool, PoolKind, Type, Window};

fn product_dims(a: Option<&[Dim]>, b: Option<&[Dim]>) -> Result<Option<Dims>> {
    let Some(a) = a else { return Ok(None) };
    let Some(b) = b else { return Ok(None) };
    let mismatch = || size_error!("matrices of shapes {} and {} cannot be multiplied", dims_text(a), dims_text(b));
    let (a_batch, rows, a_depth) = match a {
        [] => return Err(mismatch()),
        [depth] => (&[][..], None, depth),
        [batch @ .., rows, depth] => (batch, Some(*rows), depth),
    };
    let (b_batch, b_depth, columns) = match b {
        [] => return Err(mismatch()),
        [depth] => (&[][..], depth, None),
        [batch @ .., depth, columns] => (batch, depth, Some(*columns)),
    };
    unify(*a_depth, *b_depth).ok_or_else(mismatch)?;
    let batch = broadcast(Some(a_batch), Some(b_batch)).map_err(|_| mismatch())?;
    Ok(batch.map(|batch| batch.into_iter().chain(rows).chain(columns).collect()))
}

/// Weights have the type of what they multiply, or are halves that multiply `f32`.
fn require_weights(weights: &Fact, x: &Fact) -> Result<()> {
    match (x.dtype(), weights.dtype()) {
        (DType::F32, DType::F16 | DType::BF16) => Ok(()),
        (dtype, _) => require_dtype(weights, dtype),
    }
}

pub fn matmul(a: &Fact, b: &Fact) -> Result<Type> {
    require_number(a)?;
    require_weights(b, a)?;
    Ok(typed(a.dtype(), product_dims(a.dims(), b.dims())?))
}

/// The sizes of a matrix that is given as codes, scales and zero points.
struct Coded {
    columns: Dim,
    runs: Dim,
    /// The codes in a run.
    run: Dim,
}

impl Coded {
    fn of(operands: &[&Fact], bits: CodeBits) -> Result<Self> {
        let [codes, scales, zeros] = [1, 2, 3].map(|position| operands[position]);
        require_dtype(codes, DType::U8)?;
        require_dtype(scales, DType::F32)?;
        require_dtype(zeros, DType::F32)?;
        let misfit = || {
            size_error!(
                "codes of {} do not fit scales of {} and zero points of {}",
                codes.ty(),
                scales.ty(),
                zeros.ty()
            )
        };
        let &[columns, runs, bytes] = codes.dims().unwrap_or(&[None; 3]) else { return Err(misfit()) };
        let is_per_run = |parameter: &Fact| match parameter.dims() {
            Some(&[rows, each]) => unify(rows, runs).is_some() && unify(each, columns).is_some(),
            other => other.is_none(),
        };
        if bytes == Some(0) || !is_per_run(scales) || !(is_per_run(zeros) || zeros.ty().rank() == Some(0)) {
            return Err(misfit());
        }
        Ok(Self { columns, runs, run: bytes.map(|bytes| bytes.saturating_mul(bits.per_byte())) })
    }
}

pub fn matmul_coded(operands: &[&Fact], bits: CodeBits) -> Result<Type> {
    let a = operands[0];
    require_dtype(a, DType::F32)?;
    let coded = Coded::of(operands, bits)?;
    if let Some(depth) = a.dims().and_then(|dims| *dims.last()?)
        && let Some((run, runs)) = coded.run.zip(coded.runs)
        && depth.div_ceil(run) != runs
    {
        return Err(size_error!("{}-bit weights of {} do not fit {}", bits.name(), operands[1].ty(), a.ty()));
    }
    Ok(typed(DType::F32, product_dims(a.dims(), Some(&[None, coded.columns]))?))
}

pub fn gather_coded(operands: &[&Fact], bits: CodeBits) -> Result<Type> {
    let indices = operands[0];
    require_integer(indices)?;
    let coded = Coded::of(operands, bits)?;
    let depth = coded.run.zip(coded.runs).map(|(run, runs)| run.saturating_mul(runs));
    Ok(typed(DType::F32, indices.dims().map(|dims| dims.iter().copied().chain([depth]).collect())))
}

pub fn matmul_integer(operands: &[&Fact]) -> Result<Type> {
    for (matrix, zero, summed_from_back) in [(operands[0], operands[2], 0), (operands[1], operands[3], 1)] {
        require_bytes(matrix)?;
        require_dtype(zero, matrix.dtype())?;
        let Some(dims) = matrix.dims() else { continue };
        let Some(points) = zero.dims() else { continue };
        let mut aligned = Dims::from(points);
        if summed_from_back == 0 && points.len() == 1 && dims.len() > 1 {
            aligned.push(Some(1));
        }
        let summed = if dims.len() > 1 { summed_from_back } else { 0 };
        let fits = |(from_back, (point, size)): (usize, (&Dim, &Dim))| {
            point.is_none_or(|point| point == 1 || (from_back != summed && size.is_none_or(|size| size == point)))
        };
        if aligned.len() > dims.len() || !aligned.iter().rev().zip(dims.iter().rev()).enumerate().all(fits) {
            return Err(size_error!(
                "zero points of shape {} do not fit a matrix of {}",
                dims_text(points),
                dims_text(dims)
            ));
        }
    }
    Ok(typed(DType::I32, product_dims(operands[0].dims(), operands[1].dims())?))
}

pub fn matmul_quantizing(operands: &[&Fact]) -> Result<Type> {
    let [a, b, a_zero, b_zero, a_scale] = [0, 1, 2, 3, 4].map(|position| operands[position]);
    require_dtype(a, DType::F32)?;
    require_dtype(a_scale, DType::F32)?;
    require_single(a_scale)?;
    require_single(a_zero)?;
    matmul_integer(&[&a.ty().with_dtype(a_zero.dtype()).into(), b, a_zero, b_zero])
}

/// The shape of the products of attention's queries and keys.
fn score_dims(operands: &[&Fact]) -> Result<Option<Dims>> {
    if let Some(flat) = operands[..3].iter().find(|operand| operand.ty().rank().is_some_and(|rank| rank < 2)) {
        return Err(size_error!("attention takes matrices, not {}", flat.ty()));
    }
    product_dims(operands[0].dims(), operands[1].dims())
}

pub fn attention(operands: &[&Fact]) -> Result<Type> {
    operands.iter().try_for_each(|operand| require_dtype(operand, DType::F32))?;
    let mut scores = score_dims(operands)?;
    if let Some(mask) = operands.get(3) {
        scores = broadcast(scores.as_deref(), mask.dims())?;
    }
    Ok(typed(DType::F32, product_dims(scores.as_deref(), operands[2].dims())?))
}

/// The shape of an operand that has `count` numbers for each query, with 1 in place of that count.
fn per_query(operand: &Fact, count: usize) -> Result<Option<Dims>> {
    match operand.dims() {
        None => Ok(None),
        Some([queries @ .., last]) if unify(*last, Some(count)).is_some() => {
            Ok(Some(queries.iter().copied().chain([Some(1)]).collect()))
        }
        Some(_) => Err(size_error!("an operand is {}, where a last axis of {count} is needed", operand.ty())),
    }
}

pub fn span_attention(operands: &[&Fact]) -> Result<Type> {
    const SPANS: usize = 3;
    for (position, operand) in operands.iter().enumerate() {
        match position {
            1 if matches!(operand.dtype(), DType::F16 | DType::BF16) => {}
            2 => require_dtype(operand, operands[1].dtype())?,
            SPANS => require_dtype(operand, DType::I64)?,
            _ => require_dtype(operand, DType::F32)?,
        }
    }
    let mut scores = broadcast(score_dims(operands)?.as_deref(), per_query(operands[SPANS], 2)?.as_deref())?;
    if let Some(mask) = operands.get(4) {
        scores = broadcast(scores.as_deref(), mask.dims())?;
    }
    if let Some(sinks) = operands.get(5) {
        scores = broadcast(scores.as_deref(), per_query(sinks, 1)?.as_deref())?;
    }
    Ok(typed(DType::F32, product_dims(scores.as_deref(), operands[2].dims())?))
}

pub fn determinant(x: &Fact) -> Result<Type> {
    require_dtype(x, DType::F64)?;
    match x.dims() {
        None => Ok(Type::unranked(DType::F64)),
        Some([batch @ .., rows, columns]) if unify(*rows, *columns).is_some() => {
            Ok(Type::new(DType::F64, batch.iter().copied()))
        }
        Some(dims) => Err(size_error!("it takes square matrices, and not a shape of {}", dims_text(dims))),
    }
}

pub fn rotate(operands: &[&Fact]) -> Result<Type> {
    operands.iter().try_for_each(|operand| require_dtype(operand, DType::F32))?;
    let [x, cosines, sines] = [0, 1, 2].map(|position| operands[position]);
    let misfit = || size_error!("tables of {} and {} cannot rotate {}", cosines.ty(), sines.ty(), x.ty());
    let Some(dims) = x.dims() else { return Ok(x.ty().clone()) };
    let (&width, rows) = dims.split_last().ok_or_else(misfit)?;
    let mut pairs = None;
    for table in [cosines, sines].into_iter().filter_map(Fact::dims) {
        let (&own_pairs, own_rows) = table.split_last().ok_or_else(misfit)?;
        pairs = unify(pairs, own_pairs).ok_or_else(misfit)?;
        let fits = |(&own, &row): (&Dim, &Dim)| own == Some(1) || unify(own, row).is_some();
        if own_rows.len() > rows.len() || !own_rows.iter().rev().zip(rows.iter().rev()).all(fits) {
            return Err(misfit());
        }
    }
    if pairs.zip(width).is_some_and(|(pairs, width)| pairs > width / 2) {
        return Err(misfit());
    }
    Ok(x.ty().clone())
}

/// Checks a window's attributes, and `lists` of one entry per spatial axis that may also be empty.
pub fn check_window(window: &Window, lists: &[&[usize]]) -> Result<()> {
    const LARGEST: usize = 1 << 30;
    let axes = window.strides.len();
    let pads = match &window.padding {
        Padding::Explicit(pads) => Some(pads),
        Padding::SameUpper | Padding::SameLower => None,
    };
    let valid = (1..=Type::MAX_RANK - 2).contains(&axes)
        && window.dilations.len() == axes
        && window.strides.iter().chain(&window.dilations).all(|step| (1..=LARGEST).contains(step))
        && pads.is_none_or(|pads| pads.len() == axes && pads.as_flattened().iter().all(|&pad| pad <= LARGEST))
        && lists.iter().all(|list| (list.is_empty() || list.len() == axes) && list.iter().all(|&size| size <= LARGEST));
    if valid {
        Ok(())
    } else {
        Err(type_error!("a window needs one stride, dilation, size and pair of pads, each in range, for each axis"))
    }
}

/// The axes of a batch of images, whichever layout it has.
struct Images {
    batch: Dim,
    channels: Dim,
    spatial: Dims,
}

impl Images {
    fn of(window: &Window, x: &Fact) -> Result<Self> {
        let axes = window.strides.len();
        match x.dims() {
            None => Ok(Self { batch: None, channels: None, spatial: smallvec::smallvec![None; axes] }),
            Some(dims) if dims.len() != axes + 2 => {
                Err(size_error!("shape {} is not a batch, channels and {axes} spatial axes", dims_text(dims)))
            }
            Some(dims) if window.channels_last => {
                Ok(Self { batch: dims[0], channels: dims[axes + 1], spatial: dims[1..=axes].into() })
            }
            Some(dims) => Ok(Self { batch: dims[0], channels: dims[1], spatial: dims[2..].into() }),
        }
    }

    fn into_type(self, window: &Window, dtype: DType) -> Type {
        let mut dims = self.spatial;
        dims.insert(if window.channels_last { dims.len() } else { 0 }, self.channels);
        dims.insert(0, self.batch);
        Type::new(dtype, dims)
    }
}

pub fn conv(conv: &Conv, x: &Fact, weights: &Fact) -> Result<Type> {
    require_float(x)?;
    require_weights(weights, x)?;
    convolved(conv, x, weights)
}

pub fn conv_integer(conv: &Conv, operands: &[&Fact]) -> Result<Type> {
    let [x, weights, x_zero, weights_zero] = [0, 1, 2, 3].map(|position| operands[position]);
    for (tensor, zero) in [(x, x_zero), (weights, weights_zero)] {
        require_bytes(tensor)?;
        require_dtype(zero, tensor.dtype())?;
    }
    if conv.transposition.is_some() {
        return Err(type_error!("a convolution of integers cannot be transposed"));
    }
    require_single(x_zero)?;
    let outputs = weights.dims().and_then(|dims| *dims.first()?);
    let fits = match weights_zero.dims() {
        None | Some([] | [Some(1)]) => true,
        Some(&[count]) => unify(count, outputs).is_some(),
        Some(_) => false,
    };
    if !fits {
        return Err(size_error!("zero points of {} do not fit weights of {}", weights_zero.ty(), weights.ty()));
    }
    Ok(convolved(conv, x, weights)?.with_dtype(DType::I32))
}

/// The shape of a convolution's result, with the element type of `x`.
fn convolved(conv: &Conv, x: &Fact, weights: &Fact) -> Result<Type> {
    match &conv.transposition {
        Some(extra) => check_window(&conv.window, &[&extra.output_padding, &extra.output_sizes])?,
        None => check_window(&conv.window, &[])?,
    }
    if conv.groups == 0 {
        return Err(type_error!("a convolution has at least one group"));
    }
    let mut images = Images::of(&conv.window, x)?;
    let mismatch = || {
        let weights = weights.ty().shape_text();
        let x = x.ty().shape_text();
        size_error!("weights of shape {weights} in {} groups do not fit an input of shape {x}", conv.groups)
    };
    let unknown = vec![None; images.spatial.len() + 2];
    let kernel = weights.dims().unwrap_or(&unknown);
    if kernel.len() != unknown.len() {
        return Err(mismatch());
    }
    let whole = kernel[0];
    let grouped = kernel[1].map(|size| size.saturating_mul(conv.groups));
    let (inputs, outputs) = if conv.transposition.is_some() { (whole, grouped) } else { (grouped, whole) };
    if unify(images.channels, inputs).is_none() || whole.is_some_and(|size| size % conv.groups != 0) {
        return Err(mismatch());
    }
    for (axis, dim) in images.spatial.iter_mut().enumerate() {
        let sweep = dim.zip(kernel[axis + 2]).map(|(size, taps)| Sweep::of_conv(conv, axis, size, taps));
        *dim = sweep.transpose()?.map(|sweep| sweep.output);
    }
    images.channels = outputs;
    Ok(images.into_type(&conv.window, x.dtype()))
}

pub fn pool(pool: &Pool, x: &Fact) -> Result<Type> {
    let gives_positions = pool.kind.gives_positions();
    if gives_positions || pool.kind == PoolKind::Max { require_number(x) } else { require_float(x) }?;
    check_window(&pool.window, &[&pool.taps])?;
    if pool.taps.is_empty() || pool.taps.contains(&0) || (gives_positions && pool.window.channels_last) {
        return Err(type_error!("a pool needs a window that is not empty, and channels first to give positions"));
    }
    let mut images = Images::of(&pool.window, x)?;
    for (axis, dim) in images.spatial.iter_mut().enumerate() {
        *dim = dim.map(|size| Sweep::of_pool(pool, axis, size)).transpose()?.map(|sweep| sweep.output);
    }
    Ok(images.into_type(&pool.window, if gives_positions { DType::I64 } else { x.dtype() }))
}
