//! How the rows of a batch pass through one operation, or why it mixes them.
//!
//! A batch can be run in parts only if every instruction treats each row by itself. To prove that, a caller follows
//! two runs side by side, on concrete shapes: that of the whole batch, and that of a part of it. For an instruction
//! whose result differs between the runs in the length of just one axis, it fills in a [`Case`], which says where the
//! rows lie in that result.
//!
//! The rules here do not check shapes. The caller makes sure that the one axis differs in proportion to the rows. That
//! also rules out an operand that is the same in both runs, yet has an entry for each row.

use crate::geometry::{self, Span};
use crate::{Fact, Op, Reduce, Resize};

/// Where a tensor's rows lie: its axis number `axis` is `[outer, rows, inner]`, flattened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    /// The axis whose length follows the number of rows.
    pub axis: usize,
    /// How many times that axis goes through all the rows.
    pub outer: usize,
    /// How many neighbours along that axis belong to one row.
    pub inner: usize,
}

impl Rows {
    /// One row for each position along an axis.
    pub fn along(axis: usize) -> Self {
        Self { axis, outer: 1, inner: 1 }
    }
}

/// Why an instruction's results cannot be computed for a part of the batch at a time.
pub type Reason = &'static str;

/// The reason for a result that changes with the size of the batch.
pub const COUNTED: Reason = "its result depends on the number of rows";
pub(crate) const NO_RULE: Reason = "nothing is known of how it treats rows";
pub(crate) const POSITION: Reason = "its result depends on where a row lies in the batch";
const ALONG: Reason = "it works along the batch axis";
const CROSSED: Reason = "it combines one row with another";
const SUMMED: Reason = "it sums over the batch axis";

/// The way in which an operation treats the axes of its operands. An axis in a variant may count from the back.
#[derive(Clone, Copy)]
pub(crate) enum RowRule<'a> {
    /// It has no rule, so a batch that reaches it is not split. This is always safe.
    Unknown,
    /// Each row of its result depends on other rows, for this reason.
    Mixes(Reason),
    /// Its operands broadcast against the result.
    Broadcast,
    /// It works along this axis of operand 0, and treats positions along the others apart.
    AlongAxis(i64),
    /// It works along the axis of operand 0 that operand 1 names.
    AlongGivenAxis,
    /// It works along all the axes of operand 0 from `first` on.
    AlongLastAxes {
        first: i64,
    },
    /// It treats the images along axis 0 of operand 0 apart.
    Images,
    /// Operands 0 and 1 are multiplied as in NumPy.
    Product,
    /// The rows of operand 0 are multiplied by one matrix, which the other operands describe.
    ProductWithWeights,
    /// The operands broadcast, but for their last axes, along which it works.
    RowWise,
    /// It works on the last two axes, and keeps the others in place.
    Matrices,
    /// Each element of operand 0 picks a vector from a table, which the other operands describe.
    IndicesWithWeights,
    // Each of the rest is the rule of the one operation that it is named after.
    Reshape,
    Transpose,
    Slice,
    Expand,
    Concat(i64),
    Tile,
    Pad,
    Gather(i64),
    GatherElements(i64),
    GatherNd {
        batch_axes: usize,
    },
    ScatterElements(i64),
    ScatterNd,
    Append(i64),
    Range,
    Reduce(&'a Reduce),
    Experts,
    Attention,
    Recurrent,
    Resize(&'a Resize),
    GridSample,
    Fold,
}

fn require(holds: bool, reason: Reason) -> Result<(), Reason> {
    if holds { Ok(()) } else { Err(reason) }
}

/// Why an operation mixes rows whatever its shapes are, if it does.
pub fn always_mixes(op: &Op) -> Option<Reason> {
    match op.properties().rows {
        RowRule::Mixes(reason) => Some(reason),
        _ => None,
    }
}

/// Why an operation's results do not have the shapes that separate rows would give. This only chooses the words.
pub fn misfit(op: &Op) -> Reason {
    match op.properties().rows {
        RowRule::Mixes(reason) => reason,
        RowRule::AlongAxis(_) | RowRule::AlongGivenAxis | RowRule::Reduce(_) | RowRule::Gather(_) => ALONG,
        RowRule::Slice | RowRule::Pad | RowRule::Concat(_) => ALONG,
        RowRule::Reshape => "it gives a micro-batch another shape than its rows have in the whole batch",
        _ => CROSSED,
    }
}

/// An instruction with known shapes, of which an operand holds rows or a size differs between the two runs.
#[derive(Clone, Copy, Debug)]
pub struct Case<'a> {
    /// What the instruction computes.
    pub op: &'a Op,
    /// Its operands in the run of the whole batch.
    pub whole: &'a [&'a Fact],
    /// Its operands in the run of a part.
    pub part: &'a [&'a Fact],
    /// For each operand, its rows if it has any.
    pub rows: &'a [Option<Rows>],
    /// The result's shape in the run of the whole batch.
    pub shape: &'a [usize],
    /// The result's axis that differs between the runs.
    pub axis: usize,
    /// The number of rows in the whole batch.
    pub batch: usize,
}

