//! Who last wrote each byte of a buffer, and who has read it since.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::Fault;
use super::clock::Clock;

/// A piece of work, and its place among its lane's.
#[derive(Clone)]
pub struct Stamp {
    pub lane: usize,
    pub tick: u64,
    pub name: Arc<str>,
}

impl Stamp {
    pub fn is_before(&self, clock: &Clock) -> bool {
        clock.at(self.lane) >= self.tick
    }
}

#[derive(Clone)]
struct Span {
    end: usize,
    writer: Stamp,
    /// The latest of each lane.
    readers: Vec<Stamp>,
}

/// Disjoint spans by their first offset. A byte in none is unwritten.
#[derive(Default)]
pub struct Shadow(BTreeMap<usize, Span>);

impl Shadow {
    fn overlapping(&self, range: &Range<usize>) -> impl Iterator<Item = (usize, &Span)> {
        let before = self.0.range(..range.start).next_back().filter(|(_, span)| span.end > range.start);
        before.into_iter().chain(self.0.range(range.clone())).map(|(&start, span)| (start, span))
    }

    /// Judges an access by work that comes after `clock`.
    pub fn check(&self, range: &Range<usize>, writes: bool, name: &str, clock: &Clock) -> Result<(), Fault> {
        let mut written_to = range.start;
        for (start, span) in self.overlapping(range) {
            // Reads do not race with reads.
            let readers = if writes { &span.readers[..] } else { &[] };
            let readers = readers.iter().map(|reader| (reader, false));
            let mut rivals = [(&span.writer, true)].into_iter().chain(readers);
            if let Some((rival, earlier_writes)) = rivals.find(|(rival, _)| !rival.is_before(clock)) {
                let earlier = rival.name.to_string();
                let later = name.into();
                return Err(Fault::Race { earlier, earlier_writes, later, later_writes: writes });
            }
            if start <= written_to {
                written_to = span.end;
            }
        }
        if !writes && written_to < range.end {
            return Err(Fault::Unwritten { reader: name.into(), offset: written_to });
        }
        Ok(())
    }

    fn split_at(&mut self, offset: usize) {
        if let Some((_, span)) = self.0.range_mut(..offset).next_back().filter(|(_, span)| span.end > offset) {
            let rest = span.clone();
            span.end = offset;
            self.0.insert(offset, rest);
        }
    }

    pub fn note(&mut self, range: Range<usize>, writes: bool, stamp: &Stamp) {
        self.split_at(range.start);
        self.split_at(range.end);
        if writes {
            self.0.extract_if(range.clone(), |_, _| true).for_each(drop);
            self.0.insert(range.start, Span { end: range.end, writer: stamp.clone(), readers: Vec::new() });
            return;
        }
        for span in self.0.range_mut(range).map(|(_, span)| span) {
            span.readers.retain(|reader| reader.lane != stamp.lane);
            span.readers.push(stamp.clone());
        }
    }

    pub fn users(&self) -> impl Iterator<Item = &Stamp> {
        self.0.values().flat_map(|span| [&span.writer].into_iter().chain(&span.readers))
    }
}
