//! Copies between any two strided layouts: views, transposes and concatenations.

use std::ops::Range;

use super::typed::Width;
use super::walk::{Axes, Axis, share_matrix};
use crate::{Call, Error, Kernel, Layout, Machine};

/// About how many bytes a nanosecond copies, where rows are contiguous and where they are not.
const CONTIGUOUS_SPEED: usize = 20;
const STRIDED_SPEED: usize = 6;
/// A transpose goes in bands of this many rows, so that each cache line of the source is used whole.
const BAND: usize = 16;
/// The index of each side among an axis's strides.
const SOURCE: usize = 0;
const TARGET: usize = 1;

/// A way to read a tensor that, unlike a [`Layout`], may run backwards.
#[derive(Clone, Debug)]
pub struct Window {
    /// The element that is read first.
    pub start: usize,
    /// The length of each axis, and the distance between neighbours along it.
    pub axes: smallvec::SmallVec<[(usize, isize); 6]>,
}

impl From<&Layout> for Window {
    fn from(layout: &Layout) -> Self {
        Self { start: 0, axes: layout.axes().map(|(length, stride)| (length, stride as isize)).collect() }
    }
}

/// One input of a copy, and where in the result it goes.
#[derive(Clone, Debug)]
pub struct Part {
    /// Which input.
    pub input: usize,
    /// What is read of it.
    pub source: Window,
    /// The element of the result that receives the first.
    pub offset: usize,
}

/// Copies each part into a block of a result that has the strides of `target`.
pub fn copy(machine: &Machine, parts: impl IntoIterator<Item = Part>, target: &Layout) -> Box<dyn Kernel> {
    let transfer = |part: Part| {
        let axes = part.source.axes.iter().zip(&target.strides);
        let mut rows = Axes::new(axes.map(|(&(length, from), &to)| Axis { length, strides: [from, to as isize] }));
        let columns = rows.pop();
        // A transpose goes tile by tile, so the axis along which the source is contiguous moves next to the columns.
        if let Some(position) = rows.0.iter().position(|axis| axis.strides[SOURCE] == 1 && columns.strides[SOURCE] > 1)
        {
            rows.0[position..].rotate_left(1);
        }
        let bytes = rows.count() * columns.length * target.dtype.size();
        let bytes_a_nanosecond = if columns.strides == [1, 1] { CONTIGUOUS_SPEED } else { STRIDED_SPEED };
        let chunks = machine.chunks(bytes, bytes / bytes_a_nanosecond);
        Transfer {
            input: part.input,
            starts: [part.source.start as isize, part.offset as isize],
            rows,
            columns,
            chunks,
        }
    };
    let parts = parts.into_iter().filter(|part| part.source.axes.iter().all(|&(length, _)| length > 0));
    Box::new(Copier { transfers: parts.map(transfer).collect(), width: target.dtype.size() })
}

/// Makes a dense copy of input 0.
pub fn densify(machine: &Machine, source: &Layout) -> Box<dyn Kernel> {
    copy(machine, [Part { input: 0, source: source.into(), offset: 0 }], &Layout::dense(source.dtype, &source.shape))
}

/// The copy of one [`Part`], as a matrix.
struct Transfer {
    input: usize,
    starts: [isize; 2],
    rows: Axes<2>,
    columns: Axis<2>,
    chunks: usize,
}

struct Copier {
    transfers: Vec<Transfer>,
    /// The bytes of an element.
    width: usize,
}

impl Copier {
    fn run_as<T: Copy>(&self, call: &Call<'_>) {
        for Transfer { input, starts, rows, columns, chunks } in &self.transfers {
            let source = call.inputs[*input];
            let target = call.outputs[0];
            call.crew.parallel_for(*chunks, |chunk, _| {
                let part = share_matrix(rows.count(), columns.length, chunk, *chunks);
                let first_column = part.columns.start as isize;
                let across = Axis { length: part.columns.len(), ..*columns };
                rows.for_each_run(part.rows, |offsets, count| {
                    let at = |side: usize| starts[side] + offsets[side] + first_column * columns.strides[side];
                    let from = source.pointer::<T>().wrapping_offset(at(SOURCE));
                    let to = target.pointer::<T>().wrapping_offset(at(TARGET));
                    let down = Axis { length: count, strides: rows.inner_strides() };
                    // SAFETY: these rows and columns lie within both layouts, and no other chunk writes them.
                    unsafe { copy_matrix(from, to, down, across) }
                });
            });
        }
    }
}

impl Kernel for Copier {
    fn chunks(&self) -> usize {
        self.transfers.iter().map(|transfer| transfer.chunks).max().unwrap_or(1)
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        match self.width {
            1 => self.run_as::<u8>(call),
            2 => self.run_as::<u16>(call),
            4 => self.run_as::<f32>(call),
            _ => self.run_as::<u64>(call),
        }
        Ok(())
    }
}

