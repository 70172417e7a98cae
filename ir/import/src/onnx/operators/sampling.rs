//! Reads an image at computed positions.

use oarlock_ir::{Interpolation, ValueId};

use crate::emit::sampling::sampling;
use crate::error::Result;
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, one};

const GRID_SAMPLE: &str =
    "align_corners mode=nearest|linear|cubic|bilinear|bicubic padding_mode=zeros|border|reflection";

pub const OPERATORS: &[Operator] = &[
    one("AffineGrid", 20, "align_corners", |node| {
        node.affine_grid(node.input(0)?, node.input(1)?, node.flag("align_corners", false)?)
    }),
    one("GridSample", 16, GRID_SAMPLE, grid_sample),
    one("com.microsoft.GridSample", 1, GRID_SAMPLE, grid_sample),
];

fn grid_sample(node: &Node) -> Result<ValueId> {
    let interpolation = match node.text("mode")? {
        Some("nearest") => Interpolation::Nearest,
        Some("cubic" | "bicubic") => Interpolation::Cubic,
        _ => Interpolation::Linear,
    };
    let sampling = sampling(interpolation, node.text("padding_mode")?, node.flag("align_corners", false)?);
    node.grid_sample(node.input(0)?, node.input(1)?, sampling)
}
