//! Winograd's convolution: 4 × 4 outputs of a 3 × 3 filter in 36 multiplications rather than 144, and 4 to 6 outputs
//! of a one-dimensional filter in 8 for each *stretch* of up to five taps.
//!
//! The result is cut into *tiles* of that size. With a dilation, a tile's inputs and outputs lie that far apart. A block
//! of tiles goes through three steps:
//!
//! 1. [`inputs`] transforms each tile's pixels into one value for each of its 36 or 8 *slots*, in every channel.
//! 2. Each slot is one matrix product, of the block's tiles by the transformed weights ([`Tiling`]).
//! 3. [`outputs`] transforms each tile's products back, and applies the epilogue.
//!
//! Every input of a tile takes part in all of its outputs, and cancels again in those whose window does not hold it.
//! That fails for an input that dwarfs the others, so [`outliers`] computes such tiles by the definition.

mod inputs;
mod outliers;
mod outputs;
mod tiling;
mod transforms;

use std::ops::Range;

use outliers::TapRecovery;
pub use tiling::Tiling;

use super::Tensors;
use super::weights::Filters;
use crate::tuned::epilogue::{BoundEpilogue, Epilogue};
use crate::tuned::image::{Image, Planar};
use crate::tuned::matrix::MatrixMut;
use crate::tuned::product::floats::{FloatOperands, Floats, TILE_ROWS};
use crate::tuned::product::{Block, MEMORY_BOUND_ROWS, nanoseconds};
use crate::tuned::rooms::Rooms;
use crate::tuned::simd::LINE_FLOATS;
use crate::tuned::walk::{share, share_by};
use crate::{Bytes, Call, Crew, Error, Kernel, Machine, Tier};

/// Transforms some of a block's tiles, which are counted from its first.
type Transform = unsafe fn(Tier, &Winograd, &TileBlock<'_>, Range<usize>);

/// The distances in an area that holds a row of channels for each slot of each tile.
#[derive(Clone, Copy)]
struct SlotStrides {
    tile: usize,
    slot: usize,
}

impl SlotStrides {
    fn new(block_tiles: usize, width: usize) -> Self {
        // An odd number of cache lines between slots keeps them out of each other's sets.
        Self { tile: width, slot: ((block_tiles * width).div_ceil(LINE_FLOATS) | 1) * LINE_FLOATS }
    }
}

struct Winograd {
    tier: Tier,
    image: Image,
    tiling: Tiling,
    /// The tiles of one image.
    tiles: Planar,
    /// Where the Winograd form starts in the packed weights.
    weights_offset: usize,
    floats: Floats,
    transform_inputs: Transform,
    transform_outputs: Transform,
    recovery: TapRecovery,
    blocks: usize,
    transformed_strides: SlotStrides,
    product_strides: SlotStrides,
    /// The chunks of whole blocks that threads take.
    block_chunks: usize,
    /// The chunks into which each step of a block is cut, where there are too few blocks to share.
    step_chunks: usize,
    threads: usize,
    /// The areas of a [`TileBlock`].
    rooms: Rooms<4>,
    epilogue: Epilogue,
}

/// One block of tiles in one run.
struct TileBlock<'a> {
    tensors: Tensors,
    epilogue: &'a BoundEpilogue<'a>,
    tiles: Range<usize>,
    /// A pixel of zeros, which stands for padding.
    zeros: *const f32,
    transformed: *mut f32,
    products: *mut f32,
    /// For each tile, whether it holds an outlier.
    has_outlier: *mut bool,
}

// SAFETY: the threads that share a block write disjoint tiles or slots of it in each step.
unsafe impl Sync for TileBlock<'_> {}

/// Where a tile lies.
#[derive(Clone, Copy)]
struct Tile {
    /// Which image of the batch.
    number: usize,
    /// Its first output.
    corner: Planar,
}

/// The fewest tiles that a block should have. Each block reads all the weights, which must be repaid, and the more so
/// once they no longer fit a cache.
fn least_block_tiles(tiling: &Tiling) -> usize {
    const LARGE_WEIGHT_BYTES: usize = 4 << 20;
    if size_of::<f32>() * tiling.size() > LARGE_WEIGHT_BYTES { 6 * TILE_ROWS } else { 3 * TILE_ROWS }
}

/// A third of the second-level cache holds a block's transformed inputs and products, beside the image and the weights.
fn most_block_tiles(machine: &Machine, tiling: &Tiling, floats_a_slot: usize) -> usize {
    const MOST: usize = 16 * TILE_ROWS;
    let fitting = machine.caches.second / 3 / size_of::<f32>() / (tiling.slots() * floats_a_slot);
    fitting.clamp(least_block_tiles(tiling), MOST) / TILE_ROWS * TILE_ROWS
}

