//! Where a thread's sums wait for the epilogue.

use crate::Bytes;

/// The columns that are staged at once. A row of them is four cache lines, and a whole number of panels of any width.
pub const BAND: usize = 64;
/// The most rows that are staged at once. With [`BAND`], that is half of a first-level cache of 32 KiB.
pub const STAGED_ROWS: usize = 64;
/// A tile is stored whole even if it hangs over the last row, by up to this many.
pub const SPARE_ROWS: usize = 8;

/// Rows of [`BAND`] sums each.
pub type Stage = [[i32; BAND]; STAGED_ROWS + SPARE_ROWS];

/// The size of a stage, in the unit of [`Rooms`](crate::tuned::rooms::Rooms).
pub const STAGE_FLOATS: usize = size_of::<Stage>() / size_of::<f32>();

/// The stage in an area of [`STAGE_FLOATS`].
///
/// # Safety
/// Nothing else may use the area during `'a`.
pub unsafe fn stage_in<'a>(area: Bytes) -> &'a mut Stage {
    // SAFETY: the area is scratch space, which is initialised, and the caller vouches that it is ours.
    let sums: &mut [i32] = unsafe { area.as_slice_mut() };
    sums.as_chunks_mut().0.try_into().expect("the area has the size of a stage")
}
