//! Matrix products of `f64` and of wide integers, and those of any such type or `f32` that are a few dot products or one row.
//!
//! A *tile* of results stays in registers while it takes in a *panel* of the right-hand side, which is packed just before
//! its use and stays in the first-level cache for a block of rows. A long sum goes in *passes*, each of which carries on from
//! the partial sums in the result. So every sum runs in the order of its terms, however the work is cut.

use std::marker::PhantomData;
use std::ops::Range;

use oarlock_ir::DType;

use super::Width;
use super::number::Number;
use crate::tuned::copy::copy_matrix;
use crate::tuned::rooms::Rooms;
use crate::tuned::walk::{Axes, Axis, even_part, share, share_by};
use crate::{Bytes, Call, Error, Kernel, Layout, Machine, Request};

/// A tile has this many rows of one cache line. Its 12 vectors of AVX2 leave registers for the operands.
const TILE_ROWS: usize = 6;
/// The terms of a pass. A panel then takes half of a first-level cache.
const PASS: usize = 256;
/// The rows of a block. One pass of them, in `f64`, takes half of a second-level cache.
const BLOCK_ROWS: usize = 22 * TILE_ROWS;
/// The results of a single row are shared among threads in multiples of this many.
const COLUMN_UNIT: usize = 64;
/// About how many terms a nanosecond adds.
const TERMS_A_NANOSECOND: usize = 16;
/// A term that comes from memory takes about this many times as long as one in a tile.
const SLOWDOWN: usize = 4;

/// Whether products of this type run here, and so take a right-hand side with any strides.
pub fn takes(dtype: DType) -> bool {
    matches!(dtype, DType::F64 | DType::I32 | DType::U32 | DType::I64 | DType::U64)
}

/// A batch of products `[rows, depth] × [depth, columns]`.
struct Products {
    /// The batch, with the strides of the two sides.
    batch: Axes<2>,
    rows: usize,
    depth: usize,
    columns: usize,
    /// The distance between the rows of the left-hand side, each of which is contiguous.
    row_stride: usize,
    /// The distances between the rows, and between the columns, of the right-hand side.
    depth_stride: usize,
    column_stride: usize,
}

impl Products {
    fn new(request: &Request<'_>) -> Self {
        let [left, right] = [0, 1].map(|operand| request.operands[operand].layout);
        let mut right = right.clone();
        if right.rank() == 1 {
            right.shape.push(1);
            right.strides.push(0);
        }
        let rank = left.rank().max(right.rank());
        let strides = [left, &right].map(|side: &Layout| side.broadcast_strides(rank));
        let mut batch = Axes::over(&request.results[0].shape[..rank - 2], &strides);
        let mut rows = left.rank().checked_sub(2).map_or(1, |axis| left.shape[axis]);
        let mut row_stride = strides[0][rank - 2];
        // Products that share their right-hand side are one taller product.
        if let [left_stride, 0] = batch.inner_strides()
            && (rows == 1 || left_stride as usize == rows * row_stride)
        {
            row_stride = left_stride as usize / rows;
            rows *= batch.pop().length;
        }
        let depth = right.shape[right.rank() - 2];
        let columns = right.shape[right.rank() - 1];
        let depth_stride = strides[1][rank - 2];
        Self { batch, rows, depth, columns, row_stride, depth_stride, column_stride: strides[1][rank - 1] }
    }

    fn nanoseconds(&self) -> usize {
        (self.batch.count() * self.rows * self.columns).saturating_mul(self.depth) / TERMS_A_NANOSECOND
    }

    /// Whether both sides are contiguous along the sum, and one has too few vectors for packing the other to pay.
    fn are_dots(&self) -> bool {
        /// Below this, adding up a vector's lanes would be most of the time.
        const LEAST_DEPTH: usize = 32;
        const MOST_VECTORS: usize = 2;
        self.depth_stride == 1 && self.depth >= LEAST_DEPTH && self.rows.min(self.columns) <= MOST_VECTORS
    }

    /// Whether one row multiplies long and contiguous rows, which packing would only read a second time.
    fn is_one_row(&self) -> bool {
        self.rows == 1 && self.column_stride == 1 && self.columns >= COLUMN_UNIT
    }
}

/// Whether a product of `f32` whose right-hand side is not packed is quicker here than in tiles.
pub fn suits_floats(request: &Request<'_>) -> bool {
    let right = request.operands[1].layout;
    right.dtype == DType::F32 && right.count() > 0 && {
        let products = Products::new(request);
        products.are_dots() || products.is_one_row()
    }
}

