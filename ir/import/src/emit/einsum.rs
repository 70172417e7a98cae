//! Einstein summation, as transposes, sums and one matrix product for each further operand.

use oarlock_ir::{Reduction, Type, ValueId};

use super::Emitter;
use crate::error::{Result, invalid};

/// The name of an axis. Labels sort as the axes of an implicit result do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// One of the axes that `...` stands for, counted from the back as they broadcast.
    Broadcast(i64),
    Letter(char),
}

struct Term {
    value: ValueId,
    labels: Vec<Label>,
}

/// The labels of a term. `hidden` gives the number of axes of its `...` from that of its letters.
fn parse(text: &str, hidden: impl FnOnce(usize) -> usize) -> Result<Vec<Label>> {
    let (before, after) = text.split_once("...").map_or((text, None), |(before, after)| (before, Some(after)));
    if !before.chars().chain(after.unwrap_or_default().chars()).all(|letter| letter.is_ascii_alphabetic()) {
        return Err(invalid!("{text:?} is not a term of an equation"));
    }
    let hidden = after.map_or(0, |after| hidden(before.len() + after.len())) as i64;
    let before = before.chars().map(Label::Letter);
    let after = after.unwrap_or_default().chars().map(Label::Letter);
    Ok(before.chain((-hidden..0).map(Label::Broadcast)).chain(after).collect())
}

impl Emitter {
    pub fn einsum(&self, equation: &str, operands: &[ValueId]) -> Result<ValueId> {
        let equation = equation.replace(' ', "");
        let (left, right) =
            equation.split_once("->").map_or((&equation[..], None), |(left, right)| (left, Some(right)));
        let mismatch = || invalid!("the equation {equation:?} does not fit its operands");
        let mut terms = Vec::new();
        const MOST_OPERANDS: usize = 64;
        if left.split(',').count() != operands.len() || operands.len() > MOST_OPERANDS {
            return Err(mismatch());
        }
        for (text, &value) in left.split(',').zip(operands) {
            let rank = if text.contains("...") {
                self.known_rank(value)?
            } else {
                self.ty(value).rank().unwrap_or(text.len())
            };
            let labels = parse(text, |letters| rank.saturating_sub(letters))?;
            if labels.len() != rank || rank > Type::MAX_RANK {
                return Err(mismatch());
            }
            terms.push(Term { value: self.widen(value)?, labels });
        }
        let mut all: Vec<_> = terms.iter().flat_map(|term| term.labels.clone()).collect();
        all.sort_unstable();
        let is_hidden = |same: &&[Label]| matches!(same[0], Label::Broadcast(_));
        let groups = all.chunk_by(Label::eq);
        let wanted = match right {
            Some(right) => parse(right, |_| groups.filter(is_hidden).count())?,
            None => groups.filter(|same| is_hidden(same) || same.len() == 1).map(|same| same[0]).collect(),
        };
        if wanted.iter().enumerate().any(|(at, label)| !all.contains(label) || wanted[..at].contains(label)) {
            return Err(mismatch());
        }
        let mut result = terms.remove(0);
        while !terms.is_empty() {
            let next = terms.remove(0);
            let needed: Vec<_> = terms.iter().flat_map(|term| &term.labels).chain(&wanted).copied().collect();
            result = contract(self, result, next, &needed)?;
        }
        let result = result.keep(self, &wanted)?.arrange(self, &wanted)?;
        self.cast(result, self.dtype(operands[0]))
    }
}