pub fn prepare(
    machine: &Machine,
    image: Image,
    filters: &Filters,
    tiling: Tiling,
    epilogue: Epilogue,
) -> Box<dyn Kernel> {
    let tiles = tiling.tiles(&image);
    let total = image.batch * tiles.area();
    let lanes = tiling.panels.lanes;
    let transformed_width = (tiling.stretches - 1) * image.inputs + image.inputs.next_multiple_of(lanes);
    let product_width = image.outputs.next_multiple_of(lanes);

    let chunks = machine.chunks(usize::MAX, nanoseconds(total.max(MEMORY_BOUND_ROWS).saturating_mul(tiling.size())));
    // Whole blocks need no waiting between steps, which is worth making them somewhat too small.
    let shares_blocks = chunks > 1 && total >= machine.threads * least_block_tiles(&tiling) * 2 / 3;
    let mut blocks = total.div_ceil(most_block_tiles(machine, &tiling, transformed_width + product_width));
    if shares_blocks {
        blocks = blocks.next_multiple_of(machine.threads);
    }
    let block_chunks = if shares_blocks { chunks.min(blocks) } else { 1 };
    let block_tiles = total.div_ceil(TILE_ROWS).div_ceil(blocks) * TILE_ROWS;

    let transformed_strides = SlotStrides::new(block_tiles, transformed_width);
    let product_strides = SlotStrides::new(block_tiles, product_width);
    let areas = [
        image.inputs,
        tiling.slots() * transformed_strides.slot,
        tiling.slots() * product_strides.slot,
        block_tiles.div_ceil(size_of::<f32>()),
    ];
    let is_uncached = size_of::<f32>() * tiling.size() > machine.caches.second / 2;
    Box::new(Winograd {
        tier: machine.tier,
        image,
        tiling,
        tiles,
        weights_offset: filters.compact_size(),
        floats: Floats::contiguous(machine, tiling.panels, block_tiles).uncached(is_uncached),
        transform_inputs: inputs::transform_for(&tiling),
        transform_outputs: outputs::transform_for(&tiling),
        recovery: TapRecovery::new(&tiling),
        blocks,
        transformed_strides,
        product_strides,
        block_chunks,
        step_chunks: if shares_blocks { 1 } else { chunks.min(tiling.slots() * tiling.panels.count()) },
        threads: machine.threads,
        rooms: Rooms::new(machine, block_chunks, areas),
        epilogue,
    })
}

impl Winograd {
    /// The tile with this number in the whole batch.
    #[inline(always)]
    fn tile(&self, index: usize) -> Tile {
        // With a dilation, that many tiles interleave before the next group of them starts.
        let first_output = |index: usize, dilation: usize, outputs: usize| match dilation {
            1 => index * outputs,
            _ => index / dilation * dilation * outputs + index % dilation,
        };
        let line = index / self.tiles.across;
        let number = if self.tiles.down == 1 { line } else { line / self.tiles.down };
        let corner = Planar {
            down: first_output(line - number * self.tiles.down, self.image.rows.dilation, self.tiling.outputs.down),
            across: first_output(index % self.tiles.across, self.image.columns.dilation, self.tiling.outputs.across),
        };
        Tile { number, corner }
    }

    /// How many of a tile's outputs lie within the result.
    #[inline(always)]
    fn kept_outputs(&self, tile: Tile, outputs: Planar) -> Planar {
        let Image { rows, columns, .. } = self.image;
        Planar {
            down: (0..outputs.down).filter(|index| tile.corner.down + index * rows.dilation < rows.output).count(),
            across: (0..outputs.across)
                .filter(|index| tile.corner.across + index * columns.dilation < columns.output)
                .count(),
        }
    }

    /// The channels of one of a tile's input pixels, or zeros if that is padding.
    #[inline(always)]
    fn pixel(&self, block: &TileBlock<'_>, tile: Tile, point: Planar) -> *const f32 {
        match self.image.tap_offset(tile.number, tile.corner, point) {
            Some(offset) => block.tensors.input.wrapping_add(offset),
            None => block.zeros,
        }
    }

    /// The [pixels](Self::pixel) of the stretch of a tile that starts at this tap across, column by column.
    #[inline(always)]
    fn pixels<const DOWN: usize, const ACROSS: usize>(
        &self,
        block: &TileBlock<'_>,
        tile: Tile,
        first_tap: usize,
    ) -> [[*const f32; DOWN]; ACROSS] {
        let Image { rows, columns, inputs, .. } = self.image;
        let mut pixels = [[block.zeros; DOWN]; ACROSS];
        let last = Planar { down: DOWN - 1, across: first_tap + ACROSS - 1 };
        // Most tiles touch no padding. With few channels, testing each of their pixels would show in the time.
        if let Some(first) = self.image.tap_offset(tile.number, tile.corner, Planar { down: 0, across: first_tap })
            && self.image.tap_offset(tile.number, tile.corner, last).is_some()
        {
            for (across, column) in pixels.iter_mut().enumerate() {
                let top = block.tensors.input.wrapping_add(first + across * columns.dilation * inputs);
                for (down, pixel) in column.iter_mut().enumerate() {
                    *pixel = top.wrapping_add(down * rows.dilation * columns.input * inputs);
                }
            }
        } else {
            for (across, column) in pixels.iter_mut().enumerate() {
                for (down, pixel) in column.iter_mut().enumerate() {
                    *pixel = self.pixel(block, tile, Planar { down, across: first_tap + across });
                }
            }
        }
        pixels
    }

