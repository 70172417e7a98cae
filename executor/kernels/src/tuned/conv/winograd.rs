//! Winograd's convolution: 4 × 4 outputs of a 3 × 3 filter in 36 multiplications rather than 144, and 4 to 6 outputs
//! of a one-dimensional filter in 8 for each stretch of it.
//!
//! A block of tiles is transformed, multiplied by one matrix for each point, and transformed back. With a dilation,
//! a tile's inputs and outputs lie that far apart.

use std::ops::Range;

use oarlock_ir::geometry::Sweep;

use super::tiling::Tiling;
use super::transforms::{self, MOST_POINTS};
use super::weights::Filters;
use crate::tuned::chain::{Source, Target};
use crate::tuned::epilogue::{Bound, Epilogue};
use crate::tuned::gemm::{Block, Gemm};
use crate::tuned::image::Image;
use crate::tuned::simd::{Simd, prefetch, tiered};
use crate::tuned::tiles::Rows;
use crate::tuned::walk::{share, share_by};
use crate::{Call, Crew, Error, Kernel, Machine, Tier};

type Transform = unsafe fn(Tier, &Winograd, &Areas, &Bound<'_>, usize, Range<usize>);

struct Winograd {
    tier: Tier,
    image: Image,
    tiling: Tiling,
    tiles: [usize; 2],
    weights_offset: usize,
    gemm: Gemm,
    transforms: [Transform; 2],
    blocks: usize,
    /// The distance between tiles, and between slots, in the transformed inputs and in the products.
    strides: [[usize; 2]; 2],
    /// Whether threads take whole blocks, rather than sharing each step of one.
    by_block: bool,
    chunks: usize,
    threads: usize,
    epilogue: Epilogue,
}

/// What one block reads and writes.
#[derive(Clone, Copy)]
struct Areas {
    input: *const f32,
    output: *mut f32,
    /// A pixel of zeros, which stands for padding.
    zeros: *mut f32,
    transformed: *mut f32,
    products: *mut f32,
}

// SAFETY: the threads that share these write disjoint parts in each step.
unsafe impl Sync for Areas {}

pub fn prepare(
    machine: &Machine,
    image: Image,
    filters: &Filters,
    tiling: Tiling,
    epilogue: Epilogue,
) -> Box<dyn Kernel> {
    let (tiles, threads, lanes) = (tiling.tiles(&image), machine.threads, tiling.panels.lanes);
    let total = image.batch * tiles[0] * tiles[1];
    let widths = [
        (tiling.stretches - 1) * image.inputs + image.inputs.next_multiple_of(lanes),
        image.outputs.next_multiple_of(lanes),
    ];
    // A block should fit the cache, but every block reads all the weights, so large ones want more tiles.
    let least = if 4 * tiling.size() > 4 << 20 { 36 } else { 18 };
    let most = (machine.caches[1] / 12 / (tiling.slots() * (widths[0] + widths[1]))).clamp(least, 96) / 6 * 6;
    let wanted = machine.chunks(usize::MAX, total.max(8).saturating_mul(tiling.size()) / 50);
    let by_block = total >= threads * least * 2 / 3;
    let blocks = total.div_ceil(most).next_multiple_of(if by_block && wanted > 1 { threads } else { 1 });
    let block_tiles = total.div_ceil(6).div_ceil(blocks) * 6;
    let transforms: [Transform; 2] = match (tiling.points[0], tiling.outputs[1]) {
        (6, _) => [transform_inputs::<6, 6>, transform_outputs::<6, 6, 4, 4>],
        (_, 4) => [transform_inputs::<1, 8>, transform_outputs::<1, 8, 1, 4>],
        (_, 5) => [transform_inputs::<1, 8>, transform_outputs::<1, 8, 1, 5>],
        _ => [transform_inputs::<1, 8>, transform_outputs::<1, 8, 1, 6>],
    };
    Box::new(Winograd {
        tier: machine.tier,
        image,
        tiling,
        tiles,
        weights_offset: filters.compact_size(),
        gemm: Gemm::plain(machine, tiling.panels, block_tiles).streaming(4 * tiling.size() > machine.caches[1] / 2),
        transforms,
        blocks,
        // An odd number of cache lines between slots keeps them out of each other's sets.
        strides: widths.map(|width| [width, ((block_tiles * width).div_ceil(16) | 1) * 16]),
        by_block,
        chunks: if by_block { wanted.min(blocks) } else { wanted },
        threads,
        epilogue,
    })
}

impl Winograd {
    /// A tile's image, and the row and column of its first output.
    #[inline(always)]
    fn origin(&self, tile: usize) -> (usize, [usize; 2]) {
        let (line, across) = (tile / self.tiles[1], tile % self.tiles[1]);
        let first = |index: usize, dilation: usize, outputs: usize| match dilation {
            1 => index * outputs,
            _ => index / dilation * dilation * outputs + index % dilation,
        };
        let (number, down) = if self.tiles[0] == 1 { (line, 0) } else { (line / self.tiles[0], line % self.tiles[0]) };
        (
            number,
            [
                first(down, self.image.rows.dilation, self.tiling.outputs[0]),
                first(across, self.image.columns.dilation, self.tiling.outputs[1]),
            ],
        )
    }

    /// How many pixels further on lie the tiles whose data is worth fetching now.
    fn lookahead(&self) -> usize {
        let period = self.tiling.outputs[1] * self.image.columns.dilation;
        (2048 / self.image.inputs.max(self.image.outputs) / self.tiling.outputs[0]).max(1).next_multiple_of(period)
    }

    /// The elements of one block's zeros, transformed inputs and products.
    fn areas(&self) -> [usize; 3] {
        [
            self.image.inputs.next_multiple_of(16),
            self.tiling.slots() * self.strides[0][1],
            self.tiling.slots() * self.strides[1][1],
        ]
    }

    fn run_block(
        &self,
        crew: Crew<'_>,
        chunks: usize,
        areas: &Areas,
        weights: crate::Bytes,
        epilogue: &Bound<'_>,
        tiles: Range<usize>,
    ) {
        let transform = |which: usize| {
            let chunks = chunks.min(tiles.len()).min(self.threads);
            // SAFETY: the areas are this block's, and each chunk has its own tiles.
            crew.parallel_for(chunks, |chunk, _| unsafe {
                self.transforms[which](
                    self.tier,
                    self,
                    areas,
                    epilogue,
                    tiles.start,
                    share(tiles.len(), chunk, chunks),
                );
            });
        };
        let (panels, [[left_row, left_slot], [row_stride, slot_stride]]) = (&self.tiling.panels, self.strides);
        transform(0);
        let chunks = chunks.min(self.tiling.slots());
        crew.parallel_for(chunks, |chunk, _| {
            let Areas { transformed, products, .. } = *std::convert::identity(areas);
            for slot in share(self.tiling.slots(), chunk, chunks) {
                let block = Block {
                    left: transformed.wrapping_add(slot * left_slot),
                    rows: Rows::Strided(left_row),
                    right: weights.pointer::<f32>().wrapping_add(self.weights_offset + slot * panels.size()),
                    panels: 0..panels.count(),
                    target: Target {
                        start: products.wrapping_add(slot * slot_stride),
                        row_stride,
                        rows: tiles.len(),
                        columns: panels.columns,
                    },
                    epilogue: None,
                };
                // SAFETY: each slot has its own part of both areas.
                unsafe { self.gemm.multiply(&block) }
            }
        });
        transform(1);
    }
}

#[inline(always)]
unsafe fn forward_vector<S: Simd, const DOWN: usize, const ACROSS: usize>(
    s: S,
    pixels: &[[*const f32; ACROSS]; DOWN],
    (channel, lanes): (usize, usize),
    to: *mut f32,
    [slot_stride, ahead]: [usize; 2],
) {
    let mut halfway = [[s.splat(0.0); DOWN]; ACROSS];
    // SAFETY: each pixel has these channels, and each slot has room for a whole vector.
    unsafe {
        for (across, column) in halfway.iter_mut().enumerate() {
            for (value, line) in column.iter_mut().zip(pixels) {
                *value = s.load_some(line[across].add(channel), lanes);
                if across >= 2 {
                    prefetch::<false>(line[across].wrapping_add(channel + ahead).cast());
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
                s.store(to.add((down * ACROSS + across) * slot_stride + channel), value);
            }
        }
    }
}

tiered!(
    /// Transforms some tiles of the block that starts at tile `first`.
    unsafe fn transform_inputs<const DOWN: usize, const ACROSS: usize>(
        s: S,
        plan: &Winograd,
        areas: &Areas,
        _epilogue: &Bound<'_>,
        first: usize,
        tiles: Range<usize>,
    ) {
        const { assert!(DOWN <= MOST_POINTS && ACROSS <= MOST_POINTS) };
        let (image @ Image { rows, columns, inputs, .. }, [tile_stride, slot_stride]) = (plan.image, plan.strides[0]);
        let (full, strides) = (inputs / S::LANES * S::LANES, [slot_stride, plan.lookahead() * inputs]);
        for tile in tiles {
            let (number, [top, left]) = plan.origin(first + tile);
            for stretch in 0..plan.tiling.stretches {
                let mut pixels = [[areas.zeros.cast_const(); ACROSS]; DOWN];
                for (down, line) in pixels.iter_mut().enumerate() {
                    for (across, pixel) in line.iter_mut().enumerate() {
                        if let Some((row, column)) =
                            rows.source(top, down).zip(columns.source(left, stretch * plan.tiling.stretch(1) + across))
                        {
                            *pixel = areas.input.wrapping_add(image.input_offset(number, row, column));
                        }
                    }
                }
                // SAFETY: a tail's spare lanes go to the start of the next stretch, which is written later, or to
                // the row's own padding.
                unsafe {
                    let to = areas.transformed.add(tile * tile_stride + stretch * inputs);
                    for channel in (0..full).step_by(S::LANES) {
                        forward_vector(s, &pixels, (channel, S::LANES), to, strides);
                    }
                    if full < inputs {
                        forward_vector(s, &pixels, (full, inputs - full), to, strides);
                    }
                }
            }
        }
    }
);

tiered!(
    /// Transforms the products of some tiles back, and applies the epilogue.
    unsafe fn transform_outputs<const DOWN: usize, const ACROSS: usize, const HEIGHT: usize, const WIDTH: usize>(
        s: S,
        plan: &Winograd,
        areas: &Areas,
        epilogue: &Bound<'_>,
        first: usize,
        tiles: Range<usize>,
    ) {
        let (image @ Image { rows, columns, outputs, .. }, [tile_stride, slot_stride]) = (plan.image, plan.strides[1]);
        let (line_step, pixel_stride, ahead) =
            (rows.dilation * columns.output, columns.dilation * outputs, plan.lookahead());
        for tile in tiles {
            let (number, [top, left]) = plan.origin(first + tile);
            let kept = |sweep: &Sweep, start: usize, most: usize| {
                (0..most).filter(|index| start + index * sweep.dilation < sweep.output).count()
            };
            let (height, width, pixel) =
                (kept(&rows, top, HEIGHT), kept(&columns, left, WIDTH), image.output_pixel(number, top, left));
            let finish = epilogue.finish.from(pixel, 0);
            let result = Source { start: areas.output, row_stride: outputs, repeats: false };
            for matrix in epilogue.matrices().chain([&result]) {
                for (down, across) in (0..HEIGHT).flat_map(|down| (0..WIDTH).map(move |across| (down, across))) {
                    let start = matrix.from(pixel + ahead + down * line_step + across * columns.dilation, 0).start;
                    (0..outputs.min(64))
                        .step_by(16)
                        .for_each(|line| prefetch::<false>(start.wrapping_add(line).cast()));
                }
            }
            // SAFETY: the products are padded to whole vectors, and only pixels inside the result are written.
            unsafe {
                for channel in (0..outputs).step_by(S::LANES) {
                    let (from, lanes) =
                        (areas.products.add(tile * tile_stride + channel), S::LANES.min(outputs - channel));
                    let mut halfway = [[s.splat(0.0); HEIGHT]; ACROSS];
                    for (across, column) in halfway.iter_mut().enumerate() {
                        let mut slots = [s.splat(0.0); DOWN];
                        for (down, slot) in slots.iter_mut().enumerate() {
                            *slot = s.load(from.add((down * ACROSS + across) * slot_stride));
                        }
                        *column = transforms::inverse(s, slots);
                    }
                    for down in 0..height {
                        let corner = (down * line_step, channel);
                        let (mut slots, mut line) = ([s.splat(0.0); ACROSS], [[s.splat(0.0)]; WIDTH]);
                        for (slot, column) in slots.iter_mut().zip(&halfway) {
                            *slot = column[down];
                        }
                        for (value, result) in line.iter_mut().zip(transforms::inverse::<S, ACROSS, WIDTH>(s, slots)) {
                            *value = [result];
                        }
                        let to = areas.output.add((pixel + down * line_step) * outputs + channel);
                        if (width, lanes) == (WIDTH, S::LANES) {
                            finish.apply(s, &mut line, corner, (WIDTH, columns.dilation), S::LANES);
                            for (across, &[value]) in line.iter().enumerate() {
                                s.store(to.add(across * pixel_stride), value);
                            }
                        } else {
                            finish.apply(s, &mut line, corner, (width, columns.dilation), lanes);
                            for (across, &[value]) in line.iter().enumerate() {
                                if across < width {
                                    s.store_some(to.add(across * pixel_stride), lanes, value);
                                }
                            }
                        }
                    }
                }
                for row in (0..height).map(|down| pixel + down * line_step) {
                    let block = Target {
                        start: areas.output.add(row * outputs),
                        row_stride: pixel_stride,
                        rows: width,
                        columns: outputs,
                    };
                    epilogue.complete_every(columns.dilation, block, row);
                }
            }
        }
    }
);

impl Kernel for Winograd {
    fn scratch(&self) -> usize {
        4 * self.areas().iter().sum::<usize>() * if self.by_block && self.chunks > 1 { self.threads } else { 1 }
    }

    fn works_in_place(&self, input: usize) -> bool {
        self.epilogue.reads_once(input)
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let (input, weights, output, scratch) = (call.inputs[0], call.inputs[1], call.outputs[0], call.scratch);
        let (epilogue, halt) = (self.epilogue.bind(call.inputs), call.halt);
        let (sizes, total) = (self.areas(), self.image.batch * self.tiles[0] * self.tiles[1]);
        let run_blocks = |crew: Crew<'_>, chunks: usize, area: usize, blocks: Range<usize>| {
            let zeros = scratch.pointer::<f32>().wrapping_add(area * sizes.iter().sum::<usize>());
            let (transformed, products) = (zeros.wrapping_add(sizes[0]), zeros.wrapping_add(sizes[0] + sizes[1]));
            // SAFETY: this area of the scratch space is this thread's.
            unsafe { zeros.write_bytes(0, sizes[0]) };
            let areas = Areas { input: input.pointer(), output: output.pointer(), zeros, transformed, products };
            for block in halt.cut(blocks) {
                let tiles = share_by(total, 6, block, self.blocks);
                if !tiles.is_empty() {
                    self.run_block(crew, chunks, &areas, weights, &epilogue, tiles);
                }
            }
        };
        if self.by_block && self.chunks > 1 {
            call.crew.parallel_for(self.chunks, |chunk, member| {
                run_blocks(Crew::ALONE, 1, member, share(self.blocks, chunk, self.chunks))
            });
        } else {
            run_blocks(call.crew, self.chunks, 0, 0..self.blocks);
        }
        Ok(())
    }
}
