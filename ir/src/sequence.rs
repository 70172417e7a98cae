//! The order of one region's instructions.
//!
//! A program that is only built and read keeps a plain list. In a region that is being edited, each instruction has a
//! *label* instead, and labels rise along the region. So an insertion or an erasure takes logarithmic time, and two labels
//! tell which instruction comes first. The list is made again when someone asks for it.
//!
//! A new instruction takes a label between those of its neighbours. If there is none, labels are spread out, as in the
//! order-maintenance scheme of Bender and others: of the aligned blocks of 2^n labels around the place, the smallest is chosen
//! that holds fewer than 2^(n/2) instructions, and those are spaced evenly in it. A larger block must be sparser, so a block that
//! has been spread takes many insertions to crowd again. On average an insertion changes a logarithmic number of labels.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use crate::InstructionId;

/// An instruction's rank in its region.
pub(crate) type Label = u64;

/// It comes before every instruction's label.
pub(crate) const START: Label = 0;
const LABEL_BITS: u32 = 62;
/// It comes after every instruction's label.
pub(crate) const END: Label = 1 << LABEL_BITS;
/// The distance between labels at first. That leaves room for 32 insertions at one place, and for 2^30 instructions.
const STRIDE: Label = 1 << 32;
/// The smallest block that is spread. In a smaller one, even spacing might leave no gaps.
const LEAST_BLOCK_BITS: u32 = 4;

#[derive(Clone, Debug)]
pub(crate) enum Sequence {
    Listed(Vec<InstructionId>),
    Labelled { by_label: BTreeMap<Label, InstructionId>, list: OnceLock<Vec<InstructionId>> },
}

impl Default for Sequence {
    fn default() -> Self {
        Self::Listed(Vec::new())
    }
}

/// The instructions of a plain list, with the labels that they get when it is first edited.
pub(crate) fn first_labels(list: &[InstructionId]) -> impl Iterator<Item = (Label, InstructionId)> {
    list.iter().zip(1..).map(|(&id, rank)| (rank * STRIDE, id))
}

impl Sequence {
    pub fn as_slice(&self) -> &[InstructionId] {
        match self {
            Self::Listed(list) => list,
            Self::Labelled { by_label, list } => list.get_or_init(|| by_label.values().copied().collect()),
        }
    }

    /// Makes it a plain list, which forgets its labels.
    pub fn list(&mut self) -> &mut Vec<InstructionId> {
        if let Self::Labelled { .. } = self {
            *self = Self::Listed(self.as_slice().to_vec());
        }
        let Self::Listed(list) = self else { unreachable!("it has just become a list") };
        list
    }

    /// Its instructions by label, in order to change them.
    fn by_label(&mut self) -> &mut BTreeMap<Label, InstructionId> {
        if let Self::Listed(list) = self {
            *self = Self::Labelled { by_label: first_labels(list).collect(), list: OnceLock::new() };
        }
        let Self::Labelled { by_label, list } = self else { unreachable!("it has just been labelled") };
        list.take();
        by_label
    }

    pub fn remove(&mut self, label: Label) {
        self.by_label().remove(&label);
    }

    /// Puts an instruction after all whose labels are at most `after`, and returns its label. `relabel` is told of each
    /// other instruction whose label changes.
    pub fn insert(&mut self, after: Label, id: InstructionId, relabel: impl FnMut(InstructionId, Label)) -> Label {
        let by_label = self.by_label();
        let below = by_label.range(..=after).next_back().map_or(START, |(&label, _)| label);
        let above = by_label.range(below + 1..).next().map_or(END, |(&label, _)| label);
        if above - below < 2 {
            return spread_and_insert(by_label, below, id, relabel);
        }
        let label = below + STRIDE.min((above - below) / 2);
        by_label.insert(label, id);
        label
    }
}

/// Spaces out the labels around `below`, with a new instruction just after it, and returns that one's label.
fn spread_and_insert(
    by_label: &mut BTreeMap<Label, InstructionId>,
    below: Label,
    new: InstructionId,
    mut relabel: impl FnMut(InstructionId, Label),
) -> Label {
    let block_of = |bits: u32| {
        let start = below >> bits << bits;
        start..start + (1 << bits)
    };
    let is_sparse = |&bits: &u32| by_label.range(block_of(bits)).nth((1 << (bits / 2)) - 1).is_none();
    let block = block_of((LEAST_BLOCK_BITS..LABEL_BITS).find(is_sparse).unwrap_or(LABEL_BITS));

    let position = by_label.range(block.start..=below).count();
    let mut members: Vec<_> = by_label.extract_if(block.clone(), |_, _| true).map(|(_, id)| id).collect();
    members.insert(position, new);
    let step = (block.end - block.start) / (members.len() as Label + 1);
    let label_at = |position: usize| block.start + step * (position as Label + 1);
    for (position, &id) in members.iter().enumerate() {
        by_label.insert(label_at(position), id);
        if id != new {
            relabel(id, label_at(position));
        }
    }
    label_at(position)
}

#[cfg(test)]
mod tests {
    use slotmap::{SecondaryMap, SlotMap};

    use super::*;

    #[test]
    fn insertions_at_one_place_keep_their_order_and_change_few_labels() {
        const COUNT: usize = 4000;
        let places: [fn(usize) -> usize; 4] = [|_| 0, |length| length.min(1), |length| length / 2, |length| length];
        for place in places {
            let mut ids = SlotMap::<InstructionId, ()>::with_key();
            let mut sequence = Sequence::default();
            let mut labels = SecondaryMap::new();
            let mut wanted: Vec<InstructionId> = Vec::new();
            let mut changes = 0;
            for length in 0..COUNT {
                let id = ids.insert(());
                let after = place(length).checked_sub(1).map_or(START, |previous| labels[wanted[previous]]);
                let label = sequence.insert(after, id, |other, label| {
                    labels[other] = label;
                    changes += 1;
                });
                labels.insert(id, label);
                wanted.insert(place(length), id);
            }
            assert_eq!(sequence.as_slice(), wanted);
            assert!(wanted.windows(2).all(|pair| labels[pair[0]] < labels[pair[1]]));
            assert!(changes < COUNT * COUNT.ilog2() as usize, "{changes} labels changed");
        }
    }
}
