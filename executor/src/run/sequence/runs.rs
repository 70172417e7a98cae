//! Copies between a tensor and its parts along an axis.
//!
//! The axes before that one make *rows*. Each row of the whole tensor is a *run* of each part in turn.

/// The rows that are copied together. With narrow runs this is a transposition, and so each part then gets whole cache
/// lines, while as many lines of the whole tensor stay in the first-level cache.
const BLOCK_ROWS: usize = 64;

/// Some consecutive rows of one part. Its numbers are in the unit of the widths.
pub(super) struct Block {
    pub part: usize,
    /// Where its first run starts in the part, and in the whole tensor.
    in_part: usize,
    in_whole: usize,
    rows: usize,
    width: usize,
    whole_width: usize,
}

/// Visits blocks that cover every part that is not empty, given the width of each part's rows.
pub(super) fn for_each_block(rows: usize, widths: &[usize], mut visit: impl FnMut(Block)) {
    let whole_width: usize = widths.iter().sum();
    if whole_width == 0 {
        return;
    }
    let filled: Vec<usize> = (0..widths.len()).filter(|&part| widths[part] > 0).collect();
    for first_row in (0..rows).step_by(BLOCK_ROWS) {
        let rows = BLOCK_ROWS.min(rows - first_row);
        let mut in_whole = first_row * whole_width;
        for &part in &filled {
            let width = widths[part];
            visit(Block { part, in_part: first_row * width, in_whole, rows, width, whole_width });
            in_whole += width;
        }
    }
}

impl Block {
    pub fn copy_to_part<T: Copy>(&self, part: &mut [T], whole: &[T]) {
        self.copy(&mut part[self.in_part..], self.width, &whole[self.in_whole..], self.whole_width);
    }

    pub fn copy_to_whole<T: Copy>(&self, whole: &mut [T], part: &[T]) {
        self.copy(&mut whole[self.in_whole..], self.whole_width, &part[self.in_part..], self.width);
    }

    /// A run of one number's bytes is the usual narrow one, and is moved with no call.
    fn copy<T: Copy>(&self, target: &mut [T], target_step: usize, source: &[T], source_step: usize) {
        fn copy_fixed<'a, T: Copy + 'a, const WIDTH: usize>(runs: impl Iterator<Item = (&'a mut [T], &'a [T])>) {
            for (target, source) in runs {
                if let (Some(target), Some(source)) = (target.first_chunk_mut::<WIDTH>(), source.first_chunk()) {
                    *target = *source;
                }
            }
        }
        let runs = target.chunks_mut(target_step).zip(source.chunks(source_step)).take(self.rows);
        match self.width {
            1 => copy_fixed::<T, 1>(runs),
            2 => copy_fixed::<T, 2>(runs),
            4 => copy_fixed::<T, 4>(runs),
            8 => copy_fixed::<T, 8>(runs),
            width => runs.for_each(|(target, source)| target[..width].copy_from_slice(&source[..width])),
        }
    }
}

/// Where each part starts if they lie one after another.
pub(super) fn part_starts(rows: usize, widths: &[usize]) -> Vec<usize> {
    widths.iter().scan(0, |end, width| Some(std::mem::replace(end, *end + rows * width))).collect()
}
