//! What ranks tell each other. A message is a list of words, and a micro-batch's is followed by its tensors' bytes.
//! An empty one means that there is nothing more to come.

use std::time::{Duration, Instant};

use oarlock_ir::{Constant, DType, Op, Program};

use super::link::Link;
use crate::pipeline::PipelineOptions;
use crate::pipeline::worker::{BatchOptions, fetch};
use crate::run::Deadline;
use crate::{Error, ErrorKind, Scope, Tensor};

/// The word for something that is absent.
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
pub(super) struct Agreement {
    pub options: u64,
    pub program: u64,
    /// The inputs with defaults that runs may override, by their names' checksums.
    pub overridable: Vec<u64>,
    /// The stage of each instruction of the root region, or `None` for constants and dead code.
    pub stages: Vec<Option<usize>>,
}

impl Agreement {
    pub fn to_words(&self) -> Vec<u64> {
        let mut words = vec![self.options, self.program];
        push_list(&mut words, self.overridable.iter().copied());
        push_list(&mut words, self.stages.iter().map(|stage| stage.map_or(NONE, |stage| stage as u64)));
        words
    }

    pub fn from_words(words: &[u64]) -> Result<Self, Error> {
        let mut reader = Reader(words);
        let options = reader.word()?;
        let program = reader.word()?;
        let overridable = reader.list()?.to_vec();
        let stages = reader.list()?.iter().map(|&word| if word == NONE { None } else { Some(word as usize) }).collect();
        Ok(Self { options, program, overridable, stages })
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
    const PIECE_BYTES: usize = 1 << 20;
    let mut hasher = crc32fast::Hasher::new();
    let mut piece = vec![0; PIECE_BYTES];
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

/// How a micro-batch is to be run. Clocks differ, so a deadline travels as the time that has been spent of it.
#[derive(Clone, Copy)]
pub(super) struct Ticket {
    pub deadline: Option<Deadline>,
    pub seed: u64,
    pub check_finite: bool,
}

impl Ticket {
    pub fn new(batch: BatchOptions<'_>, check_finite: bool) -> Self {
        Self { deadline: batch.deadline, seed: batch.seed, check_finite }
    }

    /// Sends the values of these names.
    pub fn send(self, link: &Link, to: usize, scope: &Scope, names: &[String]) -> Result<(), Error> {
        let nanoseconds = |time: Duration| time.as_nanos().try_into().unwrap_or(NONE);
        let mut words = vec![self.seed, self.check_finite.into()];
        words.extend(match self.deadline {
            Some(deadline) => [nanoseconds(deadline.start.elapsed()), nanoseconds(deadline.limit)],
            None => [NONE; 2],
        });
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
        let seed = reader.word()?;
        let check_finite = reader.word()? != 0;
        let spent = Duration::from_nanos(reader.word()?);
        let start = Instant::now().checked_sub(spent).unwrap_or_else(Instant::now);
        let deadline = match reader.word()? {
            NONE => None,
            limit => Some(Deadline { start, limit: Duration::from_nanos(limit) }),
        };
        for name in names {
            let dtype = *DType::ALL.get(reader.word()? as usize).ok_or_else(garbled)?;
            let shape: Vec<usize> = reader.list()?.iter().map(|&size| size as usize).collect();
            scope.set(name, Tensor::filled(dtype, &shape, |bytes| link.receive_bytes(from, bytes))?)?;
        }
        Ok(Self { deadline, seed, check_finite })
    }
}
