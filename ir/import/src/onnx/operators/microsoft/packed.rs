//! Weights whose bytes hold several small codes each, in blocks with a scale each: products with them, and rows of them.

use std::collections::hash_map::Entry;

use oarlock_ir::{BinaryOp, CodeBits, Constant, DType, Op, Type, ValueId};

use super::fused::plus;
use crate::error::{Result, invalid, unsupported};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, one};

const BLOCK_PRODUCT: &str = "K N accuracy_level bits=2|4|8 block_size weight_prepacked=0";
const TABLE_PRODUCT: &str = "K N block_size quant_type=0|1 training_mode (it only concerns gradients) transB";

/// The `accuracy_level` that allows 8-bit activations. The lower ones allow kinds of floats, for which `f32` stands in.
pub const ACCURACY_OF_BYTES: i64 = 4;

pub const OPERATORS: &[Operator] = &[
    one("com.microsoft.GatherBlockQuantized", 1, "bits=2|4|8 block_size gather_axis quantize_axis", gather_blocks),
    one("com.microsoft.MatMulBnb4", 1, TABLE_PRODUCT, |node| node.widened(node.input(0)?, |x| table_product(node, x))),
    one("com.microsoft.MatMulNBits", 1, BLOCK_PRODUCT, |node| node.widened(node.input(0)?, |x| block_product(node, x))),
];

/// The codes of `bits` bits that fill each byte along the last axis from its low end up, as `f32`.
pub fn unpack(node: &Node, bytes: ValueId, bits: usize) -> Result<ValueId> {
    if bits == 8 {
        return node.cast(bytes, DType::F32);
    }
    let shifts = node.constant(Constant::vector(&Vec::from_iter((0..8_u8).step_by(bits))));
    let shifted = node.apply(Op::Binary(BinaryOp::ShiftRight), &[node.unsqueeze(bytes, &[-1])?, shifts])?;
    let shape = [node.dims(bytes, 0, -1)?, node.mul(node.dim(bytes, -1)?, (8 / bits) as i64)?];
    node.cast(node.reshape_to(node.and(shifted, (1_i64 << bits) - 1)?, &shape)?, DType::F32)
}

/// Code number `at` of those that [`unpack`] would give.
fn code(bytes: &[u8], bits: usize, at: usize) -> f32 {
    f32::from(bytes[at * bits / 8] >> (at * bits % 8) & (u8::MAX >> (8 - bits)))
}

/// Only the rows that are picked are dequantised. A table of bytes holds several codes in each.
fn gather_blocks(node: &Node) -> Result<ValueId> {
    let table = node.input(0)?;
    let indices = node.cast(node.input(1)?, DType::I64)?;
    let rank = node.known_rank(table)? as i64;
    let gathered = node.known_axis(table, node.int_or("gather_axis", 0)?)? as i64;
    let blocked = node.known_axis(table, node.int_or("quantize_axis", 1)?)? as i64;
    let block = node.int_or("block_size", 128)?;
    let bits = node.size("bits")?.unwrap_or(4);
    let is_packed = node.dtype(table) == DType::U8;
    if node.dtype(table).has_fractions() {
        return Err(unsupported!("a table that is not of integers"));
    }
    if block < 1 || (is_packed && (blocked != rank - 1 || blocked == gathered)) {
        return Err(invalid!(
            "it needs a block_size above 0, and bytes need blocks along a last axis that is not gathered"
        ));
    }
    if is_packed
        && gathered == 0
        && let Some(blocks) = Blocks::of_table(node, bits, block as usize)
        && let Some(bits) = blocks.code_bits()
    {
        let [codes, scales, zeros] = blocks.operands(node, 0)?;
        let rows = node.apply(Op::GatherCoded(bits), &[indices, codes, scales, zeros])?;
        return node.cast(rows, node.dtype(node.input(2)?));
    }
    let codes = |picked| unpack(node, picked, if is_packed { bits } else { 8 });
    let steps = codes(node.gather(table, indices, gathered)?)?;
    // The scale or the zero point of each element that is picked.
    let per_element = |all, decode: &dyn Fn(ValueId) -> Result<ValueId>| {
        if blocked == gathered {
            let positions = node.modulo(indices, node.dim(table, gathered)?)?;
            return decode(node.gather(all, node.div(positions, block)?, gathered)?);
        }
        // The indices may have any rank, so an axis after them is counted from the back.
        let axis = if blocked > gathered { blocked - rank } else { blocked };
        let blocks = node.div(node.iota(node.dim(steps, axis)?)?, block)?;
        node.gather(decode(node.gather(all, indices, gathered)?)?, blocks, axis)
    };
    let centered = match node.optional(3) {
        Some(zeros) => node.sub(steps, per_element(zeros, &codes)?)?,
        None if is_packed => node.sub(steps, 1_i64 << (bits - 1))?,
        None => steps,
    };
    let scales = node.input(2)?;
    node.cast(node.mul(centered, per_element(scales, &|picked| node.widen(picked))?)?, node.dtype(scales))
}

