//! Convolutions and pools.

use oarlock_ir::{Conv, Op, Overhang, Padding, Pool, PoolKind, Reduction, Transposition, UnaryOp, ValueId, Window};

use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, many, one};

macro_rules! windowed {
    ($more:literal) => {
        concat!("auto_pad=NOTSET|SAME_UPPER|SAME_LOWER|VALID| kernel_shape pads strides ", $more)
    };
}

pub const CONV: &str = windowed!("dilations group");

pub const OPERATORS: &[Operator] = &[
    one("AveragePool", 1, windowed!("count_include_pad@7.. ceil_mode@10.. dilations@19.."), |node| {
        average_pool(node, node.input(0)?)
    }),
    one("Conv", 1, CONV, |node| conv(node, None)),
    one("ConvTranspose", 1, windowed!("dilations group output_padding output_shape"), conv_transpose),
    one("GlobalAveragePool", 1, "", |node| global_pool(node, Reduction::Mean, node.input(0)?)),
    one("GlobalLpPool", 1, "p", |node| norm(node, |powers| global_pool(node, Reduction::Sum, powers))),
    one("GlobalMaxPool", 1, "", |node| global_pool(node, Reduction::Max, node.input(0)?)),
    one("LpPool", 1, windowed!("p ceil_mode@18.. dilations@18.."), |node| norm(node, |powers| sum_pool(node, powers))),
    many("MaxPool", 1, windowed!("storage_order@8..=0|1 ceil_mode@10.. dilations@10.."), max_pool),
];

/// A list with an entry for each axis. Some exporters write an empty one for the default.
fn per_axis(node: &Node, name: &str) -> Result<Option<Vec<usize>>> {
    Ok(node.sizes(name)?.filter(|list| !list.is_empty()))
}

pub fn window(node: &Node, axes: usize) -> Result<Window> {
    let mut window = Window::new(axes);
    window.strides = per_axis(node, "strides")?.unwrap_or(window.strides);
    window.dilations = per_axis(node, "dilations")?.unwrap_or(window.dilations);
    let pads = per_axis(node, "pads")?.unwrap_or_else(|| vec![0; 2 * axes]);
    if pads.len() != 2 * axes || window.strides.len() != axes {
        return Err(invalid!(
            "it has {} pads and {} strides for {axes} spatial axes",
            pads.len(),
            window.strides.len()
        ));
    }
    window.padding = match node.text("auto_pad")? {
        None | Some("NOTSET" | "") => {
            Padding::Explicit((0..axes).map(|axis| [pads[axis], pads[axes + axis]]).collect())
        }
        // The specification forbids pads beside a rule. ONNX Runtime's pools take them, and follow the rule.
        Some("SAME_UPPER") => Padding::SameUpper,
        Some("SAME_LOWER") => Padding::SameLower,
        Some(_) => window.padding,
    };
    Ok(window)
}

/// The forward convolution that the node's attributes describe.
pub fn describe_conv(node: &Node, x: ValueId, weights: ValueId) -> Result<Conv> {
    let taps = per_axis(node, "kernel_shape")?;
    let ty = node.ty(weights);
    let axes = match &taps {
        Some(taps) => taps.len(),
        None => node.known_rank(weights).or_else(|_| node.known_rank(x))?.saturating_sub(2),
    };
    if let (Some(taps), Some([_, _, actual @ ..])) = (&taps, ty.dims())
        && taps.iter().zip(actual).any(|(&taps, actual)| actual.is_some_and(|actual| actual != taps))
    {
        return Err(invalid!("its kernel_shape is {taps:?}, but its weights are {ty}"));
    }
    let mut conv = Conv::new(window(node, axes)?);
    conv.groups = node.size("group")?.unwrap_or(1);
    Ok(conv)
}

/// The node's convolution of `x`, without a bias.
pub fn convolve(node: &Node, x: ValueId, weights: ValueId, transposition: Option<Transposition>) -> Result<ValueId> {
    let mut conv = describe_conv(node, x, weights)?;
    let axes = conv.window.strides.len();
    conv.transposition = transposition;
    if let Some(transposition) = &mut conv.transposition
        && transposition.output_sizes.len() == axes + 2
    {
        // Some exporters write the batch and the channels too.
        transposition.output_sizes.drain(..2);
    }
    node.apply(Op::Conv(Box::new(conv)), &[x, weights])
}