/// The product of operands that are not empty, unless only another kernel can do it.
pub fn prepare(machine: &Machine, request: &Request<'_>) -> Option<Box<dyn Kernel>> {
    let products = Products::new(request);
    let are_dots = products.are_dots();
    // Integers wrap, so their sign makes no difference.
    Some(match request.operands[1].layout.dtype {
        DType::F32 if are_dots => Dots::<f32>::boxed(machine, products),
        DType::F64 if are_dots => Dots::<f64>::boxed(machine, products),
        DType::F32 if products.is_one_row() => OneRow::<f32>::boxed(machine, products),
        DType::F64 if products.is_one_row() => OneRow::<f64>::boxed(machine, products),
        DType::F64 => Tiles::<f64, 8>::boxed(machine, products),
        DType::I32 | DType::U32 => Tiles::<i32, 16>::boxed(machine, products),
        DType::I64 | DType::U64 => Tiles::<i64, 8>::boxed(machine, products),
        _ => return None,
    })
}

struct Dots<T> {
    width: Width,
    products: Products,
    chunks: usize,
    element: PhantomData<T>,
}

impl<T: Number> Dots<T> {
    fn boxed(machine: &Machine, products: Products) -> Box<dyn Kernel> {
        let units = products.batch.count() * products.rows.max(products.columns);
        let chunks = machine.chunks(units, products.nanoseconds().saturating_mul(SLOWDOWN));
        Box::new(Self { width: Width::new(machine.tier.lanes()), products, chunks, element: PhantomData })
    }
}

/// The terms are spread over several vectors of sums, which are then added pairwise.
#[inline(always)]
fn dot<T: Number>(a: &[T], b: &[T], fuses: bool) -> T {
    const SPREAD: usize = 32;
    let (a_body, a_tail) = a.as_chunks::<SPREAD>();
    let (b_body, b_tail) = b.as_chunks::<SPREAD>();
    let mut sums = [T::ZERO; SPREAD];
    for (a, b) in a_body.iter().zip(b_body) {
        for lane in 0..SPREAD {
            sums[lane] = a[lane].times_plus(b[lane], sums[lane], fuses);
        }
    }
    // Without this, the compiler shapes the loop above after the narrow steps below.
    let mut sums = std::hint::black_box(sums);
    for half in [16, 8, 4, 2, 1] {
        for lane in 0..half {
            sums[lane] = sums[lane].plus(sums[lane + half]);
        }
    }
    a_tail.iter().zip(b_tail).fold(sums[0], |sum, (&a, &b)| a.times_plus(b, sum, fuses))
}

impl<T: Number> Kernel for Dots<T> {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Products { ref batch, rows, depth, columns, row_stride, column_stride, .. } = self.products;
        let [left, right] = [0, 1].map(|operand| call.input::<T>(operand));
        let output = call.outputs[0];
        // The longer side is read once, and the other stays in the cache.
        let longer = rows.max(columns);
        call.crew.parallel_for(self.chunks, |chunk, _| {
            for unit in share(batch.count() * longer, chunk, self.chunks) {
                let product = unit / longer;
                let [left_start, right_start] = batch.offsets(product).map(|offset| offset as usize);
                for other in 0..rows.min(columns) {
                    let (row, column) = if rows < columns { (other, unit % longer) } else { (unit % longer, other) };
                    let a = &left[left_start + row * row_stride..][..depth];
                    let b = &right[right_start + column * column_stride..][..depth];
                    let position = (product * rows + row) * columns + column;
                    // SAFETY: each unit has its own row or column of one product's result.
                    let result = unsafe { output.elements_mut::<T>(position..position + 1) };
                    result[0] = self.width.run_fusing(
                        #[inline(always)]
                        |fuses| dot(a, b, fuses),
                    );
                }
            }
        });
        Ok(())
    }
}

/// Adds up the rows of the right-hand side where they lie, each by its element of the one row on the left.
struct OneRow<T> {
    width: Width,
    products: Products,
    /// Into how many tasks each product's columns are split.
    parts: usize,
    chunks: usize,
    element: PhantomData<T>,
}