impl Case<'_> {
    /// Where the rows lie in the result.
    pub fn rows(&self) -> Result<Rows, Reason> {
        let rule = self.op.properties().rows;
        if let RowRule::Reshape = rule {
            return self.reshaped();
        }
        let takes_counts =
            matches!(rule, RowRule::Expand | RowRule::Tile | RowRule::Slice | RowRule::Resize(_) | RowRule::Range);
        let size_differs = |operand| self.op.reads_as_size(operand) && self.whole[operand] != self.part[operand];
        require(takes_counts || !(0..self.rows.len()).any(size_differs), COUNTED)?;

        let mut agreed: Option<Rows> = None;
        for (operand, rows) in self.rows.iter().enumerate() {
            let Some(rows) = *rows else { continue };
            let axis = self.follow(rule, operand, rows.axis)?;
            let moved = Rows { axis, ..rows };
            require(axis == self.axis && agreed.is_none_or(|earlier| earlier == moved), CROSSED)?;
            agreed = Some(moved);
        }
        // Without an operand that has rows, the result is copies of one thing, and any row may have any of them.
        let copies = || self.fit(self.shape[self.axis] / self.batch);
        let found = match (agreed, rule) {
            (Some(rows), RowRule::Tile) => self.fit(rows.inner),
            (Some(rows), _) => Some(rows),
            (None, RowRule::Expand) => copies(),
            (None, RowRule::Tile) => copies().filter(|rows| rows.inner.is_multiple_of(self.dims(0)[self.axis])),
            (None, RowRule::Range | RowRule::Slice) => return Err(POSITION),
            (None, _) => None,
        };
        found.ok_or(COUNTED)
    }

    fn dims(&self, operand: usize) -> Vec<usize> {
        self.whole[operand].ty().shape().unwrap_or_default()
    }

    /// The result's rows, if each can be a run of `inner` along the axis that differs.
    fn fit(&self, inner: usize) -> Option<Rows> {
        let length = self.shape[self.axis];
        let span = self.batch.checked_mul(inner)?;
        (span > 0 && length.is_multiple_of(span)).then(|| Rows { axis: self.axis, outer: length / span, inner })
    }

    /// The order of the elements stays, so a row is still a run of as many elements at the same distances.
    fn reshaped(&self) -> Result<Rows, Reason> {
        const MOVED: Reason = "it moves elements between rows";
        let rows = self.rows[0].ok_or(COUNTED)?;
        if self.shape.contains(&0) {
            return self.fit(self.shape[self.axis] / self.batch).ok_or(MOVED);
        }
        let run = rows.inner * self.dims(0)[rows.axis + 1..].iter().product::<usize>();
        let after: usize = self.shape[self.axis + 1..].iter().product();
        require(run.is_multiple_of(after), MOVED)?;
        self.fit(run / after).ok_or(MOVED)
    }

    /// The axis of the result that an operand's rows reach, if it may have them along `axis`.
    ///
    /// Where no other operand can have rows, that can only be the one axis that differs, so the rule need not find it.
    fn follow(&self, rule: RowRule<'_>, operand: usize, axis: usize) -> Result<usize, Reason> {
        let rank = self.dims(operand).len();
        let from_back = rank - axis;
        let aligned = |from_back: usize| self.shape.len().checked_sub(from_back).ok_or(CROSSED);
        if operand >= self.whole.len() - self.op.epilogue_operands() {
            return aligned(from_back);
        }
        let is_batch_axis = |used: i64| geometry::index(used, rank) == Some(axis);
        let has_rows = |operand: usize| self.rows[operand].is_some();
        let ints = |operand: usize| self.whole.get(operand).map(|fact| fact.ints().ok_or(COUNTED)).transpose();
        // The number of coordinates in each index of a gather or a scatter of slices.
        let index_depth = || self.dims(1).last().copied().unwrap_or(0);
        match (rule, operand) {
            (RowRule::Mixes(reason), _) => Err(reason),
            (RowRule::Broadcast, _) | (RowRule::Expand, 0) => aligned(from_back),
            (RowRule::Transpose, 0) | (RowRule::Gather(_), 1) => Ok(self.axis),
            (RowRule::Tile, 0) => require(self.whole[1] == self.part[1], COUNTED).and(Ok(self.axis)),
            (RowRule::Slice, 0) => self.check_slice(axis).and(Ok(self.axis)),
            (RowRule::Resize(resize), 0) => self.check_resize(resize, axis).and(Ok(self.axis)),
            (RowRule::AlongAxis(used), 0) => require(!is_batch_axis(used), ALONG).and(Ok(self.axis)),
            (RowRule::AlongGivenAxis, 0) => {
                let used = self.whole[1].scalar().ok_or(COUNTED)?.to_i64();
                require(!is_batch_axis(used), ALONG)?;
                Ok(self.axis)
            }
            (RowRule::AlongLastAxes { first }, 0) => {
                require(geometry::index(first, rank) > Some(axis), ALONG)?;
                aligned(from_back)
            }
            (RowRule::Concat(used), _) | (RowRule::GatherElements(used), 0) => {
                require(!is_batch_axis(used), ALONG)?;
                Ok(axis)
            }
            (RowRule::Reduce(reduce), 0) => {
                let reduced = geometry::reduced_axes(reduce, ints(1)?.as_deref(), rank);
                require(reduced.is_ok_and(|reduced| !reduced.contains(&axis)), ALONG)?;
                Ok(self.axis)
            }
            (RowRule::Pad, 0) => {
                let pads = geometry::pads(&ints(1)?.unwrap_or_default(), ints(3)?.as_deref(), rank);
                require(pads.is_ok_and(|pads| pads[axis] == [0, 0]), ALONG)?;
                Ok(self.axis)
            }
            (RowRule::Gather(used), 0) => {
                require(!is_batch_axis(used), ALONG)?;
                require(!has_rows(1), CROSSED)?;
                Ok(self.axis)
            }
            (RowRule::GatherElements(used), 1) => require(has_rows(0) || is_batch_axis(used), POSITION).and(Ok(axis)),
            (RowRule::ScatterElements(used), _) => {
                require(!is_batch_axis(used), ALONG)?;
                require((0..3).all(has_rows), POSITION)?;
                Ok(axis)
            }
            (RowRule::Append(used), 0 | 1) => {
                require(!is_batch_axis(used), ALONG)?;
                let has_own_positions = axis != 0 || has_rows(2) || self.dims(2).iter().all(|&size| size == 1);
                require(has_rows(0) && has_rows(1) && has_own_positions, POSITION)?;
                Ok(axis)
            }
            (RowRule::Append(_), 2) => require(has_rows(0), POSITION).and(Ok(0)),
            (RowRule::GatherNd { batch_axes }, 0 | 1) if axis < batch_axes => {
                require(has_rows(0) && has_rows(1), POSITION)?;
                Ok(axis)
            }
            (RowRule::GatherNd { batch_axes }, 0) => {
                require(axis >= batch_axes + index_depth(), ALONG)?;
                aligned(from_back)
            }
            (RowRule::GatherNd { .. }, 1) => require(from_back > 1, ALONG).and(Ok(axis)),
            (RowRule::ScatterNd, 0 | 2) => {
                require(from_back <= self.shape.len() - index_depth(), ALONG)?;
                require(has_rows(0) && has_rows(2), POSITION)?;
                aligned(from_back)
            }
            (RowRule::Product, 0 | 1) => {
                let summed = if operand == 1 && rank > 1 { 2 } else { 1 };
                require(from_back != summed, SUMMED)?;
                // A vector leaves no axis of its own in the product.
                let other_is_vector = self.dims(1 - operand).len() == 1;
                aligned(if other_is_vector && from_back > summed { from_back - 1 } else { from_back })
            }
            (RowRule::ProductWithWeights, 0) => require(from_back > 1, SUMMED).and(aligned(from_back)),
            (RowRule::Matrices, 0) => require(from_back > 2, ALONG).and(Ok(axis)),
            (RowRule::IndicesWithWeights, 0) => Ok(axis),
            (RowRule::Experts, _) if operand == 0 || operand + 1 == self.rows.len() => {
                require(axis == 0, ALONG).and(Ok(0))
            }
            (RowRule::Attention, 0 | 3..) | (RowRule::RowWise, _) => {
                require(from_back > 1, ALONG).and(aligned(from_back))
            }
            (RowRule::Attention, 1 | 2) => require(from_back > 2, ALONG).and(aligned(from_back)),
            // The batch is axis 1 of the inputs, the states and all results, and the only axis of the lengths.
            (RowRule::Recurrent, 0 | 3..) => require(axis == 1 || rank == 1, ALONG).and(Ok(1)),
            (RowRule::Images, 0) => require(axis == 0, ALONG).and(aligned(from_back)),
            (RowRule::GridSample, 0 | 1) | (RowRule::Fold, 0) => require(axis == 0, ALONG).and(Ok(0)),
            // Rows in any other operand, such as weights, are refused.
            _ => Err(NO_RULE),
        }
    }

    /// Bounds may follow the number of rows, as long as they take all rows, and the same of every other axis.
    fn check_slice(&self, batch_axis: usize) -> Result<(), Reason> {
        let whole = shortened_axes(self.whole);
        let part = shortened_axes(self.part);
        require(whole.iter().chain(&part).flatten().all(|&(axis, _)| axis != batch_axis), ALONG)?;
        require(whole.is_some() && whole == part, COUNTED)
    }

    /// The batch axis must stay as it is, and the others must change alike in both runs.
    fn check_resize(&self, resize: &Resize, batch_axis: usize) -> Result<(), Reason> {
        let other_axes = |facts: &[&Fact]| {
            require(facts[1..].iter().all(|fact| fact.is_known()), COUNTED)?;
            let mut stretches = geometry::stretches(resize, facts).map_err(|_| COUNTED)?;
            let own = stretches[batch_axis].take();
            require(own.is_none_or(|own| own.scale == 1.0 && own.region == [0.0, 1.0]), ALONG)?;
            Ok(stretches)
        };
        require(other_axes(self.whole)? == other_axes(self.part)?, COUNTED)
    }
}

/// The axes that a slice does not take whole, and what it takes of each. `None` if its bounds are not known.
fn shortened_axes(operands: &[&Fact]) -> Option<Vec<(usize, Span)>> {
    let shape = operands[0].ty().shape()?;
    let mut shortened = Vec::new();
    for (axis, bounds) in geometry::slice_axes(operands, shape.len()).ok()?? {
        let [start, end, step] = bounds?;
        let span = Span::new(shape[axis], start, end, step).ok()?;
        if span != (Span { start: 0, length: shape[axis], step: 1 }) {
            shortened.push((axis, span));
        }
    }
    Some(shortened)
}