/// Copies a matrix. Each axis gives the source's stride, then the target's.
///
/// # Safety
/// Every element that the strides reach must be readable at `from` and writable at `to`, and the two must not overlap.
pub unsafe fn copy_matrix<T: Copy>(from: *const T, to: *mut T, rows: Axis<2>, columns: Axis<2>) {
    /// Rows of `f32` that lie a multiple of this apart fall in one or two sets of the cache, too few for a band.
    const ALIASING_STRIDE: isize = 512;
    /// Shorter rows are quicker to copy element by element than with a call.
    const LEAST_ROW: usize = 4;
    let offset = |side: usize, row: usize, column: usize| {
        row as isize * rows.strides[side] + column as isize * columns.strides[side]
    };
    let source = |row, column| from.wrapping_offset(offset(SOURCE, row, column));
    let target = |row, column| to.wrapping_offset(offset(TARGET, row, column));
    // The longer side is the inner loop.
    let copy_elements = |rows: Range<usize>, columns: Range<usize>| {
        // SAFETY: every use below stays within the matrix.
        let one = |row, column| unsafe { *target(row, column) = *source(row, column) };
        if rows.len() > columns.len() {
            columns.for_each(|column| rows.clone().for_each(|row| one(row, column)));
        } else {
            rows.for_each(|row| columns.clone().for_each(|column| one(row, column)));
        }
    };

    // SAFETY: this copies the same matrix, if it copies anything.
    if const { matches!(size_of::<T>(), 1 | 4) } && unsafe { copy_interleaved(from, to, rows, columns) } {
        return;
    }
    let writes_rows = columns.strides[TARGET] == 1 && columns.length >= LEAST_ROW;
    if writes_rows && columns.strides[SOURCE] == 1 {
        for row in 0..rows.length {
            // SAFETY: the row is contiguous on both sides.
            unsafe { target(row, 0).copy_from_nonoverlapping(source(row, 0), columns.length) };
        }
    } else if writes_rows && columns.strides[SOURCE] == 0 {
        for row in 0..rows.length {
            // SAFETY: the row is contiguous in the target, and one element in the source.
            unsafe { std::slice::from_raw_parts_mut(target(row, 0), columns.length).fill(*source(row, 0)) };
        }
    } else if writes_rows && rows.strides[SOURCE] == 1 && rows.length.min(columns.length) >= square_side::<T>() {
        let side = square_side::<T>();
        let height = rows.length / side * side;
        let width = columns.length / side * side;
        for top in (0..height).step_by(BAND) {
            let band = top..height.min(top + BAND);
            let mut done = 0;
            if const { size_of::<T>() == 4 } && band.len() == BAND && rows.strides[TARGET] % ALIASING_STRIDE == 0 {
                done = width / BAND * BAND;
                for column in (0..done).step_by(BAND) {
                    let from = source(top, column);
                    // SAFETY: the tile is within the matrix.
                    unsafe { transpose_tile(from, columns.strides[SOURCE], target(top, column), rows.strides[TARGET]) }
                }
            }
            for column in (done..width).step_by(side) {
                for row in band.clone().step_by(side) {
                    let from = source(row, column);
                    // SAFETY: the square is within the matrix.
                    unsafe {
                        transpose_square(from, columns.strides[SOURCE], target(row, column), rows.strides[TARGET])
                    }
                }
            }
            copy_elements(band, width..columns.length);
        }
        copy_elements(height..rows.length, 0..columns.length);
    } else {
        // A narrow matrix gets taller bands, whose columns are then long loops.
        let band = if columns.length < BAND { BAND * BAND } else { BAND };
        for top in (0..rows.length).step_by(band) {
            copy_elements(top..rows.length.min(top + band), 0..columns.length);
        }
    }
}

