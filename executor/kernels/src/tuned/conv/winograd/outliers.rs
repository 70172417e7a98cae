//! Keeps an input that dwarfs its neighbours, such as NaN or a no-data value of -9999, within its own windows.
//!
//! The rounding error of each of a tile's outputs grows with the whole tile's inputs, where that of a plain sum grows only
//! with its window's. So a tile *holds an outlier* if its *energy*, the sum of its inputs' squares, is not finite or is
//! far above that of one of its windows. Such a tile is computed by the definition. The choice depends on nothing but
//! the tile's own inputs, so threads and blocks still change no bit.
//!
//! Ordinary tiles must not pay for this. Transforming a tile sums its energy on the way, and a few pixels give a lower
//! bound for its windows'. Only a tile that fails on that bound is looked at window by window.

use super::outputs::TileTarget;
use super::transforms::{self, MOST_POINTS, MOST_STRETCH_TAPS};
use super::{Tile, TileBlock, Tiling, Winograd};
use crate::tuned::image::Planar;
use crate::tuned::math;
use crate::tuned::rows::fold_row;
use crate::tuned::simd::{Simd, tiered};

/// A tile's energy may be this many times a window's. Even data has a ratio of about 4, so an output's error is then at
/// most about 32 times the usual one. A lower limit would slow tiles at the edges of ordinary objects.
const MOST_ENERGY_RATIO: f32 = 4096.0;

/// The energy of one stretch of a tile, lane by lane, as it is summed while the stretch is transformed.
pub struct Energy<S: Simd> {
    /// Several sums, so that none has to wait for itself.
    chains: [S::Vector; 3],
    /// The energies of the [`anchors`].
    anchors: [[S::Vector; 2]; 2],
}

/// Along an axis of 6 or 8 points, every window of three or more taps holds one of these two.
const fn anchors(points: usize) -> [usize; 2] {
    if points == 1 { [0, 0] } else { [2, points - 3] }
}

impl<S: Simd> Energy<S> {
    /// The sums start just above 0, so that none is ever subnormal, which is slow on some processors.
    #[inline(always)]
    pub fn new(s: S) -> Self {
        let least = s.splat(f32::MIN_POSITIVE);
        Self { chains: [least; 3], anchors: [[least; 2]; 2] }
    }

    /// Adds some channels of one pixel. Neighbouring calls should give different numbers, which must be constants.
    #[inline(always)]
    pub fn add(&mut self, s: S, number: usize, value: S::Vector) {
        let sum = &mut self.chains[number % 3];
        *sum = s.mul_add(value, value, *sum);
    }

    /// Adds `lanes` channels of each anchor to its own energy. The pixels come column by column.
    ///
    /// # Safety
    /// Each pixel must have those channels.
    #[inline(always)]
    pub unsafe fn add_anchors<const DOWN: usize, const ACROSS: usize>(
        &mut self,
        s: S,
        pixels: &[[*const f32; DOWN]; ACROSS],
        channel: usize,
        lanes: usize,
    ) {
        for (sums, across) in self.anchors.iter_mut().zip(anchors(ACROSS)) {
            for (sum, down) in sums.iter_mut().zip(anchors(DOWN)) {
                // SAFETY: the caller vouches for these channels of each pixel.
                let value = unsafe { s.load_some(pixels[across][down].add(channel), lanes) };
                *sum = s.mul_add(value, value, *sum);
            }
        }
    }

    #[inline(always)]
    pub fn total(&self, s: S) -> S::Vector {
        s.add(s.add(self.chains[0], self.chains[1]), self.chains[2])
    }

    /// If this is a tile's first stretch, no window has less.
    #[inline(always)]
    pub fn least_of_a_window(&self, s: S) -> S::Vector {
        let [[a, b], [c, d]] = self.anchors;
        s.at_most(s.at_most(a, b), s.at_most(c, d))
    }
}

