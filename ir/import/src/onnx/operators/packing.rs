//! Small codes packed into the bits of words.

use oarlock_ir::{BinaryOp, DType, Op, Reduction, ValueId};

use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("Pack", 29, "axis bits group_size radix output_type=2|12", |node| {
        let dtype = node.element_type("output_type")?.unwrap_or(DType::U8);
        along_last_axis(node, dtype, |codes, groups| {
            let bits = bits(node, join(node, codes, &groups.places)?, groups.width)?;
            join(node, bits, &powers_of_two(8 * dtype.size() as i64))
        })
    }),
    one("Unpack", 29, "axis bits group_size radix", unpack),
];

/// Several codes are the digits of one number, which takes `width` bits.
struct Groups {
    radix: i64,
    /// What each digit counts for.
    places: Vec<i64>,
    width: i64,
}

fn groups(node: &Node) -> Result<Groups> {
    let (radix, size) = match (node.int("bits")?, node.int("radix")?, node.int("group_size")?) {
        (Some(bits @ 1..=8), None, None) => (1 << bits, 1),
        (None, Some(radix @ 2..=256), Some(size @ 1..=63)) => (radix, size as u32),
        _ => return Err(invalid!("it needs bits from 1 to 8, or else a radix from 2 to 256 and a group_size")),
    };
    let count = radix.checked_pow(size).ok_or_else(|| invalid!("{size} digits of radix {radix} do not fit 63 bits"))?;
    let places = (0..size).map(|place| radix.pow(place)).collect();
    Ok(Groups { radix, places, width: i64::from((count - 1).ilog2()) + 1 })
}

fn powers_of_two(count: i64) -> Vec<i64> {
    (0..count).map(|power| 1 << power).collect()
}

/// Applies a function of `i64` rows to those that lie along the node's axis.
fn along_last_axis(
    node: &Node,
    to: DType,
    function: impl FnOnce(ValueId, Groups) -> Result<ValueId>,
) -> Result<ValueId> {
    let x = node.input(0)?;
    let axis = node.known_axis(x, node.int_or("axis", -1)?)?;
    let rank = node.known_rank(x)?;
    let mut swap = Vec::from_iter(0..rank);
    swap.swap(axis, rank - 1);
    let rows = function(node.cast(node.transpose(x, &swap)?, DType::I64)?, groups(node)?)?;
    node.transpose(node.cast(rows, to)?, &swap)
}

/// Makes one number of each run of digits in a row, whose end is filled with zeros.
fn join(node: &Node, digits: ValueId, places: &[i64]) -> Result<ValueId> {
    let length = node.dim(digits, -1)?;
    let size = places.len() as i64;
    let count = node.div(node.add(length, size - 1)?, size)?;
    let padded = node.pad_end(digits, -1, node.sub(node.mul(count, size)?, length)?, 0_i64)?;
    let runs = node.reshape_to(padded, &[node.dims(digits, 0, -1)?, count, node.list(&[size])])?;
    node.reduce(Reduction::Sum, node.mul(runs, node.list(places))?, node.list(&[-1]), false)
}

/// Replaces each number of a row with what `digits` makes of it along a new axis.
fn spread(node: &Node, numbers: ValueId, digits: impl FnOnce(ValueId) -> Result<ValueId>) -> Result<ValueId> {
    let digits = digits(node.unsqueeze(numbers, &[-1])?)?;
    node.reshape_to(digits, &[node.dims(numbers, 0, -1)?, node.mul(node.dim(digits, -2)?, node.dim(digits, -1)?)?])
}

fn bits(node: &Node, numbers: ValueId, width: i64) -> Result<ValueId> {
    let counts = node.list(&Vec::from_iter(0..width));
    spread(node, numbers, |number| node.and(node.apply(Op::Binary(BinaryOp::ShiftRight), &[number, counts])?, 1_i64))
}

fn unpack(node: &Node) -> Result<ValueId> {
    let word_bits = 8 * node.dtype(node.input(0)?).size() as i64;
    let count = node.with_unit_axes(node.input(1)?, 0)?;
    along_last_axis(node, DType::U8, |words, Groups { radix, places, width }| {
        let numbers = join(node, bits(node, words, word_bits)?, &powers_of_two(width))?;
        let codes = spread(node, numbers, |number| node.modulo(node.div(number, node.list(&places))?, radix))?;
        node.gather(codes, node.iota(count)?, -1)
    })
}
