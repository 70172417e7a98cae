//! Sequences of tensors, which the IR does not have: lists of values where the length is known, and else two tensors.

use std::rc::Rc;

use oarlock_ir::{Constant, DType, Op, PadMode, Reduction, ValueId, geometry};

use super::{Emitter, resolve_axis};
use crate::error::{Result, invalid, unsupported};

/// A longer sequence is packed, so that a chain of insertions takes linear time to import.
const MOST_LISTED: usize = 256;

#[derive(Clone)]
pub enum Sequence {
    Listed(DType, Rc<[ValueId]>),
    Packed(Packed),
}

#[derive(Clone, Copy)]
pub struct Packed {
    /// The elements of one tensor after another, as a vector.
    pub elements: ValueId,
    /// A row of `i64` for each tensor: its shape, filled up with -1.
    pub shapes: ValueId,
    pub ranks: Ranks,
}

/// The ranks that the tensors of a sequence may have.
#[derive(Clone, Copy)]
pub struct Ranks {
    /// A bit for each.
    own: u64,
    /// A parameter of an open loop, whose tensors the sequence may hold too.
    inherited: Option<ValueId>,
}

impl Ranks {
    const NONE: Self = Self { own: 0, inherited: None };

    pub fn of(rank: Option<usize>) -> Self {
        Self { own: rank.map_or(u64::MAX, |rank| 1 << rank), inherited: None }
    }

    pub fn of_parameter(parameter: ValueId) -> Self {
        Self { own: 0, inherited: Some(parameter) }
    }

    pub fn join(self, other: Self) -> Self {
        match (self.inherited, other.inherited) {
            (Some(ours), Some(theirs)) if ours != theirs => Self::of(None),
            (ours, theirs) => Self { own: self.own | other.own, inherited: ours.or(theirs) },
        }
    }

    /// Those of a loop's result, given that its body turns `parameter` into a sequence with these.
    pub fn after_loop(self, parameter: ValueId, initial: Self) -> Self {
        match self.inherited {
            Some(other) if other != parameter => Self::of(None),
            _ => Self { inherited: None, ..self }.join(initial),
        }
    }

    fn only(self) -> Option<i64> {
        (self.inherited.is_none() && self.own.is_power_of_two()).then(|| self.own.trailing_zeros().into())
    }
}

impl Sequence {
    pub fn empty(dtype: DType) -> Self {
        Self::Listed(dtype, [].into())
    }
}

impl Emitter {
    pub fn sequence(&self, dtype: DType, items: &[ValueId]) -> Result<Sequence> {
        if let Some(&other) = items.iter().find(|&&item| self.dtype(item) != dtype) {
            return Err(invalid!("a sequence of {dtype} cannot hold {}", self.ty(other)));
        }
        let listed = Sequence::Listed(dtype, items.into());
        if items.len() > MOST_LISTED { self.pack(&listed).map(Sequence::Packed) } else { Ok(listed) }
    }

    pub fn pack(&self, sequence: &Sequence) -> Result<Packed> {
        let (dtype, items) = match sequence {
            Sequence::Packed(packed) => return Ok(*packed),
            Sequence::Listed(dtype, items) => (*dtype, items),
        };
        let mut elements = vec![self.constant(Constant::from_bytes(dtype, &[0], &[])?)];
        let mut rows = vec![self.constant(Constant::new::<i64>(&[0, 0], &[])?)];
        let mut ranks = Ranks::NONE;
        for &item in items.iter() {
            elements.push(self.flat(item)?);
            rows.push(self.unsqueeze(self.shape(item)?, &[0])?);
            ranks = ranks.join(Ranks::of(self.ty(item).rank()));
        }
        Ok(Packed { elements: self.concat(&elements, 0)?, shapes: self.join_tables(&rows)?, ranks })
    }

    /// A sequence that a caller packed, whose parts must agree with each other and with the rank.
    pub fn given_sequence(&self, elements: ValueId, mut shapes: ValueId, rank: Option<usize>) -> Result<Packed> {
        if let Some(rank) = rank {
            shapes = self.reshape_to(shapes, &[self.dim(shapes, 0)?, self.list(&[rank as i64])])?;
        }
        let elements = self.reshape(elements, self.elements_in(shapes)?)?;
        Ok(Packed { elements, shapes, ranks: Ranks::of(rank) })
    }

    /// A table of shapes that is no wider than the highest rank in it.
    pub fn trim_table(&self, shapes: ValueId) -> Result<ValueId> {
        let uses = self.reduce(Reduction::Sum, self.is_size(shapes)?, self.list(&[0]), false)?;
        self.slice(shapes, 1, 0_i64, self.total(self.min(uses, 1_i64)?)?)
    }

