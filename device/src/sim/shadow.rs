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
    /// It counts from 1. Work that is before everything has 0.
    pub tick: u64,
    pub name: Arc<str>,
    /// The id of its stream.
    pub stream: u64,
}

impl Stamp {
    pub fn is_before(&self, clock: &Clock) -> bool {
        clock.at(self.lane) >= self.tick
    }
}

/// A piece of work that is being judged.
pub struct User<'a> {
    pub name: &'a str,
    pub stream: u64,
    /// What it is ordered after.
    pub clock: &'a Clock,
}

#[derive(Clone)]
struct Span {
    end: usize,
    writer: Stamp,
    /// The latest of each lane.
    readers: Vec<Stamp>,
    /// Whether what was written has been declared to be of no more use.
    is_dead: bool,
}

/// Disjoint spans by their first offset. A byte in none is unwritten.
#[derive(Default)]
pub struct Shadow(BTreeMap<usize, Span>);

impl Shadow {
    fn overlapping(&self, range: &Range<usize>) -> impl Iterator<Item = (usize, &Span)> {
        let before = self.0.range(..range.start).next_back().filter(|(_, span)| span.end > range.start);
        before.into_iter().chain(self.0.range(range.clone())).map(|(&start, span)| (start, span))
    }

    /// Fails if an access races with an earlier one.
    pub fn check_order(&self, range: &Range<usize>, writes: bool, user: &User<'_>) -> Result<(), Fault> {
        for (start, span) in self.overlapping(range) {
            // Reads do not race with reads.
            let readers = if writes { &span.readers[..] } else { &[] };
            let readers = readers.iter().map(|reader| (reader, false));
            let mut rivals = [(&span.writer, true)].into_iter().chain(readers);
            if let Some((rival, earlier_writes)) = rivals.find(|(rival, _)| !rival.is_before(user.clock)) {
                return Err(Fault::Race {
                    earlier: rival.name.to_string(),
                    earlier_stream: rival.stream,
                    earlier_writes,
                    later: user.name.into(),
                    later_stream: user.stream,
                    later_writes: writes,
                    offset: start.max(range.start),
                });
            }
        }
        Ok(())
    }

    /// Fails at the first byte of the range that is unwritten or dead.
    pub fn check_contents(&self, range: &Range<usize>, reader: &str) -> Result<(), Fault> {
        let mut offset = range.start;
        for (start, span) in self.overlapping(range) {
            if start > offset {
                break;
            }
            if span.is_dead {
                return Err(Fault::Dead { reader: reader.into(), writer: span.writer.name.to_string(), offset });
            }
            offset = span.end;
        }
        if offset < range.end { Err(Fault::Unwritten { reader: reader.into(), offset }) } else { Ok(()) }
    }

    fn split_at(&mut self, offset: usize) {
        if let Some((_, span)) = self.0.range_mut(..offset).next_back().filter(|(_, span)| span.end > offset) {
            let rest = span.clone();
            span.end = offset;
            self.0.insert(offset, rest);
        }
    }

    pub fn note(&mut self, range: Range<usize>, writes: bool, stamp: &Stamp) {
        if writes {
            self.split_at(range.start);
            self.split_at(range.end);
            self.0.extract_if(range.clone(), |_, _| true).for_each(drop);
            let span = Span { end: range.end, writer: stamp.clone(), readers: Vec::new(), is_dead: false };
            self.0.insert(range.start, span);
            return;
        }
        for span in self.spans_of(range) {
            span.readers.retain(|reader| reader.lane != stamp.lane);
            span.readers.push(stamp.clone());
        }
    }

    /// The spans of exactly this range, once those that cross its ends have been split.
    fn spans_of(&mut self, range: Range<usize>) -> impl Iterator<Item = &mut Span> {
        self.split_at(range.start);
        self.split_at(range.end);
        self.0.range_mut(range).map(|(_, span)| span)
    }

    /// The bytes keep their users, with whom a later write can still race.
    pub fn mark_dead(&mut self, range: Range<usize>) {
        self.spans_of(range).for_each(|span| span.is_dead = true);
    }

    pub fn dead_byte_count(&self) -> usize {
        self.0.iter().filter(|(_, span)| span.is_dead).map(|(start, span)| span.end - start).sum()
    }

    /// Makes the uses of a range that come before `clock` count as before everything.
    pub fn settle(&mut self, range: Range<usize>, clock: &Clock) {
        for span in self.spans_of(range) {
            span.readers.retain(|reader| !reader.is_before(clock));
            if span.writer.is_before(clock) {
                span.writer.tick = 0;
            }
        }
    }

    pub fn users(&self) -> impl Iterator<Item = &Stamp> {
        self.0.values().flat_map(|span| [&span.writer].into_iter().chain(&span.readers))
    }
}