/// Whether the bound alone shows that a tile with this energy holds no outlier.
#[inline(always)]
pub fn is_surely_ordinary<S: Simd>(s: S, energy: S::Vector, least_of_a_window: S::Vector) -> bool {
    // The energy is scaled down rather than the bound up, so that only an energy that is not finite gives NaN or -∞.
    s.sum(s.mul_add(energy, s.splat(-1.0 / MOST_ENERGY_RATIO), least_of_a_window)) >= 0.0
}

tiered!(
    /// Whether a tile holds an outlier, by the energy of each of its windows.
    ///
    /// # Safety
    /// The block must be of a call of this kernel.
    pub unsafe fn has_outlier(s: S, plan: &Winograd, block: &TileBlock<'_>, tile: Tile) -> bool {
        let tiling = &plan.tiling;
        let width = (tiling.stretches - 1) * tiling.stretch_taps().across + tiling.points.across;
        let mut energies = [[0.0; Tiling::MOST_TAPS + MOST_POINTS]; MOST_POINTS];
        let mut total = 0.0;
        for (down, line) in energies[..tiling.points.down].iter_mut().enumerate() {
            for (across, energy) in line[..width].iter_mut().enumerate() {
                let pixel = plan.pixel(block, tile, Planar { down, across });
                let squares = fold_row(
                    s,
                    plan.image.inputs,
                    0.0,
                    #[inline(always)]
                    |channel, lanes| {
                        // SAFETY: the pixel has all input channels.
                        let value = unsafe { s.load_some(pixel.add(channel), lanes) };
                        s.mul(value, value)
                    },
                    #[inline(always)]
                    |a, b| s.add(a, b),
                );
                *energy = s.sum(squares);
                total += *energy;
            }
        }
        let kept = plan.kept_outputs(tile, tiling.outputs);
        (0..kept.area()).any(|output| {
            let lines = &energies[output / kept.across..][..tiling.taps.down];
            let window: f32 = lines.iter().flat_map(|line| &line[output % kept.across..][..tiling.taps.across]).sum();
            // A window that holds NaN gives NaN either way, so large areas of that need no second look.
            !window.is_nan() && (!total.is_finite() || total / MOST_ENERGY_RATIO > window)
        })
    }
);

/// How to get a filter's taps back from some of its slots. Large filters are stored in no other form.
pub struct TapRecovery {
    down: transforms::TapMatrix,
    across: transforms::TapMatrix,
}

impl TapRecovery {
    pub fn new(tiling: &Tiling) -> Self {
        let taps = tiling.stretch_taps();
        Self {
            down: transforms::TapMatrix::new(tiling.points.down, taps.down),
            across: transforms::TapMatrix::new(tiling.points.across, taps.across),
        }
    }

    /// The taps of a vector of filters, whose slot 0 lies at `weights`.
    ///
    /// # Safety
    /// A whole vector must be readable in each of the tiling's slots.
    #[inline(always)]
    unsafe fn taps<S: Simd, const DOWN: usize, const ACROSS: usize>(
        &self,
        s: S,
        tiling: &Tiling,
        weights: *const f32,
    ) -> [[S::Vector; ACROSS]; DOWN] {
        /// Eight roundings of `f32`, which is more than the way to the slots and back can add.
        const NOISE: f32 = 4.0 * f32::EPSILON;
        let zero = s.splat(0.0);
        let mut taps = [[zero; ACROSS]; DOWN];
        let mut noise = zero;
        for down in 0..DOWN {
            let mut line = [zero; ACROSS];
            for across in 0..ACROSS {
                let slot = self.down.slots[down] * tiling.points.across + self.across.slots[across];
                // SAFETY: this is one of the tiling's slots.
                let value = unsafe { s.load(weights.add(slot * tiling.panels.size())) };
                let gain = NOISE * self.down.gains[down] * self.across.gains[across];
                noise = s.mul_add(math::abs(s, value), s.splat(gain), noise);
                for (sum, &factor) in line.iter_mut().zip(&self.across.factors[across]) {
                    *sum = s.mul_add(value, s.splat(factor), *sum);
                }
            }
            for (sums, &factor) in taps.iter_mut().zip(&self.down.factors[down]) {
                for (sum, &value) in sums.iter_mut().zip(&line) {
                    *sum = s.mul_add(value, s.splat(factor), *sum);
                }
            }
        }
        // A tap that was zero must be zero again, or it would let a part of a huge input through.
        for tap in taps.as_flattened_mut() {
            *tap = s.if_less(math::abs(s, *tap), noise, zero, *tap);
        }
        taps
    }
}

