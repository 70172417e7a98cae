//! Which of Winograd's tiles suit a filter, and the weights as those tiles take them.

use oarlock_ir::geometry::Sweep;

use super::transforms;
use crate::Tier;
use crate::tuned::gemm::even_part;
use crate::tuned::image::Image;
use crate::tuned::panels::Panels;
use crate::tuned::simd::MOST_LANES;

/// The transforms for a filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// Down and across.
    pub points: [usize; 2],
    pub outputs: [usize; 2],
    taps: [usize; 2],
    /// A long filter is cut across into this many stretches, whose products are summed.
    pub stretches: usize,
    /// One point's matrix of `[stretch, input]` by outputs.
    pub panels: Panels,
}

impl Tiling {
    pub fn new(tier: Tier, taps: [usize; 2], inputs: usize, outputs: usize) -> Option<Self> {
        let (points, tile, stretches) = match taps {
            // With fewer channels, the transforms cost more than they save.
            _ if inputs.min(outputs) < 16 || inputs + outputs < 48 => return None,
            [3, 3] => ([6, 6], [4, 4], 1),
            [1, across @ 3..=16] => ([1, 8], [1, 9 - even_part(across, 5)], across.div_ceil(5)),
            _ => return None,
        };
        // The panels are as wide as the direct form's, so that one piece of the weights fills one of each.
        Some(Self { points, outputs: tile, taps, stretches, panels: Panels::new(tier, stretches * inputs, outputs) })
    }

    pub fn slots(&self) -> usize {
        self.points[0] * self.points[1]
    }

    /// The taps of one stretch along an axis.
    pub fn stretch(&self, axis: usize) -> usize {
        self.points[axis] + 1 - self.outputs[axis]
    }

    pub fn size(&self) -> usize {
        self.slots() * self.panels.size()
    }

    /// The tiles down and across one image.
    pub fn tiles(&self, image: &Image) -> [usize; 2] {
        let count = |sweep: &Sweep, outputs: usize| {
            let period = outputs * sweep.dilation;
            sweep.output / period * sweep.dilation + (sweep.output % period).min(sweep.dilation)
        };
        [count(&image.rows, self.outputs[0]), count(&image.columns, self.outputs[1])]
    }

    /// Whether it beats the direct form, given that a few tiles take as long as reading the weights does.
    pub fn wins(&self, image: &Image) -> bool {
        let tiles = image.batch * self.tiles(image).iter().product::<usize>();
        5 * tiles.max(6) * self.slots() * self.stretches
            < 4 * image.output_pixels().max(6) * self.taps[0] * self.taps[1]
    }

    /// Transforms the filters of one panel's outputs.
    pub fn pack(&self, panel: usize, weights: &[f32], target: &mut [f32]) {
        type Row = [f32; 4 * MOST_LANES];
        let add = |sum: &mut [f32], factor: f32, row: &Row| {
            sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += factor * value)
        };
        let (inputs, taps, (offset, stride)) =
            (self.panels.depth / self.stretches, self.taps[0] * self.taps[1], self.panels.locate(panel));
        let matrices = [0, 1].map(|axis| transforms::filter_matrix(self.points[axis], self.stretch(axis)));
        let mut gathered: Vec<Row> = vec![[0.0; _]; taps];
        for input in 0..inputs {
            for (output, filter) in weights.chunks_exact(inputs * taps).enumerate() {
                gathered.iter_mut().zip(&filter[input * taps..]).for_each(|(row, &weight)| row[output] = weight);
            }
            for (stretch, across) in
                (0..self.stretches).flat_map(|stretch| (0..self.points[1]).map(move |across| (stretch, across)))
            {
                let mut halfway: [Row; 3] = [[0.0; _]; 3];
                for (sum, line) in halfway.iter_mut().zip(gathered.chunks_exact(self.taps[1])) {
                    let factors = &matrices[1][across][..self.stretch(1)];
                    factors
                        .iter()
                        .zip(&line[stretch * factors.len()..])
                        .for_each(|(&factor, row)| add(&mut sum[..stride], factor, row));
                }
                for (down, factors) in matrices[0][..self.points[0]].iter().enumerate() {
                    let start = (down * self.points[1] + across) * self.panels.size()
                        + offset
                        + (stretch * inputs + input) * stride;
                    let sum = &mut target[start..][..stride];
                    sum.fill(0.0);
                    factors.iter().zip(&halfway[..self.taps[0]]).for_each(|(&factor, row)| add(sum, factor, row));
                }
            }
        }
    }
}
