//! The first step: from a tile's pixels to its slots.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::outliers::{self, Energy};
use super::{TileBlock, Tiling, Transform, Winograd, transforms};
use crate::tuned::image::Planar;
use crate::tuned::simd::{Simd, prefetch_far, tiered};

/// At least this many of a tile's first columns have been fetched for the tile before it.
const SHARED_COLUMNS: usize = 2;

pub fn transform_for(tiling: &Tiling) -> Transform {
    if tiling.points.down == 1 { transform_inputs::<1, 8> } else { transform_inputs::<6, 6> }
}

/// One stretch of one tile.
struct Stretch<const DOWN: usize, const ACROSS: usize> {
    /// Its pixels, column by column.
    pixels: [[*const f32; DOWN]; ACROSS],
    /// `DOWN` and `ACROSS`. For a square tile they come from the plan, so that the compiler keeps the loops over them. Unrolled,
    /// as even a check of the bounds would get them, they need more registers than there are and take a quarter longer.
    points: Planar,
    /// Its channel 0 in slot 0.
    to: *mut f32,
    slot_stride: usize,
    /// How many elements further on the input is fetched.
    ahead: usize,
}

/// Transforms `lanes` channels, down and then across, and adds them to the stretch's energy.
///
/// # Safety
/// The stretch must be as its fields say. Each pixel must have these channels, and each slot must have room for a whole vector there.
#[inline(always)]
unsafe fn transform_vector<S: Simd, const DOWN: usize, const ACROSS: usize>(
    s: S,
    stretch: &Stretch<DOWN, ACROSS>,
    channel: usize,
    lanes: usize,
    energy: &mut Energy<S>,
) {
    let mut halfway = [MaybeUninit::<[S::Vector; DOWN]>::uninit(); ACROSS];
    for across in 0..stretch.points.across {
        // SAFETY: `points` are the arrays' sizes.
        let pixels = unsafe { stretch.pixels.get_unchecked(across) };
        let mut column = [s.splat(0.0); DOWN];
        for (down, value) in column.iter_mut().enumerate() {
            let from = pixels[down].wrapping_add(channel);
            // SAFETY: the caller vouches for these channels of each pixel.
            *value = unsafe { s.load_some(from, lanes) };
            energy.add(s, if DOWN == 1 { across } else { down }, *value);
            if DOWN > 1 || across >= SHARED_COLUMNS {
                prefetch_far(from.wrapping_add(stretch.ahead));
            }
        }
        // SAFETY: `points` are the arrays' sizes.
        unsafe { halfway.get_unchecked_mut(across) }.write(transforms::forward(s, column));
    }
    let mut to = stretch.to.wrapping_add(channel);
    for down in 0..stretch.points.down {
        let mut line = [s.splat(0.0); ACROSS];
        for (value, column) in line.iter_mut().zip(&halfway) {
            // SAFETY: `points` are the arrays' sizes, so the first loop has written every column.
            *value = unsafe { *column.assume_init_ref().get_unchecked(down) };
        }
        for value in transforms::forward(s, line) {
            // SAFETY: the caller vouches for a whole vector in each slot.
            unsafe { s.store(to, value) };
            to = to.wrapping_add(stretch.slot_stride);
        }
    }
    // SAFETY: the caller vouches for these channels of each pixel.
    unsafe { energy.add_anchors(s, &stretch.pixels, channel, lanes) };
}

tiered!(
    /// Transforms some of a block's tiles, and notes which of them hold an outlier.
    ///
    /// # Safety
    /// The block must be of a call of this kernel, and these tiles of it this thread's.
    unsafe fn transform_inputs<const DOWN: usize, const ACROSS: usize>(
        s: S,
        plan: &Winograd,
        block: &TileBlock<'_>,
        tiles: Range<usize>,
    ) {
        let inputs = plan.image.inputs;
        let whole_channels = inputs / S::LANES * S::LANES;
        let strides = plan.transformed_strides;
        let ahead = plan.lookahead() * inputs;
        let points = if DOWN == 1 { Planar { down: DOWN, across: ACROSS } } else { plan.tiling.points };
        for index in tiles {
            let tile = plan.tile(block.tiles.start + index);
            let mut total = s.splat(0.0);
            let mut least_of_a_window = s.splat(0.0);
            for number in 0..plan.tiling.stretches {
                let to = block.transformed.wrapping_add(index * strides.tile + number * inputs);
                let pixels = plan.pixels::<DOWN, ACROSS>(block, tile, number * plan.tiling.stretch_taps().across);
                let stretch = Stretch { pixels, points, to, slot_stride: strides.slot, ahead };
                let mut energy = Energy::new(s);
                for channel in (0..whole_channels).step_by(S::LANES) {
                    // SAFETY: the pixels have a whole vector of channels from here on, and so has the stretch.
                    unsafe { transform_vector(s, &stretch, channel, S::LANES, &mut energy) };
                }
                if whole_channels < inputs {
                    // SAFETY: the spare lanes go to the start of the next stretch, which is written later, or to the
                    // row's own padding.
                    unsafe { transform_vector(s, &stretch, whole_channels, inputs - whole_channels, &mut energy) };
                }
                total = s.add(total, energy.total(s));
                if number == 0 {
                    least_of_a_window = energy.least_of_a_window(s);
                }
            }
            let is_ordinary = outliers::is_surely_ordinary(s, total, least_of_a_window);
            // SAFETY: the block is of a call of this kernel, and the tile's flag is this thread's.
            unsafe {
                let has_outlier = !is_ordinary && outliers::has_outlier(plan.tier, plan, block, tile);
                block.has_outlier.add(index).write(has_outlier);
            }
        }
    }
);
