//! How 4-bit and 8-bit weights are laid out, with their scales and zero points among them.
//!
//! A *run* is the steps of depth that share one scale, which ONNX calls a block. Each panel holds one *record* for each run, so a
//! product reads all that it needs as one stream. A record has rows of 32-bit *words*, one word for each column. A row of scales
//! follows, and one of zero points unless all runs have the same. The last panel is padded to the full width.
//!
//! A word holds four steps of 8-bit codes, the first lowest. With 4-bit codes, the low nibbles of its bytes are four steps, and the
//! high ones are the next four. Either way, masking leaves the four neighbours that a dot product of bytes takes.

use oarlock_ir::{CodeBits, Constant, Error};

use super::Panels;
use crate::tuned::packing::{Reader, pieces};
use crate::tuned::simd::{Half, Simd};
use crate::{Bytes, Tier};

/// The bytes of a word, which are also the steps of depth that one half of its nibbles holds.
pub const WORD_BYTES: usize = size_of::<u32>();
/// Every run is a multiple of this many steps. ONNX has no shorter one.
pub const RUN_UNIT: usize = 16;

/// The layout of one matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Codes {
    pub bits: CodeBits,
    pub run: usize,
    /// The depth counts to the end of the last run.
    pub panels: Panels,
    has_many_zeros: bool,
    /// The type of the scales and zero points, if it is not `f32`. Weights that were trained in 16 bits often have such scales.
    half: Option<Half>,
}

impl Codes {
    /// The layout for constant codes, scales and zero points, unless they are empty or their runs are odd.
    pub fn new(tier: Tier, bits: CodeBits, constants: &[Constant]) -> Option<Self> {
        let [codes, _, zeros, ..] = constants else { return None };
        let &[columns @ (1..), runs @ (1..), bytes] = codes.shape() else { return None };
        let run = bytes * bits.per_byte();
        let panels =
            Panels { depth: runs * run, columns, width: tier.lanes() * tier.tile_vectors(), lanes: tier.lanes() };
        let has_many_zeros = !zeros.shape().is_empty();
        run.is_multiple_of(RUN_UNIT).then_some(Self { bits, run, panels, has_many_zeros, half: None })
    }

    /// How many numbers each column has in a record: a scale, and perhaps a zero point.
    pub fn parameter_count(&self) -> usize {
        1 + usize::from(self.has_many_zeros)
    }

    #[inline(always)]
    fn parameter_bytes(&self) -> usize {
        if self.half.is_some() { size_of::<u16>() } else { size_of::<f32>() }
    }

    #[inline(always)]
    pub fn runs(&self) -> usize {
        self.panels.depth / self.run
    }

    /// The bytes of a record's words.
    #[inline(always)]
    pub fn word_bytes(&self) -> usize {
        let codes = self.run * self.panels.width;
        if self.bits == CodeBits::Four { codes / 2 } else { codes }
    }

    #[inline(always)]
    pub fn record_bytes(&self) -> usize {
        self.word_bytes() + self.parameter_count() * self.parameter_bytes() * self.panels.width
    }

    #[inline(always)]
    pub fn panel_bytes(&self) -> usize {
        self.runs() * self.record_bytes()
    }

    pub fn bytes(&self) -> usize {
        self.panels.count().saturating_mul(self.panel_bytes())
    }

    /// This layout with scales and zero points of 16 bits, if that changes none of them.
    pub fn narrowed(self, constants: &[Constant]) -> Self {
        let holds = |half: Half, parameter: &Constant| {
            let in_order = parameter.as_transposed().map_or(parameter, |(stored, _)| stored);
            let Ok(mut reader) = Reader::new(in_order) else { return false };
            let is_exact = |&value: &f32| half.widen(half.narrow(value)) == value;
            pieces(in_order.element_count(), size_of::<f32>(), 1)
                .all(|piece| reader.read::<f32>(piece).is_ok_and(|values| values.iter().all(is_exact)))
        };
        let parameters = &constants[1..=self.parameter_count()];
        let half = [Half::BF16, Half::F16].into_iter().find(|&half| parameters.iter().all(|one| holds(half, one)));
        Self { half, ..self }
    }

    /// Where the records of a column's panel start, and its place among the panel's columns.
    fn locate(&self, column: usize) -> (usize, usize) {
        (column / self.panels.width * self.panel_bytes(), column % self.panels.width)
    }

    /// Where a record has the scale of one of its columns, which is parameter 0, or its zero point.
    #[inline(always)]
    fn parameter_offset(&self, parameter: usize, lane: usize) -> usize {
        self.word_bytes() + (parameter * self.panels.width + lane) * self.parameter_bytes()
    }

    /// Packs the constants that this layout was made for.
    pub fn pack(&self, constants: &[Constant], target: &mut [u8]) -> Result<(), Error> {
        target[self.bytes() - self.panel_bytes()..].fill(0);
        self.pack_words(&constants[0], bytemuck::cast_slice_mut(target))?;
        for parameter in 0..self.parameter_count() {
            self.pack_parameter(parameter, &constants[1 + parameter], target)?;
        }
        Ok(())
    }

