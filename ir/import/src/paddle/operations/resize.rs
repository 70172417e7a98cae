//! Changes of resolution, and sampling at computed positions.

use oarlock_ir::{Constant, Coordinates, DType, Interpolation, Op, PadMode, Resize, Rounding, ValueId};

use crate::emit::sampling::sampling;
use crate::error::{Result, invalid};
use crate::paddle::node::Node;
use crate::paddle::table::{Row, one};

/// An operation's own attributes, after those that all have. Sizes are only read where nothing else gives them.
macro_rules! resized {
    ($more:literal) => {
        concat!(
            "data_format out_d (a scale or an operand overrides it) out_h (as out_d) out_w (as out_d) scale ",
            $more
        )
    };
}
const INTERP: &str =
    resized!("interp_method (the operation's name says it too) align_corners align_mode=0|1 (only for linear ones)");
const ANTIALIAS: &str = resized!("interp_method=bilinear|bicubic align_corners=0 align_mode (Paddle ignores it too)");

pub const ROWS: &[Row] = &[
    one("affine_grid", "align_corners", |node| {
        node.affine_grid(node.input(0)?, node.vector_input(1)?, node.flag("align_corners")?)
    }),
    one("bicubic_interp", INTERP, |node| node.with_channels_first(|x| smooth(node, x, Interpolation::Cubic))),
    one("bilinear_interp", INTERP, linear),
    one("grid_sample", "mode=bilinear|nearest padding_mode=zeros|border|reflection align_corners", grid_sample),
    one("interp_antialias", ANTIALIAS, antialias),
    one("linear_interp", INTERP, linear),
    one("nearest_interp", INTERP, |node| node.with_channels_first(|x| nearest(node, x))),
    one("trilinear_interp", INTERP, linear),
];

fn grid_sample(node: &Node) -> Result<ValueId> {
    let interpolation = if node.text("mode")? == "nearest" { Interpolation::Nearest } else { Interpolation::Linear };
    let sampling = sampling(interpolation, Some(node.text("padding_mode")?), node.flag("align_corners")?);
    node.grid_sample(node.input(0)?, node.input(1)?, sampling)
}

/// For each spatial axis of `x`, the result's size as `i64` or the scale as `f32`.
fn target(node: &Node, x: ValueId) -> Result<ValueId> {
    let count = node.known_rank(x)?.saturating_sub(2);
    if !(1..=3).contains(&count) {
        return Err(invalid!("{} is not a batch, channels and up to three spatial axes", node.ty(x)));
    }
    let scales = Vec::from_iter(node.numbers("scale")?.into_iter().map(|scale| scale.to_f64() as f32));
    if node.operand(2)?.is_some() {
        node.vector_input(2)
    } else if let Some(scales) = node.optional(3)? {
        node.expand(node.cast(scales, DType::F32)?, node.list(&[count as i64]))
    } else if !scales.is_empty() {
        Ok(node.constant(Constant::vector(&scales)))
    } else if node.operand(1)?.is_some() {
        node.vector_input(1)
    } else {
        let sizes = ["out_d", "out_h", "out_w"][3 - count..].iter().map(|name| node.int(name));
        Ok(node.list(&sizes.collect::<Result<Vec<_>>>()?))
    }
}

fn resize(node: &Node, x: ValueId, target: ValueId, mut resize: Resize) -> Result<ValueId> {
    resize.axes = Some(Vec::from_iter(2..node.known_rank(x)? as i64));
    node.apply(Op::Resize(Box::new(resize)), &[x, target])
}

fn linear(node: &Node) -> Result<ValueId> {
    node.with_channels_first(|x| smooth(node, x, Interpolation::Linear))
}

fn smooth(node: &Node, mut x: ValueId, interpolation: Interpolation) -> Result<ValueId> {
    let mut attributes = Resize::new(interpolation);
    attributes.coordinates = match (node.flag("align_corners")?, interpolation, node.flag("align_mode")?) {
        (true, ..) => Coordinates::AlignCorners,
        (false, Interpolation::Linear, true) => Coordinates::Asymmetric,
        (false, ..) => Coordinates::PytorchHalfPixel,
    };
    let mut target = target(node, x)?;
    let by_scales = node.dtype(target).is_float();
    let known = node.fact(target).floats();
    let may_give_one_element = known.is_none_or(|known| known.iter().any(|&wanted| wanted < 2.0));
    if attributes.coordinates == Coordinates::PytorchHalfPixel
        && interpolation == Interpolation::Cubic
        && may_give_one_element
    {
        // A single element is taken at the input's very edge. That is the middle of two copies of the first element, and
        // the first two.
        let axes = node.axes_from(x, 2)?;
        let is_single = node.equal(sizes(node, x, target)?, 1_i64)?;
        let per_axis = |single: i64, other: i64| node.select(is_single, node.list(&[single]), other);
        let pads = node.concat(&[per_axis(2, 0)?, per_axis(1, 0)?], 0)?;
        let padded = node.apply(Op::Pad(PadMode::Edge), &[x, pads, node.scalar(node.dtype(x), 0.0)?, axes])?;
        target = unless_unchanged(node, x, target)?;
        x = node.apply(Op::Slice, &[padded, per_axis(0, 0)?, per_axis(4, i64::MAX)?, axes])?;
        target = if by_scales { node.select(is_single, 0.25, target)? } else { target };
        attributes.coordinates = Coordinates::HalfPixel;
    }
    resize(node, x, target, attributes)
}