    /// As a vector of one element.
    pub fn sequence_length(&self, sequence: &Sequence) -> Result<ValueId> {
        match sequence {
            Sequence::Listed(_, items) => Ok(self.list(&[items.len() as i64])),
            Sequence::Packed(packed) => self.dim(packed.shapes, 0),
        }
    }

    pub fn sequence_at(&self, sequence: &Sequence, position: ValueId) -> Result<ValueId> {
        match (sequence, self.listed_position(sequence, position)) {
            (_, Some((items, at))) => Ok(items[at]),
            (Sequence::Listed(_, items), None) if !items.is_empty() => {
                self.choose(items, 0, self.position(sequence, position)?)
            }
            _ => {
                let packed = self.pack(sequence)?;
                let at = self.position(sequence, position)?;
                let [start, end] = [at, self.add(at, 1_i64)?].map(|at| self.offset(packed, at));
                self.reshape(self.slice(packed.elements, 0, start?, end?)?, self.shape_at(packed, at)?)
            }
        }
    }

    /// With no position, at the end.
    pub fn sequence_insert(&self, sequence: &Sequence, item: ValueId, position: Option<ValueId>) -> Result<Sequence> {
        if let Sequence::Listed(dtype, items) = sequence {
            let length = items.len() as i64;
            let known = position.map_or(Some(length), |position| self.known_integer(position));
            if let Some(at) = known.filter(|at| (-length..=length).contains(at)) {
                let (before, after) = items.split_at(if at < 0 { at + length } else { at } as usize);
                return self.sequence(*dtype, &[before, &[item], after].concat());
            }
        }
        let packed = self.pack(sequence)?;
        let length = self.sequence_length(sequence)?;
        let at = position.map_or(Ok(length), |position| {
            let at = self.flat(self.single(self.cast(position, DType::I64)?)?)?;
            let at = self.select(self.less(at, 0_i64)?, self.add(at, length)?, at)?;
            self.provided(at, self.and(self.less_or_equal(0_i64, at)?, self.less_or_equal(at, length)?)?)
        })?;
        self.splice(packed, at, at, &[item])
    }

    pub fn sequence_erase(&self, sequence: &Sequence, position: ValueId) -> Result<Sequence> {
        if let Some((items, at)) = self.listed_position(sequence, position) {
            return self.sequence(self.dtype(items[at]), &[&items[..at], &items[at + 1..]].concat());
        }
        let at = self.position(sequence, position)?;
        self.splice(self.pack(sequence)?, at, self.add(at, 1_i64)?, &[])
    }

    /// Cuts `x` into parts of these lengths, or of this one length but for the last. With none, into slices that lose
    /// the axis.
    pub fn split_to_sequence(&self, x: ValueId, axis: i64, split: Option<ValueId>) -> Result<Sequence> {
        let size = self.dim(x, axis)?;
        let dtype = self.dtype(x);
        let step = self.cast(split.unwrap_or_else(|| self.constant(Constant::scalar(1_i64))), DType::I64)?;
        let lengths = match (self.ty(step).rank(), self.known_integer(size), self.known_integer(step)) {
            (Some(0), Some(size), Some(step @ 1..)) if size / step < MOST_LISTED as i64 => {
                self.list(&Vec::from_iter((0..size).step_by(step as usize).map(|start| step.min(size - start))))
            }
            (Some(0), ..) => {
                let step = self.provided(step, self.less(0_i64, step)?)?;
                let starts = self.apply(Op::Range, &[self.scalar(DType::I64, 0_i64)?, self.single(size)?, step])?;
                self.min(self.sub(size, starts)?, step)?
            }
            (Some(1), ..) => step,
            (Some(_), ..) => return Err(invalid!("{} is neither a length nor a list of them", self.ty(step))),
            (None, ..) => return Err(unsupported!("lengths whose rank is not known until the model runs")),
        };
        if let Some(parts @ 1..=MOST_LISTED) = self.ty(lengths).element_count() {
            let parts = self.push(Op::Split { axis, parts }, &[x, lengths], &[])?.into_iter();
            let items = parts.map(|part| if split.is_some() { Ok(part) } else { self.squeeze(part, &[axis]) });
            return self.sequence(dtype, &items.collect::<Result<Vec<_>>>()?);
        }
        let fits = self.and(self.equal(self.total(lengths)?, size)?, self.all(self.less_or_equal(0_i64, lengths)?)?)?;
        let lengths = self.provided(lengths, fits)?;
        let before = self.dims(x, 0, axis)?;
        let after = self.slice(self.dims(x, axis, i64::MAX)?, 0, 1, i64::MAX)?;
        let column = self.unsqueeze(lengths, &[1])?;
        let repeated = |sizes| self.expand(sizes, self.shape(column)?);
        let columns = [Some(repeated(before)?), split.map(|_| column), Some(repeated(after)?)];
        let shapes = self.concat(&Vec::from_iter(columns.into_iter().flatten()), 1)?;
        let mut elements = self.flat(x)?;
        if axis != 0 {
            let places = self.packed_places(before, lengths, after)?;
            elements = self.apply(Op::ScatterElements { axis: 0, reduction: None }, &[elements, places, elements])?;
        }
        let rank = self.ty(x).rank().map(|rank| rank.saturating_sub(split.is_none().into()));
        Ok(Sequence::Packed(Packed { elements, shapes, ranks: Ranks::of(rank) }))
    }

