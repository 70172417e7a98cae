//! Prior boxes, and the codes that give a box relative to one.

use oarlock_ir::{Constant, DType, Scalar, UnaryOp, ValueId};

use crate::error::{Result, invalid, unsupported};
use crate::paddle::graph::Item;
use crate::paddle::node::Node;
use crate::paddle::table::{Row, many, one};

const CODER: &str =
    "code_type=encode_center_size|decode_center_size box_normalized axis=0|1 (only for decoding) variance";
const PRIOR: &str =
    "min_sizes max_sizes aspect_ratios variances flip clip step_w step_h offset min_max_aspect_ratios_order";

pub const ROWS: &[Row] = &[one("box_coder", CODER, code), many("prior_box", PRIOR, priors)];

/// Boxes by their centres and sizes, each with `x` and then `y` along the last axis.
pub struct Centred {
    pub centres: ValueId,
    pub sizes: ValueId,
    /// What a size has more than the difference of the corners: 1 if those are pixels, and else 0.
    extra: f64,
}

impl Centred {
    /// From the least corner and then the greatest.
    pub fn new(node: &Node, corners: ValueId, in_pixels: bool) -> Result<Self> {
        let extra = f64::from(in_pixels);
        let [least, greatest] = node.split(corners, -1)?;
        let sizes = node.add(node.sub(greatest, least)?, extra)?;
        Ok(Self { centres: node.add(least, node.mul(sizes, 0.5)?)?, sizes, extra })
    }

    /// The corners of these boxes once they have moved by `shifts` times their sizes, and grown by `exp(growths)`.
    pub fn decode(&self, node: &Node, shifts: ValueId, growths: ValueId) -> Result<ValueId> {
        let centres = node.add(node.mul(shifts, self.sizes)?, self.centres)?;
        let reaches = node.mul(node.mul(node.unary(UnaryOp::Exp, growths)?, self.sizes)?, 0.5)?;
        node.concat(&[node.sub(centres, reaches)?, node.sub(node.add(centres, reaches)?, self.extra)?], -1)
    }
}

fn floats(node: &Node, name: &str) -> Result<Vec<f64>> {
    Ok(node.numbers(name)?.into_iter().map(Scalar::to_f64).collect())
}

fn vector(node: &Node, numbers: &[f64], dtype: DType) -> Result<ValueId> {
    node.cast(node.constant(Constant::vector(numbers)), dtype)
}

fn code(node: &Node) -> Result<ValueId> {
    let targets = node.input(2)?;
    let in_pixels = !node.flag("box_normalized")?;
    let encodes = node.text("code_type")? == "encode_center_size";
    // Codes are `[rows, columns, 4]`, and have a prior for each column unless the axis is 1.
    let shared_axis = if encodes { 0 } else { node.int("axis")? };
    let priors = Centred::new(node, node.unsqueeze(node.input(0)?, &[shared_axis])?, in_pixels)?;
    let variances = match (node.optional(1)?, &floats(node, "variance")?[..]) {
        (Some(variances), []) => node.unsqueeze(variances, &[shared_axis])?,
        (None, []) => node.scalar(node.dtype(targets), 1.0)?,
        (None, variances @ [_, _, _, _]) => vector(node, variances, node.dtype(targets))?,
        _ => return Err(invalid!("its variances must be either an operand or four numbers")),
    };
    if !encodes {
        let [shifts, growths] = node.split(node.mul(targets, variances)?, -1)?;
        return priors.decode(node, shifts, growths);
    }
    // Unlike a prior's centre, a target's lies halfway between its corners even if they are pixels.
    let [least, greatest] = node.split(node.unsqueeze(targets, &[1])?, -1)?;
    let centres = node.mul(node.add(least, greatest)?, 0.5)?;
    let sizes = node.add(node.sub(greatest, least)?, priors.extra)?;
    let shifts = node.div(node.sub(centres, priors.centres)?, priors.sizes)?;
    let growths = node.unary(UnaryOp::Log, node.unary(UnaryOp::Abs, node.div(sizes, priors.sizes)?)?)?;
    node.div(node.concat(&[shifts, growths], -1)?, variances)
}