    /// How many pixels further on lie the tiles whose data is worth fetching now.
    fn lookahead(&self) -> usize {
        /// Transforming this many elements takes about as long as memory takes to answer.
        const FLOATS_AHEAD: usize = 2048;
        let period = self.tiling.outputs.across * self.image.columns.dilation;
        let column_floats = self.image.inputs.max(self.image.outputs) * self.tiling.outputs.down;
        (FLOATS_AHEAD / column_floats).max(1).next_multiple_of(period)
    }

    /// Takes a block through the three steps.
    ///
    /// # Safety
    /// The block must be of one call, with tiles and a room that are this crew's alone.
    unsafe fn run_block(&self, crew: Crew<'_>, block: &TileBlock<'_>) {
        let tiles = block.tiles.len();
        let transform = |transform: Transform| {
            let chunks = self.step_chunks.min(tiles).min(self.threads);
            // SAFETY: the caller vouches for the block, and each chunk has its own tiles of it.
            crew.parallel_for(chunks, |chunk, _| unsafe {
                transform(self.tier, self, block, share(tiles, chunk, chunks))
            });
        };
        transform(self.transform_inputs);
        // There are too few slots to go round many threads, so a chunk may have only some panels of one.
        let panels = self.tiling.panels.count();
        crew.parallel_for(self.step_chunks, |chunk, _| {
            let own = share(self.tiling.slots() * panels, chunk, self.step_chunks);
            for slot in own.start / panels..own.end.div_ceil(panels) {
                let first = slot * panels;
                // SAFETY: the inputs have been transformed, and each panel of each slot is in one chunk.
                unsafe { self.multiply_slot(block, slot, own.start.saturating_sub(first)..panels.min(own.end - first)) }
            }
        });
        transform(self.transform_outputs);
    }

    /// # Safety
    /// The block's inputs must have been transformed, and no other thread may use these panels of this slot's products.
    unsafe fn multiply_slot(&self, block: &TileBlock<'_>, slot: usize, own_panels: Range<usize>) {
        let panels = &self.tiling.panels;
        let operands = FloatOperands::strided(
            block.transformed.wrapping_add(slot * self.transformed_strides.slot),
            self.transformed_strides.tile,
            block.tensors.weights.wrapping_add(self.weights_offset + slot * panels.size()),
        );
        let target = MatrixMut {
            start: block.products.wrapping_add(slot * self.product_strides.slot),
            row_stride: self.product_strides.tile,
            rows: block.tiles.len(),
            columns: panels.columns,
        };
        // SAFETY: both areas have a row for each of the block's tiles in this slot, and the weights have its panels.
        unsafe { Block { panels: own_panels, target, epilogue: None }.multiply(&self.floats, &operands) }
    }
}

impl Kernel for Winograd {
    fn scratch(&self) -> usize {
        self.rooms.bytes()
    }

    fn works_in_place(&self, input: usize) -> bool {
        self.epilogue.reads_once(input)
    }

    fn chunks(&self) -> usize {
        self.block_chunks.max(self.step_chunks)
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Call { scratch, halt, .. } = *call;
        let tensors = &Tensors::of(call);
        let epilogue = &self.epilogue.bind(call.inputs);
        let total = self.image.batch * self.tiles.area();
        let run_blocks = |crew: Crew<'_>, room: [Bytes; 4], blocks: Range<usize>| {
            let [zeros, transformed, products, has_outlier] = room;
            // SAFETY: the room is this crew's, and its other members have not started.
            unsafe { zeros.as_slice_mut::<f32>() }.fill(0.0);
            for block in halt.cut(blocks) {
                let block = TileBlock {
                    tensors: *tensors,
                    epilogue,
                    tiles: share_by(total, TILE_ROWS, block, self.blocks),
                    zeros: zeros.pointer(),
                    transformed: transformed.pointer(),
                    products: products.pointer(),
                    has_outlier: has_outlier.pointer(),
                };
                if !block.tiles.is_empty() {
                    // SAFETY: all is of this call, each block is given to one crew, and the room is that crew's.
                    unsafe { self.run_block(crew, &block) };
                }
            }
        };
        if self.block_chunks > 1 {
            call.crew.parallel_for(self.block_chunks, |chunk, member| {
                run_blocks(
                    Crew::ALONE,
                    self.rooms.areas(scratch, member),
                    share(self.blocks, chunk, self.block_chunks),
                );
            });
        } else {
            run_blocks(call.crew, self.rooms.areas(scratch, 0), 0..self.blocks);
        }
        Ok(())
    }
}