    fn pack_words(&self, codes: &Constant, target: &mut [u32]) -> Result<(), Error> {
        let column_bytes = self.panels.depth / self.bits.per_byte();
        let run_words = self.run / self.bits.per_byte() / WORD_BYTES;
        let mut reader = Reader::new(codes)?;
        let mut words = Vec::new();
        for columns in pieces(self.panels.columns, column_bytes, 1) {
            words.clear();
            let read = reader.read_bytes(columns.start * column_bytes..columns.end * column_bytes)?;
            words.extend_from_slice(bytemuck::cast_slice::<u8, u32>(read));
            if self.bits == CodeBits::Four {
                words.iter_mut().for_each(|word| *word = spread_nibbles(*word) | spread_nibbles(*word >> 16) << 4);
            }
            for (column, words) in columns.zip(words.chunks_exact(column_bytes / WORD_BYTES)) {
                let (panel, lane) = self.locate(column);
                let records = target[panel / WORD_BYTES..].chunks_exact_mut(self.record_bytes() / WORD_BYTES);
                for (record, words) in records.zip(words.chunks_exact(run_words)) {
                    for (row, &word) in words.iter().enumerate() {
                        record[row * self.panels.width + lane] = word;
                    }
                }
            }
        }
        Ok(())
    }

    fn pack_parameter(&self, parameter: usize, constant: &Constant, target: &mut [u8]) -> Result<(), Error> {
        let runs = self.runs();
        let by_column = match constant.as_transposed() {
            Some((stored, _)) => stored.clone(),
            None => constant.transposed_matrix(runs, self.panels.columns)?,
        };
        let mut reader = Reader::new(&by_column)?;
        for columns in pieces(self.panels.columns, runs * size_of::<f32>(), 1) {
            let read = reader.read::<f32>(columns.start * runs..columns.end * runs)?;
            for (column, values) in columns.zip(read.chunks_exact(runs)) {
                let (panel, lane) = self.locate(column);
                let offset = self.parameter_offset(parameter, lane);
                for (record, &value) in target[panel..].chunks_exact_mut(self.record_bytes()).zip(values) {
                    match self.half {
                        Some(half) => record[offset..][..2].copy_from_slice(&half.narrow(value).to_ne_bytes()),
                        None => record[offset..][..4].copy_from_slice(&value.to_ne_bytes()),
                    }
                }
            }
        }
        Ok(())
    }

    /// Decodes one column of the packed matrix. `zero` is the zero point, unless each run has its own.
    pub fn read_column(&self, packed: &[u8], zero: f32, column: usize, weights: &mut [f32]) {
        let (panel, lane) = self.locate(column);
        for (record, weights) in
            packed[panel..].chunks_exact(self.record_bytes()).zip(weights.chunks_exact_mut(self.run))
        {
            let parameter = |parameter: usize| {
                let bytes = &record[self.parameter_offset(parameter, lane)..][..self.parameter_bytes()];
                match self.half {
                    Some(half) => half.widen(bytemuck::pod_read_unaligned(bytes)),
                    None => bytemuck::pod_read_unaligned(bytes),
                }
            };
            let scale = parameter(0);
            let zero = if self.has_many_zeros { parameter(1) } else { zero };
            let words = record[lane * WORD_BYTES..].chunks(self.panels.width * WORD_BYTES);
            for (word, weights) in words.zip(weights.chunks_exact_mut(WORD_BYTES * self.bits.per_byte())) {
                for (step, weight) in weights.iter_mut().enumerate() {
                    let byte = word[step % WORD_BYTES];
                    let code = if self.bits == CodeBits::Four { byte >> (step / WORD_BYTES * 4) & 0xf } else { byte };
                    *weight = (f32::from(code) - zero) * scale;
                }
            }
        }
    }
}

/// Moves each of a word's four lowest nibbles to the low half of its own byte.
fn spread_nibbles(word: u32) -> u32 {
    let pairs = (word & 0xff) | (word & 0xff00) << 8;
    (pairs | pairs << 4) & 0x0f0f_0f0f
}

/// A matrix in this layout, in one run.
#[derive(Clone, Copy)]
pub struct PackedCodes {
    pub layout: Codes,
    start: *const u8,
    panel_bytes: usize,
    /// The zero point, unless each run has its own.
    pub zero: f32,
}

/// A code stands for `(code - zero) * scale`.
pub struct Parameters<V> {
    pub scale: V,
    pub zero: V,
}

impl PackedCodes {
    /// # Safety
    /// The inputs must be those of a call whose weights were packed in this layout.
    pub unsafe fn of(layout: Codes, inputs: &[Bytes]) -> Self {
        // SAFETY: a zero point that is not packed is operand 3, which is one number.
        let zero = if layout.has_many_zeros { 0.0 } else { unsafe { *inputs[3].pointer::<f32>() } };
        Self { layout, start: inputs[1].pointer(), panel_bytes: layout.panel_bytes(), zero }
    }

    /// A panel's first record.
    #[inline(always)]
    pub fn panel(&self, panel: usize) -> *const u8 {
        self.start.wrapping_add(panel * self.panel_bytes)
    }

    /// The parameters of one vector of a record's columns. `words_end` is where the record's words end.
    ///
    /// # Safety
    /// The record must be one of this matrix's, and have that vector.
    #[inline(always)]
    pub unsafe fn parameters<S: Simd>(&self, s: S, words_end: *const u8, vector: usize) -> Parameters<S::Vector> {
        let lane = vector * S::LANES;
        let width = S::TILE_VECTORS * S::LANES;
        // SAFETY: a record's words are followed by a whole row of scales, and then by one of zero points if there are many.
        unsafe {
            let zero =
                if self.layout.has_many_zeros { self.load(s, words_end, width + lane) } else { s.splat(self.zero) };
            Parameters { scale: self.load(s, words_end, lane), zero }
        }
    }

    /// # Safety
    /// A vector of parameters must be readable from the one at this index on.
    #[inline(always)]
    unsafe fn load<S: Simd>(&self, s: S, parameters: *const u8, index: usize) -> S::Vector {
        // SAFETY: either load reads one vector of the layout's own type.
        unsafe {
            match self.layout.half {
                Some(half) => half.load(s, parameters.cast::<u16>().add(index)),
                None => s.load(parameters.cast::<f32>().add(index)),
            }
        }
    }
}