impl<T: Number> OneRow<T> {
    fn boxed(machine: &Machine, products: Products) -> Box<dyn Kernel> {
        let count = products.batch.count();
        // Long stretches of a row are read faster than short ones, so a product has no more parts than there are threads.
        let parts = machine.threads.div_ceil(count).min(products.columns / COLUMN_UNIT);
        let chunks = machine.chunks(count * parts, products.nanoseconds().saturating_mul(SLOWDOWN));
        let parts = parts.min(chunks);
        Box::new(Self { width: Width::new(machine.tier.lanes()), products, parts, chunks, element: PhantomData })
    }
}

/// The sums take in four rows at a time, in order.
#[inline(always)]
fn add_rows<T: Number>(factors: &[T], right: &[T], stride: usize, sums: &mut [T], fuses: bool) {
    let length = sums.len();
    let row = |term: usize| &right[term * stride..][..length];
    sums.fill(T::ZERO);
    let (fours, rest) = factors.as_chunks::<4>();
    for (four, factors) in fours.iter().enumerate() {
        let rows = [row(4 * four), row(4 * four + 1), row(4 * four + 2), row(4 * four + 3)];
        for (column, sum) in sums.iter_mut().enumerate() {
            *sum = (0..4).fold(*sum, |sum, term| factors[term].times_plus(rows[term][column], sum, fuses));
        }
    }
    for (term, factor) in rest.iter().enumerate() {
        for (sum, &element) in sums.iter_mut().zip(row(4 * fours.len() + term)) {
            *sum = factor.times_plus(element, *sum, fuses);
        }
    }
}

impl<T: Number> Kernel for OneRow<T> {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Products { ref batch, depth, columns, depth_stride, .. } = self.products;
        let [left, right] = [0, 1].map(|operand| call.input::<T>(operand));
        let output = call.outputs[0];
        call.crew.parallel_for(self.chunks, |chunk, _| {
            for task in share(batch.count() * self.parts, chunk, self.chunks) {
                let product = task / self.parts;
                let own = share_by(columns, COLUMN_UNIT, task % self.parts, self.parts);
                let [left_start, right_start] = batch.offsets(product).map(|offset| offset as usize);
                // SAFETY: each task has its own columns of one product's result.
                let sums = unsafe { output.elements_mut(product * columns + own.start..product * columns + own.end) };
                self.width.run_fusing(
                    #[inline(always)]
                    |fuses| {
                        add_rows(
                            &left[left_start..][..depth],
                            &right[right_start + own.start..],
                            depth_stride,
                            sums,
                            fuses,
                        )
                    },
                );
            }
        });
        Ok(())
    }
}

/// A product in tiles of `COLUMNS` columns.
struct Tiles<T, const COLUMNS: usize> {
    width: Width,
    products: Products,
    block_rows: usize,
    /// Into how many tasks the panels of one block are split.
    panel_parts: usize,
    /// Each thread's panel.
    rooms: Rooms<1>,
    chunks: usize,
    element: PhantomData<T>,
}

/// The part of one product that a panel is packed for.
struct Strip {
    /// Where the product's result starts.
    start: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    terms: Range<usize>,
}

impl<T: Number, const COLUMNS: usize> Tiles<T, COLUMNS> {
    fn boxed(machine: &Machine, products: Products) -> Box<dyn Kernel> {
        let block_rows = even_part(products.rows, BLOCK_ROWS).next_multiple_of(TILE_ROWS);
        let blocks = products.batch.count() * products.rows.div_ceil(block_rows);
        let panels = products.columns.div_ceil(COLUMNS);
        let chunks = machine.chunks(blocks * panels, products.nanoseconds());
        let panel_floats = products.depth.min(PASS) * size_of::<[T; COLUMNS]>() / size_of::<f32>();
        Box::new(Self {
            width: Width::new(machine.tier.lanes()),
            products,
            block_rows,
            panel_parts: chunks.div_ceil(blocks).min(panels),
            rooms: Rooms::new(machine, chunks, [panel_floats]),
            chunks,
            element: PhantomData,
        })
    }

    /// Copies the strip's part of a right-hand side. Columns beyond its end are zeros.
    fn pack(&self, right: &[T], strip: &Strip, panel: &mut [[T; COLUMNS]]) {
        let Products { depth_stride, column_stride, .. } = self.products;
        let source = &right[strip.terms.start * depth_stride + strip.columns.start * column_stride..];
        if strip.columns.len() < COLUMNS {
            panel.fill([T::ZERO; COLUMNS]);
        } else if column_stride == 1 {
            for (term, row) in panel.iter_mut().enumerate() {
                row.copy_from_slice(&source[term * depth_stride..][..COLUMNS]);
            }
            return;
        }
        let down = Axis { length: panel.len(), strides: [depth_stride as isize, COLUMNS as isize] };
        let across = Axis { length: strip.columns.len(), strides: [column_stride as isize, 1] };
        // SAFETY: the strip's terms and columns lie within the operand, and the panel has a whole row for each term.
        unsafe { copy_matrix(source.as_ptr(), panel.as_flattened_mut().as_mut_ptr(), down, across) };
    }