/// The weights of `MatMulNBits`: a matrix `[depth, columns]`, each of whose columns is cut into blocks of codes.
struct Blocks {
    depth: usize,
    columns: usize,
    bits: usize,
    /// The codes in a block.
    length: usize,
    /// The blocks in a column.
    count: usize,
}

impl Blocks {
    fn new(node: &Node) -> Result<Self> {
        /// No axis of real weights comes near this, and products of a few such sizes do not overflow.
        const LARGEST: usize = 1 << 28;
        let depth = node.required("K", Node::size)?;
        let columns = node.required("N", Node::size)?;
        let length = node.required("block_size", Node::size)?;
        if length < 16 || !length.is_power_of_two() || depth == 0 || node.dtype(node.input(1)?) != DType::U8 {
            return Err(invalid!(
                "it needs weights of u8, a K above 0, and a block_size that is a power of two from 16 up"
            ));
        }
        if depth.max(columns).max(length) > LARGEST {
            return Err(invalid!("its K, N or block_size is over the limit of {LARGEST}"));
        }
        Ok(Self { depth, columns, bits: node.size("bits")?.unwrap_or(4), length, count: depth.div_ceil(length) })
    }

    /// The weights whose columns are the rows of a table of bytes, if those are whole blocks.
    fn of_table(node: &Node, bits: usize, length: usize) -> Option<Self> {
        let [columns, bytes] = node.ty(node.optional(0)?).shape()?[..] else { return None };
        let depth = bytes.checked_mul(8 / bits)?;
        let is_whole = depth > 0 && length.is_multiple_of(8) && depth.is_multiple_of(length);
        is_whole.then_some(Self { depth, columns, bits, length, count: depth / length })
    }

    /// The size of the codes, if the IR has it.
    fn code_bits(&self) -> Option<CodeBits> {
        match self.bits {
            4 => Some(CodeBits::Four),
            8 => Some(CodeBits::Eight),
            _ => None,
        }
    }

    /// The codes, which are the input at this position, with their scales and zero points.
    fn operands(&self, node: &Node, position: usize) -> Result<[ValueId; 3]> {
        let codes = self.by_column(node, position, &[self.count, self.length / 8 * self.bits])?;
        let zeros = match node.optional(3) {
            Some(_) => self.per_block(node, 3)?,
            None => node.scalar(DType::F32, 1_i64 << (self.bits - 1))?,
        };
        Ok([codes, self.per_block(node, 2)?, zeros])
    }

    /// The input at this position under the shape `[columns, rest..]`.
    fn by_column(&self, node: &Node, position: usize, rest: &[usize]) -> Result<ValueId> {
        let given = node.input(position)?;
        let shape = [&[self.columns], rest].concat();
        let ty = node.ty(given);
        if ty.element_count().is_some_and(|count| count != shape.iter().product::<usize>()) {
            return Err(invalid!("its input at position {position} is {ty}, which does not fit K and N"));
        }
        if ty.shape().as_ref() == Some(&shape) {
            return Ok(given);
        }
        node.reshape(given, node.list(&Vec::from_iter(shape.iter().map(|&size| size as i64))))
    }