/// Copies a matrix in which two to four rows are interleaved on one side, as a photo's colours are, or that takes every
/// other element. With the count as a constant, the compiler does these in shuffles. It returns whether the matrix is such.
///
/// # Safety
/// As for [`copy_matrix`].
#[inline(always)]
unsafe fn copy_interleaved<T: Copy>(from: *const T, to: *mut T, rows: Axis<2>, columns: Axis<2>) -> bool {
    /// Shorter loops would be mostly their tails.
    const LEAST_LENGTH: usize = 16;
    if columns.strides[TARGET] != 1 {
        return false;
    }
    let separates = rows.strides[SOURCE] == 1 && columns.strides[SOURCE] == rows.length as isize;
    let joins = rows.strides == [1, columns.length as isize];
    // SAFETY: each arm copies the caller's matrix, whose strides have been seen to be the ones that it assumes.
    unsafe {
        match (rows.length, columns.length) {
            (2, LEAST_LENGTH..) if separates => separate::<T, 2>(from, to, rows.strides[TARGET], columns.length),
            (3, LEAST_LENGTH..) if separates => separate::<T, 3>(from, to, rows.strides[TARGET], columns.length),
            (4, LEAST_LENGTH..) if separates => separate::<T, 4>(from, to, rows.strides[TARGET], columns.length),
            (LEAST_LENGTH.., 2) if joins => join::<T, 2>(from, columns.strides[SOURCE], to, rows.length),
            (LEAST_LENGTH.., 3) if joins => join::<T, 3>(from, columns.strides[SOURCE], to, rows.length),
            (LEAST_LENGTH.., 4) if joins => join::<T, 4>(from, columns.strides[SOURCE], to, rows.length),
            (_, LEAST_LENGTH..) if columns.strides[SOURCE] == 2 => take_every_other(from, to, rows, columns.length),
            _ => return false,
        }
    }
    true
}

/// Copying gives the same whatever the instructions, so it takes the widest that there are.
fn widest() -> Width {
    Width::new(usize::MAX)
}

/// # Safety
/// `length` groups of `N` must be readable at `from`, and `N` rows of `length` that lie `stride` apart writable at `to`.
unsafe fn separate<T: Copy, const N: usize>(from: *const T, to: *mut T, stride: isize, length: usize) {
    widest().run(
        #[inline(always)]
        move || {
            for index in 0..length {
                for row in 0..N {
                    // SAFETY: this is an element of one of the groups, and its place in one of the rows.
                    unsafe { *to.offset(row as isize * stride).add(index) = *from.add(index * N + row) };
                }
            }
        },
    );
}

/// # Safety
/// `N` rows of `length` that lie `stride` apart must be readable at `from`, and `length` groups of `N` writable at `to`.
unsafe fn join<T: Copy, const N: usize>(from: *const T, stride: isize, to: *mut T, length: usize) {
    widest().run(
        #[inline(always)]
        move || {
            for index in 0..length {
                for row in 0..N {
                    // SAFETY: this is an element of one of the rows, and its place in one of the groups.
                    unsafe { *to.add(index * N + row) = *from.offset(row as isize * stride).add(index) };
                }
            }
        },
    );
}

/// # Safety
/// In each row, every other element must be readable at `from`, and `length` contiguous ones writable at `to`.
unsafe fn take_every_other<T: Copy>(from: *const T, to: *mut T, rows: Axis<2>, length: usize) {
    /// The elements of one step. The last step of a row may overlap the one before it.
    const STEP: usize = 8;
    widest().run(
        #[inline(always)]
        move || {
            for row in 0..rows.length as isize {
                let from = from.wrapping_offset(row * rows.strides[SOURCE]);
                let to = to.wrapping_offset(row * rows.strides[TARGET]);
                for step in 0..length.div_ceil(STEP) {
                    let first = (step * STEP).min(length - STEP);
                    // SAFETY: these are elements of the row.
                    let taken: [T; STEP] = std::array::from_fn(|index| unsafe { *from.add(2 * (first + index)) });
                    // SAFETY: the row has a whole step from there on.
                    unsafe { to.add(first).cast::<[T; STEP]>().write(taken) };
                }
            }
        },
    );
}

/// Fills `target` with slices of so many bytes, taking from `source` the slice of each number in turn.
pub fn pick(target: &mut [u8], source: &[u8], slice_bytes: usize, numbers: &[usize]) {
    fn fixed<const N: usize>(target: &mut [u8], source: &[u8], numbers: &[usize]) {
        let source = source.as_chunks::<N>().0;
        for (slice, &number) in target.as_chunks_mut::<N>().0.iter_mut().zip(numbers) {
            *slice = source[number];
        }
    }
    // With a constant length, a copy is a move or two rather than a call.
    match slice_bytes {
        1 => fixed::<1>(target, source, numbers),
        2 => fixed::<2>(target, source, numbers),
        3 => fixed::<3>(target, source, numbers),
        4 => fixed::<4>(target, source, numbers),
        8 => fixed::<8>(target, source, numbers),
        12 => fixed::<12>(target, source, numbers),
        16 => fixed::<16>(target, source, numbers),
        _ => {
            for (slice, &number) in target.chunks_exact_mut(slice_bytes).zip(numbers) {
                slice.copy_from_slice(&source[number * slice_bytes..][..slice_bytes]);
            }
        }
    }
}

/// The rows and columns of the square that a transpose turns over at once, in registers.
const fn square_side<T>() -> usize {
    if size_of::<T>() == 1 { 8 } else { 4 }
}

