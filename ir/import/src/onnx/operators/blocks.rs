//! Weights in GGUF's formats, where a block of bytes holds a few scales and many small codes.

use oarlock_ir::{BinaryOp, Constant, DType, Op, ValueId};

use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, one};

const ATTRIBUTES: &str = "output_dtype=1|10|11|16 shape format=gguf:q1_0|gguf:q2_0|gguf:q4_0|gguf:q4_1|gguf:q5_0|gguf:q5_1|\
    gguf:q8_0|gguf:q8_1|gguf:q2_k|gguf:q3_k|gguf:q4_k|gguf:q5_k|gguf:q6_k|gguf:q8_k|gguf:iq4_nl|gguf:iq4_xs|gguf:tq1_0|\
    gguf:tq2_0|gguf:mxfp4|gguf:nvfp4";

pub const OPERATORS: &[Operator] = &[one("DequantizePacked", 29, ATTRIBUTES, dequantize)];

/// What the codes of the two non-linear 4-bit formats stand for.
const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

type Decoder = fn(&Blocks) -> Result<ValueId>;

/// The elements in a block, its bytes, and how to decode it.
fn format(name: &str) -> Option<(i64, i64, Decoder)> {
    Some(match name.strip_prefix("gguf:")? {
        "q1_0" => (128, 18, |b| b.mul(b.half(0)?, b.sub(b.mul(b.codes(2..18, 1, 1)?, 2.0)?, 1.0)?)),
        "q2_0" => (64, 18, |b| b.mul(b.half(0)?, b.sub(b.codes(2..18, 2, 1)?, 1.0)?)),
        "q4_0" => (32, 18, |b| b.mul(b.half(0)?, b.sub(b.codes(2..18, 4, 16)?, 8.0)?)),
        "q4_1" => (32, 20, |b| b.add(b.mul(b.half(0)?, b.codes(4..20, 4, 16)?)?, b.half(2)?)),
        "q5_0" => (32, 22, |b| b.mul(b.half(0)?, b.sub(b.five_bits(2)?, 16.0)?)),
        "q5_1" => (32, 24, |b| b.add(b.mul(b.half(0)?, b.five_bits(4)?)?, b.half(2)?)),
        "q8_0" => (32, 34, |b| b.mul(b.half(0)?, b.signed(2..34)?)),
        "q8_1" => (32, 36, |b| b.mul(b.half(0)?, b.signed(4..36)?)),
        "q8_k" => (256, 292, |b| b.mul(b.float(0, DType::U32, DType::F32)?, b.signed(4..260)?)),
        "q2_k" => (256, 84, |b| {
            let [scales, minima] = b.split(b.codes(0..16, 4, 16)?, 1)?;
            b.grouped(b.codes(16..80, 2, 32)?, b.mul(b.half(80)?, scales)?, Some(b.mul(b.half(82)?, minima)?))
        }),
        "q3_k" => (256, 110, |b| {
            let scales = b.sub(b.joined(b.codes(96..104, 4, 8)?, 16.0, b.codes(104..108, 2, 4)?)?, 32.0)?;
            let codes = b.sub(b.joined(b.codes(32..96, 2, 32)?, 4.0, b.codes(0..32, 1, 32)?)?, 4.0)?;
            b.grouped(codes, b.mul(b.half(108)?, scales)?, None)
        }),
        "q4_k" => (256, 144, |b| b.with_six_bit_scales(b.codes(16..144, 4, 32)?)),
        "q5_k" => {
            (256, 176, |b| b.with_six_bit_scales(b.joined(b.codes(48..176, 4, 32)?, 16.0, b.codes(16..48, 1, 32)?)?))
        }
        "q6_k" => (256, 210, |b| {
            let codes = b.sub(b.joined(b.codes(0..128, 4, 64)?, 16.0, b.codes(128..192, 2, 32)?)?, 32.0)?;
            b.grouped(codes, b.mul(b.half(208)?, b.signed(192..208)?)?, None)
        }),
        "iq4_nl" => (32, 18, |b| b.mul(b.half(0)?, b.levels(2..18)?)),
        "iq4_xs" => (256, 136, |b| {
            let scales = b.sub(b.joined(b.codes(4..8, 4, 1)?, 16.0, b.codes(2..4, 2, 1)?)?, 32.0)?;
            b.grouped(b.levels(8..136)?, b.mul(b.half(0)?, scales)?, None)
        }),
        "tq1_0" => (256, 54, |b| {
            let digits = b.concat(&[b.trits(0..32, 5)?, b.trits(32..48, 5)?, b.trits(48..52, 4)?], 1)?;
            b.mul(b.half(52)?, b.sub(digits, 1.0)?)
        }),
        "tq2_0" => (256, 66, |b| b.mul(b.half(64)?, b.sub(b.codes(0..64, 2, 32)?, 1.0)?)),
        "mxfp4" => (32, 17, |b| {
            b.mul(b.looked_up(b.bytes(0..1)?, |code| 2_f64.powi(i32::from(code) - 128))?, b.minifloats(1..17, 16)?)
        }),
        "nvfp4" => (64, 36, |b| {
            // The scale has no sign, and only its first NaN is one: that counts as 0.
            let scale = |code: u8| match code {
                127 => 0.0,
                255 => 240.0,
                _ => DType::F8E4M3FN.read(&[code]).to_f64().abs() / 2.0,
            };
            b.grouped(b.minifloats(4..36, 8)?, b.looked_up(b.bytes(0..4)?, scale)?, None)
        }),
        _ => return None,
    })
}

