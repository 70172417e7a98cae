//! Pools: over fixed windows, over all of an image, and adaptive ones, whose windows follow from the result's size.

use oarlock_ir::{DType, Op, Overhang, Padding, Pool, PoolKind, Reduction, ValueId};

use super::convolution::{same_padding, window};
use crate::error::{Result, invalid, unsupported};
use crate::paddle::graph::Item;
use crate::paddle::node::{Node, sizes};
use crate::paddle::table::{Row, many, one};

/// A pool's own attributes, after those that place its windows. An adaptive or a global pool has no use for those.
macro_rules! pooled {
    ($more:literal) => {
        concat!(
            "kernel_size (an operand overrides it) strides (only for fixed windows) paddings (only for fixed windows) ",
            "ceil_mode (only for fixed windows) global_pooling ",
            $more
        )
    };
}
const POOL: &str = pooled!(
    "padding_algorithm=EXPLICIT|SAME|VALID (only for fixed windows) exclusive (only for averages of fixed windows) \
    data_format adaptive pooling_type=max|avg"
);
const NORM: &str = pooled!(
    "padding_algorithm=EXPLICIT|SAME|VALID exclusive (nothing is averaged) data_format adaptive=0 pooling_type=lp norm_type"
);
const WITH_INDEX: &str = pooled!("adaptive");
const FRACTIONAL: &str = "output_size kernel_size random_u return_mask (the results that are read decide)";
const UNPOOL: &str = "ksize (the result's size is given) strides (as ksize) padding (as ksize) data_format=NCHW";
const UNPOOL_3D: &str =
    "ksize (the result's size is given) strides (as ksize) paddings (as ksize) output_size data_format=NCDHW";

pub const ROWS: &[Row] = &[
    many("fractional_max_pool2d", FRACTIONAL, fractional),
    many("fractional_max_pool3d", FRACTIONAL, fractional),
    one("lp_pool2d", NORM, norm),
    many("max_pool2d_with_index", WITH_INDEX, with_index),
    many("max_pool3d_with_index", WITH_INDEX, with_index),
    one("pool2d", POOL, pool),
    one("pool3d", POOL, pool),
    one("unpool", UNPOOL, |node| unpool(node, node.vector_input(2)?)),
    one("unpool3d", UNPOOL_3D, |node| unpool(node, node.list(&node.ints("output_size")?))),
];

/// The size of the windows or, in an adaptive pool, of the result.
fn kernel_size(node: &Node, x: ValueId) -> Result<Vec<usize>> {
    let given = sizes(&if node.operand(1)?.is_some() { node.known_ints(1)? } else { node.ints("kernel_size")? })?;
    match given.len() + 2 == node.known_rank(x)? && !given.contains(&0) {
        true if node.flag("global_pooling")? => Ok(vec![1; given.len()]),
        true => Ok(given),
        false => Err(invalid!("a window of {given:?} does not fit {}", node.ty(x))),
    }
}

fn is_adaptive(node: &Node) -> Result<bool> {
    Ok(node.flag("adaptive")? || node.flag("global_pooling")?)
}

/// Paddle's `ceil_mode` keeps a last window even if it starts in the padding, so it is only more padding at the end.
fn fixed(node: &Node, x: ValueId, kind: PoolKind) -> Result<ValueId> {
    let mut pool = Pool::new(kind, kernel_size(node, x)?);
    pool.window = window(node, pool.taps.len())?;
    let mut may_be_empty = false;
    match &mut pool.window.padding {
        _ if !node.flag("ceil_mode")? => {}
        Padding::Explicit(pads) => {
            pads.iter_mut().zip(&pool.window.strides).for_each(|([_, after], stride)| *after += stride - 1);
            may_be_empty = pads.iter().zip(&pool.taps).any(|([_, after], taps)| after >= taps);
        }
        // `SAME` leaves no partial window, unless there are gaps between windows.
        _ if pool.taps.iter().zip(&pool.window.strides).all(|(taps, stride)| taps >= stride) => {}
        _ => return Err(unsupported!("ceil_mode with the padding SAME, and a stride longer than the window")),
    }
    let y = node.apply(Op::Pool(Box::new(pool)), &[x])?;
    if may_be_empty && kind == PoolKind::Max && node.dtype(y).is_float() { node.max(y, f32::MIN) } else { Ok(y) }
}

fn pool(node: &Node) -> Result<ValueId> {
    let is_max = node.text("pooling_type")? == "max";
    node.with_channels_first(|x| match (is_adaptive(node)?, is_max) {
        (true, _) => adaptive(node, x, is_max),
        (false, true) => fixed(node, x, PoolKind::Max),
        (false, false) if node.flag("exclusive")? => fixed(node, x, PoolKind::Average),
        (false, false) => padded_average(node, x),
    })
}