/// The width and the height of each of a cell's priors, in the image's pixels.
fn prior_sizes(node: &Node) -> Result<Vec<[f64; 2]>> {
    /// The most sizes, and the most ratios. Each pair of them makes a prior.
    const MOST: usize = 256;
    /// Paddle takes ratios that are closer than this for one.
    const SAME_RATIO: f64 = 1e-6;
    let min_sizes = floats(node, "min_sizes")?;
    let max_sizes = floats(node, "max_sizes")?;
    let given_ratios = floats(node, "aspect_ratios")?;
    let flips = node.flag("flip")?;
    let squares_first = node.flag("min_max_aspect_ratios_order")?;
    if min_sizes.len().max(given_ratios.len()) > MOST {
        return Err(unsupported!("more than {MOST} sizes or aspect ratios"));
    }
    if !max_sizes.is_empty() && max_sizes.len() != min_sizes.len() {
        return Err(invalid!("it has {} max_sizes for {} min_sizes", max_sizes.len(), min_sizes.len()));
    }
    let mut ratios = vec![1.0];
    for ratio in given_ratios {
        if ratios.iter().all(|known| (ratio - known).abs() >= SAME_RATIO) {
            ratios.push(ratio);
            ratios.extend(flips.then_some(1.0 / ratio));
        }
    }
    let mut sizes = Vec::new();
    for (number, &size) in min_sizes.iter().enumerate() {
        let first = sizes.len();
        sizes.extend(ratios.iter().map(|ratio| [size * ratio.sqrt(), size / ratio.sqrt()]));
        if let Some(max_size) = max_sizes.get(number) {
            sizes.insert(if squares_first { first + 1 } else { sizes.len() }, [(size * max_size).sqrt(); 2]);
        }
    }
    Ok(sizes)
}

/// The priors of each cell of a feature map as shares of the image, and their variances: both `[height, width, priors, 4]`.
fn priors(node: &Node) -> Result<Vec<Item>> {
    let features = node.input(0)?;
    let image = node.input(1)?;
    let dtype = node.result_dtype()?;
    let width_and_height = |x| node.cast(node.gather(node.shape(x)?, node.list(&[3, 2]), 0)?, dtype);
    let pixels = width_and_height(image)?;
    let steps = [node.float("step_w")?, node.float("step_h")?];
    let steps = if steps.contains(&0.0) {
        node.div(pixels, width_and_height(features)?)?
    } else {
        vector(node, &steps, dtype)?
    };

    let columns = node.with_unit_axes(node.iota(node.dim(features, 3)?)?, 2)?;
    let rows = node.with_unit_axes(node.iota(node.dim(features, 2)?)?, 3)?;
    let cells = node.add(node.mul(columns, node.list(&[1, 0]))?, node.mul(rows, node.list(&[0, 1]))?)?;
    let centres = node.mul(node.add(node.cast(cells, dtype)?, node.float("offset")?)?, steps)?;
    let sizes = node.reshape(vector(node, prior_sizes(node)?.as_flattened(), dtype)?, node.list(&[-1, 2]))?;
    let reaches = node.mul(sizes, 0.5)?;
    let least = node.div(node.sub(centres, reaches)?, pixels)?;
    let greatest = node.div(node.add(centres, reaches)?, pixels)?;
    let mut boxes = node.concat(&[least, greatest], -1)?;
    if node.flag("clip")? {
        boxes = node.clamp(boxes, 0.0, 1.0)?;
    }
    let variances = node.expand(vector(node, &floats(node, "variances")?, dtype)?, node.shape(boxes)?)?;
    Ok(vec![Item::Tensor(boxes), Item::Tensor(variances)])
}