    /// Adds one pass's terms to a strip of the result.
    ///
    /// # Safety
    /// Nothing else may use the strip's elements of `output`.
    unsafe fn multiply(&self, left: &[T], panel: &[[T; COLUMNS]], strip: &Strip, output: Bytes) {
        let Products { columns, row_stride, .. } = self.products;
        for top in strip.rows.clone().step_by(TILE_ROWS) {
            let rows = top..strip.rows.end.min(top + TILE_ROWS);
            let results = |row: usize| {
                let start = strip.start + row * columns;
                // SAFETY: this is a row of the caller's strip, and only one such slice is held at a time.
                unsafe { output.elements_mut::<T>(start + strip.columns.start..start + strip.columns.end) }
            };
            let mut tile = [[T::ZERO; COLUMNS]; TILE_ROWS];
            if strip.terms.start > 0 {
                for (sums, row) in tile.iter_mut().zip(rows.clone()) {
                    sums[..strip.columns.len()].copy_from_slice(results(row));
                }
            }
            // A short tile repeats its last row.
            let factors =
                std::array::from_fn(|row| &left[(top + row).min(rows.end - 1) * row_stride + strip.terms.start..]);
            self.width.run_fusing(
                #[inline(always)]
                |fuses| add_terms(factors, panel, &mut tile, fuses),
            );
            for (sums, row) in tile.iter().zip(rows) {
                results(row).copy_from_slice(&sums[..strip.columns.len()]);
            }
        }
    }
}

#[inline(always)]
fn add_terms<T: Number, const COLUMNS: usize>(
    factors: [&[T]; TILE_ROWS],
    panel: &[[T; COLUMNS]],
    tile: &mut [[T; COLUMNS]; TILE_ROWS],
    fuses: bool,
) {
    let mut sums = *tile;
    for term in 0..panel.len() {
        let others = panel[term];
        for row in 0..TILE_ROWS {
            let factor = factors[row][..panel.len()][term];
            for column in 0..COLUMNS {
                sums[row][column] = factor.times_plus(others[column], sums[row][column], fuses);
            }
        }
    }
    *tile = sums;
}

impl<T: Number, const COLUMNS: usize> Kernel for Tiles<T, COLUMNS> {
    fn scratch(&self) -> usize {
        self.rooms.bytes()
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Products { ref batch, rows, depth, columns, .. } = self.products;
        let Call { outputs, scratch, halt, .. } = *call;
        let [left, right] = [0, 1].map(|operand| call.input::<T>(operand));
        let blocks = rows.div_ceil(self.block_rows);
        call.crew.parallel_for(self.chunks, |chunk, member| {
            let [room] = self.rooms.areas(scratch, member);
            // SAFETY: each member has its own room.
            let room = unsafe { room.as_slice_mut::<T>() }.as_chunks_mut::<COLUMNS>().0;
            for task in halt.cut(share(batch.count() * blocks * self.panel_parts, chunk, self.chunks)) {
                let block = task / self.panel_parts;
                let product = block / blocks;
                let top = block % blocks * self.block_rows;
                let panels = share(columns.div_ceil(COLUMNS), task % self.panel_parts, self.panel_parts);
                let [left_start, right_start] = batch.offsets(product).map(|offset| offset as usize);
                for first_term in halt.cut((0..depth).step_by(PASS)) {
                    for panel in panels.clone() {
                        let strip = Strip {
                            start: product * rows * columns,
                            rows: top..rows.min(top + self.block_rows),
                            columns: panel * COLUMNS..columns.min((panel + 1) * COLUMNS),
                            terms: first_term..depth.min(first_term + PASS),
                        };
                        let packed = &mut room[..strip.terms.len()];
                        self.pack(&right[right_start..], &strip, packed);
                        // SAFETY: each task has its own rows and panels of one product's result.
                        unsafe { self.multiply(&left[left_start..], packed, &strip, outputs[0]) };
                    }
                }
            }
        });
        Ok(())
    }
}