    /// Joins the tensors along one of their axes, or along a new one.
    pub fn concat_sequence(&self, sequence: &Sequence, axis: i64, new_axis: bool) -> Result<ValueId> {
        if let Sequence::Listed(_, items) = sequence
            && !items.is_empty()
        {
            let parts = items.iter().map(|&item| if new_axis { self.unsqueeze(item, &[axis]) } else { Ok(item) });
            return self.concat(&parts.collect::<Result<Vec<_>>>()?, axis);
        }
        let packed = self.pack(sequence)?;
        let front = self.list(&[0]);
        let first = self.shape_at(packed, front)?;
        let shapes = packed.shapes;
        let rank = self.add(self.shape(first)?, i64::from(new_axis))?;
        let at = match self.known_integer(rank) {
            Some(rank) => self.list(&[resolve_axis(axis, rank as usize)? as i64]),
            None => self.gather(self.iota(rank)?, self.list(&[axis]), 0)?,
        };
        let lengths = if new_axis {
            self.expand(self.list(&[1]), self.dim(shapes, 0)?)?
        } else {
            self.flat(self.gather(shapes, at, 1)?)?
        };
        // As in a plain concatenation, a tensor without length is skipped, and the others must fit the first that has some.
        let first_largest = Op::ArgReduce { axis: 0, largest: true, keep_axis: true, last: false };
        let leader = self.apply(first_largest, &[self.min(lengths, 1_i64)?])?;
        let first = self.shape_at(packed, leader)?;
        let mut agrees = self.equal(shapes, self.gather(shapes, leader, 0)?)?;
        let mut rest = at;
        if !new_axis {
            let is_joined = self.equal(self.iota(self.dim(shapes, 1)?)?, at)?;
            agrees = self.or(agrees, self.and(is_joined, self.less_or_equal(0_i64, shapes)?)?)?;
            agrees = self.or(agrees, self.unsqueeze(self.equal(lengths, 0_i64)?, &[1])?)?;
            rest = self.add(at, 1_i64)?;
        }
        let lengths = self.provided(lengths, self.and(self.all(agrees)?, self.less(0_i64, self.dim(shapes, 0)?)?)?)?;
        let before = self.slice(first, 0, 0_i64, at)?;
        let after = self.slice(first, 0, rest, i64::MAX)?;
        let elements = match axis {
            0 => packed.elements,
            _ => self.gather(packed.elements, self.packed_places(before, lengths, after)?, 0)?,
        };
        self.reshape_to(elements, &[before, self.total(lengths)?, after])
    }

    /// `x`, by way of an index that is out of range unless the condition holds.
    pub fn provided(&self, x: ValueId, condition: ValueId) -> Result<ValueId> {
        if self.known_integer(condition) == Some(1) {
            return Ok(x);
        }
        let index = self.sub(1_i64, self.cast(self.single(condition)?, DType::I64)?)?;
        let checked = |x| self.gather(self.unsqueeze(x, &[0])?, index, 0);
        if self.ty(x).element_count().is_some_and(|count| count > 0) {
            return checked(x);
        }
        // No index is read for a result with no elements, but its shape is always needed.
        let sizes = checked(self.concat(&[self.shape(x)?, self.list(&[1])], 0)?)?;
        self.reshape(checked(x)?, self.slice(sizes, 0, 0_i64, -1_i64)?)
    }

    /// For each element of a tensor of shape `before, sum of lengths, after`, where it is among its packed parts.
    fn packed_places(&self, before: ValueId, lengths: ValueId, after: ValueId) -> Result<ValueId> {
        let [rows, inner] = [before, after].map(|sizes| self.reduce_all(Reduction::Product, sizes));
        let rows = rows?;
        let widths = self.mul(lengths, inner?)?;
        let running_sum = |x| self.apply(Op::CumSum { exclusive: false, reverse: false }, &[x, self.list(&[0])]);
        let ends = running_sum(widths)?;
        let width = self.total(widths)?;
        // The part that a column is in is the number of parts that have ended by then.
        let zeros = self.expand(self.list(&[0]), self.add(width, 1_i64)?)?;
        let ones = self.expand(self.list(&[1]), self.shape(ends)?)?;
        let marks =
            self.apply(Op::ScatterElements { axis: 0, reduction: Some(Reduction::Sum) }, &[zeros, ends, ones])?;
        let parts = self.slice(running_sum(marks)?, 0, 0_i64, width)?;
        let shifts = self.mul(self.sub(ends, widths)?, self.sub(rows, 1_i64)?)?;
        let first_row = self.add(self.gather(shifts, parts, 0)?, self.iota(width)?)?;
        let steps = self.mul(self.unsqueeze(self.iota(rows)?, &[1])?, self.gather(widths, parts, 0)?)?;
        self.flat(self.add(first_row, steps)?)
    }