    /// The scales or the zero points, as `f32[count, columns]`. Bytes hold codes, and each column starts a new byte.
    fn per_block(&self, node: &Node, position: usize) -> Result<ValueId> {
        let dtype = node.dtype(node.input(position)?);
        let each = if dtype == DType::U8 { (self.count * self.bits).div_ceil(8) } else { self.count };
        let given = self.by_column(node, position, &[each])?;
        let Some(constant) = node.as_constant(node.input(position)?) else {
            let numbers = unpack(node, given, if dtype == DType::U8 { self.bits } else { 8 })?;
            return node.transpose(node.slice(numbers, 1, 0_i64, self.count as i64)?, &[1, 0]);
        };
        let key = (constant, Type::fixed(DType::F32, &[self.count, self.columns]));
        let converted = match node.importer.run_parameters.borrow_mut().entry(key) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(unknown) => {
                let converted = self.convert(node, &unknown.key().0, each)?;
                unknown.insert(converted).clone()
            }
        };
        Ok(node.constant(converted))
    }

    /// A constant that has so many elements for each column, as [`per_block`](Self::per_block) gives it.
    fn convert(&self, node: &Node, constant: &Constant, each: usize) -> Result<Constant> {
        let dtype = constant.dtype();
        if dtype == DType::F32 {
            return Ok(constant.transposed_matrix(self.columns, self.count)?);
        }
        let constant = constant.load()?;
        let bytes = constant.bytes().unwrap_or_default();
        matrix(node, self.count, self.columns, |block, column| {
            let own = &bytes[column * each * dtype.size()..];
            match dtype {
                DType::U8 => code(own, self.bits, block),
                _ => dtype.read(&own[block * dtype.size()..][..dtype.size()]).to_f64() as f32,
            }
        })
    }

    /// For each row of the weights, the block whose scale it takes: the input `g_idx`, or else the block that it lies in.
    fn groups(&self, node: &Node) -> Result<ValueId> {
        let rows = node.iota(node.list(&[self.depth as i64]))?;
        match node.optional(4) {
            Some(groups) => node.gather(groups, rows, 0),
            None => node.div(rows, self.length as i64),
        }
    }

    /// The weights as `f32`, computed when the model runs.
    fn expanded(&self, node: &Node, codes: ValueId, scales: ValueId, zeros: ValueId) -> Result<ValueId> {
        let codes = unpack(node, node.apply(Op::Flatten { axis: 1 }, &[codes])?, self.bits)?;
        let codes = node.transpose(node.slice(codes, 1, 0_i64, self.depth as i64)?, &[1, 0])?;
        let groups = self.groups(node)?;
        let zeros = node.gather(node.expand(zeros, node.shape(scales)?)?, groups, 0)?;
        node.mul(node.sub(codes, zeros)?, node.gather(scales, groups, 0)?)
    }

    /// The weights as an `f32` constant, if all that they come from is constant. Folding would not make one so much larger
    /// than its operands.
    fn expanded_now(&self, node: &Node, scales: ValueId, zeros: ValueId) -> Result<Option<ValueId>> {
        let Some(scales) = node.as_constant(scales) else { return Ok(None) };
        let Some(zeros) = node.as_constant(zeros) else { return Ok(None) };
        let Some(codes) = loaded_input(node, 1)? else { return Ok(None) };
        let groups: Vec<usize> = match loaded_input(node, 4)? {
            Some(groups) => groups.to_vec::<i32>()?.into_iter().map(|group| group as usize).collect(),
            None if node.optional(4).is_some() => return Ok(None),
            None => (0..self.depth).map(|row| row / self.length).collect(),
        };
        if groups.len() < self.depth || groups[..self.depth].iter().any(|&group| group >= self.count) {
            return Err(invalid!("its g_idx must name one of {} blocks for each of {} rows", self.count, self.depth));
        }
        let codes = codes.bytes().unwrap_or_default();
        let scales = scales.to_vec::<f32>()?;
        let zeros = zeros.to_vec::<f32>()?;
        let weight = |row: usize, column: usize| {
            let at = groups[row] * self.columns + column;
            let zero = if let [only] = zeros[..] { only } else { zeros[at] };
            (code(codes, self.bits, column * self.count * self.length + row) - zero) * scales[at]
        };
        Ok(Some(node.constant(matrix(node, self.depth, self.columns, weight)?)))
    }
}