fn dequantize(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let name = node.required("format", Node::text)?;
    let shape = node.required("shape", Node::ints)?;
    let (elements, bytes, decode) = format(name).ok_or_else(|| invalid!("{name:?} is no format"))?;
    let is_whole = shape.iter().all(|&size| size >= 0) && shape.last().is_some_and(|last| last % elements == 0);
    let (true, Some(count)) = (is_whole, shape.iter().copied().try_fold(1, i64::checked_mul)) else {
        return Err(invalid!("the rows of its shape {shape:?} are not whole blocks of {elements}"));
    };
    if node.dtype(x) != DType::U8 {
        return Err(invalid!("its input is {}, where bytes are needed", node.ty(x)));
    }
    let count = count / elements;
    let decoded = decode(&Blocks { node, count, all: node.reshape(x, node.list(&[count, bytes]))? })?;
    node.cast(node.reshape(decoded, node.list(shape))?, node.element_type("output_dtype")?.unwrap_or(DType::F32))
}

/// A row of bytes for each block. Its methods give a row for each block too, of `f32` unless they say otherwise.
struct Blocks<'a> {
    node: &'a Node<'a>,
    count: i64,
    all: ValueId,
}

impl<'a> std::ops::Deref for Blocks<'a> {
    type Target = Node<'a>;

    fn deref(&self) -> &Node<'a> {
        self.node
    }
}

type Range = std::ops::Range<i64>;

