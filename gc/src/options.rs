//! What the offset planner aims for, and how hard it tries.

/// How much work the offset planner may do. It is counted, not timed, so results are the same on every machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effort {
    /// For run time: cheap heuristics, then a search in proportion to the number of buffers.
    #[default]
    Fast,
    /// For tight problems: about this many steps, each a look at one buffer or one span of time.
    /// One placement is always made, whatever the limit.
    Steps(u64),
}

/// Options of [`Buffers::plan`](crate::Buffers::plan) and [`pack`](crate::pack()).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    pub(crate) alignment: u64,
    pub(crate) capacity: Option<u64>,
    pub(crate) effort: Effort,
}

impl Default for Options {
    fn default() -> Self {
        Self { alignment: 1, capacity: None, effort: Effort::Fast }
    }
}

impl Options {
    /// The least alignment of everything that is given an offset of its own: a power of two.
    ///
    /// Views, and buffers placed inside others, are held only to the alignment that they were declared with.
    #[must_use]
    pub fn alignment(self, alignment: u64) -> Self {
        Self { alignment, ..self }
    }

    /// Stop at the first placement that fits in this many bytes, and fail without one.
    /// With no capacity, the planner looks for the lowest placement.
    #[must_use]
    pub fn capacity(self, capacity: u64) -> Self {
        Self { capacity: Some(capacity), ..self }
    }

    /// How hard to try. The default is [`Effort::Fast`].
    #[must_use]
    pub fn effort(self, effort: Effort) -> Self {
        Self { effort, ..self }
    }
}