/// The divisor counts padding, but at the end of an axis only as much as there is at its start.
fn padded_average(node: &Node, x: ValueId) -> Result<ValueId> {
    let taps = kernel_size(node, x)?;
    let window = window(node, taps.len())?;
    let is_even =
        matches!(&window.padding, Padding::Explicit(pads) if pads.iter().all(|[before, after]| before == after));
    if is_even && !node.flag("ceil_mode")? {
        let mut pool = Pool::new(PoolKind::PaddedAverage, taps);
        pool.window = window;
        pool.window.overhang = Overhang::Clipped;
        return node.apply(Op::Pool(Box::new(pool)), &[x]);
    }
    // This divides by the whole window, and each axis then corrects for the part that Paddle does not count.
    let mut y = fixed(node, x, PoolKind::PaddedAverage)?;
    for (axis, (&taps, &stride)) in taps.iter().zip(&window.strides).enumerate() {
        let number = axis as i64 + 2;
        let taps = taps as i64;
        let before = match &window.padding {
            Padding::Explicit(pads) => node.list(&[pads[axis][0] as i64]),
            _ => node.div(same_padding(node, x, axis, stride, node.list(&[taps]))?, 2_i64)?,
        };
        let end = node.add(node.dim(x, number)?, node.mul(before, 2_i64)?)?;
        let counted = node.min(node.sub(end, node.mul(node.positions(y, number)?, stride as i64)?)?, taps)?;
        y = node.mul(y, node.div(taps, node.cast(counted, node.dtype(y))?)?)?;
    }
    Ok(y)
}

fn norm(node: &Node) -> Result<ValueId> {
    let p = node.float("norm_type")?;
    if !p.is_normal() || node.flag("global_pooling")? {
        return Err(unsupported!("a global pool, or norm_type = {p}"));
    }
    node.with_channels_first(|x| {
        let taps = kernel_size(node, x)?.into_iter().map(|taps| taps as f64).product::<f64>();
        node.pow(node.mul(fixed(node, node.pow(x, p)?, PoolKind::PaddedAverage)?, taps)?, p.recip())
    })
}

/// Windows along one axis that may differ in length.
struct Windows {
    /// `[windows, longest]`. A shorter window repeats its last position.
    positions: ValueId,
    /// Of the same shape: whether a position is not such a repeat.
    is_own: ValueId,
    /// `[windows, 1]`.
    lengths: ValueId,
}

impl Windows {
    /// From columns of starts and ends.
    fn new(node: &Node, starts: ValueId, ends: ValueId, longest: ValueId) -> Result<Self> {
        let reached = node.add(starts, node.iota(longest)?)?;
        let positions = node.min(reached, node.sub(ends, 1_i64)?)?;
        Ok(Self { positions, is_own: node.less(reached, ends)?, lengths: node.sub(ends, starts)? })
    }
}

fn windows(node: &Node, x: ValueId, axis: i64, count: i64) -> Result<Windows> {
    let length = node.dim(x, axis)?;
    let numbers = node.unsqueeze(node.iota(node.list(&[count]))?, &[1])?;
    let rounded_up = |total| node.div(node.add(total, count - 1)?, count);
    let starts = node.div(node.mul(numbers, length)?, count)?;
    let ends = rounded_up(node.mul(node.add(numbers, 1_i64)?, length)?)?;
    Windows::new(node, starts, ends, node.add(rounded_up(length)?, 1_i64)?)
}

fn adaptive(node: &Node, x: ValueId, is_max: bool) -> Result<ValueId> {
    let counts = kernel_size(node, x)?;
    let reduction = if is_max { Reduction::Max } else { Reduction::Mean };
    if counts.iter().all(|&count| count == 1) {
        return node.reduce(reduction, x, node.axes_from(x, 2)?, true);
    }
    let even = |(axis, &count): (usize, &usize)| {
        node.known_dim(x, axis + 2).filter(|&size| size > 0 && size % count == 0).map(|size| size / count)
    };
    if let Some(taps) = counts.iter().enumerate().map(even).collect::<Option<Vec<_>>>() {
        let mut pool = Pool::new(if is_max { PoolKind::Max } else { PoolKind::Average }, taps.clone());
        pool.window.strides = taps;
        return node.apply(Op::Pool(Box::new(pool)), &[x]);
    }
    counts.iter().enumerate().try_fold(x, |x, (spatial, &count)| {
        let axis = spatial as i64 + 2;
        let later = counts.len() - spatial - 1;
        if count == 1 {
            return node.reduce(reduction, x, node.list(&[axis]), true);
        }
        let Windows { positions, is_own, lengths } = windows(node, x, axis, count as i64)?;
        let gathered = node.gather(x, positions, axis)?;
        let inner = node.list(&[axis + 1]);
        if is_max {
            return node.reduce(Reduction::Max, gathered, inner, false);
        }
        let is_own = node.unsqueeze(is_own, &Vec::from_iter(2..2 + later as i64))?;
        let sums = node.reduce(Reduction::Sum, node.select(is_own, gathered, 0.0)?, inner, false)?;
        node.div(sums, node.cast(node.with_unit_axes(lengths, later)?, node.dtype(x))?)
    })
}

/// How many elements one channel of one image has.
fn plane(node: &Node, x: ValueId) -> Result<ValueId> {
    (3..node.known_rank(x)? as i64).try_fold(node.dim(x, 2)?, |size, axis| node.mul(size, node.dim(x, axis)?))
}