/// Transposes [`BAND`] rows of as many elements by way of the stack, so that each row of the target is written at once.
///
/// # Safety
/// Such a tile must be readable at `from` and writable at `to`.
#[inline(always)]
unsafe fn transpose_tile<T: Copy>(from: *const T, from_stride: isize, to: *mut T, to_stride: isize) {
    let mut tile = std::mem::MaybeUninit::<[[T; BAND]; BAND]>::uninit();
    let rows = tile.as_mut_ptr().cast::<[T; BAND]>();
    for column in (0..BAND).step_by(square_side::<T>()) {
        for row in (0..BAND).step_by(square_side::<T>()) {
            let source = from.wrapping_offset(column as isize * from_stride).wrapping_add(row);
            // SAFETY: the square is within the caller's tile, and within the one on the stack.
            unsafe { transpose_square(source, from_stride, rows.add(row).cast::<T>().add(column), BAND as isize) };
        }
    }
    for row in 0..BAND {
        // SAFETY: the squares have filled every row, and this is that row of the target.
        unsafe { to.offset(row as isize * to_stride).cast::<[T; BAND]>().write(rows.add(row).read()) };
    }
}

/// # Safety
/// A [square](square_side) must be readable at `from` and writable at `to`.
#[inline(always)]
unsafe fn transpose_square<T: Copy>(from: *const T, from_stride: isize, to: *mut T, to_stride: isize) {
    // SAFETY: each arm touches only the square, with elements of `T`'s size.
    unsafe {
        match size_of::<T>() {
            1 => transpose_in_words::<T, 8>(from, from_stride, to, to_stride),
            2 => transpose_in_words::<T, 4>(from, from_stride, to, to_stride),
            4 => transpose_four(from.cast(), from_stride, to.cast(), to_stride),
            _ => {
                let source = [0, 1, 2, 3].map(|row| from.offset(row * from_stride).cast::<[T; 4]>().read());
                for column in 0..4 {
                    to.offset(column as isize * to_stride).cast::<[T; 4]>().write(source.map(|row| row[column]));
                }
            }
        }
    }
}

/// Transposes a square whose rows are one 64-bit word each. That swaps its upper right quarter with its lower left one, and
/// then does the same within each quarter, and so on. A swap between two rows is a few shifts and masks.
///
/// # Safety
/// `SIDE` rows of eight bytes must be readable at `from` and writable at `to`.
#[inline(always)]
unsafe fn transpose_in_words<T, const SIDE: usize>(from: *const T, from_stride: isize, to: *mut T, to_stride: isize) {
    // SAFETY: these are the rows at `from`.
    let read =
        |row: usize| u64::from_le_bytes(unsafe { from.offset(row as isize * from_stride).cast::<[u8; 8]>().read() });
    let mut rows: [u64; SIDE] = std::array::from_fn(read);
    for level in 1..=SIDE.ilog2() {
        let distance = SIDE >> level;
        let bits = u64::BITS >> level;
        // The lower `bits` of every `2 * bits`.
        let mask = u64::MAX / ((1 << bits) + 1);
        for upper in 0..SIDE {
            if upper & distance == 0 {
                let difference = ((rows[upper] >> bits) ^ rows[upper | distance]) & mask;
                rows[upper] ^= difference << bits;
                rows[upper | distance] ^= difference;
            }
        }
    }
    for (row, word) in (0..).zip(rows) {
        // SAFETY: these are the rows at `to`.
        unsafe { to.offset(row * to_stride).cast::<[u8; 8]>().write(word.to_le_bytes()) };
    }
}

/// # Safety
/// Four rows of four must be readable at `from` and writable at `to`.
#[inline(always)]
unsafe fn transpose_four(from: *const f32, from_stride: isize, to: *mut f32, to_stride: isize) {
    // SAFETY: this touches only the four rows on each side. SSE is part of every x86-64 processor.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        let rows = {
            use std::arch::x86_64::{_MM_TRANSPOSE4_PS, _mm_loadu_ps};
            let [mut a, mut b, mut c, mut d] = [0, 1, 2, 3].map(|row| _mm_loadu_ps(from.offset(row * from_stride)));
            _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d);
            [a, b, c, d]
        };
        #[cfg(not(target_arch = "x86_64"))]
        let rows = {
            let source = [0, 1, 2, 3].map(|row| from.offset(row * from_stride).cast::<[f32; 4]>().read());
            [0, 1, 2, 3].map(|column| source.map(|row| row[column]))
        };
        for (row, values) in (0..).zip(rows) {
            std::ptr::write_unaligned(to.offset(row * to_stride).cast(), values);
        }
    }
}
