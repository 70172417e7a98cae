//! Why buffers cannot be planned or packed.

use crate::{BufferId, TaskId};

/// Why there is no plan. In an error from [`pack`](crate::pack()), a buffer is an index into the items.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A buffer was named before it was declared.
    #[error("buffer {0} is used before it is declared")]
    UnknownBuffer(BufferId),
    /// A task uses a buffer, but the order does not hold it.
    #[error("task {0} is not in the order")]
    UnknownTask(TaskId),
    /// A sequence of `n` tasks is not a permutation of `0..n`, or contradicts the lanes, the edges or happens-before.
    #[error("task {0} is repeated, out of range or out of place in the order")]
    InvalidOrder(TaskId),
    /// An alignment is not a power of two.
    #[error("alignment {0} is not a power of two")]
    InvalidAlignment(u64),
    /// A view reaches past the end of what it views.
    #[error("view {0} reaches past the end of its buffer")]
    ViewOutOfBounds(BufferId),
    /// An item's lifetime ends before it starts.
    #[error("the lifetime of buffer {0} ends before it starts")]
    InvalidLifetime(BufferId),
    /// A buffer cannot become external or have a fixed offset, because it was already placed inside another.
    #[error("buffer {0} lies inside another buffer, so it cannot be external or have a fixed offset")]
    AlreadyInside(BufferId),
    /// A buffer was given a fixed offset and another one, or was also made external.
    #[error("buffer {0} cannot have a fixed offset as well as another place")]
    AlreadyPlaced(BufferId),
    /// A fixed offset would leave its buffer misaligned, or starting before the arena does.
    #[error("the fixed offset of buffer {0} is misaligned or out of range")]
    InvalidOffset(BufferId),
    /// Two buffers with fixed offsets share bytes, and may be live together.
    #[error("buffers {0} and {1} have fixed offsets that overlap while both may be live")]
    FixedOverlap(BufferId, BufferId),
    /// The sizes are beyond what offsets can express.
    #[error("the buffers' sizes add up to more than can be addressed")]
    Overflow,
    /// There are 2³¹ or more tasks, or as many buffers, uses and offers together.
    #[error("there are 2^31 or more tasks, or buffers, uses and offers in all: split the program")]
    TooLarge,
    /// It is proven that no placement fits the capacity.
    #[error("it is impossible to fit in {capacity} bytes: at least {needed} are needed")]
    #[non_exhaustive]
    Impossible {
        /// The capacity asked for.
        capacity: u64,
        /// No placement is lower than this.
        needed: u64,
    },
    /// The effort ran out before a placement within the capacity was found. There may be one.
    #[error("no way to fit in {capacity} bytes was found, though one may exist: the best found needs {best}")]
    #[non_exhaustive]
    NotFound {
        /// The capacity asked for.
        capacity: u64,
        /// The height of the lowest placement found.
        best: u64,
    },
}
