//! For each operation, where a batch's rows lie in its result, or why it mixes them.
//!
//! A rule need not check shapes. Its caller makes sure that just one axis of the result differs between the two runs,
//! and in proportion. That also rules out an operand that is the same in both, yet has an entry for each row.

use oarlock_ir::geometry::{self, Span};
use oarlock_ir::{Fact, Op, PoolKind};

use super::{Both, Rows};

/// Why an instruction's results cannot be made a micro-batch at a time.
pub type Reason = &'static str;

const ALONG: Reason = "it works along the batch axis";
const CROSSED: Reason = "it combines one row with another";
const POSITION: Reason = "its result depends on where a row lies in the batch";
pub const COUNTED: Reason = "its result depends on the number of rows";
pub const NO_RULE: Reason = "nothing is known of how it treats rows";

fn require(holds: bool, reason: Reason) -> Result<(), Reason> {
    if holds { Ok(()) } else { Err(reason) }
}

/// An instruction with known shapes, of which an operand holds rows or a size differs between the two runs.
pub struct Case<'a> {
    pub op: &'a Op,
    pub operands: Both<&'a [&'a Fact]>,
    /// For each operand, its rows if it has any.
    pub rows: &'a [Option<Rows>],
    /// The result's shape in the whole run.
    pub shape: &'a [usize],
    /// The result's axis that differs between the runs.
    pub axis: usize,
    pub batch: usize,
}

