//! Convolutions, and the windows that they share with pools.

use oarlock_ir::{Conv, Op, Overhang, Padding, Transposition, ValueId, Window};

use crate::emit::windows::Deformation;
use crate::error::{Result, invalid};
use crate::paddle::node::{Node, sizes};
use crate::paddle::table::{Row, one};

const CONV: &str = "strides paddings padding_algorithm=EXPLICIT|SAME|VALID dilations groups data_format";
const DEFORMABLE: &str = "strides paddings dilations deformable_groups groups im2col_step (a hint for speed)";
const TRANSPOSED: &str = "strides paddings padding_algorithm=EXPLICIT|SAME|VALID dilations groups data_format \
    output_padding output_size (an operand overrides it)";

pub const ROWS: &[Row] = &[
    one("conv2d", CONV, |node| forward(node, 2)),
    one("conv2d_transpose", TRANSPOSED, |node| transposed(node, 2)),
    one("conv3d", CONV, |node| forward(node, 3)),
    one("conv3d_transpose", TRANSPOSED, |node| transposed(node, 3)),
    one("deformable_conv", DEFORMABLE, deformable),
    one("depthwise_conv2d", CONV, |node| forward(node, 2)),
    one("depthwise_conv2d_transpose", TRANSPOSED, |node| transposed(node, 2)),
];

/// There is one pad for each axis, or a pair for each. `SAME` undoes any dilation.
pub fn window(node: &Node, axes: usize) -> Result<Window> {
    let mut window = Window::new(axes);
    let pads = node.sizes("paddings")?;
    let dilations = node.sizes("dilations")?;
    window.strides = node.sizes("strides")?;
    window.overhang = Overhang::Padded;
    if window.strides.len() != axes || window.strides.contains(&0) {
        return Err(invalid!("it needs a stride for each of {axes} spatial axes"));
    }
    window.padding = match node.optional_text("padding_algorithm") {
        Some("SAME") => Padding::SameUpper,
        Some("VALID") => window.padding,
        _ if pads.len() == axes => Padding::Explicit(pads.iter().map(|&pad| [pad; 2]).collect()),
        _ if pads.len() == 2 * axes => Padding::Explicit(pads.as_chunks().0.into()),
        _ => return Err(invalid!("it has {} pads for {axes} spatial axes", pads.len())),
    };
    if window.padding != Padding::SameUpper && !dilations.is_empty() {
        window.dilations = dilations;
    }
    Ok(window)
}

/// All the padding that `SAME` puts around a spatial axis of `x`, of which the smaller half comes first.
pub fn same_padding(node: &Node, x: ValueId, axis: usize, stride: usize, taps: ValueId) -> Result<ValueId> {
    let length = node.dim(x, axis as i64 + 2)?;
    let stride = stride as i64;
    let last_start = node.mul(node.div(node.sub(length, 1_i64)?, stride)?, stride)?;
    node.max(node.sub(node.add(last_start, taps)?, length)?, 0_i64)
}

fn describe(node: &Node, axes: usize) -> Result<Box<Conv>> {
    let mut conv = Box::new(Conv::new(window(node, axes)?));
    conv.groups = sizes(&[node.int("groups")?])?[0];
    Ok(conv)
}

fn forward(node: &Node, axes: usize) -> Result<ValueId> {
    node.with_channels_first(|x| node.apply(Op::Conv(describe(node, axes)?), &[x, node.input(1)?]))
}

fn transposed(node: &Node, axes: usize) -> Result<ValueId> {
    let weights = node.input(1)?;
    let mut conv = describe(node, axes)?;
    let mut transposition = Transposition::default();
    let wanted = if node.operand(2)?.is_some() { node.vector_input(2)? } else { node.list(&node.ints("output_size")?) };
    let is_sized = node.known_length(wanted)? > 0;
    let extra = node.sizes("output_padding")?;
    node.with_channels_first(|x| {
        if !is_sized && conv.window.padding != Padding::SameUpper {
            transposition.output_padding = extra;
            conv.transposition = Some(transposition);
            return node.apply(Op::Conv(conv), &[x, weights]);
        }
        // The padding depends on the input's size, so the largest result is computed and then cut.
        let padding = std::mem::replace(&mut conv.window.padding, Window::new(axes).padding);
        let strides = conv.window.strides.clone();
        transposition.output_padding = strides.iter().map(|stride| stride - 1).collect();
        conv.transposition = Some(transposition);
        (0..axes).try_fold(node.apply(Op::Conv(conv), &[x, weights])?, |y, axis| {
            let number = axis as i64 + 2;
            let stride = strides[axis];
            let (start, total) = match &padding {
                Padding::Explicit(pads) => (node.list(&[pads[axis][0] as i64]), node.list(&[0])),
                _ => {
                    let total = same_padding(node, x, axis, stride, node.dim(weights, number)?)?;
                    (node.div(total, 2_i64)?, total)
                }
            };
            let surplus = stride as i64 - 1 - extra.get(axis).map_or(0, |&extra| extra as i64);
            let size = if is_sized {
                node.slice(wanted, 0, number - 2, number - 1)?
            } else {
                node.sub(node.sub(node.dim(y, number)?, total)?, surplus)?
            };
            node.slice(y, number, start, node.add(start, size)?)
        })
    })
}

fn deformable(node: &Node) -> Result<ValueId> {
    let deformation =
        Deformation { offsets: node.input(1)?, mask: node.optional(3)?, groups: node.int("deformable_groups")? };
    let weights = node.input(2)?;
    let window = window(node, 2)?;
    node.widened(node.input(0)?, |x| node.deformable_conv(x, weights, &window, node.int("groups")?, deformation))
}
