//! Lets a run end a kernel whose work outgrows its operands, such as a product or a window.

use std::ops::Range;

/// A condition on which a kernel may leave its results unfinished. Whoever gives one must then discard them.
#[derive(Clone, Copy)]
pub(crate) struct Halt<'a>(pub Option<&'a (dyn Fn() -> bool + Sync)>);

impl Halt<'_> {
    /// The pieces of some work, until the condition holds. Each should take time at most linear in the operands.
    #[inline]
    pub fn cut<I: IntoIterator>(self, pieces: I) -> impl Iterator<Item = I::Item> {
        pieces.into_iter().take_while(move |_| !self.is_due())
    }

    /// The same for a span of columns in each of some lines, a few hundred columns at a time.
    #[inline]
    pub fn cut_lines(self, (lines, span): (Range<usize>, Range<usize>)) -> impl Iterator<Item = (usize, Range<usize>)> {
        const COLUMNS: usize = 512;
        let Range { start, end } = span;
        let parts = move |line| (start..end).step_by(COLUMNS).map(move |first| (line, first..end.min(first + COLUMNS)));
        self.cut(lines.flat_map(parts))
    }

    #[inline]
    pub fn is_due(self) -> bool {
        self.0.is_some_and(|is_due| is_due())
    }
}