impl Case<'_> {
    pub fn rows(&self) -> Result<Rows, Reason> {
        let op = self.op;
        if op.keeps_order() {
            return self.reshaped();
        }
        let takes_counts = matches!(op, Op::Expand | Op::Tile | Op::Slice | Op::Resize(_) | Op::Range);
        let differs = |position| op.reads_as_size(position) && self.operands[0][position] != self.operands[1][position];
        require(takes_counts || !(0..self.rows.len()).any(differs), COUNTED)?;

        let mut agreed = None;
        for (position, rows) in self.rows.iter().enumerate().filter_map(|(position, rows)| Some((position, (*rows)?))) {
            require(self.follow(position, rows.axis)?.is_none_or(|axis| axis == self.axis), CROSSED)?;
            require(
                agreed.replace((rows.outer, rows.inner)).is_none_or(|were| were == (rows.outer, rows.inner)),
                CROSSED,
            )?;
        }
        let length = self.shape[self.axis];
        match (agreed, op) {
            (Some((_, inner)), Op::Tile) => Rows::fit(self.axis, length, self.batch, inner),
            (Some((outer, inner)), _) => Some(Rows { axis: self.axis, outer, inner }),
            // Copies of one thing, as many as there are rows: any row may have any of them.
            (None, Op::Expand) => Rows::fit(self.axis, length, self.batch, length / self.batch),
            (None, Op::Tile) => Rows::fit(self.axis, length, self.batch, length / self.batch)
                .filter(|rows| rows.inner.is_multiple_of(self.dims(0)[self.axis])),
            (None, Op::Range | Op::Slice) => return Err(POSITION),
            (None, _) => None,
        }
        .ok_or(COUNTED)
    }

    fn dims(&self, operand: usize) -> Vec<usize> {
        self.operands[0][operand].ty().shape().unwrap_or_default()
    }

    /// The order of the elements stays, so a row is still a run of as many elements at the same distances.
    fn reshaped(&self) -> Result<Rows, Reason> {
        let (rows, length) = (self.rows[0].ok_or(COUNTED)?, self.shape[self.axis]);
        let run = rows.inner * self.dims(0)[rows.axis + 1..].iter().product::<usize>();
        let after: usize = self.shape[self.axis + 1..].iter().product();
        let inner = match self.shape.contains(&0) {
            true => Some(length / self.batch),
            false => run.is_multiple_of(after).then(|| run / after),
        };
        inner.and_then(|inner| Rows::fit(self.axis, length, self.batch, inner)).ok_or("it moves elements between rows")
    }

    /// Whether an operand may have its rows along `axis`. If other operands may have rows too: the axis of the result
    /// that this one becomes.
    fn follow(&self, operand: usize, axis: usize) -> Result<Option<usize>, Reason> {
        let (op, facts, rank) = (self.op, self.operands[0], self.dims(operand).len());
        let from_back = rank - axis;
        let aligned = |from_back: usize| self.shape.len().checked_sub(from_back).map(Some).ok_or(CROSSED);
        if op.is_elementwise() || operand >= facts.len() - op.epilogue_operands() {
            return aligned(from_back);
        }
        let beside = |used: i64| require(geometry::index(used, rank) != Some(axis), ALONG);
        let has_rows = |operand: usize| self.rows[operand].is_some();
        let ints = |operand: usize| facts.get(operand).map(|fact| fact.ints().ok_or(COUNTED)).transpose();
        match (op, operand) {
            (Op::Transpose { .. }, 0) => Ok(None),
            (Op::Expand, 0) => aligned(from_back),
            (Op::Tile, 0) => require(facts[1] == self.operands[1][1], COUNTED).map(|()| None),
            (Op::Slice, 0) => self.sliced(axis).map(|()| None),
            (Op::Resize(_), 0) => self.resized(axis).map(|()| None),
            (Op::Split { axis: used, .. } | Op::ArgReduce { axis: used, .. } | Op::TopK { axis: used, .. }, 0)
            | (Op::Softmax { axis: used, .. }, 0) => beside(*used).map(|()| None),
            (Op::Concat { axis: used }, _) => beside(*used).map(|()| Some(axis)),
            (Op::CumSum { .. }, 0) => beside(facts[1].scalar().ok_or(COUNTED)?.to_i64()).map(|()| None),
            (Op::Normalize(normalize), 0) => {
                require(geometry::index(normalize.axis, rank) > Some(axis), ALONG).and(aligned(from_back))
            }
            (Op::Reduce(reduce), 0) => {
                let reduced = geometry::reduced_axes(reduce, ints(1)?.as_deref(), rank);
                require(reduced.is_ok_and(|reduced| !reduced.contains(&axis)), ALONG).map(|()| None)
            }
            (Op::Pad(_), 0) => {
                let pads = geometry::pads(&ints(1)?.unwrap_or_default(), ints(3)?.as_deref(), rank);
                require(pads.is_ok_and(|pads| pads[axis] == [0, 0]), ALONG).map(|()| None)
            }

            (Op::Gather { axis: used }, 0) => beside(*used).and(require(!has_rows(1), CROSSED)).map(|()| None),
            (Op::Gather { .. }, 1) => Ok(None),
            (Op::GatherElements { axis: used }, 0) => beside(*used).map(|()| Some(axis)),
            (Op::GatherElements { axis: used }, 1) => {
                require(has_rows(0) || beside(*used).is_err(), POSITION).map(|()| Some(axis))
            }
            (Op::ScatterElements { axis: used, .. }, _) => {
                beside(*used).and(require((0..3).all(has_rows), POSITION)).map(|()| Some(axis))
            }
            (Op::GatherNd { batch_axes }, 0 | 1) if axis < *batch_axes => {
                require(has_rows(0) && has_rows(1), POSITION).map(|()| Some(axis))
            }
            (Op::GatherNd { batch_axes }, 0) => {
                require(axis >= batch_axes + self.dims(1).last().unwrap_or(&0), ALONG).and(aligned(from_back))
            }
            (Op::GatherNd { .. }, 1) => require(from_back > 1, ALONG).map(|()| Some(axis)),
            (Op::ScatterNd { .. }, 0 | 2) => {
                let kept = self.shape.len() - self.dims(1).last().unwrap_or(&0);
                require(from_back <= kept, ALONG).and(require(has_rows(0) && has_rows(2), POSITION))?;
                aligned(from_back)
            }

            (Op::MatMul { .. } | Op::MatMulInteger { .. }, 0 | 1) => {
                let summed = if operand == 1 && rank > 1 { 2 } else { 1 };
                require(from_back != summed, "it sums over the batch axis")?;
                // A vector leaves no axis of its own in the product.
                aligned(from_back - usize::from(self.dims(1 - operand).len() == 1 && from_back > summed))
            }
            (Op::MatMul4Bit { .. }, 0) => require(from_back > 1, "it sums over the batch axis").and(aligned(from_back)),
            (Op::Attention(_), 0 | 3) => require(from_back > 1, ALONG).and(aligned(from_back)),
            (Op::Attention(_), 1 | 2) => require(from_back > 2, ALONG).and(aligned(from_back)),
            (Op::Conv(_), 0) => require(axis == 0, ALONG).and(aligned(from_back)),
            (Op::Pool(pool), 0) => {
                let gives_values = matches!(pool.kind, PoolKind::Max | PoolKind::Average | PoolKind::PaddedAverage);
                require(axis == 0, ALONG).and(require(gives_values, POSITION)).map(|()| None)
            }
            _ => Err(NO_RULE),
        }
    }

    /// Bounds may follow the number of rows, as long as they take all rows, and the same of every other axis.
    fn sliced(&self, batch_axis: usize) -> Result<(), Reason> {
        let spans = |facts: &[&Fact]| {
            let (shape, mut spans) = (facts[0].ty().shape()?, Vec::new());
            for (axis, bounds) in geometry::slice_axes(facts, shape.len()).ok()?? {
                let [start, end, step] = bounds?;
                let span = Span::new(shape[axis], start, end, step).ok()?;
                spans.extend((span != Span { start: 0, length: shape[axis], step: 1 }).then_some((axis, span)));
            }
            Some(spans)
        };
        let [whole, part] = self.operands.map(|facts| spans(facts).ok_or(COUNTED));
        require(whole.iter().chain(&part).flatten().all(|&(axis, _)| axis != batch_axis), ALONG)?;
        require(whole? == part?, COUNTED)
    }

    fn resized(&self, batch_axis: usize) -> Result<(), Reason> {
        let Op::Resize(resize) = self.op else { return Err(NO_RULE) };
        let changes = |facts: &[&Fact]| {
            require(facts[1..].iter().all(|fact| fact.is_known()), COUNTED)?;
            let mut all = geometry::stretches(resize, facts).map_err(|_| COUNTED)?;
            let own = all[batch_axis].take();
            require(own.is_none_or(|own| own.scale == 1.0 && own.region == [0.0, 1.0]), ALONG).map(|()| all)
        };
        require(changes(self.operands[0])? == changes(self.operands[1])?, COUNTED)
    }
}

/// Why an operation's results do not have the shapes that rows would.
pub fn misfit(op: &Op) -> Reason {
    match op {
        Op::DynamicQuantize => "it takes its scale from the whole batch",
        Op::Reduce(_) | Op::ArgReduce { .. } | Op::TopK { .. } | Op::Gather { .. } | Op::Slice | Op::Pad(_) => ALONG,
        Op::Concat { .. } | Op::Split { .. } => ALONG,
        _ if op.keeps_order() => "it gives a micro-batch another shape than its rows have in the whole batch",
        _ => CROSSED,
    }
}