    /// Replaces the tensors from `start` up to `end`.
    fn splice(&self, packed: Packed, start: ValueId, end: ValueId, items: &[ValueId]) -> Result<Sequence> {
        let new = self.pack(&self.sequence(self.dtype(packed.elements), items)?)?;
        let around = |x, start: ValueId, middle, end: ValueId| -> Result<_> {
            Ok([self.slice(x, 0, 0_i64, start)?, middle, self.slice(x, 0, end, i64::MAX)?])
        };
        let elements = around(packed.elements, self.offset(packed, start)?, new.elements, self.offset(packed, end)?)?;
        let shapes = self.join_tables(&around(packed.shapes, start, new.shapes, end)?)?;
        Ok(Sequence::Packed(Packed {
            elements: self.concat(&elements, 0)?,
            shapes,
            ranks: packed.ranks.join(new.ranks),
        }))
    }

    /// Picks by halving, which copies nothing. The items are numbered from `first`.
    fn choose(&self, items: &[ValueId], first: usize, at: ValueId) -> Result<ValueId> {
        let half = items.len() / 2;
        let region = |items: &[ValueId], first| {
            self.region(Vec::new(), |_| {
                Ok(vec![if let [only] = items { *only } else { self.choose(items, first, at)? }])
            })
        };
        // Even a single item takes a branch, or nothing would check its position.
        let regions = [region(&items[..half.max(1)], first)?, region(&items[half..], first + half)?];
        Ok(self.push(Op::If, &[self.less(at, (first + half) as i64)?], &regions)?[0])
    }

    fn listed_position<'a>(&self, sequence: &'a Sequence, position: ValueId) -> Option<(&'a [ValueId], usize)> {
        let Sequence::Listed(_, items) = sequence else { return None };
        Some((items, geometry::index(self.known_integer(position)?, items.len())?))
    }

    /// A position counted from the front, as a vector of one element. One out of range is an error when it runs.
    fn position(&self, sequence: &Sequence, position: ValueId) -> Result<ValueId> {
        self.gather(self.iota(self.sequence_length(sequence)?)?, self.flat(self.single(position)?)?, 0)
    }

    fn shape_at(&self, packed: Packed, at: ValueId) -> Result<ValueId> {
        let row = self.flat(self.gather(packed.shapes, at, 0)?)?;
        match packed.ranks.only() {
            Some(rank) => self.reshape(self.slice(row, 0, 0_i64, rank)?, self.list(&[rank])),
            None => self.slice(row, 0, 0_i64, self.total(self.is_size(row)?)?),
        }
    }

    /// Where the elements of the tensor at a position start.
    fn offset(&self, packed: Packed, at: ValueId) -> Result<ValueId> {
        self.elements_in(self.slice(packed.shapes, 0, 0_i64, at)?)
    }

    fn elements_in(&self, shapes: ValueId) -> Result<ValueId> {
        let sizes = self.select(self.equal(shapes, -1_i64)?, 1_i64, shapes)?;
        self.total(self.reduce(Reduction::Product, sizes, self.list(&[1]), false)?)
    }

    fn is_size(&self, shapes: ValueId) -> Result<ValueId> {
        self.cast(self.less_or_equal(0_i64, shapes)?, DType::I64)
    }

    fn join_tables(&self, tables: &[ValueId]) -> Result<ValueId> {
        let width = tables.iter().try_fold(self.list(&[0]), |width, &table| self.max(width, self.dim(table, 1)?))?;
        let widened = tables.iter().map(|&table| {
            let pads = self.concat(&[self.list(&[0, 0, 0]), self.sub(width, self.dim(table, 1)?)?], 0)?;
            self.apply(Op::Pad(PadMode::Constant), &[table, pads, self.scalar(DType::I64, -1_i64)?])
        });
        self.concat(&widened.collect::<Result<Vec<_>>>()?, 0)
    }

    /// The sum of all the elements, as a vector of one.
    fn total(&self, x: ValueId) -> Result<ValueId> {
        self.reshape(self.reduce_all(Reduction::Sum, x)?, self.list(&[1]))
    }

    /// Whether every element holds, as a vector of one.
    pub fn all(&self, conditions: ValueId) -> Result<ValueId> {
        self.equal(self.total(self.sub(1_i64, self.cast(conditions, DType::I64)?)?)?, 0_i64)
    }
}