/// The input at this position with its bytes in memory, if it is given and is a constant.
fn loaded_input(node: &Node, position: usize) -> Result<Option<Constant>> {
    let constant = node.optional(position).and_then(|input| node.as_constant(input));
    Ok(constant.map(|constant| constant.load()).transpose()?)
}

/// An `f32` constant, from the element at each row and column.
fn matrix(node: &Node, rows: usize, columns: usize, element: impl Fn(usize, usize) -> f32) -> Result<Constant> {
    node.importer.model.storage.allow(rows * columns * size_of::<f32>())?;
    let constant = Constant::filled_by(DType::F32, &[rows, columns], |bytes| {
        for (index, bytes) in bytes.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            *bytes = element(index / columns, index % columns).to_ne_bytes();
        }
        Ok(())
    })?;
    Ok(constant)
}

/// Weights of 4 or 8 bits stay as they are, unless `g_idx` scatters their blocks. Any others become `f32`.
fn block_product(node: &Node, x: ValueId) -> Result<ValueId> {
    let blocks = Blocks::new(node)?;
    if node.ty(x).dims().and_then(|dims| *dims.last()?).is_some_and(|depth| depth != blocks.depth) {
        return Err(invalid!("its K is {}, but its input is {}", blocks.depth, node.ty(x)));
    }
    let [codes, scales, zeros] = blocks.operands(node, 1)?;
    let is_rounded = node.int_or("accuracy_level", 0)? == ACCURACY_OF_BYTES;
    let product = if let Some(bits) = blocks.code_bits()
        && node.optional(4).is_none()
    {
        node.apply(Op::coded_product(bits, is_rounded), &[x, codes, scales, zeros])?
    } else if let Some(weights) = blocks.expanded_now(node, scales, zeros)? {
        node.matmul(x, weights)?
    } else {
        node.matmul(x, blocks.expanded(node, codes, scales, zeros)?)?
    };
    plus(node, product, 5)
}

/// What the codes of bitsandbytes' format FP4 stand for, in twelfths. The other eight are their negatives.
const FP4_TWELFTHS: [f32; 8] = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];
/// What the codes of its format NF4 stand for: quantiles of a normal distribution, scaled to reach from -1 to 1.
const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// A product with weights `[N, K]` whose nibbles, the high one first, are looked up in a table. Their blocks run on from
/// one row into the next.
fn table_product(node: &Node, x: ValueId) -> Result<ValueId> {
    let shape = node.list(&[node.required("N", Node::int)?, node.required("K", Node::int)?]);
    let block = node.required("block_size", Node::int)?;
    let is_normal = node.required("quant_type", Node::int)? == 1;
    let level = |code: usize| match code {
        _ if is_normal => NF4[code],
        0..8 => FP4_TWELFTHS[code] / 12.0,
        _ => FP4_TWELFTHS[code - 8] / -12.0,
    };
    let pairs = Vec::from_iter((0..256).flat_map(|byte| [level(byte >> 4), level(byte & 0xf)]));
    let levels = node.flat(node.gather(node.constant(Constant::new(&[256, 2], &pairs)?), node.input(1)?, 0)?)?;
    let scales = node.with_unit_axes(node.widen(node.input(2)?)?, 1)?;
    let missing = node.sub(node.mul(node.dim(scales, 0)?, block)?, node.shape(levels)?)?;
    let blocks =
        node.reshape_to(node.pad_end(levels, 0, missing, 0.0)?, &[node.dim(scales, 0)?, node.list(&[block])])?;
    let count = node.mul(node.slice(shape, 0, 0_i64, 1_i64)?, node.slice(shape, 0, 1_i64, 2_i64)?)?;
    let weights = node.reshape(node.slice(node.flat(node.mul(blocks, scales)?)?, 0, 0_i64, count)?, shape)?;
    node.matmul(x, if node.flag("transB", true)? { node.transpose(weights, &[1, 0])? } else { weights })
}