/// Computes a tile by the definition, and stores it with its finish.
///
/// # Safety
/// The block must be of a call of this kernel, and the target must be this tile's and this thread's.
#[cold]
pub unsafe fn convolve_tile(plan: &Winograd, block: &TileBlock<'_>, tile: Tile, target: &TileTarget) {
    let convolve = match plan.tiling.outputs {
        Planar { down: 1, across: 4 } => convolve_by::<1, 5, 1, 4>,
        Planar { down: 1, across: 5 } => convolve_by::<1, 4, 1, 5>,
        Planar { down: 1, .. } => convolve_by::<1, 3, 1, 6>,
        _ => convolve_by::<3, 3, 4, 4>,
    };
    // SAFETY: the sizes are the tiling's, and the caller vouches for the rest.
    unsafe { convolve(plan.tier, plan, block, tile, target) }
}

tiered!(
    /// # Safety
    /// As [`convolve_tile`] demands. A stretch must have `DOWN` by `ACROSS` taps, and a tile `HEIGHT` by `WIDTH` outputs.
    unsafe fn convolve_by<const DOWN: usize, const ACROSS: usize, const HEIGHT: usize, const WIDTH: usize>(
        s: S,
        plan: &Winograd,
        block: &TileBlock<'_>,
        tile: Tile,
        target: &TileTarget,
    ) {
        const { assert!(ACROSS <= MOST_STRETCH_TAPS) };
        let tiling = &plan.tiling;
        let inputs = plan.image.inputs;
        for channel in (0..target.channels).step_by(S::LANES) {
            let mut weights =
                block.tensors.weights.wrapping_add(plan.weights_offset + tiling.panels.offset(0, channel));
            let stride = tiling.panels.stride(channel / tiling.panels.width);
            let mut sums = [[[s.splat(0.0)]; WIDTH]; HEIGHT];
            for first_tap in (0..tiling.stretches * ACROSS).step_by(ACROSS) {
                let mut pixels = [[block.zeros; MOST_POINTS]; MOST_POINTS];
                for (down, line) in pixels[..tiling.points.down].iter_mut().enumerate() {
                    for (across, pixel) in line[..tiling.points.across].iter_mut().enumerate() {
                        *pixel = plan.pixel(block, tile, Planar { down, across: first_tap + across });
                    }
                }
                for input in 0..inputs {
                    // SAFETY: `weights` moves down one row of the panels for each input of each stretch.
                    let taps = unsafe { plan.recovery.taps::<S, DOWN, ACROSS>(s, tiling, weights) };
                    weights = weights.wrapping_add(stride);
                    for (down, line) in taps.iter().enumerate() {
                        // The last stretch may be short, and what fills it up is outside the window.
                        for (across, &tap) in line.iter().enumerate().take(tiling.taps.across - first_tap) {
                            for (row, sums) in sums.iter_mut().enumerate() {
                                for (column, [sum]) in sums.iter_mut().enumerate() {
                                    // SAFETY: each pixel has all input channels.
                                    let value = unsafe { *pixels[row + down][column + across].add(input) };
                                    *sum = s.mul_add(s.splat(value), tap, *sum);
                                }
                            }
                        }
                    }
                }
            }
            let lanes = S::LANES.min(target.channels - channel);
            for (down, line) in sums.into_iter().enumerate().take(target.kept.down) {
                // SAFETY: these are the line's kept outputs, and channels of the result.
                unsafe { target.store_line(s, line, down, channel, target.kept.across, lanes) };
            }
        }
    }
);