pub fn conv(node: &Node, transposition: Option<Transposition>) -> Result<ValueId> {
    let y = convolve(node, node.input(0)?, node.input(1)?, transposition)?;
    node.optional(2).map_or(Ok(y), |bias| node.add(y, node.along(bias, y, 1)?))
}

fn conv_transpose(node: &Node) -> Result<ValueId> {
    let mut transposition = Transposition::default();
    transposition.output_padding = node.sizes("output_padding")?.unwrap_or_default();
    transposition.output_sizes = node.sizes("output_shape")?.unwrap_or_default();
    conv(node, Some(transposition))
}

fn describe_pool(node: &Node, kind: PoolKind) -> Result<Pool> {
    let mut pool = Pool::new(kind, node.required("kernel_shape", Node::sizes)?);
    pool.window = window(node, pool.taps.len())?;
    pool.ceil = node.flag("ceil_mode", false)?;
    // Before opset 19, ONNX Runtime's averages count the part of a window that lies beyond the padding.
    pool.window.overhang = if node.since(19) { Overhang::Clipped } else { Overhang::Padded };
    Ok(pool)
}

fn pool(node: &Node, kind: PoolKind, x: ValueId) -> Result<ValueId> {
    node.apply(Op::Pool(Box::new(describe_pool(node, kind)?)), &[x])
}

/// The maximum pool of images whose channels are last.
pub fn max_pool_of_pixels(node: &Node, x: ValueId) -> Result<ValueId> {
    let mut pool = describe_pool(node, PoolKind::Max)?;
    pool.window.channels_last = true;
    node.apply(Op::Pool(Box::new(pool)), &[x])
}

pub fn average_pool(node: &Node, x: ValueId) -> Result<ValueId> {
    let kind = if node.flag("count_include_pad", false)? { PoolKind::PaddedAverage } else { PoolKind::Average };
    pool(node, kind, x)
}

fn max_pool(node: &Node) -> Result<Vec<ValueId>> {
    let mut results = vec![pool(node, PoolKind::Max, node.input(0)?)?];
    let kind = if node.flag("storage_order", false)? { PoolKind::ArgMaxColumnMajor } else { PoolKind::ArgMax };
    if node.wants(1) {
        results.push(pool(node, kind, node.input(0)?)?);
    }
    Ok(results)
}

fn global_pool(node: &Node, reduction: Reduction, x: ValueId) -> Result<ValueId> {
    node.reduce(reduction, x, node.axes_from(x, 2)?, true)
}

/// The `p`-norm of the input, given the way to sum its powers.
fn norm(node: &Node, sum: impl FnOnce(ValueId) -> Result<ValueId>) -> Result<ValueId> {
    let p = if node.since(2) { node.int_or("p", 2)? as f64 } else { node.float_or("p", 2.0)?.into() };
    node.widened(node.input(0)?, |x| node.pow(sum(node.pow(node.unary(UnaryOp::Abs, x)?, p)?)?, p.recip()))
}

/// The sum of each window, as a padded average times its divisor.
fn sum_pool(node: &Node, x: ValueId) -> Result<ValueId> {
    let mut whole = describe_pool(node, PoolKind::PaddedAverage)?;
    whole.window.overhang = Overhang::Padded;
    let axes = whole.taps.len();
    let taps = whole.taps.iter().map(|&size| size as f64).product::<f64>();
    let (true, Padding::Explicit(pads)) = (whole.ceil, &mut whole.window.padding) else {
        return node.mul(node.apply(Op::Pool(Box::new(whole)), &[x])?, taps);
    };
    // A window that `ceil_mode` adds has a smaller divisor. More padding makes it whole, and any surplus is cut.
    pads.iter_mut().zip(&whole.window.strides).for_each(|([_, after], stride)| *after += stride.saturating_sub(1));
    whole.ceil = false;
    let shape = node.shape(pool(node, PoolKind::PaddedAverage, x)?)?;
    let averages = node.apply(Op::Pool(Box::new(whole)), &[x])?;
    node.mul(node.apply(Op::Slice, &[averages, node.list(&vec![0; axes + 2]), shape])?, taps)
}
