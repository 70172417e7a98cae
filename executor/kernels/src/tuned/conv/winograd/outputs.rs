//! The last step: from a tile's products to its pixels of the result.

use std::ops::Range;

use super::{TileBlock, Tiling, Transform, Winograd, outliers, transforms};
use crate::tuned::epilogue::{Finish, TileExtent};
use crate::tuned::image::{Image, Planar};
use crate::tuned::matrix::{Matrix, MatrixMut, Position};
use crate::tuned::simd::{LINE_FLOATS, Simd, prefetch_far, tiered};

/// Only a pixel's first lines are asked for. The processor fetches the rest by itself once it sees the stream.
const FETCHED_FLOATS: usize = 4 * LINE_FLOATS;

pub fn transform_for(tiling: &Tiling) -> Transform {
    match tiling.outputs {
        Planar { down: 1, across: 4 } => transform_outputs::<1, 8, 1, 4>,
        Planar { down: 1, across: 5 } => transform_outputs::<1, 8, 1, 5>,
        Planar { down: 1, .. } => transform_outputs::<1, 8, 1, 6>,
        _ => transform_outputs::<6, 6, 4, 4>,
    }
}

/// A tile's pixels in the result.
pub struct TileTarget {
    /// Channel 0 of the first.
    pub start: *mut f32,
    pub channels: usize,
    /// How many of the tile's outputs lie within the result.
    pub kept: Planar,
    /// The pixels of the result from one output to the next.
    pub steps: Planar,
    /// The finish, starting at the first pixel.
    pub finish: Finish,
}

impl TileTarget {
    /// Finishes and stores `lanes` channels of the first `width` outputs of one of the tile's lines.
    ///
    /// # Safety
    /// Those outputs must be kept ones and this thread's, and the result must have those channels.
    #[inline(always)]
    pub unsafe fn store_line<S: Simd, const WIDTH: usize>(
        &self,
        s: S,
        mut line: [[S::Vector; 1]; WIDTH],
        down: usize,
        channel: usize,
        width: usize,
        lanes: usize,
    ) {
        let corner = Position { row: down * self.steps.down, column: channel };
        let extent = TileExtent { rows: width, row_step: self.steps.across, tail: lanes };
        // SAFETY: the finish's inputs have every pixel and channel of the result.
        unsafe { self.finish.apply(s, &mut line, corner, extent) };
        let to = self.start.wrapping_add(corner.row * self.channels + channel);
        for (across, &[value]) in line.iter().enumerate() {
            if across < width {
                // SAFETY: the caller vouches for this output and these channels.
                unsafe { s.store_some(to.add(across * self.steps.across * self.channels), lanes, value) };
            }
        }
    }
}

/// Transforms one tile's products back, down and then across, and stores the results.
///
/// # Safety
/// `products` must be the tile's row in slot 0, padded to whole vectors, and the target this thread's.
#[inline(always)]
unsafe fn transform_tile<S: Simd, const DOWN: usize, const ACROSS: usize, const HEIGHT: usize, const WIDTH: usize>(
    s: S,
    products: *const f32,
    slot_stride: usize,
    target: &TileTarget,
) {
    for channel in (0..target.channels).step_by(S::LANES) {
        let lanes = S::LANES.min(target.channels - channel);
        let mut halfway = [[s.splat(0.0); HEIGHT]; ACROSS];
        for (across, column) in halfway.iter_mut().enumerate() {
            let mut slots = [s.splat(0.0); DOWN];
            for (down, slot) in slots.iter_mut().enumerate() {
                // SAFETY: each slot has a whole vector from this channel on.
                *slot = unsafe { s.load(products.add((down * ACROSS + across) * slot_stride + channel)) };
            }
            *column = transforms::inverse(s, slots);
        }
        for down in 0..target.kept.down {
            let mut slots = [s.splat(0.0); ACROSS];
            for (slot, column) in slots.iter_mut().zip(&halfway) {
                *slot = column[down];
            }
            let mut line = [[s.splat(0.0)]; WIDTH];
            for (value, result) in line.iter_mut().zip(transforms::inverse::<S, ACROSS, WIDTH>(s, slots)) {
                *value = [result];
            }
            // SAFETY: both store the line's kept outputs and these lanes. The first has those as constants.
            unsafe {
                if target.kept.across == WIDTH && lanes == S::LANES {
                    target.store_line(s, line, down, channel, WIDTH, S::LANES);
                } else {
                    target.store_line(s, line, down, channel, target.kept.across, lanes);
                }
            }
        }
    }
}

tiered!(
    /// Writes the results of some of a block's tiles, and applies the epilogue.
    ///
    /// # Safety
    /// The block must be of a call of this kernel and have its products, and these tiles of it must be this thread's.
    unsafe fn transform_outputs<const DOWN: usize, const ACROSS: usize, const HEIGHT: usize, const WIDTH: usize>(
        s: S,
        plan: &Winograd,
        block: &TileBlock<'_>,
        tiles: Range<usize>,
    ) {
        let Image { rows, columns, outputs: channels, .. } = plan.image;
        let steps = Planar { down: rows.dilation * columns.output, across: columns.dilation };
        let ahead = plan.lookahead();
        let result = Matrix::new(block.tensors.output, channels);
        for index in tiles {
            let tile = plan.tile(block.tiles.start + index);
            let pixel = plan.image.output_pixel(tile.number, tile.corner.down, tile.corner.across);
            for matrix in block.epilogue.matrices().chain([&result]) {
                let corner = matrix.at(pixel + ahead, 0).start;
                for down in 0..HEIGHT {
                    for across in 0..WIDTH {
                        let later =
                            corner.wrapping_add((down * steps.down + across * steps.across) * matrix.row_stride);
                        for line in 0..FETCHED_FLOATS / LINE_FLOATS {
                            if line * LINE_FLOATS < channels {
                                prefetch_far(later.wrapping_add(line * LINE_FLOATS));
                            }
                        }
                    }
                }
            }

            let kept = plan.kept_outputs(tile, Planar { down: HEIGHT, across: WIDTH });
            let target = || TileTarget {
                start: block.tensors.output.wrapping_add(pixel * channels),
                channels,
                kept,
                steps,
                finish: block.epilogue.finish.at(pixel, 0),
            };
            let products = block.products.wrapping_add(index * plan.product_strides.tile);
            // SAFETY: the first step has written the tile's flag, the second its products, and the tile is this thread's.
            unsafe {
                if *block.has_outlier.add(index) {
                    outliers::convolve_tile(plan, block, tile, &target());
                } else {
                    transform_tile::<S, DOWN, ACROSS, HEIGHT, WIDTH>(s, products, plan.product_strides.slot, &target());
                }
            }

            if !block.epilogue.needs_completing() {
                continue;
            }
            for down in 0..kept.down {
                let row = pixel + down * steps.down;
                let line = MatrixMut {
                    start: block.tensors.output.wrapping_add(row * channels),
                    row_stride: steps.across * channels,
                    rows: kept.across,
                    columns: channels,
                };
                // SAFETY: these are the pixels of one of the tile's lines, which have just been written.
                unsafe { block.epilogue.complete_every(steps.across, line, row) };
            }
        }
    }
);
