//! Lets a run end a kernel whose work outgrows its operands, such as a product or a window.

/// A condition on which a kernel may leave its results unfinished. Whoever gives one must then discard them.
#[derive(Clone, Copy)]
pub(crate) struct Halt<'a>(pub Option<&'a (dyn Fn() -> bool + Sync)>);

impl Halt<'_> {
    /// Whether the condition holds.
    #[inline]
    pub fn is_due(self) -> bool {
        self.0.is_some_and(|is_due| is_due())
    }

    /// The pieces of some work, until the condition holds. Each should take time at most linear in the operands.
    #[inline]
    pub fn cut<I: IntoIterator>(self, pieces: I) -> impl Iterator<Item = I::Item> {
        pieces.into_iter().take_while(move |_| !self.is_due())
    }
}
