//! Which of Winograd's tiles suit a filter, and the weights as those tiles take them.

use oarlock_ir::geometry::Sweep;

use super::transforms::{self, MOST_POINTS, MOST_STRETCH_TAPS};
use crate::Tier;
use crate::tuned::image::{Image, Planar};
use crate::tuned::product::Panels;
use crate::tuned::product::floats::TILE_ROWS;
use crate::tuned::simd::{MOST_LANES, MOST_TILE_VECTORS};
use crate::tuned::walk::even_part;

/// With fewer channels on either side, or on both together, the transforms cost more than they save.
const LEAST_CHANNELS: usize = 16;
const LEAST_CHANNELS_TOGETHER: usize = 48;

/// The shape of the tiles for a filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The input pixels of one stretch of a tile, which are as many as its slots.
    pub(super) points: Planar,
    pub(super) outputs: Planar,
    pub(super) taps: Planar,
    /// A long filter is cut across into this many stretches, whose products are summed.
    pub(super) stretches: usize,
    /// One slot's matrix of `[stretch, input]` by outputs.
    pub(super) panels: Panels,
}

/// One weight for each column of a panel.
type PanelRow = [f32; MOST_TILE_VECTORS * MOST_LANES];

fn add_scaled(sums: &mut [f32], factor: f32, row: &PanelRow) {
    for (sum, value) in sums.iter_mut().zip(row) {
        *sum += factor * value;
    }
}

impl Tiling {
    /// The longest one-dimensional filter.
    pub(super) const MOST_TAPS: usize = 16;

    pub fn new(tier: Tier, taps: Planar, inputs: usize, outputs: usize) -> Option<Self> {
        if inputs.min(outputs) < LEAST_CHANNELS || inputs + outputs < LEAST_CHANNELS_TOGETHER {
            return None;
        }
        let points = match taps {
            Planar { down: 3, across: 3 } => Planar { down: 6, across: 6 },
            Planar { down: 1, across: 3..=Self::MOST_TAPS } => Planar { down: 1, across: MOST_POINTS },
            _ => return None,
        };
        let stretches = taps.across.div_ceil(MOST_STRETCH_TAPS);
        let tile = Planar {
            down: points.down + 1 - taps.down,
            across: points.across + 1 - even_part(taps.across, MOST_STRETCH_TAPS),
        };
        // The panels are as wide as the direct form's, so that one piece of the weights fills one of each.
        Some(Self { points, outputs: tile, taps, stretches, panels: Panels::new(tier, stretches * inputs, outputs) })
    }

    #[inline]
    pub(super) fn slots(&self) -> usize {
        self.points.area()
    }

    /// The taps of one stretch.
    #[inline]
    pub(super) fn stretch_taps(&self) -> Planar {
        Planar { down: self.taps.down, across: self.points.across + 1 - self.outputs.across }
    }

    /// The elements of the transformed weights.
    pub fn size(&self) -> usize {
        self.slots() * self.panels.size()
    }

    /// The tiles of one image.
    pub(super) fn tiles(&self, image: &Image) -> Planar {
        let count = |sweep: &Sweep, outputs: usize| {
            let period = outputs * sweep.dilation;
            sweep.output / period * sweep.dilation + (sweep.output % period).min(sweep.dilation)
        };
        Planar { down: count(&image.rows, self.outputs.down), across: count(&image.columns, self.outputs.across) }
    }

    /// Whether it beats the direct form: by saving a fifth of the multiplications, which pays for the transforms. In
    /// either form, a product with very few rows takes as long as reading its weights does.
    /// `direct_taps` is the direct method's count over all pixels, if it can leave some out.
    pub fn wins(&self, image: &Image, direct_taps: Option<usize>) -> bool {
        let tiles = image.batch * self.tiles(image).area();
        let transformed = tiles.max(TILE_ROWS) * self.slots() * self.stretches;
        let direct = direct_taps.unwrap_or(image.output_pixels().max(TILE_ROWS) * self.taps.area());
        5 * transformed < 4 * direct
    }

    /// Transforms the filters of one panel's outputs, across and then down.
    pub fn pack(&self, panel: usize, weights: &[f32], target: &mut [f32]) {
        let inputs = self.panels.depth / self.stretches;
        let taps = self.taps.area();
        let stretch_taps = self.stretch_taps();
        let stride = self.panels.stride(panel);
        let down_matrix = transforms::filter_matrix(self.points.down, stretch_taps.down);
        let across_matrix = transforms::filter_matrix(self.points.across, stretch_taps.across);
        let mut gathered: Vec<PanelRow> = vec![[0.0; _]; taps];
        for input in 0..inputs {
            for (output, filter) in weights.chunks_exact(inputs * taps).enumerate() {
                for (row, &weight) in gathered.iter_mut().zip(&filter[input * taps..]) {
                    row[output] = weight;
                }
            }
            for stretch in 0..self.stretches {
                let row_start = self.panels.start(panel) + (stretch * inputs + input) * stride;
                for (across, factors) in across_matrix[..self.points.across].iter().enumerate() {
                    let mut halfway: [PanelRow; 3] = [[0.0; _]; 3];
                    for (sums, line) in halfway.iter_mut().zip(gathered.chunks_exact(self.taps.across)) {
                        let rows = line[stretch * stretch_taps.across..].iter().take(stretch_taps.across);
                        for (&factor, row) in factors.iter().zip(rows) {
                            add_scaled(&mut sums[..stride], factor, row);
                        }
                    }
                    for (down, factors) in down_matrix[..self.points.down].iter().enumerate() {
                        let slot = down * self.points.across + across;
                        let sums = &mut target[slot * self.panels.size() + row_start..][..stride];
                        sums.fill(0.0);
                        for (&factor, row) in factors.iter().zip(&halfway[..self.taps.down]) {
                            add_scaled(sums, factor, row);
                        }
                    }
                }
            }
        }
    }
}