impl Term {
    /// Takes the diagonal of axes with one label, and sums over the axes that are not `needed`.
    fn keep(self, emitter: &Emitter, needed: &[Label]) -> Result<Self> {
        let mut value = self.value;
        let mut labels = Vec::new();
        let mut summed = Vec::new();
        for (axis, label) in self.labels.iter().enumerate() {
            let earlier = self.labels[..axis].iter().position(|other| other == label);
            if let Some(earlier) = earlier {
                let diagonal =
                    emitter.equal(emitter.positions(value, earlier as i64)?, emitter.positions(value, axis as i64)?)?;
                value = emitter.select(diagonal, value, 0.0)?;
            }
            if earlier.is_none() && needed.contains(label) { labels.push(*label) } else { summed.push(axis as i64) }
        }
        if !summed.is_empty() {
            value = emitter.reduce(Reduction::Sum, value, emitter.list(&summed), false)?;
        }
        Ok(Self { value, labels })
    }

    fn axes(&self, labels: &[Label]) -> Vec<usize> {
        labels.iter().filter_map(|label| self.labels.iter().position(|own| own == label)).collect()
    }

    fn arrange(&self, emitter: &Emitter, order: &[Label]) -> Result<ValueId> {
        emitter.transpose(self.value, &self.axes(order))
    }

    fn dims(&self, emitter: &Emitter, labels: &[Label]) -> Result<ValueId> {
        let axes: Vec<_> = self.axes(labels).into_iter().map(|axis| axis as i64).collect();
        emitter.gather(emitter.shape(self.value)?, emitter.list(&axes), 0)
    }

    /// Repeats the term along those of the `summed` axes where it has one element, and `other` has more.
    fn broadcast(&self, emitter: &Emitter, other: &Self, summed: &[Label]) -> Result<Self> {
        let size = |term: &Self, label: Label| emitter.known_dim(term.value, term.axes(&[label])[0]);
        let may_grow = |label: &Label| {
            summed.contains(label) && size(self, *label).unwrap_or(1) == 1 && size(other, *label) != Some(1)
        };
        let mut value = self.value;
        if self.labels.iter().any(may_grow) {
            let wanted = |label| if may_grow(label) { other.dims(emitter, &[*label]) } else { Ok(emitter.list(&[1])) };
            let shape = self.labels.iter().map(wanted).collect::<Result<Vec<_>>>()?;
            value = emitter.expand(value, emitter.concat(&shape, 0)?)?;
        }
        Ok(Self { value, labels: self.labels.clone() })
    }

    /// The term as `[batch.., rows, columns]`.
    fn matrices(&self, emitter: &Emitter, batch: &[Label], rows: &[Label], columns: &[Label]) -> Result<ValueId> {
        let count = |labels: &[Label]| {
            labels
                .iter()
                .try_fold(emitter.list(&[1]), |count, &label| emitter.mul(count, self.dims(emitter, &[label])?))
        };
        let arranged = self.arrange(emitter, &[batch, rows, columns].concat())?;
        emitter.reshape_to(arranged, &[self.dims(emitter, batch)?, count(rows)?, count(columns)?])
    }
}

/// The product of two terms, summed over the labels that are not `needed`.
fn contract(emitter: &Emitter, a: Term, b: Term, needed: &[Label]) -> Result<Term> {
    let a = a.keep(emitter, &[needed, &b.labels].concat())?;
    let b = b.keep(emitter, &[needed, &a.labels].concat())?;
    let (shared, rows): (Vec<_>, Vec<_>) = a.labels.iter().partition(|label| b.labels.contains(label));
    let columns: Vec<_> = b.labels.iter().copied().filter(|label| !shared.contains(label)).collect();
    let (batch, summed): (Vec<_>, Vec<_>) = shared.into_iter().partition(|label| needed.contains(label));
    let a = a.broadcast(emitter, &b, &summed)?;
    let b = b.broadcast(emitter, &a, &summed)?;
    let product = emitter
        .matmul(a.matrices(emitter, &batch, &rows, &summed)?, b.matrices(emitter, &batch, &summed, &columns)?)?;
    let value = emitter
        .reshape_to(product, &[emitter.dims(product, 0, -2)?, a.dims(emitter, &rows)?, b.dims(emitter, &columns)?])?;
    Ok(Term { value, labels: [batch, rows, columns].concat() })
}