fn antialias(node: &Node) -> Result<ValueId> {
    let is_cubic = node.text("interp_method")? == "bicubic";
    let mut attributes = Resize::new(if is_cubic { Interpolation::Cubic } else { Interpolation::Linear });
    attributes.antialias = true;
    attributes.exclude_outside = true;
    attributes.cubic_coefficient = -0.5;
    node.with_channels_first(|x| resize(node, x, target(node, x)?, attributes))
}

/// The result's spatial sizes. A resize of one row tells what a scale gives, without arithmetic on floats.
fn sizes(node: &Node, x: ValueId, target: ValueId) -> Result<ValueId> {
    if !node.dtype(target).is_float() {
        return Ok(target);
    }
    let size = |spatial: i64| {
        let row = node.iota(node.dim(x, spatial + 2)?)?;
        let scale = node.slice(target, 0, spatial, spatial + 1)?;
        node.shape(node.apply(Op::Resize(Box::new(Resize::new(Interpolation::Nearest))), &[row, scale])?)
    };
    node.concat(&(0..node.known_rank(x)? as i64 - 2).map(size).collect::<Result<Vec<_>>>()?, 0)
}

/// Scales that change no size move no element either.
fn unless_unchanged(node: &Node, x: ValueId, target: ValueId) -> Result<ValueId> {
    if !node.dtype(target).is_float() {
        return Ok(target);
    }
    let same = node.equal(sizes(node, x, target)?, node.dims(x, 2, i64::MAX)?)?;
    let own = |spatial: i64| node.slice(same, 0, spatial, spatial + 1);
    let all = (1..node.known_rank(x)? as i64 - 2).try_fold(own(0)?, |all, spatial| node.and(all, own(spatial)?))?;
    node.select(all, 1.0, target)
}

/// Paddle rounds down a product in `f32`, which may fall just short of a whole position. Unless that cannot happen,
/// the positions are computed in the same way.
fn nearest(node: &Node, x: ValueId) -> Result<ValueId> {
    let target = target(node, x)?;
    let corners = node.flag("align_corners")?;
    let by_scales = node.dtype(target).is_float();
    let mut attributes = Resize::new(Interpolation::Nearest);
    attributes.coordinates = Coordinates::Asymmetric;
    attributes.rounding = Rounding::Floor;
    let is_exact = |(axis, &wanted): (usize, &f64)| {
        let scale = if by_scales { Some(wanted) } else { node.known_dim(x, axis + 2).map(|size| wanted / size as f64) };
        scale.is_some_and(|scale| scale.fract() == 0.0 && f64::from(scale.recip() as f32) * scale >= 1.0)
    };
    if !corners && node.fact(target).floats().is_some_and(|wanted| wanted.iter().enumerate().all(is_exact)) {
        return resize(node, x, target, attributes);
    }
    let sizes = sizes(node, x, target)?;
    let target = unless_unchanged(node, x, target)?;
    let float = |number| node.cast(number, DType::F32);
    (0..node.known_rank(x)? as i64 - 2).rev().try_fold(x, |x, spatial| {
        let length = node.dim(x, spatial + 2)?;
        let wanted = node.slice(target, 0, spatial, spatial + 1)?;
        let size = node.slice(sizes, 0, spatial, spatial + 1)?;
        let last = node.sub(length, 1_i64)?;
        let ratio = match (corners, by_scales) {
            (true, _) => node.div(float(last)?, float(node.max(node.sub(size, 1_i64)?, 1_i64)?)?)?,
            (false, true) => node.div(1.0, wanted)?,
            (false, false) => node.div(float(length)?, float(size)?)?,
        };
        let positions = node.mul(float(node.iota(size)?)?, ratio)?;
        let positions = if corners { node.add(positions, 0.5)? } else { positions };
        node.gather(x, node.min(node.cast(positions, DType::I64)?, last)?, spatial + 2)
    })
}