impl Blocks<'_> {
    /// As `u8`.
    fn bytes(&self, range: Range) -> Result<ValueId> {
        self.slice(self.all, 1, range.start, range.end)
    }

    fn signed(&self, range: Range) -> Result<ValueId> {
        self.cast(self.cast(self.bytes(range)?, DType::I8)?, DType::F32)
    }

    /// A little-endian float, by way of the integer type of its size.
    fn float(&self, start: i64, word: DType, float: DType) -> Result<ValueId> {
        let byte = |position| self.cast(self.bytes(position..position + 1)?, word);
        let mut positions = (start..start + word.size() as i64).rev();
        let bits =
            positions.try_fold(self.scalar(word, 0_i64)?, |high, at| self.add(self.mul(high, 256_i64)?, byte(at)?))?;
        self.cast(self.apply(Op::BitCast(float), &[bits])?, DType::F32)
    }

    fn half(&self, start: i64) -> Result<ValueId> {
        self.float(start, DType::U16, DType::F16)
    }

    /// As `u8`: each run of `run` bytes is combined with each of `operands` in turn.
    fn spread(&self, range: Range, run: i64, op: BinaryOp, operands: &[u8]) -> Result<ValueId> {
        let length = range.end - range.start;
        let runs = self.reshape(self.bytes(range)?, self.list(&[self.count, length / run, 1, run]))?;
        let combined =
            self.apply(Op::Binary(op), &[runs, self.constant(Constant::new(&[operands.len(), 1], operands)?)])?;
        self.reshape(combined, self.list(&[self.count, length * operands.len() as i64]))
    }

    /// As `u8`: the lowest `bits` of each byte in a run of `run`, then the next of each, and so on.
    fn fields(&self, range: Range, bits: u8, run: i64) -> Result<ValueId> {
        let shifts = Vec::from_iter((0..8).step_by(bits.into()));
        self.and(self.spread(range, run, BinaryOp::ShiftRight, &shifts)?, (1_i64 << bits) - 1)
    }

    fn codes(&self, range: Range, bits: u8, run: i64) -> Result<ValueId> {
        self.cast(self.fields(range, bits, run)?, DType::F32)
    }

    /// A byte is a fraction of 256, whose first `count` digits in base 3 are codes.
    fn trits(&self, range: Range, count: usize) -> Result<ValueId> {
        let run = range.end - range.start;
        let fractions = self.spread(range, run, BinaryOp::Mul, &[1, 3, 9, 27, 81][..count])?;
        self.looked_up(fractions, |fraction| f64::from(u16::from(fraction) * 3 / 256))
    }

    fn joined(&self, low: ValueId, radix: f64, high: ValueId) -> Result<ValueId> {
        self.add(low, self.mul(high, radix)?)
    }

    /// The fifth bits of 32 codes, followed by their nibbles.
    fn five_bits(&self, start: i64) -> Result<ValueId> {
        self.joined(self.codes(start + 4..start + 20, 4, 16)?, 16.0, self.codes(start..start + 4, 1, 1)?)
    }

    fn looked_up(&self, bytes: ValueId, value: impl Fn(u8) -> f64) -> Result<ValueId> {
        let table = Vec::from_iter((0..=u8::MAX).map(|code| value(code) as f32));
        self.gather(self.constant(Constant::vector(&table)), bytes, 0)
    }

    fn levels(&self, range: Range) -> Result<ValueId> {
        self.looked_up(self.fields(range, 4, 16)?, |code| LEVELS[usize::from(code % 16)].into())
    }

    /// Twice the value of each 4-bit float, which has one zero.
    fn minifloats(&self, range: Range, run: i64) -> Result<ValueId> {
        self.looked_up(self.fields(range, 4, run)?, |code| 2.0 * DType::F4E2M1.read(&[code]).to_f64() + 0.0)
    }

    /// Cuts the codes into as many groups as there are scales.
    fn grouped(&self, codes: ValueId, scales: ValueId, minima: Option<ValueId>) -> Result<ValueId> {
        let groups = self.dim(scales, 1)?;
        let codes =
            self.reshape_to(codes, &[self.list(&[self.count]), groups, self.div(self.dim(codes, 1)?, groups)?])?;
        let scaled = self.mul(self.unsqueeze(scales, &[2])?, codes)?;
        minima.map_or(Ok(scaled), |minima| self.sub(scaled, self.unsqueeze(minima, &[2])?))
    }

    /// Eight groups with a scale and a minimum of 6 bits each. The last four keep their top bits beside the first four.
    fn with_six_bit_scales(&self, codes: ValueId) -> Result<ValueId> {
        let nibbles: [ValueId; 2] = self.split(self.codes(12..16, 4, 4)?, 1)?;
        let [scales, minima] = [0, 1].map(|which| {
            let bytes = self.bytes(4 + 4 * which..8 + 4 * which)?;
            let [low, top] = [self.and(bytes, 63_i64)?, self.div(bytes, 64_i64)?].map(|x| self.cast(x, DType::F32));
            let factors = self.concat(&[low?, self.joined(nibbles[which as usize], 16.0, top?)?], 1)?;
            self.mul(self.half(2 * which)?, factors)
        });
        self.grouped(codes, scales?, Some(minima?))
    }
}
