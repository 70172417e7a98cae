//! The first step: from a tile's pixels to its slots.

use std::ops::Range;

use super::{TileBlock, Tiling, Transform, Winograd, outliers, transforms};
use crate::tuned::image::Planar;
use crate::tuned::simd::{Simd, prefetch_far, tiered};

/// The first two columns of a tile's pixels are the last two of the tile before it.
const SHARED_COLUMNS: usize = 2;

pub fn transform_for(tiling: &Tiling) -> Transform {
    if tiling.points.down == 1 { transform_inputs::<1, 8> } else { transform_inputs::<6, 6> }
}

/// One stretch of one tile.
struct Stretch<const DOWN: usize, const ACROSS: usize> {
    pixels: [[*const f32; ACROSS]; DOWN],
    /// Its channel 0 in slot 0.
    to: *mut f32,
    slot_stride: usize,
    /// How many elements further on the input is fetched.
    ahead: usize,
}

/// Transforms `lanes` channels, down and then across, and adds their squares to `energy`. That is two sums, so that
/// neither has to wait for itself.
///
/// # Safety
/// Each pixel must have these channels, and each slot must have room for a whole vector there.
#[inline(always)]
unsafe fn transform_vector<S: Simd, const DOWN: usize, const ACROSS: usize>(
    s: S,
    stretch: &Stretch<DOWN, ACROSS>,
    channel: usize,
    lanes: usize,
    energy: &mut [S::Vector; 2],
) {
    let mut halfway = [[s.splat(0.0); DOWN]; ACROSS];
    for (across, column) in halfway.iter_mut().enumerate() {
        for (value, line) in column.iter_mut().zip(&stretch.pixels) {
            // SAFETY: the caller vouches for these channels of each pixel.
            *value = unsafe { s.load_some(line[across].add(channel), lanes) };
            energy[across % 2] = s.mul_add(*value, *value, energy[across % 2]);
            if across >= SHARED_COLUMNS {
                prefetch_far(line[across].wrapping_add(channel + stretch.ahead));
            }
        }
        *column = transforms::forward(s, *column);
    }
    for down in 0..DOWN {
        let mut line = [s.splat(0.0); ACROSS];
        for (value, column) in line.iter_mut().zip(&halfway) {
            *value = column[down];
        }
        for (across, &value) in transforms::forward(s, line).iter().enumerate() {
            // SAFETY: the caller vouches for a whole vector in each slot.
            unsafe { s.store(stretch.to.add((down * ACROSS + across) * stretch.slot_stride + channel), value) };
        }
    }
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
        for index in tiles {
            let tile = plan.tile(block.tiles.start + index);
            let mut energy = [s.splat(outliers::LEAST_ENERGY); 2];
            let mut quietest = s.splat(0.0);
            for number in 0..plan.tiling.stretches {
                let to = block.transformed.wrapping_add(index * strides.tile + number * inputs);
                let mut stretch =
                    Stretch { pixels: [[block.zeros; ACROSS]; DOWN], to, slot_stride: strides.slot, ahead };
                for (down, line) in stretch.pixels.iter_mut().enumerate() {
                    for (across, pixel) in line.iter_mut().enumerate() {
                        let across = number * plan.tiling.stretch_taps().across + across;
                        *pixel = plan.pixel(block, tile, Planar { down, across });
                    }
                }
                for channel in (0..whole_channels).step_by(S::LANES) {
                    // SAFETY: the pixels have a whole vector of channels from here on, and so has the stretch.
                    unsafe { transform_vector(s, &stretch, channel, S::LANES, &mut energy) };
                }
                if whole_channels < inputs {
                    // SAFETY: the spare lanes go to the start of the next stretch, which is written later, or to the
                    // row's own padding.
                    unsafe { transform_vector(s, &stretch, whole_channels, inputs - whole_channels, &mut energy) };
                }
                if number == 0 {
                    // SAFETY: each pixel has all input channels.
                    quietest = unsafe { outliers::least_window_energy(s, &stretch.pixels, whole_channels) };
                }
            }
            let is_ordinary = outliers::is_surely_ordinary(s, s.add(energy[0], energy[1]), quietest);
            // SAFETY: the block is of a call of this kernel, and the tile's flag is this thread's.
            unsafe {
                let has_outlier = !is_ordinary && outliers::has_outlier(plan.tier, plan, block, tile);
                block.has_outlier.add(index).write(has_outlier);
            }
        }
    }
);