/// The largest elements, and the position of each within its own channel.
fn with_index(node: &Node) -> Result<Vec<Item>> {
    let x = node.input(0)?;
    let y = if is_adaptive(node)? { adaptive(node, x, true)? } else { fixed(node, x, PoolKind::Max)? };
    if !node.wants(1) {
        return Ok(vec![Item::Tensor(y)]);
    }
    let positions = if is_adaptive(node)? {
        let counts = kernel_size(node, x)?;
        largest(node, x, |spatial| windows(node, x, spatial as i64 + 2, counts[spatial] as i64))?[1]
    } else {
        node.modulo(fixed(node, x, PoolKind::ArgMax)?, plane(node, x)?)?
    };
    Ok(vec![Item::Tensor(y), Item::Tensor(node.cast(positions, DType::I32)?)])
}

/// Windows that start at multiples of a fractional stride, shifted by `random_u`. Without a `kernel_size` each ends
/// where the next starts.
fn fractional(node: &Node) -> Result<Vec<Item>> {
    let x = node.input(0)?;
    let counts = node.sizes("output_size")?;
    let taps = node.sizes("kernel_size")?;
    let shift = node.float("random_u")?;
    if shift == 0.0 {
        return Err(unsupported!("windows that are drawn anew in each run (give random_u)"));
    }
    if counts.len() + 2 != node.known_rank(x)? || taps.len() != counts.len() || counts.contains(&0) {
        return Err(invalid!("an output_size of {counts:?} does not fit {}", node.ty(x)));
    }
    let float = |x| node.cast(x, DType::F32);
    let whole = |x| node.cast(x, DType::I64);
    let [y, positions] = largest(node, x, |spatial| {
        let length = node.dim(x, spatial as i64 + 2)?;
        let count = counts[spatial] as i64;
        let taps = taps[spatial] as i64;
        let stride = node.div(float(node.sub(length, taps)?)?, (count - taps.min(1)).max(1))?;
        let base = node.div(length, count)?;
        let mut shift = node.scalar(DType::F32, shift)?;
        if taps == 0 {
            // The most that keeps the first and the last window near the length of the others.
            let first = node.sub(node.div(float(node.add(base, 2_i64)?)?, stride)?, 1.0)?;
            let last = node.sub(node.div(float(node.sub(node.add(length, 1_i64)?, base)?)?, stride)?, count - 1)?;
            shift = node.mul(shift, node.min(first, last)?)?;
        }
        let start = |numbers| {
            let shifted = node.mul(node.add(float(numbers)?, shift)?, stride)?;
            node.sub(whole(shifted)?, whole(node.mul(shift, stride)?)?)
        };
        let numbers = node.unsqueeze(node.iota(node.list(&[count]))?, &[1])?;
        let (ends, longest) = match taps {
            0 => (start(node.add(numbers, 1_i64)?)?, node.add(base, 2_i64)?),
            _ => (node.add(start(numbers)?, taps)?, node.min(length, taps)?),
        };
        Windows::new(node, start(numbers)?, node.min(ends, length)?, longest)
    })?;
    Ok(vec![Item::Tensor(y), Item::Tensor(node.cast(positions, DType::I32)?)])
}

/// The largest element of each window and its position, given the windows of each spatial axis. Inner axes go first, so
/// that of equal elements the first in row-major order is found.
fn largest(node: &Node, mut x: ValueId, windows: impl Fn(usize) -> Result<Windows>) -> Result<[ValueId; 2]> {
    let numbered = node.reshape(node.iota(plane(node, x)?)?, node.dims(x, 2, i64::MAX)?)?;
    let mut found = node.expand(numbered, node.shape(x)?)?;
    for spatial in (0..node.known_rank(x)? - 2).rev() {
        let axis = spatial as i64 + 2;
        let positions = windows(spatial)?.positions;
        let op = Op::ArgReduce { axis: axis + 1, largest: true, keep_axis: true, last: false };
        let best = node.apply(op, &[node.gather(x, positions, axis)?])?;
        let pick = |from| {
            let picked =
                node.apply(Op::GatherElements { axis: axis + 1 }, &[node.gather(from, positions, axis)?, best])?;
            node.squeeze(picked, &[axis + 1])
        };
        x = pick(x)?;
        found = pick(found)?;
    }
    Ok([x, found])
}

/// Puts the elements back at the positions that a pool gave, among zeros.
fn unpool(node: &Node, shape: ValueId) -> Result<ValueId> {
    let x = node.input(0)?;
    let sizes = node.slice(shape, 0, 2 - node.known_rank(x)? as i64, i64::MAX)?;
    let shape = node.concat(&[node.dims(x, 0, 2)?, sizes], 0)?;
    let flat = |x| node.apply(Op::Reshape { allow_zero: false }, &[x, node.list(&[0, 0, -1])]);
    let zeros = flat(node.expand(node.scalar(node.dtype(x), 0_i64)?, shape)?)?;
    let op = Op::ScatterElements { axis: 2, reduction: None };
    node.reshape(node.apply(op, &[zeros, flat(node.input(1)?)?, flat(x)?])?, shape)
}
