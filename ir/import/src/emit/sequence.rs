//! Sequences of tensors.
//!
//! Each is a value of the IR. Where its items are known as values too, those are read instead, and the sequence is often
//! dead code. The tensors then stay in one plan, and cost nothing.

use std::rc::Rc;

use oarlock_ir::{DType, Op, SequenceOp, ValueId, geometry};

use super::Emitter;
use crate::error::Result;

/// The items of a longer sequence are forgotten, so that a chain of insertions takes linear time to import.
const MOST_LISTED: usize = 256;

#[derive(Clone)]
pub struct Sequence {
    /// Any strings in it are packed.
    pub value: ValueId,
    pub ranks: Ranks,
    /// Its items, if they are known.
    listed: Option<Rc<[ValueId]>>,
}

/// The ranks that the tensors of a sequence may have. Its type says less of that once a loop has carried it.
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

    fn only(self) -> Option<usize> {
        (self.inherited.is_none() && self.own.is_power_of_two()).then(|| self.own.trailing_zeros() as usize)
    }
}

impl Sequence {
    /// A sequence whose items are not known.
    pub fn new(value: ValueId, ranks: Ranks) -> Self {
        Self { value, ranks, listed: None }
    }

    fn with_items(self, items: Option<Vec<ValueId>>) -> Self {
        Self { listed: items.filter(|items| items.len() <= MOST_LISTED).map(Rc::from), ..self }
    }
}

impl Emitter {
    pub fn on_sequence(&self, op: SequenceOp, operands: &[ValueId]) -> Result<ValueId> {
        self.apply(Op::Sequence(op), operands)
    }

    pub fn sequence(&self, dtype: DType, items: &[ValueId]) -> Result<Sequence> {
        let dtype = if dtype.is_text() { DType::PackedChar } else { dtype };
        let packed = items.iter().map(|&item| self.packed(item)).collect::<Result<Vec<_>>>()?;
        let ranks = items.iter().map(|&item| Ranks::of(self.ty(item).rank())).fold(Ranks::NONE, Ranks::join);
        Ok(Sequence::new(self.on_sequence(SequenceOp::New(dtype), &packed)?, ranks).with_items(Some(items.into())))
    }

    /// A sequence from the two tensors that a caller gives for it.
    pub fn given_sequence(&self, elements: ValueId, shapes: ValueId, rank: Option<usize>) -> Result<Sequence> {
        let given = self.on_sequence(SequenceOp::Unpack { rank }, &[elements, shapes])?;
        Ok(Sequence::new(self.items_as(given, DType::PackedChar)?, Ranks::of(rank)))
    }

    /// A sequence with its strings in one layout. One of numbers stays as it is.
    pub fn items_as(&self, sequence: ValueId, layout: DType) -> Result<ValueId> {
        if !self.dtype(sequence).is_text() || self.dtype(sequence) == layout {
            return Ok(sequence);
        }
        let length = self.on_sequence(SequenceOp::Length, &[sequence])?;
        let empty = self.on_sequence(SequenceOp::New(layout), &[])?;
        let results = self.counted_loop(length, &[empty], |trip, so_far| {
            let item = self.strings_as(self.on_sequence(SequenceOp::At, &[sequence, trip])?, layout)?;
            Ok(vec![self.on_sequence(SequenceOp::Insert, &[so_far[0], item])?])
        })?;
        Ok(results[0])
    }

    /// With no axes.
    pub fn sequence_length(&self, sequence: &Sequence) -> Result<ValueId> {
        match &sequence.listed {
            Some(items) => self.scalar(DType::I64, items.len() as i64),
            None => self.on_sequence(SequenceOp::Length, &[sequence.value]),
        }
    }

    pub fn sequence_at(&self, sequence: &Sequence, position: ValueId) -> Result<ValueId> {
        match self.listed_position(sequence, position) {
            Some((items, at)) => Ok(items[at]),
            None => self.ranked(self.on_sequence(SequenceOp::At, &[sequence.value, position])?, sequence.ranks.only()),
        }
    }

    /// With no position, at the end.
    pub fn sequence_insert(&self, sequence: &Sequence, item: ValueId, position: Option<ValueId>) -> Result<Sequence> {
        let operands = Vec::from_iter([sequence.value, self.packed(item)?].into_iter().chain(position));
        let value = self.on_sequence(SequenceOp::Insert, &operands)?;
        let items = sequence.listed.as_ref().and_then(|items| {
            let length = items.len() as i64;
            let at = position.map_or(Some(length), |position| self.known_integer(position))?;
            let at = if at == length { items.len() } else { geometry::index(at, items.len())? };
            Some([&items[..at], &[item], &items[at..]].concat())
        });
        Ok(Sequence::new(value, sequence.ranks.join(Ranks::of(self.ty(item).rank()))).with_items(items))
    }

