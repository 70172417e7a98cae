//! Where the elements of a tensor's parts lie in it, when it is cut along an axis.
//!
//! The axes before that one make *rows*. Each row of the whole tensor is a *run* of each part in turn.

/// The rows that are visited together. With narrow runs this is a transposition, and so each part then gets whole cache
/// lines, while as many lines of the whole tensor stay in the first-level cache.
const BLOCK_ROWS: usize = 64;

/// One row of one part. Its numbers are in the unit of the widths.
pub(super) struct RowRun {
    pub part: usize,
    pub in_part: usize,
    pub in_whole: usize,
    pub length: usize,
}

/// Visits each run that is not empty, given the width of each part's rows.
#[inline]
pub(super) fn for_each_run(rows: usize, widths: &[usize], mut visit: impl FnMut(RowRun)) {
    let whole_width: usize = widths.iter().sum();
    if whole_width == 0 {
        return;
    }
    let mut columns = Vec::new();
    let mut column = 0;
    for (part, &width) in widths.iter().enumerate().filter(|&(_, &width)| width > 0) {
        columns.push(RowRun { part, in_part: 0, in_whole: column, length: width });
        column += width;
    }
    for first_row in (0..rows).step_by(BLOCK_ROWS) {
        for &RowRun { part, in_whole, length, .. } in &columns {
            for row in first_row..rows.min(first_row + BLOCK_ROWS) {
                visit(RowRun { part, in_part: row * length, in_whole: row * whole_width + in_whole, length });
            }
        }
    }
}

/// Copies the first bytes of `source`. A run of one element is the usual narrow one, and needs no call.
#[inline]
pub(super) fn copy_run(target: &mut [u8], source: &[u8], length: usize) {
    match length {
        1 => target[0] = source[0],
        4 => target[..4].copy_from_slice(&source[..4]),
        8 => target[..8].copy_from_slice(&source[..8]),
        _ => target[..length].copy_from_slice(&source[..length]),
    }
}

/// Where each part starts if they lie one after another.
pub(super) fn part_starts(rows: usize, widths: &[usize]) -> Vec<usize> {
    widths.iter().scan(0, |end, width| Some(std::mem::replace(end, *end + rows * width))).collect()
}
