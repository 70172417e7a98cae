//! What ranks tell each other. A message is a list of words, and a micro-batch's is followed by its tensors' bytes.
//! An empty one means that there is nothing more to come.

use std::time::{Duration, Instant};

use oarlock_ir::{Constant, DType, Op, Program};

use super::link::Link;
use crate::pipeline::PipelineOptions;
use crate::pipeline::worker::{Terms, fetch};
use crate::{Error, ErrorKind, Scope, Tensor};

const NONE: u64 = u64::MAX;

fn garbled() -> Error {
    Error::new(ErrorKind::Model, "a message from another rank makes no sense; do all ranks run the same build?")
}

struct Reader<'a>(&'a [u64]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: u64) -> Result<&'a [u64], Error> {
        self.0.split_off(..count as usize).ok_or_else(garbled)
    }

    fn word(&mut self) -> Result<u64, Error> {
        Ok(self.take(1)?[0])
    }

    fn list(&mut self) -> Result<&'a [u64], Error> {
        let count = self.word()?;
        self.take(count)
    }
}

fn push_list(words: &mut Vec<u64>, list: impl ExactSizeIterator<Item = u64>) {
    words.push(list.len() as u64);
    words.extend(list);
}

/// What rank 0 has decided, and checksums of what it decided it from.
pub(super) struct Plan {
    pub options: u64,
    pub program: u64,
    /// The inputs with defaults that runs may override, by their names' checksums.
    pub overridable: Vec<u64>,
    pub homes: Vec<Option<usize>>,
}

impl Plan {
    pub fn to_words(&self) -> Vec<u64> {
        let mut words = vec![self.options, self.program];
        push_list(&mut words, self.overridable.iter().copied());
        push_list(&mut words, self.homes.iter().map(|home| home.map_or(NONE, |stage| stage as u64)));
        words
    }

    pub fn from_words(words: &[u64]) -> Result<Self, Error> {
        let mut reader = Reader(words);
        let (options, program, overridable) = (reader.word()?, reader.word()?, reader.list()?.to_vec());
        let homes = reader.list()?.iter().map(|&word| (word != NONE).then_some(word as usize)).collect();
        Ok(Self { options, program, overridable, homes })
    }
}

pub(super) fn checksum(text: &str) -> u64 {
    crc32fast::hash(text.as_bytes()).into()
}

/// Of the version, and of what all ranks must be told alike. Threads, places and limits are each rank's own.
pub(super) fn options_checksum(options: &PipelineOptions) -> u64 {
    let PipelineOptions { common, micro_batches, cuts, batch_axes, .. } = options;
    let shared = (options.stage_count(), micro_batches, cuts, batch_axes, common.optimize, common.seed);
    checksum(&format!("{} {shared:?}", env!("CARGO_PKG_VERSION")))
}

/// Of a program's constants, which are read in pieces and not kept.
pub(super) fn weights_checksum(program: &Program) -> Result<u64, Error> {
    let (mut hasher, mut piece) = (crc32fast::Hasher::new(), vec![0; 1 << 20]);
    for instruction in program.instructions() {
        let Op::Constant(constant) = instruction.op() else { continue };
        let stored = constant.as_transposed().map_or(constant, |(base, _)| base);
        let stored: Constant = if stored.reads_in_order() { stored.clone() } else { stored.load()? };
        for start in (0..stored.byte_count()).step_by(piece.len()) {
            let length = (stored.byte_count() - start).min(piece.len());
            stored.read(start / stored.dtype().size(), &mut piece[..length])?;
            hasher.update(&piece[..length]);
        }
    }
    Ok(hasher.finalize().into())
}

/// How a micro-batch is to be run. Clocks differ, so a deadline travels as the time that is left.
#[derive(Clone, Copy)]
pub(super) struct Ticket {
    pub deadline: Option<(Instant, Duration)>,
    pub seed: u64,
    pub check_finite: bool,
}

impl Ticket {
    pub fn new(terms: Terms<'_>, check_finite: bool) -> Self {
        Self { deadline: terms.deadline, seed: terms.seed, check_finite }
    }

    /// Sends the values of these names.
    pub fn send(self, link: &Link, to: usize, scope: &Scope, names: &[String]) -> Result<(), Error> {
        let nanoseconds = |time: Duration| time.as_nanos().try_into().unwrap_or(NONE);
        let [left, limit] =
            self.deadline.map_or([NONE; 2], |(end, limit)| [end - Instant::now(), limit].map(nanoseconds));
        let mut words = vec![self.seed, self.check_finite.into(), left, limit];
        let tensors = names.iter().map(|name| fetch(scope, name)).collect::<Result<Vec<_>, _>>()?;
        for tensor in &tensors {
            words.push(DType::ALL.iter().position(|&dtype| dtype == tensor.dtype()).map_or(NONE, |code| code as u64));
            push_list(&mut words, tensor.shape().iter().map(|&size| size as u64));
        }
        link.send_words(to, &words);
        tensors.iter().for_each(|tensor| link.send_bytes(to, tensor.bytes()));
        Ok(())
    }

    /// Takes the tensors that `words` announced, and gives them these names.
    pub fn receive(link: &Link, from: usize, words: &[u64], scope: &Scope, names: &[String]) -> Result<Self, Error> {
        let mut reader = Reader(words);
        let (seed, check_finite, left, limit) = (reader.word()?, reader.word()? != 0, reader.word()?, reader.word()?);
        let end = Instant::now().checked_add(Duration::from_nanos(left)).filter(|_| left != NONE);
        for name in names {
            let dtype = *DType::ALL.get(reader.word()? as usize).ok_or_else(garbled)?;
            let shape: Vec<usize> = reader.list()?.iter().map(|&size| size as usize).collect();
            scope.set(name, Tensor::filled(dtype, &shape, |bytes| link.receive_bytes(from, bytes))?)?;
        }
        Ok(Self { deadline: end.map(|end| (end, Duration::from_nanos(limit))), seed, check_finite })
    }
}