    pub fn sequence_erase(&self, sequence: &Sequence, position: ValueId) -> Result<Sequence> {
        let value = self.on_sequence(SequenceOp::Erase, &[sequence.value, position])?;
        let items =
            self.listed_position(sequence, position).map(|(items, at)| [&items[..at], &items[at + 1..]].concat());
        Ok(Sequence::new(value, sequence.ranks).with_items(items))
    }

    /// Cuts `x` into parts of these lengths, or of this one length but for the last. With none, into slices that lose
    /// the axis.
    pub fn split_to_sequence(&self, x: ValueId, axis: i64, split: Option<ValueId>) -> Result<Sequence> {
        let operands = Vec::from_iter([self.packed(x)?].into_iter().chain(split));
        let value = self.on_sequence(SequenceOp::Split { axis: self.tensor_axis(x, axis)? }, &operands)?;
        let items = if self.dtype(x).is_text() { None } else { self.known_parts(x, axis, split)? };
        Ok(Sequence::new(value, Ranks::of(self.ty(value).item().rank())).with_items(items))
    }

    /// The parts of a [split](Self::split_to_sequence), if their number is known and small.
    fn known_parts(&self, x: ValueId, axis: i64, split: Option<ValueId>) -> Result<Option<Vec<ValueId>>> {
        let step = split.map_or_else(|| self.scalar(DType::I64, 1_i64), Ok)?;
        let lengths = match (self.ty(step).rank(), self.known_integer(self.dim(x, axis)?), self.known_integer(step)) {
            (Some(0), Some(size), Some(step @ 1..)) if size / step < MOST_LISTED as i64 => {
                self.list(&Vec::from_iter((0..size).step_by(step as usize).map(|start| step.min(size - start))))
            }
            (Some(1), ..) => step,
            _ => return Ok(None),
        };
        let Some(parts @ 1..=MOST_LISTED) = self.ty(lengths).element_count() else { return Ok(None) };
        let parts = self.push(Op::Split { axis, parts }, &[x, lengths], &[])?.into_iter();
        let items = parts.map(|part| if split.is_some() { Ok(part) } else { self.squeeze(part, &[axis]) });
        items.collect::<Result<_>>().map(Some)
    }

    /// Joins the tensors along one of their axes, or along a new one.
    pub fn concat_sequence(&self, sequence: &Sequence, axis: i64, new_axis: bool) -> Result<ValueId> {
        if let Some(items @ [_, ..]) = sequence.listed.as_deref()
            && !self.dtype(sequence.value).is_text()
        {
            let parts = items.iter().map(|&item| if new_axis { self.unsqueeze(item, &[axis]) } else { Ok(item) });
            return self.concat(&parts.collect::<Result<Vec<_>>>()?, axis);
        }
        let op = SequenceOp::Concat { axis: self.tensor_axis(sequence.value, axis)?, new_axis };
        let rank = sequence.ranks.only().map(|rank| rank + usize::from(new_axis));
        self.ranked(self.on_sequence(op, &[sequence.value])?, rank)
    }

    /// The sequence, by way of an index that is out of range unless the condition holds.
    pub fn sequence_provided(&self, sequence: &Sequence, condition: ValueId) -> Result<Sequence> {
        if self.known_integer(condition) == Some(1) {
            return Ok(sequence.clone());
        }
        let holds = self.region(Vec::new(), |_| Ok(vec![sequence.value]))?;
        let fails = self.region(Vec::new(), |_| {
            let empty = self.sequence(self.dtype(sequence.value), &[])?;
            Ok(vec![self.sequence_erase(&empty, self.list(&[0]))?.value])
        })?;
        Ok(Sequence::new(self.push(Op::If, &[condition], &[holds, fails])?[0], sequence.ranks))
    }

    /// A tensor from a sequence, with the rank that it is known to have.
    fn ranked(&self, x: ValueId, rank: Option<usize>) -> Result<ValueId> {
        rank.map_or(Ok(x), |rank| self.with_rank(x, rank))
    }

    fn listed_position<'a>(&self, sequence: &'a Sequence, position: ValueId) -> Option<(&'a [ValueId], usize)> {
        let items = sequence.listed.as_deref()?;
        Some((items, geometry::index(self.known_integer(position)?, items.len())?))
    }
}
